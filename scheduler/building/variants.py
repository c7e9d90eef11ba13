"""A schedule with variants for several sizes: where each is checked, and joining their kernels."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tilewright.primitives.core.trace import Trace
from tilewright.programs.errors import ProgramError
from tilewright.programs.program import Program
from tilewright.programs.size_ranges.conditions import SizeCondition, UpperBounds
from tilewright.programs.size_ranges.valid_calls import may_be_valid, modest_points
from tilewright.programs.size_ranges.values import Point, median_point

from .checks import Check

_USUAL_CHECKED_SIZE, _MAX_GUESSED_SIZE = 37, 1024


def point_for(program: Program, condition: SizeCondition) -> Point:
    """Returns sizes at which to check a variant: typical ones among those that it serves."""
    if program.size_range and (own := [p for p in program.points if condition.holds(p[0])]):
        return median_point(modest_points(program.func, own))
    earlier = {name: bound + 1 for bounds in condition.earlier for name, bound in bounds.items()}
    sizes = dict.fromkeys(program.open_sizes, _USUAL_CHECKED_SIZE) | earlier | {**condition.bounds}
    # A variant is right at any size, so smaller ones do as well.
    sizes = {name: min(max(size, 1), _MAX_GUESSED_SIZE) for name, size in sizes.items()}
    return sizes if may_be_valid(program.func, sizes) else program.focus


def check_at(check: Check, program: Program) -> Check:
    """Returns a check of a program at one point. Data of the user's is kept where it fits."""
    shapes = {a.name: a.shape_given(program.focus) for a in program.arguments}
    inputs = {
        name: value
        for name, value in check.inputs.items()
        if name in program.constant_names
        or (np.shape(value) == shapes[name] and name not in program.focus)
    }
    return replace(check, program=program, inputs=inputs)


def check_of_variant(check: Check, program: Program) -> Check:
    """Like ``check_at``, but where random data does not suit the program, the user's is taken."""
    own = check_at(check, program)
    if own.inputs.keys() != check.inputs.keys():
        try:
            _ = own.reference
        except ProgramError:
            return replace(check, program=program)
    return own


def _is_covered(bounds: UpperBounds, by: UpperBounds) -> bool:
    return all(name in bounds and bounds[name] <= bound for name, bound in by.items())


def common_variants(traces: Sequence[Trace]) -> Iterator[tuple[UpperBounds, list[Trace]]]:
    """Yields the bounds within which each of several traces has one variant, with those variants.

    As in a trace, a call belongs to the first bounds that it is within.
    """
    cells: list[tuple[UpperBounds, list[Trace]]] = [({}, [])]
    for trace in traces:
        finer: list[tuple[UpperBounds, list[Trace]]] = []
        for (outer, parts), (inner, part) in itertools.product(cells, trace.variants()):
            both = {**inner, **{k: min(v, inner.get(k, v)) for k, v in outer.items()}}
            if not any(_is_covered(both, earlier) for earlier, _ in finer):
                finer.append((both, [*parts, part]))
        cells = finer
    yield from cells
