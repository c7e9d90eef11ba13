"""The CPU's instruction selection (dot products and shuffles), and ``Kernel.bind``."""

import dataclasses
import re

import numpy as np
import pytest
from support import assert_matches_reference, program, random_inputs, refusal
from tvm import tirx

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import find_mismatch
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.target_rules import space_for
from tilewright.targets.cpu.passes import dot_products
from tilewright.targets.cpu.passes.vectors.vector_code import shuffle


def integer_matmul(a, b, m=13, n=37, k=51, is_transposed=True):
    shape, indices = (f"{n}, {k}", "j, k") if is_transposed else (f"{k}, {n}", "k, j")
    update = f'C[i, j] += T.Cast("int32", A[i, k]) * T.Cast("int32", B[{indices}])'
    dot = ("dot", f"i={m}, j={n}, k={k}R", update, "C[i, j] = 0")
    return program(f"A[{m}, {k}]:{a} B[{shape}]:{b} C[{m}, {n}]:int32", "", dot)


def extreme_inputs(workload):
    """Returns a reference on inputs at their types' limits, where saturation would show."""
    rng, inputs = np.random.default_rng(0), {}
    for argument in workload.arguments[:2]:
        limits = np.iinfo(argument.dtype)
        values = np.array([limits.min, limits.min, limits.max, 1], argument.dtype)
        inputs[argument.name] = rng.choice(values, argument.shape)
    return Reference(workload, inputs)


def candidates(workload, target, count):
    """Yields the kernels of the search's first two candidates, and then of random ones."""
    space, rng = space_for(workload, target), np.random.default_rng(1)
    for vector in (*EvolutionarySearch(space, 0).propose(2), *space.sample(rng, count - 2)):
        yield target.build(workload, scheduled_func(space.build(vector)))


TYPES = [("int8", "int8"), ("uint8", "int8"), ("int8", "uint8"), ("uint8", "int16")]


@pytest.mark.parametrize("is_transposed", [True, False])
@pytest.mark.parametrize(("a", "b"), TYPES)
def test_dot_products_are_exact(a, b, is_transposed):
    workload = integer_matmul(a, b, is_transposed=is_transposed)
    target = tw.target("cpu")
    kernels, reference = list(candidates(workload, target, 4)), extreme_inputs(workload)
    assert [find_mismatch(kernel, reference, target) for kernel in kernels] == [None] * 4
    assert any("pmaddwd" in k.source("asm") or "vpdp" in k.source("asm") for k in kernels)


@pytest.mark.parametrize(("n", "k"), [(16, 49), (29, 50), (21, 51)])
@pytest.mark.parametrize(("a", "b"), TYPES)
def test_the_ragged_ends_of_a_tile_take_dot_products_too(a, b, n, k):
    sch = tw.Schedule(integer_matmul(a, b, m=4, n=n, k=k))
    rows, columns, reduction = sch.get_loops("dot")
    outer, group = sch.split(
        reduction, [None, dot_products.terms_per_instruction([a, b], tw.target("cpu").instructions)]
    )
    sch.reorder(outer, rows, columns, group)
    sch.pack("dot", 1, None, None)
    sch.vectorize(columns)
    sch.unroll(rows)
    sch.unroll(group)
    kernel = assert_matches_reference(sch, inputs=extreme_inputs(sch.program).inputs)
    assert "pmulld" not in kernel.source("asm")


def emulated_vpdpbusd(total, unsigned, signed, lanes):
    """Returns VPDPBUSD as Intel's manual defines it, in operations that any CPU has."""
    for n in range(4):
        picked = (shuffle([x], range(n, 4 * lanes, 4)) for x in (unsigned, signed))
        term = tirx.Mul(*(ir.cast(x, f"int32x{lanes}") for x in picked))
        total = tirx.Add(total, term)
    return total


@pytest.mark.parametrize(
    ("a", "b", "k"), [*((*pair, 51) for pair in TYPES[:3]), ("int8", "int8", 150)]
)
def test_byte_dot_products_are_exact_with_vnni_emulated(a, b, k, monkeypatch):
    calls, target, workload = [], tw.target("cpu"), integer_matmul(a, b, k=k)
    target.instructions = dataclasses.replace(target.instructions, has_byte_dots=True)
    monkeypatch.setattr(
        dot_products, "sum_of_quads", lambda *x: calls.append(x) or emulated_vpdpbusd(*x)
    )
    reference = extreme_inputs(workload)
    kernels = candidates(workload, target, 4)
    assert [find_mismatch(kernel, reference, target) for kernel in kernels] == [None] * 4
    assert calls


@pytest.mark.parametrize("isa", ["avx512vnni", "avxvnni"])
def test_byte_dot_products_have_no_sign_flip_in_the_inner_loop(isa):
    kernels = candidates(tw.workloads.int8_matmul_add(), tw.target(f"cpu:isa={isa}"), 4)
    assembly = "".join(kernel.source("asm") for kernel in kernels)
    loops = re.findall(r"(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", assembly)
    innermost = [body for _, body in loops if "vpdpbusd" in body and "vpextr" not in body]
    assert any("xor" not in body for body in innermost)


def test_packing_a_whole_transposed_operand_shuffles():
    workload, target = tw.workloads.int8_matmul_add(), tw.target("cpu:isa=avx512vnni,threads=2")
    space = space_for(workload, target)
    schedules = [space.build(vector) for vector in EvolutionarySearch(space, 0).propose(24)]
    whole = [sch for sch in schedules if 'pack("multiply", 2, None' in str(sch.trace)]
    assemblies = [target.build(workload, scheduled_func(sch)).source("asm") for sch in whole[:2]]
    assert assemblies
    assert all("vpunpck" in text and "vpinsrb" not in text for text in assemblies)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(32, 64), (37, 43)])
def test_a_transposing_copy_shuffles(shape, dtype):
    m, n = shape
    flip = ("flip", f"i={n}, j={m}", "Y[i, j] = X[j, i]")
    sch = tw.Schedule(program(f"X[{m}, {n}]:{dtype} Y[{n}, {m}]:{dtype}", "", flip))
    i, j = sch.get_loops("flip")
    outer, lanes = sch.split(j, [None, 16])
    sch.reorder(outer, i)
    sch.vectorize(lanes)
    assert "unpck" in assert_matches_reference(sch).source("asm")


def test_a_copy_that_writes_an_element_twice_keeps_its_order():
    sch = tw.Schedule(program("X[8, 8] Y[15]", "", ("smear", "i=8, j=8", "Y[i + j] = X[j, i]")))
    sch.vectorize(sch.get_loops("smear")[1])
    assert_matches_reference(sch)


def test_packing_only_widens():
    sch = tw.Schedule(integer_matmul("int8", "int8"))
    assert "Known: int8, int16, int32" in refusal(sch, "pack", "dot", "B", None, "uint16")


def test_parallel_loops_in_a_row_wake_the_threads_once():
    sch = tw.Schedule(tw.workloads.softmax(64, 16))
    for block in sch.get_child_blocks("root"):
        sch.parallel(sch.get_loops(block)[0])
    assert (
        assert_matches_reference(sch, "cpu:threads=2").source("llvm").count("define private") == 1
    )


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_bound_input_is_a_snapshot(target):
    workload = tw.workloads.dense_gelu(9, 40, 24)
    kernel, (x, w, bias) = tw.compile(workload, target), random_inputs(workload)
    expected, layer = kernel(x, w, bias), kernel.bind(W=w).bind(bias=bias)
    w[...] = bias[...] = 0
    layer(x, y := np.empty_like(expected))
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(layer(x), expected)
    assert layer.is_checked
    for call, message in [
        (lambda: kernel.bind(Y=y), "cannot be bound"),
        (lambda: kernel.bind(V=w), "Known: X, W, bias, Y"),
        (lambda: kernel.bind(W=x), "W must have shape"),
        (lambda: layer(x, w, y), r"takes 2 arguments \(X, Y\)"),
    ]:
        with pytest.raises(tw.TargetError, match=message):
            call()


def test_binding_packs_once():
    sch = tw.Schedule(tw.workloads.matmul(20, 37, 11))
    i, j, k = sch.get_loops("matmul")
    (rows, i), (panel, j) = sch.split(i, [2, None]), sch.split(j, [None, 8])
    sch.reorder(rows, panel, i, k, j)
    sch.pack("matmul", "B", panel)
    sch.parallel(rows)
    a, b = random_inputs(sch.program)
    layer = tw.compile(sch).bind(B=b)
    assert list(layer._constants) == ["B_packed"]
    np.testing.assert_allclose(layer(a), a @ b, atol=1e-5)


def test_a_bound_operand_of_ragged_width_is_read_in_whole_vectors():
    sch = tw.Schedule(tw.workloads.matmul(4, 42, 64))
    _, j, k = sch.get_loops("matmul")
    sch.reorder(k, j)
    sch.pack("matmul", "B", None)
    sch.vectorize(j)
    a, b = random_inputs(sch.program)
    layer = tw.compile(sch).bind(B=b)
    np.testing.assert_allclose(layer(a), a @ b, atol=1e-5)
    assert list(layer._constants) == ["B_packed"]
    assert "pextrd" not in layer._kernel.source("asm")
