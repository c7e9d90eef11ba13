"""Checks ``torch.compile(backend="tilewright")`` beside eager PyTorch."""

import copy
import sqlite3
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from tilewright.pytorch.segment_kernels import SegmentKernel

torch.manual_seed(0)
warnings.simplefilter("error", RuntimeWarning)


def compiled(model, **options):
    torch.compiler.reset()
    return torch.compile(model, backend="tilewright", **options)


@contextmanager
def kernels_built():
    with mock.patch.object(SegmentKernel, "_build", wraps=SegmentKernel._build) as build:
        yield build


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_stride=True)


def weights_are_prepared_once_and_refreshed():
    def make():
        return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()).eval()

    model, other, x = make(), make(), torch.randn(1, 3, 9, 9)
    fast = compiled(model)
    with kernels_built() as build, torch.no_grad():
        assert_same(fast(x), model(x))
        with mock.patch.object(SegmentKernel, "_constants", side_effect=AssertionError):
            assert_same(fast(x + 1), model(x + 1))
        model.load_state_dict(other.state_dict())
        assert_same(fast(x), other(x))
        model[0].weight.grad = torch.ones_like(model[0].weight)
        torch.optim.SGD(model.parameters(), 0.1).step()
        model[1].running_mean += 1
        model[0].bias.data = torch.randn(8)
        assert_same(fast(x), model(x))
        model[0].weight.data.mul_(2)
        torch.autograd.graph.increment_version(model[0].weight)
        assert_same(fast(x), model(x))
        # A second module of the same class shares the graph, with weights of its own.
        twin = torch.compile(other, backend="tilewright")
        for _ in range(2):
            assert_same([twin(x), fast(x)], [other(x), model(x)])
    assert build.call_count == 1


def sizes_change_without_compiling():
    model = nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.LayerNorm(24)).eval()
    fast = compiled(model, dynamic=True)
    with kernels_built() as build, torch.inference_mode():
        for shape in ((3, 5, 16), (2, 37, 16), (7, 2, 16)):
            assert_same(fast(x := torch.randn(shape)), model(x))
    assert build.call_count == 1


def updates_views_and_strides_are_as_in_eager_mode():
    def function(x, y):
        x[:, 1::2].mul_(y[:, :3])
        z = (x + y).t()
        return z, z[1], x[0], y.t() * 2

    arguments = torch.randn(4, 6), torch.randn(6, 4).t()
    copies = copy.deepcopy(arguments)
    found, expected = compiled(function)(*arguments), function(*copies)
    assert_same([*found, *arguments], [*expected, *copies])
    assert found[2].data_ptr() == arguments[0].data_ptr()
    assert found[1].untyped_storage().data_ptr() == found[0].untyped_storage().data_ptr()


def the_rest_runs_in_pytorch_with_one_warning():
    def function(x):
        return torch.fft.rfft((x * 2).sort().values + 1).abs().exp() + torch.rand_like(x[:, :5])

    x = torch.randn(3, 8) / 10
    with kernels_built() as build, pytest.warns(RuntimeWarning, match="sort.*fft.*rand") as caught:
        torch.manual_seed(1)
        found = compiled(function)(x)
    torch.manual_seed(1)
    assert_same(found, function(x))
    assert sum("Tilewright" in str(w.message) for w in caught) == 1 and build.call_count >= 2


def a_wrong_lowering_is_caught():
    from tilewright.programs.frontends.from_torch.registry import LOWERINGS

    wrong = mock.patch.dict(LOWERINGS, {"aten.sin": LOWERINGS["aten.cos"]})
    with wrong, pytest.warns(RuntimeWarning, match="differs from PyTorch's"):
        assert_same(compiled(lambda x: x.sin())(x := torch.randn(5)), x.sin())


def gradients_are_right():
    model, x = nn.Linear(4, 3), torch.randn(2, 4, requires_grad=True)
    with pytest.warns(RuntimeWarning, match="no_grad"):
        found = torch.autograd.grad(compiled(model)(x).square().sum(), [x, model.weight])
    assert_same(found, torch.autograd.grad(model(x).square().sum(), [x, model.weight]))


def a_bad_token_is_an_error():
    fast = compiled(nn.Embedding(10, 4).requires_grad_(False))
    fast(torch.tensor([1, 9]))
    with pytest.raises(Exception, match="an index into"):
        fast(torch.tensor([1, 10]))


def options_tune_or_are_refused():
    def function(a, b):
        return (a @ b).relu()

    a, b = torch.randn(2, 32, 32)
    with tempfile.TemporaryDirectory() as folder:
        options = {"trials": 2, "db": Path(folder, "tuning.db"), "progress": False}
        assert_same(compiled(function, options=options)(a, b), function(a, b))
        assert sqlite3.connect(options["db"]).execute("SELECT count(*) FROM trials").fetchone() == (
            2,
        )
    with pytest.raises(Exception, match="Did you mean 'seconds'"):
        compiled(function, options={"second": 1})(a, b)


weights_are_prepared_once_and_refreshed()
sizes_change_without_compiling()
updates_views_and_strides_are_as_in_eager_mode()
the_rest_runs_in_pytorch_with_one_warning()
a_wrong_lowering_is_caught()
gradients_are_right()
a_bad_token_is_an_error()
options_tune_or_are_refused()
print("done")
