"""Cursors: pointing at a statement of a function, and rebuilding the function around a change.

TVM's IR is immutable, so a cursor belongs to one function. After a rewrite, ``find_again`` finds
the same block by its name, or the same loop by its variable.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.declarations import (
    params_of,
    temporaries_of,
    with_allocations,
    with_root_block,
)
from tilewright.programs.analysis.nests import (
    TopLevelNest,
    nests_using,
    top_level_nests,
    used_by,
    with_nest_replaced,
)
from tilewright.programs.ir import Buffer, Expr, Func, IterVar, Loop, SBlock, Stmt, Store, Var


@dataclass(frozen=True)
class Cursor:
    """A statement, usually a block or a loop, with the path to it from the root block."""

    func: Func
    path: tuple[Stmt, ...]

    @property
    def node(self) -> Stmt:
        return self.path[-1]

    @property
    def block(self) -> SBlock:
        """The ``SBlock`` of a cursor on a block, whose ``node`` is the ``SBlockRealize``."""
        return self.node.block

    @property
    def name(self) -> str:
        node = self.node
        return str(node.loop_var.name) if isinstance(node, tirx.For) else ir.name_of(node)

    @property
    def is_root(self) -> bool:
        return len(self.path) == 1

    @property
    def inner_loop_vars(self) -> set[Var]:
        """The variables of the loops inside it, and its own if it is a loop."""
        return {loop.loop_var for loop in ir.collect(self.node, tirx.For)}

    @property
    def all_loops(self) -> list[Loop]:
        """The loops around it, outermost first, including those outside its enclosing blocks."""
        return ir.loops_on(self.path[:-1])

    @property
    def loops(self) -> list[Loop]:
        """The loops around it, outermost first, within the block that encloses it."""
        return ir.loops_on(self.path[len(self.scope.path) : -1])

    @property
    def scope(self) -> "Cursor":
        """The innermost block that encloses it. The root block is its own scope."""
        ends = [n + 1 for n, stmt in enumerate(self.path[:-1]) if isinstance(stmt, ir.BlockRealize)]
        return Cursor(self.func, self.path[: max(ends, default=1)])

    @property
    def stores(self) -> list[Store]:
        return ir.collect(self.node, tirx.BufferStore)

    @property
    def written(self) -> list[Buffer]:
        """The buffers that it stores to, whatever its blocks declare."""
        return list(_buffers_of(self.node, tirx.BufferStore))

    @property
    def read(self) -> list[Buffer]:
        """The buffers that it loads from, whatever its blocks declare."""
        return list(_buffers_of(self.node, ir.Load))

    def loads(self, *buffers: Buffer) -> list[Expr]:
        """Returns its loads from some buffers."""
        return [load for load in ir.collect(self.node, ir.Load) if load.source in set(buffers)]

    def feeds(self, reader: "Cursor") -> bool:
        """Whether it writes a buffer that another statement reads."""
        return not set(self.written).isdisjoint(reader.read)

    def reads_prior_value(self, buffer: Buffer) -> bool:
        """Whether a block reads what a buffer held before, as ``+=`` with no ``init`` does."""
        return self.block.init is None and buffer in set(self.read)

    def axes(self, kind: int) -> list[IterVar]:
        """Returns a block's axes of one kind: ``ir.SPATIAL``, ``ir.REDUCE`` or ``ir.OPAQUE``."""
        return [axis for axis in self.block.iter_vars if axis.iter_type == kind]

    def loop_vars_of(self, kind: int) -> set[Var]:
        """Returns the variables that a block's axes of one kind are bound to."""
        values = ir.bindings(self.node)
        return ir.variables([values[axis.var] for axis in self.axes(kind)])

    def at(self, ancestor: Stmt) -> "Cursor":
        """Returns the cursor on a statement of this cursor's path."""
        depth = next(n for n, stmt in enumerate(self.path) if stmt.same_as(ancestor))
        return Cursor(self.func, self.path[: depth + 1])

    def is_within(self, other: "Cursor") -> bool:
        """Whether it is the other statement, or lies inside it."""
        return any(stmt.same_as(other.node) for stmt in self.path)

    def outermost_below(self, outer: "Cursor") -> "Cursor":
        """Returns the statement in an enclosing loop's or block's body that holds this one."""
        depth = len(outer.path) + isinstance(self.path[len(outer.path)], tirx.SeqStmt)
        return Cursor(self.func, self.path[: depth + 1])

    def inside(self) -> Iterator["Cursor"]:
        """Yields this statement and every statement inside it, in program order."""
        return (Cursor(self.func, path) for path in ir.walk(self.node, self.path[:-1]))

    def replaced_by(self, *stmts: Stmt | None) -> Func:
        """Returns the function with other statements here, or with none.

        Loops and blocks left empty are removed, and enclosing blocks declare their new regions.
        """
        new = ir.sequence(stmts)
        for depth in range(len(self.path) - 2, 0, -1):
            if depth == 1 and isinstance(self.path[1], tirx.SeqStmt):
                new = with_nest_replaced(self.path[1], self.path[2], new)
                break
            new = _with_child(self.path[depth], self.path[depth + 1], new)
            if isinstance(new, ir.BlockRealize):
                new = ir.replace(new, block=ir.with_regions(new.block))
        return with_root_block(self.func, body=new or ir.no_op())

    def preceded_by(self, stmt: Stmt) -> Func:
        return self.replaced_by(stmt, self.node)

    def followed_by(self, stmt: Stmt) -> Func:
        return self.replaced_by(self.node, stmt)


@lru_cache(maxsize=4096)
def _buffers_of(stmt: Stmt, kind: type) -> tuple[Buffer, ...]:
    return tuple(dict.fromkeys(map(ir.buffer_of, ir.collect(stmt, kind))))


def _with_child(parent: Stmt, old: Stmt, new: Stmt | None) -> Stmt | None:
    return ir.map_children(parent, lambda child: new if child.same_as(old) else child)


def root_block(func: Func) -> Cursor:
    return Cursor(func, (func.body,))


def blocks_inside(cursor: Cursor) -> list[Cursor]:
    """Returns the blocks strictly inside a statement, at any depth, in program order."""
    blocks = [inner for inner in cursor.inside() if isinstance(inner.node, ir.BlockRealize)]
    return blocks[1:] if isinstance(cursor.node, ir.BlockRealize) else blocks


def child_blocks(cursor: Cursor) -> list[Cursor]:
    """Returns the outermost blocks inside a block or a loop."""
    scope = cursor if isinstance(cursor.node, ir.BlockRealize) else cursor.scope
    return [inner for inner in blocks_inside(cursor) if inner.scope.name == scope.name]


def loops_in(cursor: Cursor) -> list[Cursor]:
    """Returns the loops inside a statement in program order, itself first if it is a loop."""
    return [inner for inner in cursor.inside() if isinstance(inner.node, tirx.For)]


def leaf_blocks(func: Func, near: Iterable[Buffer] | None = None) -> list[Cursor]:
    """Returns the blocks that contain no other block, in program order.

    With ``near``, only the top-level nests that use one of those buffers are searched.
    """
    above = _above_nests(func)
    return [Cursor(func, above + path) for nest in _nests(func, near) for path in nest.leaf_paths]


def siblings_near(block: Cursor, near: Iterable[Buffer]) -> list[Cursor]:
    """Returns the blocks of a block's scope, less the nests that use none of some buffers."""
    if not block.scope.is_root:
        return child_blocks(block.scope)
    func, above = block.func, _above_nests(block.func)
    found = (Cursor(func, above + path) for nest in _nests(func, near) for path in nest.block_paths)
    return [other for other in found if other.scope.is_root]


def _nests(func: Func, near: Iterable[Buffer] | None) -> Sequence[TopLevelNest]:
    return top_level_nests(func) if near is None else nests_using(func, near)


def _above_nests(func: Func) -> tuple[Stmt, ...]:
    """Returns the start that the paths to all top-level nests share."""
    root = func.body
    return (root, root.block.body) if isinstance(root.block.body, tirx.SeqStmt) else (root,)


def find_block(func: Func, name: str) -> Cursor | None:
    if name == ir.name_of(func.body):
        return root_block(func)
    paths = (nest.blocks[name] for nest in top_level_nests(func) if name in nest.blocks)
    return next((Cursor(func, _above_nests(func) + path) for path in paths), None)


def find_loop(func: Func, var: Var) -> Cursor | None:
    paths = (nest.loops[var] for nest in top_level_nests(func) if var in nest.loops)
    return next((Cursor(func, _above_nests(func) + path) for path in paths), None)


def find_again(func: Func, cursor: Cursor) -> Cursor:
    """Returns the cursor on the same block or loop in a rewritten function."""
    is_loop = isinstance(cursor.node, tirx.For)
    found = find_loop(func, cursor.node.loop_var) if is_loop else find_block(func, cursor.name)
    if found is None:
        raise LookupError(f"{cursor.name} is gone")
    return found


def new_block_name(func: Func, wanted: str) -> str:
    """Returns the wanted name, with a number added if a block already has it."""
    return ir.unique_name(wanted, block_names(func))


def block_names(func: Func) -> set[str]:
    return {ir.name_of(func.body)}.union(*(nest.blocks for nest in top_level_nests(func)))


def new_temporary(func: Func, name: str, shape: Sequence[Expr], dtype: str, scope: str) -> Buffer:
    """Returns a buffer with an unused name. ``with_temporaries`` allocates it."""
    taken = {*params_of(func).names.values(), *temporaries_of(func).names.values()}
    return ir.new_buffer(ir.unique_name(name, taken), shape, dtype, scope)


def with_temporaries(func: Func, *buffers: Buffer) -> Func:
    """Returns the function with more temporaries, and without those that it no longer uses."""
    return with_allocations(func, used_by(top_level_nests(func)), buffers)


def with_new_layout(
    func: Func, old: Buffer, shape: Sequence[Expr], reindex: Callable[[list[Expr]], list[Expr]]
) -> Func:
    """Returns the function in which a temporary has another shape, and other indices."""
    new = ir.new_buffer(old.name, shape, ir.dtype_of(old), old.scope())
    for nest in nests_using(func, [old]):
        moved = update_regions(ir.redirect(nest.stmt, old, new, reindex))
        func = with_root_block(
            func, body=with_nest_replaced(func.body.block.body, nest.stmt, moved)
        )
    buffers = temporaries_of(func).by_address.items()
    return with_root_block(func, alloc_buffers=[new if at == hash(old) else b for at, b in buffers])


def update_regions(stmt: Stmt) -> Stmt:
    """Returns a statement whose blocks declare the regions that they now access."""

    def refresh(node: Stmt) -> Stmt:
        is_block = isinstance(node, ir.BlockRealize)
        return ir.replace(node, block=ir.with_regions(node.block)) if is_block else node

    return ir.transform(stmt, refresh)
