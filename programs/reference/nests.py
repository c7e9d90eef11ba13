"""A program as a list of its top-level nests, each of which is a template and the values for it.

    for i in range(40):                   for i in range(n0):
        Y[i] = X[i + 3] * 0.5     ->          b0[i] = b1[i + n1] * f0

Nests that differ only in their buffers, extents and constants have one template, so they are
analysed and compiled once. A template is rebuilt from its description alone, and so cannot depend
on anything in which those nests differ.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal

from tvm import tirx

from .. import ir
from ..analysis.sampled_rows import with_sampled_rows
from ..analysis.size_expressions import as_size
from ..analysis.statements import size_variables
from ..dtypes import float_limits, numpy_type
from ..ir import Expr, Func, Stmt, Var
from ..sizes import Size
from .index_ranges import IndexRanges
from .operators import register_type
from .templates import Description, Template, template_of

_SLOW_WITH_VARIABLES = (*ir.DIVISIONS, tirx.LShift, tirx.RShift)
"""A constant on the right of these stays in the template, because it makes them much quicker."""


@dataclass(frozen=True)
class Variable:
    """One of a program's buffers, scalar arguments or symbolic sizes."""

    name: str
    dtype: str
    shape: tuple[int | Size | None, ...]
    kind: Literal["argument", "temporary", "scalar", "size"]

    def shape_given(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Returns the shape for values of the sizes and scalars. An unknown dimension is 0."""
        return tuple([(n.evaluate(sizes) if isinstance(n, Size) else n) or 0 for n in self.shape])


@dataclass(frozen=True)
class Nest:
    """A top-level nest: a template, and what its operands and constants stand for."""

    template: Template
    operands: list[int]
    """Positions in the list of the program's variables."""
    integers: list[int]
    floats: list[float]


class Nests:
    """The ``variables`` of a normalized function, and its top-level ``nests`` in order.

    With ``may_sample``, a program with a huge temporary keeps only a sample of its rows.
    """

    def __init__(self, func: Func, may_sample: bool = False) -> None:
        whole, func = func, with_sampled_rows(func) if may_sample else func
        self.has_sampled_rows = func is not whole
        kinds = {p: "argument" if tirx.is_buffer_var(p) else "scalar" for p in func.params}
        kinds |= dict.fromkeys(size_variables(func), "size")
        kinds |= dict.fromkeys(ir.temporaries(func), "temporary")
        self.variables = [_variable(var, kind) for var, kind in kinds.items()]
        numbers = {hash(var): number for number, var in enumerate(kinds)}
        self.nests = [
            _NestDescriber(self.variables, numbers).nest(stmt)
            for stmt in ir.statements_of(func.body.block.body)
        ]
        self.last_use = {v: n for n, nest in enumerate(self.nests) for v in nest.operands}
        """By variable, the last nest that uses it."""
        self.written = {nest.operands[n] for nest in self.nests for n in nest.template.written}
        self.summed = {nest.operands[n] for nest in self.nests for n in nest.template.summed}

    def most_live(self, counts: Mapping[str, int]) -> int:
        """Returns the most elements of temporaries that are live at once."""
        live, total, most = set[int](), 0, 0
        for number, nest in enumerate(self.nests):
            used = {v for v in nest.operands if self.variables[v].kind == "temporary"}
            total += sum(counts[self.variables[v].name] for v in used - live)
            live |= used
            most = max(most, total)
            total -= sum(counts[self.variables[v].name] for v in used if self.last_use[v] == number)
        return most


def _variable(var: Var, kind: str) -> Variable:
    shape = tuple(map(as_size, var.shape)) if kind in ("argument", "temporary") else ()
    return Variable(str(var.name), ir.dtype_of(var), shape, kind)  # type: ignore[arg-type]


@cache
def _smallest_normal(dtype: str) -> float:
    return float(float_limits(register_type(dtype)).smallest_normal)


class _NestDescriber:
    """Describes one nest, in the form that ``templates.py`` documents.

    Variables are told apart by their hashes, which are their addresses: ``==`` on them is slow.
    """

    def __init__(self, variables: list[Variable], numbers: dict[int, int]) -> None:
        self._variables, self._numbers = variables, numbers
        self._known: dict[int, Description] = {}
        self._operands: list[int] = []
        self._integers: list[int] = []
        self._floats: list[float] = []
        self._ranges = IndexRanges(self._integers)
        self._in_indices: dict[tuple[str, str], Description] = {}

    def nest(self, stmt: Stmt) -> Nest:
        body = self._stmt(stmt)
        operands = tuple(
            (v.dtype, v.kind if v.kind in ("scalar", "size") else tuple([n == 1 for n in v.shape]))
            for v in map(self._variables.__getitem__, self._operands)
        )
        return Nest(template_of(operands, body), self._operands, self._integers, self._floats)

    def _stmt(self, stmt: Stmt) -> Description:
        if isinstance(stmt, tirx.For):
            # LLVM is slow on dozens of nested loops, and those are nearly all of length 1.
            describe = self._literal if ir.constant_int(stmt.extent) == 1 else self._expr
            var, extent = self._var(stmt.loop_var), describe(stmt.extent)
            self._ranges.bind_loop(var, extent)
            return ("for", var, extent, self._stmt(stmt.body))
        if isinstance(stmt, tirx.BufferStore):
            return ("store", self._access(stmt.buffer, stmt.indices), self._expr(stmt.value))
        if isinstance(stmt, ir.BlockRealize):
            block, axes = stmt.block, []
            for axis, value in zip(block.iter_vars, stmt.iter_values, strict=True):
                start = self._literal(axis.dom.min) if axis.iter_type == ir.REDUCE else None
                axes.append((self._var(axis.var), self._expr(value), start))
                self._ranges.bind(*axes[-1][:2])
            init = None if block.init is None else self._stmt(block.init)
            return ("block", tuple(axes), self._expr(stmt.predicate), init, self._stmt(block.body))
        children = map(self._stmt, ir.children(stmt))
        if isinstance(stmt, tirx.IfThenElse | tirx.While):
            kind = "while" if isinstance(stmt, tirx.While) else "if"
            return (kind, self._expr(stmt.condition), *children)
        return ("sequence", *children)

    def _access(self, buffer: Var, indices: Iterable[Expr]) -> Description:
        operand, described = self._var(buffer), tuple([self._expr(x, True) for x in indices])
        shape = self._variables[self._operands[operand[1]]].shape
        return operand, described, tuple(map(self._ranges.is_within, described, shape))

    def _var(self, var: Var) -> Description:
        if (known := self._known.get(address := hash(var))) is None:
            if address in self._numbers:
                known = ("operand", len(self._operands))
                self._operands.append(self._numbers[address])
            else:
                known = ("local", len(self._known), ir.dtype_of(var))
            self._known[address] = known
        return known

    def _expr(self, expr: Expr, is_index: bool = False) -> Description:
        if isinstance(expr, tirx.Var):
            return self._var(expr)
        if isinstance(expr, ir.Load):
            return ("load", self._access(expr.source, expr.indices))
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return self._constant(expr, is_index)
        operands = ir.operands(expr)
        if isinstance(expr, ir.Call):
            # TVM wants some intrinsics' integer operands as constants.
            describe = self._expr if ir.select_operands(expr) else self._literal
            parts = [describe(x, is_index) for x in operands]
            return ("call", str(expr.op.name), ir.dtype_of(expr), *parts)
        if isinstance(expr, tirx.Cast):
            return ("cast", ir.dtype_of(expr), self._expr(expr.value, is_index))
        if isinstance(expr, _SLOW_WITH_VARIABLES):
            return (type(expr), self._expr(expr.a, is_index), self._literal(expr.b, is_index))
        return (type(expr), *[self._expr(x, is_index) for x in operands])

    def _literal(self, expr: Expr, is_index: bool = False) -> Description:
        if isinstance(expr, tirx.IntImm):
            return ("literal", ir.dtype_of(expr), expr.value)
        return self._expr(expr, is_index)

    def _constant(self, expr: Expr, is_index: bool) -> Description:
        dtype, value = ir.dtype_of(expr), expr.value
        if dtype == "bool":
            return ("literal", dtype, value)
        # Equal indices must stay equal, since that is what makes a store an update.
        key = dtype, repr(value)
        if is_index and key in self._in_indices:
            return self._in_indices[key]
        if isinstance(expr, tirx.IntImm):
            described = ("integer", len(self._integers), dtype)
            self._integers.append(value)
        else:
            value = float(numpy_type(dtype).type(value))
            if 0 < math.fabs(value) < _smallest_normal(dtype):
                return ("literal", dtype, value)  # A kernel may flush it, which takes other code.
            described = ("float", len(self._floats), dtype)
            self._floats.append(value)
        if is_index:
            self._in_indices[key] = described
        return described
