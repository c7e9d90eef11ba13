"""Five programs with a symbolic size ``n``, and what NumPy and PyTorch compute for each."""

from collections.abc import Callable

import numpy as np
from tvm import te, tirx

import tilewright as tw

from .programs import axis, program_of, softmax_of


def linear(inputs: int = 768, outputs: int = 768) -> tw.Program:
    """Its weights and its bias are meant to be constants."""
    x = te.placeholder((tirx.Var("n", "int32"), inputs), name="X")
    w, b = te.placeholder((outputs, inputs), name="W"), te.placeholder((outputs,), name="B")
    shape, k = (x.shape[0], outputs), axis(inputs)
    total = te.compute(shape, lambda i, j: te.sum(x[i, k] * w[j, k], k), "product")
    return program_of(x, w, b, te.compute(shape, lambda i, j: total[i, j] + b[j], "Y"))


def softmax(rows: int = 256) -> tw.Program:
    x = te.placeholder((rows, tirx.Var("n", "int32")), name="X")
    return program_of(x, softmax_of(x))


def attention(heads: int = 12, width: int = 64, queries: int | None = None) -> tw.Program:
    """Self-attention over ``n`` tokens, or some queries against a cache of ``n``."""
    n = tirx.Var("n", "int32")
    q = te.placeholder((heads, queries or n, width), name="Q")
    k, v = (te.placeholder((heads, n, width), name=name) for name in "KV")
    d, r, square = axis(width), axis(n), (heads, q.shape[1], n)
    scores = te.compute(square, lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d), "scores")
    p = softmax_of(te.compute(square, lambda *at: scores[at] * width**-0.5, "scaled"))
    mixed = te.compute(q.shape, lambda h, i, c: te.sum(p[h, i, r] * v[h, r, c], r), "O")
    return program_of(q, k, v, mixed)


def gram(width: int = 256) -> tw.Program:
    """A product that sums over the symbolic axis, as a weight's gradient does."""
    n = tirx.Var("n", "int32")
    a, b, k = *(te.placeholder((n, width), name=name) for name in "AB"), axis(n)
    return program_of(a, b, te.compute((width, width), lambda i, j: te.sum(a[k, i] * b[k, j], k)))


def numpy_softmax(x: np.ndarray) -> np.ndarray:
    powers = x - x.max(-1, keepdims=True, initial=-np.inf)
    np.exp(powers, out=powers)
    powers /= powers.sum(-1, keepdims=True)
    return powers


def numpy_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    return numpy_softmax(q @ k.mT * q.dtype.type(q.shape[-1] ** -0.5)) @ v


FIVE: dict[str, tuple[Callable[..., tw.Program], Callable[..., np.ndarray]]] = {
    "linear": (linear, lambda x, w, b: x @ w.T + b),
    "softmax": (softmax, numpy_softmax),
    "attention": (attention, numpy_attention),
    "decoding": (lambda **options: attention(queries=1, **options), numpy_attention),
    "gram": (gram, lambda a, b: a.T @ b),
}


def inputs_at(program: tw.Program, n: int) -> dict[str, np.ndarray]:
    """Returns random inputs. One whose shape is fixed has the same values at every size."""
    return {
        a.name: np.random.default_rng(seed).uniform(-1, 1, a.shape_given({"n": n})).astype(a.dtype)
        for seed, a in enumerate(program.arguments)
        if a.role == "input"
    }


def constants_of(program: tw.Program) -> dict[str, np.ndarray]:
    """Returns the weights, if a program has any."""
    inputs = inputs_at(program, 1)
    return {name: inputs[name] for name in ("W", "B")} if "W" in inputs else {}


def assert_right_at(kernel: tw.Kernel, program: tw.Program, oracle: Callable, n: int) -> None:
    """Compares a kernel with NumPy in float64, with a zone of NaN around every argument."""
    inputs, taken = inputs_at(program, n), {argument.name for argument in kernel.arguments}
    expected = oracle(*(value.astype(np.float64) for value in inputs.values()))
    arrays = [value for name, value in inputs.items() if name in taken]
    arrays.append(np.full(expected.shape, np.nan, np.float32))
    zones = [np.pad(array.ravel(), 64, constant_values=np.nan) for array in arrays]
    views = [zone[64:-64].reshape(array.shape) for zone, array in zip(zones, arrays, strict=True)]
    kernel(*views)
    np.testing.assert_allclose(views[-1], expected, rtol=1e-4, atol=1e-4, err_msg=f"n = {n}")
    assert all(np.isnan(zone[:64]).all() and np.isnan(zone[-64:]).all() for zone in zones), n
