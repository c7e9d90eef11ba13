"""Reads a program as stages: loop nests that a target's rules can tile freely.

Nothing here depends on the target.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import tvm_ffi
from tvm import tirx

from tilewright.cost_model.loop_nest import LoopNest, Operand, ReusedFactor, Work
from tilewright.primitives.core.cursor import Cursor
from tilewright.primitives.core.data_expressions import IndexArithmetic
from tilewright.primitives.core.index_checks import is_conditional
from tilewright.primitives.core.loop_alignment import distinct
from tilewright.primitives.packing import reused_factor
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.analysis.reductions import commutes, reduces_in_lanes
from tilewright.programs.analysis.size_expressions import as_size
from tilewright.programs.dtypes import Array, numpy_type
from tilewright.programs.ir import Buffer, Expr, LoadOrStore, Stmt
from tilewright.programs.size_ranges.extents import NOMINAL_SIZE, nominal_value, value_at
from tilewright.programs.sizes import Size

from .nests import loops_over_own_elements
from .work import work_of

_MAX_FACTORS = 3
"""Of the bare loads and of the other factors, only this many each are told apart."""
_GUESSED_EXTENT = 32
"""Stands for the extent of a loop that comes from data."""


_Shape: TypeAlias = tuple[int | Size, ...]


@dataclass(frozen=True, kw_only=True)
class Stage(LoopNest):
    """A block that is alone in its innermost loops, apart from a fused epilogue.

    Its symbolic extents and shapes have nominal values, until ``at`` gives them real ones.
    """

    block: str
    body: Stmt
    outer_loops: tuple[ir.Loop, ...]
    """The loops around the stage's own, which stay as they are."""
    commutes: bool
    """Whether it is a true reduction, whose terms may be combined in any order."""
    reduces_in_lanes: bool
    """Whether its last axis may be a vector's, as it may for an argmin too."""
    is_recomputable: bool
    """Whether any of its elements can be computed alone, and any number of times."""
    tested_axes: tuple[int, ...]
    """The axes in a condition, a shift's length or an irregular index. Unrolling folds those."""
    epilogue: str | None
    """The name of the fused epilogue's block."""
    exact_extents: _Shape
    exact_shapes: tuple[_Shape, ...]
    """Those of its operands, and then of its epilogue's."""
    focus: Mapping[str, int] | None = None
    """The sizes that its tiles are chosen for."""

    @property
    def is_one_update(self) -> bool:
        """Whether it is a true reduction of one value, and not of a tuple."""
        return self.commutes and isinstance(self.body, tirx.BufferStore)

    @property
    def buffers(self) -> list[str]:
        return [operand.buffer for operand in self.operands]

    @property
    def dtypes(self) -> list[str]:
        return [operand.dtype for operand in self.operands]

    @cached_property
    def is_symbolic(self) -> Array:
        """For each axis, whether its extent is known only in a call."""
        return np.array([not isinstance(extent, int) for extent in self.exact_extents], bool)

    @cached_property
    def extents_in_focus(self) -> tuple[int, ...]:
        return self.extents if self.focus is None else _values_at(self.exact_extents, self.focus)

    def at(self, sizes: Mapping[str, int]) -> "Stage":
        """Returns the stage as it runs at some sizes."""
        pairs = zip((*self.operands, *self.epilogue_operands), self.exact_shapes, strict=True)
        operands = tuple(replace(o, shape=_values_at(shape, sizes)) for o, shape in pairs)
        return replace(
            self,
            extents=_values_at(self.exact_extents, sizes),
            outer_extents=_typical_extents(self.outer_loops, sizes),
            operands=operands[: len(self.operands)],
            epilogue_operands=operands[len(self.operands) :],
        )


def _values_at(shape: _Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(value_at(size, sizes) for size in shape)


def _exact(extent: Expr) -> int | Size:
    return as_size(extent) or _GUESSED_EXTENT


def _typical_extents(loops: Sequence[ir.Loop], sizes: Mapping[str, int]) -> tuple[float, ...]:
    ranges, extents = Ranges(), []
    for var in ir.variables([o.extent for o in loops]) - {o.loop_var for o in loops}:
        if not tirx.is_buffer_var(var):
            ranges.bind(var, 1, sizes.get(str(var.name), NOMINAL_SIZE))
    for loop in loops:
        ranges.enter(loop)
        is_from_data = bool(ir.collect(loop.extent, ir.Load))
        low, high = ranges.bounds(ranges.linear(loop.extent))
        extents.append(_GUESSED_EXTENT if is_from_data else max((max(low, 0) + high) / 2, 1))
    return tuple(extents)


class _StageReader:
    """Describes the accesses of a block, or of its epilogue, in terms of the stage's loops."""

    def __init__(self, cursor: Cursor, loops: Sequence[ir.Loop], constants: Collection[Buffer]):
        self._cursor, self._constants = cursor, constants
        self._ranges, self._variables = Ranges(cursor.all_loops), [o.loop_var for o in loops]
        self.extents = tuple(_exact(loop.extent) for loop in loops)
        self.shapes: list[_Shape] = []
        body, written = cursor.block.body, set(cursor.written)
        loads = (load for load in ir.collect(body, ir.Load) if load.source not in written)
        self.loads = list({tvm_ffi.StructuralKey(load): load for load in loads}.values())
        self.operands = [
            self._operand(a) for a in (*self.loads, *ir.collect(body, tirx.BufferStore))
        ]

    def _in_loops(self, node: ir.Tree) -> ir.Tree:
        return ir.substitute(node, ir.bindings(self._cursor.node))

    def axes_in(self, node: ir.Tree) -> list[bool]:
        used = ir.variables(self._in_loops(node))
        return [var in used for var in self._variables]

    def _dimensions(self, access: LoadOrStore) -> Iterator[tuple[Linear, int | Size]]:
        """Yields each index and size. It joins dimensions where that makes their index affine."""
        indices, shape = self._in_loops(ir.listed(access.indices)), ir.buffer_of(access).shape
        for run, form in self._ranges.affine_dimensions(indices, sizes := ir.listed(shape)):
            yield form, math.prod(map(_exact, sizes[run]))

    def _operand(self, access: LoadOrStore) -> Operand:
        buffer, dimensions = ir.buffer_of(access), list(self._dimensions(access))
        coefficients = np.zeros((len(dimensions), len(self._variables)), np.int64)
        is_irregular = np.zeros(coefficients.shape, bool)
        for dim, (form, _) in enumerate(dimensions):
            for axis, var in enumerate(self._variables):
                moving = form.split({var})[0]
                is_irregular[dim, axis] = not moving.is_affine
                coefficients[dim, axis] = moving.terms.get(var, 0) if moving.is_affine else 1
        offsets, dtype = np.array([f.offset for f, _ in dimensions], np.int64), ir.dtype_of(buffer)
        self.shapes.append(tuple(size for _, size in dimensions))
        return Operand(
            buffer=str(buffer.name),
            dtype=dtype,
            shape=tuple(map(nominal_value, self.shapes[-1])),
            itemsize=numpy_type(dtype).itemsize,
            coefficients=coefficients,
            is_irregular=is_irregular,
            lowest=offsets,
            highest=offsets,
            is_written=isinstance(access, tirx.BufferStore),
            is_constant=buffer in self._constants,
        )

    def _is_in_range(self, load: Expr) -> bool:
        forms = map(self._ranges.linear, self._in_loops(ir.listed(load.indices)))
        bounds = zip(map(self._ranges.bounds, forms), load.source.shape, strict=True)
        return all(low >= 0 and high < (ir.constant_int(n) or 0) for (low, high), n in bounds)

    def _is_packable(self, value: Expr) -> bool:
        """Whether every instance could compute a value, with no access out of range."""
        cursor, loads = self._cursor, ir.collect(value, ir.Load)
        if not isinstance(cursor.block.body, tirx.BufferStore) or ir.collect(cursor.node, tirx.Let):
            return False
        if any(len(distinct(cursor.loads(load.source))) > 1 for load in loads):
            return False
        if IndexArithmetic(cursor.func).uses_data([load.indices for load in loads]):
            return not any(is_conditional(cursor, load) for load in loads)
        selects = ir.collect(cursor.block.body, (ir.Call, tirx.Select, tirx.And, tirx.Or))
        lazy = [ir.operands(e)[1:] for e in selects if ir.select_operands(e) or not ir.call_name(e)]
        is_guarded = any(ir.same(value, part) for part in ir.collect(lazy, type(value)))
        return not is_guarded or all(map(self._is_in_range, loads))

    def factors(self) -> list[ReusedFactor]:
        bare, others = list[ReusedFactor](), dict[tvm_ffi.StructuralKey, ReusedFactor]()
        moving = np.array([extent != 1 for extent in self.extents], bool)
        once = [n for n, o in enumerate(self.operands[: len(self.loads)]) if self._is_only(o)]
        for n in once:
            load, operand = self.loads[n], self.operands[n]
            if operand.is_constant or (moving & ~operand.uses).any():
                bare.append(
                    ReusedFactor((n,), operand.uses, operand.dtype, None, self._is_packable(load))
                )
            inner = value = reused_factor(self._cursor, load.source)
            while isinstance(inner, tirx.Cast):
                inner = inner.value
            if not isinstance(inner, ir.Load):
                sources = {load.source for load in ir.collect(value, ir.Load)}
                numbers = [k for k, other in enumerate(self.loads) if other.source in sources]
                others[tvm_ffi.StructuralKey(value)] = ReusedFactor(
                    tuple(sorted(numbers, key=lambda k: -self.operands[k].bytes)),
                    np.array(self.axes_in(value), bool),
                    ir.dtype_of(value),
                    work_of(value),
                    self._is_packable(value),
                )
        return [*bare[:_MAX_FACTORS], *list(others.values())[:_MAX_FACTORS]]

    def _is_only(self, operand: Operand) -> bool:
        return sum(other.buffer == operand.buffer for other in self.operands) == 1


def _tested_axes(reader: _StageReader, body: Stmt) -> tuple[int, ...]:
    values = [store.value for store in ir.collect(body, tirx.BufferStore)]
    numbers = [leaf for value in values for leaf in ir.leaves_of(value) if type(leaf) is tirx.Var]
    irregular = np.concatenate([operand.is_irregular for operand in reader.operands]).any(axis=0)
    return tuple(np.flatnonzero(irregular | np.array(reader.axes_in(numbers), bool)).tolist())


def stage_of(
    cursor: Cursor,
    loop_count: int,
    spatial_count: int,
    epilogue: Cursor | None = None,
    constants: Collection[Buffer] = (),
) -> Stage:
    """Describes a block in its last ``loop_count`` loops, the first of which are spatial."""
    body, depth = cursor.block.body, len(cursor.loops) - loop_count
    loops = cursor.loops[depth:]
    reader = _StageReader(cursor, loops, constants)
    after = None if epilogue is None else _StageReader(epilogue, loops, constants)
    has_own_elements = loops_over_own_elements(cursor) is not None
    is_reduction = has_own_elements and bool(cursor.axes(ir.REDUCE))
    arithmetic, blocks = IndexArithmetic(cursor.func), list(filter(None, [cursor, epilogue]))
    is_recomputable = has_own_elements and not any(
        any(map(block.reads_prior_value, block.written))
        or arithmetic.uses_data([access.indices for access in ir.accesses(block.block.body)])
        or ir.collect(block.block.body, tirx.IfThenElse)
        for block in blocks
    )
    outer_loops = tuple(cursor.all_loops[: len(cursor.all_loops) - loop_count])
    return Stage(
        block=cursor.name,
        body=body,
        outer_loops=outer_loops,
        outer_extents=_typical_extents(outer_loops, {}),
        extents=tuple(map(nominal_value, reader.extents)),
        exact_extents=reader.extents,
        exact_shapes=(*reader.shapes, *(after.shapes if after else ())),
        spatial_count=spatial_count,
        commutes=commutes(cursor.block) and is_reduction,
        reduces_in_lanes=reduces_in_lanes(cursor.block) and is_reduction,
        is_recomputable=is_recomputable,
        tested_axes=_tested_axes(reader, body),
        operands=tuple(reader.operands),
        factors=tuple(reader.factors()),
        work=work_of(body),
        epilogue=None if epilogue is None else epilogue.name,
        epilogue_operands=() if after is None else tuple(after.operands),
        epilogue_work=Work() if epilogue is None else work_of(epilogue.block.body),
    )
