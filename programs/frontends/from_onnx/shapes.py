"""ONNX's operators that compute shapes, or only move elements."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx

from ... import ir
from ...dtypes import Array
from ...limits import MAX_ELEMENTS
from ..graphs import movement, scalars
from ..graphs.dimensions import (
    Dim,
    UnsupportedError,
    canonical,
    is_never_negative,
    is_one,
    simplified,
)
from ..graphs.graph import Index
from ..graphs.movement import axis_of, replaced, reshape
from .registry import Listed, NodeContext, Tensor, dims_in, lowers, numbers_in

_COMBINED_BY = {"none": "", "add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


@lowers("Shape")
def _shape(node: NodeContext, x: Tensor, start: int = 0, end: int | None = None) -> Tensor:
    parts = [node.graph.full([1], dim, "int64") for dim in x.shape[start:end]]
    return movement.concatenate(parts or [node.graph.full([0], 0, "int64")], 0)


lowers("Size")(lambda node, x: node.graph.full([], math.prod(x.shape), "int64"))
lowers("Concat")(lambda node, *parts, axis: movement.concatenate(parts, axis_of(parts[0], axis)))
lowers("Tile")(lambda node, x, repeats: movement.tile(x, dims_in(repeats)))


@lowers("ConstantOfShape")
def _filled(node: NodeContext, shape: Tensor, value: Array | None = None) -> Tensor:
    value = np.zeros(1, "float32") if value is None else value
    return node.graph.full(dims_in(shape), value.item(), str(value.dtype))


def floats_in(x: Tensor) -> list[float]:
    values = [simplified(scalars.cast(x[at], "float64")) for at in np.ndindex(*x.shape)]
    if not all(isinstance(value, tirx.FloatImm) for value in values):
        raise UnsupportedError("a shape or an axis depends on data")
    return [value.value for value in values]


@lowers("Range")
def _range(
    node: NodeContext, start: Tensor, end: Tensor, step: Tensor, stash_type: int = 1
) -> Tensor:
    if ir.is_float(start.dtype):
        (first,), (limit,), (stride,) = map(floats_in, (start, end, step))
        count = max(math.ceil((limit - first) / stride), 0)
    else:
        (first,), (limit,), (stride,) = dims_in(start), dims_in(end), numbers_in(step)
        count = _length((limit - first) * (1 if stride > 0 else -1), abs(stride))
    steps = movement.positions(node.graph, count, scalars.wide_type(start.dtype))
    return ((steps if stride == 1 else steps * stride) + first).astype(start.dtype)


def _length(span: Dim, step: int) -> Dim:
    count = canonical((span + step - 1) // step)
    return count if is_never_negative(count) else canonical(tirx.max(count, 0))


@lowers("Reshape")
def _reshape(node: NodeContext, x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    dims = enumerate(dims_in(shape))
    return reshape(
        x, [x.shape[n] if ir.constant_int(dim) == 0 and not allowzero else dim for n, dim in dims]
    )


@lowers("Flatten")
def _flatten(node: NodeContext, x: Tensor, axis: int = 1) -> Tensor:
    return reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@lowers("Squeeze")
def _squeeze(node: NodeContext, x: Tensor, axes: Listed = None) -> Tensor:
    if axes is None and not all(isinstance(dim, int) for dim in x.shape):
        raise UnsupportedError("the rank of its result depends on sizes")
    dropped = [axis_of(x, axis) for axis in numbers_in(axes)] or [
        n for n, dim in enumerate(x.shape) if is_one(dim)
    ]
    for axis in dropped:
        node.graph.same(x.shape[axis], 1)
    return reshape(x, [dim for n, dim in enumerate(x.shape) if n not in dropped])


@lowers("Unsqueeze")
def _unsqueeze(node: NodeContext, x: Tensor, axes: Listed) -> Tensor:
    shape, added = list(x.shape), numbers_in(axes)
    for axis in sorted(axis_of(x, axis, len(added)) for axis in added):
        shape.insert(axis, 1)
    return reshape(x, shape)


@lowers("Transpose")
def _transpose(node: NodeContext, x: Tensor, perm: Sequence[int] | None = None) -> Tensor:
    return movement.permute(x, perm or range(len(x.shape))[::-1])


@lowers("Expand")
def _expand(node: NodeContext, x: Tensor, shape: Tensor) -> Tensor:
    return movement.broadcast_to(x, node.graph.broadcast([x.shape, tuple(dims_in(shape))]))


def _bound(node: NodeContext, given: Dim, dim: Dim, low: int) -> Dim:
    """Returns the start or the end of a slice, counted from the front and clamped.

    Clamping a symbolic bound would hide that the slice is as long as another tensor. So a call in
    which it would be clamped is an error instead. So is one with an empty axis, for a bound of ±1.
    """
    high = dim + low
    if isinstance(given, int) and abs(given) >= MAX_ELEMENTS:
        return high if given > 0 else low
    is_forward = is_never_negative(given)
    if not is_forward and not is_never_negative(0 - given):
        return canonical(
            tirx.max(tirx.min(tirx.if_then_else(given < 0, given + dim, given), high), low)
        )
    position = canonical(given if is_forward else given + dim)
    if isinstance(given, int) and (isinstance(dim, int) or abs(given) > 1):
        return canonical(tirx.min(position, high) if is_forward else tirx.max(position, low))
    node.graph.require(*((position, high) if is_forward else (low, position)))
    if not isinstance(given, int) and not is_forward:
        node.graph.require(given, -1)  # At zero it would count from the front.
    return position


@lowers("Slice")
def _slice(
    node: NodeContext,
    x: Tensor,
    starts: Listed,
    ends: Listed,
    axes: Listed = None,
    steps: Listed = None,
) -> Tensor:
    firsts, limits = dims_in(starts), dims_in(ends)
    chosen, strides = numbers_in(axes) or range(len(firsts)), numbers_in(steps) or [1] * len(firsts)
    for start, end, own, step in zip(firsts, limits, chosen, strides, strict=True):
        dim, low = x.shape[axis := axis_of(x, own)], -(step < 0)
        first, limit = _bound(node, start, dim, low), _bound(node, end, dim, low)
        first = first if step > 0 else canonical(tirx.max(first, 0))
        step = max(min(step, MAX_ELEMENTS // 2), -MAX_ELEMENTS // 2)
        x = movement.sliced(
            x, axis, first, _length(limit - first if step > 0 else first - limit, abs(step)), step
        )
    return x


@lowers("Split")
def _split(
    node: NodeContext, x: Tensor, split: Listed = None, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    dim, count = x.shape[axis := axis_of(x, axis)], node.outputs
    even = canonical((dim + count - 1) // count)
    lengths = dims_in(split) or [*[even] * (count - 1), canonical(dim - even * (count - 1))]
    node.graph.same(dim, canonical(sum(lengths)))
    return movement.split(x, axis, lengths)


@lowers("Pad")
def _pad(
    node: NodeContext,
    x: Tensor,
    pads: Listed,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    mode: str = "constant",
) -> Tensor:
    widths, rank = dims_in(pads), len(x.shape)
    chosen = [axis_of(x, axis) for axis in numbers_in(axes)] or range(rank)
    halves = (
        dict(zip(chosen, half, strict=True))
        for half in (widths[: len(chosen)], widths[len(chosen) :])
    )
    before, after = ([half.get(n, 0) for n in range(rank)] for half in halves)
    if mode == "constant":
        return movement.pad(x, before, after, value or 0)
    if not all(map(is_never_negative, (*before, *after))):
        raise UnsupportedError(f"it both crops and pads in the mode {mode}")
    return movement.extend(x, before, after, mode)


@lowers("Trilu")
def _triangle(node: NodeContext, x: Tensor, k: Tensor | None = None, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else k[[0] * len(k.shape)]
    return movement.triangle(x, diagonal, bool(upper))


@lowers("Gather")
def _gather(node: NodeContext, x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    dim = x.shape[axis := axis_of(x, axis)]
    if all(map(is_one, positions.shape)):
        known = ir.constant_int(simplified(positions[[0] * len(positions.shape)]))
        if known is not None and abs(known) < MAX_ELEMENTS:
            node.graph.require(max(known + 1, -known), dim)
            row = movement.select(x, axis, known + dim if known < 0 else known)
            return reshape(row, replaced(x.shape, axis, *positions.shape))
    return movement.take(x, axis, movement.from_the_end(positions, dim))


@lowers("GatherElements")
def _gather_elements(node: NodeContext, x: Tensor, positions: Tensor, axis: int = 0) -> Tensor:
    return movement.take_along(x, axis_of(x, axis), movement.from_the_end(positions, x.shape[axis]))


def _coordinates(x: Tensor, positions: Tensor, first: int) -> list[Tensor]:
    """Returns the indices for each axis of ``x`` from ``first`` on, which the last axis holds."""
    columns = (
        movement.select(positions, len(positions.shape) - 1, n) for n in range(positions.shape[-1])
    )
    return [movement.from_the_end(column, x.shape[first + n]) for n, column in enumerate(columns)]


@lowers("GatherND")
def _gather_slices(node: NodeContext, x: Tensor, positions: Tensor, batch_dims: int = 0) -> Tensor:
    columns, lead = _coordinates(x, positions, batch_dims), len(positions.shape) - 1
    shape = [*positions.shape[:-1], *x.shape[batch_dims + len(columns) :]]
    return movement.gather(
        x, shape, lambda at: [*at[:batch_dims], *(own[at[:lead]] for own in columns), *at[lead:]]
    )


@lowers("ScatterND")
def _scatter_slices(
    node: NodeContext, x: Tensor, positions: Tensor, updates: Tensor, reduction: str = "none"
) -> Tensor:
    columns, lead = _coordinates(x, positions, 0), len(positions.shape) - 1

    def target(at: Index) -> Index:
        return [*(own[at[:lead]] for own in columns), *at[lead:]]

    return movement.scatter(x, updates, target, _COMBINED_BY[reduction])


@lowers("Scatter ScatterElements")
def _scatter_elements(
    node: NodeContext,
    x: Tensor,
    positions: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    axis, counted = axis_of(x, axis), movement.from_the_end(positions, x.shape[axis])
    return movement.scatter(
        x, updates, lambda at: replaced(at, axis, counted[at]), _COMBINED_BY[reduction]
    )


@lowers("OneHot")
def _one_hot(
    node: NodeContext, positions: Tensor, depth: Tensor, values: Tensor, axis: int = -1
) -> Tensor:
    (count,), axis = dims_in(depth), axis_of(positions, axis, 1)
    counted = _unsqueeze(node, movement.from_the_end(positions, count), [axis])
    is_hot = counted.apply(
        "eq", movement.along(movement.positions(node.graph, count), axis, len(counted.shape))
    )
    return node.graph.apply("where", is_hot, *(movement.select(values, 0, n) for n in (1, 0)))


@lowers("DepthToSpace")
def _depth_to_space(node: NodeContext, x: Tensor, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), n = x.shape, blocksize
    parts, order = (
        ([n, n, channels // n**2], (0, 3, 4, 1, 5, 2))
        if mode == "DCR"
        else ([channels // n**2, n, n], (0, 1, 4, 2, 5, 3))
    )
    blocks = movement.permute(reshape(x, [batch, *parts, height, width]), order)
    return reshape(blocks, [batch, channels // n**2, height * n, width * n])
