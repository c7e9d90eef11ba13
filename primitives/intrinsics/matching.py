"""Deciding whether a block computes what a tensor intrinsic's description says, and if not, why.

Both are flattened first, so it does not matter how they declare their axes. Each buffer of the
description must then stand for one window of one of the block's buffers, and each of its loops for
one of the block's loops.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Linear, Ranges
from tilewright.programs.errors import ScheduleError
from tilewright.programs.ir import Buffer, Expr, Func, Loop, Var
from tilewright.programs.lowering.block_lowering import fold_condition

from ..core.cursor import Cursor, leaf_blocks
from .flat_nests import FlatStore, flattened, side_by_side

_Pair = tuple[Expr, Expr]
"""An expression of the description's, and the one in the same place of the block."""
_INIT_ADVICE = "Call decompose_reduction first, and describe the update alone."
_GUARD_ADVICE = "If the tile does not divide the loop, use loop_partition or pad_einsum first."
_LAYOUT_ADVICE = "pack or transform_layout can give a buffer the description's layout."


class _DifferenceError(Exception):
    """Its text says which part differs, and how."""

    def __init__(self, part: str, theirs: object, ours: object, advice: str = "") -> None:
        sides = f"the description has {theirs}, and the block has {ours}"
        super().__init__(f"the {part} differ: {sides}. {advice}".rstrip())


@dataclass(frozen=True)
class OperandWindow:
    """The window of one of the block's buffers that a buffer of the description stands for."""

    buffer: Buffer
    start: list[Expr]
    """Its first element. The description's dimensions are the last ones."""


@dataclass(frozen=True)
class IntrinsicMatch:
    """How a block corresponds to a description."""

    operands: dict[Buffer, OperandWindow]
    loop_order: list[Var]
    """The block's loops in the description's order, if that is not theirs. Otherwise empty."""


def _is_index(expr: Expr) -> bool:
    return ir.dtype_of(expr) in INDEX_TYPES and not ir.collect(expr, ir.Load)


def _is_zero(form: Linear) -> bool:
    return not form.terms and form.offset == 0


def _operator(expr: Expr) -> str:
    return ir.call_name(expr) or type(expr).__name__


def _extents(loops: Sequence[Loop]) -> str:
    return ", ".join(f"{loop.loop_var.name} < {loop.extent}" for loop in loops) or "none"


def _strides(loop: Loop, accesses: Sequence[Expr]) -> list[tuple[int, int, int]]:
    """Returns what tells a loop from the others: which indices it moves, and by how much."""
    return [
        (n, dim, Ranges().linear(index).terms.get(loop.loop_var, 0))
        for n, access in enumerate(accesses)
        for dim, index in enumerate(reversed(access.indices))
        if ir.uses(index, {loop.loop_var})
    ]


class _Matcher:
    """Compares stores pair by pair. "Theirs" is the description's, and "ours" the block's."""

    def __init__(self, block: Cursor, description: Func) -> None:
        self._block, self._description = block, description
        self._inner, self._ranges = block.inner_loop_vars, Ranges()
        for axis in block.block.iter_vars:
            self._ranges.bind(axis.var, axis.dom.extent, axis.dom.min)
        self._loops: dict[Var, Var] = {}
        self.operands: dict[Buffer, OperandWindow] = {}
        self.loop_order: list[Var] = []

    def _gap(self, theirs: Expr, ours: Expr) -> Linear:
        """Returns our index less theirs, once their loops are taken for ours."""
        return self._ranges.linear(ours) - self._ranges.linear(ir.substitute(theirs, self._loops))

    def _compare_values(self, theirs: Expr, ours: Expr, leaves: list[_Pair]) -> None:
        """Compares two expressions down to their loads and indices, which it adds to ``leaves``."""
        if _is_index(theirs) and _is_index(ours):
            leaves.append((theirs, ours))
            return
        kinds = {type(theirs), type(ours)}
        if ir.dtype_of(theirs) != ir.dtype_of(ours) or (tirx.Cast in kinds and len(kinds) > 1):
            typed = (f"`{expr}` of type {ir.dtype_of(expr)}" for expr in (theirs, ours))
            raise _DifferenceError("types", *typed)
        if _operator(theirs) != _operator(ours):
            raise _DifferenceError("operators", f"`{theirs}`", f"`{ours}`")
        if isinstance(ours, ir.Load):
            leaves.append((theirs, ours))
        elif parts := ir.operands(ours):
            if len(parts) != len(ir.operands(theirs)):
                raise _DifferenceError("operators", f"`{theirs}`", f"`{ours}`")
            for pair in zip(ir.operands(theirs), parts, strict=True):
                self._compare_values(*pair, leaves)
        elif not ir.same(theirs, ours):
            raise _DifferenceError("constants", f"`{theirs}`", f"`{ours}`")

    def _pair_loops(self, theirs: FlatStore, ours: FlatStore, loads: Sequence[_Pair]) -> None:
        """Pairs each loop with one that moves the same indices, or else with the likeliest."""
        if len(theirs.loops) != len(ours.loops):
            raise _DifferenceError("loops", _extents(theirs.loops), _extents(ours.loops))
        strides = {
            loop.loop_var: _strides(loop, [pair[side] for pair in loads])
            for side, flat in enumerate((theirs, ours))
            for loop in flat.loops
        }
        keys: list[Callable[[Loop], object]] = [
            lambda loop: (strides[loop.loop_var], ir.constant_int(loop.extent)),
            lambda loop: strides[loop.loop_var],
            lambda loop: ir.constant_int(loop.extent),
            lambda _: None,
        ]
        for key in keys:
            for loop in (each for each in theirs.loops if each.loop_var not in self._loops):
                taken = set(self._loops.values())
                free = (o for o in ours.loops if o.loop_var not in taken and key(o) == key(loop))
                if (partner := next(free, None)) is not None:
                    self._loops[loop.loop_var] = partner.loop_var

    def _compare_loops(self, theirs: FlatStore, ours: FlatStore) -> None:
        own = {loop.loop_var: loop for loop in ours.loops}
        order = [self._loops.get(loop.loop_var) for loop in theirs.loops]
        if set(order) != own.keys():
            left, right = (f"`{flat.target}` in {_extents(flat.loops)}" for flat in (theirs, ours))
            raise _DifferenceError("nests", left, right, "Their stores must share the same loops.")
        for loop, var in zip(theirs.loops, order, strict=True):
            if not _is_zero(self._gap(loop.extent, own[var].extent)):
                raise _DifferenceError("extents", _extents([loop]), _extents([own[var]]))
            self._ranges.bind(var, own[var].extent)
        if not self.loop_order and not ir.all_same(order, list(own)):
            self.loop_order = order

    def _compare_conditions(self, theirs: FlatStore, ours: FlatStore) -> None:
        renamed = [ir.substitute(test, self._loops) for test in theirs.conditions]
        left, right = (
            [test for test in (fold_condition(c, self._ranges) for c in tests) if test is not True]
            for tests in (renamed, ours.conditions)
        )
        if not all(
            any(ir.same(test, other) for other in others)
            for tests, others in ((left, right), (right, left))
            for test in tests
        ):
            wanted, found = (
                f"`{ir.all_of(f.conditions)}`" if f.conditions else "none" for f in (theirs, ours)
            )
            advice = _INIT_ADVICE if ours.is_init else _GUARD_ADVICE
            raise _DifferenceError("conditions", wanted, found, advice)

    def _compare_accesses(self, theirs: Expr, ours: Expr) -> None:
        """Finds the window that an access of theirs stands for. All must agree on it."""
        source, buffer, sides = theirs.source, ours.source, (f"`{theirs}`", f"`{ours}`")
        if source not in set(self._description.params):
            raise _DifferenceError("buffers", *sides, f"{source.name} must be a parameter.")
        if source.scope() != buffer.scope():
            scopes = (f'{b.name} in "{b.scope()}"' for b in (source, buffer))
            raise _DifferenceError("storage scopes", *scopes)
        if (leading := len(ours.indices) - len(theirs.indices)) < 0:
            raise _DifferenceError("numbers of dimensions", *sides)
        indices = list(ours.indices)
        start = indices[:leading] + [
            self._gap(a, b).expr(ir.dtype_of(b))
            for a, b in zip(theirs.indices, indices[leading:], strict=True)
        ]
        if ir.uses(start, self._inner):
            raise _DifferenceError("indices", *sides, _LAYOUT_ADVICE)
        known = self.operands.setdefault(source, OperandWindow(buffer, start))
        users = [name for name, other in self.operands.items() if other.buffer.same_as(buffer)]
        if len(users) != 1 or not known.buffer.same_as(buffer):
            pairs = ", ".join(f"{b.name} for {o.buffer.name}" for b, o in self.operands.items())
            raise _DifferenceError("buffers", *sides, f"Each stands for one of its own: {pairs}.")
        linear = self._ranges.linear
        if not all(
            _is_zero(linear(a) - linear(b)) for a, b in zip(start, known.start, strict=True)
        ):
            offset = f"{source.name} starts at {buffer.name}{known.start} elsewhere."
            raise _DifferenceError("indices", *sides, offset)

    def compare_stores(self, theirs: FlatStore, ours: FlatStore) -> None:
        leaves: list[_Pair] = []
        self._compare_values(theirs.target, ours.target, leaves)
        self._compare_values(theirs.store.value, ours.store.value, leaves)
        loads = [pair for pair in leaves if isinstance(pair[0], ir.Load)]
        self._pair_loops(theirs, ours, loads)
        self._compare_loops(theirs, ours)
        for their_leaf, our_leaf in leaves:
            if isinstance(our_leaf, ir.Load):
                self._compare_accesses(their_leaf, our_leaf)
            elif not _is_zero(self._gap(their_leaf, our_leaf)):
                part = "indices" if ir.variables([their_leaf, our_leaf]) else "constants"
                raise _DifferenceError(part, f"`{their_leaf}`", f"`{our_leaf}`")
        self._compare_conditions(theirs, ours)

    def compare_hoisted_init(self, init: FlatStore) -> None:
        """Refuses an ``init`` of theirs, unless it repeats what has just been stored there."""
        theirs, block = f"`{init.target} = {init.store.value}`", self._block
        operand = self.operands.get(init.store.buffer)
        if any(ir.constant_int(axis.dom.extent) != 1 for axis in block.axes(ir.REDUCE)):
            ours = "only a part of the reduction, which adds to what the earlier parts left"
            raise _DifferenceError("inits", theirs, ours, "Describe the update alone.")
        if block.block.init is None:
            leaves = leaf_blocks(block.func)
            earlier = leaves[: [leaf.is_within(block) for leaf in leaves].index(True)]
            stores = [store for leaf in earlier for store in leaf.stores]
        else:
            stores = ir.collect(block.block.init, tirx.BufferStore)
        last = [store for store in stores if operand and store.buffer.same_as(operand.buffer)][-1:]
        if not last or not ir.same(last[0].value, init.store.value):
            ours = f"the initial value `{last[0].value}`" if last else "none"
            raise _DifferenceError("inits", theirs, ours, "Describe the update alone.")

    def compare_regions(self, stores: Sequence[FlatStore]) -> None:
        """Refuses a parameter that is not used, or that would reach outside the block's buffer."""
        root, ranges = self._description.body.block, Ranges(o for s in stores for o in s.loops)
        declared = {region.source: region.region for region in (*root.reads, *root.writes)}
        variables = {loop.loop_var for flat in stores for loop in flat.loops}
        for source in self._description.params:
            if source not in self.operands:
                raise _DifferenceError(
                    "buffers", f"the unused parameter {source.name}", "no such one"
                )
            is_written = any(flat.store.buffer.same_as(source) for flat in stores)
            if source not in ({own.source for own in root.writes} if is_written else declared):
                advice = "List it in T.reads or T.writes of the description's root block."
                raise _DifferenceError("regions", f"none for {source.name}", "one", advice)
            buffer, start = self.operands[source].buffer, self.operands[source].start
            used = [a.indices for flat in stores for a in ir.accesses(flat.store, source)]
            for dim, span in enumerate(declared[source], -len(source.shape)):
                size, window = (
                    ir.constant_int(span.extent),
                    ranges.window([i[dim] for i in used], variables),
                )
                fits = tirx.And(start[dim] >= 0, start[dim] + span.extent <= buffer.shape[dim])
                is_used = window is not None and _is_zero(window[0]) and window[1] == size
                if not is_used and not self._ranges.analyzer.can_prove(fits):
                    theirs = f"{source.name}{list(source.shape)}"
                    ours = f"less of {buffer.name} from {buffer.name}{start} on"
                    raise _DifferenceError("regions", theirs, ours)


def _compare_nests(matcher: _Matcher, theirs: list[FlatStore], ours: list[FlatStore]) -> None:
    """Raises the first difference between two lists of stores."""
    their_inits, our_inits = ([s for s in stores if s.is_init] for stores in (theirs, ours))
    if our_inits and not their_inits:
        store = f"`{our_inits[0].target} = {our_inits[0].store.value}`"
        raise _DifferenceError("inits", "none", store, _INIT_ADVICE)
    # `blockize` and `decompose_reduction` take an init out of the loops that are compared.
    kept = theirs if our_inits else [flat for flat in theirs if not flat.is_init]
    if [flat.is_init for flat in kept] != [flat.is_init for flat in ours]:
        raise _DifferenceError("numbers of stores", len(kept), len(ours))
    # An update goes before its init, since it tells more of the loops apart.
    for pair in sorted(zip(kept, ours, strict=True), key=lambda pair: pair[0].is_init):
        matcher.compare_stores(*pair)
    for init in [] if our_inits else their_inits:
        matcher.compare_hoisted_init(init)
    matcher.compare_regions(theirs)


def mismatch(block: Cursor, intrinsic: str, description: Func, cause: object) -> ScheduleError:
    """Returns the refusal of a block that differs from a description, which shows them both."""
    both = side_by_side(flattened(description.body), _stores_of(block))
    return ScheduleError(
        f'needs "{block.name}" to match the intrinsic {intrinsic}, but {cause}\n{both}'
    )


def _stores_of(block: Cursor) -> list[FlatStore]:
    """Returns a block's stores. Its own ``init`` stays when its body is replaced."""
    return flattened(ir.guarded(ir.conjuncts(block.node.predicate), block.block.body))


def match_description(block: Cursor, intrinsic: str, description: Func) -> IntrinsicMatch:
    """Returns how a block corresponds to a description, or refuses it with the difference."""
    if not isinstance(description.body, ir.BlockRealize):
        raise ScheduleError(f'needs the description of {intrinsic} to be in T.sblock("root").')
    matcher = _Matcher(block, description)
    try:
        _compare_nests(matcher, flattened(description.body), _stores_of(block))
    except _DifferenceError as difference:
        raise mismatch(block, intrinsic, description, difference) from None
    return IntrinsicMatch(matcher.operands, matcher.loop_order)
