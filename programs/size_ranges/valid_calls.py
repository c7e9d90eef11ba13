"""The conditions on a program's sizes under which none of its accesses leaves its buffer."""

from collections.abc import Mapping
from functools import lru_cache

import islpy as isl

from .. import ir
from ..analysis.dataflow import Dataflow
from ..analysis.integer_sets import SET, TooComplexError, bounded_effort, isl_name
from ..analysis.set_expressions import PARAM, inequalities, is_at_least_zero
from ..analysis.size_expressions import as_size
from ..encodings import buffers_of
from ..ir import Expr, Func
from .extents import open_sizes


@lru_cache(maxsize=64)
def size_constraints(func: Func) -> list[Expr]:
    """Returns conditions that all valid calls with positive sizes meet, such as ``n <= capacity``.

    They need not suffice, so whatever they do not settle is still checked in the call.
    """
    variables = {isl_name("P", var.name): var for var in open_sizes(func)}
    if not variables:
        return []
    try:
        with bounded_effort():
            dataflow = Dataflow(func)
            positive = " and ".join(f"{name} >= 1" for name in variables)
            known = isl.Set(f"[{', '.join(variables)}] -> {{ : {positive} }}")
            valid = dataflow.valid_calls.intersect(known)
            for n, name in reversed(list(enumerate(valid.get_var_names(PARAM)))):
                valid = valid if name in variables else valid.project_out(PARAM, n, 1)
            if valid.is_empty():
                return []
            hull = isl.Set.from_basic_set(valid.remove_divs().simple_hull()).gist(known)
            dims = [variables[name] for name in hull.get_var_names(PARAM)]
            pieces = hull.from_params().move_dims(SET, 0, PARAM, 0, len(dims)).get_basic_sets()
    except TooComplexError:
        return []
    return [is_at_least_zero(form) for piece in pieces for form in inequalities(piece, dims)]


def may_be_valid(func: Func, sizes: Mapping[str, int]) -> bool:
    """Whether a call with some sizes meets ``size_constraints``, and has no negative shape."""
    shapes = [buffer.shape for buffer in buffers_of(func)]
    tests = [
        *size_constraints(func),
        *(x >= 0 for shape in shapes for x in shape if ir.variables(x)),
    ]
    values = (as_size(test) for test in tests)
    return all(
        x != 0 if x is None or isinstance(x, int) else x.evaluate(sizes) != 0 for x in values
    )
