"""Primitives that take a reduction apart, or pad a block."""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import Update, as_update
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Func, Stmt, Var

from .core import tvm_bridge
from .core.cursor import (
    Cursor,
    allocating,
    blocks_of,
    new_block_name,
    new_temporary,
    refind,
    refreshed,
)
from .core.handles import Block, Loop
from .core.loop_alignment import cells_once
from .core.state import Core, primitive, whole_number


def _update_of(site: Cursor) -> Update:
    body = site.block.body
    update = as_update(body) if isinstance(body, tirx.BufferStore) else None
    if update is None or not site.axes(ir.REDUCE):
        raise ScheduleError(
            f'needs "{site.name}" to be a reduction by +, *, max, min, and or or, whose terms may '
            "come in any order."
        )
    return update


def _initial_nest(site: Cursor, depth: int, name: str) -> Stmt:
    """Loops that run a block's ``init`` for the cells that it updates inside its first loops."""
    loops, conditions, bindings = cells_once(site, depth)
    analyzer = Ranges(site.all_loops).analyzer
    conditions += [
        analyzer.simplify(ir.substitute(c, bindings)) for c in ir.init_conditions(site.block)
    ]
    axes = [axis for axis in site.block.iter_vars if axis.iter_type != ir.REDUCE]
    body = ir.substitute(site.block.init, {a.var: a.dom.min for a in site.axes(ir.REDUCE)})
    block = ir.new_block(name, axes, [bindings[axis.var] for axis in axes], body, conditions)
    return ir.with_fresh_variables(ir.nest(loops, block), "_init")


def _factored(site: Cursor, lanes: ir.Loop, axis: int) -> tuple[Func, str]:
    """The function with one partial result for each iteration of a reduction loop."""
    update, store, bindings = _update_of(site), site.block.body, ir.bindings(site.node)
    reducing = site.loops_feeding(ir.REDUCE)
    if lanes.loop_var not in reducing:
        names = ", ".join(str(o.loop_var.name) for o in site.loops if o.loop_var in reducing)
        raise ScheduleError(f'needs a reduction loop of "{site.name}". Those are: {names}.')
    if not reducing.isdisjoint(site.loops_feeding(ir.SPATIAL) | site.loops_feeding(ir.OPAQUE)):
        raise ScheduleError(
            "needs each loop to be either spatial or reducing. Factor before fusing them."
        )
    chain: list[ir.Loop] = []
    node = site.node
    for loop in reversed(site.loops):
        if not loop.body.same_as(node):
            break
        chain.insert(0, node := loop)
    if not reducing & {o.loop_var for o in site.loops} <= {o.loop_var for o in chain}:
        raise ScheduleError(
            f'needs "{site.name}" to be alone in its reduction loops. Factor first.'
        )
    steps = [loop for loop in chain if loop.loop_var in reducing]
    new = {o.loop_var: tirx.Var(f"v{o.loop_var.name}", ir.dtype_of(o.loop_var)) for o in steps}
    lane, old = new[lanes.loop_var], site.axes(ir.REDUCE)
    spatial = [a for a in site.block.iter_vars if a.iter_type != ir.REDUCE]
    values = [bindings[a.var] for a in spatial]
    shape, cell = list(store.buffer.shape), list(store.indices)
    shape.insert(axis, lanes.extent)
    cell.insert(axis, lane)
    dtype, scope = ir.dtype_of(store.buffer), store.buffer.scope()
    partials = new_temporary(site.func, f"{store.buffer.name}_rf", shape, dtype, scope)
    term = ir.substitute(update.term, {a.var: ir.substitute(bindings[a.var], new) for a in old})
    others = [loop for loop in steps if not loop.same_as(lanes)]
    name, partial = new_block_name(site.func, f"{site.name}_rf"), tirx.BufferLoad(partials, cell)
    factored = ir.new_block(
        name,
        [
            ir.new_axis(lane, lanes.extent),
            *spatial,
            *(ir.new_axis(new[o.loop_var], o.extent, ir.REDUCE) for o in others),
        ],
        [lanes.loop_var, *values, *(o.loop_var for o in others)],
        tirx.BufferStore(partials, update.operator(partial, term), cell),
        [site.node.predicate],
        tirx.BufferStore(partials, update.identity, cell),
    )
    own, at_first = tirx.BufferLoad(store.buffer, store.indices), {o.loop_var: 0 for o in others}
    init = site.block.init
    merged = ir.new_block(
        site.name,
        [ir.new_axis(lane, lanes.extent, ir.REDUCE), *spatial],
        [lanes.loop_var, *values],
        ir.replace(store, value=update.operator(own, partial)),
        [Ranges(site.all_loops).analyzer.simplify(ir.substitute(site.node.predicate, at_first))],
        None if init is None else ir.substitute(init, {a.var: a.dom.min for a in old}),
    )
    if init is not None and not _starts_together(site, reducing):
        raise ScheduleError(
            f'needs "{site.name}" to start with its loops, as its `init` would be lost.'
        )
    kept = [loop for loop in chain if loop.loop_var not in at_first]
    nests = ir.with_fresh_variables(ir.nest(chain, factored)), ir.nest(kept, merged)
    return allocating(site.at(chain[0]).replaced_by(*nests), partials), name


def _starts_together(site: Cursor, reducing: set[Var]) -> bool:
    """Whether the ``init`` runs when this scope's reduction loops are all at zero."""
    firsts = ir.substitute(ir.all_of(ir.init_conditions(site.block)), ir.bindings(site.node))
    return bool(
        Ranges(site.all_loops).analyzer.can_prove(ir.substitute(firsts, dict.fromkeys(reducing, 0)))
    )


def _vanishes(term: Expr, axis: Var) -> bool:
    """Whether a term is zero where each load that uses an axis gives zero."""
    if isinstance(term, ir.Load):
        return ir.uses(term.indices, {axis})
    if isinstance(term, tirx.Cast):
        return _vanishes(term.value, axis)
    if isinstance(term, tirx.Add | tirx.Sub):
        return _vanishes(term.a, axis) and _vanishes(term.b, axis)
    # Zero times an infinite or undefined factor would not be zero.
    is_finite = not ir.collect(term, (ir.Call, *ir.DIVISIONS))
    return (
        isinstance(term, tirx.Mul)
        and is_finite
        and any(_vanishes(x, axis) for x in (term.a, term.b))
    )


def _masked(before: Cursor, after: Cursor, trusts_zeros: bool) -> Func:
    """Make the terms that padding adds to a reduction its identity, unless zeros do that."""
    grown = [
        (new, old.dom.extent)
        for old, new in zip(before.block.iter_vars, after.block.iter_vars, strict=True)
        if not ir.same(old.dom.extent, new.dom.extent)
    ]
    if grown and ir.may_divide_by_zero(after.block):
        raise ScheduleError(
            f'would make "{before.name}" divide an integer by its padding of zeros.'
        )
    grown = [(axis, extent) for axis, extent in grown if axis.iter_type == ir.REDUCE]
    if not grown:
        return after.func
    update, store = _update_of(after), after.block.body
    vanishes = all(_vanishes(update.term, axis.var) for axis, _ in grown)
    if trusts_zeros and update.operator is tirx.Add and vanishes:
        return after.func
    inside = ir.all_of(axis.var < extent for axis, extent in grown)
    term = tirx.if_then_else(inside, update.term, update.identity)
    body = ir.replace(
        store, value=update.operator(tirx.BufferLoad(store.buffer, store.indices), term)
    )
    return after.replaced_by(refreshed(ir.replace_block(after.node, body=body)))


class Reductions(Core):
    @primitive
    def decompose_reduction(self, block: Block | str, loop: Loop) -> Block:
        """Make a reduction's ``init`` a block of its own, before a loop. Gives that block.

        Before::

            for i, k in grid(8, 16):                 # block "dot"
                with init(): Y[i] = 0
                Y[i] += X[i, k]

        After ``decompose_reduction("dot", k)``::

            for i in range(8):
                Y[i] = 0                             # block "dot_init"
                for k in range(16): Y[i] += X[i, k]  # block "dot_update"
        """
        site, target = self._inner_block(block), self._loop(loop)
        if site.block.init is None:
            raise ScheduleError(f'needs a block with an `init`, unlike "{site.name}".')
        places = [site.at(outer) for outer in site.loops]
        with self._offering(
            "Legal places", places, lambda sch, at: sch.decompose_reduction(block, at)
        ):
            if not any(target.node.same_as(outer) for outer in site.loops):
                raise ScheduleError(f'needs a loop around "{site.name}", unlike {target.name}.')
            name = new_block_name(self._func, f"{site.name}_init")
            func = site.replaced_by(refreshed(ir.replace_block(site.node, init=None)))
            self._commit(
                refind(func, target).preceded_by(_initial_nest(site, len(target.loops), name))
            )
        self._rename(site, new_block_name(self._func, f"{site.name}_update"))
        return self._block_handle(name)

    @primitive
    def rfactor(self, loop: Loop, factor_axis: int) -> Block:
        """Keep a partial result for each iteration of a reduction loop. Gives their block.

        Before::

            for k_0, k_1 in grid(8, 4): Y[()] += X[k_0 * 4 + k_1]

        After ``rfactor(k_1, 0)``::

            for k_0, k_1 in grid(8, 4): Y_rf[k_1] += X[k_0 * 4 + k_1]
            for k_1 in range(4): Y[()] += Y_rf[k_1]

        The partial results start from the operator's identity, and an initial value counts once.
        """
        target = self._loop(loop)
        inside = [site for site in blocks_of(target) if site.scope.name == target.scope.name]
        reducing = [site for site in inside if site.axes(ir.REDUCE)]
        if len(reducing) != 1:
            raise ScheduleError(
                f"needs a loop around one reduction, and {target.name} has {len(reducing)}."
            )
        site = reducing[0]
        _update_of(site)
        rank = len(site.written[0].shape) + 1
        if whole_number(factor_axis, "factor_axis", -rank) >= rank:
            raise ScheduleError(f"needs a factor_axis from {-rank} to {rank - 1}.")
        func, name = _factored(site, target.node, factor_axis % rank)
        self._commit(func, [site.name])
        return self._block_handle(name)

    @primitive
    def pad_einsum(self, block: Block | str, padding: Sequence[int]) -> None:
        """Round each axis of a block up to a multiple, with padded copies of its buffers.

        Before::

            for i, k in grid(8, 7): Y[i] += X[i, k]

        After ``pad_einsum("Y", [1, 4])``::

            for i, k in grid(8, 8): X_pad[i, k] = X[i, k] if k < 7 else 0
            for i, k in grid(8, 8): Y[i] += X_pad[i, k]

        Where zeros would change a reduction, such as a sum of ``exp``, the new terms are masked.
        """
        site = self._inner_block(block)
        multiples = [whole_number(multiple, "a multiple") for multiple in padding]
        if len(multiples) != len(site.block.iter_vars):
            raise ScheduleError(
                f'needs {len(site.block.iter_vars)} multiples, one for each axis of "{site.name}".'
            )
        func = tvm_bridge.run(self._func, "pad_einsum", site, multiples)[0]

        def commit(trusts_zeros: bool) -> None:
            self._commit(_masked(site, refind(func, site), trusts_zeros), [site.name])

        # Where a buffer is longer than the axis, TVM pads with its data instead of zeros.
        self._first_legal([lambda: commit(True), lambda: commit(False)])

    @primitive
    def decompose_padding(self, block: Block | str, loop: Loop) -> Block:
        """Fill a padded buffer with the constant first, then copy with no test. Gives the fill.

        Before::

            for i in range(10): P[i] = X[i - 1] if 1 <= i < 9 else 0

        After ``decompose_padding("P", i)``::

            for i in range(10): P[i] = 0
            for i in range(8): P[i + 1] = X[i]
        """
        site, target = self._inner_block(block), self._loop(loop)
        places = [site.at(outer) for outer in site.loops]
        with self._offering(
            "Legal places", places, lambda sch, at: sch.decompose_padding(block, at)
        ):
            if not any(target.node.same_as(outer) for outer in site.loops):
                raise ScheduleError(f'needs a loop around "{site.name}", unlike {target.name}.')
            func, name = tvm_bridge.run(self._func, "decompose_padding", site, target)
            self._commit(func, [site.name])
        return self._block_handle(name)

    def can_decompose_padding(self, block: Block | str, loop: Loop) -> bool:
        """Whether :meth:`decompose_padding` would be accepted."""
        try:
            self.copy().decompose_padding(block, loop)
        except ScheduleError:
            return False
        return True
