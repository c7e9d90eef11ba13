"""Removing indirection from a function: calls, views of buffers, allocations and ``let``.

P = T.alloc_buffer((4,))              # P is now among the function's temporaries
Module.twice(X, P)             ->     for i in range(4):
for i in range(1, 4):                     P[i] = X[i] * 2
    t = P[i]                          for i in range(3):
    Y[i] = t * t                          Y[i + 1] = P[i + 1] * P[i + 1]
"""

import math
from collections.abc import Collection, Mapping

import tvm
from tvm import s_tir, tirx

from .. import ir
from ..errors import ProgramError
from ..ir import Buffer, Expr, Func, Reindex, SBlock, Stmt, Var

_LARGEST_INLINED_LET = 400
"""In expression nodes. Substituting larger values could make the program grow exponentially."""


def simplify_without_data(expr: Expr, scalars: Collection[Var]) -> Expr:
    """Simplifies the parts of an expression that use neither loads nor scalar arguments.

    TVM's simplifier assumes that nothing overflows, which is not true of data.
    """
    if not ir.collect(expr, ir.Load) and not ir.uses(expr, scalars):
        return expr if ir.is_float(ir.dtype_of(expr)) else tvm.sym.Analyzer().simplify(expr)
    return ir.with_operands(expr, [simplify_without_data(x, scalars) for x in ir.operands(expr)])


def _is_function_call(expr: Expr) -> bool:
    return isinstance(expr, ir.Call) and isinstance(expr.op, tvm.ir.GlobalVar)


def _buffer_behind(pointer: Expr, view: Buffer) -> Buffer:
    """Returns the buffer that a view's data pointer points to, which must have the view's type."""
    if ir.call_name(pointer) == "buffer_data":
        pointer = pointer.args[0]
    if not tirx.is_buffer_var(pointer) or ir.dtype_of(pointer) != ir.dtype_of(view):
        raise ProgramError(f"{view.name} must be a whole buffer of type {ir.dtype_of(view)}.")
    return pointer


def _inline_view(body: Stmt, view: Buffer, pointer: Expr) -> Stmt:
    """Send the accesses of a view to the buffer whose memory it shares."""
    target = _buffer_behind(pointer, view)
    if len(view.shape) == len(target.shape):
        pairs = list(zip(view.shape, target.shape, strict=True))
        body = ir.substitute(body, {a: b for a, b in pairs if isinstance(a, tirx.Var)})
        if all(isinstance(a, tirx.Var) or ir.same(ir.cast(a, ir.dtype_of(b)), b) for a, b in pairs):
            return _replace_buffer(body, view, target, list)
    sizes = [[ir.constant_int(size) or 0 for size in buffer.shape] for buffer in (view, target)]
    if not 0 < math.prod(sizes[0]) <= math.prod(sizes[1]):
        raise ProgramError(f"{view.name}{view.shape} does not fit in {target.name}{target.shape}.")

    def reshape(indices: list[Expr]) -> list[Expr]:
        flat = sum(index * math.prod(sizes[0][d + 1 :]) for d, index in enumerate(indices))
        return [flat // math.prod(sizes[1][d + 1 :]) % size for d, size in enumerate(sizes[1])]

    return _replace_buffer(body, view, target, reshape)


def _replace_buffer(body: Stmt, view: Buffer, target: Buffer, reindex: Reindex) -> Stmt:
    """Send the loads and stores of ``view``, and the calls that pass it, to ``target``."""

    def repoint(var: Var) -> Var:
        return target if var.same_as(view) else var

    moved = ir.redirect(body, view, target, reindex)
    return ir.rewrite(moved, ir.Call, lambda call: ir.rewrite(call, tirx.Var, repoint))


def _inline_match_buffer(body: Stmt, match: s_tir.MatchBufferRegion) -> Stmt:
    """Send the accesses of a block's ``match_buffer`` to the region that it stands for."""
    starts = [span.min for span in match.source.region]
    skipped = len(starts) - len(match.buffer.shape)

    def shift(indices: list[Expr]) -> list[Expr]:
        return starts[:skipped] + [a + b for a, b in zip(starts[skipped:], indices, strict=True)]

    return ir.redirect(body, match.buffer, match.source.source, shift)


class Inliner:
    """Rewrites bodies to loops, conditions, blocks and stores, and gathers their temporaries."""

    def __init__(self, module: Mapping[str, Func]) -> None:
        self.temporaries: list[Buffer] = []
        self._module = module
        self._callers: list[str] = []

    def body_of(self, func: Func) -> Stmt | None:
        """Returns a function's rewritten body, or None if it does nothing."""
        body = func.body
        if isinstance(body, ir.BlockRealize) and ir.name_of(body) == "root":
            return self._block_part(body.block.body, body.block, self._allocate(body.block))
        return self._statement(body)

    def _new_temporary(self, buffer: Buffer) -> Buffer:
        made = ir.new_buffer(buffer.name, buffer.shape, ir.dtype_of(buffer), buffer.scope())
        self.temporaries.append(made)
        return made

    def _allocate(self, block: SBlock) -> dict[Buffer, Buffer]:
        """Maps each buffer that a block allocates to a new temporary of the whole function."""
        return {buffer: self._new_temporary(buffer) for buffer in block.alloc_buffers}

    def _block_part(self, body: Stmt, block: SBlock, own: Mapping[Buffer, Buffer]) -> Stmt | None:
        """Rewrites a block's body or ``init``. ``own`` is what ``_allocate`` returned for the
        block.
        """
        for buffer, fresh in own.items():
            body = _replace_buffer(body, buffer, fresh, list)
        plain = self._statement(body)
        for match in reversed(block.match_buffers):
            plain = None if plain is None else _inline_match_buffer(plain, match)
        return plain

    def _statement(self, stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, tirx.SeqStmt | tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind):
            return self._sequence(ir.statements_of(stmt))
        if isinstance(stmt, ir.BlockRealize):
            block, own = stmt.block, self._allocate(stmt.block)
            init = None if block.init is None else self._block_part(block.init, block, own)
            body = self._block_part(block.body, block, own)
            if body is None and init is None:
                return None
            body = ir.no_op() if body is None else body
            return ir.replace_block(stmt, init=init, body=body, alloc_buffers=[], match_buffers=[])
        if isinstance(stmt, tirx.BufferStore):
            return ir.rewrite(stmt, (ir.Call, tirx.Let), self._expression)
        if isinstance(stmt, tirx.For) and (ir.constant_int(stmt.min) != 0 or stmt.step is not None):
            stride = 1 if stmt.step is None else stmt.step
            body = ir.substitute(stmt.body, {stmt.loop_var: stmt.loop_var * stride + stmt.min})
            trips = tvm.sym.Analyzer().simplify(tirx.ceildiv(stmt.extent, stride))
            zero = ir.cast(0, ir.dtype_of(stmt.loop_var))
            return self._statement(ir.replace(stmt, min=zero, extent=trips, body=body))
        if isinstance(stmt, tirx.For | tirx.While | tirx.IfThenElse):
            return ir.map_children(stmt, self._statement)
        if isinstance(stmt, tirx.Evaluate):
            if _is_function_call(stmt.value):
                body = self._callee(stmt.value)
                return None if isinstance(body, tirx.Evaluate) else body
            if not isinstance(stmt.value, ir.Call) or ir.call_name(stmt.value) == "assume":
                return None
        first_line = str(stmt).strip().splitlines()[-1 if isinstance(stmt, tirx.Evaluate) else 0]
        raise ProgramError(
            f"`{first_line}` is not supported: a program is made of loops, conditions, blocks, "
            "stores and calls to its module's functions."
        )

    def _sequence(self, rest: list[Stmt]) -> Stmt | None:
        """Rewrites consecutive statements, taking them off the list, and resolves declarations."""
        done: list[Stmt | None] = []
        while rest:
            head = rest.pop(0)
            if not isinstance(head, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind):
                done.append(self._statement(head))
            elif rest:
                rest = ir.statements_of(self._resolve(head, ir.sequence(rest)))
        return ir.sequence(done)

    def _resolve(self, head: Stmt, scope: Stmt) -> Stmt:
        """The statements after a declaration, rewritten so that they do not need it."""
        if isinstance(head, tirx.DeclBuffer):
            return _inline_view(scope, head.buffer, head.data)
        if isinstance(head, tirx.Bind):
            return self._let(head.var, head.value, scope)
        buffer, (first, *later) = head.buffer, ir.statements_of(scope)
        stores = [a for a in ir.accesses(scope, buffer) if isinstance(a, tirx.BufferStore)]
        # TVM's parser turns `x = value` into a one-element buffer. Older TVMScript meant a let by
        # it, so it becomes one again if nothing else stores to it.
        is_scalar = [ir.constant_int(size) for size in buffer.shape] == [1]
        if is_scalar and later and len(stores) == 1 and stores[0].same_as(first):
            var = tirx.Var(buffer.name, ir.dtype_of(buffer))
            named = ir.rewrite(
                ir.sequence(later), ir.Load, lambda x: var if x.source.same_as(buffer) else x
            )
            return self._let(var, first.value, named)
        return _replace_buffer(scope, buffer, self._new_temporary(buffer), list)

    def _let(self, var: Var, value: Expr, scope: Stmt) -> Stmt:
        """Substitutes a value for its variable, or stores it in a new temporary.

        It is stored if it is large, or if what it loads may be overwritten before the variable is
        used.
        """
        if not tvm.ir.is_prim_expr(value):
            return ir.rewrite(scope, tirx.Var, lambda v: value if v.same_as(var) else v)
        loaded = {load.source for load in ir.collect(value, ir.Load)}
        *earlier, last = ir.statements_of(scope)
        before_use = earlier if isinstance(last, tirx.BufferStore) else scope
        is_stable = loaded.isdisjoint(s.buffer for s in ir.collect(before_use, tirx.BufferStore))
        if is_stable and len(ir.collect(value, tvm.ir.Expr)) <= _LARGEST_INLINED_LET:
            return ir.substitute(scope, {var: value})
        scalar = self._new_temporary(ir.new_buffer(var.name, [], ir.dtype_of(var)))
        kept = ir.substitute(scope, {var: tirx.BufferLoad(scalar, [])})
        return ir.sequence([tirx.BufferStore(scalar, value, []), kept])

    def _callee(self, call: Expr) -> Stmt:
        """Returns a called function's body with the call's arguments in place of its parameters.

        For a function that is a single ``return``, the result is an ``Evaluate`` of the value.
        """
        name = str(call.op.name_hint)
        callee = self._module.get(name)
        if callee is None or name in self._callers:
            problem = "is not in the module" if callee is None else "calls itself"
            raise ProgramError(f"the function {name} {problem}, so it cannot be inlined.")
        if len(callee.params) != len(call.args):
            raise ProgramError(
                f"{name} takes {len(callee.params)} arguments, not {len(call.args)}."
            )
        self._callers.append(name)
        known = len(self.temporaries)
        if isinstance(callee.body, tirx.Return):
            body = tirx.Evaluate(ir.rewrite(callee.body.value, ir.Call, self._expression))
        else:
            body = ir.with_fresh_variables(self.body_of(callee) or ir.no_op())
        self._callers.pop()
        pairs = list(zip(callee.params, call.args, strict=True))
        sizes = {p: a for p, a in pairs if not tirx.is_buffer_var(p)}
        for param, argument in pairs:
            if tirx.is_buffer_var(param):
                body = _inline_view(body, param, argument)
                given = zip(param.shape, _buffer_behind(argument, param).shape, strict=False)
                sizes.update({a: b for a, b in given if isinstance(a, tirx.Var)})
        for buffer in self.temporaries[known:]:
            if ir.uses(buffer.shape, sizes):
                shape = ir.substitute(buffer.shape, sizes)
                sized = self._new_temporary(ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer)))
                body = ir.redirect(body, buffer, sized)
        return ir.substitute(body, sizes)

    def _expression(self, expr: Expr) -> Expr:
        """Inlines a ``let`` expression, or a call of a function that returns a value."""
        if isinstance(expr, tirx.Let):
            return ir.substitute(expr.body, {expr.var: expr.value})
        if not _is_function_call(expr):
            return expr
        body = self._callee(expr)
        if not isinstance(body, tirx.Evaluate):
            raise ProgramError(f"{expr.op.name_hint} is used as a value, so it must be one return.")
        return body.value
