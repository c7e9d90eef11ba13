"""Choosing each buffer's storage class, and how much of it a dispatch keeps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.dataflow import Dataflow
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.encodings import memory_spaces_of
from tilewright.programs.errors import TargetError, unknown_name
from tilewright.programs.ir import Buffer, Expr, Func, Loop, Stmt, Var
from tilewright.programs.lowering.block_lowering import Window, aligned, branch, window_of

from ...passes.tails import is_static
from ..shader import MATRIX
from .workgroups import diverges, is_thread_loop, written_in

SPACES = ("storage", "uniform", "workgroup", "private")
DOUBLE_BUFFER = "double_buffer"
"""The annotation of a loop whose iterations take turns with two copies of its shared buffers."""
MOST_PRIVATE_BYTES = 1 << 14
_MOST_UNASKED_BYTES = 1 << 12
_WIDEST_TILE = 1 << 14


@dataclass(frozen=True)
class Place:
    space: str
    window: Window | None = None
    copies: tuple[tuple[Expr, int], ...] = ()
    """For threads, workgroups or turns that each need their own: an index and its extent."""
    doubled_at: Var | None = None
    is_speculative: bool = False


def _bytes(buffer: Buffer, shape: Sequence[Expr]) -> int:
    return math.prod(map(int, shape)) * max(numpy_type(ir.dtype_of(buffer)).itemsize, 4)


def _paths_to(buffer: Buffer, body: Stmt) -> list[tuple[Stmt, ...]]:
    """The paths to the statements that touch a buffer themselves."""
    paths = (path for path in ir.walk(body) if not isinstance(path[-1], tirx.SeqStmt))
    return [
        p
        for p in paths
        if ir.uses(getattr(p[-1], "condition", getattr(p[-1], "extent", p[-1])), {buffer})
    ]


class Placer:
    def __init__(
        self, func: Func, dataflow: Dataflow, ranges: Ranges, nests: Sequence[Stmt]
    ) -> None:
        self._func, self._ranges = func, ranges
        self._asked: dict[Buffer, str] = {}
        self._homes: dict[Buffer, tuple[Loop, ...]] = {}
        """Of the temporaries that one dispatch alone uses."""
        self._own: set[Buffer] = set()
        wanted, used = memory_spaces_of(func), list(map(ir.variables, nests))
        for buffer in ir.temporaries(func):
            if sum(buffer in variables for variables in used) == 1:
                self._homes[buffer] = dataflow.home(buffer)
        for buffer in (*dataflow.arguments, *ir.temporaries(func)):
            if (space := wanted.get(str(buffer.name))) is not None:
                self._asked[buffer] = space
                self._check(
                    buffer, space, buffer in dataflow.arguments, buffer in set(dataflow.written)
                )

    def _check(self, buffer: Buffer, space: str, is_argument: bool, is_written: bool) -> None:
        if space not in SPACES:
            raise TargetError(
                f"memory_space gave {buffer.name} an {unknown_name('space', space, SPACES)}"
            )
        if space == "uniform" and is_written:
            raise self._impossible(buffer, "the program writes it")
        if space == "uniform" and numpy_type(ir.dtype_of(buffer)).itemsize < 4:
            raise self._impossible(buffer, "its elements have fewer than 32 bits")
        if space in ("workgroup", "private") and is_argument:
            raise self._impossible(buffer, "it is an argument, which the host must reach")

    def _impossible(self, buffer: Buffer, reason: str) -> TargetError:
        return TargetError(f"{buffer.name} cannot be in {self._asked[buffer]} memory: {reason}.")

    def _wish(self, buffer: Buffer) -> str | None:
        return self._asked.get(buffer, "workgroup" if buffer.scope().startswith("shared") else None)

    def add(
        self, name: str, shape: Sequence[Expr], dtype: str, home: tuple[Loop, ...], space: str
    ) -> Buffer:
        """A new temporary, which is kept whole."""
        buffer = ir.new_buffer(name, shape, dtype)
        self._homes[buffer], self._asked[buffer] = home, space
        self._own.add(buffer)
        return buffer

    def _shared_window(self, buffer: Buffer, body: Stmt) -> Window:
        """What all the threads together touch."""
        home = [loop for loop in self._homes[buffer] if not is_thread_loop(loop)]
        return window_of(buffer, body, home, self._ranges)

    def uniform_buffers(self, body: Stmt) -> set[Buffer]:
        """The shared buffers within thread loops that hold the same for every thread."""
        per_thread = {
            b
            for b in ir.variables(body) & self._homes.keys()
            if any(map(is_thread_loop, self._homes[b]))
        }
        uniform = {buffer for buffer in per_thread if self._wish(buffer) == "workgroup"}
        stores = [path for path in ir.walk(body) if isinstance(path[-1], tirx.BufferStore)]

        def is_alike(path: tuple[Stmt, ...]) -> bool:
            buffer = path[-1].buffer
            depth = next(n for n, stmt in enumerate(path) if written_in(stmt) <= uniform)
            threads = {stmt.loop_var for stmt in path[:depth] if is_thread_loop(stmt)}
            tests = [stmt.condition for stmt in path[:depth] if isinstance(stmt, tirx.IfThenElse)]
            starts = self._shared_window(buffer, body).starts
            return bool(threads) and not (
                ir.uses(
                    [path[depth], *tests, *map(Linear.expr, starts)],
                    threads | (per_thread - uniform),
                )
                or any(diverges(stmt, threads) for stmt in path[:depth])
            )

        while differing := {
            p[-1].buffer for p in stores if p[-1].buffer in uniform and not is_alike(p)
        }:
            uniform -= differing
        return uniform

    def place(
        self,
        body: Stmt,
        hosts: Sequence[Loop],
        groups: Sequence[tuple[Var, int]],
        uniform: set[Buffer],
    ) -> tuple[dict[Buffer, Place], Stmt]:
        """The place of each buffer of a dispatch, and its body without needless guards."""
        places, outer = {}, {*(loop.loop_var for loop in hosts), *(var for var, _ in groups)}
        for buffer in dict.fromkeys(map(ir.buffer_of, ir.accesses(body))):
            home = self._homes.get(buffer)
            if home is not None and (buffer in self._own or outer <= {o.loop_var for o in home}):
                places[buffer], body = self._within_workgroup(
                    buffer, body, groups, buffer in uniform
                )
            elif self._asked.get(buffer) in ("workgroup", "private"):
                raise self._impossible(
                    buffer, "several workgroups share it. Move its blocks into one with compute_at"
                )
            elif home:
                # Loops that carry none of its values may reuse its cells, and run at once.
                copies = [g for g in groups if g[0] in {o.loop_var for o in home}]
                copies += self._thread_copies(buffer, body)
                places[buffer] = Place(
                    "storage", window_of(buffer, body, home, self._ranges, outer), tuple(copies)
                )
            else:
                places[buffer] = Place(self._asked.get(buffer, "storage"))
        return places, body

    def _thread_copies(self, buffer: Buffer, body: Stmt) -> list[tuple[Var, int]]:
        home = {loop.loop_var for loop in self._homes[buffer]}
        loops = filter(is_thread_loop, _paths_to(buffer, body)[0])
        return [(loop.loop_var, int(loop.extent)) for loop in loops if loop.loop_var in home]

    def _within_workgroup(
        self, buffer: Buffer, body: Stmt, groups: Sequence[tuple[Var, int]], is_uniform: bool
    ) -> tuple[Place, Stmt]:
        home, wish, paths = self._homes[buffer], self._wish(buffer), _paths_to(buffer, body)
        inner = [
            o for p in paths for o in ir.loops_on(p) if o.loop_var not in {h.loop_var for h in home}
        ]
        is_shared = any(is_thread_loop(loop) or MATRIX in loop.annotations for loop in inner)
        if wish == "private" and is_shared:
            raise self._impossible(buffer, "several threads share it")
        window = Window([Linear()] * len(buffer.shape), list(buffer.shape))
        if is_uniform:
            window = self._shared_window(buffer, body)
        elif buffer not in self._own:
            window = window_of(buffer, body, home, self._ranges)
        if not is_shared and wish in (None, "private"):
            if (
                all(map(is_static, self._loops_moving(buffer, body, inner)))
                and buffer not in self._own
            ):
                tile = self._tile(buffer, body, window)
                unguarded = self._unguarded(buffer, body, tile)
                return Place("private", tile, is_speculative=not unguarded.same_as(body)), unguarded
            if (size := _bytes(buffer, window.shape)) <= MOST_PRIVATE_BYTES:
                return Place("private", window), body
            if wish:
                raise self._impossible(
                    buffer, f"it needs {size:,} bytes, and the limit is {MOST_PRIVATE_BYTES:,}"
                )
        copies = [] if is_uniform else self._thread_copies(buffer, body)
        is_small = _bytes(buffer, [*window.shape, *(n for _, n in copies)]) <= _MOST_UNASKED_BYTES
        if wish == "workgroup" or (wish is None and is_small):
            turn = home[-1].loop_var if home and DOUBLE_BUFFER in home[-1].annotations else None
            turns = [] if turn is None else [(turn % 2, 2)]
            return Place(
                "workgroup", aligned(window, buffer, self._func), (*turns, *copies), turn
            ), body
        return Place("storage", window, (*groups, *copies)), body

    def _loops_moving(self, buffer: Buffer, body: Stmt, loops: Sequence[Loop]) -> list[Loop]:
        indices = [access.indices for access in ir.accesses(body, buffer)]
        moving = ir.variables(indices)
        # An index that is looked up can be anywhere, as if every loop moved it.
        return (
            [ir.loop(tirx.Var("any", "int32"), 2, body)]
            if ir.collect(indices, ir.Load)
            else [o for o in loops if o.loop_var in moving and ir.constant_int(o.extent) != 1]
        )

    def _tile(self, buffer: Buffer, body: Stmt, window: Window) -> Window:
        """The window of a register tile, even where that is larger than the buffer."""
        inner = {o.loop_var for o in ir.collect(body, tirx.For)} - {
            o.loop_var for o in self._homes[buffer]
        }
        starts, shape = list(window.starts), list(window.shape)
        for dim in range(len(shape)):
            found = self._ranges.window([a.indices[dim] for a in ir.accesses(body, buffer)], inner)
            if found is not None and found[1] <= _WIDEST_TILE:
                starts[dim], shape[dim] = found[0], ir.cast(found[1], "int32")
        return Window(starts, shape)

    def _unguarded(self, buffer: Buffer, body: Stmt, tile: Window) -> Stmt:
        """Compute a tile's cells past the buffer's end too, untested. Nothing reads them."""
        ranges = self._ranges

        def is_the_end(condition: Expr, store: Stmt) -> bool:
            form = ranges.below_zero(condition)
            for index, size, start, span in zip(
                store.indices, buffer.shape, tile.starts, tile.shape, strict=True
            ):
                low, high = ranges.bounds(ranges.linear(index) - start)
                if form == ranges.linear(index) - int(size) and low >= 0 and high < int(span):
                    return True
            return False

        def rule(stmt: Stmt) -> Stmt | None:
            if (
                not isinstance(stmt, tirx.IfThenElse)
                or stmt.else_case is not None
                or written_in(stmt) != {buffer}
            ):
                return stmt
            if any(diverges(path[-1], ()) for path in ir.walk(stmt)):
                return stmt
            tests, stores = ir.conjuncts(stmt.condition), ir.collect(stmt, tirx.BufferStore)
            kept = [test for test in tests if not all(is_the_end(test, store) for store in stores)]
            return stmt if len(kept) == len(tests) else branch(kept, stmt.then_case)

        return ir.transform(body, rule)
