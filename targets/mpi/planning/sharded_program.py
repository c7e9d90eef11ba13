"""A sharded function on one grid: its outline, its layouts, and what each rank compiles."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.footprints import Footprint, footprints_of
from tilewright.programs.encodings import encodings_of
from tilewright.programs.errors import ScheduleError, TargetError
from tilewright.programs.grid_axes import as_written
from tilewright.programs.ir import Func
from tilewright.programs.lowering.block_lowering import IMPLEMENTATION
from tilewright.programs.program import Program
from tilewright.programs.sharding import check_sharding, grid_axes_of, panels_of, pinned_layouts
from tilewright.programs.signature import Argument

from ..runtime.layout import Layout
from ..runtime.operations import Run, Script
from .global_plan import GlobalPlan
from .local_programs import likeness, share_of
from .mapping import Cuts, Spread, propagated
from .rank_scripts import script_of
from .regions import RankGrid

TUNED_SHARES = "tuned_shares"
"""A block's annotation: the schedule says only where things run, and the CPU's records say how."""
LocalSchedules: TypeAlias = Callable[[Program], Func]


@dataclass(frozen=True)
class Part:
    """What one rank needs."""

    script: Script
    arguments: tuple[Argument, ...]
    kernels: dict[int, tuple[Program, Func]]


def _spreads(nests: Sequence[Footprint], pinned: dict[str, Cuts]) -> list[Spread]:
    noted = [list(map(grid_axes_of, nest.loops)) for nest in nests]
    given = {
        n: tuple(axes or () for axes in found)
        for n, found in enumerate(noted)
        if any(axes is not None for axes in found)
    }
    spreads = []
    for nest, cuts in zip(nests, propagated(nests, given, pinned), strict=True):
        streamed = [(n, *panels) for n, o in enumerate(nest.loops) if (panels := panels_of(o))]
        spreads.append(Spread(cuts, *streamed[0]) if streamed else Spread(cuts))
    return spreads


def _says_how(program: Program, func: Func) -> bool:
    """Whether a schedule has changed the loops, besides spreading them."""
    if any(TUNED_SHARES in realize.block.annotations for realize in ir.blocks_in(func.body)):
        return False

    def bare(stmt: ir.Stmt) -> ir.Stmt:
        return ir.replace(stmt, annotations={}) if isinstance(stmt, tirx.For) else stmt

    return not ir.same(*(ir.transform(f.body, bare) for f in (program.func, func)))


class ShardedProgram:
    def __init__(self, program: Program, func: Func, grid: RankGrid) -> None:
        if program.sizes:
            raise TargetError(
                f"ranks need concrete sizes, and {program.name} has the symbolic "
                f"{', '.join(program.sizes)}. Compile program.specialize(...)."
            )
        if IMPLEMENTATION in func.attrs:
            raise TargetError("a tensorized schedule cannot be spread over ranks.")
        try:
            check_sharding(func)
        except ScheduleError as error:
            raise TargetError(f"{program.name} {error}") from None
        self.program, self._func, self.grid = program, func, grid
        nests, pinned = footprints_of(func), pinned_layouts(func)
        self.outline = GlobalPlan(program.arguments, nests, _spreads(nests, pinned), pinned, grid)
        self._scripts: dict[int, Script] = {}
        self._shares: dict[Hashable, Program] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ShardedProgram, (self.program, self._func, self.grid)

    @cached_property
    def layout(self) -> dict[str, Layout]:
        encodings, outline = encodings_of(self._func), self.outline
        return {
            a.name: Layout(
                tuple(map(int, a.shape)),  # type: ignore[arg-type]
                a.dtype,
                tuple(tuple(as_written(axes)) for axes in outline.layouts[a.name]),
                encodings.get(a.name),
                outline.arguments[a.name].boxes,
            )
            for a in self.program.arguments
            if a.role != "scalar"
        }

    def script(self, rank: int) -> Script:
        if rank not in self._scripts:
            self._scripts[rank] = script_of(self.outline, rank)
        return self._scripts[rank]

    def shares(self, rank: int) -> dict[int, Program]:
        """The program of each of a rank's computations."""
        computes, found = self.outline.computes, {}
        for number in (step.number for step in self.script(rank).steps if isinstance(step, Run)):
            if (key := likeness(computes[number], rank)) not in self._shares:
                self._shares[key] = share_of(self._func, computes[number], rank)
            found[number] = self._shares[key]
        return found

    def parts(self, schedules: LocalSchedules) -> list[Part]:
        is_as_written = _says_how(self.program, self._func)
        chosen: dict[Program, tuple[Program, Func]] = {}
        parts = []
        for rank in range(self.grid.count):
            shares = self.shares(rank)
            for share in (share for share in shares.values() if share not in chosen):
                chosen[share] = share, share.func if is_as_written else schedules(share)
            kernels = {number: chosen[share] for number, share in shares.items()}
            parts.append(Part(self.script(rank), self.program.arguments, kernels))
        return parts

    def __str__(self) -> str:
        lines = [f"{self.program.name} on the grid {self.grid}"]
        for name, layout in self.layout.items():
            cuts = [f"dimension {d} along {list(a)}" for d, a in enumerate(layout.grid_axes) if a]
            lines.append(f"  {name}: {', '.join(cuts) or 'whole on every rank'}")
        for rank in range(self.grid.count):
            lines += [
                f"rank {rank}",
                *(f"  {line}" for line in str(self.script(rank)).splitlines()),
            ]
        return "\n".join(lines)
