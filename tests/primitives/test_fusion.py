"""Fusing a consumer with its producer, and what becomes of the temporary between them."""

import numpy as np
import pytest
from support import assert_matches_reference, chain, program, random_inputs, refusal

import tilewright as tw
from tilewright.programs import ir


def temporaries(sch):
    return {str(b.name): tuple(map(int, b.shape)) for b in ir.temporaries(sch.mod["main"])}


def fuse_unscheduled(sch):
    sch.fuse_blocks("multiply", "add")


def attach_and_decompose(sch):
    k = sch.get_loops("multiply")[-1]
    sch.reverse_compute_at("add", k)
    sch.decompose_reduction("multiply", k)


def fuse_after_decomposing(sch):
    attach_and_decompose(sch)
    sch.fuse_blocks("multiply_update", "add")


def inline_after_decomposing(sch):
    attach_and_decompose(sch)
    sch.reverse_compute_inline("add")


def fuse_after_tiling(sch):
    i, j, k = sch.get_loops("multiply")
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, 8])
    sch.reorder(i0, j0, k, i1, j1)
    sch.reverse_compute_at("add", j0)
    sch.decompose_reduction("multiply", k)
    sch.fuse_reduction_epilogue("multiply_update", "add")


@pytest.mark.parametrize(
    "steps", [fuse_unscheduled, fuse_after_decomposing, inline_after_decomposing, fuse_after_tiling]
)
def test_an_addend_becomes_the_initial_value(steps):
    sch = tw.Schedule(tw.workloads.int8_matmul_add(10, 13, 17))
    steps(sch)
    assert temporaries(sch) == {}
    a, b, c = random_inputs(sch.program)
    expected = a.astype("int32") @ b.T.astype("int32") + c
    np.testing.assert_array_equal(assert_matches_reference(sch)(a, b, c), expected)


EPILOGUES = {
    "relu": ("Y[10, 13]", "i=10, j=13", "Y[i, j] = T.max(S[i, j] + b[j], 0.0)"),
    "scale": ("Y[10, 13]", "i=10, j=13", "Y[i, j] = S[i, j] * 0.5 + b[j]"),
    "gelu": ("Y[10, 13]", "i=10, j=13", "Y[i, j] = S[i, j] * (1.0 + T.erf(S[i, j]))"),
    "cast": ("Y[10, 13]:int8", "i=10, j=13", 'Y[i, j] = T.Cast("int8", T.round(S[i, j] * 4.0))'),
    "transposed": ("Y[13, 10]", "j=13, i=10", "Y[j, i] = T.tanh(S[i, j])"),
    "cropped": ("Y[7, 9]", "i=7, j=9", "Y[i, j] = S[i + 1, j + 2] + b[j]"),
    "in-out": ("Y[10, 13]", "i=10, j=13", "Y[i, j] = Y[i, j] * 2.0 + T.abs(S[i, j])"),
}
REDUCTIONS = ["S[i, j] += X[i, k] * W[k, j]", "S[i, j] = T.max(S[i, j], X[i, k] * W[k, j])"]


def with_epilogue(name, update):
    output, axes, store = EPILOGUES[name]
    dot = ("dot", "i=10, j=13, k=7R", update, "S[i, j] = 0.25")
    return program(f"X[10, 7] W[7, 13] b[13] {output}", "S[10, 13]", dot, ("tail", axes, store))


@pytest.mark.parametrize("update", REDUCTIONS, ids=["sum", "max"])
@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_runs_once_from_an_accumulator_the_size_of_the_tile(name, update):
    sch = tw.Schedule(with_epilogue(name, update))
    i, j, k = sch.get_loops("dot")
    (i0, i1), (j0, j1) = sch.split(i, [None, 4]), sch.split(j, [None, 8])
    sch.reorder(i0, j0, k, i1, j1)
    sch.decompose_reduction("dot", i0)
    sch.fuse_blocks("dot_update", "tail")
    assert temporaries(sch) == {"S": (4, 8)}
    assert_matches_reference(sch)


def test_a_chain_of_epilogues_becomes_one():
    sch = tw.Schedule(
        program(
            "X[6, 7] b[6] Y[6]",
            "S[6] P[6] Q[6]",
            ("sum", "i=6, k=7R", "S[i] += X[i, k]", "S[i] = 0.0"),
            ("bias", "i=6", "P[i] = S[i] + b[i]"),
            ("relu", "i=6", "Q[i] = T.max(P[i], 0.0)"),
            ("scale", "i=6", "Y[i] = Q[i] * 3.0"),
        )
    )
    for consumer in ("bias", "relu", "scale"):
        sch.fuse_blocks("sum", consumer)
    assert list(temporaries(sch).values()) == [(1,)]
    assert_matches_reference(sch)


def test_a_temporary_that_something_else_reads_stays():
    sch = tw.Schedule(
        program(
            "X[6, 7] b[6] Y[6] Z[6]",
            "S[6]",
            ("sum", "i=6, k=7R", "S[i] += X[i, k]", "S[i] = 0.0"),
            ("bias", "i=6", "Y[i] = S[i] + b[i]"),
            ("mirror", "i=6", "Z[i] = S[5 - i]"),
        )
    )
    sch.fuse_blocks("sum", "bias")
    assert temporaries(sch) == {"S": (6,)}
    assert_matches_reference(sch)


def test_elementwise_blocks_become_one_store():
    sch = tw.Schedule(chain())
    sch.fuse_blocks("scale", "shift")
    assert temporaries(sch) == {}
    assert len(sch.get_child_blocks("root")) == 1
    assert_matches_reference(sch)


def test_what_cannot_be_fused_is_explained():
    sch = tw.Schedule(tw.workloads.softmax(4, 6))
    assert "elementwise consumer" in refusal(sch, "fuse_blocks", "exp", "sum")
    assert "Its producers: exp, sum" in refusal(sch, "fuse_blocks", "max", "divide")
    assert "fuse_blocks" in refusal(sch, "compute_inline", "max")
