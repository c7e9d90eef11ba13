"""The knobs of a stage that is a dispatch of its own, and the mappings that they stand for.

Two axes are tiled: x, along which neighbouring threads lie, and y. Every other spatial axis is
divided among workgroups. Where threads share a reduction, x is a reduction axis. A knob's value is
an upper bound: it is reduced until the mapping fits the nest and the device's limits.
"""

import math
from dataclasses import replace

import numpy as np

from tilewright.cost_model.gpu.mappings import (
    ACROSS_THREADS,
    IN_DOTS,
    IN_THREAD,
    ON_MATRICES,
    VECTOR,
    Mappings,
    reducing_bytes,
)
from tilewright.cost_model.loop_nest import at_axis
from tilewright.programs.dtypes import Array
from tilewright.targets.spirv.codegen.dot_products import DOT_FEATURES, byte_factors
from tilewright.targets.spirv.profile import Profile

from ..base import Knob
from ..staged_space import KnobReader
from ..stages import Stage
from .limits import (
    MAX_TILE_INSTRUCTIONS,
    POWERS_OF_TWO,
    ceil_pow2,
    epilogue_length,
    floor_pow2,
    instance_length,
    smallest,
)
from .matrices import matrix_mappings, matrix_size
from .staging import MAX_WINDOW, StagingRule

_MAX_UNROLL = {"cpu": 8, "gpu": 16}
"""By the kind of device."""
_MULTIPLIES_PER_UNROLL = 64
"""An unrolled loop body has at most this many multiplications, times the longest unrolling."""
_SUBGROUP_COLUMNS = 8
"""With this many threads side by side, a subgroup's tile is about square, and so loads least."""
_MIN_SHARED_TERMS, _MAX_INNER_TERMS = 8, 32


def unroll_knob(profile: Profile) -> Knob:
    return Knob("unroll", tuple(n for n in POWERS_OF_TWO if n <= _MAX_UNROLL[profile.kind]))


def unrolled_terms(knob: KnobReader, stage: Stage, profile: Profile, tile: Array) -> Array:
    """Returns how many iterations of the last reduction axis are unrolled around a tile."""
    most = _MULTIPLIES_PER_UNROLL * _MAX_UNROLL[profile.kind]
    most = min(most, int(MAX_TILE_INSTRUCTIONS / instance_length(stage)))
    unroll = np.minimum(knob("unroll", 1), floor_pow2(most // tile))
    terms = stage.extents_in_focus[-1] if stage.has_reduction else 1
    return (
        np.where(unroll > 1, terms, 1)
        if terms <= MAX_WINDOW
        else np.minimum(unroll, ceil_pow2(terms))
    )


def shared_terms_axis(stage: Stage) -> int | None:
    """Returns the reduction axis that threads can share. Each takes all of the axes after it.

    Those are short, such as the bytes of a group of quantized weights, and their fields.
    """
    for axis in stage.reduction_axes:
        inner = math.prod(stage.extents[axis + 1 :])
        is_short = (
            inner <= _MAX_INNER_TERMS and inner * instance_length(stage) <= MAX_TILE_INSTRUCTIONS
        )
        if is_short and stage.extents[axis] >= _MIN_SHARED_TERMS:
            return axis
    return None


class StageMapper:
    """The knobs of one stage, and the mappings that their values stand for."""

    def __init__(self, stage: Stage, profile: Profile) -> None:
        self.stage, self.matrix, self._profile = stage, matrix_size(stage, profile), profile
        self._reduces = stage.is_one_update and stage.has_reduction
        self._staging, self._length = StagingRule(stage, profile), instance_length(stage)
        self._terms_axis = shared_terms_axis(stage) if self._reduces else None
        # Trials are recorded under these names.
        choices = {
            "x axis": stage.spatial_axes[-3:] or [-1],
            "y axis": range(max(1, len(stage.spatial_axes[-4:]) - 1)),
            "threads x": POWERS_OF_TWO,
            **dict.fromkeys(("threads y", "columns", "rows"), POWERS_OF_TWO[:6]),
        }
        self.knobs = [Knob(name, tuple(values)) for name, values in choices.items()]
        if self._reduces:
            has_dots = DOT_FEATURES.issubset(profile.features) and byte_factors(stage.body)
            modes = {
                IN_THREAD: True,
                ACROSS_THREADS: self._terms_axis is not None,
                ON_MATRICES: self.matrix,
                IN_DOTS: has_dots and stage.extents[-1] % VECTOR == 0 and not stage.is_symbolic[-1],
            }
            self.knobs += [Knob("mode", tuple(n for n in modes if modes[n])), unroll_knob(profile)]
            is_free = profile.kind == "gpu" and len(stage.spatial_axes) > 1
            self.knobs.append(Knob("subgroup tile", (0, 1) if is_free else (0,), default=0))
        self.knobs += self._staging.knobs()

    def mappings(self, knob: KnobReader) -> Mappings:
        """Turns the knob values of many candidates into mappings within the device's limits."""
        stage, mode = self.stage, knob("mode", IN_THREAD)
        x_axis, y_axis = self._tiled_axes(knob, mode)
        extents = np.array(stage.extents_in_focus, int)
        width, height = (at_axis(extents, axis, 1) for axis in (x_axis, y_axis))
        inner = math.prod(stage.extents[(self._terms_axis or 0) + 1 :])
        columns, rows = self._thread_tile(knob, mode, width, height, inner)
        threads_x, threads_y, rows = self._workgroup(knob, mode, width / columns, height, rows)
        unroll = unrolled_terms(knob, stage, self._profile, rows * columns)
        is_narrow = (knob("subgroup tile", 0) == 1) & (mode != ACROSS_THREADS) & (threads_y > 1)
        is_narrow &= threads_x <= _SUBGROUP_COLUMNS * self._profile.limits["workgroup_z"]
        direct = Mappings.direct(
            stage,
            mode=mode,
            x_axis=x_axis,
            y_axis=y_axis,
            threads_x=threads_x,
            threads_y=threads_y,
            lanes_x=np.where(is_narrow, np.minimum(threads_x, _SUBGROUP_COLUMNS), threads_x),
            columns=columns,
            rows=rows,
            unroll=np.select(
                [mode == ACROSS_THREADS, mode == IN_DOTS],
                [inner, VECTOR * floor_pow2(unroll)],
                unroll,
            ),
        )
        if (mode == IN_DOTS).any():
            # A word holds neighbouring terms, so neighbouring threads take neighbouring columns.
            ones, unroll = np.ones_like(mode), np.gcd(direct.unroll, stage.extents[-1])
            in_words = replace(direct, width_x=ones, width_y=ones, unroll=unroll, depth=unroll)
            direct = in_words.where(mode == IN_DOTS, direct)
        if self.matrix is not None:
            on_matrices = matrix_mappings(knob, stage, self.matrix, self._profile)
            direct = on_matrices.where(mode == ON_MATRICES, direct)
        room = self._profile.limits["shared_bytes"] - reducing_bytes(stage, direct)
        return self._without_scattered_dots(self._staging.decide(knob, direct, room))

    def _without_scattered_dots(self, m: Mappings) -> Mappings:
        """A dot product needs aligned neighbours in both operands, which staging may provide."""
        for n, operand in enumerate(self.stage.operands[:-1]):
            is_in_words = operand.is_contiguous and not (operand.strides[:-1] % VECTOR).any()
            if not is_in_words and (is_lost := (m.mode == IN_DOTS) & (m.staged[:, n] == 0)).any():
                ones = np.ones_like(m.mode)
                plain = replace(
                    m, mode=IN_THREAD * ones, staged=0 * m.staged, unroll=ones, depth=ones
                )
                m = plain.where(is_lost, m)
        return m

    def _tiled_axes(self, knob: KnobReader, mode: Array) -> tuple[Array, Array]:
        """Returns the x and y axes. The "y axis" knob counts outwards over the axes but x."""
        spatial, first, is_across = (
            self.stage.spatial_axes,
            knob("x axis", 0),
            mode == ACROSS_THREADS,
        )
        others = {x: [*(a for a in reversed(spatial) if a != x), -1] for x in (*spatial, -1)}
        pairs = zip(first.tolist(), knob("y axis", 0).tolist(), strict=True)
        second = np.array([others[x][min(n, len(others[x]) - 1)] for x, n in pairs], np.int64)
        return np.where(is_across, self._terms_axis or 0, first), np.where(is_across, first, second)

    def _thread_tile(
        self, knob: KnobReader, mode: Array, width: Array, height: Array, inner: int
    ) -> tuple[Array, Array]:
        """Returns the columns and rows of one thread's tile, which must be short to unroll."""
        useful = 256 if self._reduces else 1 if self.stage.has_reduction else 32
        is_across = mode == ACROSS_THREADS
        length = np.maximum(
            self._length * np.where(is_across, inner, 1), epilogue_length(self.stage)
        )
        size = floor_pow2(np.minimum(useful, MAX_TILE_INSTRUCTIONS / length))
        max_columns, max_rows = (
            np.where(is_across, n, size) for n in (1 if inner > 1 else VECTOR, 8)
        )
        columns = smallest(knob("columns", 1), ceil_pow2(width), max_columns, size)
        return columns, smallest(knob("rows", 1), ceil_pow2(height), max_rows, size // columns)

    def _workgroup(
        self, knob: KnobReader, mode: Array, tiles_x: Array, height: Array, rows: Array
    ) -> tuple[Array, Array, Array]:
        """Returns the threads along x and y, and the rows, cut down to fit in shared memory."""
        limits = self._profile.limits
        max_x = floor_pow2(min(limits["invocations"], limits["workgroup_x"]))
        threads_x = smallest(knob("threads x", 1), ceil_pow2(tiles_x), max_x)
        # Threads that share a reduction each need an element of shared memory for each row.
        max_rows = np.where(
            mode == ACROSS_THREADS, limits["shared_bytes"] // 8 // threads_x, 1 << 20
        )
        rows = np.minimum(rows, floor_pow2(max_rows))
        max_y = smallest(
            limits["invocations"] // threads_x, limits["workgroup_y"], max_rows // rows
        )
        threads_y = smallest(knob("threads y", 1), ceil_pow2(height / rows), floor_pow2(max_y))
        return threads_x, threads_y, rows
