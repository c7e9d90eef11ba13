"""Restricts a program with a huge temporary to a sample of its rows, so that it can be checked.

A kernel may never hold such a temporary, as with the scores of a long attention. Before::

    for i, j in grid(8192, 8192): S[i, j] = X[i] * X[j]
    for i, j in grid(8192, 8192): Y[i] += S[i, j]

After, with ``i = r * 8191 // 1023``, and with the other rows of Y left unwritten::

    for r, j in grid(1024, 8192): S[r, j] = X[i] * X[j]
    for r, j in grid(1024, 8192): Y[i] += S[r, j]
"""

import math
from collections.abc import Mapping
from functools import partial

from tvm import tirx

from .. import ir
from ..ir import Buffer, Expr, Func, Stmt, Var
from .declarations import params_of
from .nests import top_level_nests

MAX_ELEMENTS_HELD = 1 << 25
"""A larger temporary is sampled, if it also dwarfs the arguments."""
_TIMES_THE_ARGUMENTS, _SHRINKS_TO, _MIN_ROWS = 4, 0.25, 16


def _elements(buffer: Buffer) -> int:
    return math.prod(ir.constant_int(size) or 0 for size in buffer.shape)


def _in_loops(nest: Stmt) -> tuple[list[ir.Loop], list[ir.LoadOrStore]]:
    """Returns a nest's outer loops and its accesses in their terms, if it has a single block."""
    loops, node = [], nest
    while type(node) is tirx.For:
        loops.append(node)
        node = node.body
    if type(node) is not ir.BlockRealize or len(ir.blocks_in(node)) > 1:
        return [], ir.accesses(nest)
    return loops, list(ir.substitute(ir.accesses(node), ir.bindings(node)))


def _follow(func: Func, first: Buffer, dim: int) -> tuple[dict[Buffer, int], set[Var]] | None:
    """Returns the dimension of each buffer that holds the rows, and the loops over them.

    Returns None unless each row is computed from the same row of those buffers.
    """
    dims, found = {first: dim}, set[Var]()
    for nest in top_level_nests(func):
        if nest.used.isdisjoint(map(hash, dims)):
            continue
        loops, accesses = _in_loops(nest.stmt)
        row = next(a.indices[dims[ir.buffer_of(a)]] for a in accesses if ir.buffer_of(a) in dims)
        length = int(first.shape[dim])
        if not any(o.loop_var.same_as(row) and ir.constant_int(o.extent) == length for o in loops):
            return None
        for store in (access for access in accesses if type(access) is tirx.BufferStore):
            own = next((n for n, index in enumerate(store.indices) if index.same_as(row)), None)
            if own is None or ir.constant_int(store.buffer.shape[own]) != length:
                return None
            dims.setdefault(store.buffer, own)
        held = ((a, dims[ir.buffer_of(a)]) for a in accesses if ir.buffer_of(a) in dims)
        if not all(access.indices[n].same_as(row) for access, n in held):
            return None
        found.add(row)
    # A nest that ran before a buffer joined would still see all of its rows.
    users = [nest for nest in top_level_nests(func) if not nest.used.isdisjoint(map(hash, dims))]
    return (dims, found) if len(users) == len(found) else None


def _with_index(dim: int, index: Expr, indices: list[Expr]) -> list[Expr]:
    return [*indices[:dim], index, *indices[dim + 1 :]]


def _sampled(func: Func, dims: Mapping[Buffer, int], loops: set[Var], count: int) -> Func:
    smaller = {}
    for buffer in (buffer for buffer in ir.temporaries(func) if buffer in dims):
        shape = [count if n == dims[buffer] else size for n, size in enumerate(buffer.shape)]
        smaller[buffer] = ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer))

    def restricted(loop: Stmt) -> Stmt:
        if type(loop) is not tirx.For or (var := loop.loop_var) not in loops:
            return loop
        row = ir.cast(var, "int64") * (int(loop.extent) - 1) // (count - 1)
        body = ir.substitute(loop.body, {var: row})
        for old, new in smaller.items():
            body = ir.redirect(body, old, new, partial(_with_index, dims[old], var))
        return ir.loop(var, count, body)

    body = ir.transform(func.body.block.body, restricted)
    return ir.with_root(func, body, [smaller.get(b, b) for b in ir.temporaries(func)])


def with_sampled_rows(func: Func) -> Func:
    """Returns a function for the reference alone, or the same one if nothing is sampled."""
    arguments = sum(map(_elements, params_of(func).buffers))
    limit = max(MAX_ELEMENTS_HELD, _TIMES_THE_ARGUMENTS * arguments)
    huge = [buffer for buffer in ir.temporaries(func) if _elements(buffer) > limit]
    written = (s.buffer for s in ir.collect(func.body if huge else [], tirx.BufferStore))
    if (first := next((buffer for buffer in written if buffer in set(huge)), None)) is None:
        return func
    for dim in sorted(range(len(first.shape)), key=lambda n: -int(first.shape[n])):
        share = _SHRINKS_TO * MAX_ELEMENTS_HELD / _elements(first)
        count = max(int(share * int(first.shape[dim])), _MIN_ROWS)
        if count < int(first.shape[dim]) and (found := _follow(func, first, dim)):
            return _sampled(func, *found, count)
    return func
