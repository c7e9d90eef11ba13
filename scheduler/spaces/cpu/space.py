"""The built-in CPU space: a structure, then a tiling for each of its stages."""

import math
from collections.abc import Callable

import numpy as np

from tilewright.cost_model.cpu import analytic, features
from tilewright.cost_model.cpu.features import Features
from tilewright.cost_model.cpu.pretrained import Stages
from tilewright.cost_model.loop_nest import MIDDLE, Array, Hardware, LoopNest, Surroundings, Tilings
from tilewright.primitives.schedule import Schedule, unproved
from tilewright.programs.program import Program
from tilewright.targets.cpu.passes.dot_products import group_for
from tilewright.targets.cpu.target import CpuTarget

from ..base import Knob
from ..staged_space import StagedSpace
from ..stages import Stage, attempt
from ..structures import Structure, structures_of
from .building import build_apart, build_shared
from .model_files import current_model
from .tiling import StageKnobs, ceildiv

_SHARED_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def _switch_on(block: str, what: str) -> Callable[[Schedule], None]:
    """For a nest that cannot be tiled: threads on its outermost loop, or lanes on an innermost."""
    if what == "parallel":
        return lambda sch: sch.parallel(sch.get_loops(block)[0])
    return lambda sch: sch.vectorize(sch.get_loops(block)[-1])


def _switches(structure: Structure) -> list[tuple[str, str]]:
    return [
        (block, what)
        for block in structure.others
        for what in ("parallel", "vectorize")
        if structure.schedule.copy().get_loops(block)
        and attempt(structure.schedule, _switch_on(block, what))
    ]


class CpuSpace(StagedSpace[StageKnobs]):
    name = "cpu"
    _TRENDS = features.TRENDS
    _FAMILY = ("tile_rows", "tile_vectors", "vector_is_step", "scatters")

    def __init__(self, program: Program, target: CpuTarget, *, is_pretrained: bool = True) -> None:
        self._model = current_model() if is_pretrained else None
        self._hardware = Hardware(
            target.registers, target.vector_bytes, target.host.caches, target.threads
        )
        self._arguments = {argument.name: argument.size for argument in program.arguments}
        self._instructions = target.instructions
        structures = structures_of(program)
        self._switches = list(map(_switches, structures))
        super().__init__(structures)

    def _rules_for(self, structure: Structure, stage: Stage, prefix: str) -> StageKnobs:
        can_group = stage.is_integer_dot and None not in stage.packable[:2]
        group = group_for(list(stage.dtypes[:2]), self._instructions) if can_group else 1
        return StageKnobs(stage, self._hardware, prefix, group)

    def _more_knobs(self, number: int) -> list[Knob]:
        structure = self._structures[number]
        if structure.shared_axes:
            rows = structure.stages[0].extents[structure.shared_axes - 1]
            even = (int(ceildiv(rows, n * self._hardware.threads)) for n in (1, 2))
            sizes = sorted({rows, *even, *(size for size in _SHARED_ROWS if size < rows)})
            return [Knob("shared rows", tuple(sizes))]
        return [Knob(self._prefix(block) + what, (0, 1)) for block, what in self._switches[number]]

    def _tilings(self, number: int, vectors: Array) -> list[tuple[StageKnobs, Tilings]]:
        value, count = self._values(number, vectors), len(vectors)
        shared, found = self._structures[number].shared_axes, []
        for knobs in self._rules[number]:
            extents = np.tile(np.array(knobs.stage.extents, np.int64), (count, 1))
            repeats, is_parallel = np.ones(count, np.int64), None
            if shared:
                rows = value("shared rows")
                blocks = ceildiv(extents[:, shared - 1], rows)
                repeats = math.prod(knobs.stage.extents[: shared - 1]) * blocks
                extents[:, : shared - 1], extents[:, shared - 1] = 1, rows
                is_parallel = (repeats > 1) & (self._hardware.threads > 1)
            found.append((knobs, knobs.tilings(value, extents, repeats, is_parallel)))
        return self._with_producers_attached(self._structures[number], found)

    def _with_producers_attached(
        self, structure: Structure, found: list[tuple[StageKnobs, Tilings]]
    ) -> list[tuple[StageKnobs, Tilings]]:
        """An attached producer computes what one block of its host reads, halo included."""
        stages = {knobs.stage.block: (knobs, tilings) for knobs, tilings in found}
        for block, host_block in structure.attached.items():
            knobs, (host, theirs) = stages[block][0], stages[host_block]
            stages[block] = knobs, knobs.within(host.stage, theirs)
        return list(stages.values())

    def _switched(self, number: int, vectors: Array) -> list[Array]:
        value = self._values(number, vectors)
        return [value(self._prefix(block) + what) for block, what in self._switches[number]]

    def _identity(self, number: int, vectors: Array) -> list[Array]:
        columns = self._switched(number, vectors)
        for knobs, t in self._tilings(number, vectors):
            if knobs.stage.block not in self._structures[number].attached:
                # Only the order of the loops that exist tells two schedules apart.
                ranks = np.where(t.sizes > 1, t.ranks, -1).reshape(len(vectors), -1)
                order, sizes = (
                    np.argsort(ranks, axis=1, kind="stable"),
                    t.sizes.reshape(len(vectors), -1),
                )
                columns += [sizes, order, t.vector_axis, t.packing, t.is_parallel]
        return columns

    def _features(self, number: int, vectors: Array) -> list[tuple[LoopNest, Features]]:
        described = []
        tilings, prints, seen = self._tilings(number, vectors), dict[str, Array](), set[str]()
        for knobs, tiling in tilings:
            is_host = knobs.stage.block in self._structures[number].attached.values()
            extents = tiling.sizes[:, MIDDLE:].prod(axis=1) if is_host else tiling.extents
            for name, operand in zip(knobs.stage.sources, knobs.nest.operands, strict=True):
                size = features.footprint(operand, extents)
                prints[name] = np.maximum(prints.get(name, 0), size)
        working_set = sum(prints.values(), np.zeros(len(vectors)))
        for knobs, tiling in tilings:
            is_new = [name in self._arguments and name not in seen for name in knobs.stage.sources]
            seen.update(knobs.stage.sources)
            around = Surroundings(working_set, sum(self._arguments.values()), np.array(is_new))
            described.append(
                (knobs.nest, features.describe(knobs.nest, tiling, self._hardware, around))
            )
        return described

    def _portable(self, described: list[tuple[LoopNest, Features]], rows: Array) -> list[Stages]:
        return [Stages(*analytic.portable(*each, self._hardware), rows) for each in described]

    def stages(self, vectors: Array) -> Stages | None:
        """What the pretrained model sees of some candidates. None if nothing can be tiled."""
        parts = [
            stage
            for number, rows in self._groups(vectors)
            for stage in self._portable(self._features(number, vectors[rows]), rows)
        ]
        return Stages.joined(parts) if parts else None

    def _described(self, number: int, vectors: Array) -> tuple[list[Features], Array]:
        described, estimate = self._features(number, vectors), np.ones(len(vectors))
        if parts := self._portable(described, np.arange(len(vectors))):
            # All at once, since each call of the model has a high fixed cost.
            stages = Stages.joined(parts)
            cycles = stages.cycles if self._model is None else self._model.corrected(stages)
            np.add.at(estimate, stages.owners, cycles)
        switched = sum(self._switched(number, vectors), np.zeros(len(vectors)))
        return [features for _, features in described], estimate * 0.9**switched

    def build(self, vector: Array) -> Schedule:
        number, vectors = int(vector[0]), vector[None]
        structure = self._structures[number]
        sch = unproved(structure.schedule)
        (build_shared if structure.shared_axes else build_apart)(
            sch, structure, self._tilings(number, vectors)
        )
        for switch, is_on in zip(
            self._switches[number], self._switched(number, vectors), strict=True
        ):
            if is_on[0]:
                _switch_on(*switch)(sch)
        return sch
