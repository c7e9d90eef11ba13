"""Moves strided vectors between memory and a tile, with whole-vector accesses and shuffles.

Row ``r`` of the tile holds the elements ``start + r + stride * lane``. So with several rows,
each lane has a run of adjacent elements in memory. No access goes beyond the first or the last.
"""

from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Stmt

from .staging import new_tile
from .vector_code import MAX_DENSE_STRIDE, SHUFFLED_BYTES, load, next_power_of_two, ramp, shuffle


def transposed_rows(dtype: str, lanes: int) -> int:
    """Returns how many rows are best transposed at a time."""
    return min(SHUFFLED_BYTES // numpy_type(dtype).itemsize, next_power_of_two(lanes))


def transposition(tile: Buffer, count: int, width: int, unit: int = 1) -> tuple[list[Stmt], Linear]:
    """Transposes each square of ``count`` units in the first ``count`` rows of a tile.

    Returns the statements, and where the result starts. The tile needs room for the rows after
    each of log2(count) rounds, each of which zips the first half of the rows with the second.
    """
    stmts, start = [], Linear()
    for _ in range(count.bit_length() - 1):
        pair, stores = tirx.Var("pair", "int32"), []
        rows = [
            load(tile, start + Linear({pair: width}, n * width), width) for n in (0, count // 2)
        ]
        start += count * width
        for half in (0, 1):
            lanes = [
                place % 2 * width + first + (half * count + place) // 2 * unit + element
                for first in range(0, width, count * unit)
                for place in range(count)
                for element in range(unit)
            ]
            at = start + Linear({pair: 2 * width}, half * width)
            stores.append(tirx.BufferStore(tile, shuffle(rows, lanes), ramp(at, width)))
        stmts.append(ir.loop(pair, count // 2, ir.sequence(stores), ir.UNROLLED))
    return stmts, start


@dataclass(frozen=True)
class StridedRows:
    buffer: Buffer
    start: Linear
    stride: int
    lanes: int
    rows: int
    """At most the size of the stride."""
    tile: Buffer
    offset: Linear
    """Where the rows start in the tile. Each is padded to a power of two."""

    @property
    def _width(self) -> int:
        return next_power_of_two(self.lanes)

    def _row(self, row: int) -> Linear:
        return self.offset + row * self._width

    def _places(self) -> tuple[Linear, list[list[int]]]:
        """Returns the lowest index, and how far beyond it each lane of each row is."""
        first = min(0, self.stride * (self.lanes - 1))
        places = [
            [r + self.stride * n - first for n in range(self.lanes)] for r in range(self.rows)
        ]
        return self.start + first, places

    def loads(self, vector_bytes: int, tiles: list[Buffer]) -> list[Stmt]:
        """Returns the statements that fill the rows."""
        if abs(self.stride) > MAX_DENSE_STRIDE:
            return self._in_squares(True, tiles)
        start, places = self._places()
        span = max(places[-1]) + 1
        most = vector_bytes // numpy_type(ir.dtype_of(self.buffer)).itemsize
        size = min(most, 1 << span.bit_length() - 1)
        # The last vector overlaps the one before it, so that it ends with the last element.
        firsts = [min(first, span - size) for first in range(0, span, size)]
        vectors = [load(self.buffer, start + first, size) for first in firsts]
        picks = ([p + p // size * size - firsts[p // size] for p in row] for row in places)
        return [
            tirx.BufferStore(self.tile, shuffle(vectors, row), ramp(self._row(r), self.lanes))
            for r, row in enumerate(picks)
        ]

    def stores(self, tiles: list[Buffer]) -> list[Stmt]:
        """Returns the statements that write the rows to memory."""
        if abs(self.stride) > min(MAX_DENSE_STRIDE, self.rows):
            return self._in_squares(False, tiles)
        start, places = self._places()
        flat = [place for row in places for place in row]
        order, width = sorted(range(len(flat)), key=flat.__getitem__), self._width
        rows = [load(self.tile, self._row(r), self.lanes) for r in range(self.rows)]
        parts = ((first, order[first : first + width]) for first in range(0, len(order), width))
        return [
            tirx.BufferStore(self.buffer, shuffle(rows, lanes), ramp(start + first, len(lanes)))
            for first, lanes in parts
        ]

    def _in_squares(self, is_load: bool, tiles: list[Buffer]) -> list[Stmt]:
        """Transposes a few rows at a time."""
        count = min(
            transposed_rows(ir.dtype_of(self.buffer), self.lanes), next_power_of_two(self.rows)
        )
        whole, rest = divmod(self.rows, count)

        def square(first: Linear, rows: int) -> Stmt:
            part = replace(
                self, start=self.start + first, offset=self.offset + first * self._width, rows=rows
            )
            size = count * self._width * count.bit_length()
            work = new_tile(size, ir.dtype_of(self.buffer), tiles)
            return ir.sequence((part._load_square if is_load else part._store_square)(work, count))

        stmts, chunk = [], tirx.Var("chunk", "int32")
        if whole:
            stmts.append(ir.loop(chunk, whole, square(Linear({chunk: count}), count), ir.UNROLLED))
        if rest:
            # A run of three is better moved as four, of which one has been moved before.
            rows = min(next_power_of_two(rest), self.rows)
            stmts.append(square(Linear({}, self.rows - rows), rows))
        return stmts

    def _load_square(self, work: Buffer, count: int) -> list[Stmt]:
        width, stmts = self._width, []

        def run(lane: int) -> Expr:
            return load(
                self.buffer, self.start + self.stride * min(lane, self.lanes - 1), self.rows
            )

        lanes = [n // count * self.rows + min(n % count, self.rows - 1) for n in range(width)]
        for row in range(count):
            runs = shuffle([run(lane) for lane in range(row, width, count)], lanes)
            stmts.append(tirx.BufferStore(work, runs, ramp(Linear({}, row * width), width)))
        rounds, result = transposition(work, count, width)
        return [*stmts, *rounds, self._copy(work, result, self.tile, self.offset)]

    def _store_square(self, work: Buffer, count: int) -> list[Stmt]:
        rounds, result = transposition(work, count, width := self._width)
        stmts = [self._copy(self.tile, self.offset, work, Linear()), *rounds]
        for lane in range(self.lanes):
            run = load(work, result + lane % count * width + lane // count * count, self.rows)
            stmts.append(
                tirx.BufferStore(self.buffer, run, ramp(self.start + self.stride * lane, self.rows))
            )
        return stmts

    def _copy(self, source: Buffer, start: Linear, target: Buffer, offset: Linear) -> Stmt:
        """Returns a loop that copies the rows from one tile to another."""
        at = Linear({(row := tirx.Var("row", "int32")): self._width})
        value = load(source, start + at, self._width)
        store = tirx.BufferStore(target, value, ramp(offset + at, self._width))
        return ir.loop(row, self.rows, store, ir.UNROLLED)
