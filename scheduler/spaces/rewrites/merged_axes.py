"""Merges short axes that the same operands use, so that vectors and tiles can span them.

Before::

    for c, h, w, k in grid(C, 14, 14, 3): Y[c, h, w] += W[c, k] * X[h, w + k]

After, with a copy of an operand in which the axes were not neighbours::

    for h, w, k in grid(14, 14, 3): X_global[k, h * 14 + w] = X[h, w + k]
    for c, p, k in grid(C, 196, 3): Y[c, p // 14, p % 14] += W[c, k] * X_global[k, p]
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial, reduce
from itertools import pairwise

from tvm import tirx

from tilewright.cost_model.loop_nest import Operand
from tilewright.primitives.core.cursor import Cursor, leaf_blocks
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.ir import Expr
from tilewright.programs.size_ranges.extents import nominal_extent

from ..nests import cursor_on, loops_over_own_elements, perfectly_nested_blocks, try_steps
from ..stages import Stage, stage_of
from ..structures import Alternatives

_SHORT_AXIS = 64
_MIN_REUSE_OF_A_COPY = 32
_MAX_COPY_BYTES = 32 << 20

Runs = list[list[int]]
"""The old axes that make up each new one, from the outermost to the innermost."""


def _are_neighbours(stage: Stage, operand: Operand, outer: int, inner: int) -> bool:
    return bool(operand.strides[outer] == operand.strides[inner] * stage.extents[inner])


def _may_copy(stage: Stage, number: int) -> bool:
    operand, total = stage.operands[number], math.prod(stage.extents)
    elements = math.prod(e for e, used in zip(stage.extents, operand.uses, strict=True) if used)
    is_packable = any(f.operands == (number,) and f.is_packable for f in stage.factors)
    is_small = elements * operand.itemsize <= _MAX_COPY_BYTES
    return is_packable and is_small and total >= _MIN_REUSE_OF_A_COPY * elements


def _runs(stage: Stage, axes: Sequence[int], leader: Operand, copied: Collection[int]) -> Runs:
    """Merges axes in the order of one operand's layout, while the merged axis is still short."""
    runs: Runs = []
    for axis in sorted(axes, key=lambda axis: abs(leader.strides[axis])):
        merges = bool(runs) and math.prod(stage.extents[n] for n in runs[0]) < _SHORT_AXIS
        merges = merges and not {axis, runs[0][0]} & set(stage.tested_axes)
        if merges and all(
            o.uses[axis] == o.uses[runs[0][0]]
            and (n in copied or _are_neighbours(stage, o, axis, runs[0][0]))
            for n, o in enumerate(stage.operands)
        ):
            runs[0].insert(0, axis)
        else:
            runs.insert(0, [axis])
    return runs


def _needing_copies(stage: Stage, runs: Runs) -> list[int]:
    pairs = [pair for run in runs for pair in pairwise(run)]
    operands = enumerate(stage.operands)
    return [n for n, o in operands if not all(_are_neighbours(stage, o, *pair) for pair in pairs)]


def _plan(stage: Stage, spatial: Sequence[int]) -> tuple[Runs, Runs]:
    """Returns the new spatial and reduction axes."""
    moving = [axis for axis, extent in enumerate(stage.extents) if extent > 1]
    outer = [axis for axis in moving if axis in spatial]
    copyable = [n for n in range(len(stage.operands)) if _may_copy(stage, n)]
    # A copy pays only for the sake of the axis along which the result is contiguous.
    runs = _runs(stage, outer, stage.result, copyable)
    if not runs or len(runs[-1]) == 1:
        runs = _runs(stage, outer, stage.result, ())
    copied = _needing_copies(stage, runs)
    in_place = [o for n, o in enumerate(stage.operands) if n not in copied and not o.is_written]
    leader = max(in_place or stage.operands, key=lambda operand: operand.bytes)
    return runs, _runs(stage, [axis for axis in moving if axis not in spatial], leader, copied)


def _index_map(stage: Stage, positions: Sequence[int], runs: Runs) -> Callable[..., list[Expr]]:
    """``positions`` has the place of each of the stage's axes among the map's arguments."""

    def merged(arguments: Sequence[Expr], run: Sequence[int]) -> Expr:
        first = arguments[positions[run[0]]]
        return reduce(lambda at, n: at * stage.extents[n] + arguments[positions[n]], run[1:], first)

    return lambda *arguments: list(map(partial(merged, arguments), runs))


def _merge(sch: Schedule, cursor: Cursor, stage: Stage, spatial: Runs, reduced: Runs) -> None:
    def positions_in(values: Sequence[Expr]) -> list[int]:
        places = {hash(value): n for n, value in enumerate(values)}
        return [places.get(hash(loop.loop_var), -1) for loop in cursor.loops]

    axes, result = positions_in(cursor.node.iter_values), cursor.written[0]
    for number in _needing_copies(stage, [*spatial, *reduced]):
        operand = stage.operands[number]
        # The copy keeps the operand's contiguous axis last, so that it moves whole vectors.
        used = [run for run in (*reduced, *spatial) if operand.uses[run[0]]]
        used.sort(key=lambda run: any(operand.strides[axis] == 1 for axis in run))
        sch.reindex_cache_read(cursor.name, operand.buffer, "global", _index_map(stage, axes, used))
    element = ir.substitute(cursor.stores[0].indices, ir.bindings(cursor.node))
    is_plain = all(isinstance(index, tirx.Var | tirx.IntImm) for index in element)
    written = math.prod(stage.extents[axis] for run in spatial for axis in run)
    is_whole = is_plain and math.prod(map(nominal_extent, result.shape)) == written
    if reduced and spatial and is_whole and result not in set(cursor.func.params):
        # With plain indices, the temporary can shrink to a tile once its reader is fused.
        layout = _index_map(stage, positions_in(element), spatial)
        sch.transform_layout(cursor.name, ("write", 0), layout)
    sch.transform_block_layout(cursor.name, _index_map(stage, axes, [*spatial, *reduced]))


def _with_axes_merged(sch: Schedule, block: str) -> Schedule:
    cursor = cursor_on(sch, block)
    if (spatial := loops_over_own_elements(cursor)) is None or len(cursor.stores) > 2:
        return sch
    producers = [other for other in leaf_blocks(cursor.func, cursor.read) if other.feeds(cursor)]
    is_epilogue = not cursor.axes(ir.REDUCE) and any(p.axes(ir.REDUCE) for p in producers)
    stage = stage_of(cursor, len(cursor.loops), 0)
    if is_epilogue or (len(spatial) < len(cursor.loops) and not stage.commutes):
        return sch
    runs = _plan(stage, spatial)
    if all(len(run) == 1 for run in (*runs[0], *runs[1])):
        return sch
    return try_steps(sch, _merge, cursor, stage, *runs) or sch


def merge_short_axes(sch: Schedule) -> Alternatives:
    yield "", sch
    names = [cursor.name for cursor in perfectly_nested_blocks(sch)]
    yield "merged axes", reduce(_with_axes_merged, names, sch)
