"""Emitting a nest that multiplies matrices with the instructions of ``VK_KHR_cooperative_matrix``.

The annotated loop starts a perfect nest: reduction loops, then unrolled loops over tiles, then
three loops of the size of one of the device's matrices.

Before::

    for k0 in range(K // 16):  # annotated with "cooperative_matrix"
        for t in unroll(2):
            for i, j, k in grid(16, 16, 16):
                C[t * 16 + i, j] += A[t * 16 + i, k0 * 16 + k] * B[k0 * 16 + k, j]

After, where the tiles of C stay in cooperative matrices while the reduction loops run::

    c0, c1 = load(C, 0, 0), load(C, 16, 0)
    for k0 in range(K // 16):
        b = load(B, k0 * 16, 0)
        c0, c1 = mul_add(load(A, 0, k0 * 16), b, c0), mul_add(load(A, 16, k0 * 16), b, c1)
    store(C, 0, 0, c0), store(C, 16, 0, c1)
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, product

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Expr, LoadOrStore, Loop, Stmt

from ...passes.tails import is_straight_line
from ..profile import MatrixShape, Profile
from ..shader import COOPERATIVE_MATRIX, MATRIX_PHASES, loop_vars
from .expressions import ExpressionEmitter
from .memory import ArrayBuffer, Index
from .module import EmitCode
from .opcodes import Capability, Op, Scope, StorageClass

_SIGNED_FLAGS = (0x1, 0x2, 0x4 | 0x8)
"""The flags that mark the components of A, of B, and of C and the result as signed."""
_ALIGNMENT_BYTES = 16
_TYPE_CAPABILITIES = {
    "float16": Capability.Float16,
    "int8": Capability.Int8,
    "uint8": Capability.Int8,
}


def _refusal(loop: Loop, need: str) -> TargetError:
    return TargetError(f"the cooperative matrices at loop {loop.loop_var.name} need {need}.")


@dataclass(frozen=True)
class _MatrixOperand:
    """One of A, B and C, with what a cooperative load or store of it needs."""

    memory: ArrayBuffer
    type: int
    origin: Callable[[], Index]
    """Emits the index of the current tile's first element."""
    layout: tuple[int, int]
    """The ids of two constants: 0 for row-major or 1 for column-major, and the stride."""


def _operand(
    top: Loop,
    access: LoadOrStore,
    rows: Loop,
    columns: Loop,
    use: int,
    expressions: ExpressionEmitter,
) -> _MatrixOperand:
    """Describe an operand, or refuse its layout. ``use`` is 0 for A, 1 for B and 2 for C."""
    module, buffer = expressions.module, ir.buffer_of(access)
    memory, name, dtype = expressions.memory[buffer], buffer.name, ir.dtype_of(buffer)
    if (
        not isinstance(memory, ArrayBuffer)
        or memory.is_vectorized
        or memory.stored_type != dtype
        or not memory.memory_operands
    ):
        raise _refusal(top, f"{name} in storage or workgroup memory")
    moving, origin = expressions.ranges.linear(access.indices[0]).split(loop_vars((rows, columns)))
    down, across = (moving.terms.get(loop.loop_var, 0) for loop in (rows, columns))
    stride, contiguous = (down, columns) if across == 1 else (across, rows)
    itemsize = numpy_type(dtype).itemsize
    unit = min(_ALIGNMENT_BYTES, int(contiguous.extent) * itemsize) // itemsize
    is_aligned = not any(n % unit for n in (stride, origin.offset, *origin.terms.values()))
    if not (moving.is_affine and 1 in (down, across) and stride >= 1 and is_aligned):
        raise _refusal(
            top, f"the rows or columns of {name} contiguous, and aligned to {unit} elements"
        )
    if dtype in _TYPE_CAPABILITIES:
        module.capabilities.add(_TYPE_CAPABILITIES[dtype])
    shape = map(module.constant, (Scope.Subgroup, int(rows.extent), int(columns.extent), use))
    type_id = module.type(Op.TypeCooperativeMatrixKHR, module.scalar(dtype), *shape)
    return _MatrixOperand(
        memory,
        type_id,
        expressions.index(origin),
        (module.constant(int(across != 1)), module.constant(stride)),
    )


def multiplied_loads(store: Stmt) -> list[Expr] | None:
    """Return the two loads of a store ``C += A * B``, or None. Each of them may be cast."""
    update = as_update(store) if isinstance(store, tirx.BufferStore) else None
    if update is None or update.operator is not tirx.Add or not isinstance(update.term, tirx.Mul):
        return None
    factors = [x.value if isinstance(x, tirx.Cast) else x for x in ir.operands(update.term)]
    return factors if all(isinstance(x, ir.Load) for x in factors) else None


def _match_nest(
    top: Loop, profile: Profile, used: set[MatrixShape]
) -> tuple[list[Loop], list[Loop], list[Loop], list[LoadOrStore]]:
    """Return the reduction loops, the tile loops, the loops i, j, k, and the accesses A, B, C.

    The product's shape is added to ``used``. A nest of any other form raises ``TargetError``.
    """
    loops = [top]
    while isinstance(loops[-1].body, tirx.For):
        loops.append(loops[-1].body)
    store = loops[-1].body
    if len(loops) < 3 or (factors := multiplied_loads(store)) is None:
        raise _refusal(top, "three loops around `C += A * B`, with no guard and no init")
    outer, (i, j, k) = loops[:-3], loops[-3:]
    a, b = sorted(factors, key=lambda x: not ir.uses(x, {i.loop_var}))
    invariants = ((a, j), (b, i), (store, k))
    if any(ir.uses(x.indices, {o.loop_var}) for x, o in invariants):
        raise _refusal(top, "their three innermost loops in the order rows, columns, reduction")
    tiles = [loop for loop in outer if ir.uses(store.indices, {loop.loop_var})]
    reductions = outer[: len(outer) - len(tiles)]
    if not all(map(is_straight_line, tiles)) or ir.uses(store.indices, loop_vars(reductions)):
        raise _refusal(top, "their loops over tiles unrolled, inside the reduction loops")
    rows, columns, terms = (ir.constant_int(loop.extent) for loop in (i, j, k))
    shape = rows, columns, terms, ir.dtype_of(a), ir.dtype_of(store.buffer)
    if shape not in profile.matrices or ir.dtype_of(a) != ir.dtype_of(b):
        known = ", ".join(map(str, profile.matrices)) or "none"
        raise _refusal(top, f"the shape and types {shape}; {profile.name} has {known}")
    used.add(shape)
    return reductions, tiles, [i, j, k], [a, b, store]


def _unrolled(loop: Loop, body: EmitCode, expressions: ExpressionEmitter) -> EmitCode:
    slot = expressions.slot(loop.loop_var)

    def run() -> None:
        for slot[0] in range(int(loop.extent)):
            body()

    return run


def translate_matrix_nest(
    top: Loop,
    expressions: ExpressionEmitter,
    profile: Profile,
    emit_loop: Callable[[Loop, EmitCode], EmitCode],
    accumulators: list[int],
) -> EmitCode:
    """Return a closure that emits the nest, or the one phase of it that its annotation names.

    ``emit_loop`` wraps code in a serial loop. The phases share their ``accumulators``.
    """
    reductions, tiles, (i, j, k), accesses = _match_nest(top, profile, expressions.module.matrices)
    shapes, module = ((i, k), (k, j), (i, j)), expressions.module
    a, b, c = (_operand(top, accesses[use], *shapes[use], use, expressions) for use in range(3))
    is_signed = (ir.dtype_of(ir.buffer_of(x)).startswith("int") for x in accesses)
    signs = list(filter(None, [sum(compress(_SIGNED_FLAGS, is_signed))]))
    points = list(product(*(range(int(loop.extent)) for loop in tiles)))
    accumulators += [
        module.variable(StorageClass.Function, c.type) for _ in points[len(accumulators) :]
    ]

    def for_each_tile(action: Callable[[int], None]) -> None:
        for point, variable in zip(points, accumulators, strict=True):
            for loop, number in zip(tiles, point, strict=True):
                expressions.slot(loop.loop_var)[0] = number
            action(variable)

    def load(x: _MatrixOperand) -> int:
        return module.result(
            Op.CooperativeMatrixLoadKHR,
            x.type,
            x.memory.pointer(x.origin()),
            *x.layout,
            *x.memory.memory_operands,
        )

    def multiply() -> None:
        loaded: dict[tuple[int, Index], int] = {}

        def load_once(x: _MatrixOperand) -> int:
            key = x.type, x.origin()
            return loaded.get(key) or loaded.setdefault(key, load(x))

        def accumulate(variable: int) -> None:
            operands = load_once(a), load_once(b), module.result(Op.Load, c.type, variable), *signs
            module.emit(
                Op.Store, variable, module.result(Op.CooperativeMatrixMulAddKHR, c.type, *operands)
            )

        for_each_tile(accumulate)

    def store(variable: int) -> None:
        total, pointer = module.result(Op.Load, c.type, variable), c.memory.pointer(c.origin())
        module.emit(
            Op.CooperativeMatrixStoreKHR, pointer, total, *c.layout, *c.memory.memory_operands
        )

    body: EmitCode = multiply
    for loop in reversed(reductions):
        body = (
            _unrolled(loop, body, expressions) if is_straight_line(loop) else emit_loop(loop, body)
        )

    def load_sums() -> None:
        # The validation layer takes a buffer with only cooperative loads to be written. These plain
        # loads show it that A and B are read. Nothing uses them, so drivers drop them.
        for operand in (a, b):
            operand.memory.load(Index((), 0), whole_vector=False, clamps=False)
        for_each_tile(lambda variable: module.emit(Op.Store, variable, load(c)))

    def store_sums() -> None:
        for_each_tile(store)
        c.memory.forget_loads()

    phases = dict(zip(MATRIX_PHASES, (load_sums, body, store_sums), strict=True))

    def run() -> None:
        for phase in phases.values():
            phase()

    return phases.get(top.annotations[COOPERATIVE_MATRIX], run)
