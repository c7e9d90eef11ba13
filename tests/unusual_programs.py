"""Valid programs that no rule anticipates, with what NumPy computes for them."""

import numpy as np
from support import script


def histogram(labels):
    return np.bincount(labels % 7, minlength=7)


UNUSUAL_PROGRAMS = {
    "scalars": (
        """
@T.prim_func
def main(X: T.Buffer((), "float32"), Y: T.Buffer((), "float32")):
    Y[()] = X[()] * 3.0
""",
        lambda x: x * 3,
    ),
    "extents of 1": (
        script(
            "A[1, 1] B[1, 1] C[1, 1]",
            "",
            ("dot", "i=1, j=1, k=1R", "C[i, j] += A[i, k] * B[k, j]", "C[i, j] = 0.0"),
        ),
        np.matmul,
    ),
    "a total": (
        script("X[33, 70] S[]", "", ("sum", "i=33R, j=70R", "S[()] += X[i, j]", "S[()] = 0.0")),
        np.sum,
    ),
    "a transpose": (
        script("X[33, 70] Y[70, 33]", "", ("flip", "i=70, j=33", "Y[i, j] = X[j, i]")),
        np.transpose,
    ),
    "several outputs": (
        script(
            "X[9, 41] Low[9] High[41]",
            "",
            ("low", "i=9, k=41R", "Low[i] = T.min(Low[i], X[i, k])", "Low[i] = 9.0"),
            ("high", "j=41, k=9R", "High[j] = T.max(High[j], X[k, j])", "High[j] = -9.0"),
        ),
        lambda x: (x.min(1), x.max(0)),
    ),
    "a running sum": (
        script(
            "X[19, 21] Y[19, 21]",
            "",
            ("first", "j=21", "Y[0, j] = X[0, j]"),
            ("rest", "i=18, j=21", "Y[i + 1, j] = Y[i, j] + X[i + 1, j]"),
        ),
        lambda x: np.cumsum(x, 0),
    ),
    "an argmax": (
        script(
            "X[9, 41] At[9]:int32",
            "Best[9]",
            ("start", "i=9", "Best[i] = -9.0\nAt[i] = 0"),
            ("scan", "i=9, k=41R", "if X[i, k] > Best[i]:\n    Best[i] = X[i, k]\n    At[i] = k"),
        ),
        lambda x: x.argmax(1),
    ),
    "a gather": (
        script(
            "Table[11, 20] Rows[30]:int32 Y[30, 20]",
            "",
            ("take", "i=30, j=20", "Y[i, j] = Table[Rows[i] % 11, j]"),
        ),
        lambda table, rows: table[rows % 11],
    ),
    "a histogram": (
        script(
            "Labels[200]:int32 Counts[7]:int32",
            "",
            ("clear", "i=7", "Counts[i] = 0"),
            ("count", "k=200R", "Counts[Labels[k] % 7] += 1"),
        ),
        histogram,
    ),
    "a triangle with no blocks": (
        """
@T.prim_func
def main(A: T.Buffer((17, 17), "float32"), x: T.Buffer((17,), "float32"), y: T.Buffer((17,), "float32")):
    for i in range(17):
        y[i] = 0.0
        for k in range(i + 1):
            y[i] += A[i, k] * x[k]
""",  # noqa: E501
        lambda a, x: np.tril(a) @ x,
    ),
    "integers that overflow": (
        script(
            "X[40]:int32 Y[40]:int32",
            "",
            ("wrap", "i=40", "Y[i] = T.min((X[i] * 9001) * (X[i] * 9001), 0)"),
        ),
        lambda x: np.minimum((x * 9001) * (x * 9001), 0),
    ),
    "half precision": (
        script(
            "X[5, 37]:float16 Y[5, 37]:float16",
            "",
            ("twice", "i=5, j=37", "Y[i, j] = X[i, j] + X[i, j]"),
        ),
        lambda x: x + x,
    ),
}


def assert_matches_numpy(name, kernel, inputs):
    got, expected = kernel(*inputs), UNUSUAL_PROGRAMS[name][1](*inputs)
    pairs = zip(got, expected, strict=True) if isinstance(got, tuple) else [(got, expected)]
    for actual, wanted in pairs:
        tolerance = 1e-4 * (actual.dtype.kind == "f")
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)
