"""``Schedule``: every primitive, on one class."""

import difflib
from typing import Any, Self

import tvm

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.encodings import SHARDINGS, encodings_of, tags, with_tags
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func
from tilewright.programs.lowering.block_lowering import lower_blocks, window_of
from tilewright.programs.program import Program

from .blocks import Blocks
from .caching import Caching
from .core.cursor import leaf_blocks, refreshed
from .core.state import Version
from .core.trace import Trace
from .distribution import Distribution
from .fusion import EPILOGUE_OF
from .intrinsics import with_intrinsics
from .layouts import Layouts
from .lookup import Lookup
from .loop_kinds import LoopKinds
from .loops import LoopShapes
from .packing import Packing
from .reductions import Reductions
from .reindexing import Reindexing
from .sampling import Sampling


def _with_accumulators_shrunk(version: Version) -> Func:
    """Show each fused accumulator at the size of its tile, as it will be compiled.

    The schedule itself keeps it whole, so that later steps can still change the tile.
    """
    func, leaves = version.func, leaf_blocks(version.func)
    fused = {b for site in leaves if EPILOGUE_OF in site.block.annotations for b in site.read}
    reduced = {b for site in leaves if site.axes(ir.REDUCE) for b in site.written}
    for old in ir.temporaries(func):
        if old in fused & reduced:
            ranges, home = Ranges(), version.meaning.dataflow.home(old)
            shape = window_of(old, lower_blocks(version.func.body, ranges, {}), home, ranges).shape
            new = ir.new_buffer(old.name, shape, ir.dtype_of(old), old.scope())

            def fold(cell: list[Expr], old: Buffer = old, new: Buffer = new) -> list[Expr]:
                sizes = zip(cell, old.shape, new.shape, strict=True)
                return [at if ir.same(whole, tile) else at % tile for at, whole, tile in sizes]

            body = refreshed(ir.redirect(func.body.block.body, old, new, fold))
            func = ir.with_root(
                func, body, [new if b.same_as(old) else b for b in ir.temporaries(func)]
            )
    return func


class Schedule(
    Lookup,
    LoopShapes,
    LoopKinds,
    Caching,
    Reindexing,
    Packing,
    Reductions,
    Layouts,
    Blocks,
    Sampling,
    Distribution,
):
    """A program and the steps that rewrite it. Methods have TVM's names and arguments.

    A step is proved to keep the program's results, or raises ``ScheduleError`` and leaves the
    schedule as it was.
    """

    def __repr__(self) -> str:
        return f"<Schedule of {self.program.name}, {len(self.trace)} steps>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule.from_trace, (self.program, self.trace.to_json())

    def __str__(self) -> str:
        return str(self.mod["main"].script())

    @property
    def mod(self) -> Any:
        """The scheduled program, as an IRModule with the one function ``main``."""
        version = self._state.version
        tensorized = with_intrinsics(version.func)
        is_plain = tensorized.same_as(version.func)
        return tvm.IRModule(
            {"main": _with_accumulators_shrunk(version) if is_plain else tensorized}
        )

    @property
    def encodings(self) -> dict[str, Any]:
        """The tag of each buffer that has one, by name. A copy has the tag of its origin."""
        return encodings_of(self._func)

    @classmethod
    def from_trace(cls, program: Any, trace: Trace | str) -> Self:
        """Replay a trace, or its JSON, on a program. The shapes need not be the original ones."""
        if not isinstance(trace, Trace | str):
            raise ScheduleError(
                f"from_trace takes a trace or its JSON, not {type(trace).__name__}."
            )
        sch = cls(program)
        (Trace.from_json(trace) if isinstance(trace, str) else trace).apply_to_schedule(sch)
        return sch

    def show(self) -> None:
        """Print the scheduled program, and then the steps."""
        print(f"{self}\n\n{self.trace}")

    def diff(self, other: "Schedule") -> str:
        """How another schedule's loops differ from this one's, as a unified diff."""
        if not isinstance(other, Schedule):
            raise ScheduleError(f"diff takes another Schedule, not {type(other).__name__}.")
        ours, theirs = (str(sch).splitlines() for sch in (self, other))
        return "\n".join(difflib.unified_diff(ours, theirs, "this", "other", lineterm=""))


def function_of(sch: Schedule) -> Func:
    """The function that targets compile."""
    return sch._state.version.for_targets


def unproved(sch: Schedule) -> Schedule:
    """A copy that takes steps on trust, for the search: it checks each candidate's results."""
    twin = sch.copy()
    twin._proves = False
    return twin


def with_pinned_layouts(source: Any) -> Any:
    """A schedule that does nothing but ``shard`` stands for its program, with those layouts."""
    steps = {step.primitive for step in source.trace} if isinstance(source, Schedule) else set()
    if {name for name in steps if not name.startswith("get_")} != {"shard"}:
        return source
    pinned = with_tags(source.program.func, SHARDINGS, tags(function_of(source), SHARDINGS))
    return Program(pinned, source.program.name)
