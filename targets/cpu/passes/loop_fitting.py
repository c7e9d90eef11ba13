"""Fits a schedule's parallel and vectorized loops to the CPU's threads and vector width.

Before, with 8 lanes::

    for i in parallel(M):
        for j in parallel(N):
            for k in vectorized(20): body(k)

After::

    for i in parallel(M):
        for j in range(N):
            for vector in unrolled(3):
                for lane in vectorized(8):
                    if 8 * vector + lane < 20: body(8 * vector + lane)
"""

from collections.abc import Collection
from functools import partial
from itertools import groupby

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Loop, Stmt, Var

from .vector_code import perfect_nest

_MAX_UNROLLED_VECTORS = 8


def lanes_for(stmt: Stmt, vector_bytes: int) -> int:
    """Returns how many iterations of a statement fit in one vector.

    The widest element type that it accesses decides. A 16-bit float counts as four bytes, because
    it is computed in float32.
    """
    dtypes = {ir.dtype_of(ir.buffer_of(access)) for access in ir.accesses(stmt)}
    widest = max(max(numpy_type(d).itemsize, 4 * ir.is_float(d)) for d in dtypes)
    return vector_bytes // widest


def _fitted_kind(loop: Loop, may_fork: bool, private: Collection[Var]) -> int:
    """Returns the kind that a loop can have on the CPU. Workgroup loops become parallel ones."""
    if loop.kind in (ir.PARALLEL, ir.THREAD_BINDING):
        is_parallel = loop.kind == ir.PARALLEL or ir.thread_axis(loop).startswith("blockIdx")
        return ir.PARALLEL if is_parallel and may_fork else ir.SERIAL
    if loop.kind == ir.VECTORIZED:
        # Lanes cannot have private temporaries or diverging loops, and vectors do not nest.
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
    """Leaves one level of parallel loops, and splits vectorized loops into single vectors.

    ``may_fork`` says whether a parallel loop is allowed here. ``private`` holds the variables of
    the loops whose iterations each have their own copy of a temporary.
    """
    fit = partial(fit_loops, ranges=ranges, vector_bytes=vector_bytes, private=private)
    if not isinstance(stmt, tirx.For):
        return ir.map_children(stmt, partial(fit, may_fork=may_fork))
    if ir.constant_int(stmt.extent) == 1:
        return fit(ir.substitute(stmt.body, {stmt.loop_var: 0}), may_fork=may_fork)
    kind = _fitted_kind(stmt, may_fork, private)
    body = fit(stmt.body, may_fork=may_fork and kind not in (ir.PARALLEL, ir.VECTORIZED))
    if kind != ir.VECTORIZED:
        return ir.loop(stmt.loop_var, stmt.extent, body, kind)
    lanes, extent = lanes_for(body, vector_bytes), ir.constant_int(stmt.extent)
    # The iterations are independent, so the loop can move innermost. Its tile can then stay in
    # registers across any reduction loops that it enclosed.
    inner, body = perfect_nest(body)
    if extent is not None and extent <= lanes:
        return ir.nest(inner, ir.loop(stmt.loop_var, extent, body, kind))
    vector, lane = (tirx.Var(name, ir.dtype_of(stmt.loop_var)) for name in ("vector", "lane"))
    count = tirx.ceildiv(stmt.extent, lanes) if extent is None else -(-extent // lanes)
    ranges.bind(vector, count)
    ranges.bind(lane, lanes)
    body = ir.substitute(body, {stmt.loop_var: vector * lanes + lane})
    if extent is None or extent % lanes:
        body = ir.guarded([vector * lanes + lane < stmt.extent], body)
    body = ir.loop(lane, lanes, body, kind)
    if extent is not None and extent <= lanes * _MAX_UNROLLED_VECTORS:
        return ir.nest(inner, ir.loop(vector, count, body, ir.UNROLLED))
    return ir.loop(vector, count, ir.nest(inner, body))


def serialize_shared_lanes(stmt: Stmt, ranges: Ranges) -> Stmt:
    """Makes serial each vectorized loop whose lanes might store to the same element."""

    def differs_by_lane(store: Stmt, lane: Var) -> bool:
        moving = (ranges.linear(index).split({lane})[0] for index in store.indices)
        return any(form.terms and form.is_affine for form in moving)

    def rule(loop: Stmt) -> Stmt:
        if isinstance(loop, tirx.For) and loop.kind == ir.VECTORIZED:
            ranges.enter(loop)
            if not all(
                differs_by_lane(s, loop.loop_var) for s in ir.collect(loop, tirx.BufferStore)
            ):
                return ir.replace(loop, kind=ir.SERIAL)
        return loop

    return ir.transform(stmt, rule)


def merge_parallel_regions(body: Stmt) -> Stmt:
    """Puts consecutive parallel loops in one parallel region, with barriers between them.

    The threads are then woken once, and not once for each loop.
    """

    def with_pragma(pragma: str, stmt: Stmt) -> Stmt:
        return tirx.AttrStmt("default", f"pragma_parallel_{pragma}", ir.cast(1, "int32"), stmt)

    def is_parallel(stmt: Stmt) -> bool:
        return isinstance(stmt, tirx.For) and stmt.kind == ir.PARALLEL

    parts = []
    for are_parallel, group in groupby(ir.statements_of(body), is_parallel):
        *first, last = group
        if are_parallel and first:
            loops = [*(with_pragma("barrier_when_finish", loop) for loop in first), last]
            first, last = [], with_pragma("launch_point", ir.sequence(loops))
        parts += [*first, last]
    return ir.sequence(parts)
