"""Pretrained models from Hugging Face, each as a module from tensors to a tuple of tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_CACHED_TOKENS = 128


class ModelCase(NamedTuple):
    module: torch.nn.Module
    inputs: tuple[Tensor, ...]


class _Encoder(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(name)

    def forward(self, ids: Tensor, mask: Tensor) -> tuple[Tensor]:
        return (self.model(input_ids=ids, attention_mask=mask).last_hidden_state,)


class _Classifier(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.model(pixels).logits,)


class _LanguageModel(torch.nn.Module):
    """Given the keys and values of each layer, it also returns them, longer by the new tokens."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def forward(self, ids: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        if not past:
            return (self.model(ids, use_cache=False).logits,)
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def tokens(length: int) -> Tensor:
    return torch.randint(1000, 20000, (1, length), generator=torch.Generator().manual_seed(length))


def encoder(name: str = MINILM, length: int = 128) -> ModelCase:
    return ModelCase(
        _Encoder(name).eval(), (tokens(length), torch.ones(1, length, dtype=torch.int64))
    )


def classifier(name: str) -> ModelCase:
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return ModelCase(_Classifier(name).eval(), (pixels,))


def decoding_step(name: str) -> ModelCase:
    module = _LanguageModel(name).eval()
    with torch.no_grad():
        cache = module.model(tokens(_CACHED_TOKENS), use_cache=True).past_key_values
    past = (x.contiguous() for layer in cache.layers for x in (layer.keys, layer.values))
    return ModelCase(module, (tokens(1), *past))


MODELS: dict[str, Callable[[], ModelCase]] = {
    "minilm": encoder,
    "resnet50": lambda: classifier("microsoft/resnet-50"),
    "distilgpt2": lambda: ModelCase(_LanguageModel("distilbert/distilgpt2").eval(), (tokens(64),)),
    "distilgpt2_step": lambda: decoding_step("distilbert/distilgpt2"),
    "vit": lambda: classifier("google/vit-base-patch16-224"),
    "smollm2_step": lambda: decoding_step("HuggingFaceTB/SmolLM2-135M-Instruct"),
}
