"""For each top-level loop nest, the buffer regions that a range of its outer loops touches.

Distribution over ranks is checked and planned from these footprints alone.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from .. import ir
from ..errors import ScheduleError
from ..ir import Buffer, Func, LoadOrStore, Loop, Stmt
from ..lowering.block_lowering import lower_blocks
from ..lowering.wrapping import with_wrapping_hidden
from ..program import operations_in
from .dataflow import Dataflow
from .linear import Ranges
from .nests import top_level_nests
from .reductions import Update, as_update, reads_own_element
from .time_loops import check_unrolled_count, iterations_of

GRID_AXES, PANELS = "tilewright.grid_axes", "tilewright.panels"
"""The annotations that ``distribute`` and ``stream`` put on a loop."""
SPATIAL_LOOP, REDUCTION_LOOP, ORDERED_LOOP = "spatial", "reduction", "ordered"
"""The roles of an outer loop: its iterations write separate regions, or add terms to one reduction,
or must run in order.
"""


@dataclass(frozen=True)
class AccessBounds:
    """The bounds of one access's indices, as a function of the nest's outer loop variables.

    In each dimension the index lies from ``low`` to ``high``, inclusive, plus ``strides @ loops``.
    """

    strides: NDArray[np.int64]
    low: NDArray[np.int64]
    high: NDArray[np.int64]

    @property
    def key(self) -> bytes:
        return b"".join(part.tobytes() for part in (self.strides, self.low, self.high))


@dataclass(frozen=True)
class BufferFootprint:
    """How a nest touches one buffer. A buffer with no dimensions is given one of size 1."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    accesses: tuple[AccessBounds, ...]
    """The bounds of every load and store."""
    writes: tuple[AccessBounds, ...]
    overwrites: bool
    """Whether the nest fills the whole region that it writes, without reading the old values."""
    is_init_only: bool
    """Whether only a reduction's ``init`` touches the buffer."""
    is_private: bool
    """Whether no value in it outlives an iteration of the nest's outermost loop."""


@dataclass(frozen=True, eq=False)
class Footprint:
    """One top-level loop nest: its outer loops, and what they do to each buffer."""

    stmt: Stmt
    block: str
    """The name of the nest's first block."""
    loops: tuple[Loop, ...]
    """The outer loops that have a constant extent and hold the whole nest."""
    extents: tuple[int, ...]
    roles: tuple[str, ...]
    obstacles: tuple[str, ...]
    """Why each loop's iterations cannot go to different ranks; empty if they can."""
    uses: dict[str, BufferFootprint]
    """By buffer name."""
    update: Update | None
    """The reduction's update, if the nest is a single reduction."""
    has_init: bool
    is_single_block: bool
    """Whether the nest is one unguarded store in one block, whose axes are the outer loops."""
    is_shift_invariant: bool
    """Whether it is a single block that uses its axes only in affine indices.

    Then equal-sized ranges of the outer loops run the same code on shifted regions.
    """
    operations: int
    depth: int
    """The number of unrolled time loops around it."""

    @property
    def shareable_loops(self) -> list[int]:
        """The levels of the loops whose iterations can go to different ranks."""
        return [
            n for n, role in enumerate(self.roles) if role != ORDERED_LOOP and self.extents[n] > 1
        ]

    @property
    def result(self) -> BufferFootprint:
        """The buffer that a single reduction writes."""
        return next(use for use in self.uses.values() if use.writes)

    @property
    def operands(self) -> list[BufferFootprint]:
        """The buffers that the nest only reads."""
        return [use for use in self.uses.values() if not use.writes]

    def can_stream(self, level: int) -> bool:
        """Whether a loop can run in panels.

        The nest must be a single reduction. A spatial loop must by itself index one dimension of
        the result, so that the panels' results leave no gaps between them.
        """
        if self.update is None or self.roles[level] != SPATIAL_LOOP:
            return self.roles[level] == REDUCTION_LOOP
        return any(use.writes for use in self.uses.values()) and all(
            np.abs(access.strides[:, level]).sum() == 1
            and np.abs(access.strides[dim := access.strides[:, level] != 0]).sum() == 1
            and access.low[dim] == access.high[dim]
            for access in self.result.accesses
        )


def outer_loops(stmt: Stmt) -> list[Loop]:
    """Returns the perfectly nested loops of constant, positive extent at the top of a statement."""
    loops = []
    while isinstance(stmt, tirx.For) and (ir.constant_int(stmt.extent) or 0) > 0:
        loops.append(stmt)
        stmt = stmt.body
    return loops


def _bounds_of(access: LoadOrStore, loops: Sequence[Loop], ranges: Ranges) -> AccessBounds:
    variables, dims = [loop.loop_var for loop in loops], max(len(access.indices), 1)
    strides, bounds = np.zeros((dims, len(loops)), np.int64), np.zeros((dims, 2), np.int64)
    for dim, index in enumerate(access.indices):
        form = ranges.linear(index)
        strides[dim] = [form.terms.get(var, 0) for var in variables]
        rest = {t: c for t, c in form.terms.items() if t not in set(variables)}
        bounds[dim] = np.clip(ranges.bounds(type(form)(rest, form.offset)), -(2**40), 2**40)
    return AccessBounds(strides, *bounds.T)


def _distinct(accesses: Iterable[AccessBounds]) -> tuple[AccessBounds, ...]:
    return tuple({access.key: access for access in accesses}.values())


def _near_writes(use: BufferFootprint, extents: Sequence[int]) -> BufferFootprint:
    """Leaves out the loads that no store can reach, such as those of an earlier time step."""
    last = np.array(extents) - 1
    lows = np.array([a.low + np.minimum(a.strides, 0) @ last for a in (*use.accesses, *use.writes)])
    highs = np.array(
        [a.high + np.maximum(a.strides, 0) @ last for a in (*use.accesses, *use.writes)]
    )
    count = len(use.accesses)
    meets = (lows <= highs[count:].max(axis=0)) & (lows[count:].min(axis=0) <= highs)
    return replace(use, accesses=tuple(compress(use.accesses, meets.all(axis=1))))


def _has_disjoint_slabs(use: BufferFootprint, level: int, extents: Sequence[int]) -> bool:
    """Whether a loop's iterations touch disjoint ranges of some dimension of the buffer."""
    others = np.where(np.arange(len(extents)) == level, 0, np.array(extents) - 1)
    low = np.min([r.low + np.minimum(r.strides, 0) @ others for r in use.accesses], axis=0)
    high = np.max([r.high + np.maximum(r.strides, 0) @ others for r in use.accesses], axis=0)
    strides = np.array([r.strides[:, level] for r in use.accesses])
    return bool(((strides == strides[0]).all(axis=0) & (high - low < np.abs(strides[0]))).any())


def _reduction_in(stmt: Stmt) -> Update | None:
    """Returns the update of a nest that is one reduction whose result nothing else in it reads."""
    realize, *others = ir.blocks_in(stmt)
    store, init = realize.block.body, realize.block.init
    if others or not isinstance(store, tirx.BufferStore):
        return None
    if init is not None and not (
        isinstance(init, tirx.BufferStore)
        and reads_own_element(tirx.BufferLoad(init.buffer, init.indices), store)
    ):
        return None
    loads = [load for load in ir.collect(stmt, ir.Load) if load.source.same_as(store.buffer)]
    return as_update(store) if all(reads_own_element(load, store) for load in loads) else None


def _starts_at_zero(realize: ir.Realize, loop: Loop, ranges: Ranges) -> bool:
    """Whether a loop feeds only reduction axes, so that ``init`` runs in its first iteration."""
    bound_axes = [
        (axis, value)
        for axis, value in zip(realize.block.iter_vars, realize.iter_values, strict=True)
        if ir.uses(value, {loop.loop_var})
    ]
    for axis, value in bound_axes:
        form = ranges.linear(value) - ranges.linear(axis.dom.min)
        is_rising = form.terms.get(loop.loop_var, 0) > 0 and ranges.bounds(form)[0] == 0
        if axis.iter_type != ir.REDUCE or not (is_rising and form.is_affine):
            return False
    return bool(bound_axes)


def _restarts(func: Func, stmt: Stmt, loops: Iterable[Loop]) -> bool:
    """Whether one of these loops returns to an element of a reduction, whose ``init`` then reruns.

    Ranks that share the terms would keep those of the earlier runs.
    """
    realize = ir.blocks_in(stmt)[0]
    bindings = list(zip(realize.block.iter_vars, realize.iter_values, strict=True))
    return any(
        {axis.iter_type for axis, value in bindings if ir.uses(value, {o.loop_var})} != {ir.REDUCE}
        and Dataflow(ir.with_root(func, stmt)).find_race(o)
        for o in loops
    )


def _single_block(stmt: Stmt, loops: Sequence[Loop]) -> ir.Realize | None:
    """Returns the nest's block if ``Footprint.is_single_block`` holds, else None."""
    node = loops[-1].body if loops else stmt
    if not isinstance(node, ir.BlockRealize) or not isinstance(node.block.body, tirx.BufferStore):
        return None
    values = [value for value in node.iter_values if not isinstance(value, tirx.IntImm)]
    is_direct = len(values) == len(loops) and set(values) == {loop.loop_var for loop in loops}
    return node if is_direct and ir.constant_int(node.predicate) else None


def _overwrites(realize: ir.Realize, buffer: Buffer) -> bool:
    store, init = realize.block.body, realize.block.init
    varying = [index for index in store.indices if not isinstance(index, tirx.IntImm)]
    first = store if init is None else init
    return bool(
        isinstance(first, tirx.BufferStore)
        and first.buffer.same_as(buffer)
        and set(varying) <= ir.bindings(realize).keys()
        and len(set(varying)) == len(varying)
        and len(ir.accesses(first, buffer)) == 1
        and all(ir.same(a.indices, store.indices) for a in ir.accesses(realize, buffer))
    )


def _is_shift_invariant(realize: ir.Realize, ranges: Ranges) -> bool:
    bodies = ir.children(realize)
    indices = [index for access in ir.accesses(bodies) for index in access.indices]
    without_loads = ir.rewrite(bodies, ir.Load, lambda load: tirx.Var("element", ir.dtype_of(load)))
    values = [store.value for store in ir.collect(without_loads, tirx.BufferStore)]
    # An index that adds a scalar touches the whole axis on every rank, so its region never shifts.
    is_affine = all(ranges.linear(i).terms.keys() <= ir.bindings(realize).keys() for i in indices)
    return is_affine and not ir.uses(values, ir.bindings(realize))


def _footprint(func: Func, stmt: Stmt, private_depths: Mapping[str, int], depth: int) -> Footprint:
    """Returns the footprint of one nest.

    ``private_depths`` has, for each temporary that only one nest uses, the number of outer loops
    whose iterations can each have their own copy of it. They include the ``depth`` time loops.
    """
    ranges, loops, first = Ranges(), outer_loops(stmt), ir.blocks_in(stmt)[0]
    accesses = ir.accesses(lower_blocks(stmt, ranges, {}) or ir.no_op())
    single, update = _single_block(stmt, loops), _reduction_in(stmt)
    uses, extents = {}, tuple(int(loop.extent) for loop in loops)
    for buffer in dict.fromkeys(map(ir.buffer_of, accesses)):
        own = [
            (a, _bounds_of(a, loops, ranges)) for a in accesses if ir.buffer_of(a).same_as(buffer)
        ]
        count = len(ir.accesses(stmt, buffer))
        uses[str(buffer.name)] = BufferFootprint(
            str(buffer.name),
            tuple(2**31 if (n := ir.constant_int(size)) is None else n for size in buffer.shape)
            or (1,),
            ir.dtype_of(buffer),
            _distinct(bounds for _, bounds in own),
            _distinct(bounds for access, bounds in own if not isinstance(access, ir.Load)),
            single is not None and _overwrites(single, buffer),
            update is not None and len(ir.accesses([first.block.init], buffer)) == count,
            private_depths.get(str(buffer.name), 0) > depth,
        )
    roles, obstacles = list[str](), []
    for level, loop in enumerate(loops):
        shared = [
            use
            for use in uses.values()
            if use.writes
            and private_depths.get(use.name, 0) <= depth + level
            and extents[level] > 1
            if not _has_disjoint_slabs(_near_writes(use, extents) if depth else use, level, extents)
        ]
        reduces = (
            update is not None
            and not any(w.strides[:, level].any() for use in shared for w in use.writes)
            and (first.block.init is None or _starts_at_zero(first, loop, ranges))
        )
        if shared and reduces and first.block.init is not None:
            reduces = not _restarts(func, stmt, compress(loops, (r == ORDERED_LOOP for r in roles)))
        roles.append(SPATIAL_LOOP if not shared else REDUCTION_LOOP if reduces else ORDERED_LOOP)
        obstacles.append(
            f"its iterations do not each have a separate slab of {shared[0].name}, "
            "and it is not a reduction loop in a nest that has only that reduction."
            if roles[-1] == ORDERED_LOOP
            else ""
        )
    return Footprint(
        stmt=stmt,
        block=ir.name_of(first),
        loops=tuple(loops),
        extents=extents,
        roles=tuple(roles),
        obstacles=tuple(obstacles),
        uses=uses,
        update=update,
        has_init=first.block.init is not None,
        is_single_block=single is not None,
        is_shift_invariant=single is not None and _is_shift_invariant(single, ranges),
        operations=operations_in(stmt, min_per_store=1),
        depth=depth,
    )


def distributed_loops(stmt: Stmt) -> list[Loop]:
    """Returns the loops that ``distribute`` or ``stream`` has annotated."""
    loops = ir.collect(stmt, tirx.For)
    return [loop for loop in loops if GRID_AXES in loop.annotations or PANELS in loop.annotations]


def _can_share_steps(steps: Sequence[Footprint]) -> bool:
    """Whether a time loop's nests have loops to distribute, and the same ones in every step."""
    forms = {(nest.block, nest.extents, nest.roles) for nest in steps}
    is_regular = len(forms) == len({nest.block for nest in steps})
    return is_regular and any(nest.shareable_loops for nest in steps)


def _unrolled(
    func: Func, stmt: Stmt, private: Mapping[str, int], depth: int, is_eager: bool
) -> list[Footprint]:
    """Returns the footprint of a nest, or those of the steps of its time loop if that is unrolled.

    It is unrolled if a loop inside is distributed that could not be otherwise.
    """
    whole, distributed = _footprint(func, stmt, private, depth), distributed_loops(stmt)
    legal = {loop for loop, why in zip(whole.loops, whole.obstacles, strict=True) if not why}
    is_asked = not legal.issuperset(distributed)
    is_wanted = is_asked or (is_eager and not whole.shareable_loops)
    if not is_wanted or whole.roles[:1] != (ORDERED_LOOP,) or whole.loops[0] in distributed:
        return [whole]
    steps, known = list[Footprint](), dict[Stmt, list[Footprint]]()
    try:
        for part in (p for body in iterations_of(whole.loops[0]) for p in ir.statements_of(body)):
            if part not in known:
                has_blocks = ir.blocks_in(part)
                known[part] = (
                    _unrolled(func, part, private, depth + 1, is_eager) if has_blocks else []
                )
            steps += known[part]
            check_unrolled_count(whole.loops[0], len(steps))
    except ScheduleError:
        if is_asked:
            raise
        return [whole]
    return steps if is_asked or _can_share_steps(steps) else [whole]


def _with_overflow_hidden(stmt: Stmt, func: Func) -> Stmt:
    """Makes indices opaque if arithmetic on loop counters wraps in them, as in a hash.

    Bounds are derived for mathematical integers. An index with data or a scalar in it needs no such
    care, since it is unbounded anyway.
    """
    scalars = {param for param in func.params if not tirx.is_buffer_var(param)}

    def cast_arithmetic(node: Stmt) -> int:
        values = [cast.value for cast in ir.collect(node, tirx.Cast)]
        sums = (value for value in values if isinstance(value, tirx.Add | tirx.Sub | tirx.Mul))
        return sum(not ir.collect(value, ir.Load) and not ir.uses(value, scalars) for value in sums)

    hidden = with_wrapping_hidden(stmt, func)
    return hidden if cast_arithmetic(hidden) > cast_arithmetic(stmt) else stmt


def footprints_of(func: Func, unroll_time_loops: bool = False) -> list[Footprint]:
    """Returns the footprint of each top-level nest of a function, in program order.

    A time loop around a distributed loop gives the nests inside it, once for each iteration. With
    ``unroll_time_loops``, so does any other whose work ranks can share only in that way.
    """
    nests = [nest for nest in top_level_nests(func) if nest.block_paths]
    counts = Counter(address for nest in nests for address in nest.used)
    local = [buffer for buffer in ir.temporaries(func) if counts[hash(buffer)] == 1]
    dataflow, found = Dataflow(func) if local else None, []
    for nest in nests:
        own = [buffer for buffer in local if hash(buffer) in nest.used]
        key = ("footprints", unroll_time_loops, *map(hash, own))
        if key not in nest.memo:
            private = {str(b.name): len(dataflow.allocation_loops(b)) for b in own if dataflow}
            stmt = _with_overflow_hidden(nest.stmt, func)
            nest.memo[key] = _unrolled(func, stmt, private, 0, unroll_time_loops)
        found += nest.memo[key]
    return found
