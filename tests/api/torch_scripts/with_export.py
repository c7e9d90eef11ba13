"""Checks ``tw.from_torch`` beside eager PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright as tw
from tilewright.programs.groups import groups_of

torch.manual_seed(0)
torch.set_grad_enabled(False)


def assert_same(kernel, model, *inputs):
    np.testing.assert_allclose(kernel(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)


def unscheduled(program):
    return tw.compile(tw.Schedule(program), check=False)


def a_function_is_an_ordinary_program():
    program = tw.from_torch(lambda a, b: a @ b, (torch.ones(8, 4), torch.ones(4, 6)))
    assert [argument.name for argument in program.arguments] == ["a", "b", "output"]
    assert program.key == tw.workloads.matmul(8, 6, 4).key


def convolutions_are_channels_last_and_norms_are_folded():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Conv2d(16, 24, 1), nn.Flatten(), nn.Linear(720, 5)).eval()
    model[1].running_var.uniform_(0.5, 2)
    program = tw.from_torch(model, x := torch.randn(1, 3, 10, 12))
    shapes = {tuple(map(int, b.shape)) for b in program.func.body.block.alloc_buffers}
    assert {(10, 12, 16), (5, 6, 16), (5, 6, 24)} <= shapes and (16, 10, 12) not in shapes
    assert tw.parse(program.script()).key == program.key
    assert_same(kernel := tw.compile(program), model, x)
    assert [argument.role for argument in kernel.arguments] == ["input", "output"]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.mix = nn.Linear(16, 32), nn.Linear(16, 16)

    def forward(self, x):
        parts = self.project(x).split([16, 8, 8], -1)
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in parts)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return self.mix(heads.transpose(1, 2).flatten(2))


def reshapes_become_affine_indices_at_any_size():
    model, sizes = Attention(), [{0: torch.export.Dim("batch"), 1: torch.export.Dim("n", max=40)}]
    program = tw.from_torch(model, (torch.randn(2, 5, 16),), sizes)
    assert sorted(program.sizes) == ["batch", "n"] and "project_matmul" in program.names
    assert "//" not in program.script() and "%" not in program.script()
    assert sum(any("exp" in name for name in g.blocks) for g in groups_of(program)) == 1
    kernel = unscheduled(program)
    for shape in ((1, 1, 16), (3, 40, 16)):
        assert_same(kernel, model, torch.randn(shape))
    with pytest.raises(tw.TargetError, match="n_must_be_at_most_40"):
        kernel(torch.randn(1, 41, 16))


def an_updated_input_is_written():
    def function(cache, row, position):
        cache[position] = row
        return cache.sum(0)

    cache, row, position = torch.randn(4, 3), torch.randn(1, 3), torch.tensor([-2])
    kernel, ours = (
        unscheduled(tw.from_torch(function, (cache.clone(), row, position))),
        cache.clone(),
    )
    np.testing.assert_allclose(kernel(ours, row, position), function(cache, row, position), 1e-5)
    assert torch.equal(ours, cache)


def adaptive_pools_and_rolls_match():
    def function(x):
        pooled = F.adaptive_avg_pool2d(x.roll((1, -2), (2, 3)), (3, 4))
        return pooled + F.adaptive_avg_pool1d(x.flatten(2), 1)[..., None]

    x = torch.randn(2, 3, 6, 7)
    assert_same(unscheduled(tw.from_torch(function, x)), function, x)


def all_that_is_unsupported_is_listed():
    with pytest.raises(tw.ProgramError, match=r"aten\.sort.*aten\.cummax"):
        tw.from_torch(lambda x: x.sort().values.cummax(0).values, torch.ones(3))
    with pytest.raises(tw.ProgramError, match="cannot trace"):
        tw.from_torch(lambda x: x if x.sum() > 0 else -x, torch.ones(3))


a_function_is_an_ordinary_program()
convolutions_are_channels_last_and_norms_are_folded()
reshapes_become_affine_indices_at_any_size()
an_updated_input_is_written()
adaptive_pools_and_rolls_match()
all_that_is_unsupported_is_listed()
print("done")
