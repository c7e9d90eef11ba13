"""Each workload as a skilled user would call it in NumPy and PyTorch. This does not import TVM.

These calls are the baselines that kernels are timed beside.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ..dtypes import Array, numpy_type
from ..signature import ArgumentValue

if TYPE_CHECKING:
    from torch import Tensor

Calls: TypeAlias = dict[str, Callable[[], ArgumentValue]]
"""The ways in which a library computes a workload on given inputs, by label."""
LIBRARIES = ("numpy", "torch")


def _numpy_softmax(x: Array) -> Array:
    powers = x - x.max(-1, keepdims=True)
    np.exp(powers, out=powers)
    powers /= powers.sum(-1, keepdims=True)
    return powers


def _numpy_product(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a @ b
    # BLAS is many times faster than NumPy's integer loop, and exact while the sums are short.
    if a.itemsize == 1 and a.shape[-1] * int(np.iinfo(a.dtype).max + 1) ** 2 <= 2**24:
        return (a.astype(np.float32) @ b.astype(np.float32)).astype(np.int32)
    return np.matmul(a, b, dtype=a.dtype if a.itemsize >= 4 else np.int32)


def _numpy_calls(workload: str, a: Array, *rest: Array) -> Calls:
    def layer_norm() -> Array:
        centred = a - a.mean(-1, keepdims=True)
        variance = np.square(centred).mean(-1, keepdims=True)
        return centred / np.sqrt(variance + 1e-5) * rest[0] + rest[1]

    calls: Calls = {
        "matmul": lambda: _numpy_product(a, rest[0]),
        "int8_matmul_add": lambda: _numpy_product(a, rest[0].T) + rest[1],
        "batch_matmul": lambda: _numpy_product(a, rest[0].mT),
        "softmax": lambda: _numpy_softmax(a),
        "layer_norm": layer_norm,
        "attention": lambda: _numpy_softmax(a @ rest[0].mT * a.shape[-1] ** -0.5) @ rest[1],
    }
    return {"numpy": calls[workload]} if workload in calls else {}


def _torch_calls(
    workload: str, options: Mapping[str, object], a: "Tensor", *rest: "Tensor"
) -> Calls:
    import torch

    functional, fused = torch.nn.functional, torch.ops.mkldnn
    stride, padding, dilation = ([options.get(n, 1)] * 2 for n in ("stride", "padding", "dilation"))
    match workload:
        case "matmul" | "batch_matmul":
            b = rest[0] if workload == "matmul" else rest[0].mT
            multiply = torch._int_mm if a.dtype == torch.int8 else torch.matmul
            return {"torch": lambda: multiply(a, b)}
        case "int8_matmul_add":
            b, multiply = rest[0].T, torch._int_mm if a.dtype == torch.int8 else torch.matmul
            return {"torch": lambda: multiply(a, b).add_(rest[1])}
        case "dense_gelu":
            return {
                "torch": lambda: functional.gelu(functional.linear(a, *rest)),
                "torch fused": lambda: fused._linear_pointwise(a, *rest, "gelu", [], "none"),
            }
        case "conv_relu":
            operands = a.permute(0, 3, 1, 2), rest[0].permute(0, 3, 1, 2), rest[1]
            window: tuple[object, ...] = padding, stride, dilation, 1, "relu", [], ""
            return {
                "torch": lambda: (
                    functional.conv2d(*operands, stride, padding, dilation).relu_().movedim(1, 3)
                ),
                "torch fused": lambda: fused._convolution_pointwise(*operands, *window).movedim(
                    1, 3
                ),
            }
        case "depthwise":
            given = a.permute(0, 3, 1, 2), rest[0].unsqueeze(1), None, stride, padding, dilation
            return {"torch": lambda: functional.conv2d(*given, a.shape[3]).movedim(1, 3)}
        case "softmax":
            return {"torch": lambda: torch.softmax(a, -1)}
        case "layer_norm":
            return {"torch": lambda: functional.layer_norm(a, rest[0].shape, *rest)}
        case "attention":
            heads = [x[None] for x in (a, *rest)]
            return {"torch": lambda: functional.scaled_dot_product_attention(*heads)[0]}
    return {}


def as_tensor(array: Array) -> "Tensor":
    """Returns a tensor that shares an array's memory. PyTorch does not know NumPy's bfloat16."""
    import torch

    if str(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.uint16)).view(torch.bfloat16)
    return torch.as_tensor(array)


def as_array(tensor: "Tensor") -> Array:
    """Returns an array that shares a tensor's memory."""
    import torch

    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.uint16).numpy().view(numpy_type("bfloat16"))
    return tensor.detach().numpy()


def calls_of(
    library: str, workload: str, options: Mapping[str, object], inputs: Sequence[Array]
) -> Calls:
    """Returns a library's calls for a workload. There are none if it has no such operation."""
    workload = "matmul" if workload in ("matmul_prime", "matmul_f64", "gemv") else workload
    if library == "numpy":
        return _numpy_calls(workload, *inputs)
    return _torch_calls(workload, options, *map(as_tensor, inputs))
