"""Which group each nest belongs to, in a function with constant parameters.

The nests that run in a call are cut as if the others were not there. An elementwise nest over
constants then joins the one group that needs it, whose schedule may inline it, and so keep
quantized weights small. The other nests over constants form *folded* groups, which only run once.

With ``Wq``, ``A`` and ``B`` constant, this::

    W = decode(Wq);  H = matmul(X, W);  V = matmul(A, B);  Y = matmul(H, V)

is cut into::

    W = decode(Wq);  H = matmul(X, W)
    V = matmul(A, B)                     # Folded.
    Y = matmul(H, V)
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import groupby
from typing import NamedTuple

from .. import ir
from ..constants import constant_nests, unfinished_buffers
from ..ir import Func
from .declarations import with_root_block
from .grouping import MAX_BLOCKS_IN_A_GROUP, starts_among
from .nests import TopLevelNest, body_of, top_level_nests, written_by


class _NestPlace(NamedTuple):
    """Inside a group of the call, or else in the folded groups just before it."""

    group: int
    is_inside: bool

    def joined(self, other: "_NestPlace") -> "_NestPlace":
        """Returns the latest place that serves the readers of both."""
        return self if self == other else _NestPlace(min(self.group, other.group), False)


@dataclass(frozen=True)
class Arrangement:
    """A function whose groups are runs of nests, and the number of the first nest of each."""

    func: Func
    starts: list[int]
    folded: set[int]
    """The starts of the folded groups."""


def _reduces(nest: TopLevelNest) -> bool:
    axes = (axis for path in nest.block_paths for axis in path[-1].block.iter_vars)
    return any(axis.iter_type == ir.REDUCE for axis in axes)


def _constant_places(
    nests: Sequence[TopLevelNest], varying: Mapping[int, _NestPlace]
) -> dict[int, _NestPlace]:
    """Returns the place of each nest that ``varying`` lacks. Both are keyed by a nest's number."""
    constant = [n for n in reversed(range(len(nests))) if n not in varying]
    temporaries, unfinished = written_by(nests[n] for n in constant), unfinished_buffers(nests)
    needed: dict[int, _NestPlace] = {}

    def note(nest: TopLevelNest, place: _NestPlace) -> None:
        for at in nest.used & temporaries:
            needed[at] = needed.get(at, place).joined(place)

    for n, place in varying.items():
        note(nests[n], place)
    # One pass settles all but the temporaries that have several writers.
    while True:
        before, places, blocks = dict(needed), {}, Counter[int]()
        for n in constant:
            wanted = [needed[at] for at in unfinished[n] if at in needed] or [_NestPlace(0, False)]
            group, is_inside = reduce(_NestPlace.joined, wanted)
            if is_inside := is_inside and not _reduces(nests[n]):
                blocks[group] += len(nests[n].leaf_paths)
            places[n] = _NestPlace(group, is_inside and blocks[group] <= MAX_BLOCKS_IN_A_GROUP)
            note(nests[n], places[n])
        if needed == before:
            return places


def arranged(func: Func) -> Arrangement:
    """Moves each nest over constants to the start of its group, and cuts the function.

    There it cannot come between a producer and its epilogue. The other nests keep their order.
    """
    nests = top_level_nests(func)
    constant = constant_nests(func, nests)
    in_call = [n for n in range(len(nests)) if n not in constant]
    cuts = starts_among([nests[n].stmt for n in in_call])
    if not constant:
        return Arrangement(func, cuts, set())
    places = {n: _NestPlace(bisect_right(cuts, k) - 1, True) for k, n in enumerate(in_call)}
    places |= _constant_places(nests, places)
    order = sorted(places, key=lambda n: (places[n], n not in constant, n))
    starts, folded, first = list[int](), set[int](), 0
    for place, members in groupby(order, places.__getitem__):
        stmts = [nests[n].stmt for n in members]
        own = [first + start for start in ([0] if place.is_inside else starts_among(stmts))]
        starts += own
        folded.update(() if place.is_inside else own)
        first += len(stmts)
    return Arrangement(
        with_root_block(func, body=body_of([nests[n] for n in order])), starts, folded
    )
