"""Keeps a vectorized loop with conditions, or with a ragged number of lanes, in whole vectors.

Before::

    for j in vectorized(8):
        if j < n: Y[j] = if_then_else(j > 0, X[j - 1], 0)

After::

    tile = masked_load(X[-1:7], 0 < lanes < n)
    for j in vectorized(8): result[j] = Select(j > 0, tile[j], 0)
    masked_store(Y[0:8], result, lanes < n)

TVM would run the first loop lane by lane. And LLVM would access seven lanes as four, two and one.
"""

from collections.abc import Collection, Sequence

import tvm
from tvm import tirx
from tvm.tirx.op import masked_load, masked_store

from tilewright.programs import ir
from tilewright.programs.analysis.linear import INDEX_TYPES, Linear
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Buffer, Expr, LoadOrStore, Stmt, Store
from tilewright.programs.lowering import llvm

from ...instruction_sets import InstructionSet
from ..formulas import like
from ..wide_indices import widened
from .staging import VectorStages, is_lazy
from .vector_code import MAX_DENSE_STRIDE, load, ramp, shuffle

_MAX_NARROW_SIZE = 2**30


def _is_plain(index: Linear) -> bool:
    """Whether an index needs none of the passes that lower arithmetic, which skip addresses."""
    return all(
        (type(x) is tirx.Cast and ir.dtype_of(x.value) in INDEX_TYPES)
        or (type(x) in ir.DIVISIONS and (ir.constant_int(x.b) or 0) > 0)
        for x in ir.collect(index.expr(), (ir.Load, ir.Call, tirx.Cast, tirx.Select, *ir.DIVISIONS))
    )


def _view(stages: VectorStages, buffer: Buffer, start: Linear) -> Buffer:
    """Declares a buffer that starts at an index of another, which may be out of bounds.

    LLVM takes such an address to be undefined, unless it is computed as an integer.
    """
    dtype = ir.dtype_of(buffer)
    origin = tirx.reinterpret("int64", tirx.address_of(buffer[0]))
    address = origin + widened(start.expr()) * numpy_type(dtype).itemsize
    pointer = tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global")
    view = llvm.flat_argument(buffer.name, stages.padded * MAX_DENSE_STRIDE, dtype)
    data = ir.Call(tvm.ir.Op.get("tirx.reinterpret"), [address], ret_ty=pointer)
    stages.stmts.append(tirx.DeclBuffer(view, data=data))
    return view


def _mask_vector(stages: VectorStages, mask: Expr | None, lanes: Sequence[int | None]) -> Expr:
    """Returns a vector with the given lanes of a mask, and false for None or a lane too many."""
    width, zeros = stages.width, tirx.Broadcast(ir.integer(0), stages.width)
    words = like(zeros, 1) if mask is None else load(mask.a.source, Linear(), width)
    picked = shuffle([words, zeros], [width if n is None else min(n, width) for n in lanes])
    return tirx.NE(picked, like(picked, 0))


def _masked_load(
    stages: VectorStages, buffer: Buffer, start: Linear, stride: int, mask: Expr | None
) -> Expr:
    """Loads the lanes that a mask selects, and zeros in the others."""
    count, step, dtype = stages.padded, abs(stride), ir.dtype_of(buffer)
    first = min(0, stride * (count - 1))
    lane_at = {stride * lane - first: lane for lane in range(count)}
    view, chunks = _view(stages, buffer, start + first), []
    for offset in range(0, step * count, count):
        is_read = _mask_vector(stages, mask, [lane_at.get(offset + n) for n in range(count)])
        vector = masked_load(f"{dtype}x{count}", view, *ramp(Linear({}, offset), count), is_read)
        chunks.append(tirx.Select(is_read, vector, like(vector, 0)))
    return stages.to_lanes(chunks[0] if stride == 1 else shuffle(chunks, list(lane_at)))


def _masked_store(stages: VectorStages, store: Store, start: Linear, mask: Expr | None) -> None:
    value, view = stages.to_vector(store.value), _view(stages, store.buffer, start)
    is_written = _mask_vector(stages, mask, range(stages.padded))
    call = masked_store(view, value, *ramp(Linear(), stages.padded), is_written)
    stages.stmts.append(tirx.Evaluate(call))


class _NotMaskableError(Exception):
    """A loop has an access or a statement that must run lane by lane."""


def with_masks(
    stages: VectorStages, registers: Collection[Buffer], spare: Collection[Buffer]
) -> Stmt:
    """Returns a vectorized loop without conditions inside it, or else the loop as it is.

    ``registers`` has the buffers that no other thread sees, and ``spare`` those of them whose
    lanes may hold anything wherever a guard on the lane fails.
    """
    try:
        _Predicator(stages, registers, spare).statement(stages.loop.body, None)
    except _NotMaskableError:
        return stages.loop
    return ir.sequence(stages.stmts)


class _Predicator:
    """Rewrites statements to run under a mask, which is ``tile[lane] != 0``, or None for all."""

    def __init__(
        self, stages: VectorStages, registers: Collection[Buffer], spare: Collection[Buffer]
    ) -> None:
        self._stages, self._registers, self._spare = stages, registers, spare

    def statement(self, stmt: Stmt, mask: Expr | None) -> None:
        if isinstance(stmt, tirx.SeqStmt):
            for part in ir.children(stmt):
                self.statement(part, mask)
        elif isinstance(stmt, tirx.IfThenElse):
            stmt = self._with_uniform_tests_first(stmt) if mask is None else stmt
            if mask is not None or not self._guard_on_memory(stmt):
                self._branch(self._value(stmt.condition, mask), ir.children(stmt), mask)
        elif isinstance(stmt, tirx.BufferStore) and "x" not in ir.dtype_of(stmt.value):
            self._store(stmt, mask)
        else:
            raise _NotMaskableError

    def _with_uniform_tests_first(self, guard: Stmt) -> Stmt:
        """Gives the tests that all lanes agree on an ``if`` of their own: a real branch."""
        tests = ir.conjuncts(guard.condition)
        varying = [test for test in tests if self._stages.varies(test)]
        uniform = [test for test in tests if not self._stages.varies(test)]
        if not (varying and uniform) or guard.else_case is not None or ir.collect(tests, ir.Load):
            return guard
        return ir.guarded(uniform, ir.guarded(varying, guard.then_case))

    def _guard_on_memory(self, guard: Stmt) -> bool:
        """Rewrites a guard on indices so that only a vector which it cuts takes a masked store.

        Returns False for any other ``if``. Masked stores are slow on some CPUs, whatever the mask.
        """
        stages, tests = self._stages, ir.conjuncts(guard.condition)
        forms = list(map(stages.ranges.inequality_form, tests))
        is_linear = all(form and form.split([stages.lane])[0].is_affine for form in forms)
        is_private = all(s.buffer in self._registers for s in ir.collect(guard, tirx.BufferStore))
        if not is_linear or is_private or guard.else_case is not None or not stages.varies(tests):
            return False
        ends = [[ir.substitute(t, {stages.lane: n}) for n in (0, stages.width - 1)] for t in tests]
        before, stages.stmts = stages.stmts, []
        self._branch(guard.condition, [guard.then_case], None)
        cut, stages.stmts = ir.sequence(stages.stmts), []
        self.statement(guard.then_case, None)
        some = tirx.IfThenElse(ir.all_of(tirx.Or(*pair) for pair in ends), cut, None)
        every = ir.all_of(tirx.And(*pair) for pair in ends)
        stages.stmts = [*before, tirx.IfThenElse(every, ir.sequence(stages.stmts), some)]
        return True

    def _branch(self, condition: Expr, sides: list[Stmt], mask: Expr | None) -> None:
        stages = self._stages
        if mask is not None or stages.varies(condition):
            # A side may change what the condition reads, so both masks come first.
            masks = [self._mask(mask, c) for c in (condition, tirx.Not(condition))[: len(sides)]]
            for side, own in zip(sides, masks, strict=True):
                self.statement(side, own)
            return
        before, branches = stages.stmts, [None, None]
        for number, side in enumerate(sides):
            stages.stmts = []
            self.statement(side, None)
            branches[number] = ir.sequence(stages.stmts)
        stages.stmts = [*before, tirx.IfThenElse(condition, *branches)]

    def _mask(self, outer: Expr | None, condition: Expr) -> Expr:
        condition = ir.rewrite(condition, ir.COMPARISONS, self._with_lanes_apart)
        both = condition if outer is None else tirx.And(outer, condition)
        words = self._stages.to_vector(tirx.Cast("int32", both))
        return tirx.NE(words.source[self._stages.lane], ir.integer(0))

    def _with_lanes_apart(self, test: Expr) -> Expr:
        """Compares a constant vector with a scalar, since TVM would compute each lane's index."""
        if (form := self._stages.ranges.inequality_form(test)) is None:
            return test
        lanes, rest = form.split([self._stages.lane])
        if not lanes.terms or not lanes.is_affine:
            return test
        # Beyond the lanes' own range, the limit may be clamped without changing any outcome.
        low, high = (ir.integer(n, "int64") for n in self._stages.ranges.bounds(lanes))
        limit = tirx.Max(tirx.Min(widened((rest * -1).expr()), high + 1), low)
        # Signed indices are widened to 64 bits where sizes are symbolic, which halves a vector.
        dtype = "uint32" if int(low) >= 0 else "int32"
        return tirx.LT(ir.cast(lanes.expr(), dtype), tirx.Cast(dtype, limit))

    def _store(self, store: Store, mask: Expr | None) -> None:
        stages = self._stages
        value, index = self._value(store.value, mask), self._value(store.indices[0], mask)
        store = tirx.BufferStore(store.buffer, value, [index])
        stride, start = stages.stride_of(store)
        is_private = store.buffer in self._registers and stages.is_inside(
            store.buffer, start, stages.width
        )
        if mask is None or (stride == 1 and is_private and store.buffer in self._spare):
            stages.in_lanes(store)
        elif stride == 1 and is_private:
            stages.in_lanes(ir.replace(store, value=tirx.Select(mask, value, store.buffer[index])))
        elif stride == 1 and _is_plain(start):
            _masked_store(stages, store, start, mask)
        else:
            result = stages.to_vector(value).source[stages.lane]
            one_lane = tirx.IfThenElse(mask, ir.replace(store, value=result), None)
            stages.stmts.append(ir.replace(stages.loop, kind=ir.UNROLLED, body=one_lane))

    def _value(self, expr: Expr, mask: Expr | None) -> Expr:
        """Returns an expression that all lanes may evaluate."""
        if not (is_lazy(expr) if mask is None else ir.collect(expr, ir.Load)):
            return expr if mask is None else ir.rewrite(expr, ir.Call, _eager)
        if ir.call_name(expr) == "if_then_else":
            return self._choice(expr, mask)
        if isinstance(expr, tirx.Let) or ir.call_name(expr) == "address_of":
            raise _NotMaskableError
        expr = ir.with_operands(expr, [self._value(x, mask) for x in ir.operands(expr)])
        return self._load(expr, mask) if isinstance(expr, ir.Load) and mask is not None else expr

    def _choice(self, choice: Expr, mask: Expr | None) -> Expr:
        stages, (condition, *sides) = self._stages, ir.operands(choice)
        condition, dtype = self._value(condition, mask), ir.dtype_of(choice)
        # A branch on the part that all lanes agree on often leaves a constant mask.
        uniform = [test for test in ir.conjuncts(condition) if not stages.varies(test)]
        if mask is None and uniform:
            if rest := [test for test in ir.conjuncts(condition) if stages.varies(test)]:
                sides[0] = tirx.if_then_else(ir.all_of(rest), *sides)
            tile = stages.new_tile(stored := "int32" if dtype == "bool" else dtype)
            stores = [tirx.BufferStore(tile, ir.cast(x, stored), [stages.lane]) for x in sides]
            self._branch(ir.all_of(uniform), stores, None)
            return (
                ir.cast(tile[stages.lane], dtype)
                if stages.varies(choice)
                else ir.cast(tile[0], dtype)
            )
        masks = [self._mask(mask, test) for test in (condition, tirx.Not(condition))]
        return tirx.Select(masks[0], *map(self._value, sides, masks))

    def _load(self, element: Expr, mask: Expr) -> Expr:
        stages, buffer, index = self._stages, element.source, element.indices[0]
        if stages.is_inside(buffer, stages.ranges.linear(index)):
            return element
        stride, start = stages.stride_of(element)
        if stride == 0:
            words = load(mask.a.source, Linear(), stages.width)
            is_any = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.or", words)
            value = tirx.if_then_else(tirx.NE(is_any, ir.integer(0)), element, like(element, 0))
            stages.stmts.append(
                tirx.BufferStore(tile := stages.new_tile(ir.dtype_of(value)), value, [0])
            )
            return tile[0]
        if stride is not None and abs(stride) <= MAX_DENSE_STRIDE and _is_plain(start):
            return _masked_load(stages, buffer, start, stride, mask)
        if not 0 < (ir.constant_int(buffer.shape[0]) or 0) <= _MAX_NARROW_SIZE:
            raise _NotMaskableError
        return tirx.BufferLoad(buffer, [tirx.Select(mask, index, like(index, 0))])


def _eager(call: Expr) -> Expr:
    return tirx.Select(*call.args) if ir.call_name(call) == "if_then_else" else call


def with_ragged_accesses(stages: VectorStages, store: Store, isa: InstructionSet) -> None:
    """Appends a store whose lanes are not a power of two, with as few accesses as the CPU allows.

    They are masked, or else two halves that overlap.
    """
    width, half = stages.width, stages.padded // 2

    def start_of(access: LoadOrStore) -> Linear | None:
        stride, start = stages.stride_of(access)
        is_local = ir.buffer_of(access).scope() == "local"  # It may well end up in registers.
        return start if stride == 1 and not is_local else None

    def is_masked(access: LoadOrStore, start: Linear) -> bool:
        itemsize = numpy_type(ir.dtype_of(ir.buffer_of(access))).itemsize
        # Some CPUs with AVX2 take longer for a masked store than for a store of each lane.
        has_avx2_mask = isa.has("avx2") and itemsize >= 4 and isinstance(access, ir.Load)
        return (isa.has("avx512bw") or has_avx2_mask) and _is_plain(start)

    def rule(element: Expr) -> Expr:
        if (start := start_of(element)) is None:
            return element
        if is_masked(element, start):
            return _masked_load(stages, element.source, start, 1, None)
        if width.bit_count() < 3:
            return element
        halves = [load(element.source, start + n, half) for n in (0, width - half)]
        lanes = [*range(half), *range(3 * half - width, 2 * half)]
        return stages.to_lanes(shuffle(halves, lanes))

    # The update of a sum must still read its own element, or its product would not be fused.
    if (start := start_of(store)) is None or not (is_masked(store, start) or width.bit_count() > 2):
        own = tirx.BufferLoad(store.buffer, store.indices)
        stages.in_lanes(ir.rewrite(store, ir.Load, lambda x: x if ir.same(x, own) else rule(x)))
        return
    store = ir.rewrite(store, ir.Load, rule)
    if is_masked(store, start):
        _masked_store(stages, store, start, None)
        return
    tile = stages.to_vector(store.value).source
    for first in (0, width - half):
        part = load(tile, Linear({}, first), half)
        stages.stmts.append(tirx.BufferStore(store.buffer, part, ramp(start + first, half)))
