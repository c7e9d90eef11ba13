"""Applies the fuzzer's steps with TVM's own ``Schedule``, and compiles with TVM's pipeline."""

import numpy as np
import tvm

from tilewright.programs import ir
from tilewright.programs.reference.checking import Reference

from .steps import apply


def is_right(func: ir.Func, reference: Reference) -> bool:
    """Returns whether TVM compiles the function, and its kernel matches the reference."""
    guarded = reference.guarded_arguments()
    tensors = [tvm.runtime.tensor(value) for value in guarded.values]
    try:
        tvm.compile(func, "llvm")(*tensors)
    except Exception:
        return False
    for value, tensor in zip(guarded.values, tensors, strict=True):
        np.copyto(value, tensor.numpy())
    return guarded.fault() is None


def verdict(func: ir.Func, call: str, reference: Reference) -> str:
    """Applies one step with TVM, and returns ``"refused"``, ``"right"`` or ``"wrong"``.

    A step that TVM accepts but then cannot compile counts as wrong.
    """
    try:
        sch = tvm.s_tir.Schedule(func)
        apply(sch, call)
    except Exception:
        return "refused"
    after = sch.mod["main"]
    # TVM's transform_layout changes an argument's shape, so callers' arrays no longer fit.
    if [tuple(p.shape) for p in after.params] != [tuple(p.shape) for p in func.params]:
        return "wrong"
    return "right" if is_right(after, reference) else "wrong"
