"""The MPI target: ``mpi:4``, ``mpi:2x2,threads=1``, ``mpi:8,memory=2GB``."""

import copy
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.grid_axes import MOST_GRID_AXES, MOST_RANKS
from tilewright.programs.ir import Func
from tilewright.programs.program import Program

from ..base import Target
from ..cpu.runtime.cores import usable_cores
from ..cpu.target import CpuTarget
from ..runtime.kernel import Kernel
from .planning.regions import RankGrid
from .planning.sharded_program import LocalSchedules, ShardedProgram
from .runtime.kernel import MpiKernel
from .runtime.launched import launched_crew
from .runtime.rank_group import RankGroup
from .runtime.spawned import SpawnedCrew, launcher, spawned_crew
from .runtime.transport import binding, is_launched

_Result = TypeVar("_Result")
_OPTIONS = ("grid", "threads", "isa", "memory")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def grid_from(text: str) -> RankGrid:
    sizes = [size.strip() for size in text.lower().split("x")]
    shape = [int(size) if size.isdecimal() and len(size) < 9 else 0 for size in sizes]
    if not 1 <= math.prod(shape) <= MOST_RANKS or len(shape) > MOST_GRID_AXES:
        raise TargetError(
            f"mpi: a grid is written as in mpi:4 or mpi:2x3, with 1 to {MOST_RANKS:,} ranks on up "
            f"to {MOST_GRID_AXES} axes, not {text!r}."
        )
    return RankGrid(shape)


def bytes_from(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not found:
        raise TargetError(f"mpi: memory is a size such as 500MB or 2GiB, not {text!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])


class MpiTarget(Target):
    kind = "mpi"
    first_option = "grid"

    def __init__(self, options: Mapping[str, str]) -> None:
        for option in options.keys() - set(_OPTIONS):
            raise TargetError(f"mpi: {unknown_name('option', option, _OPTIONS)}")
        given = binding().COMM_WORLD.size if is_launched() else None
        self.grid = grid_from(options.get("grid", str(given or usable_cores())))
        self.memory = bytes_from(options["memory"]) if "memory" in options else None
        if given not in (None, self.grid.count):
            raise TargetError(
                f"mpi:{self.grid} needs {self.grid.count} ranks, and the launcher started {given}."
            )
        self.crew: RankGroup = launched_crew() if given else spawned_crew(self.grid.count)
        self._cpu_options = {"threads": str(self.crew.cores_each)}
        self._cpu_options |= {name: options[name] for name in ("threads", "isa") if name in options}
        self.cpu = CpuTarget(self._cpu_options)
        self._schedules: LocalSchedules = lambda share: share.func
        self._chosen: dict[str, Func] = {}
        self._timed = weakref.WeakKeyDictionary[Kernel, tuple[Sequence[Any], list[Any]]]()
        self._patience = math.inf

    def with_schedules(self, schedules: LocalSchedules) -> "MpiTarget":
        """The same ranks, with a way to choose the schedule of each one's share."""
        twin = copy.copy(self)
        twin._schedules, twin._chosen = schedules, {}
        return twin

    def _schedule_of(self, share: Program) -> Func:
        if share.key not in self._chosen:
            self._chosen[share.key] = self._schedules(share)
        return self._chosen[share.key]

    def forget_schedules(self) -> None:
        """Choose them anew, since there are new records."""
        self._chosen.clear()

    def with_patience(self, seconds: float) -> "MpiTarget":
        """After so long in a call, ranks that this process started are taken to hang."""
        twin = copy.copy(self)
        twin._patience = seconds
        return twin

    @property
    def spec(self) -> str:
        limit = "" if self.memory is None else f",memory={self.memory}"
        isa = f",isa={self.cpu.isa}" if "isa" in self._cpu_options else ""
        return f"mpi:{self.grid},threads={self.cpu.threads}{isa}{limit}"

    @property
    def machine(self) -> str:
        return f"{self.spec}, {self.crew.placement}, each {self.cpu.machine}"

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def speaks(self) -> bool:
        return self.crew.rank == 0

    def describe(self) -> dict[str, str]:
        return {
            "launcher": "this job's" if is_launched() else launcher(),
            "grid": str(self.grid),
            "threads a rank": str(self.cpu.threads),
        }

    @property
    def runs_here(self) -> bool:
        return self.cpu.runs_here

    def check_runnable(self) -> None:
        self.cpu.check_runnable()
        if isinstance(self.crew, SpawnedCrew):
            self.crew.check()

    def together(self, work: Callable[[], _Result], program: Program | None = None) -> _Result:
        return self.crew.together(work, program.key if program else "")

    def close(self) -> None:
        """Stop the ranks that this process started. They start again when they are next needed."""
        self.crew.close()

    def build(self, program: Program, func: Func) -> MpiKernel:
        plan = ShardedProgram(program, func, self.grid)
        for rank in range(self.grid.count) if self.memory is not None else ():
            if (peak := plan.script(rank).peak_bytes) > (self.memory or 0):
                raise TargetError(
                    f"{program.name} needs {peak:,} bytes on rank {rank}; "
                    f"the limit is {self.memory:,}."
                )
        return MpiKernel(plan, self.crew, self._cpu_options, partial(plan.parts, self._schedule_of))

    def warm_up(self, kernel: Any, values: Sequence[Any]) -> None:
        kernel.patience = self._patience
        kernel.load()

    def run_once(self, kernel: Any, values: Sequence[Any]) -> float:
        kernel(*values)
        return float(kernel.seconds)

    def _placed(self, kernel: Any, values: Sequence[Any]) -> list[Any]:
        pairs = zip(kernel.arguments, values, strict=True)
        return [kernel.shard(a.name, v) if isinstance(v, np.ndarray) else v for a, v in pairs]

    def caller(self, kernel: Any, values: Sequence[Any], allocates: bool) -> Callable[[], Any]:
        pairs = zip(kernel.arguments, self._placed(kernel, values), strict=True)
        return partial(kernel.local, *(v for a, v in pairs if a.role != "output" or not allocates))

    def time(self, kernel: Any, values: Sequence[Any], calls: int) -> float:
        """By the slowest rank's clock, on shards that are already there."""
        known, shards = self._timed.get(kernel, (None, []))
        lost = any(getattr(s, "_key", None) not in {None, *self.crew.kept} for s in shards)
        if known is not values or lost:
            self._timed[kernel] = values, (shards := self._placed(kernel, values))
        kernel.order(kernel.held(shards), calls)
        return float(kernel.seconds)
