"""Sixteen kinds of program beyond the catalogue, each with its peers."""

from collections.abc import Callable

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

from benchmarks.cpu import programs
from benchmarks.cpu.cases import Case

Tensor = torch.Tensor
_GROUP, _CONTRACTION = 32, "aebf,dfce->abcd"


def _int4_in_runtime(x: np.ndarray, w: np.ndarray, scale: np.ndarray) -> Callable[[], np.ndarray]:
    (m, k), n = x.shape, len(w)
    sizes = {"K": k, "N": n, "bits": 4, "block_size": _GROUP}
    node = helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", **sizes)
    arrays = {"w": w.reshape(n, k // _GROUP, -1), "s": scale.ravel()}
    weights = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    ends = [
        [helper.make_tensor_value_info(v, TensorProto.FLOAT, [m, size])]
        for v, size in (("x", k), ("y", n))
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "g", *ends, weights)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda: session.run(None, {"x": x})[0]


def _int4(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    values = torch.stack([w & 15, w >> 4], -1).reshape(len(w), -1, _GROUP).float() - 8
    return x @ (values * scale[..., None]).reshape(len(w), -1).T


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


def _decode_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    grouped = q.view(1, len(k), -1, q.shape[-1])
    return F.scaled_dot_product_attention(grouped, k[None], v[None]).view(q.shape)


def _convolution(size: int, channels: int, filters: int, window: int, stride: int) -> Case:
    program = programs.conv_nchw(size, channels, filters, window, stride)
    return Case(program, lambda x, w: F.conv2d(x, w, stride=stride, padding=window // 2).relu_())


def _heat(x: Tensor) -> Tensor:
    c = slice(1, -1)
    around = x[:-2, c, c] + x[2:, c, c] + x[c, :-2, c] + x[c, 2:, c] + x[c, c, :-2] + x[c, c, 2:]
    return 0.4 * x[c, c, c] + 0.1 * around


def _harris(x: Tensor) -> Tensor:
    gx = x[:-2, 2:] - x[:-2, :-2] + 2 * (x[1:-1, 2:] - x[1:-1, :-2]) + x[2:, 2:] - x[2:, :-2]
    gy = x[2:, :-2] - x[:-2, :-2] + 2 * (x[2:, 1:-1] - x[:-2, 1:-1]) + x[2:, 2:] - x[:-2, 2:]
    (h, w), window = x.shape, [(u, v) for u in range(3) for v in range(3)]
    products = gx * gx, gy * gy, gx * gy
    a, b, c = (sum(p[u : u + h - 4, v : v + w - 4] for u, v in window) for p in products)
    return a * b - c * c - 0.04 * (a + b) * (a + b)


def _nearest_centre(x: Tensor, centres: Tensor) -> Tensor:
    return torch.addmm((centres * centres).sum(1), x, centres.T, alpha=-2).argmin(1).int()


SIXTEEN = {
    "rms_norm": lambda: Case(
        programs.rms_norm(512, 2048), lambda x, g: F.rms_norm(x, g.shape, g, 1e-6)
    ),
    "rope": lambda: Case(programs.rope(32, 256, 128), _rope),
    "swiglu": lambda: Case(
        programs.swiglu(64, 1536, 576), lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u)
    ),
    "causal_attention": lambda: Case(programs.causal_attention(8, 1024, 64), causal_attention),
    "decode_attention": lambda: Case(programs.decode_attention(32, 8, 2048, 64), _decode_attention),
    "int4_gemv": lambda: Case(
        programs.int4_linear(1, 4096, 4096, _GROUP), _int4, None, _int4_in_runtime, ("W", "scale")
    ),
    "skinny_linear": lambda: Case(programs.linear(8, 3072, 768), F.linear, lambda x, w: x @ w.T),
    "conv_nchw": lambda: _convolution(14, 256, 256, 3, 1),
    "conv_stem": lambda: _convolution(224, 3, 64, 7, 2),
    "max_pool": lambda: Case(programs.pool(64, 112), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "heat_3d": lambda: Case(programs.heat_3d(130), _heat),
    "harris": lambda: Case(programs.harris(1080, 1920), _harris),
    "contraction": lambda: Case(
        programs.contraction(28),
        lambda a, b: torch.einsum(_CONTRACTION, a, b).contiguous(),
        lambda a, b: np.ascontiguousarray(np.einsum(_CONTRACTION, a, b, optimize=True)),
    ),
    "nearest_centre": lambda: Case(programs.nearest_centre(8192, 256, 64), _nearest_centre),
    "transpose": lambda: Case(
        programs.transpose(2048, 1024),
        lambda x: x.T.contiguous(),
        lambda x: np.ascontiguousarray(x.T),
    ),
    "dot": lambda: Case(programs.dot(2_000_000), lambda x, y: (x @ y)[None], lambda x, y: x @ y),
}
