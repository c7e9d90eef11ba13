"""Replacing the loads of a temporary by the expression that computes it.

The value must stay the one that was stored. A cast of a float to its own type says so to the
targets: it rounds a 16-bit float, keeps a product from fusing with an add, and keeps a sum from
being reordered with the terms of a reduction::

    P[i] = A[i] * B[i]                 # float16
    Y[i] = P[i] - C[i]         ->      Y[i] = float16(A[i] * B[i]) - C[i]
"""

from collections.abc import Sequence

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func, Store

from .core.cursor import Cursor, find_again, update_regions, with_temporaries
from .core.data_expressions import IndexArithmetic
from .core.index_checks import in_range
from .core.loop_alignment import follows_from_element, invert_access

NARROW_FLOATS = ("float16", "bfloat16")
_REGROUPED = (tirx.Add, tirx.Sub, tirx.Mul)


def only_store(cursor: Cursor) -> Store:
    if not isinstance(body := cursor.block.body, tirx.BufferStore):
        raise ScheduleError(f'needs the body of "{cursor.name}" to be one store.')
    return body


def rounded(value: Expr) -> Expr:
    """Returns a value as a store to a buffer of its own type would leave it."""
    dtype = ir.dtype_of(value)
    is_rounded = not ir.is_float(dtype) or isinstance(value, ir.Load | tirx.Cast | tirx.FloatImm)
    return value if is_rounded else tirx.Cast(dtype, value)


def _chained(expr: Expr, operators: ir.NodeKind) -> list[Expr]:
    if isinstance(expr, operators):
        return [part for operand in ir.operands(expr) for part in _chained(operand, operators)]
    return [expr]


def _would_regroup(value: Expr, buffer: Buffer, reader: Cursor, store: Store) -> bool:
    """Whether a value, in the place of a buffer's loads, would merge into a store's update."""
    if ir.accesses(value, store.buffer):
        # The store could come to look like an update, though it is none.
        return True
    if (update := as_update(store)) is None or update.operator not in _REGROUPED:
        return False
    is_sum = update.operator is tirx.Add
    operators = (tirx.Add, tirx.Sub) if is_sum else tirx.Mul
    terms = _chained(store.value, operators)
    if not any(isinstance(term, ir.Load) and term.source.same_as(buffer) for term in terms):
        return False
    # Only the sum of a reduction may fuse its product.
    return isinstance(value, operators) or (is_sum and not reader.axes(ir.REDUCE))


def with_rounded_value(producer: Cursor, readers: Sequence[Cursor]) -> Cursor:
    """Returns a producer that spells out its store's rounding, if inlining could skip that."""
    store = only_store(producer)
    value, dtype = store.value, ir.dtype_of(store.buffer)
    if not ir.is_float(dtype):
        return producer
    is_shared = sum(len(reader.loads(store.buffer)) for reader in readers) > 1
    if dtype in NARROW_FLOATS or (isinstance(value, tirx.Mul) and is_shared):
        value = rounded(value)
    if isinstance(value, (ir.Load, *_REGROUPED)) and any(
        _would_regroup(value, store.buffer, reader, consumer)
        for reader in readers
        for consumer in reader.stores
    ):
        value = tirx.Cast(dtype, value)
    if value.same_as(store.value):
        return producer
    node = ir.replace_block(producer.node, body=ir.replace(store, value=value))
    return find_again(producer.replaced_by(node), producer)


def without_outer_axes(producer: Cursor, readers: Sequence[Cursor]) -> Cursor:
    """Returns a producer that uses no axis of an enclosing block which a reader lies outside of."""
    scopes = [producer.at(s) for s in producer.path[1:-1] if isinstance(s, ir.BlockRealize)]
    left = (scope for scope in scopes if not all(reader.is_within(scope) for reader in readers))
    used = [a for scope in left for a in scope.block.iter_vars if ir.uses(producer.block, {a.var})]
    if not used:
        return producer
    for axis in used:
        if ir.constant_int(axis.dom.extent) != 1:
            raise ScheduleError(f'would take {axis.var} out of the block around "{producer.name}".')
    node = ir.substitute(producer.node, {axis.var: axis.dom.min for axis in used})
    return find_again(producer.replaced_by(node), producer)


def inlined(
    producer: Cursor,
    readers: Sequence[Cursor],
    *,
    keeps_producer: bool = False,
    checks_indices: bool = False,
) -> Func:
    """Returns the function in which a producer's readers compute its value themselves.

    With ``checks_indices``, a load whose index comes from data stays for the case that the index is
    out of range. The call then fails as it did, and names the temporary.
    """
    store, arithmetic = only_store(producer), IndexArithmetic(producer.func)
    if readers and not follows_from_element(producer.block, store, store.value):
        raise ScheduleError(f'needs "{producer.name}" to write each element once.')

    def value_at(load: Expr) -> Expr:
        if not load.source.same_as(store.buffer):
            return load
        values, _ = invert_access(producer.block, store.indices, load.indices, store.buffer.shape)
        firsts = {axis.var: axis.dom.min for axis in producer.block.iter_vars}
        value = ir.substitute(store.value, firsts | values)
        is_valid = in_range(arithmetic, load) if checks_indices else None
        return value if is_valid is None else tirx.if_then_else(is_valid, value, load)

    func = producer.func
    for reader in readers:
        cursor = find_again(func, reader)
        # An error raised inside TVM's rewriter would lose its type, so each load is tried first.
        for load in ir.collect(cursor.node, ir.Load):
            value_at(load)
        func = cursor.replaced_by(update_regions(ir.rewrite(cursor.node, ir.Load, value_at)))
    return func if keeps_producer else with_temporaries(find_again(func, producer).replaced_by())
