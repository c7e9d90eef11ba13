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

A small temporary that is private to a vectorized loop's iterations gets a copy for each lane. The
lanes of a reduction each take as many terms as a dot-product instruction adds.
"""

import math
from itertools import groupby

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, reads_data
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var

from ...passes.reduction_nests import index_forms
from ..instruction_sets import InstructionSet
from .vectors.dot_factors import terms_in_a_lane

TERMS_OF_A_LANE = "tilewright.terms_of_a_lane"
"""The annotation of an unrolled loop over the terms that one instruction adds in each lane."""

_MAX_UNROLLED_VECTORS = 8
_MAX_PRIVATE_ELEMENTS = 16
"""The size up to which a temporary is copied for each lane."""


def lanes_for(stmt: Stmt, vector_bytes: int) -> int:
    """Returns how many iterations of a statement fit in one vector.

    The widest element type that it accesses decides. A 16-bit float counts as four bytes, because
    it is computed in float32.
    """
    dtypes = {ir.dtype_of(ir.buffer_of(access)) for access in ir.accesses(stmt)}
    widest = max(max(numpy_type(d).itemsize, 4 * ir.is_float(d)) for d in dtypes)
    return vector_bytes // widest


class LoopFitter:
    """Leaves one level of parallel loops, and splits vectorized loops into single vectors.

    ``homes`` has the variables of the loops whose iterations each have their own copy of a
    temporary. If ``may_resize``, one of them may be replaced by one with a copy for each lane.
    """

    def __init__(
        self, ranges: Ranges, isa: InstructionSet, homes: dict[Buffer, set[Var]], may_resize: bool
    ) -> None:
        self._ranges, self._isa, self._homes, self._may_resize = ranges, isa, homes, may_resize
        self.scratch: set[Buffer] = set()
        """The temporaries that have a copy for each lane."""

    def fit(self, stmt: Stmt, may_fork: bool) -> Stmt:
        """``may_fork`` says whether a parallel loop is allowed here."""
        if not isinstance(stmt, tirx.For):
            return ir.map_children(stmt, lambda child: self.fit(child, may_fork))
        if ir.constant_int(stmt.extent) == 1:
            return self.fit(ir.substitute(stmt.body, {stmt.loop_var: 0}), may_fork)
        kind = self._kind_of(stmt, may_fork)
        is_inner_allowed = kind not in (ir.PARALLEL, ir.VECTORIZED) or _is_collapsible(stmt)
        body = self.fit(stmt.body, may_fork and is_inner_allowed)
        loop = ir.loop(stmt.loop_var, stmt.extent, body, kind)
        return self._in_vectors(loop) if kind == ir.VECTORIZED else loop

    def _private_to(self, loop: Loop) -> list[Buffer]:
        return [buffer for buffer, home in self._homes.items() if loop.loop_var in home]

    def _kind_of(self, loop: Loop, may_fork: bool) -> int:
        """Returns the kind that a loop can have on the CPU. Workgroup loops become parallel."""
        if loop.kind in (ir.PARALLEL, ir.THREAD_BINDING):
            is_parallel = loop.kind == ir.PARALLEL or ir.thread_axis(loop).startswith("blockIdx")
            return ir.PARALLEL if is_parallel and may_fork else ir.SERIAL
        if loop.kind == ir.VECTORIZED:
            # Lanes cannot have large temporaries or diverging loops, and vectors do not nest.
            inner = ir.collect(loop.body, (tirx.For, tirx.While))
            diverges = any(
                isinstance(o, tirx.While)
                or o.kind == ir.VECTORIZED
                or ir.uses(o.extent, {loop.loop_var})
                or ir.collect(o.extent, ir.Load)
                for o in inner
            )
            sizes = [_size_of(buffer) for buffer in self._private_to(loop)]
            are_small = all(self._may_resize and size <= _MAX_PRIVATE_ELEMENTS for size in sizes)
            if diverges or not are_small or not ir.accesses(loop):
                return ir.SERIAL
        return int(loop.kind)

    def _in_vectors(self, loop: Loop) -> Stmt:
        var, extent = loop.loop_var, ir.constant_int(loop.extent)
        lanes, terms = (
            lanes_for(loop.body, self._isa.vector_bytes),
            terms_in_a_lane(loop, self._isa, self._ranges),
        )
        if extent is not None and extent <= lanes and terms == 1:
            return _innermost([loop], [], self._with_copies(loop, var, extent))
        vector, term, lane = (tirx.Var(x, ir.dtype_of(var)) for x in ("vector", "term", "lane"))
        lanes = lanes if extent is None else min(lanes, -(-extent // terms))
        size = lanes * terms
        count = tirx.ceildiv(loop.extent, size) if extent is None else -(-extent // size)
        for variable, number in ((vector, count), (term, terms), (lane, lanes)):
            self._ranges.bind(variable, number)
        place = lane if terms == 1 else lane * terms + term
        position = place if ir.constant_int(count) == 1 else vector * size + place
        is_unrolled = extent is not None and count <= _MAX_UNROLLED_VECTORS
        copies = (position, count * size) if is_unrolled else (place, size)
        body = ir.substitute(self._with_copies(loop, *copies), {var: position})
        guards = [position < loop.extent] if extent is None or extent % size else []
        inner = [ir.loop(lane, lanes, body, ir.VECTORIZED)]
        if terms > 1:
            term_loop = ir.loop(term, terms, body, ir.UNROLLED)
            inner.insert(0, ir.replace(term_loop, annotations={TERMS_OF_A_LANE: 1}))
        if not is_unrolled:
            return ir.loop(vector, count, _innermost(inner, guards, body))
        vectors = [ir.loop(vector, count, body, ir.UNROLLED)] * (count > 1)
        return _innermost([*vectors, *inner], guards, body)

    def _with_copies(self, loop: Loop, copy: Expr, count: int) -> Stmt:
        """Returns a loop's body, in which each private temporary has another, last dimension."""
        body = loop.body
        for old in self._private_to(loop):
            new = ir.new_buffer(old.name, [*old.shape, count], ir.dtype_of(old))
            body = ir.redirect(body, old, new, lambda indices: [*indices, copy])
            self._homes[new] = self._homes.pop(old)
            self.scratch.add(new)
        return body


def _is_collapsible(loop: Loop) -> bool:
    """Whether a parallel loop holds just another, which ``fuse`` could not have joined with it."""
    inner = loop.body
    if not isinstance(inner, tirx.For) or not loop.kind == inner.kind == ir.PARALLEL:
        return False
    is_fixed = not ir.uses(inner.extent, {loop.loop_var}) and not reads_data(inner.extent)
    return is_fixed and ir.constant_int(inner.extent) is None


def with_collapsed_loops(stmt: Stmt) -> Stmt:
    """Makes one loop of nested parallel ones. Peeling may have put an ``if`` between them."""

    def rule(loop: Stmt) -> Stmt:
        if not isinstance(loop, tirx.For) or loop.kind != ir.PARALLEL:
            return loop
        nested = [inner for inner in ir.collect(loop.body, tirx.For) if inner.kind == ir.PARALLEL]
        if not nested:
            return loop
        fused, dtype = loop.loop_var, ir.dtype_of(loop.loop_var)
        outer, count = tirx.Var(fused.name, dtype), ir.cast(tirx.max(nested[0].extent, 0), dtype)

        def opened(inner: Stmt) -> Stmt:
            if not isinstance(inner, tirx.For) or inner.kind != ir.PARALLEL:
                return inner
            own = tirx.Var(inner.loop_var.name, ir.dtype_of(inner.loop_var))
            place = tirx.Bind(own, ir.cast(fused - outer * count, ir.dtype_of(own)))
            return ir.sequence([place, ir.substitute(inner.body, {inner.loop_var: own})])

        body = ir.transform(ir.substitute(loop.body, {fused: outer}), opened)
        body = ir.sequence([tirx.Bind(outer, fused // count), body])
        return ir.replace(loop, extent=loop.extent * count, body=body)

    return ir.transform(stmt, rule)


def _size_of(buffer: Buffer) -> float:
    return math.prod(ir.constant_int(size) or math.inf for size in buffer.shape)


def _innermost(loops: list[Loop], guards: list[Expr], body: Stmt) -> Stmt:
    """Returns a body with loops whose iterations are independent moved inside its own loops.

    Their tile can then stay in registers across any reduction loops that they enclosed.
    """
    is_sequence = isinstance(body, tirx.SeqStmt) and ir.collect(body, tirx.For)
    if is_sequence or isinstance(body, tirx.For):
        return ir.map_children(body, lambda child: _innermost(loops, guards, child))
    return ir.nest(loops, ir.guarded(guards, body))


def serialize_shared_lanes(stmt: Stmt, ranges: Ranges) -> Stmt:
    """Makes serial each vectorized loop whose lanes might store to the same element."""

    def differs_by_lane(store: Stmt, lane: Var) -> bool:
        moving = (form.split({lane})[0] for form in index_forms(store, ranges))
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
