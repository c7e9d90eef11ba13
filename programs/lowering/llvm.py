"""From loops over flat buffers to machine code, through TVM's LLVM backend.

Functions take raw addresses. Callers check their arrays first, with better messages than TVM's
own checks, which also refuse read-only arrays and those not aligned to 64 bytes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx

from .. import ir
from ..dtypes import numpy_type
from ..ir import Buffer, Expr, Stmt, Var

_CPU_DEVICE = 1
_SAFER_LLVM = ["-enable-tbaa:bool=0", "-vectorize-slp:bool=0"]
"""With the first on, LLVM 22 miscompiles some correct loops; with the second, it emits bad code."""
_POORLY_LOWERED = ("tanh", "atanh", "exp10", "fmod")
"""TVM lacks the last, and its formulas for the others lose most digits on some arguments."""
_WIDER = {"int32": "int64", "uint32": "int64", "int64": "int128", "uint64": "int128"}


def flat_argument(name: str, size: Expr, dtype: str) -> Buffer:
    """A one-dimensional buffer that promises no more alignment than that of one element."""
    itemsize = numpy_type(dtype).itemsize
    return tirx.decl_buffer([size], dtype, name, data_alignment=itemsize, layout=None)


def allocation(buffer: Buffer) -> Stmt:
    """On the stack for a buffer of scope ``local``, else from TVM's per-thread heap."""
    on_stack = {"disable_lower_builtin": ir.TRUE} if buffer.scope() == "local" else None
    return tirx.AllocBuffer(buffer, on_stack)


def row_major(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    flat = tirx.const(0, "int32")
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def wrapped(expr: Expr) -> Expr:
    """One operation, with an integer result that wraps around on overflow, as NumPy's does.

    TVM tells LLVM that wide integers never overflow. LLVM narrows this form again, at no cost.
    """
    element, times, lanes = ir.dtype_of(expr).partition("x")
    if element not in _WIDER or not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
        return expr
    wider, signed = _WIDER[element] + times + lanes, ir.dtype_of(expr).removeprefix("u")
    a, b = (tirx.Cast(wider, ir.cast(operand, signed)) for operand in (expr.a, expr.b))
    return tirx.Cast(ir.dtype_of(expr), type(expr)(a, b))


def with_wrapping(body: Stmt) -> Stmt:
    """Wrap the arithmetic on data. Indices stay as they are, since they are proved in range."""

    def value(expr: Expr) -> Expr:
        if isinstance(expr, ir.Load) or not hasattr(expr, "ty"):
            return expr
        return wrapped(ir.with_operands(expr, list(map(value, ir.operands(expr)))))

    def rule(stmt: Stmt) -> Stmt:
        if isinstance(stmt, tirx.IfThenElse | tirx.While) and ir.collect(stmt.condition, ir.Load):
            return ir.replace(stmt, condition=value(stmt.condition))
        is_store = isinstance(stmt, tirx.BufferStore) and "x" not in ir.dtype_of(stmt.value)
        return ir.replace(stmt, value=value(stmt.value)) if is_store else stmt

    return ir.transform(body, rule)


def _from_libm(call: Expr) -> Expr:
    name, dtype = ir.call_name(call), ir.dtype_of(call)
    if name not in _POORLY_LOWERED or dtype not in ("float32", "float64"):
        return call
    if name == "exp10":
        return tirx.pow(tirx.const(10, dtype), *call.args)
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *call.args)


def build(params: Sequence[Buffer | Var], body: Stmt, options: Mapping[str, Any]) -> Any:
    """A TVM module whose ``main`` takes an address for each buffer and a value for each scalar."""
    signature, declarations = [], []
    for param in params:
        if tirx.is_buffer_var(param):
            pointer = tvm.ir.PointerType(tvm.ir.PrimType(ir.dtype_of(param)), "global")
            signature.append(tirx.Var(f"{param.name}_data", pointer))
            declarations.append(tirx.DeclBuffer(param, data=signature[-1]))
        else:
            signature.append(param)
    body = ir.sequence([*declarations, ir.rewrite(body, ir.Call, _from_libm)])
    for key, value in (("device_id", 0), ("device_type", _CPU_DEVICE)):
        body = tirx.AttrStmt("default", key, tirx.const(value, "int32"), body)
    func = tirx.PrimFunc(signature, body).with_attr({"global_symbol": "main", "tirx.noalias": True})
    target, passes = (
        tvm.target.Target({"kind": "llvm", "cl-opt": _SAFER_LLVM, **options}),
        tirx.transform,
    )
    steps: list[Callable[[Any], Any]] = [
        passes.BindTarget(target.with_host(target)),
        passes.ConvertSSA(),
        passes.VectorizeLoop(),
        passes.UnrollLoop(),
        passes.AnnotateEntryFunc(),
        passes.MakePackedAPI(),
        passes.SkipAssert(),
        passes.LowerTVMBuiltin(),
        passes.LowerIntrin(),
    ]
    module = tvm.IRModule({"main": func})
    for step in steps:
        module = step(module)
    return tvm.get_global_func("target.build.llvm")(module, target)


def from_bfloat16(bits: Expr) -> Expr:
    return tirx.reinterpret("float32", ir.cast(bits, "uint32") << tirx.const(16, "uint32"))


def to_bfloat16(value: Expr) -> Expr:
    """The bits of a float32, rounded to the nearest bfloat16."""
    one, shift = tirx.const(1, "uint32"), tirx.const(16, "uint32")
    held = tirx.Var("bits", "uint32")
    rounded = (held + ((held >> shift) & one) + tirx.const(0x7FFF, "uint32")) >> shift
    is_nan = (held & tirx.const(0x7FFFFFFF, "uint32")) > tirx.const(0x7F800000, "uint32")
    chosen = tirx.Select(is_nan, (held >> shift) | tirx.const(0x40, "uint32"), rounded)
    return tirx.Let(held, tirx.reinterpret("uint32", value), ir.cast(chosen, "uint16"))
