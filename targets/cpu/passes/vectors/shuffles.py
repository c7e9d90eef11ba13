"""Turns vectorized copies that transpose or interleave into vector loads and shuffles.

Before, where each vector needs a gather::

    for i in range(4):
        for j in vectorized(4): B[4 * i + j] = A[N * j + i]

After::

    rows = [A[N * j : N * j + 4] for j in range(4)]
    rows = zip_halves(zip_halves(rows))  # Two rounds of shuffles transpose 4 x 4.
    for i in unrolled(4): B[4 * i : 4 * i + 4] = rows[i]

A copy is a perfect nest around one store, whose value depends on one load from another buffer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt

from ....passes.reduction_nests import is_injective
from .staging import is_lazy, new_tile
from .strided_rows import transposition
from .vector_code import SHUFFLED_BYTES, load, perfect_nest, ramp, shuffle

_MAX_UNROLLED = 4
_MAX_UNROLLED_RUN = 9


@dataclass(frozen=True)
class _Axis:
    """One loop of a copy."""

    extent: Expr
    source: int
    """The stride in the buffer that is read, in elements."""
    target: int
    """The stride in the buffer that is written."""
    kind: int = ir.SERIAL

    @property
    def size(self) -> int:
        """The extent if it is a constant, and otherwise 0."""
        return ir.constant_int(self.extent) or 0


@dataclass(frozen=True)
class _CopyNest:
    """A copy's store, the buffer that it reads, and its current offsets in the two buffers."""

    store: Stmt
    buffer: Buffer
    source: Linear
    target: Linear

    def moved(self, axis: _Axis, count: Linear | int) -> "_CopyNest":
        """Returns the copy ``count`` iterations further along an axis."""
        source, target = self.source + count * axis.source, self.target + count * axis.target
        return replace(self, source=source, target=target)

    def scalar_store(self) -> Stmt:
        value = ir.rewrite(self.store.value, ir.Load, lambda _: load(self.buffer, self.source, 1))
        return tirx.BufferStore(self.store.buffer, value, [self.target.expr()])

    def loops(self, axes: list[_Axis], body: "Callable[[_CopyNest], Stmt] | None" = None) -> Stmt:
        """Returns loops over the axes around ``body``, or by default around the scalar store."""
        if not axes:
            return body(self) if body else self.scalar_store()
        var = tirx.Var("copy", "int32")
        inner = self.moved(axes[0], Linear({var: 1})).loops(axes[1:], body)
        return ir.loop(var, axes[0].extent, inner, axes[0].kind)

    def from_tile(self, tile: Buffer, start: int, count: int) -> Stmt:
        """Returns a vectorized loop that copies ``count`` elements of a tile to the target."""
        staged = replace(self, buffer=tile, source=Linear({}, start))
        return staged.loops([_Axis(count, 1, 1, ir.VECTORIZED)])


def _fused_axes(axes: list[_Axis]) -> list[_Axis]:
    """Fuses each pair of axes that, in both buffers, together act like one longer axis."""
    for outer in axes:
        for inner in axes:
            strides = (inner.source * inner.size, inner.target * inner.size)
            if inner is not outer and inner.size and (outer.source, outer.target) == strides:
                fused = replace(inner, extent=outer.extent * inner.size, kind=ir.SERIAL)
                return _fused_axes([fused if a is inner else a for a in axes if a is not outer])
    return axes


def _split_axis(axis: _Axis, size: int) -> tuple[_Axis, Linear, _Axis | None]:
    """Returns an axis over chunks of ``size``, and the start and the axis of any remainder."""
    count, left = axis.extent // size, axis.extent % size
    kind = ir.UNROLLED if 0 < (ir.constant_int(count) or 0) <= _MAX_UNROLLED else ir.SERIAL
    rest = None if ir.constant_int(left) == 0 else replace(axis, extent=left, kind=ir.SERIAL)
    return (
        _Axis(count, axis.source * size, axis.target * size, kind),
        Ranges().linear(count) * size,
        rest,
    )


def _contiguous(copy: _CopyNest, run: _Axis, lanes: int) -> Stmt:
    """Copies an axis that has stride 1 in both buffers, in whole vectors and a remainder."""
    chunks, end, rest = _split_axis(run, lanes)
    whole = copy.loops([chunks, _Axis(lanes, 1, 1, ir.VECTORIZED)])
    rest = rest and replace(rest, kind=ir.VECTORIZED if rest.size > 1 else ir.SERIAL)
    return ir.sequence([whole, rest and copy.moved(run, end).loops([rest])])


def _transposed(
    copy: _CopyNest, lane: _Axis, across: _Axis, count: int, tiles: list[Buffer]
) -> Stmt:
    """Transposes ``count`` iterations of ``across``, for all the lanes, through a local tile.

    The source is contiguous along ``across`` and the target along ``lane``. What moves is a unit of
    one element, or of the few that are adjacent in both buffers.
    """
    unit = across.source
    width, run = lane.size * unit, count * unit
    tile, stmts = new_tile(count.bit_length() * count * width, ir.dtype_of(copy.buffer), tiles), []
    for row in range(count):
        starts = [copy.moved(lane, n).source for n in range(row, lane.size, count)]
        runs = shuffle([load(copy.buffer, start, run) for start in starts], range(width))
        stmts.append(tirx.BufferStore(tile, runs, ramp(Linear({}, row * width), width)))
    rounds, result = transposition(tile, count, width, unit)
    ends = (
        copy.moved(across, n).from_tile(tile, result.offset + n * width, width)
        for n in range(count)
    )
    return ir.sequence([*stmts, *rounds, *ends])


def _interleaved(copy: _CopyNest, lane: _Axis, row: _Axis, tiles: list[Buffer]) -> Stmt:
    """Loads one vector for each iteration of ``row``, and stores their lanes alternately."""
    rows = [load(copy.buffer, copy.moved(row, n).source, lane.size) for n in range(row.size)]
    lanes = [n * lane.size + place for place in range(lane.size) for n in range(row.size)]
    tile = new_tile(len(lanes), ir.dtype_of(copy.buffer), tiles)
    store = tirx.BufferStore(tile, shuffle(rows, lanes), ramp(Linear(), len(lanes)))
    return ir.sequence([store, copy.from_tile(tile, 0, len(lanes))])


def _along_adjacent(copy: _CopyNest, others: list[_Axis], lane: _Axis) -> Stmt | None:
    """Moves inward the axes over the elements that are adjacent to a strided lane's.

    ``with_strided_accesses`` then transposes them. Short ones are unrolled, so they need not be
    adjacent in the other buffer too.
    """
    is_read = lane.target == 1
    if not is_read and lane.source != 1:
        return None
    run, inner = 1, list[_Axis]()
    while axis := next((a for a in others if (a.source if is_read else a.target) == run), None):
        others = [other for other in others if other is not axis]
        run *= axis.size
        is_short = 0 < run <= _MAX_UNROLLED_RUN
        inner.insert(0, replace(axis, kind=ir.UNROLLED if is_short else ir.SERIAL))
        if not is_short:
            break
    serial, unrolled = ([a for a in others if (a.kind == ir.SERIAL) == s] for s in (True, False))
    return copy.loops([*serial, *inner[:1], *unrolled, *inner[1:], lane]) if inner else None


def _shuffled(
    copy: _CopyNest, axes: list[_Axis], vector_bytes: int, tiles: list[Buffer]
) -> Stmt | None:
    """Returns the copy as a longer contiguous copy, an interleaving or a transposition.

    Returns None if it is none of these. The last axis is the vectorized one.
    """
    *others, lane = axes
    itemsize = numpy_type(ir.dtype_of(copy.buffer)).itemsize
    lanes = vector_bytes // max(itemsize, numpy_type(ir.dtype_of(copy.store.buffer)).itemsize)
    if (lane.source, lane.target) == (1, 1):
        *outer, run = _fused_axes(axes)
        is_longer = lane.size < lanes and run is not lane
        return copy.loops(outer, lambda c: _contiguous(c, run, lanes)) if is_longer else None
    # If the lanes are strided in the target, this is the axis that fills the gaps between them.
    unit = next((a for a in others if a.target == 1 and a.size == lane.target), None)
    if unit is None:
        return _along_adjacent(copy, _fused_axes(others), lane)
    others = _fused_axes([axis for axis in others if axis is not unit])
    if lane.source == 1 and unit.size <= _MAX_UNROLLED:
        return copy.loops(others, lambda c: _interleaved(c, lane, unit, tiles))
    across = next((axis for axis in others if axis.source == lane.target), None)
    count = min(SHUFFLED_BYTES // (itemsize * lane.target), lane.size)
    is_regular = count > 1 and count.bit_count() == 1 and lane.size % count == 0
    if across is None or not is_regular or unit.source != 1 or 0 < across.size < count:
        return None
    chunks, end, rest = _split_axis(across, count)
    before, after = (
        [a for a in others if a is not across and (a.kind == ir.SERIAL) == side]
        for side in (True, False)
    )

    def transpose_all(c: _CopyNest) -> Stmt:
        chunks_first = [replace(chunks, kind=ir.SERIAL), *after]
        whole = c.loops(chunks_first, lambda c: _transposed(c, lane, across, count, tiles))
        left = rest and c.moved(across, end).loops([rest, *after, unit, lane])
        return ir.sequence([whole, left])

    return copy.loops(before, transpose_all)


def _match_copy(stmt: Stmt, ranges: Ranges) -> tuple[_CopyNest, list[_Axis]] | None:
    """Returns the copy that a statement is, with its axes from the outermost, or None."""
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
    conversion = ir.rewrite(store.value, ir.Load, lambda x: tirx.Var("element", ir.dtype_of(x)))
    bounds = [bound for loop in loops for bound in (loop.min, loop.extent)]
    if ir.uses([conversion, *bounds], variables) or any(loop.kind == ir.PARALLEL for loop in loops):
        return None
    # The shuffles load unconditionally, and a condition may be what keeps the load in bounds.
    if is_lazy(store) or "x" in ir.dtype_of(loads[0]) or ir.collect(bounds, ir.Load):
        return None
    (reading, source), (writing, target) = (
        ranges.linear(access.indices[0]).split(variables) for access in (loads[0], store)
    )
    copy, axes = _CopyNest(store, loads[0].source, source, target), []
    for loop in loops:
        read, written = (form.terms.get(loop.loop_var, 0) for form in (reading, writing))
        extent = ir.constant_int(loop.extent) or tirx.max(ir.cast(loop.extent, "int32"), 0)
        axes.append(_Axis(extent, read, written, int(loop.kind)))
        copy = copy.moved(axes[-1], ranges.linear(loop.min))
    is_regular = reading.is_affine and writing.is_affine and axes[-1].size
    # The rewrites reorder the iterations, so no two of them may write the same element.
    writes = ((axis.target, ranges.bounds(ranges.linear(axis.extent))[1]) for axis in axes)
    return (copy, axes) if is_regular and is_injective(writes) else None


def with_shuffles(stmt: Stmt, vector_bytes: int, tiles: list[Buffer], ranges: Ranges) -> Stmt:
    """Rewrites each copy that allows it. Appends the new local tiles to ``tiles``."""
    if found := _match_copy(stmt, ranges):
        return _shuffled(*found, vector_bytes, tiles) or stmt
    if isinstance(stmt, tirx.For):
        ranges.enter(stmt)
    return ir.map_children(stmt, lambda child: with_shuffles(child, vector_bytes, tiles, ranges))
