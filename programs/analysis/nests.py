"""The top-level loop nests of a function, each with what has been found out about it.

A step changes a nest or two and shares the others with the function before it. So facts are kept
with the nest, and a step pays only for the nests that it makes.
"""

from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from tvm import tirx

from .. import ir
from ..ir import Buffer, Expr, Func, Stmt, Var
from .reductions import as_update

Path: TypeAlias = tuple[Stmt, ...]


class TopLevelNest:
    """One statement of the root block. Paths start at it."""

    def __init__(self, stmt: Stmt) -> None:
        self.stmt = stmt
        self.memo: dict[object, Any] = {}
        """What other modules have derived from it, under keys of their own."""

    @cached_property
    def _paths(self) -> list[Path]:
        return [p for p in ir.walk(self.stmt) if isinstance(p[-1], tirx.For | ir.BlockRealize)]

    @cached_property
    def block_paths(self) -> list[Path]:
        """In program order."""
        return [path for path in self._paths if isinstance(path[-1], ir.BlockRealize)]

    @cached_property
    def leaf_paths(self) -> list[Path]:
        """Those of the blocks that contain no other block."""
        outer = {stmt for path in self.block_paths for stmt in path[:-1]}
        return [path for path in self.block_paths if path[-1] not in outer]

    @cached_property
    def blocks(self) -> dict[str, Path]:
        return {ir.name_of(path[-1]): path for path in reversed(self.block_paths)}

    @cached_property
    def loops(self) -> dict[Var, Path]:
        return {p[-1].loop_var: p for p in reversed(self._paths) if isinstance(p[-1], tirx.For)}

    @cached_property
    def annotations(self) -> set[str]:
        """The names of its blocks' annotations."""
        return {str(name) for path in self.block_paths for name in path[-1].block.annotations}

    @cached_property
    def definitions(self) -> dict[Var, tuple[Expr, bool]]:
        """Each loop variable's extent and each axis's binding, and whether it is an extent."""
        found = {var: (path[-1].extent, True) for var, path in self.loops.items()}
        for path in self.block_paths:
            found |= {var: (value, False) for var, value in ir.bindings(path[-1]).items()}
        return found

    @cached_property
    def written(self) -> frozenset[int]:
        """The addresses of the buffers that it writes. Buffers themselves are slow to compare."""
        return frozenset(hash(store.buffer) for store in ir.collect(self.stmt, tirx.BufferStore))

    @cached_property
    def buffers(self) -> dict[int, Buffer]:
        """Those that it reads or writes, by address."""
        return {hash(buffer): buffer for buffer in map(ir.buffer_of, ir.accesses(self.stmt))}

    @cached_property
    def used(self) -> frozenset[int]:
        return frozenset(self.buffers)

    @cached_property
    def updates(self) -> set[tuple[int, type]]:
        """The buffer's address and the operator of each store that has the form of an update."""
        pairs = ((store, as_update(store)) for store in ir.collect(self.stmt, tirx.BufferStore))
        return {(hash(store.buffer), update.operator) for store, update in pairs if update}


_NESTS: WeakValueDictionary[int, TopLevelNest] = WeakValueDictionary()
"""By the statement's address, which stays taken while the nest holds the statement."""


def nest_of(stmt: Stmt) -> TopLevelNest:
    if (nest := _NESTS.get(address := stmt.__chandle__())) is None:
        nest = _NESTS[address] = TopLevelNest(stmt)
    return nest


@lru_cache(maxsize=32)
def _slot(body: Stmt) -> list[TopLevelNest]:
    """Returns where a body's nests are kept, which keeps those of recent functions alive."""
    return []


def _nests_in(body: Stmt) -> Sequence[TopLevelNest]:
    if not (slot := _slot(body)):
        slot[:] = list(map(nest_of, ir.statements_of(body)))
    return slot


def body_of(nests: Sequence[TopLevelNest]) -> Stmt | None:
    """Joins nests. Reading them back from TVM's array would cost more than most steps do."""
    if len(nests) < 2:
        return nests[0].stmt if nests else None
    body = tirx._ffi_api.SeqStmt([nest.stmt for nest in nests], None)
    if len(body.seq) == len(nests):
        _slot(body)[:] = nests
    return body


def with_nest_replaced(body: Stmt, old: Stmt, new: Stmt | None) -> Stmt | None:
    nests = _nests_in(body)
    at, added = nests.index(nest_of(old)), [] if new is None else ir.statements_of(new)
    return body_of([*nests[:at], *map(nest_of, added), *nests[at + 1 :]])


def top_level_nests(func: Func) -> Sequence[TopLevelNest]:
    return _nests_in(func.body.block.body)


def used_by(nests: Iterable[TopLevelNest]) -> set[int]:
    return set().union(*[nest.used for nest in nests])


def written_by(nests: Iterable[TopLevelNest]) -> set[int]:
    return set().union(*[nest.written for nest in nests])


def nests_using(func: Func, buffers: Iterable[Buffer]) -> list[TopLevelNest]:
    wanted = set(map(hash, buffers))
    return [nest for nest in top_level_nests(func) if not wanted.isdisjoint(nest.used)]
