"""The CPU's instruction selection (dot products and shuffles), and ``Kernel.bind``."""

import os
import re

import numpy as np
import pytest
from support import assert_matches_reference, program, random_inputs, refusal
from tvm import tirx
from vector_support import assembly, assert_computes, built, count, hot_loop, small_integers

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.building.checks import find_mismatch
from tilewright.scheduler.search.evolution import EvolutionarySearch
from tilewright.scheduler.spaces.target_rules import space_for
from tilewright.targets.cpu import micro_kernels
from tilewright.targets.cpu.instruction_sets import InstructionSet
from tilewright.targets.cpu.passes.formulas import converted, intrinsic, like, shared
from tilewright.targets.cpu.passes.storage_types import from_storage
from tilewright.targets.cpu.passes.vectors import dot_products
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


def candidates(workload, target, number):
    """Yields the kernels of the search's first two candidates, and then of random ones."""
    space, rng = space_for(workload, target), np.random.default_rng(1)
    best = EvolutionarySearch(space, 0).propose(2)
    for vector in (*best, *space.sample(rng, number - len(best))):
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
    best = micro_kernels.dot_instructions([a, b], tw.target("cpu").instructions)[0]
    outer, group = sch.split(reduction, [None, best.terms])
    sch.reorder(outer, rows, columns, group)
    sch.pack("dot", 1, None, None)
    sch.vectorize(columns)
    sch.unroll(rows)
    sch.unroll(group)
    kernel = assert_matches_reference(sch, inputs=extreme_inputs(sch.program).inputs)
    assert "pmulld" not in kernel.source("asm")


def emulate(instruction, monkeypatch):
    """Lets any CPU select an instruction, as Intel's manual defines it. Returns a list of calls."""
    calls, real, has = [], dot_products.plus_products, InstructionSet.has

    def flushed(x):
        return tirx.Select(intrinsic("fabs", x) < like(x, 2.0**-126), like(x, 0), x)

    def emulated(chosen, total, *operands):
        if chosen is not instruction:
            return real(chosen, total, *operands)
        calls.append(lanes := int(ir.dtype_of(total).partition("x")[2]))
        for n in reversed(range(chosen.terms)):
            picked = [shuffle([x], range(n, chosen.terms * lanes, chosen.terms)) for x in operands]
            if chosen.result == "int32":
                total = tirx.Add(total, tirx.Mul(*(converted(x, "int32") for x in picked)))
            else:
                a, b = (flushed(from_storage(x, "bfloat16")) for x in picked)
                total = shared(flushed, intrinsic("fma", a, b, total))
        return total

    monkeypatch.setattr(dot_products, "plus_products", emulated)
    # On a CPU that has the instruction, the real code may be in the cache under the same key.
    monkeypatch.setenv("XDG_CACHE_HOME", os.environ["XDG_CACHE_HOME"] + "_emulated")
    monkeypatch.setattr(
        InstructionSet, "has", lambda isa, x: x in instruction.features or has(isa, x)
    )
    return calls


@pytest.mark.parametrize(
    ("a", "b", "k"), [*((*pair, 51) for pair in TYPES[:3]), ("int8", "int8", 150)]
)
def test_byte_dot_products_are_exact_with_vnni_emulated(a, b, k, monkeypatch):
    calls = emulate(micro_kernels.VPDPBUSD, monkeypatch)
    target, workload = tw.target("cpu"), integer_matmul(a, b, k=k)
    reference = extreme_inputs(workload)
    kernels = candidates(workload, target, 4)
    assert [find_mismatch(kernel, reference, target) for kernel in kernels] == [None] * 4
    assert calls


@pytest.mark.parametrize("isa", ["avx512vnni", "avxvnni"])
def test_byte_dot_products_have_no_sign_flip_in_the_inner_loop(isa):
    kernels = candidates(tw.workloads.int8_matmul_add(), tw.target(f"cpu:isa={isa}"), 4)
    text = "".join(kernel.source("asm") for kernel in kernels)
    loops = re.findall(r"(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", text)
    innermost = [body for _, body in loops if "vpdpbusd" in body and "vpextr" not in body]
    assert any("xor" not in body for body in innermost)


def test_a_constant_is_flipped_once_when_it_is_prepared(monkeypatch):
    workload = integer_matmul("int8", "int8", m=8, n=48, k=600)
    reference, name = extreme_inputs(workload), workload.arguments[1].name
    sch = tw.Schedule(workload)
    (block,) = sch.get_child_blocks("root")
    i, j, k = sch.get_loops(block)
    i, rows = sch.split(i, [None, 4])
    (columns, lanes), (quads, terms) = sch.split(j, [None, 16]), sch.split(k, [None, 4])
    sch.reorder(i, columns, quads, rows, lanes, terms)
    sch.pack(block, name)
    sch.vectorize(lanes)
    sch.unroll(terms)
    sch.unroll(rows)
    constants = {name: reference.inputs[name]}
    text = tw.compile(sch, "cpu:isa=avx512vnni", check=False, constants=constants).source("asm")
    loops = re.findall(r"(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?)\tj\w+\t\1\n", text)
    innermost = [body for _, body in loops if "vpdpbusd" in body]
    assert innermost and not any(re.search("xor|ternlog", x) for x in innermost)
    calls = emulate(micro_kernels.VPDPBUSD, monkeypatch)
    a, b = (reference.inputs[argument.name] for argument in workload.arguments[:2])
    found = tw.compile(sch, "cpu", check=False, constants=constants)(a)
    assert calls and (found == a.astype("int32") @ b.astype("int32").T).all()


def matrix_vector(a, b, terms, factor="{}", total="int32", width=128):
    """Returns a product with lanes along its reduction. ``factor`` is a formula of the matrix."""
    weight = factor.format(f'T.Cast("{total}", W[j, k])')
    update = f'Y[j] += ({weight}) * T.Cast("{total}", X[k])'
    block = ("dot", f"j=10, k={terms}R", update, f"Y[j] = T.{total}(0)")
    sch = tw.Schedule(program(f"W[10, {terms}]:{a} X[{terms}]:{b} Y[10]:{total}", "", block))
    j, k = sch.get_loops("dot")
    rows, (outer, lanes) = sch.split(j, [None, 4])[1], sch.split(k, [None, width])
    sch.reorder(outer, rows)
    sch.unroll(rows)
    sch.vectorize(lanes)
    return sch


MATRIX_VECTOR = [
    *((a, b, "{}") for a, b in TYPES),
    ("uint8", "int8", "{} - 128"),
    ("uint8", "uint8", "{} >> 4"),
    ("int8", "int8", "{} + j * 0 - 77"),
]


@pytest.mark.parametrize("has_vnni", [False, True])
@pytest.mark.parametrize(("a", "b", "factor"), MATRIX_VECTOR)
def test_a_matrix_vector_product_is_exact(a, b, factor, has_vnni, monkeypatch):
    if has_vnni:
        emulate(micro_kernels.VPDPBUSD, monkeypatch)
    sch = matrix_vector(a, b, 173, factor, width=64)
    w, x = extreme_inputs(sch.program).inputs.values()
    weights = eval(factor.format("w"), {"w": w.astype("int32"), "j": 0})
    assert_computes(built(sch), [w, x], weights @ x.astype("int32"))


@pytest.mark.parametrize(("a", "b", "factor"), MATRIX_VECTOR[:-1])
def test_a_matrix_vector_product_needs_no_packing(a, b, factor):
    sch = matrix_vector(a, b, 4096, factor)
    assert not count(hot_loop(assembly(sch), "vpmaddwd"), "vpmul|vpshuf|vperm")
    wanted = "vpdpwssd|vpmaddwd" if "int16" in (a, b) else "vpdpbusd"
    assert not count(hot_loop(assembly(sch, "avx512vnni"), wanted), "vpmul|vpshuf|vperm")


def bfloat16_matmul():
    update = 'C[i, j] += T.Cast("float32", A[i, k]) * T.Cast("float32", B[k, j])'
    block = ("dot", "i=24, j=75, k=131R", update, "C[i, j] = 0.0")
    return program("A[24, 131]:bfloat16 B[131, 75]:bfloat16 C[24, 75]", "", block)


def test_bfloat16_dot_products_are_selected_only_on_request():
    along = matrix_vector("bfloat16", "bfloat16", 4096, total="float32")
    assert not count(hot_loop(assembly(along, "avx512bf16"), "vdpbf16ps"), "vfmadd|vpslld")
    assert "vdpbf16ps" not in assembly(along, "avx512vnni")
    kernels = candidates(bfloat16_matmul(), tw.target("cpu:isa=avx512bf16"), 2)
    assert any("vdpbf16ps" in kernel.source("asm") for kernel in kernels)
    assert tw.target("cpu").keeps_subnormals


@pytest.mark.parametrize("is_emulated", [True, False])
def test_bfloat16_dot_products_match_the_reference(is_emulated, monkeypatch):
    calls = emulate(micro_kernels.VDPBF16PS, monkeypatch) if is_emulated else [1]
    target = tw.target("cpu" if is_emulated else "cpu:isa=avx512bf16")
    if not target.runs_here:
        pytest.skip("needs a CPU with avx512bf16")
    workload, along = bfloat16_matmul(), matrix_vector("bfloat16", "bfloat16", 173, total="float32")
    reference, kernel = Reference(workload), target.build(along.program, scheduled_func(along))
    assert [find_mismatch(k, reference, target) for k in candidates(workload, target, 3)] == [
        None
    ] * 3
    w, x = (small_integers(shape, "bfloat16") for shape in ((10, 173), (173,)))
    assert_computes(kernel, [w, x], w.astype("float32") @ x.astype("float32"))
    # A subnormal factor counts as zero, which the check allows for this instruction set alone.
    inputs = {"W": np.full_like(w, 2.0**-130), "X": np.full_like(x, 2.0**100)}
    assert not kernel(*inputs.values()).any()
    assert find_mismatch(kernel, Reference(along.program, inputs), target) is None
    assert calls
    assert not target.keeps_subnormals


def test_packing_a_whole_transposed_operand_shuffles():
    workload, target = tw.workloads.int8_matmul_add(), tw.target("cpu:isa=avx512vnni,threads=2")
    space = space_for(workload, target)
    schedules = [space.build(vector) for vector in EvolutionarySearch(space, 0).propose(24)]
    whole = [sch for sch in schedules if 'pack("multiply", "B", None' in str(sch.trace)]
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
