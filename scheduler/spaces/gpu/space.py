"""The built-in Vulkan space: a structure, then a mapping for each of its stages."""

import math
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial

import numpy as np

from tilewright.cost_model import gpu
from tilewright.cost_model.cpu.features import Features
from tilewright.cost_model.gpu import Gpu, Mappings
from tilewright.cost_model.loop_nest import Array
from tilewright.primitives.core.cursor import leaf_blocks
from tilewright.primitives.schedule import Schedule, function_of, unproved
from tilewright.programs import ir
from tilewright.programs.program import Program
from tilewright.targets.spirv.target import VulkanTarget

from ..staged_space import StagedSpace
from ..stages import Stage, attempt
from ..structures import Structure, distinct, inlinings, structure_of
from .building import bind_groups, build_stage, hold_locally, matrix_for
from .mapping import StageMapper

_FEW_OUTPUTS = 4096
_LONG_REDUCTION = 1024
_THREADS_OF_OTHER_NESTS = 64


def _steps(stage: Stage) -> int:
    return math.prod(stage.extents[stage.independent :])


def _factor(stage: Stage, sch: Schedule) -> None:
    steps = sch.get_loops(stage.block)[stage.independent :]
    whole = sch.fuse(*steps) if len(steps) > 1 else steps[0]
    sch.rfactor(sch.split(whole, [None, math.isqrt(_steps(stage)) // 8 * 32])[0], 0)


def _with_reductions_split(plain: Structure) -> Schedule:
    """Where a long reduction has few results, give its parts to workgroups of their own."""
    sch = plain.schedule
    for stage in plain.stages:
        has_few = math.prod(stage.extents[: stage.independent]) <= _FEW_OUTPUTS
        if stage.commutes and has_few and _steps(stage) >= _LONG_REDUCTION:
            sch = attempt(sch, partial(_factor, stage)) or sch
    return sch


def _with_accumulators(structure: Structure) -> Structure:
    sch = structure.schedule
    for stage in structure.stages:
        if stage.commutes and not stage.epilogue and 0 < stage.independent < len(stage.extents):
            sch = attempt(sch, partial(hold_locally, stage)) or sch
    return replace(structure, schedule=sch)


def _structures(program: Program) -> Iterator[Structure]:
    lean, eager = inlinings(program)
    yield structure_of("fused", lean, fuses=True)
    if eager is not None:
        yield structure_of("inlined", eager, fuses=True)
        plain = structure_of("unfused", lean, fuses=False)
        yield plain
        if (split := _with_reductions_split(plain)) is not plain.schedule:
            yield structure_of("split", split, fuses=True)


class GpuSpace(StagedSpace[StageMapper]):
    name = "vulkan"
    _TRENDS = gpu.TRENDS
    _FAMILY = ("mode", "rows", "columns")

    def __init__(self, program: Program, target: VulkanTarget) -> None:
        self._profile, timed = target.profile, target.timed_profile
        self._gpu = Gpu(
            timed.kind == "cpu",
            timed.subgroup_size,
            self._profile.limits["shared_bytes"],
            target.cores,
        )
        structures = distinct(_structures(program))
        fitting = [s for s in structures if self._fits(s)] or structures
        super().__init__([self._with_others_bound(_with_accumulators(s)) for s in fitting])

    def _fits(self, structure: Structure) -> bool:
        """Whether no nest binds more buffers than the device allows."""
        sites = {site.name: site for site in leaf_blocks(function_of(structure.schedule))}
        for stage in structure.stages:
            nodes = [sites[name].node for name in (stage.block, stage.epilogue) if name]
            count = len(set(map(ir.buffer_of, ir.accesses(nodes)))) - bool(stage.epilogue)
            if count > self._profile.limits["storage_buffers"]:
                return False
        return True

    def _with_others_bound(self, structure: Structure) -> Structure:
        """A nest that cannot be tiled gets threads on its outermost loop, where that is legal."""
        sch = structure.schedule

        def spread(block: str, sch: Schedule) -> None:
            for loop in sch.get_loops(block)[:1]:
                sch.copy().parallel(loop)
                groups, threads = sch.split(loop, [None, _THREADS_OF_OTHER_NESTS])
                sch.bind(threads, "threadIdx.x")
                bind_groups(sch, [groups], self._profile)

        for block in structure.others:
            sch = attempt(sch, partial(spread, block)) or sch
        return replace(structure, schedule=sch)

    def _rules_for(self, structure: Structure, stage: Stage, prefix: str) -> StageMapper:
        return StageMapper(
            stage, self._profile, prefix, matrix_for(structure.schedule, stage, self._profile)
        )

    def _mappings(self, number: int, vectors: Array) -> list[tuple[StageMapper, Mappings]]:
        value = self._values(number, vectors)
        return [(mapper, mapper.mappings(value, len(vectors))) for mapper in self._rules[number]]

    def _identity(self, number: int, vectors: Array) -> list[Array]:
        return [column for _, m in self._mappings(number, vectors) for column in astuple(m)]

    def _described(self, number: int, vectors: Array) -> tuple[list[Features], Array]:
        described, estimate = [], np.ones(len(vectors))
        for mapper, mappings in self._mappings(number, vectors):
            described.append(gpu.describe(mapper.nest, mappings, self._gpu))
            estimate += gpu.cycles(mapper.nest, described[-1], self._gpu)
        return described, estimate

    def build(self, vector: Array) -> Schedule:
        sch = unproved(self._structures[vector[0]].schedule)
        for mapper, mappings in self._mappings(int(vector[0]), vector[None]):
            build_stage(sch, mapper, mappings, self._profile)
        return sch
