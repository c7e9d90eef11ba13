"""Tests of calls that do not wait: their order, their errors, time-outs and lost devices."""

import numpy as np
import pytest
from support import chain, program, run_python

import tilewright as tw
from tilewright.programs.errors import LostDeviceError
from tilewright.targets.spirv.runtime.handles import binding
from tilewright.targets.spirv.runtime.runner import PlanRunner
from tilewright.targets.spirv.runtime.work_queue import WorkQueue

pytestmark = pytest.mark.usefixtures("validated")
ONES = np.ones((10, 14), "float32")


def test_a_chain_of_calls_neither_waits_nor_records_again(monkeypatch):
    target = tw.target("vulkan")
    kernel, (x, y) = tw.compile(chain(), target), map(target.array, (ONES, ONES))
    kernel(x, y)
    kernel(y, x)
    with monkeypatch.context() as patch:
        patch.delattr(WorkQueue, "_wait_for_oldest")
        patch.delattr(PlanRunner, "_record")
        for _ in range(4):
            kernel(x, y)
            kernel(y, x)
    np.testing.assert_array_equal(x, ONES * (2**11 - 1))


def test_new_data_and_scalars_reach_only_the_later_calls():
    target = tw.target("vulkan")
    kernel = tw.compile(
        tw.parse("""
@T.prim_func
def main(X: T.Buffer((4,), "int32"), gain: T.int32, Y: T.Buffer((4,), "int32")):
    for i in range(4):
        Y[i] = X[i] * gain
"""),
        target,
    )
    x, results = target.array(np.zeros(4, "int32")), []
    for n in range(5):
        x.write(np.arange(4, dtype="int32") + n)
        results.append(kernel(x, n))
    np.testing.assert_array_equal(results, [(np.arange(4) + n) * n for n in range(5)])
    assert np.asarray(x, "float64").dtype == "float64"
    with pytest.raises(tw.TargetError, match=r"of int32\[4\] cannot take float64\[4\]"):
        x.write(np.zeros(4))


def test_an_error_comes_at_the_next_read_even_after_a_good_call():
    target = tw.target("vulkan")
    block = ("look_up", "i=2", "Y[i] = Table[Row[i]]")
    kernel = tw.compile(program("Table[5] Row[2]:int32 Y[2]", "", block), target)
    table = target.array(np.arange(5, dtype="float32"))
    bad, good = (target.array(np.array([1, n], "int32")) for n in (5, 4))
    kernel(table, bad)
    later = kernel(table, good)
    with pytest.raises(tw.TargetError, match="index into Table"):
        later.numpy()
    assert later.numpy().tolist() == [1, 4]


def test_the_call_after_a_lost_device_opens_a_new_one(monkeypatch):
    target = tw.target("vulkan")
    kernel, old = tw.compile(chain(), target), target.array(ONES)
    bound = kernel.bind(X=ONES)
    with monkeypatch.context() as patch, pytest.raises(LostDeviceError):
        patch.setattr(WorkQueue, "_submit", lambda *_: binding().VK_ERROR_DEVICE_LOST)
        kernel(ONES)
    for result in (kernel(ONES), bound(), kernel(target.array(ONES))):
        np.testing.assert_array_equal(result, ONES * 3)
    for use in (old.numpy, lambda: kernel(old)):
        with pytest.raises(LostDeviceError, match="was lost"):
            use()


def test_a_wait_has_a_time_out(tmp_path):
    tw.compile(chain(), "vulkan").export(tmp_path)
    script = """
        import os, sys, numpy as np, tilewright as tw
        from tilewright.targets.spirv.runtime.work_queue import WorkQueue
        kernel, x = tw.load_kernel(sys.argv[1]), np.ones((10, 14), "float32")
        os.environ["TILEWRIGHT_VULKAN_TIMEOUT"] = "0.05"
        # A fence that is never submitted is never signalled, as if the kernel ran for ever.
        submit, WorkQueue._submit = WorkQueue._submit, lambda *_: 0
        try:
            kernel(x)
        except tw.TargetError as error:
            print(error)
        WorkQueue._submit, os.environ["TILEWRIGHT_VULKAN_TIMEOUT"] = submit, ""
        print(kernel(x).sum())
    """
    printed = run_python(script, tmp_path)
    assert "did not end within 0.05 seconds" in printed
    assert printed.endswith("420.0\n")
