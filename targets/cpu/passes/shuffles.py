"""Vectorized copies that transpose or interleave: whole loads and shuffles, and no gather.

A copy is a perfect nest around one store, whose value depends on one load from another buffer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt

from .vector_code import load, perfect_nest, run_of, shuffle

_SHUFFLED_BYTES = 16
"""Shuffles are quick within so many bytes. Loads put the larger pieces in their places."""
_MOST_UNROLLED = 4


@dataclass(frozen=True)
class _Axis:
    extent: Expr
    source: int
    target: int
    """How many cells one step moves."""
    kind: int = ir.SERIAL

    @property
    def size(self) -> int:
        return ir.constant_int(self.extent) or 0


@dataclass(frozen=True)
class _Copy:
    store: Stmt
    buffer: Buffer
    source: Linear
    target: Linear

    def moved(self, axis: _Axis, steps: Linear | int) -> "_Copy":
        source, target = self.source + steps * axis.source, self.target + steps * axis.target
        return replace(self, source=source, target=target)

    def written(self, buffer: Buffer, source: Linear) -> Stmt:
        value = ir.rewrite(self.store.value, ir.Load, lambda _: load(buffer, source, 1))
        return tirx.BufferStore(self.store.buffer, value, [self.target.expr()])

    def loops(self, axes: list[_Axis], body: "Callable[[_Copy], Stmt] | None" = None) -> Stmt:
        if not axes:
            return body(self) if body else self.written(self.buffer, self.source)
        var = tirx.Var("copy", "int32")
        inner = self.moved(axes[0], Linear({var: 1})).loops(axes[1:], body)
        return ir.loop(var, axes[0].extent, inner, axes[0].kind)

    def from_tile(self, tile: Buffer, start: int, count: int) -> Stmt:
        staged = replace(self, buffer=tile, source=Linear({}, start))
        return staged.loops([_Axis(count, 1, 1, ir.VECTORIZED)])


def _merged(axes: list[_Axis]) -> list[_Axis]:
    """Loops that only count the digits of a longer one become that one."""
    for outer in axes:
        for inner in axes:
            steps = (inner.source * inner.size, inner.target * inner.size)
            if inner is not outer and inner.size and (outer.source, outer.target) == steps:
                whole = replace(inner, extent=outer.extent * inner.size, kind=ir.SERIAL)
                return _merged([whole if a is inner else a for a in axes if a is not outer])
    return axes


def _writes_each_cell_once(axes: list[_Axis], ranges: Ranges) -> bool:
    reach = 0
    for axis in sorted(axes, key=lambda axis: axis.target):
        if axis.target <= reach:
            return False
        reach += axis.target * (ranges.bounds(ranges.linear(axis.extent))[1] - 1)
    return True


def _in_pieces(axis: _Axis, size: int) -> tuple[_Axis, Linear, _Axis | None]:
    """A loop over whole pieces, and the start and the loop of what is left."""
    count, left = axis.extent // size, axis.extent % size
    kind = ir.UNROLLED if 0 < (ir.constant_int(count) or 0) <= _MOST_UNROLLED else ir.SERIAL
    rest = None if ir.constant_int(left) == 0 else replace(axis, extent=left, kind=ir.SERIAL)
    return (
        _Axis(count, axis.source * size, axis.target * size, kind),
        Ranges().linear(count) * size,
        rest,
    )


def _along(copy: _Copy, run: _Axis, lanes: int) -> Stmt:
    pieces, end, rest = _in_pieces(run, lanes)
    whole = copy.loops([pieces, _Axis(lanes, 1, 1, ir.VECTORIZED)])
    rest = rest and replace(rest, kind=ir.VECTORIZED if rest.size > 1 else ir.SERIAL)
    return ir.sequence([whole, rest and copy.moved(run, end).loops([rest])])


def _tile(copy: _Copy, cells: int, made: list[Buffer]) -> Buffer:
    made.append(ir.new_buffer("tile", [cells], ir.dtype_of(copy.buffer), "local"))
    return made[-1]


def _transposed(copy: _Copy, lane: _Axis, step: _Axis, count: int, made: list[Buffer]) -> Stmt:
    """``count`` steps of all the lanes. A step of a lane is a unit of one or a few cells."""
    unit, rounds = step.source, count.bit_length() - 1
    width, run = lane.size * unit, count * unit
    tile, stmts = _tile(copy, (rounds + 1) * count * width, made), []

    def at(level: int, row: int) -> Linear:
        return Linear({}, (level * count + row) * width)

    for row in range(count):
        starts = [copy.moved(lane, n).source for n in range(row, lane.size, count)]
        runs = shuffle([load(copy.buffer, start, run) for start in starts], range(width))
        stmts.append(tirx.BufferStore(tile, runs, run_of(at(0, row), width)))
    # Each round zips the first half of the rows with the second, within each run.
    for level in range(rounds):
        for row in range(count):
            pair = [load(tile, at(level, row // 2 + n), width) for n in (0, count // 2)]
            lanes = [
                place % 2 * width + start + (row % 2 * count + place) // 2 * unit + cell
                for start in range(0, width, run)
                for place in range(count)
                for cell in range(unit)
            ]
            stmts.append(
                tirx.BufferStore(tile, shuffle(pair, lanes), run_of(at(level + 1, row), width))
            )
    ends = (copy.moved(step, n).from_tile(tile, at(rounds, n).offset, width) for n in range(count))
    return ir.sequence([*stmts, *ends])


def _interleaved(copy: _Copy, lane: _Axis, row: _Axis, made: list[Buffer]) -> Stmt:
    rows = [load(copy.buffer, copy.moved(row, n).source, lane.size) for n in range(row.size)]
    lanes = [n * lane.size + place for place in range(lane.size) for n in range(row.size)]
    tile = _tile(copy, len(lanes), made)
    store = tirx.BufferStore(tile, shuffle(rows, lanes), run_of(Linear(), len(lanes)))
    return ir.sequence([store, copy.from_tile(tile, 0, len(lanes))])


def _rewritten(
    copy: _Copy, axes: list[_Axis], vector_bytes: int, made: list[Buffer]
) -> Stmt | None:
    *others, lane = axes
    itemsize = numpy_type(ir.dtype_of(copy.buffer)).itemsize
    lanes = vector_bytes // max(itemsize, numpy_type(ir.dtype_of(copy.store.buffer)).itemsize)
    if (lane.source, lane.target) == (1, 1):
        *outer, run = _merged(axes)
        is_longer = lane.size < lanes and run is not lane
        return copy.loops(outer, lambda c: _along(c, run, lanes)) if is_longer else None
    unit = next((a for a in others if a.target == 1 and a.size == lane.target), None)
    if unit is None and lane.target != 1:
        return None
    others = _merged([axis for axis in others if axis is not unit])
    if unit and lane.source == 1 and unit.size <= _MOST_UNROLLED:
        return copy.loops(others, lambda c: _interleaved(c, lane, unit, made))
    step = next((axis for axis in others if axis.source == lane.target), None)
    count = min(_SHUFFLED_BYTES // (itemsize * lane.target), lane.size)
    is_regular = count > 1 and count.bit_count() == 1 and lane.size % count == 0
    if step is None or not is_regular or (unit and unit.source != 1) or 0 < step.size < count:
        return None
    pieces, end, rest = _in_pieces(step, count)
    before, after = (
        [a for a in others if a is not step and (a.kind == ir.SERIAL) == side]
        for side in (True, False)
    )

    def all_steps(c: _Copy) -> Stmt:
        pieces_first = [replace(pieces, kind=ir.SERIAL), *after]
        whole = c.loops(pieces_first, lambda c: _transposed(c, lane, step, count, made))
        left = rest and c.moved(step, end).loops([rest, *after, *filter(None, [unit]), lane])
        return ir.sequence([whole, left])

    return copy.loops(before, all_steps)


def _copy_at(stmt: Stmt, ranges: Ranges) -> tuple[_Copy, list[_Axis]] | None:
    loops, store = perfect_nest(stmt)
    if not isinstance(store, tirx.BufferStore) or not loops or loops[-1].kind != ir.VECTORIZED:
        return None
    loads, variables = ir.collect(store, ir.Load), {loop.loop_var for loop in loops}
    if (
        len(loads) != 1
        or loads[0].source.same_as(store.buffer)
        or ir.collect(store.indices, ir.Load)
    ):
        return None
    blank = ir.rewrite(store.value, ir.Load, lambda cell: tirx.Var("cell", ir.dtype_of(cell)))
    bounds = [bound for loop in loops for bound in (loop.min, loop.extent)]
    if ir.uses([blank, *bounds], variables) or any(loop.kind == ir.PARALLEL for loop in loops):
        return None
    if "bool" in (ir.dtype_of(loads[0]), ir.dtype_of(store.buffer)) or "x" in ir.dtype_of(loads[0]):
        return None
    (reading, source), (writing, target) = (
        ranges.linear(access.indices[0]).split(variables) for access in (loads[0], store)
    )
    copy, axes = _Copy(store, loads[0].source, source, target), []
    for loop in loops:
        read, written = (form.terms.get(loop.loop_var, 0) for form in (reading, writing))
        extent = ir.constant_int(loop.extent) or tirx.max(ir.cast(loop.extent, "int32"), 0)
        axes.append(_Axis(extent, read, written, int(loop.kind)))
        copy = copy.moved(axes[-1], ranges.linear(loop.min))
    is_plain = reading.is_affine and writing.is_affine and axes[-1].size
    return (copy, axes) if is_plain and _writes_each_cell_once(axes, ranges) else None


def with_shuffles(stmt: Stmt, vector_bytes: int, made: list[Buffer], ranges: Ranges) -> Stmt:
    """The buffers that stand for registers are listed."""
    if found := _copy_at(stmt, ranges):
        return _rewritten(*found, vector_bytes, made) or stmt
    if isinstance(stmt, tirx.For):
        ranges.enter(stmt)
    return ir.map_children(stmt, lambda child: with_shuffles(child, vector_bytes, made, ranges))
