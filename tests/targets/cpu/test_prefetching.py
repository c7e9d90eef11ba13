"""Prefetching the panels of packed constants, and what the search makes of cold weights."""

import numpy as np
import pytest
from spaces import first_pick

import tilewright as tw
from benchmarks.cpu import programs
from tilewright.primitives.schedule import scheduled_func

WEIGHTS = np.random.default_rng(0).standard_normal((256, 320), "float32")


def in_panels(rows):
    sch = tw.Schedule(tw.workloads.matmul(m=rows, n=320, k=256))
    i, j, k = sch.get_loops(block := sch.get_child_blocks("root")[0])
    (tiles, row), (panels, lanes) = sch.split(i, [None, 4]), sch.split(j, [None, 16])
    sch.reorder(panels, tiles, k, row, lanes)
    sch.pack(block, "B")
    sch.unroll(row)
    sch.vectorize(lanes)
    return sch


@pytest.mark.parametrize(("rows", "prefetches"), [(4, False), (30, True), (None, True)])
def test_the_next_panel_is_fetched_only_while_one_is_reused(rows, prefetches):
    kernel = tw.compile(in_panels(rows), constants={"B": WEIGHTS})
    assert ("llvm.prefetch" in kernel.source("llvm")) == prefetches
    a = np.random.default_rng(1).standard_normal((rows or 9, 256), "float32")
    np.testing.assert_allclose(kernel(a), a @ WEIGHTS, atol=1e-3)


@pytest.mark.parametrize(("rows", "prefetches"), [(1022, False), (8190, True)])
def test_the_next_rows_of_a_large_input_are_fetched_while_some_are_reused(rows, prefetches):
    sch = tw.Schedule(tw.workloads.matmul(m=rows, n=64, k=320))
    i, j, k = sch.get_loops("matmul")
    (tiles, row), (panels, lanes) = sch.split(i, [None, 4]), sch.split(j, [None, 16])
    sch.reorder(tiles, panels, k, row, lanes)
    sch.unroll(row)
    sch.vectorize(lanes)
    kernel, b = tw.compile(sch, check=False), WEIGHTS.T[:, :64].copy()
    assert ("llvm.prefetch" in kernel.source("llvm")) == prefetches
    a = np.random.default_rng(1).standard_normal((rows, 320), "float32")
    np.testing.assert_allclose(kernel(a, b), a @ b, atol=1e-3)


def test_a_small_input_is_not_prefetched():
    assert "llvm.prefetch" not in tw.compile(in_panels(30), check=False).source("llvm")


def test_the_prediction_for_a_layer_with_large_weights_prefetches_them():
    layer = programs.linear(64, 2304, 768).marked(["W"])
    kernel = tw.target("cpu").build(layer, scheduled_func(first_pick(layer)[0]))
    assert "llvm.prefetch" in kernel.main.source("llvm")
