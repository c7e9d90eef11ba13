"""Counts what one thread and one workgroup of a GPU mapping do, without lowering anything."""

from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import Features, LoopNest, Operand, at_axis
from .hardware import GROUPS_PER_CORE, LINE_BYTES, SECTOR_BYTES, GpuHardware
from .mappings import (
    ACROSS_THREADS,
    BANKS,
    IN_DOTS,
    IN_REGISTERS,
    IN_SHARED,
    IN_STORAGE,
    ON_MATRICES,
    VECTOR,
    Mappings,
    SharedDispatch,
    reducing_bytes,
    registers_of,
    staged_bytes,
)

_ACCESS_FEATURES = (
    *("accesses", "direct_loads", "pipe", "traffic", "copies", "fill_run"),
    *("divergent_loads", "uniform_loads", "shared_broadcasts"),
)
"""For a thread: its instructions that access memory, and those of them that wait for storage. For
a subgroup: its cycles of the memory pipeline. For a workgroup: the bytes that reach its core. The
rest count elements."""


def _round_up(size: Array | float, tile: Array | float) -> Array:
    return np.asarray(np.ceil(size / tile) * tile)


@dataclass(frozen=True)
class _AccessCounter:
    """Counts the cost of using each element of an operand that a thread's tile needs, once."""

    nest: LoopNest
    m: Mappings
    gpu: GpuHardware

    def _terms(self, operand: Operand, is_repeated: bool) -> tuple[Array, Array]:
        """Returns the neighbours in the unrolled terms, and the share of terms with a new one."""
        nest, m = self.nest, self.m
        run = np.where(is_repeated and nest.has_reduction and operand.is_contiguous, m.unroll, 1)
        if not is_repeated or not (is_across := m.mode == ACROSS_THREADS).any():
            return run, np.ones(len(run))
        # Where threads share a reduction, the axes after theirs are unrolled.
        used = np.where(operand.uses, nest.extents, 1)
        inner = at_axis(np.cumprod([1, *used[:0:-1]])[::-1], m.x_axis, 1)
        return np.where(is_across, inner, run), np.where(is_across, inner / m.unroll, 1)

    def _fill(self, operand: Operand, n: int, elements: Array) -> Features:
        m, size = self.m, operand.itemsize
        threads = m.threads_x * m.threads_y * np.where(m.mode == ON_MATRICES, self.gpu.subgroup, 1)
        size_x, size_y = m.sides(operand)
        length = m.depth if operand.is_contiguous else np.maximum(size_x, size_y)
        is_dense = operand.is_contiguous | (at_axis(operand.strides, m.x_axis, 0) == 1)
        is_dense |= at_axis(operand.strides, m.y_axis, 0) == 1
        width = np.where(size_x > 1, m.width_x, m.width_y)
        width = np.where(operand.is_contiguous | (m.mode >= ON_MATRICES), VECTOR, width)
        width = np.where(is_dense, np.clip(elements * m.depth / threads, 1, width), 1)
        run = np.where(is_dense, np.minimum(length, m.fill_lanes[:, n] * width), 1) * size
        copies, lanes = elements / threads, np.minimum(self.gpu.subgroup, threads)
        # An operand that is contiguous along the reduction is transposed on its way.
        is_turned = operand.is_contiguous & (m.mode < ON_MATRICES)
        across = np.clip(m.depth / width, 1, BANKS)
        conflicts = np.where(m.is_padded, np.maximum(across * width / 8, 1), across)
        stores = np.where(is_turned, conflicts, np.maximum(lanes * 4 / LINE_BYTES, 1 / width))
        lines = np.maximum(lanes * size / np.minimum(run, LINE_BYTES), 1 / width)
        return {
            "accesses": copies * (2 / width + np.where(is_turned, 1, 1 / width)),
            "pipe": copies * (lines + stores),
            "traffic": elements * size * np.maximum(SECTOR_BYTES / run, 1),
            "copies": copies,
            "fill_run": np.minimum(run / LINE_BYTES, 4),
        }

    def count(self, operand: Operand, space: Array, n: int | None) -> Features:
        """``n`` is the operand's number, or None if it is used only when the reduction ends."""
        m, gpu, size = self.m, self.gpu, operand.itemsize
        stride_x, stride_y = (np.abs(at_axis(operand.strides, a, 0)) for a in (m.x_axis, m.y_axis))
        is_staged = m.staged[:, n] > 0 if n is not None else np.zeros(len(m.mode), bool)
        is_shared, is_direct = is_staged | (space == IN_SHARED), ~is_staged & (space == IN_STORAGE)
        count = np.where(stride_x, m.columns, 1) * np.where(stride_y, m.rows, 1)
        run, share = self._terms(operand, n is not None)
        count, elements = count * share, np.multiply(*m.sides(operand)) * share
        along_x = np.where((stride_x == 1) | (is_staged & (stride_x > 0)), m.width_x, 1)
        along_y = np.where((stride_y == 1) | (is_staged & (stride_x == 0)), m.width_y, 1)
        along_k = np.where(is_staged & (m.mode != IN_DOTS), 1, np.minimum(run, VECTOR))
        width = np.maximum.reduce([along_x, along_y, along_k])
        side = np.minimum(m.lanes_x, gpu.subgroup)
        lanes_x = np.where(stride_x, side, 1)
        lanes_y = np.where(stride_y, np.clip(gpu.subgroup // side, 1, m.threads_y), 1)
        # The bytes from one lane to the next decide how many lines a subgroup's access touches.
        gap_x, gap_y = stride_x * m.width_x * size, stride_y * m.rows * size
        lines = np.ceil(lanes_x * np.clip(gap_x, 1, LINE_BYTES) / LINE_BYTES)
        lines *= np.ceil(lanes_y * np.clip(gap_y, 1, LINE_BYTES) / LINE_BYTES)
        word = np.where(m.mode == IN_DOTS, 1, max(size, 4))
        turns = np.maximum(
            np.where(is_shared, lanes_x * lanes_y * width * word / LINE_BYTES, lines), 1
        )
        turns = np.maximum(turns, width * word / 8)
        # A sector is used whole if other threads, or later iterations, read the rest of it.
        dense = np.maximum(
            np.where(stride_x == 1, m.tile_x, 1), np.where(stride_y == 1, m.tile_y, 1)
        )
        is_streamed = (n is not None and self.nest.has_reduction and operand.is_contiguous) | (
            run > 1
        )
        least = np.abs(operand.strides[operand.uses]).min(initial=SECTOR_BYTES)
        waste = np.clip(SECTOR_BYTES / size / dense, 1, np.where(least > 1, least, SECTOR_BYTES))
        waste = np.where(is_streamed, np.minimum(waste, np.where(run * size < 16, 2, 1.25)), waste)
        accesses = np.where(space == IN_REGISTERS, 0, count / width)
        pipe = accesses * turns
        if (is_matrix := m.mode == ON_MATRICES).any():
            accesses = np.where(is_matrix, count / gpu.subgroup / VECTOR, accesses)
            per_byte = np.where(is_staged, 2 - m.is_padded, 4) / LINE_BYTES
            pipe = np.where(is_matrix, count * size * per_byte, pipe)
        # A software driver loads one lane at a time if the address depends on any thread index.
        varies = ((stride_x > 0) & (m.threads_x > 1)) | ((stride_y > 0) & (m.threads_y > 1))
        loaded = count * (space != IN_REGISTERS)
        f = dict.fromkeys(_ACCESS_FEATURES, np.zeros(len(count))) | {
            "accesses": accesses * (1 + 0.5 * is_direct),
            "direct_loads": accesses * is_direct * (not operand.is_written),
            "pipe": pipe,
            "traffic": elements * size * waste * is_direct,
            "divergent_loads": loaded * varies,
            "uniform_loads": loaded * ~varies,
            "shared_broadcasts": loaded * ~varies * is_shared,
        }
        if n is not None and is_staged.any():
            fill = self._fill(operand, n, elements)
            f |= {name: f[name] + is_staged * value for name, value in fill.items()}
        return f


def _memory_features(
    nest: LoopNest, m: Mappings, gpu: GpuHardware, around: SharedDispatch | None
) -> Features:
    """Returns the counts for one iteration of the reduction, and with ``end_`` for its end."""
    counter, stored = _AccessCounter(nest, m, gpu), np.full(len(m.mode), IN_STORAGE)
    f = {p + name: np.zeros(len(m.mode)) for name in _ACCESS_FEATURES for p in ("", "end_")}
    sums = {o.buffer for o in nest.operands if o.is_written and nest.epilogue_operands}
    footprint = dict[str, Array]()
    for n, operand in enumerate((*nest.operands, *nest.epilogue_operands)):
        if operand.buffer in sums:
            continue
        space = around.spaces.get(operand.buffer, stored) if around else stored
        is_at_end = n >= len(nest.operands) or (operand.is_written and nest.has_reduction)
        counts = counter.count(operand, space, None if is_at_end else n)
        if operand.buffer in footprint:  # The neighbours of a stencil come from the core's cache.
            counts["traffic"] = counts["traffic"] / 4
        for name, value in counts.items():
            f["end_" * is_at_end + name] += value
        touched = np.prod(np.array(nest.extents, float)[operand.uses]) * operand.itemsize
        is_cached = around is not None and operand.buffer in around.cached
        footprint[operand.buffer] = (
            min(touched, operand.bytes) * (space == IN_STORAGE) * (not is_cached)
        )
    return f | {"footprint": sum(footprint.values(), np.zeros(len(m.mode)))}


def describe(
    nest: LoopNest, m: Mappings, gpu: GpuHardware, around: SharedDispatch | None = None
) -> Features:
    """Returns the counts. A thread runs ``steps`` iterations, in ``passes`` over its tile."""
    extents, is_across = np.array(nest.extents, float), m.mode == ACROSS_THREADS
    lengths = np.array(around.extents, float) if around else extents
    width, height = at_axis(lengths, m.x_axis, 1), at_axis(lengths, m.y_axis, 1)
    covered_x, covered_y = _round_up(width, m.tile_x) / width, _round_up(height, m.tile_y) / height
    tiles = extents[: nest.spatial_count].prod() * covered_y / m.tile_y
    tiles = tiles * np.where(is_across, 1, covered_x / m.tile_x)
    groups = around.groups if around else tiles
    steps = extents.prod() * covered_x * covered_y / (groups * m.tile_x * m.tile_y)
    threads = m.threads_x * m.threads_y * np.where(m.mode == ON_MATRICES, gpu.subgroup, 1)
    shared = around.shared_bytes if around else staged_bytes(nest, m) + reducing_bytes(nest, m)
    registers = around.registers if around else registers_of(nest, m, gpu.subgroup)
    seats = _round_up(threads, gpu.subgroup)
    allowed = np.minimum(gpu.thread_registers, gpu.registers / seats)
    # Each of these limits how many workgroups are resident on a core at once.
    limits = [
        gpu.registers // (np.minimum(_round_up(registers, 8), allowed) * seats),
        gpu.shared_bytes // (shared + 1),
        gpu.threads // seats,
        np.ceil(groups / gpu.cores),
    ]
    resident = np.clip(np.minimum.reduce(limits), 1, GROUPS_PER_CORE)
    fills = np.where(m.staged.any(axis=1), steps / m.depth, 0)
    levels = is_across * np.ceil(np.log2(m.threads_x) / 3)
    loaded = [o.uses for o in nest.operands if not o.is_written and nest.has_reduction]
    is_reused = (
        [at_axis(~np.all(loaded, axis=0), a, 0) for a in (m.x_axis, m.y_axis)] if loaded else [0]
    )
    return {
        **_memory_features(nest, m, gpu, around),
        **{name: getattr(m, name) for name in ("mode", "rows", "columns", "unroll", "depth")},
        **{name: getattr(m, name) for name in ("width_x", "width_y", "is_prefetched")},
        "is_product": np.all(is_reused, axis=0) + np.zeros(len(m.mode)),
        "is_member": np.full(len(m.mode), around is not None),
        "launches": np.full(len(m.mode), around is None or around.is_last),
        "tile": m.rows * m.columns,
        "tile_x": m.tile_x,
        "tile_y": m.tile_y,
        "staged_x": sum(m.staged[:, n] * (m.sides(o)[0] > 1) for n, o in enumerate(nest.operands)),
        "staged": m.staged.sum(axis=1),
        "lanes_x": m.lanes_x / gpu.subgroup,
        "subgroups": seats / gpu.subgroup,
        "groups": groups,
        "steps": steps,
        "passes": tiles / groups,
        "lanes_used": threads / seats,
        "tail_waste": 1 - 1 / (covered_x * covered_y),
        "registers": registers,
        "shared": shared / gpu.shared_bytes,
        "spills": np.maximum(registers - allowed, 0),
        "resident": resident,
        "occupancy": resident * seats / gpu.threads,
        "fills": fills,
        "barriers": fills * (2 - m.is_double_buffered)
        + tiles / groups * (levels + (around is not None) * (levels > 0)),
    }
