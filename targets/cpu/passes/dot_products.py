"""Integer dot products: two or four steps of a sum of products in one instruction.

Before::

    for u in unrolled(2):
        for j in vectorized(8): held[j] += int32(A[k + u]) * int32(B[16 * k + 2 * j + u])

After::

    held[0:8] += pmaddwd(broadcast(A[k : k + 2]), B[16 * k : 16 * k + 16])

Neither instruction saturates, so results are exact over the whole range of the types.
"""

from dataclasses import dataclass, replace

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear, Ranges
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.ir import Buffer, Expr, Loop, Stmt
from tilewright.programs.lowering import llvm

from ...passes.tails import is_static
from ..instruction_sets import InstructionSet
from .vector_code import load, perfect_nest, run_of, shuffle

PAIRS, QUADS = 2, 4
_MOST_VECTORS_IN_A_ROW = 64
"""Its sum is unrolled."""
_PAIRWISE = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def narrow_factors(store: Stmt) -> list[Expr] | None:
    """The two loads, if a store adds their product to an int32 and both fit in an int16."""
    update = as_update(store) if isinstance(store, tirx.BufferStore) else None
    if update is None or update.operator is not tirx.Add or ir.dtype_of(store.buffer) != "int32":
        return None
    factors = ir.operands(update.term) if isinstance(update.term, tirx.Mul) else []
    loads = [f.value for f in factors if isinstance(f, tirx.Cast) and isinstance(f.value, ir.Load)]
    fits = len(loads) == 2 and all(ir.dtype_of(x) in ("int8", "uint8", "int16") for x in loads)
    return loads if fits else None


def group_for(dtypes: list[str], isa: InstructionSet) -> int:
    """How many steps one instruction can take."""
    if isa.has_byte_dots and "int8" in dtypes and "int16" not in dtypes:
        return QUADS
    return PAIRS if isa.architecture == "x86_64" else 1


def sum_of_quads(total: Expr, unsigned: Expr, signed: Expr, lanes: int) -> Expr:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, total, unsigned, signed)


def _flipped(value: Expr) -> Expr:
    """Signed bytes plus 128, which read as unsigned ones."""
    sign, lanes = tirx.const(-128, "int8"), ir.dtype_of(value).partition("x")[2]
    return value ^ (tirx.Broadcast(sign, int(lanes)) if lanes else sign)


def _with_zeros(vector: Expr, count: int, is_kept: list[bool]) -> Expr:
    """A longer vector, from one of ``count`` lanes."""
    zeros = tirx.Broadcast(ir.cast(0, ir.dtype_of(vector).partition("x")[0]), len(is_kept))
    return shuffle([vector, zeros], [n if keeps else count for n, keeps in enumerate(is_kept)])


@dataclass(frozen=True)
class _Factor:
    buffer: Buffer
    start: Linear
    has_lanes: bool


@dataclass(frozen=True)
class _Dot:
    tile: list[Loop]
    held: Buffer
    cell: Linear
    factors: list[_Factor]
    group: int
    taken: int
    """The steps of the group that are there. At a ragged end, zeros stand for the others."""
    used: int
    """The lanes that hold results."""

    @property
    def lanes(self) -> int:
        return max(4, 1 << (self.used - 1).bit_length())

    def _widened(self, vector: Expr, each: int) -> Expr:
        lanes = [n % (self.used * each) for n in range(self.lanes * each)]
        return (
            vector
            if self.used == self.lanes
            else shuffle([vector] * -(-self.lanes // self.used), lanes)
        )

    def operand(self, factor: _Factor, dtype: str, flips: bool = False) -> Expr:
        count = self.group * (self.used if factor.has_lanes else 1)
        read = count - self.group + self.taken
        vector = load(factor.buffer, factor.start, read)
        if read < count:
            vector = _with_zeros(vector, read, [n % self.group < self.taken for n in range(count)])
        vector = ir.cast(vector, f"int16x{count}") if dtype == "int16" else vector
        vector = _flipped(vector) if flips else vector
        if factor.has_lanes:
            words = tirx.reinterpret(f"int32x{self.lanes}", self._widened(vector, self.group))
        else:
            words = tirx.Broadcast(tirx.reinterpret("int32", vector), self.lanes)
        return self.as_type(words, dtype)

    @property
    def sign_bits(self) -> Expr:
        return tirx.Broadcast(tirx.const(0x80808080 - 2**32, "int32"), self.lanes)

    def as_type(self, words: Expr, dtype: str) -> Expr:
        return tirx.reinterpret(f"{dtype}x{self.lanes * self.group}", words)

    @property
    def total(self) -> Expr:
        return self._widened(load(self.held, self.cell, self.used), 1)

    def stored(self, total: Expr) -> Stmt:
        value = total if self.used == self.lanes else shuffle([total], range(self.used))
        return ir.nest(self.tile, tirx.BufferStore(self.held, value, run_of(self.cell, self.used)))


def _dot_at(stmt: Stmt, isa: InstructionSet) -> _Dot | None:
    loops, store = perfect_nest(stmt)
    if not loops or not all(map(is_static, loops)) or not (loads := narrow_factors(store)):
        return None
    *outer, lane = loops
    forms = [Ranges().linear(access.indices[0]) for access in (store, *loads)]
    if lane.kind != ir.VECTORIZED or ir.collect([x.indices for x in (store, *loads)], ir.Load):
        return None

    def steps(loop: Loop) -> list[int | None]:
        moving = [form.split({loop.loop_var})[0] for form in forms]
        return [m.terms.get(loop.loop_var, 0) if m.is_affine else None for m in moving]

    allowed = {PAIRS, group_for(list(map(ir.dtype_of, loads)), isa)}
    across = steps(lane)
    group = max(moves or 0 for moves in across[1:])
    if 1 in allowed or across[0] != 1 or group not in allowed or not {*across[1:]} <= {0, group}:
        return None
    step = [o for o in outer if int(o.extent) <= group and steps(o) == [0, 1, 1]][-1:]
    cell, *starts = (form.split({o.loop_var for o in (*step, lane)})[1] for form in forms)
    factors = [
        _Factor(x.source, start, bool(moves))
        for x, start, moves in zip(loads, starts, across[1:], strict=True)
    ]
    tile = [loop for loop in outer if all(loop is not o for o in step)]
    taken = int(step[0].extent) if step else 1
    return _Dot(tile, store.buffer, cell, factors, group, taken, int(lane.extent))


def _in_pairs(dot: _Dot) -> Stmt:
    name, operands = (
        f"llvm.x86.{_PAIRWISE[dot.lanes]}",
        [dot.operand(f, "int16") for f in dot.factors],
    )
    products = tirx.call_llvm_pure_intrin(f"int32x{dot.lanes}", name, *operands)
    return dot.stored(llvm.wrapped(tirx.Add(dot.total, products)))


def _in_quads_by_rows(dot: _Dot, around: list[Loop], flipped: set[Buffer]) -> Stmt | None:
    """Flips the factor that has lanes. The excess is then a row's sum, taken in whole vectors."""
    row, column = sorted(dot.factors, key=lambda factor: factor.has_lanes)
    width, size = QUADS * dot.lanes, QUADS * sum(ir.constant_int(o.extent) or 0 for o in around)
    if not 0 < size <= _MOST_VECTORS_IN_A_ROW * width or row.has_lanes == column.has_lanes:
        return None
    moving, start = row.start.split({steps := around[0].loop_var})
    are_signed = {ir.dtype_of(factor.buffer) for factor in dot.factors} == {"int8"}
    are_cells = all(ir.uses([dot.cell.expr()], {loop.loop_var}) for loop in dot.tile)
    if not (are_signed and are_cells and moving.terms == {steps: QUADS} and dot.taken == QUADS):
        return None
    flipped.add(column.buffer)
    operands = dot.operand(column, "uint8", flips=True), dot.operand(row, "int8")
    step = dot.stored(sum_of_quads(dot.total, *operands, dot.lanes))
    sums = tirx.Broadcast(ir.cast(0, "int32"), dot.lanes)
    for first in range(0, size, width):
        count = min(width, size - first)
        piece = load(row.buffer, start + first, count)
        if count < width:
            piece = _with_zeros(piece, count, [n < count for n in range(width)])
        sums = sum_of_quads(sums, dot.as_type(dot.sign_bits, "uint8"), piece, dot.lanes)
    excess = tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", sums)
    mended = llvm.wrapped(tirx.Sub(dot.total, tirx.Broadcast(excess, dot.lanes)))
    return ir.sequence([dot.stored(mended), ir.nest(around, step)])


def _in_quads(dot: _Dot, around: list[Loop], made: list[Buffer]) -> Stmt:
    """The instruction wants one factor unsigned. What adding 128 to it adds is taken off after."""
    first, second = sorted(
        dot.factors, key=lambda f: (ir.dtype_of(f.buffer) == "int8", f.has_lanes)
    )
    flips, signed = ir.dtype_of(first.buffer) == "int8", dot.operand(second, "int8")
    step = dot.stored(
        sum_of_quads(dot.total, dot.operand(first, "uint8", flips), signed, dot.lanes)
    )
    if not flips:
        return ir.nest(around, step)
    # One sum serves all the rows that share the second factor.
    columns = [
        o
        for o in dot.tile
        if ir.uses([dot.cell.expr()], {o.loop_var}) and ir.uses([second.start.expr()], {o.loop_var})
    ]
    deeper = [o for o in dot.tile if not ir.uses([dot.cell.expr()], {o.loop_var})]
    cell, size = Linear(), dot.lanes
    for loop in columns:
        cell, size = cell + Linear({loop.loop_var: size}), size * int(loop.extent)
    made.append(excess := ir.new_buffer("excess", [size], "int32", "local"))

    def set_to(value: Expr) -> Stmt:
        return tirx.BufferStore(excess, value, run_of(cell, dot.lanes))

    so_far, zero = load(excess, cell, dot.lanes), tirx.Broadcast(ir.cast(0, "int32"), dot.lanes)
    more = set_to(sum_of_quads(so_far, dot.as_type(dot.sign_bits, "uint8"), signed, dot.lanes))
    cells = replace(dot, tile=[o for o in dot.tile if all(o is not d for d in deeper)])
    return ir.sequence(
        [
            ir.nest(columns, set_to(zero)),
            ir.nest(around, ir.sequence([step, ir.nest([*deeper, *columns], more)])),
            cells.stored(llvm.wrapped(tirx.Sub(dot.total, so_far))),
        ]
    )


def _apart(stmt: Stmt) -> list[Stmt]:
    """A nest for each vector of a ragged tile. Sums of integers may run in any order."""
    loops, body = perfect_nest(stmt)
    parts = ir.statements_of(body)
    factors = [narrow_factors(perfect_nest(part)[1]) for part in parts]
    # Factors are narrower than sums, so with plain indices no part reads what another writes.
    are_apart = all(factors) and len(ir.collect(stmt, ir.Load)) == 3 * len(parts)
    return [ir.nest(loops, part) for part in parts] if loops and are_apart else [stmt]


def _sum_at(stmt: Stmt, isa: InstructionSet) -> tuple[_Dot, list[Loop]] | None:
    """A tile's dot products, and the loop over their steps if there is one."""
    is_step = isinstance(stmt, tirx.For) and stmt.kind == ir.SERIAL
    dot = _dot_at(stmt.body if is_step else stmt, isa)
    if dot is None or (is_step and ir.uses([dot.cell.expr()], {stmt.loop_var})):
        return None
    return dot, [stmt] * is_step


def with_dot_products(
    stmt: Stmt, isa: InstructionSet, made: list[Buffer], flipped: set[Buffer]
) -> Stmt:
    """Lists the buffers that stand for registers, and those that are best stored flipped."""

    def rewritten(part: Stmt) -> Stmt:
        if (found := _sum_at(part, isa)) is None:
            return ir.map_children(part, lambda x: with_dot_products(x, isa, made, flipped))
        dot, around = found
        if dot.group == PAIRS:
            return ir.nest(around, _in_pairs(dot))
        by_rows = _in_quads_by_rows(dot, around, flipped)
        return _in_quads(dot, around, made) if by_rows is None else by_rows

    parts = _apart(stmt)
    is_split = len(parts) > 1 and any(_sum_at(part, isa) for part in parts)
    return ir.sequence(map(rewritten, parts)) if is_split else rewritten(stmt)


def stored_flipped(body: Stmt, temporaries: set[Buffer]) -> Stmt:
    """Flip at each store and back at each load. LLVM cancels that against a product's own flip."""

    def at_store(stmt: Stmt) -> Stmt:
        is_one = isinstance(stmt, tirx.BufferStore) and stmt.buffer in temporaries
        return ir.replace(stmt, value=_flipped(stmt.value)) if is_one else stmt

    if not temporaries:
        return body
    body = ir.rewrite(body, ir.Load, lambda x: _flipped(x) if x.source in temporaries else x)
    return ir.transform(body, at_store)
