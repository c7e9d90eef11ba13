"""The proof that a step keeps a function's results, whichever primitive made it.

Primitives are trusted to keep each statement's arithmetic. What is proved is everything else:
that each instance still consumes the same values, within its buffers, with no race.
"""

from collections.abc import Collection

import islpy as isl
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.dataflow import cell_text
from tilewright.programs.analysis.integer_sets import (
    OUT,
    Points,
    Relation,
    maps_of,
    sample_point,
    union,
)
from tilewright.programs.errors import ScheduleError

from .value_flow import JUNK, ValueFlow

_LONGEST_CHAIN = 12


def prove(before: ValueFlow, after: ValueFlow, rewritten: Collection[str] = ()) -> None:
    """Raise ``ScheduleError`` unless the two functions compute the same results.

    Statements that only one of them has, such as copies and inlined producers, are seen through:
    they stand for the values that they consume. So are the blocks named as rewritten.
    """
    _check_bounds(before, after)
    kept = {
        name
        for name, statement in after.statements.items()
        if name in before.statements and statement.block not in rewritten
    }
    for name in (*(n for n in after.statements if n in kept), *sorted(after.results)):
        if _is_unchanged(name, before, after, kept):
            continue
        found = _sources(after, name, kept)
        expected = _sources(before, name, kept).intersect_domain(after.instances(name))
        missing, extra = expected.subtract(found), found.subtract(expected)
        if not (missing.is_empty() and extra.is_empty()):
            suspects = _that_matter(after, missing.domain().union(extra.domain()))
            if not suspects.is_empty():
                one = isl.UnionSet.from_point(suspects.sample_point())
                raise ScheduleError(
                    _explain(before, after, name, one.apply(missing), one.apply(extra))
                )
    check_races(after)


def _check_bounds(before: ValueFlow, after: ValueFlow) -> None:
    for name, statement in after.statements.items():
        old = before.statements.get(name)
        if (
            old is not None
            and old.constraints == statement.constraints
            and old.store.same_as(statement.store)
        ):
            continue
        if stray := after.dataflow.out_of_bounds(statement):
            raise ScheduleError(
                f'would make "{statement.block}" touch {cell_text(*stray)}, '
                f"outside the shape {tuple(stray[0].shape)}."
            )


def check_races(meaning: ValueFlow) -> None:
    for loop in ir.collect(meaning.dataflow.func.body, tirx.For):
        if loop.kind not in (ir.SERIAL, ir.UNROLLED) and (race := meaning.dataflow.race(loop)):
            raise ScheduleError(
                f"would run the iterations of {loop.loop_var.name} at once, but {race}"
            )


def _is_unchanged(name: str, before: ValueFlow, after: ValueFlow, kept: Collection[str]) -> bool:
    # Which of several executions counts depends on its readers, which may have changed.
    statement = after.statements.get(name)
    if statement is not None and not reaching_writes.runs_once(after.dataflow.placement(statement)):
        buffers = after.buffers_read_by(name)
        if any(
            reaching_writes.regular_flow(after.dataflow.uses(buffer)) is None for buffer in buffers
        ):
            return False
    old, new = (
        [meaning.dataflow.uses(buffer) for buffer in meaning.buffers_read_by(name)]
        for meaning in (before, after)
    )
    return old == new and all(
        use.role == "read" or use.name in kept for uses in new for use in uses
    )


def _sources(meaning: ValueFlow, name: str, kept: Collection[str]) -> Relation:
    """What a statement consumes, seen through the statements that are not kept."""
    done, pending = union([]), meaning.sources(name)
    for _ in range(_LONGEST_CHAIN):
        deeper = union([])
        for part in maps_of(pending):
            source = part.get_tuple_name(OUT)
            if source in meaning.statements and source not in kept:
                deeper = deeper.union(union([part]).apply_range(meaning.sources(source)))
            else:
                done = done.union(part)
        if deeper.is_empty():
            return done
        pending = deeper.coalesce()
    names = (part.get_tuple_name(OUT) for part in maps_of(pending))
    block = next((meaning.statements[n].block for n in names if n in meaning.statements), name)
    raise ScheduleError(f'cannot rewrite "{block}", whose results feed back into it.')


def _that_matter(meaning: ValueFlow, suspects: Points) -> Points:
    """Those of some instances whose values may reach a result."""
    consumers = union(meaning.sources(name) for name in (*meaning.statements, *meaning.results))
    reached = suspects.identity()
    for _ in range(_LONGEST_CHAIN):
        ends = union(p for p in maps_of(reached) if p.get_tuple_name(OUT) in meaning.results)
        if not ends.is_empty():
            return ends.domain()
        reached = reached.apply_range(consumers.reverse()).coalesce()
        if reached.is_empty():
            break
    return reached.domain()


def _pick(values: Points, meaning: ValueFlow) -> tuple[str, str | None] | None:
    """One of some values: the cell that holds it, and the statement that writes it, if any."""
    sets: list[Points] = []
    values.foreach_set(sets.append)
    for points in sorted(sets, key=lambda s: s.get_tuple_name() not in meaning.statements):
        name = points.get_tuple_name()
        if name != JUNK and not points.is_empty():
            if name in meaning.statements:
                return meaning.cell_written(meaning.statements[name], points), name
            return cell_text(meaning.buffers[name], sample_point(points)), None
    return None


def _explain(before: ValueFlow, after: ValueFlow, name: str, missing: Points, extra: Points) -> str:
    lost, gained = _pick(missing, before), _pick(extra, after)
    lost_writer = before.statements[lost[1]] if lost and lost[1] else None
    gained_writer = after.statements[gained[1]] if gained and gained[1] else None
    if name in after.results:
        argument = after.results[name].name
        if gained and gained_writer:
            return f'would leave {gained[0]} with the wrong value from "{gained_writer.block}".'
        if lost and lost_writer:
            return f'would leave {lost[0]} without the value that "{lost_writer.block}" gives it.'
        if lost:
            return f"would compute {argument} without the value of {lost[0]}."
        return f"would compute {argument} from {gained[0] if gained else 'an unwritten temporary'}."
    reader = f'would make "{after.statements[name].block}"'
    if gained and gained_writer:
        if lost and lost_writer is gained_writer and lost[0] != gained[0]:
            return f"{reader} read the value of {gained[0]} in place of {lost[0]}."
        return f'{reader} read {gained[0]} after "{gained_writer.block}" overwrites it.'
    if lost and lost_writer:
        is_partial = lost_writer.reducer is not None and extra.is_empty()
        verb = "has finished reducing it" if is_partial else "writes it"
        return f'{reader} read {lost[0]} before "{lost_writer.block}" {verb}.'
    if lost:
        return f"{reader} compute without the value of {lost[0]}."
    return f"{reader} read {gained[0] if gained else 'an unwritten temporary'} as well."
