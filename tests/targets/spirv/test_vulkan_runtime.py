"""Tests of the Vulkan runtime: devices, profiles, device arrays, exports and batches."""

import ctypes
import gc
import json
import os
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest
from support import ROOT, chain, random_inputs

import tilewright as tw
from tilewright.cli import main
from tilewright.programs.reference.checking import Reference
from tilewright.scheduler.measuring import local_workers
from tilewright.targets.spirv.runtime.arrays import CommandBuffer
from tilewright.targets.spirv.runtime.handles import binding
from tilewright.targets.spirv.runtime.work_queue import WorkQueue
from tilewright.targets.spirv.target import VulkanTarget

pytestmark = pytest.mark.usefixtures("validated")
ONES = np.ones((10, 14), "float32")
WITHOUT_A_COMPILER = "import sys; sys.modules.update(tvm=None, xgboost=None, ml_dtypes=None)\n"


def test_the_validation_layer_would_notice_a_missing_barrier(monkeypatch, capfd):
    monkeypatch.setattr(CommandBuffer, "barrier", lambda *_, **__: None)
    tw.compile(tw.Schedule(chain()), "vulkan", check=False)(ONES)
    gc.collect()
    ctypes.CDLL(None).fflush(None)
    assert "SYNC-HAZARD" in capfd.readouterr().out


def test_arrays_stay_on_the_device():
    target = tw.target("vulkan")
    kernel, x = tw.compile(chain(), target), target.array(ONES)
    assert (kernel(kernel(x)).numpy() == 7).all()
    y = target.array(ONES)
    kernel(ONES * 2, y)
    assert (y.numpy() == 5).all()
    assert kernel.seconds > 0
    with pytest.raises(tw.TargetError, match="must not overlap"):
        kernel(x, x)
    with pytest.raises(tw.TargetError, match=r"X must have shape \(10, 14\)"):
        kernel(target.array(ONES.T))


def test_an_outputs_memory_is_reused_only_once_it_is_dropped():
    target = tw.target("vulkan")
    kernel = tw.compile(chain(), target)
    kept = [kernel(target.array(ONES * n)) for n in range(4)]
    assert [y.numpy().max() for y in kept] == [1, 3, 5, 7]
    memory = kept.pop().memory
    assert kernel(target.array(ONES)).memory is memory


class DeviceLosingTarget(VulkanTarget):
    """After it builds a function marked ``loses``, every submission in its process fails."""

    def build(self, program, func):
        if "loses" in func.attrs:
            WorkQueue._submit = lambda *_: binding().VK_ERROR_DEVICE_LOST
        return super().build(program, func)


def test_a_lost_device_costs_one_trial():
    workload = chain()
    jobs = {"a": workload.func, "b": workload.func.with_attr("loses", 1), "c": workload.func}
    with local_workers.LocalWorkers(
        workload, DeviceLosingTarget({}), time.monotonic() + 300, max_workers=1
    ) as workers:
        workers.check_against(Reference(workload))
        outcomes = dict(workers.measure(jobs.items(), best_so_far=1))
    assert [outcomes[key].status for key in jobs] == ["ok", "crash", "ok"]
    assert "device was lost" in outcomes["b"].message


def test_tuning_returns_a_correct_kernel(db):
    workload = tw.workloads.matmul(12, 12, 12)
    result = tw.tune(workload, "vulkan:profile=mobile", trials=4, db=db, progress=False)
    assert (result.trials, result.failures) == (4, {})
    a, b = random_inputs(workload)
    np.testing.assert_allclose(result.kernel(a, b), a @ b, atol=1e-5)


def run_python(*arguments, **environment):
    """Run a Python process, and assert that the validation layer reported nothing in it."""
    command, env = [sys.executable, *map(str, arguments)], {**os.environ, **environment}
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert "Validation " not in done.stdout
    return done


def test_an_export_runs_with_no_compiler_and_explains_a_missing_driver(tmp_path):
    tw.compile(chain(), "vulkan").export(tmp_path / "out")
    use = "k = tw.load_kernel(sys.argv[1]); print(k.is_checked, k(np.ones((10, 14), 'f4')).sum())"
    script = f"{WITHOUT_A_COMPILER}import numpy as np, tilewright as tw\n{use}"
    assert run_python("-c", script, tmp_path / "out").stdout == "True 420.0\n"
    no_driver = run_python(
        "-c", script, tmp_path / "out", VK_ICD_FILENAMES=str(tmp_path / "none.json")
    )
    assert "mesa-lavapipe" in no_driver.stderr


def test_a_damaged_or_newer_export_is_refused(tmp_path):
    tw.compile(chain(), "vulkan").export(tmp_path)
    (tmp_path / "0.spv").write_bytes(b"")
    with pytest.raises(tw.TargetError, match="not the file that was exported"):
        tw.load_kernel(tmp_path)
    (tmp_path / "manifest.json").write_text('{"format": "tilewright kernel", "version": 99}')
    with pytest.raises(tw.TargetError, match="Upgrade"):
        tw.load_kernel(tmp_path)


def test_a_profile_that_no_device_covers_can_only_be_exported(tmp_path):
    (tmp_path / "vast.toml").write_bytes(b"\xef\xbb\xbf[Limits]\r\nshared_bytes = 99999999\r\n")
    target = f"vulkan:profile={tmp_path / 'vast.toml'}"
    with pytest.raises(tw.TargetError, match="no local device covers vast"):
        tw.compile(chain(), target)(ONES)
    assert main(["export", "gemv:m=4,k=4", "--target", target, "-o", str(tmp_path / "out")]) == 0
    assert json.loads((tmp_path / "out/manifest.json").read_text())["checked"] is False


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\ninvocation = 3", "Did you mean 'invocations'"),
        ("[limits]\ninvocations = -3", "from 0 up"),
        ('features = ["flot64"]', "'float64'"),
        ("features = ", "line 1|end of document"),
    ],
)
def test_a_bad_profile_is_explained(text, message, tmp_path):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(tw.TargetError, match=message):
        tw.target(f"vulkan:profile={tmp_path / 'bad.toml'}")


def test_a_batch_is_written_run_and_read_back(tmp_path, db):
    workload, target = tw.workloads.matmul(8, 8, 8), "vulkan:profile=mobile,remote=phone"
    first, second = tmp_path / "first", tmp_path / "second"
    assert tw.write_batch(workload, target, first, trials=3, db=db) == 3
    with pytest.raises(tw.Error, match="no results yet"):
        tw.read_batch(workload, first, db=db)
    # Replace the last candidate by a kernel that computes something else.
    other = tw.workloads.matmul(8, 8, 8).script().replace("] * B[", "] + B[")
    tw.compile(tw.parse(other), target).export(first / "2")
    assert run_python(first).returncode == 0
    assert tw.read_batch(workload, first, db=db) == {"ok": 2, "wrong": 1}
    with pytest.raises(tw.Error, match="another program"):
        tw.read_batch(chain(), first, db=db)
    tw.write_batch(workload, target, second, trials=3, db=db)
    old, new = (
        {c["trace"] for c in json.loads((f / "batch.json").read_text())["candidates"]}
        for f in (first, second)
    )
    assert len(old | new) == 6
    best = tw.compile(workload, target, db=db).plan.pipelines[0].code
    assert best in [(first / f"{n}/0.spv").read_bytes() for n in (0, 1)]


@pytest.mark.parametrize("name", ["module", "mobile", "uniform"])
def test_example(name, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["example", "12"])
    runpy.run_path(str(ROOT / f"examples/vulkan_{name}.py"))
    expected = "Every element is 13.\n" if name == "module" else "It matches NumPy.\n"
    assert capfd.readouterr().out == expected
