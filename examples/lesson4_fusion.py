"""Lesson 4: apply a bias and a relu to each finished tile, with no full-size temporary."""

import tilewright as tw

program = tw.parse("""
@T.prim_func
def dense_relu(X: T.Buffer((768, 96)), W: T.Buffer((96, 1000)), b: T.Buffer((1000,)),
               Y: T.Buffer((768, 1000))):
    S = T.alloc_buffer((768, 1000))
    for i, j, k in T.grid(768, 1000, 96):
        with T.block("dot"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                S[vi, vj] = 0.0
            S[vi, vj] += X[vi, vk] * W[vk, vj]
    for i, j in T.grid(768, 1000):
        with T.block("relu"):
            vi, vj = T.axis.remap("SS", [i, j])
            Y[vi, vj] = T.max(S[vi, vj] + b[vj], 0.0)
""")

sch = tw.Schedule(program)
i, j, k = sch.get_loops("dot")
i_tile, i_row = sch.split(i, [None, 6])
j_tile, j_lane = sch.split(j, [None, 16])
sch.reorder(i_tile, j_tile, k, i_row, j_lane)
sch.vectorize(sch.get_loops(sch.pack("dot", "W"))[-1])
sch.unroll(i_row)
sch.vectorize(j_lane)
sch.parallel(i_tile)
unfused = sch.copy()

# Fusing renames the block "relu" to "dot_epilogue", but a handle to it stays valid. The temporary
# S shrinks to the size of one tile.
relu = sch.get_block("relu")
sch.fuse_blocks("dot", relu)
sch.vectorize(sch.get_loops(relu)[-1])

print(sch)
print(tw.compare({"two blocks": unfused, "fused": sch}))
