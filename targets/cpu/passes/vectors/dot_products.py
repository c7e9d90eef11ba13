"""Selects dot-product instructions, which add two or four terms of a sum at once.

Before::

    for u in unrolled(2):
        for j in vectorized(8): held[j] += int32(A[k + u]) * int32(B[16 * k + 2 * j + u])

After::

    held[0:8] += pmaddwd(broadcast(A[k : k + 2]), B[16 * k : 16 * k + 16])

``pmaddwd`` takes pairs of int16, and VNNI's ``vpdpbusd`` takes quads of an unsigned and a signed
byte. If both factors are signed bytes, one is sign-flipped, which adds 128 to it, and the excess
that this adds to the sum is subtracted. Arm's ``sdot`` and ``udot`` take quads of bytes of one
type, so there it is an unsigned factor beside a signed one that is flipped. No instruction
saturates, so results are exact over the whole range of the types. ``vdpbf16ps`` takes pairs of
bfloat16.
"""

from dataclasses import dataclass, replace

import tvm
from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.intervals import fits, interval_of
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ....passes.tails import is_straight_line
from ...instruction_sets import InstructionSet
from ...micro_kernels import VDPBF16PS, VPDPBUSD, DotInstruction, dot_instructions
from ..formulas import converted, element_type, like
from .dot_factors import narrow_factors
from .vector_code import load, next_power_of_two, perfect_nest, ramp, shuffle

_MAX_ROW_VECTORS = 64
"""The longest row, in vectors, that ``_quads_with_row_sums`` takes, since it unrolls the sum."""
_BFLOAT16_DOT = """
declare {sums} @{intrinsic}({sums}, {pairs}, {pairs})
define {sums} @tilewright_bfloat16_dot_{lanes}({sums} %total, {words} %a, {words} %b) {{
  %x = bitcast {words} %a to {pairs}
  %y = bitcast {words} %b to {pairs}
  %sum = call {sums} @{intrinsic}({sums} %total, {pairs} %x, {pairs} %y)
  ret {sums} %sum
}}
"""
"""TVM cannot name LLVM's type ``bfloat``, so this function, which is inlined, takes integers."""


def plus_products(instruction: DotInstruction, total: Expr, a: Expr, b: Expr) -> Expr:
    """Returns ``total`` plus, in each lane, the products of the operands' terms."""
    dtype = ir.dtype_of(total)
    lanes = int(dtype.partition("x")[2])
    if instruction is VDPBF16PS:
        words = (tirx.reinterpret(f"int32x{lanes}", operand) for operand in (a, b))
        return tirx.call_pure_extern(dtype, f"tilewright_bfloat16_dot_{lanes}", total, *words)
    if instruction.accumulates:
        return tirx.call_llvm_pure_intrin(dtype, instruction.intrinsics[lanes], total, a, b)
    return tirx.Add(total, tirx.call_llvm_pure_intrin(dtype, instruction.intrinsics[lanes], a, b))


def with_imported_instructions(body: Stmt) -> Stmt:
    """Adds the definitions of the functions that ``plus_products`` has called."""
    calls = (c for c in ir.collect(body, ir.Call) if ir.call_name(c) == "call_pure_extern")
    called = {str(call.args[0].value) for call in calls}
    for lanes, intrinsic in VDPBF16PS.intrinsics.items():
        if f"tilewright_bfloat16_dot_{lanes}" in called:
            types = {"sums": f"<{lanes} x float>", "words": f"<{lanes} x i32>"}
            text = _BFLOAT16_DOT.format(
                **types, pairs=f"<{2 * lanes} x bfloat>", lanes=lanes, intrinsic=intrinsic
            )
            body = tirx.AttrStmt("default", "pragma_import_llvm", tvm.ir.StringImm(text), body)
    return body


def _sign_flipped(value: Expr) -> Expr:
    """Flips the top bits of bytes.

    An int8 that is then read as a uint8 has gained 128, and a uint8 read as an int8 has lost 128.
    """
    return value ^ like(value, -128 if element_type(value) == "int8" else 128)


def _with_zeros(vector: Expr, count: int, is_kept: list[bool]) -> Expr:
    """Extends a vector of ``count`` lanes. Lane n is kept if ``is_kept[n]``, and else zero."""
    zeros = tirx.Broadcast(ir.cast(0, ir.dtype_of(vector).partition("x")[0]), len(is_kept))
    return shuffle([vector, zeros], [n if keeps else count for n, keeps in enumerate(is_kept)])


@dataclass(frozen=True)
class _DotFactor:
    """One of the two values that a dot product multiplies."""

    value: Expr
    dtype: str
    element: Expr
    """The load in the value that moves with the terms."""
    start: Linear
    has_lanes: bool
    """Whether each lane reads its own elements. If not, the factor is broadcast."""

    @property
    def buffer(self) -> Buffer:
        return self.element.source

    def terms(self, first: Linear, count: int) -> Expr:
        """Returns the value of some consecutive terms, in the type that they are stored in."""

        def of(expr: Expr) -> Expr:
            if expr.same_as(self.element):
                return load(self.buffer, first, count)
            if not any(map(self.element.same_as, ir.collect(expr, ir.Load))):
                return tirx.Broadcast(expr, count) if count > 1 else expr
            parts = list(map(of, ir.operands(expr)))
            is_cast = isinstance(expr, tirx.Cast)
            return converted(parts[0], ir.dtype_of(expr)) if is_cast else type(expr)(*parts)

        return converted(of(self.value), self.dtype.replace("bfloat16", "uint16"))


@dataclass(frozen=True)
class _DotProduct:
    """A tile of updates ``accumulator += a * b``, each of which fits one instruction."""

    tile: list[Loop]
    """The unrolled loops around the instruction."""
    sums: Buffer
    """The accumulator."""
    offset: Linear
    """The index in the accumulator of the first lane."""
    factors: list[_DotFactor]
    instruction: DotInstruction
    terms: int
    """How many terms of the group exist. At the end of a ragged sum, the others are zeros."""
    used: int
    """How many lanes hold results."""

    @property
    def group(self) -> int:
        return self.instruction.terms

    @property
    def lanes(self) -> int:
        """The instruction's int32 lanes: ``used``, rounded up to a power of two of at least 4."""
        return max(4, next_power_of_two(self.used))

    def _padded(self, vector: Expr, per_lane: int) -> Expr:
        """Repeats a vector of ``per_lane`` elements for each used lane, to fill all the lanes."""
        lanes = [n % (self.used * per_lane) for n in range(self.lanes * per_lane)]
        repeated = [vector] * -(-self.lanes // self.used)
        return vector if self.used == self.lanes else shuffle(repeated, lanes)

    def operand(self, factor: _DotFactor, dtype: str, flip: bool = False) -> Expr:
        """Loads a factor as the instruction takes it, with the sign bits flipped if ``flip``."""
        count = self.group * (self.used if factor.has_lanes else 1)
        read = count - self.group + self.terms
        vector = factor.terms(factor.start, read)
        if read < count:
            vector = _with_zeros(vector, read, [n % self.group < self.terms for n in range(count)])
        vector = ir.cast(vector, f"int16x{count}") if dtype == "int16" else vector
        vector = _sign_flipped(vector) if flip else vector
        if factor.has_lanes:
            words = tirx.reinterpret(f"int32x{self.lanes}", self._padded(vector, self.group))
        else:
            words = tirx.Broadcast(tirx.reinterpret("int32", vector), self.lanes)
        return self.as_type(words, dtype)

    def plus_excess(self, total: Expr, signed: Expr) -> Expr:
        """Adds what flipping the other factor adds to the products: ±128 times each quad's sum."""
        top_bits = tirx.Broadcast(tirx.const(0x80808080 - 2**32, "int32"), self.lanes)
        bias = self.as_type(top_bits, self.instruction.operands[0])
        return plus_products(self.instruction, total, bias, signed)

    def as_type(self, words: Expr, dtype: str) -> Expr:
        return tirx.reinterpret(f"{dtype}x{self.lanes * self.group}", words)

    def is_spatial(self, loop: Loop) -> bool:
        """Whether a loop moves to other elements of the accumulator."""
        return ir.uses([self.offset.expr()], {loop.loop_var})

    @property
    def total(self) -> Expr:
        """The accumulator's current value."""
        return self._padded(load(self.sums, self.offset, self.used), 1)

    def store(self, total: Expr) -> Stmt:
        """Returns the tile's loops around a store of the used lanes of ``total``."""
        value = total if self.used == self.lanes else shuffle([total], range(self.used))
        return ir.nest(self.tile, tirx.BufferStore(self.sums, value, ramp(self.offset, self.used)))


def _match_dot(stmt: Stmt, isa: InstructionSet) -> _DotProduct | None:
    """Returns the dot product that a nest of unrolled and vectorized loops is, or None.

    The lanes must be adjacent in the accumulator, and each factor must either be the same for all
    lanes or hold each lane's group of terms side by side.
    """
    loops, store = perfect_nest(stmt)
    is_vector = (
        bool(loops) and loops[-1].kind == ir.VECTORIZED and all(map(is_straight_line, loops))
    )
    if not is_vector or not (narrow := narrow_factors(store)) or ir.collect(store.indices, ir.Load):
        return None
    *outer, lane = loops
    # The loops that do not move the accumulator may run over the terms.
    moving = [o.loop_var for o in outer if not ir.uses(store.indices, [o.loop_var])][-1:]
    loads: list[Expr] = [
        x.value if isinstance(x.value, ir.Load) else x.moving_load([*moving, lane.loop_var])
        for x in narrow
    ]
    if any(x is None or ir.collect(x.indices, ir.Load) for x in loads):
        return None
    forms = [Ranges().linear(access.indices[0]) for access in (store, *loads)]

    def strides(loop: Loop) -> list[int | None]:
        """Returns a loop's strides in the accumulator and the two factors; None if not affine."""
        moving = [form.split({loop.loop_var})[0] for form in forms]
        return [m.terms.get(loop.loop_var, 0) if m.is_affine else None for m in moving]

    written, *read = strides(lane)
    group = max(stride or 0 for stride in read)
    usable = [x for x in dot_instructions([x.dtype for x in narrow], isa) if x.terms == group]
    if not usable or written != 1 or not {*read} <= {0, group}:
        return None
    term_loops = [o for o in outer if int(o.extent) <= group and strides(o) == [0, 1, 1]][-1:]
    inside = [loop.loop_var for loop in (*term_loops, lane)]
    offset, *starts = (form.split(inside)[1] for form in forms)
    factors = [
        _DotFactor(*factor, x, start, bool(stride))
        for factor, x, start, stride in zip(narrow, loads, starts, read, strict=True)
    ]
    if any(ir.uses(x.terms(Linear(), 1), inside) for x in factors):
        return None
    tile = [loop for loop in outer if all(loop is not o for o in term_loops)]
    terms = int(term_loops[0].extent) if term_loops else 1
    return _DotProduct(tile, store.buffer, offset, factors, usable[0], terms, int(lane.extent))


def _pairs(dot: _DotProduct) -> Stmt:
    """Returns the tile's updates as an instruction that takes pairs of 16-bit values."""
    dtype = dot.instruction.operands[0].replace("bfloat16", "uint16")
    operands = [dot.operand(factor, dtype) for factor in dot.factors]
    return dot.store(plus_products(dot.instruction, dot.total, *operands))


def _quads_with_row_sums(dot: _DotProduct, around: list[Loop], flipped: set[Buffer]) -> Stmt | None:
    """Returns int8 updates as ``vpdpbusd``, with the excess subtracted before the loop.

    The factor that varies by lane is flipped. The excess is then 128 times the sum of the other
    factor's row, which is added up in whole vectors. Returns None unless that row is contiguous and
    of a small constant length.
    """
    row, column = sorted(dot.factors, key=lambda factor: factor.has_lanes)
    width, size = (
        dot.group * dot.lanes,
        dot.group * sum(ir.constant_int(o.extent) or 0 for o in around),
    )
    if not 0 < size <= _MAX_ROW_VECTORS * width or row.has_lanes == column.has_lanes:
        return None
    moving, start = row.start.split({reduction_var := around[0].loop_var})
    are_signed = all(isinstance(x.value, ir.Load) and x.dtype == "int8" for x in dot.factors)
    is_whole_row = moving.terms == {reduction_var: dot.group} and dot.terms == dot.group
    if not (are_signed and is_whole_row and all(map(dot.is_spatial, dot.tile))):
        return None
    flipped.add(column.buffer)
    operands = dot.operand(column, "uint8", flip=True), dot.operand(row, "int8")
    update = dot.store(plus_products(VPDPBUSD, dot.total, *operands))
    sums = tirx.Broadcast(ir.cast(0, "int32"), dot.lanes)
    for first in range(0, size, width):
        count = min(width, size - first)
        piece = load(row.buffer, start + first, count)
        if count < width:
            piece = _with_zeros(piece, count, [n < count for n in range(width)])
        sums = dot.plus_excess(sums, piece)
    excess = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", sums)
    corrected = tirx.Sub(dot.total, tirx.Broadcast(excess, dot.lanes))
    return ir.sequence([dot.store(corrected), ir.nest(around, update)])


def _quads(
    dot: _DotProduct, around: list[Loop], registers: list[Buffer], flipped: set[Buffer]
) -> Stmt:
    """Returns the updates as an instruction on bytes, inside the reduction loops ``around``.

    If a factor has the wrong signedness for the instruction, it is flipped, and the excess is
    accumulated beside the sum and subtracted after the loops.
    """

    def loops_of(factor: _DotFactor) -> list[Loop]:
        return [loop for loop in dot.tile if ir.uses(factor.value, [loop.loop_var])]

    def cost_of_flipping(f: _DotFactor) -> tuple[bool, bool, bool, int]:
        return f.dtype == "int8", f.buffer not in flipped, f.has_lanes, -ir.trip_count(loops_of(f))

    first, second = sorted(dot.factors, key=cost_of_flipping)
    first_type, second_type = dot.instruction.operands
    flip = not fits(interval_of(first.value), first_type)
    a, b = dot.operand(first, first_type, flip), dot.operand(second, second_type)
    update = dot.store(plus_products(dot.instruction, dot.total, a, b))
    if not flip:
        return ir.nest(around, update)
    # The excess depends only on the second factor, so the rows that share that factor share it.
    spatial = list(filter(dot.is_spatial, dot.tile))
    reductions = [loop for loop in dot.tile if not dot.is_spatial(loop)]
    columns = list(filter(dot.is_spatial, loops_of(second)))
    offset, size = Linear(), dot.lanes
    for loop in columns:
        offset, size = offset + Linear({loop.loop_var: size}), size * int(loop.extent)
    registers.append(excess := ir.new_buffer("excess", [size], "int32", "local"))

    def set_to(value: Expr) -> Stmt:
        return tirx.BufferStore(excess, value, ramp(offset, dot.lanes))

    so_far, zero = load(excess, offset, dot.lanes), tirx.Broadcast(ir.cast(0, "int32"), dot.lanes)
    accumulate = ir.nest([*reductions, *columns], set_to(dot.plus_excess(so_far, b)))
    loops = ir.nest(around, ir.sequence([update, accumulate]))
    correction = replace(dot, tile=spatial).store(tirx.Sub(dot.total, so_far))
    return ir.sequence([ir.nest(columns, set_to(zero)), loops, correction])


def _distributed(stmt: Stmt) -> list[Stmt]:
    """Distributes loops over a sequence of updates, as peeling leaves for a ragged tile.

    Returns one nest for each update, or else the statement alone. The terms of a sum may come in
    any order.
    """
    loops, body = perfect_nest(stmt)
    parts = ir.statements_of(body)
    factors = [narrow_factors(perfect_nest(part)[1]) for part in parts]
    # With only one load of a sum in each part, nothing else depends on what another part writes.
    sums = {store.buffer for store in ir.collect(stmt, tirx.BufferStore)} if all(factors) else set()
    are_independent = sums and sum(x.source in sums for x in ir.collect(stmt, ir.Load)) == len(
        parts
    )
    return [ir.nest(loops, part) for part in parts] if loops and are_independent else [stmt]


def _match_reduction(stmt: Stmt, isa: InstructionSet) -> tuple[_DotProduct, list[Loop]] | None:
    """Returns a tile's dot product, with the serial reduction loop around it if there is one."""
    is_serial = isinstance(stmt, tirx.For) and stmt.kind == ir.SERIAL
    dot = _match_dot(stmt.body if is_serial else stmt, isa)
    if dot is None or (is_serial and dot.is_spatial(stmt)):
        return None
    return dot, [stmt] * is_serial


def with_dot_products(
    stmt: Stmt, isa: InstructionSet, registers: list[Buffer], flipped: set[Buffer]
) -> Stmt:
    """Rewrites each sum of narrow products that matches an instruction.

    Appends new local buffers to ``registers``. Adds to ``flipped`` the buffers that are flipped at
    each load, and so are better stored flipped.
    """

    def rewritten(part: Stmt) -> Stmt:
        if (found := _match_reduction(part, isa)) is None:
            return ir.map_children(part, lambda x: with_dot_products(x, isa, registers, flipped))
        dot, around = found
        if dot.group == 2:
            return ir.nest(around, _pairs(dot))
        is_vnni = dot.instruction is VPDPBUSD
        by_rows = _quads_with_row_sums(dot, around, flipped) if is_vnni else None
        return _quads(dot, around, registers, flipped) if by_rows is None else by_rows

    parts = _distributed(stmt)
    is_split = len(parts) > 1 and any(_match_reduction(part, isa) for part in parts)
    return ir.sequence(map(rewritten, parts)) if is_split else rewritten(stmt)


def store_sign_flipped(body: Stmt, temporaries: set[Buffer]) -> Stmt:
    """Stores these buffers sign-flipped, and flips them back at each load.

    LLVM cancels the flip at a load against the dot product's own, so the inner loop has neither.
    """

    def at_store(stmt: Stmt) -> Stmt:
        is_flipped = isinstance(stmt, tirx.BufferStore) and stmt.buffer in temporaries
        return ir.replace(stmt, value=_sign_flipped(stmt.value)) if is_flipped else stmt

    if not temporaries:
        return body
    body = ir.rewrite(body, ir.Load, lambda x: _sign_flipped(x) if x.source in temporaries else x)
    return ir.transform(body, at_store)
