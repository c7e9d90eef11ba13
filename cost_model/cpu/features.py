"""Features of CPU tilings, relative to the machine's vectors and caches.

They are computed from the tilings alone, without lowering anything. Trained models store the
features' names, so the names cannot change. In them, a "step" is an iteration of the reduction,
"depth" is its first axis, and "group" is the dot product's length or the set of all nests.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import Features, LoopNest, Operand, at_axis
from .tilings import INNER, MIDDLE, OUTER, PACKED_WHOLE, UNPACKED, Tilings

CACHE_LINE_BYTES = 64
_PAGE_BYTES = 4096
_USABLE_FRACTION = 0.8
"""A footprint fits in a cache if it takes at most this fraction of it."""

TRENDS = {
    **dict.fromkeys(("reuse", "lanes_used", "balance"), 1),
    **dict.fromkeys(("tail_waste", "gathers", "aliased_rows", "scatters", "steps", "launches"), -1),
    **dict.fromkeys(("misses_l1", "misses_l2", "misses_l3"), -1),
    **dict.fromkeys(("copied", "transposed", "shuffled"), -1),
}
"""The features of which more is never slower (1) or never faster (-1)."""


@dataclass(frozen=True)
class CpuHardware:
    """What the cost model needs to know about a CPU."""

    registers: int
    """The number of vector registers."""
    vector_bytes: int
    caches: tuple[int, int, int]
    """The bytes of L1, L2 and L3."""
    threads: int


@dataclass(frozen=True)
class CacheContext:
    """What the rest of the program puts in the caches that one nest uses."""

    working_set: Array
    """For each candidate, the bytes that one run of every nest touches."""
    argument_bytes: int
    is_first_use: Array
    """For each operand, whether it is an argument that no earlier nest has touched."""


def footprint(operand: Operand, tiles: Array, is_packed: Array | bool = False) -> Array:
    """Returns the bytes of cache that tiles ``[..., axis]`` of an operand take.

    A row that is not adjacent to the next one is charged for the cache lines that it partly uses.
    """
    spans = np.minimum(1 + (tiles - 1) @ np.abs(operand.coefficients).T, operand.shape)
    if not operand.shape:
        return np.full(tiles.shape[:-1], float(CACHE_LINE_BYTES))
    row = spans[..., -1] * operand.itemsize
    is_dense = is_packed | (spans[..., -1] == operand.shape[-1])
    return spans[..., :-1].prod(axis=-1) * (row + ~is_dense * (CACHE_LINE_BYTES - operand.itemsize))


def _register_tile(nest: LoopNest, tilings: Tilings, cpu: CpuHardware) -> Features:
    """Returns features of one iteration of the innermost loop, averaged over all the tiles."""
    vector, row, inner = tilings.vector_axis, tilings.row_axis, tilings.sizes[:, INNER]
    width, height = at_axis(tilings.extents, vector, 1), at_axis(tilings.extents, row, 1)
    tile_width, tile_rows = at_axis(inner, vector, 1), at_axis(inner, row, 1)
    tile_vectors = np.ceil(tile_width / nest.lanes)
    vectors = np.ceil(width / nest.lanes) / np.ceil(width / tile_width)
    rows = height / np.ceil(height / tile_rows)
    loads, gathers, operand_registers, aliased = (np.zeros(len(vector)) for _ in range(4))
    for n, operand in enumerate(nest.operands):
        if operand.is_written and nest.has_reduction:
            continue
        is_packed = tilings.packing[:, n] != UNPACKED
        lane_stride, row_stride = (at_axis(operand.strides, axis, 0) for axis in (vector, row))
        count = np.where(lane_stride != 0, vectors, 1) * np.where(row_stride != 0, rows, 1)
        gathers += np.where(is_packed | (lane_stride == 0) | (lane_stride == 1), 0, count)
        # NumPy does not align arrays to cache lines, so many vector loads straddle two lines.
        straddling = np.where(
            (lane_stride == 1) & ~is_packed, cpu.vector_bytes / CACHE_LINE_BYTES, 0
        )
        loads += count * (1 + straddling)
        # Vectors that every row of the tile uses stay in registers.
        operand_registers += tile_vectors * (lane_stride != 0) * (row_stride == 0) * (tile_rows > 1)
        stride_bytes = np.abs(operand.strides[-1:]).sum() * operand.itemsize
        # Rows that lie whole pages apart compete for one set of the cache.
        same_set = (
            tile_rows * (row_stride != 0) * (row_stride * operand.itemsize % _PAGE_BYTES == 0)
        )
        has_long_stride = (lane_stride == 1) & (stride_bytes >= _PAGE_BYTES // 4)
        aliased += np.where(is_packed, 0, same_set + 8 * has_long_stride)
    accumulators = tile_rows * tile_vectors
    written = next(operand for operand in nest.operands if operand.is_written)
    dot_length = np.where(vector < nest.spatial_count, nest.dot_length, 1)
    return {
        "group": dot_length,
        "rows": rows,
        "vectors": vectors,
        "tile_rows": tile_rows,
        "tile_vectors": tile_vectors,
        "unrolled": inner.prod(axis=1) / (tile_width * tile_rows * dot_length),
        "lanes_used": width / (np.ceil(width / nest.lanes) * nest.lanes),
        "tail_waste": 1 - rows * vectors / accumulators,
        "register_pressure": (accumulators + operand_registers + 1) / cpu.registers,
        "spilled": np.maximum(accumulators + operand_registers + 1 - cpu.registers, 0),
        "accumulators": rows * vectors,
        "loads": loads,
        "gathers": gathers,
        "reuse": rows * vectors / np.maximum(loads + gathers * nest.lanes, 0.5),
        "aliased_rows": aliased,
        "vector_is_step": vector >= nest.spatial_count,
        "scatters": ~np.isin(at_axis(written.strides, vector, 0), (0, 1)),
        "steps": tilings.extents.prod(axis=1)
        / (width * height * dot_length)
        * np.ceil(width / tile_width)
        * np.ceil(height / tile_rows),
    }


def _memory(nest: LoopNest, tilings: Tilings, cpu: CpuHardware, context: CacheContext) -> Features:
    """Returns the footprint at each level of the tiling, cache misses, and packing volumes."""
    count, axes = len(tilings.sizes), len(nest.extents)
    order = np.argsort(tilings.positions.reshape(count, -1), axis=1)
    positions = np.take_along_axis(tilings.positions.reshape(count, -1), order, axis=1)
    loops = np.take_along_axis(tilings.sizes.reshape(count, -1), order, axis=1).astype(float)
    # tiles[candidate, n, axis] is how much of an axis the n-th loop and its inner loops cover.
    factors = np.where((order % max(axes, 1))[..., None] == np.arange(axes), loops[..., None], 1)
    factors = np.concatenate([factors, np.ones((count, 1, axes))], axis=1)
    tiles = np.minimum(np.cumprod(factors[:, ::-1], axis=1)[:, ::-1], tilings.extents[:, None])
    trips = tilings.extents.prod(axis=1)[:, None] / tiles.prod(axis=2)
    candidates, is_packed = np.arange(count), tilings.packing != UNPACKED
    footprints = np.stack(
        [footprint(o, tiles, is_packed[:, n, None]) for n, o in enumerate(nest.operands)]
    )
    total = footprints.sum(axis=0)
    misses = {}
    for level, size in enumerate(cpu.caches, 1):
        # Find the outermost loop whose footprint fits in the cache. The loop just outside it also
        # fetches each element only once, because its successive iterations find shared data there.
        fitting = (total > _USABLE_FRACTION * size).sum(axis=1).clip(max=total.shape[1] - 1)
        loop = np.maximum(fitting - 1, 0)
        # Even a nest that fits whole misses on data that the rest of the program has evicted.
        first_reads = np.where(
            context.argument_bytes > size, footprints[context.is_first_use, :, 0].sum(axis=0), 0
        )
        cold = np.where(context.working_set > _USABLE_FRACTION * size, total[:, 0], first_reads)
        misses[f"misses_l{level}"] = np.where(fitting == 0, cold, (total * trips)[candidates, loop])
    inside_block = (positions <= tilings.positions[:, OUTER].max(axis=1, initial=-1)[:, None]).sum(
        axis=1
    )
    inside_tile = inside_block + nest.spatial_count
    copied, shuffled, transposed, packed_bytes = (np.zeros(count) for _ in range(4))
    for n, operand in enumerate(nest.operands):
        loop = (positions <= tilings.pack_positions(n, nest)[:, None]).sum(axis=1)
        elements = np.where(operand.uses, tiles[candidates, loop], 1).prod(axis=1) * is_packed[:, n]
        lane_stride = at_axis(operand.strides, tilings.vector_axis, 0)
        moved = elements * trips[candidates, loop]
        # A copy moves whole vectors if its source is contiguous along the vector axis or along the
        # last axis. In the second case it may have to transpose them by shuffles.
        moves_vectors = (lane_stride == 1) | operand.is_contiguous
        needs_shuffles = (lane_stride != 0) & (lane_stride != 1) & operand.is_contiguous
        copied += moved * operand.itemsize * moves_vectors
        shuffled += moved * needs_shuffles * operand.itemsize / 4
        transposed += moved * ~moves_vectors
        packed_bytes += elements * operand.itemsize
    return misses | {
        "block_in_l2": total[candidates, inside_block] / cpu.caches[1],
        "panel_in_l2": total[candidates, np.minimum(inside_block + 1, inside_tile)] / cpu.caches[1],
        "tile_in_l1": total[candidates, inside_tile] / cpu.caches[0],
        "copied": copied,
        "shuffled": shuffled,
        "transposed": transposed,
        "packed_in_l2": packed_bytes / cpu.caches[1],
    }


def _parallelism(nest: LoopNest, tilings: Tilings, cpu: CpuHardware) -> Features:
    """Returns the tasks per thread, how evenly they load the threads, and the parallel launches."""
    spatial, is_shared = slice(nest.spatial_count), tilings.repeats > 1
    # A task is one iteration of a shared loop, or else one cache block.
    tasks = np.where(is_shared, tilings.repeats, tilings.sizes[:, OUTER, spatial].prod(axis=1))
    block = np.minimum(tilings.sizes[:, MIDDLE:].prod(axis=1), tilings.extents) / tilings.extents
    fraction = np.where(is_shared, 1 / tilings.repeats, block[:, spatial].prod(axis=1))
    threads = np.where(tilings.is_parallel, cpu.threads, 1)
    # The slowest thread gets mostly full blocks. Threads with partial blocks finish early.
    fullness = 1 / (tasks * fraction)
    slowest = np.ceil(tasks / threads) * fraction * np.where(tasks > threads, np.sqrt(fullness), 1)
    parallel_loops = 1 + (tilings.packing == PACKED_WHOLE).sum(axis=1)
    return {
        "tasks": tasks / cpu.threads,
        "balance": 1 / (np.clip(slowest, 1 / threads, 1) * cpu.threads),
        "launches": (threads > 1) * ~is_shared * parallel_loops,
    }


def describe(nest: LoopNest, tilings: Tilings, cpu: CpuHardware, context: CacheContext) -> Features:
    """Returns every feature. Counts are for one run of the nest, which runs ``repeats`` times."""
    reduction = slice(nest.spatial_count, None)
    reduction_blocks = tilings.sizes[:, OUTER, reduction].prod(axis=1)
    first_middle = tilings.positions[:, MIDDLE].min(axis=1, initial=np.iinfo(np.int64).max)
    return {
        **_register_tile(nest, tilings, cpu),
        **_memory(nest, tilings, cpu, context),
        **_parallelism(nest, tilings, cpu),
        "depth_blocks": reduction_blocks,
        "tile_steps": tilings.sizes[:, MIDDLE, reduction].prod(axis=1),
        "vector_outside": at_axis(tilings.positions[:, MIDDLE], tilings.vector_axis, -1)
        == first_middle,
        "repeats": tilings.repeats,
        "group_in_l1": context.working_set / cpu.caches[0],
        "group_in_l2": context.working_set / cpu.caches[1],
        "arguments_in_l3": np.full(len(reduction_blocks), context.argument_bytes / cpu.caches[2]),
        "packed": (tilings.packing != UNPACKED).sum(axis=1),
        "packed_whole": (tilings.packing == PACKED_WHOLE).sum(axis=1),
        "is_parallel": tilings.is_parallel,
        "row_bytes": at_axis(tilings.sizes[:, MIDDLE:].prod(axis=1), tilings.vector_axis, 1)
        * (cpu.vector_bytes / nest.lanes),
    }
