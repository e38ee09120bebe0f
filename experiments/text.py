"""A text file as a task for `fit`: the first 90% train, the next 5% validate and the rest test."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dinokit.data import InputError
from dinokit.experiments import pretrained
from dinokit.experiments.fitting import Batch, Part, Task
from dinokit.experiments.transformer import Size, Transformer

_BYTES = 256
_PIECE, _PIECES_AT_ONCE, _PIECES_TO_LEARN_FROM = 2**16, 256, 1024


class Text(Task):
    """Tokens are bytes, or for a larger vocabulary byte pairs learnt from the training part."""

    def __init__(
        self, content: np.ndarray, size: Size, held_out_tokens: int, model: str | None = None
    ) -> None:
        """`content` holds bytes, and may be a memory map.

        A pretrained `model` has its own tokens and network, and takes only `size`'s context.
        """
        self._model = model
        self._size, self.checksum = size, hashlib.sha256(content.data).hexdigest()
        parts = np.split(content, [len(content) * 18 // 20, len(content) * 19 // 20])
        if model is not None:
            tokenizer = pretrained.load("AutoTokenizer", model)
            encode = partial(tokenizer, add_special_tokens=False, verbose=False)
            parts = [_encoded(part, lambda some: encode(some).input_ids) for part in parts]
        elif size.vocabulary > _BYTES:
            parts = _byte_pairs(parts, size.vocabulary)
        if (fewest := min(map(len, parts))) <= size.context:
            raise InputError(
                f"The text is too short: a twentieth of it has {fewest} tokens, and must have more "
                f"than the context of {size.context}. Give a longer text, or lower `context`."
            )
        self._fitting = parts[0]
        most = max(held_out_tokens, size.context) + 1
        self._held = {"validation": parts[1][:most], "test": parts[2][:most]}
        self.examples = len(self._fitting) // size.context - 1

    def network(self) -> nn.Module:
        if self._model is not None:
            return pretrained.LanguageModel(self._model, self._size.context)
        return Transformer(self._size)

    def training(self, batches: Iterator[tuple[Tensor, int]]) -> Iterator[Batch]:
        """An example starts in its own stretch of one context's length, at the batch's offset."""
        context = self._size.context
        for rows, seed in batches:
            offset = np.random.default_rng(seed).integers(context)
            yield self._windows(self._fitting, rows.numpy() * context + offset)

    def held_out(self, part: Part, size: int, share: slice) -> Iterator[Batch]:
        tokens, context = self._held[part], self._size.context
        starts = torch.arange(0, len(tokens) - context, context)
        return (self._windows(tokens, some.numpy()) for some in starts.split(size)[share])

    def _windows(self, tokens: np.ndarray, starts: np.ndarray) -> Batch:
        places = starts[:, None] + np.arange(self._size.context + 1)
        windows = torch.tensor(tokens[places].astype(np.int64))
        return windows[:, :-1], windows[:, 1:]


def read_text(path: Path) -> np.ndarray:
    """Return a file's bytes, which stay on disk."""
    if not path.is_file() or path.stat().st_size == 0:
        raise InputError(f"{path} is a folder or is empty. Give --data one text file.")
    return np.memmap(path, np.uint8, "r")


def _pieces(part: np.ndarray, starts: range) -> list[str]:
    return [part[start : start + _PIECE].tobytes().decode(errors="replace") for start in starts]


def _encoded(part: np.ndarray, encode: Callable[[list[str]], list[list[int]]]) -> np.ndarray:
    starts, found = range(0, max(len(part), 1), _PIECE), []
    for first in range(0, len(starts), _PIECES_AT_ONCE):
        for tokens in encode(_pieces(part, starts[first : first + _PIECES_AT_ONCE])):
            found.append(np.array(tokens, np.min_scalar_type(max(tokens, default=0))))
    return np.concatenate(found)


def _byte_pairs(parts: list[np.ndarray], vocabulary: int) -> list[np.ndarray]:
    from tokenizers import ByteLevelBPETokenizer

    tokenizer, starts = ByteLevelBPETokenizer(), range(0, len(parts[0]), _PIECE)
    lessons = _pieces(parts[0], starts[:: 1 + len(starts) // _PIECES_TO_LEARN_FROM])
    tokenizer.train_from_iterator(lessons, vocab_size=vocabulary, show_progress=False)
    return [
        _encoded(part, lambda some: [piece.ids for piece in tokenizer.encode_batch(some)])
        for part in parts
    ]
