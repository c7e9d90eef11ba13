"""Makes the indices behind a reshape affine, by splitting the axes that they divide.

    for p, k in grid(b * n, 384):                 for i, j, h, d in grid(b, n, 12, 32):
        X[p // n, k // 32, p % n, k % 32]    ->       X[i, h, j, d]

TVM's simplifier would do for constant divisors, but not for symbolic ones such as ``n``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from ... import ir
from ...analysis.size_expressions import as_size
from ...ir import Expr, Var
from .dimensions import Dim, canonical, exact_quotient, is_equal, is_never_negative, is_one

Axis: TypeAlias = tuple[Var, Dim]
"""A variable that counts from zero, and its extent."""


@dataclass(frozen=True)
class AxisSplit:
    axis: Var
    outer: Dim
    inner: Dim


def _coefficients(index: Expr, axes: Sequence[Axis]) -> tuple[Dim, list[Dim]] | None:
    """Returns an index's offset and its stride along each axis, if it is linear in those."""
    origin = {var: 0 for var, _ in axes}
    offset = ir.substitute(index, origin)
    strides = [canonical(ir.substitute(index, origin | {var: 1}) - offset) for var, _ in axes]
    linear = sum((var * stride for (var, _), stride in zip(axes, strides, strict=True)), offset)
    return (canonical(offset), strides) if is_equal(linear, index) else None


def _divided(index: Expr, divisor: Dim, axes: Sequence[Axis]) -> tuple[Dim, Dim] | AxisSplit | None:
    """Returns an affine quotient and remainder, or else a split that leads to them."""
    axes = [axis for axis in axes if ir.uses(index, {axis[0]})]
    if (form := _coefficients(index, axes)) is None:
        return None
    offset, strides = form
    if isinstance(offset, int) and isinstance(divisor, int):
        quotient, remainder = divmod(offset, divisor)
    elif (whole := exact_quotient(offset, divisor)) is not None:
        quotient, remainder = whole, 0
    else:
        quotient, remainder = 0, offset
    largest, is_aligned = remainder, is_equal(remainder, 0)
    if not is_never_negative(remainder):
        return None
    for (var, extent), stride in zip(axes, strides, strict=True):
        if (whole := exact_quotient(stride, divisor)) is not None:
            quotient = var * whole + quotient
            continue
        if not is_never_negative(stride):
            return None
        inner = exact_quotient(divisor, stride)
        outer = None if inner is None else exact_quotient(extent, inner)
        if outer is not None and not is_one(outer) and is_aligned:
            return AxisSplit(var, outer, inner)
        remainder, largest = var * stride + remainder, largest + (extent - 1) * stride
    return (quotient, remainder) if is_never_negative(divisor - 1 - largest) else None


def without_divisions(tree: ir.Tree, axes: Sequence[Axis]) -> tuple[ir.Tree, list[AxisSplit]]:
    """Removes the divisions of indices that it can, and lists the splits that would remove more."""
    splits, variables = list[AxisSplit](), {var for var, _ in axes}

    def rule(node: Expr) -> Expr:
        is_index = ir.dtype_of(node) == "int32" and as_size(node) is not None
        if not is_index or not ir.uses(node.a, variables) or ir.uses(node.b, variables):
            return node
        divisor = canonical(node.b)
        found = (
            None if isinstance(divisor, int) and divisor < 1 else _divided(node.a, divisor, axes)
        )
        if isinstance(found, AxisSplit):
            splits.append(found)
        elif found is not None:
            return ir.cast(found[type(node) is tirx.FloorMod], "int32")
        return node

    return ir.rewrite(tree, (tirx.FloorDiv, tirx.FloorMod), rule), splits


def flat_index(digits: Sequence[Dim], extents: Sequence[Dim]) -> Dim:
    flat: Dim = 0
    for digit, extent in zip(digits, extents, strict=True):
        flat = flat * extent + digit
    return flat


def digits_of(flat: Dim, extents: Sequence[Dim]) -> list[Dim]:
    """The inverse of ``flat_index``."""
    digits: list[Dim] = []
    for extent in extents[:0:-1]:
        flat, digits = flat // extent, [flat % extent, *digits]
    return [flat, *digits] if extents else []
