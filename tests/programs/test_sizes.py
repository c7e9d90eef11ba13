"""Sizes that are expressions or zero, and scalars that serve as indices and extents."""

import subprocess

import numpy as np
import pytest

import tilewright as tw
from tilewright.primitives.core.legality import prove_equivalent
from tilewright.primitives.core.value_flow import ValueFlow
from tilewright.targets.runtime.manifest import arguments_from_json, arguments_to_json

TARGETS = ["cpu", "vulkan"]
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def parse(signature, body):
    """Returns a program whose buffers have quoted shapes over the sizes n and m."""
    lines = "".join(f"    {line}\n" for line in body.strip("\n").splitlines())
    return tw.parse(f"@T.prim_func\ndef main({signature}):\n{lines}")


def ramp(*shape, dtype="float32"):
    return np.arange(np.prod(shape), dtype=dtype).reshape(shape) + 1


def roles(program):
    return [argument.role for argument in program.arguments]


def row_sums(columns="n", extent="n", scalar=""):
    return parse(
        f'X: T.Buffer(("m", "{columns}")), {scalar} Y: T.Buffer(("m",))',
        f"""
S = T.alloc_buffer((m,))
for i, k in T.grid(m, {extent}):
    with T.block("sum"):
        vi, vk = T.axis.remap("SR", [i, k])
        with T.init():
            S[vi] = 0.5
        S[vi] += X[vi, vk]
for i in range(m):
    Y[i] = S[i] * 2.0
""",
    )


@pytest.mark.parametrize("target", TARGETS)
def test_sizes_are_any_integer_expressions_in_any_order(target):
    program = parse(
        'Bits: T.Buffer(("(n + 31) // 32",), "int32"), Flat: T.Buffer(("m * n",)), '
        'X: T.Buffer(("n",)), Y: T.Buffer(("n * m",)), Z: T.Buffer((T.min(n, 8) + m % 3,))',
        """
P = T.alloc_buffer((n * m,))
for k in range(m * n):
    P[k] = Flat[k] + X[k // m]
for i, j in T.grid(n, m):
    Y[j * n + i] = T.if_then_else((Bits[i // 32] >> (i % 32)) & 1 == 1, P[i * m + j], 0.0)
for i in range(T.min(n, 8) + m % 3):
    Z[i] = T.Cast("float32", i)
""",
    )
    assert roles(program) == ["input"] * 3 + ["output"] * 2
    assert arguments_from_json(arguments_to_json(program.arguments)) == program.arguments
    assert tw.parse(program.script()).key == program.key
    kernel = tw.compile(program, target)
    for n, m in ((70, 5), (1, 1), (3, 0)):
        bits, at = np.array([5, -2, 33], "int32")[: (n + 31) // 32], np.arange(n)
        y, z = kernel(bits, ramp(n * m), ramp(n))
        mask = (bits[at // 32] >> at % 32) & 1
        expected = (ramp(n, m) + ramp(n, 1)) * mask[:, None]
        np.testing.assert_array_equal(y, expected.T.ravel())
        np.testing.assert_array_equal(z, np.arange(min(n, 8) + m % 3))
    with pytest.raises(tw.TargetError, match=r"Bits must have shape \(3,\)"):
        kernel(np.zeros(2, "int32"), ramp(140), ramp(70))


def test_a_product_that_is_written_in_part_is_not_an_output():
    signature = 'X: T.Buffer(("n", "m")), Y: T.Buffer(("n * m",))'
    for index in ("i * n + j", "i + j", "i * m"):
        program = parse(signature, f"for i, j in T.grid(n, m):\n    Y[{index}] = X[i, j]")
        assert roles(program) == ["input", "inout"]


def copy_of(first, second):
    signature = f'A: T.Buffer(("{first}",)), B: T.Buffer(("{second}",)), Y: T.Buffer((2,), "int32")'
    return parse(signature, "Y[0] = n\nY[1] = m")


@pytest.mark.parametrize(
    ("first", "second"), [("n + m", "2 * n + 3 * m"), ("n * m", "n * n"), ("m", "n * (n + 1) // 2")]
)
def test_sizes_are_solved_together(first, second):
    arrays = [ramp(eval(size, {"n": 6, "m": 4})) for size in (first, second)]
    assert tw.compile(copy_of(first, second))(*arrays).tolist() == [6, 4]


def test_a_size_that_no_call_determines_is_named():
    program = copy_of("m", "(n + 31) // 32")
    with pytest.raises(tw.Error, match="do not determine n"):
        tw.compile(program)(ramp(4), ramp(2))
    assert tw.compile(program.specialize(n=40))(ramp(4), ramp(2)).tolist() == [40, 4]


def test_a_size_in_c_has_the_same_value(tmp_path):
    size = "(n - 9) // 4 * m + (n - 20) % m + T.max(n, m) + T.truncdiv(n - 9, 4) + n * n * m"
    extent = parse(f'X: T.Buffer(("n", "m")), Y: T.Buffer(({size},))', "Y[0] = 0").arguments[1]
    cases = [(2, 3), (30, 7), (5, 0), (2**22, 100)]
    calls = "".join(f'printf("%.0f ", size({n}, {m}));' for n, m in cases)
    (tmp_path / "size.c").write_text(
        "#include <stdio.h>\n"
        f"double size(int a, int b) {{ return {extent.shape[0].as_c({'n': 'a', 'm': 'b'})}; }}\n"
        f"int main(void) {{ {calls} }}"
    )
    subprocess.run(["cc", "size.c", "-lm"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout
    expected = [
        (n - 9) // 4 * m + ((n - 20) % m if m else 0) + max(n, m) + int((n - 9) / 4) + n * n * m
        for n, m in cases
    ]
    assert list(map(int, printed.split())) == expected


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_of_no_terms_is_its_initial_value(target):
    sch = tw.Schedule(row_sums())
    i, k = sch.get_loops("sum")
    if target == "cpu":
        sch.parallel(sch.split(i, [None, 2])[0])
        sch.vectorize(sch.split(k, [None, 4])[1])
    kernel = tw.compile(sch, target)
    for m, n in ((3, 0), (0, 3), (0, 0), (3, 5)):
        x = ramp(m, n)
        np.testing.assert_array_equal(kernel(x), x.sum(1) * 2 + 1)
        if not m * n:
            fixed = row_sums().specialize(m=m, n=n)
            assert roles(fixed) == ["input", "output"]
            assert tw.parse(fixed.script()).key == fixed.key
            np.testing.assert_array_equal(tw.compile(fixed, target)(x), np.ones(m))


@pytest.mark.parametrize("target", TARGETS)
def test_an_element_of_an_empty_array_is_out_of_range(target):
    program = parse('X: T.Buffer(("n",)), Y: T.Buffer((1,))', "Y[0] = X[n - 1] - X[0]")
    assert roles(program) == ["input", "output"]
    kernel = tw.compile(program, target)
    assert kernel(ramp(5)).tolist() == [4]
    with pytest.raises(tw.TargetError, match="X"):
        kernel(ramp(0))


@pytest.mark.parametrize("target", TARGETS)
def test_a_scalar_is_an_extent(target):
    program = row_sums("n", "count", "count: T.int32,").specialize(m=3, n=8)
    assert roles(program) == ["input", "scalar", "output"]
    assert tw.parse(program.script()).key == program.key
    kernel, x = tw.compile(program, target), ramp(3, 8)
    for count in (0, 1, 8, -4):
        np.testing.assert_array_equal(kernel(x, count), x[:, : max(count, 0)].sum(1) * 2 + 1)
    with pytest.raises(tw.TargetError, match="X"):
        kernel(x, 9)


WINDOW = (
    "Cache: T.Buffer((32,)), Key: T.Buffer((6,)), at: T.int32",
    "for j in range(6):\n    Cache[at + j] = Key[j]",
)


@pytest.mark.parametrize("target", TARGETS)
def test_a_scalar_is_an_offset(target):
    kernel = tw.compile(parse(*WINDOW), target)
    for at in (0, 26):
        cache = np.zeros(32, "float32")
        kernel(cache, ramp(6), at)
        np.testing.assert_array_equal(cache, np.pad(ramp(6), (at, 26 - at)))
    for at in (27, -1, HIGHEST, LOWEST):
        with pytest.raises(tw.TargetError, match="Cache"):
            kernel(np.zeros(32, "float32"), ramp(6), at)


def test_only_a_certain_overrun_is_refused():
    signature = 'X: T.Buffer(("n",)), Y: T.Buffer(("n",)), at: T.int32'
    parse(signature, "for i in range(n):\n    Y[i] = X[5] + X[at]")
    parse(
        signature, "for i in range(n):\n    Y[i] = T.Select(i + 1 < n and X[i + 1] > 0, 1.0, 0.0)"
    )
    with pytest.raises(tw.ProgramError, match=r"touches X\[\d+\].* when n = "):
        parse(signature, "for i in range(n):\n    Y[i] = X[at] + X[i + 1]")
    with pytest.raises(tw.ProgramError, match="touches X"):
        parse(signature, "Y[0] = X[at] + X[at + n]")


def test_a_step_may_not_add_an_overrun():
    def flow(copied):
        body = f"""
P = T.alloc_buffer((8,))
for i in range({copied}):
    P[i] = X[at + i]
for i in range(4):
    Y[i] = P[i]
"""
        return ValueFlow(parse("X: T.Buffer((8,)), Y: T.Buffer((4,)), at: T.int32", body).func)

    prove_equivalent(flow(6), flow(4))
    with pytest.raises(tw.ScheduleError, match=r"touch X\[[89]\].* when at = [34]"):
        prove_equivalent(flow(4), flow(6))


@pytest.mark.parametrize("target", TARGETS)
def test_a_schedule_is_right_where_an_index_wraps(target):
    program = parse(
        "X: T.Buffer((12,)), Y: T.Buffer((12,)), shift: T.int32",
        "for i in range(12):\n    Y[(i + shift) % 12] += X[i]",
    )
    sch = tw.Schedule(program)
    (i,) = sch.get_loops("Y")
    sch.vectorize(i) if target == "cpu" else sch.bind(i, "threadIdx.x")
    kernel = tw.compile(sch, target)
    for shift in (5, -7, HIGHEST - 5, LOWEST):
        y, expected = np.zeros(12, "float32"), np.zeros(12, "float32")
        np.add.at(expected, (np.arange(12, dtype="int32") + np.int32(shift)) % 12, ramp(12))
        kernel(ramp(12), y, shift)
        np.testing.assert_array_equal(y, expected)


def test_a_store_that_runs_only_after_a_wrap_is_kept():
    body = 'Y[0] = 0\nif start > 0 and T.Cast("int32", start) * 4 == 0:\n    Y[0] = 1'
    kernel = tw.compile(parse('Y: T.Buffer((1,), "int32"), start: T.int64', body))
    assert [kernel(start).item() for start in (3, 2**30)] == [0, 1]
