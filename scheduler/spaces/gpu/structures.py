"""The structures of the Vulkan space: a rewritten program, and the stages that share a dispatch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.program import Program
from tilewright.targets.spirv.profile import Profile

from ..nests import nests_of, try_steps
from ..rewrites.factored_sums import factor_sums
from ..rewrites.inlining import inline_producers
from ..rewrites.merged_axes import merge_short_axes
from ..rewrites.plain_loops import recover_nests
from ..rewrites.quotient_axes import split_quotient_axes
from ..rewrites.softmax_tiles import keep_running_sums, split_softmax_rows
from ..rewrites.split_reductions import LongReduction, split_reductions
from ..structures import Rewrite, Structure, structures_of
from .building import add_local_accumulator
from .loops import bind_workgroups
from .row_groups import RowGroup, groupings_of

_THREADS_FOR_OTHER_NESTS = 64
_APART = {"unfused", "stored", "merged axes", "split"}
"""These labels stand for more stages or more workgroups, which sharing a dispatch would undo."""
_Grouping = tuple[str, Sequence[RowGroup]]


def _parts_for(reduction: LongReduction) -> int:
    """Returns among how many workgroups a long reduction is split."""
    return -(-reduction.terms // (math.isqrt(reduction.terms) // 8 * 32))


def _default_of(rewrite: Rewrite) -> Rewrite:
    return lambda sch: islice(rewrite(sch), 1)


def _bind_outermost(sch: Schedule, block: str, profile: Profile) -> None:
    for loop in sch.get_loops(block)[:1]:
        sch.copy().parallel(loop)  # This raises if the iterations depend on one another.
        groups, threads = sch.split(loop, [None, _THREADS_FOR_OTHER_NESTS])
        sch.bind(threads, "threadIdx.x")
        bind_workgroups(sch, [groups], profile)


def _prepared(structure: Structure, profile: Profile) -> Schedule:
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
    return sch


def _groupings(structure: Structure) -> list[_Grouping]:
    others = (n for n in nests_of(structure.schedule) if n[0].name in structure.other_nests)
    used = ir.accesses([block.node for nest in others for block in nest])
    return list(groupings_of(structure.stages, {str(ir.buffer_of(x).name) for x in used}))


def _rewritten(
    program: Program, allows_algebra: bool
) -> Iterator[tuple[Structure, list[_Grouping]]]:
    """Yields each structure with the groupings of its stages that are worth a search."""

    def after(*rewrites: Rewrite) -> list[Structure]:
        return structures_of(program, [recover_nests, *rewrites], has_inner_stages=False)

    axes = split_quotient_axes, merge_short_axes, split_reductions(_parts_for)
    for structure in after(*[factor_sums] * allows_algebra, inline_producers, *axes):
        is_apart = not _APART.isdisjoint(structure.name.split(", "))
        yield structure, [("", ()), *([] if is_apart else _groupings(structure))]
    if allows_algebra:
        # The final division must not be fused into the loop over tiles.
        for structure in after(keep_running_sums, _default_of(inline_producers))[-1:]:
            yield structure, _groupings(structure)[:1]
        for structure in after(split_softmax_rows, _default_of(inline_producers))[:1]:
            yield structure, _groupings(structure)[-1:]


def grouped_structures(
    program: Program, profile: Profile, allows_algebra: bool
) -> Iterator[tuple[Structure, Sequence[RowGroup]]]:
    for structure, groupings in _rewritten(program, allows_algebra):
        sch = _prepared(structure, profile) if groupings else structure.schedule
        for label, groups in groupings:
            name = ", ".join(filter(None, [structure.name, label]))
            yield replace(structure, name=name, schedule=sch), groups
