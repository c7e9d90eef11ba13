"""Which reads of one buffer find elements that nothing has written.

Comparing each read with each write takes quadratic time, and a model may reuse one buffer thousands
of times. So the uses are first swept in program order, with the union of all that has been written.
That settles all but the reads of what earlier iterations of a loop wrote, which get the exact flow.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from statistics import median_high
from typing import TypeAlias

import islpy as isl

from .integer_sets import IN, OUT, SET, Points, maps_of, relation, sample_point, unnamed
from .reaching_writes import BufferUse, execution_flow, regular_flow

_Event: TypeAlias = tuple[BufferUse, Points]
"""A read or a write, with its points: an iteration of some outer loops, and then an element."""

_MAX_PIECES = 8
"""isl merges the convex pieces of a set by comparing all pairs, so a union is kept this small."""


def unwritten_reads(uses: Sequence[BufferUse]) -> Iterator[tuple[BufferUse, Points]]:
    """Yields each read of elements that no write precedes, with the elements, in program order."""
    uses = [use for use in uses if use.role != "update"]
    writes_by_nest: dict[int, list[BufferUse]] = {}
    for use in uses:
        if use.role == "write" and use.depth:
            writes_by_nest.setdefault(use.position[0], []).append(use)
    for read, elements in _exposed(uses, 0):
        nearby = writes_by_nest.get(read.position[0], ())
        if writes := [w for w in nearby if not elements.is_disjoint(_points(w, 0))]:
            flow = regular_flow((read, *writes)) or execution_flow((read, *writes))
            for initial in maps_of(flow.initial):
                if not (found := elements.intersect(initial.range().reset_tuple_id())).is_empty():
                    yield read, found
        else:
            yield read, elements


def _points(use: BufferUse, depth: int) -> Points:
    return _touched(unnamed(use.instance_map), unnamed(use.access), depth)


@lru_cache(maxsize=4096)
def _touched(placement: str, access: str, depth: int) -> Points:
    touched = relation(placement).apply_range(relation(access))
    touched = touched.project_out(IN, depth, touched.dim(IN) - depth)
    return touched.reset_tuple_id(IN).reset_tuple_id(OUT).wrap().flatten()


def _exposed(uses: Sequence[BufferUse], depth: int) -> list[_Event]:
    """Returns what is read before an earlier statement of the same iteration has written it.

    The uses share ``depth`` loops, and the iteration is one of those.
    """
    events: list[_Event] = []
    for _, members in groupby(uses, key=lambda use: use.position[depth]):
        group = list(members)
        reads, writes = ([use for use in group if use.role == r] for r in ("read", "write"))
        if reads and writes and group[0].position != group[-1].position:
            inner = _exposed(group, depth + 1)
            events += [(read, points.project_out(SET, depth, 1)) for read, points in inner]
        else:
            events += [(read, _points(read, depth)) for read in reads]
        events += [(write, _points(write, depth)) for write in writes]
    while events and events[-1][0].role == "write":
        events.pop()
    order = {use: n for n, use in enumerate(uses)}
    return sorted(_sweep(events), key=lambda event: order[event[0]])


def _sweep(events: Sequence[_Event], may_cut: bool = True) -> list[_Event]:
    """Returns the points of each read that no earlier write has, in one or several parts."""
    written, left, covered = None, [], None
    for use, points in events:
        if use.role == "read":
            if points is not covered:
                rest = points if written is None else points.subtract(written)
                if rest.is_empty():
                    covered = points
                else:
                    left.append((use, rest))
        elif written is None:
            written = points
        elif (written := written.union(points)).n_basic_set() > 1 and may_cut:
            written = written.coalesce()
            if written.n_basic_set() > _MAX_PIECES:
                # The writes are scattered. Those in half of the space are fewer, or adjacent.
                if halves := _halves(events):
                    return [event for half in halves for event in _sweep(half)]
                return _sweep(events, may_cut=False)
    return left


def _halves(events: Sequence[_Event]) -> list[list[_Event]] | None:
    """Cuts the space in two so that each half has far fewer writes, or returns None."""
    writes = [points for use, points in events if use.role == "write" and not points.is_empty()]
    samples = list(map(sample_point, writes))
    for dim, coordinates in enumerate(zip(*samples, strict=True)):
        if min(coordinates) == max(coordinates):
            continue
        cut = max(median_high(coordinates), min(coordinates) + 1)
        below = isl.Set.universe(writes[0].get_space()).upper_bound_val(SET, dim, cut - 1)
        halves = [
            [(use, part) for use, points in events if not (part := points & side).is_empty()]
            for side in (below, below.complement())
        ]
        if max(sum(use.role == "write" for use, _ in half) for half in halves) < len(writes) * 0.8:
            return halves
    return None
