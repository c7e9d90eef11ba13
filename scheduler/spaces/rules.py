"""What the search does differently on each kind of target."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tilewright.programs.program import Program
from tilewright.targets.base import Target

from ..search import over_ranks as mpi
from ..search.job import Job
from ..search.tuning_run import TuningRun
from .base import Space
from .cpu.space import CpuSpace
from .gpu.space import GpuSpace


def _one_search(job: Job) -> TuningRun:
    return job.search(lambda: space_for(job.program, job.target))


@dataclass(frozen=True)
class Rules:
    space: Callable[[Program, Any], Space]
    tune: Callable[[Job], TuningRun] = _one_search
    with_records: Callable[[Any, Any], Target] = lambda target, db: target
    """For a target whose kernels are made of other kernels, which come from a database."""


RULES = {
    "cpu": Rules(CpuSpace),
    "vulkan": Rules(GpuSpace),
    "mpi": Rules(mpi.space_of, mpi.tune_plans, mpi.with_records),
}


def space_for(program: Program, target: Target) -> Space:
    return RULES[target.kind].space(program, target)


def with_records(target: Target, db: Any) -> Target:
    return RULES[target.kind].with_records(target, db)
