"""What NumPy computes for the twelve workloads and the sixteen programs, given float64 inputs."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.programs.catalogue.library_calls import calls_of

from .symbolic_programs import numpy_attention, numpy_softmax

_einsum = partial(np.einsum, optimize=True)


def _windows(x: np.ndarray, axes: tuple[int, int], size: int = 3, fill: float = 0) -> np.ndarray:
    """Returns the square window around each pixel, along two new last axes."""
    widths = [(size // 2 * (axis in axes),) * 2 for axis in range(x.ndim)]
    return sliding_window_view(np.pad(x, widths, constant_values=fill), (size, size), axes)


def _dense_gelu(x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
    y = x @ w.T + bias
    return y / 2 * (1 + np.vectorize(math.erf)(y * 0.5**0.5))


def _conv_nchw(stride: int, x: np.ndarray, w: np.ndarray) -> np.ndarray:
    windows = _windows(x, (2, 3), w.shape[-1])[:, :, ::stride, ::stride]
    return np.maximum(_einsum("nchwrs,fcrs->nfhw", windows, w), 0)


def _rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> np.ndarray:
    low, high = np.split(x, 2, -1)
    return x * cos + np.concatenate([-high, low], -1) * sin


def _causal_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return numpy_softmax(np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)) @ v


def _int4_linear(x: np.ndarray, w: np.ndarray, scale: np.ndarray) -> np.ndarray:
    values = np.stack([w % 16, w // 16], -1).reshape(*scale.shape, -1) - 8
    return x @ (values * scale[..., None]).reshape(len(w), -1).T


def _heat(x: np.ndarray) -> np.ndarray:
    around = sum(np.roll(x, step, axis) for axis in range(3) for step in (-1, 1))
    return (0.4 * x + 0.1 * around)[1:-1, 1:-1, 1:-1]


def _harris(x: np.ndarray) -> np.ndarray:
    sobel, windows = (
        np.outer([1, 2, 1], [-1, 0, 1]),
        partial(sliding_window_view, window_shape=(3, 3)),
    )
    gx, gy = (np.einsum("hwrs,rs->hw", windows(x), taps) for taps in (sobel, sobel.T))
    a, b, c = (windows(product).sum((2, 3)) for product in (gx * gx, gy * gy, gx * gy))
    return a * b - c * c - 0.04 * (a + b) ** 2


_FORMULAS: dict[str, Callable[..., np.ndarray]] = {
    "dense_gelu": _dense_gelu,
    "conv_relu": lambda x, w, bias: np.maximum(
        _einsum("nhwcrs,frsc->nhwf", _windows(x, (1, 2)), w) + bias, 0
    ),
    "depthwise": lambda x, w: _einsum("nhwcrs,crs->nhwc", _windows(x, (1, 2)), w),
    "rms_norm": lambda x, g: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * g,
    "rope": _rope,
    "swiglu": lambda x, g, u: x @ g.T / (1 + np.exp(-x @ g.T)) * (x @ u.T),
    "causal_attention": _causal_attention,
    "decode_attention": lambda q, k, v: numpy_attention(
        q.reshape(len(k), -1, q.shape[-1]), k, v
    ).reshape(q.shape),
    "int4_gemv": _int4_linear,
    "skinny_linear": lambda x, w: x @ w.T,
    "conv_nchw": partial(_conv_nchw, 1),
    "conv_stem": partial(_conv_nchw, 2),
    "max_pool": lambda x: _windows(x, (2, 3), fill=-np.inf)[:, :, ::2, ::2].max((4, 5)),
    "heat_3d": _heat,
    "harris": _harris,
    "contraction": partial(_einsum, "aebf,dfce->abcd"),
    "nearest_centre": lambda x, centres: ((centres**2).sum(1) - 2 * x @ centres.T).argmin(1),
    "transpose": np.transpose,
    "dot": lambda x, y: (x @ y)[None],
}


def formula_for(name: str) -> Callable[..., np.ndarray]:
    """Takes the name of one of those programs, with or without the options of its shape."""
    kind = name.partition(":")[0]
    return _FORMULAS.get(kind) or (lambda *inputs: calls_of("numpy", kind, {}, inputs)["numpy"]())
