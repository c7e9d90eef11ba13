"""Finding the terms of reductions that a mask has made their identity, as integer sets.

A mask is a select on indices, with a constant on one side. The constant is followed through the
program by these rules, each of which holds for all x unless its result is NaN:

    -inf + x = -inf     -inf * 0.5 = -inf     exp(-inf) = 0     0 * x = 0     0 / x = 0

A reduction whose terms are all its identity has its initial value.
"""

import math
from collections.abc import Iterable
from functools import reduce

import islpy as isl
from tvm import tirx

from .. import ir
from ..analysis import reaching_writes
from ..analysis.dataflow import Dataflow, buffer_tuple_name
from ..analysis.integer_sets import SET, IslPrinter, Points, Relation, isl_tuple
from ..analysis.nests import top_level_nests
from ..analysis.reductions import as_update
from ..analysis.statements import Statement
from ..ir import Buffer, Expr, Realize


def _either(sets: Iterable[Points | None]) -> Points | None:
    """In this module, None stands for an empty set, which spares a program with no mask all isl."""
    present = [points for points in sets if points is not None]
    return reduce(isl.Set.union, present).coalesce() if present else None


def _both(a: Points | None, b: Points | None) -> Points | None:
    return None if a is None or b is None else a.intersect(b)


def _number(expr: Expr) -> float | None:
    return float(expr.value) if isinstance(expr, tirx.IntImm | tirx.FloatImm) else None


class Masks:
    """Answers for one function. "Is a constant" always means that it is that constant, or NaN."""

    def __init__(self, dataflow: Dataflow) -> None:
        self.dataflow = dataflow
        self._elements: dict[tuple[Buffer, float], Points | None] = {}
        paths = (path for nest in top_level_nests(dataflow.func) for path in nest.leaf_paths)
        self._blocks = {ir.name_of(path[-1]): path[-1] for path in paths}

    def block_of(self, statement: Statement) -> Realize | None:
        """Returns a statement's block, if its instances are just the points of that one's axes."""
        realize = self._blocks.get(statement.block)
        if realize is None or not statement.write.is_exact:
            return None
        block, is_init = realize.block, statement.part.startswith("init")
        count = sum(not is_init or axis.iter_type != ir.REDUCE for axis in block.iter_vars)
        is_alone = statement.store.same_as(block.init if is_init else block.body)
        printer = self.dataflow.parameters.printer(dict.fromkeys(_loop_vars(statement), "l"))
        is_affine = all(map(printer.value, realize.iter_values))
        return realize if is_alone and is_affine and count == statement.num_axes else None

    def masked_terms(self, statement: Statement) -> Points | None:
        """Returns the instances of a reduction's update whose term is the operator's identity."""
        update = as_update(statement.store) if statement.reducer else None
        if update is None or (identity := _number(update.identity)) is None:
            return None
        return self._instances(statement, update.term, identity)

    def _instances(self, statement: Statement, expr: Expr, constant: float) -> Points | None:
        if (realize := self.block_of(statement)) is None:
            return None
        is_init = statement.part.startswith("init")
        axes = [a.var for a in realize.block.iter_vars if not is_init or a.iter_type != ir.REDUCE]
        printer = self.dataflow.parameters.printer({var: f"x{n}" for n, var in enumerate(axes)})
        found = _Expressions(self, statement, printer).where(expr, constant)
        running = None if found is None else reaching_writes.instances(self._placement(statement))
        found = _both(found, running)
        return None if found is None or found.is_empty() else found.coalesce()

    def _placement(self, statement: Statement) -> str:
        return self.dataflow.instance_map(statement)

    def _written(self, statement: Statement) -> Relation:
        return self.dataflow.elements(statement, [statement.write])

    def elements(self, buffer: Buffer, constant: float) -> Points | None:
        """Returns the elements in which every read of a buffer finds a constant."""
        if (buffer, constant) not in self._elements:
            self._elements[buffer, constant] = None  # For a buffer that is computed from itself.
            self._elements[buffer, constant] = self._find_elements(buffer, constant)
        return self._elements[buffer, constant]

    def _find_elements(self, buffer: Buffer, constant: float) -> Points | None:
        writers = [s for s in self.dataflow.users(buffer) if s.write.buffer.same_as(buffer)]
        updates = {s.name: (s, self.masked_terms(s)) for s in writers if s.reducer}
        if any(masked is None for _, masked in updates.values()):
            return None
        stores = (
            (s, self._instances(s, s.store.value, constant)) for s in writers if not s.reducer
        )
        found = _either(at.apply(self._written(s)) for s, at in stores if at is not None)
        if found is None or reaching_writes.regular_flow(self.dataflow.uses(buffer)) is None:
            return None
        for statement, masked in updates.values():
            found = found.subtract(self._written(statement).subtract_domain(masked).range())
        return None if found.is_empty() else found.coalesce()


def _loop_vars(statement: Statement) -> list[ir.Var]:
    return [loop.loop_var for loop in statement.loops if isinstance(loop, tirx.For)]


class _Expressions:
    """Finds the instances of one statement at which an expression is a constant."""

    def __init__(self, masks: Masks, statement: Statement, printer: IslPrinter) -> None:
        self._masks, self._printer = masks, printer
        names = ", ".join(masks.dataflow.parameters.names)
        self._start = f"[{names}] -> {{ {isl_tuple(statement.name, 'x', statement.num_axes)}"

    def _points(self, constraints: str = "0 = 0") -> Points:
        return isl.Set(f"{self._start} : {constraints} }}")

    def where(self, expr: Expr, constant: float) -> Points | None:
        kind, dtype = type(expr), ir.dtype_of(expr)
        if (number := _number(expr)) is not None:
            return self._points() if number == constant else None
        if kind is ir.Load:
            return self._loaded(expr, constant)
        if sides := ir.select_operands(expr):
            yes, no = (self.where(side, constant) for side in sides[1:])
            pairs = ((yes, 1), (no, 0))
            chosen = [_both(at, self.where(sides[0], n)) for at, n in pairs if at is not None]
            return _either([*chosen, _both(yes, no)])
        if kind is tirx.Cast:
            # NaN has no place in an integer, and a finite float may be rounded to the constant.
            source = ir.dtype_of(expr.value)
            is_kept = ir.is_float(dtype) if ir.is_float(source) else constant == 0
            is_special = constant == 0 or math.isinf(constant)
            return self.where(expr.value, constant) if is_kept and is_special else None
        if dtype == "bool":
            return self._condition(expr, bool(constant))
        if constant == 0:
            return self._zero(expr)
        return self._infinite(expr, constant) if math.isinf(constant) else None

    def _loaded(self, load: Expr, constant: float) -> Points | None:
        indices = list(map(self._printer.value, load.indices))
        if None in indices or (elements := self._masks.elements(load.source, constant)) is None:
            return None
        element = isl_tuple(buffer_tuple_name(load.source), "c", elements.dim(SET))
        where = " and ".join(["0 = 0", *(f"c{n} = {text}" for n, text in enumerate(indices))])
        return (
            isl.Map(f"{self._start} -> {element} : {where} }}").intersect_range(elements).domain()
        )

    def _condition(self, expr: Expr, holds: bool) -> Points | None:
        if type(expr) is tirx.Not:
            return self.where(expr.a, not holds)
        if type(expr) in (tirx.And, tirx.Or):
            a, b = (self.where(side, holds) for side in (expr.a, expr.b))
            return _both(a, b) if (type(expr) is tirx.And) == holds else _either([a, b])
        text, is_exact = self._printer.condition(expr, holds)
        return self._points(text) if is_exact else None

    def _zero(self, expr: Expr) -> Points | None:
        kind = type(expr)
        if kind is tirx.Mul:
            return _either(self.where(side, 0) for side in (expr.a, expr.b))
        if kind is tirx.Div:
            return self.where(expr.a, 0)
        if kind in (tirx.Add, tirx.Sub):
            first = self.where(expr.a, 0)
            return None if first is None else _both(first, self.where(expr.b, 0))
        return (
            self.where(expr.args[0], -math.inf) if ir.call_name(expr) in ("exp", "exp2") else None
        )

    def _infinite(self, expr: Expr, constant: float) -> Points | None:
        kind = type(expr)
        if kind in (tirx.Add, tirx.Sub):
            right = constant if kind is tirx.Add else -constant
            return _either([self.where(expr.a, constant), self.where(expr.b, right)])
        if kind in (tirx.Mul, tirx.Div):
            for side, scale in [(expr.a, expr.b), (expr.b, expr.a)][: 1 + (kind is tirx.Mul)]:
                if number := _number(scale):
                    return self.where(side, constant * math.copysign(1, number))
        return None
