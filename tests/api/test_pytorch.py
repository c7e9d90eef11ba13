"""The PyTorch integration.

PyTorch is installed apart from the other packages, so each test that needs it runs a script in a
subprocess.
"""

import os
import sys

import pytest
from support import ROOT, output_of

import tilewright as tw

SCRIPTS = ROOT / "tests/api/torch_scripts"


def test_custom_ops_and_baselines(extras):
    assert output_of(sys.executable, SCRIPTS / "with_torch.py", env=extras) == "done\n"


def test_unusual_tensors_and_bad_data(extras):
    assert output_of(sys.executable, SCRIPTS / "with_hard_tensors.py", env=extras) == "done\n"


def test_pytorchs_threads_wait_while_a_kernel_runs(extras):
    # The OpenMP team size after a failed call and during a good one, then the child's exit status.
    assert output_of(sys.executable, SCRIPTS / "with_openmp.py", env=extras) == "[1, 2] 0\n"


@pytest.mark.parametrize(
    "script", ["with_backend", "with_export", "with_op_db", "with_a_pretrained_model"]
)
def test_whole_models(script, extras):
    extras["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    assert output_of(sys.executable, SCRIPTS / f"{script}.py", env=extras) == "done\n"


def test_the_example(extras):
    out = output_of(sys.executable, ROOT / "examples/torch_dense_gelu.py", 0.1, env=extras)
    assert [line.partition(":")[0] for line in out.splitlines()][2:] == [
        "Tilewright, eager",
        "Tilewright, compiled",
    ]


def test_without_pytorch_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tw.TargetError, match="pip install torch"):
        tw.torch_op(None)
    with pytest.raises(tw.ProgramError, match="pip install torch"):
        tw.from_torch(abs, ())
