"""Lesson 3: copy a panel of B into the order in which it is read, and use every core."""

import tilewright as tw

sch = tw.Schedule(tw.workloads.matmul(m=512, n=1024, k=512))
i, j, k = sch.get_loops("matmul")
i_tile, i_row = sch.split(i, [None, 6])
j_tile, j_lane = sch.split(j, [None, 16])
sch.reorder(j_tile, i_tile, k, i_row, j_lane)
sch.unroll(i_row)
sch.vectorize(j_lane)
versions = {"register tile": sch.copy()}

# The rows of B lie 4 KiB apart, so they map to the same cache set and evict each other. pack copies
# the 16 columns that a tile reads into one contiguous panel.
panel = sch.pack("matmul", "B", j_tile)
sch.vectorize(sch.get_loops(panel)[-1])
versions["packed"] = sch.copy()

# A step that would change the result is refused. The error says where it would be legal.
try:
    sch.parallel(k)
except tw.ScheduleError as error:
    print(error)
sch.parallel(j_tile)

print(tw.compare({**versions, "parallel": sch}))
