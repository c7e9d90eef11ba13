"""The statements that follow a declaration, indexed so that resolving it touches only its users."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from tvm import tirx

from .. import ir
from ..ir import Buffer, Stmt, Var

_MAX_TUPLE_STATEMENTS = 32
"""How far ahead a variable's store is looked for, so that loading stays linear."""


class Scope:
    """The statements of a sequence that are still to be visited."""

    def __init__(self, stmts: list[Stmt], written_in: Callable[[Stmt], set[Buffer]]) -> None:
        self._stmts, self._written_in = stmts, written_in
        self._next = 0
        self._is_indexed = False
        self._mentions: defaultdict[Var, set[int]] = defaultdict(set)
        self._last_write: dict[Buffer, int] = {}

    def __len__(self) -> int:
        return len(self._stmts) - self._next

    @property
    def first(self) -> Stmt:
        return self._stmts[self._next]

    @property
    def rest(self) -> list[Stmt]:
        return self._stmts[self._next :]

    def pop(self) -> Stmt:
        self._next += 1
        return self._stmts[self._next - 1]

    def users(self, var: Var) -> list[Stmt]:
        return [self._stmts[n] for n in self._positions([var])]

    def overwrites(self, buffers: Iterable[Buffer]) -> bool:
        """Whether one of the buffers may be written before the last statement has read it."""
        self._build_index()
        return any(self._last_write.get(buffer, -1) >= self._next for buffer in buffers)

    def only_store_of(self, var: Var, read: Collection[Buffer]) -> Stmt | None:
        """Returns a variable's one use, if that stores it before any buffer in ``read`` changes."""
        positions = self._positions([var])
        if len(positions) != 1 or positions[0] - self._next > _MAX_TUPLE_STATEMENTS:
            return None
        *before, store = self._stmts[self._next : positions[0] + 1]
        is_store = isinstance(store, tirx.BufferStore) and store.value.same_as(var)
        is_stable = all(self._written_in(stmt).isdisjoint(read) for stmt in before)
        return store if is_store and is_stable else None

    def rewrite(self, used: Iterable[Var], change: Callable[[list[Stmt]], Sequence[Stmt]]) -> None:
        """Replaces the statements that use some variables. ``change`` keeps their number."""
        positions = self._positions(used)
        for n, stmt in zip(positions, change([self._stmts[n] for n in positions]), strict=True):
            self._stmts[n] = stmt
            self._index(n)

    def _positions(self, used: Iterable[Var]) -> list[int]:
        self._build_index()
        pending, found = list(used), set[int]()
        while pending:
            for n in self._mentions.get(pending.pop(), ()):
                if n >= self._next and n not in found:
                    found.add(n)
                    # Changing a buffer's shape makes a new buffer, which its users must get too.
                    if isinstance(self._stmts[n], tirx.AllocBuffer | tirx.DeclBuffer):
                        pending.append(self._stmts[n].buffer)
        return sorted(found)

    def _build_index(self) -> None:
        if not self._is_indexed:
            self._is_indexed = True
            for n in range(self._next, len(self._stmts)):
                self._index(n)

    def _index(self, n: int) -> None:
        stmt = self._stmts[n]
        for var in ir.variables(stmt):
            self._mentions[var].add(n)
        if n < len(self._stmts) - 1 or not isinstance(stmt, tirx.BufferStore):
            for buffer in self._written_in(stmt):
                self._last_write[buffer] = max(n, self._last_write.get(buffer, n))
