"""Chooses the order of each temporary's axes, for the whole graph at once.

A product with constant weights wants its features last: its vectors then run along the packed
weights, and the next product finds its terms side by side. That order spreads to every buffer that
shares the axis, so a network of convolutions is channels-last from its first layer to its last.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tvm import tirx

from ... import ir
from ...ir import Buffer, Expr, Var
from ..views import BufferView
from .fusion import known_buffers
from .indexing import Axis
from .statements import Computation, GraphStatement

_Dimension: TypeAlias = tuple[Buffer, int]


def _feature_dimension(computation: Computation, known: set[Buffer]) -> int | None:
    """Returns the last dimension of a product's result along which its weights vary."""
    weights = [load for load in computation.loads if load.source in known]
    if not computation.reducing or type(computation.value) is not tirx.Mul:
        return None
    used = ir.variables(weights) if len(weights) < len(computation.loads) else set()
    return max((n for n, at in enumerate(computation.indices) if ir.uses(at, used)), default=None)


def _feature_dimensions(computations: Sequence[Computation], known: set[Buffer]) -> set[_Dimension]:
    """Returns those of the products, and all that some statement indexes by the same axis."""
    neighbours, pending = defaultdict[_Dimension, list[_Dimension]](list), []
    for computation in computations:
        accesses = [(load.source, load.indices) for load in computation.loads]
        by_axis, spatial = defaultdict[Var, list[_Dimension]](list), dict(computation.spatial)
        for buffer, indices in [(computation.buffer, computation.indices), *accesses]:
            for n, index in enumerate(() if buffer in known else indices):
                if len(used := ir.variables(index)) == 1 and used <= spatial.keys():
                    by_axis[used.pop()].append((buffer, n))
        for dimensions in by_axis.values():
            for dimension in dimensions:
                neighbours[dimension] += dimensions
        if (feature := _feature_dimension(computation, known)) is not None:
            pending.append((computation.buffer, feature))
    found = set[_Dimension]()
    while pending:
        if (dimension := pending.pop()) not in found:
            found.add(dimension)
            pending += neighbours[dimension]
    return found


def _in_order_of(axes: Sequence[Axis], indices: Sequence[Expr]) -> list[Axis]:
    """Sorts axes by the first index that uses each, so that loops follow the memory."""

    def place(axis: Axis) -> int:
        return next((n for n, index in enumerate(indices) if ir.uses(index, {axis[0]})), -1)

    return sorted(axes, key=place)


def _redirected(
    statements: Sequence[GraphStatement], views: Mapping[Buffer, BufferView]
) -> list[GraphStatement]:
    def load_from(load: Expr) -> Expr:
        view = views.get(load.source)
        return (
            load if view is None else tirx.BufferLoad(view.target, view.reindex(list(load.indices)))
        )

    def moved(statement: GraphStatement) -> GraphStatement:
        statement = statement.with_loads(load_from)
        if not isinstance(statement, Computation) or statement.buffer not in views:
            return statement
        store = load_from(tirx.BufferLoad(statement.buffer, statement.indices))
        return replace(statement, buffer=store.source, indices=list(store.indices))

    return list(map(moved, statements))


def _with_loops_in_order(statement: GraphStatement, known: set[Buffer]) -> GraphStatement:
    if not isinstance(statement, Computation):
        return statement
    varying = [index for x in statement.loads if x.source not in known for index in x.indices]
    spatial = _in_order_of(statement.spatial, statement.indices)
    return replace(statement, spatial=spatial, reducing=_in_order_of(statement.reducing, varying))


def _features_last(buffer: Buffer, feature: int) -> BufferView:
    def reindex(indices: list[Expr]) -> list[Expr]:
        return [*indices[:feature], *indices[feature + 1 :], indices[feature]]

    shape = reindex(list(buffer.shape))
    return BufferView(ir.new_buffer(str(buffer.name), shape, ir.dtype_of(buffer)), reindex)


def _in_place_of_copy(copy: Computation, free: set[Buffer]) -> BufferView | None:
    """Returns how a temporary can live in the output that is only a copy of it."""
    load, axes = copy.value, [var for var, _ in copy.spatial]
    if type(load) is not ir.Load or load.source not in free or copy.reducing:
        return None
    extents = [ir.cast(extent, "int32") for _, extent in copy.spatial]
    is_plain = all(isinstance(index, tirx.Var | tirx.IntImm) for index in copy.indices)
    if not (is_plain and ir.same([load.indices, load.source.shape], [axes, extents])):
        return None
    return BufferView(
        copy.buffer, lambda at: ir.substitute(copy.indices, dict(zip(axes, at, strict=True)))
    )


def with_layouts(
    statements: Sequence[GraphStatement],
    results: set[Buffer],
    pinned: set[Buffer],
    constants: set[Buffer],
) -> list[GraphStatement]:
    known = known_buffers(statements, constants)
    computations = [statement for statement in statements if isinstance(statement, Computation)]
    features, views = _feature_dimensions(computations, known), {}
    for buffer in {computation.buffer for computation in computations} - results - pinned - known:
        own = [n for n in range(len(buffer.shape)) if (buffer, n) in features]
        # With two such axes, as after a product along either, neither has the better claim.
        views[buffer] = _features_last(buffer, own[0]) if len(own) == 1 else BufferView(buffer)
    statements = [_with_loops_in_order(s, known) for s in _redirected(statements, views)]
    free, kept, views = {view.target for view in views.values()}, [], {}
    for statement in statements:
        is_output = isinstance(statement, Computation) and statement.buffer in results
        if is_output and (view := _in_place_of_copy(statement, free - views.keys())):  # type: ignore[arg-type]
            views[statement.loads[0].source] = view
        else:
            kept.append(statement)
    return _redirected(kept, views)
