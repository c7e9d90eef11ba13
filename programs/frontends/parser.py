"""TVM's parser of TVMScript, with the operators of ``arithmetic.py`` in place of its own.

TVM's parser copies or searches all names in scope for each expression, and compiles each node of
it. The subclasses here avoid both, so that a statement costs the same in a function of any size.
"""

import ast
import gc
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import reduce
from typing import Any

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser._core import doc
from tvm.script.parser.core.diagnostics import Source
from tvm.script.parser.core.error import ParserError
from tvm.script.parser.core.evaluator import ExprEvaluator
from tvm.script.parser.core.parser import Parser, ScriptMacro, VarTable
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


_CALL = compile("function(*args, **options)", "<ast>", "eval")


def _to_doc(node: object) -> Any:
    """Converts Python's syntax tree to TVM's copy of it, as ``doc.to_doc`` does more slowly."""
    if isinstance(node, list):
        return [_to_doc(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if (kind := getattr(doc, type(node).__name__, None)) is None:
        return doc.to_doc(node)
    return kind(**{field: _to_doc(getattr(node, field, None)) for field in kind._FIELDS})


class _Source(Source):
    def as_ast(self) -> doc.AST:
        return _to_doc(ast.parse(self.source))


class _VarTable(VarTable):
    """The names in scope, with the innermost value of each kept at hand."""

    def __init__(self) -> None:
        super().__init__()
        self.visible: dict[str, object] = {}
        self._names_of: defaultdict[int, set[str]] = defaultdict(set)
        """The names that each variable has had, by the variable's hash."""

    @contextmanager
    def with_frame(self) -> Iterator[None]:
        names: list[str] = []
        try:
            with super().with_frame():
                try:
                    yield
                finally:
                    names += self.frames[-1].vars
        finally:
            for name in names:
                self._refresh(name)

    def add(self, var: str, value: object, allow_shadowing: bool = False) -> None:
        super().add(var, value, allow_shadowing)
        self._refresh(var)
        if isinstance(value, tirx.Var):
            self._names_of[hash(value)].add(var)

    def _refresh(self, name: str) -> None:
        if values := self.name2value[name]:
            self.visible[name] = values[-1]
        else:
            del self.visible[name]

    def get(self) -> dict[str, object]:
        """Returns the table itself, where TVM's returns a copy that its callers do not need."""
        return self.visible

    def exist(self, value: ir.Var) -> bool:
        names = self._names_of.get(hash(value), ())
        return any(value.same_as(known) for name in names for known in self.name2value[name])


class _Evaluator(ExprEvaluator):
    """Evaluates one Python expression. ``fields`` are a node's, with its operands evaluated."""

    def __init__(self, parser: Parser, extra_vars: Mapping[str, object]) -> None:
        super().__init__(parser, {**extra_vars, ScriptMacro.parser_object_name: parser})
        self._scope = parser.var_table.get()
        self._look_up("__builtins__")

    def _look_up(self, name: str) -> None:
        """Copies a name in scope to the table of values, which has only those that are used."""
        if name in self._scope:
            self.value_table.setdefault(name, self._scope[name])

    def _visit(self, node: doc.AST) -> object:
        if isinstance(node, doc.Name):
            self._look_up(node.id)
            if node.id in self.value_table:
                return node
        elif isinstance(node, doc.Constant | doc.expr_context):
            return node
        return self._visit_node(node) if isinstance(node, doc.AST) else super()._visit(node)

    def _eval_expr(self, node: doc.AST) -> Any:
        value = self._eval_expr
        match node:
            case doc.Name() if node.id in self.value_table:
                return self.value_table[node.id]
            case doc.Constant():
                return node.value
            case doc.Attribute():
                return getattr(value(node.value), node.attr)
            case doc.Subscript():
                return value(node.value)[value(node.slice)]
            case doc.Tuple() | doc.List() if _are_plain(node.elts):
                return (tuple if isinstance(node, doc.Tuple) else list)(map(value, node.elts))
            case doc.Call() if _are_plain(node.args) and all(k.arg for k in node.keywords):
                # A macro finds the parser among the globals of its caller.
                call = {"function": value(node.func), "args": list(map(value, node.args))}
                call["options"] = {keyword.arg: value(keyword.value) for keyword in node.keywords}
                return eval(_CALL, self.value_table, call)
        for part in ast.walk(doc.from_doc(node)):
            if isinstance(part, ast.Name):
                self._look_up(part.id)
        return super()._eval_expr(node)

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


def _are_plain(nodes: list[doc.AST]) -> bool:
    return not any(isinstance(node, doc.Starred) for node in nodes)


class _Parser(Parser):
    def __init__(self, text: str) -> None:
        super().__init__(_Source(text), {})
        self.var_table = _VarTable()

    def eval_expr(self, node: doc.AST, extra_vars: dict[str, Any] | None = None) -> object:
        evaluator = _Evaluator(self, extra_vars or {})
        return arithmetic.widened(evaluator._eval_expr(evaluator._visit(node)))

    # Errors take their lines from the syntax tree, so nothing reads the spans of the IR.

    def with_source_span(self, node: doc.AST) -> AbstractContextManager[None]:
        return nullcontext()

    def annotate_current_source_span(self, value: object) -> object:
        return value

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


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pauses the garbage collector, which would scan a long script's syntax tree many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_text(text: str, names: Mapping[str, object]) -> Func | tvm.IRModule:
    """Parses one function or class. It raises TVM's ``DiagnosticError``."""
    allow_older_syntax = warnings.catch_warnings(action="ignore", category=DeprecationWarning)
    # While it parses, TVM replaces a method of GlobalVar for the whole process.
    with COMPILER_LOCK, _without_collections(), allow_older_syntax, IRBuilder() as built:
        parser = _Parser(text)
        try:
            parser.parse(extra_vars=dict(names))
        except ParserError as error:
            parser.report_error(error.node, error.args[0])
    return built.get()
