"""ONNX's elementwise operators, reductions and conversions."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
from tvm import tirx

from ... import ir
from ...dtypes import Array
from ...ir import Expr
from ..graphs import layers, movement, scalars
from ..graphs.dimensions import UnsupportedError, is_one
from ..graphs.movement import axis_of, replaced, reshape
from .model_files import type_named
from .registry import Listed, NodeContext, Tensor, lowers, numbers_in

_SAME_NAMES = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Expm1 Floor IsNaN Log Log1p
    Mul Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Sqrt Sub Tan Tanh Where
    """
_FUNCTIONS = {
    **{name: name.lower() for name in _SAME_NAMES.split()},
    **{name: f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}


def _elementwise(function: str, node: NodeContext, *operands: Tensor) -> Tensor:
    return node.graph.apply(function, *operands)


def _folded(function: str, node: NodeContext, *operands: Tensor) -> Tensor:
    return reduce(lambda a, b: a.apply(function, b), operands)


for _name, _function in _FUNCTIONS.items():
    lowers(_name)(partial(_elementwise, _function))
for _name, _function in (("Sum", "add"), ("Max", "maximum"), ("Min", "minimum")):
    lowers(_name)(partial(_folded, _function))
lowers("Mean")(lambda node, *xs: _folded("add", node, *xs) / len(xs))
lowers("Identity")(lambda node, x: x)
lowers("Mod")(lambda node, a, b, fmod=0: a.apply("fmod" if fmod else "remainder", b))
lowers("Cast")(lambda node, x, to, saturate=1, round_mode="": x.astype(type_named(to)))
lowers("CastLike")(lambda node, x, like, saturate=1, round_mode="": x.astype(like.dtype))


@lowers("Constant")
def _constant(node: NodeContext, **given: Array | float | list[float]) -> Tensor:
    ((kind, value),) = given.items()
    if kind not in ("value", "value_int", "value_ints", "value_float", "value_floats"):
        raise UnsupportedError(f"it has a {kind}")
    return node.graph.literal(
        node.graph.scope,
        np.asarray(value, "float32" if "float" in kind else "int64" if "int" in kind else None),
    )


@lowers("BitShift")
def _shift(node: NodeContext, x: Tensor, count: Tensor, direction: str) -> Tensor:
    return x.apply(f"shift_{direction.lower()}", count)


@lowers("Pow")
def _power(node: NodeContext, x: Tensor, exponent: Tensor) -> Tensor:
    dtype = scalars.wide_type(x.dtype) if ir.is_float(x.dtype) else "float64"
    if x.dtype.endswith("int64"):
        dtype = x.dtype  # No float holds all of its values, so only a small constant power works.
        if ir.is_float(exponent.dtype):
            raise UnsupportedError("it takes a float power of an int64")
    return x.astype(dtype).apply("pow", exponent.astype(dtype)).astype(x.dtype)


@lowers("IsInf")
def _is_infinite(
    node: NodeContext, x: Tensor, detect_negative: int = 1, detect_positive: int = 1
) -> Tensor:
    wanted = [-math.inf] * detect_negative + [math.inf] * detect_positive
    return _folded(
        "bitwise_or",
        node,
        node.graph.full(x.shape, False, "bool"),
        *(x.apply("eq", end) for end in wanted),
    )


@lowers("Clip")
def _clip(
    node: NodeContext,
    x: Tensor,
    min: Tensor | float | None = None,
    max: Tensor | float | None = None,
) -> Tensor:
    x = x if min is None else x.apply("maximum", min)
    return x if max is None else x.apply("minimum", max)


@lowers("Softplus")
def _softplus(node: NodeContext, x: Tensor) -> Tensor:
    """The standard's own definition overflows for a large input."""
    return x.apply("relu") + x.apply("abs").apply("neg").apply("exp").apply("log1p")


@lowers("Dropout")
def _dropout(
    node: NodeContext,
    x: Tensor,
    ratio: object = None,
    training: Tensor | None = None,
    seed: int = 0,
) -> list[Tensor]:
    if any(numbers_in(training)):
        raise UnsupportedError("it draws random numbers")
    return [x, node.graph.full(x.shape, 1, "bool" if node.version >= 10 else x.dtype)]


def _log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The standard's own definition overflows for a large input."""
    x = x.widened() if ir.is_float(x.dtype) else x.astype("float64")
    top = layers.reduction(x, axes, tirx.Max)
    shift = x.graph.apply("where", top.apply("isinf"), 0, top)
    return layers.reduction((x - shift).apply("exp"), axes).apply("log") + shift


def _reduction(
    function: Callable[..., Tensor],
    node: NodeContext,
    x: Tensor,
    axes: Listed = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = [axis_of(x, axis) for axis in numbers_in(axes)]
    chosen = chosen or ([] if noop_with_empty_axes else list(range(len(x.shape))))
    found = function(x, chosen)
    shape = [dim for n, dim in enumerate(found.shape) if keepdims or n not in chosen]
    return reshape(found, shape).astype(x.dtype)


for _name, _operator in (
    ("Sum", tirx.Add),
    ("Prod", tirx.Mul),
    ("Max", tirx.Max),
    ("Min", tirx.Min),
):
    lowers(f"Reduce{_name}")(partial(_reduction, partial(layers.reduction, operator=_operator)))
lowers("ReduceMean")(partial(_reduction, layers.mean))
lowers("ReduceLogSumExp")(partial(_reduction, _log_sum_exp))


def _position(
    operator: type[Expr],
    node: NodeContext,
    x: Tensor,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    found = layers.position_of_extreme(x, axis, operator, bool(select_last_index))
    return found if keepdims else reshape(found, replaced(x.shape, axis_of(x, axis)))


def _scan(
    combine: str, node: NodeContext, x: Tensor, axis: Tensor, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    along = axis_of(x, *numbers_in(axis))
    terms = movement.flip(x, [along] * reverse)
    if exclusive:
        shifts = [int(n == along) for n in range(len(x.shape))]
        terms = movement.pad(terms, shifts, [-shift for shift in shifts], int(combine == "mul"))
    return movement.flip(layers.scan(terms, along, combine), [along] * reverse).astype(x.dtype)


lowers("ArgMax")(partial(_position, tirx.Max))
lowers("ArgMin")(partial(_position, tirx.Min))
lowers("CumSum")(partial(_scan, "add"))
lowers("CumProd")(partial(_scan, "mul"))


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Returns a scale or a zero point so that it broadcasts against what it quantizes."""
    if all(map(is_one, parameter.shape)):
        return reshape(parameter, [])
    axis = axis_of(x, axis)
    if not block_size:
        return movement.along(parameter, axis, len(x.shape))
    return movement.view(parameter, x.shape, lambda at: replaced(at, axis, at[axis] // block_size))


@lowers("DequantizeLinear")
def _dequantize(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    values = x.astype("float32")
    if zero is not None:
        values = values - _spread(zero, x, axis, block_size).astype("float32")
    scaled = values * _spread(scale, x, axis, block_size).astype("float32")
    return scaled.astype(type_named(output_dtype) if output_dtype else scale.dtype)


@lowers("QuantizeLinear")
def _quantize(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = (
        zero.dtype if zero is not None else type_named(output_dtype) if output_dtype else "uint8"
    )
    steps = (x.astype(scale.dtype) / _spread(scale, x, axis, block_size)).apply("round").widened()
    if zero is not None:
        steps = steps + _spread(zero, x, axis, block_size).astype(steps.dtype)
    return _clip(node, steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
