"""What can be known of real GPUs without one: their profiles, AMD's compiler, and the model."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, run_cli

import tilewright as tw
from benchmarks.gpu import amd_compiler, device_trip
from benchmarks.gpu.cases import LARGE_MATMUL
from tilewright.cost_model.gpu.pretrained import GpuModel
from tilewright.scheduler.spaces.gpu import model_files
from tilewright.scheduler.spaces.gpu.space import GpuSpace


@pytest.fixture
def radv():
    """The environment of a process whose device is an AMD GPU that compiles, and runs nothing."""
    if not amd_compiler.MANIFEST.exists() and not os.environ.get("TILEWRIGHT_NO_SKIPS"):
        pytest.skip("needs `make .vulkan/radv.json`")
    return amd_compiler.environment_for("navi21")


def test_amds_compiler_makes_a_dense_loop_of_the_predicted_product(radv, tmp_path):
    folder = amd_compiler.export_predicted(LARGE_MATMUL, "desktop", tmp_path)
    ((facts,),) = amd_compiler.compiled_facts([folder], "navi21")
    assert facts["spills"] == 0
    assert facts["multiply_adds"] >= 0.8 * facts["length"]


@pytest.mark.parametrize(("name", "chip"), [("conv_nchw", "navi21"), ("matmul_f64", "gfx1100")])
def test_sums_and_prefetched_operands_stay_in_registers(radv, tmp_path, name, chip):
    folder = amd_compiler.export_predicted(name, "desktop", tmp_path)
    assert not any(facts["spills"] for facts in amd_compiler.compiled_facts([folder], chip)[0])


@pytest.mark.parametrize("profile", ["nvidia", "amd", "intel", "adreno", "mali"])
def test_a_vendors_profile_holds_its_candidates(profile):
    target, program = tw.target(f"vulkan:profile={profile}"), tw.workloads.matmul(m=64, n=64, k=64)
    space = GpuSpace(program, target)
    (vector,) = space.sample(np.random.default_rng(0), 1)
    assert tw.compile(space.build(vector), target, check=False).plan.pipelines


def test_the_shipped_model_is_for_gpus_alone():
    assert model_files.current_model(is_software=False).is_current
    assert model_files.current_model(is_software=True) is None


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/formats/vulkan_models/*")))
def test_a_stored_model_opens(path):
    assert not GpuModel.read(path).is_software


def test_a_trip_to_a_device_trains_a_model(extras, tmp_path, db, capsys):
    folder, target = tmp_path / "trip", "vulkan:profile=mobile,remote=mobile"
    device_trip.prepare(folder, ["gemv:m=16,k=32"], "mobile", 8, db)
    subprocess.run([sys.executable, folder], env={**extras, "OMP_NUM_THREADS": "1"}, check=True)
    device_trip.learn(folder / "timings.json.xz", db)
    assert "8 ok" in capsys.readouterr().out

    assert "8 trials" in run_cli(capsys, "model", "train", "--db", db, "--target", target)[1]
    assert model_files.user_model_path().exists()
    scores = run_cli(capsys, "model", "eval", "--db", db, "--target", target)[1]
    assert re.search(r"\| model \| [\d.]+", scores)
    assert "on a CPU" in run_cli(capsys, "model", "eval", "--db", db)[2]
