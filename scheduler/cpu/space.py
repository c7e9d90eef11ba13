"""The built-in CPU space: a structure, then a tiling for each of its stages."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ...cost_model import analytic, cpu_features
from ...cost_model.nests import Array, Hardware, Tilings
from ...primitives.schedule import Schedule, unproved
from ...programs.program import Program
from ...targets.cpu.target import CpuTarget
from ..space import Knob, Space
from ..stages import attempt
from ..structures import Structure, structures_of
from .building import build_apart, build_shared
from .tiling import PACKINGS, StageKnobs, block_counts, ceildiv

_STAGES_IN_FEATURES = 4


@dataclass(frozen=True)
class _Layout:
    """A structure with its knobs."""

    structure: Structure
    stages: list[StageKnobs]
    switches: list[tuple[str, str]]
    """For nests that are no stage: a block, and what may be turned on in its loops."""


class CpuSpace(Space):
    name = "cpu"

    def __init__(self, program: Program, target: CpuTarget) -> None:
        self._hardware = Hardware(
            target.registers, target.vector_bytes, target.host.caches, target.threads
        )
        self._numbers: dict[str, int] = {}
        self._knobs: dict[Knob, int] = {}
        self._columns: list[dict[str, int]] = []
        structures = structures_of(program)
        self._knobs[Knob("structure", tuple(structure.name for structure in structures))] = 0
        self._layouts = [self._lay_out(structure) for structure in structures]
        # Structures share a knob where it means the same; where it does not, it is numbered.
        names = [knob.name for knob in self._knobs]
        self.knobs = [
            Knob(f"{knob.name} ({n})" if names.index(knob.name) < n else knob.name, knob.values)
            for n, knob in enumerate(self._knobs)
        ]
        self._tables = [
            np.array([PACKINGS.index(v) if v in PACKINGS else v for v in knob.values])
            for knob in self.knobs
        ]
        # One candidate of each structure settles how many features there are.
        self.describe(np.outer(range(len(structures)), np.arange(len(self.knobs)) == 0))

    def _prefix(self, block: str) -> str:
        """Knobs are named by position, so that records serve a program whose names differ."""
        return f"block {self._numbers.setdefault(block, len(self._numbers))}: "

    def _lay_out(self, structure: Structure) -> _Layout:
        stages = [StageKnobs(s, self._hardware, self._prefix(s.block)) for s in structure.stages]
        knobs = [knob for stage in stages for knob in stage.knobs]
        if structure.shared_axes:
            rows = structure.stages[0].extents[structure.shared_axes - 1]
            knobs.append(Knob("shared blocks", block_counts(rows, 1, self._hardware.threads)))
        switches = [
            (block, what)
            for block in structure.others
            for what in ("parallel", "vectorize")
            if structure.schedule.copy().get_loops(block)
            and attempt(structure.schedule, _switch_on(block, what))
        ]
        knobs += [Knob(self._prefix(block) + what, (0, 1)) for block, what in switches]
        self._columns.append(
            {knob.name: self._knobs.setdefault(knob, len(self._knobs)) for knob in knobs}
        )
        return _Layout(structure, stages, switches)

    def _values(self, number: int, vectors: Array) -> Callable[[str], Array]:
        columns = self._columns[number]
        return lambda name: self._tables[columns[name]][vectors[:, columns[name]]]

    def _tilings(self, number: int, vectors: Array) -> list[Tilings]:
        layout, value, count = self._layouts[number], self._values(number, vectors), len(vectors)
        shared, found = layout.structure.shared_axes, []
        for knobs in layout.stages:
            extents = np.tile(np.array(knobs.stage.extents, np.int64), (count, 1))
            repeats, is_parallel = np.ones(count, np.int64), None
            if shared:
                rows = ceildiv(extents[:, shared - 1], value("shared blocks"))
                repeats = math.prod(knobs.stage.extents[: shared - 1]) * ceildiv(
                    extents[:, shared - 1], rows
                )
                extents[:, : shared - 1], extents[:, shared - 1] = 1, rows
                is_parallel = (repeats > 1) & (self._hardware.threads > 1)
            found.append(knobs.tilings(value, extents, repeats, is_parallel))
        return found

    def _groups(self, vectors: Array) -> Iterator[tuple[int, Array, list[Tilings]]]:
        for number in np.unique(vectors[:, 0]).tolist():
            rows = np.flatnonzero(vectors[:, 0] == number)
            yield number, rows, self._tilings(number, vectors[rows])

    def _switched(self, number: int, vectors: Array) -> list[Array]:
        value = self._values(number, vectors)
        return [value(self._prefix(block) + what) for block, what in self._layouts[number].switches]

    def identify(self, vectors: Array) -> list[bytes]:
        keys = [b""] * len(vectors)
        for number, rows, tilings in self._groups(vectors):
            layout = self._layouts[number]
            columns = [vectors[rows, 0], *self._switched(number, vectors[rows])]
            for knobs, t in zip(layout.stages, tilings, strict=True):
                if knobs.stage.block not in layout.structure.attached:
                    # Only the order of the loops that exist tells two schedules apart.
                    ranks = np.where(t.sizes > 1, t.ranks, -1).reshape(len(rows), -1)
                    order = np.argsort(ranks, axis=1, kind="stable")
                    columns += [
                        t.sizes.reshape(len(rows), -1),
                        order,
                        t.vector_axis,
                        t.packing,
                        t.is_parallel,
                    ]
            for row, key in zip(rows, np.column_stack(columns).astype(np.int32), strict=True):
                keys[row] = key.tobytes()
        return keys

    def describe(self, vectors: Array) -> tuple[Array, Array]:
        estimate, parts = np.ones(len(vectors)), []
        for number, rows, tilings in self._groups(vectors):
            layout, described = self._layouts[number], []
            for knobs, tiling in zip(layout.stages, tilings, strict=True):
                features = cpu_features.describe(knobs.nest, tiling, self._hardware)
                estimate[rows] += analytic.cycles(knobs.nest, features, self._hardware)
                described.append(
                    (math.prod(knobs.stage.extents) * knobs.stage.work.operations, features)
                )
            switched = self._switched(number, vectors[rows])
            estimate[rows] *= 0.9 ** sum(switched, np.zeros(len(rows)))
            largest = sorted(described, key=lambda entry: -entry[0])[:_STAGES_IN_FEATURES]
            named = [entry for _, features in largest for entry in features.items()]
            switches = sum((on * 2.0**n for n, on in enumerate(switched)), np.zeros(len(rows)))
            columns = [vectors[rows, 0], switches, *(column for _, column in named)]
            parts.append((rows, np.column_stack(columns)))
            if len(columns) > len(self.trends):
                self.trends = [0, 0, *(cpu_features.TRENDS.get(name, 0) for name, _ in named)]
        matrix = np.full((len(vectors), len(self.trends)), np.nan, np.float32)
        for rows, part in parts:
            matrix[rows, : part.shape[1]] = part
        return matrix, estimate

    def build(self, vector: Array) -> Schedule:
        number, vectors = int(vector[0]), vector[None]
        layout = self._layouts[number]
        sch, stages = (
            unproved(layout.structure.schedule),
            list(zip(layout.stages, self._tilings(number, vectors), strict=True)),
        )
        (build_shared if layout.structure.shared_axes else build_apart)(
            sch, layout.structure, stages
        )
        for (block, what), is_on in zip(
            layout.switches, self._switched(number, vectors), strict=True
        ):
            if is_on[0]:
                _switch_on(block, what)(sch)
        return sch


def _switch_on(block: str, what: str) -> Callable[[Schedule], None]:
    """For a nest that cannot be tiled: threads on its outermost loop, or lanes on an innermost."""
    if what == "parallel":
        return lambda sch: sch.parallel(sch.get_loops(block)[0])
    return lambda sch: sch.vectorize(sch.get_loops(block)[-1])
