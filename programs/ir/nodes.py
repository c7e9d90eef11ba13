"""Names for TVM's node types, and the helpers that read or copy any one node."""

from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

import tvm
import tvm_ffi
from tvm import s_tir, tirx

# Editors follow these aliases into TVM. Mypy does not, because TVM adds fields by reflection.
Node: TypeAlias = tvm_ffi.Object
Expr: TypeAlias = tvm.ir.Expr
Stmt: TypeAlias = tirx.Stmt
Var: TypeAlias = tirx.Var
Buffer: TypeAlias = tirx.Buffer
Func: TypeAlias = tirx.PrimFunc
Loop: TypeAlias = tirx.For
Realize: TypeAlias = s_tir.SBlockRealize
SBlock: TypeAlias = s_tir.SBlock
IterVar: TypeAlias = tirx.IterVar
Store: TypeAlias = tirx.BufferStore
LoadOrStore: TypeAlias = tvm.ir.TensorLoad | tirx.BufferStore
Tree: TypeAlias = Node | Sequence[Node]
"""What a traversal takes: one node, or several."""
NodeKind: TypeAlias = type | tuple[type, ...]
"""A node class or a tuple of them, as for ``isinstance``."""
Reindex: TypeAlias = Callable[[list[Expr]], Sequence[Expr]]
"""Maps the indices of an access to its new indices."""

Load = tvm.ir.TensorLoad
Call = tvm.ir.Call
BlockRealize = s_tir.SBlockRealize
SPATIAL, REDUCE, OPAQUE = tirx.IterVar.DataPar, tirx.IterVar.CommReduce, tirx.IterVar.Opaque
SERIAL, PARALLEL, VECTORIZED, UNROLLED, THREAD_BINDING = (int(kind) for kind in tirx.ForKind)
DIVISIONS = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
COMPARISONS = (tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE)
TRUE = tirx.const(True, "bool")

_FIELDS = {
    tirx.For: ("loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations"),
    tirx.While: ("condition", "body"),
    tirx.AttrStmt: ("node", "attr_key", "value", "body"),
    tirx.IfThenElse: ("condition", "then_case", "else_case"),
    tirx.BufferStore: ("buffer", "value", "indices"),
    s_tir.SBlockRealize: ("iter_values", "predicate", "block"),
    s_tir.SBlock: (
        *("iter_vars", "reads", "writes", "name_hint", "body", "init"),
        *("alloc_buffers", "match_buffers", "annotations"),
    ),
}
"""The arguments of each statement's constructor, in order."""

# The Python wrappers of these functions cost several times as much as the calls themselves.
_array_size, _array_item = map(tvm_ffi.get_global_func, ("ffi.ArraySize", "ffi.ArrayGetItem"))
_TYPE_NAMES: dict[int, tuple[str, Node]] = {}
"""TVM shares one object for each primitive type. Holding it here keeps its address taken."""
_MAX_TYPE_NAMES = 4096


def listed(array: Sequence[Node]) -> list[Node]:
    """The members of one of TVM's arrays, which is slow to iterate over."""
    return [_array_item(array, number) for number in range(_array_size(array))]


def replace(node: Stmt, **changes: object) -> Stmt:
    """A copy of a statement with some fields changed."""
    kind = type(node)
    return kind(*[changes[f] if f in changes else getattr(node, f) for f in _FIELDS[kind]])


def replace_block(realize: Realize, **changes: object) -> Realize:
    """Returns a copy of a block realize with some fields of its block changed."""
    return replace(realize, block=replace(realize.block, **changes))


def dtype_of(node: Expr) -> str:
    """The type of an expression, or of a buffer's elements."""
    ty = node.ty
    if type(ty) is tirx.BufferType and type(node) is tirx.Var:
        ty = ty.dtype
    if (known := _TYPE_NAMES.get(address := ty.__chandle__())) is not None:
        return known[0]
    if type(ty) is tvm.ir.PrimType and len(_TYPE_NAMES) < _MAX_TYPE_NAMES:
        _TYPE_NAMES[address] = str(ty), ty
    return str(ty)


def is_float(dtype: str) -> bool:
    return "float" in dtype


def all_same(old: Sequence[Node], new: Sequence[Node | None]) -> bool:
    """Whether each new node is the very node that it is to replace."""
    return len(old) == len(new) and all(map(tvm_ffi.Object.same_as, old, new))


def same(a: Tree, b: Tree) -> bool:
    """Whether two nodes are structurally equal."""
    return bool(tvm_ffi.structural_equal(a, b))


def buffer_of(access: LoadOrStore) -> Buffer:
    return access.source if type(access) is Load else access.buffer


def new_buffer(name: str, shape: Sequence[Expr], dtype: str, scope: str = "global") -> Buffer:
    return tirx.decl_buffer(list(shape), dtype, name, scope=scope, layout=None)


def unique_name(wanted: str, taken: Collection[str]) -> str:
    """Returns the first of ``wanted``, ``wanted_1``, ``wanted_2``, ... that is not taken."""
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name
