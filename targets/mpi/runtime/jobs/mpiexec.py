"""The mpiexec with which a plain script starts its ranks, and the hosts that it may use."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ....cpu.runtime.cores import usable_cores
from .launcher import is_child_of_a_rank, job_variables, missing_mpi

_NAMES = ("mpiexec", "mpiexec.mpich", "mpiexec.openmpi")
"""Debian installs each MPI's launcher under a name of its own, and links one as mpiexec."""
_HOST_LISTS = (
    *("HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE", "OMPI_MCA_orte_default_hostfile"),
    *("PRTE_MCA_prte_default_hostfile", "PBS_NODEFILE", "LSB_MCPU_HOSTS", "PE_HOSTFILE"),
)
_DEFAULTS = {
    "OPENBLAS_NUM_THREADS": "1",
    # Open MPI would refuse more ranks than cores, and would bind each rank to one core.
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # mpiexec starts its daemons with srun, which would wait for every earlier step to end.
    "SLURM_OVERLAP": "1",
}
_FORWARDED = ("TILEWRIGHT_", "MPI4PY_", "OPENBLAS_", "PYTHON", "LD_LIBRARY_PATH", "XDG_CACHE_HOME")
"""Over ssh, Open MPI gives the ranks only the variables that it is told to."""
_PRINT_VENDOR = """
import mpi4py
mpi4py.rc(initialize=False)
from mpi4py import MPI
print(MPI.get_vendor()[0])
"""


def _mentions_open_mpi(*command: str) -> bool:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return bool(re.search(rb"Open MPI|OpenRTE", done.stdout))


@cache
def _is_open_mpis(mpiexec: str) -> bool:
    return _mentions_open_mpi(mpiexec, "--version")


@cache
def _loads_open_mpi(*_settings: str | None) -> bool:
    """Asks another process which library mpi4py loads. The arguments are what that depends on."""
    return _mentions_open_mpi(sys.executable, "-P", "-c", _PRINT_VENDOR)


def find_mpiexec() -> str:
    """Returns the first mpiexec, beside Python or on PATH, of the MPI library that mpi4py loads."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    found = [path for f in folders for name in _NAMES if (path := shutil.which(name, path=f))]
    if not found or importlib.util.find_spec("mpi4py") is None:
        raise missing_mpi("mpi4py was not found" if found else "mpiexec was not found")
    if len({Path(path).resolve() for path in found}) == 1:
        return found[0]
    settings = map(os.environ.get, ("MPI4PY_LIBMPI", "MPI4PY_MPIABI", "LD_LIBRARY_PATH"))
    wanted = _loads_open_mpi(*settings)
    return next((path for path in found if _is_open_mpis(path) == wanted), found[0])


def _slurm_slots() -> list[int]:
    """Returns the tasks that a Slurm allocation has for each node. It writes them as 2(x3),1."""
    text = "" if is_child_of_a_rank() else os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]


def may_use_other_hosts() -> bool:
    """Whether a host file or an allocation lets mpiexec start ranks on other hosts than this."""
    if is_child_of_a_rank():
        return False
    # The shell of salloc may run on a login node, where SLURMD_NODENAME is not set.
    nodes, is_on_a_node = os.environ.get("SLURM_JOB_NUM_NODES"), "SLURMD_NODENAME" in os.environ
    return any(map(os.environ.get, _HOST_LISTS)) or bool(
        nodes and (nodes != "1" or not is_on_a_node)
    )


def default_rank_count() -> int:
    """Returns how many ranks a plain script starts for ``mpi``, when that names no grid."""
    return sum(_slurm_slots()) if may_use_other_hosts() and _slurm_slots() else usable_cores()


def mpiexec_command(count: int) -> list[str]:
    command, slots = [find_mpiexec(), "-n", str(count)], _slurm_slots()
    # Left alone, mpiexec would fill the first nodes of an allocation, and leave the others idle.
    if len(slots) > 1 and (each := -(-count // len(slots))) <= min(slots):
        command += ["-N" if _is_open_mpis(command[0]) else "-ppn", str(each)]
    return command


def mpiexec_environment(own: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables for mpiexec, with which those in ``own`` reach every rank."""
    variables = {**_DEFAULTS, **os.environ, **own}
    # The child of a rank keeps to that rank's host, and takes no part in its job.
    for name in [*job_variables(), *_HOST_LISTS] if is_child_of_a_rank() else ():
        variables.pop(name, None)
    forwarded = [variables.get("OMPI_MCA_mca_base_env_list", "")]
    forwarded += [name for name in variables if name.startswith(_FORWARDED)]
    return variables | {"OMPI_MCA_mca_base_env_list": ";".join(filter(None, forwarded))}
