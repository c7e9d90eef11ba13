"""What a rule is: some knobs of a stage, the tilings that they stand for, and the steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.cost_model.cpu.hardware import CpuHardware
from tilewright.cost_model.cpu.tilings import OUTER, Tilings
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.schedule import Schedule
from tilewright.targets.cpu.instruction_sets import InstructionSet

from ...base import Knob
from ...staged_space import KnobReader
from ...stages import Stage
from ..regions import GuestRegions


@dataclass(frozen=True)
class StageMask:
    """The fraction of a stage's instances that matter, and the axes that this depends on."""

    fraction: float
    axes: list[int]


@dataclass(frozen=True)
class Context:
    """What the rules know of the machine, and of the structure that their stage is a part of."""

    cpu: CpuHardware
    isa: InstructionSet
    stages: Sequence[Stage]
    regions: GuestRegions
    masks: Mapping[int, StageMask]
    """By number, the stages whose masked work may be skipped."""


@dataclass(frozen=True)
class SplitLoop:
    """One of the loops into which an axis is split."""

    loop: Loop
    level: int
    axis: int
    position: int


@dataclass
class TiledNest:
    """A stage of the one candidate that is being built, with its loops so far."""

    stage: Stage
    tilings: Tilings
    loops: list[Loop]
    """Its own loops, before they are split."""
    enclosing: Loop | None
    """The innermost loop around those."""
    parts: list[SplitLoop] = field(default_factory=list)
    """The split loops, from the outermost to the innermost."""

    @property
    def block_loops(self) -> list[Loop]:
        """The loops over the cache blocks of its spatial axes."""
        return [p.loop for p in self.parts if p.level == OUTER and self.stage.is_spatial[p.axis]]


class Rule:
    """One aspect of a stage's schedule. It looks at axes and accesses, never at names or shapes."""

    def __init__(self, context: Context, number: int) -> None:
        self.context, self.number, self.stage = context, number, context.stages[number]

    def knobs(self) -> list[Knob]:
        """Returns its knobs. Trials are recorded under their names."""
        return []

    def decide(self, knob: KnobReader, tilings: Tilings, others: Sequence[Tilings]) -> None:
        """Fills in its part of many candidates' tilings. ``others`` has those of every stage."""

    def apply(self, sch: Schedule, nest: TiledNest, others: Sequence[TiledNest]) -> None:
        """Takes its steps for one candidate. ``others`` has every stage."""
