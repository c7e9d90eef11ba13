"""Runs under mpiexec on three ranks: files, layouts and constants, and errors that all share."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw

folder, grid = Path(sys.argv[1]), tw.Grid(3)
rng, program = np.random.default_rng(0), tw.workloads.matmul(50, 50, 50)
a, b = rng.random((2, 50, 50), "float32")
if grid.rank == 0:
    np.save(folder / "a.npy", a)
    np.save(folder / "b.npy", b)


def product(dim):
    sch = tw.Schedule(program)
    for name in "ABC":
        sch.shard(name, dim, [0])
    return tw.compile(sch, "mpi:3")


by_rows, by_columns = product(0), product(1)
by_columns.export(folder / "export")
own_a = by_rows.load_shard("A", folder / "a.npy")
np.testing.assert_array_equal(own_a, a[by_rows.layout["A"].slices()])
own_c = by_rows.bind(B=by_rows.load_shard("B", folder / "b.npy")).local(own_a)
for kernel in (by_columns, tw.load_kernel(folder / "export")):
    bound = kernel.bind(B=b)
    bound.save_shard(
        "C", bound.local(bound.reshard("A", own_c, by_rows.layout["C"])), folder / "c.npy"
    )
    np.testing.assert_allclose(np.load(folder / "c.npy"), a @ b @ b, rtol=1e-5)
    np.testing.assert_allclose(bound(a), a @ b, rtol=1e-5)

with pytest.raises(tw.TargetError, match=r"on rank 1, .*none\.npy cannot be read"):
    by_rows.load_shard("A", folder / ("none.npy" if grid.rank == 1 else "a.npy"))
with pytest.raises(tw.TargetError, match=r"on rank 2, the shard of C must be float32\[16, 50\]"):
    by_rows.save_shard("C", a if grid.rank == 2 else own_c, folder / "a.npy")
with pytest.raises(tw.TargetError, match="is not a folder that all hosts share"):
    by_rows.save_shard("C", own_c, (folder / "export" if grid.rank else folder) / "a.npy")
np.testing.assert_array_equal(np.load(folder / "a.npy"), a)
assert grid.rank or not list(folder.glob(".*.new"))
with pytest.raises(tw.TargetError, match="needs the layout that the shard has now"):
    by_columns.reshard("A", own_c)
with pytest.raises(tw.TargetError, match="pass different values of the constant B"):
    by_rows.bind(B=b + grid.rank)

# No rank, and not even rank 0, allocates as much as the matrix while it is tuned and checked.
gemv, size = tw.workloads.gemv(m=4096, k=8192), 4096 * 8192 * 4
tracemalloc.start()
options = {"trials": 2, "db": folder / "tuning.db", "progress": False}
result = tw.tune(gemv, "mpi:3,memory=60MB", **options)
assert result.kernel.is_checked
assert tracemalloc.get_traced_memory()[1] < 0.75 * size, tracemalloc.get_traced_memory()
print("done\n", end="")
