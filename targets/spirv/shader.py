"""The lowered form of one dispatch, which the passes produce and the emitter consumes.

This module also has the intrinsics and the small IR queries that both of them use.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.size_expressions import as_size
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, Loop, Node, Stmt, Var
from tilewright.programs.sizes import Extent

from .runtime.dispatch_plan import Step

AXES = "xyz"
Axes: TypeAlias = Mapping[str, tuple[Var, int]]
"""For each of x, y and z that is in use, the variable that holds the id, and its extent."""
Grid: TypeAlias = Mapping[str, tuple[Var, Expr]]
"""The same for the workgroups, whose numbers may depend on the sizes of a call."""
SUBGROUP_ID, SUBGROUP_COUNT = tirx.Var("subgroup", "int32"), tirx.Var("subgroups", "int32")
FIRST_ERROR = tirx.Var("first_error", "int32")
"""The push constant that is added to a status, so that joined plans can number their errors."""
IS_ELECTED = tirx.Var("is_elected", "bool")
"""True in one invocation of each subgroup."""
COOPERATIVE_MATRIX = "cooperative_matrix"
"""The annotation of a loop whose nest runs on cooperative matrices."""
MATRIX_PHASES = ("load", "multiply", "store")
"""The values of that annotation for the copies of a nest that each do a part of its work."""


def is_matrix_loop(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.For) and COOPERATIVE_MATRIX in stmt.annotations


def is_guard(stmt: Stmt) -> bool:
    """Return whether a statement is an ``if`` with no ``else``."""
    return isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None


def loop_vars(loops: Iterable[Loop]) -> set[Var]:
    return {loop.loop_var for loop in loops}


def written_buffers(stmt: Stmt) -> set[Buffer]:
    return {store.buffer for store in ir.collect(stmt, tirx.BufferStore)}


def extent_of(expr: Expr) -> Extent:
    """Return arithmetic on the sizes of a call as plain data."""
    extent = as_size(expr)
    assert extent is not None
    return extent


def product_of(shape: Sequence[Expr]) -> Expr:
    """Return the number of elements of a shape, in which a symbolic dimension may be negative."""
    numbers = [ir.constant_int(size) for size in shape]
    total: Expr = math.prod(number for number in numbers if number is not None)
    for size in (size for size, n in zip(shape, numbers, strict=True) if n is None):
        total = tirx.max(ir.cast(size, "int64"), 0) * total
    return total


def flat_buffer(buffer: Buffer) -> Buffer:
    """Return a one-dimensional buffer for a buffer's elements, or for one scalar argument."""
    shape = buffer.shape if tirx.is_buffer_var(buffer) else ()
    return ir.new_buffer(buffer.name, [product_of(ir.listed(shape))], ir.dtype_of(buffer))


def bytes_of(flat: Buffer) -> Extent:
    return extent_of(flat.shape[0]) * numpy_type(ir.dtype_of(flat)).itemsize


def own_part(stmt: Stmt) -> Node:
    """Return what a statement evaluates itself: its condition, its extent, or else all of it."""
    return getattr(stmt, "condition", getattr(stmt, "extent", stmt))


def barrier(includes_storage: bool) -> Stmt:
    """Return a workgroup barrier. It orders workgroup memory, and storage memory if asked to."""
    return tirx.Evaluate(tirx.call_extern("int32", "barrier", int(includes_storage)))


def is_barrier(stmt: Stmt) -> bool:
    return isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, ir.Call)


def subgroup_reduce(operator: type, value: Expr) -> Expr:
    """Return the reduction of a value over a subgroup, by an operator such as ``tirx.Add``."""
    return tirx.call_pure_extern(ir.dtype_of(value), operator.__name__, value)


@dataclass(frozen=True)
class Shader:
    """The code that each invocation of one dispatch runs, over flat buffers."""

    body: Stmt
    ranges: Ranges
    groups: Grid
    threads: Axes
    push_constants: Mapping[Var, Extent]
    """The variables that the host sets, such as sizes and those of its loops, and their values."""
    spaces: Mapping[Buffer, str]
    """Each buffer's memory space: storage, uniform, workgroup or private."""
    scalars: Mapping[Var, Buffer]
    """For each scalar argument, the one-element buffer in which it is passed."""
    speculative: set[Buffer]
    """Register tiles that are computed with no bounds guards, so their loads must be clamped."""
    status: Buffer
    """Where a failed bounds check leaves its number. It is among the spaces only if one can."""
    places: Mapping[Buffer, tuple[Buffer, int | Var]] = field(default_factory=dict)
    """For each buffer that lies inside another, that one and the offset in bytes.

    An offset that depends on the sizes is a push constant.
    """

    def place_of(self, buffer: Buffer) -> tuple[Buffer, int | Var]:
        return self.places.get(buffer, (buffer, 0))

    @property
    def bindings(self) -> dict[Buffer, str]:
        """The buffers that the host binds, with their spaces, in the order of their numbers."""
        bound = ((b, space) for b, space in self.spaces.items() if space in ("storage", "uniform"))
        return {self.place_of(buffer)[0]: space for buffer, space in bound}


@dataclass(frozen=True)
class LoweredShaders:
    """The shaders of a function, the buffers that they share, and the order in which they run."""

    buffers: list[Buffer]
    """A flat buffer for each argument, and then for each temporary in storage memory."""
    shaders: list[Shader]
    dispatches: list[Step]
    status: Buffer
    errors: list[str]
    """What each status from 1 up stands for. If there are none, no shader uses the status."""


def extents(axes: Axes) -> tuple[int, ...]:
    """Return the extents along x, y and z. An axis that is not in use has extent 1."""
    return tuple(axes[axis][1] if axis in axes else 1 for axis in AXES)
