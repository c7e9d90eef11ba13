"""A plain script that runs a kernel on two ranks, and prints where they are."""

import json
import os
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.targets.mpi.runtime.jobs.mpiexec import default_rank_count

target, sch = tw.target("mpi:2"), tw.Schedule(tw.workloads.matmul(9, 10, 11))
sch.distribute(sch.get_loops("matmul")[2], [0])
rng = np.random.default_rng(0)
a, b = rng.random((9, 11), "float32"), rng.random((11, 10), "float32")
np.testing.assert_allclose(tw.compile(sch, target, check=False)(a, b), a @ b, rtol=1e-5)

group = target.rank_group
pids = group.call_all("process", [(), ()])
variables = Path(f"/proc/{pids[1]}/environ").read_text().split("\0")
(invitation,) = (v for v in variables if v.startswith("TILEWRIGHT_MPI_INVITATION="))
secret = json.loads(invitation.partition("=")[2])[0].encode()
for pid in [*pids, *map(int, os.popen("ps -e -o pid=").read().split())]:
    try:
        assert secret not in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        assert pid not in pids
namespaces = {Path(f"/proc/{pid}/ns/net").readlink() for pid in pids}
print(json.dumps([group.hosts, len(namespaces), group.placement, default_rank_count()]))
