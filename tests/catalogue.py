"""Each workload at a small shape that no tile divides, with what NumPy computes for it."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def windows(x):
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return sliding_window_view(padded, (3, 3), (1, 2))


def layer_norm(x, scale, shift):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + shift


RAGGED = {
    "matmul:m=37,n=53,k=29": np.matmul,
    "matmul_prime:m=7,n=101,k=67": np.matmul,
    "matmul_f64:m=19,n=23,k=41": np.matmul,
    "int8_matmul_add:m=13,n=35,k=47": lambda a, b, c: a @ b.T + c,
    "dense_gelu:m=11,n=43,k=27": lambda x, w, bias: gelu(x @ w.T + bias),
    "batch_matmul:batch=3,m=17,n=21,k=9": lambda a, b: a @ b.transpose(0, 2, 1),
    "gemv:m=45,k=77": np.matmul,
    "conv_relu:height=9,width=11,channels=5,filters=19": lambda x, w, bias: np.maximum(
        np.einsum("nhwcrs,frsc->nhwf", windows(x), w) + bias, 0
    ),
    "depthwise:height=10,width=7,channels=13": lambda x, w: np.einsum(
        "nhwcrs,crs->nhwc", windows(x), w
    ),
    "softmax:rows=21,cols=45": softmax,
    "layer_norm:rows=15,cols=51": layer_norm,
    "attention:heads=3,length=19,width=10": lambda q, k, v: (
        softmax(q @ k.transpose(0, 2, 1) / math.sqrt(10)) @ v
    ),
}


def assert_matches_numpy(spec, kernel, inputs):
    expected = RAGGED[spec](*(array.astype(np.float64) for array in inputs))
    got = kernel(*inputs)
    tolerance = {"float32": 2e-5, "float64": 1e-12, "int32": 0}[got.dtype.name]
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
