"""Tests of the structures that fast GPU kernels have, each on lavapipe beside NumPy."""

from functools import partial

import catalogue
import numpy as np
import pytest
from candidates import candidate, predicted
from support import assert_matches_reference, program, random_inputs

import tilewright as tw
from benchmarks.cpu import programs
from tilewright.primitives.schedule import scheduled_func

pytestmark = pytest.mark.usefixtures("validated")
DESKTOP, MOBILE = "vulkan:profile=desktop", "vulkan:profile=mobile"
ROWS, RUNNING = "fused, shared rows", "running softmax, unfused, shared rows"
STAGED = {"stage_0": 1, "stage_1": 1, "pad": 1}


def attention(q, k, v, is_causal=False):
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    mask = np.triu(np.full(scores.shape[-2:], -np.inf), 1) if is_causal else 0
    return catalogue.softmax(scores + mask) @ v


def assert_computes(sch, target, oracle, inputs=None):
    inputs, kernel = inputs or random_inputs(sch.program), tw.compile(sch, target, check=False)
    with np.errstate(invalid="ignore"):
        expected = oracle(*(array.astype("float64") for array in inputs))
    np.testing.assert_allclose(kernel(*inputs), expected, rtol=2e-5, atol=2e-5)
    return kernel


@pytest.mark.parametrize(
    ("spec", "holds"), [*zip(list(catalogue.RAGGED)[-3:], (1, 1, 0), strict=True)]
)
def test_a_chain_of_row_reductions_is_one_dispatch(spec, holds):
    sch = candidate(tw.workloads.from_spec(spec), MOBILE, ROWS, hold_rows=holds, rows_of_a_thread=1)
    plan = assert_computes(sch, MOBILE, catalogue.RAGGED[spec]).plan
    assert (len(plan.pipelines), plan.temporaries) == (1, ())


def test_a_held_row_stays_in_registers_and_a_long_one_in_storage():
    def plan(columns, holds):
        sch = candidate(
            tw.workloads.softmax(3, columns),
            MOBILE,
            ROWS,
            hold_rows=holds,
            rows_of_a_thread=1,
            threads_along_rows=16,
        )
        return assert_computes(sch, MOBILE, catalogue.softmax).plan

    held, looped, long = plan(125, 1), plan(125, 0), plan(5000, 1)
    assert looped.needs.limits["shared_bytes"] - held.needs.limits["shared_bytes"] >= 2 * 125 * 4
    assert (len(long.pipelines), len(long.temporaries)) == (1, 1)


def test_attention_keeps_running_sums_and_one_tile_of_scores():
    workload = programs.causal_attention(2, 150, 8)
    sch = candidate(workload, MOBILE, RUNNING, hold_rows=1, threads_along_rows=16, **STAGED)
    q, k, v = random_inputs(workload)
    k[0, 100] *= 40  # The maximum grows in a later tile.
    q[1, 7, 0] = np.nan
    plan = assert_computes(sch, "vulkan", partial(attention, is_causal=True), [q, k, v]).plan
    assert (len(plan.pipelines), plan.temporaries) == (1, ())


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_running_sums_pass_the_check_on_hard_data(target):
    sch = tw.Schedule(programs.causal_attention(1, 70, 3))
    with pytest.raises(tw.ScheduleError, match="from 32 up"):
        sch.tile_softmax("max", 8, running=True)
    sch.tile_softmax("max", 32, running=True)
    assert tw.compile(sch, target).is_checked


def test_a_single_query_divides_its_keys_among_workgroups():
    workload = programs.decode_attention(4, 2, 600, 8)

    def oracle(q, k, v):
        return attention(q.reshape(2, 2, 8), k, v).reshape(4, 8)

    sch = candidate(workload, MOBILE, "split softmax, shared tiles", rows_of_a_thread=1)
    first, _ = assert_computes(sch, MOBILE, oracle).plan.pipelines
    assert np.prod(first.groups) == 2 * 5


def test_algebra_can_be_kept_out_of_the_space():
    workload = programs.causal_attention(8, 1024, 64)
    sch = predicted(workload, tw.target(DESKTOP).with_algebra(False))
    assert not {"tile_softmax", "factor_out"} & {step.primitive for step in sch.trace}


@pytest.mark.parametrize(
    ("name", "target"),
    [("softmax", DESKTOP), ("layer_norm", MOBILE), ("attention", DESKTOP), ("attention", MOBILE)],
)
def test_the_prediction_for_a_gpu_is_one_dispatch_that_fills_it(name, target):
    sch = predicted(tw.workloads.from_spec(name), target)
    plan = tw.target(target).plan(sch.program, scheduled_func(sch))
    (pipeline,) = plan.pipelines
    assert plan.temporaries == ()
    assert np.prod(pipeline.groups) >= 48


@pytest.mark.parametrize(("shape", "double"), [((32, 64, 48), 0), ((19, 70, 37), 1)], ids=str)
def test_a_product_prefetches_and_tiles_its_subgroups(shape, double):
    knobs = {"threads_x": 16, "rows": 4, "unroll": 8, "depth": 8, "double": double, **STAGED}
    sch = candidate(tw.workloads.matmul(*shape), MOBILE, prefetch=1, subgroup_tile=1, **knobs)
    lines = assert_computes(sch, MOBILE, np.matmul).source("spirv").splitlines()
    assert any(line.endswith("LocalSize 8 2 2") for line in lines)
    after_barrier = "\n".join(lines).partition("OpControlBarrier")[2].partition("OpFMul")[0]
    assert "OpAccessChain %_ptr_StorageBuffer" in after_barrier


def test_whole_tiles_have_no_guards():
    sch = candidate(tw.workloads.matmul(8, 16, 37), MOBILE, unroll=8)
    blocks = assert_computes(sch, MOBILE, np.matmul).source("spirv").split("OpLabel")
    assert max(block.count("OpFMul") for block in blocks) == 8 * 2 * 4


@pytest.mark.parametrize("knobs", [{}, {"depth": 4, "double": 0, **STAGED}], ids=str)
@pytest.mark.parametrize(
    "spec", ["int8_matmul_add:m=32,n=32,k=48", "dense_gelu:m=32,n=32,k=24,dtype=float16"]
)
def test_matrices_keep_their_sums_and_hand_them_to_an_epilogue(spec, knobs):
    sch = candidate(tw.workloads.from_spec(spec), mode=2, threads_x=2, columns=1, **knobs)
    kernel = assert_matches_reference(sch, "vulkan")
    text = kernel.source("spirv")
    assert len(kernel.plan.pipelines) == 1
    assert text.count("OpCooperativeMatrixStoreKHR") == 2
    assert "OpLoopMerge" in text.partition("OpCooperativeMatrixLoadKHR")[2].partition("MulAdd")[0]


@pytest.mark.parametrize("knobs", [{}, {"depth": 4, **STAGED}], ids=str)
@pytest.mark.parametrize(
    ("types", "instruction"),
    [("int8 int8", "OpSDot"), ("uint8 int8", "OpSUDot"), ("uint8 uint8", "OpUDot")],
)
def test_bytes_are_multiplied_four_at_a_time(types, instruction, knobs):
    a, b = types.split()
    update = 'C[i, j] += T.Cast("int32", A[i, k]) * T.Cast("int32", B[j, k])'
    block = ("product", "i=7, j=21, k=44R", update, "C[i, j] = 0")
    workload = program(f"A[7, 44]:{a} B[21, 44]:{b} C[7, 21]:int32", "", block)
    kernel = assert_computes(candidate(workload, mode=3, **knobs), "vulkan", lambda x, y: x @ y.T)
    assert instruction in kernel.source("spirv")


def test_quantized_weights_are_decoded_in_registers_by_threads_that_share_a_row():
    def oracle(x, w, scale):
        values = np.stack([w % 16, w // 16], -1).reshape(6, -1, 32) - 8
        return x @ (values * scale[..., None]).reshape(6, -1).T

    sch = candidate(programs.int4_linear(1, 6, 256), mode=1, threads_x=8, rows=1)
    plan = assert_computes(sch, "vulkan", oracle).plan
    assert (len(plan.pipelines), plan.temporaries) == (1, ())


def test_a_merged_axis_of_an_argument_gets_a_register_tile():
    update = "Y[h, w, f] += X[h, w, c] * W[f, c]"
    arguments, axes = "X[14, 14, 32] W[256, 32] Y[14, 14, 256]", "h=14, w=14, f=256, c=32R"
    workload = program(arguments, "", ("conv", axes, update, "Y[h, w, f] = 0.0"))
    sch = candidate(workload, MOBILE, "merged axes")
    assert "Y_local = T.sblock_alloc_buffer((196, 256)" in str(sch)
    assert not assert_computes(sch, MOBILE, lambda x, w: x @ w.T).plan.temporaries
