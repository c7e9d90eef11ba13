"""A nest that multiplies matrices, on ``VK_KHR_cooperative_matrix``.

The annotated loop starts a perfect nest: loops over steps, unrolled loops over tiles, and three
loops the size of one of the device's matrices, around ``C[i, j] += A[i, k] * B[k, j]``. The tiles
of C stay in matrices while the steps run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.reductions import as_update
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.errors import TargetError
from tilewright.programs.ir import Expr, Loop

from ...passes.tails import is_static
from ..profile import Profile
from .expressions import Expressions
from .memory import Array, Index
from .opcodes import Capability, Op, Scope, Storage

_Run: TypeAlias = Callable[[], None]
_ALL_SIGNED = 0xF
_ALIGNMENT = 16
_ARITHMETIC = {"float16": Capability.Float16, "int8": Capability.Int8, "uint8": Capability.Int8}


def _refusal(loop: Loop, need: str) -> TargetError:
    return TargetError(f"the cooperative matrices at loop {loop.loop_var.name} need {need}.")


@dataclass(frozen=True)
class _Operand:
    memory: Array
    type: int
    corner: Callable[[], Index]
    layout: tuple[int, int]
    """The ids of its order, by rows or by columns, and of its stride."""


def _operand(
    top: Loop, access: Expr, rows: Loop, columns: Loop, use: int, within: Expressions
) -> _Operand:
    module, memory = within.module, within.memory[ir.buffer_of(access)]
    name, dtype = ir.buffer_of(access).name, ir.dtype_of(ir.buffer_of(access))
    if (
        not isinstance(memory, Array)
        or memory.in_vectors
        or memory.stored != dtype
        or not memory.access
    ):
        raise _refusal(top, f"{name} in storage memory, or of 32 bits in workgroup memory")
    moving, corner = within.ranges.linear(access.indices[0]).split(
        {rows.loop_var, columns.loop_var}
    )
    down, across = (moving.terms.get(loop.loop_var, 0) for loop in (rows, columns))
    stride, line = (down, columns) if across == 1 else (across, rows)
    itemsize = numpy_type(dtype).itemsize
    unit = min(_ALIGNMENT, int(line.extent) * itemsize) // itemsize
    steps = stride, corner.offset, *corner.terms.values()
    if (
        not moving.is_affine
        or 1 not in (down, across)
        or stride < 1
        or any(s % unit for s in steps)
    ):
        raise _refusal(
            top, f"the rows or columns of {name} contiguous, and aligned to {unit} elements"
        )
    if dtype in _ARITHMETIC:
        module.capabilities.add(_ARITHMETIC[dtype])
    shape = map(module.constant, (Scope.Subgroup, int(rows.extent), int(columns.extent), use))
    kind = module.type(Op.TypeCooperativeMatrixKHR, module.scalar(dtype), *shape)
    return _Operand(
        memory,
        kind,
        within.index(corner),
        (module.constant(int(across != 1)), module.constant(stride)),
    )


def factors_of(store: ir.Stmt) -> list[Expr] | None:
    """The two loads of a store of the form ``C += A * B``, where each may be cast."""
    update = as_update(store) if isinstance(store, tirx.BufferStore) else None
    if update is None or update.operator is not tirx.Add or not isinstance(update.term, tirx.Mul):
        return None
    factors = [x.value if isinstance(x, tirx.Cast) else x for x in ir.operands(update.term)]
    return factors if all(isinstance(x, ir.Load) for x in factors) else None


def _parts(
    top: Loop, profile: Profile, used: set[tuple[Any, ...]]
) -> tuple[list[Loop], list[Loop], list[Loop], list[Expr]]:
    """The loops over steps, over tiles, and over i, j and k; then the accesses of A, B and C."""
    loops = [top]
    while isinstance(loops[-1].body, tirx.For):
        loops.append(loops[-1].body)
    store = loops[-1].body
    if len(loops) < 3 or (factors := factors_of(store)) is None:
        raise _refusal(top, "three loops around `C += A * B`, with no guard and no init")
    outer, (i, j, k) = loops[:-3], loops[-3:]
    a, b = sorted(factors, key=lambda x: not ir.uses(x, {i.loop_var}))
    roles = ((a, j), (b, i), (store, k))
    if any(ir.uses(x.indices, {o.loop_var}) for x, o in roles):
        raise _refusal(top, "their three innermost loops in the order of rows, columns and steps")
    tiles = [loop for loop in outer if ir.uses(store.indices, {loop.loop_var})]
    steps = outer[: len(outer) - len(tiles)]
    if not all(map(is_static, tiles)) or ir.uses(store.indices, {loop.loop_var for loop in steps}):
        raise _refusal(top, "their loops over tiles unrolled, inside those over steps")
    shape = (
        *(ir.constant_int(o.extent) for o in (i, j, k)),
        ir.dtype_of(a),
        ir.dtype_of(store.buffer),
    )
    if shape not in profile.matrices or ir.dtype_of(a) != ir.dtype_of(b):
        known = ", ".join(map(str, profile.matrices)) or "none"
        raise _refusal(top, f"the shape and types {shape}; {profile.name} has {known}")
    used.add(shape)
    return steps, tiles, [i, j, k], [a, b, store]


def translate(
    top: Loop, within: Expressions, profile: Profile, repeated: Callable[[Loop, _Run], _Run]
) -> _Run:
    steps, tiles, (i, j, k), accesses = _parts(top, profile, within.module.matrices)
    shapes, module = ((i, k), (k, j), (i, j)), within.module
    a, b, c = (_operand(top, accesses[use], *shapes[use], use, within) for use in range(3))
    signs = [_ALL_SIGNED] * ir.dtype_of(accesses[0]).startswith("int")
    points = list(product(*(range(int(loop.extent)) for loop in tiles)))
    held = [module.variable(Storage.Function, c.type) for _ in points]

    def for_each_tile(action: Callable[[int], None]) -> None:
        for point, variable in zip(points, held, strict=True):
            for loop, number in zip(tiles, point, strict=True):
                within.slot(loop.loop_var)[0] = number
            action(variable)

    def load(x: _Operand) -> int:
        operands = x.memory.pointer(x.corner()), *x.layout, *x.memory.access
        return module.result(Op.CooperativeMatrixLoadKHR, x.type, *operands)

    def multiply() -> None:
        loaded: dict[tuple[int, Index], int] = {}

        def once(x: _Operand) -> int:
            key = x.type, x.corner()
            return loaded.get(key) or loaded.setdefault(key, load(x))

        def accumulate(variable: int) -> None:
            operands = once(a), once(b), module.result(Op.Load, c.type, variable), *signs
            module.emit(
                Op.Store, variable, module.result(Op.CooperativeMatrixMulAddKHR, c.type, *operands)
            )

        for_each_tile(accumulate)

    def store(variable: int) -> None:
        total, pointer = module.result(Op.Load, c.type, variable), c.memory.pointer(c.corner())
        module.emit(Op.CooperativeMatrixStoreKHR, pointer, total, *c.layout, *c.memory.access)

    body: _Run = multiply
    for loop in reversed(steps):
        body = repeated(loop, body)

    def run() -> None:
        # Drivers drop these loads. Without them, the validation layer takes A and B as written.
        for operand in (a, b):
            operand.memory.load(Index((), 0), whole_vector=False, clamps=False)
        for_each_tile(lambda variable: module.emit(Op.Store, variable, load(c)))
        body()
        for_each_tile(store)
        c.memory.forget()

    return run
