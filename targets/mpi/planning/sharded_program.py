"""A sharded function on one grid: its global plan, its layouts, and what each rank compiles."""

import textwrap
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.algebra.identities import Identity, identities_of
from tilewright.programs.analysis.footprints import Footprint, footprints_of
from tilewright.programs.constants import constant_buffers, with_constant_names
from tilewright.programs.encodings import encodings_of
from tilewright.programs.errors import ScheduleError, TargetError
from tilewright.programs.grid_axes import plain_axes
from tilewright.programs.ir import Func
from tilewright.programs.lowering.block_lowering import TENSORIZED_BODY
from tilewright.programs.program import Program
from tilewright.programs.sharding import check_sharding, grid_axes_of, panels_of, pinned_layouts
from tilewright.programs.signature import Argument

from ...cpu.lifting import with_constant_blocks_lifted
from ..runtime.layout import Layout
from ..runtime.operations import RankScript
from .global_plan import GlobalPlan
from .local_programs import USE_TUNED_SCHEDULES, local_program, local_program_key
from .mapping import NestMapping, Sharding, propagate
from .rank_scripts import build_script
from .regions import RankGrid

ChooseSchedule: TypeAlias = Callable[[Program, bool], Func]
"""Returns the scheduled function for a local program, given whether it may apply algebra."""


@dataclass(frozen=True)
class RankPlan:
    """Everything that one rank needs to compile and run its part of a kernel."""

    script: RankScript
    arguments: tuple[Argument, ...]
    kernels: dict[int, tuple[Program, Func]]
    """Each local program with its scheduled function, by ``RunKernel.compute_index``."""

    @property
    def identities(self) -> frozenset[Identity]:
        return frozenset().union(*(identities_of(func) for _, func in self.kernels.values()))

    def with_constants(self, names: Collection[str]) -> "RankPlan":
        """Returns the plan whose kernels pack some inputs once, or this one if none packs any."""
        staged = {pair: _with_constants(*pair, names) for pair in set(self.kernels.values())}
        if all(new == old for old, new in staged.items()):
            return self
        return replace(self, kernels={n: staged[pair] for n, pair in self.kernels.items()})


def _with_constants(local: Program, func: Func, names: Collection[str]) -> tuple[Program, Func]:
    own = {argument.name for argument in local.arguments if argument.name in names}
    if own != local.constant_names:
        lifted = with_constant_blocks_lifted(with_constant_names(func, own))
        if not constant_buffers(lifted) <= set(lifted.params):
            return local.marked(own), lifted
    return local, func


def _nest_mappings(nests: Sequence[Footprint], pinned: dict[str, Sharding]) -> list[NestMapping]:
    """Reads the annotations that ``distribute`` and ``stream`` left, and propagates the rest."""
    annotated = [list(map(grid_axes_of, nest.loops)) for nest in nests]
    given = {
        n: tuple(axes or () for axes in found)
        for n, found in enumerate(annotated)
        if any(axes is not None for axes in found)
    }
    mappings = []
    for nest, sharding in zip(nests, propagate(nests, given, pinned), strict=True):
        streamed = [(n, *panels) for n, o in enumerate(nest.loops) if (panels := panels_of(o))]
        mappings.append(NestMapping(sharding, *(streamed[0] if streamed else ())))
    return mappings


def _has_own_schedule(program: Program, func: Func) -> bool:
    """Whether the local programs must run as the user scheduled them.

    That is so if the schedule changed more than loop annotations, and does not ask for tuned
    schedules with ``USE_TUNED_SCHEDULES``.
    """
    if any(USE_TUNED_SCHEDULES in realize.block.annotations for realize in ir.blocks_in(func.body)):
        return False

    def strip_annotations(stmt: ir.Stmt) -> ir.Stmt:
        return ir.replace(stmt, annotations={}) if isinstance(stmt, tirx.For) else stmt

    return not ir.same(*(ir.transform(f.body, strip_annotations) for f in (program.func, func)))


class ShardedProgram:
    """The plan of a scheduled program on a grid. ``str`` prints the operations of every rank."""

    def __init__(self, program: Program, func: Func, grid: RankGrid) -> None:
        if program.sizes:
            raise TargetError(
                f"ranks need concrete sizes, and {program.name} has the symbolic "
                f"{', '.join(program.sizes)}. Compile program.specialize(...)."
            )
        if TENSORIZED_BODY in func.attrs:
            raise TargetError("a tensorized schedule cannot be spread over ranks.")
        try:
            check_sharding(func)
        except ScheduleError as error:
            raise TargetError(f"{program.name} {error}") from None
        self.program, self._func, self.grid = program, func, grid
        nests, pinned = footprints_of(func), pinned_layouts(func)
        mappings = _nest_mappings(nests, pinned)
        self.global_plan = GlobalPlan(program.arguments, nests, mappings, pinned, grid)
        self.script = cache(partial(build_script, self.global_plan))
        """Returns a rank's script, which is built when it is first asked for."""
        self._local_programs: dict[Hashable, Program] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ShardedProgram, (self.program, self._func, self.grid)

    @cached_property
    def layout(self) -> dict[str, Layout]:
        encodings, global_plan = encodings_of(self._func), self.global_plan
        return {
            a.name: Layout(
                tuple(map(int, a.shape)),  # type: ignore[arg-type]
                a.dtype,
                tuple(tuple(plain_axes(axes)) for axes in global_plan.layouts[a.name]),
                encodings.get(a.name),
                global_plan.arguments[a.name].regions,
            )
            for a in self.program.arguments
            if a.role != "scalar"
        }

    def local_programs(self, rank: int) -> dict[int, Program]:
        """Returns a rank's local programs, by ``RunKernel.compute_index``."""
        computes, found = self.global_plan.computes, {}
        for index in (run.compute_index for run in self.script(rank).kernel_runs):
            if (key := local_program_key(computes[index], rank)) not in self._local_programs:
                local = local_program(self._func, computes[index], rank)
                names = self.program.constant_names.intersection(a.name for a in local.arguments)
                self._local_programs[key] = local.marked(names)
            found[index] = self._local_programs[key]
        return found

    def check_memory(self, limit: int | None, constants: Collection[str]) -> None:
        for rank in range(self.grid.count) if limit is not None else ():
            if (peak := self.script(rank).holding(constants).peak_bytes) > (limit or 0):
                raise TargetError(
                    f"{self.program.name} needs {peak:,} bytes on rank {rank}; "
                    f"the limit is {limit:,}."
                )

    @property
    def allows_algebra(self) -> bool:
        """The check allows for an identity by its block, so no step may have changed the blocks."""
        before, after = (
            [(ir.name_of(b), b.block.init is None) for b in ir.blocks_in(func.body)]
            for func in (self.program.func, self._func)
        )
        return before == after

    def rank_plans(self, choose: ChooseSchedule) -> list[RankPlan]:
        keep_schedule, plans = _has_own_schedule(self.program, self._func), []
        allows_algebra = self.allows_algebra
        schedule_of = cache(lambda local: choose(local, allows_algebra))
        for rank in range(self.grid.count):
            kernels = {
                index: (local, local.func if keep_schedule else schedule_of(local))
                for index, local in self.local_programs(rank).items()
            }
            plans.append(RankPlan(self.script(rank), self.program.arguments, kernels))
        return plans

    def __str__(self) -> str:
        lines = [f"{self.program.name} on the grid {self.grid}"]
        for name, layout in self.layout.items():
            cuts = [f"dimension {d} along {list(a)}" for d, a in enumerate(layout.grid_axes) if a]
            lines.append(f"  {name}: {', '.join(cuts) or 'whole on every rank'}")
        for rank in range(self.grid.count):
            lines += [f"rank {rank}", textwrap.indent(str(self.script(rank)), "  ")]
        return "\n".join(lines)
