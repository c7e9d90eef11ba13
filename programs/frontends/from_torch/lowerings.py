"""The operators of ATen and of PyTorch's primitives that are lowered directly.

All others reach these through PyTorch's own decompositions. A lowering takes what PyTorch has
inferred about the result, and then the operator's arguments. Its result is cast and broadcast.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from tvm import tirx

from ... import ir
from ...ir import Expr
from ..graphs import layers, movement, scalars
from ..graphs.dimensions import Dim, Shape, UnsupportedError, canonical, is_never_negative
from ..graphs.graph import GraphTensor, Index, Operand, TensorGraph
from ..graphs.layers import SlidingWindow
from ..graphs.movement import axis_of, replaced, reshape

Tensor: TypeAlias = GraphTensor
Results: TypeAlias = Sequence[GraphTensor | None]
"""None stands for a result that is not computed, which is fine as long as nothing uses it."""
_Lowering = TypeVar("_Lowering", bound=Callable[..., Any])

LOWERINGS: dict[str, Callable[..., Any]] = {}
"""By an operator's name with its overload, or without one for all of its overloads."""


@dataclass(frozen=True)
class Inferred:
    """The shapes of an operator's results, and the type of the first."""

    graph: TensorGraph
    shapes: Sequence[Shape]
    dtype: str
    promoted: Callable[[], str]
    """Returns the type in which PyTorch compares the first two arguments."""

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def operand(self, x: Operand, dtype: str | None = None) -> Tensor:
        """Returns a tensor or a number in a type, by default that of the result's arithmetic."""
        dtype = dtype or scalars.wide_type(self.dtype)
        return x.astype(dtype) if isinstance(x, GraphTensor) else self.graph.full((), x, dtype)


def _lowers(names: str) -> Callable[[_Lowering], _Lowering]:
    def register(function: _Lowering) -> _Lowering:
        for name in names.split():
            LOWERINGS[name if name.startswith("prims.") else f"aten.{name}"] = function
        return function

    return register


def _elementwise(function: str, out: Inferred, *operands: Operand) -> Tensor:
    return out.graph.apply(function, *map(out.operand, operands))


def _comparison(function: str, out: Inferred, a: Operand, b: Operand) -> Tensor:
    return out.operand(a, out.promoted()).apply(function, out.operand(b, out.promoted()))


_ALIASES = {"bitwise_left_shift": "shift_left", "bitwise_right_shift": "shift_right"}
_ALIASES |= {f"logical_{name}": f"bitwise_{name}" for name in ("and", "or", "xor", "not")}
_ALIASES |= {"shift_right_arithmetic": "shift_right", "floor_divide": "floor_divide"}
for _name in (
    scalars.FUNCTIONS.keys() - {"where", "isnan", "isinf", "round", "sign"} | _ALIASES.keys()
):
    _is_comparison = _name in ("eq", "ne", "lt", "le", "gt", "ge")
    _lowers(f"{_name} prims.{_name}")(
        partial(_comparison if _is_comparison else _elementwise, _ALIASES.get(_name, _name))
    )
_lowers("round.default prims.round")(partial(_elementwise, "round"))
_lowers("isnan")(lambda out, x: x.apply("isnan"))
_lowers("isinf")(lambda out, x: x.apply("isinf"))
_lowers("prims.isfinite")(lambda out, x: x.apply("abs").apply("lt", math.inf))


@_lowers("sign prims.sign")
def _sign(out: Inferred, x: Tensor) -> Tensor:
    return out.graph.apply("where", x.apply("isnan"), 0, x.apply("sign"))


def _add(function: str, out: Inferred, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    is_scaled = not isinstance(alpha, int | float) or alpha != 1
    return _elementwise(function, out, a, _elementwise("mul", out, b, alpha) if is_scaled else b)


_lowers("add")(partial(_add, "add"))
_lowers("sub")(partial(_add, "sub"))


@_lowers("div")
def _divide(out: Inferred, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    quotient = _elementwise("floor_divide" if rounding_mode == "floor" else "div", out, a, b)
    return quotient.apply("trunc") if rounding_mode == "trunc" else quotient


@_lowers("pow")
def _power(out: Inferred, x: Operand, exponent: Operand) -> Tensor:
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return _elementwise("sqrt" if exponent > 0 else "rsqrt", out, x)
    return _elementwise("pow", out, x, exponent)


@_lowers("where.self prims.where")
def _where(out: Inferred, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return out.graph.apply("where", condition.astype("bool"), out.operand(a), out.operand(b))


@_lowers("clamp")
def _clamp(out: Inferred, x: Tensor, low: "Operand | None", high: "Operand | None") -> Tensor:
    x = x if low is None else _elementwise("maximum", out, x, low)
    return x if high is None else _elementwise("minimum", out, x, high)


@_lowers("_to_copy clone alias detach lift_fresh lift_fresh_copy expand prims.clone prims.view_of")
@_lowers("prims.convert_element_type")
def _same(out: Inferred, x: Tensor, *_: object, implicit: bool = False) -> Tensor:
    return x


_lowers("copy")(lambda out, old, new, _: new)
_lowers("fill")(lambda out, x, value: out.operand(value, out.dtype))
_lowers("full full_like")(lambda out, _, value: out.operand(value, out.dtype))
_lowers("new_full")(lambda out, x, shape, value: out.operand(value, out.dtype))
_lowers("scalar_tensor prims.scalar_tensor")(lambda out, value: out.operand(value, out.dtype))
_lowers("ones ones_like new_ones")(lambda out, *_: out.operand(1))
_lowers("zeros zeros_like new_zeros empty empty_like new_empty")(lambda out, *_: out.operand(0))


@_lowers("prims.iota")
def _iota(out: Inferred, length: Dim, start: Operand, step: Operand) -> Tensor:
    counted = movement.positions(out.graph, out.shape[0])
    return counted if (start, step) == (0, 1) else counted * step + start


@_lowers("view.default _unsafe_view reshape squeeze unsqueeze prims.reshape prims.squeeze")
@_lowers("prims.split_dim prims.collapse_view")
def _reshape(out: Inferred, x: Tensor, *_: object) -> Tensor:
    return reshape(x, out.shape)


_lowers("permute prims.transpose")(lambda out, x, order: movement.permute(x, order))
_lowers("transpose.int")(lambda out, x, first, second: movement.transpose(x, first, second))
_lowers("t")(lambda out, x: movement.transpose(x, 0, -1))
_lowers("flip prims.rev")(lambda out, x, axes: movement.flip(x, axes))
_lowers("repeat")(lambda out, x, repeats: movement.tile(x, repeats))
_lowers("tril")(lambda out, x, diagonal: movement.triangle(x, diagonal, is_upper=False))
_lowers("triu")(lambda out, x, diagonal: movement.triangle(x, diagonal, is_upper=True))


@_lowers("prims.broadcast_in_dim")
def _broadcast_in_dim(out: Inferred, x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    return reshape(x, [x.shape[axes.index(n)] if n in axes else 1 for n in range(len(shape))])


def _start_of(start: Dim | None, dim: Dim) -> Dim:
    """Returns the position that a slice starts at, given that it is not empty."""
    if start is None or is_never_negative(start := canonical(start)):
        return 0 if start is None else start
    counted = tirx.if_then_else(ir.cast(start, "int32") < 0, tirx.max(start + dim, 0), start)
    return canonical(tirx.max(start + dim, 0) if isinstance(start, int) else counted)


@_lowers("slice.Tensor")
def _slice(
    out: Inferred, x: Tensor, axis: int, start: Dim | None, end: Dim | None, step: Dim
) -> Tensor:
    axis = axis_of(x, axis)
    return movement.sliced(x, axis, _start_of(start, x.shape[axis]), out.shape[axis], step)


@_lowers("select.int")
def _select(out: Inferred, x: Tensor, axis: int, position: Dim) -> Tensor:
    axis = axis_of(x, axis)
    is_counted_back = isinstance(position, int) and position < 0
    start = position + x.shape[axis] if is_counted_back else _start_of(position, x.shape[axis])
    return movement.select(x, axis, start)


@_lowers("split.Tensor split_with_sizes")
def _split(out: Inferred, x: Tensor, _: object, axis: int) -> Results:
    return movement.split(x, axis_of(x, axis), [shape[axis] for shape in out.shapes])


@_lowers("unfold")
def _unfold(out: Inferred, x: Tensor, axis: int, length: Dim, step: int) -> Tensor:
    if not x.shape:
        return x
    axis = axis_of(x, axis)
    return movement.view(x, out.shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@_lowers("diagonal")
def _diagonal(out: Inferred, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = [axis_of(x, first), axis_of(x, second)]
    x = movement.permute(x, [*(n for n in range(len(x.shape)) if n not in axes), *axes])
    return movement.view(
        x, out.shape, lambda at: [*at[:-1], at[-1] - min(offset, 0), at[-1] + max(offset, 0)]
    )


@_lowers("slice_scatter")
def _slice_scatter(
    out: Inferred, x: Tensor, part: Tensor, axis: int, start: Dim | None, end: Dim | None, step: int
) -> Tensor:
    axis, part = axis_of(x, axis), part.astype(x.dtype)
    first, length = _start_of(start, x.shape[axis]), part.shape[axis]

    def element(at: Index) -> Expr:
        inside = at[axis] - first
        tests = [inside >= 0, inside < length * step, scalars.is_multiple(inside, step)]
        return scalars.choose(
            tests, lambda: part[replaced(at, axis, inside // step)], lambda: x[at]
        )

    return x if ir.constant_int(length) == 0 else out.graph.compute("update", x.shape, element)


@_lowers("select_scatter")
def _select_scatter(out: Inferred, x: Tensor, part: Tensor, axis: int, position: Dim) -> Tensor:
    part = reshape(part, replaced(x.shape, axis_of(x, axis), 1))
    return _slice_scatter(out, x, part, axis, position, None, 1)


@_lowers("cat prims.cat")
def _concatenate(out: Inferred, parts: Sequence[Tensor], axis: int) -> Tensor:
    # PyTorch passes over an empty vector, whatever the rank of the others.
    kept = [part.astype(out.dtype) for part in parts if len(part.shape) == len(out.shape)]
    return movement.concatenate(kept, axis_of(kept[0], axis))


@_lowers("constant_pad_nd")
def _pad(out: Inferred, x: Tensor, widths: Sequence[Dim], value: float) -> Tensor:
    return movement.pad(x, widths[-2::-2], widths[::-2], value)


_lowers("embedding")(lambda out, table, positions, *_: movement.take(table, 0, positions))


@_lowers("index_select")
def _index_select(out: Inferred, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    found = movement.take(reshape(x, x.shape or [1]), axis_of(x, axis), reshape(positions, [-1]))
    return reshape(found, out.shape)


@_lowers("gather.default")
def _gather(out: Inferred, x: Tensor, axis: int, positions: Tensor, sparse_grad: bool) -> Tensor:
    x, positions = (reshape(own, own.shape or [1]) for own in (x, positions))
    return reshape(movement.take_along(x, axis_of(x, axis), positions), out.shape)


def _advanced_index(x: Tensor, indices: Results) -> tuple[list[Dim], Callable[[Index], Index]]:
    """Returns the shape of ``x[indices]``, and the element of ``x`` at each index of that."""
    given = {n: own for n, own in enumerate(indices) if own is not None}
    if not all(own.dtype in ("int32", "int64") for own in given.values()):
        raise UnsupportedError("it is indexed by a mask")
    given = {n: movement.from_the_end(own, x.shape[n]) for n, own in given.items()}
    block = x.graph.broadcast([own.shape for own in given.values()])
    others = [n for n in range(len(x.shape)) if n not in given]
    # The indexed axes keep their place only if they are neighbours.
    start = min(given) if max(given) - min(given) < len(given) else 0

    def source(at: Index) -> Index:
        inner, rest = at[start : start + len(block)], iter([*at[:start], *at[start + len(block) :]])
        return [
            given[n].broadcast_at(inner) if n in given else next(rest) for n in range(len(x.shape))
        ]

    kept = [x.shape[n] for n in others]
    return [*kept[:start], *block, *kept[start:]], source


_lowers("index.Tensor _unsafe_index")(
    lambda out, x, at: movement.gather(x, *_advanced_index(x, at))
)


@_lowers("index_put _unsafe_index_put")
def _index_put(
    out: Inferred, x: Tensor, indices: Results, values: Tensor, accumulate: bool
) -> Tensor:
    shape, target = _advanced_index(x, indices)
    values = reshape(values.astype(x.dtype), values.shape[max(len(values.shape) - len(shape), 0) :])
    return movement.scatter(x, movement.broadcast_to(values, shape), target, "add" * accumulate)


def _scatter(
    combine: str, out: Inferred, x: Tensor, axis: int, positions: Tensor, values: Operand
) -> Tensor:
    x, positions = (reshape(own, own.shape or [1]) for own in (x, positions))
    source, axis = out.operand(values, x.dtype), axis_of(x, axis)
    if ir.constant_int(math.prod(positions.shape)) == 0:
        return reshape(x, out.shape)
    part = movement.view(source, positions.shape, lambda at: at[: len(source.shape)])
    return reshape(
        movement.scatter(x, part, lambda at: replaced(at, axis, positions[at]), combine), out.shape
    )


_lowers("scatter.src scatter.value")(partial(_scatter, ""))
_lowers("scatter_add")(partial(_scatter, "add"))


def _axes(x: Tensor, axes: int | Sequence[int] | None) -> Sequence[int]:
    return [axes] if isinstance(axes, int) else axes or range(len(x.shape))


def _reduce(
    operator: type[Expr],
    out: Inferred,
    x: Tensor,
    axes: Any = None,
    *_: object,
    output_dtype: object = None,
) -> Tensor:
    # A truth value is summed with "or", and multiplied with "and".
    on_bool = {tirx.Add: tirx.Max, tirx.Mul: tirx.Min}.get(operator, operator)
    found = layers.reduction(
        x.astype(out.dtype), _axes(x, axes), on_bool if out.dtype == "bool" else operator
    )
    return reshape(found, out.shape)


_lowers("sum prims.sum")(partial(_reduce, tirx.Add))
_lowers("prod prims.prod")(partial(_reduce, tirx.Mul))
_lowers("amax max.default prims.amax")(partial(_reduce, tirx.Max))
_lowers("amin min.default prims.amin")(partial(_reduce, tirx.Min))


@_lowers("mean")
def _mean(out: Inferred, x: Tensor, axes: Sequence[int] | None = None, *_: object) -> Tensor:
    return reshape(layers.mean(out.operand(x), _axes(x, axes)), out.shape)


@_lowers("prims.var")
def _variance(
    out: Inferred,
    x: Tensor,
    axes: Sequence[int] | None,
    correction: float | None,
    output_dtype: object,
) -> Tensor:
    centred = x.widened() - layers.mean(x, axes := _axes(x, axes))
    count = out.operand(layers.count_of(x, axes)) - (1 if correction is None else correction)
    return reshape(layers.reduction(centred * centred, axes) / count.apply("relu"), out.shape)


def _position(
    operator: type[Expr], out: Inferred, x: Tensor, axis: int | None, keepdim: bool
) -> Tensor:
    x = reshape(x, [-1]) if axis is None or not x.shape else x
    return reshape(layers.position_of_extreme(x, axis or 0, operator), out.shape)


def _extreme_and_position(
    operator: type[Expr], out: Inferred, x: Tensor, axis: int, keepdim: bool
) -> Results:
    return _reduce(operator, out, x, axis), _position(operator, out, x, axis, keepdim)


for _name, _operator in (("max", tirx.Max), ("min", tirx.Min)):
    _lowers(f"arg{_name}")(partial(_position, _operator))
    _lowers(f"{_name}.dim")(partial(_extreme_and_position, _operator))
_lowers("cumsum")(lambda out, x, axis: layers.scan(x.astype(out.dtype), axis, "add"))
_lowers("cumprod")(lambda out, x, axis: layers.scan(x.astype(out.dtype), axis, "mul"))
_lowers("_softmax")(lambda out, x, axis, _: layers.softmax_parts(x, axis)[0])
_lowers("_log_softmax")(lambda out, x, axis, _: layers.log_softmax(x, axis))
_lowers("mm.default bmm.default mv dot")(lambda out, a, b: layers.matmul(a, b))
_lowers("_int_mm")(lambda out, a, b: layers.matmul(a, b, "int32"))


@_lowers("_safe_softmax")
def _safe_softmax(out: Inferred, x: Tensor, axis: int, *_: object) -> Tensor:
    return layers.zero_where_all_masked(*layers.softmax_parts(out.operand(x), axis))


@_lowers("addmm.default baddbmm.default")
def _add_product(
    out: Inferred, addend: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    product = layers.matmul(a, b)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else _add("add", out, product, addend, beta)


@_lowers("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    out: Inferred,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
) -> Results:
    if dropout:
        raise UnsupportedError("it draws random numbers")
    if scale is None and isinstance(q.shape[-1], int):
        scale = q.shape[-1] ** -0.5
    factor = out.operand(q.shape[-1]).apply("rsqrt") if scale is None else scale
    return layers.attention(q, k, v, attn_mask, is_causal, factor), None


@_lowers("native_layer_norm")
def _layer_norm(
    out: Inferred,
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
) -> Results:
    normalized, *statistics = layers.normalize(x, range(-len(shape), 0), epsilon)
    return layers.scale_and_shift(normalized, weight, bias), *statistics


@_lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    out: Inferred,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centre: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> Results:
    return layers.batch_norm(x, weight, bias, centre, variance, epsilon), None, None


def _window(rank: int, *fields: Sequence[Any]) -> SlidingWindow:
    """Takes the taps, strides, dilations and padding. One number stands for every axis."""
    taps, strides, dilations, padding = (list(own) * (rank // len(own)) for own in fields)
    return SlidingWindow(taps, strides, dilations, padding, padding)


@_lowers("convolution")
def _convolution(out: Inferred, x: Tensor, w: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    strides, padding, dilations, is_transposed, extra, groups = options
    window = _window(rank := len(w.shape) - 2, w.shape[2:], strides, dilations, padding)
    if is_transposed:
        after = [
            cut - more for cut, more in zip(window.after, extra * (rank // len(extra)), strict=True)
        ]
        window = SlidingWindow(window.taps, window.strides, window.dilations, window.before, after)
    result = (layers.transposed_convolution if is_transposed else layers.convolution)(
        x, w, window, groups
    )
    return layers.scale_and_shift(result, None, bias and movement.along(bias, 1, rank + 2))


def _max_pool(rank: int, out: Inferred, x: Tensor, *options: Any) -> Results:
    taps, strides, padding, dilations, rounds_up = options
    window = _window(rank, taps, strides or taps, dilations, padding)
    return layers.pool(x, window.rounded_up(x.shape) if rounds_up else window, tirx.Max), None


def _average_pool(rank: int, out: Inferred, x: Tensor, *options: Any) -> Tensor:
    taps, strides, padding, rounds_up, counts_padding, divisor = options
    window = _window(rank, taps, strides or taps, [1], padding)
    if divisor is None:
        return layers.average_pool(x, window, rounds_up, counts_padding)
    return layers.pool(x, window.rounded_up(x.shape) if rounds_up else window, tirx.Add) / divisor


for _rank in (2, 3):
    _lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    _lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
