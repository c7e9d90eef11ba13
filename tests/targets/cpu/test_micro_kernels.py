"""Tensor intrinsics on the CPU whose operands are chosen by data."""

import numpy as np
import pytest
from intrinsics import map_of_four

import tilewright as tw


def tensorized_lookup(row):
    """Returns a schedule that squares the given rows of a table, four elements at a time."""
    source = tw.parse(f"""
@T.prim_func
def main(X: T.Buffer((5, 4), "float32"), s: T.int32, Y: T.Buffer((3, 4), "float32")):
    for i, j in T.grid(3, 4):
        with T.sblock("square"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = X[{row}, vj] * X[{row}, vj]
""")
    sch = tw.Schedule(source)
    sch.tensorize(sch.get_loops("square")[1], map_of_four("A[vi] * A[vi]"))
    return sch


def test_a_tensorized_block_that_needs_a_bounds_check_is_refused():
    sch = tensorized_lookup("vi + s")
    with pytest.raises(tw.TargetError, match=r"cannot check at run time whether .*\bX\b"):
        tw.compile(sch, check=False)


def test_a_tensorized_block_may_use_an_index_that_stays_in_range():
    kernel = tw.compile(tensorized_lookup("(vi + s) % 5"), check=False)
    x = np.arange(20, dtype="float32").reshape(5, 4)
    for s in (3, -7, 2**31 - 2):
        rows = (np.arange(3, dtype="int32") + np.int32(s)) % 5
        np.testing.assert_array_equal(kernel(x, s), x[rows] ** 2)
