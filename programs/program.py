"""A checked, normalised tensor program."""

import hashlib
import math
from functools import cached_property
from numbers import Integral
from typing import Any

from tvm import tirx

from . import encodings, ir
from .analysis.dataflow import Dataflow
from .analysis.integer_sets import TooComplexError, bounded_effort
from .analysis.linear import Ranges
from .analysis.statements import size_variables
from .encodings import ENCODINGS, TAGS
from .errors import ProgramError, unknown_name
from .frontends.normalize import normalize
from .frontends.validation import check_dataflow, check_types
from .ir import Buffer, Expr, Func
from .signature import Argument, Role, Size


class Program:
    """A TIR block function. Get one from ``tw.load``, ``tw.parse`` or ``tw.workloads``."""

    def __init__(self, func: Func, name: str) -> None:
        self.func = func
        self.name = name
        check_types(func)
        encodings.encodings_of(func)
        try:
            with bounded_effort():
                dataflow = Dataflow(func)
                check_dataflow(dataflow)
                self.arguments = tuple(_argument(param, dataflow) for param in func.params)
        except TooComplexError:
            raise ProgramError(f"the indices of {name} are too intricate to analyse.") from None
        if not any(argument.is_written for argument in self.arguments):
            raise ProgramError(f"{name} writes none of its arguments, so it has no result.")

    def __repr__(self) -> str:
        listed = ", ".join(f"{a.name}: {a.dtype}{list(a.shape)}" for a in self.arguments)
        return f"<Program {self.name}({listed})>"

    def __str__(self) -> str:
        return self.script()

    def script(self) -> str:
        """The program as TVMScript, which ``tw.parse`` reads back."""
        return str(self.func.script())

    @property
    def sizes(self) -> list[str]:
        """The names of the symbolic sizes."""
        return [str(var.name) for var in size_variables(self.func)]

    def specialize(self, **sizes: int) -> "Program":
        """The program with symbolic sizes fixed, such as ``program.specialize(n=512)``."""
        variables = {str(var.name): var for var in size_variables(self.func)}
        for name, value in sizes.items():
            if name not in variables:
                raise ProgramError(unknown_name("size", name, variables))
            if not isinstance(value, Integral) or not 0 < value < 2**31:
                raise ProgramError(f"size {name} must be a positive 32-bit integer, not {value!r}.")
        values = {variables[name]: int(value) for name, value in sizes.items()}
        return Program(normalize(specialize(self.func, values), {}), self.name)

    @property
    def encodings(self) -> dict[str, Any]:
        """The tag of each buffer that has one, by name."""
        return encodings.encodings_of(self.func)

    def with_encoding(self, buffer: str, value: Any) -> "Program":
        """The program with a tag on a buffer: anything that JSON can hold. None removes it."""
        names = [str(known.name) for known in encodings.buffers_of(self.func)]
        if buffer not in names:
            raise ProgramError(unknown_name("buffer", buffer, names))
        texts = {**encodings.tags(self.func, ENCODINGS), buffer: encodings.as_text(value)}
        texts = {name: text for name, text in texts.items() if text != "null"}
        return Program(encodings.with_tags(self.func, ENCODINGS, texts), self.name)

    @cached_property
    def key(self) -> str:
        """A digest of the structure and the tags: equal for programs that differ in names alone."""
        numbers: dict[Any, int] = {}
        described = [_describe(param, numbers) for param in self.func.params]
        described.append(_describe(self.func.body.block.body, numbers))
        for attribute in TAGS:
            if texts := encodings.tags(self.func, attribute):
                described.append(
                    [attribute, *(texts.get(str(b.name)) for b in encodings.buffers_of(self.func))]
                )
        return hashlib.sha256(repr(described).encode()).hexdigest()

    @cached_property
    def family(self) -> str:
        """Like ``key``, but equal for programs that differ in sizes, constants or an ``init``."""
        described = _describe(self.func.body.block.body, {}, is_loose=True)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    @property
    def extents(self) -> list[int]:
        """Of its loops. They tell apart the programs of a family."""
        return [ir.constant_int(loop.extent) or 1 for loop in ir.collect(self.func.body, tirx.For)]

    @property
    def names(self) -> list[str]:
        """The names of its blocks and buffers, in an order that follows from the structure."""
        buffers = dict.fromkeys(map(ir.buffer_of, ir.accesses(self.func.body.block.body)))
        return [*map(ir.name_of, ir.blocks_in(self.func.body)), *(str(b.name) for b in buffers)]

    @cached_property
    def operations(self) -> int:
        """How many arithmetic operations one call makes on data."""
        return operations_in(self.func.body)


def operations_in(stmt: ir.Stmt, least: int = 0) -> int:
    """``least`` is what a store counts for even if it only copies."""
    total = 0
    for path in ir.walk(stmt):
        if isinstance(path[-1], tirx.BufferStore):
            blocks = [outer.block for outer in path if isinstance(outer, ir.BlockRealize)]
            if not any(b.init is not None and b.init.same_as(path[-1]) for b in blocks):
                trips = math.prod(ir.constant_int(o.extent) or 1 for o in ir.loops_on(path))
                total += trips * max(count_operations(path[-1].value), least)
    return total


def count_operations(expr: Expr) -> int:
    if isinstance(expr, ir.Load) or not ir.collect(expr, ir.Load):
        return 0
    is_free = isinstance(expr, tirx.Cast) or ir.select_operands(expr) is not None
    return (not is_free) + sum(map(count_operations, ir.operands(expr)))


def specialize(func: Func, values: dict[Any, int]) -> Func:
    """A function with some of its size variables, or scalar arguments, replaced by numbers."""
    analyzer = Ranges().analyzer
    body, sized = func.body.block.body, {}
    for buffer in (*filter(tirx.is_buffer_var, func.params), *ir.temporaries(func)):
        shape = [analyzer.simplify(size) for size in ir.substitute(buffer.shape, values)]
        sized[buffer] = ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer), buffer.scope())
        body = ir.redirect(body, buffer, sized[buffer])

    def fold(stmt: ir.Stmt) -> ir.Stmt:
        if isinstance(stmt, tirx.For):
            return ir.replace(stmt, extent=analyzer.simplify(stmt.extent))
        if isinstance(stmt, ir.BlockRealize):
            axes = [
                tirx.IterVar(_simplified(a.dom, analyzer), a.var, a.iter_type)
                for a in stmt.block.iter_vars
            ]
            return ir.replace(stmt, block=ir.with_regions(ir.replace(stmt.block, iter_vars=axes)))
        return stmt

    body = ir.transform(ir.substitute(body, values), fold)
    params = [sized.get(param, param) for param in func.params if param not in values]
    plain = tirx.PrimFunc(params, func.body, attrs=func.attrs)
    return ir.with_root(plain, body, [sized[buffer] for buffer in ir.temporaries(func)])


def _simplified(span: Any, analyzer: Any) -> Any:
    return type(span).from_min_extent(analyzer.simplify(span.min), analyzer.simplify(span.extent))


def _size(expr: Expr, buffer: Buffer) -> int | Size:
    form = Ranges().linear(expr)
    if not form.is_affine:
        raise ProgramError(f"the size {expr} of {buffer.name} is not linear in its variables.")
    terms = tuple((str(var.name), factor) for var, factor in form.terms.items())
    return Size(terms, form.offset) if terms else form.offset


def _argument(param: Buffer, dataflow: Dataflow) -> Argument:
    if not tirx.is_buffer_var(param):
        return Argument(str(param.name), (), ir.dtype_of(param), "scalar")
    role: Role = "input"
    if param in set(dataflow.written):
        role = "inout" if dataflow.unwritten_reads(param) else "output"
    shape = tuple(_size(size, param) for size in param.shape)
    return Argument(str(param.name), shape, ir.dtype_of(param), role)


def _describe(node: Any, numbers: dict[Any, int], is_loose: bool = False) -> Any:
    """A node as nested lists, with variables numbered. TVM's own hash changes between releases."""

    def each(*nodes: Any) -> list[Any]:
        return [_describe(part, numbers, is_loose) for part in nodes]

    if isinstance(node, tirx.Var):
        if node in numbers:
            return numbers[node]
        numbers[node] = len(numbers)
        return [ir.dtype_of(node), *(each(*node.shape) if tirx.is_buffer_var(node) else ["scalar"])]
    if isinstance(node, tirx.IntImm | tirx.FloatImm):
        return [ir.dtype_of(node), None if is_loose else node.value]
    if isinstance(node, ir.Load):
        return ["load", *each(node.source, *node.indices)]
    if isinstance(node, tirx.BufferStore):
        return ["store", *each(node.buffer, node.value, *node.indices)]
    fields: list[Any]
    if isinstance(node, tirx.For):
        fields = [int(node.kind), *each(node.loop_var, node.extent)]
    elif isinstance(node, ir.BlockRealize):
        axes = [
            [int(a.iter_type), *each(a.var, a.dom.min, a.dom.extent)] for a in node.block.iter_vars
        ]
        fields = [*axes, *each(*node.iter_values, node.predicate)]
    elif isinstance(node, tirx.IfThenElse | tirx.While):
        fields = each(node.condition)
    elif isinstance(node, tirx.Stmt):
        fields = []
    else:
        operation = ir.call_name(node) or type(node).__name__
        return [operation, ir.dtype_of(node), *each(*ir.operands(node))]
    kind = "block" if isinstance(node, ir.BlockRealize) else type(node).__name__
    children = ir.children(node)
    return [kind, *fields, *each(*(children[-1:] if is_loose and kind == "block" else children))]
