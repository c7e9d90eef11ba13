"""The keys under which a normalized function's records are stored. They need no analysis.

TVM's structural hash changes between its releases, so a key is the digest of a text of our own: the
function as nested lists, with variables numbered instead of named. That text must never change.
"""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from tvm import tirx

from . import encodings, ir
from .analysis.declarations import params_of
from .ir import Expr, Func, Loop, Node, Realize, Stmt, Store, Var


def structural_key(func: Func) -> str:
    """A digest of the structure and the tags: equal for functions that differ in names alone."""
    described = _KeyDescriber(for_family=False).each([*func.params, func.body.block.body])
    for attribute in encodings.TAGS:
        if texts := encodings.tags(func, attribute):
            tagged = func.params if attribute == encodings.CONSTANTS else encodings.buffers_of(func)
            described.append([attribute, *(texts.get(str(var.name)) for var in tagged)])
    if wanted := encodings.tags(func, encodings.SIZES):
        variables = dict.fromkeys((*params_of(func).sizes, *params_of(func).scalars))
        described += [wanted[var.name] for var in variables if var.name in wanted]
    return _digest(described)


def family_key(func: Func) -> str:
    """Like ``structural_key``, but equal if only sizes, literals or an ``init`` differ."""
    (described,) = _KeyDescriber(for_family=True).each([func.body.block.body])
    if constants := encodings.tags(func, encodings.CONSTANTS):
        # Where packing is free other schedules win, so plain programs are not of this family.
        described = [described, [str(param.name) in constants for param in func.params]]
    return _digest(described)


def structural_names(func: Func) -> list[str]:
    """The names of the blocks and buffers, in an order that follows from the structure."""
    buffers = dict.fromkeys(map(ir.buffer_of, ir.accesses(func.body.block.body)))
    return [*map(ir.name_of, ir.blocks_in(func.body)), *(str(b.name) for b in buffers)]


def unkeyed_details(func: Func) -> str:
    """Returns what code depends on though the key leaves it out, so that both together tell it."""
    loops, blocks = ir.collect(func.body, tirx.For), ir.collect(func.body, ir.SBlock)
    noted = [(n, str(o.annotations)) for n, o in enumerate((*loops, *blocks)) if len(o.annotations)]
    scopes = [str(buffer.scope()) for buffer in ir.temporaries(func)]
    shapes = [param.shape for param in func.params if tirx.is_buffer_var(param)]
    sizes = [str(var.name) for var in ir.collect(shapes, tirx.Var)]
    return repr([noted, list(map(ir.thread_axis, loops)), scopes, sizes])


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()


class _KeyDescriber:
    """Turns nodes into nested lists. ``for_family`` leaves out constants' values and ``init``."""

    def __init__(self, for_family: bool) -> None:
        self._for_family = for_family
        self._numbers: dict[Var, int] = {}

    def each(self, nodes: Iterable[Node]) -> list[object]:
        return [self._METHODS.get(type(n), _KeyDescriber._operation)(self, n) for n in nodes]

    def _variable(self, var: Var) -> object:
        if (number := self._numbers.get(var)) is not None:
            return number
        self._numbers[var] = len(self._numbers)
        shape = self.each(var.ty.shape) if tirx.is_buffer_var(var) else ["scalar"]
        return [ir.dtype_of(var), *shape]

    def _constant(self, constant: Expr) -> object:
        return [ir.dtype_of(constant), None if self._for_family else constant.value]

    def _load(self, load: Expr) -> object:
        return ["load", *self.each([load.source, *load.indices])]

    def _operation(self, expr: Expr) -> object:
        operation = ir.call_name(expr) or type(expr).__name__
        return [operation, ir.dtype_of(expr), *self.each(ir.operands(expr))]

    def _store(self, store: Store) -> object:
        return ["store", *self.each([store.buffer, store.value, *store.indices])]

    def _loop(self, loop: Loop) -> object:
        return ["For", int(loop.kind), *self.each([loop.loop_var, loop.extent, loop.body])]

    def _block(self, realize: Realize) -> object:
        block = realize.block
        axes = [
            [int(a.iter_type), *self.each([a.var, a.dom.min, a.dom.extent])]
            for a in block.iter_vars
        ]
        children = [block.body] if self._for_family else ir.children(realize)
        return ["block", *axes, *self.each([*realize.iter_values, realize.predicate, *children])]

    def _conditional(self, stmt: Stmt) -> object:
        return [type(stmt).__name__, *self.each([stmt.condition, *ir.children(stmt)])]

    def _statement(self, stmt: Stmt) -> object:
        return [type(stmt).__name__, *self.each(ir.children(stmt))]

    _METHODS: ClassVar[dict[type, Callable[[Any, Node], object]]] = {
        tirx.Var: _variable,
        tirx.IntImm: _constant,
        tirx.FloatImm: _constant,
        ir.Load: _load,
        tirx.BufferStore: _store,
        tirx.For: _loop,
        ir.BlockRealize: _block,
        tirx.IfThenElse: _conditional,
        tirx.While: _conditional,
        **dict.fromkeys((tirx.SeqStmt, tirx.Evaluate, tirx.AttrStmt), _statement),
    }
