"""Building the loops that run one block in step with another, cell by cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr, Loop, Stmt, Var

from .cursor import Cursor


@dataclass(frozen=True)
class Solution:
    """The point of a block that touches a given cell, if the conditions hold."""

    values: dict[Var, Expr]
    conditions: list[Expr]


def solve(
    block: Any, indices: Sequence[Expr], cell: Sequence[Expr], shape: Sequence[Expr]
) -> Solution:
    """Invert an access. Axes that it does not use get no value."""
    axes = {axis.var: axis for axis in block.iter_vars}
    ranges = Ranges()
    stand_ins = [tirx.Var(f"c{dim}", ir.dtype_of(at)) for dim, at in enumerate(cell)]
    for var, size in zip(stand_ins, shape, strict=True):
        ranges.analyzer.bind(
            var,
            tvm.ir.Range.from_min_extent(
                ir.cast(0, ir.dtype_of(var)), ir.cast(size, ir.dtype_of(var))
            ),
        )
    forms = [Ranges().linear(index) for index in indices]
    values: dict[Var, Expr] = {}
    if all(form.is_affine for form in forms):
        for form, at in sorted(zip(forms, stand_ins, strict=True), key=lambda p: len(p[0].terms)):
            unknown = [var for var in form.terms if var in axes and var not in values]
            moving, fixed = form.split(unknown)
            rest = at - ir.substitute(fixed.expr(), values)
            for var, step in sorted(moving.terms.items(), key=lambda term: -abs(term[1])):
                values[var], rest = (
                    (rest // step, rest % step) if step > 0 else (-rest // -step, -(-rest % -step))
                )
    else:
        used = [axis for axis in block.iter_vars if ir.uses(indices, {axis.var})]
        try:
            forward = tirx.IndexMap([axis.var for axis in used], list(indices), None)
            inverse, _ = forward.non_surjective_inverse([axis.dom for axis in used])
        except Exception:
            raise ScheduleError(
                f'cannot tell which point of "{block.name_hint}" touches a cell.'
            ) from None
        found = ir.substitute(
            inverse.final_indices, dict(zip(inverse.initial_indices, stand_ins, strict=True))
        )
        values = {axis.var: value for axis, value in zip(used, found, strict=True)}
    conditions = [ir.substitute(i, values) == at for i, at in zip(indices, stand_ins, strict=True)]
    for var, value in values.items():
        conditions += [axes[var].dom.min <= value, value < axes[var].dom.min + axes[var].dom.extent]
    simplify, actual = ranges.analyzer.simplify, dict(zip(stand_ins, cell, strict=True))
    needed = ir.conjuncts(ir.all_of(simplify(tvm.runtime.convert(c)) for c in conditions))
    return Solution(
        {var: ir.substitute(simplify(value), actual) for var, value in values.items()},
        [ir.substitute(condition, actual) for condition in needed],
    )


def _own_conditions(site: Cursor, values: dict[Var, Expr]) -> list[Expr]:
    """What limits a block to part of its axes, for when it gets new loops over all of them."""
    direct = {
        v: values[axis] for axis, v in ir.bindings(site.node).items() if isinstance(v, tirx.Var)
    }
    loops = {loop.loop_var for loop in site.loops}
    kept = [
        c for c in ir.conjuncts(site.node.predicate) if ir.variables(c) & loops <= direct.keys()
    ]
    limits = [
        direct[loop.loop_var] < loop.extent
        for loop in site.loops
        for axis, value in zip(site.block.iter_vars, site.node.iter_values, strict=True)
        if value.same_as(loop.loop_var) and not ir.same(axis.dom.extent, loop.extent)
    ]
    return [ir.substitute(condition, direct) for condition in (*kept, *limits)]


def over_axes(site: Cursor, known: dict[Var, Expr], conditions: Sequence[Expr]) -> Stmt:
    """A block with some of its axes bound, in new loops over the others."""
    values = dict(known)
    free: list[tuple[Var, Expr]] = []
    for axis in site.block.iter_vars:
        if axis.var not in values:
            name = str(axis.var.name).removeprefix("v").lstrip("_")
            var = tirx.Var(name if name.isidentifier() else f"ax{len(free)}", ir.dtype_of(axis.var))
            free.append((var, axis.dom.extent))
            values[axis.var] = var + axis.dom.min
    typed = [ir.cast(values[axis.var], ir.dtype_of(axis.var)) for axis in site.block.iter_vars]
    predicate = ir.all_of([*conditions, *_own_conditions(site, values)])
    return ir.grid(free, ir.BlockRealize(typed, predicate, site.block))


def latest_first(loads: list[ir.Expr]) -> list[ir.Expr]:
    """Distinct loads, those furthest ahead first: a stencil's point is ready with its last cell."""
    distinct: list[ir.Expr] = []
    for load in loads:
        if not any(ir.same(load, other) for other in distinct):
            distinct.append(load)
    return sorted(distinct, key=lambda x: [-Ranges().linear(index).offset for index in x.indices])


def copies_of(loops: Sequence[Loop], body: Stmt, suffix: str = "") -> Stmt:
    """A body in plain copies of some loops, with new variables."""
    fresh = {o.loop_var: tirx.Var(o.loop_var.name + suffix, ir.dtype_of(o.loop_var)) for o in loops}
    return ir.substitute(ir.grid([(o.loop_var, o.extent) for o in loops], body), fresh)


def cells_once(leader: Cursor, depth: int) -> tuple[list[Loop], list[Expr], dict[Var, Expr]]:
    """How to visit once each cell that a block writes inside the first loops around it.

    Gives the inner loops that are needed, the conditions within them, and the block's bindings.
    """
    bindings, inner = ir.bindings(leader.node), leader.loops[depth:]
    spatial = leader.loops_feeding(ir.SPATIAL) | leader.loops_feeding(ir.OPAQUE)
    dropped = {loop.loop_var: 0 for loop in inner if loop.loop_var not in spatial}
    kept = [loop for loop in inner if loop.loop_var in spatial]
    conditions = ir.conjuncts(leader.node.predicate)
    if leader.loops_feeding(ir.REDUCE) & {loop.loop_var for loop in kept}:
        conditions += [ir.substitute(first, bindings) for first in ir.init_conditions(leader.block)]
    analyzer = Ranges(leader.all_loops).analyzer
    conditions = [
        analyzer.simplify(ir.substitute(c, dropped)) if ir.uses(c, dropped) else c
        for c in conditions
    ]
    return kept, conditions, {var: ir.substitute(value, dropped) for var, value in bindings.items()}


def in_step_with(leader: Cursor, depth: int, follower: Cursor, access: Any) -> Stmt:
    """Loops that run the follower on the cells that the leader writes inside its first loops.

    The access is the follower's own load or store of those cells.
    """
    buffer = ir.buffer_of(access)
    store = next(s for s in reversed(leader.stores) if s.buffer.same_as(buffer))
    loops, conditions, bindings = cells_once(leader, depth)
    path, cell = next(p for p in ir.walk(leader.node) if p[-1].same_as(store)), list(store.indices)
    for nested in reversed([stmt for stmt in path[1:] if isinstance(stmt, ir.BlockRealize)]):
        cell = list(ir.substitute(cell, ir.bindings(nested)))
    cell = [ir.substitute(index, bindings) for index in cell]
    if not ir.variables(cell).isdisjoint(o.loop_var for o in ir.collect(leader.node, tirx.For)):
        raise ScheduleError(f'needs "{leader.name}" to write one cell at a time.')
    solution = solve(follower.block, access.indices, cell, buffer.shape)
    return copies_of(
        loops, over_axes(follower, solution.values, [*conditions, *solution.conditions])
    )


def inside(cell: Sequence[Expr], shape: Sequence[Expr], ranges: Ranges) -> list[Expr]:
    """The conditions for a cell to lie in a shape, but for those that always hold."""
    tests = (test for at, size in zip(cell, shape, strict=True) for test in (at >= 0, at < size))
    return [test for test in tests if not ranges.analyzer.can_prove(test)]


def covering(producer: Cursor, readers: Sequence[Cursor], loop: Cursor) -> Stmt:
    """Loops that run a producer on the box of cells that its readers need in one iteration."""
    store = producer.stores[-1]
    ranges, inner, reads = Ranges(loop.all_loops), set(), []
    ranges.enter(loop.node)
    if store.buffer.scope().startswith("shared"):
        # One copy serves all the threads of a workgroup.
        around = (*loop.all_loops, loop.node)
        inner |= {
            o.loop_var for o in around if ir.thread_axis(o).startswith(("threadIdx", "vthread"))
        }
    for reader in readers:
        bindings: dict[Var, Expr] = {}
        for stmt in reader.path[len(loop.path) :]:
            if isinstance(stmt, ir.BlockRealize):
                bindings.update(ir.substitute(ir.bindings(stmt), bindings))
        for own in (
            *ir.loops_on(reader.path[len(loop.path) :]),
            *ir.collect(reader.node, tirx.For),
        ):
            ranges.enter(own)
            inner.add(own.loop_var)
        loads = [a for a in ir.accesses(reader.node, store.buffer) if isinstance(a, ir.Load)]
        reads += [ir.substitute(load.indices, bindings) for load in loads]
    box: list[tuple[Var, Expr]] = []
    cell, conditions = [], []
    for dim, size in enumerate(store.buffer.shape):
        window = ranges.window([indices[dim] for indices in reads], inner)
        is_whole = window is None or window[1] >= (ir.constant_int(size) or 2**30)
        start, extent = (
            (ir.cast(0, "int32"), size)
            if window is None or is_whole
            else (window[0].expr(), window[1])
        )
        if ir.constant_int(extent) == 1:
            cell.append(start)
        else:
            box.append((tirx.Var(f"ax{len(box)}", "int32"), extent))
            ranges.bind(*box[-1])
            cell.append(start + box[-1][0])
        conditions += [] if is_whole else inside(cell[-1:], [size], ranges)
    solution = solve(producer.block, store.indices, cell, store.buffer.shape)
    return ir.grid(box, over_axes(producer, solution.values, [*conditions, *solution.conditions]))


def storing_block(
    site: Cursor, name: str, store: Stmt, inner: Sequence[Loop], conditions: Sequence[Expr] = ()
) -> tuple[list[Loop], Stmt]:
    """A block that runs a store for a site's points, and which inner loops it needs."""
    used = [axis for axis in site.block.iter_vars if ir.uses(store, {axis.var})]
    axes = [tirx.IterVar(axis.dom, axis.var, ir.SPATIAL) for axis in used]
    values = [ir.bindings(site.node)[axis.var] for axis in axes]
    kept = [loop for loop in inner if ir.uses(values, {loop.loop_var})]
    dropped = {loop.loop_var for loop in inner} - {loop.loop_var for loop in kept}
    own = [c for c in ir.conjuncts(site.node.predicate) if not ir.uses(c, dropped)]
    return kept, ir.with_fresh_variables(
        ir.new_block(name, axes, values, store, [*own, *conditions])
    )
