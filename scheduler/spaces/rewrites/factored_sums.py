"""Moves a division behind a product, and a group's scale out of the group's terms.

Before::

    for i, d, j in grid(M, D, N): Y[i, d] += E[i, j] / total[i] * V[j, d]

After::

    for i, d, j in grid(M, D, N): Y_partial[i, d] += E[i, j] * V[j, d]
    for i, d in grid(M, D): Y[i, d] = Y_partial[i, d] / total[i]
"""

import math

from tvm import tirx

from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.algebra.definitions import Definition, Definitions
from tilewright.programs.algebra.factors import Factor, Factorizer, float_term, is_quantized
from tilewright.programs.size_ranges.extents import nominal_extent

from ..nests import try_steps
from ..structures import Alternatives

_MIN_TERMS = 16
_MAX_ROWS_PER_DECODING = 16
"""With more rows, a product decodes each weight once for all of them, which costs little."""


def _factors(definitions: Definitions, block: Definition) -> list[Factor]:
    term = float_term(block)
    if term is None or math.prod(nominal_extent(n) for _, n in block.reducing) < _MIN_TERMS:
        return []
    return Factorizer(definitions, block, lambda f: type(f.value) is not ir.Load).factors(term)


def _group_size(definitions: Definitions, block: Definition) -> int | None:
    """Returns how many terms share a scale, if quantized weights are hardly reused."""
    values = [definitions.expanded(factor.value, block) for factor in _factors(definitions, block)]
    weights = list(filter(is_quantized, ir.collect(values, tirx.Cast)))
    if not weights or not isinstance(block.reducing[-1][1], int):
        return None
    # A symbolic number of rows may be small, so it gets the alternative too.
    spatial = [(var, ir.constant_int(extent) or 1) for var, extent in block.spatial]
    rows = min(math.prod(n for v, n in spatial if not ir.uses(w, {v})) for w in weights)
    if rows > _MAX_ROWS_PER_DECODING and len(weights) < 2:
        return None
    var, extent = block.reducing[-1]
    quotients = (x for x in ir.collect(values, tirx.FloorDiv) if ir.uses(x.a, {var}))
    sizes = (ir.constant_int(x.b) or 0 for x in quotients)
    return min((size for size in sizes if size >= _MIN_TERMS), default=extent)


def factor_sums(sch: Schedule) -> Alternatives:
    definitions, groups = Definitions(scheduled_func(sch), only_plain=True, symbolic=True), {}
    for block in definitions.blocks:
        reducing = {var for var, _ in block.reducing}
        divisors = (f.value for f in _factors(definitions, block) if f.divides)
        if size := _group_size(definitions, block):
            groups[block.name] = size
        elif any(ir.collect(x, ir.Load) and not ir.uses(x, reducing) for x in divisors):
            sch = try_steps(sch, Schedule.factor_out, block.name) or sch
    yield "", sch
    for name, size in groups.items():
        with_zero_points = try_steps(sch, Schedule.factor_out, name, size, True)
        sch = with_zero_points or try_steps(sch, Schedule.factor_out, name, size) or sch
    yield "factored", sch
