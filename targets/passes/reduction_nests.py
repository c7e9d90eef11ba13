"""Recognizes the loop nests in which a tile of elements is updated over and over.

::

    for k in range(K):                  # a reduction loop
        for j in vectorized(16):        # the tile
            if j < n:                   # a guard
                if k == 0: C[i, j] = 0  # the init
                C[i, j] += A[i, k] * B[k, j]

The body may have several stores, and conditions on data, as those of an argmin do.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Linear, Ranges, reads_data
from tilewright.programs.ir import Buffer, Expr, LoadOrStore, Loop, Stmt, Store, Var
from tilewright.programs.lowering.block_lowering import fold_condition, folded_if

from .tails import is_straight_line

_MAX_TILE_ELEMENTS = 1024


@dataclass(frozen=True)
class GuardedNest:
    """Perfectly nested serial, unrolled or vectorized loops and guards, around stores."""

    loops: list[Loop]
    guards: list[Expr]
    body: Stmt
    """Stores, which may be under conditions, and nothing else."""
    stores: list[Store]


@dataclass(frozen=True)
class ReductionNest:
    """A nest whose loops either move within a small tile, or come back to the same elements."""

    loops: list[Loop]
    guards: list[Expr]
    init: Stmt | None
    body: Stmt
    tile: list[Loop]
    """The spatial loops: those whose variables index the output."""
    elements: list[Expr]
    """A load of each element that an iteration updates, and that no other of the tile touches."""

    @property
    def reduction_vars(self) -> dict[Var, int]:
        """The variables of the reduction loops, each mapped to its first value, zero."""
        tile = {loop.loop_var for loop in self.tile}
        return {loop.loop_var: 0 for loop in self.loops if loop.loop_var not in tile}


def _is_guard(stmt: Stmt) -> bool:
    """Whether a statement is an ``if`` that has no ``else`` and reads no buffer."""
    is_if = isinstance(stmt, tirx.IfThenElse) and stmt.else_case is None
    return is_if and not ir.collect(stmt.condition, ir.Load)


def match_guarded_nest(top: Loop) -> GuardedNest | None:
    """Returns the nest that starts at ``top``, if its bounds do not change while it runs."""
    loops, guards, node = [], [], top
    while True:
        if isinstance(node, tirx.For):
            loops.append(node)
        elif _is_guard(node):
            guards += ir.conjuncts(node.condition)
        else:
            break
        node = ir.children(node)[0]
    plain = (tirx.BufferStore, tirx.IfThenElse, tirx.SeqStmt)
    if not all(type(path[-1]) in plain for path in ir.walk(node)):
        return None
    stores = ir.collect(node, tirx.BufferStore)
    changing = {*(loop.loop_var for loop in loops), *(store.buffer for store in stores)}
    is_supported = (
        all(loop.kind != ir.PARALLEL for loop in loops)
        and not ir.uses([loop.extent for loop in loops], changing)
        and all(ir.dtype_of(store.value) == ir.dtype_of(store.buffer) for store in stores)
    )
    return GuardedNest(loops, guards, node, stores) if is_supported else None


def match_reduction_nest(
    nest: GuardedNest, ranges: Ranges, scratch: Collection[Buffer] = ()
) -> ReductionNest | None:
    """Returns a nest as a reduction over its outermost loop, or None if it is not one.

    The spatial loops must be unrolled or vectorized. Beside its tile, the body may write the
    buffers in ``scratch``, and a new element in each iteration.
    """
    stores = [store for store in nest.stores if store.buffer not in scratch]
    fixed = [store for store in stores if not ir.uses(store.indices, {nest.loops[0].loop_var})]
    used = ir.variables([store.indices for store in fixed])
    tile = [loop for loop in nest.loops if loop.loop_var in used]
    if not fixed or not is_small_tile(tile):
        return None
    last = next(loop for loop in reversed(nest.loops) if loop.loop_var not in used)
    if sum(ir.uses(store.indices, {last.loop_var}) for store in stores) + len(fixed) < len(stores):
        return None  # An inner loop is a reduction over more of the stores.
    held = {
        store.buffer: tirx.BufferLoad(store.buffer, store.indices)
        for store in fixed
        if not ir.collect(store.indices, ir.Load)
        and all(ir.same(a.indices, store.indices) for a in ir.accesses(nest.body, store.buffer))
        and has_distinct_elements(tile, index_forms(store, ranges))
    }
    init, body = _split_init(nest, held)
    # The tile is read and written whatever the body's conditions, so none may keep it in bounds.
    if any(map(_compares_indices, ir.collect(body, tirx.IfThenElse))):
        sure = {s.buffer for s in ir.statements_of(body) if isinstance(s, tirx.BufferStore)}
        if not sure >= held.keys():
            return None
    elements = list(held.values())
    return ReductionNest(nest.loops, nest.guards, init, body, tile, elements) if held else None


def _split_init(nest: GuardedNest, held: Collection[Buffer]) -> tuple[Stmt | None, Stmt]:
    """Returns a first ``if`` that sets only the tile, if there is one, and the rest of the body."""
    first, *rest = ir.statements_of(nest.body)
    others = [store.buffer for store in nest.stores if store.buffer not in held]
    is_init = (
        rest
        and _is_guard(first)
        and all(isinstance(s, tirx.BufferStore) for s in ir.statements_of(first.then_case))
        and not (others and ir.uses(first, others))
    )
    return (first, ir.sequence(rest)) if is_init else (None, nest.body)


def _compares_indices(branch: Stmt) -> bool:
    tests = ir.collect(branch.condition, ir.COMPARISONS)
    return any(ir.dtype_of(test.a) in INDEX_TYPES and not reads_data(test) for test in tests)


def is_small_tile(loops: Sequence[Loop]) -> bool:
    """Whether loops become straight-line code, of a size that registers could about hold."""
    is_straight = all(map(is_straight_line, loops))
    return is_straight and math.prod(int(loop.extent) for loop in loops) <= _MAX_TILE_ELEMENTS


def is_injective(loops: Iterable[tuple[int, int]]) -> bool:
    """Whether loops, as pairs of a stride and an extent, provably never repeat an index.

    That holds if each stride exceeds the whole span of the loops with smaller strides.
    """
    span = 0
    for stride, extent in sorted(loops, key=lambda loop: loop[0]):
        if stride <= span:
            return False
        span += stride * (extent - 1)
    return True


def index_forms(access: LoadOrStore, ranges: Ranges) -> list[Linear]:
    """Returns the indices, and the row-major offset, which is affine in merged axes too."""
    flat = ranges.flat_index(access.indices, ir.listed(ir.buffer_of(access).shape))
    return [*map(ranges.linear, access.indices), *filter(None, [flat])]


def has_distinct_elements(tile: Sequence[Loop], indices: Iterable[Linear]) -> bool:
    """Whether the iterations of a tile's loops provably all access different elements."""
    extents = {loop.loop_var: int(loop.extent) for loop in tile}
    distinguished = {var for var, extent in extents.items() if extent == 1}
    for form in indices:
        moving = form.split(extents)[0]
        if moving.is_affine and is_injective((abs(s), extents[v]) for v, s in moving.terms.items()):
            distinguished |= moving.terms.keys()
    return len(distinguished) == len(extents)


def tile_guards(nest: ReductionNest, ranges: Ranges) -> list[Expr | bool] | None:
    """Returns the conditions under which an element of the tile is updated at all.

    They are the guards at the first iteration of the reduction. Returns None if a guard could fail
    there and hold later, since the first iteration then does not decide the matter.
    """
    reduction_vars = nest.reduction_vars
    guards = [loop.extent > 0 for loop in nest.loops if ir.constant_int(loop.extent) is None]
    for guard in nest.guards:
        if ir.uses(guard, reduction_vars):
            form = ranges.inequality_form(guard)
            moving = None if form is None else form.split(reduction_vars)[0]
            if moving is None or not moving.is_affine or min(moving.terms.values(), default=1) < 0:
                return None
        guards.append(ir.substitute(guard, reduction_vars))
    return [fold_condition(guard, ranges) for guard in guards]


def init_runs_first(nest: ReductionNest, ranges: Ranges) -> bool:
    """Whether the ``init`` can run only when all the reduction loops are at zero."""
    at_zero = {loop.loop_var for loop in nest.loops if ir.constant_int(loop.extent) == 1}
    for condition in ir.conjuncts(nest.init.condition) if nest.init is not None else ():
        is_equation = isinstance(condition, tirx.EQ) and ir.dtype_of(condition.a) in INDEX_TYPES
        if is_equation and not reads_data(condition):
            difference = ranges.linear(condition.a) - ranges.linear(condition.b)
            if ranges.bounds(difference)[0] == 0 and min(difference.terms.values(), default=0) > 0:
                at_zero |= {term for term in difference.terms if isinstance(term, tirx.Var)}
    return nest.init is None or at_zero >= nest.reduction_vars.keys()


def first_init(nest: ReductionNest, ranges: Ranges) -> tuple[list[Expr | bool], Stmt | None]:
    """Returns the tests of whether the ``init`` runs in the first iteration, and what it does."""
    if nest.init is None:
        return [False], None
    first = ir.substitute(nest.init, nest.reduction_vars)
    return [fold_condition(c, ranges) for c in ir.conjuncts(first.condition)], first.then_case


def over_tile(
    tile: Sequence[Loop], guards: Sequence[Expr | bool], body: Stmt | None
) -> Stmt | None:
    """Returns a body inside a tile's loops and guards, or None if it would never run."""
    guarded = folded_if(guards, body)
    return None if guarded is None else ir.nest(tile, guarded)
