"""The operators of ONNX Runtime's own that its quantizer and optimizer put into models."""

import math

from tvm import tirx

from ...ir import Expr
from ..graphs import layers, movement, scalars
from ..graphs.dimensions import Dim, UnsupportedError
from ..graphs.graph import Index
from ..graphs.movement import axis_of, reshape
from .registry import NodeContext, Tensor, lowers


@lowers("com.microsoft.MatMulNBits")
def _quantized_matmul(
    node: NodeContext,
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """``accuracy_level`` only permits less accuracy, so it is not used."""
    if groups is not None or bits not in (2, 4, 8):
        raise UnsupportedError(
            "it has group indices" if groups is not None else f"it has {bits} bits"
        )
    packed, scales = reshape(b, [N, -1]), reshape(scales, [N, -1])
    zeros = zeros and reshape(zeros, [N, -1])
    node.graph.same(scales.shape[1], blocks := -(-K // block_size))
    node.graph.same(packed.shape[1], blocks * block_size * bits // 8)

    def field(x: Tensor, row: Dim, column: Dim) -> Expr:
        shift = scalars.constant(column % (8 // bits) * bits, "uint8")
        byte = x[[row, column // (8 // bits)]]
        mask = scalars.constant(2**bits - 1, "uint8")
        return tirx.Cast(
            "float32", byte if bits == 8 else tirx.BitwiseAnd(tirx.RShift(byte, shift), mask)
        )

    def decoded(at: Index) -> Expr:
        block = [at[0], at[1] // block_size]
        zero = scalars.constant(2 ** (bits - 1), "float32")
        if zeros is not None:
            zero = (
                field(zeros, *block)
                if zeros.dtype == "uint8"
                else scalars.cast(zeros[block], "float32")
            )
        return tirx.Mul(tirx.Sub(field(packed, *at), zero), scalars.cast(scales[block], "float32"))

    # The space splits the axis itself, once it has moved the scales out of the sum.
    weights = node.graph.compute("decode", [N, K], decoded, splits=False)
    return layers.scale_and_shift(layers.matmul(a, movement.transpose(weights)), None, bias).astype(
        a.dtype
    )


def _plus(x: Tensor, *others: Tensor | None) -> Tensor:
    x = x.widened()
    for other in others:
        x = layers.scale_and_shift(x, None, other)
    return x


@lowers("com.microsoft.Gelu com.microsoft.BiasGelu")
def _gelu(node: NodeContext, x: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = _plus(x, bias)
    return (wide * 0.5 * ((wide * math.sqrt(0.5)).apply("erf") + 1)).astype(x.dtype)


@lowers("com.microsoft.FastGelu")
def _gelu_by_tanh(node: NodeContext, x: Tensor, bias: Tensor | None = None) -> Tensor:
    wide = _plus(x, bias)
    inner = (wide * wide * 0.044715 + 1) * wide * math.sqrt(2 / math.pi)
    return (wide * 0.5 * (inner.apply("tanh") + 1)).astype(x.dtype)


@lowers("com.microsoft.QuickGelu")
def _gelu_by_sigmoid(node: NodeContext, x: Tensor, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).apply("sigmoid")


@lowers("SimplifiedLayerNormalization")
def _rms_norm(
    node: NodeContext,
    x: Tensor,
    scale: Tensor,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    wide, axes = x.widened(), range(axis_of(x, axis), len(x.shape))
    inverse = (layers.mean(wide * wide, axes) + epsilon).apply("rsqrt")
    return layers.scale_and_shift(wide * inverse, scale, None).astype(scale.dtype)


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def _rms_norm_of_sum(
    node: NodeContext,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = _plus(x, skip, bias)
    return [_rms_norm(node, total, scale, epsilon=epsilon), None, None, total.astype(x.dtype)]


@lowers("com.microsoft.SkipLayerNormalization")
def _layer_norm_of_sum(
    node: NodeContext,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-12,
) -> list[Tensor | None]:
    total = _plus(x, skip, bias)
    result = layers.scale_and_shift(layers.normalize(total, [-1], epsilon)[0], scale, shift)
    return [result.astype(x.dtype), None, None, total.astype(x.dtype)]
