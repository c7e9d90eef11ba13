"""Each workload as a skilled user would call it in NumPy and in PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

Calls = dict[str, Callable[[], Any]]
tensor = torch.as_tensor


def matmul(a: Any, b: Any) -> Calls:
    x, y = tensor(a), tensor(b)
    return {"numpy": lambda: a @ b, "torch": lambda: x @ y}


def int8_matmul_add(a: Any, b: Any, c: Any) -> Calls:
    x, y, z = tensor(a), tensor(b), tensor(c)
    calls: Calls = {"torch": lambda: torch._int_mm(x, y.T).add_(z)}
    if a.shape[1] * 128 * 128 <= 2**24:  # Beyond that, sums in float32 are not exact.
        calls["numpy"] = lambda: (
            (a.astype(np.float32) @ b.astype(np.float32).T).astype(np.int32) + c
        )
    return calls


def dense_gelu(x: Any, w: Any, bias: Any) -> Calls:
    operands = tensor(x), tensor(w), tensor(bias)
    return {
        "torch": lambda: F.gelu(F.linear(*operands)),
        "torch fused": lambda: torch.ops.mkldnn._linear_pointwise(*operands, "gelu", [], "none"),
    }


def batch_matmul(a: Any, b: Any) -> Calls:
    x, y = tensor(a), tensor(b)
    return {"numpy": lambda: a @ b.transpose(0, 2, 1), "torch": lambda: torch.bmm(x, y.mT)}


def conv_relu(x: Any, w: Any, bias: Any) -> Calls:
    operands = tensor(x).permute(0, 3, 1, 2), tensor(w).permute(0, 3, 1, 2), tensor(bias)
    fused, ones = torch.ops.mkldnn._convolution_pointwise, [1, 1]
    return {
        "torch": lambda: F.conv2d(*operands, padding=1).relu_().permute(0, 2, 3, 1),
        "torch fused": lambda: fused(*operands, ones, ones, ones, 1, "relu", [], "").permute(
            0, 2, 3, 1
        ),
    }


def depthwise(x: Any, w: Any) -> Calls:
    image, weights = tensor(x).permute(0, 3, 1, 2), tensor(w).unsqueeze(1)
    return {"torch": lambda: F.conv2d(image, weights, padding=1, groups=len(w)).permute(0, 2, 3, 1)}


def softmax(x: Any) -> Calls:
    rows = tensor(x)
    return {"torch": lambda: torch.softmax(rows, -1)}


def layer_norm(x: Any, scale: Any, shift: Any) -> Calls:
    rows, weight, bias = tensor(x), tensor(scale), tensor(shift)
    return {"torch": lambda: F.layer_norm(rows, weight.shape, weight, bias)}


def attention(q: Any, k: Any, v: Any) -> Calls:
    operands = [tensor(x)[None] for x in (q, k, v)]
    return {"torch": lambda: F.scaled_dot_product_attention(*operands)[0]}


BY_WORKLOAD: dict[str, Callable[..., Calls]] = {
    "matmul": matmul,
    "matmul_prime": matmul,
    "matmul_f64": matmul,
    "int8_matmul_add": int8_matmul_add,
    "dense_gelu": dense_gelu,
    "batch_matmul": batch_matmul,
    "gemv": matmul,
    "conv_relu": conv_relu,
    "depthwise": depthwise,
    "softmax": softmax,
    "layer_norm": layer_norm,
    "attention": attention,
}
