"""An index from data is computed before the loops that do not change it, and no earlier."""

import numpy as np
import pytest

import tilewright as tw

GATHER = """
@T.prim_func
def main(Table: T.Buffer((5, 32), "float32"), Row: T.Buffer((6,), "int32"),
         Y: T.Buffer((6, 32), "float32")):
    for i, j in T.grid(6, 32):
        Y[i, j] = Table[Row[i], j]
"""
CHASE = """
@T.prim_func
def main(Next: T.Buffer((8,), "int32")):
    for i in range(5):
        Next[0] = Next[Next[0]]
"""


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_a_gather_reads_the_rows_that_numpy_does(dtype):
    table, rows = (
        np.arange(160, dtype="float32").reshape(5, 32),
        np.array([4, 0, 2, 2, 1, 3], dtype),
    )
    kernel = tw.compile(tw.parse(GATHER.replace("int32", dtype)), check=False)
    np.testing.assert_array_equal(kernel(table, rows), table[rows])


def test_an_index_that_the_loop_overwrites_is_read_each_time():
    links = np.array([1, 2, 3, 4, 5, 6, 7, 7], "int32")
    tw.compile(tw.Schedule(tw.parse(CHASE)), check=False)(links)
    assert links[0] == 6
