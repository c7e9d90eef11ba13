"""Reading a program as stages: nests whose axes a target's rules may tile in any way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from tilewright.cost_model.loop_nest import Operand, Work
from tilewright.primitives.core.cursor import Cursor, blocks_of, leaf_blocks, root_of
from tilewright.primitives.fusion import EPILOGUE_OF
from tilewright.primitives.schedule import Schedule, function_of
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Expr
from tilewright.programs.program import count_operations
from tilewright.targets.cpu.passes.dot_products import narrow_factors
from tilewright.targets.cpu.passes.math_functions import INSTRUCTIONS

_GUARD = 6
"""The instructions of a test around a load, as in padding."""
_SINGLE_INSTRUCTIONS = frozenset(
    """
    if_then_else fabs floor ceil trunc nearbyint round sqrt rsqrt fma reinterpret isnan
    """.split()
)


@dataclass(frozen=True)
class Stage:
    """A block alone in a perfect nest, but for a fused epilogue. Independent loops come first."""

    block: str
    extents: tuple[int, ...]
    independent: int
    commutes: bool
    """Whether its other loops are those of a reduction, whose terms may come in any order."""
    operands: tuple[Operand, ...]
    sources: tuple[str, ...]
    """The name of each operand's buffer."""
    dtypes: tuple[str, ...]
    is_integer_dot: bool
    """Whether it sums, in int32, products of two narrow integers."""
    packable: tuple[int | None, ...]
    """For each operand, its index among the block's reads, if it can be packed."""
    work: Work
    epilogue: str | None
    epilogue_work: Work


def attempt(sch: Schedule, steps: Callable[[Schedule], Any]) -> Schedule | None:
    """A copy of a schedule after some steps, or None if one is refused."""
    trial = sch.copy()
    try:
        steps(trial)
    except ScheduleError:
        return None
    return trial


def nests_of(sch: Schedule) -> list[Cursor]:
    root = root_of(function_of(sch))
    tops = [site.outermost_below(root) for site in leaf_blocks(root.func)]
    return [top for n, top in enumerate(tops) if not n or not top.node.same_as(tops[n - 1].node)]


def members_of(nest: Cursor) -> list[Cursor]:
    return [site for site in nest.inside() if isinstance(site.node, ir.BlockRealize)]


def _is_plain(site: Cursor) -> bool:
    """Whether a block is all there is in its loops, one for each of its axes."""
    loops, between = site.loops, site.path[1:-1]
    variables = [loop.loop_var for loop in loops]
    return (
        sum(not isinstance(stmt, tirx.For) for stmt in between)
        == isinstance(site.path[1], tirx.SeqStmt)
        and not blocks_of(site)
        and all(
            o.kind == ir.SERIAL and not o.annotations and ir.constant_int(o.extent) for o in loops
        )
        and all(isinstance(v, tirx.Var | tirx.IntImm) for v in site.node.iter_values)
        and ir.variables(site.node.iter_values) == set(variables)
    )


def separated(sch: Schedule) -> Schedule:
    """Give each block plain loops of its own, in every nest where that is legal."""
    for nest in nests_of(sch):
        members = members_of(nest)
        if len(members) > 1 or not _is_plain(members[0]):
            sch = attempt(sch, partial(_compute_all_at_root, members)) or sch
    return sch


def _compute_all_at_root(sites: list[Cursor], sch: Schedule) -> None:
    for site in sites:
        sch.compute_root(site.name)


def plain_blocks(sch: Schedule) -> list[Cursor]:
    alone = (members_of(nest) for nest in nests_of(sch))
    return [members[0] for members in alone if len(members) == 1 and _is_plain(members[0])]


def spatial_axes_first(sch: Schedule, site: Cursor) -> tuple[Schedule, int]:
    """Move outwards the loops whose iterations share no written cell, and count them."""
    store = site.block.body
    if isinstance(store, tirx.BufferStore) and _owns_its_cells(site):
        indexed = ir.variables(ir.substitute(store.indices, ir.bindings(site.node)))
        free = [n for n, loop in enumerate(site.loops) if loop.loop_var in indexed]
    else:
        free = [
            n for n in range(len(site.loops)) if attempt(sch, _outermost_in_parallel(site.name, n))
        ]
    order = [*free, *(n for n in range(len(site.loops)) if n not in free)]
    if order == sorted(order):
        return sch, len(free)
    moved = attempt(sch, lambda s: s.reorder(*np.take(np.array(s.get_loops(site.name)), order)))
    return (sch, 0) if moved is None else (moved, len(free))


def _owns_its_cells(site: Cursor) -> bool:
    store = site.block.body
    return all(isinstance(index, tirx.Var | tirx.IntImm) for index in store.indices) and all(
        ir.same(access.indices, store.indices) and ir.buffer_of(access).same_as(store.buffer)
        for access in (*ir.accesses(site.node, store.buffer), *site.stores)
    )


def _outermost_in_parallel(block: str, position: int) -> Callable[[Schedule], None]:
    def steps(sch: Schedule) -> None:
        loops = sch.get_loops(block)
        sch.reorder(loops[position], *loops[:position])
        sch.parallel(loops[position])

    return steps


def work_of(site: Cursor) -> Work:
    values = [store.value for store in ir.collect(site.block.body, tirx.BufferStore)]
    calls = [c for c in ir.collect(values, ir.Call) if ir.call_name(c) not in _SINGLE_INSTRUCTIONS]
    fused = sum(
        ir.is_float(ir.dtype_of(add)) and any(isinstance(x, tirx.Mul) for x in (add.a, add.b))
        for add in ir.collect(values, tirx.Add)
    )
    slow = [e for e in ir.collect(values, (tirx.Div, tirx.Cast)) if ir.collect(e, ir.Load)]
    operations = (
        sum(map(count_operations, values))
        - fused
        + sum(6 if isinstance(e, tirx.Div) else 0.25 for e in slow)
    )
    operations += _GUARD * sum(
        ir.call_name(c) == "if_then_else" for c in ir.collect(values, ir.Call)
    )
    has_branches = bool(ir.collect(site.block.body, (tirx.IfThenElse, tirx.For, tirx.While)))
    expanded = [INSTRUCTIONS.get(ir.call_name(call) or "", 0) for call in calls]
    return Work(max(operations, 1), len(calls), has_branches, expanded.count(0), sum(expanded))


def _operand(access: Expr, site: Cursor, is_written: bool) -> Operand:
    buffer, ranges = ir.buffer_of(access), Ranges()
    variables = [loop.loop_var for loop in site.loops]
    steps = np.zeros((len(buffer.shape), len(variables)), np.int64)
    for dim, index in enumerate(ir.substitute(access.indices, ir.bindings(site.node))):
        form = ranges.linear(index)
        for axis, var in enumerate(variables):
            moving = form.split({var})[0]
            # An index that is not affine is taken to jump about.
            steps[dim, axis] = moving.terms.get(var, 0) if moving.is_affine else 2
    return Operand(
        tuple(map(int, buffer.shape)), numpy_type(ir.dtype_of(buffer)).itemsize, steps, is_written
    )


def stage_of(site: Cursor, independent: int, epilogue: Cursor | None) -> Stage:
    body, written = site.block.body, set(site.written)
    stores = ir.collect(body, tirx.BufferStore)
    loads: list[Expr] = []
    for load in ir.collect(body, ir.Load):
        if load.source not in written and not any(ir.same(load, other) for other in loads):
            loads.append(load)
    is_update = isinstance(body, tirx.BufferStore) and as_update(body) is not None
    is_straight = isinstance(body, tirx.BufferStore) and not any(
        map(ir.select_operands, ir.collect(body, (ir.Call, tirx.Select)))
    )
    operands = [
        *(_operand(load, site, False) for load in loads),
        *(_operand(s, site, True) for s in stores),
    ]
    reads = [region.source for region in site.block.reads]
    packable: list[int | None] = [None] * len(operands)
    for n, load in enumerate(loads):
        is_reused = any(
            e > 1 and not used
            for e, used in zip((int(o.extent) for o in site.loops), operands[n].uses, strict=True)
        )
        is_simple = len(ir.accesses(site.node, load.source)) == 1 and not ir.collect(
            load.indices, ir.Load
        )
        if is_straight and is_simple and is_reused and operands[n].steps[:, independent:].any():
            packable[n] = next(k for k, buffer in enumerate(reads) if buffer.same_as(load.source))
    return Stage(
        block=site.name,
        extents=tuple(int(loop.extent) for loop in site.loops),
        independent=independent,
        commutes=is_update and bool(site.axes(ir.REDUCE)) and _owns_its_cells(site),
        operands=tuple(operands),
        sources=tuple(str(ir.buffer_of(access).name) for access in (*loads, *stores)),
        dtypes=tuple(ir.dtype_of(ir.buffer_of(access)) for access in (*loads, *stores)),
        is_integer_dot=len(loads) == 2 and narrow_factors(body) is not None,
        packable=tuple(packable),
        work=work_of(site),
        epilogue=None if epilogue is None else epilogue.name,
        epilogue_work=Work() if epilogue is None else work_of(epilogue),
    )


def is_epilogue(site: Cursor) -> bool:
    return EPILOGUE_OF in site.block.annotations
