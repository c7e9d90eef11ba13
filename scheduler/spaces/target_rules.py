"""What the search does differently on each kind of target."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tilewright.programs.files import FileName
from tilewright.programs.program import Program
from tilewright.targets.base import Target

from .base import Space

if TYPE_CHECKING:
    from ..search.job import Job
    from ..search.tuning_run import TuningRun

_Target = TypeVar("_Target", bound=Target)

_MODULES = {"cpu": ".cpu.space", "vulkan": ".gpu.space", "mpi": "..search.over_ranks"}
"""Each defines ``RULES``. A run imports only its own target's, since imports take time."""


def _search_default_space(job: "Job") -> "TuningRun":
    return job.search(lambda: space_for(job.program, job.target))


@dataclass(frozen=True)
class TargetRules(Generic[_Target]):
    """How one kind of target makes its space and runs its tuning."""

    space: Callable[[Program, _Target], Space]
    tune: Callable[["Job"], "TuningRun"] = _search_default_space
    with_records: Callable[[_Target, FileName | None], Target] = lambda target, db: target
    """Connects a target to a database. MPI needs that to look up its local programs' schedules."""


def rules_for(target: Target) -> TargetRules[Any]:
    rules: TargetRules[Any] = import_module(_MODULES[target.kind], __package__).RULES
    return rules


def space_for(program: Program, target: Target) -> Space:
    space = rules_for(target).space(program, target)
    return space.at(program.focus) if program.focus else space


def with_records(target: Target, db: FileName | None) -> Target:
    """Returns the target, connected to ``db`` if it builds kernels from recorded schedules."""
    return target if target.is_local else rules_for(target).with_records(target, db)
