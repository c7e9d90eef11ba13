"""The rules that apply an identity. Each test builds candidates, and compares them with NumPy."""

import numpy as np
import pytest
from algebra_programs import (
    MASKS,
    attention,
    attention_in_numpy,
    convolution,
    convolution_in_numpy,
    quantized_product,
    quantized_product_in_numpy,
    triangular_product,
)
from spaces import (
    TARGET,
    assert_all_match,
    first_pick,
    primitives_in,
    schedules_with,
    structures_of,
)
from support import program
from tvm import te, topi

import tilewright as tw
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs.algebra.identities import STEPS
from tilewright.programs.algebra.masked_work import masked_work
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.scheduler.spaces.cpu.space import CpuSpace
from tilewright.scheduler.spaces.nests import spatial_axes_first
from tilewright.scheduler.spaces.rewrites.running_softmax import run_softmax_in_tiles


def test_the_estimate_knows_what_a_mask_leaves_of_each_block():
    found = masked_work(attention(mask="band").func)
    assert set(found) == {"scores", "mask", "top", "powers", "total", "norm", "mix"}
    assert {round(work.fraction, 9) for work in found.values()} == {
        round(MASKS["band"](*np.indices((40, 40))).mean(), 9)
    }
    assert masked_work(attention(mask="bias").func) == {}


@pytest.mark.parametrize("mask", ["band", "future"])
def test_masked_tiles_are_skipped_however_a_product_is_tiled(mask):
    schedules = schedules_with(triangular_product(100, 40, mask), 2, "inlined", parallel=1)
    assert all("skip_masked" in primitives_in(sch) for sch in schedules)
    assert_all_match(schedules, lambda a, b: (a * MASKS[mask](*np.indices(a.shape))) @ b)


def test_threads_take_the_blocks_of_a_triangle_in_turns():
    workload = triangular_product(96, 16)
    (sch,) = schedules_with(workload, 1, "inlined", parallel=1, blocks_0=12, blocks_1=1, rows=4)
    assert "[None, 2]" in str(sch.trace)
    assert_all_match([sch], lambda a, b: np.tril(a) @ b)


def test_causal_attention_skips_work_and_divides_last_unless_algebra_is_off():
    workload = attention(200, 16, 1, "causal")
    sch, _ = first_pick(workload)
    assert {"factor_out", "skip_masked"} <= set(primitives_in(sch))
    assert_all_match([sch], lambda *x: attention_in_numpy(*x, mask="causal"))
    space = CpuSpace(workload, tw.target(TARGET).with_algebra(False))
    for vector in space.sample(np.random.default_rng(0), 4):
        assert STEPS.keys().isdisjoint(primitives_in(space.build(vector)))


@pytest.mark.parametrize(
    "options", [{"mask": "causal", "heads": 1}, {"divides_last": True}], ids=str
)
def test_long_rows_of_a_softmax_run_in_tiles(options):
    sch = tw.Schedule(attention(300, 4, **options))
    assert "running softmax" not in structures_of(attention(**options))
    tiled = dict(run_softmax_in_tiles(1 << 10, 2)(sch))["running softmax"]
    dataflow = Dataflow(scheduled_func(tiled))
    (scores,) = (buffer for buffer in dataflow.written if buffer.name == "scores")
    assert [int(loop.extent) for loop in dataflow.allocation_loops(scores)][1:] == [2]
    assert "parallel" in primitives_in(tiled)
    assert_all_match([tiled], lambda *x: attention_in_numpy(*x, mask=options.get("mask")))


def test_a_groups_scale_is_offered_outside_its_sum_for_few_rows_only():
    assert_all_match(schedules_with(quantized_product(), 2, "factored"), quantized_product_in_numpy)
    assert "factored" not in structures_of(quantized_product(rows=64))


def test_winograd_is_offered_where_it_could_pay():
    schedules = schedules_with(convolution(17, 32, 32), 1, "Winograd")
    assert_all_match(schedules, convolution_in_numpy)
    assert "Winograd" not in structures_of(convolution(7, 32, 32))


@pytest.mark.parametrize(("second", "count"), [("2 * i + 1", 2), ("2 * i + 2", 1)])
def test_a_block_of_several_stores_is_parallel_only_where_they_do_not_meet(second, count):
    body = f"Y[2 * i, j] = X[i, j]\nY[{second}, j] = X[i, j] * 2.0"
    workload = program("X[9, 16] Y[19, 16]", "", ("pairs", "i=9, j=16", body))
    (cursor,) = leaf_blocks(workload.func)
    assert spatial_axes_first(tw.Schedule(workload), cursor, 2)[1] == count


def test_a_condition_in_a_block_becomes_a_predicate():
    block = ("a", "i=64, k=64R", "if k <= i:\n    Y[i] += X[i, k]", "Y[i] = 0.0")
    schedules = schedules_with(program("X[64, 64] Y[64]", "", block), 2, "widened")
    assert_all_match(schedules, lambda x: np.tril(x).sum(1))


@pytest.mark.parametrize(("taps", "stride", "padding"), [(4, 2, 1), (3, 2, 0), (7, 3, 2)])
def test_a_transposed_convolution_steps_over_the_zeros_between_its_pixels(taps, stride, padding):
    x, w = te.placeholder((1, 3, 20), name="X"), te.placeholder((3, 8, taps), name="W")
    y = topi.nn.conv1d_transpose_ncw(x, w, stride, padding, "float32", 0)
    workload = tw.load(te.create_prim_func([x, w, y]))

    def in_numpy(x, w):
        full = np.zeros((1, 8, 19 * stride + taps))
        for tap in range(taps):
            full[..., tap : tap + 20 * stride : stride] += w[..., tap].T @ x
        return full[..., padding : full.shape[-1] - padding]

    schedules = schedules_with(workload, 2)
    assert all("skip_phases" in primitives_in(sch) for sch in schedules)
    assert_all_match(schedules, in_numpy)
    sch = tw.Schedule(workload)
    sch.skip_phases("compute")
    assert int(sch.get(sch.get_loops("compute")[-1]).extent) == -(-taps // stride)
    assert tw.compile(sch, TARGET).is_checked
    with pytest.raises(tw.ScheduleError, match="no mask"):
        tw.Schedule(tw.workloads.matmul(8, 8, 8)).skip_phases("matmul")
