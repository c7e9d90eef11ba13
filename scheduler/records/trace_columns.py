"""A trace as the database holds it: under the names that its program was first recorded with."""

import hashlib

from tilewright.primitives.core.trace import Trace


def translated(trace: Trace, source: list[str], target: list[str]) -> Trace:
    """For the same program under other names."""
    # Blocks come first in the lists, and win where a block and a buffer share a name.
    pairs = reversed(list(zip(source, target, strict=True)))
    return trace if source == target else trace.renamed(dict(pairs))


def as_columns(trace: Trace) -> dict[str, str]:
    text = trace.to_json()
    return {"digest": hashlib.sha256(text.encode()).hexdigest(), "trace": text}
