"""ATen's views, and its operators that only move elements."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from tvm import tirx

from ... import ir
from ...ir import Expr
from ..graphs import movement, scalars
from ..graphs.dimensions import Dim, Shape, UnsupportedError, canonical, is_never_negative
from ..graphs.graph import Index, Operand
from ..graphs.movement import axis_of, replaced, reshape
from .registry import Inferred, Results, Tensor, lowers


@lowers("view.default _unsafe_view reshape squeeze unsqueeze prims.reshape prims.squeeze")
@lowers("prims.split_dim prims.collapse_view")
def _reshape(out: Inferred, x: Tensor, *_: object) -> Tensor:
    return reshape(x, out.shape)


lowers("permute prims.transpose")(lambda out, x, order: movement.permute(x, order))
lowers("transpose.int")(lambda out, x, first, second: movement.transpose(x, first, second))
lowers("t")(lambda out, x: movement.transpose(x, 0, -1))
lowers("flip prims.rev")(lambda out, x, axes: movement.flip(x, axes))
lowers("repeat")(lambda out, x, repeats: movement.tile(x, repeats))
lowers("tril")(lambda out, x, diagonal: movement.triangle(x, diagonal, is_upper=False))
lowers("triu")(lambda out, x, diagonal: movement.triangle(x, diagonal, is_upper=True))


@lowers("prims.broadcast_in_dim")
def _broadcast_in_dim(out: Inferred, x: Tensor, shape: Shape, axes: Sequence[int]) -> Tensor:
    return reshape(x, [x.shape[axes.index(n)] if n in axes else 1 for n in range(len(shape))])


def _start_of(start: Dim | None, dim: Dim) -> Dim:
    """Returns the position that a slice starts at, given that it is not empty."""
    if start is None or is_never_negative(start := canonical(start)):
        return 0 if start is None else start
    counted = tirx.if_then_else(ir.cast(start, "int32") < 0, tirx.max(start + dim, 0), start)
    return canonical(tirx.max(start + dim, 0) if isinstance(start, int) else counted)


@lowers("slice.Tensor")
def _slice(
    out: Inferred, x: Tensor, axis: int, start: Dim | None, end: Dim | None, step: Dim
) -> Tensor:
    axis = axis_of(x, axis)
    return movement.sliced(x, axis, _start_of(start, x.shape[axis]), out.shape[axis], step)


@lowers("select.int")
def _select(out: Inferred, x: Tensor, axis: int, position: Dim) -> Tensor:
    axis = axis_of(x, axis)
    is_counted_back = isinstance(position, int) and position < 0
    start = position + x.shape[axis] if is_counted_back else _start_of(position, x.shape[axis])
    return movement.select(x, axis, start)


@lowers("split.Tensor split_with_sizes")
def _split(out: Inferred, x: Tensor, _: object, axis: int) -> Results:
    return movement.split(x, axis_of(x, axis), [shape[axis] for shape in out.shapes])


@lowers("as_strided")
def _restrided(
    out: Inferred, x: Tensor, shape: Shape, strides: Shape, offset: Dim | None
) -> Tensor:
    """It may see only the elements of a dense operand, since no other memory has a meaning here."""
    own, own_offset = out.layout()
    start = 0 if offset is None else offset - own_offset
    if not all(isinstance(n, int) for n in (*x.shape, *own, *shape, *strides, start)):
        raise UnsupportedError("its strides depend on sizes")
    order = sorted(range(len(own)), key=lambda axis: -own[axis])
    dense = [math.prod(x.shape[later] for later in order[n + 1 :]) for n in range(len(order))]
    last = start + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    has_gaps = any(
        own[axis] != n and x.shape[axis] != 1 for axis, n in zip(order, dense, strict=True)
    )
    if has_gaps or start < 0 or last >= math.prod(x.shape):
        raise UnsupportedError("it reaches memory outside its operand")
    flat = reshape(movement.permute(x, order), [-1])
    return movement.view(flat, shape, lambda at: [start + sum(map(operator.mul, at, strides))])


@lowers("unfold")
def _unfold(out: Inferred, x: Tensor, axis: int, length: Dim, step: int) -> Tensor:
    if not x.shape:
        return x
    axis = axis_of(x, axis)
    return movement.view(x, out.shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@lowers("diagonal")
def _diagonal(out: Inferred, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    axes = [axis_of(x, first), axis_of(x, second)]
    x = movement.permute(x, [*(n for n in range(len(x.shape)) if n not in axes), *axes])
    return movement.view(
        x, out.shape, lambda at: [*at[:-1], at[-1] - min(offset, 0), at[-1] + max(offset, 0)]
    )


@lowers("slice_scatter")
def _slice_scatter(
    out: Inferred, x: Tensor, part: Tensor, axis: int, start: Dim | None, end: Dim | None, step: int
) -> Tensor:
    axis, part = axis_of(x, axis), part.astype(x.dtype)
    first, length = _start_of(start, x.shape[axis]), part.shape[axis]

    def element(at: Index) -> Expr:
        inside = at[axis] - first
        tests = [inside >= 0, inside < length * step, scalars.is_multiple(inside, step)]
        return scalars.choose(
            tests, lambda: part[replaced(at, axis, inside // step)], lambda: x[at]
        )

    return x if ir.constant_int(length) == 0 else out.graph.compute("update", x.shape, element)


@lowers("select_scatter")
def _select_scatter(out: Inferred, x: Tensor, part: Tensor, axis: int, position: Dim) -> Tensor:
    part = reshape(part, replaced(x.shape, axis_of(x, axis), 1))
    return _slice_scatter(out, x, part, axis, position, None, 1)


@lowers("cat prims.cat")
def _concatenate(out: Inferred, parts: Sequence[Tensor], axis: int) -> Tensor:
    # PyTorch passes over an empty vector, whatever the rank of the others.
    kept = [part.astype(out.dtype) for part in parts if len(part.shape) == len(out.shape)]
    return movement.concatenate(kept, axis_of(kept[0], axis))


@lowers("constant_pad_nd")
def _pad(out: Inferred, x: Tensor, widths: Sequence[Dim], value: float) -> Tensor:
    return movement.pad(x, widths[-2::-2], widths[::-2], value)


lowers("embedding")(lambda out, table, positions, *_: movement.take(table, 0, positions))


@lowers("index_select")
def _index_select(out: Inferred, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    found = movement.take(reshape(x, x.shape or [1]), axis_of(x, axis), reshape(positions, [-1]))
    return reshape(found, out.shape)


@lowers("gather.default")
def _gather(out: Inferred, x: Tensor, axis: int, positions: Tensor, sparse_grad: bool) -> Tensor:
    x, positions = (reshape(own, own.shape or [1]) for own in (x, positions))
    return reshape(movement.take_along(x, axis_of(x, axis), positions), out.shape)


def _advanced_index(x: Tensor, indices: Results) -> tuple[list[Dim], Callable[[Index], Index]]:
    """Returns the shape of ``x[indices]``, and the element of ``x`` at each index of that."""
    given = {n: own for n, own in enumerate(indices) if own is not None}
    if not all(own.dtype in ("int32", "int64") for own in given.values()):
        raise UnsupportedError("it is indexed by a mask")
    given = {n: movement.from_the_end(own, x.shape[n]) for n, own in given.items()}
    block = x.graph.broadcast([own.shape for own in given.values()])
    others = [n for n in range(len(x.shape)) if n not in given]
    # The indexed axes keep their place only if they are neighbours.
    start = min(given) if max(given) - min(given) < len(given) else 0

    def source(at: Index) -> Index:
        inner, rest = at[start : start + len(block)], iter([*at[:start], *at[start + len(block) :]])
        return [
            given[n].broadcast_at(inner) if n in given else next(rest) for n in range(len(x.shape))
        ]

    kept = [x.shape[n] for n in others]
    return [*kept[:start], *block, *kept[start:]], source


lowers("index.Tensor _unsafe_index")(lambda out, x, at: movement.gather(x, *_advanced_index(x, at)))


@lowers("index_put _unsafe_index_put")
def _index_put(
    out: Inferred, x: Tensor, indices: Results, values: Tensor, accumulate: bool
) -> Tensor:
    shape, target = _advanced_index(x, indices)
    values = reshape(values.astype(x.dtype), values.shape[max(len(values.shape) - len(shape), 0) :])
    return movement.scatter(x, movement.broadcast_to(values, shape), target, "add" * accumulate)


def _scatter(
    combine: str, out: Inferred, x: Tensor, axis: int, positions: Tensor, values: Operand
) -> Tensor:
    x, positions = (reshape(own, own.shape or [1]) for own in (x, positions))
    source, axis = out.operand(values, x.dtype), axis_of(x, axis)
    if ir.constant_int(math.prod(positions.shape)) == 0:
        return reshape(x, out.shape)
    part = movement.view(source, positions.shape, lambda at: at[: len(source.shape)])
    return reshape(
        movement.scatter(x, part, lambda at: replaced(at, axis, positions[at]), combine), out.shape
    )


lowers("scatter.src scatter.value")(partial(_scatter, ""))
lowers("scatter_add")(partial(_scatter, "add"))
