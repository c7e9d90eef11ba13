"""Tests of what keeps a shader within a small device's limits, and within the specification."""

import catalogue
import numpy as np
import pytest
from support import assert_matches_reference, program, random_inputs

import tilewright as tw
from tilewright.primitives.schedule import scheduled_func

pytestmark = pytest.mark.usefixtures("validated")
MOBILE = "vulkan:profile=mobile"


def profile(tmp_path, text):
    (tmp_path / "device.toml").write_text(text)
    return tw.target(f"vulkan:profile={tmp_path / 'device.toml'}")


def test_temporaries_share_a_binding():
    spec = "layer_norm:rows=15,cols=51"
    workload = tw.workloads.from_spec(spec)
    kernel = tw.compile(tw.Schedule(workload), MOBILE, check=False)
    catalogue.assert_matches_numpy(spec, kernel, random_inputs(workload))
    assert kernel.plan.needs.limits["storage_buffers"] == 4
    assert len(kernel.plan.temporaries) == 1


def test_more_arguments_than_bindings_are_copied_in_and_out():
    many = tw.parse("""
@T.prim_func
def main(A: T.Buffer((300,)), B: T.Buffer((300,), "int32"), C: T.Buffer((5,)), gain: T.float32,
         D: T.Buffer((300,)), Y: T.Buffer((300,)), Few: T.Buffer((3,), "int32")):
    for i in range(300):
        Y[i] = A[i] * gain + T.float32(B[i]) + C[B[i]] + D[i]
        Few[1] += B[i]
""")
    kernel = tw.compile(many, "vulkan:profile=minimum", check=False)
    a, b, c = np.arange(300, dtype="float32"), np.arange(300, dtype="int32") % 5, np.ones(5, "f4")
    y, few = np.zeros(300, "float32"), np.array([7, 1, 9], "int32")
    kernel(a, b, c, 2.0, a, y, few)
    np.testing.assert_array_equal(y, 3 * a + b + 1)
    assert few.tolist() == [7, 601, 9]
    with pytest.raises(tw.TargetError, match="index into C"):
        kernel(a, b + 1, c, 2.0, a, y, few)


def test_loops_that_would_stall_the_driver_are_not_unrolled():
    def shader_bytes(rows):
        update = "Y[i, j] += X[i, j, k] * X[i, j, 7 - k]"
        block = ("sum", f"i={rows}, j=2, k=8R", update, "Y[i, j] = 0.0")
        sch = tw.Schedule(program(f"X[{rows}, 2, 8] Y[{rows}, 2]", "", block))
        for loop in sch.get_loops("sum"):
            sch.unroll(loop)
        plan = tw.target("vulkan").plan(sch.program, scheduled_func(sch))
        return len(plan.pipelines[0].code)

    assert shader_bytes(64) < shader_bytes(2) < shader_bytes(4)


def test_a_vector_loop_does_not_copy_the_loops_inside_it_without_end():
    block = ("scan", "i=7, j=16, k=24", "Y[i, j, k + 1] = Y[i, j, k] - X[i, j, k]")
    sch = tw.Schedule(program("X[7, 16, 24] Y[7, 16, 25]", "", block))
    for loop in sch.get_loops("scan")[:2]:
        sch.vectorize(loop)
    assert assert_matches_reference(sch, "vulkan").source("spirv").count("OpLoopMerge") == 1 + 16


@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_narrow_storage_declares_its_extensions_before_they_were_core(dtype, tmp_path):
    target = profile(tmp_path, 'features = ["storage_16bit", "storage_8bit"]')
    sch = tw.Schedule(tw.workloads.gemv(3, 5, dtype))
    assert "bit_storage" in assert_matches_reference(sch, target).source("spirv")


@pytest.mark.parametrize(
    ("operands", "total", "signed"), [("uint8", "int32", "C Result"), ("int8", "uint32", "A B")]
)
def test_each_matrix_has_its_own_sign_flag(operands, total, signed, tmp_path):
    features = '["cooperative_matrix", "int8", "storage_8bit"]'
    text = f'spirv_version = "1.6"\nfeatures = {features}\nsubgroup_size = 8\n'
    target = profile(tmp_path, f'{text}matrices = [[8, 8, 8, "{operands}", "{total}"]]')
    update = f'C[i, j] += T.Cast("{total}", A[i, k]) * T.Cast("{total}", B[k, j])'
    buffers = f"A[8, 8]:{operands} B[8, 8]:{operands} C[8, 8]:{total}"
    sch = tw.Schedule(program(buffers, "", ("product", "i=8, j=8, k=8R", update)))
    sch.annotate(sch.get_loops("product")[0], "cooperative_matrix", 1)
    kernel = tw.compile(sch, target, check=False)
    (line,) = (x for x in kernel.source("spirv").splitlines() if "MulAdd" in x)
    assert line.split()[-1] == "|".join(f"Matrix{x}SignedComponentsKHR" for x in signed.split())
    assert kernel.plan.needs.spirv_version == (1, 6)
