"""Turns the loads of a vectorized loop from a small table into permutes of registers.

Before::

    for j in vectorized(8): Y[j] = Table[Code[j] & 15]

After, with eight lanes::

    for j in vectorized(8): index[j] = Code[j] & 15
    tile = Select(index < 8, permute(Table[0:8], index), permute(Table[8:16], index))
    for j in vectorized(8): Y[j] = tile[j]
"""

from tvm import tirx

from tilewright.programs import ir
from tilewright.programs.analysis.linear import Linear
from tilewright.programs.dtypes import numpy_type
from tilewright.programs.ir import Expr

from ...instruction_sets import InstructionSet
from ..formulas import converted, like, reinterpreted
from .staging import VectorStages
from .vector_code import load, shuffle

_WORDS = ("float32", "int32", "uint32")


def with_permutes(expr: Expr, stages: VectorStages, isa: InstructionSet) -> Expr:
    """Rewrites an expression whose loads all run. A table is converted before it is permuted."""
    if not any(ir.collect(x.indices, ir.Load) for x in ir.collect(expr, ir.Load)):
        return expr
    element = expr.value if isinstance(expr, tirx.Cast) else expr
    dtype = ir.dtype_of(expr)
    if isinstance(element, ir.Load) and (dtype in _WORDS or _is_narrow_integer(dtype)):
        index = with_permutes(element.indices[0], stages, isa)
        element = tirx.BufferLoad(element.source, [index])
        is_exact = not ir.is_float(ir.dtype_of(element)) or ir.is_float(dtype)
        word = dtype if dtype in _WORDS else "int32"
        found = _permuted(element, word, stages, isa) if is_exact else None
        if found is not None:
            return ir.cast(found, dtype)
        return ir.with_operands(expr, [element]) if isinstance(expr, tirx.Cast) else element
    return ir.with_operands(expr, [with_permutes(x, stages, isa) for x in ir.operands(expr)])


def _is_narrow_integer(dtype: str) -> bool:
    return "int" in dtype and numpy_type(dtype).itemsize < 4


def _permuted(element: Expr, word: str, stages: VectorStages, isa: InstructionSet) -> Expr | None:
    """Returns a load as a 32-bit type, if its lanes stay within a table of two vectors."""
    moving, start = stages.ranges.linear(element.indices[0]).split([stages.lane])
    low, high = stages.ranges.bounds(moving)
    size, lanes = high - low + 1, 16 if isa.has("avx512f") else 8
    is_table = 1 < size <= 2 * lanes and stages.is_inside(element.source, start + low, size)
    if moving.is_affine or not is_table or not isa.has("avx2"):
        return None
    entries = reinterpreted(converted(load(element.source, start + low, size), word), "float32")
    tables = [
        shuffle([entries], [min(n, size - 1) for n in range(first, first + lanes)])
        for first in range(0, size, lanes)
    ]
    count = max(stages.padded, lanes)
    indices = stages.to_vector(ir.cast((moving - low).expr(), "int32"), count).source
    parts = [_permute(tables, load(indices, Linear({}, n), lanes)) for n in range(0, count, lanes)]
    return stages.to_lanes(reinterpreted(shuffle(parts, range(count)), word))


def _permute(tables: list[Expr], index: Expr) -> Expr:
    dtype = ir.dtype_of(tables[0])
    if dtype == "float32x16":
        name = "permvar.sf" if len(tables) == 1 else "vpermi2var.ps"
        operands = [tables[0], index, *tables[1:]]
        return tirx.call_llvm_pure_intrin(dtype, f"llvm.x86.avx512.{name}.512", *operands)
    parts = [tirx.call_llvm_pure_intrin(dtype, "llvm.x86.avx2.permps", t, index) for t in tables]
    if len(parts) == 1:
        return parts[0]
    # A blend tests the sign bit.
    return tirx.Select(tirx.LT(tirx.LShift(index, like(index, 28)), like(index, 0)), *parts[::-1])
