"""Turns one stage's mapping onto threads into schedule steps.

Every ``Mappings`` here has a single row.
"""

from collections.abc import Sequence

from tilewright.cost_model.gpu.mappings import ACROSS_THREADS, IN_DOTS, VECTOR, Mappings
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir

from ..nests import cursor_on
from ..stages import Stage
from .loops import bind_threads, existing, hoist_init, split_by
from .row_groups import Cut
from .staging import add_copies, fill_together

_MAX_VECTORIZED = 16


def add_local_accumulator(sch: Schedule, stage: Stage) -> None:
    """Gives a reduction a local accumulator, which is written back when the reduction ends."""
    last = sch.get_loops(stage.block)[stage.spatial_count - 1]
    cursor = cursor_on(sch, stage.block)
    if cursor.block.init is None:
        fill, write_back = sch.cache_inplace(stage.block, stage.buffers[-1], "local")
        sch.compute_at(fill, last)
    elif ir.collect(cursor.stores[0].indices, ir.DIVISIONS):
        # Indexed by the quotients of a merged axis, a thread's part would not shrink to its tile.
        kinds = [axis.iter_type for axis in cursor.block.iter_vars]
        write_back = sch.reindex_cache_write(
            stage.block,
            0,
            "local",
            lambda *axes: [x for x, k in zip(axes, kinds, strict=True) if k == ir.SPATIAL],
        )
    else:
        write_back = sch.cache_write(stage.block, 0, "local")
    sch.reverse_compute_at(write_back, last)


def _unroll(sch: Schedule, loop: Loop | None, extent: int, in_vectors: bool = True) -> None:
    """A vectorized loop is unrolled too, and its neighbouring loads and stores are joined."""
    is_whole = in_vectors and extent % VECTOR == 0 and extent <= _MAX_VECTORIZED
    for own in existing(loop):
        (sch.vectorize if is_whole else sch.unroll)(own)


def map_to_threads(
    sch: Schedule, stage: Stage, m: Mappings, cuts: Sequence[Cut] | None = None
) -> list[Loop]:
    """Tiles a stage over the threads of a workgroup, and returns its outermost loops.

    Those are the loops that ``cuts`` make, to be shared with other stages. With no cuts, they are
    all the spatial loops that are left, for workgroups.
    """
    block, copies = sch.get_block(stage.block), add_copies(sch, stage, m)
    mode, x_axis, y_axis = int(m.mode[0]), int(m.x_axis[0]), int(m.y_axis[0])
    width, rows, lanes = int(m.width_x[0]), int(m.rows[0]), int(m.lanes_x[0])
    threads = [int(m.threads_x[0]) // lanes, int(m.threads_y[0]), lanes]
    # The None at the end is what an axis of -1 selects.
    loops: list[Loop | None] = [*sch.get_loops(block), None]
    loops[y_axis], y, row = split_by(sch, loops[y_axis], [threads[1], rows])
    shared = []
    for axis, length in cuts or ():
        outer, loops[axis] = split_by(sch, loops[axis], [length])
        shared.append(outer)
    factors = [m.columns[0] // width, threads[0], lanes, width]
    x0, vector, z, x, lane = split_by(sch, loops[x_axis], factors)
    spatial = [o for n, o in enumerate(loops[: stage.spatial_count]) if n not in (x_axis, y_axis)]
    outermost = existing(*shared, *spatial, loops[y_axis])
    terms = loops[stage.spatial_count : -1]
    # The kinds are set before reordering, so that an epilogue's copies of these loops inherit them.
    _unroll(sch, row, rows, in_vectors=bool(copies) and mode != IN_DOTS)
    _unroll(sch, vector, 0, in_vectors=False)
    _unroll(sch, lane, width)
    if mode == ACROSS_THREADS:
        before, after = loops[stage.spatial_count : x_axis], loops[x_axis + 1 : -1]
        sch.reorder(*existing(*outermost, y, *before, x0, vector, x, *after, row, lane))
        for loop, extent in zip(after, stage.extents[x_axis + 1 :], strict=True):
            _unroll(sch, loop, extent)
        bind_threads(sch, x, y)
        return outermost if cuts is None else existing(*shared)
    word, unroll = VECTOR if mode == IN_DOTS else 1, int(m.unroll[0])
    slices, middle, unrolled, in_word = split_by(
        sch, terms.pop() if terms else None, [m.depth[0] // unroll, unroll // word, word]
    )
    reduction = existing(*terms, slices, middle, unrolled)
    sch.reorder(*existing(*outermost, x0, z, y, x, *reduction, row, vector, lane, in_word))
    if reduction and stage.is_one_update:
        hoist_init(sch, block, reduction[0])
    bind_threads(sch, x, y, z)
    _unroll(sch, unrolled, unroll, in_vectors=word == 1)
    _unroll(sch, in_word, word)
    for loop in existing(slices):
        fill_together(sch, copies, loop, threads, m)
    return existing(*outermost, x0) if cuts is None else existing(*shared)
