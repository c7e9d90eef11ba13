"""The CPU's operators against NumPy on hard values, in scalar and in vector code."""

import re
from fractions import Fraction

import numpy as np
import pytest
from support import program

import tilewright as tw
from benchmarks.correctness.program_fuzzing import operators
from benchmarks.correctness.program_fuzzing.data import (
    DTYPES,
    register_type,
    special_values,
    storage_type,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ROUTES = [("cpu", True), ("cpu:isa=sse2", True), ("cpu", False)]


def elementwise(results, size, is_vectorized=True, **inputs):
    """Returns a schedule with one output for each ``(expression, type)``. Inputs map to types."""
    arguments = [f"{name}[{size}]:{dtype}" for name, dtype in inputs.items()]
    arguments += [f"Out{n}[{size}]:{dtype}" for n, (_, dtype) in enumerate(results)]
    stores = "\n".join(f"Out{n}[i] = {text}" for n, (text, _) in enumerate(results))
    sch = tw.Schedule(program(" ".join(arguments), "", ("all", f"i={size}", stores)))
    if is_vectorized:
        sch.vectorize(*sch.get_loops("all"))
    return sch


def assert_computes(cases, routes=ROUTES, **inputs):
    """Asserts that each expression gives exactly its array, but for the signs of NaN and zero."""
    results = [(text, wanted.dtype.name) for text, wanted in cases.items()]
    types = {name: array.dtype.name for name, array in inputs.items()}
    size = len(next(iter(inputs.values())))
    schedules = {v: elementwise(results, size, v, **types) for v in {v for _, v in routes}}
    for target, is_vectorized in routes:
        outputs = tw.compile(schedules[is_vectorized], target, check=False)(*inputs.values())
        for (text, wanted), got in zip(cases.items(), outputs, strict=True):
            wide = register_type(wanted.dtype.name)
            message = f"{text} on {target}, vectorized: {is_vectorized}"
            np.testing.assert_array_equal(got.astype(wide), wanted.astype(wide), err_msg=message)


def all_pairs(dtype):
    values = special_values(dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def operator_cases(dtype):
    """Returns every exact operator, test and cast of one type, and the operands."""
    x, y = all_pairs(dtype)
    operands, cases = [array.astype(register_type(dtype)) for array in (x, y)], {}
    for operator in (*operators.EXACT, *operators.TESTS):
        if dtype in operator.dtypes and operator is not operators.COPY_SIGN:
            result = operator.compute(*operands[: operator.arity])
            stored = "bool" if operator in operators.TESTS else dtype
            cases[operator.spelling.format("X[i]", "Y[i]")] = result.astype(storage_type(stored))
    for other in ("bool", "int8", "int32", "uint32", "uint64", "float32"):
        cases[f'T.Cast("{other}", X[i])'] = operators.converted(operands[0], other)
    return cases, x, y


@pytest.mark.parametrize("dtype", DTYPES)
def test_operators_match_numpy(dtype):
    cases, x, y = operator_cases(dtype)
    routes = ROUTES if dtype in ("float16", "float32", "int32") else ROUTES[:1]
    assert_computes(cases, routes, X=x, Y=y)


@pytest.mark.parametrize("isa", ["avx512vnni", "neon"])
def test_operators_compile_for_other_instruction_sets(isa):
    for dtype in ("float16", "int64"):
        results = [(text, wanted.dtype.name) for text, wanted in operator_cases(dtype)[0].items()]
        sch = elementwise(results, 32, X=dtype, Y=dtype)
        assembly = tw.compile(sch, f"cpu:isa={isa}", check=False).source("asm")
        assert re.search(r"zmm|\bv\d+\.[248][dsh]", assembly)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_constant_divisors_and_bit_counts_after_a_wrap(dtype):
    x, y = all_pairs(dtype)
    bits = 8 * x.itemsize
    cases = {
        f"(X[i] * Y[i]) {sign} T.{dtype}({n})": compute(x * y, np.array(n, dtype))
        for sign, compute in (("//", np.floor_divide), ("%", np.remainder))
        for n in (8, 100, *([-1, -8] if dtype.startswith("int") else []))
    }
    cases[f"X[i] + T.{dtype}(1) > X[i]"] = x + np.array(1, dtype) > x
    lengths = [(int(value) % 2**bits).bit_length() for value in x]
    cases["T.clz(X[i])"] = bits - np.array(lengths, "int32")
    assert_computes(cases, ROUTES[:1], X=x, Y=y)


def test_operands_that_become_constants_when_a_loop_is_unrolled():
    x, i = np.array([1, -1, 0, np.nan], "float32"), np.arange(4, dtype="int32")
    cases = {
        'X[i] / T.Cast("float32", i) > 0.0': x / i > 0,
        "X[i] // 0.0": x // 0,
        "100 // i": 100 // i,
        'T.Cast("uint8", i * 100) - T.uint8(1)': (i * 100).astype("uint8") - 1,
        'T.Cast("bool", T.Select(X[i] > 0.0, i, 5))': np.where(x > 0, i, 5) != 0,
        'T.reinterpret("float32", i)': i.view("float32"),
    }
    # TVM simplifies conditions, so each expression is one too.
    results = [(f"T.Select(({t}) == ({t}), {t}, {t})", w.dtype.name) for t, w in cases.items()]
    sch = elementwise(results, 4, is_vectorized=False, X="float32")
    sch.unroll(*sch.get_loops("all"))
    for got, (text, wanted) in zip(tw.compile(sch, check=False)(x), cases.items(), strict=True):
        np.testing.assert_array_equal(got, wanted, err_msg=text)


def test_long_chains_of_operators_compile_in_linear_time():
    x, n = np.linspace(-50, 50, 19, dtype="float32"), np.arange(19, dtype="int32") * 10**8
    largest, quotient, wanted = "X[i]", "N[i]", n
    for step in range(40):
        largest = f"T.max({largest}, X[i] * {step - 10}.0)"
        quotient = f"({quotient} // (N[i] % 3 - 1) + {step})"
        wanted = wanted // (n % 3 - 1) + step
    cases = {
        largest: np.maximum(x * -10, x * 29),
        f"T.if_then_else(i < 18, {quotient} + N[i + 1], 7)": np.r_[
            wanted[:-1] + n[1:], np.int32(7)
        ],
    }
    assert_computes(cases, ROUTES[::2], X=x, N=n)


def test_every_byte_but_zero_is_true():
    x, y = np.tile([0, 1, 2, 128, 255], 5), np.repeat([0, 1, 2, 128, 255], 5)
    a, b = x != 0, y != 0
    cases = {"X[i] and Y[i]": a & b, "X[i] == Y[i]": a == b, "not X[i]": ~a, "X[i] - Y[i]": a ^ b}
    cases['T.Cast("int32", X[i])'] = a.astype("int32")
    assert_computes(cases, X=x.astype("uint8").view(bool), Y=y.astype("uint8").view(bool))


def nearest(value, digits):
    """Rounds a number to so many significant bits, exactly. A tie goes to the even number."""
    unit = Fraction(2) ** (int(abs(value) * 2**60).bit_length() - 60 - digits)
    return float(round(Fraction(value) / unit) * unit)


def test_casts_to_narrow_floats_round_once():
    steps = np.array([-1, 0, 1] * 2) * np.repeat([1, -1], 3)
    signs = np.repeat([1, -1], 3)
    inputs = {
        "D": np.r_[signs * (1 + 2.0**-8), signs * (1 + 3 * 2.0**-11)]
        + np.tile(steps, 2) * 2.0**-40,
        "L": np.r_[signs * (2**62 + 2**54), signs * (2**40 + 3 * 2**32)] + np.tile(steps, 2),
        "W": (np.tile(signs * (2**30 + 2**22) + steps, 2)).astype("int32"),
    }
    inputs["U"] = inputs["L"].astype("uint64")
    bfloat16 = storage_type("bfloat16")
    cases = {
        f'T.Cast("bfloat16", {name}[i])': np.array([nearest(v, 8) for v in x.tolist()], bfloat16)
        for name, x in inputs.items()
    }
    cases['T.Cast("float16", D[i])'] = inputs["D"].astype("float16")
    assert_computes(cases, **inputs)


def test_a_product_is_rounded_unless_it_updates_a_sum():
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 19)).astype("float32")
    z, exact = x * y, x.astype("float64") * y
    cases = {
        "X[i] * Y[i] - Z[i]": z - z,
        "T.abs(X[i] * Y[i]) + -Z[i]": z - z,
        "Z[i] + -(X[i] * Y[i])": z - z,
        "T.fma(X[i], Y[i], -Z[i])": (exact - z).astype("float32"),
    }
    assert_computes(cases, X=x, Y=y, Z=z)
    through_buffer = ("both", "i=19", "P[i] = X[i] * Y[i]\nZ[i] = Z[i] - P[i]")
    tw.compile(tw.Schedule(program("X[19] Y[19] Z[19]", "P[19]", through_buffer)))(x, y, z)
    assert not z.any()
    assembly = tw.compile(tw.workloads.matmul(16, 16, 16), "cpu:isa=avx2", check=False).source(
        "asm"
    )
    assert "vfmadd" in assembly
    assert "vmulps" not in assembly


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_an_extreme_of_a_row_finds_a_nan_anywhere(dtype):
    high = ("high", "i=38, k=37R", "H[i] = T.max(H[i], X[i, k])", f'H[i] = T.{dtype}("-inf")')
    low = ("low", "i=38, k=37R", "L[i] = T.min(X[i, k], L[i])", f'L[i] = T.{dtype}("inf")')
    extremes = program(f"X[38, 37]:{dtype} H[38]:{dtype} L[38]:{dtype}", "", high, low)
    x = np.random.default_rng(0).standard_normal((38, 37)).astype(dtype)
    np.fill_diagonal(x, np.nan)
    for source in (extremes, tw.Schedule(extremes)):
        np.testing.assert_array_equal(tw.compile(source, check=False)(x), [x.max(1), x.min(1)])


def test_a_maximum_with_a_constant_is_one_instruction():
    sch = elementwise([("T.max(X[i], 0.0)", "float32")], 8, X="float32")
    assembly = tw.compile(sch, "cpu:isa=avx2", check=False).source("asm")
    assert re.findall(r"vmaxps|vcmp\w+|vblend\w+", assembly) == ["vmaxps"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_math_functions_are_within_16_ulps_of_numpy_for_all_arguments(dtype):
    rng, functions = np.random.default_rng(0), operators.APPROXIMATE
    bits = rng.integers(0, 256, (2, 3000 * np.dtype(dtype).itemsize), "uint8").view(dtype)
    ends = np.log(np.finfo(dtype).max) * rng.uniform(-1.2, 1.2, (2, 1000))
    x, y = np.c_[all_pairs(dtype), bits, ends, rng.uniform(-1, 1, (2, 500))].astype(dtype)
    # C leaves open what a signalling NaN gives.
    x, y = (np.where(np.isnan(array), np.nan, array) for array in (x, y))
    results = [(function.spelling.format("X[i]", "Y[i]"), dtype) for function in functions]
    kernel = tw.compile(elementwise(results, len(x), X=dtype, Y=dtype), check=False)
    for function, got in zip(functions, kernel(x, y), strict=True):
        operands = [x.astype("longdouble")] if function.arity == 1 else np.array([x, y], "float64")
        wanted = function.compute(*operands)
        limits = np.finfo(dtype)
        tolerances = 16 * limits.eps, 16 * limits.smallest_subnormal
        np.testing.assert_allclose(
            got, wanted.astype(dtype), *tolerances, err_msg=function.spelling
        )


def test_loop_variables_and_scalars_wrap_wherever_they_are():
    source = tw.parse("""
@T.prim_func
def main(Table: T.Buffer((1000,), "int32"), s: T.int32, start: T.int64,
         Y: T.Buffer((6, 21), "int32")):
    for i in range(21):
        Y[0, i] = Table[i * 1103515245 % 1000]
        Y[1, i] = Table[(s * 50000 + i) % 1000]
        Y[2, i] = (i * 1103515245 + s) // 1000
        Y[3, i] = T.Select(i < s, 1, 0) + T.Select(s + i > s, 2, 0)
        Y[4, i] = 0
        if start + T.Cast("int64", i) < T.int64(3000000000):
            Y[4, i] = 1
        Y[5, i] = 0
        if T.Cast("int32", start) * 4 == 0:
            Y[5, i] = T.Cast("int32", T.Cast("int64", i) * T.int64(2000000011) % T.int64(7))
""")
    table, i = np.arange(1000, dtype="int32"), np.arange(21, dtype="int32")
    kernel = tw.compile(tw.Schedule(source), check=False)
    for s, start in ((7, 2999999992), (2**31 - 5, 2**63 - 3), (-(2**31), 2**30), (50000, -(2**63))):
        scalar, wide = np.full(21, s, "int32"), np.full(21, start, "int64")
        wanted = [
            i * 1103515245 % 1000,
            (scalar * 50000 + i) % 1000,
            (i * 1103515245 + scalar) // 1000,
            (i < scalar) + 2 * (scalar + i > scalar),
            wide + i < 3000000000,
            (wide.astype("int32") * 4 == 0) * (i.astype("int64") * 2000000011 % 7),
        ]
        np.testing.assert_array_equal(kernel(table, s, start), wanted)


def test_a_long_formula_in_an_unrolled_tile_compiles_quickly():
    x = np.arange(13 * 8, dtype="uint64").reshape(13, 8) ** 5
    total = ("total", "i=13, j=8R", "S[i] = S[i] + X[i, j]", "S[i] = T.uint64(0)")
    quotient = 'T.Cast("uint64", T.bfloat16(1e12) // T.Cast("bfloat16", S[i]))'
    stages = total, ("quotient", "i=13, j=8", f"Y[i, j] = {quotient}")
    source = program("X[13, 8]:uint64 Y[13, 8]:uint64", "S[13]:uint64", *stages)
    a, b = (np.array(v, storage_type("bfloat16")).astype("float32") for v in (1e12, x.sum(1)))
    wanted = (a // b).astype("uint64")
    np.testing.assert_array_equal(tw.compile(source, check=False)(x).T, [wanted] * 8)


def test_a_while_loop_evaluates_its_whole_condition_again():
    source = tw.parse("""
@T.prim_func
def main(X: T.Buffer((5,), "int32"), Y: T.Buffer((5,), "int32")):
    for i in range(5):
        Y[i] = 0
        while (Y[i] * Y[i] + 1) // X[i] < 7:
            Y[i] = Y[i] + 1
""")
    x = np.array([1, 2, 3, 50, 1000], "int32")
    wanted = np.ceil(np.sqrt(7 * x - 1))
    np.testing.assert_array_equal(tw.compile(tw.Schedule(source), check=False)(x), wanted)


@pytest.mark.parametrize("scope", ["if True", 'with T.sblock("all")'])
def test_indices_whose_constants_overflow_when_they_are_combined(scope):
    source = tw.parse(f"""
@T.prim_func
def main(Table: T.Buffer((13,), "int32"), S: T.Buffer((4,), "int16"), L: T.Buffer((4,), "int64"),
         s: T.int32, Y: T.Buffer((5, 4), "int32")):
    for i in range(4):
        {scope}:
            Y[0, i] = Table[(S[i] % T.int16(-32768) - T.int16(3)) % T.int16(13)]
            Y[1, i] = Table[L[i] // T.int64(4611686018427387904) % T.int64(2)]
            Y[2, i] = Table[s // 65536 // 65536 % 13]
            Y[3, i] = T.if_then_else(L[i] // T.int64(4611686018427387904) // T.int64(4) < 0, 1, 2)
            Y[4, i] = Table[i // 65536 // 65536]
""")
    short, long = np.array([0, 5, -32768, 32767], "int16"), np.array([0, 2**62, -1, -(2**63)])
    wanted = [(short % np.int16(-32768) - 3) % 13, long // 2**62 % 2, [12] * 4, 2 - (long < 0)]
    got = tw.compile(source, check=False)(np.arange(13, dtype="int32"), short, long, -5)
    np.testing.assert_array_equal(got, [*wanted, [0] * 4])
