"""The loops whose lengths are fixed for one call, and the numbers that stand for those lengths."""

import math
from collections.abc import Iterable, Mapping

from tvm import tirx

from .. import ir
from ..analysis.declarations import params_of
from ..analysis.linear import Ranges, reads_data
from ..analysis.size_expressions import as_size
from ..analysis.statements import integer_scalars, size_variables
from ..ir import Buffer, Expr, Func, Loop, Var
from ..sizes import Size

NOMINAL_SIZE = 4096
"""Stands for every symbolic size while a space is derived, so its knobs serve any range."""
_LEAST_NOMINAL_EXTENT = 256


def length_scalars(func: Func) -> list[Var]:
    """Returns the scalar arguments that only set how long some loops are, as a cache's length does.

    They are in no argument's shape, but are scheduled and tuned like sizes.
    """
    sizes = set(size_variables(func))
    scalars = [var for var in integer_scalars(func) if var not in sizes]
    if not scalars:
        return []
    loops = ir.collect(func.body, tirx.For)
    extents = [loop.extent for loop in loops if ir.uses(loop.extent, scalars)]
    odd = ir.variables([x for x in extents if reads_data(x) or not _is_quasi_affine(x)])
    return [var for var in scalars if ir.uses(extents, {var}) and var not in odd]


def _is_quasi_affine(expr: Expr) -> bool:
    if isinstance(expr, (tirx.Mul, *ir.DIVISIONS)):
        factors = ir.operands(expr)[not isinstance(expr, tirx.Mul) :]
        if all(Ranges().linear(factor).terms for factor in factors):
            return False
    return as_size(expr) is not None and all(map(_is_quasi_affine, ir.operands(expr)))


def open_sizes(func: Func) -> list[Var]:
    """Returns all that ``sizes=`` may name: the symbolic sizes, and then the lengths."""
    return [*size_variables(func), *length_scalars(func)]


def is_fixed_in_a_call(extent: Expr, func: Func) -> bool:
    """Whether an extent is a positive number, or follows from the sizes and the scalars."""
    if (number := ir.constant_int(extent)) is not None:
        return number > 0
    params = params_of(func)
    return ir.variables(extent) <= {*params.sizes, *params.scalars} and as_size(extent) is not None


def value_at(size: int | Size, sizes: Mapping[str, int]) -> int:
    """Returns an extent at some sizes, but at least 1. A size that is missing counts as 1."""
    if isinstance(size, int):
        return max(size, 1)
    return max(size.evaluate(dict.fromkeys(size.variables, 1) | dict(sizes)) or 1, 1)


def shape_at(buffer: Buffer, sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Returns a buffer's shape in a call. A size that is missing counts as 1."""
    exact = (as_size(size) or 0 for size in buffer.shape)
    known = (x if isinstance(x, int) else x.evaluate(sizes) for x in exact)
    return tuple(1 if size is None else max(size, 0) for size in known)


def nominal_value(size: int | Size) -> int:
    """Returns a constant as it is. A symbolic extent is taken to be longer than any tile."""
    if isinstance(size, int):
        return size
    sizes = dict.fromkeys(size.variables, NOMINAL_SIZE)
    return min(max(value_at(size, sizes), _LEAST_NOMINAL_EXTENT), NOMINAL_SIZE**2 * 64)


def nominal_extent(extent: Expr) -> int:
    """Like ``nominal_value``. An extent that depends on data counts as 1."""
    size = as_size(extent)
    return 1 if size is None else nominal_value(size)


def nominal_trip_count(loops: Iterable[Loop]) -> int:
    """Returns the product of the loops' extents. One that varies with another counts as 1."""
    loops = list(loops)
    own = {loop.loop_var for loop in loops}
    return math.prod(nominal_extent(o.extent) or 1 for o in loops if not ir.uses(o.extent, own))
