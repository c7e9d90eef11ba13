"""The record, in a scheduled function, of the identities that its steps have applied."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from ..ir import Func

_ATTRIBUTE = "tilewright.algebra"

STEPS = {
    "skip_masked": "masked terms are skipped",
    "skip_phases": "periodically masked terms are skipped",
    "tile_softmax": "a running softmax",
    "factor_out": "factors are moved out of the sum",
    "winograd": "Winograd's convolution",
}
"""The primitives that apply an identity, each with the words that describe it."""


class Identity(NamedTuple):
    """One identity, as it applies to one reduction of the unscheduled program."""

    step: str
    block: str
    variant: int = 0
    """Winograd's tile, or 1 if ``factor_out`` has moved zero points too."""


def identities_of(func: Func) -> frozenset[Identity]:
    return frozenset(Identity(*fields) for fields in json.loads(func.attrs.get(_ATTRIBUTE, "[]")))


def with_identities(func: Func, added: Iterable[Identity]) -> Func:
    return func.with_attr(_ATTRIBUTE, json.dumps(sorted(identities_of(func).union(added))))


def describe(identities: Iterable[Identity]) -> list[str]:
    """Returns a phrase for each step, with the blocks that it applies to."""
    blocks: dict[str, list[str]] = {}
    for identity in sorted(identities):
        blocks.setdefault(identity.step, []).append(identity.block)
    return [f"{STEPS[step]} in {', '.join(names)} ({step})" for step, names in blocks.items()]
