"""Making unrolled code straight: guards move out of loops, and vectors get a GPU's length."""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, is_negative
from tilewright.programs.ir import Expr, Loop, Stmt

from ...passes.tails import is_static
from ..codegen.memory import LANES
from ..shader import MATRIX

_LONGEST_VECTOR = 16


def _shortened(loop: Loop, ranges: Ranges) -> Loop:
    extent = ir.constant_int(loop.extent)
    if loop.kind != ir.VECTORIZED or (extent is not None and extent <= _LONGEST_VECTOR):
        return loop
    if extent is None or extent % LANES:
        return ir.replace(loop, kind=ir.SERIAL)
    vector, lane = (tirx.Var(name, ir.dtype_of(loop.loop_var)) for name in ("vector", "lane"))
    ranges.bind(vector, extent // LANES)
    ranges.bind(lane, LANES)
    body = ir.substitute(loop.body, {loop.loop_var: vector * LANES + lane})
    return ir.loop(vector, extent // LANES, _hoisted(ir.loop(lane, LANES, body, loop.kind), ranges))


def _for_all_iterations(condition: Expr, loop: Loop, ranges: Ranges) -> Expr | None:
    """A condition without the loop's variable, if it is the same in every iteration."""
    if ir.collect(condition, ir.Load):
        return None
    if not ir.uses(condition, {loop.loop_var}):
        return condition
    form = ranges.below_zero(condition)
    if form is None or not is_static(loop):
        return None
    moving, fixed = form.split({loop.loop_var})
    span = moving.terms.get(loop.loop_var, 0) * int(loop.extent) if moving.is_affine else 0
    is_whole = span > 0 and not any(n % span for n in (fixed.offset, *fixed.terms.values()))
    return is_negative(fixed) if is_whole or not moving.terms else None


def _hoisted(loop: Loop, ranges: Ranges) -> Stmt:
    body = loop.body
    if (
        not isinstance(body, tirx.IfThenElse)
        or body.else_case is not None
        or MATRIX in loop.annotations
    ):
        return loop
    tests = [
        (test, _for_all_iterations(test, loop, ranges)) for test in ir.conjuncts(body.condition)
    ]
    inside = ir.guarded([test for test, outside in tests if outside is None], body.then_case)
    return ir.guarded(
        [outside for _, outside in tests if outside is not None], ir.replace(loop, body=inside)
    )


def straighten(body: Stmt, ranges: Ranges) -> Stmt:
    def rule(stmt: Stmt) -> Stmt:
        return _hoisted(_shortened(stmt, ranges), ranges) if isinstance(stmt, tirx.For) else stmt

    return ir.transform(body, rule)
