"""Telling index arithmetic from expressions over data, and hiding the latter from TVM.

TVM's simplifier assumes that nothing overflows and that nothing is NaN, and so do its constructors,
which fold ``x * 0``. That holds only for index arithmetic. While TVM works on a function, every
other expression is an opaque call of the loads and variables in it::

    Y[i] = X[i + 1] * 0 + a        ->        Y[i] = hidden_0(X[i + 1], a)
"""

from functools import cached_property
from typing import TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.declarations import params_of, with_root_block
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.nests import top_level_nests
from tilewright.programs.analysis.statements import assumed_lengths
from tilewright.programs.ir import Expr, Func, Stmt, Var

from .cursor import Cursor

_Interval: TypeAlias = tuple[int, int]

_TYPICAL_MAX_SIZE = 2**24
"""Arithmetic on a symbolic size counts as wrapping if it would wrap at this size."""
_INDEX_BITS = {"int32": 32, "int64": 64}
_COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
_HIDDEN = "tilewright.hidden_"


class IndexArithmetic:
    """Classifies the expressions of one function."""

    def __init__(self, func: Func) -> None:
        self._func = func
        self._definitions: dict[Var, tuple[Expr, bool] | None] = {}
        self._known: dict[Var, _Interval | None] = {}

    def _definition(self, var: Var) -> tuple[Expr, bool] | None:
        """A loop variable's extent or an axis's binding, and whether it is an extent."""
        if var not in self._definitions:
            nests = (nest for nest in top_level_nests(self._func) if var in nest.definitions)
            self._definitions |= next((nest.definitions for nest in nests), {var: None})
        return self._definitions[var]

    @cached_property
    def _scalars(self) -> set[Var]:
        params = params_of(self._func)
        return set(params.scalars).difference(params.sizes, assumed_lengths(self._func))

    def uses_data(self, node: ir.Tree) -> bool:
        """Whether a buffer or a scalar argument has a say, even through a loop's extent."""
        return any(
            tirx.is_buffer_var(var)
            or var in self._scalars
            or ((found := self._definition(var)) is not None and self.uses_data(found[0]))
            for var in ir.variables(node)
        )

    def is_index(self, expr: Expr) -> bool:
        """Whether an integer or a condition means the same over the unbounded integers."""
        if isinstance(expr, tirx.And | tirx.Or | tirx.Not) or ir.call_name(expr) == "likely":
            return all(map(self.is_index, ir.operands(expr)))
        if isinstance(expr, _COMPARISONS):
            return None not in (self._unwrapped(expr.a), self._unwrapped(expr.b))
        return isinstance(expr, tirx.IntImm) or self._interval(expr) is not None

    def _unwrapped(self, expr: Expr) -> _Interval | None:
        """Like ``_interval``, but also None for a value that may not fit its type."""
        if (interval := self._interval(expr)) is None:
            return None
        limit = 2 ** (_INDEX_BITS[ir.dtype_of(expr)] - 1)
        return interval if -limit <= interval[0] and interval[1] < limit else None

    def _interval(self, expr: Expr) -> _Interval | None:
        """Returns the bounds of index arithmetic, or None for any other expression.

        Sums and products obey the same identities when they wrap. Other operators do not.
        """
        if ir.dtype_of(expr) not in _INDEX_BITS:
            return None
        if isinstance(expr, tirx.IntImm):
            return expr.value, expr.value
        if isinstance(expr, tirx.Var):
            if expr not in self._known:
                self._known[expr] = self._variable_interval(expr)
            return self._known[expr]
        if isinstance(expr, tirx.Cast):
            return self._unwrapped(expr.value)
        is_ring = isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul)
        if not is_ring and not isinstance(expr, (tirx.Min, tirx.Max, *ir.DIVISIONS)):
            return None
        a, b = map(self._interval if is_ring else self._unwrapped, (expr.a, expr.b))
        if a is None or b is None:
            return None
        match expr:
            case tirx.Add():
                return a[0] + b[0], a[1] + b[1]
            case tirx.Sub():
                return a[0] - b[1], a[1] - b[0]
            case tirx.Mul():
                products = [x * y for x in a for y in b]
                return min(products), max(products)
            case tirx.Min() | tirx.Max():
                return min(a[0], b[0]), max(a[1], b[1])
        if b[0] < 1:
            return None
        if isinstance(expr, tirx.Mod | tirx.FloorMod):
            return 0 if a[0] >= 0 or isinstance(expr, tirx.FloorMod) else 1 - b[1], b[1] - 1
        return min(a[0] // b[0], 0), max(a[1] // b[0], 0)

    def _variable_interval(self, var: Var) -> _Interval | None:
        if (definition := self._definition(var)) is None:
            return None if var in self._scalars else (1, _TYPICAL_MAX_SIZE)
        value, is_extent = definition
        if not is_extent:
            return self._interval(value)
        if (extent := ir.constant_int(value)) is not None:
            return 0, max(extent - 1, 0)
        # Whatever its extent, a loop's variable counts up from zero without wrapping.
        bound = self._interval(value)
        return 0, min(bound[1], _TYPICAL_MAX_SIZE) if bound else _TYPICAL_MAX_SIZE


def at_first_iteration(cursor: Cursor, condition: Expr, loop_vars: set[Var]) -> Expr:
    """Returns a condition around a block with some loop variables at zero, simplified if safe."""
    arithmetic, analyzer = IndexArithmetic(cursor.func), Ranges(cursor.all_loops).analyzer
    parts = []
    for part in ir.conjuncts(condition):
        first = ir.substitute(part, dict.fromkeys(loop_vars, 0))
        is_simplified = ir.uses(part, loop_vars) and arithmetic.is_index(part)
        parts.append(analyzer.simplify(first) if is_simplified else first)
    return ir.all_of(parts)


class HiddenData:
    """A function whose expressions over data are opaque calls, and the way back."""

    def __init__(self, func: Func) -> None:
        self._arithmetic = IndexArithmetic(func)
        self._expressions: list[Expr] = []
        self._stores: dict[Stmt, Stmt] = {}
        nests = ir.statements_of(func.body.block.body)
        hidden = [ir.transform(nest, self._hide_in) for nest in nests]
        self._nests = dict(zip(hidden, nests, strict=True))
        self.func = with_root_block(func, body=ir.sequence(hidden))

    def restored(self, func: Func) -> Func:
        """Returns a rewrite of ``self.func`` with the hidden expressions back in place."""

        def reveal(call: Expr) -> Expr:
            if ir.call_name(call) != "call_pure_extern":
                return call
            name, *leaves = call.args
            original = self._expressions[int(name.value.removeprefix(_HIDDEN))]
            return ir.with_leaves(original, iter(leaves))

        def restore(nest: Stmt) -> Stmt:
            # What TVM left alone becomes the very node that it was, which proofs can skip.
            if nest in self._nests:
                return self._nests[nest]
            nest = ir.transform(nest, lambda stmt: self._stores.get(stmt, stmt))
            return ir.rewrite(nest, ir.Call, reveal)

        nests = map(restore, ir.statements_of(func.body.block.body))
        return with_root_block(func, body=ir.sequence(nests))

    def _hide_in(self, stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.BufferStore):
            indices = list(map(self._index, stmt.indices))
            hidden = tirx.BufferStore(stmt.buffer, self._value(stmt.value), indices)
            self._stores[hidden] = stmt
            return hidden
        if isinstance(stmt, ir.BlockRealize):
            values = list(map(self._index, stmt.iter_values))
            return ir.BlockRealize(values, self._condition(stmt.predicate), stmt.block)
        if isinstance(stmt, tirx.IfThenElse | tirx.While):
            return ir.replace(stmt, condition=self._index(stmt.condition))
        if isinstance(stmt, tirx.For) and not self._arithmetic.is_index(stmt.extent):
            return ir.replace(stmt, extent=self._index(stmt.extent))
        return stmt

    def _condition(self, predicate: Expr) -> Expr:
        """Hides a predicate from its first test of data on, so that TVM sees the guards before."""
        tests = ir.conjuncts(predicate)
        for n, test in enumerate(tests):
            if not self._arithmetic.is_index(test):
                return ir.all_of([*tests[:n], self._opaque(ir.all_of(tests[n:]))])
        return predicate

    def _index(self, expr: Expr) -> Expr:
        return expr if self._arithmetic.is_index(expr) else self._value(expr)

    def _value(self, expr: Expr) -> Expr:
        if isinstance(expr, ir.Load):
            return ir.with_operands(expr, list(map(self._index, expr.indices)))
        # TVM's ``decompose_padding`` looks for a choice by the indices.
        if (sides := ir.select_operands(expr)) and self._arithmetic.is_index(sides[0]):
            return ir.with_operands(expr, [sides[0], *map(self._value, sides[1:])])
        return self._opaque(expr) if ir.operands(expr) else expr

    def _opaque(self, expr: Expr) -> Expr:
        leaves = list(map(self._value, ir.leaves_of(expr)))
        self._expressions.append(expr)
        name = f"{_HIDDEN}{len(self._expressions) - 1}"
        return tirx.call_pure_extern(ir.dtype_of(expr), name, *leaves)
