"""Turning one candidate's mappings into schedule steps."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.gpu import MATRICES, THREADS, Mappings
from tilewright.primitives.core.cursor import Cursor, find_block
from tilewright.primitives.core.handles import Block, Loop
from tilewright.primitives.schedule import Schedule, function_of
from tilewright.programs import ir
from tilewright.targets.spirv.codegen.cooperative_matrices import factors_of
from tilewright.targets.spirv.codegen.memory import LANES
from tilewright.targets.spirv.passes.storage_classes import DOUBLE_BUFFER
from tilewright.targets.spirv.profile import Profile
from tilewright.targets.spirv.shader import MATRIX

from ..stages import Stage
from .mapping import StageMapper

_MOST_UNROLLED_COPIES = 8


def site_of(sch: Schedule, block: str) -> Cursor:
    site = find_block(function_of(sch), block)
    assert site is not None
    return site


def _extent(sch: Schedule, loop: Loop) -> int:
    return int(sch.get(loop).extent)


def _split(sch: Schedule, loop: Loop | None, factors: Sequence[int]) -> list[Loop | None]:
    """An outer loop, and one for each factor. A factor of 1 gets None."""
    kept = [int(factor) for factor in factors if factor > 1]
    if loop is None or not kept:
        return [loop, *[None] * len(factors)]
    made = iter(sch.split(loop, [None, *kept]))
    return [next(made), *(next(made) if factor > 1 else None for factor in factors)]


def _present(*loops: Loop | None) -> list[Loop]:
    return [loop for loop in loops if loop is not None]


def _fused(sch: Schedule, loops: Sequence[Loop]) -> Loop:
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def bind_groups(sch: Schedule, loops: list[Loop], profile: Profile) -> None:
    if len(loops) > 3:
        loops = [sch.fuse(*loops[:-2]), *loops[-2:]]
    limits = [profile.limits[f"groups_{axis}"] for axis in "xyz"]
    if any(
        _extent(sch, loop) > limit for loop, limit in zip(reversed(loops), limits, strict=False)
    ):
        whole = _fused(sch, loops)
        loops = sch.split(whole, [-(-_extent(sch, whole) // limits[0]), None])
    for loop, axis in zip(reversed(loops), "xyz", strict=False):
        sch.bind(loop, f"blockIdx.{axis}")


def hold_locally(stage: Stage, sch: Schedule) -> None:
    """Give a reduction an accumulator of its own, which is written back when it ends."""
    site = site_of(sch, stage.block)
    last = sch.get_loops(stage.block)[stage.independent - 1]
    if site.block.init is None:
        fill, flush = sch.cache_inplace(stage.block, str(site.written[0].name), "local")
        sch.compute_at(fill, last)
    else:
        flush = sch.cache_write(stage.block, 0, "local")
    sch.reverse_compute_at(flush, last)


def _start_before(sch: Schedule, block: Block, loop: Loop) -> None:
    if sch.get(block).init is not None:
        sch.decompose_reduction(block, loop)


def _cache(sch: Schedule, stage: Stage, operand: int, tiled: Sequence[int]) -> Block:
    """A copy of an operand in shared memory, in which the tiled axes come last."""
    site, uses = site_of(sch, stage.block), stage.operands[operand].uses
    values = list(site.node.iter_values)
    axes = sorted(
        np.flatnonzero(uses).tolist(), key=lambda axis: (axis in tiled, axis == tiled[-1])
    )
    places = [
        next(n for n, v in enumerate(values) if v.same_as(site.loops[a].loop_var)) for a in axes
    ]
    read = str(stage.sources[operand])
    return sch.reindex_cache_read(stage.block, read, "shared", lambda *at: [at[n] for n in places])


def _fetch_together(sch: Schedule, copy: Block, at: Loop, is_deep: bool, m: Mappings) -> None:
    sch.compute_at(copy, at)
    loops = sch.get_loops(copy)
    loops = loops[next(n for n, o in enumerate(loops) if sch.get(o).same_as(sch.get(at))) + 1 :]
    if not loops:
        return
    if is_deep and len(loops) > 1:
        loops = [*loops[1:], loops[0]]
        sch.reorder(*loops)
    threads = int(m.threads_y[0]), int(m.threads_x[0])
    cells = math.prod(_extent(sch, loop) for loop in loops)
    is_wide = _extent(sch, loops[-1]) % LANES == 0 and cells >= LANES * math.prod(threads)
    turns, y, x, lane = _split(sch, _fused(sch, loops), [*threads, LANES if is_wide else 1])
    sch.reorder(*_present(y, x, turns))
    _mark(
        sch, x, y, [turns] * (cells <= _MOST_UNROLLED_COPIES * LANES * math.prod(threads)), [lane]
    )
    if m.is_padded[0] and len(sch.get(copy).writes[0].region) > 1:
        sch.storage_align(copy, 0, -2, 32, LANES)


def _mark(
    sch: Schedule,
    x: Loop | None,
    y: Loop | None,
    unrolled: Sequence[Loop | None],
    vectors: Sequence[Loop | None],
) -> None:
    for loop, axis in ((y, "y"), (x, "x")):
        if loop is not None:
            sch.bind(loop, f"threadIdx.{axis}")
    for loop in _present(*unrolled):
        sch.unroll(loop)
    for loop in _present(*vectors):
        sch.vectorize(loop)


def _on_matrices(sch: Schedule, mapper: StageMapper, m: Mappings, profile: Profile) -> list[Loop]:
    block, (rows, columns, depth) = sch.get_block(mapper.stage.block), mapper.matrix or (1, 1, 1)
    *others, i, j, k = sch.get_loops(block)
    i0, i1, i2 = sch.split(i, [None, int(m.rows[0]) // rows, rows])
    j0, j1, j2 = sch.split(j, [None, int(m.columns[0]) // columns, columns])
    k0, k1 = sch.split(k, [None, depth])
    sch.reorder(i0, j0, k0, i1, j1, i2, j2, k1)
    _start_before(sch, block, k0)
    _mark(sch, None, None, [i1, j1], [])
    sch.annotate(k0, MATRIX, 1)
    for other in sch.get_child_blocks(j0):
        if not sch.get(other).same_as(sch.get(block)):
            cells = sch.fuse(*sch.get_loops(other)[len(others) + 2 :])
            sch.bind(sch.split(cells, [None, profile.subgroup_size])[1], "threadIdx.x")
    return [*others, i0, j0]


def _on_threads(sch: Schedule, mapper: StageMapper, m: Mappings) -> list[Loop]:
    stage, block = mapper.stage, sch.get_block(mapper.stage.block)
    x_axis, y_axis, columns = int(m.x_axis[0]), int(m.y_axis[0]), int(m.columns[0])
    staged = np.flatnonzero(m.staged[0]).tolist()
    copies = [_cache(sch, stage, operand, [y_axis, x_axis]) for operand in staged]
    loops: list[Loop | None] = [*sch.get_loops(block), None]
    others = _present(
        *(o for n, o in enumerate(loops[: stage.independent]) if n not in (x_axis, y_axis))
    )
    width = min(columns, LANES)
    x0, vector, x, lane = _split(sch, loops[x_axis], [columns // width, m.threads_x[0], width])
    y0, y, row = _split(sch, loops[y_axis], [m.threads_y[0], m.rows[0]])
    steps = loops[stage.independent : -1]
    if m.mode[0] == THREADS:
        _mark(sch, None, None, [row], [])
        sch.reorder(*_present(*others, y0, y, *steps[:-1], x0, x, row, lane))
        _mark(sch, x, y, [lane] * (width < LANES), [lane] * (width == LANES))
        return _present(*others, y0)
    unrolled = None
    if steps:
        outer, middle, unrolled = _split(sch, steps[-1], [m.depth[0] // m.unroll[0], m.unroll[0]])
        steps = [*steps[:-1], outer, middle, unrolled]
    # Marked first, so that an epilogue's copies of these loops are marked too.
    _mark(sch, None, None, [row, vector], [lane])
    sch.reorder(*_present(*others, y0, x0, y, x, *steps, row, vector, lane))
    if steps and stage.commutes:
        _start_before(sch, block, _present(*steps)[0])
    is_vector = m.unroll[0] % LANES == 0
    _mark(sch, x, y, [unrolled] * (not is_vector), [unrolled] * bool(is_vector))
    for operand, copy in zip(staged, copies, strict=True):
        _fetch_together(
            sch, copy, _present(steps[-3])[0], stage.operands[operand].strides[-1] == 1, m
        )
    if m.is_doubled[0]:
        sch.annotate(_present(steps[-3])[0], DOUBLE_BUFFER, 1)
    return _present(*others, y0, x0)


def build_stage(sch: Schedule, mapper: StageMapper, m: Mappings, profile: Profile) -> None:
    is_matrix = m.mode[0] == MATRICES
    outer = _on_matrices(sch, mapper, m, profile) if is_matrix else _on_threads(sch, mapper, m)
    bind_groups(sch, outer, profile)


def matrix_for(sch: Schedule, stage: Stage, profile: Profile) -> tuple[int, int, int] | None:
    """The shape of a cooperative matrix product that tiles a stage exactly, if there is one."""
    store = site_of(sch, stage.block).block.body
    if (
        not stage.commutes
        or len(stage.operands) != 3
        or not 2 <= stage.independent == len(stage.extents) - 1
    ):
        return None
    if (factors := factors_of(store)) is None:
        return None
    patterns = sorted(tuple(map(bool, operand.uses[-3:])) for operand in stage.operands[:2])
    for operand in stage.operands[:2]:
        strides = sorted(np.abs(operand.strides[operand.uses]).tolist())
        if (
            operand.strides.min() < 0
            or strides[0] != 1
            or 1 not in operand.strides[-3:]
            or any(s * operand.itemsize % 16 for s in strides[1:])
        ):
            return None
    types = {(ir.dtype_of(x), ir.dtype_of(store.buffer)) for x in factors}
    for m, n, k, *kinds in (
        profile.matrices if patterns == [(False, True, True), (True, False, True)] else ()
    ):
        if types == {tuple(kinds)} and not np.any(np.array(stage.extents[-3:]) % (m, n, k)):
            return m, n, k
    return None
