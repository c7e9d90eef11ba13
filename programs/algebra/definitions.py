"""Reading blocks as equations, so that a pattern is found whatever temporaries it is spread over.

P[i, j] = E[i, j] / total[i]
Y[i, d] += P[i, j] * V[j, d]        has the term        E[i, j] / total[i] * V[j, d]
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from .. import ir
from ..analysis.declarations import params_of
from ..analysis.linear import INDEX_TYPES, Ranges, reads_data
from ..analysis.nests import Path, top_level_nests
from ..analysis.reductions import Update, as_update
from ..analysis.size_expressions import as_size
from ..ir import Buffer, Expr, Func, Store, Var
from ..size_ranges.extents import is_fixed_in_a_call

Axes: TypeAlias = Sequence[tuple[Var, int]]
"""Variables that count from zero, each with its extent.

Only if ``Definitions`` is asked for symbolic blocks may an extent be an expression of the sizes.
"""

_MAX_EXPANDED_LOADS = 64


@dataclass(frozen=True, eq=False)
class Definition:
    """A block of one store, whose indices are its spatial axes."""

    path: Path
    """From its top-level nest down to the block."""
    position: int
    """Its number among the function's blocks."""
    spatial: Axes
    reducing: Axes

    @property
    def name(self) -> str:
        return ir.name_of(self.path[-1])

    @property
    def store(self) -> Store:
        return self.path[-1].block.body

    @property
    def init(self) -> Store | None:
        return self.path[-1].block.init

    @property
    def update(self) -> Update | None:
        return as_update(self.store) if self.reducing else None

    @property
    def is_plain(self) -> bool:
        """Whether it is alone in a top-level nest of serial loops, one for each axis."""
        *loops, realize = self.path
        if not all(type(o) is tirx.For and o.kind == ir.SERIAL for o in loops):
            return False
        extents = {o.loop_var: o.extent for o in loops if is_zero(o.min)}
        bindings = ir.bindings(realize)
        for var, extent in (*self.spatial, *self.reducing):
            value = bindings[var]
            length = extents.pop(value, None) if type(value) is tirx.Var else int(is_zero(value))
            if not _is_equal(length, extent):
                return False
        are_units = all(_is_equal(extent, 1) for extent in extents.values())
        return are_units and bool(ir.constant_int(realize.predicate))

    def at(self, indices: Sequence[Expr]) -> dict[Var, Expr]:
        """Returns the values of the spatial axes at which it writes an element."""
        values: dict[Var, Expr] = {var: ir.integer(0) for var, _ in self.spatial}
        pairs = zip(self.store.indices, indices, strict=True)
        return values | {own: index for own, index in pairs if type(own) is tirx.Var}


def is_zero(expr: Expr) -> bool:
    return isinstance(expr, tirx.IntImm | tirx.FloatImm) and expr.value == 0


def _is_equal(a: Expr | int | None, b: Expr | int) -> bool:
    return a is not None and as_size(a) == as_size(b)


def _definition(path: Path, position: int, symbolic_in: Func | None) -> Definition | None:
    block, axes = path[-1].block, {ir.SPATIAL: list[tuple[Var, int]](), ir.REDUCE: []}
    store, init = block.body, block.init
    for axis in block.iter_vars:
        extent = ir.constant_int(axis.dom.extent)
        is_fixed = extent or (symbolic_in and is_fixed_in_a_call(axis.dom.extent, symbolic_in))
        if axis.iter_type not in axes or not is_fixed or not is_zero(axis.dom.min):
            return None
        axes[axis.iter_type].append((axis.var, extent or axis.dom.extent))
    if type(store) is not tirx.BufferStore:
        return None
    if init is not None and not (
        type(init) is tirx.BufferStore
        and init.buffer.same_as(store.buffer)
        and ir.same(init.indices, store.indices)
    ):
        return None
    left = dict(axes[ir.SPATIAL])
    for index, size in zip(store.indices, store.buffer.shape, strict=True):
        covered = left.pop(index, None) if type(index) is tirx.Var else int(is_zero(index))
        if not _is_equal(covered, size):
            return None
    is_whole = all(_is_equal(extent, 1) for extent in left.values())
    return Definition(path, position, axes[ir.SPATIAL], axes[ir.REDUCE]) if is_whole else None


class Definitions:
    """A function's definitions. With ``only_plain``, those that are not plain are left out.

    So are those with symbolic extents, unless ``symbolic`` is set.
    """

    def __init__(self, func: Func, only_plain: bool, symbolic: bool = False) -> None:
        self._scalars = params_of(func).scalars
        self._last_write: dict[Buffer, int] = {}
        self.blocks: list[Definition] = []
        paths = (path for nest in top_level_nests(func) for path in nest.leaf_paths)
        for position, path in enumerate(paths):
            for store in ir.collect(path[-1], tirx.BufferStore):
                self._last_write[store.buffer] = position
            found = _definition(path, position, func if symbolic else None)
            if found is not None and (found.is_plain or not only_plain):
                self.blocks.append(found)
        self._by_position = {block.position: block for block in self.blocks}

    def named(self, name: str) -> Definition | None:
        return next((block for block in self.blocks if block.name == name), None)

    def reads_final_values(self, block: Definition, expr: Expr) -> bool:
        """Whether nothing that an expression loads is written by a block, or after it."""
        sources = (load.source for load in ir.collect(expr, ir.Load))
        return all(self._last_write.get(source, -1) < block.position for source in sources)

    def last_writer(self, load: Expr, reader: Definition) -> Definition | None:
        """Returns the definition of a loaded buffer, if the reader sees what that has stored."""
        position = self._last_write.get(load.source, -1)
        return self._by_position.get(position) if position < reader.position else None

    def _has_checked_index(self, node: ir.Tree) -> bool:
        indices = [access.indices for access in ir.accesses(node)]
        return reads_data(indices) or ir.uses(indices, self._scalars)

    def value_of(self, load: Expr, reader: Definition) -> Expr | None:
        """Returns the elementwise expression that a load stands for, if there is one.

        An index from data is never looked through, since its check would be lost.
        """
        if type(load) is not ir.Load or (writer := self.last_writer(load, reader)) is None:
            return None
        value = writer.store.value
        if writer.reducing or not self.reads_final_values(writer, value):
            return None
        if self._has_checked_index([load, value]):
            return None
        return ir.substitute(value, writer.at(load.indices))

    def expanded(self, expr: Expr, reader: Definition) -> Expr:
        """Returns an expression without the temporaries and the casts that change no value."""

        def rule(node: Expr) -> Expr:
            if type(node) is tirx.Cast:
                return node.value if ir.dtype_of(node.value) == ir.dtype_of(node) else node
            value = self.value_of(node, reader)
            return node if value is None else value

        while len(ir.collect(expr, ir.Load)) < _MAX_EXPANDED_LOADS:
            if (deeper := ir.rewrite(expr, (ir.Load, tirx.Cast), rule)).same_as(expr):
                break
            expr = deeper
        return expr


def with_axes(expr: Expr, values: Mapping[Var, Expr], axes: Axes) -> Expr:
    """Substitutes values for variables, and simplifies the index arithmetic over some axes."""
    ranges, known = Ranges(), {var for var, _ in axes}
    for var, extent in axes:
        ranges.bind(var, extent)

    def simplified(node: Expr) -> Expr:
        is_index = ir.dtype_of(node) in INDEX_TYPES and not reads_data(node)
        if is_index and ir.variables(node) <= known:
            return ranges.simplify(node)
        return ir.with_operands(node, list(map(simplified, ir.operands(node))))

    return simplified(ir.substitute(expr, values))
