"""The questions that loading, scheduling and lowering ask about a function's dataflow."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import islpy as isl
from tvm import tirx

from .. import ir
from ..ir import Buffer, Func, Loop
from . import reaching_writes
from .declarations import params_of
from .integer_sets import (
    IN,
    OUT,
    Points,
    Relation,
    exclusive_context,
    isl_name,
    isl_tuple,
    maps_of,
    relation,
    renew_effort,
    sample_point,
    unnamed,
)
from .reaching_writes import BufferUse, touched_elements
from .reductions import as_selection
from .statements import Access, Parameters, Statement, list_statements
from .unwritten_reads import unwritten_reads

_FEW_STATEMENTS = 8
"""So many users of a buffer can be compared in pairs."""


def buffer_tuple_name(buffer: Buffer) -> str:
    """Returns the name of the isl tuple whose points are a buffer's elements."""
    return isl_name("B", buffer.name)


def format_element(buffer: Buffer, element: Sequence[int]) -> str:
    """Returns an element as messages show it, such as ``A[3, 0]``."""
    return f"{buffer.name}[{', '.join(map(str, element)) or '()'}]"


def result_name(argument: Buffer) -> str:
    """Returns the name of a made-up last statement, the caller's read of a whole argument."""
    return isl_name("R", argument.name)


def _classify_updates(statements: list[Statement]) -> list[Statement]:
    """Settle which statements count as reduction updates, and adjust their reads to match.

    Updates commute only with those of the same operator, so for each buffer only the operator of
    its first update counts. An update's read of its own element is implied, and is dropped.
    """
    reducers: dict[Buffer, type] = {}
    result = []
    for statement in statements:
        write, reducer = statement.write, statement.reducer
        if reducer is not None and reducers.setdefault(write.buffer, reducer) is reducer:
            reads = tuple(read for read in statement.reads if not read.is_own_element)
            result.append(replace(statement, reads=reads))
        elif reducer is None and write.is_exact:
            result.append(statement)
        else:
            # A write that may not happen passes the old value on, as if it had read it.
            old_value = () if write.is_exact else (write,)
            result.append(replace(statement, reducer=None, reads=statement.reads + old_value))
    return result


class Dataflow:
    """The dataflow of one function. Each answer is computed when first asked for."""

    def __init__(self, func: Func, parameters: Parameters | None = None) -> None:
        """If the function is a part of another, ``parameters`` are those of the whole."""
        self.func = func
        self.parameters = parameters or Parameters(func)
        self.arguments = set(params_of(func).buffers)
        self._prefix = f"[{', '.join(self.parameters.names)}] -> "
        self._uses: dict[Buffer, tuple[BufferUse, ...]] = {}
        self._allocation_loops: dict[Buffer, tuple[Loop, ...]] = {}

    @cached_property
    def statements(self) -> list[Statement]:
        return _classify_updates(list_statements(self.func, self.parameters))

    @cached_property
    def _users(self) -> dict[Buffer, list[Statement]]:
        return _by_buffer(self.statements)

    @cached_property
    def _inside(self) -> dict[Loop, list[Statement]]:
        """The statements in each loop."""
        found: dict[Loop, list[Statement]] = {}
        for statement in self.statements:
            for loop in statement.loops:
                found.setdefault(loop, []).append(statement)
        return found

    @cached_property
    def _loops(self) -> dict[ir.Var, list[Loop]]:
        """The ``for`` loops of each variable."""
        found: dict[ir.Var, list[Loop]] = {}
        for loop in self._inside:
            if isinstance(loop, tirx.For):
                found.setdefault(loop.loop_var, []).append(loop)
        return found

    @cached_property
    def written(self) -> list[Buffer]:
        """The buffers that the function writes, in program order."""
        return list(dict.fromkeys(statement.write.buffer for statement in self.statements))

    def instance_map(self, statement: Statement) -> str:
        """Returns the map from a statement's executions to its instances, as isl text."""
        execution = isl_tuple(statement.name, "l", len(statement.loops))
        instance = isl_tuple(statement.name, "x", statement.num_axes)
        return f"{self._prefix}{{ {execution} -> {instance} : {statement.constraints} }}"

    def access_map(self, statement: Statement, accesses: Sequence[Access]) -> str:
        """Returns the map from instances to elements for accesses of one buffer, as isl text."""
        buffer = accesses[0].buffer
        instance = isl_tuple(statement.name, "x", statement.num_axes)
        element = isl_tuple(buffer_tuple_name(buffer), "c", len(buffer.shape))
        where = " or ".join(dict.fromkeys(f"({access.constraints})" for access in accesses))
        return f"{self._prefix}{{ {instance} -> {element} : {where} }}"

    def elements(self, statement: Statement, accesses: Sequence[Access]) -> Relation:
        """Maps the instances that run to the elements that they touch."""
        running = reaching_writes.instances(self.instance_map(statement))
        return relation(self.access_map(statement, accesses)).intersect_domain(running)

    def _identity_map(self, buffer: Buffer, source: str, target: str) -> str:
        """Returns the identity on a buffer's index space between two tuple names, as isl text."""
        sizes = list(map(self.parameters.printer({}).value, buffer.shape))
        bounds = [f"0 <= c{d}" + (f" < {size}" if size else "") for d, size in enumerate(sizes)]
        where = " and ".join((*bounds, *self.parameters.assumptions))
        one, other = (isl_tuple(name, "c", len(sizes)) for name in (source, target))
        return f"{self._prefix}{{ {one} -> {other} : {where} }}"

    def users(self, buffer: Buffer) -> list[Statement]:
        """Returns the statements that read or write a buffer."""
        return self._users.get(buffer, [])

    def is_written(self, buffer: Buffer) -> bool:
        return any(statement.write.buffer.same_as(buffer) for statement in self.users(buffer))

    def uses(self, buffer: Buffer) -> tuple[BufferUse, ...]:
        """Returns a buffer's reads, writes and updates. An argument ends with the caller's read."""
        if buffer not in self._uses:
            self._uses[buffer] = tuple(self._list_uses(buffer))
        return self._uses[buffer]

    def _list_uses(self, buffer: Buffer, only_exact: bool = False) -> list[BufferUse]:
        uses = []
        numbers: dict[tuple[int, ...], int] = {}
        for statement in self.users(buffer):
            # Positions are renumbered among this buffer's users, so that a change to another
            # statement does not miss the caches in `reaching_writes`.
            prefixes = (statement.position[: n + 1] for n in range(len(statement.position)))
            position = tuple(numbers.setdefault(prefix, len(numbers)) for prefix in prefixes)
            place = statement.name, position, self.instance_map(statement)
            reads = [read for read in statement.reads if read.buffer.same_as(buffer)]
            if reads := [read for read in reads if read.is_exact or not only_exact]:
                uses.append(BufferUse("read", *place, self.access_map(statement, reads)))
            if statement.write.buffer.same_as(buffer):
                access = self.access_map(statement, [statement.write])
                uses.append(BufferUse("update" if statement.reducer else "write", *place, access))
        if buffer in self.arguments:
            name = result_name(buffer)
            position = (len(numbers),) + (0,) * len(buffer.shape)
            placement = self._identity_map(buffer, name, name)
            access = self._identity_map(buffer, name, buffer_tuple_name(buffer))
            uses.append(BufferUse("read", name, position, placement, access))
        return uses

    @exclusive_context()
    def first_unwritten_read(
        self, buffer: Buffer, only_exact: bool = False, calls: Points | None = None
    ) -> tuple[str, Points] | None:
        """Finds a statement that reads elements before anything writes them: its name, and those.

        ``only_exact`` passes over reads that depend on data. Only some ``calls`` count: by default,
        those that do not end in an error because an index is out of range.
        """
        uses = self._list_uses(buffer, only_exact) if only_exact else self.uses(buffer)
        if self.parameters.names and calls is None:
            calls = self.valid_calls
        renew_effort(len(uses))
        for read, elements in unwritten_reads(uses):
            found = elements if calls is None else elements.intersect_params(calls)
            if not found.is_empty():
                return read.name, found
        return None

    @exclusive_context()
    def ever_runs(self, statement: Statement) -> bool:
        return not reaching_writes.instances(self.instance_map(statement)).is_empty()

    @exclusive_context()
    def overruns(self, statement: Statement) -> list[tuple[Buffer, Points]]:
        """Returns each buffer that a statement overruns in some call, and the indices outside it.

        Accesses that depend on data are left out. They are checked in the call.
        """
        found, placement = [], unnamed(self.instance_map(statement))
        for access in (statement.write, *statement.reads):
            if access.is_exact:
                elements = unnamed(self.access_map(statement, [access]))
                outside = _outside(placement, elements, self._identity_map(access.buffer, "", ""))
                if outside is not None:
                    found.append((access.buffer, outside))
        return found

    @property
    def all_calls(self) -> Points:
        """The sizes and scalars that the analysis considers."""
        return isl.Set(f"{self._prefix}{{ : {' and '.join(self.parameters.assumptions)} }}")

    @cached_property
    def valid_calls(self) -> Points:
        """The sizes and scalars for which no statement has an overrun."""
        valid = self.all_calls
        for statement in self.statements:
            renew_effort(len(statement.reads))
            for _, outside in self.overruns(statement):
                valid = valid.subtract(outside.params()).coalesce()
        return valid

    def example(self, buffer: Buffer, elements: Points) -> tuple[str, str]:
        """Returns one of a buffer's elements as text, and a clause that says in which call."""
        point = elements.sample_point()
        kind, names = isl.dim_type.param, elements.get_var_names(isl.dim_type.param)
        values = {x: point.get_coordinate_val(kind, n).to_python() for n, x in enumerate(names)}
        call = self.parameters.describe(values)
        element = format_element(buffer, sample_point(isl.Set.from_point(point)))
        return element, f" when {call}" * bool(call)

    @exclusive_context()
    def allocation_loops(self, temporary: Buffer) -> tuple[Loop, ...]:
        """Returns the loops inside which a temporary can be allocated, outermost first.

        They enclose all its uses, and no value in it passes from one of their iterations to
        another.
        """
        if temporary not in self._allocation_loops:
            self._allocation_loops[temporary] = self._find_allocation_loops(temporary)
        return self._allocation_loops[temporary]

    def _find_allocation_loops(self, temporary: Buffer) -> tuple[Loop, ...]:
        uses = self.uses(temporary)
        loops = self.users(temporary)[0].loops[: reaching_writes.shared_depth(uses)]
        is_regular = not loops or reaching_writes.regular_flow(uses) is not None
        pairs = [] if is_regular else maps_of(reaching_writes.execution_flow(uses).writers)
        for level, loop in enumerate(loops):
            carried = (pair.order_gt(IN, level, OUT, level) for pair in pairs)
            if isinstance(loop, tirx.While) or not all(pair.is_empty() for pair in carried):
                return loops[:level]
        return loops

    @exclusive_context()
    def find_race(self, loop: Loop) -> str | None:
        """Returns why a loop's iterations cannot run in parallel, or None if they can.

        A reduction over vector lanes or threads is no race, because lowering gives each a partial
        result.
        """
        inside = self._inside.get(loop, [])
        renew_effort(len(inside))
        can_reduce = loop.kind == ir.VECTORIZED or ir.thread_axis(loop).startswith("threadIdx")
        if (can_reduce and _is_one_reduction(inside)) or self._is_tuple_in_lanes(loop, inside):
            # A loop that repeats a whole reduction has no partial results to combine.
            level = next(n for n, other in enumerate(inside[0].loops) if other.same_as(loop))
            if all(reaching_writes.runs_once(self.instance_map(s), level) for s in inside):
                return None
        return self._find_conflict(loop, inside)

    def _is_tuple_in_lanes(self, loop: Loop, inside: Sequence[Statement]) -> bool:
        """Whether a loop is vectorized around one block of several updates, or of a selection."""
        blocks = ir.blocks_in(loop) if loop.kind == ir.VECTORIZED else []
        if len(blocks) != 1 or not any(a.iter_type == ir.REDUCE for a in blocks[0].block.iter_vars):
            return False
        if all(s.reducer or s.part.startswith("init") for s in inside):
            written = {statement.write.buffer for statement in inside}
            return not any(read.buffer in written for s in inside for read in s.reads)
        # Lowering keeps a selection's results exactly, as long as no loop changes places.
        return (
            loop.body.same_as(blocks[0])
            and as_selection(blocks[0].block.body) is not None
            and all(
                ir.same(access.indices, statement.store.indices)
                for statement in inside
                for access in ir.accesses(loop, statement.write.buffer)
            )
        )

    @exclusive_context()
    def is_reduction_loop(self, var: ir.Var) -> bool:
        """Whether a loop is that of a reduction, so that parallel iterations must be combined."""
        loops = self._loops.get(var, [])
        inside = [statement for loop in loops for statement in self._inside[loop]]
        return _is_one_reduction(inside) and self._find_conflict(loops[0], inside) is not None

    def _find_conflict(self, loop: Loop, inside: Sequence[Statement]) -> str | None:
        """Describes an element that one iteration writes and another touches, or returns None."""
        if not inside:
            return None
        level = next(n for n, other in enumerate(inside[0].loops) if other.same_as(loop))
        users = _by_buffer(inside)
        cleared: set[Buffer] = set()
        for buffer, some in users.items():
            is_written = any(user.write.buffer.same_as(buffer) for user in some)
            if is_written and len(some) > _FEW_STATEMENTS and self._are_apart(buffer, some, level):
                cleared.add(buffer)
        for writer in inside:
            buffer = writer.write.buffer
            for other in () if buffer in cleared else users[buffer]:
                if (element := self._conflict(writer, other, level)) is None:
                    continue
                if buffer not in self.arguments and len(self.allocation_loops(buffer)) > level:
                    cleared.add(buffer)  # Each iteration has a copy of its own.
                    break
                who = "" if other.block == writer.block else f' that "{other.block}" uses'
                return (
                    f'"{writer.block}" writes {format_element(buffer, element)}{who}, '
                    "and so depends on another iteration."
                )
        return None

    def _touched(self, statement: Statement, accesses: Sequence[Access]) -> tuple[str, str]:
        """Returns the arguments of ``touched_elements``, without names."""
        return unnamed(self.instance_map(statement)), unnamed(self.access_map(statement, accesses))

    def _conflict(self, writer: Statement, other: Statement, level: int) -> list[int] | None:
        accesses = _accesses_of(other, writer.write.buffer)
        written, touched = self._touched(writer, [writer.write]), self._touched(other, accesses)
        return _conflict_between(written, touched, level)

    def _are_apart(self, buffer: Buffer, users: Sequence[Statement], level: int) -> bool:
        """Whether a hull of all accesses keeps iterations apart, which spares comparing pairs."""
        hull = None
        for user in users:
            touched = touched_elements(*self._touched(user, _accesses_of(user, buffer)))
            touched = touched.project_out(IN, level + 1, len(user.loops) - level - 1)
            hull = (touched if hull is None else hull.union(touched)).coalesce()
            if hull.n_basic_map() > _FEW_STATEMENTS:
                hull = isl.Map.from_basic_map(hull.simple_hull())
        return _conflicting_element(hull, hull, level) is None


def _accesses_of(statement: Statement, buffer: Buffer) -> list[Access]:
    return [a for a in (statement.write, *statement.reads) if a.buffer.same_as(buffer)]


def _by_buffer(statements: Sequence[Statement]) -> dict[Buffer, list[Statement]]:
    """Returns the statements that read or write each buffer."""
    users: dict[Buffer, list[Statement]] = {}
    for statement in statements:
        for buffer in {access.buffer for access in (statement.write, *statement.reads)}:
            users.setdefault(buffer, []).append(statement)
    return users


@lru_cache(maxsize=4096)
def _outside(placement: str, access: str, whole_buffer: str) -> Points | None:
    """Returns the indices beyond a buffer that an access has, or None if there are none."""
    elements = reaching_writes.instances(placement).apply(relation(access))
    outside = elements.subtract(relation(whole_buffer).range())
    return None if outside.is_empty() else outside


@lru_cache(maxsize=4096)
def _conflict_between(
    written: tuple[str, str], touched: tuple[str, str], level: int
) -> list[int] | None:
    return _conflicting_element(touched_elements(*written), touched_elements(*touched), level)


def _is_one_reduction(statements: Sequence[Statement]) -> bool:
    """Whether the statements are one update, with any ``init``, and none reads the result."""
    updates = [statement for statement in statements if not statement.part.startswith("init")]
    if len(updates) != 1 or updates[0].reducer is None:
        return False
    buffer = updates[0].write.buffer
    return not any(read.buffer.same_as(buffer) for s in statements for read in s.reads)


def _conflicting_element(written: Relation, touched: Relation, level: int) -> list[int] | None:
    """Returns an element that is written and touched in different iterations of a loop, or None.

    ``level`` is the loop's depth. Both executions are in the same iteration of the loops around it.
    """
    pairs = written.apply_range(touched.reverse())
    for outer in range(level):
        pairs = pairs.equate(IN, outer, OUT, outer)
    for order in (pairs.order_lt, pairs.order_gt):
        conflicts = order(IN, level, OUT, level)
        if not conflicts.is_empty():
            pair = isl.Set.from_point(conflicts.wrap().sample_point()).unwrap()
            return sample_point(pair.domain().apply(written).intersect(pair.range().apply(touched)))
    return None
