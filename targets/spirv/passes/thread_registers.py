"""Keeping in registers a temporary whose elements are each used by one thread alone.

Several thread loops use it, so it would otherwise be in workgroup memory, between barriers.

Before::

    for t in thread_binding(64, "threadIdx.x"):
        for j in unroll(2): E[j * 64 + t] = exp(X[j * 64 + t])
    for u in thread_binding(64, "threadIdx.x"):
        for j in unroll(2): Y[j * 64 + u] = E[j * 64 + u] / total

After, where each thread has an ``E`` of its own, of which only two elements exist::

    for t in thread_binding(64, "threadIdx.x"):
        for j in unroll(2): E[j * 64] = exp(X[j * 64 + t])
    for u in thread_binding(64, "threadIdx.x"):
        for j in unroll(2): Y[j * 64 + u] = E[j * 64] / total
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges, reads_data
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var

from ...passes.tails import is_straight_line
from ..shader import is_matrix_loop, own_part
from .workgroups import is_thread_loop

_MAX_REGISTERS = 128
_MAX_UNROLLED = 1024


def _offsets(digits: Iterable[tuple[int, int]], start: int = 0) -> list[int]:
    """Return every sum of multiples of some strides, each of which is given with its count."""
    sums = [start]
    for stride, count in digits:
        sums = [total + stride * n for total in sums for n in range(count)]
    return sums


@dataclass(frozen=True)
class _IndexParts:
    """One index, taken apart by what its terms change with."""

    fixed: Linear
    by_axis: dict[str, int]
    """The stride of each thread axis."""
    unrolled: set[int]
    """The values that the unrolled loops add."""


def _parts_of(index: Expr, loops: Collection[Loop], ranges: Ranges) -> _IndexParts | None:
    inner = {loop.loop_var: loop for loop in loops}
    moving, fixed = ranges.linear(index).split(inner)
    if reads_data(index) or not moving.is_affine:
        return None
    terms = [(inner[var], stride) for var, stride in moving.terms.items()]
    others = [(loop, stride) for loop, stride in terms if not is_thread_loop(loop)]
    if not all(is_straight_line(loop) for loop, _ in others):
        return None
    digits = [(stride, int(loop.extent)) for loop, stride in others]
    if math.prod(count for _, count in digits) > _MAX_UNROLLED:
        return None
    by_axis = {ir.thread_axis(loop): stride for loop, stride in terms if is_thread_loop(loop)}
    return _IndexParts(Linear(fixed.terms), by_axis, set(_offsets(digits, fixed.offset)))


def in_thread_registers(
    body: Stmt, buffer: Buffer, outer: Collection[Var], ranges: Ranges
) -> tuple[Stmt, Buffer] | None:
    """Return the body with a private buffer for a temporary, or None if threads share elements.

    ``outer`` has the variables of the loops inside which the temporary lives.
    """
    found, threads, dropped = list[list[_IndexParts]](), list[dict[str, int]](), set[Var]()
    for path in ir.walk(body):
        if isinstance(path[-1], tirx.SeqStmt):
            continue
        for access in ir.accesses(own_part(path[-1]), buffer):
            loops = [o for o in ir.loops_on(path[:-1]) if o.loop_var not in outer]
            bound = [o for o in loops if is_thread_loop(o) and int(o.extent) > 1]
            parts = [_parts_of(index, loops, ranges) for index in access.indices]
            threads.append({ir.thread_axis(loop): int(loop.extent) for loop in bound})
            if None in parts or any(map(is_matrix_loop, loops)) or len(threads[-1]) < len(bound):
                return None
            found.append([part for part in parts if part is not None])
            dropped |= {loop.loop_var for loop in bound}
    if not dropped or any(own != threads[0] for own in threads):
        return None
    starts, shape, count = [], [], 1
    for first, *others in zip(*found, strict=True):
        if any((x.fixed, x.by_axis) != (first.fixed, first.by_axis) for x in others):
            return None
        unrolled = first.unrolled.union(*(other.unrolled for other in others))
        by_thread = _offsets((stride, threads[0][axis]) for axis, stride in first.by_axis.items())
        if (count := count * len(unrolled)) > _MAX_REGISTERS:
            return None
        if len({a + b for a in unrolled for b in by_thread}) < len(unrolled) * len(by_thread):
            return None
        starts.append(first.fixed + min(unrolled))
        shape.append(max(unrolled) - min(unrolled) + 1)
    if {axis for part in found[0] for axis in part.by_axis} != threads[0].keys():
        return None
    private = ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer))

    def without_threads(indices: list[Expr]) -> list[Expr]:
        pairs = zip(indices, starts, strict=True)
        return [(ranges.linear(index) - start).split(dropped)[1].expr() for index, start in pairs]

    return ir.redirect(body, buffer, private, without_threads), private
