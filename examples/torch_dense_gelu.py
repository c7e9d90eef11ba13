"""Swap a tuned dense+gelu into a small PyTorch model, and time both versions.

The optional argument is the tuning time in seconds, 30 by default.
"""

import sys

import torch
from torch.utils.benchmark import Timer

import tilewright as tw

TOKENS, WIDTH, HIDDEN = 128, 768, 3072


class TunedDenseGelu(torch.nn.Module):
    """For inference: the weights are packed once, and later changes to them are not seen."""

    def __init__(self, dense: torch.nn.Linear, seconds: float) -> None:
        super().__init__()
        program = tw.workloads.dense_gelu(m=TOKENS, n=dense.out_features, k=dense.in_features)
        weights = {"W": dense.weight.detach(), "bias": dense.bias.detach()}
        self.op = tw.torch_op(tw.tune(program, "cpu", constants=weights, seconds=seconds).kernel)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.op(x)


dense, head = torch.nn.Linear(WIDTH, HIDDEN), torch.nn.Linear(HIDDEN, 10)
tuned = TunedDenseGelu(dense, float(sys.argv[1]) if sys.argv[1:] else 30)
models = {
    "PyTorch": torch.nn.Sequential(dense, torch.nn.GELU(), head),
    "Tilewright": torch.nn.Sequential(tuned, head),
}
x = torch.randn(TOKENS, WIDTH)
with torch.no_grad():
    expected = models["PyTorch"](x)
    for name, model in models.items():
        for form, call in (("eager", model), ("compiled", torch.compile(model, fullgraph=True))):
            torch.testing.assert_close(call(x), expected, rtol=1e-4, atol=1e-4)
            timer = Timer("call(x)", globals=globals(), num_threads=torch.get_num_threads())
            print(
                f"{name}, {form}: {timer.blocked_autorange(min_run_time=0.5).median * 1e3:.2f} ms"
            )
