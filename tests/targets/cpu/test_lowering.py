"""What keeps a build cheap must not change what the kernel computes."""

from unittest import mock

import numpy as np
import pytest
from tvm import tirx

import tilewright as tw
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.lowering import llvm
from tilewright.programs.lowering.block_lowering import lower_blocks
from tilewright.targets.cpu.lowering import lower
from tilewright.targets.passes.homes import Homes

UNROLLED = """
@T.prim_func
def main(X: T.Buffer((96,), "float32"), Y: T.Buffer((96,), "float32")):
    for i in range(3):
        for j in T.unroll(4):
            for k in T.vectorized(8):
                Y[i * 32 + j * 8 + k] = {value}
"""
ROWS = np.arange(96, dtype="float32").reshape(3, 4, 8)


def lowered(program):
    target = tw.target("cpu")
    return lower(program.func, target.instructions, 1)


@pytest.mark.parametrize(
    ("value", "expected", "bases"),
    [
        ("X[i * 32 + 24 - j * 8 + k]", ROWS[:, ::-1], {"X", "Y"}),
        ("X[i * 32 + j] - X[i * 32 + 31 - k]", ROWS[:, :1, :4].mT - ROWS[:, 3:, ::-1], {"X", "Y"}),
        # In the first iteration, the lowest address would lie before X.
        ("T.if_then_else((i + 1) * (j + 1) > 1, X[i * 32 + j * 8 + k - 8], 0.0)", None, {"Y"}),
    ],
)
def test_unrolled_accesses_share_an_address_that_is_surely_in_bounds(value, expected, bases):
    program = tw.parse(UNROLLED.format(value=value))
    declared = ir.collect(lowered(program).body, tirx.DeclBuffer)
    assert {stmt.buffer.name for stmt in declared} == bases
    if expected is None:
        expected = np.concatenate([np.zeros(8), ROWS.ravel()[:-8]])
    kernel = tw.compile(tw.Schedule(program), check=False)
    np.testing.assert_array_equal(kernel(ROWS.ravel()), expected.ravel())


@pytest.mark.parametrize(
    ("written", "read", "is_private"),
    [
        (lambda f, j: [f, j], None, True),
        (lambda f, j: [f // 4, f % 4 * 4 + j], None, True),
        (lambda f, j: [f // 2 // 2, f // 2 % 2 * 8 + f % 2 * 4 + j], None, True),
        (lambda f, j: [0, f * 3 + j], None, False),
        (lambda f, j: [f // 4, j], None, False),
        (lambda f, j: [f % 4, j], None, False),
        (lambda f, j: [f // 4, f % 2 * 4 + j], None, False),
        (lambda f, j: [f % 3 // 2, f % 2 * 4 + j], None, False),
        (lambda f, j: [f + 1, j], lambda f, j: [f, j], False),
        (lambda f, j: [f, j], lambda f, j: [7 - f, j], False),
    ],
)
def test_the_indices_decide_a_home_only_if_no_two_iterations_meet(written, read, is_private):
    f, j, k = (tirx.Var(name, "int32") for name in "fjk")
    temporary, output = (ir.new_buffer(name, [16, 64], "float32") for name in "SY")
    produce = tirx.BufferStore(temporary, ir.cast(1.0, "float32"), written(f, j))
    consume = tirx.BufferStore(output, tirx.BufferLoad(temporary, (read or written)(f, k)), [f, k])
    nest = ir.loop(f, 8, ir.sequence([ir.loop(j, 4, produce), ir.loop(k, 4, consume)]))
    ranges = Ranges()
    body = lower_blocks(nest, ranges, {})
    with mock.patch.object(Homes, "exact", return_value=()) as exact:
        home = Homes(None).find(temporary, body, ranges)
    assert (len(home), exact.called) == (int(is_private), not is_private)


@pytest.mark.parametrize(
    ("limit", "is_else", "is_private"), [(4, False, True), (5, False, False), (4, True, False)]
)
def test_a_ragged_splits_guard_keeps_iterations_apart(limit, is_else, is_private):
    f, j, k = (tirx.Var(name, "int32") for name in "fjk")
    temporary = ir.new_buffer("S", [64], "float32")
    sides = [tirx.BufferStore(temporary, ir.cast(1.0, "float32"), [f * 4 + j * 3 + k]), ir.no_op()]
    guarded = tirx.IfThenElse(j * 3 + k < limit, *(sides[::-1] if is_else else sides))
    first = tirx.BufferStore(temporary, ir.cast(0.0, "float32"), [f * 4])
    nest = ir.loop(f, 8, ir.sequence([first, ir.grid([(j, 2), (k, 3)], guarded)]))
    with mock.patch.object(Homes, "exact", return_value=()):
        home = Homes(None).find(temporary, nest, Ranges(ir.collect(nest, tirx.For)))
    assert len(home) == is_private


@pytest.mark.parametrize(("dtype", "is_needed"), [("float32", False), ("float16", True)])
def test_only_code_with_float16_gets_the_functions_that_convert_it(dtype, is_needed):
    source, target = llvm.flat_argument("X", 1, dtype), llvm.flat_argument("Y", 1, "float64")
    body = tirx.BufferStore(target, ir.cast(source[0], "float64"), [0])
    text = llvm.build([source, target], body, {}).inspect_source("ll")
    defined = [line for line in text.splitlines() if line.startswith("define")]
    assert any("__extendhfsf2" in line for line in defined) == is_needed


@pytest.mark.parametrize("index", ["i * 4 + f % 4", "i // 3 * 16 + i % 3 * 4 + (f & 3)"])
@pytest.mark.parametrize("width", [36, 400])
def test_llvm_does_not_take_a_remainder_for_a_counter_that_never_wraps(index, width):
    value = f"P[{index}] * P[f % 4 * 9 + f // 4]"
    program = tw.parse(f"""
@T.prim_func
def main(P: T.Buffer((512,), "float32"), Y: T.Buffer((48, {width}), "float32")):
    for i, f in T.grid(48, {width}):
        Y[i, f] = {value}
""")
    table, (i, f) = np.arange(512, dtype="float32"), np.indices((48, width))
    # The reference is compiled by LLVM too, so the check must not raise a false alarm.
    kernel = tw.compile(tw.Schedule(program))
    np.testing.assert_array_equal(kernel(table), eval(value, {"P": table, "i": i, "f": f}))
