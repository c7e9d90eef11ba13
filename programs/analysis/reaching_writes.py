"""Which writes the reads of one buffer see, computed exactly and at any extents by isl.

The updates of a reduction commute, so a read of their element sees the last plain write and the
*set* of updates since, in no order. Every other read sees the one last write.

See ``statements.py`` for what an execution and an instance are. Maps are passed as isl text, which
is hashable, so that results can be cached across the steps of a schedule.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, groupby, product
from typing import Literal

import islpy as isl

from .integer_sets import IN, OUT, Points, Relation, isl_tuple, relation, union, unnamed


@dataclass(frozen=True)
class BufferUse:
    """One statement's reads, writes or updates of a buffer."""

    role: Literal["read", "write", "update"]
    name: str
    """The name of the statement's isl tuples."""
    position: tuple[int, ...]
    """The statement's place in program order, as in ``Statement.position``."""
    instance_map: str
    """The map from the statement's executions to its instances."""
    access: str
    """The map from the statement's instances to the elements that they touch."""

    @property
    def depth(self) -> int:
        """The number of loops around the statement."""
        return len(self.position) - 1


@dataclass(frozen=True)
class FlowDependences:
    """Where the values that are read from one buffer come from."""

    writers: Relation
    """The map from each reader to the writers whose values it sees."""
    initial: Relation
    """The map from each reader to the elements that it reads before anything has written them."""


@lru_cache(maxsize=2048)
def instances_at(placement: str, depth: int) -> Relation:
    """Maps an iteration of the ``depth`` outermost loops to the instances that run within it."""
    mapping = relation(placement)
    if mapping.has_tuple_name(OUT):
        name = mapping.get_tuple_name(OUT)
        return instances_at(unnamed(placement), depth).set_tuple_name(OUT, name)
    inner = mapping.dim(IN) - depth
    return mapping.project_out(IN, depth, inner).reset_tuple_id(IN).compute_divs().coalesce()


def instances(placement: str) -> Points:
    """Returns the instances that run at all."""
    return instances_at(placement, 0).range()


@lru_cache(maxsize=2048)
def touched_elements(placement: str, access: str) -> Relation:
    """Maps a statement's executions to the elements that they touch."""
    return relation(placement).apply_range(relation(access))


def _elements_of(use: BufferUse) -> Relation:
    """Maps the instances that run to the elements that they touch."""
    return relation(use.access).intersect_domain(instances(use.instance_map))


def shared_depth(uses: Sequence[BufferUse]) -> int:
    """How many loops enclose all the uses."""
    depth = 0
    while all(u.depth > depth and u.position[depth] == uses[0].position[depth] for u in uses):
        depth += 1
    return depth


def _can_precede(
    pairs: Relation, first: BufferUse, second: BufferUse, depth: int, ties_count: bool
) -> bool:
    """Whether in some pair of executions, that of ``first`` runs before that of ``second``.

    Only pairs within one iteration of the ``depth`` outermost loops count. With ``ties_count``, an
    execution precedes itself, as a statement's read precedes its write.
    """
    shared = shared_depth([first, second])
    for level in range(shared):
        if level >= depth and not pairs.order_lt(IN, level, OUT, level).is_empty():
            return True
        pairs = pairs.equate(IN, level, OUT, level)
    ahead = first.position < second.position or (ties_count and first.position == second.position)
    return ahead and not pairs.is_empty()


def _accesses_before(first: BufferUse, second: BufferUse, depth: int) -> bool:
    """Whether ``first`` can touch an element before ``second`` does, in one outer iteration."""
    one, other = (touched_elements(use.instance_map, use.access) for use in (first, second))
    pairs = one.apply_range(other.reverse())
    return _can_precede(pairs, first, second, depth, ties_count=first.role == "read")


@lru_cache(maxsize=2048)
def runs_once(placement: str, depth: int = 0) -> bool:
    """Whether no instance runs twice within one iteration of the ``depth`` outermost loops."""
    if placement != unnamed(placement):
        return runs_once(unnamed(placement), depth)
    pairs = relation(placement).apply_range(relation(placement).reverse())
    for level in range(pairs.dim(IN)):
        if level >= depth and not pairs.order_lt(IN, level, OUT, level).is_empty():
            return False
        pairs = pairs.equate(IN, level, OUT, level)
    return True


@lru_cache(maxsize=1024)
def regular_flow(uses: tuple[BufferUse, ...]) -> FlowDependences | None:
    """Returns the dependences between instances if the buffer's use is regular, else None.

    Regular means that each element has one final value: within an iteration of the loops that
    enclose all uses, an element that is read has had its one write, then each of its updates once.
    Testing that needs no search for the last write, which is what makes :func:`execution_flow`
    slow.
    """
    reads, writes, updates = (
        [use for use in uses if use.role == role] for role in ("read", "write", "update")
    )
    writers, depth = writes + updates, shared_depth(uses)
    written = list(map(_elements_of, writes))
    if not all(elements.is_injective() for elements in written):
        return None
    if not all(a.range().is_disjoint(b.range()) for a, b in combinations(written, 2)):
        return None
    if not all(runs_once(use.instance_map, depth) for use in writers):
        return None
    too_early = (*product(updates, writes), *product(reads, writers))
    if any(_accesses_before(first, second, depth) for first, second in too_early):
        return None
    sources, initial = [], []
    for read in reads:
        unwritten = _elements_of(read)
        for writer in writers:
            sources.append(_elements_of(read).apply_range(_elements_of(writer).reverse()))
            if depth:
                needed = instances_at(read.instance_map, depth).apply_range(sources[-1])
                if not needed.is_subset(instances_at(writer.instance_map, depth)):
                    return None
            if writer.role == "write":
                unwritten = unwritten.subtract_range(_elements_of(writer).range())
        initial.append(unwritten)
    return FlowDependences(union(sources), union(initial))


def _schedule_tree(entries: Sequence[BufferUse], level: int) -> str:
    """Returns the text of the isl schedule subtree that runs the uses in program order."""
    branches = []
    for _, members in groupby(entries, key=lambda use: use.position[level]):
        group = list(members)
        points = [isl_tuple(use.name, "l", use.depth) for use in group]
        child = ""
        if group[0].depth > level:
            times = "; ".join(f"{point} -> [(l{level})]" for point in points)
            child = f', child: {{ schedule: "[{{ {times} }}]"{_schedule_tree(group, level + 1)} }}'
        branches.append((f'filter: "{{ {"; ".join(points)} }}"', child))
    if len(branches) == 1:
        return branches[0][1]
    items = ", ".join(f"{{ {head}{child} }}" for head, child in branches)
    return f", child: {{ sequence: [ {items} ] }}"


@lru_cache(maxsize=256)
def execution_flow(uses: tuple[BufferUse, ...]) -> FlowDependences:
    """Returns the dependences between executions, for any use of the buffer, regular or not."""
    reads, writes, updates = (
        union(touched_elements(use.instance_map, use.access) for use in uses if use.role == role)
        for role in ("read", "write", "update")
    )
    statements = sorted({use.name: use for use in uses}.values(), key=lambda use: use.position)
    domain = "; ".join(isl_tuple(use.name, "l", use.depth) for use in statements)
    order = isl.Schedule(f'{{ domain: "{{ {domain} }}"{_schedule_tree(statements, 0)} }}')
    accesses = isl.UnionAccessInfo.from_sink(reads).set_must_source(writes).set_may_source(updates)
    flow = accesses.set_schedule(order).compute_flow()
    return FlowDependences(flow.get_may_dependence().reverse(), flow.get_may_no_source())
