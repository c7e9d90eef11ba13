"""Features of GPU mappings, and an estimate of their time from first principles.

Both are computed from the mappings alone, without lowering anything.
"""

from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array

from .loop_nest import Features, LoopNest, at_axis

IN_THREAD, ACROSS_THREADS, ON_MATRICES = range(3)
"""How a reduction runs: within each thread, across a workgroup, or on cooperative matrices."""
TRENDS = {
    **dict.fromkeys(("reuse", "coalescing", "lanes_used"), 1),
    **dict.fromkeys(("tail_waste", "divergent_loads", "traffic", "barriers", "spills"), -1),
}
"""The features of which more is never slower (1) or never faster (-1)."""
_SECTOR_BYTES = 32
_REGISTERS_PER_CORE, _THREADS_PER_CORE, _SHARED_PER_CORE, _CORES = 65536, 1536, 96 << 10, 128
"""A typical GPU. Vulkan reports none of these, and the learned model corrects them."""
_REGISTERS_PER_THREAD, _GROUPS_PER_CORE = 255, 16
_INSTRUCTIONS_PER_CALL = 25


@dataclass(frozen=True)
class GpuHardware:
    """What the cost model knows about a Vulkan device."""

    is_software: bool
    """Whether the driver emulates a GPU on the CPU, as lavapipe does."""
    subgroup: int
    shared_bytes: int
    host_cores: int


@dataclass(frozen=True)
class Mappings:
    """How candidates map a nest onto workgroups and threads.

    Each array has one row for each candidate. An axis index of -1 means no axis.
    """

    mode: Array
    x_axis: Array
    """The axis along which neighbouring threads lie."""
    y_axis: Array
    threads_x: Array
    threads_y: Array
    columns: Array
    rows: Array
    """The tile of one thread along x and along y. With cooperative matrices, of one subgroup."""
    depth: Array
    """The iterations of the reduction between two fills of shared memory."""
    unroll: Array
    staged: Array
    """``[candidate, operand]``: 1 if the operand is copied to shared memory."""
    is_padded: Array
    """Whether the rows in shared memory are padded, to avoid bank conflicts."""
    is_double_buffered: Array


def _round_up(size: Array, tile: Array) -> Array:
    return np.asarray(np.ceil(size / tile) * tile)


def shared_bytes(nest: LoopNest, m: Mappings) -> Array:
    """Returns an upper bound on the shared memory that a workgroup's staged operands take."""
    total = np.zeros(len(m.mode), np.int64)
    for n, operand in enumerate(nest.operands):
        size_x = np.where(at_axis(operand.uses, m.x_axis, 0), m.threads_x * m.columns, 1)
        size_y = np.where(at_axis(operand.uses, m.y_axis, 0), m.threads_y * m.rows, 1)
        widest, narrowest = np.maximum(size_x, size_y), np.minimum(size_x, size_y)
        elements = (widest + 36 * m.is_padded + 3) * narrowest * m.depth
        # A tile with fewer elements than there are threads still gets one for each thread.
        elements = elements * np.ceil(m.threads_x * m.threads_y / (size_x * size_y * m.depth))
        total += m.staged[:, n] * elements.astype(np.int64) * max(operand.itemsize, 4)
    return total * (1 + m.is_double_buffered)


def _memory_features(nest: LoopNest, m: Mappings, gpu: GpuHardware) -> Features:
    """Returns a thread's loads and its workgroup's traffic, in one iteration of the reduction."""
    names = "loads direct_loads divergent_loads uniform_loads shared_broadcasts copies traffic"
    f, useful = {name: np.zeros(len(m.mode)) for name in names.split()}, np.zeros(len(m.mode))
    for n, operand in enumerate(nest.operands):
        if operand.is_written and nest.has_reduction:
            continue
        stride_x, stride_y = (np.abs(at_axis(operand.strides, a, 0)) for a in (m.x_axis, m.y_axis))
        count = np.where(stride_x, m.columns, 1) * np.where(stride_y, m.rows, 1)
        lanes_x = np.where(stride_x, np.minimum(m.threads_x, gpu.subgroup), 1)
        # A software driver loads one lane at a time if the address depends on any thread index.
        rows_of_lanes = m.threads_y if gpu.is_software else gpu.subgroup // m.threads_x
        lanes_y = np.where(stride_y, np.clip(rows_of_lanes, 1, m.threads_y), 1)
        is_staged = m.staged[:, n] > 0
        # Four neighbouring elements are loaded as one vector.
        is_wide = ((stride_x == 1) | (is_staged & (stride_x > 0))) & (m.columns >= 4)
        is_wide |= (nest.has_reduction and operand.is_contiguous) & (m.unroll >= 4)
        width = np.where(is_wide | (is_staged & (m.rows >= 4)), 4, 1)
        elements = count * np.where(stride_x, m.threads_x, 1) * np.where(stride_y, m.threads_y, 1)
        # A sector is used whole if neighbouring threads, or later iterations, read the rest of it.
        lane_stride = np.where(lanes_x > 1, stride_x, np.where(lanes_y > 1, stride_y * m.rows, 1))
        direct_waste = np.clip(lane_stride / width, 1, _SECTOR_BYTES / operand.itemsize / width)
        waste = np.where(is_staged, 1, np.maximum(direct_waste, 1))
        f["loads"] += count / width * waste
        f["direct_loads"] += count / width * waste * ~is_staged
        f["divergent_loads"] += np.where(lanes_x * lanes_y > 1, count, 0)
        f["uniform_loads"] += np.where(lanes_x * lanes_y > 1, 0, count)
        f["shared_broadcasts"] += np.where(lanes_x * lanes_y > 1, 0, count) * is_staged
        f["copies"] += is_staged * elements / (m.threads_x * m.threads_y)
        useful += elements * operand.itemsize
        f["traffic"] += elements * operand.itemsize * waste * np.where(is_staged, 1, 1.5)
    return f | {"coalescing": useful / np.maximum(f["traffic"], 1)}


def describe(nest: LoopNest, m: Mappings, gpu: GpuHardware) -> Features:
    """Returns every feature. The one named "steps" counts the iterations of each thread."""
    extents = np.array(nest.extents, float)
    is_cross_thread = m.mode == ACROSS_THREADS
    width, height = at_axis(extents, m.x_axis, 1), at_axis(extents, m.y_axis, 1)
    tile_x, tile_y = m.threads_x * m.columns, m.threads_y * m.rows
    covered = _round_up(width, tile_x) * _round_up(height, tile_y) / (width * height)
    outputs, threads = extents[: nest.spatial_count].prod(), m.threads_x * m.threads_y
    groups = outputs * np.where(
        is_cross_thread, _round_up(height, tile_y) / height / tile_y, covered / (tile_x * tile_y)
    )
    f = _memory_features(nest, m, gpu)
    tile, shared = m.rows * m.columns, shared_bytes(nest, m)
    iterations = extents.prod() * covered / (groups * threads * tile)
    words = max(1, max(operand.itemsize for operand in nest.operands) // 4)
    accumulators = np.where(is_cross_thread, m.rows, tile)
    registers = words * (accumulators + (m.rows + m.columns) * np.minimum(m.unroll, 2)) + 16
    registers = np.where(m.mode == ON_MATRICES, registers / gpu.subgroup + 16, registers)
    allowed = np.minimum(_REGISTERS_PER_THREAD, _REGISTERS_PER_CORE / threads)
    # Each of these limits how many workgroups are resident on a core at once.
    limits = [
        _REGISTERS_PER_CORE // (np.minimum(registers, allowed) * threads),
        _SHARED_PER_CORE // (shared + 1),
        _THREADS_PER_CORE // threads,
        np.ceil(groups / _CORES),
    ]
    resident = np.clip(np.minimum.reduce(limits), 1, _GROUPS_PER_CORE)
    fills = np.where(m.staged.any(axis=1), iterations / m.depth, 0)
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
        "steps": iterations,
        "reuse": tile / np.maximum(f["divergent_loads"] + f["uniform_loads"], 1),
        "lanes_used": np.where(
            m.mode == ON_MATRICES, 1, threads / _round_up(threads, np.array(gpu.subgroup))
        ),
        "tail_waste": 1 - 1 / covered,
        "registers": registers,
        "shared": shared / gpu.shared_bytes,
        "spills": np.maximum(registers - allowed, 0),
        "resident": resident,
        "occupancy": resident * threads / _THREADS_PER_CORE,
        "fills": fills,
        "is_ragged": (covered > 1) | (extents[-1:].prod() % m.depth > 0),
        "barriers": fills * (2 - m.is_double_buffered)
        + is_cross_thread * np.ceil(np.log2(m.threads_x) / 3),
        "is_padded": m.is_padded,
    }


def cycles(nest: LoopNest, f: Features, gpu: GpuHardware) -> Array:
    """Estimates the time from the features ``f``. The estimate only has to rank candidates."""
    arithmetic = f["tile"] * nest.work.instructions(_INSTRUCTIONS_PER_CALL)
    is_matrix = f["mode"] == ON_MATRICES
    outputs = np.where(f["mode"] == ACROSS_THREADS, f["rows"], f["tile"]) * nest.has_reduction
    epilogue = outputs * nest.epilogue_work.instructions(_INSTRUCTIONS_PER_CALL)
    subgroups = np.where(is_matrix, 1, np.ceil(f["threads"] / gpu.subgroup))
    if gpu.is_software:
        # A software driver runs each subgroup as the vectors of one CPU thread.
        # The driver checks the bounds of loads from storage buffers, but not from shared memory.
        broadcasts = 2 * f["uniform_loads"] - 1.7 * f["shared_broadcasts"]
        memory = 7 * f["divergent_loads"] + broadcasts + 10 * f["copies"]
        iteration = np.where(is_matrix, arithmetic / 2, arithmetic + memory + 8 / f["unroll"])
        per_thread = (
            f["steps"] * iteration
            + epilogue
            + 10 * outputs
            + f["barriers"] * (100 + f["registers"])
        )
        groups = np.maximum(f["groups"], 2 * gpu.host_cores)
        return np.asarray(groups * (subgroups * (per_thread + 100) + 150))
    # The coefficients below are cycles, fitted to timings on an NVIDIA H200.
    iterations, direct, is_ragged = f["steps"], f["direct_loads"], f["is_ragged"]
    copying = f["copies"] * (4.4 - 1.2 * f["is_padded"] + 9 * is_ragged)
    memory = 6 * f["loads"] + 9 * direct + copying + 20 * f["spills"]
    issue = 1.3 * arithmetic + memory + 3.4 / f["unroll"]
    issue = np.where(is_matrix, (arithmetic / 8 + 4 * f["loads"]) / gpu.subgroup, issue)
    per_thread = iterations * issue + epilogue + 8 * outputs + 20 * f["barriers"] + 40
    busy = np.maximum(subgroups * per_thread / 4, iterations * f["traffic"] / 32)
    # A thread waits for a guarded load to finish before it starts the next one.
    stalls = 180 * (direct > 0) / f["unroll"] + 13 * is_ragged * (direct + f["copies"])
    latency = per_thread + 160 * f["fills"] + iterations * stalls + 900
    # A core is limited either by throughput, or by the latency of each wave of resident workgroups.
    groups = np.ceil(f["groups"] / _CORES)
    return np.asarray(np.hypot(groups * busy, np.ceil(groups / f["resident"]) * latency) + 9000)
