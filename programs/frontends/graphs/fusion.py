"""Drops what no result needs, merges chains of elementwise operators, and orders what is left.

A schedule could do the merging, but a model has hundreds of such steps, and each would be proved.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import tvm_ffi
from tvm import tirx

from ... import ir
from ...ir import Buffer, Expr
from .dimensions import is_equal
from .indexing import without_divisions
from .statements import Computation, GraphStatement

_MAX_MERGED_NODES = 300


def _needed(
    statements: Sequence[GraphStatement], results: Collection[Buffer]
) -> list[GraphStatement]:
    needed, kept = set(results), []
    for statement in reversed(statements):
        if not needed.isdisjoint(statement.written):
            kept.append(statement)
            needed.update(load.source for load in statement.loads)
    return kept[::-1]


def known_buffers(statements: Sequence[GraphStatement], constants: set[Buffer]) -> set[Buffer]:
    """Returns the constants, and the buffers that follow from them alone."""
    known = set(constants)
    for statement in statements:
        is_known = all(load.source in known for load in statement.loads)
        if is_known and isinstance(statement, Computation):
            is_known = isinstance(statement.iterations, int)
        (known.update if is_known else known.difference_update)(statement.written)
    return known


def _count_nodes(value: Expr) -> int:
    return len(ir.collect(value, (ir.Load, ir.Call, tirx.Add, tirx.Sub, tirx.Mul, tirx.Div)))


def _uses(value: Expr, buffer: Buffer) -> int:
    """Counts a node as often as it occurs, which TVM's traversals do not."""
    if type(value) is ir.Load and value.source.same_as(buffer):
        return 1
    return sum(_uses(operand, buffer) for operand in ir.operands(value))


def _merged(producer: Computation, reader: Computation) -> Computation | None:
    """Returns the reader with the producer inlined, if that computes no element twice."""
    first, *others = (load for load in reader.loads if load.source.same_as(producer.buffer))
    axes = [*reader.spatial, *reader.reducing]
    if (
        not is_equal(producer.iterations, reader.iterations)
        or not all(ir.same(first.indices, other.indices) for other in others)
        or not ir.variables(first.indices) >= {var for var, _ in axes}
        or _count_nodes(producer.value) * _uses(reader.value, producer.buffer)
        + _count_nodes(reader.value)
        > _MAX_MERGED_NODES
    ):
        return None
    values = dict(zip(producer.indices, first.indices, strict=True))
    value, _ = without_divisions(ir.substitute(producer.value, values), axes)
    return reader.with_loads(lambda load: value if load.source.same_as(producer.buffer) else load)


def _with_chains_merged(
    statements: Sequence[GraphStatement], kept: set[Buffer], known: set[Buffer]
) -> list[GraphStatement]:
    """Goes from last to first, so that the branches of a formula meet before their source."""
    current, readers = dict(enumerate(statements)), defaultdict[Buffer, set[int]](set)
    for n, statement in reversed(list(enumerate(statements))):
        is_elementwise = isinstance(statement, Computation) and not statement.reducing
        if is_elementwise and statement.written[0] not in kept:
            assert isinstance(statement, Computation)
            last, *others = readers[statement.buffer]
            reader = current[last]
            # Work on constants stays apart, so that it is done once.
            if (
                not others
                and isinstance(reader, Computation)
                and (statement.buffer in known) == (reader.buffer in known)
                and (merged := _merged(statement, reader))
            ):
                del current[n]
                current[n := last] = merged
        for load in statement.loads:
            readers[load.source].add(n)
    return list(current.values())


def _without_repeats(
    statements: Sequence[GraphStatement], kept: set[Buffer]
) -> list[GraphStatement]:
    """Computes equal tensors once, as the mask that every layer of attention makes."""
    firsts, substitutes = dict[tvm_ffi.StructuralKey, Buffer](), dict[Buffer, Buffer]()
    numbered, found = defaultdict[int, ir.Var](lambda: tirx.Var("axis", "int32")), []

    def from_first(load: Expr) -> Expr:
        source = substitutes.get(load.source)
        return load if source is None else tirx.BufferLoad(source, load.indices)

    for statement in (statement.with_loads(from_first) for statement in statements):
        if isinstance(statement, Computation) and statement.buffer not in kept:
            axes = [*statement.spatial, *statement.reducing]
            value = ir.substitute(
                statement.value, {v: numbered[n] for n, (v, _) in enumerate(axes)}
            )
            form = [
                value,
                [n for _, n in axes],
                len(statement.spatial),
                statement.operator.__name__,
            ]
            first = firsts.setdefault(tvm_ffi.StructuralKey(tvm_ffi.Array(form)), statement.buffer)
            if not first.same_as(statement.buffer):
                substitutes[statement.buffer] = first
                continue
        found.append(statement)
    return found


def _with_epilogues_first(statements: Sequence[GraphStatement]) -> list[GraphStatement]:
    """Moves each elementwise statement up behind its last producer, to join that one's group."""
    ready, places = dict[Buffer, int](), []
    for n, statement in enumerate(statements):
        is_elementwise = isinstance(statement, Computation) and not statement.reducing
        sources = [ready[load.source] for load in statement.loads if load.source in ready]
        places.append(max(sources, default=-1) if is_elementwise else n)
        ready |= dict.fromkeys(statement.written, places[-1])
    return [statements[n] for n in sorted(range(len(places)), key=places.__getitem__)]


def fused(
    statements: Sequence[GraphStatement],
    results: set[Buffer],
    pinned: set[Buffer],
    constants: set[Buffer],
) -> list[GraphStatement]:
    needed = _needed(statements, results)
    merged = _with_chains_merged(needed, results | pinned, known_buffers(needed, constants))
    return _with_epilogues_first(_without_repeats(merged, results | pinned))
