"""``TensorGraph``, in which an importer defines one tensor after another, and ``GraphTensor``.

A tensor is a function from indices to an expression. So a view is only another such function, and
what is computed gets a buffer. A temporary's buffer has no unit axes, and may have split ones.
"""

import keyword
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, partialmethod, reduce
from itertools import product
from typing import TypeAlias

import numpy as np
from tvm import s_tir, tirx

from ... import ir
from ...analysis.reductions import identity_of
from ...dtypes import SUPPORTED, Array
from ...ir import Buffer, Expr, Stmt, Var
from ...program import Program
from ..normalize import UniqueNames, check_stores, normalize
from . import scalars
from .dimensions import (
    Dim,
    Shape,
    UnsupportedError,
    canonical,
    is_empty,
    is_equal,
    is_never_negative,
    is_one,
    simplified,
)
from .fusion import fused
from .indexing import Axis, digits_of, flat_index, without_divisions
from .layouts import with_layouts
from .statements import Computation, FixedNest, GraphStatement

Index: TypeAlias = Sequence[Dim]
Operand: TypeAlias = "GraphTensor | float | Expr"
"""A number, or an expression of the sizes, takes the type of the tensors beside it."""

MAX_KNOWN_ELEMENTS = 64
"""The elements of a tensor this small are followed one by one, since it may hold a shape."""
_MAX_KNOWN_NODES, _MAX_RECOMPUTED_NODES = 200, 24
_MAX_NAME_LENGTH = 80
_RESERVED = (*keyword.kwlist, "T", "R", "I", "range", "root", "main")


@dataclass(frozen=True, eq=False)
class GraphTensor:
    graph: "TensorGraph"
    shape: Shape
    dtype: str
    read: Callable[[Index], Expr]
    buffer: Buffer | None = None
    """Where it is stored, if that has just its shape."""

    def __getitem__(self, index: Index) -> Expr:
        return self.read(index)

    @property
    def name(self) -> str:
        """Its buffer's."""
        assert self.buffer is not None
        return str(self.buffer.name)

    def broadcast_at(self, index: Index) -> Expr:
        """Returns the element that broadcasting puts at an index of a larger shape."""
        pairs = zip(index[len(index) - len(self.shape) :], self.shape, strict=True)
        return self.read([0 if is_one(dim) else at for at, dim in pairs])

    def astype(self, dtype: str) -> "GraphTensor":
        if checked_type(dtype) == self.dtype:
            return self
        return self.graph.compute("cast", self.shape, lambda at: scalars.cast(self[at], dtype))

    def widened(self) -> "GraphTensor":
        return self.astype(scalars.wide_type(self.dtype))

    def apply(self, name: str, *others: Operand) -> "GraphTensor":
        return self.graph.apply(name, self, *others)

    __add__, __sub__ = partialmethod(apply, "add"), partialmethod(apply, "sub")
    __mul__, __truediv__ = partialmethod(apply, "mul"), partialmethod(apply, "div")


def checked_type(dtype: str) -> str:
    if dtype not in SUPPORTED:
        raise UnsupportedError(f"it has the type {dtype}")
    return dtype


def _load(buffer: Buffer, index: Index) -> Expr:
    return tirx.BufferLoad(buffer, [ir.integer(x) if isinstance(x, int) else x for x in index])


def _count_nodes(value: Expr) -> int:
    return 1 + sum(map(_count_nodes, ir.operands(value)))


def _is_free_to_recompute(value: Expr, axes: Sequence[Axis]) -> bool:
    """Whether a value is a constant, or a little arithmetic on indices, such as a causal mask."""
    if ir.collect(value, ir.Load) or _count_nodes(value) > _MAX_RECOMPUTED_NODES:
        return False
    floats = [x for x in ir.collect(value, tirx.Cast) if ir.is_float(ir.dtype_of(x))]
    return not ir.uses(floats, {var for var, _ in axes})


def _settled(value: Expr) -> Expr:
    """Folds the tests on indices that have one answer, such as whether a position is negative."""
    is_test = ir.dtype_of(value) == "bool" and not ir.collect(value, (tirx.FloatImm, *ir.DIVISIONS))
    has_floats = any(ir.is_float(ir.dtype_of(x)) for x in ir.collect(value, tirx.Cast))
    known = ir.constant_int(simplified(value)) if is_test and not has_floats else None
    return value if known is None else scalars.constant(known, "bool")


def _with_known_elements(tensor: GraphTensor, element: Callable[[Index], Expr]) -> GraphTensor:
    """Returns a small tensor with its elements at constant indices as expressions with no loads."""
    known = {}
    for index in product(*map(range, tensor.shape)):
        known[index] = value = element(index)
        if ir.collect(value, ir.Load) or _count_nodes(value) > _MAX_KNOWN_NODES:
            return tensor

    def read(index: Index) -> Expr:
        found = known.get(tuple(map(ir.constant_int, index)))  # type: ignore[arg-type]
        return tensor[index] if found is None else found

    return replace(tensor, read=read)


def _is_small(shape: Sequence[Dim]) -> bool:
    return all(isinstance(dim, int) for dim in shape) and math.prod(shape) <= MAX_KNOWN_ELEMENTS


def _digits(prefix: str, shape: Sequence[Dim]) -> list[list[Axis]]:
    """Returns the axes of each dimension: at first one, or none if its length is 1."""
    return [
        [(tirx.Var(f"v{prefix}{n}", "int32"), dim)] * (not is_one(dim))
        for n, dim in enumerate(shape)
    ]


def _position(axes: Sequence[Axis]) -> Dim:
    return flat_index([var for var, _ in axes], [extent for _, extent in axes])


def _with_axes_split(value: Expr, dimensions: list[list[Axis]], may_split: bool) -> Expr:
    """Returns a value with its indices made affine, and splits the axes in ``dimensions``."""
    while True:
        value, splits = without_divisions(value, [axis for own in dimensions for axis in own])
        if not splits or not may_split:
            return value
        split = splits[0]
        extents = enumerate((split.outer, split.inner))
        parts = [(tirx.Var(f"{split.axis.name}_{n}", "int32"), extent) for n, extent in extents]
        value = ir.substitute(value, {split.axis: _position(parts)})
        for own in dimensions:
            own[:] = [x for axis in own for x in (parts if axis[0].same_as(split.axis) else [axis])]


class TensorGraph:
    """``on_mismatch`` is told of two dimensions that must be equal, but are not known to be."""

    def __init__(self, on_mismatch: Callable[[Dim, Dim], object] = lambda a, b: None) -> None:
        self.scope = ""
        """What the names of new blocks start with."""
        self._on_mismatch, self._names = on_mismatch, UniqueNames(_RESERVED)
        self._inputs: list[Var] = []
        self._constants: dict[Buffer, Array] = {}
        self._weights: set[Buffer] = set()
        self._outputs: list[Buffer] = []
        self._statements: list[GraphStatement] = []
        self._pinned: set[Buffer] = set()
        """The temporaries that must be stored, in the layout that they were given."""
        self._requirements: dict[str, Stmt] = {}

    def new_name(self, wanted: str) -> str:
        """Returns a unique identifier, so that the program can be printed and parsed again."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", wanted)[-_MAX_NAME_LENGTH:].strip("_")
        return self._names.take(name if name[:1].isalpha() else f"x{name}")

    def new_size(self, name: str) -> Var:
        return tirx.Var(self.new_name(name), "int32")

    def new_buffer(self, name: str, shape: Sequence[Dim], dtype: str) -> Buffer:
        return ir.new_buffer(self.new_name(name), shape, checked_type(dtype))

    def tensor_in(self, buffer: Buffer) -> GraphTensor:
        shape = tuple(map(canonical, buffer.shape))
        return GraphTensor(self, shape, ir.dtype_of(buffer), partial(_load, buffer), buffer)

    def input(
        self, name: str, shape: Sequence[Dim], dtype: str, is_weight: bool = False
    ) -> GraphTensor:
        """A weight is an input that the caller will make constant."""
        self._inputs.append(buffer := self.new_buffer(name, shape, dtype))
        self._weights.update([buffer] * is_weight)
        return self.tensor_in(buffer)

    def scalar_input(self, var: Var) -> None:
        self._inputs.append(var)

    def constant(self, name: str, array: Array) -> GraphTensor:
        """Returns a tensor whose values are never part of the program's text."""
        buffer = self.new_buffer(name, array.shape, str(array.dtype))
        self._constants[buffer] = array
        return self.tensor_in(buffer)

    def literal(self, name: str, array: Array) -> GraphTensor:
        """Like ``constant``, but a few numbers, such as a shape, are known while importing."""
        tensor = self.constant(name, array)
        if array.size > MAX_KNOWN_ELEMENTS:
            return tensor
        return _with_known_elements(tensor, lambda at: scalars.constant(array[at], tensor.dtype))

    def full(self, shape: Sequence[Dim], value: float | Expr, dtype: str) -> GraphTensor:
        element = scalars.constant(value, checked_type(dtype))
        return GraphTensor(self, tuple(shape), dtype, lambda _: element)

    def compute(
        self, name: str, shape: Sequence[Dim], element: Callable[[Index], Expr], splits: bool = True
    ) -> GraphTensor:
        """Defines a tensor by its elements. Without ``splits``, its axes stay whole."""
        return self.reduce(name, shape, (), tirx.Add, lambda at, _: element(at), splits)

    def reduce(
        self,
        name: str,
        shape: Sequence[Dim],
        extents: Sequence[Dim],
        operator: type[Expr],
        term: Callable[[Index, Index], Expr],
        splits: bool = True,
    ) -> GraphTensor:
        """Defines each element as the ``operator`` of a term for each index within ``extents``."""
        shape, extents = tuple(map(canonical, shape)), list(map(canonical, extents))
        spatial, reducing = _digits("i", shape), _digits("k", extents)
        value = term(list(map(_position, spatial)), list(map(_position, reducing)))
        dtype = ir.dtype_of(value)
        if is_empty((*shape, *extents)):
            return self.full(shape, identity_of(operator, dtype), dtype)

        def element(at: Index) -> Expr:
            return reduce(operator, [term(at, own) for own in product(*map(range, extents))])

        if not any(reducing) and _is_free_to_recompute(value, [x for own in spatial for x in own]):
            return GraphTensor(self, shape, dtype, lambda at: _settled(element(at)))
        # Along an axis that the value does not use, one element stands for all.
        spatial = [own * ir.uses(value, dict(own)) for own in spatial]
        value = _with_axes_split(value, [*spatial, *reducing], splits)
        axes = [axis for own in spatial for axis in own]
        buffer = self.new_buffer(f"{self.scope}_{name}", [n for _, n in axes], dtype)
        summed, indices = [axis for own in reducing for axis in own], [var for var, _ in axes]
        self._add(Computation(str(buffer.name), buffer, indices, axes, value, summed, operator))

        def read(index: Index) -> Expr:
            pairs = zip(index, spatial, strict=True)
            return _load(
                buffer, [x for at, own in pairs for x in digits_of(at, [n for _, n in own])]
            )

        tensor = GraphTensor(self, shape, dtype, read)
        return _with_known_elements(tensor, element) if _is_small((*shape, *extents)) else tensor

    def apply(self, name: str, *operands: Operand) -> GraphTensor:
        """Applies one of ``scalars.FUNCTIONS`` to broadcast operands."""
        tensors = [x for x in operands if isinstance(x, GraphTensor)]
        first = int(name == "where")
        dtype, *others = (x.dtype for x in operands[first:] if isinstance(x, GraphTensor))
        if set(others) - {dtype}:
            raise UnsupportedError("its operands differ in type")
        if not ir.is_float(dtype) and any(type(x) is float and x % 1 for x in operands):
            raise UnsupportedError("it combines integers with a fraction")
        wide = scalars.wide_type(dtype)

        def element(at: Index) -> Expr:
            values = [x.broadcast_at(at) if isinstance(x, GraphTensor) else x for x in operands]
            values[first:] = [scalars.constant(x, wide) for x in values[first:]]
            value = scalars.FUNCTIONS[name](*values)
            return scalars.cast(value, dtype) if ir.dtype_of(value) == wide else value

        return self.compute(name, self.broadcast([x.shape for x in tensors]), element)

    def same(self, a: Dim, b: Dim) -> Dim:
        """Returns one of two dimensions that must be equal."""
        if not is_equal(a, b):
            if isinstance(a, int) and isinstance(b, int):
                raise UnsupportedError(f"its operands' dimensions {a} and {b} do not match")
            self._on_mismatch(a, b)
        return b if isinstance(b, int) else a

    def broadcast(self, shapes: Sequence[Shape]) -> Shape:
        rank = max(map(len, shapes))
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(reduce(self.same, [n for n in own if not is_one(n)] or [1]) for own in columns)

    def require(self, low: Dim, high: Dim) -> None:
        """Makes it an error of a call if ``low > high``, by an index that is then out of range."""
        if is_never_negative(high - low):
            return
        if isinstance(excess := canonical(low - high), int):
            raise UnsupportedError(f"it needs {low} to be at most {high}")
        if (text := f"{low} must be at most {high}") not in self._requirements:
            buffer = self.new_buffer(text.replace("+", "plus").replace("-", "minus"), [1], "int32")
            self._requirements[text] = tirx.BufferStore(
                buffer, ir.integer(0), [tirx.max(excess, 0)]
            )

    def _add(self, statement: GraphStatement) -> None:
        self._statements.append(statement)
        check_stores(len(self._statements))

    def _copy(self, tensor: GraphTensor, buffer: Buffer) -> None:
        spatial = _digits("i", tensor.shape)
        value = scalars.constant(0, tensor.dtype)
        if not is_empty(tensor.shape):
            value = _with_axes_split(tensor[list(map(_position, spatial))], spatial, True)
        indices = [ir.cast(_position(own), "int32") for own in spatial]
        axes = [axis for own in spatial for axis in own]
        self._add(Computation(str(buffer.name), buffer, indices, axes, value))

    def copied(self, name: str, tensor: GraphTensor) -> Buffer:
        """Returns a new buffer of a tensor's shape and values, for a ``FixedNest`` to change."""
        self._pinned.add(
            buffer := self.new_buffer(f"{self.scope}_{name}", tensor.shape, tensor.dtype)
        )
        self._copy(tensor, buffer)
        return buffer

    def stored(self, tensor: GraphTensor) -> GraphTensor:
        """Returns a tensor in a buffer of its own shape, against which indices are checked."""
        return self.tensor_in(
            self.copied("copy", tensor) if tensor.buffer is None else tensor.buffer
        )

    def add_nest(self, stmt: Stmt) -> None:
        self._add(nest := FixedNest(stmt))
        self._pinned.update(nest.written)

    def add_loops(self, shape: Sequence[Dim], body: Callable[[Index], Stmt]) -> None:
        """Adds a nest that runs in order."""
        dimensions = _digits("i", shape)
        if not is_empty(shape):
            axes = [axis for own in dimensions for axis in own]
            stmt, _ = without_divisions(body(list(map(_position, dimensions))), axes)
            self.add_nest(ir.grid(axes, stmt))

    def output(self, name: str, tensor: GraphTensor) -> None:
        self._outputs.append(buffer := self.new_buffer(name, tensor.shape, tensor.dtype))
        self._copy(tensor, buffer)

    def overwrite(self, pairs: Sequence[tuple[GraphTensor, GraphTensor]]) -> None:
        """Gives some inputs new values. Nothing may be defined afterwards."""
        for old, new in [(old.buffer, self.copied("new", new)) for old, new in pairs]:

            def store(at: Index, old: Buffer = old, new: Buffer = new) -> Stmt:
                return tirx.BufferStore(old, _load(new, at), _load(new, at).indices)

            self.add_loops(self.tensor_in(new).shape, store)

    def program(self, name: str) -> Program:
        """Returns the program whose arguments are the inputs, the constants and the outputs."""
        results, weights = {*self._inputs, *self._outputs}, {*self._weights, *self._constants}
        statements = fused(self._statements, results, self._pinned, weights)
        statements = with_layouts(statements, results, self._pinned, weights)
        read = {load.source for statement in statements for load in statement.loads}
        constants = {buffer: array for buffer, array in self._constants.items() if buffer in read}
        nests = [*self._requirements.values(), *(statement.nest() for statement in statements)]
        body = ir.sequence(nests) or ir.no_op()
        written = dict.fromkeys(store.buffer for store in ir.collect(body, tirx.BufferStore))
        root = s_tir.SBlock(
            [], [], [], "root", body, None, [b for b in written if b not in results]
        )
        params = [*self._inputs, *constants, *self._outputs]
        func = normalize(tirx.PrimFunc(params, ir.BlockRealize([], True, root)), {})
        values = {str(buffer.name): np.asarray(array) for buffer, array in constants.items()}
        return Program(func, re.sub(r"\W", "_", name)).with_constants(values)
