"""A launcher that matches the MPI library works, and one that does not is named. Slurm is real."""

import json
import os
import shlex
import sys
import time

import pytest
from clusters import needs_open_mpi, needs_slurm, under, with_either_mpi
from support import ROOT, wait_for

import tilewright as tw
from benchmarks.mpi.hosts import Launcher, environment_for, on_this_host
from benchmarks.mpi.slurm import PMI_PLUGINS, Slurm
from tilewright.targets.mpi.runtime.jobs import mpiexec

pytestmark = pytest.mark.xdist_group("slurm")

RANKS = ROOT / "tests/targets/mpi/ranks"
SUM = "import tilewright as tw; print(f'{{tw.Grid({}).all_reduce(1)}}\\n', end='')"
EVERY_ENTRY = """
import sys, tilewright as tw
from tilewright.cli import main
for call in (lambda: tw.target("mpi"), lambda: tw.Grid(1), lambda: tw.load_kernel(sys.argv[1])):
    try:
        call()
    except tw.TargetError as error:
        sys.stderr.write(f"{error}\\n")
sys.exit(main(["tune", "matmul:m=8,n=8,k=8", "--spread", "--trials", "1"]))
"""


@pytest.fixture(scope="module")
def slurm():
    with Slurm() as cluster:
        yield cluster


def python(launcher, *arguments):
    return launcher.run(sys.executable, *arguments, timeout=120)


@needs_open_mpi
@pytest.mark.parametrize(
    ("launcher", "library", "cause"),
    [
        ("mpich", "openmpi", "a job of its own, because MPICH's mpiexec does not match Open MPI"),
        ("openmpi", "mpich", "could not start. Open MPI's mpiexec does not match MPICH"),
    ],
)
def test_the_mpiexec_of_another_mpi_is_named(launcher, library, cause):
    variables = environment_for(library) | environment_for(launcher)
    if library == "mpich":
        del variables["MPI4PY_LIBMPI"]
    done = python(Launcher(on_this_host(launcher, 2).prefix, variables), "-c", SUM.format(1))
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert cause in done.stderr
    assert "Use that library's own mpiexec" in done.stderr


@needs_slurm
@with_either_mpi
def test_a_matching_srun_makes_one_job(slurm, mpi):
    srun = slurm.command(mpi, "srun", "-QK", "-N2", "-n3", f"--mpi={PMI_PLUGINS[mpi]}")
    # This fills the heap with other than zeros, which can make MPICH's address too long for Slurm.
    littered = Launcher(srun.prefix, srun.environment | {"MALLOC_PERTURB_": "90"})
    done = python(littered, "-c", SUM.format(3))
    assert (done.returncode, done.stdout, done.stderr) == (0, "3\n" * 3, "")


@needs_slurm
def test_every_way_into_mpi_refuses_a_mismatched_srun(slurm, tmp_path):
    tw.compile(tw.workloads.matmul(4, 4, 4), "mpi:1", check=False).export(tmp_path)
    done = python(slurm.command("mpich", "srun", "-N2"), "-c", EVERY_ENTRY, tmp_path)
    cause = "each of the 2 processes is rank 0 of a job of its own, because srun --mpi=none"
    assert done.returncode != 0
    assert done.stderr.count(cause) == done.stderr.count("Try srun --mpi=pmi2") == 2 * 4


@needs_slurm
@pytest.mark.parametrize(("mpi", "plugin"), [under("mpich", "pmix"), under("openmpi", "pmi2")])
def test_a_mismatched_srun_is_named_though_mpi_ends_the_process(slurm, mpi, plugin):
    done = python(slurm.command(mpi, "srun", "-N2", f"--mpi={plugin}"), "-c", SUM.format(2))
    assert done.returncode != 0
    assert f"srun --mpi={plugin} does not match" in done.stderr
    assert f"Try srun --mpi={PMI_PLUGINS[mpi]}" in done.stderr


@needs_slurm
@with_either_mpi
@pytest.mark.parametrize("command", ["srun -n1", "salloc -N2 -n2"])
def test_one_process_in_an_allocation_is_no_mismatch(slurm, mpi, command):
    done = python(slurm.command(mpi, *command.split()), "-c", SUM.format(1))
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr


@with_either_mpi
def test_the_child_of_a_rank_is_a_plain_script(mpi):
    child = (
        "import subprocess as s; from tilewright.targets.mpi.runtime.jobs import mpiexec as m;"
        f"{SUM.format(1)}; import sys; sys.stdout.flush();"
        f"s.run([*m.mpiexec_command(3), sys.executable, '-c', {SUM.format(3)!r}],"
        "env=m.mpiexec_environment({}), check=True)"
    )
    rank = (
        "import subprocess, sys, tilewright as tw\n"
        "grid = tw.Grid(2)\n"
        "if grid.rank: subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)\n"
        "assert grid.all_reduce(1) == 2"
    )
    done = python(on_this_host(mpi, 2), "-c", rank, child)
    assert (done.returncode, done.stdout) == (0, "1\n" + "3\n" * 3), done.stderr


@needs_slurm
def test_a_batch_script_spreads_its_ranks_over_the_allocation(slurm, tmp_path):
    # sbatch --wait would ask ever more rarely whether the job has ended.
    script = f"{shlex.join([sys.executable, str(RANKS / 'spawning.py')])}; touch {tmp_path}/done"
    sbatch = slurm.command("mpich", "sbatch", "-N2", "-n4", f"--output={tmp_path}/out", "--wrap")
    assert sbatch.run(script).returncode == 0
    wait_for((tmp_path / "done").exists)
    output = (tmp_path / "out").read_text()
    assert output.startswith("["), output
    cores = max(len(os.sched_getaffinity(0)) // 2, 1)
    assert json.loads(output) == [[0, 1], 2, f"2 hosts, {cores:.3g} cores a rank", 4]


@needs_slurm
def test_a_killed_task_ends_a_step_that_srun_would_leave_running(slurm):
    srun = slurm.command("mpich", "srun", "-N2", "-n3", "--mpi=pmi2")
    done = python(srun, RANKS / "failing.py", "killed")
    assert done.returncode != 0
    assert "rank 1 on node0 was killed or crashed" in done.stderr
    assert time.time() - float(done.stdout.split()[0]) < 10


@pytest.mark.parametrize(
    ("tasks", "count", "options"),
    [("4(x3)", 5, ["-ppn", "2"]), ("2(x2),1", 5, []), ("1,8", 4, []), ("8", 4, [])],
)
def test_ranks_are_spread_evenly_only_where_every_node_has_room(tasks, count, options, monkeypatch):
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", tasks)
    assert mpiexec.mpiexec_command(count)[1:] == ["-n", str(count), *options]
