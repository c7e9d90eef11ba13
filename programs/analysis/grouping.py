"""Where to cut a program into groups: runs of consecutive nests that may gain from sharing loops.

Each decision looks only at nearby nests, so repeated layers are cut alike and give equal groups.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .. import ir
from ..dtypes import numpy_type
from ..ir import Buffer, Func, SBlock, Stmt
from .outlining import top_level_nests

MAX_BLOCKS_IN_A_GROUP = 16
"""A single nest with more blocks than this is still one group."""
_MAX_CONTRACTIONS_IN_A_GROUP = 2
_SYMBOLIC_LENGTH = 256
"""Stands for a symbolic dimension, so that the cuts do not depend on the range of sizes."""


def _bytes(buffer: Buffer) -> int:
    sizes = list(map(ir.constant_int, buffer.shape))
    # Before another symbolic dimension, the first is a batch, which is often of one.
    if len(sizes) > 2 and sizes[0] is None and None in sizes[1:]:
        sizes[0] = 1
    elements = math.prod(_SYMBOLIC_LENGTH if n is None else n or 1 for n in sizes)
    return elements * numpy_type(ir.dtype_of(buffer)).itemsize


@dataclass(frozen=True)
class _NestSummary:
    blocks: int
    reads: set[Buffer]
    writes: set[Buffer]
    reduces: bool
    reread_bytes: int | None
    """For a contraction, the bytes that it reads again for each row. None for any other nest."""


def _reread_bytes(block: SBlock) -> int | None:
    """Returns None unless a block reuses some operand of its reduction, as a product does."""
    moving = [axis for axis in block.iter_vars if ir.constant_int(axis.dom.extent) != 1]
    spatial = [axis.var for axis in moving if axis.iter_type != ir.REDUCE]
    reducing = {axis.var for axis in moving if axis.iter_type == ir.REDUCE}
    reads = [(region.source, ir.variables(region.region)) for region in block.reads]
    if not any(used & reducing and not used.issuperset(spatial) for _, used in reads):
        return None
    return sum(
        _bytes(buffer) for buffer, used in reads if used & reducing and spatial[0] not in used
    )


def _summary(nest: Stmt) -> _NestSummary:
    blocks = [realize.block for realize in ir.collect(nest, ir.BlockRealize)]
    reductions = [b for b in blocks if any(axis.iter_type == ir.REDUCE for axis in b.iter_vars)]
    rereads = [size for size in map(_reread_bytes, reductions) if size is not None]
    return _NestSummary(
        max(len(blocks), 1),
        {region.source for block in blocks for region in block.reads},
        {region.source for block in blocks for region in block.writes},
        bool(reductions),
        max(rereads, default=None),
    )


def _may_share_rows(group: Sequence[_NestSummary], reduction: _NestSummary) -> bool:
    """Whether a reduction may gain from running in one loop over rows with a group.

    That keeps the buffer between them in cache, but a contraction then reads its weights again for
    each block of rows.
    """
    contractions = [nest for nest in (*group, reduction) if nest.reread_bytes is not None]
    touched = {buffer for nest in group for buffer in nest.reads | nest.writes}
    if not contractions:
        return not touched.isdisjoint(reduction.reads)
    written = {buffer for nest in group for buffer in nest.writes}
    passed = max(map(_bytes, reduction.reads & written), default=0)
    if not passed or len(contractions) > _MAX_CONTRACTIONS_IN_A_GROUP:
        return False
    reread = max(nest.reread_bytes or 0 for nest in contractions)
    if reread and len(contractions) > 1 and reduction.reread_bytes is not None:
        # Two products are slower to search together, so what passes must be the largest by far.
        ends = contractions[0].reads - written | reduction.writes
        reread = max(reread, *map(_bytes, ends))
    return passed >= 2 * reread


def _cheapest_cut(
    nests: Sequence[_NestSummary], earliest: int, latest: int, last_read: dict[Buffer, int]
) -> int:
    """Returns the cut in a range that the fewest bytes cross. A tie goes to the latest.

    So an epilogue stays with its producer, and padding or a widening cast with its consumer. What
    the nests on both sides of a cut read counts too, so a norm's last step stays with its sums.
    """

    def crossing(cut: int) -> int:
        before = nests[max(earliest - 1, 0) : cut]
        written = {buffer for nest in before for buffer in nest.writes}
        passed = [buffer for buffer in written if last_read.get(buffer, -1) >= cut]
        reread = {buffer for nest in before for buffer in nest.reads - nest.writes}
        reread &= {buffer for nest in nests[cut:latest] for buffer in nest.reads}
        return sum(map(_bytes, (*passed, *reread)))

    return min(range(latest, earliest - 1, -1), key=crossing)


def group_starts(func: Func) -> list[int]:
    """Returns the number of the first top-level nest of each group."""
    return starts_among(top_level_nests(func))


def starts_among(stmts: Sequence[Stmt]) -> list[int]:
    nests, starts = list(map(_summary, stmts)), [0]
    last_read = {buffer: n for n, nest in enumerate(nests) for buffer in nest.reads}
    for n, nest in enumerate(nests):
        while group := nests[starts[-1] : n]:
            reductions = [starts[-1] + k for k, member in enumerate(group) if member.reduces]
            if nest.reduces and reductions and not _may_share_rows(group, nest):
                earliest = reductions[-1] + 1
            elif sum(member.blocks for member in group) + nest.blocks > MAX_BLOCKS_IN_A_GROUP:
                earliest = starts[-1] + (len(group) + 1) // 2
            else:
                break
            starts.append(_cheapest_cut(nests, earliest, n, last_read))
    return starts
