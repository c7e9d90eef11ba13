"""Computes one address for all the accesses of unrolled code that lie a constant distance apart.

Before::

    for k in range(K):
        for i in unrolled(4):
            held[i] += A[row * 4096 + i * 1024 + k]

After::

    for k in range(K):
        base = address_of(A[row * 4096 + k])
        for i in unrolled(4):
            held[i] += base[i * 1024]

LLVM would come to the same code, but simplifying each copy's index is most of its work on a tile.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, reads_data
from tilewright.programs.ir import Buffer, Expr, LoadOrStore, Loop, Stmt, Var
from tilewright.programs.lowering import llvm

from .vectors.vector_code import is_straight_code

_MIN_COPIES = 3
"""Fewer accesses than this gain nothing from an address of their own."""
_MAX_DISTANCE = 2**30
_Loops: TypeAlias = dict[Var, Loop]


@dataclass(frozen=True)
class _Access:
    """A load or a store that surely runs, in every iteration of the straight-line ``loops``."""

    node: LoadOrStore
    loops: _Loops
    index: Expr
    """That of the first lane, if the access is already a vector."""
    distance: Linear
    """The constant part of the index, and the part that changes with the ``loops``."""

    @property
    def copies(self) -> int:
        return math.prod(int(o.extent) for o in self.loops.values() if o.kind == ir.UNROLLED)

    def corner(self, sign: int) -> dict[Var, int]:
        """The iteration with the highest index if ``sign`` is 1, and the lowest if it is -1."""
        return {
            var: int(loop.extent) - 1 if self.distance.terms.get(var, 0) * sign > 0 else 0
            for var, loop in self.loops.items()
        }

    def extreme(self, sign: int) -> int:
        at = self.corner(sign)
        return self.distance.offset + sum(c * at[var] for var, c in self.distance.terms.items())


def with_base_addresses(stmt: Stmt) -> Stmt:
    """Rewrites a body over flat buffers. Only TVM's own passes may follow."""
    return _visit(stmt, Ranges())


def _visit(stmt: Stmt, ranges: Ranges) -> Stmt:
    parts: list[Stmt] = []
    for is_straight, group in groupby(ir.statements_of(stmt), is_straight_code):
        run = list(group)
        if is_straight:
            parts += _rebased(ir.sequence(run), ranges)
        else:
            parts += (_inside(part, ranges) for part in run)
    return ir.sequence(parts)


def _inside(stmt: Stmt, ranges: Ranges) -> Stmt:
    # Inside a vectorized loop, each lane would need an address of its own.
    is_vector = type(stmt) is tirx.For and stmt.kind == ir.VECTORIZED
    return stmt if is_vector else ir.map_children(stmt, lambda child: _visit(child, ranges))


def _sure_accesses(stmt: Stmt, loops: _Loops) -> Iterator[tuple[LoadOrStore, _Loops]]:
    if type(stmt) is tirx.BufferStore:
        # LLVM takes an address outside its buffer to be undefined, even if nothing is read there.
        found = ir.collect(stmt, (ir.Load, ir.Call))
        if "if_then_else" not in map(ir.call_name, found):
            yield from ((node, loops) for node in (*found, stmt) if type(node) is not ir.Call)
        return
    inner = {**loops, stmt.loop_var: stmt} if type(stmt) is tirx.For else loops
    for child in ir.children(stmt):
        yield from _sure_accesses(child, inner)


def _rebased(stmt: Stmt, ranges: Ranges) -> list[Stmt]:
    groups = defaultdict(list)
    for node, loops in _sure_accesses(stmt, {}):
        if ir.buffer_of(node).scope() == "local":
            continue
        index = node.indices[0]
        index = index.base if type(index) is tirx.Ramp else index
        if "x" in ir.dtype_of(index) or reads_data(index):
            continue
        moving, fixed = ranges.linear(index).split(loops)
        if fixed.terms and moving.is_affine:
            key = ir.buffer_of(node), frozenset(fixed.terms.items())
            groups[key].append(_Access(node, loops, index, moving + fixed.offset))
    bases, moved = [], defaultdict[int, dict[int, tuple[Buffer, Expr]]](dict)
    for (buffer, _), accesses in groups.items():
        first = min(accesses, key=lambda access: access.extreme(-1))
        start = first.extreme(-1)
        span = max(access.extreme(1) for access in accesses) - start + 1
        if sum(access.copies for access in accesses) < _MIN_COPIES or span > _MAX_DISTANCE:
            continue
        base = llvm.flat_argument(buffer.name, span, ir.dtype_of(buffer))
        element = tirx.BufferLoad(buffer, [ir.substitute(first.index, first.corner(-1))])
        bases.append(tirx.DeclBuffer(base, data=tirx.address_of(element)))
        for access in accesses:
            index, old = (access.distance - start).expr(), access.node.indices[0]
            if type(old) is tirx.Ramp:
                index = tirx.Ramp(index, ir.cast(old.stride, ir.dtype_of(index)), old.lanes)
            moved[hash(buffer)][hash(old)] = base, index

    def move(node: LoadOrStore) -> LoadOrStore:
        indices = moved.get(hash(ir.buffer_of(node)))
        if not indices or (found := indices.get(hash(node.indices[0]))) is None:
            return node
        if type(node) is ir.Load:
            return tirx.BufferLoad(found[0], [found[1]])
        return tirx.BufferStore(found[0], node.value, [found[1]])

    return [*bases, ir.rewrite(stmt, (ir.Load, tirx.BufferStore), move)] if bases else [stmt]
