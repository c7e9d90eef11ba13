"""The rules of ``scheduler/spaces/rewrites/``, each against NumPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from spaces import assert_all_match, first_pick, primitives_in, schedules_with, structures_of
from support import program, random_inputs

import tilewright as tw
from benchmarks.cpu import programs
from tilewright.scheduler.spaces.rewrites.quotient_axes import split_quotient_axes
from tilewright.scheduler.spaces.structures import structures_of as all_structures


def int4_product(x, w, scale):
    values = np.stack([w & 15, w >> 4], -1).reshape(*scale.shape, -1) - 8.0
    return x @ (values * scale[..., None]).reshape(len(w), -1).T


@pytest.mark.parametrize("rows", [1, 40])
def test_quantized_weights_are_never_decoded_into_a_whole_copy(rows):
    linear = programs.int4_linear(rows, 24, 128)
    schedules = schedules_with(linear, 4)
    for sch in schedules:
        assert "compute_inline" in primitives_in(sch)
        assert all(s.args[2] is not None for s in sch.trace if "with_factor" in str(s))
    assert_all_match(schedules, int4_product)


@pytest.mark.parametrize("quotient", ["k // 8", "k >> 3"])
def test_a_quotient_becomes_affine(quotient):
    update = f"Y[j] += W[j, k] * S[j, {quotient}] * X[k % 4]"
    scaled = program("W[6, 64] S[6, 8] X[4] Y[6]", "", ("dot", "j=6, k=64R", update, "Y[j] = 0.0"))
    split, whole = all_structures(scaled, [split_quotient_axes], has_inner_stages=False)
    assert split.stages[0].extents == (6, 8, 2, 4)
    assert not any(operand.is_irregular.any() for operand in split.stages[0].operands)
    assert whole.stages[0].operands[1].is_irregular.any()
    assert_all_match(schedules_with(scaled), lambda w, s, x: w * s.repeat(8, 1) @ np.tile(x, 16))


def test_grouped_heads_are_split_and_still_share_a_loop():
    def attention(q, k, v):
        scores = np.exp(np.einsum("hd,hjd->hj", q, k.repeat(3, 0)) / 4)
        return np.einsum("hj,hjd->hd", scores / scores.sum(1, keepdims=True), v.repeat(3, 0))

    grouped = programs.decode_attention(12, 4, 37, 16)
    schedules = schedules_with(grouped, 2, attached=1, blocks_0=4)
    assert all(primitives_in(sch).count("compute_nest_at") >= 4 for sch in schedules)
    assert_all_match(schedules, attention)


def test_a_contraction_merges_its_axes_into_a_matrix_product():
    schedules = schedules_with(programs.contraction(7), 3, "merged axes")
    assert all("T.axis.spatial(49" in str(sch) for sch in schedules)
    assert_all_match(schedules, lambda a, b: np.einsum("aebf,dfce->abcd", a, b))


@pytest.mark.parametrize("window", [1, 3])
def test_a_small_convolution_merges_its_rows_and_keeps_its_epilogue(window):
    def convolution(x, w):
        padded = np.pad(x[0], [(0, 0), *[(window // 2,) * 2] * 2])
        windows = sliding_window_view(padded, (window, window), (1, 2))
        return np.maximum(np.einsum("chwuv,fcuv->fhw", windows, w), 0)[None]

    schedules = schedules_with(programs.conv_nchw(5, 6, 33, window, 1), 3, "merged axes")
    assert all("fuse_blocks" in primitives_in(sch) for sch in schedules)
    assert_all_match(schedules, convolution)


def test_a_reduction_with_one_output_runs_on_all_threads():
    sch, _ = first_pick(programs.dot(300_007))
    assert {"rfactor", "parallel", "vectorize"} <= set(primitives_in(sch))
    inputs = [np.abs(x) / 100 for x in random_inputs(sch.program)]
    assert_all_match([sch], lambda x, y: [x.astype(float) @ y], inputs)
    assert "split" not in structures_of(tw.workloads.gemv(512, 2048))


ROW_NORMS = """
@T.prim_func
def main(X: T.Buffer((300, 500), "float32"), Y: T.Buffer((300, 500), "float32")):
    total = T.alloc_buffer((2,), "float32")
    for i in range(300):
        total[0] = 0.0
        for j in range(500):
            total[0] = total[0] + X[i, j] * X[i, j]
        for j in range(500):
            Y[i, j] = X[i, j] / total[0]
"""
JACOBI = """
@T.prim_func
def main(X: T.Buffer((400, 502), "float32"), Y: T.Buffer((400, 502), "float32")):
    Z = T.alloc_buffer((400, 500), "float32")
    for i, j in T.grid(400, 502):
        Y[i, j] = X[i, j]
    for t in range(3):
        for i, j in T.grid(399, 500):
            Z[i, j] = Y[i, j] + Y[i + 1, j + 2]
        for i, j in T.grid(399, 500):
            Y[i, j + 1] = Z[i, j] * 0.5
"""


def jacobi(x):
    y = x.copy()
    for _ in range(3):
        y[:-1, 1:-1] = (y[:-1, :-2] + y[1:, 2:]) * 0.5
    return y


@pytest.mark.parametrize(
    ("text", "oracle", "stages"),
    [(ROW_NORMS, lambda x: x / (x * x).sum(1, keepdims=True), 2), (JACOBI, jacobi, 3)],
    ids=["private scalar", "time steps"],
)
def test_nests_without_blocks_get_threads_and_vectors(text, oracle, stages):
    sch, _ = first_pick(tw.parse(text))
    assert "parallel" in primitives_in(sch)
    assert primitives_in(sch).count("vectorize") >= stages
    assert_all_match([sch, *schedules_with(sch.program, 2)], oracle)


SCALAR_SUMS = """
@T.prim_func
def main(A: T.Buffer((90, 80), "float32"), B: T.Buffer((80, 70), "float32"),
         C: T.Buffer((90, 70), "float32")):
    total = T.alloc_buffer((1,), "float32")
    for i, j in T.grid(90, 70):
        total[0] = 1.0
        for k in range(80):
            total[0] = total[0] + A[i, k] * B[k, j]
        C[i, j] = T.max(total[0], 0.0)
"""


def test_a_product_in_a_scalar_gets_a_register_tile():
    sch, decisions = first_pick(tw.parse(SCALAR_SUMS))
    assert {"expand_buffer", "compose_reduction", "unroll"} <= set(primitives_in(sch))
    assert decisions["structure"].startswith("expanded")
    assert_all_match([sch], lambda a, b: np.maximum(a @ b + 1, 0))
