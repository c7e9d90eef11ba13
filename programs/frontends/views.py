"""Replacing the views of a buffer by the buffer itself.

V = T.decl_buffer((12,), data=X.data)
V[i] = 0                                ->    X[i // 4 % 3, i % 4] = 0
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tvm import s_tir, tirx

from .. import ir
from ..analysis.size_expressions import as_size
from ..errors import ProgramError
from ..ir import Buffer, Expr, LoadOrStore, Reindex, Stmt, Var


def buffer_behind(pointer: Expr, view: Buffer) -> Buffer:
    """Returns the buffer that a view's data pointer points to, which must have the view's type."""
    if ir.call_name(pointer) == "buffer_data":
        pointer = pointer.args[0]
    if not tirx.is_buffer_var(pointer) or ir.dtype_of(pointer) != ir.dtype_of(view):
        raise ProgramError(f"{view.name} must be a whole buffer of type {ir.dtype_of(view)}.")
    return pointer


@dataclass(frozen=True)
class BufferView:
    """Where the accesses of a buffer go instead."""

    target: Buffer
    reindex: Reindex = list
    sizes: tuple[tuple[Var, Expr], ...] = ()
    """The variables of the view's shape that take a value from the target's."""


def resolve_view(
    view: Buffer, pointer: Expr, data: Collection[Var], defined: set[Var]
) -> BufferView:
    """Returns how a view maps to the buffer whose memory it shares.

    ``data`` has the variables whose values may be out of range. An offset or a stride that is not
    among the ``defined`` variables takes the buffer's own.
    """
    target = buffer_behind(pointer, view)

    def is_free(expr: Expr) -> bool:
        return isinstance(expr, tirx.Var) and expr not in defined

    is_whole = is_free(view.elem_offset) or ir.constant_int(view.elem_offset) == 0
    offset = 0 if is_whole else view.elem_offset
    strides = list(view.strides)
    if not strides or any(map(is_free, strides)):
        strides = _dense_strides(view.shape)
    is_dense = is_whole and _are_equal(strides, _dense_strides(view.shape))
    sizes: tuple[tuple[Var, Expr], ...] = ()
    if is_dense and len(view.shape) == len(target.shape):
        pairs = list(zip(view.shape, target.shape, strict=True))
        sizes = tuple({a: b for a, b in pairs if isinstance(a, tirx.Var)}.items())
        sizes = tuple((a, b) for a, b in sizes if not a.same_as(b))
        if all(isinstance(a, tirx.Var) or _are_equal([a], [b]) for a, b in pairs):
            return BufferView(target, list, sizes)
    shape = [size if (n := ir.constant_int(size)) is None else n for size in target.shape]
    counts = [as_size(math.prod(buffer.shape)) for buffer in (view, target)]
    if isinstance(counts[0], int) and isinstance(counts[1], int) and counts[0] > counts[1]:
        raise ProgramError(f"{view.name}{view.shape} does not fit in {target.name}{target.shape}.")
    is_proved = is_dense and all(isinstance(count, int) for count in counts)

    def reshape(indices: list[Expr]) -> list[Expr]:
        if 0 in counts:
            return [ir.cast(0, "int32")] * len(shape)
        flat = sum(index * stride for index, stride in zip(indices, strides, strict=True)) + offset
        quotients = [flat // stride for stride in _dense_strides(shape)]
        new = [quotient % size for quotient, size in zip(quotients, shape, strict=True)]
        # The outermost index must not wrap if it may be out of range, so that its check fails.
        is_checked = not is_proved or ir.collect(indices, ir.Load) or ir.uses(indices, data)
        return [*quotients[:1], *new[1:]] if is_checked else new

    return BufferView(target, reshape, sizes)


def _dense_strides(shape: Sequence[Expr]) -> list[Expr]:
    sizes = [size if (n := ir.constant_int(size)) is None else n for size in shape]
    return [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]


def _are_equal(first: Sequence[Expr], second: Sequence[Expr]) -> bool:
    one, other = ([as_size(x, lambda var: str(hash(var))) for x in xs] for xs in (first, second))
    pairs = zip(one, other, strict=True)
    return all(a is not None and b is not None and a + b * -1 == 0 for a, b in pairs)


def redirect_all(node: ir.Tree, views: Mapping[Buffer, BufferView]) -> ir.Tree:
    """Sends the loads and stores of many buffers elsewhere in one pass. Regions are not updated."""

    def move(access: LoadOrStore) -> LoadOrStore:
        if (view := views.get(ir.buffer_of(access))) is None:
            return access
        indices = access.indices if view.reindex is list else view.reindex(list(access.indices))
        if isinstance(access, ir.Load):
            return tirx.BufferLoad(view.target, indices)
        return tirx.BufferStore(view.target, access.value, indices)

    return ir.rewrite(node, (ir.Load, tirx.BufferStore), move) if views else node


def inline_views(node: ir.Tree, views: Mapping[Buffer, BufferView]) -> ir.Tree:
    """Sends the accesses of views, and the calls that pass them, to their targets."""

    def repoint(var: Var) -> Var:
        return views[var].target if var in views else var

    if not views:
        return node
    # If views give a variable different values, the first counts.
    sizes = {var: size for view in reversed(list(views.values())) for var, size in view.sizes}
    moved = ir.substitute(redirect_all(node, views), sizes)
    return ir.rewrite(moved, ir.Call, lambda call: ir.rewrite(call, tirx.Var, repoint))


def inline_match_buffer(body: Stmt, match: s_tir.MatchBufferRegion) -> Stmt:
    """Send the accesses of a block's ``match_buffer`` to the region that it stands for."""
    starts = [span.min for span in match.source.region]
    skipped = len(starts) - len(match.buffer.shape)

    def shift(indices: list[Expr]) -> list[Expr]:
        return starts[:skipped] + [a + b for a, b in zip(starts[skipped:], indices, strict=True)]

    return ir.redirect(body, match.buffer, match.source.source, shift)
