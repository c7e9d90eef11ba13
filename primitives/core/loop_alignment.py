"""Building loops that run a block on exactly the elements that another block writes or reads.

``compute_at``, ``reverse_compute_at`` and fusion need them. Each lists those elements, and inverts
the moved block's access to find the instance that belongs to each element.
"""

from collections.abc import Sequence

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Ranges, narrows, reads_data
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, LoadOrStore, Loop, SBlock, Stmt, Var

from .cursor import Cursor
from .data_expressions import at_first_iteration


def invert_access(
    block: SBlock, indices: Sequence[Expr], element: Sequence[Expr], shape: Sequence[Expr]
) -> tuple[dict[Var, Expr], list[Expr]]:
    """Solve ``indices == element`` for a block's axes, in a buffer of the given shape.

    Returns the values of the axes, and the conditions under which that solution exists. Axes that
    the indices do not use get no value.
    """
    axes = {axis.var: axis for axis in block.iter_vars}
    refusal = f'cannot tell which instance of "{block.name_hint}" accesses an element.'
    if ir.collect(indices, ir.Load):
        raise ScheduleError(refusal)
    ranges = Ranges()
    # An index may have any integer type, but an axis is an int32 or an int64.
    dtypes = ["int64" if ir.dtype_of(at) == "int64" else "int32" for at in element]
    symbols = [tirx.Var(f"c{dim}", dtype) for dim, dtype in enumerate(dtypes)]
    for var, size in zip(symbols, shape, strict=True):
        ranges.analyzer.bind(var, ir.new_axis(var, size).dom)
    forms = [Ranges().linear(index) for index in indices]
    values: dict[Var, Expr] = {}
    if all(form.is_affine for form in forms):
        # Solve the indices with the fewest terms first, and in each the largest strides first.
        for form, at in sorted(zip(forms, symbols, strict=True), key=lambda p: len(p[0].terms)):
            unknown = [var for var in form.terms if var in axes and var not in values]
            varying, fixed = form.split(unknown)
            rest = at - ir.substitute(fixed.expr(), values)
            for var, stride in sorted(varying.terms.items(), key=lambda term: -abs(term[1])):
                values[var] = rest // stride if stride > 0 else -rest // -stride
                rest = rest % stride if stride > 0 else -(-rest % -stride)
    else:
        used = [axis for axis in block.iter_vars if ir.uses(indices, {axis.var})]
        try:
            forward = tirx.IndexMap([axis.var for axis in used], list(indices), None)
            inverse, _ = forward.non_surjective_inverse([axis.dom for axis in used])
        except (RuntimeError, ValueError):
            raise ScheduleError(refusal) from None
        found = ir.substitute(
            inverse.final_indices, dict(zip(inverse.initial_indices, symbols, strict=True))
        )
        values = {axis.var: value for axis, value in zip(used, found, strict=True)}
    conditions = [ir.substitute(i, values) == at for i, at in zip(indices, symbols, strict=True)]
    for var, value in values.items():
        conditions += [axes[var].dom.min <= value, value < axes[var].dom.min + axes[var].dom.extent]
    simplify, actual = ranges.analyzer.simplify, dict(zip(symbols, element, strict=True))
    needed = ir.conjuncts(ir.all_of(simplify(tvm.runtime.convert(c)) for c in conditions))
    return (
        {var: ir.substitute(simplify(value), actual) for var, value in values.items()},
        [ir.substitute(condition, actual) for condition in needed],
    )


def follows_from_element(block: SBlock, access: LoadOrStore, value: ir.Tree) -> bool:
    """Whether all instances of a block that access one element surely agree on a value.

    ``invert_access`` picks any one of them. The proof would not notice the wrong pick, if the value
    uses an axis as a number or in an index that is not affine.
    """
    solved, _ = invert_access(block, access.indices, access.indices, ir.buffer_of(access).shape)
    axes, analyzer = {axis.var: axis for axis in block.iter_vars}, tvm.sym.Analyzer()
    for var, axis in axes.items():
        analyzer.bind(var, axis.dom)
        solved.setdefault(var, axis.dom.min)

    def is_same(expr: Expr) -> bool:
        if not ir.uses(expr, axes):
            return True
        is_index = ir.dtype_of(expr) in INDEX_TYPES and not reads_data(expr)
        if is_index and analyzer.can_prove_equal(expr, ir.substitute(expr, solved)):
            return True
        parts = ir.listed(expr.indices) if isinstance(expr, ir.Load) else ir.operands(expr)
        return bool(parts) and all(map(is_same, parts))

    return all(map(is_same, value if isinstance(value, list) else [value]))


def _domain_conditions(cursor: Cursor, values: dict[Var, Expr]) -> list[Expr]:
    """Returns the conditions that limit a block to a part of its axes' ranges.

    Its predicate and the extents of its loops do that now. New loops over the whole axes need the
    same limits, in terms of ``values``.
    """
    direct = {
        var: values[axis]
        for axis, var in ir.bindings(cursor.node).items()
        if isinstance(var, tirx.Var)
    }
    loops = {loop.loop_var for loop in cursor.loops}
    kept = [
        test
        for test in ir.conjuncts(cursor.node.predicate)
        if ir.variables(test) & loops <= direct.keys()
    ]
    limits = [
        direct[loop.loop_var] < loop.extent
        for loop in cursor.loops
        for axis, value in zip(cursor.block.iter_vars, cursor.node.iter_values, strict=True)
        if value.same_as(loop.loop_var) and not ir.same(axis.dom.extent, loop.extent)
    ]
    return [ir.substitute(condition, direct) for condition in (*kept, *limits)]


def nest_over_axes(cursor: Cursor, known: dict[Var, Expr], conditions: Sequence[Expr]) -> Stmt:
    """Returns a block with some axes bound to known values, in new loops over the other axes."""
    values = dict(known)
    free: list[tuple[Var, Expr]] = []
    for axis in cursor.block.iter_vars:
        if axis.var not in values:
            name = str(axis.var.name).removeprefix("v").lstrip("_")
            var = tirx.Var(name if name.isidentifier() else f"ax{len(free)}", ir.dtype_of(axis.var))
            free.append((var, axis.dom.extent))
            values[axis.var] = var + axis.dom.min
    typed = [ir.cast(values[axis.var], ir.dtype_of(axis.var)) for axis in cursor.block.iter_vars]
    predicate = ir.all_of([*conditions, *_domain_conditions(cursor, values)])
    return ir.grid(free, ir.BlockRealize(typed, predicate, cursor.block))


def distinct(exprs: Sequence[Expr]) -> list[Expr]:
    """Returns the first of each group of structurally equal expressions."""
    return [expr for n, expr in enumerate(exprs) if not any(ir.same(expr, e) for e in exprs[:n])]


def latest_first(loads: list[Expr]) -> list[Expr]:
    """Returns the distinct loads, those with the highest offsets first.

    An instance of a stencil can run as soon as the last element that it reads has been written.
    """
    return sorted(distinct(loads), key=lambda x: [-Ranges().linear(i).offset for i in x.indices])


def in_loop_copies(loops: Sequence[Loop], body: Stmt) -> Stmt:
    """Returns a body inside copies of some loops, with new variables and the same kinds."""
    fresh = {old.loop_var: tirx.Var(old.loop_var.name, ir.dtype_of(old.loop_var)) for old in loops}
    return ir.substitute(ir.nest(loops, body), fresh)


def split_off(body: Stmt, inner: Stmt, loops: Sequence[Loop], refusal: str) -> list[Stmt | None]:
    """Returns the statements of a body before ``inner``, and those after it, in copies of loops.

    This is loop fission. A side with no statements is None. If ``inner`` is not directly in the
    body, the step is refused with the given message.
    """
    parts = ir.statements_of(body)
    position = next((n for n, part in enumerate(parts) if part.same_as(inner)), None)
    if position is None:
        raise ScheduleError(refusal)
    sides = parts[:position], parts[position + 1 :]
    return [in_loop_copies(loops, ir.sequence(side)) if side else None for side in sides]


def in_serial_copies(loops: Sequence[Loop], body: Stmt) -> Stmt:
    """Returns a body inside serial copies of some loops, which have new variables."""
    return in_loop_copies([ir.loop(old.loop_var, old.extent, body) for old in loops], body)


def loops_over_writes(block: Cursor, depth: int) -> tuple[list[Loop], list[Expr], dict[Var, Expr]]:
    """Returns how to visit once each element that a block writes inside its ``depth`` outer loops.

    That is the inner loops that are needed, the conditions within them, and the block's bindings.
    Loops that only reduce are dropped, and their variables are set to 0.
    """
    bindings, inner = ir.bindings(block.node), block.loops[depth:]
    spatial = block.loop_vars_of(ir.SPATIAL) | block.loop_vars_of(ir.OPAQUE)
    dropped = {loop.loop_var: 0 for loop in inner if loop.loop_var not in spatial}
    kept = [loop for loop in inner if loop.loop_var in spatial]
    conditions = ir.conjuncts(block.node.predicate)
    if block.loop_vars_of(ir.REDUCE) & {loop.loop_var for loop in kept}:
        conditions += [ir.substitute(first, bindings) for first in ir.init_conditions(block.block)]
    conditions = ir.conjuncts(at_first_iteration(block, ir.all_of(conditions), set(dropped)))
    return kept, conditions, {var: ir.substitute(value, dropped) for var, value in bindings.items()}


def aligned_nest(leader: Cursor, depth: int, follower: Cursor, access: LoadOrStore) -> Stmt:
    """Returns loops that run a block on the elements that another block writes.

    They cover one iteration of the leader's ``depth`` outer loops. ``access`` is the follower's own
    load or store of those elements.
    """
    buffer = ir.buffer_of(access)
    store = next(s for s in reversed(leader.stores) if s.buffer.same_as(buffer))
    loops, conditions, bindings = loops_over_writes(leader, depth)
    path = next(path for path in ir.walk(leader.node) if path[-1].same_as(store))
    element = list(store.indices)
    for nested in reversed([stmt for stmt in path[1:] if isinstance(stmt, ir.BlockRealize)]):
        element = list(ir.substitute(element, ir.bindings(nested)))
    element = [ir.substitute(index, bindings) for index in element]
    if not ir.variables(element).isdisjoint(leader.inner_loop_vars):
        raise ScheduleError(f'needs "{leader.name}" to write one element at a time.')
    values, solvable = invert_access(follower.block, access.indices, element, buffer.shape)
    return in_serial_copies(loops, nest_over_axes(follower, values, [*conditions, *solvable]))


def bounds_checks(element: Sequence[Expr], shape: Sequence[Expr], ranges: Ranges) -> list[Expr]:
    """Returns the conditions for an element to lie in a shape, except those that always hold."""
    # TVM's analyzer subtracts the sides, which it refuses to do below zero in an unsigned type.
    signed = (at if ir.dtype_of(at) in INDEX_TYPES else ir.cast(at, "int64") for at in element)
    tests = (test for at, n in zip(signed, shape, strict=True) for test in (at >= 0, at < n))
    return [test for test in tests if not ranges.analyzer.can_prove(test)]


def producer_nest(producer: Cursor, readers: Sequence[Cursor], loop: Cursor) -> Stmt:
    """Returns loops that run a producer on the region that one iteration of a loop reads."""
    store = producer.stores[-1]
    ranges, inner, reads = Ranges(loop.all_loops), set(), []
    ranges.enter(loop.node)
    if store.buffer.scope().startswith("shared"):
        # The threads of a workgroup share the buffer, so the region spans the loops bound to them.
        around, threads = (*loop.all_loops, loop.node), ("threadIdx", "vthread")
        inner |= {outer.loop_var for outer in around if ir.thread_axis(outer).startswith(threads)}
    for reader in readers:
        bindings: dict[Var, Expr] = {}
        path = reader.path[len(loop.path) :]
        for stmt in path:
            if isinstance(stmt, ir.BlockRealize):
                bindings.update(ir.substitute(ir.bindings(stmt), bindings))
        for inner_loop in (*ir.loops_on(path), *ir.collect(reader.node, tirx.For)):
            ranges.enter(inner_loop)
            inner.add(inner_loop.loop_var)
        reads += [ir.substitute(load.indices, bindings) for load in reader.loads(store.buffer)]
    region: list[tuple[Var, Expr]] = []
    element, conditions = [], []
    for dim, size in enumerate(store.buffer.shape):
        window = ranges.window([indices[dim] for indices in reads], inner)
        is_whole = window is None or not narrows(window[1], size)
        whole = ir.cast(0, "int32"), size
        start, extent = whole if window is None or is_whole else (window[0].expr(), window[1])
        if ir.constant_int(extent) == 1:
            element.append(start)
        else:
            region.append((tirx.Var(f"ax{len(region)}", "int32"), extent))
            ranges.bind(*region[-1])
            element.append(start + region[-1][0])
        conditions += [] if is_whole else bounds_checks(element[-1:], [size], ranges)
    values, solvable = invert_access(producer.block, store.indices, element, store.buffer.shape)
    return ir.grid(region, nest_over_axes(producer, values, [*conditions, *solvable]))


def block_for_store(
    cursor: Cursor, name: str, store: Stmt, inner: Sequence[Loop], conditions: Sequence[Expr] = ()
) -> tuple[list[Loop], Stmt]:
    """Returns a new block that runs a store written in terms of another block's axes.

    It has the axes that the store uses, bound as in the other block. Those of the ``inner`` loops
    that these bindings use are returned before it.
    """
    used = [axis for axis in cursor.block.iter_vars if ir.uses(store, {axis.var})]
    axes = [tirx.IterVar(axis.dom, axis.var, ir.SPATIAL) for axis in used]
    values = [ir.bindings(cursor.node)[axis.var] for axis in axes]
    kept = [loop for loop in inner if ir.uses(values, {loop.loop_var})]
    dropped = {loop.loop_var for loop in inner} - {loop.loop_var for loop in kept}
    tests = [test for test in ir.conjuncts(cursor.node.predicate) if not ir.uses(test, dropped)]
    return kept, ir.with_fresh_variables(
        ir.new_block(name, axes, values, store, [*tests, *conditions])
    )
