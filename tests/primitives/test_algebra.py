"""The steps that apply an identity: their results, their refusals, and what the check allows."""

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
    triangular_loops,
    triangular_product,
)
from support import program, random_inputs, refusal
from tvm import tirx

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func
from tilewright.programs import ir
from tilewright.programs.algebra.identities import Identity, identities_of
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.reference.checking import Reference
from tilewright.targets.cpu.lowering import lower


def assert_close(sch, oracle, check=False, tolerance=1e-5):
    """The trace is replayed from its text, so that it is known to survive being stored."""
    kernel = tw.compile(tw.Schedule.from_trace(sch.program, str(sch.trace)), check=check)
    inputs = random_inputs(sch.program)
    expected = oracle(*inputs)
    np.testing.assert_allclose(kernel(*inputs), expected, atol=tolerance * abs(expected).max())
    assert kernel.is_checked == check
    return kernel


def temporaries(sch):
    return {str(buffer.name) for buffer in ir.temporaries(scheduled_func(sch))}


def instances(sch, block):
    """Returns how many instances of a block run, having checked that nothing unwritten is read."""
    dataflow = Dataflow(scheduled_func(sch))
    assert not any(map(dataflow.first_unwritten_read, ir.temporaries(dataflow.func)))
    body = [s for s in dataflow.statements if s.block == block][-1]
    return reaching_writes.instances(dataflow.instance_map(body)).count_val().to_python()


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "band", "adds_mask": True},
        {"mask": "causal", "divides_last": True},
        {"heads": 4, "groups": 2, "length": 48},
    ],
    ids=str,
)
def test_a_running_softmax_matches_numpy(options):
    sch = tw.Schedule(attention(**options))
    sch.tile_softmax("top", 16)
    assert temporaries(sch).isdisjoint({"powers", "norm"})
    assert_close(sch, lambda *x: attention_in_numpy(*x, mask=options.get("mask")))


def test_a_running_softmax_keeps_nan_and_masked_tiles_in_their_rows():
    sch = tw.Schedule(attention(mask="bias"))
    sch.tile_softmax("top", 16)
    kernel, (q, k, v, bias) = tw.compile(sch), random_inputs(sch.program)
    bias[0, :32], bias[1, 16:], bias[2], bias[3, 20], bias[4, 39] = *[-np.inf] * 3, np.nan, np.inf
    bias[5, :16], bias[6] = 1e30, -1e30
    got = kernel(q, k, v, bias)
    assert np.isnan(got[:, 2:5]).all()
    np.testing.assert_allclose(got, attention_in_numpy(q, k, v, bias), atol=1e-5, equal_nan=True)


def test_a_softmax_is_found_by_its_dataflow():
    def softmax(power):
        return tw.Schedule(
            program(
                "X[4, 40] Z[4, 40] Y[4]",
                "M[4]",
                ("a", "i=4, k=40R", "M[i] = T.max(M[i], X[i, k])", "M[i] = -T.infinity('float32')"),
                ("b", "i=4, k=40R", f"Y[i] += Z[i, k] * {power}", "Y[i] = 0.0"),
            )
        )

    sch = softmax("T.exp2((X[i, k] - M[i]) * 3.0)")
    assert "maximum along one axis" in refusal(sch, "tile_softmax", "b", 8)
    assert "below the row's length, 40" in refusal(sch, "tile_softmax", "a", 40)
    sch.tile_softmax("a", 8)
    assert_close(sch, lambda x, z: (z * np.exp2(3.0 * (x - x.max(1, keepdims=True)))).sum(1))
    for power in ("Z[i, k] - M[i]", "X[i, k] - M[3 - i]", "(X[i, k] - M[i]) * -2.0"):
        assert "exp(score - maximum)" in refusal(softmax(f"T.exp({power})"), "tile_softmax", "a", 8)


@pytest.mark.parametrize(
    ("zero", "depth", "zero_points"),
    [("constant", 80, False), ("integer", 96, True), ("added", 80, True)],
)
def test_scales_and_zero_points_move_out_of_groups(zero, depth, zero_points):
    sch = tw.Schedule(quantized_product(depth=depth, zero=zero))
    sch.factor_out("Y", 32, zero_points)
    assert "decode" not in temporaries(sch)
    assert_close(sch, lambda *x: quantized_product_in_numpy(*x, zero=zero), zero == "integer")


def test_groups_of_small_integers_are_summed_exactly():
    sch = tw.Schedule(quantized_product(dtype="int8"))
    partial = sch.factor_out("Y", 32, zero_points=True)
    assert ir.dtype_of(sch.get(partial).body.buffer) == "int32"
    assert_close(sch, quantized_product_in_numpy)


def test_a_softmaxs_division_moves_behind_the_product():
    sch = tw.Schedule(attention())
    sch.factor_out("mix")
    assert "norm" not in temporaries(sch)
    assert_close(sch, attention_in_numpy)


def test_factor_out_refuses_what_it_cannot_move():
    sch = tw.Schedule(quantized_product())
    assert "the same in all its terms" in refusal(sch, "factor_out", "Y")
    assert "each group of 64 terms" in refusal(sch, "factor_out", "Y", 64)
    assert "float32 or float64 sum" in refusal(sch, "factor_out", "decode")
    partial = sch.factor_out("Y", 32)
    assert "comes from an earlier step" in refusal(sch, "factor_out", partial, 8)
    sch.split(sch.get_loops("Y")[1], [2, 8])
    assert "before tiling" in refusal(sch, "factor_out", "Y")
    centred = ("a", "i=4, k=8R", "Y[i] += X[i, k] * (X[i, k] - M[i])", "Y[i] = 0.0")
    sch = tw.Schedule(program("X[4, 8] M[4] Y[4]", "", centred))
    assert "no zero point" in refusal(sch, "factor_out", "a", None, True)


def test_a_temporary_whose_source_is_overwritten_is_not_looked_through():
    scaled = ("a", "k=8", "P[k] = X[k] * S[0]")
    total = ("c", "i=1, k=8R", "Y[i] += P[k]", "Y[i] = 0.0")
    tw.Schedule(program("X[8] S[1] Y[1]", "P[8]", scaled, total)).factor_out("c")
    sch = tw.Schedule(program("X[8] S[1] Y[1]", "P[8]", scaled, ("b", "i=1", "S[i] = 2.0"), total))
    assert "finds no factor" in refusal(sch, "factor_out", "c")


@pytest.mark.parametrize(
    ("layout", "size", "tile"), [("NCHW", 7, 2), ("NHWC", 32, 2), ("NHWC", 9, 4)]
)
def test_winograd_matches_numpy(layout, size, tile):
    sch = tw.Schedule(convolution(size, layout=layout))
    sch.winograd("conv", tile)
    assert_close(sch, lambda x, w: convolution_in_numpy(x, w, layout))


def test_winograd_in_tiles_of_two_spreads_no_nan():
    sch = tw.Schedule(convolution())
    sch.winograd("conv")
    kernel, (x, w) = tw.compile(sch), random_inputs(sch.program)
    x[0, 1, 2, 3], x[1, 0, 5, 4] = np.nan, 1e30
    got, expected = kernel(x, w), convolution_in_numpy(x, w)
    expected[1, :, 4:7, 3:6] = got[1, :, 4:7, 3:6]
    np.testing.assert_allclose(got, expected, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("options", [{"stride": 2}, {"window": 2}, {"inputs": 1}], ids=str)
def test_winograd_refuses_other_convolutions(options):
    assert "3x3 window" in refusal(tw.Schedule(convolution(**options)), "winograd", "conv")


@pytest.mark.parametrize("mask", MASKS)
def test_masked_tiles_of_a_triangular_product_are_skipped(mask):
    sch = tw.Schedule(triangular_product(mask=mask))
    i, j, k = sch.get_loops("C")
    (i_0, i_1), (j_0, j_1) = sch.split(i, [None, 6]), sch.split(j, [None, 8])
    sch.reorder(i_0, j_0, k, i_1, j_1)
    sch.compute_at("part", i_0)
    sch.unroll(i_1)
    sch.vectorize(j_1)
    sch.parallel(i_0)
    sch.skip_masked("C")
    keeps = MASKS[mask](*np.indices((40, 40)))
    kept = sum(len(rows) * rows.any(0).sum() for rows in np.split(keeps, range(6, 40, 6)))
    assert (instances(sch, "C"), instances(sch, "part")) == (24 * kept, kept)
    assert_close(sch, lambda a, b: np.where(keeps, a, 0).astype(np.float64) @ b, mask == "band")


@pytest.mark.parametrize("form", ["range", "if", "output"])
def test_triangular_loops_are_widened_tiled_and_trimmed_again(form):
    sch = tw.Schedule(triangular_loops(form))
    sch.widen_loops("C")
    assert "finds no condition" in refusal(sch, "widen_loops", "C")
    i, j, k = sch.get_loops("C")
    (i_0, i_1), (j_0, j_1) = sch.split(i, [None, 6]), sch.split(j, [None, 8])
    sch.reorder(i_0, j_0, k, i_1, j_1)
    sch.unroll(i_1)
    sch.vectorize(j_1)
    sch.parallel(sch.fuse(i_0, j_0))
    sch.skip_masked("C")
    a, b, c = random_inputs(sch.program)
    expected = c + (np.tril(a @ b) if form == "output" else np.tril(a) @ b)
    tw.compile(sch, check=False)(a, b, c)
    np.testing.assert_allclose(c, expected, atol=1e-5)


@pytest.mark.parametrize(("mask", "adds_mask"), [("causal", False), ("band", True)])
def test_a_mask_is_followed_through_a_running_softmax(mask, adds_mask):
    sch = tw.Schedule(attention(mask=mask, adds_mask=adds_mask))
    sch.tile_softmax("top", 16)
    for block in ("mix", "total", "top_weights", "top", "mix_partial", "total_partial"):
        sch.skip_masked(block)
    for block in ("top_powers", "top_tile", "mask", "scores"):
        sch.skip_masked(block)
    kept = MASKS[mask](*np.indices((40, 40))).sum()
    assert instances(sch, "scores") == instances(sch, "mix_partial") == 2 * 8 * kept
    assert_close(sch, lambda *x: attention_in_numpy(*x, mask=mask), adds_mask)


def test_a_temporary_still_shrinks_to_its_rows_when_their_loop_starts_late():
    upper = ("a", "i=256, j=256", "P[i, j] = X[i, j] * 2.0")
    total = ("b", "j=256, i=256R", "Y[j] += T.if_then_else(i >= j, P[i, j], 0.0)", "Y[j] = 0.0")
    sch = tw.Schedule(program("X[256, 256] Y[256]", "P[256, 256]", upper, total))
    _, i = sch.get_loops("b")
    i_0, _ = sch.split(i, [None, 32])
    sch.compute_at("a", i_0)
    sch.skip_masked("b")
    assert instances(sch, "a") == 256 * 257 // 2
    lowered = lower(scheduled_func(sch), tw.target("cpu").instructions, 1).body
    sizes = {
        str(x.buffer.name): int(x.buffer.shape[0]) for x in ir.collect(lowered, tirx.AllocBuffer)
    }
    assert sizes["P"] == 32
    assert_close(sch, lambda x: 2 * np.tril(x).sum(0))


def test_nothing_is_skipped_without_a_mask_or_while_it_is_read():
    assert "no iteration to skip" in refusal(tw.Schedule(attention()), "skip_masked", "mix")
    sch = tw.Schedule(attention(mask="causal"))
    assert "no iteration to skip" in refusal(sch, "skip_masked", "norm")
    large = "Y[i] += T.exp(T.if_then_else(k <= i, X[i, k], -1e9) - X[i, 0])"
    sch = tw.Schedule(program("X[8, 8] Y[8]", "", ("a", "i=8, k=8R", large, "Y[i] = 0.0")))
    assert "no iteration to skip" in refusal(sch, "skip_masked", "a")


def verdict(workload, identities, kernel):
    def call(*arrays):
        with np.errstate(all="ignore"):
            arrays[-1][...] = kernel(*arrays[:-1])

    return Reference(workload).allowing(workload, identities).check(call).mismatch


def test_the_check_allows_a_lost_nan_only_in_masked_terms_and_only_if_they_are_skipped():
    workload, skipping = triangular_product(), [Identity("skip_masked", "C")]

    def skips(a, b):
        terms = a.astype(np.float64)[:, :, None] * b
        return np.where(np.tri(40, dtype=bool)[:, :, None], terms, 0).sum(1)

    assert "instead of nan" in verdict(workload, [], skips)
    assert verdict(workload, skipping, skips) is None
    assert verdict(workload, skipping, lambda a, b: skips(a, np.where(np.isnan(b), 0, b)))
    assert verdict(workload, skipping, lambda a, b: skips(a, b) * (1 + 1e-4))


@pytest.mark.parametrize(
    ("workload", "step", "arguments"),
    [(convolution, "winograd", ["conv", 4]), (quantized_product, "factor_out", ["Y", 32, True])],
)
def test_an_allowance_is_needed_and_still_catches_a_small_fault(workload, step, arguments):
    sch = tw.Schedule(workload())
    getattr(sch, step)(*arguments)
    kernel, identities = tw.compile(sch, check=False), identities_of(scheduled_func(sch))
    assert verdict(sch.program, [], kernel)
    assert verdict(sch.program, identities, kernel) is None
    assert verdict(sch.program, identities, lambda *x: kernel(*x) * (1 + 1e-3))
    assert verdict(sch.program, identities, lambda *x: np.nan_to_num(kernel(*x)))
