"""Preparing loops for unrolling: long vectors are split, and invariant guards move out of loops.

The emitter unrolls every vectorized loop, so a long one would bloat the code, and a guard inside
one would be tested once for each lane. Loops that would unroll to more code than a driver can
compile in some seconds stay loops.

Before::

    for j in vectorized(64):
        if i < 10: Y[i, j] = X[i, j]

After::

    if i < 10:
        for vector in range(16):
            for lane in vectorized(4): Y[i, vector * 4 + lane] = X[i, vector * 4 + lane]
"""

import math
from collections.abc import Collection

import tvm_ffi
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, less_than_zero
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ...passes.tails import is_straight_line
from ..codegen.memory import LANES
from ..shader import is_guard, is_matrix_loop, own_part

_MAX_VECTOR_LENGTH = 16
_MAX_ACCESSES, _MAX_OPERATIONS, _MAX_LOOP_COPIES = 600, 12_000, 32
"""For the copies of one statement. A driver's time grows faster than the code: lavapipe takes
minutes for a thousand loads from storage in one block, or for a hundred short loops."""
_DIVISION_OPERATIONS = 20


def operations_on_data(node: ir.Tree) -> int:
    """Count the operators that take a loaded value, also those inside indices."""
    seen: dict[tvm_ffi.StructuralKey, int] = {}

    def is_data(expr: Expr) -> bool:
        found = sum(map(is_data, ir.operands(expr))) > 0
        if found and not isinstance(expr, ir.Load):
            is_division = isinstance(expr, ir.DIVISIONS)
            seen[tvm_ffi.StructuralKey(expr)] = _DIVISION_OPERATIONS if is_division else 1
        return found or isinstance(expr, ir.Load)

    for store in ir.collect(node, tirx.BufferStore):
        for expr in (store.value, *store.indices):
            is_data(expr)
    return sum(seen.values())


def _is_unrolled(loop: Loop) -> bool:
    is_long_vector = loop.kind == ir.VECTORIZED and _copies([loop]) > _MAX_VECTOR_LENGTH
    return is_straight_line(loop) and not is_long_vector


def _copies(loops: Collection[Loop]) -> int:
    return math.prod(ir.constant_int(loop.extent) or 1 for loop in loops)


def _is_too_long(top: Loop, in_storage: Collection[Buffer]) -> bool:
    for path in ir.walk(top):
        stmt, loops = path[-1], list(filter(_is_unrolled, ir.loops_on(path[:-1])))
        if isinstance(stmt, tirx.For | tirx.While) and not is_matrix_loop(stmt):
            is_real = isinstance(stmt, tirx.While) or not _is_unrolled(stmt)
            repeats = isinstance(stmt, tirx.While) or ir.constant_int(stmt.extent) != 1
            if is_real and repeats and _copies(loops) > _MAX_LOOP_COPIES:
                return True
        elif isinstance(stmt, tirx.BufferStore) and _copies(loops) > LANES:
            accesses = {
                tvm_ffi.StructuralKey(access): ir.variables(access.indices)
                for access in ir.accesses(own_part(stmt))
                if ir.buffer_of(access) in in_storage
            }
            count = sum(_copies([o for o in loops if o.loop_var in v]) for v in accesses.values())
            if count > _MAX_ACCESSES or _copies(loops) * operations_on_data(stmt) > _MAX_OPERATIONS:
                return True
    return False


def limit_unrolling(body: Stmt, in_storage: Collection[Buffer]) -> Stmt:
    """Make serial the outermost unrolled loops around each statement with too many copies."""
    if isinstance(body, tirx.For) and _is_unrolled(body):
        if not _is_too_long(body, in_storage):
            return body
        body = ir.replace(body, kind=ir.SERIAL)
    if is_matrix_loop(body):
        return body
    return ir.map_children(body, lambda child: limit_unrolling(child, in_storage))


def _split_vector(loop: Loop, ranges: Ranges) -> Loop:
    """Split a long vectorized loop into vectors of four, or else make it serial."""
    extent = ir.constant_int(loop.extent)
    if loop.kind != ir.VECTORIZED or (extent is not None and extent <= _MAX_VECTOR_LENGTH):
        return loop
    if extent is None or extent % LANES:
        return ir.replace(loop, kind=ir.SERIAL)
    vector, lane = (tirx.Var(name, ir.dtype_of(loop.loop_var)) for name in ("vector", "lane"))
    ranges.bind(vector, extent // LANES)
    ranges.bind(lane, LANES)
    body = ir.substitute(loop.body, {loop.loop_var: vector * LANES + lane})
    return ir.loop(
        vector, extent // LANES, _hoist_guards(ir.loop(lane, LANES, body, loop.kind), ranges)
    )


def _invariant_form(condition: Expr, loop: Loop, ranges: Ranges) -> Expr | None:
    """Return a condition without the loop's variable, or None if iterations may disagree on it."""
    if ir.collect(condition, ir.Load):
        return None
    if not ir.uses(condition, {loop.loop_var}):
        return condition
    form = ranges.inequality_form(condition)
    if form is None or not is_straight_line(loop):
        return None
    moving, fixed = form.split({loop.loop_var})
    span = moving.terms.get(loop.loop_var, 0) * int(loop.extent) if moving.is_affine else 0
    # If `fixed` is a multiple of the span that the loop covers, the loop cannot change its sign.
    is_aligned = span > 0 and not any(n % span for n in (fixed.offset, *fixed.terms.values()))
    return less_than_zero(fixed) if is_aligned or not moving.terms else None


def _hoist_guards(loop: Loop, ranges: Ranges) -> Stmt:
    """Move the invariant parts of the guard around a loop's body out of the loop."""
    body = loop.body
    if not is_guard(body) or is_matrix_loop(loop):
        return loop
    tests = [(test, _invariant_form(test, loop, ranges)) for test in ir.conjuncts(body.condition)]
    inside = ir.guarded([test for test, invariant in tests if invariant is None], body.then_case)
    return ir.guarded(
        [invariant for _, invariant in tests if invariant is not None],
        ir.replace(loop, body=inside),
    )


def simplify_loops(body: Stmt, ranges: Ranges) -> Stmt:
    """Split the long vectors of a shader's body, and hoist its invariant guards."""

    def rule(stmt: Stmt) -> Stmt:
        return (
            _hoist_guards(_split_vector(stmt, ranges), ranges)
            if isinstance(stmt, tirx.For)
            else stmt
        )

    return ir.transform(body, rule)
