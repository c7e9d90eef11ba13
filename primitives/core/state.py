"""The immutable state of a schedule: its function, the steps so far, and its handles.

Each step makes a new state that links to the one before, so copying and undoing are cheap.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.frontends.normalize import with_axes
from tilewright.programs.ir import Func, Var

from ..intrinsics.replacement import with_intrinsic_code
from .cursor import find_block
from .handles import Block, Loop, Sample
from .trace import Step
from .value_flow import AmbiguityError, ValueFlow


@dataclass(frozen=True)
class AnalyzedFunc:
    """A function, with what is derived from it cached, so that each is computed at most once."""

    func: Func

    @cached_property
    def value_flow(self) -> ValueFlow:
        return ValueFlow(self.func)

    @cached_property
    def for_targets(self) -> Func:
        """The function in the form that targets compile."""
        return with_intrinsic_code(self.func)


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
