"""Primitives that change how a buffer is stored, or how a block counts its points."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import cell_text
from tilewright.programs.analysis.integer_sets import (
    IN,
    OUT,
    Texts,
    relation,
    sample_point,
    tuple_of,
)
from tilewright.programs.dtypes import SUPPORTED, numpy_type
from tilewright.programs.errors import ScheduleError, unknown_name
from tilewright.programs.ir import Buffer, Expr

from .caching import checked_scope, copy_nest
from .core import tvm_bridge
from .core.cursor import (
    Cursor,
    allocating,
    leaf_blocks,
    new_block_name,
    new_temporary,
    refind,
    refreshed,
)
from .core.formulas import Formula
from .core.handles import Block
from .core.index_maps import IndexMap
from .core.legality import check_races
from .core.state import Core, Version, primitive, whole_number


def _check_injective(formula: IndexMap, buffer: Buffer) -> None:
    cell = [tirx.Var(f"c{dim}", "int32") for dim in range(len(buffer.shape))]
    texts = Texts({var: str(var.name) for var in cell})
    images = [texts.value(index) for index in formula.indices(cell)]
    if None in images:
        raise ScheduleError(
            "needs an index map made of +, -, and of *, // and % by constants, "
            "since it could not prove another injective."
        )
    bounds = [f"0 <= c{d} < {ir.constant_int(n) or 2**31}" for d, n in enumerate(buffer.shape)]
    places = [f"m{dim} = {image}" for dim, image in enumerate(images)]
    ends = tuple_of("", "c", len(cell)), tuple_of("", "m", len(images))
    forward = relation(
        f"{{ {ends[0]} -> {ends[1]} : {' and '.join(['0 = 0', *bounds, *places])} }}"
    )
    twins = forward.apply_range(forward.reverse())
    for dim in range(len(cell)):
        if not (clash := twins.order_lt(IN, dim, OUT, dim)).is_empty():
            both = sample_point(clash.lexmin().wrap().lexmin())
            one, other = cell_text(buffer, both[: len(cell)]), cell_text(buffer, both[len(cell) :])
            raise ScheduleError(
                f"got an index map that is not injective: it puts {one} and {other} in one cell."
            )


class Layouts(Core):
    def _temporary(self, block: Block | str, index: int | str) -> tuple[Cursor, int, Buffer]:
        site = self._inner_block(block)
        _, number, buffer = self._buffer(site, index, "write")
        if buffer in set(self._func.params):
            raise ScheduleError(
                f"needs a temporary, and {buffer.name} is an argument. Try cache_write first."
            )
        return site, number, buffer

    def _behind_copies(self, argument: Buffer) -> Buffer:
        """Make the program work in a temporary, which is copied from and to an argument."""
        func, body = self._func, self._func.body.block.body
        inner = new_temporary(
            func, f"{argument.name}_layout", argument.shape, ir.dtype_of(argument), "global"
        )
        role = next(a.role for a in self.program.arguments if a.name == argument.name)
        parts = [refreshed(ir.redirect(body, argument, inner))]
        if role != "output":
            parts.insert(0, copy_nest(new_block_name(func, f"{inner.name}_in"), argument, inner))
        if role != "input":
            parts.append(copy_nest(new_block_name(func, f"{inner.name}_out"), inner, argument))
        self._accept(ir.with_root(func, ir.sequence(parts), [*ir.temporaries(func), inner]))
        return inner

    @primitive
    def transform_layout(
        self,
        block: Block | str,
        buffer: tuple[str, int] | str,
        index_map: Any,
        pad_value: Any = None,
        *,
        assume_injective_transform: bool = False,
    ) -> None:
        """Store a buffer in another layout. The map is proved injective, never assumed to be.

        Before::

            for i, j in grid(8, 16): P[i, j] = X[i, j] * 2

        After ``transform_layout("P", ("write", 0), lambda i, j: (j // 4, i, j % 4))``::

            for i, j in grid(8, 16): P[j // 4, i, j % 4] = X[i, j] * 2

        A kernel keeps its program's arguments, so an argument gets a copy in the new layout,
        made by the block ``X_layout_in`` or ``X_layout_out``.
        """
        site = self._inner_block(block)
        role, _, old = self._buffer(site, buffer)
        formula = self._formula("index_map", index_map, len(old.shape))
        _check_injective(formula, old)
        shape = formula.shape_after(old.shape)
        if callable(pad_value) or isinstance(pad_value, tirx.IndexMap | Formula):
            pad_value = self._formula("pad_value", pad_value, len(shape))
        if old in set(self._func.params):
            old = self._behind_copies(old)
            site = refind(self._func, site)

        def with_padding() -> None:
            dtype, filler = ir.dtype_of(old), pad_value

            def fill(*cell: Expr) -> Expr:
                value = filler.indices(cell)[0] if isinstance(filler, IndexMap) else filler
                return ir.cast(value, dtype)

            place = role, self._buffer(site, str(old.name), role)[1]
            func = tvm_bridge.run(
                self._func, "transform_layout", site, place, formula.index_map(site), fill
            )[0]
            self._commit(func, [s.name for s in leaf_blocks(self._func) if old in set(s.written)])

        def by_redirecting() -> None:
            new = ir.new_buffer(old.name, shape, ir.dtype_of(old), old.scope())
            body = ir.redirect(self._func.body.block.body, old, new, lambda at: formula.indices(at))
            allocated = [
                new if other.same_as(old) else other for other in ir.temporaries(self._func)
            ]
            self._accept(ir.with_root(self._func, refreshed(body), allocated))
            check_races(self._state.version.meaning)

        # No block reads the padding, so where TVM cannot fill it, the results are still the same.
        self._first_legal([by_redirecting] if pad_value is None else [with_padding, by_redirecting])

    @primitive
    def transform_block_layout(self, block: Block | str, index_map: Any) -> None:
        """Give a block new axes, and new loops over them.

        Before::

            for i, j in grid(8, 16): Y[i, j] = X[i, j]

        After ``transform_block_layout("Y", lambda i, j: (i * 16 + j,))``::

            for ax0 in range(128): Y[ax0 // 16, ax0 % 16] = X[ax0 // 16, ax0 % 16]
        """
        site = self._inner_block(block)
        formula = self._formula("index_map", index_map, len(site.block.iter_vars))
        func = tvm_bridge.run(self._func, "transform_block_layout", site, formula.index_map(site))[
            0
        ]
        self._commit(func, [site.name])

    @primitive
    def reorder_block_iter_var(self, block: Block | str, new_order: Sequence[int]) -> None:
        """List a block's axes in another order. Its loops stay as they are.

        Before::

            vi, vj = axis.remap("SS", [i, j])

        After ``reorder_block_iter_var(block, [1, 0])``::

            vj, vi = axis.remap("SS", [j, i])
        """
        site = self._inner_block(block)
        count = len(site.block.iter_vars)
        if sorted(new_order) != list(range(count)):
            raise ScheduleError(
                f'needs each number from 0 to {count - 1} once, for the axes of "{site.name}".'
            )
        moved = ir.replace(site.block, iter_vars=[site.block.iter_vars[n] for n in new_order])
        values = [site.node.iter_values[n] for n in new_order]
        self._accept(site.replaced_by(ir.replace(site.node, iter_values=values, block=moved)))

    @primitive
    def rolling_buffer(self, block: Block | str, write_buffer_index: int) -> None:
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
        site, index, _ = self._temporary(block, write_buffer_index)
        self._commit(tvm_bridge.run(self._func, "rolling_buffer", site, index)[0])

    @primitive
    def storage_align(
        self, block: Block | str, buffer_index: int, axis: int, factor: int, offset: int
    ) -> None:
        """Pad a temporary so that the stride of one dimension is ``offset`` modulo ``factor``.

        Before::

            P = alloc((8, 64))                      # strides (64, 1)

        After ``storage_align("P", 0, axis=0, factor=64, offset=16)``, once compiled::

            P = alloc((8, 80))                      # strides (80, 1)
        """
        site, index, buffer = self._temporary(block, buffer_index)
        rank = len(buffer.shape)
        if whole_number(axis, "axis", -rank) >= rank:
            raise ScheduleError(f"got axis {axis}, and {buffer.name} has {rank} dimensions.")
        spec = whole_number(factor, "factor"), whole_number(offset, "offset", 0)
        self._accept(
            tvm_bridge.run(self._func, "storage_align", site, index, axis % rank, *spec)[0]
        )

    @primitive
    def set_scope(self, block: Block | str, buffer_index: int | str, storage_scope: str) -> None:
        """Keep a temporary in another storage scope. On a CPU, all scopes are the same memory.

        Before::

            P = alloc((8, 16))

        After ``set_scope("P", 0, "shared")``::

            P_shared = alloc((8, 16), scope="shared")
        """
        buffer = self._buffer(self._inner_block(block), buffer_index, "write")[2]
        if checked_scope(storage_scope) != buffer.scope():
            site, index, _ = self._temporary(block, buffer_index)
            self._accept(tvm_bridge.run(self._func, "set_scope", site, index, storage_scope)[0])

    @primitive
    def unsafe_set_dtype(self, block: Block | str, buffer_index: int, dtype: str) -> None:
        """Store a temporary in another type, if that type holds each of its values exactly.

        Before::

            P[i] = X[i] * 2                          # float16

        After ``unsafe_set_dtype("P", 0, "float32")``::

            P[i] = Cast("float32", X[i] * 2)         # and each read casts back
        """
        _, _, old = self._temporary(block, buffer_index)
        before = ir.dtype_of(old)
        if dtype not in SUPPORTED:
            raise ScheduleError(f"names an {unknown_name('type', dtype, SUPPORTED)}")
        is_exact = np.can_cast(numpy_type(before), numpy_type(dtype), "safe")
        if not is_exact or (ir.is_float(dtype) and before in ("int64", "uint64")):
            raise ScheduleError(
                f"would round {old.name} from {before} to {dtype}, which changes the results. "
                "Change the type in the program instead."
            )
        new = ir.new_buffer(old.name, old.shape, dtype, old.scope())

        def convert(access: Any) -> Any:
            if not ir.buffer_of(access).same_as(old):
                return access
            if isinstance(access, ir.Load):
                return ir.cast(tirx.BufferLoad(new, access.indices), before)
            return tirx.BufferStore(new, ir.cast(access.value, dtype), access.indices)

        body = refreshed(
            ir.rewrite(self._func.body.block.body, (ir.Load, tirx.BufferStore), convert)
        )
        func = allocating(self._func.with_body(ir.replace_block(self._func.body, body=body)), new)
        check_races(Version(func).meaning)
        self._accept(func)
