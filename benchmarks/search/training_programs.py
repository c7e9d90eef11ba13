"""The kinds of program that the pretrained model learns from, each at a random shape."""

import math
from random import Random


def random_size(rng: Random, low: int, high: int) -> int:
    """Draws a size, log-uniformly. Half are made round numbers, as the sizes of real models are."""
    drawn = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    unit = 1 << max(drawn.bit_length() - 2, 0)
    return drawn // unit * unit if rng.random() < 0.5 else drawn


def _sizes(rng: Random, **ranges: tuple[int, int]) -> str:
    return ",".join(f"{name}={random_size(rng, *limits)}" for name, limits in ranges.items())


def _product(rng: Random, work: float) -> str:
    """Returns the sizes of a matrix product of roughly ``work`` multiplications."""
    m, n = random_size(rng, 24, 900), random_size(rng, 40, 1400)
    k = min(max(work * rng.uniform(0.3, 2) / m / n, 40), 3000)
    return f"m={m},n={n},k={random_size(rng, int(k), int(k * 1.3))}"


def _image(rng: Random, low: int, high: int) -> str:
    kernel, dilation = rng.choice((1, 3, 3, 3, 3, 5)), rng.choice((1, 1, 1, 2))
    window = f"kernel={kernel},stride={rng.choice((1, 1, 1, 2))},dilation={dilation}"
    image = f"height={random_size(rng, low, high)},width={random_size(rng, low, high)}"
    return f"{image},{window},padding={kernel // 2 * dilation}"


def _rows(rng: Random) -> str:
    cols = random_size(rng, 48, 6000)
    return f"rows={max(random_size(rng, 150_000, 2_500_000) // cols, 8)},cols={cols}"


def _script(buffers: dict[str, tuple[int, ...]], *nests: tuple[str, tuple[int, ...], str]) -> str:
    """Returns TVMScript with these float32 arguments, and nests of (axes, extents, statement)."""
    listed = ", ".join(f'{name}: T.Buffer({shape}, "float32")' for name, shape in buffers.items())
    lines = ["@T.prim_func", f"def main({listed}):"]
    for axes, extents, statement in nests:
        lines += [f"    for {axes} in T.grid{extents}:", f"        {statement}"]
    return "\n".join(lines)


def accumulated_product(rng: Random) -> str:
    m, n, k = (random_size(rng, 100, 600) for _ in range(3))
    buffers = {"A": (k, m), "B": (k, n), "C": (m, n)}
    return _script(buffers, ("i, j, k", (m, n, k), "C[i, j] += A[k, i] * B[k, j]"))


def elementwise(rng: Random) -> str:
    m, n = random_size(rng, 200, 1200), random_size(rng, 200, 1200)
    shape, value = rng.choice([((n, m), "X[j, i] * 2.0"), ((m, n), "T.tanh(X[i, j] + s[j])")])
    return _script({"X": shape, "s": (n,), "Y": (m, n)}, ("i, j", (m, n), f"Y[i, j] = {value}"))


def column_sums(rng: Random) -> str:
    k, n = random_size(rng, 300, 3000), random_size(rng, 200, 3000)
    buffers = {"W": (k, n), "x": (k,), "y": (n,)}
    return _script(buffers, ("j, k", (n, k), "y[j] += W[k, j] * x[k]"))


# Each returns a workload's description or a TVMScript text.
KINDS = [
    lambda rng: f"matmul:{_product(rng, 6e7)}",
    lambda rng: f"softmax:{_rows(rng)}",
    lambda rng: (
        f"conv_relu:{_image(rng, 12, 48)},{_sizes(rng, channels=(12, 96), filters=(24, 128))}"
    ),
    lambda rng: f"gemv:m={random_size(rng, 700, 3900)},k={random_size(rng, 700, 9000)}",
    lambda rng: f"dense_gelu:{_product(rng, 6e7)}",
    lambda rng: f"depthwise:{_image(rng, 24, 128)},channels={random_size(rng, 16, 160)}",
    lambda rng: "batch_matmul:" + _sizes(rng, batch=(3, 24), m=(30, 200), n=(30, 200), k=(24, 160)),
    lambda rng: f"int8_matmul_add:{_product(rng, 9e7)}",
    lambda rng: "attention:" + _sizes(rng, heads=(1, 9), length=(70, 400), width=(32, 128)),
    lambda rng: f"matmul:{_product(rng, 3e7)},dtype=float64",
    lambda rng: f"layer_norm:{_rows(rng)}",
    lambda rng: rng.choice((elementwise, column_sums))(rng),
    lambda rng: rng.choice((accumulated_product, lambda r: f"matmul:{_product(r, 3e8)}"))(rng),
]
