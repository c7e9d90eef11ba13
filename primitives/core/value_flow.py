"""What a function computes, apart from its schedule: the values that each instance consumes.

A value is an instance of a statement, or the initial content of an argument's cell. If every
instance that matters consumes the same values in two functions, they compute the same results.
"""

from functools import cached_property

import islpy as isl

from tilewright.programs.analysis import reaching_writes
from tilewright.programs.analysis.dataflow import Dataflow, cell_text, cells_name, result_name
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
from tilewright.programs.analysis.statements import Statement
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Func

JUNK = "Junk"
"""The value of a temporary's cell that nothing has written."""


class AmbiguityError(ScheduleError):
    """Executions of one instance would not be interchangeable."""

    def __init__(self, message: str, block: str) -> None:
        super().__init__(message)
        self.block = block


def from_named(whole: Relation, name: str) -> Relation:
    return union(part for part in maps_of(whole) if part.get_tuple_name(IN) == name)


class ValueFlow:
    def __init__(self, func: Func) -> None:
        self.dataflow = Dataflow(func)
        self.statements = {statement.name: statement for statement in self.dataflow.statements}
        self.results = {result_name(buffer): buffer for buffer in self.dataflow.arguments}
        self._seen: dict[Buffer, Relation] = {}
        self._live: dict[str, Points] = {}

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        used = (a.buffer for s in self.statements.values() for a in (s.write, *s.reads))
        return {cells_name(buffer): buffer for buffer in (*used, *self.dataflow.arguments)}

    def buffers_read_by(self, name: str) -> list[Buffer]:
        if name in self.results:
            return [self.results[name]]
        return list(dict.fromkeys(read.buffer for read in self.statements[name].reads))

    def instances(self, name: str) -> Points:
        if name in self.results:
            return reaching_writes.instances(self.dataflow.uses(self.results[name])[-1].placement)
        return reaching_writes.instances(self.dataflow.placement(self.statements[name]))

    def sources(self, name: str) -> Relation:
        """From the instances of a statement to the values that they consume."""
        return union(from_named(self._seen_in(b), name) for b in self.buffers_read_by(name))

    def _seen_in(self, buffer: Buffer) -> Relation:
        if buffer not in self._seen:
            uses = self.dataflow.uses(buffer)
            if flow := reaching_writes.regular_flow(uses):
                self._seen[buffer] = flow.writers.union(self._initial(buffer, flow.initial))
            else:
                readers = [use for use in uses if use.role == "read"]
                self._seen[buffer] = union(self._seen_by(use, buffer) for use in readers)
        return self._seen[buffer]

    def _initial(self, buffer: Buffer, cells: Relation) -> Relation:
        if buffer in self.dataflow.arguments:
            return cells
        junk = isl.UnionSet(f"{{ {JUNK}[] }}")
        return isl.UnionMap.from_domain_and_range(cells.domain(), junk)

    def _seen_by(self, reader: BufferUse, buffer: Buffer) -> Relation:
        """The sources of one reader, from the exact flow between executions."""
        uses = self.dataflow.uses(buffer)
        flow, placement = reaching_writes.execution_flow(uses), union([relation(reader.placement)])
        repeats = not reaching_writes.runs_once(reader.placement)
        if repeats:
            placement = placement.intersect_domain(self._live_executions(reader.name))
        writers = flow.writers.intersect_domain(placement.domain())
        for update in uses:
            if update.role == "update" and not reaching_writes.runs_once(update.placement):
                self._check_counted_once(update, writers)
        instances = union(relation(use.placement) for use in uses if use.role != "read")
        initial = self._initial(buffer, flow.initial.intersect_domain(placement.domain()))
        values = writers.apply_range(instances).union(initial)
        seen = values.apply_domain(placement)
        if repeats and not placement.apply_range(seen).is_subset(values):
            block = self.statements[reader.name].block
            raise AmbiguityError(
                f'would run "{block}" again for the same point, on other values of {buffer.name}, '
                "and use both results.",
                block,
            )
        return seen

    def _check_counted_once(self, update: BufferUse, writers: Relation) -> None:
        placement = relation(update.placement)
        for seen in maps_of(writers):
            if seen.get_tuple_name(OUT) == update.name:
                together = seen.reverse().apply_range(seen)
                twins = together.intersect(placement.apply_range(placement.reverse()))
                if not twins.is_identity():
                    statement = self.statements[update.name]
                    cell = self.cell_written(statement, twins.domain().apply(placement))
                    message = f'would fold the same term of "{statement.block}" into {cell} twice.'
                    raise AmbiguityError(message, statement.block)

    def _live_executions(self, name: str) -> Points:
        """The executions of a statement whose value may reach a result."""
        if name in self.results:
            return union([relation(self.dataflow.uses(self.results[name])[-1].placement)]).domain()
        if name not in self._live:
            statement = self.statements[name]
            # On a cycle, every execution counts as live.
            everything = union([relation(self.dataflow.placement(statement))]).domain()
            self._live[name] = everything
            uses = self.dataflow.uses(statement.write.buffer)
            writers, needed = (
                reaching_writes.execution_flow(uses).writers,
                everything.subtract(everything),
            )
            for reader in uses:
                if reader.role == "read":
                    needed = needed.union(self._live_executions(reader.name).apply(writers))
            self._live[name] = everything.intersect(needed)
        return self._live[name]

    def cell_written(self, statement: Statement, instances: Points) -> str:
        cells = instances.apply(relation(self.dataflow.access(statement, [statement.write])))
        return cell_text(statement.write.buffer, sample_point(cells))
