"""The immutable state of a schedule: its function, the steps so far, and its handles.

Each step makes a new state that links to the one before, so copying and undoing are cheap.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.integer_sets import TooComplexError, renew_effort
from tilewright.programs.analysis.nests import top_level_nests
from tilewright.programs.analysis.statements import Parameters
from tilewright.programs.errors import ScheduleError
from tilewright.programs.frontends.normalize import with_axes
from tilewright.programs.ir import Func, Var
from tilewright.programs.size_ranges.conditions import UpperBounds

from ..intrinsics.replacement import INTRINSIC, with_intrinsic_code
from .changed_nests import changed_parts
from .cursor import find_block
from .handles import Block, Loop, Sample
from .trace import Step
from .value_flow import AmbiguityError, ValueFlow

_value_flow = lru_cache(maxsize=8)(ValueFlow)
"""Not kept with the function, because a schedule holds the function of each of its steps."""


@dataclass(frozen=True)
class AnalyzedFunc:
    """A function, with what is derived from it cached, so that each is computed at most once."""

    func: Func

    @cached_property
    def parameters(self) -> Parameters:
        return Parameters(self.func)

    @property
    def value_flow(self) -> ValueFlow:
        return _value_flow(self.func)

    @cached_property
    def for_targets(self) -> Func:
        """The function in the form that targets compile."""
        is_tensorized = any(INTRINSIC in nest.annotations for nest in top_level_nests(self.func))
        return with_intrinsic_code(self.func) if is_tensorized else self.func


@dataclass(frozen=True)
class ScheduleState:
    """A schedule after some steps."""

    analyzed: AnalyzedFunc
    steps: tuple[Step, ...] = ()
    referents: Mapping[Block | Loop, str | Var] = field(default_factory=dict)
    """The block name or the loop variable that each handle refers to."""
    results: tuple[Block | Loop | Sample, ...] = ()
    """All that the steps have returned, in order. The trace names each by its position here."""
    previous: "ScheduleState | None" = None
    """The state before the last step."""
    ended: tuple[tuple[UpperBounds, AnalyzedFunc], ...] = ()
    """The variants that ``end_variant`` has put aside."""


def prove_step(
    before: AnalyzedFunc, after: AnalyzedFunc, prove: Callable[[ValueFlow, ValueFlow], None]
) -> None:
    """Runs a proof on the nests that a step changed, and on all of them if that does not suffice.

    The smaller proof asks for more: it cannot know which values the other nests leave unused.
    """
    if parts := changed_parts(before.func, after.func):
        with suppress(ScheduleError, TooComplexError):
            prove(ValueFlow(parts[0], before.parameters), ValueFlow(parts[1], after.parameters))
            return
        renew_effort()
    prove(before.value_flow, after.value_flow)


def with_distinct_instances(func: Func) -> AnalyzedFunc:
    """Add axes to each block whose executions differ in ways that its own axes do not show.

    Proofs identify a value by the instance that computes it. That fails for a block inside a loop
    that none of its axes is bound to, if each iteration reads other values. Such a loop becomes an
    opaque axis of the block.
    """
    analyzed = AnalyzedFunc(func)
    flow = analyzed.value_flow
    placements = map(flow.dataflow.instance_map, flow.statements.values())
    if all(map(reaching_writes.runs_once, placements)):
        return analyzed
    try:
        for reader in (*flow.statements, *flow.results):
            flow.sources(reader)
    except AmbiguityError as error:
        cursor = find_block(func, error.block)
        while cursor is not None and not cursor.is_root:
            bound = {value for value in cursor.node.iter_values if isinstance(value, tirx.Var)}
            if unbound := [loop for loop in cursor.loops if loop.loop_var not in bound]:
                widened = with_axes(cursor.node, unbound, cursor.all_loops, ir.OPAQUE)
                return with_distinct_instances(cursor.replaced_by(widened))
            cursor = cursor.scope
    return analyzed
