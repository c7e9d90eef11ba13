"""Programs to which the algebraic steps apply, each with its result in NumPy's float64."""

import numpy as np
from tvm import te, tirx, topi

import tilewright as tw

MASKS = {
    "causal": lambda i, j: j <= i,
    "band": lambda i, j: (j <= i) & (i - j < 9),
    "future": lambda i, j: j >= i,
}


def _axis(extent):
    return te.reduce_axis((0, extent), "k")


def _loaded(*tensors):
    return tw.load(te.create_prim_func(tensors))


def attention(
    length=40, width=8, heads=2, mask=None, adds_mask=False, divides_last=False, groups=0
):
    """``mask`` is a key of ``MASKS``, or "bias" for one more input, which is added."""
    shape, per = (heads, length, width), heads // (groups or heads)
    q = te.placeholder(shape, name="Q")
    k, v = (te.placeholder((heads // per, length, width), name=name) for name in "KV")
    bias = [te.placeholder((length, length), name="B")] * (mask == "bias")
    d, r, s, t = _axis(width), _axis(length), _axis(length), _axis(length)
    square = (heads, length, length)
    raw = te.compute(square, lambda h, i, j: te.sum(q[h, i, d] * k[h // per, j, d], d), "scores")

    def masked(h, i, j):
        score = raw[h, i, j] * width**-0.5
        if mask not in MASKS:
            return score + bias[0][i, j] if bias else score
        keeps = tirx.all(j <= i, i - j < 9) if mask == "band" else MASKS[mask](i, j)
        if adds_mask:
            return score + tirx.if_then_else(keeps, 0.0, -np.inf)
        return tirx.if_then_else(keeps, score, -np.inf)

    x = te.compute(square, masked, "mask")
    top = te.compute(square[:2], lambda h, i: te.max(x[h, i, r], r), "top")
    e = te.compute(square, lambda h, i, j: te.exp(x[h, i, j] - top[h, i]), "powers")
    total = te.compute(square[:2], lambda h, i: te.sum(e[h, i, s], s), "total")
    p = e if divides_last else te.compute(square, lambda h, i, j: e[h, i, j] / total[h, i], "norm")
    y = te.compute(shape, lambda h, i, c: te.sum(p[h, i, t] * v[h // per, t, c], t), "mix")
    out = te.compute(shape, lambda h, i, c: y[h, i, c] / total[h, i], "Y") if divides_last else y
    return _loaded(q, k, v, *bias, out)


def attention_in_numpy(q, k, v, bias=0, mask=None):
    k, v = (np.repeat(x.astype(np.float64), len(q) // len(k), 0) for x in (k, v))
    scores = q @ k.swapaxes(1, 2) * q.shape[-1] ** -0.5 + bias
    if mask in MASKS:
        scores = np.where(MASKS[mask](*np.indices(scores.shape[1:])), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ v


def quantized_product(rows=3, columns=16, depth=96, group=32, zero="constant", dtype="float32"):
    """Weights of 8 bits, with a scale for each group. ``zero`` says how they are offset."""
    x, w = te.placeholder((rows, depth), dtype, "X"), te.placeholder((columns, depth), "uint8", "W")
    by_group, k = (columns, -(-depth // group)), _axis(depth)
    scale = te.placeholder(by_group, name="scale")
    zeros = te.placeholder(by_group, "uint8" if zero == "integer" else "float32", "zero")

    def decoded(j, c):
        q, s, z = w[j, c].astype("float32"), scale[j, c // group], zeros[j, c // group]
        if zero == "integer":
            return (w[j, c].astype("int32") - z.astype("int32")).astype("float32") * s
        return (q - 128.0) * s if zero == "constant" else q * s + z

    full = te.compute((columns, depth), decoded, "decode")
    y = te.compute(
        (rows, columns), lambda i, j: te.sum(x[i, k].astype("float32") * full[j, k], k), "Y"
    )
    return _loaded(x, w, scale, zeros, y)


def quantized_product_in_numpy(x, w, scale, zeros, group=32, zero="constant"):
    s, z = (np.repeat(a.astype(np.float64), group, 1)[:, : w.shape[1]] for a in (scale, zeros))
    full = {"constant": (w - 128.0) * s, "integer": (w - z) * s, "added": w * s + z}[zero]
    return x @ full.T


def convolution(size=7, inputs=8, outputs=8, layout="NCHW", stride=1, window=3):
    """With padding. The block "conv" sums, and "relu" follows it."""
    if layout == "NCHW":
        x = te.placeholder((2, inputs, size, size + 1), name="X")
        w = te.placeholder((outputs, inputs, window, window), name="W")
        padded = topi.nn.pad(x, (0, 0, 1, 1))
    else:
        x = te.placeholder((2, size, size + 1, inputs), name="X")
        w = te.placeholder((window, window, inputs, outputs), name="W")
        padded = topi.nn.pad(x, (0, 1, 1, 0))
    c, r, s = _axis(inputs), _axis(window), _axis(window)
    extents = [(n + 2 - window) // stride + 1 for n in (size, size + 1)]

    def first(n, o, i, j):
        return te.sum(padded[n, c, i * stride + r, j * stride + s] * w[o, c, r, s], [c, r, s])

    def last(n, i, j, o):
        return te.sum(w[r, s, c, o] * padded[n, r + i * stride, s + j * stride, c], [r, s, c])

    shape = (2, outputs, *extents) if layout == "NCHW" else (2, *extents, outputs)
    y = te.compute(shape, first if layout == "NCHW" else last, "conv")
    return _loaded(x, w, te.compute(shape, lambda *at: te.max(y[at], 0.0), "relu"))


def convolution_in_numpy(x, w, layout="NCHW"):
    if layout == "NHWC":
        turned = convolution_in_numpy(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1))
        return turned.transpose(0, 2, 3, 1)
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.maximum(np.einsum("ncijrs,ocrs->noij", windows, w), 0)


def triangular_product(size=40, columns=24, mask="causal"):
    a, b, k = (
        te.placeholder((size, size), name="A"),
        te.placeholder((size, columns), name="B"),
        _axis(size),
    )
    keeps = (lambda i, j: tirx.all(j <= i, i - j < 9)) if mask == "band" else MASKS[mask]
    part = te.compute(a.shape, lambda i, j: tirx.if_then_else(keeps(i, j), a[i, j], 0.0), "part")
    return _loaded(a, b, te.compute(b.shape, lambda i, j: te.sum(part[i, k] * b[k, j], k), "C"))


def triangular_loops(form, size=40):
    """``C += tril(A) @ B``, or for "output", ``C += tril(A @ B)``."""
    loops = {
        "range": ("range(N)", "range(i + 1)", "True"),
        "if": ("range(N)", "range(N)", "k <= i"),
        "output": ("range(i + 1)", "range(N)", "True"),
    }
    columns, terms, test = loops[form]
    text = f"""
@T.prim_func
def main(A: T.Buffer((N, N)), B: T.Buffer((N, N)), C: T.Buffer((N, N))):
    for i in range(N):
        for j in {columns}:
            for k in {terms}:
                if {test}:
                    C[i, j] += A[i, k] * B[k, j]
"""
    return tw.parse(text.replace("N", str(size)))
