"""A function as a flat list of stores, each with its loops, guards and accesses as integer sets.

An *execution* of a store is a point ``l0, l1, ...`` of its loops. An *instance* is a point
``x0, x1, ...`` of its block's axes. A schedule changes the executions and keeps the instances.

The sets are text in isl's syntax, so that equal statements share cached analyses. What is not
affine is over-approximated: such an index can be any cell, and such a guard can hold or not.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tvm import tirx

from .. import ir
from ..errors import ScheduleError
from ..ir import Buffer, Expr, Func, Stmt, Var
from .integer_sets import Texts, isl_name
from .reductions import as_update, reads_own_cell

_UNKNOWN_SIZE = 2**31


@dataclass(frozen=True)
class Access:
    """The cells ``c0, c1, ...`` that an instance touches."""

    buffer: Buffer
    constraints: str
    is_exact: bool
    is_own_cell: bool = False


@dataclass(frozen=True)
class Statement:
    block: str
    part: str
    loops: tuple[Any, ...]
    position: tuple[int, ...]
    """Its place in the body of the function, then in the body of each of its loops."""
    constraints: str
    """Which executions there are, and the instance of each."""
    rank: int
    store: Stmt
    write: Access
    reads: tuple[Access, ...]
    reducer: Any
    """The operator, if the store is the update of a reduction."""

    @property
    def name(self) -> str:
        return isl_name("S", f"{self.block}.{self.part}")


@dataclass(frozen=True)
class _Scope:
    block: str = "root"
    part: str = "body"
    loops: tuple[Any, ...] = ()
    position: tuple[int, ...] = ()
    domain: tuple[str, ...] = ()
    is_exact: bool = True
    axes: tuple[tuple[Var, str], ...] = ()
    own_loops: tuple[tuple[Var, str], ...] = ()
    reduces: bool = False
    tested: tuple[Expr, ...] = ()
    places: list[int] = field(default_factory=lambda: [0])

    def next_position(self) -> tuple[int, ...]:
        self.places[0] += 1
        return (*self.position, self.places[0])


def _access(node: Any, texts: Texts, guards: Sequence[str], is_exact: bool) -> Access:
    buffer = ir.buffer_of(node)
    constraints = list(guards)
    for dim, index in enumerate(node.indices):
        if (text := texts.value(index)) is None:
            constraints.append(f"0 <= c{dim} < {texts.value(buffer.shape[dim]) or _UNKNOWN_SIZE}")
            is_exact = False
        else:
            constraints.append(f"c{dim} = {text}")
    return Access(buffer, " and ".join(constraints) or "0 = 0", is_exact)


def _reads(
    expr: Expr, texts: Texts, exact: bool, store: Stmt = None, guards: tuple[str, ...] = ()
) -> Iterator[Access]:
    if branches := ir.select_operands(expr):
        yield from _reads(branches[0], texts, exact, store, guards)
        for value, holds in ((branches[1], True), (branches[2], False)):
            text, is_exact = texts.condition(branches[0], holds)
            yield from _reads(value, texts, exact and is_exact, store, (*guards, f"({text})"))
        return
    if isinstance(expr, ir.Load):
        is_own_cell = store is not None and reads_own_cell(expr, store)
        yield replace(_access(expr, texts, guards, exact), is_own_cell=is_own_cell)
    for operand in ir.operands(expr):
        yield from _reads(operand, texts, exact, store, guards)


class _Flattener:
    def __init__(self, func: Func) -> None:
        self.statements: list[Statement] = []
        self._symbols, self._params = symbols(func), set(func.params)
        self._placed = Texts(dict(self._symbols))
        self._counts: Counter[tuple[str, str]] = Counter()

    def visit(self, stmt: Stmt, scope: _Scope) -> None:
        if isinstance(stmt, tirx.BufferStore):
            self._store(stmt, scope)
        elif isinstance(stmt, tirx.For | tirx.While):
            self._loop(stmt, scope)
        elif isinstance(stmt, ir.BlockRealize):
            self._block(stmt, scope)
        elif isinstance(stmt, tirx.IfThenElse):
            for branch, holds in zip(ir.children(stmt), (True, False), strict=False):
                self.visit(branch, self._given(scope, stmt.condition, holds))
        else:
            for child in ir.children(stmt):
                self.visit(child, scope)

    def _given(self, scope: _Scope, condition: Expr, holds: bool = True) -> _Scope:
        text, exact = self._placed.condition(condition, holds)
        scope = replace(scope, domain=(*scope.domain, f"({text})"))
        return scope if exact else replace(scope, is_exact=False, tested=(*scope.tested, condition))

    def _loop(self, stmt: Stmt, scope: _Scope) -> None:
        name = f"l{len(scope.loops)}"
        bounds = [stmt.min, stmt.extent] if isinstance(stmt, tirx.For) else [stmt.condition]
        texts = [self._placed.value(bound) for bound in bounds]
        inner = replace(scope, loops=(*scope.loops, stmt), position=scope.next_position())
        if isinstance(stmt, tirx.For) and None not in texts:
            self._placed.known[stmt.loop_var] = name
            trips = f"{texts[0]} <= {name} < {texts[0]} + {texts[1]}"
            inner = replace(inner, own_loops=(*scope.own_loops, (stmt.loop_var, name)))
        else:
            # The trips are unknown, so they are only numbered, and the variable stays opaque.
            trips = f"0 <= {name} < {_UNKNOWN_SIZE}"
            axes, tested = (*scope.axes, (None, name)), (*scope.tested, *bounds)
            inner = replace(inner, is_exact=False, axes=axes, tested=tested)
        self.visit(stmt.body, replace(inner, domain=(*scope.domain, trips), places=[0]))

    def _block(self, realize: Stmt, scope: _Scope) -> None:
        block = realize.block
        scope = self._given(scope, realize.predicate)
        axes, spatial, tested = [], [], list(scope.tested)
        for axis, value in zip(block.iter_vars, realize.iter_values, strict=True):
            text = self._placed.known[axis.var] = self._placed.value(value)
            if text is None:
                self._check_defined(value, scope)
                tested.append(value)
                coordinates = [(None, name) for _, name in scope.own_loops]
            else:
                coordinates = [(axis.var, text)]
            axes += coordinates
            spatial += [] if axis.iter_type == ir.REDUCE else coordinates
        scope = replace(scope, block=str(block.name_hint), own_loops=(), tested=tuple(tested))
        if block.init is not None:
            first = self._given(scope, ir.all_of(ir.init_conditions(block)))
            self.visit(block.init, replace(first, part="init", axes=(*scope.axes, *spatial)))
        reduces = scope.reduces or any(a.iter_type == ir.REDUCE for a in block.iter_vars)
        inner = replace(scope, part="body", axes=(*scope.axes, *axes), reduces=reduces)
        self.visit(block.body, inner)
        for axis in block.iter_vars:
            self._placed.known.pop(axis.var, None)

    def _check_defined(self, expr: Expr, scope: _Scope) -> None:
        loops = {loop.loop_var for loop in scope.loops if isinstance(loop, tirx.For)}
        for var in ir.variables(expr) - loops - self._placed.known.keys() - self._params:
            if not tirx.is_buffer_var(var):
                raise ScheduleError(f"would use {var.name} outside the loop or block that has it.")

    def _store(self, store: Stmt, scope: _Scope) -> None:
        coordinates = list(enumerate((*scope.axes, *scope.own_loops)))
        named = {var: f"x{n}" for n, (var, _) in coordinates if var is not None}
        texts = Texts({**self._symbols, **named})
        reads = list(_reads(store.value, texts, scope.is_exact, store))
        reads += [read for index in store.indices for read in _reads(index, texts, scope.is_exact)]
        reads += [read for expr in scope.tested for read in _reads(expr, texts, False)]
        update = as_update(store) if scope.reduces and scope.part == "body" else None
        instance = [f"x{n} = {text}" for n, (_, text) in coordinates]
        self.statements.append(
            Statement(
                block=scope.block,
                part=f"{scope.part}{self._counts[scope.block, scope.part]}",
                loops=scope.loops,
                position=scope.next_position(),
                constraints=" and ".join((*scope.domain, *instance)),
                rank=len(coordinates),
                store=store,
                write=_access(store, texts, (), scope.is_exact),
                reads=tuple(reads),
                reducer=None if update is None else update.operator,
            )
        )
        self._counts[scope.block, scope.part] += 1


def size_variables(func: Func) -> list[Var]:
    """The variables in the shapes of a function's buffers, in order of appearance."""
    shapes = [param.shape for param in func.params if tirx.is_buffer_var(param)]
    return list(dict.fromkeys(ir.collect(shapes, tirx.Var)))


def symbols(func: Func) -> dict[Var, str | None]:
    """The isl parameter for each size variable and each integer argument."""
    scalars = [p for p in func.params if not tirx.is_buffer_var(p)]
    integers = [p for p in scalars if ir.dtype_of(p) in ("int32", "int64")]
    return {var: isl_name("P", var.name) for var in (*size_variables(func), *integers)}


def assumptions(func: Func) -> list[str]:
    """Kernels refuse empty arrays, so every size is positive."""
    return ["0 = 0", *(f"{isl_name('P', var.name)} >= 1" for var in size_variables(func))]


def flatten(func: Func) -> list[Statement]:
    flattener = _Flattener(func)
    flattener.visit(func.body, _Scope(domain=tuple(assumptions(func))))
    return flattener.statements
