"""The knobs of one stage on a GPU, and the mappings that their values stand for.

Two axes are tiled: x, along which neighbouring threads lie, and y. Every other spatial axis is
divided among workgroups. Where threads share a reduction, x is the last reduction axis. A knob's
value is an upper bound: it is reduced until the mapping fits the nest and the device's limits.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from tilewright.cost_model.gpu import ACROSS_THREADS, IN_THREAD, ON_MATRICES, Mappings, shared_bytes
from tilewright.cost_model.loop_nest import at_axis
from tilewright.programs import ir
from tilewright.programs.dtypes import Array
from tilewright.targets.spirv.codegen.cooperative_matrices import multiplied_loads
from tilewright.targets.spirv.profile import MATRIX_VERSION, Profile

from ..base import Knob
from ..staged_space import KnobReader
from ..stages import Stage

_POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MAX_UNROLL = {"cpu": 8, "gpu": 16}
"""By the kind of device."""
_MULTIPLIES_PER_UNROLL = 64
"""An unrolled loop body has at most this many multiplications, times the longest unrolling."""
_MAX_TILE_INSTRUCTIONS = 2600
"""Drivers take many seconds to compile an unrolled tile that is longer than this."""
_INSTRUCTIONS_PER_CALL = 40
_MAX_WINDOW = 7
"""A reduction axis up to this long, such as a convolution's window, unrolls fully or not at all."""
_MAX_STAGED_OPERANDS = 2


def _ceil_pow2(size: Array | float) -> Array:
    return np.asarray(2 ** np.ceil(np.log2(np.maximum(size, 1)))).astype(np.int64)


def _floor_pow2(size: Array | float) -> Array:
    return np.asarray(2 ** np.floor(np.log2(np.maximum(size, 1)))).astype(np.int64)


def _smallest(first: Array, *others: Array | int) -> Array:
    return np.asarray(reduce(np.minimum, others, first))


def _matrix_shape(stage: Stage, profile: Profile) -> tuple[int, int, int] | None:
    """Returns the M, N and K of a cooperative matrix product that tiles a stage exactly, if any."""
    is_product = len(stage.operands) == 3 and 2 <= stage.spatial_count == len(stage.extents) - 1
    if (
        not (stage.is_one_update and is_product)
        or (factors := multiplied_loads(stage.body)) is None
    ):
        return None
    # Over the last three axes, the operands must be indexed like B[k, j] and A[i, k].
    patterns = sorted(operand.uses[-3:].tolist() for operand in stage.operands[:2])
    if patterns != [[False, True, True], [True, False, True]]:
        return None
    # A matrix load needs contiguous rows that start at multiples of 16 bytes.
    for operand in stage.operands[:2]:
        strides = sorted(np.abs(operand.strides[operand.uses]).tolist())
        is_dense = operand.strides.min() >= 0 and strides[0] == 1 and 1 in operand.strides[-3:]
        if not is_dense or any(stride * operand.itemsize % 16 for stride in strides[1:]):
            return None
    types = {(ir.dtype_of(x), stage.dtypes[-1]) for x in factors}
    for m, n, k, *dtypes in profile.matrices if profile.spirv_version >= MATRIX_VERSION else ():
        if types == {tuple(dtypes)} and not np.any(np.array(stage.extents[-3:]) % (m, n, k)):
            return m, n, k
    return None


class StageMapper:
    """The knobs of one stage, and the mappings that their values stand for."""

    def __init__(self, stage: Stage, profile: Profile) -> None:
        self.stage, self.matrix, self._limits = stage, _matrix_shape(stage, profile), profile.limits
        self._max_unroll = _MAX_UNROLL[profile.kind]
        self._instructions = max(stage.work.instructions(_INSTRUCTIONS_PER_CALL), 1)
        self._reduces = stage.is_one_update and stage.has_reduction
        self._reduction_extent = stage.extents[-1] if stage.has_reduction else 1
        moves = np.array(stage.extents) > 1
        reused = (f for f in stage.factors if f.is_packable and (moves & ~f.uses).any())
        stageable = [f.operands[0] for f in reused if self._reduces and not f.work and f.uses[-1]]
        stageable = [n for n in stageable if not stage.operands[n].is_irregular.any()]
        self._stageable = stageable[:_MAX_STAGED_OPERANDS]
        # Trials are recorded under these names.
        choices = {
            "x axis": stage.spatial_axes[-3:] or [-1],
            "y axis": range(max(1, len(stage.spatial_axes[-4:]) - 1)),
            "threads x": _POWERS_OF_TWO,
            **dict.fromkeys(("threads y", "columns", "rows"), _POWERS_OF_TWO[:6]),
        }
        if self._reduces:
            modes = [IN_THREAD, ACROSS_THREADS] if stage.extents[-1] >= 8 else [IN_THREAD]
            choices["mode"] = [*modes, ON_MATRICES] if self.matrix else modes
            choices["unroll"] = [n for n in _POWERS_OF_TWO if n <= self._max_unroll]
        if self._stageable:
            choices |= {"depth": _POWERS_OF_TWO[2:6], "pad": (0, 1), "double": (0, 1)}
            choices |= {f"stage {n}": (0, 1) for n in self._stageable}
        self.knobs = [Knob(name, tuple(values)) for name, values in choices.items()]

    def mappings(self, knob: KnobReader) -> Mappings:
        """Turns the knob values of many candidates into mappings within the device's limits."""
        mode = knob("mode", IN_THREAD)
        x_axis, y_axis = self._tiled_axes(knob, mode)
        width, height = (at_axis(np.array(self.stage.extents, int), a, 1) for a in (x_axis, y_axis))
        columns, rows = self._thread_tile(knob, mode, width, height)
        threads_x, threads_y, rows = self._workgroup(knob, mode, width / columns, height, rows)
        unroll = self._unroll(knob, mode, rows * columns)
        # Start with nothing in shared memory.
        off, staged = np.zeros_like(mode), np.zeros((len(mode), len(self.stage.operands)), np.int64)
        direct = Mappings(
            mode,
            x_axis,
            y_axis,
            threads_x,
            threads_y,
            columns,
            rows,
            depth=unroll,
            unroll=unroll,
            staged=staged,
            is_padded=off,
            is_double_buffered=off,
        )
        return self._with_staging(knob, self._with_matrix_tiles(knob, direct))

    def _tiled_axes(self, knob: KnobReader, mode: Array) -> tuple[Array, Array]:
        """Returns the x and y axes. The "y axis" knob counts outwards over the axes but x."""
        spatial, count = self.stage.spatial_axes, self.stage.spatial_count
        first = knob("x axis", 0)
        others = {x: [*(a for a in reversed(spatial) if a != x), -1] for x in (*spatial, -1)}
        pairs = zip(first.tolist(), knob("y axis", 0).tolist(), strict=True)
        second = np.array([others[x][min(n, len(others[x]) - 1)] for x, n in pairs], np.int64)
        modes = [mode == ACROSS_THREADS, mode == ON_MATRICES]
        x_axis = np.select(modes, [len(self.stage.extents) - 1, count - 1], first)
        return x_axis, np.select(modes, [first, count - 2], second)

    def _thread_tile(
        self, knob: KnobReader, mode: Array, width: Array, height: Array
    ) -> tuple[Array, Array]:
        """Returns the columns and rows of one thread's tile, which must be short to unroll."""
        epilogue = self.stage.epilogue_work.instructions(_INSTRUCTIONS_PER_CALL)
        useful = 256 if self._reduces else 1 if self.stage.has_reduction else 32
        size = _floor_pow2(min(useful, _MAX_TILE_INSTRUCTIONS / max(self._instructions, epilogue)))
        max_columns, max_rows = (np.where(mode == ACROSS_THREADS, n, size) for n in (4, 8))
        columns = _smallest(knob("columns", 1), _ceil_pow2(width), max_columns, size)
        return columns, _smallest(knob("rows", 1), _ceil_pow2(height), max_rows, size // columns)

    def _workgroup(
        self, knob: KnobReader, mode: Array, tiles_x: Array, height: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """Returns the threads along x and y, and the rows, cut down to fit in shared memory."""
        limits, elements = self._limits, self._limits["shared_bytes"] // 8
        max_x = _floor_pow2(min(limits["invocations"], limits["workgroup_x"]))
        threads_x = _smallest(knob("threads x", 1), _ceil_pow2(tiles_x), max_x)
        # Threads that share a reduction each need an element of shared memory for each row.
        max_rows = np.where(mode == ACROSS_THREADS, elements // threads_x, 1 << 20)
        rows = np.minimum(rows, _floor_pow2(max_rows))
        max_y = _smallest(
            limits["invocations"] // threads_x, limits["workgroup_y"], max_rows // rows
        )
        threads_y = _smallest(knob("threads y", 1), _ceil_pow2(height / rows), _floor_pow2(max_y))
        return threads_x, threads_y, rows

    def _unroll(self, knob: KnobReader, mode: Array, tile_size: Array) -> Array:
        """Returns how many iterations of the last reduction axis are unrolled around the tile."""
        max_multiplies = _MULTIPLIES_PER_UNROLL * self._max_unroll
        max_instances = min(max_multiplies, _MAX_TILE_INSTRUCTIONS / self._instructions)
        unroll = np.minimum(knob("unroll", 1), _floor_pow2(max_instances // tile_size))
        if self._reduction_extent <= _MAX_WINDOW:
            unroll = np.where(unroll > 1, self._reduction_extent, 1)
        return np.where(mode == IN_THREAD, unroll, 1)

    def _with_matrix_tiles(self, knob: KnobReader, mappings: Mappings) -> Mappings:
        """Gives candidates on cooperative matrices one subgroup, and a tile of whole matrices."""
        if self.matrix is None:
            return mappings
        (m, n, _), is_matrix = self.matrix, mappings.mode == ON_MATRICES
        # A tile has up to 4 by 4 matrices, and must divide the extents.
        rows = m * np.gcd(np.minimum(knob("rows", 1), 4), self.stage.extents[-3] // m)
        columns = n * np.gcd(np.minimum(knob("columns", 1), 4), self.stage.extents[-2] // n)
        return replace(
            mappings,
            rows=np.where(is_matrix, rows, mappings.rows),
            columns=np.where(is_matrix, columns, mappings.columns),
            threads_x=np.where(is_matrix, 1, mappings.threads_x),
            threads_y=np.where(is_matrix, 1, mappings.threads_y),
        )

    def _with_staging(self, knob: KnobReader, direct: Mappings) -> Mappings:
        """Copies the chosen operands to shared memory, in the candidates where they all fit."""
        can_share = (direct.mode == IN_THREAD) & (direct.threads_x * direct.threads_y > 1)
        staged = direct.staged.copy()
        for n in self._stageable if self._reduction_extent > _MAX_WINDOW else ():
            staged[:, n] = knob(f"stage {n}", 0) * can_share
        depth = np.minimum(knob("depth", 1), _ceil_pow2(self._reduction_extent))

        def staging_where(is_on: Array) -> Mappings:
            return replace(
                direct,
                staged=staged * is_on[:, None],
                depth=np.maximum(depth * is_on, direct.unroll),
                is_padded=knob("pad", 0) * is_on,
                is_double_buffered=knob("double", 0) * is_on,
            )

        is_wanted = np.asarray(staged.any(axis=1))
        fits = shared_bytes(self.stage, staging_where(is_wanted)) <= self._limits["shared_bytes"]
        return staging_where(is_wanted & fits)
