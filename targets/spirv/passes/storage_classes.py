"""Choosing each buffer's storage class, and the region of it that a dispatch must keep.

Before, a temporary has its whole shape and no storage class::

    T = alloc_buffer((1024, 4))
    for t in thread_binding(1024, "threadIdx.x"):
        for j in unroll(4): T[t, j] = X[t, j] * 2
        for j in unroll(4): Y[t, j] = T[t, j] + 1

After lowering applies the allocation that is chosen here, each thread has four registers::

    T = private((1, 4))
    for t in thread_binding(1024, "threadIdx.x"):
        for j in unroll(4): T[0, j] = X[t, j] * 2
        for j in unroll(4): Y[t, j] = T[0, j] + 1
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.encodings import memory_spaces_of
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.ir import Buffer, Expr, Func, Loop, Stmt, Store, Var
from tilewright.programs.limits import MAX_ELEMENTS
from tilewright.programs.lowering.block_lowering import Window, folded_if, window_of, with_alignment

from ...passes.tails import is_straight_line
from ..shader import (
    Grid,
    is_guard,
    is_matrix_loop,
    loop_vars,
    own_part,
    product_of,
    written_buffers,
)
from .thread_registers import in_thread_registers
from .workgroups import diverges, is_thread_loop

SPACES = ("storage", "uniform", "workgroup", "private")
DOUBLE_BUFFER = "double_buffer"
"""The annotation of a loop whose iterations alternate between two copies of its shared buffers."""
_MAX_PRIVATE_BYTES = 1 << 14
MAX_DEFAULT_SHARED_BYTES = 1 << 12
"""A larger temporary goes to workgroup memory only on request."""
_MAX_TILE_EXTENT = 1 << 14


@dataclass(frozen=True)
class StoragePlan:
    """Where and how one dispatch stores a buffer."""

    space: str
    window: Window | None = None
    """The region to which the buffer shrinks, or None if it is kept whole."""
    copies: tuple[tuple[Expr, Expr], ...] = ()
    """Extra leading dimensions, as index and extent, for a copy per thread, workgroup or parity."""
    double_buffer_var: Var | None = None
    """The variable of the loop whose iterations alternate between two copies."""
    is_speculative: bool = False
    """Whether guards were removed, so that the loads that compute it may be out of bounds."""


def local_bytes(buffer: Buffer, shape: Sequence[Expr]) -> int:
    """Return a region's size in private or workgroup memory, at 4 bytes or more an element.

    One that depends on the sizes counts as too large for either.
    """
    elements = ir.constant_int(product_of(shape))
    return (MAX_ELEMENTS if elements is None else elements) * max(
        numpy_type(ir.dtype_of(buffer)).itemsize, 4
    )


def _paths_to(buffer: Buffer, body: Stmt) -> list[tuple[Stmt, ...]]:
    """Return the paths to the statements that use a buffer directly, not only in their children."""
    paths = (path for path in ir.walk(body) if not isinstance(path[-1], tirx.SeqStmt))
    return [path for path in paths if ir.uses(own_part(path[-1]), {buffer})]


def _has_static_indices(buffer: Buffer, body: Stmt, loops: Sequence[Loop]) -> bool:
    """Return whether unrolling removes the given loops' variables from every index of a buffer.

    An index that is loaded from memory can point anywhere, so it is never static.
    """
    indices = [access.indices for access in ir.accesses(body, buffer)]
    used = ir.variables(indices)
    moving = [loop for loop in loops if loop.loop_var in used and ir.constant_int(loop.extent) != 1]
    return not ir.collect(indices, ir.Load) and all(map(is_straight_line, moving))


def _may_be_registers(buffer: Buffer, body: Stmt, tile: Window) -> bool:
    """A tile may span far more than it touches, if the driver can tell which elements those are.

    It cannot where indices are divided, and would then give each thread the whole array.
    """
    if ir.constant_int(product_of(tile.shape)) is None:
        return False
    is_divided = ir.collect([access.indices for access in ir.accesses(body, buffer)], ir.DIVISIONS)
    return not is_divided or local_bytes(buffer, tile.shape) <= _MAX_PRIVATE_BYTES


class StorageAllocator:
    """Chooses the allocations of a function's buffers, one dispatch at a time."""

    def __init__(
        self, func: Func, dataflow: Dataflow, ranges: Ranges, nests: Sequence[Stmt]
    ) -> None:
        self._func, self._ranges = func, ranges
        self._requested: dict[Buffer, str] = {}
        self._outer_loops: dict[Buffer, tuple[Loop, ...]] = {}
        """For each temporary that only one dispatch uses, the loops inside which it can live.

        These loops carry none of its values, so each of their iterations can have its own copy.
        """
        self._added: set[Buffer] = set()
        self._in_registers: set[Buffer] = set()
        requests, used = memory_spaces_of(func), list(map(ir.variables, nests))
        for buffer in ir.temporaries(func):
            if sum(buffer in variables for variables in used) == 1:
                self._outer_loops[buffer] = dataflow.allocation_loops(buffer)
        for buffer in (*dataflow.arguments, *ir.temporaries(func)):
            if (space := requests.get(str(buffer.name))) is not None:
                self._requested[buffer] = space
                self._check_request(buffer, space, dataflow)

    def _check_request(self, buffer: Buffer, space: str, dataflow: Dataflow) -> None:
        """Raise ``TargetError`` if the space that ``memory_space`` chose cannot hold the buffer."""
        if space not in SPACES:
            raise TargetError(
                f"memory_space gave {buffer.name} an {unknown_name('space', space, SPACES)}"
            )
        if space == "uniform" and buffer in set(dataflow.written):
            raise self._refusal(buffer, "the program writes it")
        if space == "uniform" and numpy_type(ir.dtype_of(buffer)).itemsize < 4:
            raise self._refusal(buffer, "its elements have fewer than 32 bits")
        if space in ("workgroup", "private") and buffer in dataflow.arguments:
            raise self._refusal(buffer, "it is an argument, which the host must reach")

    def _refusal(self, buffer: Buffer, reason: str) -> TargetError:
        return TargetError(
            f"{buffer.name} cannot be in {self._requested[buffer]} memory: {reason}."
        )

    def _preferred_space(self, buffer: Buffer) -> str | None:
        """Return the space that was requested, or else the one that the buffer's scope implies."""
        is_shared = buffer.scope().startswith("shared")
        return self._requested.get(buffer, "workgroup" if is_shared else None)

    def add(
        self, name: str, shape: Sequence[Expr], dtype: str, outer: tuple[Loop, ...], space: str
    ) -> Buffer:
        """Return a new temporary that lives inside the ``outer`` loops, and is never shrunk."""
        buffer = ir.new_buffer(name, shape, dtype)
        self._outer_loops[buffer], self._requested[buffer] = outer, space
        self._added.add(buffer)
        return buffer

    def _window(
        self, buffer: Buffer, body: Stmt, outer: Sequence[Loop], around: Collection[Var] = ()
    ) -> Window:
        """A long window of a symbolic dimension reflects only the limit on sizes."""
        window = window_of(buffer, body, outer, self._ranges, around)
        for dim, size in enumerate(buffer.shape):
            is_long = (ir.constant_int(window.shape[dim]) or 0) > _MAX_TILE_EXTENT
            if is_long and ir.constant_int(size) is None:
                window.starts[dim], window.shape[dim] = Linear(), size
        return window

    def _workgroup_window(self, buffer: Buffer, body: Stmt) -> Window:
        """Return the region of a buffer that all the threads of a workgroup touch together."""
        outer = [loop for loop in self._outer_loops[buffer] if not is_thread_loop(loop)]
        return self._window(buffer, body, outer)

    def cooperative_buffers(self, body: Stmt) -> set[Buffer]:
        """Return the shared buffers inside thread loops whose contents all threads agree on.

        The threads can fill one copy of such a buffer together.
        """
        per_thread = {
            b
            for b in (ir.variables(body) & self._outer_loops.keys())
            if any(map(is_thread_loop, self._outer_loops[b]))
        }
        cooperative = {b for b in per_thread if self._preferred_space(b) == "workgroup"}
        stores = [path for path in ir.walk(body) if isinstance(path[-1], tirx.BufferStore)]

        def depends_on_thread(path: tuple[Stmt, ...]) -> bool:
            # `fill` is the outermost statement around the store that writes only such buffers.
            level = next(n for n, stmt in enumerate(path) if written_buffers(stmt) <= cooperative)
            around, fill = path[:level], path[level]
            threads = loop_vars(filter(is_thread_loop, around))
            tests = [stmt.condition for stmt in around if isinstance(stmt, tirx.IfThenElse)]
            starts = map(Linear.expr, self._workgroup_window(path[-1].buffer, body).starts)
            return (
                not threads
                or ir.uses([fill, *tests, *starts], threads | (per_thread - cooperative))
                or any(diverges(stmt, threads) for stmt in around)
            )

        # A buffer that drops out also disqualifies those that are computed from it.
        while dependent := {
            p[-1].buffer for p in stores if p[-1].buffer in cooperative and depends_on_thread(p)
        }:
            cooperative -= dependent
        return cooperative

    def _with_thread_registers(self, body: Stmt, around: set[Var]) -> Stmt:
        """Replace by registers each temporary whose elements no two threads share.

        ``around`` has the variables of the host's loops and of the workgroups.
        """
        for buffer in dict.fromkeys(map(ir.buffer_of, ir.accesses(body))):
            if buffer in self._outer_loops and self._preferred_space(buffer) is None:
                outer = loop_vars(self._outer_loops[buffer])
                if around <= outer and (
                    found := in_thread_registers(body, buffer, outer, self._ranges)
                ):
                    body = found[0]
                    self._in_registers.add(found[1])
        return body

    def allocate(
        self, body: Stmt, host_loops: Sequence[Loop], groups: Grid, cooperative: set[Buffer]
    ) -> tuple[dict[Buffer, StoragePlan], Stmt]:
        """Return the allocation of each buffer of a dispatch, and its body with fewer guards."""
        allocations, around = {}, loop_vars(host_loops) | {var for var, _ in groups.values()}
        body = self._with_thread_registers(body, around)
        for buffer in dict.fromkeys(map(ir.buffer_of, ir.accesses(body))):
            outer = self._outer_loops.get(buffer)
            if buffer in self._in_registers:
                allocations[buffer] = StoragePlan("private")
            elif outer is not None and (buffer in self._added or around <= loop_vars(outer)):
                allocations[buffer], body = self._allocate_in_workgroup(
                    buffer, body, groups, buffer in cooperative
                )
            elif self._requested.get(buffer) in ("workgroup", "private"):
                raise self._refusal(
                    buffer, "several workgroups share it. Move its blocks into one with compute_at"
                )
            elif outer:
                # The iterations of its outer loops may write the same elements. Those that run at
                # the same time, as workgroups or threads, therefore need a copy each.
                copies = [(var, n) for var, n in groups.values() if var in loop_vars(outer)]
                copies += self._thread_copies(buffer, body)
                window = self._window(buffer, body, outer, around)
                allocations[buffer] = StoragePlan("storage", window, tuple(copies))
            else:
                allocations[buffer] = StoragePlan(self._requested.get(buffer, "storage"))
        return allocations, body

    def _thread_copies(self, buffer: Buffer, body: Stmt) -> list[tuple[Var, int]]:
        """Return the variable and extent of each thread loop among a buffer's outer loops."""
        outer = loop_vars(self._outer_loops[buffer])
        loops = filter(is_thread_loop, _paths_to(buffer, body)[0])
        return [(loop.loop_var, int(loop.extent)) for loop in loops if loop.loop_var in outer]

    def _allocate_in_workgroup(
        self, buffer: Buffer, body: Stmt, groups: Grid, is_cooperative: bool
    ) -> tuple[StoragePlan, Stmt]:
        """Allocate a temporary whose values never leave one workgroup. Also return the new body.

        In order of preference it becomes a register tile, a private array, a workgroup array, or
        a storage buffer with a copy for each workgroup.
        """
        outer, preferred = self._outer_loops[buffer], self._preferred_space(buffer)
        loops = [loop for path in _paths_to(buffer, body) for loop in ir.loops_on(path)]
        inner = [loop for loop in loops if loop.loop_var not in loop_vars(outer)]
        is_shared = any(is_thread_loop(loop) or is_matrix_loop(loop) for loop in inner)
        if preferred == "private" and is_shared:
            raise self._refusal(buffer, "several threads share it")
        window = Window([Linear()] * len(buffer.shape), list(buffer.shape))
        if is_cooperative:
            window = self._workgroup_window(buffer, body)
        elif buffer not in self._added:
            window = self._window(buffer, body, outer)
        if not is_shared and preferred in (None, "private"):
            is_static = _has_static_indices(buffer, body, inner) and buffer not in self._added
            tile = self._register_tile(buffer, body, window) if is_static else None
            if tile is not None and _may_be_registers(buffer, body, tile):
                new_body = self._remove_bounds_guards(buffer, body, tile)
                is_speculative = not new_body.same_as(body)
                return StoragePlan("private", tile, is_speculative=is_speculative), new_body
            if (size := local_bytes(buffer, window.shape)) <= _MAX_PRIVATE_BYTES:
                return StoragePlan("private", window), body
            if preferred:
                raise self._refusal(
                    buffer, f"it needs {size:,} bytes, and the limit is {_MAX_PRIVATE_BYTES:,}"
                )
        copies = [] if is_cooperative else self._thread_copies(buffer, body)
        size = local_bytes(buffer, [*window.shape, *(n for _, n in copies)])
        if ir.constant_int(product_of(window.shape)) is None:
            if self._requested.get(buffer) == "workgroup":
                raise self._refusal(buffer, "its size is symbolic")
        elif preferred == "workgroup" or (preferred is None and size <= MAX_DEFAULT_SHARED_BYTES):
            var = outer[-1].loop_var if outer and DOUBLE_BUFFER in outer[-1].annotations else None
            parity = [] if var is None else [(var % 2, 2)]
            return StoragePlan(
                "workgroup", with_alignment(window, buffer, self._func), (*parity, *copies), var
            ), body
        return StoragePlan("storage", window, (*groups.values(), *copies)), body

    def _register_tile(self, buffer: Buffer, body: Stmt, window: Window) -> Window:
        """Return the region that the unrolled loops span, even where it exceeds the buffer."""
        inner = loop_vars(ir.collect(body, tirx.For)) - loop_vars(self._outer_loops[buffer])
        starts, shape = list(window.starts), list(window.shape)
        for dim in range(len(shape)):
            found = self._ranges.window([a.indices[dim] for a in ir.accesses(body, buffer)], inner)
            if found is not None and found[1] <= _MAX_TILE_EXTENT:
                starts[dim], shape[dim] = found[0], ir.cast(found[1], "int32")
        return Window(starts, shape)

    def _remove_bounds_guards(self, buffer: Buffer, body: Stmt, tile: Window) -> Stmt:
        """Remove the guards that only keep the stores to a register tile within the buffer's shape.

        The tile has room for the elements past the buffer's end, and nothing uses their values.
        """
        ranges = self._ranges

        def is_bounds_guard(condition: Expr, store: Store) -> bool:
            form = ranges.inequality_form(condition)
            for index, size, start, span in zip(
                store.indices, buffer.shape, tile.starts, tile.shape, strict=True
            ):
                low, high = ranges.bounds(ranges.linear(index) - start)
                is_in_tile = low >= 0 and high < (ir.constant_int(span) or 0)
                if is_in_tile and form == ranges.linear(index) - ranges.linear(size):
                    return True
            return False

        def rule(stmt: Stmt) -> Stmt | None:
            if not is_guard(stmt) or written_buffers(stmt) != {buffer}:
                return stmt
            if any(diverges(path[-1], ()) for path in ir.walk(stmt)):
                return stmt
            tests, stores = ir.conjuncts(stmt.condition), ir.collect(stmt, tirx.BufferStore)
            kept = [test for test in tests if not all(is_bounds_guard(test, s) for s in stores)]
            return stmt if len(kept) == len(tests) else folded_if(kept, stmt.then_case)

        return ir.transform(body, rule)
