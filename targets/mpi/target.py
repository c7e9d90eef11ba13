"""The MPI target: ``mpi:4``, ``mpi:2x2,threads=1``, ``mpi:8,memory=2GB``."""

import copy
import math
import re
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.grid_axes import MAX_GRID_AXES, MAX_RANKS
from tilewright.programs.ir import Func
from tilewright.programs.limits import usable_memory
from tilewright.programs.program import Program
from tilewright.programs.reference.by_regions.contents import VirtualArray

from ..base import Target
from ..cpu.runtime.cores import usable_cores
from ..cpu.target import CpuTarget
from ..runtime.kernel import Kernel
from .network import network_of
from .planning.regions import RankGrid
from .planning.sharded_program import ChooseSchedule, ShardedProgram
from .runtime.executor import Values
from .runtime.jobs.mpiexec import default_rank_count
from .runtime.kernel import MpiKernel, RankOptions, StagedMpiKernel
from .runtime.launched import launched_ranks
from .runtime.rank_group import Result
from .runtime.shards.handles import Shards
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
        self.grid = parse_grid(options.get("grid", str(size or default_rank_count())))
        self.memory = parse_bytes(options["memory"]) if "memory" in options else None
        if size not in (None, self.grid.count):
            raise TargetError(
                f"mpi:{self.grid} needs {self.grid.count} ranks, and the launcher started {size}."
            )
        self.rank_group = launched_ranks() if size else spawned_ranks(self.grid.count)
        self._cpu_options = {"threads": str(self.rank_group.cores_per_rank)}
        self._cpu_options |= {name: options[name] for name in ("threads", "isa") if name in options}
        self.cpu = CpuTarget(self._cpu_options)
        if size:
            network_of(self.rank_group)  # Later, only rank 0 may be running the script.
        self.schedules: ChooseSchedule = lambda local, _: local.func
        self._timed_shards = weakref.WeakKeyDictionary[Kernel, tuple[Values, Values]]()
        self._timeout = math.inf

    def with_schedules(self, schedules: ChooseSchedule) -> "MpiTarget":
        """Returns a target on the same ranks that schedules local programs with this function."""
        clone = copy.copy(self)
        clone.schedules = schedules
        return clone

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
        links = f", {network}" if (network := network_of(self.rank_group)) else ""
        return f"{self.spec}, {self.rank_group.placement}{links}, each {self.cpu.machine}"

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def rank_memory(self) -> int:
        """The option ``memory=``, or a rank's share of what this host has if that is less."""
        hosts = self.rank_group.hosts
        share = usable_memory(max(map(hosts.count, set(hosts))))
        return share if self.memory is None else min(share, self.memory)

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

    def build(self, program: Program, func: Func) -> Kernel:
        plan, names = ShardedProgram(program, func, self.grid), program.constant_names
        plan.check_memory(self.memory, names)
        options = RankOptions(self._cpu_options, self.memory)
        kernel = MpiKernel(plan, self.rank_group, options, partial(plan.rank_plans, self.schedules))
        return StagedMpiKernel(kernel, names) if names else kernel

    def warm_up(self, kernel: Any, values: Values) -> None:
        kernel = kernel.main if isinstance(kernel, StagedMpiKernel) else kernel
        kernel.timeout = self._timeout
        kernel.load()

    def run_once(self, kernel: Any, values: Values) -> float:
        kernel(*values)
        return float(kernel.seconds)

    def _to_shards(self, kernel: MpiKernel, values: Values) -> Values:
        pairs = zip(kernel.arguments, values, strict=True)
        return [kernel.on_ranks(argument.name, value) for argument, value in pairs]

    def prepare_call(self, kernel: Any, values: Values, allocates: bool) -> Callable[[], object]:
        pairs = zip(kernel.arguments, self._to_shards(kernel, values), strict=True)
        return partial(kernel.local, *(v for a, v in pairs if a.role != "output" or not allocates))

    def time(self, kernel: Any, values: Values, calls: int) -> float:
        """Returns the seconds of a call on the slowest rank, with the shards already in place."""
        known, shards = self._timed_shards.get(kernel, (None, []))
        if known is not values or not all(s._is_alive for s in shards if isinstance(s, Shards)):
            shards = self._to_shards(kernel, values)
            # A virtual array keeps its shards itself, and frees them to make room for others.
            if not any(isinstance(value, VirtualArray) for value in values):
                self._timed_shards[kernel] = values, shards
        kernel.run_on_ranks(kernel.handles(shards), calls)
        return float(kernel.seconds)
