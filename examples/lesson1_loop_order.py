"""Lesson 1: a program says what to compute, and a schedule says in which order."""

import numpy as np

import tilewright as tw
from tilewright import T

N = 384


@T.prim_func
def matmul(A: T.Buffer((N, N)), B: T.Buffer((N, N)), C: T.Buffer((N, N))):
    for i, j, k in T.grid(N, N, N):
        with T.block("dot"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                C[vi, vj] = 0.0
            C[vi, vj] += A[vi, vk] * B[vk, vj]


naive = tw.Schedule(matmul)

# With k innermost, the loop walks down a column of B. With j innermost, it walks along a row, which
# is contiguous and can be vectorized.
sch = naive.copy()
i, j, k = sch.get_loops("dot")
sch.reorder(k, j)
sch.vectorize(j)
print(naive.diff(sch))

a, b = np.random.default_rng(0).random((2, N, N), np.float32)
np.testing.assert_allclose(tw.compile(sch)(a, b), a @ b, rtol=1e-4)
print(tw.compare({"naive": naive, "rows of vectors": sch}))
