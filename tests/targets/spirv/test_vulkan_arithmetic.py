"""Vulkan's operators, casts and math functions against NumPy, on the hardest operands.

Lavapipe does more than Vulkan promises. So some tests make it as rough as a driver may be, and
others read the module for instructions whose results would be undefined.
"""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import program

import tilewright as tw
from tilewright.programs.dtypes import numpy_type
from tilewright.targets.spirv.codegen.opcodes import Glsl
from tilewright.targets.spirv.codegen.values import Value, from_words
from tilewright.targets.spirv.runtime import driver

pytestmark = [
    pytest.mark.usefixtures("validated"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
FLOATS = ["float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def compiled(forms, operands, dtype, target="vulkan"):
    """Return a kernel that fills one row for each expression in x, y and z."""
    size = len(operands[0])
    inputs = [f"{name}[{size}]:{a.dtype.name}" for name, a in zip("XYZ", operands, strict=False)]
    loads = {name.lower(): f"{name}[i]" for name in "XYZ"}
    stores = "\n".join(f"Out[{n}, i] = {form.format(**loads)}" for n, form in enumerate(forms))
    arguments = f"{' '.join(inputs)} Out[{len(forms)}, {size}]:{dtype}"
    sch = tw.Schedule(program(arguments, "", ("all", f"i={size}", stores)))
    groups, threads = sch.split(sch.get_loops("all")[0], [None, 64])
    sch.bind(groups, "blockIdx.x")
    sch.bind(threads, "threadIdx.x")
    return tw.compile(sch, target, check=False)


def results(forms, *operands, dtype=None):
    rows = compiled(forms, operands, dtype or operands[0].dtype.name)(*operands)
    return dict(zip(forms, rows, strict=True))


def is_subnormal(x):
    return (x != 0) & (np.abs(x) < np.finfo(x.dtype).smallest_normal)


def assert_same_bits(got, expected, form, *operands):
    """Assert equality, of a zero's sign too, wherever the expected result is not subnormal."""
    is_same = (got == expected) & (np.signbit(got) == np.signbit(expected))
    is_right = is_same | np.isnan(got) & np.isnan(expected) | is_subnormal(expected)
    assert is_right.all(), (form, *(a[~is_right][:3] for a in (*operands, got, expected)))


def hard_floats(dtype, count=3000):
    """Return two arrays: all pairs of special values, any bits, and numbers of similar sizes."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1 + limits.eps, 2 - limits.eps, 2, 2.5, 3, 1 / limits.eps, 1e30]
    sizes += [limits.smallest_normal, limits.max, np.inf, np.nan]
    special = np.array(list(itertools.product([*sizes, *np.negative(sizes)], repeat=2))).T
    any_bits = rng.integers(0, 256, (2, count * limits.bits // 8), "uint8").view(dtype)
    tame = rng.normal(size=(2, count)) * 2.0 ** rng.integers(-4, 8, (2, count))
    tiny = rng.uniform(-8, 8, (2, 200)) * limits.smallest_normal
    pairs = np.concatenate([special, any_bits, tame, tiny], axis=1, dtype=dtype)
    return tuple(np.where(is_subnormal(pairs), 1, pairs).astype(dtype, order="C"))


@pytest.fixture(params=["lavapipe", "rough"])
def any_driver(request, monkeypatch):
    """Also run on a driver whose quotients and roots are up to 2 ulps off, and are never NaN."""

    def roughened(result):
        if result.kind != "f":
            return result
        *upper, low = result.words()
        is_safe = (low & 0xFFFF).max(4).min(0xFFF0).equals(low & 0xFFFF)
        low = is_safe.select(low + (low >> 3 & 3) - (low >> 5 & 1) - 1, low)
        return result.is_nan().select(7, from_words([*upper, low], result.dtype))

    if request.param == "rough":
        divide, glsl = Value.__truediv__, Value.glsl
        monkeypatch.setattr(driver.devices()[0], "divides_exactly", False)
        monkeypatch.setattr(Value, "__truediv__", lambda a, b: roughened(divide(a, b)))
        monkeypatch.setattr(
            Value,
            "glsl",
            lambda x, op, *rest: roughened(glsl(x, op)) if op == Glsl.Sqrt else glsl(x, op, *rest),
        )


@pytest.mark.usefixtures("any_driver")
@pytest.mark.parametrize("dtype", FLOATS)
def test_float_operators_are_exact(dtype):
    x, y = hard_floats(dtype)
    narrowed = (x + y).astype("float32")
    narrowed[is_subnormal(narrowed)] *= 0
    expected = {
        "{x} / {y}": x / y,
        f"{{x}} / T.{dtype}(3)": x / 3,
        f"{{x}} / T.{dtype}(-4)": x / -4,
        "T.sqrt({x})": np.sqrt(x),
        "T.fmod({x}, {y})": np.fmod(x, y),
        "T.truncmod({x}, {y})": np.fmod(x, y),
        "{x} // {y}": x // y,
        "{x} % {y}": x % y,
        "T.floor({x})": np.floor(x),
        "T.ceil({x})": np.ceil(x),
        "T.trunc({x})": np.trunc(x),
        "T.round({x})": np.rint(x),
        "T.abs({x})": np.abs(x),
        "{x} - {x}": x - x,
        f'T.Cast("{dtype}", T.Cast("float32", {{x}} + {{y}}))': narrowed.astype(dtype),
        "T.abs(T.max({x}, {y}))": np.abs(np.maximum(x, y)),
        "T.abs(T.min({x}, {y}))": np.abs(np.minimum(x, y)),
    }
    for form, got in results(list(expected), x, y).items():
        assert_same_bits(got, expected[form], form, x, y)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_zero_that_the_driver_can_see_is_divided_like_any_other(dtype):
    x = np.array([0, -0.0, 1, -3, np.inf, -np.inf, np.nan], dtype)
    zero = f'T.reinterpret("{dtype}", T.int{8 * x.itemsize}(0))'
    expected = {f"{{x}} / {zero}": x / 0, f"{zero} / {{x}}": 0 / x, f"{{x}} // {zero}": x // 0}
    for form, got in results(list(expected), x).items():
        assert_same_bits(got, expected[form], form, x)


def nearest(number, dtype):
    """Return the float nearest to a fraction, with ties to even."""
    limits = ml_dtypes.finfo(numpy_type(dtype))
    exponent = abs(number.numerator).bit_length() - number.denominator.bit_length()
    exponent -= abs(number) < Fraction(2) ** exponent
    ulp = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    size = abs(round(number / ulp) * ulp)
    return (float(size) if size <= float(limits.max) else math.inf) * (-1 if number < 0 else 1)


@pytest.mark.parametrize("dtype", FLOATS)
def test_fma_rounds_once(dtype):
    x, y = hard_floats(dtype, 500)
    # The addends are unrelated, cancel the product, and break a tie in its rounding.
    odd = np.full(2, 1 + 2.0 ** -(np.finfo(dtype).nmant // 2 + 1), dtype)
    tied = np.full(2, 1 + 2.0 ** -((np.finfo(dtype).nmant + 1) // 2), dtype)
    z = np.concatenate([np.roll(y, 7), -(x * y), [1e-30, -1e-30]], dtype=dtype)
    x, y, z = np.r_[x, x, odd], np.r_[y, y, tied], np.where(is_subnormal(z), 0, z)
    expected = np.where(np.isfinite(x) & np.isfinite(y) & ~np.isfinite(z), z, x * y + z)
    for n in np.flatnonzero(np.isfinite([x, y, z]).all(0) & (x != 0) & (y != 0)):
        a, b, c = (Fraction(float(v[n])) for v in (x, y, z))
        expected[n] = nearest(a * b + c, dtype)
    (got,) = results(["T.fma({x}, {y}, {z})"], x, y, z).values()
    assert_same_bits(got, expected, "fma", x, y, z)


@pytest.mark.usefixtures("any_driver")
@pytest.mark.parametrize("dtype", FLOATS)
def test_math_functions_keep_within_16_ulps_and_agree_with_c_at_special_values(dtype):
    (x, y), rng, limits = hard_floats(dtype), np.random.default_rng(1), np.finfo(dtype)
    # Sines are hardest next to multiples of pi / 2, and powers where they nearly overflow.
    turns = np.r_[np.arange(1, 500) * np.pi / 2, 16367173 * 2.0**72, 6381956970095103 * 2.0**797]
    bases = np.r_[rng.uniform(0.5, 2, 1000), 1 + rng.normal(size=200) * 1e-5].astype(dtype)
    exponents = rng.uniform(-1, 1, len(bases)) * np.log(limits.max) / np.log(bases)
    x, y = np.r_[x, turns, bases].astype(dtype), np.r_[y, turns, exponents].astype(dtype)
    a, b = x.astype(np.longdouble), y.astype(np.longdouble)
    names = "exp exp2 log log2 log10 log1p sin cos tan sinh cosh tanh"
    names += " asin acos atan asinh acosh atanh"
    expected = {
        **{f"T.{name}({{x}})": getattr(np, name)(a) for name in names.split()},
        **{
            f"T.{name}({{x}}, {{y}})": getattr(np, name)(a, b) for name in ("pow", "atan2", "hypot")
        },
        "T.erf({x})": np.vectorize(math.erf)(x.astype("float64")),
        "T.exp10({x})": 10**a,
        "T.sigmoid({x})": 1 / (1 + np.exp(-a)),
        "T.rsqrt({x})": 1 / np.sqrt(a),
    }
    for form, got in results(list(expected), x, y).items():
        exact, rounded = expected[form], expected[form].astype(dtype)
        is_special = ~np.isfinite(rounded) | (exact == 0)
        assert_same_bits(
            *(v[is_special] for v in (got, rounded)), form, x[is_special], y[is_special]
        )
        ulps = np.abs(got - exact) / (np.abs(exact) * limits.eps / 2)
        is_right = is_special | (ulps <= 16) | (np.abs(got - exact) <= limits.smallest_normal)
        assert is_right.all(), (form, *(v[~is_right][:3] for v in (x, y, got, ulps)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_operators_are_defined_for_all_operands(dtype):
    limits = np.iinfo(dtype)
    edges = [0, 1, 2, 7, limits.bits - 1, limits.bits, 100, limits.max, limits.min, limits.min + 1]
    edges = np.array(edges + [-1, -7] * (limits.min < 0), dtype)
    x, y = (grid.ravel() for grid in np.meshgrid(edges, edges))
    remainder = np.fmod(x, np.where(y == -1, 1, y).astype(dtype))
    expected = {
        "{x} // {y}": x // y,
        "{x} % {y}": x % y,
        "T.truncmod({x}, {y})": remainder,
        "T.truncdiv({x}, {y})": (x - remainder) // y,
        "{x} << {y}": x << y,
        "{x} >> {y}": x >> y,
        "T.popcount({x})": np.bitwise_count(x.view(f"u{x.itemsize}")),
    }
    for form, got in results(list(expected), x, y).items():
        np.testing.assert_array_equal(got, expected[form], err_msg=form)


def test_arithmetic_on_bool():
    x, y = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    expected = {
        **dict.fromkeys(["{x} + {y}", "T.max({x}, {y})"], x | y),
        **dict.fromkeys(["{x} * {y}", "T.min({x}, {y})"], x & y),
        **dict.fromkeys(["{x} - {y}", "{x} != {y}"], x ^ y),
        "{x} == {y}": x == y,
        "{x} < {y}": x < y,
    }
    for form, got in results(list(expected), x, y).items():
        np.testing.assert_array_equal(got, expected[form], err_msg=form)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_float_is_cast_to_an_integer_as_on_x86(dtype):
    sizes = [0.9, 200.5, 7e4, 2**31 - 0.5, 2**31, 3e9, 5e9, 1e15, 2**63, 1.5e19, 2**64, np.inf]
    x = np.array([*sizes, *np.negative(sizes), np.nan], dtype)

    def truncated(number, to):
        limit = 2**63 if to in ("uint32", "int64", "uint64") else 2**31
        fits = -limit <= number < (2**64 if to == "uint64" else limit)
        return int(number) if fits else -limit

    forms = [f'T.Cast("uint64", T.Cast("{to}", {{x}}))' for to in INTEGERS]
    for to, got in zip(INTEGERS, results(forms, x, dtype="uint64").values(), strict=True):
        whole = np.array([truncated(float(number), to) % 2**64 for number in x], "uint64")
        np.testing.assert_array_equal(got.astype(to), whole.astype(to), err_msg=to)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint32", "int64", "uint64"])
def test_a_cast_to_a_16_bit_float_rounds_once(dtype):
    narrow = {"float16": 11, "bfloat16": 8}
    ties = [
        (2**bits + odd) * Fraction(2) ** (exponent - bits)
        for bits in narrow.values()
        for odd in (1, 3, 2**bits - 1)
        for exponent in (-14, 0, 12, 15, 25, 30, 40, 62)
    ]
    ties += [Fraction(odd, 2**25) for odd in (1, 3, 5, 2047)]
    if dtype in FLOATS:
        x = np.array([*ties, *np.negative(ties)], dtype)
        x = np.r_[x, np.nextafter(x, 0), np.nextafter(x, x * 2), np.finfo(dtype).max]
    else:
        limits = np.iinfo(dtype)
        near = [sign * int(tie) + step for tie in ties for step in (-1, 0, 1) for sign in (1, -1)]
        x = np.array([min(max(n, limits.min), limits.max) for n in near], dtype)
    forms = [f'T.Cast("float32", T.Cast("{to}", {{x}}))' for to in narrow]
    for to, got in zip(narrow, results(forms, x, dtype="float32").values(), strict=True):
        assert got.tolist() == [nearest(Fraction(number), to) for number in x.tolist()], to


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_product_is_rounded_only_where_it_is_stored(dtype):
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 64)).astype(numpy_type(dtype))
    exact = x.astype("float32") * y.astype("float32")
    stores = [
        "Stored[i] = X[i] * Y[i]",
        'Out[0, i] = T.Cast("float32", Stored[i])',
        f'Out[1, i] = T.Cast("float32", T.Cast("{dtype}", X[i] * Y[i]))',
        'Out[2, i] = T.Cast("float32", X[i] * Y[i])',
    ]
    arguments = f"X[64]:{dtype} Y[64]:{dtype} Stored[64]:{dtype} Out[3, 64]"
    sch = tw.Schedule(program(arguments, "", ("all", "i=64", "\n".join(stores))))
    rounded = exact.astype(x.dtype).astype("float32")
    _, got = tw.compile(sch, "vulkan", check=False)(x, y)
    np.testing.assert_array_equal(got, [rounded, rounded, exact])


def test_only_the_update_of_a_sum_may_be_contracted():
    def loose_operations(kernel):
        lines = [line.split() for line in kernel.source("spirv").splitlines()]
        precise = {line[1] for line in lines if "NoContraction" in line}
        arithmetic = [line for line in lines if {"OpFAdd", "OpFSub", "OpFMul", "Fma"} & set(line)]
        return sorted(line[2] for line in arithmetic if line[0] not in precise)

    x = np.ones(4, "float32")
    assert not loose_operations(compiled(["{x} * {y} + T.exp({x}) - {y}"], [x, x], "float32"))
    matmul = tw.Schedule(tw.workloads.matmul(2, 2, 2))
    on_gpu = tw.compile(matmul, "vulkan:profile=desktop", check=False)
    assert loose_operations(on_gpu) == ["OpFAdd", "OpFMul"]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_software_driver_is_asked_to_fuse_the_update_of_a_sum(dtype):
    ulp = 2.0 ** -(np.finfo(dtype).nmant // 2 + 2)
    x, y = np.array([[1 + ulp, np.inf, np.inf, np.nan], [1 - ulp, 2, 0, 1]], dtype)
    updates = "Y[0, i] += A[i] * B[i]\nY[1, i] -= A[i] * B[i]"
    source = program(f"A[4]:{dtype} B[4]:{dtype} Y[2, 4]:{dtype}", "", ("sum", "i=4", updates))
    totals = np.repeat(np.array([[-1], [1]], dtype), 4, axis=1)
    tw.compile(tw.Schedule(source), "vulkan", check=False)(x, y, totals)
    expected = np.array([-(ulp**2), np.inf, np.nan, np.nan])
    np.testing.assert_array_equal(totals, [expected, -expected])


def test_32_bit_programs_need_no_features():
    forms = ["T.sin({x})", "T.pow({x}, {y})", "{x} // {y}", "T.fma({x}, {y}, {x})"]
    forms += [f'T.Cast("float32", T.Cast("{to}", {{x}}))' for to in ("uint32", "int8", "float16")]
    x = np.ones(4, "float32")
    assert not compiled(forms, [x, x], "float32", "vulkan:profile=minimum").plan.needs.features
    assert "int64" not in compiled(["T.sin({x})"], [x.astype(float)], "float64").plan.needs.features


def test_the_float_modes_of_the_device_are_declared():
    source = compiled(["{x} + {x}"], [np.ones(4, "float32")], "float32").source("spirv")
    assert "RoundingModeRTE 32" in source
    assert "SignedZeroInfNanPreserve 32" in source


def test_a_product_with_a_constant_infinity_is_infinite():
    source = """
@T.prim_func
def main(X: T.Buffer((5,)), Y: T.Buffer((5,))):
    for i in range(5):
        Y[i] = T.if_then_else(T.isinf(X[i] * T.float32("-inf")), X[i] * T.float32("-inf"), 7.0)
"""
    kernel = tw.compile(tw.parse(source), "vulkan", check=False)
    x = np.array([0, 2, -3, np.nan, np.inf], "float32")
    assert kernel(x).tolist() == [7, -np.inf, np.inf, 7, -np.inf]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_difference_with_a_constant_infinity_is_infinite(dtype):
    source = f"""
@T.prim_func
def main(X: T.Buffer((2,), "{dtype}"), Y: T.Buffer((2,), "{dtype}")):
    for i in range(2):
        Y[i] = X[i] % (X[i] - T.{dtype}("inf"))
"""
    x = np.array([np.finfo(dtype).min, -3], dtype)
    assert tw.compile(tw.parse(source), "vulkan", check=False)(x).tolist() == x.tolist()
