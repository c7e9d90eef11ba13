"""The built-in Vulkan space: a structure, then a mapping for each of its stages."""

import math
from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from tilewright.cost_model import gpu
from tilewright.cost_model.gpu import GpuHardware, Mappings
from tilewright.primitives.schedule import Schedule, without_proofs
from tilewright.programs.dtypes import Array
from tilewright.programs.program import Program
from tilewright.targets.spirv.profile import Profile
from tilewright.targets.spirv.target import VulkanTarget

from ..base import Knob
from ..descent import StageTimes
from ..nests import try_steps
from ..rewrites.inlining import inline_producers
from ..rewrites.quotient_axes import split_quotient_axes
from ..rewrites.split_reductions import LongReduction, split_reductions
from ..staged_space import DescribedStages, StagedSpace
from ..structures import Structure, structures_of
from ..target_rules import TargetRules
from .building import add_local_accumulator, bind_workgroups, build_stage
from .mapping import StageMapper

_THREADS_FOR_OTHER_NESTS = 64


def _parts_for(reduction: LongReduction) -> int:
    """Returns among how many workgroups a long reduction is split."""
    return -(-reduction.terms // (math.isqrt(reduction.terms) // 8 * 32))


_REWRITES = inline_producers, split_quotient_axes, split_reductions(_parts_for)


def _bind_outermost(sch: Schedule, block: str, profile: Profile) -> None:
    for loop in sch.get_loops(block)[:1]:
        sch.copy().parallel(loop)  # This raises if the iterations depend on one another.
        groups, threads = sch.split(loop, [None, _THREADS_FOR_OTHER_NESTS])
        sch.bind(threads, "threadIdx.x")
        bind_workgroups(sch, [groups], profile)


def _prepared(structure: Structure, profile: Profile) -> Structure:
    """Applies the steps that all the candidates of a structure share, wherever they are legal.

    Each reduction gets a local accumulator, unless fusing its epilogue has already added one. Each
    nest that is not a stage gets threads on its outermost loop.
    """
    sch = structure.schedule
    for stage in structure.stages:
        if (
            stage.is_one_update
            and not stage.epilogue
            and 0 < stage.spatial_count < len(stage.extents)
        ):
            sch = try_steps(sch, add_local_accumulator, stage) or sch
    for block in structure.other_nests:
        sch = try_steps(sch, _bind_outermost, block, profile) or sch
    return replace(structure, schedule=sch)


class GpuSpace(StagedSpace):
    """The Vulkan schedules of a program that are within a profile's limits."""

    name = "vulkan"
    _TRENDS = gpu.TRENDS
    _FAMILY_FEATURES = ("mode", "rows", "columns")

    def __init__(self, program: Program, target: VulkanTarget) -> None:
        self._profile, timed = target.profile, target.timed_profile
        shared_bytes = self._profile.limits["shared_bytes"]
        self._gpu = GpuHardware(
            timed.kind == "cpu", timed.subgroup_size, shared_bytes, target.cores
        )
        structures = structures_of(program, _REWRITES, has_inner_stages=False)
        self._mappers = [
            [StageMapper(stage, self._profile) for stage in s.stages] for s in structures
        ]
        super().__init__([_prepared(s, self._profile) for s in structures])

    def _stage_knobs(self, number: int, stage: int) -> Sequence[Knob]:
        return self._mappers[number][stage].knobs

    def _mappings(self, number: int, vectors: Array) -> list[tuple[StageMapper, Mappings]]:
        return [
            (mapper, mapper.mappings(self._knob_reader(number, vectors, mapper.stage.block)))
            for mapper in self._mappers[number]
        ]

    def _describe_stages(self, number: int, vectors: Array) -> DescribedStages:
        mapped = self._mappings(number, vectors)
        described, times = [], np.zeros((len(mapped), len(vectors)))
        for n, (mapper, mappings) in enumerate(mapped):
            described.append(gpu.describe(mapper.stage, mappings, self._gpu))
            times[n] = gpu.cycles(mapper.stage, described[-1], self._gpu)
        return DescribedStages(
            described,
            StageTimes(times, np.indices(times.shape)[0]),
            lambda: [column for _, mappings in mapped for column in astuple(mappings)],
        )

    def build(self, vector: Array) -> Schedule:
        sch = without_proofs(self._structures[vector[0]].schedule)
        for mapper, mappings in self._mappings(int(vector[0]), vector[None]):
            build_stage(sch, mapper, mappings, self._profile)
        return sch


RULES = TargetRules(GpuSpace)
