"""Ten kinds of program that were written down before the space was tuned, each with its peer.

Nothing is developed or trained on them. They tell how a program fares that nobody has looked at.
"""

import torch
import torch.nn.functional as F
from tvm import te, tirx, topi

import tilewright as tw
from benchmarks.cpu.cases import Case
from benchmarks.cpu.programs import axis, program_of, softmax_of


def group_norm_silu(channels: int, size: int, groups: int) -> Case:
    x, per = te.placeholder((channels, size, size), name="X"), channels // groups
    gain, count = te.placeholder((channels,), name="gain"), per * size * size

    def total(term: object, name: str) -> te.Tensor:
        c, u, v = axes = [axis(per), axis(size), axis(size)]
        return te.compute((groups,), lambda g: te.sum(term(g, x[g * per + c, u, v]), axes), name)

    sums = total(lambda g, value: value, "sums")
    squares = total(
        lambda g, value: (value - sums[g] / count) * (value - sums[g] / count), "squares"
    )

    def normal(c: tirx.Var, u: tirx.Var, v: tirx.Var) -> tirx.Expr:
        scale = te.rsqrt(squares[c // per] / count + 1e-5) * gain[c]
        return (x[c, u, v] - sums[c // per] / count) * scale

    y = te.compute(x.shape, normal, "normal")
    z = te.compute(x.shape, lambda *i: y[i] * te.sigmoid(y[i]), "silu")
    return Case(program_of(x, gain, z), lambda x, g: F.silu(F.group_norm(x[None], groups, g)[0]))


def cross_entropy(rows: int, classes: int) -> Case:
    x, labels = (
        te.placeholder((rows, classes), name="X"),
        te.placeholder((rows,), "int64", "labels"),
    )
    r, s = axis(classes), axis(classes)
    top = te.compute((rows,), lambda i: te.max(x[i, r], r), "max")
    total = te.compute((rows,), lambda i: te.sum(te.exp(x[i, s] - top[i]), s), "sum")
    y = te.compute((rows,), lambda i: te.log(total[i]) + top[i] - x[i, labels[i]], "loss")
    return Case(program_of(x, labels, y), lambda x, t: F.cross_entropy(x, t, reduction="none"))


def embedding_bag(entries: int, width: int, bags: int, size: int) -> Case:
    table, r = te.placeholder((entries, width), name="table"), axis(size)
    rows = te.placeholder((bags, size), "int64", "rows")
    y = te.compute((bags, width), lambda i, j: te.sum(table[rows[i, r], j], r), "bag")
    return Case(program_of(table, rows, y), lambda t, r: F.embedding_bag(r, t, mode="sum"))


def cumulative_sum(m: int, n: int) -> Case:
    text = f"""
@T.prim_func
def main(X: T.Buffer(({m}, {n}), "float32"), Y: T.Buffer(({m}, {n}), "float32")):
    for i in range({m}):
        Y[i, 0] = X[i, 0]
        for j in range(1, {n}):
            Y[i, j] = Y[i, j - 1] + X[i, j]
"""
    return Case(tw.parse(text), lambda x: x.cumsum(1), lambda x: x.cumsum(1))


def int8_weights(m: int, n: int, k: int) -> Case:
    x, w, r = te.placeholder((m, k), name="X"), te.placeholder((n, k), "int8", "W"), axis(k)
    scale = te.placeholder((n,), name="scale")
    full = te.compute((n, k), lambda j, c: w[j, c].astype("float32") * scale[j], "decode")
    y = te.compute((m, n), lambda i, j: te.sum(x[i, r] * full[j, r], r), "y")
    return Case(program_of(x, w, scale, y), lambda x, w, s: F.linear(x, w.float()) * s)


def gaussian_blur(h: int, w: int, taps: int) -> Case:
    x, g, r, s = (
        te.placeholder((h, w), name="X"),
        te.placeholder((taps,), name="g"),
        axis(taps),
        axis(taps),
    )
    height, width = h - taps + 1, w - taps + 1
    rows = te.compute((h, width), lambda i, j: te.sum(x[i, j + r] * g[r], r), "across")
    y = te.compute((height, width), lambda i, j: te.sum(rows[i + s, j] * g[s], s), "down")

    def peer(x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        rows = sum(x[:, n : n + width] * g[n] for n in range(taps))
        return sum(rows[n : n + height] * g[n] for n in range(taps))

    return Case(program_of(x, g, y), peer)


def potentials(n: int) -> Case:
    at, mass, r = te.placeholder((3, n), name="at"), te.placeholder((n,), name="mass"), axis(n)

    def potential(i: tirx.Var) -> tirx.Expr:
        squares = sum((at[d, i] - at[d, r]) * (at[d, i] - at[d, r]) for d in range(3))
        return te.sum(mass[r] * te.rsqrt(squares + 0.01), r)

    def peer(at: torch.Tensor, mass: torch.Tensor) -> torch.Tensor:
        squares = sum((at[d, :, None] - at[d]) ** 2 for d in range(3))
        return (mass * torch.rsqrt(squares + 0.01)).sum(1)

    return Case(program_of(at, mass, te.compute((n,), potential, "potential")), peer)


def audio_convolution(channels: int, filters: int, length: int) -> Case:
    x, w = (
        te.placeholder((1, channels, length), name="X"),
        te.placeholder((filters, channels, 3), name="W"),
    )
    y = topi.nn.conv1d_ncw(x, w, 2, 1, 1)
    return Case(program_of(x, w, y), lambda x, w: F.conv1d(x, w, stride=2, padding=1))


def upsample_add(channels: int, size: int) -> Case:
    x = te.placeholder((channels, size, size), name="X")
    skip = te.placeholder((channels, 2 * size, 2 * size), name="skip")
    y = te.compute(skip.shape, lambda c, i, j: x[c, i // 2, j // 2] + skip[c, i, j], "y")
    return Case(program_of(x, skip, y), lambda x, s: F.interpolate(x[None], scale_factor=2)[0] + s)


def window_attention(heads: int, length: int, width: int, window: int) -> Case:
    q, k, v = (te.placeholder((heads, length, width), name=name) for name in "QKV")
    r, s, shape = axis(width), axis(length), (heads, length, length)
    raw = te.compute(shape, lambda h, i, j: te.sum(q[h, i, r] * k[h, j, r], r), "scores")

    def masked(h: tirx.Var, i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        is_seen = tirx.all(j <= i, i - j < window)
        return tirx.if_then_else(is_seen, raw[h, i, j] * width**-0.5, -float("inf"))

    p = softmax_of(te.compute(shape, masked, "mask"))
    out = te.compute(q.shape, lambda h, i, d: te.sum(p[h, i, s] * v[h, s, d], s), "out")
    band = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    return Case(
        program_of(q, k, v, out),
        lambda q, k, v: F.scaled_dot_product_attention(q[None], k[None], v[None], band)[0],
    )


HELD_BACK = {
    "group_norm_silu": lambda: group_norm_silu(320, 48, 32),
    "cross_entropy": lambda: cross_entropy(128, 16_000),
    "embedding_bag": lambda: embedding_bag(20_000, 128, 1024, 24),
    "cumulative_sum": lambda: cumulative_sum(512, 2000),
    "int8_weights": lambda: int8_weights(4, 2048, 2048),
    "gaussian_blur": lambda: gaussian_blur(1080, 1920, 7),
    "potentials": lambda: potentials(2048),
    "audio_convolution": lambda: audio_convolution(192, 192, 1500),
    "upsample_add": lambda: upsample_add(128, 40),
    "window_attention": lambda: window_attention(4, 1024, 64, 128),
}
