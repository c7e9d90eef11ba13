"""Bringing a function into the one form in which the rest of Tilewright sees it.

    for i, k in T.grid(4, 8):             for i, k in T.grid(4, 8):
        Y[i] += X[i, k]            ->         with T.sblock("Y"):
                                                  vi, vk = T.axis.remap("SR", [i, k])
                                                  Y[vi] += X[vi, vk]

A root block allocates every temporary. Below it are only loops from zero, conditions, blocks and
stores. Each store is in a block, and a block sees outer loops through its axes alone. Blocks and
buffers have unique names, and declared regions are the real ones.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from .. import ir
from ..analysis.linear import Ranges
from ..analysis.reductions import as_update
from ..analysis.statements import size_variables
from ..encodings import copy_tags
from ..errors import ProgramError
from ..ir import Buffer, Expr, Func, Loop, Realize, Stmt, Var
from ..limits import MAX_CALLS, MAX_NESTED_LOOPS, MAX_STORES
from .empty_reductions import with_empty_reductions
from .inlining import Inliner, is_function_call, is_one_element
from .views import BufferView, redirect_all


class UniqueNames:
    """Gives out the names that ``ir.unique_name`` would, without a search past earlier ones."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name


def normalize(func: Func, module: Mapping[str, Func]) -> Func:
    """Returns a function in normal form. ``module`` has the functions that it may call."""
    _check_inlined_size(func, module)
    func = _with_unique_names(func)
    scalars = {p for p in func.params if not tirx.is_buffer_var(p)} - set(size_variables(func))
    inliner = Inliner(module, scalars)
    body = inliner.body_of(func)
    if body is None:
        raise ProgramError("the program writes nothing.")
    _check_size(body)
    body = _wrap_in_blocks(ir.transform(body, lambda s: _with_typed_axes(_merge_branches(s))), ())
    body = with_empty_reductions(body, scalars)
    params = list(map(_dense_parameter, func.params))
    names, used = (
        UniqueNames(str(p.name) for p in params),
        set(map(ir.buffer_of, ir.accesses(body))),
    )
    renamed = {
        b: ir.new_buffer(names.take(str(b.name)), b.shape, ir.dtype_of(b), b.scope())
        for b in inliner.temporaries
        if b in used
    }
    replaced = (*zip(func.params, params, strict=True), *renamed.items())
    body = redirect_all(body, {old: BufferView(new) for old, new in replaced})
    root = s_tir.SBlock([], [], [], "root", finish_blocks(body), None, list(renamed.values()))
    normalized = tirx.PrimFunc(params, ir.BlockRealize([], True, root))
    attributes = {"global_symbol": "main", "s_tir": True, "tirx.noalias": True}
    return copy_tags(func, normalized.with_attr(attributes))


def _with_unique_names(func: Func) -> Func:
    """Renames the arguments and sizes whose names are taken. Calls tell them apart by name."""
    variables = list(dict.fromkeys((*func.params, *size_variables(func))))
    names = [str(var.name) for var in variables]
    if len(set(func.params)) < len(func.params):
        twice = Counter(func.params).most_common(1)[0][0]
        raise ProgramError(f"the argument named {twice.name} is listed twice.")
    if len(set(names)) == len(names):
        return func
    unique, seen, renamed = UniqueNames(names), set(), {}
    for var, name in zip(variables, names, strict=True):
        if name in seen:
            renamed[var] = tirx.Var(unique.take(name), var.ty)
        seen.add(name)
    # A buffer's type holds its shape, so the sizes are replaced after the buffers.
    buffers = {old: new for old, new in renamed.items() if tirx.is_buffer_var(old)}
    func = ir.rewrite(func, tirx.Var, lambda var: buffers.get(var, var))
    return ir.substitute(func, {old: new for old, new in renamed.items() if old not in buffers})


def check_stores(count: int) -> None:
    if count > MAX_STORES:
        raise ProgramError(f"the program has {count:,} stores; the limit is {MAX_STORES:,}.")


def _check_inlined_size(func: Func, module: Mapping[str, Func]) -> None:
    """Refuses a function that inlining would take past a limit, before that work is done."""
    known: dict[str, tuple[int, int]] = {}

    def stores_and_calls(body: Stmt) -> tuple[int, int]:
        stores = calls = 0
        for node in ir.collect(body, (tirx.BufferStore, tirx.AllocBuffer, ir.Call)):
            if isinstance(node, tirx.BufferStore):
                stores += 1
            elif isinstance(node, tirx.AllocBuffer):
                stores -= is_one_element(node.buffer)  # Its store may turn out to be a let.
            elif is_function_call(node) and (name := str(node.op.name_hint)) in module:
                if name not in known:
                    known[name] = 0, 0  # The inliner refuses a function that calls itself.
                    known[name] = stores_and_calls(module[name].body)
                stores, calls = stores + known[name][0], calls + known[name][1] + 1
        return stores, calls

    stores, calls = stores_and_calls(func.body)
    check_stores(stores)
    if calls > MAX_CALLS:
        raise ProgramError(f"the program makes {calls:,} calls; the limit is {MAX_CALLS:,}.")


def _check_size(body: Stmt) -> None:
    stores = [path for path in ir.walk(body) if isinstance(path[-1], tirx.BufferStore)]
    check_stores(len(stores))
    depth = max(len(ir.loops_on(path)) for path in stores)
    if depth > MAX_NESTED_LOOPS:
        raise ProgramError(f"the program nests {depth} loops; the limit is {MAX_NESTED_LOOPS}.")


def _dense_parameter(param: Buffer) -> Buffer:
    """Returns a parameter with only its name, shape and type. It must be dense and row-major."""
    if not tirx.is_buffer_var(param):
        if not isinstance(param.ty, tvm.ir.PrimType):
            raise ProgramError(f"argument {param.name} is a handle with no T.match_buffer.")
        return param
    sizes = [ir.constant_int(size) or 0 for size in param.shape]
    dense = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    strides = list(map(ir.constant_int, param.strides))
    if strides not in ([], dense) or ir.constant_int(param.elem_offset):
        raise ProgramError(
            f"argument {param.name} declares strides or an offset; it must be dense."
        )
    return ir.new_buffer(param.name, param.shape, ir.dtype_of(param))


def _merge_branches(stmt: Stmt) -> Stmt:
    """Turn an ``if`` whose branches store to one element into one store of ``if_then_else``.

    The dataflow analysis then knows that the element is written, whatever the condition.
    """
    if isinstance(stmt, tirx.IfThenElse):
        yes, no = stmt.then_case, stmt.else_case
        if (
            isinstance(yes, tirx.BufferStore)
            and isinstance(no, tirx.BufferStore)
            and yes.buffer.same_as(no.buffer)
            and ir.same(yes.indices, no.indices)
        ):
            return ir.replace(yes, value=tirx.if_then_else(stmt.condition, yes.value, no.value))
    return stmt


def _with_typed_axes(stmt: Stmt) -> Stmt:
    """Starts each reduction axis at a value of its own type. TE starts an int64 one at an int32."""
    if not isinstance(stmt, ir.BlockRealize) or stmt.block.init is None:
        return stmt

    def typed(axis: ir.IterVar) -> ir.IterVar:
        dtype, span = ir.dtype_of(axis.var), axis.dom
        if axis.iter_type != ir.REDUCE or ir.dtype_of(span.min) == dtype:
            return axis
        span = tvm.ir.Range.from_min_extent(ir.cast(span.min, dtype), ir.cast(span.extent, dtype))
        return tirx.IterVar(span, axis.var, axis.iter_type)

    return ir.replace_block(stmt, iter_vars=list(map(typed, stmt.block.iter_vars)))


def with_axes(realize: Realize, loops: Sequence[Loop], outer: Sequence[Loop], kind: int) -> Realize:
    """Returns a block with a new axis of ``kind`` for each of ``loops``, used in the loop's place.

    ``outer`` has all the loops around the block. They bound the extents that are not constant.
    """
    if not loops:
        return realize
    # A load counts as a variable of unknown value, because these bounds are part of the key.
    unknowns: dict[tvm_ffi.StructuralKey, Var] = {}

    def unknown(load: Expr) -> Var:
        return unknowns.setdefault(tvm_ffi.StructuralKey(load), tirx.Var("x", ir.dtype_of(load)))

    ranges, block = Ranges(), realize.block
    for loop in outer:
        ranges.bind(loop.loop_var, ir.rewrite(loop.extent, ir.Load, unknown), loop.min)
    fresh = {
        loop.loop_var: tirx.Var(f"v{loop.loop_var.name}", ir.dtype_of(loop.loop_var))
        for loop in loops
    }
    axes = []
    for loop in loops:
        varies = ir.uses(loop.extent, {other.loop_var for other in outer})
        form = ranges.linear(ir.rewrite(loop.extent, ir.Load, unknown))
        extent = ranges.bounds(form)[1] if varies else loop.extent
        axes.append(ir.new_axis(fresh[loop.loop_var], extent, kind))
    block = ir.replace(ir.substitute(block, fresh), iter_vars=[*block.iter_vars, *axes])
    return ir.BlockRealize([*realize.iter_values, *fresh], realize.predicate, block)


def _wrap_in_blocks(stmt: Stmt, loops: tuple[Loop, ...]) -> Stmt:
    """Wrap bare stores in blocks, and give blocks axes for the loops that they use directly."""
    has_blocks = bool(ir.blocks_in(stmt))
    if isinstance(stmt, ir.BlockRealize):
        if len(ir.blocks_in(stmt)) > 1:
            stmt = ir.map_children(stmt, lambda child: _wrap_in_blocks(child, ()))
        used = ir.variables([stmt.block.body, stmt.block.init])
        return with_axes(stmt, [o for o in loops if o.loop_var in used], loops, ir.OPAQUE)
    if isinstance(stmt, tirx.For) and (has_blocks or not ir.collect(stmt.extent, ir.Load)):
        return ir.replace(stmt, body=_wrap_in_blocks(stmt.body, (*loops, stmt)))
    if has_blocks or isinstance(stmt, tirx.SeqStmt):
        return ir.map_children(stmt, lambda child: _wrap_in_blocks(child, loops))
    stores = ir.collect(stmt, tirx.BufferStore)
    if not stores:
        return stmt
    realize = ir.BlockRealize([], True, s_tir.SBlock([], [], [], stores[0].buffer.name, stmt))
    other_kind = ir.REDUCE if len(stores) == 1 and as_update(stores[0]) else ir.OPAQUE
    for loop in loops:
        is_spatial = all(ir.uses(store.indices, {loop.loop_var}) for store in stores)
        realize = with_axes(realize, [loop], loops, ir.SPATIAL if is_spatial else other_kind)
    return realize


def finish_blocks(body: Stmt, reserved: Iterable[str] = ()) -> Stmt:
    """Give each block a unique name, and recompute the regions that it declares."""
    names = UniqueNames(["root", *reserved])

    def finish(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.BlockRealize):
            return stmt
        name = names.take(ir.name_of(stmt) or "block")
        return ir.replace(stmt, block=ir.with_regions(ir.replace(stmt.block, name_hint=name)))

    return ir.transform(body, finish)
