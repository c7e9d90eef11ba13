"""The way back from isl: an integer set's constraints as index expressions."""

from collections.abc import Sequence
from functools import reduce

import islpy as isl
import tvm_ffi
from tvm import tirx

from .. import ir
from ..ir import Expr
from .integer_sets import IN, SET, Points
from .linear import Linear, Ranges, less_than_zero

PARAM, DIV = isl.dim_type.param, isl.dim_type.div


def _form_of(aff: isl.Aff, dims: Sequence[Linear]) -> Linear:
    """Returns the floor of an affine function, in which each dimension has a given form."""
    denominator = aff.get_denominator_val()
    aff = aff.scale_val(denominator)
    form = Linear({}, aff.get_constant_val().to_python())
    for n in range(aff.dim(IN)):
        form += dims[n] * aff.get_coefficient_val(IN, n).to_python()
    for n in range(aff.dim(DIV)):
        if factor := aff.get_coefficient_val(DIV, n).to_python():
            form += _form_of(aff.get_div(n), dims) * factor
    return quotient(form, denominator.to_python())


def quotient(form: Linear, divisor: int) -> Linear:
    """Returns the floor of a form over a positive number."""
    if divisor == 1 or not form.terms:
        return form if form.terms else Linear({}, form.offset // divisor)
    whole = Linear({t: c // divisor for t, c in form.terms.items() if c % divisor == 0})
    rest = form - whole * divisor
    if not rest.terms:
        return whole + rest.offset // divisor
    dividend = rest.expr()
    term = tirx.FloorDiv(dividend, ir.cast(divisor, ir.dtype_of(dividend)))
    return whole + Linear({tvm_ffi.StructuralKey(term): 1})


def inequalities(points: isl.BasicSet, dims: Sequence[Expr]) -> list[Linear]:
    """Returns forms that are all at least zero just in a set with no parameters."""
    ranges, found = Ranges(), []
    forms = list(map(ranges.linear, dims))
    for constraint in points.get_constraints():
        form = _form_of(constraint.get_aff(), forms)
        found += [form, form * -1] if constraint.is_equality() else [form]
    return [form for form in found if form.terms or form.offset < 0]


def is_at_least_zero(form: Linear) -> Expr:
    return less_than_zero(form * -1 - 1)


def without_parameters(points: Points) -> Points:
    """Returns the points that are in a set for some sizes and scalars."""
    return points.project_out(PARAM, 0, points.dim(PARAM))


def condition_of(points: Points, dims: Sequence[Expr]) -> Expr:
    """Returns the condition that a point is in a set, for some sizes and scalars."""
    assert len(dims) == points.dim(SET)
    pieces = without_parameters(points).compute_divs().coalesce().get_basic_sets()
    tests = (ir.all_of(map(is_at_least_zero, inequalities(piece, dims))) for piece in pieces)
    return reduce(tirx.Or, tests, tirx.const(False, "bool"))


def hull_of(points: isl.Set) -> isl.BasicSet:
    """Quotients would make a tighter bound, at the price of guards that cost more than it saves."""
    return without_parameters(points).detect_equalities().remove_divs().coalesce().simple_hull()
