"""The conditions on a program's sizes under which none of its accesses leaves its buffer."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import islpy as isl

from .. import ir
from ..analysis.dataflow import Dataflow
from ..analysis.integer_sets import SET, TooComplexError, bounded_effort, isl_name
from ..analysis.set_expressions import PARAM, inequalities, is_at_least_zero
from ..analysis.size_expressions import as_size
from ..encodings import buffers_of
from ..ir import Expr, Func
from ..limits import MAX_ELEMENTS
from ..sizes import Size
from .extents import open_sizes, shape_at
from .values import Point

_MODEST_ELEMENTS = 8 << 20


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


def _most_elements(func: Func, sizes: Mapping[str, int]) -> int:
    symbolic = (buffer for buffer in buffers_of(func) if ir.variables(buffer.shape))
    return max((math.prod(shape_at(buffer, sizes)) for buffer in symbolic), default=0)


def may_be_valid(func: Func, sizes: Mapping[str, int]) -> bool:
    """Whether some sizes meet ``size_constraints``, and give every buffer a shape it may have."""
    extents = (x for buffer in buffers_of(func) for x in buffer.shape if ir.variables(x))
    tests = map(as_size, [*size_constraints(func), *(x >= 0 for x in extents)])
    values = (x.evaluate(sizes) if isinstance(x, Size) else x for x in tests)
    return 0 not in values and _most_elements(func, sizes) <= MAX_ELEMENTS


def modest_points(func: Func, points: Sequence[tuple[Point, float]]) -> list[tuple[Point, float]]:
    """Returns those at which the program is quick to run and to check, or else the first."""
    small = [pair for pair in points if _most_elements(func, pair[0]) <= _MODEST_ELEMENTS]
    return small or list(points[:1])
