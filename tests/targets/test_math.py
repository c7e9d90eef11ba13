"""Math functions and integer division against NumPy, on both targets."""

import math
import re

import numpy as np
import pytest
from support import program

import tilewright as tw

pytestmark = pytest.mark.usefixtures("validated")
ONE_ARGUMENT = {
    **{f: getattr(np, f) for f in "exp exp2 log log2 log10 log1p sqrt sin cos tan".split()},
    **{f: getattr(np, f) for f in "sinh cosh tanh asin acos atan asinh acosh atanh".split()},
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "exp10": lambda x: 10**x,
    "round": np.rint,
}
TWO_ARGUMENTS = {"pow": np.power, "atan2": np.atan2, "hypot": np.hypot, "fmod": np.fmod}


def elementwise(expressions, x):
    """Returns a schedule that fills one row of ``Out`` for each expression in X[i] and Y[i]."""
    size, dtype = len(x), x.dtype.name
    stores = "\n".join(f"Out[{n}, i] = {text}" for n, text in enumerate(expressions))
    arguments = f"X[{size}]:{dtype} Y[{size}]:{dtype} Out[{len(expressions)}, {size}]:{dtype}"
    return tw.Schedule(program(arguments, "", ("all", f"i={size}", stores)))


def evaluate(expressions, x, y, target):
    return tw.compile(elementwise(expressions, x), target, check=False)(x, y)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_match_numpy(dtype, target):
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
        for call, got, wanted in zip(calls, evaluate(calls, x, y, target), expected, strict=True):
            rtol, atol = 8 * np.finfo(dtype).eps, np.finfo(dtype).tiny
            np.testing.assert_allclose(got, wanted.astype(dtype), rtol, atol, err_msg=call)


def exact(name, x):
    """Returns a function's values in long doubles, or for erf in float64, to within an ulp."""
    return ONE_ARGUMENT[name](x.astype("float64" if name == "erf" else np.longdouble))


@pytest.mark.parametrize("isa", ["", "isa=sse2"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_functions_keep_to_their_stated_errors(dtype, isa):
    max_ulps = {"exp": 1.5, "log": 1.5, "tanh": 2, "erf": 4, "sigmoid": 3}
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    random_bits = rng.integers(0, 256, 20_000 * limits.bits // 8, "uint8").view(dtype)
    ends = np.log([limits.max, limits.smallest_normal, limits.smallest_subnormal])
    edges = [0, -0.0, 1, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    near = [rng.uniform(-1, 1, 5000) + centre for centre in (*ends, *range(-6, 7))]
    with np.errstate(all="ignore"):
        x = np.concatenate([edges, random_bits, *near], dtype=dtype)
        sch = elementwise([f"T.{name}(X[i])" for name in max_ulps], x)
        sch.vectorize(*sch.get_loops("all"))
        kernel = tw.compile(sch, f"cpu:{isa}", check=False)
        for (name, ulps), got in zip(max_ulps.items(), kernel(x, x), strict=True):
            wanted = exact(name, x)
            rounded = wanted.astype(dtype)
            in_range = np.isfinite(rounded) & (
                (name != "sigmoid") | (wanted > limits.smallest_normal)
            )
            np.testing.assert_allclose(
                got[~in_range], rounded[~in_range], 0, limits.smallest_normal
            )
            errors = np.abs(got - wanted)[in_range] / np.spacing(np.abs(rounded[in_range]))
            assert errors.max() <= ulps, (name, x[in_range][errors.argmax()], errors.max())
    assert not re.search(r"\b(exp|log|tanh|erf)f?\b", kernel.source("asm"))


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_operators_match_numpy(dtype, target):
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid([-128, -7, 0, 6, 127], [-3, 2, 100]))
    forms = ["X[i] // Y[i]", "X[i] % Y[i]", "X[i] * Y[i] - X[i]", "(X[i] ^ Y[i]) & ~Y[i]"]
    expected = [eval(form, {"X": x, "Y": y, "i": ...}) for form in forms]
    np.testing.assert_array_equal(evaluate(forms, x, y, target), expected)
