"""Math functions and integer division against NumPy, on both targets."""

import math
import re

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


def exact(name, x):
    """Beyond float64 where NumPy can; ``math.erf`` is within an ulp."""
    return ONE_ARGUMENT[name](x.astype("float64" if name == "erf" else np.longdouble))


@pytest.mark.parametrize("isa", ["", "isa=sse2"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_functions_keep_to_their_stated_errors(dtype, isa):
    stated = {"exp": 1.5, "log": 1.5, "tanh": 2, "erf": 4, "sigmoid": 3}
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    anything = rng.integers(0, 256, 20_000 * limits.bits // 8, "uint8").view(dtype)
    ends = np.log([limits.max, limits.smallest_normal, limits.smallest_subnormal])
    edges = [0, -0.0, 1, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal]
    near = [rng.uniform(-1, 1, 5000) + centre for centre in (*ends, *range(-6, 7))]
    with np.errstate(all="ignore"):
        x = np.concatenate([edges, anything, *near], dtype=dtype)
        stores = "\n".join(f"Out[{n}, i] = T.{name}(X[i])" for n, name in enumerate(stated))
        arguments = f"X[{len(x)}]:{dtype} Out[{len(stated)}, {len(x)}]:{dtype}"
        sch = tw.Schedule(program(arguments, "", ("all", f"i={len(x)}", stores)))
        sch.vectorize(*sch.get_loops("all"))
        kernel = tw.compile(sch, f"cpu:{isa}", check=False)
        for (name, ulps), got in zip(stated.items(), kernel(x), strict=True):
            right = exact(name, x)
            rounded = right.astype(dtype)
            usual = np.isfinite(rounded) & ((name != "sigmoid") | (right > limits.smallest_normal))
            np.testing.assert_allclose(got[~usual], rounded[~usual], 0, limits.smallest_normal)
            errors = np.abs(got - right)[usual] / np.spacing(np.abs(rounded[usual]))
            assert errors.max() <= ulps, (name, x[usual][errors.argmax()], errors.max())
    assert not re.search(r"\b(exp|log|tanh|erf)f?\b", kernel.source("asm"))


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integers(dtype, target):
    x, y = (grid.ravel().astype(dtype) for grid in np.meshgrid([-128, -7, 0, 6, 127], [-3, 2, 100]))
    forms = ["X[i] // Y[i]", "X[i] % Y[i]", "X[i] * Y[i] - X[i]", "(X[i] ^ Y[i]) & ~Y[i]"]
    expected = [eval(form, {"X": x, "Y": y, "i": ...}) for form in forms]
    np.testing.assert_array_equal(table(forms, x, y, target), expected)
