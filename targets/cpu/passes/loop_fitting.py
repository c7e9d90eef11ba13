"""Fitting a schedule's parallel and vectorized loops to what a CPU has."""

from collections.abc import Collection
from itertools import groupby

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Loop, Stmt, Var

_MOST_UNROLLED_VECTORS = 8


def lanes_for(stmt: Stmt, vector_bytes: int) -> int:
    """How many iterations fill a vector of the widest type that a statement works in."""
    dtypes = {ir.dtype_of(ir.buffer_of(access)) for access in ir.accesses(stmt)}
    widest = max(max(numpy_type(d).itemsize, 4 * ir.is_float(d)) for d in dtypes)
    return vector_bytes // widest


def _kind(loop: Loop, may_fork: bool, private: Collection[Var]) -> int:
    if loop.kind == ir.THREAD_BINDING:
        is_group = ir.thread_axis(loop).startswith("blockIdx")
        return ir.PARALLEL if is_group and may_fork else ir.SERIAL
    if loop.kind == ir.PARALLEL:
        return ir.PARALLEL if may_fork else ir.SERIAL
    if loop.kind == ir.VECTORIZED:
        # Lanes share their temporaries and their control flow, and vectors do not nest.
        inner = ir.collect(loop.body, (tirx.For, tirx.While))
        diverges = any(
            isinstance(o, tirx.While)
            or o.kind == ir.VECTORIZED
            or ir.uses(o.extent, {loop.loop_var})
            or ir.collect(o.extent, ir.Load)
            for o in inner
        )
        if diverges or loop.loop_var in private or not ir.accesses(loop):
            return ir.SERIAL
    return int(loop.kind)


def fit_loops(
    stmt: Stmt, ranges: Ranges, vector_bytes: int, may_fork: bool, private: Collection[Var]
) -> Stmt:
    """One level of threads, and vector loops one vector long. ``private`` loops own a buffer."""
    if not isinstance(stmt, tirx.For):
        return ir.map_children(
            stmt, lambda c: fit_loops(c, ranges, vector_bytes, may_fork, private)
        )
    if ir.constant_int(stmt.extent) == 1:
        body = ir.substitute(stmt.body, {stmt.loop_var: 0})
        return fit_loops(body, ranges, vector_bytes, may_fork, private)
    kind = _kind(stmt, may_fork, private)
    still_may_fork = may_fork and kind not in (ir.PARALLEL, ir.VECTORIZED)
    body = fit_loops(stmt.body, ranges, vector_bytes, still_may_fork, private)
    if kind != ir.VECTORIZED:
        return ir.loop(stmt.loop_var, stmt.extent, body, kind)
    lanes, extent = lanes_for(body, vector_bytes), ir.constant_int(stmt.extent)
    # Its iterations are independent, so the loop can go innermost, where its tile can be held.
    inner = []
    while isinstance(body, tirx.For):
        inner.append(body)
        body = body.body
    if extent is not None and extent <= lanes:
        return ir.nest(inner, ir.loop(stmt.loop_var, extent, body, kind))
    vector, lane = (tirx.Var(name, ir.dtype_of(stmt.loop_var)) for name in ("vector", "lane"))
    count = tirx.ceildiv(stmt.extent, lanes)
    ranges.bind(vector, count)
    ranges.bind(lane, lanes)
    body = ir.substitute(body, {stmt.loop_var: vector * lanes + lane})
    if extent is None or extent % lanes:
        body = ir.guarded([vector * lanes + lane < stmt.extent], body)
    body = ir.loop(lane, lanes, body, kind)
    if extent is not None and extent <= lanes * _MOST_UNROLLED_VECTORS:
        return ir.nest(inner, ir.loop(vector, count, body, ir.UNROLLED))
    return ir.loop(vector, count, ir.nest(inner, body))


def serialize_shared_lanes(stmt: Stmt, ranges: Ranges) -> Stmt:
    """Run in order each vectorized loop whose lanes might store to the same cell."""

    def has_own_cell(store: Stmt, lane: Var) -> bool:
        moving = (ranges.linear(index).split({lane})[0] for index in store.indices)
        return any(form.terms and form.is_affine for form in moving)

    def rule(loop: Stmt) -> Stmt:
        if isinstance(loop, tirx.For) and loop.kind == ir.VECTORIZED:
            ranges.enter(loop)
            if not all(has_own_cell(s, loop.loop_var) for s in ir.collect(loop, tirx.BufferStore)):
                return ir.replace(loop, kind=ir.SERIAL)
        return loop

    return ir.transform(stmt, rule)


def in_one_region(body: Stmt) -> Stmt:
    """Parallel loops that follow each other wake the threads once, with a barrier between."""

    def marked(what: str, stmt: Stmt) -> Stmt:
        return tirx.AttrStmt("default", f"pragma_parallel_{what}", ir.cast(1, "int32"), stmt)

    def is_parallel(stmt: Stmt) -> bool:
        return isinstance(stmt, tirx.For) and stmt.kind == ir.PARALLEL

    parts = []
    for are_parallel, group in groupby(ir.statements_of(body), is_parallel):
        *first, last = group
        if are_parallel and first:
            loops = [*(marked("barrier_when_finish", loop) for loop in first), last]
            first, last = [], marked("launch_point", ir.sequence(loops))
        parts += [*first, last]
    return ir.sequence(parts)
