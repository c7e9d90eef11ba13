"""Lesson 6: replace a tile by your own micro-kernel, in TVMScript or in C. It needs `cc`."""

import ctypes
import subprocess
import tempfile

from tvm.s_tir import TensorIntrin
from tvm.script import tirx as T

import tilewright as tw

ROWS, LANES, DEPTH = 4, 16, 64


# The description says what a tile computes. `tensorize` proves that the loops do the same.
@T.prim_func(s_tir=True)
def description(a: T.handle, b: T.handle, c: T.handle):
    A = T.match_buffer(a, (ROWS, DEPTH), offset_factor=1)
    B = T.match_buffer(b, (DEPTH, LANES), offset_factor=1)
    C = T.match_buffer(c, (ROWS, LANES), offset_factor=1)
    with T.sblock("root"):
        T.reads(A[:, :], B[:, :], C[:, :])
        T.writes(C[:, :])
        for i, j, k in T.grid(ROWS, LANES, DEPTH):
            with T.sblock("update"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                C[vi, vj] += A[vi, vk] * B[vk, vj]


# An implementation says how. Its operands are windows of larger arrays, so their offsets and the
# strides of their rows are left open. Nothing proves it, but `tw.compile` tests it.
@T.prim_func(s_tir=True)
def in_tvmscript(a: T.handle, b: T.handle, c: T.handle):
    lda, ldb, ldc = T.int32(), T.int32(), T.int32()
    A = T.match_buffer(a, (ROWS, DEPTH), offset_factor=1, strides=[lda, 1])
    B = T.match_buffer(b, (DEPTH, LANES), offset_factor=1, strides=[ldb, 1])
    C = T.match_buffer(c, (ROWS, LANES), offset_factor=1, strides=[ldc, 1])
    with T.sblock("root"):
        T.reads(A[:, :], B[:, :], C[:, :])
        T.writes(C[:, :])
        for k in range(DEPTH):
            for i in T.unroll(ROWS):
                for j in T.vectorized(LANES):
                    C[i, j] += A[i, k] * B[k, j]


@T.prim_func(s_tir=True)
def in_c(a: T.handle, b: T.handle, c: T.handle):
    lda, ldb, ldc = T.int32(), T.int32(), T.int32()
    A = T.match_buffer(a, (ROWS, DEPTH), offset_factor=1, strides=[lda, 1])
    B = T.match_buffer(b, (DEPTH, LANES), offset_factor=1, strides=[ldb, 1])
    C = T.match_buffer(c, (ROWS, LANES), offset_factor=1, strides=[ldc, 1])
    with T.sblock("root"):
        T.reads(A[:, :], B[:, :], C[:, :])
        T.writes(C[:, :])
        left, right, sums = T.meta_var((A.access_ptr("r"), B.access_ptr("r"), C.access_ptr("rw")))
        T.call_extern("void", "update_tile", left, lda, right, ldb, sums, ldc)


SOURCE = f"""
typedef float Row __attribute__((vector_size({LANES} * sizeof(float)), aligned(4)));

void update_tile(const float *a, int lda, const float *b, int ldb, float *c, int ldc) {{
    Row sums[{ROWS}] = {{0}};
    for (int k = 0; k < {DEPTH}; k++)
        for (int i = 0; i < {ROWS}; i++)
            sums[i] += a[i * lda + k] * *(const Row *)(b + k * ldb);
    for (int i = 0; i < {ROWS}; i++)
        *(Row *)(c + i * ldc) += sums[i];
}}
"""

# Kernels find a C function among the libraries that were loaded with RTLD_GLOBAL.
with tempfile.TemporaryDirectory() as folder:
    library = f"{folder}/update_tile.so"
    command = ["cc", "-O3", "-march=native", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    ctypes.CDLL(library, ctypes.RTLD_GLOBAL)


def tensorized(name, implementation):
    TensorIntrin.register(name, description, implementation, override=True)
    sch = tw.Schedule(tw.workloads.matmul(m=192, n=192, k=192))
    i, j, k = sch.get_loops("matmul")
    i_tile, i_row = sch.split(i, [None, ROWS])
    j_tile, j_lane = sch.split(j, [None, LANES])
    k_tile, k_step = sch.split(k, [None, DEPTH])
    sch.reorder(j_tile, i_tile, k_tile, i_row, j_lane, k_step)
    # The description only adds to C, so the block that zeroes C must be a separate one.
    sch.decompose_reduction("matmul", k_tile)
    sch.tensorize(i_row, name)
    return sch


sch = tensorized("tile_in_c", in_c)
print(sch)
print(tw.compare({"TVMScript": tensorized("tile_in_tvmscript", in_tvmscript), "C": sch}))
