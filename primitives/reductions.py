"""Primitives that decompose or factor a reduction, and that add or decompose padding."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import Update, as_update, commutes
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Func, Stmt, Store, Var

from .core.arguments import BlockLike, checked_int, checked_list
from .core.base import ScheduleBase
from .core.cursor import (
    Cursor,
    child_blocks,
    find_again,
    leaf_blocks,
    new_block_name,
    new_temporary,
    root_block,
    update_regions,
    with_temporaries,
)
from .core.data_expressions import IndexArithmetic, at_first_iteration
from .core.handles import Block, Loop
from .core.index_checks import checked_accesses
from .core.loop_alignment import follows_from_element, invert_access, loops_over_writes
from .core.recording import primitive
from .core.refusals import loop_label, loop_labels
from .inlining import only_store


def _updates_of(cursor: Cursor) -> list[tuple[Store, Update]]:
    """Returns each store of a reduction block, with its operator and term. Refuses other blocks."""
    parts = ir.statements_of(cursor.block.body)
    updates = [(s, u) for s in parts if isinstance(s, tirx.BufferStore) and (u := as_update(s))]
    is_plain = len({store.buffer for store, _ in updates}) == len(parts)
    if (
        not is_plain
        or not cursor.axes(ir.REDUCE)
        or (len(parts) > 1 and not commutes(cursor.block))
    ):
        raise ScheduleError(
            f'needs "{cursor.name}" to be a reduction by +, *, max, min, `and` or `or`, '
            "whose terms may come in any order."
        )
    return updates


def _init_nest(cursor: Cursor, depth: int, name: str) -> Stmt:
    """Returns loops that run a block's ``init`` for one iteration of its ``depth`` outer loops."""
    loops, conditions, bindings = loops_over_writes(cursor, depth)
    analyzer = Ranges(cursor.all_loops).analyzer
    conditions += [
        analyzer.simplify(ir.substitute(c, bindings)) for c in ir.init_conditions(cursor.block)
    ]
    axes = [axis for axis in cursor.block.iter_vars if axis.iter_type != ir.REDUCE]
    body = ir.substitute(cursor.block.init, {a.var: a.dom.min for a in cursor.axes(ir.REDUCE)})
    block = ir.new_block(name, axes, [bindings[axis.var] for axis in axes], body, conditions)
    return ir.with_fresh_variables(ir.nest(loops, block), "_init")


def _factor_reduction(block: Cursor, factored_loop: ir.Loop, axis: int) -> tuple[Func, str]:
    """Returns the function with one partial result for each iteration of a reduction loop.

    A new block, whose name is returned too, computes them along dimension ``axis`` of a new buffer
    for each store. The old block then combines them.
    """
    updates, bindings = _updates_of(block), ir.bindings(block.node)
    reducing = block.loop_vars_of(ir.REDUCE)
    if factored_loop.loop_var not in reducing:
        names = loop_labels((block.at(o) for o in block.loops if o.loop_var in reducing), block)
        raise ScheduleError(f'needs a reduction loop of "{block.name}". Those are: {names}.')
    if not reducing.isdisjoint(block.loop_vars_of(ir.SPATIAL) | block.loop_vars_of(ir.OPAQUE)):
        raise ScheduleError(
            "needs each loop to be either spatial or reducing. Factor before fusing them."
        )
    # The loops that hold the block and nothing else, outermost first.
    chain: list[ir.Loop] = []
    node = block.node
    for loop in reversed(block.loops):
        if not loop.body.same_as(node):
            break
        chain.insert(0, node := loop)
    if not reducing & {loop.loop_var for loop in block.loops} <= {loop.loop_var for loop in chain}:
        raise ScheduleError(
            f'needs "{block.name}" to be alone in its reduction loops. Factor first.'
        )
    reduction_loops = [loop for loop in chain if loop.loop_var in reducing]
    axis_of = {
        loop.loop_var: tirx.Var(f"v{loop.loop_var.name}", ir.dtype_of(loop.loop_var))
        for loop in reduction_loops
    }
    slot, old_axes = axis_of[factored_loop.loop_var], block.axes(ir.REDUCE)
    spatial = [a for a in block.block.iter_vars if a.iter_type != ir.REDUCE]
    values = [bindings[a.var] for a in spatial]
    terms = {a.var: ir.substitute(bindings[a.var], axis_of) for a in old_axes}
    buffers, clears, steps, merges = [], [], [], []
    for store, update in updates:
        shape, element = list(store.buffer.shape), list(store.indices)
        shape.insert(place := axis % (len(shape) + 1), factored_loop.extent)
        element.insert(place, slot)
        dtype, scope = ir.dtype_of(store.buffer), store.buffer.scope()
        partials = new_temporary(block.func, f"{store.buffer.name}_rf", shape, dtype, scope)
        partial, total = (
            tirx.BufferLoad(partials, element),
            tirx.BufferLoad(store.buffer, store.indices),
        )
        step = update.operator(partial, ir.substitute(update.term, terms))
        buffers.append(partials)
        clears.append(tirx.BufferStore(partials, update.identity, element))
        steps.append(tirx.BufferStore(partials, step, element))
        merges.append(ir.replace(store, value=update.operator(total, partial)))
    others = [loop for loop in reduction_loops if not loop.same_as(factored_loop)]
    name = new_block_name(block.func, f"{block.name}_rf")
    factored = ir.new_block(
        name,
        [
            ir.new_axis(slot, factored_loop.extent),
            *spatial,
            *(ir.new_axis(axis_of[loop.loop_var], loop.extent, ir.REDUCE) for loop in others),
        ],
        [factored_loop.loop_var, *values, *(loop.loop_var for loop in others)],
        ir.sequence(steps),
        [block.node.predicate],
        ir.sequence(clears),
    )
    at_zero = {o.loop_var for o in others}
    for test in ir.conjuncts(block.node.predicate):
        if ir.uses(test, at_zero) and not IndexArithmetic(block.func).is_index(test):
            raise ScheduleError(
                f'cannot tell which partial results are empty, as "{block.name}" has a '
                "condition on data."
            )
    init = block.block.init
    merged = ir.new_block(
        block.name,
        [ir.new_axis(slot, factored_loop.extent, ir.REDUCE), *spatial],
        [factored_loop.loop_var, *values],
        ir.sequence(merges),
        [at_first_iteration(block, block.node.predicate, at_zero)],
        None if init is None else ir.substitute(init, {a.var: a.dom.min for a in old_axes}),
    )
    if init is not None and not _init_runs_first(block, reducing):
        raise ScheduleError(
            f'needs "{block.name}" to start with its loops, as its `init` would be lost.'
        )
    kept = [loop for loop in chain if loop.loop_var not in at_zero]
    nests = ir.with_fresh_variables(ir.nest(chain, factored)), ir.nest(kept, merged)
    return with_temporaries(block.at(chain[0]).replaced_by(*nests), *buffers), name


def _init_runs_first(cursor: Cursor, reducing: set[Var]) -> bool:
    """Whether the ``init`` runs when this scope's reduction loops are all at zero."""
    firsts = ir.substitute(ir.all_of(ir.init_conditions(cursor.block)), ir.bindings(cursor.node))
    return bool(
        Ranges(cursor.all_loops).analyzer.can_prove(
            ir.substitute(firsts, dict.fromkeys(reducing, 0))
        )
    )


def _vanishes(term: Expr, axis: Var) -> bool:
    """Whether a term is zero if each load that uses an axis is zero."""
    if isinstance(term, ir.Load):
        return ir.uses(term.indices, {axis})
    if isinstance(term, tirx.Cast):
        return _vanishes(term.value, axis)
    if isinstance(term, tirx.Add | tirx.Sub):
        return _vanishes(term.a, axis) and _vanishes(term.b, axis)
    if not isinstance(term, tirx.Mul):
        return False
    zeros = [_vanishes(factor, axis) for factor in (term.a, term.b)]
    if not ir.is_float(ir.dtype_of(term)):
        return any(zeros)
    # Zero times an infinity or a NaN is not zero.
    finite = [isinstance(x, tirx.FloatImm) and math.isfinite(x.value) for x in (term.a, term.b)]
    return all(zeros) or (any(zeros) and any(finite))


def _mask_padding(before: Cursor, after: Cursor, trusts_zeros: bool) -> Func:
    """Returns the padded function, in which the terms that padding adds do not change a reduction.

    They are replaced by the operator's identity. If the padding can be trusted to hold zeros, a sum
    whose new terms are zero needs no such mask.
    """
    grown = [
        (new, old.dom.extent)
        for old, new in zip(before.block.iter_vars, after.block.iter_vars, strict=True)
        if not ir.same(old.dom.extent, new.dom.extent)
    ]
    if grown and (ir.collect(after.block, tirx.While) or checked_accesses(after.func, after.node)):
        raise ScheduleError(f'would let the padding steer an index or a loop of "{before.name}".')
    grown = [(axis, extent) for axis, extent in grown if axis.iter_type == ir.REDUCE]
    if not grown:
        return after.func
    updates, is_original = _updates_of(after), ir.all_of(a.var < extent for a, extent in grown)

    def masked(store: Store, update: Update) -> Store:
        vanishes = all(_vanishes(update.term, axis.var) for axis, _ in grown)
        if trusts_zeros and update.operator is tirx.Add and vanishes:
            return store
        term = tirx.if_then_else(is_original, update.term, update.identity)
        total = tirx.BufferLoad(store.buffer, store.indices)
        return ir.replace(store, value=update.operator(total, term))

    stores = [masked(*pair) for pair in updates]
    if ir.all_same([store for store, _ in updates], stores):
        return after.func
    return after.replaced_by(update_regions(ir.replace_block(after.node, body=ir.sequence(stores))))


def _check_runs_once_after(update: Cursor, init: Cursor) -> None:
    """Refuses what the proof cannot see, since a term or an initial value may read no buffer."""
    spatial, values = [axis.var for axis in update.axes(ir.SPATIAL)], update.node.iter_values
    element = [at for at in update.stores[0].indices if ir.constant_int(at) is None]
    is_plain = (
        len(element) == len(spatial)
        and all(any(map(var.same_as, element)) for var in spatial)
        and not update.axes(ir.OPAQUE)
        and len(values) == len(update.all_loops)
        and all(any(map(loop.loop_var.same_as, values)) for loop in update.all_loops)
    )
    names = [leaf.name for leaf in leaf_blocks(update.func, update.written)]
    root = root_block(update.func)
    is_apart = not init.is_within(update.outermost_below(root))
    if not (is_plain and is_apart and init.name in names[: names.index(update.name)]):
        raise ScheduleError(
            f'needs "{update.name}" in one loop for each axis, after the nest of "{init.name}". '
            "Try compute_root."
        )


class Reductions(ScheduleBase):
    """The methods of ``Schedule`` for reductions and padding."""

    @contextmanager
    def _outer_place(
        self, block: Cursor, loop: Cursor, retry: Callable[[Self, Loop], object]
    ) -> Iterator[None]:
        """Check that a loop encloses a block. A refusal lists where else ``retry`` succeeds."""
        with self._hinting("Legal places", loop, [block.at(outer) for outer in block.loops], retry):
            if not any(map(loop.node.same_as, block.loops)):
                raise ScheduleError(
                    f'needs a loop around "{block.name}", unlike {loop_label(loop)}.'
                )
            yield

    @primitive
    def decompose_reduction(self, block: BlockLike, loop: Loop) -> Block:
        """Make a reduction's ``init`` a block of its own, before a loop. Returns that block.

        Before::

            for i, k in grid(8, 16):                 # block "dot"
                with init(): Y[i] = 0
                Y[i] += X[i, k]

        After ``decompose_reduction("dot", k)``::

            for i in range(8):
                Y[i] = 0                             # block "dot_init"
                for k in range(16): Y[i] += X[i, k]  # block "dot_update"
        """
        cursor, target = self._inner_block(block), self._loop(loop)
        if cursor.block.init is None:
            raise ScheduleError(f'needs a block with an `init`, unlike "{cursor.name}".')
        with self._outer_place(cursor, target, lambda sch, at: sch.decompose_reduction(block, at)):
            name = new_block_name(self._func, f"{cursor.name}_init")
            func = cursor.replaced_by(update_regions(ir.replace_block(cursor.node, init=None)))
            self._commit(
                find_again(func, target).preceded_by(_init_nest(cursor, len(target.loops), name))
            )
        self._rename(cursor, new_block_name(self._func, f"{cursor.name}_update"))
        return self._block_handle(name)

    @primitive
    def compose_reduction(self, init: BlockLike, update: BlockLike) -> None:
        """Make a block the ``init`` of a reduction. The inverse of :meth:`decompose_reduction`.

        Before::

            for i in range(8): Y[i] = 0              # block "zero"
            for i, k in grid(8, 16): Y[i] += X[i, k] # block "dot"

        After ``compose_reduction("zero", "dot")``::

            for i, k in grid(8, 16):                 # block "dot"
                with init(): Y[i] = 0
                Y[i] += X[i, k]
        """
        first, cursor = self._inner_block(init), self._inner_block(update)
        _updates_of(cursor)
        start, store = only_store(first), only_store(cursor)
        _check_runs_once_after(cursor, first)
        if cursor.block.init is not None or first.block.init is not None:
            raise ScheduleError("needs two blocks that have no `init` yet.")
        if first.written != [store.buffer] or store.buffer in set(first.read):
            raise ScheduleError(f'needs "{first.name}" to set the elements of {store.buffer.name}.')
        if not follows_from_element(first.block, start, start.value):
            raise ScheduleError(f'needs "{first.name}" to write each element once.')
        values, _ = invert_access(first.block, start.indices, store.indices, store.buffer.shape)
        firsts = {axis.var: axis.dom.min for axis in first.block.iter_vars}
        value = ir.substitute(start.value, firsts | values)
        composed = ir.replace_block(cursor.node, init=ir.replace(store, value=value))
        func = find_again(first.replaced_by(), cursor).replaced_by(update_regions(composed))
        self._commit(with_temporaries(func), [first.name, cursor.name])

    @primitive
    def rfactor(self, loop: Loop, factor_axis: int) -> Block:
        """Keep a partial result for each iteration of a reduction loop. Returns their block.

        Before::

            for k_0, k_1 in grid(8, 4): Y[()] += X[k_0 * 4 + k_1]

        After ``rfactor(k_1, 0)``::

            for k_0, k_1 in grid(8, 4): Y_rf[k_1] += X[k_0 * 4 + k_1]
            for k_1 in range(4): Y[()] += Y_rf[k_1]

        ``factor_axis`` is the position of the new dimension in their buffer. The partial results
        start from the operator's identity, and an initial value counts once. A block with several
        independent updates, such as a sum and a sum of squares, gets a buffer for each.
        """
        target = self._loop(loop)
        reducing = [block for block in child_blocks(target) if block.axes(ir.REDUCE)]
        if len(reducing) != 1:
            raise ScheduleError(
                f"needs a loop around one reduction, and {target.name} has {len(reducing)}."
            )
        cursor = reducing[0]
        indices = [store.indices for store in cursor.stores]
        if ir.uses(indices, {axis.var for axis in cursor.axes(ir.REDUCE)}):
            raise ScheduleError(f'needs all the terms of "{cursor.name}" to go into one element.')
        ndim = min(len(store.buffer.shape) for store, _ in _updates_of(cursor)) + 1
        if (factor_axis := checked_int(factor_axis, "factor_axis", -ndim)) >= ndim:
            raise ScheduleError(f"needs a factor_axis from {-ndim} to {ndim - 1}.")
        func, name = _factor_reduction(cursor, target.node, factor_axis)
        self._commit(func, [cursor.name])
        return self._block_handle(name)

    @primitive
    def pad_einsum(self, block: BlockLike, padding: Sequence[int]) -> None:
        """Round each axis of a block up to a multiple, with padded copies of its buffers.

        Before::

            for i, k in grid(8, 7): Y[i] += X[i, k]

        After ``pad_einsum("Y", [1, 4])``::

            for i, k in grid(8, 8): X_pad[i, k] = X[i, k] if k < 7 else 0
            for i, k in grid(8, 8): Y[i] += X_pad[i, k]

        Where zeros would change a reduction, such as a sum of ``exp``, the new terms are masked.
        """
        cursor = self._inner_block(block)
        multiples = [
            checked_int(multiple, "a multiple") for multiple in checked_list(padding, "multiples")
        ]
        if len(multiples) != len(cursor.block.iter_vars):
            raise ScheduleError(
                f"needs {len(cursor.block.iter_vars)} multiples, "
                f'one for each axis of "{cursor.name}".'
            )
        func = self._by_tvm("pad_einsum", cursor, multiples)

        def commit(trusts_zeros: bool) -> None:
            self._commit(
                _mask_padding(cursor, find_again(func, cursor), trusts_zeros), [cursor.name]
            )

        # Where a buffer is longer than the axis, TVM pads with its data instead of zeros.
        self._first_legal([lambda: commit(True), lambda: commit(False)])

    @primitive
    def decompose_padding(self, block: BlockLike, loop: Loop) -> Block:
        """Fill a padded buffer with its constant first, then copy the rest with no condition.

        Before::

            for i in range(10): P[i] = X[i - 1] if 1 <= i < 9 else 0

        After ``decompose_padding("P", i)``::

            for i in range(10): P[i] = 0
            for i in range(8): P[i + 1] = X[i]

        Returns the block that fills.
        """
        cursor, target = self._inner_block(block), self._loop(loop)
        with self._outer_place(cursor, target, lambda sch, at: sch.decompose_padding(block, at)):
            name = self._commit_by_tvm("decompose_padding", cursor, target, rewritten=[cursor.name])
        return self._block_handle(name)

    def can_decompose_padding(self, block: BlockLike, loop: Loop) -> bool:
        """Returns whether :meth:`decompose_padding` would be accepted."""
        try:
            self.copy().decompose_padding(block, loop)
        except ScheduleError:
            return False
        return True
