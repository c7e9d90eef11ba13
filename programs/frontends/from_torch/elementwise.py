"""ATen's elementwise operators, conversions and constructors."""

import math
from functools import partial

from ..graphs import movement, scalars
from ..graphs.dimensions import Dim
from ..graphs.graph import Operand
from .registry import Inferred, Tensor, lowers


def _elementwise(function: str, out: Inferred, *operands: Operand) -> Tensor:
    return out.graph.apply(function, *map(out.operand, operands))


def _comparison(function: str, out: Inferred, a: Operand, b: Operand) -> Tensor:
    return out.operand(a, out.promoted()).apply(function, out.operand(b, out.promoted()))


_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FUNCTIONS = {
    **{name: name for name in scalars.FUNCTIONS.keys() - {"where", "round", *_COMPARISONS}},
    **{f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{side}_shift": f"shift_{side}" for side in ("left", "right")},
    "shift_right_arithmetic": "shift_right",
}
"""The scalar function of each operator. Some of these get a lowering of their own below."""
for _name, _function in _FUNCTIONS.items():
    lowers(f"{_name} prims.{_name}")(partial(_elementwise, _function))
for _name in _COMPARISONS:
    lowers(f"{_name} prims.{_name}")(partial(_comparison, _name))
lowers("round.default prims.round")(partial(_elementwise, "round"))
lowers("isnan")(lambda out, x: x.apply("isnan"))
lowers("isinf")(lambda out, x: x.apply("isinf"))
lowers("prims.isfinite")(lambda out, x: x.apply("abs").apply("lt", math.inf))


@lowers("sign prims.sign")
def _sign(out: Inferred, x: Tensor) -> Tensor:
    return out.graph.apply("where", x.apply("isnan"), 0, x.apply("sign"))


def add(function: str, out: Inferred, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    is_scaled = not isinstance(alpha, int | float) or alpha != 1
    return _elementwise(function, out, a, _elementwise("mul", out, b, alpha) if is_scaled else b)


lowers("add")(partial(add, "add"))
lowers("sub")(partial(add, "sub"))


@lowers("div")
def _divide(out: Inferred, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    quotient = _elementwise("floor_divide" if rounding_mode == "floor" else "div", out, a, b)
    return quotient.apply("trunc") if rounding_mode == "trunc" else quotient


@lowers("pow")
def _power(out: Inferred, x: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return _elementwise("sqrt" if exponent > 0 else "rsqrt", out, x)
    return _elementwise("pow", out, x, exponent)


@lowers("where.self prims.where")
def _where(out: Inferred, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return out.graph.apply("where", condition.astype("bool"), out.operand(a), out.operand(b))


@lowers("clamp")
def _clamp(out: Inferred, x: Tensor, low: "Operand | None", high: "Operand | None") -> Tensor:
    x = x if low is None else _elementwise("maximum", out, x, low)
    return x if high is None else _elementwise("minimum", out, x, high)


@lowers("_to_copy clone alias detach lift_fresh lift_fresh_copy expand prims.clone prims.view_of")
@lowers("prims.convert_element_type")
def _same(out: Inferred, x: Tensor, *_: object, implicit: bool = False) -> Tensor:
    return x


lowers("copy")(lambda out, old, new, _: new)
lowers("fill")(lambda out, x, value: out.operand(value, out.dtype))
lowers("full full_like")(lambda out, _, value: out.operand(value, out.dtype))
lowers("new_full")(lambda out, x, shape, value: out.operand(value, out.dtype))
lowers("scalar_tensor prims.scalar_tensor")(lambda out, value: out.operand(value, out.dtype))
lowers("ones ones_like new_ones")(lambda out, *_: out.operand(1))
lowers("zeros zeros_like new_zeros empty empty_like new_empty")(lambda out, *_: out.operand(0))


@lowers("prims.iota")
def _iota(out: Inferred, length: Dim, start: Operand, step: Operand) -> Tensor:
    counted = movement.positions(out.graph, out.shape[0])
    return counted if (start, step) == (0, 1) else counted * step + start
