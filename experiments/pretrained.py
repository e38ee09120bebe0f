"""Pretrained models, by their name on Hugging Face or their folder, as networks for `fit`.

Only weights in the safetensors format are read, and no code of the model's own is run.
"""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dinokit.data import InputError


def is_pretrained(model: str) -> bool:
    """Return whether this is a name such as `timm/resnet18.a1_in1k`, or a folder."""
    return "/" in model or Path(model).is_dir()


def load(kind: str, name: str, **options: Any) -> Any:
    """Return what the class `kind` of `transformers` finds under this name."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if kind != "AutoTokenizer":
        options |= {"use_safetensors": True, "dtype": torch.float32}
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except ImportError:
        raise
    except Exception as error:  # The hub's and the readers' errors have no common class.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot load the model {name}: {cause}. Give the name on Hugging Face, or the folder, "
            "of a model for this task with safetensors weights."
        ) from None


def weights_checksum(network: Any) -> str:
    """Return a digest of the weights that `network()` starts from."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        weights = network().state_dict()
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(tensor.contiguous().numpy().data if tensor.ndim else repr(tensor).encode())
    return digest.hexdigest()


class ImageClassifier(nn.Module):
    """A pretrained classifier with a new last layer. Images are scaled to `size`, in colour."""

    def __init__(self, name: str, classes: int, size: int) -> None:
        super().__init__()
        options = {"num_labels": classes, "ignore_mismatched_sizes": True}
        self.model, self._size = load("AutoModelForImageClassification", name, **options), size

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-1] != self._size:
            images = nn.functional.interpolate(images, self._size, mode="bilinear")
        return self.model(images.expand(-1, 3, -1, -1)).logits


class LanguageModel(nn.Module):
    """A pretrained model that maps tokens (batch, length) to scores for each next token."""

    def __init__(self, name: str, context: int) -> None:
        super().__init__()
        self.model = load("AutoModelForCausalLM", name)
        if context > (most := getattr(self.model.config, "max_position_embeddings", context)):
            raise InputError(f"{name} reads at most {most} tokens at once. Lower `context`.")

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits
