"""Programs from language models, vision and simulation, at any size. The last is the output.

``wider.py`` times them beside their peers. Those of ``held_back.py`` are kept out of here, so that
neither the space nor the cost model is shaped by them.
"""

from tvm import te, tirx, topi

import tilewright as tw


def program_of(*tensors: te.Tensor) -> tw.Program:
    return tw.load(te.create_prim_func(tensors))


def axis(extent: int) -> tirx.IterVar:
    return te.reduce_axis((0, extent))


def softmax_of(x: te.Tensor) -> te.Tensor:
    r, s = axis(x.shape[-1]), axis(x.shape[-1])
    top = te.compute(x.shape[:-1], lambda *i: te.max(x[(*i, r)], r), "max")
    e = te.compute(x.shape, lambda *i: te.exp(x[i] - top[i[:-1]]), "exp")
    total = te.compute(x.shape[:-1], lambda *i: te.sum(e[(*i, s)], s), "sum")
    return te.compute(x.shape, lambda *i: e[i] / total[i[:-1]], "norm")


def rms_norm(m: int, n: int) -> tw.Program:
    x, g, r = te.placeholder((m, n), name="X"), te.placeholder((n,), name="g"), axis(n)
    s = te.compute((m,), lambda i: te.sum(x[i, r] * x[i, r], r), "squares")
    y = te.compute((m, n), lambda i, j: x[i, j] * te.rsqrt(s[i] * (1.0 / n) + 1e-6) * g[j], "norm")
    return program_of(x, g, y)


def rope(heads: int, length: int, width: int) -> tw.Program:
    x, half = te.placeholder((heads, length, width), name="X"), width // 2
    c, s = (te.placeholder((length, width), name=name) for name in ("cos", "sin"))
    turned = te.compute(
        x.shape,
        lambda h, i, d: tirx.if_then_else(d < half, -x[h, i, d + half], x[h, i, d - half]),
        "turn",
    )
    y = te.compute(
        x.shape, lambda h, i, d: x[h, i, d] * c[i, d] + turned[h, i, d] * s[i, d], "rope"
    )
    return program_of(x, c, s, y)


def swiglu(m: int, n: int, k: int) -> tw.Program:
    x, r, s = te.placeholder((m, k), name="X"), axis(k), axis(k)
    g, u = (te.placeholder((n, k), name=name) for name in "GU")
    a = te.compute((m, n), lambda i, j: te.sum(x[i, r] * g[j, r], r), "gate")
    b = te.compute((m, n), lambda i, j: te.sum(x[i, s] * u[j, s], s), "up")
    y = te.compute((m, n), lambda i, j: a[i, j] * te.sigmoid(a[i, j]) * b[i, j], "mix")
    return program_of(x, g, u, y)


def causal_attention(heads: int, length: int, width: int) -> tw.Program:
    q, k, v = (te.placeholder((heads, length, width), name=name) for name in "QKV")
    r, s, shape = axis(width), axis(length), (heads, length, length)
    raw = te.compute(shape, lambda h, i, j: te.sum(q[h, i, r] * k[h, j, r], r), "scores")
    masked = te.compute(
        shape,
        lambda h, i, j: tirx.if_then_else(j <= i, raw[h, i, j] * width**-0.5, -float("inf")),
        "mask",
    )
    p = softmax_of(masked)
    out = te.compute(q.shape, lambda h, i, d: te.sum(p[h, i, s] * v[h, s, d], s), "out")
    return program_of(q, k, v, out)


def decode_attention(heads: int, groups: int, length: int, width: int) -> tw.Program:
    q, per = te.placeholder((heads, width), name="Q"), heads // groups
    k, v = (te.placeholder((groups, length, width), name=name) for name in "KV")
    r, s = axis(width), axis(length)
    raw = te.compute((heads, length), lambda h, j: te.sum(q[h, r] * k[h // per, j, r], r), "scores")
    p = softmax_of(te.compute(raw.shape, lambda h, j: raw[h, j] * width**-0.5, "scale"))
    out = te.compute(q.shape, lambda h, d: te.sum(p[h, s] * v[h // per, s, d], s), "out")
    return program_of(q, k, v, out)


def int4_linear(m: int, n: int, k: int, group: int = 32) -> tw.Program:
    w, scale = (
        te.placeholder((n, k // 2), "uint8", "W"),
        te.placeholder((n, k // group), name="scale"),
    )
    x, r = te.placeholder((m, k), name="x"), axis(k)

    def decoded(j: tirx.Var, c: tirx.Var) -> tirx.Expr:
        nibble = (w[j, c // 2] >> ((c % 2) * 4).astype("uint8")) & tirx.const(15, "uint8")
        return (nibble.astype("float32") - 8.0) * scale[j, c // group]

    full = te.compute((n, k), decoded, "decode")
    return program_of(
        x, w, scale, te.compute((m, n), lambda i, j: te.sum(x[i, r] * full[j, r], r), "y")
    )


def linear(m: int, n: int, k: int) -> tw.Program:
    x, w, r = te.placeholder((m, k), name="X"), te.placeholder((n, k), name="W"), axis(k)
    return program_of(x, w, te.compute((m, n), lambda i, j: te.sum(x[i, r] * w[j, r], r), "y"))


def conv_nchw(size: int, channels: int, filters: int, window: int, stride: int) -> tw.Program:
    x = te.placeholder((1, channels, size, size), name="X")
    w = te.placeholder((filters, channels, window, window), name="W")
    return program_of(x, w, topi.nn.relu(topi.nn.conv2d_nchw(x, w, stride, window // 2, 1)))


def pool(
    channels: int, size: int, kind: str = "max", window: int = 3, stride: int = 2
) -> tw.Program:
    x, padding = te.placeholder((1, channels, size, size), name="X"), ((window - 1) // 2,) * 4
    return program_of(x, topi.nn.pool2d(x, (window,) * 2, (stride,) * 2, (1, 1), padding, kind))


def heat_3d(n: int) -> tw.Program:
    x = te.placeholder((n, n, n), name="X")

    def step(i: tirx.Var, j: tirx.Var, k: tirx.Var) -> tirx.Expr:
        around = x[i, j + 1, k + 1] + x[i + 2, j + 1, k + 1] + x[i + 1, j, k + 1]
        around = around + x[i + 1, j + 2, k + 1] + x[i + 1, j + 1, k] + x[i + 1, j + 1, k + 2]
        return 0.4 * x[i + 1, j + 1, k + 1] + 0.1 * around

    return program_of(x, te.compute((n - 2,) * 3, step, "step"))


def contraction(n: int) -> tw.Program:
    a, b, e, f = *(te.placeholder((n,) * 4, name=name) for name in "AB"), axis(n), axis(n)
    c = te.compute(a.shape, lambda i, j, k, m: te.sum(a[i, e, j, f] * b[m, f, k, e], [e, f]), "C")
    return program_of(a, b, c)


def nearest_centre(m: int, n: int, k: int) -> tw.Program:
    x, c, r = te.placeholder((m, k), name="X"), te.placeholder((n, k), name="centres"), axis(k)
    d = te.compute(
        (m, n), lambda i, j: te.sum((x[i, r] - c[j, r]) * (x[i, r] - c[j, r]), r), "distance"
    )
    return program_of(x, c, topi.argmin(d, axis=1))


def transpose(m: int, n: int) -> tw.Program:
    x = te.placeholder((m, n), name="X")
    return program_of(x, te.compute((n, m), lambda i, j: x[j, i], "T"))


def dot(n: int) -> tw.Program:
    x, y, r = te.placeholder((n,), name="x"), te.placeholder((n,), name="y"), axis(n)
    return program_of(x, y, te.compute((1,), lambda _: te.sum(x[r] * y[r], r), "dot"))


def harris(h: int, w: int) -> tw.Program:
    x, shape = te.placeholder((h, w), name="X"), (h - 2, w - 2)

    def across(i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        first = x[i, j + 2] - x[i, j] + 2 * (x[i + 1, j + 2] - x[i + 1, j])
        return first + x[i + 2, j + 2] - x[i + 2, j]

    def down(i: tirx.Var, j: tirx.Var) -> tirx.Expr:
        first = x[i + 2, j] - x[i, j] + 2 * (x[i + 2, j + 1] - x[i, j + 1])
        return first + x[i + 2, j + 2] - x[i, j + 2]

    def box(a: te.Tensor, b: te.Tensor, name: str) -> te.Tensor:
        p = te.compute(shape, lambda i, j: a[i, j] * b[i, j], "p" + name)
        window = [(u, v) for u in range(3) for v in range(3)]
        return te.compute(
            (h - 4, w - 4), lambda i, j: sum(p[i + u, j + v] for u, v in window), name
        )

    def corner(*at: tirx.Var) -> tirx.Expr:
        return a[at] * b[at] - c[at] * c[at] - 0.04 * (a[at] + b[at]) * (a[at] + b[at])

    gx, gy = te.compute(shape, across, "gx"), te.compute(shape, down, "gy")
    a, b, c = box(gx, gx, "xx"), box(gy, gy, "yy"), box(gx, gy, "xy")
    return program_of(x, te.compute(a.shape, corner, "corner"))
