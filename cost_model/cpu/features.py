"""Features of CPU tilings, relative to the machine's vectors and caches. Nothing is lowered."""

import numpy as np

from ..loop_nest import (
    INNER,
    MIDDLE,
    OUTER,
    PACKED_WHOLE,
    UNPACKED,
    Array,
    Hardware,
    LoopNest,
    Operand,
    Surroundings,
    Tilings,
)

_LINE = 64
_PAGE = 4096
_USABLE_CACHE = 0.8

Features = dict[str, Array]
TRENDS = {
    **dict.fromkeys(("reuse", "lanes_used", "balance"), 1),
    **dict.fromkeys(("tail_waste", "gathers", "aliased_rows", "scatters", "steps", "launches"), -1),
    **dict.fromkeys(
        ("misses_l1", "misses_l2", "misses_l3", "copied", "transposed", "shuffled"), -1
    ),
}


def along(values: Array, axis: Array, missing: float) -> Array:
    """Each candidate's value at its own axis."""
    if values.ndim == 1:
        return np.append(values, missing)[axis]
    padded = np.concatenate([values, np.full((len(axis), 1), missing)], axis=1)
    return padded[np.arange(len(axis)), axis]


def footprint(operand: Operand, tiles: Array, is_packed: Array | bool = False) -> Array:
    """The bytes of cache that tiles ``[..., axis]`` of an operand take, in whole lines."""
    spans = np.minimum(1 + (tiles - 1) @ np.abs(operand.steps).T, operand.shape)
    if not operand.shape:
        return np.full(tiles.shape[:-1], float(_LINE))
    row = spans[..., -1] * operand.itemsize
    is_dense = is_packed | (spans[..., -1] == operand.shape[-1])
    return spans[..., :-1].prod(axis=-1) * np.where(is_dense, row, row + _LINE - operand.itemsize)


def _register_tile(nest: LoopNest, tilings: Tilings, hardware: Hardware) -> Features:
    """What one step of the innermost loop does, on average over whole and ragged tiles."""
    vector, row, inner = tilings.vector_axis, tilings.row_axis, tilings.sizes[:, INNER]
    width, height = along(tilings.extents, vector, 1), along(tilings.extents, row, 1)
    tile_width, tile_rows = along(inner, vector, 1), along(inner, row, 1)
    vectors = np.ceil(width / nest.lanes) / np.ceil(width / tile_width)
    rows = height / np.ceil(height / tile_rows)
    loads, gathers, held_operands, aliased = (np.zeros(len(vector)) for _ in range(4))
    for n, operand in enumerate(nest.operands):
        if operand.is_written and nest.independent < len(nest.extents):
            continue
        is_packed = tilings.packing[:, n] != UNPACKED
        across, down = along(operand.strides, vector, 0), along(operand.strides, row, 0)
        count = np.where(across != 0, vectors, 1) * np.where(down != 0, rows, 1)
        is_gathered = (across != 0) & (across != 1) & ~is_packed
        gathers += np.where(is_gathered, count, 0)
        # NumPy's arrays start off a cache line, so many of their vectors straddle two.
        straddling = np.where((across == 1) & ~is_packed, hardware.vector_bytes / _LINE, 0)
        loads += count * (1 + straddling)
        held_operands += np.where(
            (across != 0) & (down == 0) & (tile_rows > 1), np.ceil(tile_width / nest.lanes), 0
        )
        step_bytes = np.abs(operand.strides[-1:]).sum() * operand.itemsize
        in_one_set = np.where((down != 0) & (down * operand.itemsize % _PAGE == 0), tile_rows, 0)
        aliased += np.where(
            is_packed, 0, in_one_set + (across == 1) * (step_bytes >= _PAGE // 4) * 8
        )
    accumulators = tile_rows * np.ceil(tile_width / nest.lanes)
    written = next(operand for operand in nest.operands if operand.is_written)
    group = np.where(vector < nest.independent, nest.group, 1)
    return {
        "group": group,
        "rows": rows,
        "vectors": vectors,
        "tile_rows": tile_rows,
        "tile_vectors": np.ceil(tile_width / nest.lanes),
        "unrolled": inner.prod(axis=1) / (tile_width * tile_rows * group),
        "lanes_used": width / (np.ceil(width / nest.lanes) * nest.lanes),
        "tail_waste": 1 - rows * vectors / accumulators,
        "register_pressure": (accumulators + held_operands + 1) / hardware.registers,
        "spilled": np.maximum(accumulators + held_operands + 1 - hardware.registers, 0),
        "accumulators": rows * vectors,
        "loads": loads,
        "gathers": gathers,
        "reuse": rows * vectors / np.maximum(loads + gathers * nest.lanes, 0.5),
        "aliased_rows": aliased,
        "vector_is_step": vector >= nest.independent,
        "scatters": ~np.isin(along(written.strides, vector, 0), (0, 1)),
        "steps": tilings.extents.prod(axis=1)
        / (width * height * group)
        * np.ceil(width / tile_width)
        * np.ceil(height / tile_rows),
    }


def _memory(nest: LoopNest, tilings: Tilings, hardware: Hardware, around: Surroundings) -> Features:
    """Footprints at the levels of the tiling, and the bytes that miss each cache."""
    count, axes = len(tilings.sizes), len(nest.extents)
    order = np.argsort(tilings.ranks.reshape(count, -1), axis=1)
    ranks = np.take_along_axis(tilings.ranks.reshape(count, -1), order, axis=1)
    loops = np.take_along_axis(tilings.sizes.reshape(count, -1), order, axis=1).astype(float)
    # tiles[candidate, n, axis]: what the n-th loop and those inside it cover of an axis.
    factors = np.where((order % max(axes, 1))[..., None] == np.arange(axes), loops[..., None], 1)
    factors = np.concatenate([factors, np.ones((count, 1, axes))], axis=1)
    tiles = np.minimum(np.cumprod(factors[:, ::-1], axis=1)[:, ::-1], tilings.extents[:, None])
    trips = tilings.extents.prod(axis=1)[:, None] / tiles.prod(axis=2)
    each = np.arange(count)
    is_packed = tilings.packing != UNPACKED
    prints = np.stack(
        [footprint(o, tiles, is_packed[:, n, None]) for n, o in enumerate(nest.operands)]
    )
    total = prints.sum(axis=0)
    features: Features = {}
    for level, size in enumerate(hardware.caches, 1):
        # The loop just outside the first one that fits still reuses what its iterations share.
        fitting = (total > _USABLE_CACHE * size).sum(axis=1).clip(max=total.shape[1] - 1)
        at = np.maximum(fitting - 1, 0)
        missed = total[each, at] * trips[each, at]
        # A nest that fits still misses what the rest of the program has pushed out.
        arriving = np.where(
            around.arguments > size, prints[around.is_first_use, :, 0].sum(axis=0), 0
        )
        cold = np.where(around.working_set > _USABLE_CACHE * size, total[:, 0], arriving)
        features[f"misses_l{level}"] = np.where(fitting == 0, cold, missed)
    inside_block = (ranks <= tilings.ranks[:, OUTER].max(axis=1, initial=-1)[:, None]).sum(axis=1)
    inside_tile = inside_block + nest.independent
    features["block_in_l2"] = total[each, inside_block] / hardware.caches[1]
    features["panel_in_l2"] = (
        total[each, np.minimum(inside_block + 1, inside_tile)] / hardware.caches[1]
    )
    features["tile_in_l1"] = total[each, inside_tile] / hardware.caches[0]
    copied, shuffled, transposed, packed_bytes = (np.zeros(count) for _ in range(4))
    for n, operand in enumerate(nest.operands):
        at = (ranks <= tilings.pack_ranks(n, nest)[:, None]).sum(axis=1)
        elements = np.where(operand.uses, tiles[each, at], 1).prod(axis=1) * is_packed[:, n]
        across, moved = along(operand.strides, tilings.vector_axis, 0), elements * trips[each, at]
        is_deep = operand.is_deep
        is_contiguous = (across == 1) | ((across == 0) & is_deep)
        copied += moved * operand.itemsize * (is_contiguous | is_deep)
        shuffled += moved * (~is_contiguous & is_deep) * operand.itemsize / 4
        transposed += moved * ~(is_contiguous | is_deep)
        packed_bytes += elements * operand.itemsize
    features |= {"copied": copied, "shuffled": shuffled, "transposed": transposed}
    features["packed_in_l2"] = packed_bytes / hardware.caches[1]
    return features


def _parallelism(nest: LoopNest, tilings: Tilings, hardware: Hardware) -> Features:
    free = slice(nest.independent)
    tasks = tilings.sizes[:, OUTER, free].prod(axis=1)
    block = np.minimum(tilings.sizes[:, MIDDLE] * tilings.sizes[:, INNER], tilings.extents)
    share = (block / tilings.extents)[:, free].prod(axis=1)
    is_shared = tilings.repeats > 1
    tasks, share = (
        np.where(is_shared, tilings.repeats, tasks),
        np.where(is_shared, 1 / tilings.repeats, share),
    )
    threads = np.where(tilings.is_parallel, hardware.threads, 1)
    # The first thread gets whole blocks; the ragged ones make the others finish early.
    ragged = 1 / (tasks * share)
    longest = np.ceil(tasks / threads) * share * np.where(tasks > threads, np.sqrt(ragged), 1)
    return {
        "tasks": tasks / hardware.threads,
        "balance": 1 / (np.clip(longest, 1 / threads, 1) * hardware.threads),
        "launches": (threads > 1)
        * ~is_shared
        * (1 + (tilings.packing == PACKED_WHOLE).sum(axis=1)),
    }


def describe(
    nest: LoopNest, tilings: Tilings, hardware: Hardware, around: Surroundings
) -> Features:
    """Counts are for one share of the nest; ``repeats`` says how many shares there are."""
    steps = slice(nest.independent, None)
    depth_blocks = tilings.sizes[:, OUTER, steps].prod(axis=1)
    first_middle = tilings.ranks[:, MIDDLE].min(axis=1, initial=np.iinfo(np.int64).max)
    return {
        **_register_tile(nest, tilings, hardware),
        **_memory(nest, tilings, hardware, around),
        **_parallelism(nest, tilings, hardware),
        "depth_blocks": depth_blocks,
        "tile_steps": tilings.sizes[:, MIDDLE, steps].prod(axis=1),
        "vector_outside": along(tilings.ranks[:, MIDDLE], tilings.vector_axis, -1) == first_middle,
        "repeats": tilings.repeats,
        "group_in_l1": around.working_set / hardware.caches[0],
        "group_in_l2": around.working_set / hardware.caches[1],
        "arguments_in_l3": np.full(len(depth_blocks), around.arguments / hardware.caches[2]),
        "packed": (tilings.packing != UNPACKED).sum(axis=1),
        "packed_whole": (tilings.packing == PACKED_WHOLE).sum(axis=1),
        "is_parallel": tilings.is_parallel,
        "row_bytes": along(tilings.sizes[:, MIDDLE:].prod(axis=1), tilings.vector_axis, 1)
        * (hardware.vector_bytes / nest.lanes),
    }
