"""Runs MiniLM through the back end, with a padded sentence, and leaves nothing to PyTorch."""

import warnings

import torch

from benchmarks.models.pretrained import encoder, tokens

model, (ids, mask) = encoder(length=24)
warnings.simplefilter("error", RuntimeWarning)
with torch.no_grad():
    fast = torch.compile(model, backend="tilewright")
    fast(ids, mask)
    ids, mask[:, 17:] = tokens(25)[:, 1:].clone(), 0
    torch.testing.assert_close(fast(ids, mask), model(ids, mask), rtol=0, atol=1e-4)
print("done")
