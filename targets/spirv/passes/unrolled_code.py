"""Preparing loops for unrolling: long vectors are split, and invariant guards move out of loops.

The emitter unrolls every vectorized loop, so a long one would bloat the code, and a guard inside
one would be tested once for each lane.

Before::

    for j in vectorized(64):
        if i < 10: Y[i, j] = X[i, j]

After::

    if i < 10:
        for vector in range(16):
            for lane in vectorized(4): Y[i, vector * 4 + lane] = X[i, vector * 4 + lane]
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, less_than_zero
from tilewright.programs.ir import Expr, Loop, Stmt

from ...passes.tails import is_straight_line
from ..codegen.memory import LANES
from ..shader import is_guard, is_matrix_loop

_MAX_VECTOR_LENGTH = 16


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
