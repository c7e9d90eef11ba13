"""ATen's reductions and layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import tirx

from ...ir import Expr
from ..graphs import layers, movement
from ..graphs.dimensions import Dim, Shape, UnsupportedError, exact_quotient
from ..graphs.layers import SlidingWindow
from ..graphs.movement import reshape
from .elementwise import add
from .registry import Inferred, Results, Tensor, lowers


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


lowers("sum prims.sum")(partial(_reduce, tirx.Add))
lowers("prod prims.prod")(partial(_reduce, tirx.Mul))
lowers("amax max.default prims.amax")(partial(_reduce, tirx.Max))
lowers("amin min.default prims.amin")(partial(_reduce, tirx.Min))


@lowers("mean")
def _mean(out: Inferred, x: Tensor, axes: Sequence[int] | None = None, *_: object) -> Tensor:
    return reshape(layers.mean(out.operand(x), _axes(x, axes)), out.shape)


@lowers("prims.var")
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
    lowers(f"arg{_name}")(partial(_position, _operator))
    lowers(f"{_name}.dim")(partial(_extreme_and_position, _operator))
lowers("cumsum")(lambda out, x, axis: layers.scan(x.astype(out.dtype), axis, "add"))
lowers("cumprod")(lambda out, x, axis: layers.scan(x.astype(out.dtype), axis, "mul"))
lowers("_softmax")(lambda out, x, axis, _: layers.softmax_parts(x, axis)[0])
lowers("_log_softmax")(lambda out, x, axis, _: layers.log_softmax(x, axis))
lowers("mm.default bmm.default mv dot")(lambda out, a, b: layers.matmul(a, b))
lowers("_int_mm")(lambda out, a, b: layers.matmul(a, b, "int32"))


@lowers("_safe_softmax")
def _safe_softmax(out: Inferred, x: Tensor, axis: int, *_: object) -> Tensor:
    return layers.zero_where_all_masked(*layers.softmax_parts(out.operand(x), axis))


@lowers("addmm.default baddbmm.default")
def _add_product(
    out: Inferred, addend: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    product = layers.matmul(a, b)
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else add("add", out, product, addend, beta)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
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


@lowers("native_layer_norm")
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


@lowers("_native_batch_norm_legit_no_training")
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


@lowers("convolution")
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
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@lowers("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_pool(out: Inferred, x: Tensor, counts: Sequence[Dim]) -> Tensor:
    """PyTorch's own decomposition changes strides in place. The windows are averaged by axis."""
    for axis in range(len(x.shape) - len(counts), len(x.shape)):
        length, count = x.shape[axis], out.shape[axis]
        if (size := exact_quotient(length, count)) is not None:
            windows = reshape(x, movement.replaced(x.shape, axis, count, size))
            x = movement.select(layers.mean(windows, [axis + 1]), axis + 1, 0)
        elif isinstance(length, int) and isinstance(count, int):
            bounds = [(n * length // count, -(-(n + 1) * length // count)) for n in range(count)]
            parts = [layers.mean(movement.sliced(x, axis, a, b - a), [axis]) for a, b in bounds]
            x = movement.concatenate(parts, axis)
        else:
            raise UnsupportedError("its windows differ in length, and depend on sizes")
    return x
