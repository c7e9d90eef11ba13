"""The built-in Vulkan space: a structure, then a mapping for each of its stages."""

import math
from collections.abc import Iterator
from dataclasses import astuple, replace

import numpy as np

from tilewright.cost_model import gpu
from tilewright.cost_model.gpu import GpuHardware, Mappings
from tilewright.cost_model.loop_nest import Features
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.schedule import Schedule, scheduled_func, without_proofs
from tilewright.programs import ir
from tilewright.programs.dtypes import Array
from tilewright.programs.program import Program
from tilewright.targets.spirv.profile import Profile
from tilewright.targets.spirv.target import VulkanTarget

from ..rules import TargetRules
from ..staged_space import StagedSpace
from ..stages import Stage, fuse_all, try_steps
from ..structures import Structure, distinct_structures, inlined_schedules, structure_of
from .building import add_local_accumulator, bind_workgroups, build_stage
from .mapping import StageMapper

_FEW_OUTPUTS = 4096
_LONG_REDUCTION = 1024
_THREADS_FOR_OTHER_NESTS = 64


def _term_count(stage: Stage) -> int:
    return math.prod(stage.extents[stage.spatial_count :])


def _split_reduction(sch: Schedule, stage: Stage) -> None:
    whole = fuse_all(sch, sch.get_loops(stage.block)[stage.spatial_count :])
    sch.rfactor(sch.split(whole, [None, math.isqrt(_term_count(stage)) // 8 * 32])[0], 0)


def _with_reductions_split(unfused: Structure) -> Schedule:
    """Splits each long reduction that has few outputs, so that more workgroups can share it."""
    sch = unfused.schedule
    for stage in unfused.stages:
        has_few_outputs = math.prod(stage.extents[: stage.spatial_count]) <= _FEW_OUTPUTS
        if stage.commutes and has_few_outputs and _term_count(stage) >= _LONG_REDUCTION:
            sch = try_steps(sch, _split_reduction, stage) or sch
    return sch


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
        if stage.commutes and not stage.epilogue and 0 < stage.spatial_count < len(stage.extents):
            sch = try_steps(sch, add_local_accumulator, stage) or sch
    for block in structure.other_nests:
        sch = try_steps(sch, _bind_outermost, block, profile) or sch
    return replace(structure, schedule=sch)


def _gpu_structures(program: Program) -> Iterator[Structure]:
    cheap_inlined, all_inlined = inlined_schedules(program)
    yield structure_of("fused", cheap_inlined, fuses=True)
    if all_inlined is not None:
        yield structure_of("inlined", all_inlined, fuses=True)
        unfused = structure_of("unfused", cheap_inlined, fuses=False)
        yield unfused
        if (split := _with_reductions_split(unfused)) is not unfused.schedule:
            yield structure_of("split", split, fuses=True)


class GpuSpace(StagedSpace[StageMapper]):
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
        structures = distinct_structures(_gpu_structures(program))
        fitting = [s for s in structures if self._fits_buffer_limit(s)] or structures
        super().__init__([_prepared(s, self._profile) for s in fitting])

    def _fits_buffer_limit(self, structure: Structure) -> bool:
        """Whether no nest binds more buffers than the device allows."""
        cursors = {
            cursor.name: cursor for cursor in leaf_blocks(scheduled_func(structure.schedule))
        }
        for stage in structure.stages:
            nodes = [cursors[name].node for name in (stage.block, stage.epilogue) if name]
            count = len(set(map(ir.buffer_of, ir.accesses(nodes)))) - bool(stage.epilogue)
            if count > self._profile.limits["storage_buffers"]:
                return False
        return True

    def _rules_for(self, stage: Stage, prefix: str) -> StageMapper:
        return StageMapper(stage, self._profile, prefix)

    def _mappings(self, number: int, vectors: Array) -> list[tuple[StageMapper, Mappings]]:
        return [
            (mapper, mapper.mappings(self._knob_reader(number, vectors, mapper.stage.block)))
            for mapper in self._rules[number]
        ]

    def _key_columns(self, number: int, vectors: Array) -> list[Array]:
        return [column for _, m in self._mappings(number, vectors) for column in astuple(m)]

    def _describe_stages(self, number: int, vectors: Array) -> tuple[list[Features], Array]:
        described, estimate = [], np.ones(len(vectors))
        for mapper, mappings in self._mappings(number, vectors):
            described.append(gpu.describe(mapper.stage, mappings, self._gpu))
            estimate += gpu.cycles(mapper.stage, described[-1], self._gpu)
        return described, estimate

    def build(self, vector: Array) -> Schedule:
        sch = without_proofs(self._structures[vector[0]].schedule)
        for mapper, mappings in self._mappings(int(vector[0]), vector[None]):
            build_stage(sch, mapper, mappings, self._profile)
        return sch


RULES = TargetRules(GpuSpace)
