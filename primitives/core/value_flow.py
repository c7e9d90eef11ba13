"""What a function computes, apart from its schedule: the values that each instance consumes.

An instance is a statement at one point of its block's axes. An execution is a statement at one
point of its loops. They differ where a schedule recomputes an instance, as ``compute_at`` may.

A value is the result of an instance, or the initial content of an argument's element. If every
instance that matters consumes the same values in two functions, they compute the same results.
"""

from collections.abc import Collection
from functools import cached_property

import islpy as isl

from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.dataflow import (
    Dataflow,
    buffer_tuple_name,
    format_element,
    result_name,
)
from tilewright.programs.analysis.integer_sets import (
    IN,
    OUT,
    Points,
    Relation,
    maps_of,
    relation,
    sample_point,
    union,
)
from tilewright.programs.analysis.reaching_writes import BufferUse
from tilewright.programs.analysis.statements import Parameters, Statement
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Func

UNDEFINED = "Junk"
"""The value of a temporary's element that nothing has written."""
ELEMENT_OF = "Element_"
"""Before the name of a scatter, this names the elements of the buffer that it writes."""


class AmbiguityError(ScheduleError):
    """An instance would run more than once, and its executions would not be interchangeable."""

    def __init__(self, message: str, block: str) -> None:
        super().__init__(message)
        self.block = block


def _with_domain(whole: Relation, name: str) -> Relation:
    """Returns the part of a relation whose domain is the statement or the result of one name."""
    return union(part for part in maps_of(whole) if part.get_tuple_name(IN) == name)


class ValueFlow:
    """The values that each statement of a function consumes, as isl relations.

    The final content of each argument is a *result*. It is treated as one more reader, which runs
    last, so methods that take a statement's name also take a result's.
    """

    def __init__(self, func: Func, parameters: Parameters | None = None) -> None:
        self.dataflow = Dataflow(func, parameters)
        self._buffer_sources: dict[Buffer, Relation] = {}
        self._live: dict[str, Points] = {}

    @cached_property
    def results(self) -> dict[str, Buffer]:
        return {result_name(buffer): buffer for buffer in self.dataflow.arguments}

    @cached_property
    def statements(self) -> dict[str, Statement]:
        return {statement.name: statement for statement in self.dataflow.statements}

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """Each buffer, by the name that its elements have in isl."""
        used = (a.buffer for s in self.statements.values() for a in (s.write, *s.reads))
        return {buffer_tuple_name(buffer): buffer for buffer in (*used, *self.dataflow.arguments)}

    def buffers_read_by(self, name: str) -> list[Buffer]:
        if name in self.results:
            return [self.results[name]]
        return list(dict.fromkeys(read.buffer for read in self.statements[name].reads))

    def instances(self, name: str) -> Points:
        if name in self.results:
            return reaching_writes.instances(
                self.dataflow.uses(self.results[name])[-1].instance_map
            )
        return reaching_writes.instances(self.dataflow.instance_map(self.statements[name]))

    def sources(self, name: str) -> Relation:
        """Returns the relation from a statement's instances to the values that they consume."""
        return union(_with_domain(self._sources_in(b), name) for b in self.buffers_read_by(name))

    @cached_property
    def scatters(self) -> dict[str, Statement]:
        """The statements whose store has an index that is not affine, as one from data is not."""
        return {n: s for n, s in self.statements.items() if not s.write.is_affine}

    def scattered_elements(self, name: str, scatters: Collection[str]) -> Relation:
        """Returns the elements at which a statement reads what some scatters have written.

        A scatter seems to write every element, so its instances do not tell those values apart.
        """
        found = []
        for scatter in scatters:
            buffer = self.statements[scatter].write.buffer
            for use in self.dataflow.uses(buffer):
                if (use.name, use.role) == (name, "read"):
                    parts = maps_of(_with_domain(self._sources_in(buffer), name))
                    elements = relation(use.access).set_tuple_name(OUT, ELEMENT_OF + scatter)
                    own = (part for part in parts if part.get_tuple_name(OUT) == scatter)
                    found += [elements.intersect_domain(part.domain()) for part in own]
        return union(found)

    def _sources_in(self, buffer: Buffer) -> Relation:
        """Returns the relation from all instances that read a buffer to the values they find."""
        if buffer not in self._buffer_sources:
            uses = self.dataflow.uses(buffer)
            if flow := reaching_writes.regular_flow(uses):
                self._buffer_sources[buffer] = flow.writers.union(
                    self._initial_values(buffer, flow.initial)
                )
            else:
                readers = [use for use in uses if use.role == "read"]
                self._buffer_sources[buffer] = union(
                    self._exact_sources(use, buffer) for use in readers
                )
        return self._buffer_sources[buffer]

    def _initial_values(self, buffer: Buffer, elements: Relation) -> Relation:
        """Returns the values that reads find in elements that no statement has yet written."""
        if buffer in self.dataflow.arguments:
            return elements
        undefined = isl.UnionSet(f"{{ {UNDEFINED}[] }}")
        return isl.UnionMap.from_domain_and_range(elements.domain(), undefined)

    def _exact_sources(self, reader: BufferUse, buffer: Buffer) -> Relation:
        """Returns the sources of one reader of a buffer, from the flow between executions."""
        uses = self.dataflow.uses(buffer)
        flow, placement = (
            reaching_writes.execution_flow(uses),
            union([relation(reader.instance_map)]),
        )
        repeats = not reaching_writes.runs_once(reader.instance_map)
        if repeats:
            placement = placement.intersect_domain(self._live_executions(reader.name))
        writers = flow.writers.intersect_domain(placement.domain())
        for update in uses:
            if update.role == "update" and not reaching_writes.runs_once(update.instance_map):
                self._check_counted_once(update, writers)
        instances = union(relation(use.instance_map) for use in uses if use.role != "read")
        initial = self._initial_values(buffer, flow.initial.intersect_domain(placement.domain()))
        values = writers.apply_range(instances).union(initial)
        sources = values.apply_domain(placement)
        if repeats and not placement.apply_range(sources).is_subset(values):
            block = self.statements[reader.name].block
            raise AmbiguityError(
                f'would run "{block}" again for the same instance, on other values of '
                f"{buffer.name}, and use both results.",
                block,
            )
        return sources

    def _check_counted_once(self, update: BufferUse, writers: Relation) -> None:
        """Refuse a reduction if a reader's value includes two executions of one of its terms."""
        statement, placement = self.statements[update.name], relation(update.instance_map)
        for flow in maps_of(writers):
            if flow.get_tuple_name(OUT) == update.name:
                same_reader = flow.reverse().apply_range(flow)
                same_instance = same_reader.intersect(placement.apply_range(placement.reverse()))
                if not same_instance.is_identity():
                    element = self.element_written(
                        statement, same_instance.domain().apply(placement)
                    )
                    problem = f'the same term of "{statement.block}" into {element} twice'
                    raise AmbiguityError(f"would fold {problem}.", statement.block)

    def _live_executions(self, name: str) -> Points:
        """Returns the executions of a statement whose value may reach a result."""
        if name in self.results:
            return union(
                [relation(self.dataflow.uses(self.results[name])[-1].instance_map)]
            ).domain()
        if name not in self._live:
            statement = self.statements[name]
            # If the recursion comes back to this statement, all its executions count as live.
            everything = union([relation(self.dataflow.instance_map(statement))]).domain()
            self._live[name] = everything
            uses = self.dataflow.uses(statement.write.buffer)
            writers = reaching_writes.execution_flow(uses).writers
            needed = everything.subtract(everything)
            for reader in uses:
                if reader.role == "read":
                    needed = needed.union(self._live_executions(reader.name).apply(writers))
            self._live[name] = everything.intersect(needed)
        return self._live[name]

    def element_written(self, statement: Statement, instances: Points) -> str:
        """Returns an element that one of some instances writes, as text such as ``P[3]``."""
        elements = instances.apply(relation(self.dataflow.access_map(statement, [statement.write])))
        return format_element(statement.write.buffer, sample_point(elements))
