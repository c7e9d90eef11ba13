"""The built-in CPU space: a structure from the rewrites, and then the rules for each stage."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from tilewright.cost_model.cpu import analytic, features
from tilewright.cost_model.cpu.hardware import CpuHardware
from tilewright.cost_model.cpu.pretrained import PretrainedModel, StageFeatures
from tilewright.cost_model.cpu.tilings import NO_HOST, Tilings
from tilewright.cost_model.loop_nest import Features
from tilewright.primitives.schedule import Schedule, without_proofs
from tilewright.programs import ir
from tilewright.programs.dtypes import Array
from tilewright.programs.program import Program
from tilewright.targets.cpu.passes.loop_fitting import lanes_for
from tilewright.targets.cpu.target import CpuTarget

from ..base import Knob
from ..descent import StageTimes
from ..nests import nests_of
from ..rewrites.factored_sums import factor_sums
from ..rewrites.inlining import inline_producers
from ..rewrites.merged_axes import merge_short_axes
from ..rewrites.outer_loops import parallelize_outer_loops, vectorize_outer_loops
from ..rewrites.periodic_masks import skip_periodic_masks
from ..rewrites.plain_loops import recover_nests
from ..rewrites.quotient_axes import split_quotient_axes
from ..rewrites.running_softmax import run_softmax_in_tiles
from ..rewrites.split_reductions import LongReduction, split_reductions
from ..rewrites.triangular_loops import widen_triangular_loops
from ..rewrites.winograd_tiles import transform_convolutions
from ..staged_space import DescribedStages, StagedSpace
from ..structures import Rewrite, Structure, structures_of
from ..target_rules import TargetRules
from .model_files import current_model
from .regions import GuestRegions
from .rules.base import Context, Rule, TiledNest
from .rules.cache_blocks import CacheBlocksRule
from .rules.instructions import InstructionsRule
from .rules.loop_order import LoopOrderRule
from .rules.packing import PackingRule, constant_layouts
from .rules.placement import ATTACHED, AttachmentRule, PlacementRule
from .rules.register_tile import RegisterTileRule
from .rules.skipping import BalanceRule, SkippingRule, masks_of
from .rules.threads import ThreadsRule

_OUTPUTS_FOR_A_THREAD = 16
_DECIDING: Sequence[Sequence[type[Rule]]] = (
    (InstructionsRule, RegisterTileRule, AttachmentRule),
    (PlacementRule, CacheBlocksRule, ThreadsRule, LoopOrderRule, PackingRule),
    (SkippingRule, BalanceRule),
)
"""The rules, in rounds. A round goes from the last stage to the first, so hosts come first."""
_BUILDING: Sequence[Sequence[type[Rule]]] = (
    (LoopOrderRule,),
    (PlacementRule,),
    (LoopOrderRule,),
    (PackingRule, RegisterTileRule),
    (BalanceRule, ThreadsRule),
    (SkippingRule,),
)
"""The same for their steps. Hosts are split before their guests come, and guests after that."""


def _parts_for(threads: int, reduction: LongReduction) -> int:
    """Splits a reduction whose outputs are too few to share, or would cut up its operand's rows."""
    is_shareable = reduction.is_contiguous and reduction.outputs >= _OUTPUTS_FOR_A_THREAD * threads
    return 1 if is_shareable else threads


def _rewrites(cpu: CpuHardware, allows_algebra: bool) -> list[Rewrite]:
    threads = cpu.threads
    algebra = [run_softmax_in_tiles(cpu.caches[1], threads), factor_sums]
    algebra += [skip_periodic_masks, transform_convolutions]
    return [
        recover_nests,
        widen_triangular_loops,
        *(algebra if allows_algebra else ()),
        inline_producers,
        split_quotient_axes,
        merge_short_axes,
        split_reductions(partial(_parts_for, threads)),
        parallelize_outer_loops(threads),
        vectorize_outer_loops,
    ]


def _key_columns(stages: Sequence[Tilings]) -> list[Array]:
    columns = []
    for t in stages:
        # A loop of one iteration is never created, so its position must not matter.
        sizes = t.sizes.reshape(len(t.host), -1)
        positions = np.where(sizes > 1, t.positions.reshape(sizes.shape), -1)
        order = np.argsort(positions, axis=1, kind="stable")
        columns += [sizes, order, t.vector_axis, t.packing, t.is_parallel, t.host]
    return columns


class CpuSpace(StagedSpace):
    """The CPU schedules of a program.

    If ``model_source`` returns None, its estimates are purely analytic.
    """

    name = "cpu"
    _TRENDS = features.TRENDS
    _FAMILY_FEATURES = ("tile_rows", "tile_vectors", "lanes_hold_terms", "result_moves")

    def __init__(
        self,
        program: Program,
        target: CpuTarget,
        *,
        model_source: Callable[[], PretrainedModel | None] = current_model,
    ) -> None:
        self._model = model_source()
        caches, self._isa = target.host.caches, target.instructions
        self._cpu = CpuHardware(target.registers, target.vector_bytes, caches, target.threads)
        self._arguments = {argument.name for argument in program.arguments}
        self._allows_algebra = target.allows_algebra
        rewrites = _rewrites(self._cpu, target.allows_algebra)
        structures = structures_of(program, rewrites, has_inner_stages=True)
        self._rules = list(map(self._rules_of, structures))
        """By structure, by stage and by class."""
        super().__init__(structures)

    def _rules_of(self, structure: Structure) -> list[dict[type[Rule], Rule]]:
        width = self._cpu.vector_bytes
        stages = [replace(stage, lanes=lanes_for(stage.body, width)) for stage in structure.stages]
        others = (n for n in nests_of(structure.schedule) if n[0].name in structure.other_nests)
        used = ir.accesses([block.node for nest in others for block in nest])
        opaque = {str(ir.buffer_of(access).name) for access in used}
        regions = GuestRegions(stages, self._arguments, opaque)
        masks = masks_of(structure) if self._allows_algebra else {}
        context = Context(self._cpu, self._isa, stages, regions, masks)
        kinds = [kind for kinds in _DECIDING for kind in kinds]
        return [{kind: kind(context, n) for kind in kinds} for n in range(len(stages))]

    def at(self, sizes: Mapping[str, int]) -> Self:
        other = super().at(sizes)
        other._rules = list(map(other._rules_of, other._structures))
        return other

    def _stage_knobs(self, number: int, stage: int) -> Sequence[Knob]:
        return [knob for rule in self._rules[number][stage].values() for knob in rule.knobs()]

    def _in_turn(self, number: int, rounds: Sequence[Sequence[type[Rule]]]) -> Iterator[Rule]:
        stages = self._rules[number][::-1]
        return (rules[kind] for kinds in rounds for rules in stages for kind in kinds)

    def _tilings(self, number: int, vectors: Array) -> list[Tilings]:
        """Returns the tilings of each stage of a structure in the given candidates."""
        stages = [self._sized(rules[PlacementRule].stage) for rules in self._rules[number]]
        tilings = [Tilings.untiled(stage, len(vectors)) for stage in stages]
        knobs = [self._knob_reader(number, vectors, stage.block) for stage in stages]
        for rule in self._in_turn(number, _DECIDING):
            rule.decide(knobs[rule.number], tilings[rule.number], tilings)
        return tilings

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        # A stage joins a host only if its readers do, which independent draws would rarely give.
        vectors, columns = super().sample(rng, count), enumerate(self.knobs)
        attachments = [column for column, knob in columns if knob.name.endswith(ATTACHED)]
        vectors[:, attachments] |= rng.random((count, 1)) < 0.5
        return vectors

    def _features(self, tilings: list[Tilings]) -> list[Features]:
        return features.describe(tilings, self._cpu, self._arguments) if tilings else []

    def described_stages(self, vectors: Array) -> list[tuple[Features, Array]]:
        """Returns the features of each stage that occurs, with the indices of its candidates."""
        return [
            (stage, rows)
            for number, rows in self._by_structure(vectors)
            for stage in self._features(self._tilings(number, vectors[rows]))
        ]

    def _describe_stages(self, number: int, vectors: Array) -> DescribedStages:
        tilings, cycles, inputs = self._tilings(number, vectors), np.zeros(0), Features()
        if described := self._features(tilings):
            # All the stages go in one call, because each call has a high fixed cost.
            stages = StageFeatures.of(described, [np.arange(len(vectors))] * len(described))
            cycles = stages.cycles if self._model is None else self._model.corrected_cycles(stages)
            cycles = cycles + np.concatenate(list(map(analytic.cold_cycles, described)))
            inputs = stages.features
        hosts = np.array([np.where(t.host == NO_HOST, n, t.host) for n, t in enumerate(tilings)])
        shape = len(tilings), len(vectors)
        columns = {name: column.reshape(shape) for name, column in inputs.items()}
        return DescribedStages(
            [{name: column[n] for name, column in columns.items()} for n in range(len(tilings))],
            StageTimes(cycles.reshape(shape), hosts.reshape(shape)),
            partial(_key_columns, tilings),
        )

    def constant_layouts(self, vectors: Array) -> list[Hashable]:
        found: list[Hashable] = [()] * len(vectors)
        for number, rows in self._by_structure(vectors):
            stages = self._describing_at(None)._tilings(number, vectors[rows])
            for n, row in enumerate(rows):
                found[row] = tuple(x for tilings in stages for x in constant_layouts(tilings, n))
        return found

    def build(self, vector: Array) -> Schedule:
        number, nests = int(vector[0]), []
        sch = without_proofs(self._structures[number].schedule)
        # At the nominal sizes, a symbolic axis keeps a loop over its tiles.
        nominal = self._describing_at(None)._tilings(number, vector[None])
        for rules, tilings in zip(self._rules[number], nominal, strict=True):
            stage = rules[PlacementRule].stage
            loops = sch.get_loops(stage.block) if stage.extents else []
            depth = len(loops) - len(stage.extents)
            nests.append(
                TiledNest(stage, tilings, loops[depth:], loops[depth - 1] if depth else None)
            )
        for rule in self._in_turn(number, _BUILDING):
            rule.apply(sch, nests[rule.number], nests)
        return sch


RULES = TargetRules(CpuSpace)
