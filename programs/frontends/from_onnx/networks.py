"""ONNX's layers: products, convolutions, pools and norms."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tvm import tirx

from ..graphs import layers, movement
from ..graphs.dimensions import Dim, UnsupportedError, canonical
from ..graphs.layers import SlidingWindow
from ..graphs.movement import along, axis_of, reshape
from .registry import NodeContext, Tensor, lowers

_SAME = ("SAME_UPPER", "SAME_LOWER")

lowers("MatMul")(lambda node, a, b: layers.matmul(a, b).astype(a.dtype))


@lowers("Gemm")
def _gemm(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    result = layers.matmul(
        movement.transpose(a) if transA else a, movement.transpose(b) if transB else b
    )
    result = result if alpha == 1 else result * alpha
    addend = None if c is None or beta == 0 else c if beta == 1 else c.widened() * beta
    return layers.scale_and_shift(result, None, addend).astype(a.dtype)


def _less_zero_point(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    if zero is None:
        return x
    return x.astype("int16") - (
        along(zero, axis_of(x, axis), len(x.shape)) if len(zero.shape) == 1 else zero
    ).astype("int16")


@lowers("MatMulInteger")
def _integer_matmul(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
) -> Tensor:
    return layers.matmul(_less_zero_point(a, a_zero, -2), _less_zero_point(b, b_zero, -1), "int32")


def _halves(totals: Sequence[Dim], auto_pad: str) -> dict[str, list[Dim]]:
    less = [canonical(total // 2) for total in totals]
    more = [canonical(total - half) for total, half in zip(totals, less, strict=True)]
    return (
        {"before": less, "after": more}
        if auto_pad == "SAME_UPPER"
        else {"before": more, "after": less}
    )


def _window(
    x: Tensor,
    taps: Sequence[Dim],
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    kernel_shape: object = None,
) -> SlidingWindow:
    rank = len(taps)
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    window = SlidingWindow(
        taps, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    )
    if auto_pad not in _SAME:
        return window
    axes = zip(x.shape[2:], window.strides, window.spans, strict=True)
    totals = [canonical(tirx.max((n - 1) // step * step + span - n, 0)) for n, step, span in axes]
    return replace(window, **_halves(totals, auto_pad))


def _with_bias(result: Tensor, bias: Tensor | None, dtype: str) -> Tensor:
    return layers.scale_and_shift(result, None, bias and along(bias, 1, len(result.shape))).astype(
        dtype
    )


@lowers("Conv")
def _convolution(
    node: NodeContext,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    **window: Any,
) -> Tensor:
    return _with_bias(
        layers.convolution(x, w, _window(x, w.shape[2:], **window), group), bias, x.dtype
    )


@lowers("ConvInteger")
def _integer_convolution(
    node: NodeContext,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    group: int = 1,
    **window: Any,
) -> Tensor:
    operands = _less_zero_point(x, x_zero, 0), _less_zero_point(w, w_zero, 0)
    return layers.convolution(*operands, _window(x, w.shape[2:], **window), group, "int32")


@lowers("ConvTranspose")
def _transposed_convolution(
    node: NodeContext,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    output_padding: Sequence[int] = (),
    output_shape: Sequence[Dim] = (),
    **options: Any,
) -> Tensor:
    window, extra = _window(x, w.shape[2:], **options), output_padding or [0] * len(w.shape[2:])
    axes = list(zip(x.shape[2:], window.strides, window.spans, extra, strict=True))
    if wanted := output_shape[-len(axes) :] or [
        n * step for n, step, _, _ in axes if auto_pad in _SAME
    ]:
        whole = [(n - 1) * step + span + more for n, step, span, more in axes]
        totals = [canonical(a - b) for a, b in zip(whole, wanted, strict=True)]
        # A result that is to be larger than the products reach grows at its end.
        window = replace(window, **_halves([canonical(tirx.max(n, 0)) for n in totals], auto_pad))
        extra = [canonical(more - tirx.min(n, 0)) for more, n in zip(extra, totals, strict=True)]
    window = replace(
        window, after=[cut - more for cut, more in zip(window.after, extra, strict=True)]
    )
    return _with_bias(layers.transposed_convolution(x, w, window, group), bias, x.dtype)


@lowers("MaxPool")
def _max_pool(
    node: NodeContext,
    x: Tensor,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    storage_order: int = 0,
    **options: Any,
) -> Tensor:
    window = _window(x, kernel_shape, **options)
    rounds_up = ceil_mode and options.get("auto_pad", "NOTSET") == "NOTSET"
    return layers.pool(x, window.rounded_up(x.shape) if rounds_up else window, tirx.Max)


@lowers("AveragePool")
def _average_pool(
    node: NodeContext,
    x: Tensor,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **options: Any,
) -> Tensor:
    rounds_up = bool(ceil_mode) and options.get("auto_pad", "NOTSET") == "NOTSET"
    if rounds_up and count_include_pad and max(options.get("dilations", [1])) > 1:
        raise UnsupportedError("runtimes disagree on what a last, dilated window counts")
    return layers.average_pool(
        x, _window(x, kernel_shape, **options), rounds_up, bool(count_include_pad)
    ).astype(x.dtype)


def _pixels(x: Tensor) -> range:
    return range(2, len(x.shape))


lowers("GlobalAveragePool")(lambda node, x: layers.mean(x, _pixels(x)).astype(x.dtype))
lowers("GlobalMaxPool")(lambda node, x: layers.reduction(x, _pixels(x), tirx.Max).astype(x.dtype))


def _softmax(
    function: Callable[[Tensor, int], Tensor], node: NodeContext, x: Tensor, axis: int | None = None
) -> Tensor:
    if node.version >= 13:
        return function(x, -1 if axis is None else axis).astype(x.dtype)
    # Until then, a row was all the axes from the given one on.
    rows = reshape(
        x,
        [
            *x.shape[: (first := axis_of(x, 1 if axis is None else axis))],
            math.prod(x.shape[first:]),
        ],
    )
    return reshape(function(rows, -1), x.shape).astype(x.dtype)


lowers("Softmax")(partial(_softmax, lambda x, axis: layers.softmax_parts(x, axis)[0]))
lowers("LogSoftmax")(partial(_softmax, layers.log_softmax))


@lowers("LayerNormalization")
def _layer_norm(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    normalized, *statistics = layers.normalize(x, range(axis_of(x, axis), len(x.shape)), epsilon)
    return [
        layers.scale_and_shift(normalized, scale, shift).astype(x.dtype),
        *(own.astype("float32") for own in statistics),
    ]


@lowers("InstanceNormalization")
def _instance_norm(
    node: NodeContext, x: Tensor, scale: Tensor, shift: Tensor, epsilon: float = 1e-5
) -> Tensor:
    normalized = layers.normalize(x, _pixels(x), epsilon)[0]
    return _with_bias(
        layers.scale_and_shift(normalized, along(scale, 1, len(x.shape)), None), shift, x.dtype
    )


@lowers("BatchNormalization")
def _batch_norm(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    mean: Tensor,
    variance: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    if training_mode or not spatial:
        raise UnsupportedError("it is in training mode" if training_mode else "it is not spatial")
    return layers.batch_norm(x, scale, shift, mean, variance, epsilon).astype(x.dtype)


@lowers("LpNormalization")
def _unit_length(node: NodeContext, x: Tensor, axis: int = -1, p: int = 2) -> Tensor:
    wide = x.widened()
    norms = (
        layers.reduction(wide * wide, [axis]).apply("sqrt")
        if p == 2
        else layers.reduction(wide.apply("abs"), [axis])
    )
    return node.graph.apply("where", norms.apply("eq", 0), 0, wide / norms).astype(x.dtype)
