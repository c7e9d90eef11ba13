"""Which reductions over tuples may be reordered, vectorized and factored."""

import numpy as np
import pytest
from support import assert_matches_reference, program, refusal
from tvm import te, tirx, topi

import tilewright as tw
from tilewright.programs import ir
from tilewright.programs.analysis.reductions import as_selection, commutes, reduces_in_lanes


def moments():
    """Returns the sum and the sum of squares of each row, as TE writes a tuple."""
    x, k = te.placeholder((5, 43), name="X"), te.reduce_axis((0, 43))
    zero = tirx.const(0, "float32")
    both = te.comm_reducer(lambda a, b: (a[0] + b[0], a[1] + b[1]), lambda *_: (zero, zero))
    sums = te.compute((5,), lambda i: both((x[i, k], x[i, k] * x[i, k]), k), "moments")
    return tw.load(te.create_prim_func([x, *sums]))


def argmin():
    x = te.placeholder((5, 43), name="X")
    return tw.load(te.create_prim_func([x, topi.argmin(x, 1)]))


def pair(body):
    block = ("pair", "i=5, k=43R", body, "A[i] = 0.0; B[i] = 0")
    return program("X[5, 43] A[5] B[5]:int32", "", block)


def first_block(source):
    return ir.blocks_in(source.func.body)[1].block


def test_a_tuple_of_sums_commutes_and_an_argmin_does_not():
    blocks = first_block(moments()), first_block(argmin())
    assert [(commutes(b), reduces_in_lanes(b)) for b in blocks] == [(True, True), (False, True)]


@pytest.mark.parametrize(
    ("body", "rule"),
    [
        ("if X[i, k] > A[i]:\n    A[i] = X[i, k]\n    B[i] = k", (tirx.Max, False)),
        ("if A[i] >= X[i, k]:\n    B[i] = k\n    A[i] = X[i, k]", (tirx.Min, True)),
        (
            "A[i] = T.min(A[i], X[i, k])\nB[i] = T.Select(X[i, k] == A[i], k, B[i])",
            (tirx.Min, True),
        ),
        (
            "if X[i, k] > A[i] or T.isnan(X[i, k]):\n    A[i] = X[i, k]\n    B[i] = k",
            (tirx.Max, False),
        ),
        # The index is that of the last term which was not the best.
        ("B[i] = T.Select(X[i, k] > A[i], B[i], k)\nA[i] = T.max(A[i], X[i, k])", None),
        ("if X[i, k] > A[i]:\n    A[i] = X[i, k] + 1.0\n    B[i] = k", None),
        ("if X[i, k] > A[i]:\n    A[i] = X[i, k]\n    B[i] = B[i] + 1", None),
        ("if X[i, k] > A[i] or T.isnan(X[i, 0]):\n    A[i] = X[i, k]\n    B[i] = k", None),
        ("B[i] += 1\nA[i] += (X[i, k] - A[i]) / T.Cast('float32', B[i])", None),
    ],
)
def test_only_a_true_selection_takes_lanes(body, rule):
    sch = tw.Schedule(pair(body))
    found = as_selection(first_block(sch.program).body)
    assert (found and (found.operator, found.prefers_last)) == rule
    k = sch.get_loops("pair")[1]
    assert "in any order" in refusal(sch, "rfactor", k, 0)
    if rule is None:
        assert "depends on another iteration" in refusal(sch, "vectorize", k)
    else:
        sch.vectorize(k)
        assert_matches_reference(sch)


def test_a_selection_keeps_the_order_of_its_terms():
    sch = tw.Schedule(argmin())
    outer, inner = sch.split(sch.get_loops("X_red_temp")[1], [None, 8])
    refusal(sch, "vectorize", outer)
    refusal(sch, "reorder", inner, outer)
    sch.vectorize(inner)
    assert_matches_reference(sch)


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_tuple_of_sums_is_factored_and_vectorized(target):
    sch = tw.Schedule(moments())
    outer, _ = sch.split(sch.get_loops("moments")[1], [None, 16])
    sch.vectorize(sch.get_loops(sch.rfactor(outer, 0))[-1])
    x = np.random.default_rng(0).integers(-9, 9, (5, 43)).astype("float32")
    sums, squares = assert_matches_reference(sch, target)(x)
    np.testing.assert_array_equal([sums, squares], [x.sum(1), (x * x).sum(1)])
