"""Puts each ``Let`` in a form that TVM's passes can digest.

Before::

    Y[i] = (let t = X[i] in t * t) * 3

After::

    Y[i] = let t = X[i] in t * t * 3

TVM's vectorizer and its lowering of intrinsics visit some operands twice, and fail on a ``Let``
that they have seen before. So each moves outward, as far as lazy evaluation allows.

TVM's analyzer also inlines each binding into the next, which takes exponential time on a long
chain. Such a chain goes through local buffers instead, which LLVM keeps in registers::

    t[0] = X[i]
    Y[i] = t[0] * t[0] * 3
"""

from collections.abc import Callable

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var
from tilewright.programs.lowering import llvm

from .formulas import converted, element_type, like, opaque, with_lanes_of

_MAX_INLINED_VARIABLES = 20_000


def with_flat_lets(body: Stmt) -> Stmt:
    return _flattened(body, None, [])


def _flattened(stmt: Stmt, vector_loop: Loop | None, buffers: list[Buffer]) -> Stmt:
    """``buffers`` collects those that must be allocated outside the vectorized loop, if any."""
    if not ir.collect(stmt, tirx.Let):
        return stmt
    own = buffers if vector_loop is not None else []
    is_vectorized = isinstance(stmt, tirx.For) and stmt.kind == ir.VECTORIZED
    inner = stmt if is_vectorized else vector_loop
    stmt = ir.map_children(stmt, lambda child: _flattened(child, inner, own))
    floater = _Floater()
    result = _map_expressions(stmt, floater.outermost)
    # The condition of a while loop is evaluated again, and the stores before it would not be.
    if floater.largest > _MAX_INLINED_VARIABLES and not isinstance(stmt, tirx.While):
        spiller = _Spiller(vector_loop, own)
        last = _map_expressions(stmt, spiller.without_lets)
        result = ir.sequence([*spiller.stores, last])
    is_allocated_here = own and vector_loop is None
    return ir.sequence([*map(llvm.allocation, own), result]) if is_allocated_here else result


def _map_expressions(stmt: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    if isinstance(stmt, tirx.BufferStore):
        return ir.replace(stmt, value=change(stmt.value), indices=list(map(change, stmt.indices)))
    if isinstance(stmt, tirx.IfThenElse | tirx.While):
        return ir.replace(stmt, condition=change(stmt.condition))
    if isinstance(stmt, tirx.For) and ir.constant_int(stmt.extent) is None:
        return ir.replace(stmt, min=change(stmt.min), extent=change(stmt.extent))
    return stmt


class _Floater:
    """Moves the bindings of an expression to its top, or to the top of a lazy branch."""

    def __init__(self) -> None:
        self._sizes: dict[Var, int] = {}

    @property
    def largest(self) -> int:
        """How many variables the largest value would have, with all the bindings inlined."""
        return max(self._sizes.values(), default=0)

    def outermost(self, expr: Expr) -> Expr:
        bindings: list[tuple[Var, Expr]] = []
        result = self._without_lets(expr, bindings)
        for var, value in reversed(bindings):
            # The analyzer fails if it can simplify a value to a constant on its second visit.
            result = tirx.Let(var, opaque(value), result)
        return result

    def _bind(self, var: Var, value: Expr, bindings: list[tuple[Var, Expr]]) -> Var:
        self._sizes[var] = sum(self._sizes.get(used, 1) for used in ir.collect(value, tirx.Var))
        bindings.append((var, value))
        return var

    def _without_lets(self, expr: Expr, bindings: list[tuple[Var, Expr]]) -> Expr:
        while isinstance(expr, tirx.Let):
            self._bind(expr.var, self._without_lets(expr.value, bindings), bindings)
            expr = expr.body
        if not (operands := ir.operands(expr)) or not ir.collect(expr, tirx.Let):
            return expr
        if ir.call_name(expr) != "if_then_else":
            return ir.with_operands(expr, [self._without_lets(x, bindings) for x in operands])
        condition = self._without_lets(operands[0], bindings)
        chosen = ir.with_operands(expr, [condition, *map(self.outermost, operands[1:])])
        return self._bind(tirx.Var("chosen", ir.dtype_of(expr)), chosen, bindings)


class _Spiller:
    """Turns bindings into stores to local buffers, which have an element for each lane."""

    def __init__(self, vector_loop: Loop | None, buffers: list[Buffer]) -> None:
        self.stores: list[Stmt] = []
        self._loads: dict[Var, Expr] = {}
        self._buffers = buffers
        self._lanes = 1 if vector_loop is None else vector_loop.extent
        self._lane = 0 if vector_loop is None else vector_loop.loop_var - vector_loop.min

    def without_lets(self, expr: Expr) -> Expr:
        while isinstance(expr, tirx.Let):
            buffer = self._buffer_for(expr.value)
            self._store(buffer, expr.value)
            self._loads[expr.var], expr = self._load(buffer, expr.value), expr.body
        if not (operands := ir.operands(expr)):
            return self._loads.get(expr, expr)
        if ir.call_name(expr) != "if_then_else":
            return ir.with_operands(expr, list(map(self.without_lets, operands)))
        condition, buffer = self.without_lets(operands[0]), self._buffer_for(expr)
        before, branches = self.stores, []
        for side in operands[1:]:
            self.stores = []
            self._store(buffer, side)
            branches.append(ir.sequence(self.stores))
        self.stores = [*before, tirx.IfThenElse(condition, *branches)]
        return self._load(buffer, expr)

    def _buffer_for(self, value: Expr) -> Buffer:
        dtype = with_lanes_of(value, element_type(value).replace("bool", "uint8"))
        self._buffers.append(ir.new_buffer("bound", [self._lanes], dtype, "local"))
        return self._buffers[-1]

    def _store(self, buffer: Buffer, value: Expr) -> None:
        stored = converted(self.without_lets(value), element_type(buffer))
        self.stores.append(tirx.BufferStore(buffer, stored, [self._lane]))

    def _load(self, buffer: Buffer, value: Expr) -> Expr:
        load = tirx.BufferLoad(buffer, [self._lane])
        return tirx.NE(load, like(load, 0)) if element_type(value) == "bool" else load
