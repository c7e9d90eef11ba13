"""Fetches the next panel of a constant into L2 while a product reuses the present one.

Before::

    for panel, rows, k in grid(8, 4, 256):
        held += X[rows, k] * W[panel * 16384 + k * 64 : +64]

After::

    for panel, rows, k in grid(8, 4, 256):
        prefetch(W[(panel + 1) * 16384 + (rows * 256 + k) * 16])
        held += X[rows, k] * W[panel * 16384 + k * 64 : +64]

In a model, weights come from memory in every call. The hardware would fetch a whole panel during
the first tile of rows, which then only waits, and nothing during the others. The same holds for the
rows of a large input that a product reads in place, so the next tile of those is fetched too.
"""

import math
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, reads_data
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ...workspace import nominal_bytes
from .vectors.vector_code import is_straight_code

_LINE_BYTES, _MAX_LINES = 64, 8
_MIN_BUFFER_BYTES, _MIN_PANEL_BYTES, _MAX_PANEL_BYTES = 1 << 17, 1 << 11, 5 << 17
"""A smaller buffer stays in cache or costs little, and two larger panels would not fit L2."""
_MIN_INPUT_BYTES, _MAX_ROWS_AT_ONCE = 8 << 20, 2
"""The rows of a smaller input are near enough for the hardware's own prefetcher."""
_READ, _INTO_L2, _DATA = 0, 2, 1
"""The operands of LLVM's intrinsic."""


def is_prefetched_panel(panel_bytes: Any, buffer_bytes: int) -> Any:
    """Takes a number, or an array of them."""
    most = min(_MAX_PANEL_BYTES, buffer_bytes // 2) * (buffer_bytes >= _MIN_BUFFER_BYTES)
    return (panel_bytes >= _MIN_PANEL_BYTES) & (panel_bytes <= most)


def _span_of_a_step(loop: Loop, buffer: Buffer) -> tuple[Expr, int] | None:
    """Returns the first index and the length of what one iteration reads of a buffer."""
    inner, spans = ir.collect(loop.body, tirx.For), []
    ranges = Ranges(reversed(inner))
    for load in ir.accesses(loop.body, buffer):
        index = load.indices[0]
        is_vector = type(index) is tirx.Ramp
        spans += (
            [index.base, index.base + index.stride * (index.lanes - 1)] if is_vector else [index]
        )
    if not spans or reads_data(spans) or any("x" in ir.dtype_of(index) for index in spans):
        return None
    window = ranges.window(spans, {own.loop_var for own in inner})
    return window and (window[0].expr(), window[1])


def _prefetches(loops: Sequence[Loop], buffer: Buffer) -> list[Stmt]:
    """``loops`` are those around a body, from the innermost."""
    if (span := _span_of_a_step(loops[0], buffer)) is None:
        return []
    start, step = span
    strides, panel, size = Ranges().linear(start).terms, list[Loop](), step
    for loop in loops:
        count = ir.constant_int(loop.extent)
        if count is None or loop.kind == ir.PARALLEL or strides.get(loop.loop_var) != size:
            break
        panel, size = [*panel, loop], size * count
    outer = loops[len(panel) :]
    reusing = list(
        takewhile(lambda o: o.kind == ir.SERIAL and not ir.uses(start, {o.loop_var}), outer)
    )
    itemsize, length = numpy_type(ir.dtype_of(buffer)).itemsize, int(buffer.shape[0])
    if not (panel and reusing and is_prefetched_panel(size * itemsize, length * itemsize)):
        return []
    line, uses = _LINE_BYTES // itemsize, math.prod(loop.extent for loop in reusing)
    known = ir.constant_int(uses)
    share = tirx.min(step // uses, line) if known is None else min(step // known, line * _MAX_LINES)
    if known is not None and (known < 2 or not share):
        return []
    position = ir.integer(0)
    for loop in reversed([*panel, *reusing]):
        position = position * loop.extent + loop.loop_var
    # The last panel fetches itself, since an address past the buffer is undefined.
    following = tirx.min(ir.substitute(start, {o.loop_var: 0 for o in panel}) + size, length - size)
    offsets = range(0, 1 if known is None else share, line)
    return [_prefetch(buffer, following + position * share + offset) for offset in offsets]


def _prefetch(buffer: Buffer, index: Expr) -> Stmt:
    address = tirx.address_of(tirx.BufferLoad(buffer, [index]))
    options = [ir.integer(n) for n in (_READ, _INTO_L2, _DATA)]
    return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, *options))


def _row_prefetches(loops: Sequence[Loop], buffer: Buffer) -> list[Stmt]:
    """Matches loops over the terms along some rows, over their reuses, and over tiles of rows.

    Each reuse fetches its share of the next tile's rows.
    """
    indices = [access.indices[0] for access in ir.accesses(loops[0].body, buffer)]
    if len(loops) < 3 or len(indices) != 1 or "x" in ir.dtype_of(indices[0]):
        return []
    (terms, reuses, tiles), form = loops[:3], Ranges().linear(indices[0])
    count, uses = (ir.constant_int(loop.extent) or 0 for loop in (terms, reuses))
    step, inner = form.terms.get(terms.loop_var, 0), ir.collect(terms.body, tirx.For)
    rows = [loop for loop in inner if form.terms.get(loop.loop_var, 0) >= step * count]
    is_along_rows = count and 0 < step * numpy_type(ir.dtype_of(buffer)).itemsize <= _LINE_BYTES
    if not (form.is_affine and is_along_rows and len(rows) == 1 and uses > 1):
        return []
    if reuses.loop_var in form.terms or form.terms.get(tiles.loop_var, 0) <= 0:
        return []
    height, stride = ir.constant_int(rows[0].extent) or 0, form.terms[rows[0].loop_var]
    if not 0 < (share := -(-height // uses)) <= _MAX_ROWS_AT_ONCE or reads_data(indices):
        return []
    start = ir.substitute(indices[0], {loop.loop_var: 0 for loop in (terms, *inner)})
    # The last tile stops at the end of the buffer, since an address past it is undefined.
    room = int(buffer.shape[0]) - step * count - start
    ahead = (
        tirx.min(reuses.loop_var * share + n, height - 1) * stride + form.terms[tiles.loop_var]
        for n in range(share)
    )
    return [_prefetch(buffer, start + tirx.min(x, room) + terms.loop_var * step) for x in ahead]


def _at_least(buffers: Collection[Buffer], size: int) -> list[Buffer]:
    return [b for b in buffers if ir.constant_int(b.shape[0]) and nominal_bytes(b) >= size]


def with_prefetches(body: Stmt, constants: Collection[Buffer], others: Collection[Buffer]) -> Stmt:
    """Takes a body over flat buffers, and its arguments: those that hold constants, and others."""
    packed, in_place = _at_least(constants, _MIN_BUFFER_BYTES), _at_least(others, _MIN_INPUT_BYTES)

    def visit(stmt: Stmt, loops: tuple[Loop, ...]) -> Stmt:
        if is_straight_code(stmt):
            return stmt
        if type(stmt) is tirx.For:
            loops = (stmt, *loops)
            if stmt.kind == ir.SERIAL and is_straight_code(stmt.body):
                added = [own for buffer in packed for own in _prefetches(loops, buffer)]
                added += [own for buffer in in_place for own in _row_prefetches(loops, buffer)]
                return ir.replace(stmt, body=ir.sequence([*added, stmt.body]))
        return ir.map_children(stmt, lambda child: visit(child, loops))

    return visit(body, ()) if packed or in_place else body
