"""Runs under mpiexec on two ranks: tuning, both kinds of call, and errors that all ranks share."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import tilewright as tw

sys.path += map(str, (Path(__file__).parents[1], Path(__file__).parents[3]))
import hard_programs

rank, program = MPI.COMM_WORLD.rank, tw.workloads.matmul(9, 10, 11).with_encoding("B", "weights")
with pytest.raises(tw.TargetError, match="needs 4 ranks, and the launcher started 2"):
    tw.compile(program, "mpi:2x2")
with pytest.raises(tw.TargetError, match="needs at least"):
    tw.compile(program, "mpi:2,memory=10")
with pytest.raises(tw.TargetError, match="ranks 0 and 1 have different programs"):
    tw.compile(tw.workloads.matmul(2, 2, 2 + rank), "mpi:2")

sch = tw.Schedule(program)
sch.shard("A", dim=1, grid_axes=[0])
result = tw.tune(sch, "mpi:2", trials=2, db=sys.argv[1], progress=False)
kernel, layout = result.kernel, result.kernel.layout
assert kernel.is_checked
assert layout["A"].local_shape() == (9, 6 - rank)
assert layout["B"].encoding == "weights"
assert len(set(MPI.COMM_WORLD.allgather(str(result.schedule.trace)))) == 1

rng = np.random.default_rng(0)
a, b = rng.random((9, 11), "float32"), rng.random((11, 10), "float32")
np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-5)
own_a, own_b = a[layout["A"].slices()].copy(), kernel.shard("B", b)
own_c = kernel.local(own_a, own_b)
kernel.local(own_a * 2, own_b)
np.testing.assert_allclose(own_c, (a @ b)[layout["C"].slices()], rtol=1e-5)

with pytest.raises(tw.TargetError, match=r"on rank 1, argument A must have shape \(9, 5\)"):
    kernel.local(a if rank else own_a, own_b)
with pytest.raises(tw.TargetError, match=r"on rank 0, matmul\.local takes 3 arguments"):
    kernel.local(*[own_a, own_b][: rank + 1])
with pytest.raises(tw.TargetError, match="pass different values among A, B"):
    kernel(a + rank, b)
np.testing.assert_array_equal(kernel.local(own_a, own_b), own_c)

look_up, folder = hard_programs.look_up_kernel(), Path(sys.argv[1]).with_name("export")
look_up.export(folder)
exported = tw.load_kernel(folder)
assert exported.origin == look_up.origin == "given"
for kernel in (look_up, pickle.loads(pickle.dumps(look_up)), exported):
    hard_programs.assert_bad_indices_are_named(kernel)
with pytest.raises(tw.TargetError, match="cannot be pickled"):
    pickle.dumps(exported)
hard_programs.halving_kernel().export(folder)
hard_programs.assert_a_bad_index_starts_no_endless_loop(tw.load_kernel(folder))
print("done\n", end="")
