"""Math functions and integer division against NumPy, on both targets."""

import math

import numpy as np
import pytest
from support import program

import tilewright as tw

pytestmark = pytest.mark.usefixtures("validated")
ONE_ARGUMENT = {
    **{
        name: getattr(np, name) for name in "exp exp2 log log2 log10 log1p sqrt sin cos tan".split()
    },
    **{
        name: getattr(np, name)
        for name in "sinh cosh tanh asin acos atan asinh acosh atanh".split()
    },
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exp10": lambda x: 10**x,
    "round": np.rint,
}
TWO_ARGUMENTS = {"pow": np.power, "atan2": np.atan2, "hypot": np.hypot, "fmod": np.fmod}


def table(expressions, x, y, target):
    size, dtype = len(x), x.dtype.name
    stores = "\n".join(f"Out[{n}, i] = {text}" for n, text in enumerate(expressions))
    arguments = f"X[{size}]:{dtype} Y[{size}]:{dtype} Out[{len(expressions)}, {size}]:{dtype}"
    return tw.compile(
        tw.Schedule(program(arguments, "", ("all", f"i={size}", stores))), target, check=False
    )(x, y)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions(dtype, target):
    rng = np.random.default_rng(0)
    edges = [0, 1, -1, 2.5, 1e-20, -1e-6, 1000, -1000, np.inf, np.nan]
    x = np.concatenate([rng.uniform(-1, 1, 60), rng.uniform(-12, 12, 60), edges]).astype(dtype)
    y = rng.choice([-3, -0.7, 0.5, 2, 3.25], len(x)).astype(dtype)
    calls = [
        *(f"T.{f}(X[i])" for f in ONE_ARGUMENT),
        *(f"T.{f}(X[i], Y[i])" for f in TWO_ARGUMENTS),
    ]
    wide = x.astype("float64"), y.astype("float64")
    with np.errstate(all="ignore"):
        expected = [
            *(f(wide[0]) for f in ONE_ARGUMENT.values()),
            *(f(*wide) for f in TWO_ARGUMENTS.values()),
        ]
        for call, got, right in zip(calls, table(calls, x, y, target), expected, strict=True):
            slack = 8 * np.finfo(dtype).eps
            np.testing.assert_allclose(
                got, right.astype(dtype), slack, np.finfo(dtype).tiny, err_msg=call
            )


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integers(dtype, target):
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid([-128, -7, 0, 6, 127], [-3, 2, 100]))
    forms = ["X[i] // Y[i]", "X[i] % Y[i]", "X[i] * Y[i] - X[i]", "(X[i] ^ Y[i]) & ~Y[i]"]
    expected = [eval(form, {"X": x, "Y": y, "i": ...}) for form in forms]
    np.testing.assert_array_equal(table(forms, x, y, target), expected)
