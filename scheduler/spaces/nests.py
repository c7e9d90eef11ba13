"""Finding a schedule's loop nests, and bringing each into a form that can be tiled."""

from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

from tvm import tirx

from tilewright.primitives.core.cursor import (
    Cursor,
    blocks_inside,
    find_block,
    leaf_blocks,
    root_block,
)
from tilewright.primitives.core.handles import Loop
from tilewright.primitives.schedule import Schedule, scheduled_func
from tilewright.programs import ir
from tilewright.programs.analysis.linear import Ranges, reads_data
from tilewright.programs.errors import ScheduleError
from tilewright.programs.limits import MAX_ELEMENTS
from tilewright.programs.size_ranges.extents import is_fixed_in_a_call
from tilewright.targets.passes.reduction_nests import is_injective

_Args = ParamSpec("_Args")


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


def parallelize_together(sch: Schedule, loops: Sequence[Loop]) -> None:
    """Divides the iterations of some directly nested loops among the threads.

    A loop of symbolic extent is fused only with those inside it, since its quotient would not be
    affine. The CPU joins the parallel loops that are left.
    """
    runs = [[loops[0]]]
    for loop in loops[1:]:
        if ir.constant_int(sch.get(loop).extent) is None:
            runs.append([])
        runs[-1].append(loop)
    for fused in [fuse_all(sch, run) for run in runs]:
        sch.parallel(fused)


def cursor_on(sch: Schedule, block: str) -> Cursor:
    """Returns the cursor on a block that the schedule is known to have."""
    cursor = find_block(scheduled_func(sch), block)
    assert cursor is not None
    return cursor


def nests_of(sch: Schedule) -> list[list[Cursor]]:
    """Returns the blocks in each top-level loop nest, in program order."""
    root = root_block(scheduled_func(sch))
    tops = [cursor.outermost_below(root) for cursor in leaf_blocks(root.func)]
    return [
        [cursor for cursor in top.inside() if isinstance(cursor.node, ir.BlockRealize)]
        for n, top in enumerate(tops)
        if n == 0 or not top.node.same_as(tops[n - 1].node)
    ]


def own_loops(block: Cursor) -> list[ir.Loop]:
    """Returns the innermost loops around a block that are plain, fixed and hold nothing else."""
    own: list[ir.Loop] = []
    for stmt in reversed(block.path[:-1]):
        is_plain = isinstance(stmt, tirx.For) and stmt.kind == ir.SERIAL and not stmt.annotations
        if not is_plain or not is_fixed_in_a_call(stmt.extent, block.func):
            break
        own.insert(0, stmt)
    return own


def is_perfect(nest: list[Cursor]) -> bool:
    """Whether a nest is one block in serial loops of fixed extent, one for each of its axes."""
    block, bindings = nest[0], nest[0].node.iter_values
    # Only its own loops may lie between the root and the block, apart from the list of nests.
    others = len(block.path) - 2 - len(own_loops(block))
    return (
        len(nest) == 1
        and others == isinstance(block.path[1], tirx.SeqStmt)
        and not blocks_inside(block)
        and all(isinstance(value, tirx.Var | tirx.IntImm) for value in bindings)
        and ir.variables(bindings) == {loop.loop_var for loop in block.loops}
    )


def with_separate_nests(sch: Schedule) -> Schedule:
    """Returns a schedule in which each block has its own perfect nest, wherever that is legal."""
    for blocks in nests_of(sch):
        if not is_perfect(blocks):
            sch = try_steps(sch, compute_all_at_root, blocks) or sch
    return sch


def compute_all_at_root(sch: Schedule, cursors: list[Cursor]) -> None:
    for cursor in cursors:
        sch.compute_root(cursor.name)


def perfectly_nested_blocks(sch: Schedule) -> list[Cursor]:
    return [blocks[0] for blocks in nests_of(sch) if is_perfect(blocks)]


def readers_of(producer: Cursor) -> list[Cursor]:
    cursors = leaf_blocks(producer.func, near=producer.written)
    return [other for other in cursors if other.name != producer.name and producer.feeds(other)]


def loops_over_own_elements(block: Cursor) -> list[int] | None:
    """Returns the positions of a block's own loops that choose the element that it stores to.

    Returns None unless each of their iterations has elements of its own, and the block touches no
    others in those buffers. Those loops are then parallel, with no need of a proof.
    """
    loops, stores = own_loops(block), block.stores
    if not stores or ir.collect(block.node, (tirx.For, tirx.While)):
        return None
    ranges = Ranges(block.all_loops)
    extents = {o.loop_var: ir.constant_int(o.extent) or MAX_ELEMENTS for o in loops}
    found = []
    for store in stores:
        if not all(
            ir.same(a.indices, store.indices) for a in ir.accesses(block.node, store.buffer)
        ):
            return None
        element = ir.substitute(store.indices, ir.bindings(block.node))
        used = [n for n, loop in enumerate(loops) if ir.uses(element, {loop.loop_var})]
        flat = ranges.flat_index(element, ir.listed(store.buffer.shape))
        if flat is None and reads_data(element):
            return None
        # Where a stride is symbolic, each loop needs an index that tells its iterations apart.
        for form in map(ranges.linear, element) if flat is None else [flat]:
            moving = form.split(extents)[0]
            digits = ((abs(stride), extents[var]) for var, stride in moving.terms.items())
            if not moving.is_affine or not is_injective(digits):
                return None
        found.append(used)
    return found[0] if found.count(found[0]) == len(found) else None


def _writes_own_tile(block: Cursor) -> bool:
    """Whether each iteration of a block's own loops fills a few neighbouring elements of its own.

    A transform of Winograd's does. As above, those loops are then parallel.
    """
    stores, ranges = block.stores, Ranges(block.all_loops)
    is_plain = all(isinstance(s, tirx.BufferStore) for s in ir.statements_of(block.block.body))
    if (
        not is_plain
        or len(block.written) != 1
        or ir.accesses(block.node, stores[0].buffer)[len(stores) :]
    ):
        return False
    extents = {o.loop_var: ir.constant_int(o.extent) or MAX_ELEMENTS for o in own_loops(block)}
    elements = [ir.substitute(store.indices, ir.bindings(block.node)) for store in stores]
    told_apart = set[object]()
    for indices in zip(*elements, strict=True):
        forms = list(map(ranges.linear, indices))
        moving, offsets = forms[0].split(extents)[0], [form.offset for form in forms]
        if all(form.is_affine and form.terms == forms[0].terms for form in forms):
            digits = [(abs(stride), extents[var]) for var, stride in moving.terms.items()]
            if is_injective([(1, max(offsets) - min(offsets) + 1), *digits]):
                told_apart.update(moving.terms)
    return all(var in told_apart or extent == 1 for var, extent in extents.items())


def spatial_axes_first(sch: Schedule, cursor: Cursor, count: int) -> tuple[Schedule, int]:
    """Moves the spatial ones of a block's last loops outermost. Also returns their number.

    A loop is spatial if its iterations could run in parallel. If the loops cannot be reordered,
    none counts as spatial.
    """

    def reorder(copy: Schedule, order: Sequence[int]) -> list[Loop]:
        loops = copy.get_loops(cursor.name)[-count:]
        copy.reorder(*(loops[n] for n in order))
        return loops

    def parallelize_outermost(copy: Schedule, position: int) -> None:
        copy.parallel(reorder(copy, [position, *range(position)])[position])

    spatial = loops_over_own_elements(cursor) if count == len(own_loops(cursor)) else None
    if spatial is None and _writes_own_tile(cursor):
        spatial = list(range(count))
    if spatial is None:
        spatial = [n for n in range(count) if try_steps(sch, parallelize_outermost, n)]
    order = [*spatial, *(n for n in range(count) if n not in spatial)]
    if order == sorted(order):
        return sch, len(spatial)
    moved = try_steps(sch, reorder, order)
    return (sch, 0) if moved is None else (moved, len(spatial))
