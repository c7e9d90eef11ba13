"""Converting a trace to the form in which the database stores it.

Programs that differ only in the names of their blocks and buffers share their records. So a stored
trace uses the names that its program had when it was first recorded.
"""

import hashlib

from tilewright.primitives.core.trace import Trace


def with_names(trace: Trace, source: list[str], target: list[str]) -> Trace:
    """Returns the trace with each name in ``source`` replaced by its counterpart in ``target``."""
    # Blocks come first in the lists, and win where a block and a buffer share a name.
    pairs = reversed(list(zip(source, target, strict=True)))
    return trace if source == target else trace.renamed(dict(pairs))


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def as_columns(trace: Trace) -> dict[str, str]:
    """Returns the trace's JSON, and the digest that identifies it, as columns of a trial."""
    text = trace.to_json()
    return {"digest": digest_of(text), "trace": text}
