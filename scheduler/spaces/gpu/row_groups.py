"""Finds the runs of stages that can be one dispatch, because they work on the same rows.

A softmax's stages all divide along its rows, so a workgroup can take some rows through them all::

    for rows in workgroups:
        maximum; powers; total; quotients

Some stages of a run may also share a serial loop over tiles of a row, as running sums do.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.cost_model.loop_nest import Operand

from ..stages import Stage


class Cut(NamedTuple):
    """One iteration of a shared loop covers ``length`` iterations of a stage's ``axis``."""

    axis: int
    length: int


SharedLoop: TypeAlias = dict[int, Cut]
"""By the number of each stage that it is around."""


@dataclass(frozen=True)
class RowGroup:
    members: range
    """The numbers of its stages."""
    batch: Sequence[SharedLoop]
    rows: SharedLoop
    """Workgroups take one iteration of each loop of the batch, and a block of the rows."""
    tiles: SharedLoop
    """The serial loop, which may have no stages."""

    def cuts(self, number: int) -> list[Cut]:
        """Returns how the shared loops cut a member's axes, from the outermost loop."""
        return [loop[number] for loop in (*self.batch, self.rows, self.tiles) if number in loop]


def reads_of(stage: Stage) -> list[Operand]:
    return [o for o in (*stage.operands, *stage.epilogue_operands) if not o.is_written]


def writes_of(stage: Stage) -> list[Operand]:
    return [o for o in (*stage.operands, *stage.epilogue_operands) if o.is_written]


def _leading_terms(stage: Stage, operand: Operand) -> dict[int, tuple[int, int]]:
    """Returns by dimension an axis and its stride, if its iterations have elements of their own."""
    terms = {}
    for dim, row in enumerate(operand.coefficients):
        is_plain = not (
            operand.is_irregular[dim].any() or operand.lowest[dim] or row.min(initial=0) < 0
        )
        if is_plain and row.any():
            axis, spans = int(row.argmax()), row * (np.array(stage.extents) - 1)
            if spans.sum() - spans[axis] < row[axis]:
                terms[dim] = axis, int(row[axis])
    return terms


@dataclass(frozen=True)
class _Flow:
    """A buffer that one stage writes and another reads, with the leading terms of both accesses."""

    stages: tuple[int, int]
    pairs: list[tuple[tuple[int, int], ...]]

    def follow(self, known: int, cut: Cut) -> Cut | None:
        """Returns the cut of the other stage that touches the same elements, if there is one."""
        side = self.stages.index(known)
        for pair in self.pairs:
            (axis, stride), (other, other_stride) = pair[side], pair[1 - side]
            if axis == cut.axis and cut.length * stride % other_stride == 0:
                return Cut(other, cut.length * stride // other_stride)
        return None


class _Finder:
    def __init__(self, stages: Sequence[Stage], opaque: set[str]) -> None:
        self._stages, self._opaque, self._flows = stages, opaque, list[_Flow]()
        for w, r in combinations(range(len(stages)), 2):
            for store in writes_of(stages[w]):
                for load in (o for o in reads_of(stages[r]) if o.buffer == store.buffer):
                    ours, theirs = _leading_terms(stages[w], store), _leading_terms(stages[r], load)
                    dims = ours.keys() & theirs.keys() if store.shape == load.shape else ()
                    self._flows.append(_Flow((w, r), [(ours[d], theirs[d]) for d in sorted(dims)]))

    def _spread(self, members: range, first: int, cut: Cut) -> SharedLoop | None:
        """Follows a cut through the buffers between some stages. None if two disagree on it."""
        flows = [flow for flow in self._flows if all(n in members for n in flow.stages)]
        loop, pending = {first: cut}, [first]
        while pending:
            known = pending.pop()
            for flow in (flow for flow in flows if known in flow.stages):
                other, found = sum(flow.stages) - known, flow.follow(known, loop[known])
                if found is not None and other not in loop:
                    loop[other] = found
                    pending.append(other)
        inside = (flow for flow in flows if all(n in loop for n in flow.stages))
        agree = all(f.follow(f.stages[0], loop[f.stages[0]]) == loop[f.stages[1]] for f in inside)
        counts = {-(-self._stages[n].extents[axis] // length) for n, (axis, length) in loop.items()}
        return loop if agree and len(counts) == 1 and counts != {1} else None

    def _may_join(self, members: range) -> bool:
        """Whether some stages depend on one another only by reading what earlier ones write."""
        stages = [self._stages[n] for n in members]
        for n, stage in enumerate(stages):
            used = {o.buffer for other in stages[:n] for o in (*reads_of(other), *writes_of(other))}
            if stage.outer_loops or not used.isdisjoint(o.buffer for o in writes_of(stage)):
                return False
        used = {o.buffer for stage in stages for o in (*reads_of(stage), *writes_of(stage))}
        return used.isdisjoint(self._opaque)

    def _parallel_loops(self, members: range) -> list[SharedLoop]:
        """Returns the loops that all of some stages can share, in the order of the last one's."""
        if not self._may_join(members):
            return []
        cuts = (Cut(axis, 1) for axis in self._stages[members[-1]].spatial_axes)
        loops = filter(None, (self._spread(members, members[-1], cut) for cut in cuts))
        return [
            loop
            for loop in loops
            if len(loop) == len(members)
            and all(self._stages[n].is_spatial[c.axis] for n, c in loop.items())
        ]

    def _serial_loop(self, members: range) -> SharedLoop:
        """Returns the loop over tiles along which some stage keeps a running value."""
        for number in reversed(members):
            stage = self._stages[number]
            if len(stage.reduction_axes) == 1 and not stage.commutes:
                loop = self._spread(members, number, Cut(stage.reduction_axes[0], 1)) or {}
                is_run = len(loop) == max(loop, default=0) - min(loop, default=0) + 1
                stages = ((self._stages[n], cut.axis) for n, cut in loop.items())
                keeps_order = all(
                    s.is_spatial[a] or (s.reduction_axes == [a] and not s.commutes)
                    for s, a in stages
                )
                if is_run and keeps_order and any(cut.length > 1 for cut in loop.values()):
                    return loop
        return {}

    def _group(self, members: range) -> RowGroup | None:
        loops = self._parallel_loops(members)
        whole = [loop for loop in loops if all(cut.length == 1 for cut in loop.values())]
        if not whole or not any(self._stages[n].has_reduction for n in members):
            return None
        batch = [loop for loop in loops if loop is not whole[-1]]
        return RowGroup(members, batch, whole[-1], self._serial_loop(members))

    def groups(self, keeps_loops: bool) -> Iterator[RowGroup]:
        """Yields the longest runs, or with ``keeps_loops`` those with the most shared loops."""
        start, count = 0, len(self._stages)
        while start < count:
            runs = (range(start, end) for end in range(count, start + 1, -1))
            found = list(filter(None, map(self._group, runs)))
            if found:
                yield (best := max(found, key=lambda group: len(group.batch) * keeps_loops))
            start = best.members.stop if found else start + 1


def groupings_of(stages: Sequence[Stage], opaque: set[str]) -> Iterator[tuple[str, list[RowGroup]]]:
    """Yields the ways to make groups, each with a label.

    ``opaque`` names the buffers that nests use which are not stages.
    """
    finder = _Finder(stages, opaque)
    longest, widest = (list(finder.groups(keeps_loops)) for keeps_loops in (False, True))
    if longest:
        yield "shared rows", longest
    if widest != longest:
        yield "shared tiles", widest
