"""Turns the mappings of one GPU candidate into schedule steps.

Every ``Mappings`` here has a single row. A loop that would have one iteration is not created, and
None stands in its place.
"""

import math
from collections.abc import Sequence

import numpy as np

from tilewright.cost_model.gpu import ACROSS_THREADS, ON_MATRICES, Mappings
from tilewright.cost_model.loop_nest import Operand
from tilewright.primitives.core.handles import Block, Loop
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.size_ranges.extents import nominal_extent
from tilewright.targets.spirv.codegen.memory import LANES
from tilewright.targets.spirv.passes.storage_classes import DOUBLE_BUFFER
from tilewright.targets.spirv.profile import Profile
from tilewright.targets.spirv.shader import COOPERATIVE_MATRIX

from ..nests import cursor_on, fuse_all
from ..stages import Stage
from .mapping import StageMapper

_MAX_UNROLLED_COPIES = 8


def _extent(sch: Schedule, loop: Loop) -> int:
    return nominal_extent(sch.get(loop).extent)


def _split(sch: Schedule, loop: Loop | None, factors: Sequence[int]) -> list[Loop | None]:
    """Returns an outer loop, and then one loop for each factor, or None for a factor of 1."""
    kept = [int(factor) for factor in factors if factor > 1]
    if loop is None or not kept:
        return [loop, *[None] * len(factors)]
    new_loops = iter(sch.split(loop, [None, *kept]))
    return [next(new_loops), *(next(new_loops) if factor > 1 else None for factor in factors)]


def _existing(*loops: Loop | None) -> list[Loop]:
    return [loop for loop in loops if loop is not None]


def bind_workgroups(sch: Schedule, loops: list[Loop], profile: Profile) -> None:
    """Binds loops to ``blockIdx``, fusing and splitting them to fit the device's grid."""
    if any(ir.constant_int(sch.get(loop).extent) is None for loop in loops):
        # Only the outermost of some fused loops may be symbolic. The fourth axis on stays serial.
        ordered = sorted(loops, key=lambda loop: ir.constant_int(sch.get(loop).extent) is not None)
        count = min(sum(ir.constant_int(sch.get(loop).extent) is None for loop in loops), 3)
        bound, rest = ordered[:count], ordered[count:]
        fixed = [loop for loop in rest if ir.constant_int(sch.get(loop).extent) is not None]
        sch.reorder(*bound, *fixed, *(loop for loop in rest if loop not in fixed))
        bound[-1] = fuse_all(sch, [bound[-1], *fixed])
        for loop, axis in zip(reversed(bound), "xyz", strict=False):
            sch.bind(loop, f"blockIdx.{axis}")
        return
    if len(loops) > 3:
        loops = [sch.fuse(*loops[:-2]), *loops[-2:]]
    limits = [profile.limits[f"groups_{axis}"] for axis in "xyz"]
    if any(_extent(sch, o) > limit for o, limit in zip(reversed(loops), limits, strict=False)):
        whole = fuse_all(sch, loops)
        loops = sch.split(whole, [-(-_extent(sch, whole) // limits[0]), None])
    for loop, axis in zip(reversed(loops), "xyz", strict=False):
        sch.bind(loop, f"blockIdx.{axis}")


def add_local_accumulator(sch: Schedule, stage: Stage) -> None:
    """Gives a reduction a local accumulator, which is written back when the reduction ends."""
    last = sch.get_loops(stage.block)[stage.spatial_count - 1]
    if cursor_on(sch, stage.block).block.init is None:
        fill, write_back = sch.cache_inplace(stage.block, stage.buffers[-1], "local")
        sch.compute_at(fill, last)
    else:
        write_back = sch.cache_write(stage.block, 0, "local")
    sch.reverse_compute_at(write_back, last)


def _hoist_init(sch: Schedule, block: Block, loop: Loop) -> None:
    if sch.get(block).init is not None:
        sch.decompose_reduction(block, loop)


def _cache_in_shared(sch: Schedule, stage: Stage, operand: int, tiled: Sequence[int]) -> Block:
    """Adds a copy of an operand in shared memory, laid out with the tiled axes last."""
    cursor, uses = cursor_on(sch, stage.block), stage.operands[operand].uses
    values = list(cursor.node.iter_values)
    axes = sorted(
        np.flatnonzero(uses).tolist(), key=lambda axis: (axis in tiled, axis == tiled[-1])
    )
    positions = [
        next(n for n, v in enumerate(values) if v.same_as(cursor.loops[a].loop_var)) for a in axes
    ]
    return sch.reindex_cache_read(
        stage.block, stage.buffers[operand], "shared", lambda *at: [at[n] for n in positions]
    )


def _fetch_cooperatively(sch: Schedule, copy: Block, at: Loop, read: Operand, m: Mappings) -> None:
    """Moves a copy to shared memory under the loop ``at``, and divides it among the threads."""
    sch.compute_at(copy, at)
    loops = sch.get_loops(copy)
    loops = loops[next(n for n, o in enumerate(loops) if sch.get(o).same_as(sch.get(at))) + 1 :]
    if not loops:
        return
    if read.is_contiguous and len(loops) > 1:
        # The source is contiguous along the reduction, so neighbouring threads should follow that.
        loops = [*loops[1:], loops[0]]
        sch.reorder(*loops)
    threads = int(m.threads_y[0]), int(m.threads_x[0])
    elements = math.prod(_extent(sch, loop) for loop in loops)
    is_wide = _extent(sch, loops[-1]) % LANES == 0 and elements >= LANES * math.prod(threads)
    rounds, y, x, lane = _split(sch, fuse_all(sch, loops), [*threads, LANES if is_wide else 1])
    sch.reorder(*_existing(y, x, rounds))
    is_short = elements <= _MAX_UNROLLED_COPIES * LANES * math.prod(threads)
    _set_kinds(sch, x, y, [rounds] * is_short, [lane])
    if m.is_padded[0] and len(sch.get(copy).writes[0].region) > 1:
        sch.storage_align(copy, 0, -2, 32, LANES)


def _set_kinds(
    sch: Schedule,
    x: Loop | None,
    y: Loop | None,
    unrolled: Sequence[Loop | None],
    vectors: Sequence[Loop | None],
) -> None:
    """Binds ``x`` and ``y`` to ``threadIdx``, and unrolls and vectorizes the listed loops."""
    for loop, axis in ((y, "y"), (x, "x")):
        if loop is not None:
            sch.bind(loop, f"threadIdx.{axis}")
    for loop in _existing(*unrolled):
        sch.unroll(loop)
    for loop in _existing(*vectors):
        sch.vectorize(loop)


def _map_to_matrices(
    sch: Schedule, mapper: StageMapper, m: Mappings, profile: Profile
) -> list[Loop]:
    """Tiles a product into cooperative matrices. Returns the loops left for workgroups."""
    block, (rows, columns, depth) = sch.get_block(mapper.stage.block), mapper.matrix or (1, 1, 1)
    *others, i, j, k = sch.get_loops(block)
    i0, i1, i2 = sch.split(i, [None, int(m.rows[0]) // rows, rows])
    j0, j1, j2 = sch.split(j, [None, int(m.columns[0]) // columns, columns])
    k0, k1 = sch.split(k, [None, depth])
    sch.reorder(i0, j0, k0, i1, j1, i2, j2, k1)
    _hoist_init(sch, block, k0)
    _set_kinds(sch, None, None, [i1, j1], [])
    sch.annotate(k0, COOPERATIVE_MATRIX, 1)
    # The threads of the subgroup divide the tile's initialization and write-back among themselves.
    for other in sch.get_child_blocks(j0):
        if not sch.get(other).same_as(sch.get(block)):
            elements = sch.fuse(*sch.get_loops(other)[len(others) + 2 :])
            sch.bind(sch.split(elements, [None, profile.subgroup_size])[1], "threadIdx.x")
    return [*others, i0, j0]


def _map_to_threads(sch: Schedule, mapper: StageMapper, m: Mappings) -> list[Loop]:
    """Tiles a stage over the threads of a workgroup. Returns the loops left for workgroups."""
    stage, block = mapper.stage, sch.get_block(mapper.stage.block)
    x_axis, y_axis, columns = int(m.x_axis[0]), int(m.y_axis[0]), int(m.columns[0])
    staged = np.flatnonzero(m.staged[0]).tolist()
    copies = [_cache_in_shared(sch, stage, operand, [y_axis, x_axis]) for operand in staged]
    # The None at the end is what an axis of -1 selects.
    loops: list[Loop | None] = [*sch.get_loops(block), None]
    others = _existing(
        *(o for n, o in enumerate(loops[: stage.spatial_count]) if n not in (x_axis, y_axis))
    )
    width = min(columns, LANES)
    x0, vector, x, lane = _split(sch, loops[x_axis], [columns // width, m.threads_x[0], width])
    y0, y, row = _split(sch, loops[y_axis], [m.threads_y[0], m.rows[0]])
    reduction = loops[stage.spatial_count : -1]
    if m.mode[0] == ACROSS_THREADS:
        _set_kinds(sch, None, None, [row], [])
        sch.reorder(*_existing(*others, y0, y, *reduction[:-1], x0, x, row, lane))
        _set_kinds(sch, x, y, [lane] * (width < LANES), [lane] * (width == LANES))
        return _existing(*others, y0)
    unrolled = None
    if reduction:
        outer, middle, unrolled = _split(
            sch, reduction[-1], [m.depth[0] // m.unroll[0], m.unroll[0]]
        )
        reduction = [*reduction[:-1], outer, middle, unrolled]
    # Set the kinds before reordering, so that an epilogue's copies of these loops inherit them.
    _set_kinds(sch, None, None, [row, vector], [lane])
    sch.reorder(*_existing(*others, y0, x0, y, x, *reduction, row, vector, lane))
    if reduction and stage.is_one_update:
        _hoist_init(sch, block, _existing(*reduction)[0])
    is_vector = m.unroll[0] % LANES == 0
    _set_kinds(sch, x, y, [unrolled] * (not is_vector), [unrolled] * bool(is_vector))
    for operand, copy in zip(staged, copies, strict=True):
        _fetch_cooperatively(sch, copy, _existing(outer)[0], stage.operands[operand], m)
    if m.is_double_buffered[0]:
        sch.annotate(_existing(outer)[0], DOUBLE_BUFFER, 1)
    return _existing(*others, y0, x0)


def build_stage(sch: Schedule, mapper: StageMapper, m: Mappings, profile: Profile) -> None:
    if m.mode[0] == ON_MATRICES:
        bind_workgroups(sch, _map_to_matrices(sch, mapper, m, profile), profile)
    else:
        bind_workgroups(sch, _map_to_threads(sch, mapper, m), profile)
