"""Reads a program as stages: perfect loop nests that a target's rules can tile freely.

Nothing here depends on the target.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Concatenate, ParamSpec

import numpy as np
from tvm import tirx

from tilewright.cost_model.loop_nest import LoopNest, Operand, Work
from tilewright.primitives.core.arguments import first_read_index
from tilewright.primitives.core.cursor import Cursor, blocks_inside, leaf_blocks, root_block
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import LoadOrStore, Stmt
from tilewright.programs.program import count_operations
from tilewright.targets.cpu.passes.math_functions import SINGLE_INSTRUCTIONS

_Args = ParamSpec("_Args")

_GUARD_INSTRUCTIONS = 6
"""The cost of a condition around a load, as in padding."""


@dataclass(frozen=True, kw_only=True)
class Stage(LoopNest):
    """A block that is alone in a perfect nest, apart from a fused epilogue."""

    block: str
    body: Stmt
    commutes: bool
    """Whether it is a true reduction, whose terms may be combined in any order."""
    buffers: tuple[str, ...]
    """The name of each operand's buffer."""
    dtypes: tuple[str, ...]
    packable: dict[int, int]
    """For each operand that is worth packing, its index among the block's reads."""
    epilogue: str | None
    """The name of the fused epilogue's block."""


def try_steps(
    sch: Schedule,
    apply: Callable[Concatenate[Schedule, _Args], object],
    *args: _Args.args,
    **kwargs: _Args.kwargs,
) -> Schedule | None:
    """Returns a copy of a schedule after ``apply(copy, ...)``, or None if a step is refused."""
    copy = sch.copy()
    try:
        apply(copy, *args, **kwargs)
    except ScheduleError:
        return None
    return copy


def fuse_all(sch: Schedule, loops: Sequence[Loop]) -> Loop:
    """Fuses one or more loops. A single loop is returned as it is, and adds no step."""
    return sch.fuse(*loops) if len(loops) > 1 else loops[0]


def nests_of(sch: Schedule) -> list[list[Cursor]]:
    """Returns the blocks in each top-level loop nest, in program order."""
    root = root_block(scheduled_func(sch))
    tops = [cursor.outermost_below(root) for cursor in leaf_blocks(root.func)]
    return [
        [cursor for cursor in top.inside() if isinstance(cursor.node, ir.BlockRealize)]
        for n, top in enumerate(tops)
        if n == 0 or not top.node.same_as(tops[n - 1].node)
    ]


def _is_perfect(nest: list[Cursor]) -> bool:
    """Whether a nest is one block in serial loops of constant extent, one for each of its axes."""
    path, loops, bindings = nest[0].path, nest[0].loops, nest[0].node.iter_values
    # Only loops may lie between the root and the block, apart from the root's list of nests.
    others = sum(not isinstance(stmt, tirx.For) for stmt in path[1:-1])
    return (
        len(nest) == 1
        and others == isinstance(path[1], tirx.SeqStmt)
        and not blocks_inside(nest[0])
        and all(
            o.kind == ir.SERIAL and not o.annotations and ir.constant_int(o.extent) for o in loops
        )
        and all(isinstance(value, tirx.Var | tirx.IntImm) for value in bindings)
        and ir.variables(bindings) == {loop.loop_var for loop in loops}
    )


def with_separate_nests(sch: Schedule) -> Schedule:
    """Returns a schedule in which each block has its own perfect nest, wherever that is legal."""
    for blocks in nests_of(sch):
        if not _is_perfect(blocks):
            sch = try_steps(sch, _compute_all_at_root, blocks) or sch
    return sch


def _compute_all_at_root(sch: Schedule, cursors: list[Cursor]) -> None:
    for cursor in cursors:
        sch.compute_root(cursor.name)


def perfectly_nested_blocks(sch: Schedule) -> list[Cursor]:
    return [blocks[0] for blocks in nests_of(sch) if _is_perfect(blocks)]


def spatial_axes_first(sch: Schedule, cursor: Cursor) -> tuple[Schedule, int]:
    """Moves a block's spatial loops outermost. Returns the schedule and the number of those loops.

    A loop is spatial if its iterations could run in parallel. If the loops cannot be reordered,
    none counts as spatial.
    """
    store, positions = cursor.block.body, range(len(cursor.loops))
    if isinstance(store, tirx.BufferStore) and _writes_only_own_element(cursor):
        indexed = ir.variables(ir.substitute(store.indices, ir.bindings(cursor.node)))
        spatial = [n for n, loop in enumerate(cursor.loops) if loop.loop_var in indexed]
    else:
        spatial = [n for n in positions if try_steps(sch, _parallelize_outermost, cursor.name, n)]
    order = [*spatial, *(n for n in positions if n not in spatial)]
    if order == sorted(order):
        return sch, len(spatial)
    moved = try_steps(sch, lambda s: s.reorder(*np.take(np.array(s.get_loops(cursor.name)), order)))
    return (sch, 0) if moved is None else (moved, len(spatial))


def _writes_only_own_element(cursor: Cursor) -> bool:
    """Whether a block stores at plain indices, and touches no other element of that buffer."""
    store = cursor.block.body
    return all(isinstance(index, tirx.Var | tirx.IntImm) for index in store.indices) and all(
        ir.same(access.indices, store.indices) and ir.buffer_of(access).same_as(store.buffer)
        for access in (*ir.accesses(cursor.node, store.buffer), *cursor.stores)
    )


def _parallelize_outermost(sch: Schedule, block: str, position: int) -> None:
    loops = sch.get_loops(block)
    sch.reorder(loops[position], *loops[:position])
    sch.parallel(loops[position])


def _is_free_cast(expr: ir.Expr) -> bool:
    """Whether it is a cast that only keeps a float32 or float64 from fusing with its reader."""
    dtype = ir.dtype_of(expr)
    is_wide = dtype in ("float32", "float64")
    return isinstance(expr, tirx.Cast) and is_wide and ir.dtype_of(expr.value) == dtype


def work_of(cursor: Cursor) -> Work:
    """Estimates the instructions in one instance of a block."""
    values = [store.value for store in ir.collect(cursor.block.body, tirx.BufferStore)]
    names = [ir.call_name(call) or "" for call in ir.collect(values, ir.Call)]
    multiply_adds = sum(
        ir.is_float(ir.dtype_of(add)) and any(isinstance(x, tirx.Mul) for x in (add.a, add.b))
        for add in ir.collect(values, tirx.Add)
    )
    # Divisions and casts cost extra, unless they only compute indices.
    slow = [e for e in ir.collect(values, (tirx.Div, tirx.Cast)) if ir.collect(e, ir.Load)]
    extra = sum(6 if isinstance(e, tirx.Div) else 0.25 for e in slow if not _is_free_cast(e))
    guards = _GUARD_INSTRUCTIONS * names.count("if_then_else")
    operations = sum(map(count_operations, values)) - multiply_adds + extra + guards
    calls = tuple(name for name in names if name not in SINGLE_INSTRUCTIONS)
    has_branches = bool(ir.collect(cursor.block.body, (tirx.IfThenElse, tirx.For, tirx.While)))
    return Work(max(operations, 1), calls, has_branches)


def _operand(access: LoadOrStore, cursor: Cursor) -> Operand:
    buffer, ranges = ir.buffer_of(access), Ranges()
    variables = [loop.loop_var for loop in cursor.loops]
    coefficients = np.zeros((len(buffer.shape), len(variables)), np.int64)
    for dim, index in enumerate(ir.substitute(access.indices, ir.bindings(cursor.node))):
        form = ranges.linear(index)
        for axis, var in enumerate(variables):
            moving = form.split({var})[0]
            # An index that is not affine gets 2, so that it counts as not contiguous.
            coefficients[dim, axis] = moving.terms.get(var, 0) if moving.is_affine else 2
    itemsize = numpy_type(ir.dtype_of(buffer)).itemsize
    is_written = isinstance(access, tirx.BufferStore)
    return Operand(tuple(map(int, buffer.shape)), itemsize, coefficients, is_written)


def stage_of(cursor: Cursor, spatial_count: int, epilogue: Cursor | None) -> Stage:
    """Describes a block whose first ``spatial_count`` loops are spatial."""
    body, written = cursor.block.body, set(cursor.written)
    stores = ir.collect(body, tirx.BufferStore)
    loads: list[LoadOrStore] = []
    for load in ir.collect(body, ir.Load):
        if load.source not in written and not any(ir.same(load, other) for other in loads):
            loads.append(load)
    is_update = isinstance(body, tirx.BufferStore) and as_update(body) is not None
    is_unconditional = isinstance(body, tirx.BufferStore) and not any(
        map(ir.select_operands, ir.collect(body, (ir.Call, tirx.Select)))
    )
    accesses, extents = [*loads, *stores], tuple(int(loop.extent) for loop in cursor.loops)
    operands = [_operand(access, cursor) for access in accesses]
    reads = list(enumerate((r.source for r in cursor.block.reads), first_read_index(cursor)))
    packable = {}
    for n, load in enumerate(loads if is_unconditional else ()):
        # Packing pays for an operand that moves with the reduction and is reused along some axis.
        uses = operands[n].uses
        is_reused = any(e > 1 and not used for e, used in zip(extents, uses, strict=True))
        is_only_access = len(ir.accesses(cursor.node, load.source)) == 1
        is_indirect = bool(ir.collect(load.indices, ir.Load))
        if is_reused and uses[spatial_count:].any() and is_only_access and not is_indirect:
            packable[n] = next(k for k, buffer in reads if buffer.same_as(load.source))
    return Stage(
        block=cursor.name,
        body=body,
        extents=extents,
        spatial_count=spatial_count,
        commutes=is_update and bool(cursor.axes(ir.REDUCE)) and _writes_only_own_element(cursor),
        operands=tuple(operands),
        buffers=tuple(str(ir.buffer_of(access).name) for access in accesses),
        dtypes=tuple(ir.dtype_of(ir.buffer_of(access)) for access in accesses),
        packable=packable,
        work=work_of(cursor),
        epilogue=None if epilogue is None else epilogue.name,
        epilogue_work=Work() if epilogue is None else work_of(epilogue),
    )
