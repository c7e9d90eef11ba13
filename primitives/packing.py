"""The primitive that copies an operand into the order in which the loops read it."""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr

from .core.arguments import BlockLike, BufferLike, find_buffer
from .core.base import ScheduleBase
from .core.cursor import (
    Cursor,
    find_again,
    new_block_name,
    new_temporary,
    update_regions,
    with_temporaries,
)
from .core.handles import Block, Loop
from .core.index_checks import check_copyable
from .core.loop_alignment import block_for_store, distinct, in_serial_copies
from .core.recording import primitive
from .core.refusals import loop_label, loop_labels

_WIDER_DTYPES = {
    **dict.fromkeys(("int8", "uint8"), ("int16", "int32")),
    **dict.fromkeys(("int16", "uint16"), ("int32",)),
    **dict.fromkeys(("float16", "bfloat16"), ("float32",)),
}
"""The types to which packing may widen each type. They hold all its values exactly."""


def _packed_layout(
    cursor: Cursor, axes: list[ir.IterVar], inner: list[ir.Loop]
) -> list[tuple[Expr, Expr]]:
    """Returns each dimension of the packed buffer: its index, from the block's axes, and its size.

    An axis is read as a mixed-radix number, in which each inner loop counts one digit. The other
    digits come first, and those of the inner loops follow in the order of the loops.
    """
    ranges, bindings = Ranges(cursor.all_loops), ir.bindings(cursor.node)
    extents = {loop.loop_var: ir.constant_int(loop.extent) for loop in inner}
    outer, digits, simplify = [], {}, ranges.analyzer.simplify
    for axis in axes:
        varying, _ = ranges.linear(bindings[axis.var]).split(extents)
        covered, end = 1, axis.dom.min + axis.dom.extent
        terms = sorted(varying.terms.items(), key=lambda term: term[1])
        for var, stride in terms:
            is_digit = varying.is_affine and stride >= covered and stride % covered == 0
            if not is_digit or var in digits or not (extents[var] or var is terms[-1][0]):
                raise ScheduleError(
                    "needs each inner loop to be a part of one axis, and only the highest part to "
                    f"have a symbolic extent, unlike those of {axis.var}. Pack before fusing them."
                )
            if stride > covered:
                outer.append((axis.var // covered % (stride // covered), stride // covered))
            if not (count := extents[var]):
                digits[var] = axis.var // stride, simplify(tirx.ceildiv(end, stride))
                break
            digits[var], covered = (axis.var // stride % count, count), stride * count
        else:
            if ir.constant_int(tiles := simplify(tirx.ceildiv(end, covered))) != 1:
                outer.append((axis.var // covered, tiles))
    return [*outer, *(digits[loop.loop_var] for loop in inner if loop.loop_var in digits)]


def reused_factor(cursor: Cursor, source: ir.Buffer) -> Expr:
    """Returns the largest expression around a block's load that is the same along some axis.

    In ``C[i, j] += (W[j, k] - 8) * s[j] * X[i, k]``, that is ``(W[j, k] - 8) * s[j]`` for ``W``. If
    there is no one such expression, it is the load itself.
    """
    body, load = cursor.block.body, cursor.loads(source)[0]
    if not isinstance(body, tirx.BufferStore) or ir.collect(body, tirx.Let):
        return load
    axes = {a.var for a in cursor.block.iter_vars if ir.constant_int(a.dom.extent) != 1}

    def factors_in(expr: Expr) -> list[Expr]:
        if not ir.accesses(expr, source):
            return []
        is_reused = not axes <= ir.variables(expr) and not ir.accesses(expr, body.buffer)
        if is_reused and ir.dtype_of(expr) != "bool":
            return [expr]
        if isinstance(expr, ir.Load):
            return [load]
        return [factor for operand in ir.operands(expr) for factor in factors_in(operand)]

    found = distinct(factors_in(body.value))
    return found[0] if len(found) == 1 and not ir.accesses(body.indices, source) else load


def _reading_packed(stmt: ir.Stmt, value: Expr, packed: Expr) -> ir.Stmt:
    """Returns a statement that uses a load of the packed copy wherever it had the value.

    The load is cast back to the value's type, unless the statement casts it to another anyway.
    """
    narrowed = ir.cast(packed, ir.dtype_of(value))

    def rule(expr: Expr) -> Expr:
        if ir.same(expr, value):
            return narrowed
        is_cast_again = isinstance(expr, tirx.Cast) and expr.value.same_as(narrowed)
        return ir.cast(packed, ir.dtype_of(expr)) if is_cast_again else expr

    return ir.rewrite(stmt, tuple({type(value), tirx.Cast}), rule)


class Packing(ScheduleBase):
    """The ``pack`` method of ``Schedule``, which TVM does not have."""

    @primitive
    def pack(
        self,
        block: BlockLike,
        buffer: BufferLike,
        loop: Loop | None = None,
        dtype: str | None = None,
        with_factor: bool = False,
    ) -> Block:
        """Copy what a block reads of a buffer within a loop, in the order in which it is read.

        Before::

            for j_0 in range(4):
                for i, k, j_1 in grid(64, 32, 16): C[i, j] += A[i, k] * B[k, j_0 * 16 + j_1]

        After ``pack("C", "B", j_0)``::

            for j_0 in range(4):
                for k, j_1 in grid(32, 16): B_packed[j_0, k, j_1] = B[k, j_0 * 16 + j_1]
                for i, k, j_1 in grid(64, 32, 16): C[i, j] += A[i, k] * B_packed[j_0, k, j_1]

        With no loop, the whole buffer is packed before the nest. ``dtype`` widens the copy, so that
        each value is converted once and not at every use. With ``with_factor``, the copy also takes
        over the arithmetic around the load that is the same at every use, such as a mask, padding
        or a scale. Returns the block that copies.
        """
        cursor = self._inner_block(block)
        source = find_buffer(cursor, buffer, "read").buffer
        outer = cursor.scope if loop is None else self._loop(loop)
        if not cursor.is_within(outer) or (
            loop is not None and outer.scope.name != cursor.scope.name
        ):
            names = loop_labels(map(cursor.at, cursor.loops), cursor)
            raise ScheduleError(
                f'needs a loop around "{cursor.name}", unlike {loop_label(outer)}. '
                f"Its loops: {names}."
            )
        loads = ir.accesses(cursor.node, source)
        if source in set(cursor.written) or not all(ir.same(load, loads[0]) for load in loads):
            raise ScheduleError(
                f'needs "{cursor.name}" to read {source.name} in one way. Try cache_read.'
            )
        value = reused_factor(cursor, source) if with_factor else loads[0]
        axes = [axis for axis in cursor.block.iter_vars if ir.uses(value, {axis.var})]
        if ir.uses(value, cursor.inner_loop_vars):
            raise ScheduleError(f'needs a block with no loops inside, unlike "{cursor.name}".')
        for load in ir.collect(value, ir.Load):
            check_copyable(cursor, load)
        inner = ir.loops_on(cursor.path[len(outer.path) :])
        layout = _packed_layout(cursor, axes, inner)
        shape, index = [size for _, size in layout], [at for at, _ in layout]
        narrow = ir.dtype_of(value)
        if (wide := dtype or narrow) not in (narrow, *_WIDER_DTYPES.get(narrow, ())):
            known = ", ".join([narrow, *_WIDER_DTYPES.get(narrow, ())])
            raise ScheduleError(f"needs a dtype that holds every {narrow}. Known: {known}.")
        packed = new_temporary(self._func, f"{source.name}_packed", shape, wide, "global")
        name = new_block_name(self._func, str(packed.name))
        store = tirx.BufferStore(packed, ir.cast(value, wide), index)
        copy = in_serial_copies(*block_for_store(cursor, name, store, inner))
        func = cursor.replaced_by(
            update_regions(_reading_packed(cursor.node, value, tirx.BufferLoad(packed, index)))
        )
        nest = find_again(func, cursor).outermost_below(find_again(func, outer))
        self._commit(with_temporaries(nest.preceded_by(copy), packed))
        return self._block_handle(name)
