"""PyTorch lies apart from the other packages, so each of these runs in a process of its own."""

import sys

import pytest
from support import ROOT, output_of

import tilewright as tw


def test_custom_ops_and_baselines(extras):
    assert (
        output_of(sys.executable, ROOT / "tests/api/torch_scripts/with_torch.py", env=extras)
        == "done\n"
    )


def test_pytorchs_threads_wait_while_a_kernel_runs(extras):
    out = output_of(sys.executable, ROOT / "tests/api/torch_scripts/with_openmp.py", env=extras)
    assert out == "[1, 2] 0\n"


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
