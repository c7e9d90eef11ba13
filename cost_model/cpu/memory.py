"""Features of the data that a CPU tiling moves: its footprints, cache misses and packed copies.

Amounts are for one run of a nest. A stage that hosts others runs once for each of its blocks.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.programs.dtypes import Array, numpy_type
from tilewright.targets.cpu.passes.prefetching import is_prefetched_panel

from ..loop_nest import Features, Operand, at_axis
from .hardware import CACHE_LINE_BYTES, PAGE_BYTES, CpuHardware
from .instructions import instructions_in, moves_for
from .tilings import INNER, NO_HOST, OUTER, PACKED_WHOLE, UNPACKED, Tilings

_USABLE_FRACTION = 0.8
"""A footprint fits in a cache if it takes at most this fraction of it."""
_SHORT_ROW_MOVES = 10
"""What it takes to copy a row that is shorter than a vector, counted in shuffles."""


def _spans(operand: Operand, tiles: Array) -> Array:
    halo = operand.highest - operand.lowest
    return np.minimum(1 + halo + (tiles - 1) @ np.abs(operand.coefficients).T, operand.shape)


def footprint(operand: Operand, tiles: Array) -> Array:
    """Returns the bytes of cache that tiles ``[..., axis]`` of an operand take.

    A row that is not adjacent to the next one is charged for the cache lines that it partly uses.
    """
    if not operand.shape:
        return np.full(tiles.shape[:-1], float(CACHE_LINE_BYTES))
    spans = _spans(operand, tiles)
    gaps = (operand.shape[-1] - spans[..., -1]) * operand.itemsize
    row = spans[..., -1] * operand.itemsize + np.minimum(gaps, CACHE_LINE_BYTES - operand.itemsize)
    return np.asarray(spans[..., :-1].prod(axis=-1) * row)


def _contiguous_bytes(operand: Operand, tiles: Array) -> Array:
    """Returns the length of the pieces in which tiles ``[..., axis]`` lie in memory."""
    spans, length = _spans(operand, tiles), np.full(tiles.shape[:-1], float(operand.itemsize))
    is_whole = np.ones(length.shape, bool)
    for dim in reversed(range(len(operand.shape))):
        length *= np.where(is_whole, spans[..., dim], 1)
        is_whole &= spans[..., dim] + 2 >= operand.shape[dim]
    return length


def _stream_bytes(footprints: Array, contiguous: Array, in_step: Array) -> Array:
    """Returns how far the rows of one step are followed, before the loops jump to other rows.

    The first two are ``[candidate, position]``.
    """
    rows, pieces = np.arange(len(in_step)), footprints / np.maximum(contiguous, CACHE_LINE_BYTES)
    positions, streams = np.arange(footprints.shape[1]), np.maximum(pieces[rows, in_step], 1)
    jumps = (pieces > 1.5 * streams[:, None]) & (positions < in_step[:, None])
    length = footprints[rows, np.where(jumps, positions + 1, 0).max(axis=1)] / streams
    return np.asarray(np.clip(length, CACHE_LINE_BYTES, PAGE_BYTES))


@dataclass(frozen=True)
class Surroundings:
    """What the rest of the program puts in the caches that one nest uses, for each candidate."""

    is_host: Array
    runs: Array
    extents: Array
    """``[candidate, axis]``: what one run covers."""
    program_bytes: Array
    """The size of the buffers that outlive a host's block."""
    block_bytes: Array
    """The bytes that one run of this nest and of the others in its host's block touch."""
    fresh: list[Array]
    """For each region, the fraction that a run is the first in a long time to touch."""


def surroundings_of(stages: Sequence[Tilings], arguments: Collection[str]) -> list[Surroundings]:
    hosts = np.array([t.host for t in stages])
    numbers = np.arange(len(stages))[:, None]
    is_host, groups = (hosts == numbers[:, None]).any(axis=1), np.where(hosts < 0, numbers, hosts)
    extents = [
        np.where(own[:, None], t.block, t.extents) for own, t in zip(is_host, stages, strict=True)
    ]
    sizes = {region.buffer: region.bytes for t in stages for region in t.nest.regions}
    index = {buffer: n for n, buffer in enumerate(sizes)}
    touched = np.zeros((len(stages), len(sizes), hosts.shape[1]))
    is_local = np.zeros(touched.shape[1:], bool)
    for n, tilings in enumerate(stages):
        for region in tilings.nest.regions:
            touched[n, index[region.buffer]] += footprint(region, extents[n])
            if region.is_written and region.buffer not in arguments:
                # A reduction's result stays in registers on its way to a fused epilogue.
                is_accumulator = region.buffer != tilings.nest.result.buffer
                is_accumulator &= bool(tilings.nest.epilogue_operands)
                is_local[index[region.buffer]] = (
                    (tilings.host != NO_HOST) | is_accumulator | tilings.is_result_local
                )
    program_bytes, found = np.array(list(sizes.values()), float) @ ~is_local, []
    for n, tilings in enumerate(stages):
        together = touched * (groups == groups[n])[:, None]
        runs = tilings.repeats / np.where(is_host[n], tilings.largest_share, 1)
        is_warm, fresh = is_local | together[:n].any(axis=0), []
        for region in tilings.nest.regions:
            share = np.minimum(region.bytes / (runs * touched[n, index[region.buffer]]), 1)
            fresh.append(np.where(runs > 1, share, 1) * ~is_warm[index[region.buffer]])
        block_bytes = together.max(axis=0).sum(axis=0)
        found.append(Surroundings(is_host[n], runs, extents[n], program_bytes, block_bytes, fresh))
    return found


def _miss_rate(working_set: Array, cache_bytes: int) -> Array:
    """A cache loses a working set gradually, from somewhat below its own size."""
    return np.clip((working_set / cache_bytes - 0.6) / 0.9, 0, 1)


class _Loops:
    """The loops of one run, from the outermost. Position n also stands for all inside it."""

    def __init__(self, tilings: Tilings, around: Surroundings) -> None:
        nest, count, axes = tilings.nest, len(tilings.sizes), len(tilings.nest.extents)
        sizes, self.candidates = tilings.sizes.astype(float), np.arange(count)
        sizes[:, OUTER][around.is_host[:, None] & nest.is_spatial] = 1
        order = np.argsort(tilings.positions.reshape(count, -1), axis=1)
        self.positions = np.take_along_axis(tilings.positions.reshape(count, -1), order, axis=1)
        loops = np.take_along_axis(sizes.reshape(count, -1), order, axis=1)
        factors = np.where(
            (order % max(axes, 1))[..., None] == np.arange(axes), loops[..., None], 1
        )
        factors = np.concatenate([factors, np.ones((count, 1, axes))], axis=1)
        covered = np.cumprod(factors[:, ::-1], axis=1)[:, ::-1]
        self.tiles = np.minimum(covered, around.extents[:, None])
        """``[candidate, position, axis]``: how much of each axis the loops cover."""
        self.trips = around.extents.prod(axis=1)[:, None] / self.tiles.prod(axis=2)

    def inside(self, position: Array) -> Array:
        return np.asarray((self.positions <= position[:, None]).sum(axis=1))


def _copies(tilings: Tilings, loops: _Loops, around: Surroundings) -> tuple[Features, Array, Array]:
    """Returns the features of packing, the copies' footprints, and where each source is last read.

    That is ``[candidate, operand]``, the position from which on a copy stands in for it.
    """
    nest, rows, vector = tilings.nest, loops.candidates, tilings.vector_axis
    copied, moves, arithmetic, guards, kept = (np.zeros(len(rows)) for _ in range(5))
    footprints = np.zeros(loops.trips.shape)
    replaced = np.full((len(rows), len(nest.operands)), loops.trips.shape[1])
    is_laid_out = np.zeros(replaced.shape, bool)
    for n, factor in enumerate(nest.factors):
        is_packed, is_whole = (
            tilings.packing[:, n] != UNPACKED,
            tilings.packing[:, n] == PACKED_WHOLE,
        )
        if not is_packed.any():
            continue
        first, source = factor.operands[0], nest.operands[factor.operands[0]]
        itemsize = numpy_type(tilings.packed_types.get(n, factor.dtype)).itemsize
        depth, elements = (
            loops.inside(tilings.pack_positions(n)),
            loops.tiles[..., factor.uses].prod(axis=2),
        )
        size = elements[rows, depth] * is_packed
        footprints += np.minimum(elements, size[:, None]) * itemsize
        for number in factor.operands:
            is_first = is_packed & ~is_laid_out[:, number]
            replaced[is_first, number] = np.where(is_whole, -1, depth)[is_first]
        whole = np.array(nest.extents)[factor.uses].prod() / around.runs
        moved = np.where(is_whole, whole, size * loops.trips[rows, depth])
        moved *= ~(is_whole & all(nest.operands[k].is_constant for k in factor.operands))
        # A copy moves whole vectors if its source is contiguous along the vector axis or along the
        # last axis. In the second case it may have to transpose them by shuffles.
        stride, lanes = at_axis(source.strides, vector, 0), np.full(len(rows), nest.lanes)
        # A factor that is broadcast is copied along its rows, which may be as short as a window.
        lanes = np.where(
            at_axis(factor.uses, vector, False), lanes, np.minimum(lanes, nest.extents[-1])
        )
        by_vectors = at_axis(factor.uses, vector, False) | source.is_contiguous
        extra = np.where(by_vectors, moves_for(stride, lanes), 2 * lanes)
        extra = np.minimum(extra, np.log2(lanes) + 1) if source.is_contiguous else extra
        extra = extra + _SHORT_ROW_MOVES * (lanes < nest.lanes)
        copied += moved * itemsize
        moves += moved / lanes * extra * ~is_laid_out[:, first]
        if factor.work is not None:
            arithmetic += (
                moved / np.where(by_vectors, lanes, 1) * instructions_in(factor.work, lanes)
            )
            guards += moved / lanes * (1 + extra) * factor.work.guards
        kept += size * itemsize * (moved > 0)
        is_laid_out[:, first] |= is_packed
    features = {"copied": copied, "copy_moves": moves, "copy_arithmetic": arithmetic}
    return features | {"copy_guards": guards, "packed_bytes": kept}, footprints, replaced


def _cold_bytes(
    tilings: Tilings, loops: _Loops, in_block: Array, in_step: Array, threads: Array
) -> Array:
    """Returns the bytes of constants that the threads together wait for, if none is in cache.

    Where a serial loop reuses a packed panel, the next one is prefetched, so only the first counts.
    """
    nest, waited = tilings.nest, np.zeros(len(threads))
    grows, positions = loops.tiles[:, :-1] > loops.tiles[:, 1:], np.arange(loops.tiles.shape[1] - 1)
    for n, factor in enumerate(nest.factors):
        if factor.work is None and (operand := nest.operands[factor.operands[0]]).is_constant:
            is_reusing = grows[..., ~factor.uses].any(axis=2) & (positions < in_step[:, None])
            innermost = np.where(is_reusing, positions, -1).max(axis=1)
            panel = loops.tiles[loops.candidates, innermost + 1][:, factor.uses].prod(axis=1)
            panel, whole = panel * operand.itemsize, operand.bytes
            is_prefetched = (tilings.packing[:, n] == PACKED_WHOLE) & (innermost >= in_block)
            is_prefetched &= is_prefetched_panel(panel, whole)
            # The threads divide the first axis that has several blocks.
            first = np.argmax(tilings.sizes[:, OUTER] > 1, axis=1)
            is_shared = ~factor.uses[first] | (tilings.host != NO_HOST)
            waited += np.where(
                is_prefetched, panel * threads, whole * np.where(is_shared, threads, 1)
            )
    return waited


def describe(tilings: Tilings, cpu: CpuHardware, around: Surroundings) -> Features:
    nest, loops = tilings.nest, _Loops(tilings, around)
    rows, (f, total, replaced) = loops.candidates, _copies(tilings, loops, around)
    positions, last_read = (
        np.arange(total.shape[1]),
        dict(zip((o.buffer for o in nest.operands), replaced.T, strict=True)),
    )
    whole, fresh, written, pieces, streams = (np.zeros(len(rows)) for _ in range(5))
    in_step = loops.inside(
        tilings.positions[:, INNER].min(axis=1, initial=np.iinfo(np.int32).max) - 1
    )
    in_block = loops.inside(tilings.positions[:, OUTER].max(axis=1, initial=-1))
    restarts = np.zeros(total.shape)
    for region, share in zip(nest.regions, around.fresh, strict=True):
        own = footprint(region, loops.tiles)
        is_read = (
            positions <= last_read[region.buffer][:, None] if region.buffer in last_read else 1
        )
        total += own * is_read
        whole += own[:, 0] * (1 + region.is_written / 2)
        fresh += own[:, 0] * (1 + region.is_written / 2) * share
        written += own[:, 0] * region.is_written
        streams += own[:, 0] * _spans(region, loops.tiles[rows, in_step])[:, :-1].prod(axis=1)
        # The prefetcher starts again at each piece, as far as the outer loops do not continue it.
        contiguous = _contiguous_bytes(region, loops.tiles)
        pieces += own[:, 0] * share / contiguous[rows, in_block]
        restarts += own * is_read / _stream_bytes(own, contiguous, in_step)[:, None]
    threads = np.where(tilings.is_parallel, cpu.threads, 1)
    block_bytes = (around.block_bytes + f["packed_bytes"]) / np.where(around.runs > 1, 1, threads)
    # In L3, a block competes with the other threads' blocks, and with the arguments.
    rivals = block_bytes * (threads - 1) + np.minimum(around.program_bytes, cpu.caches[2] / 2)
    in_l3 = block_bytes + rivals * (around.runs > 1)
    for level, size in enumerate(cpu.caches, 1):
        # Find the outermost loop whose footprint fits in the cache. The loop just outside it also
        # fetches each element only once, because its successive iterations find shared data there.
        fitting = (total > _USABLE_FRACTION * size).sum(axis=1).clip(max=total.shape[1] - 1)
        again = (total * loops.trips)[rows, np.maximum(fitting - 1, 0)] - total[:, 0]
        in_program = _miss_rate(around.program_bytes / (threads if level < 3 else 1), size)
        in_block_only = _miss_rate(block_bytes if level < 3 else in_l3, size)
        first = fresh * in_program + (whole - fresh) * in_block_only
        f[f"misses_l{level}"] = first + np.maximum(again, 0)
        if level < 3:
            repeated = (restarts * loops.trips)[rows, np.maximum(fitting - 1, 0)] - restarts[:, 0]
            f[f"restarts_l{level}"] = np.maximum(repeated, 0)
            f[f"restarts_l{level}"] += restarts[:, 0] * first / np.maximum(whole, 1)
    in_tile = np.minimum(in_block + nest.spatial_count, total.shape[1] - 1)
    packed_bytes = f.pop("packed_bytes")
    return f | {
        "cold_bytes": _cold_bytes(tilings, loops, in_block, in_step, threads),
        "pieces": pieces * _miss_rate(around.program_bytes / threads, cpu.caches[1]),
        "piece_bytes": np.minimum(fresh / np.maximum(pieces, 1e-9), 1 << 16),
        "streams": streams / np.maximum(whole, 1),
        "written_share": written / np.maximum(whole, 1),
        "block_in_l2": total[rows, in_block] / cpu.caches[1],
        "panel_in_l2": total[rows, np.minimum(in_block + 1, in_tile)] / cpu.caches[1],
        "tile_in_l1": total[rows, in_tile] / cpu.caches[0],
        "step_lines": total[rows, in_step] / CACHE_LINE_BYTES,
        "packed_in_l2": packed_bytes / cpu.caches[1],
        "group_in_l1": block_bytes / cpu.caches[0],
        "group_in_l2": block_bytes / cpu.caches[1],
        "program_in_l2": around.program_bytes / cpu.threads / cpu.caches[1],
        "program_in_l3": around.program_bytes / cpu.caches[2],
    }
