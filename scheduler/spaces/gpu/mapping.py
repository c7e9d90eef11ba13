"""The knobs of one stage on a GPU, and the mappings within the limits that they stand for.

Two axes are tiled: x, along which neighbouring threads lie, and y. Each other independent axis
goes to workgroups. Where threads share a reduction, x is its last axis.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tilewright.cost_model.cpu.features import along
from tilewright.cost_model.gpu import MATRICES, THREADS, TILES, Mappings, shared_bytes
from tilewright.cost_model.loop_nest import Array, LoopNest, Work
from tilewright.targets.spirv.profile import Profile

from ..base import Knob
from ..stages import Stage

_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_LONGEST_UNROLL = {"cpu": 8, "gpu": 16}
_MULTIPLIES_FOR_EACH_UNROLLED = 64
_MOST_INSTRUCTIONS = 2600
"""Of one unrolled tile: past this, drivers take many seconds to compile."""
_CALL = 40
_LONGEST_WINDOW = 7
_MOST_STAGED = 2


def _power_above(size: Array) -> Array:
    return np.asarray(2 ** np.ceil(np.log2(np.maximum(size, 1)))).astype(np.int64)


def _power_below(size: Array) -> Array:
    return np.asarray(2 ** np.floor(np.log2(np.maximum(size, 1)))).astype(np.int64)


def _length(work: Work) -> float:
    return work.operations + _CALL * work.calls


class StageMapper:
    def __init__(
        self, stage: Stage, profile: Profile, prefix: str, matrix: tuple[int, int, int] | None
    ) -> None:
        """``matrix`` is the M, N and K of a cooperative matrix product that fits the stage."""
        self.stage, self.matrix, self._limits, self._prefix = stage, matrix, profile.limits, prefix
        self.nest = LoopNest(
            stage.extents, stage.independent, stage.operands, stage.work, stage.epilogue_work, 1
        )
        self._most_multiplies = _MULTIPLIES_FOR_EACH_UNROLLED * _LONGEST_UNROLL[profile.kind]
        self._free = [axis for axis in range(stage.independent) if stage.extents[axis] > 1]
        self._reduces = stage.commutes and stage.independent < len(stage.extents)
        self._stageable = [
            n
            for n, read in enumerate(stage.packable)
            if read is not None and self._reduces and stage.operands[n].uses[-1]
        ][:_MOST_STAGED]
        choices = {
            "x axis": self._free[-3:] or [-1],
            "y axis": list(range(max(1, len(self._free[-4:]) - 1))),
            "threads x": _POWERS,
            "threads y": _POWERS[:6],
            "columns": _POWERS[:6],
            "rows": _POWERS[:6],
        }
        if self._reduces:
            choices["mode"] = [
                TILES,
                *[THREADS] * (stage.extents[-1] >= 8),
                *[MATRICES] * bool(matrix),
            ]
            choices["unroll"] = [n for n in _POWERS if n <= _LONGEST_UNROLL[profile.kind]]
        if self._stageable:
            choices |= {"depth": _POWERS[2:6], "pad": (0, 1), "double": (0, 1)}
            choices |= {f"stage {n}": (0, 1) for n in self._stageable}
        self.knobs = [Knob(prefix + name, tuple(values)) for name, values in choices.items()]

    def mappings(self, value: Callable[[str], Array], count: int) -> Mappings:
        stage, limits, names = self.stage, self._limits, {knob.name for knob in self.knobs}

        def knob(name: str, default: int = 0) -> Array:
            return (
                value(self._prefix + name)
                if self._prefix + name in names
                else np.full(count, default)
            )

        mode, chosen, extents = (
            knob("mode", TILES),
            knob("x axis"),
            np.array(stage.extents, np.int64),
        )
        others = {x: [*(a for a in reversed(self._free) if a != x), -1] for x in (*self._free, -1)}
        pairs = zip(chosen.tolist(), knob("y axis").tolist(), strict=True)
        second = np.array([others[x][min(n, len(others[x]) - 1)] for x, n in pairs], np.int64)
        is_across, is_matrix = mode == THREADS, mode == MATRICES
        x_axis = np.where(
            is_across, len(extents) - 1, np.where(is_matrix, stage.independent - 1, chosen)
        )
        y_axis = np.where(is_across, chosen, np.where(is_matrix, stage.independent - 2, second))
        width, height = (along(extents, axis, 1) for axis in (x_axis, y_axis))
        has_steps = stage.independent < len(extents)
        longest = max(_length(stage.work), _length(stage.epilogue_work), 1)
        most = _power_below(
            np.array(
                min(256 if self._reduces else 1 if has_steps else 32, _MOST_INSTRUCTIONS / longest)
            )
        )
        columns = np.minimum(
            np.minimum(knob("columns"), _power_above(width)),
            np.where(is_across, np.minimum(most, 4), most),
        )
        rows = np.minimum(np.minimum(knob("rows"), _power_above(height)), most // columns)
        rows = np.where(is_across, np.minimum(rows, 8), rows)
        widest = _power_below(np.array(min(limits["invocations"], limits["workgroup_x"])))
        threads_x = np.minimum(np.minimum(knob("threads x"), _power_above(width / columns)), widest)
        room = np.minimum(limits["invocations"] // threads_x, limits["workgroup_y"])
        # Threads that share a reduction each need a cell of shared memory for each row.
        cells = np.where(is_across, limits["shared_bytes"] // 8 // threads_x, 1 << 20)
        rows = np.minimum(rows, _power_below(cells))
        threads_y = np.minimum(
            np.minimum(knob("threads y"), _power_above(height / rows)),
            _power_below(np.minimum(room, cells // rows)),
        )
        last = stage.extents[-1] if has_steps else 1
        unroll = np.minimum(
            knob("unroll", 1),
            _power_below(
                np.minimum(self._most_multiplies, _MOST_INSTRUCTIONS / max(_length(stage.work), 1))
                // (rows * columns)
            ),
        )
        unroll = np.where(
            mode != TILES, 1, np.where((unroll > 1) & (last <= _LONGEST_WINDOW), last, unroll)
        )
        if self.matrix:
            m, n, _ = self.matrix
            rows = np.where(
                is_matrix, m * np.gcd(np.minimum(knob("rows"), 4), stage.extents[-3] // m), rows
            )
            columns = np.where(
                is_matrix,
                n * np.gcd(np.minimum(knob("columns"), 4), stage.extents[-2] // n),
                columns,
            )
            threads_x, threads_y = (
                np.where(is_matrix, 1, threads) for threads in (threads_x, threads_y)
            )
        staged = np.zeros((count, len(stage.operands)), np.int64)
        for n in self._stageable:
            staged[:, n] = (
                knob(f"stage {n}")
                * (mode == TILES)
                * (threads_x * threads_y > 1)
                * (last > _LONGEST_WINDOW)
            )
        depth = np.maximum(np.minimum(knob("depth", 1), _power_above(np.array(last))), unroll)
        wanted = Mappings(
            mode,
            x_axis,
            y_axis,
            threads_x,
            threads_y,
            columns,
            rows,
            depth,
            unroll,
            staged,
            knob("pad"),
            knob("double"),
        )
        staged = staged * (shared_bytes(self.nest, wanted) <= limits["shared_bytes"])[:, None]
        stages = staged.any(axis=1)
        return replace(
            wanted,
            staged=staged,
            depth=np.where(stages, depth, unroll),
            is_padded=wanted.is_padded * stages,
            is_doubled=wanted.is_doubled * stages,
        )
