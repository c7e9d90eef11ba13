"""TVM's parser of TVMScript, with the operators of ``arithmetic.py`` in place of its own."""

import warnings
from collections.abc import Mapping
from functools import reduce
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser._core import doc
from tvm.script.parser.core.diagnostics import Source
from tvm.script.parser.core.error import ParserError
from tvm.script.parser.core.evaluator import ExprEvaluator
from tvm.script.parser.core.parser import Parser, ScriptMacro
from tvm.tirx.script import builder
from tvm.tirx.script.builder.frame import SBlockFrame

from .. import ir
from ..ir import Func
from ..locking import COMPILER_LOCK
from . import arithmetic
from .arithmetic import are_operands

_BINARY = {
    doc.Add: tirx.Add,
    doc.Sub: tirx.Sub,
    doc.Mult: tirx.Mul,
    doc.Div: tirx.Div,
    doc.FloorDiv: tirx.FloorDiv,
    doc.Mod: tirx.FloorMod,
    doc.LShift: tirx.LShift,
    doc.RShift: tirx.RShift,
    doc.BitAnd: tirx.BitwiseAnd,
    doc.BitOr: tirx.BitwiseOr,
    doc.BitXor: tirx.BitwiseXor,
}
_COMPARISONS = {
    doc.Eq: tirx.EQ,
    doc.NotEq: tirx.NE,
    doc.Lt: tirx.LT,
    doc.LtE: tirx.LE,
    doc.Gt: tirx.GT,
    doc.GtE: tirx.GE,
}


class _Evaluator(ExprEvaluator):
    """Evaluates one Python expression. ``fields`` are a node's, with its operands evaluated."""

    def _eval_expr(self, node: doc.AST) -> object:
        # TVM would compile and run even a name or a constant.
        if isinstance(node, doc.Name) and node.id in self.value_table:
            return self.value_table[node.id]
        return node.value if isinstance(node, doc.Constant) else super()._eval_expr(node)

    def _eval_bin_op(self, fields: Mapping[str, doc.AST]) -> object:
        a, b = self._eval_expr(fields["left"]), self._eval_expr(fields["right"])
        kind = _BINARY.get(type(fields["op"]))
        if kind is None or not are_operands(a, b):
            return super()._eval_bin_op(fields)
        if kind is tirx.Div and not ir.is_float(ir.dtype_of(arithmetic.matched(a, b)[0])):
            # TVM refuses `/` on signed integers, and says which division to ask for.
            return super()._eval_bin_op(fields)
        return arithmetic.binary(kind, a, b)

    def _eval_unary_op(self, fields: Mapping[str, doc.AST]) -> object:
        x = self._eval_expr(fields["operand"])
        if arithmetic.is_scalar(x) and isinstance(fields["op"], doc.USub | doc.UAdd):
            return arithmetic.negative(x) if isinstance(fields["op"], doc.USub) else x
        return super()._eval_unary_op(fields)

    def _eval_compare(self, fields: Mapping[str, doc.AST]) -> object:
        values = list(map(self._eval_expr, (fields["left"], *fields["comparators"])))
        tests = list(zip(map(type, fields["ops"]), values, values[1:], strict=False))
        if not all(op in _COMPARISONS and are_operands(a, b) for op, a, b in tests):
            return super()._eval_compare(fields)
        return reduce(tirx.And, (_COMPARISONS[op](*arithmetic.compared(*x)) for op, *x in tests))


class _Parser(Parser):
    def eval_expr(self, node: doc.AST, extra_vars: dict[str, Any] | None = None) -> object:
        names = {**self.var_table.get(), **(extra_vars or {}), ScriptMacro.parser_object_name: self}
        evaluator = _Evaluator(self, names)
        value = evaluator._eval_expr(evaluator._visit(node))
        return self.annotate_current_source_span(arithmetic.widened(value))

    def visit_body(self, node: list[doc.stmt]) -> None:
        super().visit_body(node)
        if isinstance(frame := IRBuilder.current().frames[-1], SBlockFrame):
            _declare_regions(frame)


def _declare_regions(frame: SBlockFrame) -> None:
    """Declares whole buffers where TVM would fail to infer a block's regions.

    ``normalize`` narrows them.
    """
    body = [frame.init, *frame.stmts]
    is_complete = frame.reads is not None and frame.writes is not None
    if is_complete or not ir.regions_may_overflow(body):
        return
    for declared, kind, declare in (
        (frame.reads, ir.Load, builder.reads),
        (frame.writes, ir.Store, builder.writes),
    ):
        if declared is None:
            buffers = dict.fromkeys(map(ir.buffer_of, ir.collect(body, kind)))
            declare([buffer[tuple(slice(0, size) for size in buffer.shape)] for buffer in buffers])


def parse_text(text: str, names: Mapping[str, object]) -> Func | tvm.IRModule:
    """Parses one function or class. It raises TVM's ``DiagnosticError``."""
    parser = _Parser(Source(text), {})
    allow_older_syntax = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    # While it parses, TVM replaces a method of GlobalVar for the whole process.
    with COMPILER_LOCK, allow_older_syntax, IRBuilder() as built:
        try:
            parser.parse(extra_vars=dict(names))
        except ParserError as error:
            parser.report_error(error.node, error.args[0])
    return built.get()
