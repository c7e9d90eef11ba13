"""The built-in Vulkan space: a structure, its groups of stages, and a mapping for each stage."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from tilewright.cost_model.cpu.pretrained import StageFeatures
from tilewright.cost_model.gpu import analytic, features
from tilewright.cost_model.gpu.hardware import GpuHardware
from tilewright.cost_model.gpu.mappings import ON_MATRICES, Mappings, SharedDispatch
from tilewright.cost_model.gpu.pretrained import GpuModel
from tilewright.cost_model.loop_nest import Features
from tilewright.primitives.schedule import Schedule, without_proofs
from tilewright.programs.dtypes import Array
from tilewright.programs.program import Program
from tilewright.targets.spirv.profile import typical_hardware
from tilewright.targets.spirv.target import VulkanTarget

from ..base import Knob
from ..descent import StageTimes
from ..staged_space import DescribedStages, KnobReader, StagedSpace
from ..stages import Stage
from ..structures import Structure
from ..target_rules import TargetRules
from .building import map_to_threads
from .loops import bind_workgroups
from .mapping import StageMapper
from .matrices import map_to_matrices
from .model_files import current_model
from .row_groups import RowGroup, reads_of, writes_of
from .row_mapping import RowGroupMapper
from .structures import grouped_structures

_LEAST_SUBGROUP = 16
"""A profile may promise less, but no GPU runs fewer threads together."""
_REFUSED = 1000
"""The factor on the estimate of a structure that needs a larger buffer than the device has."""
_Mapper = StageMapper | RowGroupMapper


def hardware_of(target: VulkanTarget) -> GpuHardware:
    """A GPU's profile is ranked for that GPU, even where a software driver checks its kernels."""
    profile, timed = target.profile, target.timed_profile
    device = timed if timed.kind == "gpu" and not profile.hardware else profile
    is_software = device.kind == "cpu"
    subgroup = device.subgroup_size if is_software else max(device.subgroup_size, _LEAST_SUBGROUP)
    return GpuHardware(is_software, subgroup, target.cores, **typical_hardware(device))


class GpuSpace(StagedSpace):
    """The Vulkan schedules of a program that are within a profile's limits.

    If ``model_source`` returns None, its estimates are purely analytic.
    """

    name = "vulkan"
    _TRENDS = analytic.TRENDS
    _FAMILY_FEATURES = ("mode", "rows", "columns")

    def __init__(
        self,
        program: Program,
        target: VulkanTarget,
        *,
        model_source: Callable[[bool], GpuModel | None] = current_model,
    ) -> None:
        self._profile, self._gpu = target.profile, hardware_of(target)
        self._model = model_source(self._gpu.is_software)
        self._arguments = {argument.name for argument in program.arguments}
        grouped = list(grouped_structures(program, self._profile, target.allows_algebra))
        structures, self._groups = [own for own, _ in grouped], [groups for _, groups in grouped]
        self._mappers = list(map(self._mappers_of, structures, self._groups))
        """For each structure, the mapper of each stage. The stages of a group have the same."""
        super().__init__(structures)

    def at(self, sizes: Mapping[str, int]) -> Self:
        other = super().at(sizes)
        other._mappers = list(map(self._mappers_of, other._structures, self._groups))
        return other

    def _mappers_of(self, structure: Structure, groups: Sequence[RowGroup]) -> list[_Mapper]:
        stages, mappers = structure.stages, dict[int, _Mapper]()
        for group in groups:
            others = (stage for n, stage in enumerate(stages) if n not in group.members)
            visible = {o.buffer for stage in others for o in (*reads_of(stage), *writes_of(stage))}
            mapper = RowGroupMapper(group, stages, self._profile, visible | self._arguments)
            mappers |= dict.fromkeys(group.members, mapper)
        return [
            mappers.get(n) or StageMapper(stage, self._profile) for n, stage in enumerate(stages)
        ]

    def _stage_knobs(self, number: int, stage: int) -> Sequence[Knob]:
        mapper = self._mappers[number][stage]
        return mapper.knobs if isinstance(mapper, StageMapper) else mapper.knobs(stage)

    def _readers(self, number: int, vectors: Array) -> list[KnobReader]:
        stages = self._structures[number].stages
        return [self._knob_reader(number, vectors, stage.block) for stage in stages]

    def _mappings(
        self, number: int, vectors: Array, sized: Sequence[Stage]
    ) -> Iterator[tuple[Mappings, SharedDispatch | None]]:
        """Yields each stage's mappings, and what it has around it if it is in a group."""
        knobs = self._readers(number, vectors)
        for n, mapper in enumerate(self._mappers[number]):
            if isinstance(mapper, StageMapper):
                yield mapper.mappings(knobs[n]), None
            elif n == mapper.group.members[0]:
                own = slice(n, mapper.group.members.stop)
                mapped = mapper.mappings(knobs[own])
                around = mapper.dispatches(mapped, sized[own], self._gpu.subgroup)
                yield from zip(mapped.members, around, strict=True)

    def _estimates(self, number: int, vectors: Array) -> Iterator[tuple[Mappings, Features, Array]]:
        """Yields for each stage its mappings, its features and its analytic cycles."""
        stages, gpu = list(map(self._sized, self._structures[number].stages)), self._gpu
        limit = self._profile.limits["storage_bytes"]
        for stage, (m, around) in zip(stages, self._mappings(number, vectors, stages), strict=True):
            described, cycles = analytic.estimate(
                stage, features.describe(stage, m, gpu, around), gpu
            )
            is_kept = around is not None and stage.result.buffer in around.spaces
            yield (
                m,
                described,
                cycles * (_REFUSED if stage.result.bytes > limit and not is_kept else 1),
            )

    def described_stages(self, vectors: Array) -> list[StageFeatures]:
        """Returns the model's input for each stage that occurs among some candidates."""
        return [
            StageFeatures(described, cycles, rows)
            for number, rows in self._by_structure(vectors)
            for _, described, cycles in self._estimates(number, vectors[rows])
        ]

    def _describe_stages(self, number: int, vectors: Array) -> DescribedStages:
        found, rows = list(self._estimates(number, vectors)), np.arange(len(vectors))
        times = np.array([cycles for *_, cycles in found]).reshape(len(found), len(vectors))
        if self._model is not None and found:
            stages = StageFeatures.concatenate([StageFeatures(f, c, rows) for _, f, c in found])
            times = self._model.corrected_cycles(stages).reshape(times.shape)
        hosts = [
            n if isinstance(x, StageMapper) else x.group.members[-1]
            for n, x in enumerate(self._mappers[number])
        ]
        return DescribedStages(
            [described for _, described, _ in found],
            StageTimes(times, np.zeros(times.shape, int) + np.array(hosts, int)[:, None]),
            lambda: [column for m, *_ in found for column in m.arrays()],
        )

    def build(self, vector: Array) -> Schedule:
        sch, profile = without_proofs(self._structures[vector[0]].schedule), self._profile
        knobs = self._readers(int(vector[0]), vector[None])
        for n, mapper in enumerate(self._mappers[vector[0]]):
            if isinstance(mapper, StageMapper):
                stage, m = mapper.stage, mapper.mappings(knobs[n])
                if mapper.matrix is not None and m.mode[0] == ON_MATRICES:
                    loops = map_to_matrices(sch, stage, mapper.matrix, m, profile)
                else:
                    loops = map_to_threads(sch, stage, m)
                bind_workgroups(sch, loops, profile)
            elif n == mapper.group.members[0]:
                mapper.build(sch, mapper.mappings(knobs[n : mapper.group.members.stop]))
        return sch


RULES = TargetRules(GpuSpace)
