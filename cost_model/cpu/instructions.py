"""Features of the innermost loop of a CPU tiling: its arithmetic, loads, stores and registers.

Counts are for one iteration of that loop, with all that is unrolled in it, averaged over the tiles.
"""

from functools import cached_property

import numpy as np

from tilewright.programs.dtypes import Array
from tilewright.targets.cpu.passes.math_functions import INSTRUCTION_COUNTS

from ..loop_nest import Features, Operand, Work, at_axis
from .hardware import CACHE_LINE_BYTES, PAGE_BYTES, CpuHardware
from .tilings import INNER, MIDDLE, OUTER, UNPACKED, Tilings

_SCALAR_CALL_INSTRUCTIONS = 50
_MIN_TRANSPOSED_ROWS = 4
_VECTORS_IN_PASSING = 4
"""So many of a step's loads can take turns in the registers with no spill."""
_PAGES_IN_THE_TLB = 16
"""What one operand can count on, in the first level."""
_PAGES_FOR_AN_ALIASED_ROW = 4
MAX_SHUFFLED_STRIDE = 4
"""Lanes up to this many elements apart are loaded as whole vectors, and then shuffled."""


def instructions_in(work: Work, lanes: Array | int) -> Array:
    """Inner loops, and math functions that have no vector form, run one lane at a time."""
    inline = work.operations + sum(INSTRUCTION_COUNTS.get(name, 0) for name in work.calls)
    calls = sum(name not in INSTRUCTION_COUNTS for name in work.calls)
    scalar = np.multiply(calls * _SCALAR_CALL_INSTRUCTIONS, lanes)
    return np.asarray(inline * np.where(work.has_loops, lanes, 1) + scalar)


def moves_for(stride: Array, lanes: Array, is_transposed: Array | bool = False) -> Array:
    """Returns the extra instructions that move one vector whose lanes have some stride.

    ``is_transposed`` says that neighbouring vectors are contiguous, and so are shuffled together.
    """
    distance = np.abs(stride)
    shuffled = np.where(stride < 0, 1, 2 * np.maximum(distance - 1, 0))
    gathered = np.where(is_transposed, np.log2(lanes) + 1, 2 * lanes)
    return np.where(distance > MAX_SHUFFLED_STRIDE, gathered, shuffled) * (lanes > 1)


class _InnermostLoop:
    def __init__(self, tilings: Tilings, cpu: CpuHardware) -> None:
        self.tilings, self.nest, self.cpu = tilings, tilings.nest, cpu
        self.is_vector, inner = tilings.mask(tilings.vector_axis), tilings.sizes[:, INNER]
        self.lanes = np.minimum(self.nest.lanes, at_axis(inner, tilings.vector_axis, 1))
        per_instruction = np.where(self.is_vector, self.nest.lanes * tilings.lane_terms[:, None], 1)
        if self.nest.reduction_axes:
            per_instruction[:, self.nest.reduction_axes[-1]] *= tilings.dot_length
        self.tiles = np.ceil(tilings.extents / inner)
        self.full = np.ceil(inner / per_instruction)
        """``[candidate, axis]``: the copies of the code along each axis, in a whole tile."""
        whole, rest = np.divmod(tilings.extents, inner)
        self.mean = (whole * self.full + np.ceil(rest / per_instruction)) / self.tiles
        loops = np.where(tilings.sizes[:, MIDDLE] > 1, tilings.positions[:, MIDDLE], -1)
        has_loop = loops.max(axis=1, initial=-1) >= 0
        self.axis = np.where(has_loop, np.argmax(np.c_[loops, np.full(len(loops), -1)], axis=1), -1)
        self.trips = at_axis(tilings.sizes[:, MIDDLE], self.axis, 1)

    def count(self, uses: Array) -> Array:
        """How often a value is computed. A few that the loop does not change are hoisted out."""
        copies = self.mean[:, uses].prod(axis=1)
        is_hoisted = ~at_axis(uses, self.axis, True) & (copies <= self.cpu.registers / 2)
        return np.asarray(copies / np.where(is_hoisted, self.trips, 1))

    def held(self, uses: Array) -> Array:
        """Counts the registers for a value that stays live from one use in the tile to the next."""
        t, count, held = self.tilings, np.ones(len(self.axis)), np.zeros(len(self.axis))
        # From the inside out, an axis that reuses the value keeps all of it that lies within.
        for axis in (t.vector_axis, t.column_axis, t.row_axis):
            copies, is_used = at_axis(self.full, axis, 1), at_axis(uses, axis, True)
            held = np.where(~is_used & (copies > 1), count, held)
            count = count * np.where(is_used, copies, 1)
        return held

    def offsets_beside(self, operand: Operand) -> list[Array]:
        """Returns how far away a stencil's loads are that move as an operand does, itself too."""
        others = [operand] if self.nest.has_reduction else self.nest.operands
        return [
            other.lowest - operand.lowest
            for other in others
            if other.buffer == operand.buffer
            and np.array_equal(other.coefficients, operand.coefficients)
        ]

    def fresh_share(self, operand: Operand) -> Array | float:
        """Returns the share of an operand's loads that no other row of a stencil's tile makes."""
        if len(offsets := self.offsets_beside(operand)) == 1:
            return 1
        rows = at_axis(self.full, self.tilings.row_axis, 1)
        known, most = {tuple(offset) for offset in offsets}, int(rows.max())
        gaps = [
            next((n for n in range(1, most) if tuple(step * n) in known), most)
            for step in operand.coefficients.T
        ]
        return np.asarray(np.minimum(at_axis(np.array(gaps), self.tilings.row_axis, 1) / rows, 1))

    @cached_property
    def step_vectors(self) -> Array:
        """Counts the tile's vectors, and those that one step of the reduction loads for it."""
        in_step = self.nest.is_spatial | self.is_vector
        counts = (np.where(in_step & o.uses, self.full, 1).prod(axis=1) for o in self.nest.operands)
        return np.asarray(sum(counts))

    def repeated_share(self, operand: Operand) -> Array:
        """Returns the share of an operand's loads that repeat others in a tile, as windows do."""
        distinct = np.ones(len(self.axis))
        for row in (row for row in np.abs(operand.coefficients) if np.count_nonzero(row) > 1):
            copies = np.where(self.is_vector | (row == 0), 1, self.full)
            span = 1 + (copies - 1) @ row / np.gcd.reduce(row)
            distinct *= np.minimum(span / copies.prod(axis=1), 1)
        return 1 - distinct

    def moves(self, operand: Operand, is_in_loop: bool) -> Array:
        """Counts the extra instructions for each vector of an operand that is not packed."""
        is_transposed = (self.full[:, operand.strides == 1] >= _MIN_TRANSPOSED_ROWS).any(axis=1)
        if is_in_loop:
            is_copy = len(self.nest.operands) == 2 and not self.nest.has_reduction
            is_transposed = is_copy & (at_axis(operand.strides, self.axis, 0) == 1)
        stride = at_axis(operand.strides, self.tilings.vector_axis, 0)
        return moves_for(stride, self.lanes, np.asarray(is_transposed))

    def aliasing(self, operand: Operand) -> tuple[Array, Array]:
        """Counts the lines that compete for one set of the cache: in a tile, and along the loop."""
        strides = np.abs(operand.strides) * operand.itemsize
        # Rows a page apart all fall in one set. At half a page, every second one does.
        shares = np.gcd(strides, PAGE_BYTES) / PAGE_BYTES * (strides >= CACHE_LINE_BYTES)
        in_tile = np.maximum(self.tilings.sizes[:, INNER] * shares, 1).prod(axis=1)
        along_loop = in_tile * self.trips * at_axis(shares, self.axis, 0)
        # The pages of a very tall tile evict each other from the TLB in the same way.
        pages = np.maximum(self.tilings.sizes[:, INNER] * np.minimum(strides / PAGE_BYTES, 1), 1)
        pages = pages.prod(axis=1)
        in_tlb = np.where(pages > _PAGES_IN_THE_TLB, pages / _PAGES_FOR_AN_ALIASED_ROW, 0)
        return np.maximum(in_tile, in_tlb) - 1, along_loop


def _operand_features(loop: _InnermostLoop) -> Features:
    """Counts the loads, the stores, and the arithmetic, less what packing has taken over."""
    nest, tilings, vector = loop.nest, loop.tilings, loop.tilings.vector_axis
    loads, stores, moves, held, aliased, crowded = (np.zeros(len(vector)) for _ in range(6))
    repeated, overflow = np.zeros(len(vector)), np.zeros(len(vector))
    is_packed = np.zeros((len(vector), len(nest.operands)), bool)
    per_instance, shared = instructions_in(nest.work, loop.lanes), np.zeros(len(vector))
    guards = nest.work.guards
    # A factor with arithmetic comes later than its loads, and replaces them.
    for n, factor in reversed(list(enumerate(nest.factors))):
        is_here = (tilings.packing[:, n] != UNPACKED) & ~is_packed[:, factor.operands[0]]
        loads += is_here * loop.count(factor.uses)
        held += is_here * loop.held(factor.uses)
        is_packed[:, factor.operands] |= is_here[:, None]
        if factor.work is not None:
            own = instructions_in(factor.work, loop.lanes)
            per_instance = np.maximum(per_instance - own, 1)
            shared += ~is_here * own * loop.count(factor.uses)
            guards = max(guards - factor.work.guards, 0)
    for n, operand in enumerate(nest.operands):
        if operand.is_written and nest.has_reduction and not operand.uses[~nest.is_spatial].any():
            continue
        stride, count = (
            at_axis(operand.strides, vector, 0),
            loop.count(operand.uses) * ~is_packed[:, n],
        )
        count = count * loop.fresh_share(operand)
        # NumPy does not align arrays to cache lines, so many vectors straddle two lines.
        straddling = (stride == 1) * loop.lanes * operand.itemsize / CACHE_LINE_BYTES
        (stores if operand.is_written else loads)[:] += count * (1 + straddling)
        if not operand.is_written and (share := loop.repeated_share(operand)).any():
            # They are made again if a step would not fit in registers. LLVM then orders the steps
            # badly, and spills a tile that has many broadcast values.
            excess = loop.step_vectors - loop.cpu.registers
            repeated += count * (1 + straddling) * share * (excess <= 0)
            is_shared = (count * share > 0) & (stride == 0) & (at_axis(loop.full, vector, 1) > 1)
            overflow += is_shared * np.maximum(excess - _VECTORS_IN_PASSING, 0)
        # A dot product that reads its operands in place has to widen or bias them.
        moves += count * (loop.moves(operand, is_in_loop=True) + (tilings.lane_terms > 1))
        held += ~is_packed[:, n] * loop.held(operand.uses)
        in_tile, along_loop = loop.aliasing(operand)
        aliased += ~is_packed[:, n] * in_tile / len(loop.offsets_beside(operand))
        crowded += ~is_packed[:, n] * along_loop
    arithmetic = np.where(
        tilings.dot_length * tilings.lane_terms > 1, 1, per_instance
    ) * loop.mean.prod(axis=1)
    return {
        "arithmetic": arithmetic,
        "shared_arithmetic": shared,
        "guards": guards * loop.mean.prod(axis=1) * nest.has_reduction,
        "loads": loads,
        "repeated_loads": repeated,
        "stores": stores,
        "moves": moves,
        "held": held,
        "overflow": overflow,
        "aliased_rows": aliased,
        "lines_in_a_set": crowded,
    }


def describe(tilings: Tilings, cpu: CpuHardware) -> Features:
    loop, nest, vector = _InnermostLoop(tilings, cpu), tilings.nest, tilings.vector_axis
    f, is_row = _operand_features(loop), nest.is_spatial & ~loop.is_vector
    in_tile = nest.is_spatial | loop.is_vector
    accumulators = np.where(in_tile, loop.full, 1).prod(axis=1)
    results = np.where(in_tile, loop.mean, 1).prod(axis=1)
    registers = accumulators * nest.has_reduction + np.maximum(f.pop("held"), 1)
    overflow = f.pop("overflow")
    width, tile_width = (at_axis(x, vector, 1) for x in (tilings.extents, tilings.sizes[:, INNER]))
    last_width = (width - 1) % tile_width % nest.lanes + 1
    depth_blocks = tilings.sizes[:, OUTER, ~nest.is_spatial].prod(axis=1)
    read = (o for o in nest.epilogue_operands if not o.is_written)
    epilogue = instructions_in(nest.epilogue_work, loop.lanes) + sum(
        loop.moves(o, False) for o in read
    )
    # Where the lanes hold terms, their sums are gathered into vectors for the epilogue.
    sums = np.ceil(results / at_axis(loop.mean, vector, 1) / loop.lanes)
    return f | {
        "iterations": loop.tiles.prod(axis=1),
        "trips": loop.trips,
        "tiles": loop.tiles[:, nest.is_spatial].prod(axis=1) * depth_blocks,
        "depth_blocks": depth_blocks,
        "dot_length": tilings.dot_length * tilings.lane_terms,
        "tile_rows": np.where(is_row, loop.full, 1).prod(axis=1),
        "tile_columns": at_axis(loop.full, tilings.column_axis, 1),
        "tile_vectors": at_axis(loop.full, vector, 1),
        "unrolled": np.where(in_tile, 1, loop.mean).prod(axis=1),
        "accumulators": results,
        "tail_waste": 1 - results / accumulators,
        "lanes_used": width
        / (at_axis(loop.mean * loop.tiles, vector, 1) * nest.lanes * tilings.lane_terms),
        "partial_vectors": (last_width < nest.lanes) * (vector >= 0) / np.ceil(width / nest.lanes),
        "register_pressure": registers / cpu.registers,
        "spilled": np.maximum(registers - cpu.registers, overflow),
        "reuse": f["arithmetic"] / np.maximum(f["loads"] + f["moves"], 0.5),
        "lanes_hold_terms": vector >= nest.spatial_count,
        "result_moves": loop.moves(nest.result, is_in_loop=False) * nest.has_reduction,
        "epilogue_instructions": epilogue * np.where(vector >= nest.spatial_count, sums, results),
        "has_reduction": np.full(len(vector), nest.has_reduction),
        "is_float": np.full(len(vector), "float" in nest.operands[-1].dtype),
        "itemsize": np.full(len(vector), cpu.vector_bytes / nest.lanes),
        "vector_outside": at_axis(tilings.positions[:, MIDDLE], vector, -1)
        == tilings.positions[:, MIDDLE].min(axis=1, initial=np.iinfo(np.int64).max),
    }
