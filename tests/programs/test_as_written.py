"""Loading keeps a program's meaning: its operators, its local variables and its views."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from tvm import tirx

import tilewright as tw
from tilewright.programs import encodings

FLOATS = np.array([np.nan, np.inf, -np.inf, -0.0, 0.0, 7.5, -7.5, 1e30])


def parse(signature, body):
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return tw.parse(f"@T.prim_func\ndef main({signature}):\n{lines}")


def assert_computes(x, expected):
    """Checks TVMScript expressions of ``x`` against NumPy functions, bit for bit but for NaN."""
    stores = (f"    Y[{n}, i] = {text.replace('$', 'X[i]')}" for n, text in enumerate(expected))
    program = parse(
        f'X: T.Buffer(({len(x)},), "{x.dtype}"), '
        f'Y: T.Buffer(({len(expected)}, {len(x)}), "{x.dtype}")',
        "\n".join([f"for i in range({len(x)}):", *stores]),
    )
    assert tw.parse(program.script()).key == program.key
    rows = tw.compile(tw.Schedule(program), check=False)(x)
    for row, (text, function) in zip(rows, expected.items(), strict=True):
        with np.errstate(all="ignore"):
            wanted = np.broadcast_to(function(x), x.shape).astype(x.dtype)
        assert list(map(repr, row.tolist())) == list(map(repr, wanted.tolist())), text


@pytest.mark.parametrize("dtype", ["float32", "float64", ml_dtypes.bfloat16])
def test_float_operators_are_not_folded_or_refused(dtype):
    x = FLOATS.astype(dtype)
    expected = {
        "$ * 0.0": lambda x: x * 0,
        "0 * $": lambda x: x * 0,
        "$ + 0.0": lambda x: x + 0,
        "$ - -0.0": lambda x: x + 0,
        "0.0 / $": lambda x: 0 / x,
        "$ / 0.0": lambda x: x / 0,
        "$ // 2": lambda x: x.astype("float64") // 2,
        "$ % -2.0": lambda x: x.astype("float64") % -2,
        "($ > 0) != ($ < 8)": lambda x: (x > 0) != (x < 8),
        "T.isnan($)": np.isnan,
        "T.isinf($)": np.isinf,
        "T.isfinite($)": np.isfinite,
        f'T.max(T.{x.dtype}(1), T.{x.dtype}("nan"))': lambda x: np.nan,
        f'T.min($, T.infinity("{x.dtype}"))': lambda x: x,
    }
    if dtype == "float64":
        expected |= {"$ * 1e300": lambda x: x * 1e300, "T.float64(-1e300)": lambda x: -1e300}
    assert_computes(x, expected)


def test_integer_operators_are_not_refused():
    odd = np.uint64(0x9E3779B97F4A7C15)
    expected = {
        "-$": lambda x: -x,
        "$ // 0": lambda x: 0,
        "$ << 64": lambda x: 0,
        "$ * 0x9E3779B97F4A7C15": lambda x: x * odd,
        "$ ^ T.uint64(0x9E3779B97F4A7C15)": lambda x: x ^ odd,
        "$ >= 2**63": lambda x: x >= 2**63,
        "T.uint64(0) - T.uint64(1)": lambda x: np.uint64(2**64 - 1),
    }
    assert_computes(np.array([0, 3, 2**63, 2**64 - 1], "uint64"), expected)
    expected = {"$ % 0": lambda x: 0, "$ >> 40": lambda x: x >> 31, "$ < 2.5": lambda x: x < 2.5}
    assert_computes(np.array([0, 3, -9], "int32"), expected)


def test_other_users_of_tvm_keep_its_operators():
    parse("X: T.Buffer((1,))", "X[0] *= 0.0")
    assert isinstance(tirx.Var("x", "float32") * 0.0, tirx.FloatImm)


def test_a_local_variable_is_rounded_to_its_type():
    signature = 'X: T.Buffer((2,), "float16"), Y: T.Buffer((1,), "float16")'
    program = parse(signature, "t = X[0] + X[1]\nY[0] = t - X[0]")
    assert tw.compile(program)(np.array([2048, 1], "float16")).item() == 0


def test_a_product_that_is_read_twice_is_not_fused():
    program = parse(
        "X: T.Buffer((1,)), S: T.Buffer((1,)), P: T.Buffer((1,))",
        "for k in range(1):\n    t = X[k] * X[k]\n    S[0] += t\n    P[0] = t",
    )
    x = np.float32([1 + 2**-12])
    total = -(x * x)
    assert tw.compile(program)(x, total) == x * x
    assert total.item() == 0


def test_no_load_moves_past_a_store():
    program = tw.parse("""
        class Module:
            @T.prim_func
            def clear(A: T.Buffer((4,), "int32"), old: T.int32):
                A[0] = 0
                A[1] = old

            @T.prim_func
            def main(X: T.Buffer((4,), "int32"), Y: T.Buffer((4,), "int32")):
                before = X[1]
                Module.clear(X, X[0])
                Y[0] = before
                for i in range(X[2], X[3]):
                    X[2] += 1
                    X[3] = 0
                    Y[i] = i * 10
    """)
    x, y = np.array([5, 6, 1, 4], "int32"), np.zeros(4, "int32")
    tw.compile(program, check=False)(x, y)
    assert (x.tolist(), y.tolist()) == ([0, 5, 4, 0], [6, 10, 20, 30])


def test_a_view_keeps_its_offset_strides_and_bounds():
    program = parse(
        'X: T.Buffer((3, 4)), At: T.Buffer((1,), "int32"), Y: T.Buffer((4,))',
        """
Column = T.decl_buffer((3,), data=X.data, strides=(4,), elem_offset=2)
Flat = T.decl_buffer((12,), data=X.data)
for i in range(3):
    Y[i] = Column[i]
Y[3] = Flat[At[0]]
""",
    )
    kernel, x = tw.compile(program, check=False), np.arange(12, dtype="float32").reshape(3, 4)
    assert kernel(x, np.int32([7])).tolist() == [2, 6, 10, 7]
    with pytest.raises(tw.TargetError, match="X"):
        kernel(x, np.int32([12]))


def test_a_tag_is_not_copied_to_a_buffer_with_a_similar_name():
    program = parse("RT: T.Buffer((1,)), RT_1: T.Buffer((1,))", "RT_1[0] = RT[0]")
    tagged = program.with_encoding("RT", "sparse").func
    assert encodings.encodings_of(encodings.copy_tags(tagged, program.func)) == {"RT": "sparse"}


def test_threads_parse_and_compile_their_own_programs():
    def scale(factor):
        body = f"for i in range({factor}):\n    Y[i] = X[i] * {factor}.0"
        program = parse(f"X: T.Buffer(({factor},)), Y: T.Buffer(({factor},))", body)
        return program if factor % 8 else tw.compile(program)

    with ThreadPoolExecutor(8) as pool:
        results = dict(enumerate(pool.map(scale, range(2, 50)), 2))
    for factor, result in results.items():
        assert result.arguments[0].shape == (factor,)
        if factor % 8 == 0:
            assert result(np.ones(factor, "float32")).tolist() == [factor] * factor
