"""Which writes the reads of one buffer see, computed exactly and at any extents by isl.

The updates of a reduction commute, so a read of their cell sees the last plain write and the
*set* of updates since, in no order. Any other read sees the one last write.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement, groupby, product
from typing import Literal

import islpy as isl

from .integer_sets import IN, OUT, Points, Relation, relation, tuple_of, union


@dataclass(frozen=True)
class BufferUse:
    """One statement's reads, writes or updates of a buffer."""

    role: Literal["read", "write", "update"]
    name: str
    position: tuple[int, ...]
    placement: str
    """From executions to instances."""
    access: str
    """From instances to cells."""

    @property
    def depth(self) -> int:
        return len(self.position) - 1


@dataclass(frozen=True)
class Flow:
    """From readers to the writers that they see, and to the cells that they find unwritten."""

    writers: Relation
    initial: Relation


@lru_cache(maxsize=2048)
def instances_at(placement: str, depth: int) -> Relation:
    """From an iteration of the outermost loops to the instances that run within it."""
    placed = relation(placement)
    inner = placed.dim(IN) - depth
    return placed.project_out(IN, depth, inner).reset_tuple_id(IN).compute_divs().coalesce()


def instances(placement: str) -> Points:
    return instances_at(placement, 0).range()


@lru_cache(maxsize=2048)
def touched(placement: str, access: str) -> Relation:
    """From executions to cells."""
    return relation(placement).apply_range(relation(access))


def _cells(use: BufferUse) -> Relation:
    return relation(use.access).intersect_domain(instances(use.placement))


def shared_depth(uses: Sequence[BufferUse]) -> int:
    """How many loops enclose all the uses."""
    depth = 0
    while all(u.depth > depth and u.position[depth] == uses[0].position[depth] for u in uses):
        depth += 1
    return depth


def _can_precede(
    pairs: Relation, first: BufferUse, second: BufferUse, depth: int, at_once: bool
) -> bool:
    """Whether in some pair the first execution comes first, within an iteration of outer loops."""
    shared = shared_depth([first, second])
    for level in range(shared):
        if level >= depth and not pairs.order_lt(IN, level, OUT, level).is_empty():
            return True
        pairs = pairs.equate(IN, level, OUT, level)
    ahead = first.position < second.position or (at_once and first.position == second.position)
    return ahead and not pairs.is_empty()


def _meets_before(first: BufferUse, second: BufferUse, depth: int) -> bool:
    one, other = (touched(use.placement, use.access) for use in (first, second))
    pairs = one.apply_range(other.reverse())
    return _can_precede(pairs, first, second, depth, at_once=first.role == "read")


@lru_cache(maxsize=2048)
def runs_once(placement: str, depth: int = 0) -> bool:
    """Whether no instance runs twice within one iteration of the outermost loops."""
    pairs = relation(placement).apply_range(relation(placement).reverse())
    for level in range(pairs.dim(IN)):
        if level >= depth and not pairs.order_lt(IN, level, OUT, level).is_empty():
            return False
        pairs = pairs.equate(IN, level, OUT, level)
    return True


@lru_cache(maxsize=1024)
def regular_flow(uses: tuple[BufferUse, ...]) -> Flow | None:
    """The flow between instances, if the buffer is used in the usual way; else None.

    Usual means that each cell has one value. Within an iteration of the loops that enclose all
    uses, a cell that is read has had its one write, then each of its updates once. Testing that
    needs no search for the last write, which is what makes :func:`execution_flow` slow.
    """
    reads, writes, updates = (
        [use for use in uses if use.role == role] for role in ("read", "write", "update")
    )
    writers, depth = writes + updates, shared_depth(uses)
    for one, other in combinations_with_replacement(writes, 2):
        if one is other:
            if not _cells(one).is_injective():
                return None
        elif not _cells(one).range().is_disjoint(_cells(other).range()):
            return None
    if not all(runs_once(use.placement, depth) for use in writers):
        return None
    too_early = (*product(updates, writes), *product(reads, writers))
    if any(_meets_before(first, second, depth) for first, second in too_early):
        return None
    seen, initial = [], []
    for read in reads:
        unwritten = _cells(read)
        for writer in writers:
            seen.append(_cells(read).apply_range(_cells(writer).reverse()))
            if depth:
                needed = instances_at(read.placement, depth).apply_range(seen[-1])
                if not needed.is_subset(instances_at(writer.placement, depth)):
                    return None
            if writer.role == "write":
                unwritten = unwritten.subtract_range(_cells(writer).range())
        initial.append(unwritten)
    return Flow(union(seen), union(initial))


def _order(entries: Sequence[BufferUse], level: int) -> str:
    """The part of an isl schedule tree that runs the uses in program order."""
    branches = []
    for _, members in groupby(entries, key=lambda use: use.position[level]):
        group = list(members)
        points = [tuple_of(use.name, "l", use.depth) for use in group]
        child = ""
        if group[0].depth > level:
            times = "; ".join(f"{point} -> [(l{level})]" for point in points)
            child = f', child: {{ schedule: "[{{ {times} }}]"{_order(group, level + 1)} }}'
        branches.append((f'filter: "{{ {"; ".join(points)} }}"', child))
    if len(branches) == 1:
        return branches[0][1]
    items = ", ".join(f"{{ {head}{child} }}" for head, child in branches)
    return f", child: {{ sequence: [ {items} ] }}"


@lru_cache(maxsize=256)
def execution_flow(uses: tuple[BufferUse, ...]) -> Flow:
    """The flow between executions, however the buffer is used."""
    reads, writes, updates = (
        union(touched(use.placement, use.access) for use in uses if use.role == role)
        for role in ("read", "write", "update")
    )
    statements = sorted({use.name: use for use in uses}.values(), key=lambda use: use.position)
    domain = "; ".join(tuple_of(use.name, "l", use.depth) for use in statements)
    order = isl.Schedule(f'{{ domain: "{{ {domain} }}"{_order(statements, 0)} }}')
    question = isl.UnionAccessInfo.from_sink(reads).set_must_source(writes).set_may_source(updates)
    answer = question.set_schedule(order).compute_flow()
    return Flow(answer.get_may_dependence().reverse(), answer.get_may_no_source())
