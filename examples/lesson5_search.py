"""Lesson 5: leave the tile sizes open, and let the tuner fit a fused layer to this CPU."""

import timeit

import numpy as np

import tilewright as tw

M, N, K = 384, 512, 256
program = tw.parse(f"""
@T.prim_func
def dense_relu(X: T.Buffer(({M}, {K})), W: T.Buffer(({K}, {N})), Y: T.Buffer(({M}, {N}))):
    S = T.alloc_buffer(({M}, {N}))
    for i, j, k in T.grid({M}, {N}, {K}):
        with T.block("dot"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                S[vi, vj] = 0.0
            S[vi, vj] += X[vi, vk] * W[vk, vj]
    for i, j in T.grid({M}, {N}):
        with T.block("relu"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.max(S[vi, vj], 0.0)
""")


def schedule(sch):
    i, j, k = sch.get_loops("dot")
    i_tile, i_row = sch.split(i, [None, sch.sample_categorical([4, 6, 12], [1, 1, 1])])
    j_tile, j_lane = sch.split(j, [None, sch.sample_categorical([16, 32, 64], [1, 1, 1])])
    sch.reorder(j_tile, i_tile, k, i_row, j_lane)
    sch.vectorize(sch.get_loops(sch.pack("dot", "W", j_tile))[-1])
    sch.unroll(i_row)
    sch.vectorize(j_lane)
    sch.fuse_blocks("dot", "relu")
    sch.vectorize(sch.get_loops("dot_epilogue")[-1])
    sch.parallel(j_tile)


result = tw.tune(program, space=schedule, trials=9)
sch = result.schedule
print(sch.trace)

x, w = np.ones((M, K), np.float32), np.ones((K, N), np.float32)
ours, numpy = (
    min(timeit.repeat(call, number=1, repeat=200))
    for call in (lambda: result.kernel(x, w), lambda: np.maximum(x @ w, 0))
)
print(f"Speed: {numpy / ours:.2f} times NumPy's")
