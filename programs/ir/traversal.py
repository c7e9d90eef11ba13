"""Finding and rewriting the nodes of one type anywhere in a tree, with TVM's own traversals."""

from collections.abc import Callable, Collection, Mapping
from functools import cache

import tvm_ffi
from tvm import tirx

from .expressions import cast
from .nodes import (
    Buffer,
    Expr,
    Load,
    LoadOrStore,
    Node,
    NodeKind,
    Reindex,
    Stmt,
    Tree,
    Var,
    buffer_of,
    dtype_of,
    listed,
)

# The Python wrappers of these functions cost several times as much as a walk over a small tree.
_walk, _map = map(tvm_ffi.get_global_func, ("ffi.StructuralWalk", "ffi.StructuralMap"))
_INNERMOST_FIRST = int(tvm_ffi.WalkOrder.POSTORDER)


@cache
def _type_indices(kind: NodeKind) -> list[int]:
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return [tvm_ffi.core.TypeSchema.from_annotation(one).origin_type_index for one in kinds]


def _callbacks(kind: NodeKind, callback: Callable[[Node], object]) -> list[tuple[int, object]]:
    function = tvm_ffi.convert_func(callback)
    return [(index, function) for index in _type_indices(kind)]


def collect(node: Tree, kind: NodeKind) -> list[Node]:
    """Every node of a type, innermost first."""
    found: list[Node] = []
    _walk(node, _callbacks(kind, found.append), (), _INNERMOST_FIRST)
    return found


def variables(node: Tree) -> set[Var]:
    # A variable's hash is its address. Comparing two objects for one variable is far slower.
    return set({hash(var): var for var in collect(node, tirx.Var)}.values())


def uses(node: Tree, wanted: Collection[Var]) -> bool:
    """Whether any of the wanted variables occurs in a node."""
    return not set(map(hash, wanted)).isdisjoint(map(hash, collect(node, tirx.Var)))


def rewrite(node: Tree, kind: NodeKind, rule: Callable[[Node], Node]) -> Node:
    """Apply a rule to every node of a type, innermost first."""
    return _map(node, _callbacks(kind, rule), (), _INNERMOST_FIRST)


def substitute(node: Tree, values: Mapping[Var, Expr]) -> Node:
    """Replace variables by values, each cast to the type of its variable."""
    if not values:
        return node
    by_address = {hash(var): value for var, value in values.items()}

    def value_of(var: Var) -> Expr:
        value = by_address.get(hash(var))
        return var if value is None else cast(value, dtype_of(var))

    return rewrite(node, tirx.Var, value_of)


def redirect(node: Tree, old: Buffer, new: Buffer, reindex: Reindex = list) -> Node:
    """Send the loads and stores of one buffer to another. Block regions are not updated."""

    def move(access: LoadOrStore) -> LoadOrStore:
        if not buffer_of(access).same_as(old):
            return access
        indices = list(reindex(listed(access.indices)))
        if isinstance(access, Load):
            return tirx.BufferLoad(new, indices)
        return tirx.BufferStore(new, access.value, indices)

    return rewrite(node, (Load, tirx.BufferStore), move)


def accesses(node: Tree, buffer: Buffer | None = None) -> list[LoadOrStore]:
    """The loads and stores in a node, or those of one buffer."""
    found = collect(node, (Load, tirx.BufferStore))
    return found if buffer is None else [a for a in found if buffer_of(a).same_as(buffer)]


def with_fresh_variables(stmt: Stmt, suffix: str = "") -> Stmt:
    """A copy with new loop and block variables, so that it can stand beside the original."""
    defined = [node.loop_var for node in collect(stmt, tirx.For)]
    fresh = {var: tirx.Var(var.name + suffix, dtype_of(var)) for var in defined}
    for axis in collect(stmt, tirx.IterVar):
        fresh[axis.var] = tirx.Var(axis.var.name, dtype_of(axis.var))
    return substitute(stmt, fresh)
