"""Which launcher started this process, and starting MPI only if its library goes with that one."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from tilewright.programs.errors import TargetError

from .processes import ancestors

_IDENTITY = ("PMI_RANK", "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK", "SLURM_STEP_ID")
_JOB_PREFIXES = (
    *("PMI_", "PMIX_", "MPI_LOCAL", "HYDI_", "SLURM", "OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE"),
    *("OMPI_APP_CTX_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix", "PRTE_LAUNCHED"),
)
"""The variables by which an MPI library or an mpiexec would take itself for a part of the job."""


@dataclass(frozen=True)
class JobLaunch:
    """What a launcher has told this process through its environment."""

    launcher: str
    size: int | None
    """How many processes it started, if it says."""
    speaks_pmix: bool

    def cure(self, library: str) -> str:
        plugin = "pmix" if library == "Open MPI" else "pmi2"
        if self.launcher.startswith("srun"):
            return f"Try srun --mpi={plugin} (srun --mpi=list has the choices), or its own mpiexec."
        return "Use that library's own mpiexec, or set MPI4PY_LIBMPI to the launcher's libmpi.so."


def missing_mpi(cause: object) -> TargetError:
    return TargetError(f"MPI is not available ({cause}): pip install 'tilewright[mpi]'.")


def _launch_in(variables: Mapping[str, str]) -> JobLaunch | None:
    speaks_pmix = "PMIX_RANK" in variables and "PMI_SIZE" not in variables
    # An mpiexec may start its daemons with srun, whose variables then count only those daemons.
    if size := variables.get("OMPI_COMM_WORLD_SIZE"):
        return JobLaunch("Open MPI's mpiexec", int(size), speaks_pmix)
    tasks, size = variables.get("SLURM_STEP_NUM_TASKS"), variables.get("PMI_SIZE")
    if size and ("MPI_LOCALNRANKS" in variables or not tasks):
        return JobLaunch("MPICH's mpiexec", int(size), speaks_pmix)
    if "PMI_PORT" in variables:
        return JobLaunch("MPICH's mpiexec", None, False)
    if tasks and (tasks != "1" or size or speaks_pmix):
        plugin = "pmix" if speaks_pmix else "pmi2" if size else "none"
        name = f"srun --mpi={variables.get('SLURM_MPI_TYPE', plugin)}"
        return JobLaunch(name, int(size or tasks), speaks_pmix)
    return JobLaunch("a PMIx launcher", None, True) if speaks_pmix else None


@cache
def _descends_from_a_rank(_pid: int) -> bool:
    """Whether the launcher's variables were inherited from a process that has started MPI.

    A shell or a profiler between the launcher and the script passes them on too, but has not. The
    argument is this process's id, so that a forked child does not get its parent's answer.
    """
    identity = {f"{name}={os.environ[name]}".encode() for name in _IDENTITY if name in os.environ}
    with suppress(OSError):  # An ancestor belongs to another user.
        for folder in ancestors():
            if not identity <= set((folder / "environ").read_bytes().split(b"\0")):
                break
            if b"/mpi4py/MPI." in (folder / "maps").read_bytes():
                return True
    return False


def is_child_of_a_rank() -> bool:
    return _launch_in(os.environ) is not None and _descends_from_a_rank(os.getpid())


def is_launched() -> bool:
    """Whether this process is a rank of a job that the user's launcher started."""
    return _launch_in(os.environ) is not None and not _descends_from_a_rank(os.getpid())


def job_variables() -> list[str]:
    """Returns the names of the variables that tie this process to a job or an allocation."""
    return [name for name in os.environ if name.startswith(_JOB_PREFIXES)]


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """Hides a rank's job from its child, and from Open MPI a step of Slurm's with only one task."""
    names = [n for n in job_variables() if is_child_of_a_rank() or n.startswith("SLURM")]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _last_words(message: str) -> Iterator[None]:
    """Prints a message if this process ends within the block, even from inside a C library."""
    command = ["/bin/sh", "-c", 'trap "" TERM; read -r _ || echo "$0" >&2', message]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as witness:
        try:
            yield
        finally:
            witness.communicate(b"\n")


def _avoid_long_addresses(launch: JobLaunch, version: str) -> None:
    """Under Slurm's PMI, has an MPICH that was built for both UCX and libfabric use libfabric.

    MPICH pads the address of UCX with whatever was on the heap, and the line that it sends may then
    be longer than Slurm reads. The ranks crash or hang. PyPI's MPICH is such a build.
    """
    if launch.launcher == "srun --mpi=pmi2" and re.search(r"Device:\s*ch4:ucx\W+ofi", version):
        os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")


def start_mpi() -> ModuleType:
    """Returns ``mpi4py.MPI``, initialized. Raises if the library cannot work with the launcher."""
    try:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise missing_mpi(str(error).partition("\n")[0]) from None
    launch, library = _launch_in(os.environ), MPI.get_vendor()[0]
    if launch is None or not is_launched():
        if not MPI.Is_initialized():
            with _outside_any_job():
                MPI.Init_thread()
        return MPI
    mismatch = f"{launch.launcher} does not match {library}, which mpi4py has loaded"
    if not MPI.Is_initialized():
        _avoid_long_addresses(launch, MPI.Get_library_version())
        if launch.speaks_pmix == (library == "Open MPI"):
            MPI.Init_thread()
        else:
            # Some builds do speak the other protocol. The rest end the process with no exception.
            words = f"tilewright: MPI could not start. {mismatch}. {launch.cure(library)}"
            with _last_words(words):
                MPI.Init_thread()
    if MPI.COMM_WORLD.size == 1 and (launch.size or 1) > 1:
        raise TargetError(
            f"each of the {launch.size} processes is rank 0 of a job of its own, because "
            f"{mismatch}. {launch.cure(library)}"
        )
    return MPI
