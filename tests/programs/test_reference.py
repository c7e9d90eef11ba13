"""The reference must pass what is right, and fail what is wrong."""

import catalogue
import numpy as np
import pytest
from algebra_programs import attention, attention_in_numpy
from support import program, random_inputs

import tilewright as tw
from tilewright.programs.reference.checking import Reference


@pytest.mark.parametrize("spec", catalogue.RAGGED)
def test_the_reference_agrees_with_numpy_and_notices_one_wrong_element(spec):
    workload = tw.workloads.from_spec(spec)
    inputs, output = random_inputs(workload), workload.arguments[-1]
    reference = Reference(workload, inputs)
    right = catalogue.RAGGED[spec](*(x.astype("float64") for x in inputs)).astype(output.dtype)
    assert reference.compare({output.name: right}) is None
    right.flat[-1] += 1 if output.dtype == "int32" else 1e-3
    assert "(1 of" in reference.compare({output.name: right})


def test_a_sampled_reference_covers_every_edge():
    reference = Reference(tw.workloads.matmul(700, 600, 500))
    right = reference.inputs["A"] @ reference.inputs["B"]
    assert reference.compare({"C": right}) is None
    for index in ((0, 301), (699, 17), (345, 0), (123, 599)):
        wrong = right.copy()
        wrong[index] += 0.01
        assert reference.compare({"C": wrong}).startswith(f"C{list(index)}")


def test_one_dropped_term_of_a_long_sum_is_noticed():
    reference = Reference(tw.workloads.matmul(4, 4, 20_000))
    a, b = reference.inputs["A"], reference.inputs["B"]
    assert reference.compare({"C": a @ b}) is None
    assert reference.compare({"C": a[:, :-1] @ b[:-1]})


def test_unwritten_outputs_stray_writes_and_changed_inputs_are_noticed():
    arguments = Reference(tw.workloads.matmul(4, 4, 4)).guarded_arguments()
    a, b, c = arguments.values
    assert "is nan" in arguments.fault()
    c[:] = a @ b
    assert arguments.fault() is None
    np.lib.stride_tricks.as_strided(c, (17,), (4,))[16] = 0
    assert arguments.fault() == "the kernel wrote outside C"
    a[0, 0] += 1
    assert arguments.fault() == "the kernel changed its input A"


def test_tolerance_replaces_the_bound():
    workload = tw.workloads.matmul(4, 4, 4)
    loose = Reference(workload, tolerance=0.1)
    near = loose.inputs["A"] @ loose.inputs["B"] + np.float32(0.05)
    assert loose.compare({"C": near}) is None
    assert Reference(workload).compare({"C": near})


def test_data_with_constraints_comes_through_inputs():
    gather = program("X[8] At[5]:int32 Y[5]", "", ("take", "i=5", "Y[i] = X[At[i] - 100]"))
    with pytest.raises(tw.ProgramError, match="Pass inputs="):
        tw.compile(gather)
    at = np.arange(100, 105, dtype="int32")
    kernel = tw.compile(gather, inputs={"At": at})
    assert kernel(np.arange(8, dtype="float32"), at).tolist() == [0, 1, 2, 3, 4]


def test_intermediates_are_what_buffers_hold_before_a_nest():
    reference = Reference(
        program(
            "X[6]:float16 Y[6]:float16",
            "P[6]:float16 Q[6]:float16",
            ("half", "i=3", "P[i] = X[i] * X[i]"),
            ("rest", "i=3", "P[i + 3] = X[i]"),
            ("copy", "i=6", "Q[i] = P[i]"),
            ("last", "i=6", "Y[i] = Q[i]"),
        )
    )
    x = reference.inputs["X"]
    found = reference.intermediates({0: ["X", "Y"], 1: ["P"], 3: ["P", "Q"]})
    assert {array.dtype for arrays in found.values() for array in arrays.values()} == {x.dtype}
    assert found[0]["X"].tolist() == x.tolist()
    assert found[0]["Y"].tolist() == [0] * 6
    assert found[1]["P"].tolist() == [*(x * x)[:3], 0, 0, 0]
    assert found[3]["P"].tolist() == found[3]["Q"].tolist() == [*(x * x)[:3], *x[:3]]
    with pytest.raises(tw.ProgramError, match="buffer"):
        reference.intermediates({1: ["R"]})


def test_integer_intermediates_are_never_sampled():
    reference = Reference(
        program(
            "A[40, 9]:int32 B[9, 50]:int32 Y[40, 50]:int32",
            "P[40, 50]:int32",
            ("dot", "i=40, j=50, k=9R", "P[i, j] += A[i, k] * B[k, j]", "P[i, j] = 0"),
            ("add", "i=40, j=50", "Y[i, j] = P[i, j] + 1"),
        ),
        max_terms=1000,
    )
    assert reference.limits("Y")[2].any()
    product = reference.inputs["A"] @ reference.inputs["B"]
    np.testing.assert_array_equal(reference.intermediates({1: ["P"]})[1]["P"], product)


@pytest.mark.parametrize("max_hard_sets", [0, 2, 5])
def test_the_estimate_counts_the_calls_that_a_check_makes(max_hard_sets):
    reference, calls = Reference(tw.workloads.matmul(4, 4, 4)), []

    def kernel(a, b, c):
        calls.append(a)
        with np.errstate(all="ignore"):
            c[...] = (a[:, :, None] * b).sum(1)

    assert reference.check(kernel, max_hard_sets=max_hard_sets).mismatch is None
    assert len(calls) == 1 + max_hard_sets
    slow, quick = (reference.seconds_to_check(latency, max_hard_sets) for latency in (1, 0))
    assert slow - quick == pytest.approx(len(calls))


def test_a_huge_temporary_is_checked_on_a_sample_of_its_rows(monkeypatch):
    monkeypatch.setattr("tilewright.programs.analysis.sampled_rows.MAX_ELEMENTS_HELD", 1 << 14)
    reference = Reference(attention(length=200, width=2, mask="causal"))
    expected = attention_in_numpy(*reference.inputs.values(), mask="causal").astype(np.float32)
    rows = np.flatnonzero(np.isfinite(reference.expected["mix"].margin).all(axis=(0, 2)))
    assert (len(rows), rows[0], rows[-1]) == (16, 0, 199)
    assert reference.compare({"mix": expected}) is None
    expected[1, rows[7], 0] += 1e-3
    assert f"mix[1, {rows[7]}, 0]" in reference.compare({"mix": expected})
