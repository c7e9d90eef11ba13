"""From loops over flat buffers to machine code, through TVM's LLVM backend.

Functions take raw addresses. Callers check their arrays first, with better messages than TVM's
own checks, which also refuse read-only arrays and those not aligned to 64 bytes.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache

import tvm
from tvm import tirx

from .. import ir
from ..dtypes import numpy_type
from ..ir import Buffer, Expr, Stmt, Var

_CPU_DEVICE = 1
_PACKED_CONVENTION, _VALUE_FIELD = 1, 15
"""TVM's ``kCPackedFunc``, and its ``kTVMFFIAnyUnionValue``."""
_LLVM_OPTIONS = ["-enable-tbaa:bool=0", "-vectorize-slp:bool=0"]
"""TVM tells LLVM that any two buffer variables never alias, but our passes view one buffer through
several. Where LLVM 22's SLP vectorizer splits a node in two, it may put the shuffle that joins the
halves before the code that makes one of them, and the module then fails verification.
"""
_NO_VARIABLE_LOCATIONS = [
    f"-livedebugvalues-input-{count}-limit:uint=0" for count in ("bb", "dbg-value")
]
"""TVM always emits debug information. This skips the pass that tracks it, and changes no code."""
_NO_LOOP_VECTORIZER = "-vectorize-loops:bool=0"
_MAX_UNROLLED_BY_LLVM = 1024
_DIGIT_OPERATORS = (*ir.DIVISIONS, tirx.BitwiseAnd, tirx.LShift, tirx.RShift, tirx.Cast)
_NO_FLOAT16_CONVERSIONS = """
@__truncsfhf2 = hidden constant i8 0
@__extendhfsf2 = hidden constant i8 0
"""
"""TVM adds these two functions to every module as weak symbols, and they take as long to compile
as a small kernel. Linking this text replaces them.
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
    func = tirx.PrimFunc(signature, _with_context(ir.sequence([*declarations, body])))
    return _compiled(func.with_attr({"global_symbol": "main", "tirx.noalias": True}), options)


def packed_argument(arguments: Var, n: int, dtype: str) -> Expr:
    """Reads the n-th of a call's packed arguments, as a ``handle``, ``int64`` or ``float64``."""
    return tirx.tvm_struct_get(arguments, n, _VALUE_FIELD, dtype)


def build_unpacking(
    arguments: Var, body: Stmt, options: Mapping[str, object]
) -> tvm.runtime.Module:
    """Like ``build``, for a body that reads each of its arguments where it needs it.

    TVM would read them all first, and hundreds of live values take LLVM quadratic time.
    """
    unused = (tirx.Var(name, "handle") for name in ("module", "result"))
    signature = [next(unused), arguments, tirx.Var("count", "int32"), next(unused)]
    body = ir.sequence([_with_context(body), tirx.Return(tirx.const(0, "int32"))])
    func = tirx.PrimFunc(signature, body, tvm.ir.PrimType("int32"))
    attributes = {"global_symbol": "__tvm_ffi_main", "calling_conv": _PACKED_CONVENTION}
    return _compiled(func.with_attr(attributes), options)


def _with_context(body: Stmt) -> Stmt:
    if not _may_use_float16(body):
        text = tvm.ir.StringImm(_NO_FLOAT16_CONVERSIONS)
        body = tirx.AttrStmt("default", "pragma_import_llvm", text, body)
    for key, value in (("device_id", 0), ("device_type", _CPU_DEVICE)):
        body = tirx.AttrStmt("default", key, tirx.const(value, "int32"), body)
    return body


def _compiled(func: ir.Func, options: Mapping[str, object]) -> tvm.runtime.Module:
    flags = _LLVM_OPTIONS + [_NO_LOOP_VECTORIZER] * _has_wrapping_counter(func.body)
    settings = {"kind": "llvm", "cl-opt": flags + _NO_VARIABLE_LOCATIONS, **options}
    target = _target(json.dumps(settings))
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
    if _is_vector_code(module["main"].body):
        target = _target(json.dumps({"opt-level": 1, **settings}))
    return tvm.get_global_func("target.build.llvm")(module, target)


@lru_cache(maxsize=64)
def _target(settings: str) -> tvm.target.Target:
    return tvm.target.Target(json.loads(settings))


def _may_use_float16(body: Stmt) -> bool:
    """Whether a body, or any LLVM code that it imports, has a value of that type."""
    for node in ir.collect(body, (tirx.Var, tirx.Cast, tirx.FloatImm, ir.Call, tirx.AttrStmt)):
        if type(node) is not tirx.AttrStmt:
            if ir.dtype_of(node).startswith("float16"):
                return True
        elif node.attr_key == "pragma_import_llvm":
            # An import is either a file's name or LLVM's text.
            text = str(node.value.value)
            if text.endswith((".ll", ".bc")) or "half" in text or "hf" in text:
                return True
    return False


def _has_wrapping_counter(body: Stmt) -> bool:
    """Whether a loop that LLVM might vectorize takes the low bits of a counter, as in ``i % 4``.

    LLVM 22's loop vectorizer assumes that such a value never wraps, and then drops the run-time
    check of that if it also checks a wider value. So it loads ``X[4 * n + i % 4]`` as if that were
    ``X[4 * n + i]``. LLVM's pull request 191498 mends this.
    """
    nodes = [node for node in ir.collect(body, _DIGIT_OPERATORS) if _may_drop_high_bits(node)]
    leaves = [leaf for node in nodes for leaf in ir.leaves_of(node)]
    if any(isinstance(x, ir.Load) and x.source.scope() == "local" for x in leaves):
        return True  # A local becomes a register, which may count the iterations.
    counters = {hash(leaf) for leaf in leaves if isinstance(leaf, tirx.Var)}
    # Only an innermost loop is vectorized, but unrolling may make an outer one innermost.
    return any(
        hash(loop.loop_var) in counters
        and loop.kind not in (ir.UNROLLED, ir.VECTORIZED)
        and _unrolled_size(loop.body) <= _MAX_UNROLLED_BY_LLVM
        for loop in (ir.collect(body, tirx.For) if counters else ())
    )


def _may_drop_high_bits(node: Expr) -> bool:
    own, source = ir.dtype_of(node), ir.dtype_of(ir.operands(node)[0])
    if "int" not in own or "int" not in source or "x" in own:
        return False
    is_cast = isinstance(node, tirx.Cast)
    return not is_cast or tvm.DataType(own).bits < tvm.DataType(source).bits


def _unrolled_size(stmt: Stmt) -> int:
    """Counts the stores in a statement with all its loops unrolled. An unknown extent counts 1."""
    inner = sum(map(_unrolled_size, ir.children(stmt))) or 1
    is_repeated = isinstance(stmt, tirx.For) and stmt.kind != ir.VECTORIZED
    return inner * (ir.constant_int(stmt.extent) or 1) if is_repeated else inner


def _repeating_loops(stmt: Stmt) -> list[Stmt]:
    loops = ir.collect(stmt, (tirx.For, tirx.While))
    return [o for o in loops if type(o) is tirx.While or ir.constant_int(o.extent) != 1]


def _is_vector_code(body: Stmt) -> bool:
    """Whether there are loops, and each innermost one stores vectors.

    LLVM's higher levels then gain nothing. They add its vectorizer, and unroll the outer loops.
    """
    innermost = [loop for loop in _repeating_loops(body) if not _repeating_loops(loop.body)]
    return bool(innermost) and all(
        any("x" in ir.dtype_of(store.value) for store in ir.collect(loop, tirx.BufferStore))
        for loop in innermost
    )
