"""What the search does differently on each kind of target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tilewright.programs.files import FileName
from tilewright.programs.program import Program
from tilewright.targets.base import Target

from ..search import over_ranks as mpi
from ..search.job import Job
from ..search.tuning_run import TuningRun
from .base import Space
from .cpu.space import CpuSpace
from .gpu.space import GpuSpace

_Target = TypeVar("_Target", bound=Target)


def _search_default_space(job: Job) -> TuningRun:
    return job.search(lambda: space_for(job.program, job.target))


@dataclass(frozen=True)
class TargetRules(Generic[_Target]):
    """How one kind of target makes its space and runs its tuning."""

    space: Callable[[Program, _Target], Space]
    tune: Callable[[Job], TuningRun] = _search_default_space
    with_records: Callable[[_Target, FileName | None], Target] = lambda target, db: target
    """Connects a target to a database. MPI needs that to look up its local programs' schedules."""


RULES: dict[str, TargetRules[Any]] = {
    "cpu": TargetRules(CpuSpace),
    "vulkan": TargetRules(GpuSpace),
    "mpi": TargetRules(mpi.space_of, mpi.tune_plans, mpi.with_records),
}


def space_for(program: Program, target: Target) -> Space:
    return RULES[target.kind].space(program, target)


def with_records(target: Target, db: FileName | None) -> Target:
    """Returns the target, connected to ``db`` if it builds kernels from recorded schedules."""
    return RULES[target.kind].with_records(target, db)
