"""Exports that hold constants or bound inputs, from C and from a Python that has no compiler."""

import pickle

import numpy as np
import pytest
from support import output_of, run_python
from test_export import build_executable

import tilewright as tw
from tilewright.targets.cpu.machine import this_machine
from tilewright.targets.spirv.runtime.arrays import Snapshot

WEIGHTED = """
@T.prim_func
def main(x: T.handle, w: T.handle, scale: T.float32, shift: T.int64, y: T.handle):
    n, k = T.int32(), T.int32()
    X, W = T.match_buffer(x, (n, k), "float32"), T.match_buffer(w, (k,), "float32")
    Y = T.match_buffer(y, (n, k), "float32")
    for i, j in T.grid(n, k):
        Y[i, j] = X[i, j] * W[j] * scale + T.float32(shift)
"""
CALLER = """
#include <stdio.h>
#include "tw_layer.h"
#include "tw_bound.h"
int main(void) {
    float a[5 * 12], c[5 * 21], x[6] = {1, 1, 1, 2, 2, 2}, y[6];
    for (int n = 0; n < 5 * 12; n++) a[n] = n;
    if (tw_layer(a, c) || tw_bound(x, y, 2, 3) || !tw_bound(x, y, 3, 2)) return 1;
    for (int n = 0; n < 5 * 21; n++) printf("%g ", c[n]);
    for (int n = 0; n < 6; n++) printf("%g ", y[n]);
    return 0;
}
"""
A = np.arange(60, dtype="float32").reshape(5, 12)
B = np.arange(252, dtype="float32").reshape(12, 21) % 7


def packed_product():
    sch = tw.Schedule(tw.workloads.matmul(5, 21, 12))
    i, j, k = sch.get_loops("matmul")
    panel, lanes = sch.split(j, [None, 8])
    sch.reorder(panel, i, k, lanes)
    sch.pack("matmul", "B", None)
    return sch


def test_constants_and_bound_inputs_are_in_the_library(tmp_path):
    tw.compile(packed_product(), constants={"B": B}).export(tmp_path / "layer", name="layer")
    library = (tmp_path / "layer/libtw_layer.so").read_bytes()
    assert B[:, :8].tobytes() in library
    assert B.tobytes() not in library
    weighted = tw.compile(tw.Schedule(tw.parse(WEIGHTED)))
    bound = weighted.bind(W=np.float32([1, 2, 3]), scale=0.5).bind(shift=-4)
    bound.export(tmp_path / "bound", name="bound")
    (tmp_path / "a.c").write_text(CALLER)
    printed = output_of(build_executable(tmp_path, tmp_path / "a.c", "layer", "bound"))
    assert list(map(float, printed.split())) == [*(A @ B).flat, -3.5, -3, -2.5, -3, -2, -1]

    loaded = pickle.loads(pickle.dumps(tw.load_kernel(tmp_path / "bound")))
    for kernel in (bound, loaded):
        assert kernel(np.ones((1, 3), "float32")).tolist() == [[-3.5, -3, -2.5]]
        with pytest.raises(tw.TargetError, match=r"X must have shape \(1, 3\), not \(1, 4\)"):
            kernel(np.ones((1, 4), "float32"))
    with pytest.raises(tw.TargetError, match="cannot be exported with bound inputs"):
        loaded.bind(X=np.ones((1, 3), "float32")).export(tmp_path / "again")


def test_they_load_with_no_compiler(tmp_path):
    for target in ("cpu", "vulkan"):
        tw.compile(packed_product(), target, constants={"B": B}).export(tmp_path / target)
    code = """
        import sys, numpy as np, tilewright as tw
        for kernel in map(tw.load_kernel, ("cpu", "vulkan")):
            c = kernel(np.arange(60, dtype="float32").reshape(5, 12))
            print(c[4, 20], kernel.is_checked, kernel.origin, "tvm" in sys.modules)
    """
    assert run_python(code, cwd=tmp_path) == f"{(A @ B)[4, 20]} True given False\n" * 2


def test_vulkan_uploads_constants_once(tmp_path):
    compiled = tw.compile(packed_product(), "vulkan", constants={"B": B})
    compiled.export(tmp_path)
    for kernel in (compiled, tw.load_kernel(tmp_path), pickle.loads(pickle.dumps(compiled))):
        np.testing.assert_array_equal(kernel(tw.target("vulkan").array(A)).numpy(), A @ B)
        assert [type(array) for array in kernel._constants.values()] == [Snapshot]
        assert 2 not in kernel._kernel._runner._staging
    (tmp_path / "2.bin").write_bytes(b"")
    with pytest.raises(tw.TargetError, match="damaged"):
        tw.load_kernel(tmp_path)


def test_constants_are_prepared_for_machines_that_are_not_here(tmp_path):
    panels = np.pad(B, [(0, 0), (0, 3)]).reshape(12, 3, 8).transpose(1, 0, 2)
    foreign = "sse2" if "neon" in this_machine().instruction_sets else "neon"
    kernel = tw.compile(packed_product(), f"cpu:isa={foreign}", constants={"B": B}, check=False)
    np.testing.assert_array_equal(kernel._constants["B_packed"], panels)
    (tmp_path / "huge.toml").write_text("[limits]\nshared_bytes = 1000000000\n")
    target = f"vulkan:profile={tmp_path / 'huge.toml'}"
    kernel = tw.compile(packed_product(), target, constants={"B": B})
    kernel.export(tmp_path / "out")
    assert not kernel.is_checked
    assert (tmp_path / "out/2.bin").read_bytes() == panels.tobytes()
