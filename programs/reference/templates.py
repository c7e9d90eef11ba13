"""Templates of top-level nests, and what is known about all the nests of one. See ``nests.py``.

A description is a tree of tuples, each of which starts with a tag, or with the node class of an
operator. Its leaves are ``("operand", n)`` for the program's buffers and scalars, ``("local", n,
dtype)`` for loop variables and axes, ``("integer", n, dtype)`` and ``("float", n, dtype)`` for
constants that are passed at run time, and ``("literal", dtype, value)`` for the other constants.
An access is its buffer, its indices, and whether each of those is known to be within bounds.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import tvm
from tvm import s_tir, tirx

from .. import ir
from ..algebra import allowances  # noqa: F401  It registers an operator that descriptions may name.
from ..ir import Expr, Stmt, Var
from .reductions import find_reductions

Description: TypeAlias = tuple[Any, ...]
OperandType: TypeAlias = tuple[str, str | tuple[bool, ...]]
"""A type, and ``"scalar"``, ``"size"``, or whether each dimension of a buffer is 1."""

_MAX_TEMPLATES = 4096


class Template:
    """A nest over ``operands``, in which the ``integers`` and ``floats`` stand for constants.

    Its analyses name an operand by its position. The buffers' shapes tell only which dimensions
    are 1.
    """

    def __init__(self, operands: tuple[OperandType, ...], description: Description) -> None:
        self._key = operands, description
        self.operands = [
            tirx.Var(f"s{n}", dtype)
            if isinstance(form, str)
            else ir.new_buffer(f"b{n}", [1 if is_unit else 2 for is_unit in form], dtype)
            for n, (dtype, form) in enumerate(operands)
        ]
        self._positions = {var: n for n, var in enumerate(self.operands)}
        self.data_scalars = {v for v, n in self._positions.items() if operands[n][1] == "scalar"}
        self.integers: dict[int, Var] = {}
        self.floats: dict[int, Var] = {}
        self._locals: dict[int, Var] = {}
        self.within_bounds: dict[ir.LoadOrStore, tuple[bool, ...]] = {}
        """For each access, which of its indices are known to be within the buffer."""
        self.body = self._stmt(description)
        self.reductions = find_reductions(self.body)
        self.written = self._positions_of([s.buffer for s in ir.collect(self.body, ir.Store)])
        self.summed = self._positions_of(
            [s.buffer for s, r in self.reductions.items() if r.update.operator is tirx.Add]
        )

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        """A description is far quicker to pickle than IR, and finds the code that is compiled."""
        return template_of, self._key

    def _positions_of(self, variables: Collection[Var]) -> frozenset[int]:
        return frozenset(self._positions[var] for var in variables if var in self._positions)

    def _stmt(self, description: Description) -> Stmt:
        tag, *parts = description
        if tag == "for":
            var, extent = map(self._expr, parts[:2])
            return ir.loop(var, extent, self._stmt(parts[2]))
        if tag == "store":
            return self._access(parts[0], self._expr(parts[1]))
        if tag == "block":
            axes, predicate, init, body = parts
            declared = [self._axis(self._expr(var), start) for var, _, start in axes]
            init = init and self._stmt(init)
            block = s_tir.SBlock(declared, [], [], "block", self._stmt(body), init)
            values = [self._expr(value) for _, value, _ in axes]
            return ir.BlockRealize(values, self._expr(predicate), block)
        if tag == "while":
            return tirx.While(self._expr(parts[0]), self._stmt(parts[1]))
        if tag == "if":
            otherwise = self._stmt(parts[2]) if parts[2:] else None
            return tirx.IfThenElse(self._expr(parts[0]), self._stmt(parts[1]), otherwise)
        return ir.sequence(map(self._stmt, parts)) or ir.no_op()

    def _access(self, description: Description, stored: Expr | None) -> ir.LoadOrStore:
        operand, indices, are_within = description
        buffer, at = self._expr(operand), list(map(self._expr, indices))
        access = tirx.BufferLoad(buffer, at) if stored is None else ir.Store(buffer, stored, at)
        self.within_bounds[access] = are_within
        return access

    def _axis(self, var: Var, start: Description | None) -> ir.IterVar:
        """Only a reduction axis has a start, at which ``init`` runs. No extent is ever read."""
        if start is None:
            return ir.new_axis(var, 1)
        first = self._expr(start)
        span = tvm.ir.Range.from_min_extent(first, tirx.const(1, ir.dtype_of(var)))
        return tirx.IterVar(span, var, ir.REDUCE)

    def _expr(self, description: Description) -> Expr:
        tag, *parts = description
        if tag == "operand":
            return self.operands[parts[0]]
        if tag in ("local", "integer", "float"):
            known = {"local": self._locals, "integer": self.integers, "float": self.floats}[tag]
            if parts[0] not in known:
                known[parts[0]] = tirx.Var(f"{tag}{parts[0]}", parts[1])
            return known[parts[0]]
        if tag == "literal":
            return tirx.const(parts[1], parts[0])
        if tag == "load":
            return self._access(parts[0], None)
        if tag == "cast":
            return tirx.Cast(parts[0], self._expr(parts[1]))
        if tag == "call":
            operands = list(map(self._expr, parts[2:]))
            return ir.Call(tvm.ir.Op.get(parts[0]), operands, ret_ty=tvm.ir.PrimType(parts[1]))
        return tag(*map(self._expr, parts))

    @cached_property
    def _bound_from(self) -> dict[Var, set[Var]]:
        """For each axis and loop variable, the variables in its value or its extent."""
        found = defaultdict[Var, set[Var]](set)
        for loop in ir.collect(self.body, tirx.For):
            found[loop.loop_var] |= ir.variables(loop.extent)
        for realize in ir.blocks_in(self.body):
            for var, value in ir.bindings(realize).items():
                found[var] |= ir.variables(value)
        return dict(found)

    def _operands_behind(self, node: ir.Tree) -> frozenset[int]:
        found, fresh = set[Var](), ir.variables(node)
        while fresh:
            found |= fresh
            fresh = set().union(*(self._bound_from.get(var, ()) for var in fresh)) - found
        return self._positions_of(found)

    @cached_property
    def sources(self) -> dict[int, set[int]]:
        """For each written operand, those that its values are computed from."""
        found = defaultdict[int, set[int]](set)
        for store in ir.collect(self.body, tirx.BufferStore):
            found[self._positions[store.buffer]] |= self._operands_behind(store.value)
        return dict(found)

    @cached_property
    def indexing(self) -> set[tuple[int, int, int]]:
        """Each operand that an index is computed from, with the buffer and the dimension."""
        return {
            (source, self._positions[ir.buffer_of(access)], dim)
            for access in ir.accesses(self.body)
            for dim, index in enumerate(access.indices)
            for source in self._operands_behind(index)
        }

    @cached_property
    def of_loops(self) -> frozenset[int]:
        """The operands that an extent, or the condition of a ``while``, is computed from."""
        lengths = [loop.extent for loop in ir.collect(self.body, tirx.For)]
        lengths += [loop.condition for loop in ir.collect(self.body, tirx.While)]
        return self._operands_behind(lengths)

    @cached_property
    def reduced(self) -> list[tuple[int, list[int]]]:
        """For each load that a block reduces, its operand and the dimensions that it runs along."""
        found = []
        for realize in ir.blocks_in(self.body):
            axes = {axis.var for axis in realize.block.iter_vars if axis.iter_type == ir.REDUCE}
            for load in ir.collect(realize.block.body, ir.Load) if axes else ():
                if dims := [dim for dim, index in enumerate(load.indices) if ir.uses(index, axes)]:
                    found.append((self._positions[load.source], dims))
        return found

    @cached_property
    def addends(self) -> frozenset[int]:
        """The operands whose elements are added to something as they are, or start a reduction."""
        sums = ir.collect(self.body, (tirx.Add, tirx.Sub))
        terms = [term for x in sums for term in (x.a, x.b)]
        inits = (realize.block.init for realize in ir.blocks_in(self.body))
        terms += [init.value for init in inits if isinstance(init, tirx.BufferStore)]
        return self._positions_of([term.source for term in terms if isinstance(term, ir.Load)])


@lru_cache(maxsize=_MAX_TEMPLATES)
def template_of(operands: tuple[OperandType, ...], description: Description) -> Template:
    """Returns the same object for equal descriptions, so that it can be the key of its code."""
    return Template(operands, description)
