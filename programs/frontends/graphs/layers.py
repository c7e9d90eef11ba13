"""Operators that reduce, in the plain forms whose structure the spaces know.

TOPI's are not used, since they start maxima at a finite number, take variances as differences of
squares, and flatten indices in ways that no pass could undo for symbolic sizes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from ... import ir
from ...analysis.reductions import identity_of
from ...ir import Expr, Stmt
from . import scalars
from .dimensions import Dim, UnsupportedError, canonical, exact_quotient, is_equal, is_one
from .graph import GraphTensor, Index, Operand
from .movement import (
    along,
    axis_of,
    flip,
    pad,
    positions,
    replaced,
    reshape,
    select,
    transpose,
    triangle,
    view,
)

_NAMES = {tirx.Add: "sum", tirx.Mul: "product", tirx.Max: "max", tirx.Min: "min"}


def reduction(x: GraphTensor, axes: Sequence[int], operator: type[Expr] = tirx.Add) -> GraphTensor:
    """The axes stay, with length 1. A 16-bit float gives a float32."""
    axes, dtype = sorted({axis_of(x, axis) for axis in axes if x.shape}), scalars.wide_type(x.dtype)

    def term(at: Index, own: Index) -> Expr:
        moving = dict(zip(axes, own, strict=True))
        return scalars.cast(x[[moving.get(n, index) for n, index in enumerate(at)]], dtype)

    shape = [1 if n in axes else dim for n, dim in enumerate(x.shape)]
    return x.graph.reduce(_NAMES[operator], shape, [x.shape[n] for n in axes], operator, term)


def count_of(x: GraphTensor, axes: Sequence[int]) -> Dim:
    return math.prod(x.shape[axis] for axis in axes if x.shape)


def mean(x: GraphTensor, axes: Sequence[int]) -> GraphTensor:
    return reduction(x, axes) / count_of(x, axes)


def position_of_extreme(
    x: GraphTensor, axis: int, operator: type[Expr], last: bool = False
) -> GraphTensor:
    """An argmax or an argmin, for which NaN is the extreme. The axis stays."""
    best, length = reduction(x, [axis], operator), count_of(x, [axis])
    is_best = x.widened().apply("eq", best).apply("bitwise_or", x.apply("isnan"))
    own = along(positions(x.graph, length), axis_of(x, axis), len(x.shape))
    found = x.graph.apply("where", is_best, own, -1 if last else length)
    return reduction(found, [axis], tirx.Max if last else tirx.Min)


def scan(x: GraphTensor, axis: int, combine: str) -> GraphTensor:
    """Returns the running results of a scalar function along an axis."""
    result, axis = x.graph.tensor_in(x.graph.copied("scan", x.widened())), axis_of(x, axis)

    def update(at: Index) -> Stmt:
        own = result[replaced(at, axis, at[axis] + 1)]
        return tirx.BufferStore(
            result.buffer, scalars.FUNCTIONS[combine](result[at], own), own.indices
        )

    if x.shape and not is_equal(x.shape[axis], 0):
        x.graph.add_loops(replaced(x.shape, axis, x.shape[axis] - 1), update)
    return result


def softmax_parts(x: GraphTensor, axis: int) -> tuple[GraphTensor, GraphTensor]:
    """Returns the softmax, and the maxima of the rows."""
    top = reduction(x := x.widened(), [axis], tirx.Max)
    powers = (x - top).apply("exp")
    return powers / reduction(powers, [axis]), top


def log_softmax(x: GraphTensor, axis: int) -> GraphTensor:
    """The largest term's 1 stays out of the sum, or it would swallow a tiny loss."""
    shifted = x.widened() - reduction(x, [axis], tirx.Max)
    is_largest = shifted.apply("eq", 0)
    others = reduction(x.graph.apply("where", is_largest, 0, shifted.apply("exp")), [axis])
    ties = reduction(is_largest.astype(shifted.dtype), [axis]) - 1
    return shifted - (others + ties).apply("log1p")


def zero_where_all_masked(result: GraphTensor, top: GraphTensor) -> GraphTensor:
    return result.graph.apply("where", top.apply("eq", -math.inf), 0, result)


def scale_and_shift(
    x: GraphTensor, scale: GraphTensor | None, shift: GraphTensor | None
) -> GraphTensor:
    x = x if scale is None else x * scale.astype(x.dtype)
    return x if shift is None else x + shift.astype(x.dtype)


def normalize(
    x: GraphTensor, axes: Sequence[int], epsilon: float
) -> tuple[GraphTensor, GraphTensor, GraphTensor]:
    """Returns the standardized values, their mean, and the inverse of their deviation."""
    centre = mean(x, axes)
    centred = x.widened() - centre
    inverse = (mean(centred * centred, axes) + epsilon).apply("rsqrt")
    # Subtracting again saves storing a whole tensor.
    return (x.widened() - centre) * inverse, centre, inverse


def batch_norm(
    x: GraphTensor,
    weight: GraphTensor | None,
    bias: GraphTensor | None,
    centre: GraphTensor,
    variance: GraphTensor,
    epsilon: float,
) -> GraphTensor:
    """Its four parameters become one scale and one shift, which are prepared once if constant."""
    x = x.widened()
    scale = scale_and_shift((variance.astype(x.dtype) + epsilon).apply("rsqrt"), weight, None)
    shift = scale_and_shift(centre.astype(x.dtype).apply("neg"), scale, bias)
    return x * along(scale, 1, len(x.shape)) + along(shift, 1, len(x.shape))


def _product(a: Expr, b: Expr, dtype: str) -> Expr:
    return tirx.Mul(scalars.cast(a, dtype), scalars.cast(b, dtype))


def matmul(a: GraphTensor, b: GraphTensor, dtype: str | None = None) -> GraphTensor:
    """As in NumPy. The sum has ``dtype``, by default the one in which ``a`` is computed."""
    if len(a.shape) == 1:
        result = matmul(reshape(a, [1, *a.shape]), b, dtype)
        return select(result, len(result.shape) - min(len(b.shape), 2), 0)
    if len(b.shape) == 1:
        result = matmul(a, reshape(b, [*b.shape, 1]), dtype)
        return select(result, len(result.shape) - 1, 0)
    graph, summed = a.graph, dtype or scalars.wide_type(a.dtype)

    def term(at: Index, k: Index) -> Expr:
        *batch, i, j = at
        return _product(a.broadcast_at([*batch, i, *k]), b.broadcast_at([*batch, *k, j]), summed)

    shape = [*graph.broadcast([a.shape[:-2], b.shape[:-2]]), a.shape[-2], b.shape[-1]]
    return graph.reduce("matmul", shape, [graph.same(a.shape[-1], b.shape[-2])], tirx.Add, term)


def _repeated_heads(x: GraphTensor, heads: Dim) -> GraphTensor:
    if is_one(x.shape[-3]) or is_equal(x.shape[-3], heads):
        return x
    axis, sharing = len(x.shape) - 3, canonical(heads // x.shape[-3])
    return view(
        x, replaced(x.shape, axis, heads), lambda at: replaced(at, axis, at[axis] // sharing)
    )


def attention(
    q: GraphTensor,
    k: GraphTensor,
    v: GraphTensor,
    mask: GraphTensor | None,
    is_causal: bool,
    scale: Operand,
) -> GraphTensor:
    """Several query heads may share a key's. A row that a mask hides whole gives zeros."""
    scores = matmul(q, transpose(_repeated_heads(k, q.shape[-3]))) * scale
    if mask is not None:
        scores = scores + mask.astype(scores.dtype)
    if is_causal:
        scores = triangle(scores, 0, is_upper=False, value=-math.inf)
    weights, top = softmax_parts(scores, -1)
    result = matmul(weights, _repeated_heads(v, q.shape[-3]))
    return result if mask is None else zero_where_all_masked(result, top)


@dataclass(frozen=True)
class SlidingWindow:
    """A window over the last axes of a tensor, with a value for each of them in each field."""

    taps: Sequence[Dim]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Dim]
    after: Sequence[Dim]

    @property
    def spans(self) -> list[Dim]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True)]

    def counts(self, shape: Sequence[Dim]) -> list[Dim]:
        """Returns how many positions it takes along each of its axes."""
        axes = zip(
            shape[-len(self.taps) :], self.before, self.after, self.spans, self.strides, strict=True
        )
        return [canonical((n + low + high - span) // step + 1) for n, low, high, span, step in axes]

    def source(self, at: Index, tap: Index) -> list[Dim]:
        axes = zip(at[-len(tap) :], self.strides, tap, self.dilations, strict=True)
        return [position * stride + own * gap for position, stride, own, gap in axes]

    def rounded_up(self, shape: Sequence[Dim]) -> "SlidingWindow":
        """Adds the padding for a last, partial window, if that starts inside the data."""
        after = []
        for n, low, high, span, step in zip(
            shape[-len(self.taps) :], self.before, self.after, self.spans, self.strides, strict=True
        ):
            last = tirx.min((n + low + high - span + step - 1) // step, (n + low - 1) // step)
            after.append(canonical(tirx.max(last * step + span - n - low, high)))
        return replace(self, after=after)


def convolution(
    x: GraphTensor, w: GraphTensor, window: SlidingWindow, groups: int, dtype: str | None = None
) -> GraphTensor:
    """``x`` is [batch, channels, ...], and ``w`` is [features, a group's channels, ...]."""
    padded, (features, channels) = pad(x, window.before, window.after), w.shape[:2]
    x.graph.same(x.shape[1], canonical(channels * groups))
    if (per_group := exact_quotient(features, groups)) is None:
        raise UnsupportedError(f"its {features} features are not in {groups} equal groups")

    def term(at: Index, k: Index) -> Expr:
        channel = k[0] if groups == 1 else at[1] // per_group * channels + k[0]
        pixel = padded[[at[0], channel, *window.source(at, k[1:])]]
        return _product(pixel, w[[at[1], *k]], dtype or scalars.wide_type(x.dtype))

    shape = [x.shape[0], features, *window.counts(x.shape)]
    return x.graph.reduce("conv", shape, w.shape[1:], tirx.Add, term)


def transposed_convolution(
    x: GraphTensor, w: GraphTensor, window: SlidingWindow, groups: int
) -> GraphTensor:
    """``w`` is [channels, a group's features, ...]. The window's padding is cut off the result."""
    (channels, features), rank = w.shape[:2], len(window.taps)
    before, after = (
        [n - 1 - cut for n, cut in zip(window.spans, own, strict=True)]
        for own in (window.before, window.after)
    )
    grouped = reshape(flip(w, range(2, 2 + rank)), [groups, -1, features, *window.taps])
    filters = reshape(
        transpose(grouped, 1, 2), [groups * features, channels // groups, *window.taps]
    )
    plain = SlidingWindow(window.taps, [1] * rank, window.dilations, [0] * rank, [0] * rank)
    return convolution(pad(x, before, after, 0, window.strides), filters, plain, groups)


def pool(x: GraphTensor, window: SlidingWindow, operator: type[Expr]) -> GraphTensor:
    x, lead = x.widened() if operator is tirx.Add else x, len(x.shape) - len(window.taps)
    nothing = x.graph.full((), identity_of(operator, scalars.wide_type(x.dtype)), x.dtype)
    padded = pad(x, window.before, window.after, nothing)

    def term(at: Index, tap: Index) -> Expr:
        return padded[[*at[:lead], *window.source(at, tap)]]

    return x.graph.reduce(
        "pool", [*x.shape[:lead], *window.counts(x.shape)], window.taps, operator, term
    )


def average_pool(
    x: GraphTensor, window: SlidingWindow, rounds_up: bool, counts_padding: bool
) -> GraphTensor:
    wider = window.rounded_up(x.shape) if rounds_up else window
    sums = pool(x, wider, tirx.Add)
    counted, rest = x.graph.full(x.shape[-len(window.taps) :], 1, sums.dtype), wider
    if counts_padding:
        counted = x.graph.full(pad(counted, window.before, window.after).shape, 1, sums.dtype)
        beyond = [a - b for a, b in zip(wider.after, window.after, strict=True)]
        rest = replace(wider, before=[0] * len(beyond), after=beyond)
    if all(ir.constant_int(canonical(n)) == 0 for n in (*rest.before, *rest.after)):
        return sums / math.prod(window.taps)
    return sums / pool(counted, rest, tirx.Add)
