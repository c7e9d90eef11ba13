"""Loops of nearly 2**31 iterations, and temporaries whose symbolic sizes pass the limit."""

import numpy as np
import pytest

import tilewright as tw

LIMIT = 2**31 - 1
# Only the last elements are touched, so the pages of the large array are never backed.
MARK_END = """
@T.prim_func
def main(a: T.handle):
    n = T.int32()
    A = T.match_buffer(a, ({n},), "int8")
    for i in range({n}):
        with T.block("mark"):
            vi = T.axis.remap("S", [i])
            if vi >= {n} - 100:
                A[vi] = A[vi] + T.int8(1)
"""


@pytest.mark.parametrize(("size", "factor"), [(LIMIT, None), ("n", 1000)])
def test_a_loop_at_the_limit_reaches_its_last_iteration(size, factor):
    sch = tw.Schedule(tw.parse(MARK_END.format(n=size)))
    loops = sch.get_loops("mark")
    outer, *inner = sch.split(*loops, [None, factor]) if factor else loops
    sch.parallel(outer)
    for loop in inner:
        sch.vectorize(loop)
    a = np.zeros(LIMIT, "int8")
    tw.compile(sch, "cpu:threads=2", check=False)(a)
    np.testing.assert_array_equal(a[-200:], np.repeat([0, 1], 100))


def test_a_symbolic_temporary_is_refused_past_the_limit_and_may_be_empty():
    source = tw.parse("""
@T.prim_func
def main(x: T.handle, rank: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n,), "int8")
    Rank = T.match_buffer(rank, (n,), "int32")
    Below = T.alloc_buffer((n, n - 1), "int8")
    for i, j in T.grid(n, n - 1):
        Below[i, j] = T.Cast("int8", X[j + 1] < X[i])
    for i in range(n):
        Rank[i] = 0
        for j in range(n - 1):
            Rank[i] = Rank[i] + T.Cast("int32", Below[i, j])
""")
    kernel = tw.compile(tw.Schedule(source), check=False)
    for n in (46342, 65537):
        with pytest.raises(tw.TargetError, match=r"Below.* 2,147,483,647"):
            kernel(np.zeros(n, "int8"))
    for n in (0, 1, 50):
        x = np.random.default_rng(0).integers(-100, 100, n, "int8")
        np.testing.assert_array_equal(kernel(x), (x[None, 1:] < x[:, None]).sum(1))
