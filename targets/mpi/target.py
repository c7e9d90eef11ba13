"""The MPI target: ``mpi:4``, ``mpi:2x2,threads=1``, ``mpi:8,memory=2GB``."""

import copy
import math
import re
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.grid_axes import MAX_GRID_AXES, MAX_RANKS
from tilewright.programs.ir import Func
from tilewright.programs.program import Program

from ..base import Target
from ..cpu.runtime.cores import usable_cores
from ..cpu.target import CpuTarget
from ..runtime.kernel import Kernel
from .planning.regions import RankGrid
from .planning.sharded_program import LocalSchedules, ShardedProgram
from .runtime.executor import Values
from .runtime.kernel import MpiKernel, Shards
from .runtime.launched import launched_ranks
from .runtime.rank_group import Result
from .runtime.spawned import SpawnedRanks, find_mpiexec, spawned_ranks
from .runtime.transport import is_launched, load_mpi

_OPTIONS = ("grid", "threads", "isa", "memory")
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_grid(text: str) -> RankGrid:
    sizes = [size.strip() for size in text.lower().split("x")]
    shape = [int(size) if size.isdecimal() and len(size) < 9 else 0 for size in sizes]
    if not 1 <= math.prod(shape) <= MAX_RANKS or len(shape) > MAX_GRID_AXES:
        raise TargetError(
            f"mpi: a grid is written as in mpi:4 or mpi:2x3, with 1 to {MAX_RANKS:,} ranks on up "
            f"to {MAX_GRID_AXES} axes, not {text!r}."
        )
    return RankGrid(shape)


def parse_bytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not found:
        raise TargetError(f"mpi: memory is a size such as 500MB or 2GiB, not {text!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])


class MpiTarget(Target):
    """Runs a program over a grid of ranks, each of which runs kernels of the CPU target."""

    kind = "mpi"
    is_local = False
    first_option = "grid"

    def __init__(self, options: Mapping[str, str]) -> None:
        for option in options.keys() - set(_OPTIONS):
            raise TargetError(f"mpi: {unknown_name('option', option, _OPTIONS)}")
        size = load_mpi().COMM_WORLD.size if is_launched() else None
        self.grid = parse_grid(options.get("grid", str(size or usable_cores())))
        self.memory = parse_bytes(options["memory"]) if "memory" in options else None
        if size not in (None, self.grid.count):
            raise TargetError(
                f"mpi:{self.grid} needs {self.grid.count} ranks, and the launcher started {size}."
            )
        self.rank_group = launched_ranks() if size else spawned_ranks(self.grid.count)
        self._cpu_options = {"threads": str(self.rank_group.cores_per_rank)}
        self._cpu_options |= {name: options[name] for name in ("threads", "isa") if name in options}
        self.cpu = CpuTarget(self._cpu_options)
        self._schedules: LocalSchedules = lambda local: local.func
        self._chosen: dict[tuple[str, ...], Func] = {}
        self._timed_shards = weakref.WeakKeyDictionary[Kernel, tuple[Values, Values]]()
        self._timeout = math.inf

    def with_schedules(self, schedules: LocalSchedules) -> "MpiTarget":
        """Returns a target on the same ranks that schedules local programs with this function."""
        clone = copy.copy(self)
        clone._schedules, clone._chosen = schedules, {}
        return clone

    def _schedule_of(self, local: Program) -> Func:
        # The names are in the key because a kernel's errors quote them.
        if (key := (local.key, *local.names)) not in self._chosen:
            self._chosen[key] = self._schedules(local)
        return self._chosen[key]

    def forget_schedules(self) -> None:
        """Makes later kernels choose their local schedules again, after tuning added records."""
        self._chosen.clear()

    def with_timeout(self, seconds: float) -> "MpiTarget":
        """Returns a target whose spawned ranks are stopped if a call takes longer than this."""
        clone = copy.copy(self)
        clone._timeout = seconds
        return clone

    @property
    def spec(self) -> str:
        limit = "" if self.memory is None else f",memory={self.memory}"
        isa = f",isa={self.cpu.isa}" if "isa" in self._cpu_options else ""
        return f"mpi:{self.grid},threads={self.cpu.threads}{isa}{limit}"

    @property
    def machine(self) -> str:
        return f"{self.spec}, {self.rank_group.placement}, each {self.cpu.machine}"

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def is_lead_process(self) -> bool:
        return self.rank_group.rank == 0

    def describe(self) -> dict[str, str]:
        return {
            "launcher": "this job's" if is_launched() else find_mpiexec(),
            "grid": str(self.grid),
            "threads a rank": str(self.cpu.threads),
        }

    @property
    def runs_here(self) -> bool:
        return self.cpu.runs_here

    def check_runnable(self) -> None:
        self.cpu.check_runnable()
        if isinstance(self.rank_group, SpawnedRanks):
            self.rank_group.check()

    def run_on_lead(self, work: Callable[[], Result], program: Program | None = None) -> Result:
        return self.rank_group.run_on_lead(work, program.key if program else "")

    def close(self) -> None:
        """Stops the ranks that this process started. They start again when next needed."""
        self.rank_group.close()

    def build(self, program: Program, func: Func) -> MpiKernel:
        plan = ShardedProgram(program, func, self.grid)
        for rank in range(self.grid.count) if self.memory is not None else ():
            if (peak := plan.script(rank).peak_bytes) > (self.memory or 0):
                raise TargetError(
                    f"{program.name} needs {peak:,} bytes on rank {rank}; "
                    f"the limit is {self.memory:,}."
                )
        make_plans = partial(plan.rank_plans, self._schedule_of)
        return MpiKernel(plan, self.rank_group, self._cpu_options, make_plans)

    def warm_up(self, kernel: Any, values: Values) -> None:
        kernel.timeout = self._timeout
        kernel.load()

    def run_once(self, kernel: Any, values: Values) -> float:
        kernel(*values)
        return float(kernel.seconds)

    def _to_shards(self, kernel: MpiKernel, values: Values) -> Values:
        pairs = zip(kernel.arguments, values, strict=True)
        return [kernel.shard(a.name, v) if isinstance(v, np.ndarray) else v for a, v in pairs]

    def prepare_call(self, kernel: Any, values: Values, allocates: bool) -> Callable[[], object]:
        pairs = zip(kernel.arguments, self._to_shards(kernel, values), strict=True)
        return partial(kernel.local, *(v for a, v in pairs if a.role != "output" or not allocates))

    def time(self, kernel: Any, values: Values, calls: int) -> float:
        """Returns the seconds of a call on the slowest rank, with the shards already in place."""
        known, shards = self._timed_shards.get(kernel, (None, []))
        keys = {shard._key for shard in shards if isinstance(shard, Shards)}
        if known is not values or not keys <= self.rank_group.live_keys:
            self._timed_shards[kernel] = values, (shards := self._to_shards(kernel, values))
        kernel.run_on_ranks(kernel.handles(shards), calls)
        return float(kernel.seconds)
