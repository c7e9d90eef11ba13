"""Operators that only move elements. Views cost nothing: their readers index the source."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, product

from tvm import tirx

from ... import ir
from ...ir import Expr, Stmt
from . import scalars
from .dimensions import Dim, UnsupportedError, canonical, exact_quotient, is_empty, is_equal, is_one
from .graph import MAX_KNOWN_ELEMENTS, GraphTensor, Index, TensorGraph
from .indexing import digits_of, flat_index


def axis_of(x: GraphTensor, axis: int, added: int = 0) -> int:
    """Returns an axis counted from the front. A scalar has axis 0, as in PyTorch."""
    rank = max(len(x.shape) + added, 1)
    if not -rank <= axis < rank:
        raise UnsupportedError(f"its operand of rank {len(x.shape)} has no axis {axis}")
    return axis % rank


def replaced(values: Sequence[Dim], axis: int, *new: Dim) -> list[Dim]:
    return [*values[:axis], *new, *values[axis + 1 :]]


def view(x: GraphTensor, shape: Sequence[Dim], source: Callable[[Index], Index]) -> GraphTensor:
    return GraphTensor(x.graph, tuple(map(canonical, shape)), x.dtype, lambda at: x[source(at)])


def permute(x: GraphTensor, order: Sequence[int]) -> GraphTensor:
    order = [axis_of(x, axis) for axis in order]
    if order == list(range(len(x.shape))):
        return x
    places = [order.index(axis) for axis in range(len(x.shape))]
    return view(x, [x.shape[axis] for axis in order], lambda at: [at[n] for n in places])


def transpose(x: GraphTensor, first: int = -2, second: int = -1) -> GraphTensor:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return permute(x, [swap.get(axis, axis) for axis in range(len(x.shape))])


def broadcast_to(x: GraphTensor, shape: Sequence[Dim]) -> GraphTensor:
    if len(shape) == len(x.shape) and all(map(is_equal, shape, x.shape)):
        return x
    return GraphTensor(x.graph, tuple(shape), x.dtype, x.broadcast_at)


def _runs(old: Sequence[Dim], new: Sequence[Dim]) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of old and new axes that hold equally many elements."""
    olds, news = ([n for n, dim in enumerate(shape) if not is_one(dim)] for shape in (old, new))
    runs = []
    while olds or news:
        ends = product(range(1, len(olds) + 1), range(1, len(news) + 1))
        counts = [
            list(accumulate((s[n] for n in own), lambda a, b: a * b))
            for s, own in ((old, olds), (new, news))
        ]
        equal = ((i, j) for i, j in ends if is_equal(counts[0][i - 1], counts[1][j - 1]))
        i, j = next(equal, (len(olds), len(news)))
        runs.append((olds[:i], news[:j]))
        olds, news = olds[i:], news[j:]
    return runs


def reshape(x: GraphTensor, shape: Sequence[Dim]) -> GraphTensor:
    """One dimension may be -1, which stands for the rest."""
    shape, count = list(map(canonical, shape)), canonical(math.prod(x.shape))
    if -1 in (numbers := list(map(ir.constant_int, shape))):
        others = math.prod(replaced(shape, numbers.index(-1)))
        rest = exact_quotient(count, others)
        shape[numbers.index(-1)] = canonical(count // others if rest is None else rest)
    x.graph.same(count, canonical(math.prod(shape)))
    if is_empty(shape):
        return x.graph.full(shape, 0, x.dtype)
    if len(shape) == len(x.shape) and all(map(is_equal, shape, x.shape)):
        return x
    runs = _runs(x.shape, shape)

    def source(at: Index) -> Index:
        index: dict[int, Dim] = {}
        for old, new in runs:
            flat = flat_index([at[n] for n in new], [shape[n] for n in new])
            index.update(zip(old, digits_of(flat, [x.shape[n] for n in old]), strict=True))
        return [index.get(n, 0) for n in range(len(x.shape))]

    return view(x, shape, source)


def along(x: GraphTensor, axis: int, rank: int) -> GraphTensor:
    """Returns a vector, or a scalar, so that it broadcasts along one axis of a tensor."""
    return reshape(x, [-1, *[1] * (rank - axis - 1)]) if x.shape else x


def sliced(x: GraphTensor, axis: int, start: Dim, length: Dim, step: Dim = 1) -> GraphTensor:
    shape = replaced(x.shape, axis, length)
    return view(x, shape, lambda at: replaced(at, axis, at[axis] * step + start))


def split(x: GraphTensor, axis: int, lengths: Sequence[Dim]) -> list[GraphTensor]:
    starts = accumulate(lengths, initial=0)
    return [sliced(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


def select(x: GraphTensor, axis: int, position: Dim) -> GraphTensor:
    return view(x, replaced(x.shape, axis), lambda at: [*at[:axis], position, *at[axis:]])


def flip(x: GraphTensor, axes: Sequence[int]) -> GraphTensor:
    for axis in (axis_of(x, axis) for axis in axes if x.shape):
        x = sliced(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


def tile(x: GraphTensor, repeats: Sequence[Dim]) -> GraphTensor:
    old = [*[1] * (len(repeats) - len(x.shape)), *x.shape]
    pairs = list(zip(repeats, old, strict=True))
    spaced = reshape(x, [dim for own in old for dim in (1, own)])
    copies = broadcast_to(spaced, [dim for pair in pairs for dim in pair])
    return reshape(copies, [count * dim for count, dim in pairs])


def positions(graph: TensorGraph, count: Dim, dtype: str = "int64") -> GraphTensor:
    return GraphTensor(graph, (count,), dtype, lambda at: scalars.constant(at[0], dtype))


def concatenate(parts: Sequence[GraphTensor], axis: int) -> GraphTensor:
    parts = [part for part in parts if not is_empty(part.shape[axis:][:1])] or parts[:1]
    first, axis = parts[0], axis_of(parts[0], axis)
    if len(parts) == 1:
        return first
    for part in parts:
        for a, b in zip(replaced(first.shape, axis), replaced(part.shape, axis), strict=True):
            first.graph.same(a, b)
    starts = list(map(canonical, accumulate((part.shape[axis] for part in parts), initial=0)))

    def among(low: int, high: int, at: Index) -> Expr:
        if (middle := (low + high) // 2) == low:
            return parts[low][replaced(at, axis, at[axis] - starts[low])]
        is_before = at[axis] < starts[middle]
        return scalars.choose(
            [is_before], lambda: among(low, middle, at), lambda: among(middle, high, at)
        )

    shape = replaced(first.shape, axis, starts[-1])
    return first.graph.compute("concat", shape, lambda at: among(0, len(parts), at))


def pad(
    x: GraphTensor,
    before: Sequence[Dim],
    after: Sequence[Dim],
    value: GraphTensor | float = 0,
    steps: Sequence[int] = (),
) -> GraphTensor:
    """Pads the last axes with a value, which also fills the gaps that ``steps`` leave."""
    lead = len(x.shape) - len(before)
    before, after = [*[0] * lead, *before], [*[0] * lead, *after]
    steps = [*[1] * (len(x.shape) - len(steps)), *steps]
    if all(is_equal(n, 0) for n in (*before, *after)) and set(steps) <= {1}:
        return x
    fill = (
        value[[0] * len(value.shape)]
        if isinstance(value, GraphTensor)
        else scalars.constant(value, x.dtype)
    )
    spans = [(dim - 1) * step + 1 for dim, step in zip(x.shape, steps, strict=True)]

    def element(at: Index) -> Expr:
        tests, index = [], []
        for n, inside in enumerate(
            position - low for position, low in zip(at, before, strict=True)
        ):
            tests += [] if is_equal(before[n], 0) else [inside >= 0]
            tests += [] if is_equal(after[n], 0) else [inside < spans[n]]
            tests.append(scalars.is_multiple(inside, steps[n]))
            index.append(inside // steps[n])
        return scalars.choose([*tests, not is_empty(x.shape)], lambda: x[index], lambda: fill)

    # A window that slides over split axes would have no affine indices.
    return x.graph.compute(
        "pad", list(map(sum, zip(before, spans, after, strict=True))), element, splits=False
    )


def _mirrored(at: Dim, dim: Dim) -> Dim:
    period = 2 * dim - 2
    return 0 if is_one(dim) else tirx.min(at % period, period - at % period)


_EDGES: dict[str, Callable[[Dim, Dim], Dim]] = {
    "edge": lambda at, dim: tirx.max(tirx.min(at, dim - 1), 0),
    "reflect": _mirrored,
    "wrap": lambda at, dim: at % dim,
}


def extend(x: GraphTensor, before: Sequence[Dim], after: Sequence[Dim], mode: str) -> GraphTensor:
    """Pads each axis with the tensor's own elements."""

    def element(at: Index) -> Expr:
        axes = zip(at, before, after, x.shape, strict=True)
        return x[
            [
                i if is_equal(a, 0) and is_equal(b, 0) else _EDGES[mode](i - a, n)
                for i, a, b, n in axes
            ]
        ]

    shape = list(map(sum, zip(before, x.shape, after, strict=True)))
    return x.graph.compute("pad", shape, element, splits=False)


def triangle(x: GraphTensor, diagonal: Dim, is_upper: bool, value: float = 0) -> GraphTensor:
    """Keeps one side of a diagonal of the last two axes, and fills the other."""

    def element(at: Index) -> Expr:
        is_kept = at[-1] >= at[-2] + diagonal if is_upper else at[-1] <= at[-2] + diagonal
        return scalars.choose([is_kept], lambda: x[at], lambda: scalars.constant(value, x.dtype))

    return x.graph.compute("mask", x.shape, element)


def integers_in(x: GraphTensor) -> list[Dim]:
    """Returns the elements of a small tensor that depends on constants and sizes alone."""
    if not all(isinstance(dim, int) for dim in x.shape) or math.prod(x.shape) > MAX_KNOWN_ELEMENTS:
        raise UnsupportedError("a list of dimensions or axes has no fixed, small length")
    return [canonical(scalars.cast(x[at], "int64")) for at in product(*map(range, x.shape))]


def from_the_end(positions: GraphTensor, dim: Dim) -> GraphTensor:
    """Returns indices in which the negative ones have been counted from the end."""
    positions = positions.astype("int64")
    return positions.graph.apply("where", positions.apply("lt", 0), positions + dim, positions)


def gather(x: GraphTensor, shape: Sequence[Dim], source: Callable[[Index], Index]) -> GraphTensor:
    """Like ``view``, but the indices may come from data, so each call checks them."""
    table = x.graph.stored(x)

    def element(at: Index) -> Expr:
        return table[[n if isinstance(n, int) else scalars.narrowed(n) for n in source(at)]]

    return x.graph.compute("gather", shape, element)


def take(x: GraphTensor, axis: int, positions: GraphTensor) -> GraphTensor:
    end = axis + len(positions.shape)
    shape = replaced(x.shape, axis, *positions.shape)
    return gather(x, shape, lambda at: [*at[:axis], positions[at[axis:end]], *at[end:]])


def take_along(x: GraphTensor, axis: int, positions: GraphTensor) -> GraphTensor:
    return gather(x, positions.shape, lambda at: replaced(at, axis, positions[at]))


def scatter(
    x: GraphTensor, values: GraphTensor, target: Callable[[Index], Index], combine: str = ""
) -> GraphTensor:
    """Returns a copy with each value stored, in order, or combined by a scalar function."""
    result = x.graph.tensor_in(x.graph.copied("scatter", x))

    def store(at: Index) -> Stmt:
        old = result[target(at)]
        new = scalars.FUNCTIONS[combine](old, values[at]) if combine else values[at]
        return tirx.BufferStore(result.buffer, new, old.indices)

    x.graph.add_loops(values.shape, store)
    return result
