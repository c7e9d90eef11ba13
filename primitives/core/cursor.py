"""A place in a function, and rebuilding the function with that place changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.ir import Buffer, Expr, Func, Loop, Stmt, Var


@dataclass(frozen=True)
class Cursor:
    """A block or a loop, with the statements that lead to it from the root block."""

    func: Func
    path: tuple[Stmt, ...]

    @property
    def node(self) -> Stmt:
        return self.path[-1]

    @property
    def block(self) -> Any:
        return self.node.block

    @property
    def name(self) -> str:
        node = self.node
        return str(node.loop_var.name) if isinstance(node, tirx.For) else ir.name_of(node)

    @property
    def all_loops(self) -> list[Loop]:
        """The loops around it, through any enclosing blocks."""
        return ir.loops_on(self.path[:-1])

    @property
    def loops(self) -> list[Loop]:
        """The loops around it, within the block that encloses it."""
        return ir.loops_on(self.path[len(self.scope.path) : -1])

    @property
    def scope(self) -> "Cursor":
        """The block that encloses it."""
        ends = [n + 1 for n, stmt in enumerate(self.path[:-1]) if isinstance(stmt, ir.BlockRealize)]
        return Cursor(self.func, self.path[: max(ends, default=1)])

    @property
    def stores(self) -> list[Stmt]:
        return ir.collect(self.node, tirx.BufferStore)

    @property
    def written(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @property
    def read(self) -> list[Buffer]:
        return list(dict.fromkeys(load.source for load in ir.collect(self.node, ir.Load)))

    def builds_on(self, buffer: Buffer) -> bool:
        """Whether a block reads a buffer with no ``init`` to start it."""
        return self.block.init is None and buffer in set(self.read)

    def axes(self, kind: int) -> list[Any]:
        return [axis for axis in self.block.iter_vars if axis.iter_type == kind]

    def loops_feeding(self, kind: int) -> set[Var]:
        """The variables in the bindings of a block's axes of one kind."""
        values = ir.bindings(self.node)
        return ir.variables([values[axis.var] for axis in self.axes(kind)])

    def at(self, ancestor: Stmt) -> "Cursor":
        depth = next(n for n, stmt in enumerate(self.path) if stmt.same_as(ancestor))
        return Cursor(self.func, self.path[: depth + 1])

    def is_within(self, other: "Cursor") -> bool:
        return any(stmt.same_as(other.node) for stmt in self.path)

    def outermost_below(self, outer: "Cursor") -> "Cursor":
        """The statement in the body of an enclosing loop or block that holds this site."""
        depth = len(outer.path) + isinstance(self.path[len(outer.path)], tirx.SeqStmt)
        return Cursor(self.func, self.path[: depth + 1])

    def inside(self) -> Iterator["Cursor"]:
        return (Cursor(self.func, path) for path in ir.walk(self.node, self.path[:-1]))

    def replaced_by(self, *stmts: Stmt | None) -> Func:
        """The function with other statements here. Loops and blocks left empty are removed."""
        new = ir.sequence(stmts)
        for depth in range(len(self.path) - 2, 0, -1):
            old, changed = self.path[depth + 1], new
            new = ir.map_children(
                self.path[depth],
                lambda c, old=old, changed=changed: changed if c.same_as(old) else c,  # type: ignore[misc]
            )
            if isinstance(new, ir.BlockRealize):
                new = ir.replace(new, block=ir.with_regions(new.block))
        return self.func.with_body(ir.replace_block(self.path[0], body=new or ir.no_op()))

    def preceded_by(self, stmt: Stmt) -> Func:
        return self.replaced_by(stmt, self.node)

    def followed_by(self, stmt: Stmt) -> Func:
        return self.replaced_by(self.node, stmt)


def root_of(func: Func) -> Cursor:
    return Cursor(func, (func.body,))


def blocks_of(site: Cursor) -> list[Cursor]:
    """The blocks strictly inside a site, in program order."""
    return [s for s in site.inside() if isinstance(s.node, ir.BlockRealize)][
        isinstance(site.node, ir.BlockRealize) :
    ]


def leaf_blocks(func: Func) -> list[Cursor]:
    return [site for site in blocks_of(root_of(func)) if not blocks_of(site)]


def find_block(func: Func, name: str) -> Cursor | None:
    for path in ir.walk(func.body):
        if isinstance(path[-1], ir.BlockRealize) and ir.name_of(path[-1]) == name:
            return Cursor(func, path)
    return None


def find_loop(func: Func, var: Var) -> Cursor | None:
    for path in ir.walk(func.body):
        if isinstance(path[-1], tirx.For) and path[-1].loop_var.same_as(var):
            return Cursor(func, path)
    return None


def refind(func: Func, site: Cursor) -> Cursor:
    """The same block or loop in a rewritten function."""
    node = site.node
    found = (
        find_loop(func, node.loop_var)
        if isinstance(node, tirx.For)
        else find_block(func, site.name)
    )
    if found is None:
        raise LookupError(f"{site.name} is gone")
    return found


def new_block_name(func: Func, wanted: str) -> str:
    return ir.unique_name(wanted, set(map(ir.name_of, ir.blocks_in(func.body))))


def new_temporary(func: Func, name: str, shape: Sequence[Expr], dtype: str, scope: str) -> Buffer:
    taken = {str(buffer.name) for buffer in (*func.params, *ir.temporaries(func))}
    return ir.new_buffer(ir.unique_name(name, taken), shape, dtype, scope)


def allocating(func: Func, *buffers: Buffer) -> Func:
    """The function with more temporaries, and without those that it no longer uses."""
    return ir.with_root(func, func.body.block.body, [*ir.temporaries(func), *buffers])


def refreshed(stmt: Stmt) -> Stmt:
    """A statement whose blocks declare the regions that they now touch."""

    def refresh(node: Stmt) -> Stmt:
        is_block = isinstance(node, ir.BlockRealize)
        return ir.replace(node, block=ir.with_regions(node.block)) if is_block else node

    return ir.transform(stmt, refresh)
