"""Features of GPU tilings, and their time from first principles. Nothing is lowered."""

from dataclasses import dataclass

import numpy as np

from .cpu.features import Features, along
from .loop_nest import Array, LoopNest, Work

TILES, THREADS, MATRICES = range(3)
"""How a reduction runs: within each thread, across a workgroup, or on cooperative matrices."""
TRENDS = {
    **dict.fromkeys(("reuse", "coalescing", "lanes_used"), 1),
    **dict.fromkeys(("tail_waste", "divergent_loads", "traffic", "barriers", "spills"), -1),
}
_SECTOR = 32
_REGISTERS_PER_CORE, _THREADS_PER_CORE, _SHARED_PER_CORE, _CORES = 65536, 1536, 96 << 10, 128
"""A typical GPU. Vulkan reports none of these, and the learned model corrects them."""
_REGISTERS_PER_THREAD, _GROUPS_PER_CORE = 255, 16
_CALL = 25


@dataclass(frozen=True)
class Gpu:
    is_software: bool
    subgroup: int
    shared_bytes: int
    host_cores: int


@dataclass(frozen=True)
class Mappings:
    """Each array has one row for each candidate. An axis index of -1 means none."""

    mode: Array
    x_axis: Array
    y_axis: Array
    threads_x: Array
    threads_y: Array
    columns: Array
    rows: Array
    """What one thread computes along x and along y. For matrices, one subgroup."""
    depth: Array
    """The steps between two fills of shared memory."""
    unroll: Array
    staged: Array
    """``[candidate, operand]``"""
    is_padded: Array
    is_doubled: Array


def ceil_to(size: Array, tile: Array) -> Array:
    return np.asarray(np.ceil(size / tile) * tile)


def shared_bytes(nest: LoopNest, m: Mappings) -> Array:
    total = np.zeros(len(m.mode), np.int64)
    for n, operand in enumerate(nest.operands):
        across = np.where(along(operand.uses, m.x_axis, 0), m.threads_x * m.columns, 1)
        down = np.where(along(operand.uses, m.y_axis, 0), m.threads_y * m.rows, 1)
        widest, other = np.maximum(across, down), np.minimum(across, down)
        cells = (np.where(m.is_padded, np.maximum(across, down) + 36, widest) + 3) * other * m.depth
        # A tile with fewer cells than there are threads is still given one for each.
        cells = cells * np.ceil(m.threads_x * m.threads_y / (across * down * m.depth))
        total += (
            m.staged[:, n] * cells.astype(np.int64) * max(operand.itemsize, 4) * (1 + m.is_doubled)
        )
    return total


def _accesses(nest: LoopNest, m: Mappings, gpu: Gpu) -> Features:
    """What one thread loads in one step, and what its workgroup takes from memory."""
    names = (
        "loads direct_loads divergent_loads uniform_loads shared_broadcasts copies traffic useful"
    )
    f = {name: np.zeros(len(m.mode)) for name in names.split()}
    has_steps = nest.independent < len(nest.extents)
    threads = m.threads_x * m.threads_y
    for n, operand in enumerate(nest.operands):
        if operand.is_written and has_steps:
            continue
        stride_x, stride_y = (np.abs(along(operand.strides, a, 0)) for a in (m.x_axis, m.y_axis))
        count = np.where(stride_x, m.columns, 1) * np.where(stride_y, m.rows, 1)
        lanes_x = np.where(stride_x, np.minimum(m.threads_x, gpu.subgroup), 1)
        # A software driver loads lane by lane whatever depends on a thread's index at all.
        rows_of_lanes = m.threads_y if gpu.is_software else gpu.subgroup // m.threads_x
        lanes_y = np.where(stride_y, np.clip(rows_of_lanes, 1, m.threads_y), 1)
        is_staged, is_deep = m.staged[:, n] > 0, has_steps and operand.strides[-1] == 1
        is_wide = ((stride_x == 1) | (is_staged & (stride_x > 0))) & (m.columns >= 4)
        width = np.where(is_wide | (is_staged & (m.rows >= 4)) | (is_deep & (m.unroll >= 4)), 4, 1)
        cells = count * np.where(stride_x, m.threads_x, 1) * np.where(stride_y, m.threads_y, 1)
        # A sector is used whole if neighbouring threads, or successive steps, read the rest.
        spread = np.where(lanes_x > 1, stride_x, np.where(lanes_y > 1, stride_y * m.rows, 1))
        waste = np.where(
            is_staged, 1, np.clip(spread / width, 1, _SECTOR / operand.itemsize / width)
        )
        f["loads"] += count / width * np.maximum(waste, 1)
        f["direct_loads"] += count / width * np.maximum(waste, 1) * ~is_staged
        f["divergent_loads"] += np.where(lanes_x * lanes_y > 1, count, 0)
        f["uniform_loads"] += np.where(lanes_x * lanes_y > 1, 0, count)
        f["shared_broadcasts"] += np.where(lanes_x * lanes_y > 1, 0, count) * is_staged
        f["copies"] += is_staged * cells / threads
        f["useful"] += cells * operand.itemsize
        f["traffic"] += (
            cells * operand.itemsize * np.maximum(waste, 1) * np.where(is_staged, 1, 1.5)
        )
    f["coalescing"] = f.pop("useful") / np.maximum(f["traffic"], 1)
    return f


def describe(nest: LoopNest, m: Mappings, gpu: Gpu) -> Features:
    extents = np.array(nest.extents, float)
    is_across = m.mode == THREADS
    width, height = along(extents, m.x_axis, 1), along(extents, m.y_axis, 1)
    tile_x, tile_y = m.threads_x * m.columns, m.threads_y * m.rows
    covered = ceil_to(width, tile_x) * ceil_to(height, tile_y) / (width * height)
    outputs, threads = extents[: nest.independent].prod(), m.threads_x * m.threads_y
    groups = outputs * np.where(
        is_across, ceil_to(height, tile_y) / height / tile_y, covered / (tile_x * tile_y)
    )
    f = _accesses(nest, m, gpu)
    tile, shared = m.rows * m.columns, shared_bytes(nest, m)
    steps = extents.prod() * covered / (groups * threads * tile)
    words = max(1, max(operand.itemsize for operand in nest.operands) // 4)
    sums = np.where(is_across, m.rows, tile)
    registers = words * (sums + (m.rows + m.columns) * np.minimum(m.unroll, 2)) + 16
    registers = np.where(m.mode == MATRICES, registers / gpu.subgroup + 16, registers)
    allowed = np.minimum(_REGISTERS_PER_THREAD, _REGISTERS_PER_CORE / threads)
    fitting = [
        _REGISTERS_PER_CORE // (np.minimum(registers, allowed) * threads),
        _SHARED_PER_CORE // (shared + 1),
        _THREADS_PER_CORE // threads,
        np.ceil(groups / _CORES),
    ]
    resident = np.clip(np.minimum.reduce(fitting), 1, _GROUPS_PER_CORE)
    fills = np.where(m.staged.any(axis=1), steps / m.depth, 0)
    return {
        **f,
        "mode": m.mode,
        "rows": m.rows,
        "columns": m.columns,
        "tile": tile,
        "unroll": m.unroll,
        "threads_x": m.threads_x,
        "threads": threads,
        "groups": groups,
        "steps": steps,
        "reuse": tile / np.maximum(f["divergent_loads"] + f["uniform_loads"], 1),
        "lanes_used": np.where(
            m.mode == MATRICES, 1, threads / ceil_to(threads, np.array(gpu.subgroup))
        ),
        "tail_waste": 1 - 1 / covered,
        "registers": registers,
        "shared": shared / gpu.shared_bytes,
        "spills": np.maximum(registers - allowed, 0),
        "resident": resident,
        "occupancy": resident * threads / _THREADS_PER_CORE,
        "fills": fills,
        "is_ragged": (covered > 1) | (extents[-1:].prod() % m.depth > 0),
        "barriers": fills * (2 - m.is_doubled) + is_across * np.ceil(np.log2(m.threads_x) / 3),
        "is_padded": m.is_padded,
    }


def _instructions(work: Work) -> float:
    return work.operations + _CALL * work.calls


def cycles(nest: LoopNest, f: Features, gpu: Gpu) -> Array:
    """It only has to rank. A software driver runs each subgroup as one CPU thread's vectors."""
    arithmetic, is_matrix = f["tile"] * _instructions(nest.work), f["mode"] == MATRICES
    outputs = np.where(f["mode"] == THREADS, f["rows"], f["tile"]) * (
        nest.independent < len(nest.extents)
    )
    ending = outputs * _instructions(nest.epilogue)
    subgroups = np.where(is_matrix, 1, np.ceil(f["threads"] / gpu.subgroup))
    if gpu.is_software:
        # A load from a storage buffer has its bounds checked; one from shared memory has not.
        broadcasts = 2 * f["uniform_loads"] - 1.7 * f["shared_broadcasts"]
        memory = 7 * f["divergent_loads"] + broadcasts + 10 * f["copies"]
        step = np.where(is_matrix, arithmetic / 2, arithmetic + memory + 8 / f["unroll"])
        each = f["steps"] * step + ending + 10 * outputs + f["barriers"] * (100 + f["registers"])
        groups = np.maximum(f["groups"], 2 * gpu.host_cores)
        return np.asarray(groups * (subgroups * (each + 100) + 150))
    # In cycles, fitted to timings on an NVIDIA H200.
    steps, direct, is_ragged = f["steps"], f["direct_loads"], f["is_ragged"]
    copying = f["copies"] * (4.4 - 1.2 * f["is_padded"] + 9 * is_ragged)
    memory = 6 * f["loads"] + 9 * direct + copying + 20 * f["spills"]
    issue = 1.3 * arithmetic + memory + 3.4 / f["unroll"]
    issue = np.where(is_matrix, (arithmetic / 8 + 4 * f["loads"]) / gpu.subgroup, issue)
    own = steps * issue + ending + 8 * outputs + 20 * f["barriers"] + 40
    busy = np.maximum(subgroups * own / 4, steps * f["traffic"] / 32)
    # A load that has a guard is waited for before the next one starts.
    stalls = 180 * (direct > 0) / f["unroll"] + 13 * is_ragged * (direct + f["copies"])
    alone, groups = own + 160 * f["fills"] + steps * stalls + 900, np.ceil(f["groups"] / _CORES)
    return np.asarray(np.hypot(groups * busy, np.ceil(groups / f["resident"]) * alone) + 9000)
