"""The kinds of program that the pretrained model learns from, each at a random shape.

A program is stored as its source: a workload's description, TVMScript, or a function's name and
arguments. No kind is one of ``benchmarks/cpu/held_back.py``.
"""

import json
import math
from collections.abc import Callable
from random import Random

from tvm import te, topi

import tilewright as tw
from benchmarks.cpu import programs
from benchmarks.cpu.programs import axis, program_of


def size(rng: Random, low: float, high: float) -> int:
    """Draws a size, log-uniformly. Half are made round numbers, as the sizes of real models are."""
    drawn = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    unit = 1 << max(drawn.bit_length() - 2, 0)
    return drawn // unit * unit if rng.random() < 0.5 else drawn


def _sizes(rng: Random, **ranges: tuple[int, int]) -> str:
    return ",".join(f"{name}={size(rng, *limits)}" for name, limits in ranges.items())


def _product(rng: Random, work: float, rows: tuple[int, int] = (24, 900)) -> list[int]:
    """Returns the sizes of a matrix product of roughly ``work`` multiplications."""
    m, n = size(rng, *rows), size(rng, 40, 2400)
    k = min(max(work * rng.uniform(0.3, 2) / m / n, 40), 3000)
    return [m, n, size(rng, k, k * 1.3)]


def _mnk(rng: Random, work: float) -> str:
    return "m={},n={},k={}".format(*_product(rng, work))


def _image(rng: Random, low: int, high: int) -> str:
    kernel, dilation = rng.choice((1, 3, 3, 3, 3, 5)), rng.choice((1, 1, 1, 2))
    window = f"kernel={kernel},stride={rng.choice((1, 1, 1, 2))},dilation={dilation}"
    image = f"height={size(rng, low, high)},width={size(rng, low, high)}"
    return f"{image},{window},padding={kernel // 2 * dilation}"


def _matrix(rng: Random) -> list[int]:
    columns = size(rng, 48, 6000)
    return [max(size(rng, 100_000, 2_500_000) // columns, 8), columns]


def _script(buffers: dict[str, tuple[int, ...]], *nests: tuple[str, tuple[int, ...], str]) -> str:
    """Returns TVMScript with these float32 arguments, and nests of (axes, extents, statement)."""
    listed = ", ".join(f'{name}: T.Buffer({shape}, "float32")' for name, shape in buffers.items())
    lines = ["@T.prim_func", f"def main({listed}):"]
    for axes, extents, statement in nests:
        lines += [f"    for {axes} in T.grid{extents}:", f"        {statement}"]
    return "\n".join(lines)


def _accumulated_product(rng: Random) -> str:
    m, n, k = (size(rng, 100, 500) for _ in range(3))
    buffers = {"A": (k, m), "B": (k, n), "C": (m, n)}
    return _script(buffers, ("i, j, k", (m, n, k), "C[i, j] += A[k, i] * B[k, j]"))


def _elementwise(rng: Random) -> str:
    m, n = size(rng, 100, 1200), size(rng, 20, 1200)
    value = rng.choice(["X[i, j] * 2.0 + s[j]", "T.tanh(X[i, j] + s[j])"])
    return _script({"X": (m, n), "s": (n,), "Y": (m, n)}, ("i, j", (m, n), f"Y[i, j] = {value}"))


def _column_sums(rng: Random) -> str:
    k, n = size(rng, 300, 3000), size(rng, 30, 2000)
    buffers = {"W": (k, n), "x": (k,), "y": (n,)}
    return _script(buffers, ("j, k", (n, k), "y[j] += W[k, j] * x[k]"))


def _recurrence(rng: Random) -> str:
    m, n = _matrix(rng)[:: rng.choice((1, -1))]
    along = rng.choice(
        ["Y[i + 1, j] = Y[i, j] * 0.5 + X[i, j]", "Y[i, j + 1] = Y[i, j] * 0.5 + X[i, j]"]
    )
    return _script({"X": (m, n), "Y": (m + 1, n + 1)}, ("i, j", (m, n), along))


def permutation(shape: list[int], order: list[int]) -> tw.Program:
    x = te.placeholder(shape, name="X")
    return program_of(x, topi.transpose(x, order))


def depthwise_nchw(channels: int, width: int, window: int, stride: int) -> tw.Program:
    x = te.placeholder((1, channels, width, width), name="X")
    w = te.placeholder((channels, 1, window, window), name="W")
    return program_of(x, w, topi.nn.depthwise_conv2d_nchw(x, w, stride, window // 2, 1))


def channel_statistics(batch: int, channels: int, width: int) -> tw.Program:
    x = te.placeholder((batch, channels, width, width), name="X")
    n, u, v = axes = [axis(batch), axis(width), axis(width)]
    return program_of(
        x, te.compute((channels,), lambda c: te.sum(x[n, c, u, v] * x[n, c, u, v], axes))
    )


def grouped_convolution(groups: int, per_group: int, width: int, stride: int) -> tw.Program:
    x = te.placeholder((1, groups * per_group, width, width), name="X")
    w = te.placeholder((groups * per_group, per_group, 3, 3), name="W")
    return program_of(x, w, topi.nn.group_conv2d_nchw(x, w, stride, 1, 1, groups))


def transposed_convolution(channels: int, filters: int, width: int, window: int) -> tw.Program:
    x = te.placeholder((1, channels, width, width), name="X")
    w = te.placeholder((channels, filters, window, window), name="W")
    edges = (window - 1) // 2, "float32", (window % 2,) * 2
    return program_of(x, w, topi.nn.conv2d_transpose_nchw(x, w, (2, 2), *edges))


def small_products(batch: int, m: int, n: int, k: int) -> tw.Program:
    a, b = te.placeholder((batch, m, k), name="A"), te.placeholder((batch, k, n), name="B")
    return program_of(a, b, topi.nn.batch_matmul(a, b, transpose_b=False))


def pixels(height: int, width: int, channels: int, dtype: str) -> tw.Program:
    x, scale = te.placeholder((height, width, channels), dtype, "X"), te.placeholder((channels,))
    shape = channels, height, width
    y = te.compute(shape, lambda c, i, j: x[i, j, c].astype("float32") * scale[c])
    return program_of(x, scale, y)


def _large_product(rng: Random) -> str:
    """No operand fits in L2."""
    sizes = [size(rng, 300, 700), size(rng, 500, 1100), rng.choice((1024, size(rng, 600, 1600)))]
    return "matmul:m={},n={},k={}".format(*rng.sample(sizes, 3))


def _call(function: Callable[..., tw.Program], *arguments: object) -> str:
    return json.dumps([function.__name__, *arguments])


def _convolution(rng: Random, window: int, channels: tuple[int, int]) -> str:
    inputs, filters, stride = size(rng, *channels), size(rng, 16, 256), rng.choice((1, 1, 2))
    width = math.sqrt(rng.uniform(1e7, 9e7) / inputs / filters) / window * stride
    return _call(
        programs.conv_nchw, min(max(round(width), 7), 200), inputs, filters, window, stride
    )


def _quantized(rng: Random) -> str:
    m, group = rng.choice((1, 1, 1, 2, 4, 8, 32)), rng.choice((32, 64, 128))
    n, k = size(rng, 256, 3000 / m**0.5), size(rng, 4, 24) * 128
    return _call(programs.int4_linear, m, n, k, group)


def _decoding(rng: Random) -> str:
    groups, per = rng.choice((1, 2, 4, 6, 12)), rng.choice((1, 2, 3, 4, 8))
    length, width = size(rng, 2000 / groups, 14_000 / groups), rng.choice((32, 64, 80, 128))
    return _call(programs.decode_attention, groups * per, groups, length, width)


KINDS: dict[str, Callable[[Random], str]] = {
    "matmul": lambda r: f"matmul:{_mnk(r, 6e7)}" + r.choice(("", "", ",dtype=float64")),
    "softmax": lambda r: "softmax:rows={},cols={}".format(*_matrix(r)),
    "conv_nchw": lambda r: _convolution(r, r.choice((1, 3, 3)), (16, 256)),
    "gemv": lambda r: f"gemv:m={size(r, 300, 2500)},k={size(r, 300, 3000)}",
    "stencil": lambda r: _call(programs.heat_3d, size(r, 40, 140)),
    "dense_gelu": lambda r: f"dense_gelu:{_mnk(r, 5e7)}",
    "pooling": lambda r: _call(
        programs.pool,
        size(r, 16, 96),
        size(r, 24, 128),
        r.choice(("max", "avg")),
        *r.choice([(3, 2), (2, 2), (3, 1)]),
    ),
    "quantized": _quantized,
    "depthwise": lambda r: f"depthwise:{_image(r, 24, 128)},channels={size(r, 16, 160)}",
    "pipeline": lambda r: _call(programs.harris, size(r, 200, 1000), size(r, 200, 1600)),
    "skinny": lambda r: _call(programs.linear, *_product(r, 1.5e7, (2, 24))),
    "attention": lambda r: (
        "attention:" + _sizes(r, heads=(1, 6), length=(70, 400), width=(32, 128))
    ),
    "permutation": lambda r: _call(
        permutation,
        *r.choice(
            [
                (_matrix(r), [1, 0]),
                (
                    [size(r, 20, 160) for _ in range(3)],
                    r.choice([[1, 0, 2], [2, 0, 1], [1, 2, 0], [0, 2, 1]]),
                ),
            ]
        ),
    ),
    "conv_relu": lambda r: (
        f"conv_relu:{_image(r, 12, 40)},{_sizes(r, channels=(12, 96), filters=(24, 128))}"
    ),
    "rms_norm": lambda r: _call(programs.rms_norm, *_matrix(r)),
    "contraction": lambda r: _call(programs.contraction, size(r, 9, 22)),
    "decoding": _decoding,
    "int8_matmul_add": lambda r: f"int8_matmul_add:{_mnk(r, 9e7)}",
    "dot": lambda r: _call(programs.dot, size(r, 20_000, 3e6)),
    "stem": lambda r: _convolution(r, r.choice((3, 5, 7)), (1, 4)),
    "swiglu": lambda r: _call(programs.swiglu, *_product(r, 2.5e7, (4, 160))),
    "column_sums": _column_sums,
    "distances": lambda r: _call(
        programs.nearest_centre, size(r, 500, 4000), size(r, 16, 300), size(r, 8, 100)
    ),
    "batch_matmul": lambda r: (
        "batch_matmul:" + _sizes(r, batch=(3, 24), m=(20, 200), n=(20, 200), k=(24, 160))
    ),
    "depthwise_nchw": lambda r: _call(
        depthwise_nchw, size(r, 24, 200), size(r, 14, 80), r.choice((3, 5)), r.choice((1, 2))
    ),
    "elementwise": _elementwise,
    "causal": lambda r: _call(
        programs.causal_attention, size(r, 1, 4), size(r, 150, 600), r.choice((32, 64, 96))
    ),
    "layer_norm": lambda r: "layer_norm:rows={},cols={}".format(*_matrix(r)),
    "statistics": lambda r: _call(
        channel_statistics, size(r, 1, 16), size(r, 3, 256), size(r, 7, 56)
    ),
    "accumulated": _accumulated_product,
    "recurrence": _recurrence,
    "rope": lambda r: _call(
        programs.rope, size(r, 4, 32), size(r, 32, 512), r.choice((64, 80, 128))
    ),
    "large_matmul": _large_product,
    "grouped": lambda r: _call(
        grouped_convolution, size(r, 4, 32), size(r, 4, 16), size(r, 14, 56), r.choice((1, 1, 2))
    ),
    "transposed": lambda r: _call(
        transposed_convolution,
        size(r, 16, 128),
        size(r, 8, 64),
        size(r, 8, 32),
        r.choice((2, 3, 4)),
    ),
    "small_products": lambda r: _call(
        small_products, size(r, 500, 8000), *(size(r, 3, 16) for _ in range(3))
    ),
    "pixels": lambda r: _call(
        pixels, size(r, 100, 600), size(r, 100, 800), size(r, 2, 8), r.choice(("uint8", "float32"))
    ),
}


def program_from(source: str) -> tw.Program:
    if source.startswith("["):
        name, *arguments = json.loads(source)
        return (globals().get(name) or getattr(programs, name))(*arguments)
    return tw.parse(source) if "\n" in source else tw.workloads.from_spec(source)
