"""The proof that a step keeps a function's results, whichever primitive made it.

Primitives are trusted to keep each statement's arithmetic. Everything else is proved: each instance
still consumes the same values, no access leaves its buffer in a call where none did, and no loop
has a race.
"""

from collections.abc import Collection

import islpy as isl
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.dataflow import format_element
from tilewright.programs.analysis.integer_sets import (
    OUT,
    Points,
    Relation,
    maps_of,
    sample_point,
    union,
)
from tilewright.programs.analysis.statements import Statement
from tilewright.programs.errors import ScheduleError

from .value_flow import ELEMENT_OF, UNDEFINED, ValueFlow

_MAX_CHAIN_LENGTH = 12
"""Through how many statements in a row a value is followed."""


def prove_equivalent(before: ValueFlow, after: ValueFlow, rewritten: Collection[str] = ()) -> None:
    """Raise ``ScheduleError`` unless the two functions compute the same results.

    Statements are matched by name. One that only one of the functions has, such as a copy or an
    inlined producer, cannot be matched, so it is replaced by the values that it consumes. The same
    goes for the statements of the blocks named in ``rewritten``.
    """
    _check_bounds(before, after)
    kept = {
        name
        for name, statement in after.statements.items()
        if name in before.statements and statement.block not in rewritten
    }
    # A step that changes a scatter's indices gives all users of its buffer the same new layout.
    scatters = [
        name
        for name in kept & before.scatters.keys() & after.scatters.keys()
        if ir.same(before.scatters[name].store.indices, after.scatters[name].store.indices)
    ]
    for name in (*(n for n in after.statements if n in kept), *sorted(after.results)):
        if _is_unchanged(name, before, after, kept):
            continue
        found = _kept_sources(after, name, kept, scatters)
        expected = _kept_sources(before, name, kept, scatters)
        expected = expected.intersect_domain(after.instances(name))
        missing, extra = expected.subtract(found), found.subtract(expected)
        if not (missing.is_empty() and extra.is_empty()):
            wrong = _affecting_results(after, missing.domain().union(extra.domain()))
            if not wrong.is_empty():
                example = isl.UnionSet.from_point(wrong.sample_point())
                raise ScheduleError(
                    _explain(before, after, name, example.apply(missing), example.apply(extra))
                )
    check_races(after)


def _check_bounds(before: ValueFlow, after: ValueFlow) -> None:
    """Refuse a function in which a new or changed statement overruns a buffer in a valid call."""
    for name, statement in after.statements.items():
        old = before.statements.get(name)
        if old and old.constraints == statement.constraints and old.store.same_as(statement.store):
            continue
        for buffer, outside in after.dataflow.overruns(statement):
            added = outside.intersect_params(before.dataflow.valid_calls)
            if not added.is_empty():
                element, when = after.dataflow.example(buffer, added)
                raise ScheduleError(
                    f'would make "{statement.block}" touch {element}, '
                    f"outside the shape {tuple(buffer.shape)}{when}."
                )


def check_races(flow: ValueFlow) -> None:
    """Refuse a parallel, vectorized or thread-bound loop whose iterations conflict."""
    for loop in ir.collect(flow.dataflow.func.body, tirx.For):
        if loop.kind not in (ir.SERIAL, ir.UNROLLED) and (race := flow.dataflow.find_race(loop)):
            raise ScheduleError(
                f"would run the iterations of {loop.loop_var.name} at once, but {race}"
            )


def _is_unchanged(name: str, before: ValueFlow, after: ValueFlow, kept: Collection[str]) -> bool:
    """A shortcut: whether all uses of the buffers that a statement reads are as they were."""
    # If an instance runs several times, its readers decide which execution counts. They may have
    # changed even if the buffers that it reads have not.
    statement = after.statements.get(name)
    if statement is not None and not reaching_writes.runs_once(
        after.dataflow.instance_map(statement)
    ):
        all_uses = map(after.dataflow.uses, after.buffers_read_by(name))
        if any(reaching_writes.regular_flow(uses) is None for uses in all_uses):
            return False
    old, new = (
        [flow.dataflow.uses(buffer) for buffer in flow.buffers_read_by(name)]
        for flow in (before, after)
    )
    return old == new and all(
        use.role == "read" or use.name in kept for uses in new for use in uses
    )


def _kept_sources(
    flow: ValueFlow, name: str, kept: Collection[str], scatters: Collection[str]
) -> Relation:
    """Returns what a statement consumes, followed back through the statements not in ``kept``."""

    def sources(reader: str) -> Relation:
        found = flow.sources(reader)
        return found.union(flow.scattered_elements(reader, scatters)) if scatters else found

    done, pending = union([]), sources(name)
    for _ in range(_MAX_CHAIN_LENGTH):
        deeper = union([])
        for part in maps_of(pending):
            source = part.get_tuple_name(OUT)
            if source in flow.statements and source not in kept:
                deeper = deeper.union(union([part]).apply_range(sources(source)))
            else:
                done = done.union(part)
        if deeper.is_empty():
            return done
        pending = deeper.coalesce()
    names = (part.get_tuple_name(OUT) for part in maps_of(pending))
    block = next((flow.statements[n].block for n in names if n in flow.statements), name)
    raise ScheduleError(f'cannot rewrite "{block}", whose results feed back into it.')


def _affecting_results(flow: ValueFlow, instances: Points) -> Points:
    """Returns a subset of some instances that is empty only if none of them affects a result."""
    consumers = union(flow.sources(name) for name in (*flow.statements, *flow.results))
    reached = instances.identity()
    for _ in range(_MAX_CHAIN_LENGTH):
        at_results = union(p for p in maps_of(reached) if p.get_tuple_name(OUT) in flow.results)
        if not at_results.is_empty():
            return at_results.domain()
        reached = reached.apply_range(consumers.reverse()).coalesce()
        if reached.is_empty():
            break
    return reached.domain()


def _example_value(values: Points, flow: ValueFlow) -> tuple[str | None, Statement | None]:
    """Picks one of some values for a message, preferring one that a statement computes.

    Returns the element that holds it, as text, and the statement that writes it, if any.
    """
    sets: list[Points] = []
    values.foreach_set(sets.append)
    for points in sorted(sets, key=lambda s: s.get_tuple_name() not in flow.statements):
        name = points.get_tuple_name()
        if (scatter := flow.statements.get(name.removeprefix(ELEMENT_OF))) and name != scatter.name:
            return format_element(scatter.write.buffer, sample_point(points)), None
        if name != UNDEFINED and not points.is_empty():
            if name in flow.statements:
                return flow.element_written(flow.statements[name], points), flow.statements[name]
            return format_element(flow.buffers[name], sample_point(points)), None
    return None, None


def _explain(before: ValueFlow, after: ValueFlow, name: str, missing: Points, extra: Points) -> str:
    """Returns why a step is refused, given the values that one instance loses and gains."""
    lost, lost_writer = _example_value(missing, before)
    gained, gained_writer = _example_value(extra, after)
    if name in after.results:
        argument = after.results[name].name
        if gained_writer:
            return f'would leave {gained} with the wrong value from "{gained_writer.block}".'
        if lost_writer:
            return f'would leave {lost} without the value that "{lost_writer.block}" gives it.'
        if lost:
            return f"would compute {argument} without the value of {lost}."
        return f"would compute {argument} from {gained or 'an unwritten temporary'}."
    reader = f'would make "{after.statements[name].block}"'
    if gained_writer:
        if lost_writer is gained_writer and lost != gained:
            return f"{reader} read the value of {gained} in place of {lost}."
        return f'{reader} read {gained} after "{gained_writer.block}" overwrites it.'
    if lost_writer:
        is_partial = lost_writer.reducer is not None and extra.is_empty()
        verb = "has finished reducing it" if is_partial else "writes it"
        return f'{reader} read {lost} before "{lost_writer.block}" {verb}.'
    if lost:
        return f"{reader} compute without the value of {lost}."
    return f"{reader} read {gained or 'an unwritten temporary'} as well."
