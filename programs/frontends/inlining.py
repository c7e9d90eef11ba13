"""Removing indirection from a function: calls, views of buffers, allocations and ``let``.

P = T.alloc_buffer((4,))              # P is now among the function's temporaries
Module.twice(X, P)             ->     for i in range(4):
for i in range(1, 4):                     P[i] = X[i] * 2
    t = P[i]                          for i in range(3):
    Y[i] = t * t                          Y[i + 1] = P[i + 1] * P[i + 1]
"""

from collections.abc import Collection, Iterable, Mapping

import tvm
from tvm import s_tir, tirx

from .. import ir
from ..analysis.reductions import as_update
from ..analysis.statements import size_variables
from ..errors import ProgramError
from ..ir import Buffer, Expr, Func, Loop, SBlock, Stmt, Var
from .scopes import Scope
from .views import (
    BufferView,
    buffer_behind,
    inline_match_buffer,
    inline_views,
    redirect_all,
    resolve_view,
)

_LARGEST_INLINED_LET = 400
"""In expression nodes. Substituting larger values could make the program grow exponentially."""


def simplify_without_data(expr: Expr, scalars: Collection[Var]) -> Expr:
    """Simplifies the parts of an expression that use neither loads nor scalar arguments.

    TVM's simplifier assumes that nothing overflows, which is not true of data.
    """
    if not ir.collect(expr, ir.Load) and not ir.uses(expr, scalars):
        return expr if ir.is_float(ir.dtype_of(expr)) else tvm.sym.Analyzer().simplify(expr)
    return ir.with_operands(expr, [simplify_without_data(x, scalars) for x in ir.operands(expr)])


def is_function_call(expr: Expr) -> bool:
    return isinstance(expr, ir.Call) and isinstance(expr.op, tvm.ir.GlobalVar)


def _as_stored(value: Expr, uses: int) -> Expr:
    """Returns a variable's value in the form that is substituted for it.

    A cast of a float to its own type tells the targets to round there, and not to fuse a multiply.
    """
    dtype = ir.dtype_of(value)
    is_rounded = isinstance(value, ir.Load | tirx.Var | tirx.Cast | tirx.FloatImm)
    is_shared_product = ir.is_float(dtype) and isinstance(value, tirx.Mul) and uses > 1
    needs_cast = is_shared_product or (dtype.endswith("float16") and not is_rounded)
    return tirx.Cast(dtype, value) if needs_cast else value


def _count_uses(node: list[Stmt] | Expr, var: Var) -> int:
    def in_expression(expr: Expr) -> int:
        return expr.same_as(var) + sum(map(in_expression, ir.operands(expr)))

    if not isinstance(node, list):
        return in_expression(node)
    return sum(in_expression(s.value) for s in ir.collect(node, (tirx.BufferStore, tirx.Bind)))


def is_one_element(buffer: Buffer) -> bool:
    return [ir.constant_int(size) for size in buffer.shape] == [1]


def _is_let(buffer: Buffer, scope: Scope) -> bool:
    """Whether a new buffer stands for a ``let``.

    TVM's parser turns ``x = value`` into a one-element buffer. Older TVMScript meant a let by it,
    so it becomes one again if nothing else stores to it.
    """
    if not is_one_element(buffer) or len(scope) < 2:
        return False
    stores = ir.collect(scope.users(buffer), tirx.BufferStore)
    stores = [store for store in stores if store.buffer.same_as(buffer)]
    return len(stores) == 1 and stores[0].same_as(scope.first)


class Inliner:
    """Rewrites bodies to loops, conditions, blocks and stores, and gathers their temporaries."""

    def __init__(self, module: Mapping[str, Func], scalars: Collection[Var]) -> None:
        """``scalars`` are the scalar arguments of the function that is being loaded."""
        self.temporaries: list[Buffer] = []
        self._allocated: set[Buffer] = set()
        self._module = module
        self._callers: list[str] = []
        self._blocks_around = 0
        self._scalars = set(scalars)
        self._data = set(scalars)
        """The scalars, and the variables of each ``let``."""
        self._defined: set[Var] = set()
        """The scalars, sizes, loop variables and axes of the functions seen so far."""
        self._aliases: dict[Buffer, Buffer] = {}
        """The buffer behind each view that is resolved only after the statements that use it."""

    def body_of(self, func: Func) -> Stmt | None:
        """Returns a function's rewritten body, or None if it does nothing."""
        body = func.body
        self._defined |= {*func.params, *size_variables(func)}
        self._defined |= {loop.loop_var for loop in ir.collect(body, tirx.For)}
        self._defined |= {axis.var for axis in ir.collect(body, tirx.IterVar)}
        self._data |= {let.var for let in ir.collect(body, tirx.Bind)}
        if isinstance(body, ir.BlockRealize) and ir.name_of(body) == "root":
            return self._block_part(
                body.block.body, body.block, self._allocate(body.block.alloc_buffers)
            )
        return self._statement(body)

    def _new_temporary(self, buffer: Buffer) -> Buffer:
        made = ir.new_buffer(buffer.name, buffer.shape, ir.dtype_of(buffer), buffer.scope())
        self.temporaries.append(made)
        return made

    def _allocate(self, buffers: Iterable[Buffer]) -> dict[Buffer, BufferView]:
        """Makes buffers temporaries of the whole function.

        Returns a substitute for each one that has been allocated before.
        """
        substitutes = {}
        for buffer in buffers:
            if buffer in self._allocated:
                substitutes[buffer] = BufferView(self._new_temporary(buffer))
            else:
                self._allocated.add(buffer)
                self.temporaries.append(buffer)
        return substitutes

    def _block_part(
        self, body: Stmt, block: SBlock, own: Mapping[Buffer, BufferView]
    ) -> Stmt | None:
        """Rewrites a block's body or ``init``. ``own`` is what ``_allocate`` returned for the
        block.
        """
        body = inline_views(body, own)
        self._aliases.update({match.buffer: match.source.source for match in block.match_buffers})
        plain = self._statement(body)
        for match in reversed(block.match_buffers):
            plain = None if plain is None else inline_match_buffer(plain, match)
        return plain

    def _statement(self, stmt: Stmt) -> Stmt | None:
        if isinstance(stmt, tirx.SeqStmt | tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind):
            return self._sequence(ir.statements_of(stmt))
        if isinstance(stmt, ir.BlockRealize):
            block, own = stmt.block, self._allocate(stmt.block.alloc_buffers)
            init = None if block.init is None else self._block_part(block.init, block, own)
            self._blocks_around += 1
            body = self._block_part(block.body, block, own)
            self._blocks_around -= 1
            if body is None and init is None:
                return None
            body = ir.no_op() if body is None else body
            return ir.replace_block(stmt, init=init, body=body, alloc_buffers=[], match_buffers=[])
        if isinstance(stmt, tirx.BufferStore):
            return self._inlined(stmt)
        if isinstance(stmt, tirx.For):
            return self._loop(stmt)
        if isinstance(stmt, tirx.While | tirx.IfThenElse):
            stmt = ir.replace(stmt, condition=self._inlined(stmt.condition))
            return ir.map_children(stmt, self._statement)
        if isinstance(stmt, tirx.AttrStmt):
            if stmt.attr_key == "thread_extent":
                var, kind = stmt.node.var, ir.THREAD_BINDING
                loop = ir.loop(var, stmt.value, stmt.body)
                return self._loop(ir.replace(loop, kind=kind, thread_binding=stmt.node))
            if stmt.attr_key.startswith("pragma_") or stmt.attr_key == "extern_scope":
                return self._statement(stmt.body)
        if isinstance(stmt, tirx.Evaluate):
            if is_function_call(stmt.value):
                body = self._callee(stmt.value)
                return None if isinstance(body, tirx.Evaluate) else body
            if not isinstance(stmt.value, ir.Call) or ir.call_name(stmt.value) == "assume":
                return None
            if ir.call_name(stmt.value) in ("tvm_call_packed", "call_extern"):
                raise ProgramError(
                    f"the program calls the external function {stmt.value.args[0].value}, whose "
                    "result could not be checked. Write it as loops."
                )
        first_line = str(stmt).strip().splitlines()[-1 if isinstance(stmt, tirx.Evaluate) else 0]
        raise ProgramError(
            f"`{first_line}` is not supported: a program is made of loops, conditions, blocks, "
            "stores and calls to its module's functions."
        )

    def _loop(self, loop: Loop) -> Stmt | None:
        """Returns a loop from 0 in steps of 1, whose bounds are evaluated once, before it."""
        bounds = self._inlined([loop.min, loop.extent, *[loop.step] * (loop.step is not None)])
        bounds, stores = list(bounds), []
        for n, bound in enumerate(bounds):
            loaded = self._loaded_in(bound)
            if loaded and not loaded.isdisjoint(self._written_in(loop.body)):
                name = f"{loop.loop_var.name}_bound"
                saved = self._new_temporary(ir.new_buffer(name, [], ir.dtype_of(bound)))
                stores.append(tirx.BufferStore(saved, bound, []))
                bounds[n] = tirx.BufferLoad(saved, [])
        (start, trips, *step), body = bounds, loop.body
        if ir.constant_int(start) != 0 or step:
            stride = step[0] if step else 1
            body = ir.substitute(body, {loop.loop_var: loop.loop_var * stride + start})
            trips = tirx.ceildiv(trips, stride) if step else trips
            trips = simplify_without_data(trips, self._scalars)
            start = ir.cast(0, ir.dtype_of(loop.loop_var))
        plain = ir.replace(loop, min=start, extent=trips, body=body)
        return ir.sequence([*stores, ir.map_children(plain, self._statement)])

    def _behind(self, buffer: Buffer) -> Buffer:
        return self._behind(self._aliases[buffer]) if buffer in self._aliases else buffer

    def _loaded_in(self, node: ir.Tree) -> set[Buffer]:
        return {self._behind(load.source) for load in ir.collect(node, ir.Load)}

    def _written_in(self, node: ir.Tree) -> set[Buffer]:
        """Returns the buffers that statements may write, also through views and calls."""
        written = [store.buffer for store in ir.collect(node, tirx.BufferStore)]
        written += [match.source.source for match in ir.collect(node, s_tir.MatchBufferRegion)]
        pointers = [view.data for view in ir.collect(node, tirx.DeclBuffer)]
        pointers += [x for c in ir.collect(node, ir.Call) if is_function_call(c) for x in c.args]
        pointers = [pointer for pointer in pointers if not tvm.ir.is_prim_expr(pointer)]
        written += filter(tirx.is_buffer_var, ir.variables(pointers))
        return set(map(self._behind, written))

    def _sequence(self, stmts: list[Stmt]) -> Stmt | None:
        """Rewrites consecutive statements, and resolves the declarations among them."""
        scope, done = Scope(stmts, self._written_in), []
        while scope:
            head = scope.pop()
            if not isinstance(head, tirx.AllocBuffer | tirx.DeclBuffer | tirx.Bind):
                done.append(self._statement(head))
            elif scope:
                done.append(self._resolve(head, scope))
        return ir.sequence(done)

    def _resolve(self, head: Stmt, scope: Scope) -> Stmt | None:
        """Rewrites the statements after a declaration so that they do not need it.

        Returns what takes the declaration's place, if anything.
        """
        if isinstance(head, tirx.Bind):
            return self._let(head.var, head.value, scope)
        buffer = head.buffer
        if isinstance(head, tirx.DeclBuffer):
            views = {buffer: resolve_view(buffer, head.data, self._data, self._defined)}
        elif _is_let(buffer, scope):
            var, value = tirx.Var(buffer.name, ir.dtype_of(buffer)), scope.pop().value

            def named(load: Expr) -> Expr:
                return var if load.source.same_as(buffer) else load

            scope.rewrite([buffer], lambda users: ir.rewrite(users, ir.Load, named))
            return self._let(var, value, scope)
        else:
            views = self._allocate([buffer])
        if views:
            changed = [buffer, *(var for var, _ in views[buffer].sizes)]
            scope.rewrite(changed, lambda users: inline_views(users, views))
        return None

    def _let(self, var: Var, value: Expr, scope: Scope) -> Stmt | None:
        """Substitutes a value for its variable, or returns its store to a new temporary.

        It is stored if it is large, or if what it loads may be overwritten before the variable is
        used.
        """
        if not tvm.ir.is_prim_expr(value):

            def resolved(other: Var) -> Expr:
                return value if other.same_as(var) else other

            scope.rewrite([var], lambda users: ir.rewrite(users, tirx.Var, resolved))
            return None
        value = self._inlined(value)
        is_stable = not scope.overwrites(loaded := self._loaded_in(value))
        may_be_tuple = not is_stable and self._blocks_around > 0
        if may_be_tuple and (store := scope.only_store_of(var, loaded)) is not None:
            # TE writes each sum of a tuple as `t = S[i] + x` and, after the others, `S[i] = t`.
            is_stable = as_update(ir.replace(store, value=value)) is not None
        if is_stable and len(ir.collect(value, tvm.ir.Expr)) <= _LARGEST_INLINED_LET:
            scope.rewrite([var], lambda users: self._substituted(users, var, value))
            return None
        scalar = self._new_temporary(ir.new_buffer(var.name, [], ir.dtype_of(var)))
        scope.rewrite([var], lambda users: ir.substitute(users, {var: tirx.BufferLoad(scalar, [])}))
        return tirx.BufferStore(scalar, value, [])

    @staticmethod
    def _substituted(scope: list[Stmt] | Expr, var: Var, value: Expr) -> ir.Tree:
        if ir.is_float(ir.dtype_of(var)):
            value = _as_stored(ir.cast(value, ir.dtype_of(var)), _count_uses(scope, var))
        return ir.substitute(scope, {var: value})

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
        pairs = list(zip(callee.params, self._inlined(list(call.args)), strict=True))
        sizes = {p: a for p, a in pairs if not tirx.is_buffer_var(p)}
        self._aliases.update({p: buffer_behind(a, p) for p, a in pairs if p not in sizes})
        varying = {p for p, a in sizes.items() if ir.constant_int(a) is None}
        self._scalars |= varying
        self._data |= varying
        if isinstance(callee.body, tirx.Return):
            body = tirx.Evaluate(self._inlined(callee.body.value))
        else:
            body = ir.with_fresh_variables(self.body_of(callee) or ir.no_op())
        self._callers.pop()
        values = {
            p: a for p, a in sizes.items() if ir.is_float(ir.dtype_of(p)) or ir.collect(a, ir.Load)
        }
        views = {}
        for param, argument in pairs:
            if tirx.is_buffer_var(param):
                views[param] = resolve_view(param, argument, self._data, self._defined)
                given = zip(param.shape, views[param].target.shape, strict=False)
                sizes.update({a: b for a, b in given if isinstance(a, tirx.Var)})
        body = inline_views(redirect_all(body, self._temporaries_of_call(known, sizes)), views)
        body = ir.substitute(body, {var: x for var, x in sizes.items() if var not in values})
        if isinstance(body, tirx.Evaluate):
            for var, value in values.items():
                body = tirx.Evaluate(self._substituted(body.value, var, value))
            return body
        scope = Scope(ir.statements_of(body), self._written_in)
        stores = [self._let(var, value, scope) for var, value in values.items()]
        return ir.sequence([*reversed(stores), *scope.rest])

    def _temporaries_of_call(
        self, start: int, sizes: Mapping[Var, Expr]
    ) -> dict[Buffer, BufferView]:
        """Replaces the temporaries from ``start`` on by new ones, with the sizes of this call."""
        old = sorted(self.temporaries[start:], key=lambda buffer: ir.uses(buffer.shape, sizes))
        del self.temporaries[start:]
        self._allocated.difference_update(old)
        views = {}
        for buffer in old:
            shape = ir.substitute(buffer.shape, sizes)
            views[buffer] = BufferView(
                ir.new_buffer(buffer.name, shape, ir.dtype_of(buffer), buffer.scope())
            )
            self.temporaries.append(views[buffer].target)
        return views

    def _inlined(self, node: ir.Tree) -> ir.Tree:
        return ir.rewrite(node, (ir.Call, tirx.Let), self._expression)

    def _expression(self, expr: Expr) -> Expr:
        """Inlines a ``let`` expression, or a call of a function that returns a value."""
        if isinstance(expr, tirx.Let):
            return self._substituted(expr.body, expr.var, expr.value)
        if not is_function_call(expr):
            return expr
        body = self._callee(expr)
        if not isinstance(body, tirx.Evaluate):
            raise ProgramError(f"{expr.op.name_hint} is used as a value, so it must be one return.")
        return body.value
