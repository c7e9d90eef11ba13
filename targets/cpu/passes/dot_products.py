"""Selects integer dot-product instructions, which add two or four terms of a sum at once.

Before::

    for u in unrolled(2):
        for j in vectorized(8): held[j] += int32(A[k + u]) * int32(B[16 * k + 2 * j + u])

After::

    held[0:8] += pmaddwd(broadcast(A[k : k + 2]), B[16 * k : 16 * k + 16])

``pmaddwd`` takes pairs of int16, and VNNI's ``vpdpbusd`` takes quads of an unsigned and a signed
byte. If both factors are signed bytes, one is sign-flipped, which adds 128 to it, and the excess
that this adds to the sum is subtracted. Neither instruction saturates, so results are exact over
the whole range of the types.
"""

from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt

from ...passes.tails import is_straight_line
from ..instruction_sets import InstructionSet
from .vectors.vector_code import load, perfect_nest, ramp, shuffle

PAIRS, QUADS = 2, 4
NARROW_INTEGERS = ("int8", "uint8", "int16")
_MAX_ROW_VECTORS = 64
"""The longest row, in vectors, that ``_quads_with_row_sums`` takes, since it unrolls the sum."""
_PMADDWD = {
    4: "llvm.x86.sse2.pmadd.wd",
    8: "llvm.x86.avx2.pmadd.wd",
    16: "llvm.x86.avx512.pmaddw.d.512",
}
"""LLVM's name of the instruction, by its number of int32 lanes."""


def narrow_factors(store: Stmt) -> list[Expr] | None:
    """Returns the two loads of ``c += int32(a) * int32(b)`` if both fit in int16, else None."""
    update = as_update(store) if isinstance(store, tirx.BufferStore) else None
    if update is None or update.operator is not tirx.Add or ir.dtype_of(store.buffer) != "int32":
        return None
    factors = ir.operands(update.term) if isinstance(update.term, tirx.Mul) else []
    loads = [f.value for f in factors if isinstance(f, tirx.Cast) and isinstance(f.value, ir.Load)]
    fits = len(loads) == 2 and all(ir.dtype_of(x) in NARROW_INTEGERS for x in loads)
    return loads if fits else None


def terms_per_instruction(dtypes: list[str], isa: InstructionSet) -> int:
    """Returns how many terms one instruction can add for factors of these types: 4, 2 or 1."""
    if isa.has_byte_dots and "int8" in dtypes and "int16" not in dtypes:
        return QUADS
    return PAIRS if isa.architecture == "x86_64" else 1


def sum_of_quads(total: Expr, unsigned: Expr, signed: Expr, lanes: int) -> Expr:
    """Returns ``vpdpbusd``: ``total`` plus, in each lane, four products of bytes."""
    name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, total, unsigned, signed)


def _sign_flipped(value: Expr) -> Expr:
    """Flips the sign bits of int8 values. Read as uint8, they are then the values plus 128."""
    sign, lanes = tirx.const(-128, "int8"), ir.dtype_of(value).partition("x")[2]
    return value ^ (tirx.Broadcast(sign, int(lanes)) if lanes else sign)


def _with_zeros(vector: Expr, count: int, is_kept: list[bool]) -> Expr:
    """Extends a vector of ``count`` lanes. Lane n is kept if ``is_kept[n]``, and else zero."""
    zeros = tirx.Broadcast(ir.cast(0, ir.dtype_of(vector).partition("x")[0]), len(is_kept))
    return shuffle([vector, zeros], [n if keeps else count for n, keeps in enumerate(is_kept)])


@dataclass(frozen=True)
class _DotFactor:
    """One of the two loads that a dot product multiplies."""

    buffer: Buffer
    start: Linear
    has_lanes: bool
    """Whether each lane reads its own elements. If not, the factor is broadcast."""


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
    group: int
    """How many terms the instruction adds in each lane: ``PAIRS`` or ``QUADS``."""
    terms: int
    """How many terms of the group exist. At the end of a ragged sum, the others are zeros."""
    used: int
    """How many lanes hold results."""

    @property
    def lanes(self) -> int:
        """The instruction's int32 lanes: ``used``, rounded up to a power of two of at least 4."""
        return max(4, 1 << (self.used - 1).bit_length())

    def _padded(self, vector: Expr, per_lane: int) -> Expr:
        """Repeats a vector of ``per_lane`` elements for each used lane, to fill all the lanes."""
        lanes = [n % (self.used * per_lane) for n in range(self.lanes * per_lane)]
        repeated = [vector] * -(-self.lanes // self.used)
        return vector if self.used == self.lanes else shuffle(repeated, lanes)

    def operand(self, factor: _DotFactor, dtype: str, flip: bool = False) -> Expr:
        """Loads a factor as the instruction takes it, with the sign bits flipped if ``flip``."""
        count = self.group * (self.used if factor.has_lanes else 1)
        read = count - self.group + self.terms
        vector = load(factor.buffer, factor.start, read)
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
        """Adds 128 times each quad's sum: what flipping the other factor adds to the products."""
        all_128 = tirx.Broadcast(tirx.const(0x80808080 - 2**32, "int32"), self.lanes)
        return sum_of_quads(total, self.as_type(all_128, "uint8"), signed, self.lanes)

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
    if not loops or not all(map(is_straight_line, loops)) or not (loads := narrow_factors(store)):
        return None
    *outer, lane = loops
    forms = [Ranges().linear(access.indices[0]) for access in (store, *loads)]
    if lane.kind != ir.VECTORIZED or ir.collect([x.indices for x in (store, *loads)], ir.Load):
        return None

    def strides(loop: Loop) -> list[int | None]:
        """Returns a loop's strides in the accumulator and the two factors; None if not affine."""
        moving = [form.split({loop.loop_var})[0] for form in forms]
        return [m.terms.get(loop.loop_var, 0) if m.is_affine else None for m in moving]

    allowed = {PAIRS, terms_per_instruction(list(map(ir.dtype_of, loads)), isa)}
    written, *read = strides(lane)
    group = max(stride or 0 for stride in read)
    if 1 in allowed or written != 1 or group not in allowed or not {*read} <= {0, group}:
        return None
    term_loops = [o for o in outer if int(o.extent) <= group and strides(o) == [0, 1, 1]][-1:]
    offset, *starts = (form.split({o.loop_var for o in (*term_loops, lane)})[1] for form in forms)
    factors = [
        _DotFactor(x.source, start, bool(stride))
        for x, start, stride in zip(loads, starts, read, strict=True)
    ]
    tile = [loop for loop in outer if all(loop is not o for o in term_loops)]
    terms = int(term_loops[0].extent) if term_loops else 1
    return _DotProduct(tile, store.buffer, offset, factors, group, terms, int(lane.extent))


def _pairs(dot: _DotProduct) -> Stmt:
    """Returns the tile's updates as ``pmaddwd``."""
    operands = [dot.operand(factor, "int16") for factor in dot.factors]
    products = tirx.call_llvm_pure_intrin(f"int32x{dot.lanes}", _PMADDWD[dot.lanes], *operands)
    return dot.store(tirx.Add(dot.total, products))


def _quads_with_row_sums(dot: _DotProduct, around: list[Loop], flipped: set[Buffer]) -> Stmt | None:
    """Returns int8 updates as ``vpdpbusd``, with the excess subtracted before the loop.

    The factor that varies by lane is flipped. The excess is then 128 times the sum of the other
    factor's row, which is added up in whole vectors. Returns None unless that row is contiguous and
    of a small constant length.
    """
    row, column = sorted(dot.factors, key=lambda factor: factor.has_lanes)
    width, size = QUADS * dot.lanes, QUADS * sum(ir.constant_int(o.extent) or 0 for o in around)
    if not 0 < size <= _MAX_ROW_VECTORS * width or row.has_lanes == column.has_lanes:
        return None
    moving, start = row.start.split({reduction_var := around[0].loop_var})
    are_signed = {ir.dtype_of(factor.buffer) for factor in dot.factors} == {"int8"}
    is_whole_row = moving.terms == {reduction_var: QUADS} and dot.terms == QUADS
    if not (are_signed and is_whole_row and all(map(dot.is_spatial, dot.tile))):
        return None
    flipped.add(column.buffer)
    operands = dot.operand(column, "uint8", flip=True), dot.operand(row, "int8")
    update = dot.store(sum_of_quads(dot.total, *operands, dot.lanes))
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


def _quads(dot: _DotProduct, around: list[Loop], registers: list[Buffer]) -> Stmt:
    """Returns the updates as ``vpdpbusd``, inside the reduction loops ``around``.

    The instruction needs one unsigned factor. If both are signed, one is flipped, and the excess is
    accumulated beside the sum and subtracted after the loops.
    """
    first, second = sorted(
        dot.factors, key=lambda f: (ir.dtype_of(f.buffer) == "int8", f.has_lanes)
    )
    flip = ir.dtype_of(first.buffer) == "int8"
    unsigned, signed = dot.operand(first, "uint8", flip), dot.operand(second, "int8")
    update = dot.store(sum_of_quads(dot.total, unsigned, signed, dot.lanes))
    if not flip:
        return ir.nest(around, update)
    # The excess depends only on the second factor, so the rows that share that factor share it.
    spatial = list(filter(dot.is_spatial, dot.tile))
    reductions = [loop for loop in dot.tile if not dot.is_spatial(loop)]
    columns = [loop for loop in spatial if ir.uses([second.start.expr()], {loop.loop_var})]
    offset, size = Linear(), dot.lanes
    for loop in columns:
        offset, size = offset + Linear({loop.loop_var: size}), size * int(loop.extent)
    registers.append(excess := ir.new_buffer("excess", [size], "int32", "local"))

    def set_to(value: Expr) -> Stmt:
        return tirx.BufferStore(excess, value, ramp(offset, dot.lanes))

    so_far, zero = load(excess, offset, dot.lanes), tirx.Broadcast(ir.cast(0, "int32"), dot.lanes)
    accumulate = ir.nest([*reductions, *columns], set_to(dot.plus_excess(so_far, signed)))
    loops = ir.nest(around, ir.sequence([update, accumulate]))
    correction = replace(dot, tile=spatial).store(tirx.Sub(dot.total, so_far))
    return ir.sequence([ir.nest(columns, set_to(zero)), loops, correction])


def _distributed(stmt: Stmt) -> list[Stmt]:
    """Distributes loops over a sequence of updates, as peeling leaves for a ragged tile.

    Returns one nest for each update, or else the statement alone. Reordering is safe because the
    sums are of integers.
    """
    loops, body = perfect_nest(stmt)
    parts = ir.statements_of(body)
    factors = [narrow_factors(perfect_nest(part)[1]) for part in parts]
    # The factors are narrower than the sums, so they are other buffers. With only three loads in
    # each part, no index loads anything, and so no factor depends on what another part writes.
    are_independent = all(factors) and len(ir.collect(stmt, ir.Load)) == 3 * len(parts)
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
    """Rewrites each sum of narrow integer products that matches an instruction.

    Appends new local buffers to ``registers``. Adds to ``flipped`` the buffers that are flipped at
    each load, and so are better stored flipped.
    """

    def rewritten(part: Stmt) -> Stmt:
        if (found := _match_reduction(part, isa)) is None:
            return ir.map_children(part, lambda x: with_dot_products(x, isa, registers, flipped))
        dot, around = found
        if dot.group == PAIRS:
            return ir.nest(around, _pairs(dot))
        by_rows = _quads_with_row_sums(dot, around, flipped)
        return _quads(dot, around, registers) if by_rows is None else by_rows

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
