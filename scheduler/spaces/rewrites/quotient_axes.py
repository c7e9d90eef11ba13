"""Splits each axis whose quotient or remainder a block uses, so that its indices become affine.

Before::

    for j, k in grid(N, 4096): Y[j] += (W[j, k // 2] >> k % 2 * 4 & 15) * S[j, k // 32]

After::

    for j, g, b, h in grid(N, 128, 16, 2): Y[j] += (W[j, g * 16 + b] >> h * 4 & 15) * S[j, g]
"""

import math
from collections.abc import Sequence

from tvm import tirx

from tilewright.primitives.core.cursor import Cursor
from tilewright.primitives.schedule import Schedule
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, reads_data
from tilewright.programs.ir import Expr
from tilewright.programs.size_ranges.extents import nominal_extent

from ..nests import perfectly_nested_blocks, try_steps
from ..structures import Alternatives

_MAX_UNROLLED_DIVISOR = 4
"""The quotient of a sum is affine only once the remainder's loop is unrolled, so that is short."""


def _divisor(expr: Expr) -> int:
    """Returns the constant by which a node divides or takes a remainder, or else 0."""
    number = ir.constant_int(expr.b) or 0
    if isinstance(expr, tirx.RShift):
        return 1 << number if 0 < number < 31 else 0
    if isinstance(expr, tirx.BitwiseAnd):
        return number + 1 if number & (number + 1) == 0 else 0
    return number


def _digit_weights(cursor: Cursor) -> list[list[int]]:
    """Returns for each axis the weights of its digits, from the highest down to 1."""
    axes = cursor.block.iter_vars
    periods: dict[object, set[int]] = {axis.var: set() for axis in axes}
    for node in ir.collect(cursor.block.body, (*ir.DIVISIONS, tirx.RShift, tirx.BitwiseAnd)):
        if (divisor := _divisor(node)) > 1 and not reads_data(node):
            form = Ranges().linear(node.a)
            is_plain = len(form.terms) == 1 and form.offset % divisor == 0
            for term, coefficient in form.terms.items():
                if term in periods and (is_plain or divisor <= _MAX_UNROLLED_DIVISOR):
                    periods[term].add(divisor // math.gcd(divisor, coefficient))
            # The remainder of a quotient, as in `k // 2 % 16`, repeats at the divisors' product.
            inner = node.a
            if isinstance(inner, tirx.FloorDiv) and inner.a in periods and _divisor(inner) > 1:
                periods[inner.a].add(divisor * _divisor(inner))
    weights = []
    for axis in axes:
        chain = [nominal_extent(axis.dom.extent) or 1]
        for period in sorted(periods[axis.var] - {1}, reverse=True):
            chain += [period] * (period < chain[-1] and chain[-1] % period == 0)
        weights.append([*chain[1:], 1])
    return weights


def _split_into_digits(sch: Schedule, block: str, weights: Sequence[Sequence[int]]) -> None:
    def digits(*axes: Expr) -> list[Expr]:
        return [
            (axis % own[n - 1] if n else axis) // weight
            for axis, own in zip(axes, weights, strict=True)
            for n, weight in enumerate(own)
        ]

    sch.transform_block_layout(block, digits)


def split_quotient_axes(sch: Schedule) -> Alternatives:
    split = sch
    for cursor in perfectly_nested_blocks(sch):
        weights = _digit_weights(cursor)
        if any(len(own) > 1 for own in weights):
            split = try_steps(split, _split_into_digits, cursor.name, weights) or split
    yield "", split
    # Splitting may leave no long contiguous axis, which costs more than a few gathers.
    yield "whole axes", sch
