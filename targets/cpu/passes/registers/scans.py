"""Keeps in a register the value that a scan carries from one iteration to the next.

Before::

    for k in range(K):
        for i in unrolled(4): Y[i, k + 1] = Y[i, k] + X[i, k + 1]

After::

    for i in unrolled(4): carried[i] = Y[i, 0]
    for k in range(K):
        for i in unrolled(4):
            latest[i] = carried[i] + X[i, k + 1]
            Y[i, k + 1] = latest[i]
            carried[i] = latest[i]

With one register for both, the store would look like the update of a sum, which may fuse a product.
"""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Linear, Ranges, reads_data
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt, Store
from tilewright.programs.lowering.block_lowering import fold_condition

from ....passes.reduction_nests import (
    GuardedNest,
    ReductionNest,
    has_distinct_elements,
    is_small_tile,
    over_tile,
    tile_guards,
)


def with_carried_value(nest: GuardedNest, ranges: Ranges, registers: list[Buffer]) -> Stmt | None:
    """Returns a nest whose outermost loop runs along a scan with its value carried, else None."""
    for store in ir.statements_of(nest.body):
        if not isinstance(store, tirx.BufferStore):
            continue
        for load in ir.collect(store.value, ir.Load):
            is_recurrence = load.source.same_as(store.buffer)
            scan = _match_scan(nest, store, load, ranges) if is_recurrence else None
            if scan is not None and (guards := tile_guards(scan, ranges)) is not None:
                return _carried(scan, guards, store, ranges, registers)
    return None


def _match_scan(
    nest: GuardedNest, store: Store, load: Expr, ranges: Ranges
) -> ReductionNest | None:
    """Returns the nest's tile and other loops, if the load reads what the last iteration stored."""
    indices = [*store.indices, *load.indices]
    is_plain = not reads_data(indices) and all(ir.dtype_of(i) in INDEX_TYPES for i in indices)
    if not is_plain or sum(other.buffer.same_as(store.buffer) for other in nest.stores) > 1:
        return None
    forms = list(map(ranges.linear, store.indices))
    gaps = [form - ranges.linear(index) for form, index in zip(forms, load.indices, strict=True)]
    moved = [dim for dim, gap in enumerate(gaps) if gap.terms or gap.offset]
    if len(moved) != 1 or gaps[moved[0]].terms:
        return None
    position = forms.pop(moved[0]).split([loop.loop_var for loop in nest.loops])[0]
    along = [loop for loop in nest.loops if loop.loop_var in position.terms]
    tile = [loop for loop in nest.loops if loop.loop_var not in position.terms]
    if not position.is_affine or not along or along[0] is not nest.loops[0]:
        return None
    step, variables = gaps[moved[0]].offset, [loop.loop_var for loop in along]
    count = _iteration_count(along)
    # A guard may end a row early. If it skipped an iteration, the register would be out of date.
    ends = [ranges.inequality_form(guard) for guard in nest.guards if ir.uses(guard, variables)]
    is_scan = (
        count is not None
        and position.terms == (count * step).terms
        and all(end is not None and end.split(variables)[0].terms == count.terms for end in ends)
        and not any(form.split(variables)[0].terms for form in forms)
        and is_small_tile(tile)
        and has_distinct_elements(tile, forms)
    )
    return (
        ReductionNest(nest.loops, nest.guards, None, nest.body, tile, [load]) if is_scan else None
    )


def _iteration_count(loops: Sequence[Loop]) -> Linear | None:
    """Returns the number of iterations before the current one, if the loops run them in turn."""
    count = Linear()
    for loop in loops:
        extent = ir.constant_int(loop.extent)
        if loop.kind == ir.VECTORIZED or (extent is None and count.terms):
            return None
        count = count * (extent or 0) + Linear({loop.loop_var: 1})
    return count


def _carried(
    scan: ReductionNest,
    guards: list[Expr | bool],
    store: Store,
    ranges: Ranges,
    registers: list[Buffer],
) -> Stmt:
    at, shape = [loop.loop_var for loop in scan.tile], [loop.extent for loop in scan.tile]
    previous, dtype = scan.elements[0], ir.dtype_of(store.buffer)
    carried, latest = (ir.new_buffer(n, shape, dtype, "local") for n in ("carried", "latest"))
    registers += [carried, latest]
    # If the first iteration has no predecessor, the program's own condition skips the register.
    first = ir.substitute(previous, scan.reduction_vars)
    is_inside = [
        fold_condition(test, ranges)
        for index, size in zip(first.indices, first.source.shape, strict=True)
        for test in (index >= 0, index < size)
    ]
    fetch = over_tile(scan.tile, [*guards, *is_inside], tirx.BufferStore(carried, first, at))
    old, new = (tirx.BufferLoad(register, at) for register in (carried, latest))
    value = ir.rewrite(store.value, ir.Load, lambda x: old if ir.same(x, previous) else x)
    steps = [
        tirx.BufferStore(latest, value, at),
        ir.replace(store, value=new),
        tirx.BufferStore(carried, new, at),
    ]
    parts = ir.statements_of(scan.body)
    body = ir.sequence(ir.sequence(steps) if part.same_as(store) else part for part in parts)
    return ir.sequence([fetch, ir.nest(scan.loops, ir.guarded(scan.guards, body))])
