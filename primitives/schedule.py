"""``Schedule``, which gathers every family of primitives in one class."""

import difflib
from collections.abc import Callable
from functools import partial
from typing import Self

import tvm

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.encodings import SHARDINGS, SIZES, encodings_of, tags, with_tags
from tilewright.programs.errors import ScheduleError
from tilewright.programs.files import JsonObject
from tilewright.programs.frontends.loading import ProgramLike
from tilewright.programs.frontends.printing import script_of
from tilewright.programs.ir import Expr, Func
from tilewright.programs.lowering.block_lowering import lower_blocks, window_of
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.conditions import describe_bounds

from .algebra.factoring import Factoring
from .algebra.phases import Phases
from .algebra.rectangles import Rectangles
from .algebra.skipping import Skipping
from .algebra.softmax import RunningSoftmax
from .algebra.winograd import Winograd
from .blocks import BlockStructure
from .caching import Caching
from .core.cursor import leaf_blocks, with_new_layout
from .core.state import AnalyzedFunc
from .core.trace import Trace
from .distribution import Distribution
from .fusion import EPILOGUE_OF
from .intrinsics.replacement import with_intrinsics
from .layouts import Layouts
from .lookup import Lookup
from .loop_kinds import LoopKinds
from .nest_placement import NestPlacement
from .packing import Packing
from .reductions import Reductions
from .reindexing import Reindexing
from .sampling import Sampling
from .sizes.lengths import Lengths
from .sizes.variants import Variants
from .trace_parsing import trace_from_text


def _wrap_around(shape: list[Expr], tile: list[Expr], element: list[Expr]) -> list[Expr]:
    dims = zip(element, shape, tile, strict=True)
    return [at if ir.same(whole, part) else at % part for at, whole, part in dims]


def _shrink_accumulators(analyzed: AnalyzedFunc) -> Func:
    """Returns the function for display, with each fused accumulator at the size of its tile.

    Compiling shrinks it in the same way. The schedule itself keeps the whole buffer, so that later
    steps can still change the tile.
    """
    func, leaves = analyzed.func, leaf_blocks(analyzed.func)
    fused = {b for leaf in leaves if EPILOGUE_OF in leaf.block.annotations for b in leaf.read}
    reduced = {b for leaf in leaves if leaf.axes(ir.REDUCE) for b in leaf.written}
    for old in ir.temporaries(func):
        if old in fused & reduced:
            ranges, home = Ranges(), analyzed.value_flow.dataflow.allocation_loops(old)
            shape = window_of(old, lower_blocks(analyzed.func.body, ranges, {}), home, ranges).shape
            func = with_new_layout(func, old, shape, partial(_wrap_around, old.shape, shape))
    return func


def _for_display(analyzed: AnalyzedFunc) -> Func:
    tensorized = with_intrinsics(analyzed.func)
    shown = _shrink_accumulators(analyzed) if tensorized.same_as(analyzed.func) else tensorized
    return shown.without_attr(SIZES)


class Schedule(
    Lookup,
    LoopKinds,
    Caching,
    Reindexing,
    NestPlacement,
    Packing,
    Phases,
    Skipping,
    RunningSoftmax,
    Factoring,
    Winograd,
    Rectangles,
    Reductions,
    Layouts,
    BlockStructure,
    Sampling,
    Distribution,
    Lengths,
    Variants,
):
    """A program and the steps that rewrite it. Methods have TVM's names and arguments.

    A step is proved to keep the program's results, or raises ``ScheduleError`` and leaves the
    schedule as it was.
    """

    def __repr__(self) -> str:
        return f"<Schedule of {self.program.name}, {len(self.trace)} steps>"

    def __reduce__(self) -> tuple[Callable[..., "Schedule"], tuple[Program, str]]:
        return Schedule.from_trace, (self.program, self.trace.to_json())

    def __str__(self) -> str:
        ended = (
            f"# For {describe_bounds(bounds)}:\n{script_of(_for_display(analyzed))}\n\n"
            for bounds, analyzed in self._state.ended
        )
        return "".join(ended) + script_of(_for_display(self._state.analyzed))

    @property
    def mod(self) -> tvm.IRModule:
        """The scheduled program, as an IRModule with the one function ``main``.

        After ``end_variant``, that is the latest variant.
        """
        return tvm.IRModule({"main": _for_display(self._state.analyzed)})

    @property
    def encodings(self) -> JsonObject:
        """The encoding of each buffer that has one, by name. A copy inherits its origin's."""
        return encodings_of(self._func)

    @classmethod
    def from_trace(cls, program: ProgramLike, trace: Trace | str) -> Self:
        """Replay a trace on a program. The shapes need not be the original ones.

        The trace may be text, from ``to_json()`` or ``str(trace)``. Neither is run as code.
        """
        if not isinstance(trace, Trace | str):
            raise ScheduleError(
                f"from_trace takes a trace, its JSON or its str, not {type(trace).__name__}."
            )
        sch = cls(program)
        (trace_from_text(trace) if isinstance(trace, str) else trace).apply_to_schedule(sch)
        return sch

    def show(self) -> None:
        """Print the scheduled program, and then the steps."""
        print(f"{self}\n\n{self.trace}")

    def diff(self, other: "Schedule") -> str:
        """Returns how another schedule's loops differ from this one's, as a unified diff."""
        if not isinstance(other, Schedule):
            raise ScheduleError(f"diff takes another Schedule, not {type(other).__name__}.")
        ours, theirs = (str(sch).splitlines() for sch in (self, other))
        return "\n".join(difflib.unified_diff(ours, theirs, "this", "other", lineterm=""))


def scheduled_func(sch: Schedule) -> Func:
    """Returns a schedule's function in the form that targets compile."""
    return sch._state.analyzed.for_targets


def without_proofs(sch: Schedule) -> Schedule:
    """Returns a copy of a schedule that skips the proofs of further steps.

    The search builds candidates in this way, because it checks each candidate's results anyway.
    """
    clone = sch.copy()
    clone._proves_steps = False
    return clone


def with_pinned_layouts(source: ProgramLike | Schedule) -> ProgramLike | Schedule:
    """Turns a schedule whose only steps are ``shard`` into its program, with those layouts.

    Such a schedule constrains a search and leaves the loops to it. Any other source is returned
    unchanged.
    """
    if not isinstance(source, Schedule):
        return source
    if {
        name for name in {step.primitive for step in source.trace} if not name.startswith("get_")
    } != {"shard"}:
        return source
    pinned = with_tags(source.program.func, SHARDINGS, tags(scheduled_func(source), SHARDINGS))
    return Program(pinned, source.program.name)
