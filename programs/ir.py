"""Small helpers for reading and rebuilding TVM's immutable IR nodes."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache, reduce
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

# The Python wrappers of these functions cost several times as much as a walk over a small tree.
_walk, _map, _array_size, _array_item = (
    tvm_ffi.get_global_func(f"ffi.{name}")
    for name in ("StructuralWalk", "StructuralMap", "ArraySize", "ArrayGetItem")
)
_INNERMOST_FIRST = int(tvm_ffi.WalkOrder.POSTORDER)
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


def constant_int(expr: Expr) -> int | None:
    """Returns the value of an integer or boolean constant, or None for any other expression."""
    if type(expr) is tirx.IntImm:
        return int(expr.value)
    return expr if isinstance(expr, int) else None


@lru_cache(maxsize=4096)
def integer(value: int, dtype: str = "int32") -> Expr:
    return tirx.const(value, dtype)


def cast(expr: Expr, dtype: str) -> Expr:
    """Returns an expression or a Python number as ``dtype``, with a ``Cast`` only where needed.

    A ``Cast`` of a float to its own type, which this never makes, marks a stored value that was
    inlined: it is rounded there, and never fused. A pass that rebuilds a cast must keep that one.
    """
    if isinstance(expr, (int, float)):
        return integer(expr, dtype) if type(expr) is int else tirx.const(expr, dtype)
    if dtype_of(expr) == dtype:
        return expr
    if isinstance(expr, tirx.IntImm) and dtype in ("int32", "int64") and abs(expr.value) < 2**31:
        return tirx.const(expr.value, dtype)
    return tirx.Cast(dtype, expr)


def call_name(expr: Expr) -> str | None:
    """The short name of the intrinsic that an expression calls, such as ``exp``."""
    if type(expr) is Call and isinstance(expr.op, tvm.ir.Op):
        return str(expr.op.name).rpartition(".")[2]
    return None


_OPERANDS: dict[type, Callable[[Expr], list[Expr]]] = {
    **dict.fromkeys((tirx.Var, tirx.IntImm, tirx.FloatImm), lambda _: []),
    **dict.fromkeys((tirx.Add, tirx.Sub, tirx.Mul), lambda e: [e.a, e.b]),
    **dict.fromkeys((tirx.Cast, tirx.Broadcast), lambda e: [e.value]),
    **dict.fromkeys((tirx.Not, tirx.BitwiseNot), lambda e: [e.a]),
    Load: lambda e: listed(e.indices),
    Call: lambda e: listed(e.args),
    tirx.Select: lambda e: [e.condition, e.true_value, e.false_value],
    tirx.Let: lambda e: [e.value, e.body],
    tirx.Ramp: lambda e: [e.base, e.stride],
    tirx.Shuffle: lambda e: listed(e.vectors),
}


def operands(expr: Expr) -> list[Expr]:
    if (fields := _OPERANDS.get(type(expr))) is not None:
        return fields(expr)
    return [expr.a, expr.b] if hasattr(expr, "b") else []


def all_same(old: Sequence[Node], new: Sequence[Node | None]) -> bool:
    """Whether each new node is the very node that it is to replace."""
    return len(old) == len(new) and all(map(tvm_ffi.Object.same_as, old, new))


def with_operands(expr: Expr, new: Sequence[Expr]) -> Expr:
    """Returns the same operation on new operands, which have the types of the old ones."""
    if all_same(operands(expr), new):
        return expr
    kind = type(expr)
    if kind is Load:
        return tirx.BufferLoad(expr.source, list(new))
    if kind is Call:
        return Call(expr.op, list(new), ret_ty=expr.ty)
    if kind is tirx.Let:
        return tirx.Let(expr.var, *new)
    if kind in (tirx.Broadcast, tirx.Ramp):
        return kind(*new, expr.lanes)
    if kind is tirx.Shuffle:
        return tirx.Shuffle(list(new), expr.indices)
    return tirx.Cast(dtype_of(expr), *new) if kind is tirx.Cast else kind(*new)


def select_operands(expr: Expr) -> list[Expr] | None:
    """Returns the condition and both values of a ``Select`` or ``if_then_else``, else None."""
    if type(expr) is tirx.Select or call_name(expr) == "if_then_else":
        return operands(expr)
    return None


def same(a: Tree, b: Tree) -> bool:
    """Whether two nodes are structurally equal."""
    return bool(tvm_ffi.structural_equal(a, b))


def conjuncts(condition: Expr) -> list[Expr]:
    """Returns the operands of a chain of ``and``, without ``likely`` and without true constants."""
    if isinstance(condition, tirx.And):
        return conjuncts(condition.a) + conjuncts(condition.b)
    if call_name(condition) == "likely":
        return conjuncts(condition.args[0])
    return [] if constant_int(condition) else [condition]


def all_of(conditions: Iterable[Expr]) -> Expr:
    """Returns the conjunction of the conditions, which is true if there are none."""
    parts = [part for condition in conditions for part in conjuncts(condition)]
    return reduce(tirx.And, parts) if parts else TRUE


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


def buffer_of(access: LoadOrStore) -> Buffer:
    return access.source if type(access) is Load else access.buffer


def accesses(node: Tree, buffer: Buffer | None = None) -> list[LoadOrStore]:
    """The loads and stores in a node, or those of one buffer."""
    found = collect(node, (Load, tirx.BufferStore))
    return found if buffer is None else [a for a in found if buffer_of(a).same_as(buffer)]


def new_buffer(name: str, shape: Sequence[Expr], dtype: str, scope: str = "global") -> Buffer:
    return tirx.decl_buffer(list(shape), dtype, name, scope=scope, layout=None)


def unique_name(wanted: str, taken: Collection[str]) -> str:
    """Returns the first of ``wanted``, ``wanted_1``, ``wanted_2``, ... that is not taken."""
    name, count = wanted, 0
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    return name


def sequence(stmts: Iterable[Stmt | None]) -> Stmt | None:
    """Joins statements into one flat sequence, skipping None. Returns None if none is left."""
    flat = [part for stmt in stmts if stmt is not None for part in statements_of(stmt)]
    if not flat:
        return None
    return flat[0] if len(flat) == 1 else tirx.SeqStmt(flat)


def statements_of(stmt: Stmt) -> list[Stmt]:
    """Returns the members of a sequence, or a list of the statement itself if it is not one."""
    return listed(stmt.seq) if type(stmt) is tirx.SeqStmt else [stmt]


def loop(var: Var, extent: Expr, body: Stmt, kind: int = SERIAL) -> Loop:
    """Returns a loop from 0 to ``extent``."""
    dtype = dtype_of(var)
    return tirx.For(var, integer(0, dtype), cast(extent, dtype), kind, body)


def thread_axis(loop: Loop) -> str:
    """The axis that a loop is bound to, such as ``threadIdx.x``, or an empty string."""
    return "" if loop.kind != THREAD_BINDING else str(loop.thread_binding.thread_tag)


def nest(loops: Sequence[Loop], body: Stmt) -> Stmt:
    """Returns copies of the given loops, outermost first, around a new body."""
    for outer in reversed(loops):
        body = replace(outer, body=body)
    return body


def grid(ranges: Sequence[tuple[Var, Expr]], body: Stmt) -> Stmt:
    """Returns serial loops around a body, one for each ``(variable, extent)``, outermost first."""
    for var, extent in reversed(ranges):
        body = loop(var, extent, body)
    return body


def guarded(conditions: Iterable[Expr], body: Stmt) -> Stmt:
    """Returns the body under an ``if`` of all the conditions, or bare if they are constant true."""
    condition = all_of(conditions)
    return body if constant_int(condition) else tirx.IfThenElse(condition, body, None)


def no_op() -> Stmt:
    return tirx.Evaluate(tirx.const(0, "int32"))


def children(stmt: Stmt) -> list[Stmt]:
    """Returns the statements directly inside a statement. A block's ``init`` precedes its body."""
    kind = type(stmt)
    if kind in (tirx.For, tirx.While, tirx.AttrStmt):
        return [stmt.body]
    if kind is tirx.SeqStmt:
        return listed(stmt.seq)
    if kind is BlockRealize:
        block = stmt.block
        return [block.body] if block.init is None else [block.init, block.body]
    if kind is tirx.IfThenElse:
        return [stmt.then_case] if stmt.else_case is None else [stmt.then_case, stmt.else_case]
    return []


def map_children(stmt: Stmt, change: Callable[[Stmt], Stmt | None]) -> Stmt | None:
    """Rebuild a statement with ``change`` applied to each of its children.

    A child for which ``change`` returns None is removed. If all are removed, the result is None.
    """
    if not (old := children(stmt)):
        return stmt
    new = [change(child) for child in old]
    if all_same(old, new):
        return stmt
    if all(child is None for child in new):
        return None
    if type(stmt) is tirx.SeqStmt:
        return sequence(new)
    if type(stmt) is BlockRealize:
        body = no_op() if new[-1] is None else new[-1]
        return replace_block(stmt, init=new[0] if len(new) == 2 else None, body=body)
    if type(stmt) is tirx.IfThenElse:
        if new[0] is None:
            return tirx.IfThenElse(tirx.Not(stmt.condition), new[1], None)
        return tirx.IfThenElse(stmt.condition, new[0], new[1] if len(new) == 2 else None)
    return replace(stmt, body=new[0])


def transform(stmt: Stmt, rule: Callable[[Stmt], Stmt | None]) -> Stmt | None:
    """Apply a rule to every statement, innermost first."""
    rebuilt = map_children(stmt, lambda child: transform(child, rule))
    return None if rebuilt is None else rule(rebuilt)


def walk(stmt: Stmt, above: tuple[Stmt, ...] = ()) -> Iterator[tuple[Stmt, ...]]:
    """Yields the path from the top down to each statement, parents first and in program order."""
    paths = [(*above, stmt)]
    while paths:
        yield (path := paths.pop())
        paths += [(*path, child) for child in reversed(children(path[-1]))]


def loops_on(path: Iterable[Stmt]) -> list[Loop]:
    return [stmt for stmt in path if isinstance(stmt, tirx.For)]


def trip_count(loops: Iterable[Loop]) -> int:
    """Returns the product of the loops' extents. One that is not constant counts as 1."""
    return math.prod(constant_int(loop.extent) or 1 for loop in loops)


def blocks_in(stmt: Stmt) -> list[Realize]:
    """Returns every block in a statement, the statement itself included, in program order."""
    return [path[-1] for path in walk(stmt) if type(path[-1]) is BlockRealize]


def name_of(realize: Realize) -> str:
    return str(realize.block.name_hint)


def bindings(realize: Realize) -> dict[Var, Expr]:
    """Maps each of a block's axis variables to the value that it is bound to."""
    pairs = zip(listed(realize.block.iter_vars), listed(realize.iter_values), strict=True)
    return {axis.var: value for axis, value in pairs}


def init_conditions(block: SBlock) -> list[Expr]:
    """The conditions under which a block runs its ``init``."""
    return [tirx.EQ(a.var, a.dom.min) for a in block.iter_vars if a.iter_type == REDUCE]


def new_axis(var: Var, extent: Expr, kind: int = SPATIAL) -> IterVar:
    """Returns a block axis that ranges from 0 to ``extent``."""
    dtype = dtype_of(var)
    domain = tvm.ir.Range.from_min_extent(tirx.const(0, dtype), cast(extent, dtype))
    return tirx.IterVar(domain, var, kind)


def _derived_constant(expr: Expr) -> float:
    """Bounds the constants that TVM's simplifier may derive. For data, there is no bound."""
    if isinstance(expr, Load) or dtype_of(expr) not in ("int32", "int64", "bool"):
        return math.inf
    if not (parts := operands(expr)):
        return abs(constant_int(expr) or 1)
    combine = math.prod if isinstance(expr, (tirx.Mul, *DIVISIONS)) else sum
    return combine(map(_derived_constant, parts))


def _may_overflow(expr: Expr) -> bool:
    return not isinstance(expr, tirx.Var | tirx.IntImm | Load) and _derived_constant(expr) >= 2**31


def leaves_of(expr: Expr) -> list[Expr]:
    """Returns the variables and the outermost loads of an expression, from left to right."""
    if isinstance(expr, Load | tirx.Var):
        return [expr]
    return [leaf for operand in operands(expr) for leaf in leaves_of(operand)]


def with_leaves(expr: Expr, leaves: Iterator[Expr]) -> Expr:
    """Returns an expression with others, cast to their types, in place of its ``leaves_of``."""
    if isinstance(expr, Load | tirx.Var):
        return cast(next(leaves), dtype_of(expr))
    return with_operands(expr, [with_leaves(operand, leaves) for operand in operands(expr)])


_ANALYZED = (Load, tirx.BufferStore, tirx.For, tvm.ir.Range, tirx.IfThenElse, BlockRealize, Call)


def _analyzed(node: Node) -> Sequence[Expr]:
    """Returns the indices, bounds and conditions from which TVM derives a block's regions."""
    if isinstance(node, Load | tirx.BufferStore):
        return node.indices
    if isinstance(node, tirx.For | tvm.ir.Range):
        return node.min, node.extent
    if isinstance(node, BlockRealize):
        return *node.iter_values, *conjuncts(node.predicate)
    if isinstance(node, tirx.IfThenElse):
        return conjuncts(node.condition)
    return conjuncts(node.args[0]) if call_name(node) == "if_then_else" else ()


def _with_analyzed(node: Node, new: Sequence[Expr]) -> Node:
    if isinstance(node, Load | tirx.BufferStore):
        return with_operands(node, new) if isinstance(node, Load) else replace(node, indices=new)
    if isinstance(node, tirx.For):
        return replace(node, min=new[0], extent=new[1])
    if isinstance(node, tvm.ir.Range):
        return type(node).from_min_extent(*new)
    if isinstance(node, BlockRealize):
        axes = len(node.iter_values)
        return BlockRealize(new[:axes], all_of(new[axes:]), node.block)
    if isinstance(node, tirx.IfThenElse):
        return replace(node, condition=all_of(new))
    return with_operands(node, [all_of(new), *node.args[1:]]) if new else node


def regions_may_overflow(node: Tree) -> bool:
    """Whether TVM could fail to derive the regions of a block with this body.

    It simplifies the indices, and raises an error if a constant that it derives overflows.
    """
    return any(_may_overflow(e) for part in collect(node, _ANALYZED) for e in _analyzed(part))


def with_regions(block: SBlock) -> SBlock:
    """Returns the block with its declared read and write regions recomputed from its body.

    While TVM derives them, an index that may overflow is a load from a buffer of its own, at an
    opaque call of the index's leaves.
    """
    tables: dict[tvm_ffi.StructuralKey, Buffer] = {}

    def hide(expr: Expr) -> Expr:
        if not _may_overflow(expr):
            return expr
        table = new_buffer("hidden", [1], dtype_of(expr))
        position = tirx.call_pure_extern("int32", "position", *leaves_of(expr))
        return tirx.BufferLoad(tables.setdefault(tvm_ffi.StructuralKey(expr), table), [position])

    def reveal(load: Expr) -> Expr:
        hidden = next((key.key for key, t in tables.items() if t.same_as(load.source)), None)
        return load if hidden is None else with_leaves(hidden, iter(load.indices[0].args[1:]))

    buffers = {buffer: buffer for buffer in map(buffer_of, accesses(block))}
    bare = replace(block, reads=[], writes=[])
    if regions_may_overflow(bare):
        bare = rewrite(bare, _ANALYZED, lambda n: _with_analyzed(n, list(map(hide, _analyzed(n)))))
    regions = s_tir.analysis.get_sblock_read_write_region(bare, buffers)
    reads, writes = rewrite(regions, Load, reveal) if tables else regions
    return replace(block, reads=reads, writes=writes)


def new_block(
    name: str,
    axes: Sequence[IterVar],
    values: Sequence[Expr],
    body: Stmt,
    conditions: Iterable[Expr] = (),
    init: Stmt | None = None,
) -> Realize:
    """Returns a block whose axes are bound to ``values``, with ``conditions`` as its predicate."""
    block = with_regions(s_tir.SBlock(list(axes), [], [], name, body, init))
    typed = [cast(value, dtype_of(axis.var)) for axis, value in zip(axes, values, strict=True)]
    return BlockRealize(typed, all_of(conditions), block)


def with_fresh_variables(stmt: Stmt, suffix: str = "") -> Stmt:
    """A copy with new loop and block variables, so that it can stand beside the original."""
    defined = [node.loop_var for node in collect(stmt, tirx.For)]
    fresh = {var: tirx.Var(var.name + suffix, dtype_of(var)) for var in defined}
    for axis in collect(stmt, tirx.IterVar):
        fresh[axis.var] = tirx.Var(axis.var.name, dtype_of(axis.var))
    return substitute(stmt, fresh)


def temporaries(func: Func) -> list[Buffer]:
    """Returns the buffers that a normalized function allocates, all of them in its root block."""
    return list(func.body.block.alloc_buffers)


def with_root(func: Func, body: Stmt | None, allocated: Sequence[Buffer] | None = None) -> Func:
    """A function with another body under its root block. Unused temporaries are dropped."""
    body = no_op() if body is None else body
    used = set(map(buffer_of, accesses(body)))
    kept = [b for b in (temporaries(func) if allocated is None else allocated) if b in used]
    return func.with_body(replace_block(func.body, body=body, alloc_buffers=kept))
