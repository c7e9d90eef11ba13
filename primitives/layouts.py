"""Primitives that change how a buffer is stored, or which axes a block has."""

from collections.abc import Sequence
from functools import partial
from numbers import Real

import numpy as np
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import format_element
from tilewright.programs.analysis.integer_sets import (
    IN,
    OUT,
    IslPrinter,
    isl_tuple,
    relation,
    sample_point,
)
from tilewright.programs.dtypes import SUPPORTED, numpy_type
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr

from .caching import copy_nest
from .core.arguments import (
    AccessLike,
    BlockLike,
    BufferLike,
    IndexMapLike,
    check_known,
    checked_int,
    checked_list,
    checked_scope,
    find_buffer,
)
from .core.base import ScheduleBase
from .core.cursor import (
    Cursor,
    find_again,
    leaf_blocks,
    new_block_name,
    new_temporary,
    update_regions,
    with_new_layout,
    with_temporaries,
)
from .core.data_expressions import IndexArithmetic
from .core.formulas import Formula
from .core.index_checks import has_checked_accesses, in_range
from .core.index_maps import IndexFunction
from .core.recording import primitive
from .inlining import rounded


def _check_injective(formula: IndexFunction, buffer: Buffer) -> None:
    """Refuse an index map unless isl proves that it keeps a buffer's elements apart."""
    ndim = len(buffer.shape)
    element = [tirx.Var(f"c{dim}", "int32") for dim in range(ndim)]
    printer = IslPrinter({var: str(var.name) for var in element})
    images = [printer.value(index) for index in formula.indices(element)]
    if None in images:
        raise ScheduleError(
            "needs an index map made of +, -, and of *, // and % by constants, "
            "since it could not prove another injective."
        )
    bounds = [f"0 <= c{d} < {ir.constant_int(n) or 2**31}" for d, n in enumerate(buffer.shape)]
    equations = [f"m{dim} = {image}" for dim, image in enumerate(images)]
    source, target = isl_tuple("", "c", ndim), isl_tuple("", "m", len(images))
    constraints = " and ".join(["0 = 0", *bounds, *equations])
    forward = relation(f"{{ {source} -> {target} : {constraints} }}")
    same_image = forward.apply_range(forward.reverse())
    for dim in range(ndim):
        if not (clash := same_image.order_lt(IN, dim, OUT, dim)).is_empty():
            both = sample_point(clash.lexmin().wrap().lexmin())
            one, other = format_element(buffer, both[:ndim]), format_element(buffer, both[ndim:])
            raise ScheduleError(
                f"got an index map that is not injective: it puts {one} and {other} in one element."
            )


def _mapped_indices(
    arithmetic: IndexArithmetic, buffer: Buffer, formula: IndexFunction, element: list[Expr]
) -> list[Expr]:
    """Returns an element's indices in a new layout, which are out of range if the old ones are."""
    is_valid = in_range(arithmetic, tirx.BufferLoad(buffer, element))
    if is_valid is None:
        return formula.indices(element)
    # A map's arithmetic would wrap in a narrow type, and a map could drop an index altogether.
    indices = formula.indices([ir.cast(index, "int32") for index in element])
    n = next((n for n, index in enumerate(indices) if arithmetic.uses_data(index)), 0)
    indices[n] = tirx.Select(is_valid, indices[n], ir.cast(-1, ir.dtype_of(indices[n])))
    return indices


def _padding(value: float | Expr | list[Expr], dtype: str) -> Expr:
    """Returns the value of a ``pad_value``, in its buffer's type."""
    if isinstance(value, list):
        if not value:
            raise ScheduleError("needs a pad_value that returns a value.")
        return _padding(value[0], dtype)
    if isinstance(value, Real) and not isinstance(value, int | float):
        value = float(value)
    return ir.cast(value, dtype)


class Layouts(ScheduleBase):
    """The methods of ``Schedule`` that change layouts, storage scopes and types."""

    def _written_temporary(self, block: BlockLike, index: BufferLike) -> tuple[Cursor, int, Buffer]:
        """Returns a block, and the position and the buffer of a temporary that it writes."""
        cursor = self._inner_block(block)
        _, position, buffer = find_buffer(cursor, index, "write")
        if buffer in set(self._func.params):
            raise ScheduleError(
                f"needs a temporary, and {buffer.name} is an argument. Try cache_write first."
            )
        return cursor, position, buffer

    def _copy_argument(self, argument: Buffer) -> Buffer:
        """Make the program work in a temporary copy of an argument. Returns that temporary."""
        func, body = self._func, self._func.body.block.body
        copy = new_temporary(
            func, f"{argument.name}_layout", argument.shape, ir.dtype_of(argument), "global"
        )
        role = next(a.role for a in self.program.arguments if a.name == argument.name)
        parts = [update_regions(ir.redirect(body, argument, copy))]
        if role != "output":
            parts.insert(0, copy_nest(new_block_name(func, f"{copy.name}_in"), argument, copy))
        if role != "input":
            parts.append(copy_nest(new_block_name(func, f"{copy.name}_out"), copy, argument))
        self._commit_unproved(ir.with_root(func, ir.sequence(parts), [*ir.temporaries(func), copy]))
        return copy

    @primitive
    def transform_layout(
        self,
        block: BlockLike,
        buffer: AccessLike,
        index_map: IndexMapLike,
        pad_value: float | Expr | IndexMapLike | None = None,
        *,
        assume_injective_transform: bool = False,
    ) -> None:
        """Store a buffer in another layout.

        Before::

            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2

        After ``transform_layout("P", ("write", 0), lambda i, j: (j // 4, i, j % 4))``::

            for i, j in grid(8, 16): P[j // 4, i, j % 4] = X[i, j] * 2

        The map is always proved injective, so ``assume_injective_transform`` has no effect.
        ``pad_value`` fills the elements that nothing maps to, where TVM can do that.

        A kernel keeps its program's arguments, so an argument gets a copy in the new layout, made
        by the block ``X_layout_in`` or ``X_layout_out``.
        """
        cursor = self._inner_block(block)
        role, _, old = find_buffer(cursor, buffer)
        formula = self._index_function("index_map", index_map, len(old.shape))
        _check_injective(formula, old)
        shape = formula.shape_after(old.shape)
        if callable(pad_value) or isinstance(pad_value, tirx.IndexMap | Formula):
            pad_value = self._index_function("pad_value", pad_value, len(shape))
        elif not isinstance(pad_value, Real | None):
            raise ScheduleError(f"needs a number or a function as pad_value, not {pad_value!r}.")
        if old in set(self._func.params):
            old = self._copy_argument(old)
            cursor = find_again(self._func, cursor)

        def with_padding() -> None:
            def fill(*element: Expr) -> Expr:
                value = pad_value(*element) if isinstance(pad_value, IndexFunction) else pad_value
                return _padding(value, ir.dtype_of(old))

            access = role, find_buffer(cursor, str(old.name), role).position
            writers = [b.name for b in leaf_blocks(self._func, [old]) if old in set(b.written)]
            self._commit_by_tvm(
                "transform_layout", cursor, access, formula.to_tvm(cursor), fill, rewritten=writers
            )

        def by_redirecting() -> None:
            reindex = partial(_mapped_indices, IndexArithmetic(self._func), old, formula)
            self._commit_race_free(with_new_layout(self._func, old, shape, reindex))

        # No block reads the padding, so where TVM cannot fill it, the results are still the same.
        is_gathered = has_checked_accesses(self._func, old)
        is_filled = pad_value is not None and not is_gathered
        self._first_legal([with_padding, by_redirecting] if is_filled else [by_redirecting])

    @primitive
    def transform_block_layout(self, block: BlockLike, index_map: IndexMapLike) -> None:
        """Give a block new axes, and new loops over them.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j]

        After ``transform_block_layout("Y", lambda i, j: (i * 16 + j,))``::

            for ax0 in range(128): Y[ax0 // 16, ax0 % 16] = X[ax0 // 16, ax0 % 16]
        """
        cursor = self._inner_block(block)
        if not cursor.loops:
            raise ScheduleError(f'needs a block with loops around it, unlike "{cursor.name}".')
        formula = self._index_function("index_map", index_map, len(cursor.block.iter_vars))
        self._commit_by_tvm(
            "transform_block_layout", cursor, formula.to_tvm(cursor), rewritten=[cursor.name]
        )

    @primitive
    def reorder_block_iter_var(self, block: BlockLike, new_order: Sequence[int]) -> None:
        """List a block's axes in another order. Its loops stay as they are.

        Before::

            for i, j in grid(8, 16): vi, vj = axis.remap("SS", [i, j])

        After ``reorder_block_iter_var(block, [1, 0])``::

            for i, j in grid(8, 16): vj, vi = axis.remap("SS", [j, i])
        """
        cursor = self._inner_block(block)
        count = len(cursor.block.iter_vars)
        order = [checked_int(n, "an axis", 0) for n in checked_list(new_order, "axis numbers")]
        if sorted(order) != list(range(count)):
            raise ScheduleError(
                f'needs each number from 0 to {count - 1} once, for the axes of "{cursor.name}".'
            )
        moved = ir.replace(cursor.block, iter_vars=[cursor.block.iter_vars[n] for n in order])
        values = [cursor.node.iter_values[n] for n in order]
        self._commit_unproved(
            cursor.replaced_by(ir.replace(cursor.node, iter_values=values, block=moved))
        )

    @primitive
    def rolling_buffer(self, block: BlockLike, write_buffer_index: BufferLike) -> None:
        """Keep only the rows of a temporary that are still needed, and compute none twice.

        Before::

            for i in range(8):
                for ax0 in range(3): P[i + ax0] = X[i + ax0] * 2
                Y[i] = P[i] + P[i + 1] + P[i + 2]

        After ``rolling_buffer("P", 0)``::

            for i in range(8):
                for ax0 in range(3):
                    if i < 1 or 2 <= ax0: P[(i + ax0) % 3] = X[i + ax0] * 2
                Y[i] = P[i % 3] + P[(i + 1) % 3] + P[(i + 2) % 3]
        """
        cursor, index, _ = self._written_temporary(block, write_buffer_index)
        self._commit_by_tvm("rolling_buffer", cursor, index)

    @primitive
    def storage_align(
        self, block: BlockLike, buffer_index: BufferLike, axis: int, factor: int, offset: int
    ) -> None:
        """Pad a temporary so that the stride of one dimension is ``offset`` modulo ``factor``.

        Before::

            P = alloc((8, 64))                      # strides (64, 1)
            for i, j in grid(8, 64): P[i, j] = X[i, j] * 2

        After ``storage_align("P", 0, axis=0, factor=64, offset=16)``, once compiled::

            P = alloc((8, 80))                      # strides (80, 1)
            for i, j in grid(8, 64): P[i, j] = X[i, j] * 2
        """
        cursor, index, buffer = self._written_temporary(block, buffer_index)
        ndim = len(buffer.shape)
        if (axis := checked_int(axis, "axis", -ndim)) >= ndim:
            raise ScheduleError(f"got axis {axis}, and {buffer.name} has {ndim} dimensions.")
        alignment = checked_int(factor, "factor"), checked_int(offset, "offset", 0)
        self._commit_unproved(self._by_tvm("storage_align", cursor, index, axis % ndim, *alignment))

    @primitive
    def set_scope(self, block: BlockLike, buffer_index: BufferLike, storage_scope: str) -> None:
        """Keep a temporary in another storage scope. On a CPU, all scopes are the same memory.

        Before::

            P = alloc((8, 16))
            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2

        After ``set_scope("P", 0, "shared")``::

            P_shared = alloc((8, 16), scope="shared")
            for i, j in grid(8, 16): P_shared[i, j] = X[i, j] * 2
        """
        buffer = find_buffer(self._inner_block(block), buffer_index, "write").buffer
        if checked_scope(storage_scope) != buffer.scope():
            cursor, index, _ = self._written_temporary(block, buffer_index)
            self._commit_unproved(self._by_tvm("set_scope", cursor, index, storage_scope))

    @primitive
    def unsafe_set_dtype(self, block: BlockLike, buffer_index: BufferLike, dtype: str) -> None:
        """Store a temporary in another type, if that type holds each of its values exactly.

        Before::

            for i in range(8): P[i] = X[i] * 2                    # float16

        After ``unsafe_set_dtype("P", 0, "float32")``::

            for i in range(8): P[i] = float32(float16(X[i] * 2))  # and each read casts back
        """
        _, _, old = self._written_temporary(block, buffer_index)
        before = ir.dtype_of(old)
        check_known("type", dtype, SUPPORTED)
        is_exact = np.can_cast(numpy_type(before), numpy_type(dtype), "safe")
        if not is_exact or (ir.is_float(dtype) and before in ("int64", "uint64")):
            raise ScheduleError(
                f"would round {old.name} from {before} to {dtype}, which changes the results. "
                "Change the type in the program instead."
            )
        new = ir.new_buffer(old.name, old.shape, dtype, old.scope())

        def convert(access: ir.LoadOrStore) -> ir.LoadOrStore:
            if not ir.buffer_of(access).same_as(old):
                return access
            if isinstance(access, ir.Load):
                return ir.cast(tirx.BufferLoad(new, access.indices), before)
            value = access.value if dtype == before else tirx.Cast(dtype, rounded(access.value))
            return tirx.BufferStore(new, value, access.indices)

        body = ir.rewrite(self._func.body.block.body, (ir.Load, tirx.BufferStore), convert)
        self._commit_race_free(
            with_temporaries(
                self._func.with_body(ir.replace_block(self._func.body, body=update_regions(body))),
                new,
            )
        )
