"""Keeps arithmetic on data from TVM's analyzer, by passing values through local buffers.

Before::

    Y[i] = let t = X[i] + 1 in Select(t * t > 9, t, 0)

After::

    a[0] = X[i] + 1
    b[0] = a[0] * a[0]
    Y[i] = Select(b[0] > 9, a[0], 0)

TVM simplifies the value of every ``Let`` and every condition on its way to LLVM. It fails on
constants that overflow, and it inlines each binding into the next, which takes exponential time.
It makes nothing of a load, and LLVM keeps these buffers in registers.
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import reads_data
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Var
from tilewright.programs.lowering import llvm

from .formulas import converted, element_type, like, with_lanes_of

_SIMPLIFIED = (tirx.Let, tirx.Select, ir.Call)
"""The nodes that may have an operand which TVM simplifies."""


def with_bindings_in_buffers(body: Stmt) -> Stmt:
    """Rewrites the body of a function or of a parallel loop, which allocates its own buffers."""
    buffers: list[Buffer] = []
    body = _spilled(body, None, buffers)
    return ir.sequence([*map(llvm.allocation, buffers), body])


def _spilled(stmt: Stmt, vector_loop: Loop | None, buffers: list[Buffer]) -> Stmt:
    kind = stmt.kind if isinstance(stmt, tirx.For) else None
    if kind == ir.PARALLEL:
        stmt = ir.map_children(stmt, with_bindings_in_buffers)
    else:
        inner = stmt if kind == ir.VECTORIZED else vector_loop
        stmt = ir.map_children(stmt, lambda child: _spilled(child, inner, buffers))
    spiller = _Spiller(vector_loop, buffers)
    if isinstance(stmt, tirx.BufferStore) and ir.collect(stmt, _SIMPLIFIED):
        indices = list(map(spiller.value, stmt.indices))
        stmt = ir.replace(stmt, value=spiller.value(stmt.value), indices=indices)
    elif isinstance(stmt, tirx.IfThenElse):
        stmt = ir.replace(stmt, condition=spiller.condition(stmt.condition))
    elif isinstance(stmt, tirx.While):
        condition = spiller.condition(stmt.condition)
        stmt = tirx.While(condition, ir.sequence([stmt.body, *spiller.stores]))
    elif kind is not None and ir.constant_int(stmt.extent) is None:
        stmt = ir.replace(stmt, min=spiller.plain(stmt.min), extent=spiller.plain(stmt.extent))
    return ir.sequence([*spiller.stores, stmt]) if spiller.stores else stmt


class _Spiller:
    """Rewrites the expressions of one statement, which must then follow the ``stores``."""

    def __init__(self, vector_loop: Loop | None, buffers: list[Buffer]) -> None:
        self.stores: list[Stmt] = []
        self._loads: dict[Var, Expr] = {}
        self._vector_loop, self._buffers = vector_loop, buffers

    def value(self, expr: Expr) -> Expr:
        """Returns an expression without ``Let``, whose conditions do no arithmetic on data."""
        while isinstance(expr, tirx.Let):
            self._loads[expr.var], expr = self._stored(self.value(expr.value)), expr.body
        if not (operands := ir.operands(expr)):
            return self._loads.get(expr, expr) if isinstance(expr, tirx.Var) else expr
        if isinstance(expr, ir.Load) and not ir.collect(expr, _SIMPLIFIED):
            return ir.substitute(expr, {v: self._loads[v] for v in self._bound_in(expr)})
        if isinstance(expr, tirx.Select):
            return tirx.Select(self.condition(operands[0]), *map(self.value, operands[1:]))
        if ir.call_name(expr) == "if_then_else":
            return self._lazy_choice(expr)
        return ir.with_operands(expr, list(map(self.value, operands)))

    def condition(self, expr: Expr) -> Expr:
        if isinstance(expr, tirx.And | tirx.Or | tirx.Not):
            return ir.with_operands(expr, list(map(self.condition, ir.operands(expr))))
        if isinstance(expr, ir.COMPARISONS):
            return ir.with_operands(expr, list(map(self.plain, ir.operands(expr))))
        return self.plain(expr)

    def plain(self, expr: Expr) -> Expr:
        """Returns a load in place of an expression over data."""
        result = self.value(expr)
        return (
            result if isinstance(expr, tirx.Var) or not reads_data(result) else self._stored(result)
        )

    def _bound_in(self, expr: Expr) -> set[Var]:
        return ir.variables(expr) & self._loads.keys() if self._loads else set()

    def _lazy_choice(self, choice: Expr) -> Expr:
        """Keeps the stores that each side needs under the condition, since they may load."""
        condition, before = self.condition(choice.args[0]), self.stores
        sides, stores = [], []
        for side in choice.args[1:]:
            self.stores = []
            sides.append(self.value(side))
            stores.append(self.stores)
        self.stores = before
        if not any(stores):
            return ir.with_operands(choice, [condition, *sides])
        slot = self._new_slot(choice, [condition, *sides])
        branches = (
            ir.sequence([*first, _store(slot, side)])
            for first, side in zip(stores, sides, strict=True)
        )
        self.stores.append(tirx.IfThenElse(condition, *branches))
        return _load(slot, choice)

    def _stored(self, value: Expr) -> Expr:
        if isinstance(value, ir.Load) and not reads_data(value.indices):
            return value
        slot = self._new_slot(value, value)
        self.stores.append(_store(slot, value))
        return _load(slot, value)

    def _new_slot(self, value: Expr, sources: ir.Tree) -> Expr:
        """Returns a load from a new buffer, which has an element for each lane if they differ."""
        dtype = with_lanes_of(value, element_type(value).replace("bool", "uint8"))
        loop, lanes, lane = self._vector_loop, 1, 0
        if loop is not None and ir.uses(sources, {loop.loop_var}):
            lanes, lane = loop.extent, loop.loop_var - loop.min
        self._buffers.append(ir.new_buffer("bound", [lanes], dtype, "local"))
        return tirx.BufferLoad(self._buffers[-1], [lane])


def _store(slot: Expr, value: Expr) -> Stmt:
    return tirx.BufferStore(slot.source, converted(value, element_type(slot)), slot.indices)


def _load(slot: Expr, value: Expr) -> Expr:
    return tirx.NE(slot, like(slot, 0)) if element_type(value) == "bool" else slot
