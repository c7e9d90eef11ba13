"""How much of each block's work matters, once masked terms and unread values are left out."""

import math
from dataclasses import dataclass
from functools import lru_cache, reduce

import islpy as isl

from .. import ir
from ..analysis import reaching_writes
from ..analysis.dataflow import Dataflow
from ..analysis.integer_sets import SET, Points, exclusive_context, relation
from ..analysis.set_expressions import hull_of, without_parameters
from ..ir import Buffer, Func, Realize, Var
from .masks import Masks

_MAX_FRACTION = 0.9
"""A block with more of its work left is not worth trimming."""
_SLICES_COUNTED, _SYMBOLIC_EXTENT = 47, 256


@dataclass(frozen=True)
class MaskedWork:
    fraction: float
    loops: frozenset[Var]
    """The loops that decide whether an instance matters."""


@lru_cache(maxsize=256)
def _fraction(text: str, extents: tuple[int, ...]) -> float:
    """Returns a set's share of a box. Counting is slow, so it samples the longest side."""
    if not extents:
        return float(not isl.Set(text).is_empty())
    points, dim = isl.Set(text), extents.index(max(extents))
    count = min(extents[dim], _SLICES_COUNTED)
    places = ((2 * n + 1) * extents[dim] // (2 * count) for n in range(count))
    inside = sum(points.fix_val(SET, dim, at).count_val().to_python() for at in places)
    return float(inside / count * extents[dim] / math.prod(extents))


def _measured(needed: Points, realize: Realize) -> MaskedWork | None:
    given = (ir.constant_int(axis.dom.extent) for axis in realize.block.iter_vars)
    extents = [_SYMBOLIC_EXTENT if extent is None else extent or 1 for extent in given]
    needed = without_parameters(needed).reset_tuple_id()
    box = isl.Set.universe(needed.get_space())
    for dim, extent in enumerate(extents):
        box = box.lower_bound_val(SET, dim, 0).upper_bound_val(SET, dim, extent - 1)
    needed = needed.gist(box)
    dims = [dim for dim in range(len(extents)) if needed.involves_dims(SET, dim, 1)]
    needed = needed.intersect(box)
    for dim in sorted(set(range(len(extents))) - set(dims), reverse=True):
        needed = needed.project_out(SET, dim, 1)
    # Loops are trimmed to a convex set, so the holes in this one are still computed.
    fraction = _fraction(str(hull_of(needed)), tuple(extents[dim] for dim in dims))
    loops = frozenset(ir.variables([realize.iter_values[dim] for dim in dims]))
    return MaskedWork(fraction, loops) if fraction <= _MAX_FRACTION else None


@exclusive_context()
def masked_work(func: Func) -> dict[str, MaskedWork]:
    """Returns an estimate for each block of which a good part could be skipped."""
    masks, blocks = Masks(dataflow := Dataflow(func)), ir.blocks_in(func.body)
    masked = {s.name: masks.masked_terms(s) for s in dataflow.statements}
    has_predicates = not all(ir.constant_int(block.predicate) for block in blocks)
    if not has_predicates and all(terms is None for terms in masked.values()):
        return {}
    found, read = {}, dict[Buffer, list[Points]]()
    for statement in reversed(dataflow.statements):
        needed, buffer = (
            reaching_writes.instances(dataflow.instance_map(statement)),
            statement.write.buffer,
        )
        if buffer in read and buffer not in dataflow.arguments:
            written = relation(dataflow.access_map(statement, [statement.write]))
            needed &= written.intersect_range(reduce(isl.Set.union, read[buffer])).domain()
        if (terms := masked[statement.name]) is not None:
            needed = needed.subtract(terms)
        needed = needed.coalesce()
        for access in (a for a in statement.reads if a.buffer not in dataflow.arguments):
            elements = needed.apply(relation(dataflow.access_map(statement, [access])))
            read.setdefault(access.buffer, []).append(elements)
        realize = masks.block_of(statement) if statement.part.startswith("body") else None
        if realize is not None and (work := _measured(needed, realize)):
            found[statement.block] = work
    return found
