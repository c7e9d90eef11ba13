"""A function as a flat list of stores, each with its loops, guards and accesses as integer sets.

An *execution* of a store is a point ``l0, l1, ...`` of its loops. An *instance* is a point ``x0,
x1, ...`` of its block's axes. A schedule changes the executions and keeps the instances.

The sets are text in isl's syntax, so that equal statements share cached analyses. What is not
affine is over-approximated: such an index can be any element, and such a guard can hold or not.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from tvm import tirx

from .. import ir
from ..errors import ScheduleError
from ..ir import Buffer, Expr, Func, LoadOrStore, Loop, Realize, Stmt, Store, Var
from ..sizes import Size, Term, factors_of
from .declarations import params_of, temporaries_of
from .integer_sets import IslPrinter, is_affine, isl_name
from .nests import TopLevelNest, top_level_nests
from .reductions import as_update, reads_own_element
from .size_expressions import as_size

HAS_EDGE_CASES = "tilewright.has_edge_cases"
"""The attribute of a function whose sizes may be zero. See ``programs/edge_cases.py``."""
ASSUMED_POSITIVE = "tilewright.assumed_positive"
"""The attribute with the names of the scalars that a schedule treats like sizes."""

_UNKNOWN_SIZE = 2**31


@dataclass(frozen=True)
class Access:
    """One load or store, as constraints on the elements ``c0, c1, ...`` an instance touches."""

    buffer: Buffer
    constraints: str
    is_exact: bool
    """False if the constraints over-approximate, so that an element may not really be touched."""
    is_own_element: bool = False
    """Whether this is a read of the element that its statement writes."""
    is_affine: bool = True
    """False if some index may stand for any element along its dimension."""


@dataclass(frozen=True)
class Statement:
    """One store, with the loops around it and all that it reads."""

    block: str
    part: str
    """Which of its block's stores it is: ``init0``, ``body0``, ``body1`` and so on."""
    nest: Stmt
    """The statement directly in the root block that holds it."""
    loops: tuple[Loop, ...]
    """The ``for`` and ``while`` loops around it, outermost first."""
    position: tuple[int, ...]
    """Its place in the body of the function, then in the body of each of its loops."""
    constraints: str
    """Which executions there are, and the instance of each."""
    num_axes: int
    """The number of coordinates of an instance."""
    store: Store
    write: Access
    reads: tuple[Access, ...]
    reducer: type | None
    """The operator, if the store is the update of a reduction."""

    @property
    def name(self) -> str:
        """The name of its isl tuples, which stays the same as its loops are rescheduled."""
        return isl_name("S", f"{self.block}.{self.part}")


class _Scope(NamedTuple):
    """What the loops, blocks and conditions around a statement say about it."""

    counter: list[int]
    """The number of statements seen in the innermost loop, shared by all scopes within it."""
    block: str = "root"
    part: str = "body"
    loops: tuple[Loop, ...] = ()
    position: tuple[int, ...] = ()
    domain: tuple[str, ...] = ()
    """The constraints on executions."""
    is_exact: bool = True
    axes: tuple[tuple[Var, str], ...] = ()
    """The instance coordinates so far: each one's variable, if any, and its value in isl text."""
    own_loops: tuple[tuple[Var, str], ...] = ()
    """The loops inside the innermost block. They are instance coordinates too."""
    reduces: bool = False
    """Whether an enclosing block has a reduction axis."""
    opaque: tuple[Expr, ...] = ()
    """The enclosing conditions, bounds and bindings that are not affine, and may load data."""

    def next_position(self) -> tuple[int, ...]:
        self.counter[0] += 1
        return (*self.position, self.counter[0])


def _access(
    node: LoadOrStore, printer: IslPrinter, guards: Sequence[str], is_exact: bool
) -> Access:
    buffer = ir.buffer_of(node)
    constraints, are_affine = list(guards), True
    for dim, index in enumerate(node.indices):
        if (text := printer.value(index)) is None:
            constraints.append(f"0 <= c{dim} < {printer.value(buffer.shape[dim]) or _UNKNOWN_SIZE}")
            are_affine = False
        else:
            constraints.append(f"c{dim} = {text}")
    text = " and ".join(constraints) or "0 = 0"
    return Access(buffer, text, is_exact and are_affine, is_affine=are_affine)


def _reads(
    expr: Expr,
    printer: IslPrinter,
    exact: bool,
    store: Store | None = None,
    guards: tuple[str, ...] = (),
) -> Iterator[Access]:
    """Yields the loads in an expression, each guarded by the conditions under which it runs."""
    if isinstance(expr, tirx.And | tirx.Or) or ir.select_operands(expr):
        condition, *sides = ir.operands(expr)
        yield from _reads(condition, printer, exact, store, guards)
        for side, holds in zip(sides, (not isinstance(expr, tirx.Or), False), strict=False):
            text, is_exact = printer.condition(condition, holds)
            yield from _reads(side, printer, exact and is_exact, store, (*guards, f"({text})"))
        return
    if isinstance(expr, ir.Load):
        is_own_element = store is not None and reads_own_element(expr, store)
        yield replace(_access(expr, printer, guards, exact), is_own_element=is_own_element)
    for operand in ir.operands(expr):
        yield from _reads(operand, printer, exact, store, guards)


@lru_cache(maxsize=1024)
def _accesses_of(
    store: Store, named: tuple[tuple[Var, str], ...], parameters: "Parameters", is_exact: bool
) -> tuple[Access, tuple[Access, ...], type | None]:
    """Returns a store's write, its reads, and its operator if it has the form of an update.

    These are in terms of the block's axes, so most steps leave them as they are.
    """
    printer = parameters.printer(dict(named))
    reads = list(_reads(store.value, printer, is_exact, store))
    reads += [read for index in store.indices for read in _reads(index, printer, is_exact)]
    update = as_update(store)
    operator = None if update is None else update.operator
    return _access(store, printer, (), is_exact), tuple(reads), operator


class _StatementCollector:
    """Walks a loop nest and makes a ``Statement`` of each store."""

    def __init__(self, nest: Stmt, parameters: "Parameters") -> None:
        self.statements: list[Statement] = []
        self._nest, self._parameters = nest, parameters
        self._loop_printer = parameters.printer({})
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
                self.visit(branch, self._assuming(scope, stmt.condition, holds))
        else:
            for child in ir.children(stmt):
                self.visit(child, scope)

    def _assuming(self, scope: _Scope, condition: Expr, holds: bool = True) -> _Scope:
        """Returns the scope within which a condition has the given truth value."""
        text, exact = self._loop_printer.condition(condition, holds)
        scope = scope._replace(domain=(*scope.domain, f"({text})"))
        return scope if exact else scope._replace(is_exact=False, opaque=(*scope.opaque, condition))

    def _loop(self, stmt: Stmt, scope: _Scope) -> None:
        name = f"l{len(scope.loops)}"
        bounds = [stmt.min, stmt.extent] if isinstance(stmt, tirx.For) else [stmt.condition]
        texts = [self._loop_printer.value(bound) for bound in bounds]
        if isinstance(stmt, tirx.For) and None not in texts:
            self._loop_printer.known[stmt.loop_var] = name
            iterations = f"{texts[0]} <= {name} < {texts[0]} + {texts[1]}"
            inner = scope._replace(own_loops=(*scope.own_loops, (stmt.loop_var, name)))
        else:
            # The bounds are not affine, so the iterations are only numbered, and the loop
            # variable's value stays unknown.
            iterations = f"0 <= {name} < {_UNKNOWN_SIZE}"
            axes, opaque = (*scope.axes, (None, name)), (*scope.opaque, *bounds)
            inner = scope._replace(is_exact=False, axes=axes, opaque=opaque)
        loops, domain = (*scope.loops, stmt), (*scope.domain, iterations)
        position = scope.next_position()
        self.visit(
            stmt.body, inner._replace(loops=loops, position=position, domain=domain, counter=[0])
        )

    def _block(self, realize: Realize, scope: _Scope) -> None:
        block, own_axes = realize.block, ir.listed(realize.block.iter_vars)
        scope = self._assuming(scope, realize.predicate)
        axes, spatial, opaque = [], [], list(scope.opaque)
        for axis, value in zip(own_axes, ir.listed(realize.iter_values), strict=True):
            text = self._loop_printer.known[axis.var] = self._loop_printer.value(value)
            if text is None:
                self._check_defined(value, scope)
                opaque.append(value)
                coordinates = [(None, name) for _, name in scope.own_loops]
            else:
                coordinates = [(axis.var, text)]
            axes += coordinates
            spatial += [] if axis.iter_type == ir.REDUCE else coordinates
        scope = scope._replace(block=str(block.name_hint), own_loops=(), opaque=tuple(opaque))
        if block.init is not None:
            first = self._assuming(scope, ir.all_of(ir.init_conditions(block)))
            self.visit(block.init, first._replace(part="init", axes=(*scope.axes, *spatial)))
        reduces = scope.reduces or any(a.iter_type == ir.REDUCE for a in own_axes)
        inner = scope._replace(part="body", axes=(*scope.axes, *axes), reduces=reduces)
        self.visit(block.body, inner)
        for axis in own_axes:
            self._loop_printer.known.pop(axis.var, None)

    def _check_defined(self, expr: Expr, scope: _Scope) -> None:
        """Refuse a binding that uses a variable out of scope, as a faulty step can leave behind."""
        loops = {loop.loop_var for loop in scope.loops if isinstance(loop, tirx.For)}
        for var in ir.variables(expr) - loops - self._loop_printer.known.keys():
            if not tirx.is_buffer_var(var) and var not in self._parameters.scalars:
                raise ScheduleError(f"would use {var.name} outside the loop or block that has it.")

    def _store(self, store: Store, scope: _Scope) -> None:
        coordinates = list(enumerate((*scope.axes, *scope.own_loops)))
        named = [(var, f"x{n}") for n, (var, _) in coordinates if var is not None]
        write, reads, operator = _accesses_of(store, tuple(named), self._parameters, scope.is_exact)
        for expr in scope.opaque:
            reads += tuple(_reads(expr, self._parameters.printer(dict(named)), False))
        instance = [f"x{n} = {text}" for n, (_, text) in coordinates]
        self.statements.append(
            Statement(
                block=scope.block,
                part=f"{scope.part}{self._counts[scope.block, scope.part]}",
                nest=self._nest,
                loops=scope.loops,
                position=scope.next_position(),
                constraints=" and ".join((*scope.domain, *instance)),
                num_axes=len(coordinates),
                store=store,
                write=write,
                reads=reads,
                reducer=operator if scope.reduces and scope.part == "body" else None,
            )
        )
        self._counts[scope.block, scope.part] += 1


def size_variables(func: Func) -> list[Var]:
    """The variables in the shapes of a function's buffers, in order of appearance."""
    return list(params_of(func).sizes)


def assumed_lengths(func: Func) -> list[Var]:
    """The scalar arguments that ``assume_positive`` has named."""
    names = set(map(str, (func.attrs or {}).get(ASSUMED_POSITIVE, ())))
    return [p for p in params_of(func).scalars if p.name in names] if names else []


def integer_scalars(func: Func) -> list[Var]:
    """The scalar arguments whose values isl follows."""
    return [p for p in params_of(func).scalars if ir.dtype_of(p) in ("int32", "int64")]


@lru_cache(maxsize=4096)
def _compound_sizes(buffer: Buffer) -> list[Expr]:
    return [n for n in ir.listed(buffer.shape) if not isinstance(n, tirx.Var | tirx.IntImm)]


class Parameters:
    """isl's parameters for one function: its sizes, its scalars and their products in shapes.

    Sizes are assumed positive, as ``with_edge_cases`` ensures for all that is scheduled.
    """

    def __init__(self, func: Func) -> None:
        sizes = size_variables(func)
        self._variables = {v: isl_name("P", v.name) for v in (*sizes, *integer_scalars(func))}
        names = [self._variables[var] for var in sizes]
        self._size_terms: dict[Term, str] = {name: name for name in names}
        buffers = [*params_of(func).buffers, *temporaries_of(func).buffers] if sizes else []
        for extent in (extent for buffer in buffers for extent in _compound_sizes(buffer)):
            size = as_size(extent, lambda var: self._variables.get(var, ""))
            if isinstance(size, Size) and size.variables <= set(names):
                opaque = (term for term in size.all_terms() if not is_affine(term))
                self._size_terms.update({term: isl_name("Q", repr(term)) for term in opaque})
        least = 0 if HAS_EDGE_CASES in (func.attrs or {}) else 1
        self.assumptions = ["0 = 0"] + [
            f"{name} >= {least}"
            for term, name in self._size_terms.items()
            if all(isinstance(factor, str) for factor in factors_of(term))
        ]
        lengths = [self._variables[var] for var in assumed_lengths(func)] * least
        self.assumptions += [f"{name} >= 1" for name in lengths]
        self.names = list(dict.fromkeys((*self._variables.values(), *self._size_terms.values())))
        self.scalars = frozenset(params_of(func).scalars)
        # Variables are compared by their addresses, since `==` on them builds an expression.
        variables = tuple(map(hash, (*self._variables, *self.scalars)))
        self._identity = variables, tuple(self.names), least, tuple(lengths)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parameters) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def printer(self, others: Mapping[Var, str]) -> IslPrinter:
        """Returns a printer that knows the parameters and some other variables."""
        return IslPrinter({**self._variables, **others}, self._size_terms)

    def describe(self, values: Mapping[str, int]) -> str:
        """Returns values of the parameters, given by their isl names, as text for a message."""
        named = ((var.name, values.get(name)) for var, name in self._variables.items())
        return ", ".join(f"{name} = {value}" for name, value in named if value is not None)


def _statements_of(nest: TopLevelNest, parameters: Parameters) -> list[Statement]:
    if parameters not in nest.memo:
        collector = _StatementCollector(nest.stmt, parameters)
        collector.visit(nest.stmt, _Scope([0], domain=tuple(parameters.assumptions)))
        nest.memo[parameters] = collector.statements
    return nest.memo[parameters]


def list_statements(func: Func, parameters: Parameters) -> list[Statement]:
    """Returns a function's stores in program order."""
    statements: list[Statement] = []
    counts: Counter[tuple[str, str]] = Counter()
    for nest in top_level_nests(func):
        start = statements[-1].position[0] if statements else 0
        for statement in _statements_of(nest, parameters):
            kind, (first, *inner) = statement.part.rstrip("0123456789"), statement.position
            part, position = f"{kind}{counts[statement.block, kind]}", (start + first, *inner)
            counts[statement.block, kind] += 1
            statements.append(replace(statement, part=part, position=position))
    return statements
