"""Registers with a partial result in each lane, and the code that combines the lanes.

The lanes of several results are combined together. Each round halves the number of vectors::

    [a0 a1 a2 a3], [b0 b1 b2 b3]        ->  [a0+a1 a2+a3 b0+b1 b2+b3]
    that, and the same of c and d       ->  [a b c d]

So n results take about n additions, and end up side by side, ready for a vector store.
"""

import math
from collections.abc import Sequence
from functools import reduce

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ..vectors.vector_code import SHUFFLED_BYTES, load, next_power_of_two, ramp, shuffle


class LaneAccumulator:
    """A local buffer with an element for each iteration of a tile and of the ``partials`` loops.

    The last of those is vectorized, and any other is unrolled. New buffers go to ``registers``.
    """

    def __init__(
        self, tile: Sequence[Loop], partials: Sequence[Loop], dtype: str, registers: list[Buffer]
    ) -> None:
        self._tile = [ir.replace(loop, kind=ir.UNROLLED) for loop in tile]
        self._partials, self._dtype, self._registers = partials, dtype, registers
        self._width = int(partials[-1].extent)
        self._vectors = math.prod(int(loop.extent) for loop in partials[:-1])
        # A row of the tile is padded, so that its results do not straddle two vectors.
        self._result, self._count = Linear(), 1
        for loop in reversed(tile):
            extent = int(loop.extent)
            self._result += Linear({loop.loop_var: self._count})
            self._count *= next_power_of_two(extent) if self._count == 1 else extent
        index = self._result
        for loop in partials:
            index = index * int(loop.extent) + Linear({loop.loop_var: 1})
        self._buffer = self._new_buffer("held", self._count * self._vectors)
        self.element = tirx.BufferLoad(self._buffer, [index.expr()])

    def _new_buffer(self, name: str, vectors: int) -> Buffer:
        """Returns a buffer for some vectors, and for one more to pair an odd one with."""
        size = (vectors + vectors % 2) * self._width
        self._registers.append(ir.new_buffer(name, [size], self._dtype, "local"))
        return self._registers[-1]

    def in_place_of(self, buffer: Buffer, stmt: Stmt) -> Stmt:
        return ir.redirect(stmt, buffer, self._buffer, lambda _: list(self.element.indices))

    def store(self, value: Expr) -> Stmt:
        return tirx.BufferStore(self._buffer, value, self.element.indices)

    def fill(self, value: Expr) -> Stmt:
        """Returns the loops that set every partial result."""
        return ir.nest([*self._tile, *self._partials], self.store(value))

    def folded(self, operator: type[Expr]) -> tuple[list[Stmt], Expr]:
        """Returns the statements that combine the partial results, and then a result of the tile.

        The partial results stay as they are.
        """
        width, lane = self._width, self._partials[-1]
        start, at = self._result * width, Linear({lane.loop_var: 1})
        rows = self._new_buffer("totals", self._count)
        parts = [
            load(self._buffer, start * self._vectors + at + n * width, 1)
            for n in range(self._vectors)
        ]
        while len(parts) > 1:
            parts = [reduce(operator, parts[n : n + 2]) for n in range(0, len(parts), 2)]
        stmts = [
            ir.nest([*self._tile, lane], tirx.BufferStore(rows, parts[0], ramp(start + at, 1)))
        ]
        # The types that are stored in another form are converted later, and only as scalars.
        has_vectors = self._dtype != "bool" and not self._dtype.endswith("float16")
        if self._count == 1 or width.bit_count() > 1 or not has_vectors:
            return [*stmts, *self._halved(rows, operator)], load(rows, start, 1)
        count, group = self._count, min(SHUFFLED_BYTES // numpy_type(self._dtype).itemsize, width)
        for level in range(width.bit_length() - 1):
            # The first rounds stay within the groups of lanes in which shuffles are fast.
            unit, span = (1, group) if 1 << level < group else (group, width)
            pair, count = tirx.Var("pair", "int32"), -(-count // 2)
            both = [load(rows, Linear({pair: 2 * width}, n * width), width) for n in (0, 1)]
            sides = (shuffle(both, _alternate_lanes(width, span, unit, side)) for side in (0, 1))
            rows = self._new_buffer("totals", count)
            store = tirx.BufferStore(rows, operator(*sides), ramp(Linear({pair: width}), width))
            stmts.append(ir.loop(pair, count, store, ir.UNROLLED))
        return stmts, load(rows, self._result, 1)

    def _halved(self, rows: Buffer, operator: type[Expr]) -> list[Stmt]:
        """Returns statements that combine the halves of each row, until its first lane is left."""
        stmts, width = [], self._width
        while width > 1:
            lane, rest = tirx.Var("lane", "int32"), width - width // 2
            at = self._result * self._width + Linear({lane: 1})
            value = operator(load(rows, at, 1), load(rows, at + rest, 1))
            halves = ir.loop(
                lane, width // 2, tirx.BufferStore(rows, value, ramp(at, 1)), ir.VECTORIZED
            )
            stmts.append(ir.nest(self._tile, halves))
            width = rest
        return stmts


def _alternate_lanes(width: int, span: int, unit: int, side: int) -> list[int]:
    """Picks, in each span of two vectors, every other unit of the first and then of the second."""
    return [
        vector + start + first + lane
        for start in range(0, width, span)
        for vector in (0, width)
        for first in range(side * unit, span, 2 * unit)
        for lane in range(unit)
    ]
