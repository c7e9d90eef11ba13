"""Sends the strided accesses of straight-line code through tiles, which shuffles fill and empty.

Before, where each lane is loaded and stored on its own::

    for x in unrolled(4):
        for c in vectorized(8): Y[196 * c + x] = held[8 * x + c] + X[2 * c]

After::

    for x in unrolled(4):
        evens = shuffle(X[0:8], X[7:15])
        for c in vectorized(8): tile[8 * x + c] = held[8 * x + c] + evens[c]
    for c in unrolled(8): Y[196 * c : 196 * c + 4] = transposed(tile)[c]

A large stride needs adjacent elements for each lane. If a serial loop runs over those, a few of its
iterations are unrolled. The statements keep their order, so they may be any, reductions included.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, reads_data
from tilewright.programs.ir import Buffer, LoadOrStore, Loop, Stmt

from .staging import is_lazy, is_whole_vector, new_tile
from .strided_rows import StridedRows, transposed_rows
from .vector_code import MAX_DENSE_STRIDE, is_straight_code, next_power_of_two

_MAX_VECTORS = 128
"""The most vectors that one tile holds, and the most stores that unrolling may make."""


@dataclass(frozen=True, eq=False)
class _StridedAccess:
    """An access at ``fixed + sum(strides[loop] * loop)``, over the loops of some code."""

    node: LoadOrStore
    child: int
    """Which of the code's children holds it."""
    fixed: Linear
    loops: list[tuple[Loop, int]]
    """The loops that it moves with, and their strides, smallest first. The lanes come last."""
    stride: int
    """That of the lanes, or 0 if the access has no such stride or may not run."""
    runs: int
    """How many of the first loops run over adjacent elements."""

    def offsets(self, loops: Sequence[tuple[Loop, int]]) -> list[int]:
        found = [self.fixed.offset]
        for loop, stride in loops:
            found = [x + n * stride for x in found for n in range(int(loop.extent))]
        return found

    @property
    def rows(self) -> set[int]:
        return set(self.offsets(self.loops[: self.runs]))

    @property
    def others(self) -> list[tuple[Loop, int]]:
        return self.loops[self.runs : -1]

    @property
    def lanes(self) -> int:
        return int(self.loops[-1][0].extent)


def with_strided_accesses(body: Stmt, vector_bytes: int, tiles: list[Buffer]) -> Stmt:
    """Rewrites a body over flat buffers. Appends the new local tiles to ``tiles``."""
    return _Stager(vector_bytes, tiles).visit(body)


def _may_be_strided(stmt: Stmt) -> bool:
    """A quick test for a lane's variable that is multiplied or subtracted."""
    nodes = ir.collect(stmt, (tirx.For, tirx.Mul, tirx.Sub))
    lanes = {hash(x.loop_var) for x in nodes if type(x) is tirx.For and x.kind == ir.VECTORIZED}
    operands = (x.a if type(x) is tirx.Mul else x.b for x in nodes if type(x) is not tirx.For)
    return any(hash(x.value if type(x) is tirx.Cast else x) in lanes for x in operands)


class _Stager:
    def __init__(self, vector_bytes: int, tiles: list[Buffer]) -> None:
        self._vector_bytes, self._tiles, self._ranges = vector_bytes, tiles, Ranges()

    def visit(self, stmt: Stmt) -> Stmt:
        if not _may_be_strided(stmt):
            return stmt
        if is_straight_code(stmt):
            return self._staged(stmt)
        is_serial = isinstance(stmt, tirx.For) and stmt.kind == ir.SERIAL
        if is_serial and is_straight_code(stmt.body) and (count := self._unroll_count(stmt)) > 1:
            return self._unrolled(stmt, count)
        is_vector = isinstance(stmt, tirx.For) and stmt.kind == ir.VECTORIZED
        return stmt if is_vector else ir.map_children(stmt, self.visit)

    def _accesses(self, code: Stmt) -> Iterator[_StridedAccess]:
        for path in ir.walk(code):
            if isinstance(store := path[-1], tirx.BufferStore):
                loops, is_sure = ir.loops_on(path), not is_lazy(store)
                child = hash(path[1]) if len(path) > 1 else 0
                for node in ir.accesses(store):
                    yield self._access(node, loops, child, is_sure or node.same_as(store))

    def _access(
        self, node: LoadOrStore, loops: list[Loop], child: int, is_sure: bool
    ) -> _StridedAccess:
        index = node.indices[0]
        moving, fixed = self._ranges.linear(index).split([loop.loop_var for loop in loops])
        if not moving.is_affine or reads_data(index) or "x" in ir.dtype_of(index):
            # A term that no other access has keeps this one from being compared with them.
            return _StridedAccess(node, child, Linear({tirx.Var("unknown", "int32"): 1}), [], 0, 0)
        strides = [(o, moving.terms[o.loop_var]) for o in loops if o.loop_var in moving.terms]
        strides.sort(key=lambda pair: (pair[0].kind == ir.VECTORIZED, abs(pair[1])))
        has_lanes = (
            bool(strides) and is_whole_vector(strides[-1][0]) and int(strides[-1][0].extent) > 1
        )
        stride = strides[-1][1] if has_lanes and is_sure else 0
        span, runs = 1, 0
        for loop, step in strides[:-1]:
            if abs(step) > span or (span := span + abs(step) * (int(loop.extent) - 1)) > abs(
                stride
            ):
                break
            runs += 1
        return _StridedAccess(node, child, fixed, strides, stride, runs)

    def _groups(self, accesses: list[_StridedAccess]) -> Iterator[list[_StridedAccess]]:
        """Yields the sets of strided accesses whose rows together are one run of elements."""
        alike = defaultdict[object, list[_StridedAccess]](list)
        for access in (access for access in accesses if access.stride not in (0, 1)):
            others = tuple((int(loop.extent), step) for loop, step in access.others)
            place = hash(ir.buffer_of(access.node)), frozenset(access.fixed.terms.items())
            alike[place, access.stride, access.lanes, others].append(access)
        for members in alike.values():
            group, rows = list[_StridedAccess](), set[int]()
            for access in sorted(members, key=lambda access: min(access.rows)):
                is_apart = group and min(access.rows) > max(rows) + 1
                if is_apart or len(rows | access.rows) > abs(access.stride):
                    yield group
                    group, rows = [], set()
                group.append(access)
                rows |= access.rows
            yield group

    def _unroll_count(self, loop: Loop) -> int:
        """Returns how many iterations of a loop over adjacent elements to take at a time, or 1."""
        paths = (p for p in ir.walk(loop.body) if isinstance(p[-1], tirx.BufferStore))
        size = sum(ir.trip_count(o for o in ir.loops_on(p) if o.kind == ir.UNROLLED) for p in paths)
        extent, best = ir.constant_int(loop.extent), 1
        for group in self._groups(list(self._accesses(loop.body))):
            first, rows = group[0], len(set().union(*(access.rows for access in group)))
            whole = transposed_rows(ir.dtype_of(ir.buffer_of(first.node)), first.lanes)
            if abs(first.stride) <= MAX_DENSE_STRIDE:
                count = extent or 1
            else:
                count = (
                    min(whole // math.gcd(whole, rows), extent or whole) if rows < 2 * whole else 1
                )
            is_adjacent = abs(first.fixed.terms.get(loop.loop_var, 0)) == rows
            if is_adjacent and count * rows <= abs(first.stride) and count * size <= _MAX_VECTORS:
                best = max(best, count)
        return 1 if ir.collect([loop.min, loop.extent], ir.Load) else best

    def _unrolled(self, loop: Loop, count: int) -> Stmt:
        dtype, extent = ir.dtype_of(loop.loop_var), tirx.max(loop.extent, 0)
        chunk, step, last = (tirx.Var(name, dtype) for name in ("chunk", "step", "last"))
        chunks, left = extent // count, extent % count

        def steps(var: ir.Var, first: ir.Expr, number: ir.Expr) -> Stmt:
            body = ir.substitute(loop.body, {loop.loop_var: loop.min + first + var})
            if ir.constant_int(number) is None:
                return ir.loop(var, number, self._staged(body))
            return self._staged(ir.loop(var, number, body, ir.UNROLLED))

        whole = ir.loop(chunk, chunks, steps(step, chunk * count, count))
        rest = None if ir.constant_int(left) == 0 else steps(last, chunks * count, left)
        return ir.sequence([whole, rest])

    def _staged(self, code: Stmt) -> Stmt:
        """Stages the groups that no one child of straight-line code holds, and then the rest."""
        accesses = list(self._accesses(code))
        if all(access.stride in (0, 1) for access in accesses):
            return code
        before, after, moved = list[Stmt](), list[Stmt](), dict[tuple[int, int], ir.Expr]()
        for group in self._groups(accesses):
            runs = [loop for access in group for loop, _ in access.loops[: access.runs]]
            is_here = is_whole_vector(code) or any(map(code.same_as, runs))
            if (is_here or len({a.child for a in group}) > 1) and _can_stage(group, accesses):
                self._stage(group, before, after, moved)
        code = _redirected(code, moved) if moved else code
        if not is_whole_vector(code):
            code = ir.map_children(code, self._staged)
        return ir.sequence([*before, code, *after])

    def _stage(
        self,
        group: list[_StridedAccess],
        before: list[Stmt],
        after: list[Stmt],
        moved: dict[tuple[int, int], ir.Expr],
    ) -> None:
        """Makes a group's tile and the code that moves it, and notes each access's new element."""
        first, rows = group[0], set().union(*(access.rows for access in group))
        buffer, width = ir.buffer_of(first.node), next_power_of_two(first.lanes)
        size = len(rows) * width * ir.trip_count(loop for loop, _ in first.others)
        tile = new_tile(size, ir.dtype_of(buffer), self._tiles)

        def offset(access: _StridedAccess) -> Linear:
            form = Linear()
            for loop, _ in access.others:
                form = form * int(loop.extent) + Linear({loop.loop_var: len(rows) * width})
            return form

        for access in group:
            row = _terms(access.loops[: access.runs]) + access.fixed.offset - min(rows)
            index = offset(access) + row * width + Linear({access.loops[-1][0].loop_var: 1})
            moved[hash(buffer), hash(access.node.indices[0])] = tirx.BufferLoad(
                tile, [index.expr()]
            )
        start = Linear(first.fixed.terms, min(rows)) + _terms(first.others)
        part = StridedRows(buffer, start, first.stride, first.lanes, len(rows), tile, offset(first))
        around, kinds = [loop for loop, _ in first.others], {type(access.node) for access in group}
        if ir.Load in kinds:
            before.append(ir.nest(around, ir.sequence(part.loads(self._vector_bytes, self._tiles))))
        if tirx.BufferStore in kinds:
            after.append(ir.nest(around, ir.sequence(part.stores(self._tiles))))


def _terms(loops: Sequence[tuple[Loop, int]]) -> Linear:
    return Linear({loop.loop_var: stride for loop, stride in loops})


def _can_stage(group: list[_StridedAccess], accesses: list[_StridedAccess]) -> bool:
    """Whether shuffles can move a group's rows, and nothing else could tell that they moved."""
    first, rows = group[0], set().union(*(access.rows for access in group))
    written = set().union(*(a.rows for a in group if isinstance(a.node, tirx.BufferStore)))
    widest_gap = 1 if written else MAX_DENSE_STRIDE
    if (len(rows) == 1 and abs(first.stride) > widest_gap) or written not in (set(), rows):
        return False
    if len(rows) * ir.trip_count(loop for loop, _ in first.others) > _MAX_VECTORS:
        return False
    same = [a for a in accesses if ir.buffer_of(a.node).same_as(ir.buffer_of(first.node))]
    if not any(isinstance(access.node, tirx.BufferStore) for access in same):
        return True
    beyond = first.offsets(first.loops[first.runs :])
    elements = [x - first.fixed.offset + row for x in beyond for row in rows]
    return len(own := set(elements)) == len(elements) and all(
        access.fixed.terms == first.fixed.terms and own.isdisjoint(access.offsets(access.loops))
        for access in same
        if access not in group
    )


def _redirected(code: Stmt, moved: dict[tuple[int, int], ir.Expr]) -> Stmt:
    def rule(node: LoadOrStore) -> LoadOrStore:
        if (element := moved.get((hash(ir.buffer_of(node)), hash(node.indices[0])))) is None:
            return node
        is_load = isinstance(node, ir.Load)
        return element if is_load else tirx.BufferStore(element.source, node.value, element.indices)

    return ir.rewrite(code, (ir.Load, tirx.BufferStore), rule)
