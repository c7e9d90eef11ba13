"""The built-in CPU space: a structure, then a tiling for each of its stages."""

import math

import numpy as np

from tilewright.cost_model.cpu import analytic, features
from tilewright.cost_model.cpu.features import CacheContext, CpuHardware
from tilewright.cost_model.cpu.pretrained import StageFeatures
from tilewright.cost_model.cpu.tilings import MIDDLE
from tilewright.cost_model.loop_nest import Features
from tilewright.primitives.schedule import Schedule, without_proofs
from tilewright.programs.dtypes import Array
from tilewright.programs.program import Program
from tilewright.targets.cpu.target import CpuTarget

from ..base import Knob
from ..rules import TargetRules
from ..staged_space import StagedSpace
from ..stages import Stage, try_steps
from ..structures import Structure, cpu_structures
from .building import TiledStages, build_separate_nests, build_shared_loop
from .model_files import current_model
from .tiling import StageKnobs, ceildiv

_SHARED_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""The choices for how many rows one iteration of a shared loop covers."""


def _apply_switch(sch: Schedule, block: str, primitive: str) -> None:
    """Parallelizes a block's outermost loop, or vectorizes its innermost loop."""
    if primitive == "parallel":
        sch.parallel(sch.get_loops(block)[0])
    else:
        sch.vectorize(sch.get_loops(block)[-1])


def _legal_switches(structure: Structure) -> list[tuple[str, str]]:
    """Returns the on/off choices of the nests that cannot be tiled, as (block, primitive) pairs."""
    return [
        (block, primitive)
        for block in structure.other_nests
        for primitive in ("parallel", "vectorize")
        if structure.schedule.copy().get_loops(block)
        and try_steps(structure.schedule, _apply_switch, block, primitive)
    ]


class CpuSpace(StagedSpace[StageKnobs]):
    """The CPU schedules of a program.

    Without ``is_pretrained``, its estimates are purely analytic.
    """

    name = "cpu"
    _TRENDS = features.TRENDS
    _FAMILY_FEATURES = ("tile_rows", "tile_vectors", "vector_is_step", "scatters")

    def __init__(self, program: Program, target: CpuTarget, *, is_pretrained: bool = True) -> None:
        self._model = current_model() if is_pretrained else None
        self._cpu = CpuHardware(
            target.registers, target.vector_bytes, target.host.caches, target.threads
        )
        self._argument_bytes = {argument.name: argument.size for argument in program.arguments}
        self._isa = target.instructions
        structures = cpu_structures(program)
        self._switches = list(map(_legal_switches, structures))
        super().__init__(structures)

    def _rules_for(self, stage: Stage, prefix: str) -> StageKnobs:
        return StageKnobs(stage, self._cpu, self._isa, prefix)

    def _structure_knobs(self, number: int) -> list[Knob]:
        structure = self._structures[number]
        if structure.shared_axes:
            rows = structure.stages[0].extents[structure.shared_axes - 1]
            even = (int(ceildiv(rows, n * self._cpu.threads)) for n in (1, 2))
            sizes = sorted({rows, *even, *(size for size in _SHARED_ROWS if size < rows)})
            return [Knob("shared rows", tuple(sizes))]
        return [Knob(self._prefix(block) + name, (0, 1)) for block, name in self._switches[number]]

    def _tilings(self, number: int, vectors: Array) -> TiledStages:
        """Returns each stage of a structure with its tilings in the given candidates."""
        structure, count = self._structures[number], len(vectors)
        shared, tiled = structure.shared_axes, {}
        for knobs in self._rules[number]:
            extents = np.tile(np.array(knobs.stage.extents, np.int64), (count, 1))
            repeats, is_parallel = np.ones(count, np.int64), None
            if shared:
                rows = self._knob_reader(number, vectors)("shared rows", 1)
                blocks = ceildiv(extents[:, shared - 1], rows)
                repeats = math.prod(knobs.stage.extents[: shared - 1]) * blocks
                extents[:, : shared - 1], extents[:, shared - 1] = 1, rows
                is_parallel = (repeats > 1) & (self._cpu.threads > 1)
            knob = self._knob_reader(number, vectors, knobs.stage.block)
            tiled[knobs.stage.block] = knobs, knobs.tilings(knob, extents, repeats, is_parallel)
        for producer, consumer in structure.attached.items():
            (knobs, _), (consumer_knobs, outer) = tiled[producer], tiled[consumer]
            tiled[producer] = knobs, knobs.attached_tilings(consumer_knobs.stage, outer)
        return list(tiled.values())

    def _switch_values(self, number: int, vectors: Array) -> list[Array]:
        knob = self._knob_reader(number, vectors)
        return [knob(self._prefix(block) + name, 0) for block, name in self._switches[number]]

    def _key_columns(self, number: int, vectors: Array) -> list[Array]:
        columns = self._switch_values(number, vectors)
        for knobs, t in self._tilings(number, vectors):
            if knobs.stage.block not in self._structures[number].attached:
                # A loop of one iteration is never created, so its position must not matter.
                sizes = t.sizes.reshape(len(vectors), -1)
                positions = np.where(sizes > 1, t.positions.reshape(sizes.shape), -1)
                order = np.argsort(positions, axis=1, kind="stable")
                columns += [sizes, order, t.vector_axis, t.packing, t.is_parallel]
        return columns

    def _features(self, number: int, vectors: Array) -> list[tuple[Stage, Features]]:
        """Returns each stage of a structure with its features in the given candidates."""
        tilings, footprints = self._tilings(number, vectors), dict[str, Array]()
        for knobs, tiling in tilings:
            # With an attached producer, only one cache block of the consumer is live at a time.
            is_consumer = knobs.stage.block in self._structures[number].attached.values()
            extents = tiling.sizes[:, MIDDLE:].prod(axis=1) if is_consumer else tiling.extents
            for name, operand in zip(knobs.stage.buffers, knobs.stage.operands, strict=True):
                size = features.footprint(operand, extents)
                footprints[name] = np.maximum(footprints.get(name, 0), size)
        working_set = sum(footprints.values(), np.zeros(len(vectors)))
        described, unread = [], set(self._argument_bytes)
        for knobs, tiling in tilings:
            is_new = [name in unread for name in knobs.stage.buffers]
            unread -= set(knobs.stage.buffers)
            context = CacheContext(
                working_set, sum(self._argument_bytes.values()), np.array(is_new)
            )
            columns = features.describe(knobs.stage, tiling, self._cpu, context)
            described.append((knobs.stage, columns))
        return described

    def _model_inputs(
        self, described: list[tuple[Stage, Features]], rows: Array
    ) -> list[StageFeatures]:
        return [StageFeatures(*analytic.estimate(*pair, self._cpu), rows) for pair in described]

    def stage_features(self, vectors: Array) -> StageFeatures | None:
        """Returns the pretrained model's input for some candidates, or None if none has a stage."""
        parts = [
            stage
            for number, rows in self._by_structure(vectors)
            for stage in self._model_inputs(self._features(number, vectors[rows]), rows)
        ]
        return StageFeatures.concatenate(parts) if parts else None

    def _describe_stages(self, number: int, vectors: Array) -> tuple[list[Features], Array]:
        described, estimate = self._features(number, vectors), np.ones(len(vectors))
        if parts := self._model_inputs(described, np.arange(len(vectors))):
            # Predict all the stages in one call, because each call has a high fixed cost.
            stages = StageFeatures.concatenate(parts)
            cycles = stages.cycles if self._model is None else self._model.corrected_cycles(stages)
            np.add.at(estimate, stages.candidate_indices, cycles)
        # Nests that cannot be tiled have no estimate, so each switch is assumed to save a tenth.
        switched = sum(self._switch_values(number, vectors), np.zeros(len(vectors)))
        return [columns for _, columns in described], estimate * 0.9**switched

    def build(self, vector: Array) -> Schedule:
        number, vectors = int(vector[0]), vector[None]
        structure = self._structures[number]
        sch = without_proofs(structure.schedule)
        build_stages = build_shared_loop if structure.shared_axes else build_separate_nests
        build_stages(sch, structure, self._tilings(number, vectors))
        values = self._switch_values(number, vectors)
        for switch, is_on in zip(self._switches[number], values, strict=True):
            if is_on[0]:
                _apply_switch(sch, *switch)
        return sch


RULES = TargetRules(CpuSpace)
