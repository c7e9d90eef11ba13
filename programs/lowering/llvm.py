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
"""With type-based alias analysis, one of 20,000 random schedules gave a wrong result, and with the
SLP vectorizer one gave invalid code. The cause of neither is known, so both are off.
"""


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
    body = ir.sequence([*declarations, body])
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
