"""Lesson 2: keep a tile of the result in registers, so that each load feeds several products."""

import tilewright as tw

program = tw.workloads.matmul(m=500, n=500, k=500)

rows = tw.Schedule(program)
i, j, k = rows.get_loops("matmul")
rows.reorder(k, j)
rows.vectorize(j)

# Unrolled and vectorized loops inside the reduction loop form the tile. Six rows of 16 floats take
# 12 of AVX2's 16 registers. Neither 6 nor 16 divides 500, so the edges get code of their own.
sch = tw.Schedule(program)
i, j, k = sch.get_loops("matmul")
i_tile, i_row = sch.split(i, [None, 6])
j_tile, j_lane = sch.split(j, [None, 16])
sch.reorder(j_tile, i_tile, k, i_row, j_lane)
sch.unroll(i_row)
sch.vectorize(j_lane)

print(sch)
print(tw.compare({"rows of vectors": rows, "register tile": sch}))
