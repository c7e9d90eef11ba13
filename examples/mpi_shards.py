"""SUMMA by hand, on shards that stay on their ranks: mpiexec -n 4 python mpi_shards.py"""

import numpy as np

import tilewright as tw

sch = tw.Schedule(tw.workloads.matmul(m=100, n=90, k=80))
i, j, k = sch.get_loops("matmul")
sch.distribute(i, grid_axes=[0])
sch.distribute(j, grid_axes=[1])
sch.stream(k, panels=2)
kernel = tw.compile(sch, "mpi:2x2")

# Each rank makes its own shards, so none holds a whole matrix.
grid, layout = tw.Grid((2, 2)), kernel.layout
rng = np.random.default_rng(grid.rank)
a, b = (rng.random(layout[name].local_shape(), "float32") for name in "AB")
c = kernel.local(a, b)

rows, columns = grid.all_gather(a, axis=1, grid_axes=[1]), grid.all_gather(b, 0, grid_axes=[0])
error = grid.all_reduce(np.abs(c - rows @ columns).max(), "max")
if grid.rank == 0:
    print("It matches NumPy." if error < 1e-4 else f"It is off by {error}.")
