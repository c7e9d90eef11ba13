"""The questions that loading, scheduling and lowering ask about a function's dataflow."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import islpy as isl
from tvm import tirx

from .. import ir
from ..ir import Buffer, Func, Loop
from . import reaching_writes
from .integer_sets import (
    IN,
    OUT,
    Points,
    Relation,
    Texts,
    isl_name,
    maps_of,
    relation,
    sample_point,
    tuple_of,
)
from .reaching_writes import BufferUse
from .statements import Access, Statement, assumptions, flatten, symbols


def cells_name(buffer: Buffer) -> str:
    return isl_name("B", buffer.name)


def cell_text(buffer: Buffer, cell: Sequence[int]) -> str:
    return f"{buffer.name}[{', '.join(map(str, cell)) or '()'}]"


def result_name(argument: Buffer) -> str:
    """The statement that stands for the caller, who reads an argument when the function ends."""
    return isl_name("R", argument.name)


def _with_roles(statements: list[Statement]) -> list[Statement]:
    """Updates commute only with those of the same operator; each buffer's first one is taken."""
    reducers: dict[Buffer, Any] = {}
    result = []
    for statement in statements:
        write, reducer = statement.write, statement.reducer
        if reducer is not None and reducers.setdefault(write.buffer, reducer) is reducer:
            reads = tuple(read for read in statement.reads if not read.is_own_cell)
            result.append(replace(statement, reads=reads))
        else:
            # A write that may not happen passes the old value on, as if it had read it.
            kept = () if write.is_exact else (write,)
            result.append(replace(statement, reducer=None, reads=statement.reads + kept))
    return result


class Dataflow:
    """The dataflow of one function. Each answer is computed when first asked for."""

    def __init__(self, func: Func) -> None:
        self.func = func
        self.statements = _with_roles(flatten(func))
        self.arguments = {param for param in func.params if tirx.is_buffer_var(param)}
        self._symbols = symbols(func)
        self._parameters = f"[{', '.join(map(str, self._symbols.values()))}] -> "
        self._uses: dict[Buffer, tuple[BufferUse, ...]] = {}

    @cached_property
    def written(self) -> list[Buffer]:
        return list(dict.fromkeys(statement.write.buffer for statement in self.statements))

    def placement(self, statement: Statement) -> str:
        """From executions to instances."""
        execution = tuple_of(statement.name, "l", len(statement.loops))
        instance = tuple_of(statement.name, "x", statement.rank)
        return f"{self._parameters}{{ {execution} -> {instance} : {statement.constraints} }}"

    def access(self, statement: Statement, accesses: Sequence[Access]) -> str:
        """From instances to cells, for accesses of one buffer."""
        buffer = accesses[0].buffer
        instance = tuple_of(statement.name, "x", statement.rank)
        cell = tuple_of(cells_name(buffer), "c", len(buffer.shape))
        where = " or ".join(dict.fromkeys(f"({access.constraints})" for access in accesses))
        return f"{self._parameters}{{ {instance} -> {cell} : {where} }}"

    def cells(self, statement: Statement, accesses: Sequence[Access]) -> Relation:
        """From the instances that run to the cells that they touch."""
        running = reaching_writes.instances(self.placement(statement))
        return relation(self.access(statement, accesses)).intersect_domain(running)

    def _each_cell(self, buffer: Buffer, source: str, target: str) -> str:
        sizes = [Texts(self._symbols).value(size) for size in buffer.shape]
        bounds = [f"0 <= c{d}" + (f" < {size}" if size else "") for d, size in enumerate(sizes)]
        where = " and ".join((*bounds, *assumptions(self.func)))
        one, other = (tuple_of(name, "c", len(sizes)) for name in (source, target))
        return f"{self._parameters}{{ {one} -> {other} : {where} }}"

    def all_cells(self, buffer: Buffer) -> Points:
        return relation(self._each_cell(buffer, cells_name(buffer), cells_name(buffer))).range()

    def users(self, buffer: Buffer) -> list[Statement]:
        return [
            statement
            for statement in self.statements
            if any(access.buffer.same_as(buffer) for access in (statement.write, *statement.reads))
        ]

    def uses(self, buffer: Buffer) -> tuple[BufferUse, ...]:
        if buffer not in self._uses:
            self._uses[buffer] = tuple(self._list_uses(buffer))
        return self._uses[buffer]

    def _list_uses(self, buffer: Buffer) -> list[BufferUse]:
        uses = []
        ranks: dict[tuple[int, ...], int] = {}
        for statement in self.users(buffer):
            # Renumbered, so that statements elsewhere do not change the key of a cached flow.
            prefixes = (statement.position[: n + 1] for n in range(len(statement.position)))
            position = tuple(ranks.setdefault(prefix, len(ranks)) for prefix in prefixes)
            place = statement.name, position, self.placement(statement)
            if reads := [read for read in statement.reads if read.buffer.same_as(buffer)]:
                uses.append(BufferUse("read", *place, self.access(statement, reads)))
            if statement.write.buffer.same_as(buffer):
                access = self.access(statement, [statement.write])
                uses.append(BufferUse("update" if statement.reducer else "write", *place, access))
        if buffer in self.arguments:
            name = result_name(buffer)
            position = (len(ranks),) + (0,) * len(buffer.shape)
            placement = self._each_cell(buffer, name, name)
            access = self._each_cell(buffer, name, cells_name(buffer))
            uses.append(BufferUse("read", name, position, placement, access))
        return uses

    def unwritten_reads(self, buffer: Buffer) -> dict[str, Points]:
        """For each statement, by name, the cells that it reads before anything writes them."""
        uses = self.uses(buffer)
        flow = reaching_writes.regular_flow(uses) or reaching_writes.execution_flow(uses)
        found = [part for part in maps_of(flow.initial) if not part.is_empty()]
        return {part.get_tuple_name(IN): part.range() for part in found}

    def out_of_bounds(self, statement: Statement) -> tuple[Buffer, list[int]] | None:
        """A buffer that the statement certainly overruns, and a cell outside it that it touches."""
        for access in (statement.write, *statement.reads):
            if access.is_exact:
                cells = self.cells(statement, [access]).range()
                outside = cells.subtract(self.all_cells(access.buffer))
                if not outside.is_empty():
                    return access.buffer, sample_point(outside)
        return None

    def home(self, temporary: Buffer) -> tuple[Loop, ...]:
        """The loops that carry none of a temporary's values: each iteration can have its own."""
        uses = self.uses(temporary)
        loops = self.users(temporary)[0].loops[: reaching_writes.shared_depth(uses)]
        is_regular = not loops or reaching_writes.regular_flow(uses) is not None
        pairs = [] if is_regular else maps_of(reaching_writes.execution_flow(uses).writers)
        for level, loop in enumerate(loops):
            carried = (pair.order_gt(IN, level, OUT, level) for pair in pairs)
            if isinstance(loop, tirx.While) or not all(pair.is_empty() for pair in carried):
                return loops[:level]
        return loops

    def race(self, loop: Loop) -> str | None:
        """Why a loop's iterations cannot run at once, if they touch a cell that one writes."""
        inside = [s for s in self.statements if any(loop.same_as(other) for other in s.loops)]
        can_fold = loop.kind == ir.VECTORIZED or ir.thread_axis(loop).startswith("threadIdx")
        if can_fold and _folds_lanes(inside):
            # A loop that repeats a whole reduction has no partial results to combine.
            level = next(n for n, other in enumerate(inside[0].loops) if other.same_as(loop))
            if all(
                reaching_writes.runs_once(self.placement(statement), level) for statement in inside
            ):
                return None
        return self._clash(loop, inside)

    def is_folded(self, var: ir.Var) -> bool:
        """Whether a loop's iterations update the same cells, so their results must be combined."""
        pairs = [
            (s, o)
            for s in self.statements
            for o in s.loops
            if var.same_as(getattr(o, "loop_var", None))
        ]
        inside = [statement for statement, _ in pairs]
        return _folds_lanes(inside) and self._clash(pairs[0][1], inside) is not None

    def _clash(self, loop: Loop, inside: Sequence[Statement]) -> str | None:
        for writer in inside:
            buffer = writer.write.buffer
            level = next(n for n, other in enumerate(writer.loops) if other.same_as(loop))
            if buffer not in self.arguments and len(self.home(buffer)) > level:
                continue
            written = reaching_writes.touched(
                self.placement(writer), self.access(writer, [writer.write])
            )
            for other in inside:
                accesses = [a for a in (other.write, *other.reads) if a.buffer.same_as(buffer)]
                if not accesses:
                    continue
                met = reaching_writes.touched(self.placement(other), self.access(other, accesses))
                if (cell := _shared_cell(written, met, level)) is not None:
                    who = "" if other.block == writer.block else f' that "{other.block}" uses'
                    return (
                        f'"{writer.block}" writes {cell_text(buffer, cell)}{who}, '
                        "and so depends on another iteration."
                    )
        return None


def _folds_lanes(statements: Sequence[Statement]) -> bool:
    """Whether the statements are one reduction. Lowering gives each lane a partial result."""
    updates = [statement for statement in statements if not statement.part.startswith("init")]
    if len(updates) != 1 or updates[0].reducer is None:
        return False
    buffer = updates[0].write.buffer
    return not any(read.buffer.same_as(buffer) for s in statements for read in s.reads)


def _shared_cell(written: Relation, met: Relation, level: int) -> list[int] | None:
    """A cell that two executions touch which first differ in the loop at the given level."""
    pairs = written.apply_range(met.reverse())
    for outer in range(level):
        pairs = pairs.equate(IN, outer, OUT, outer)
    for order in (pairs.order_lt, pairs.order_gt):
        clash = order(IN, level, OUT, level)
        if not clash.is_empty():
            pair = isl.Set.from_point(clash.wrap().sample_point()).unwrap()
            return sample_point(pair.domain().apply(written).intersect(pair.range().apply(met)))
    return None
