"""From loops over flat buffers to machine code, through TVM's LLVM backend.

Functions take raw addresses. Callers check their arrays first, with better messages than TVM's
own checks, which also refuse read-only arrays and those not aligned to 64 bytes.
"""

from collections.abc import Mapping, Sequence

import tvm
from tvm import tirx

from .. import ir
from ..dtypes import numpy_type
from ..ir import Buffer, Expr, Stmt, Var

_CPU_DEVICE = 1
_SAFER_LLVM = ["-enable-tbaa:bool=0", "-vectorize-slp:bool=0"]
"""LLVM 22 miscompiles some correct loops with type-based alias analysis, and emits bad code with
the SLP vectorizer, so both are off.
"""
_LIBM_FUNCTIONS = ("tanh", "atanh", "exp10", "fmod")
"""TVM cannot lower ``fmod``, and its formulas for the others lose most digits on some arguments."""
_WIDER = {"int32": "int64", "uint32": "int64", "int64": "int128", "uint64": "int128"}


def flat_argument(name: str, size: Expr, dtype: str) -> Buffer:
    """A one-dimensional buffer that promises no more alignment than that of one element."""
    itemsize = numpy_type(dtype).itemsize
    return tirx.decl_buffer([size], dtype, name, data_alignment=itemsize, layout=None)


def allocation(buffer: Buffer) -> Stmt:
    """Allocates a buffer: on the stack if its scope is ``local``, else on TVM's per-thread heap."""
    on_stack = {"disable_lower_builtin": ir.TRUE} if buffer.scope() == "local" else None
    return tirx.AllocBuffer(buffer, on_stack)


def row_major(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    flat = tirx.const(0, "int32")
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def wrap_on_overflow(expr: Expr) -> Expr:
    """Returns an integer ``+``, ``-`` or ``*`` in a form that wraps on overflow, as NumPy's does.

    TVM tells LLVM that 32- and 64-bit arithmetic never overflows. So the operation is done at twice
    the width and truncated, which LLVM narrows again at no cost. Other expressions are unchanged.
    """
    element, times, lanes = ir.dtype_of(expr).partition("x")
    if element not in _WIDER or not isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
        return expr
    wider, signed = _WIDER[element] + times + lanes, ir.dtype_of(expr).removeprefix("u")
    a, b = (tirx.Cast(wider, ir.cast(operand, signed)) for operand in (expr.a, expr.b))
    return tirx.Cast(ir.dtype_of(expr), type(expr)(a, b))


def _from_libm(call: Expr) -> Expr:
    """Replaces a call that TVM lowers badly by one to the C library."""
    name, dtype = ir.call_name(call), ir.dtype_of(call)
    if name not in _LIBM_FUNCTIONS or dtype not in ("float32", "float64"):
        return call
    if name == "exp10":
        return tirx.pow(tirx.const(10, dtype), *call.args)
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *call.args)


def build(
    params: Sequence[Buffer | Var], body: Stmt, options: Mapping[str, object]
) -> tvm.runtime.Module:
    """Compiles a module whose ``main`` takes each buffer's address and each scalar's value.

    ``options`` are those of TVM's LLVM target, such as ``mcpu``.
    """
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
    target = tvm.target.Target({"kind": "llvm", "cl-opt": _SAFER_LLVM, **options})
    passes = tirx.transform
    pipeline = [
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
    for run_pass in pipeline:
        module = run_pass(module)
    return tvm.get_global_func("target.build.llvm")(module, target)


def from_bfloat16(bits: Expr) -> Expr:
    """Returns the float32 whose value the 16 bits of a bfloat16 stand for."""
    return tirx.reinterpret("float32", ir.cast(bits, "uint32") << tirx.const(16, "uint32"))


def to_bfloat16(value: Expr) -> Expr:
    """Returns the 16 bits of the bfloat16 nearest to a float32. Ties round to even."""
    one, shift = tirx.const(1, "uint32"), tirx.const(16, "uint32")
    bits = tirx.Var("bits", "uint32")
    rounded = (bits + ((bits >> shift) & one) + tirx.const(0x7FFF, "uint32")) >> shift
    is_nan = (bits & tirx.const(0x7FFFFFFF, "uint32")) > tirx.const(0x7F800000, "uint32")
    chosen = tirx.Select(is_nan, (bits >> shift) | tirx.const(0x40, "uint32"), rounded)
    return tirx.Let(bits, tirx.reinterpret("uint32", value), ir.cast(chosen, "uint16"))
