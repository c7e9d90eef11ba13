"""How candidates map a loop nest onto workgroups and threads, and the resources that this takes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from tilewright.programs.dtypes import Array

from ..loop_nest import LoopNest, Operand, at_axis, ceildiv

IN_THREAD, ACROSS_THREADS, ON_MATRICES, IN_DOTS = range(4)
"""How a reduction runs: within each thread, across a workgroup, on cooperative matrices, or within
each thread by dot products of four bytes."""
IN_STORAGE, IN_SHARED, IN_REGISTERS = range(3)
VECTOR = 4
BANKS = 32
MATRIX_ALIGNMENT = 16
"""The rows of a cooperative matrix start at multiples of this many bytes."""
_SPARE_REGISTERS = 16


@dataclass(frozen=True)
class Mappings:
    """Each array has one row for each candidate. An axis index of -1 means no axis."""

    mode: Array
    x_axis: Array
    """The axis along which neighbouring threads lie."""
    y_axis: Array
    threads_x: Array
    threads_y: Array
    """With cooperative matrices, these two count subgroups."""
    lanes_x: Array
    """How many threads lie side by side along x, before the next row of threads starts."""
    columns: Array
    rows: Array
    """The tile of one thread along x and along y. With cooperative matrices, of one subgroup."""
    width_x: Array
    width_y: Array
    """How many of a thread's columns, and of its rows, are neighbours that it loads together."""
    depth: Array
    """The iterations of the reduction between two fills of shared memory."""
    unroll: Array
    staged: Array
    """``[candidate, operand]``: 1 if the operand is copied to shared memory."""
    fill_lanes: Array
    """``[candidate, operand]``: at most how many threads of a fill read side by side."""
    is_padded: Array
    """Whether the rows in shared memory are padded, to avoid bank conflicts."""
    is_double_buffered: Array
    is_prefetched: Array
    """Whether the next fill's loads are issued before the arithmetic on this one."""

    @classmethod
    def direct(
        cls, nest: LoopNest, *, columns: Array, rows: Array, unroll: Array, **given: Array
    ) -> Self:
        """Returns mappings with nothing in shared memory."""
        off, staged = np.zeros_like(rows), np.zeros((len(rows), len(nest.operands)), np.int64)
        defaults = {
            "lanes_x": given["threads_x"],
            "width_x": np.minimum(columns, VECTOR),
            "width_y": np.minimum(rows, VECTOR),
            "staged": staged,
            "fill_lanes": staged + 1024,
            **dict.fromkeys(("is_padded", "is_double_buffered", "is_prefetched"), off),
        }
        return cls(columns=columns, rows=rows, unroll=unroll, depth=unroll, **defaults | given)

    def arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in fields(self)]

    def where(self, is_own: Array, other: Self) -> Self:
        """Returns these mappings for some candidates, and the other ones for the rest."""
        pairs = zip(self.arrays(), other.arrays(), strict=True)
        return type(self)(*(np.where(is_own, a.T, b.T).T for a, b in pairs))

    @property
    def tile_x(self) -> Array:
        return np.asarray(self.threads_x * self.columns)

    @property
    def tile_y(self) -> Array:
        return np.asarray(self.threads_y * self.rows)

    def sides(self, operand: Operand) -> tuple[Array, Array]:
        """Returns how far a workgroup's tile reaches into an operand, along x and along y."""
        uses_x, uses_y = (at_axis(operand.uses, a, 0) for a in (self.x_axis, self.y_axis))
        return np.where(uses_x, self.tile_x, 1), np.where(uses_y, self.tile_y, 1)


@dataclass(frozen=True)
class SharedDispatch:
    """What a stage gets from the others with which it shares its workgroups."""

    groups: Array
    extents: tuple[int, ...]
    """Its own, but an axis that a shared loop cuts into tiles has the length of one."""
    shared_bytes: Array
    registers: Array
    """Both are for the whole dispatch."""
    spaces: Mapping[str, Array]
    """Where each buffer is that only this dispatch uses."""
    cached: Collection[str]
    """The buffers that an earlier stage has already brought from the device's memory."""
    is_last: bool


def padded(length: Array | int, period: Array | int, offset: Array | int) -> Array:
    """Returns the next length that leaves some remainder."""
    return np.asarray(length + (offset - length) % period)


def staged_bytes(nest: LoopNest, m: Mappings) -> Array:
    """Returns an upper bound on the shared memory that a workgroup's staged operands take."""
    total, threads = np.zeros(len(m.mode), np.int64), m.threads_x * m.threads_y
    for n in np.flatnonzero(m.staged.any(axis=0)):
        operand = nest.operands[n]
        size_x, size_y = m.sides(operand)
        # The contiguous dimension is x, or else y. Matrices and dot products may have the terms.
        is_narrow = m.mode >= ON_MATRICES
        row = np.where(size_x > 1, size_x, size_y)
        row = np.where(is_narrow & operand.is_contiguous, m.depth, row)
        unit = np.where(m.mode == ON_MATRICES, MATRIX_ALIGNMENT // operand.itemsize, VECTOR)
        wide = np.where(m.is_padded, padded(row, np.where(is_narrow, 2 * unit, BANKS), unit), row)
        # The last round of a fill may reach past the tile, by up to one element for each thread.
        elements = np.maximum(size_x * size_y * m.depth, threads * np.where(is_narrow, BANKS, 1))
        size = (ceildiv(elements, row) + 1) * wide
        total += (
            m.staged[:, n]
            * size
            * np.where(is_narrow, 1, max(4 // operand.itemsize, 1))
            * operand.itemsize
        )
    return np.asarray(total * (1 + m.is_double_buffered))


def reducing_bytes(nest: LoopNest, m: Mappings) -> Array:
    """Returns the shared memory in which threads combine their sums, or matrices leave theirs."""
    count = np.select([m.mode == ACROSS_THREADS, m.mode == ON_MATRICES], [m.threads_x, m.tile_x], 0)
    return np.asarray(
        ceildiv(count * m.tile_y, VECTOR) * VECTOR * max(nest.operands[-1].itemsize, 4)
    )


def _words_per_element(nest: LoopNest) -> int:
    return max(1, max(operand.itemsize for operand in nest.operands) // 4)


def prefetched_registers(nest: LoopNest, m: Mappings, subgroup: int) -> Array:
    """Returns the registers in which a thread holds its share of the next fill."""
    threads = m.threads_x * m.threads_y * np.where(m.mode == ON_MATRICES, subgroup, 1)
    staged = sum(m.staged[:, n] * np.multiply(*m.sides(o)) for n, o in enumerate(nest.operands))
    fetched = _words_per_element(nest) * m.is_prefetched * staged * m.depth / threads
    return np.where(m.mode == IN_DOTS, fetched / 2, fetched)


def registers_of(nest: LoopNest, m: Mappings, subgroup: int) -> Array:
    """Estimates the 32-bit registers of one thread."""
    sums = np.where(m.mode == ACROSS_THREADS, m.rows, m.rows * m.columns)
    operands = (m.rows + m.columns) * np.minimum(m.unroll, 2)
    lanes = np.where(m.mode == ON_MATRICES, subgroup, 1)
    tile = _words_per_element(nest) * (sums + operands) / lanes
    return np.asarray(tile + prefetched_registers(nest, m, subgroup) + _SPARE_REGISTERS)
