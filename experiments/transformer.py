"""A decoder transformer with RMS norms, rotary positions and gated feed-forward layers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Size(NamedTuple):
    layers: int
    width: int
    heads: int
    vocabulary: int
    context: int


SIZES = {
    "tiny": Size(2, 64, 4, 256, 64),
    "small": Size(6, 384, 6, 256, 256),
    "70M": Size(6, 512, 8, 50304, 2048),
    "160M": Size(12, 768, 12, 50304, 2048),
    "410M": Size(24, 1024, 16, 50304, 2048),
}


class Transformer(nn.Module):
    """Maps tokens (batch, length) to scores (batch, length, vocabulary) for each next token."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.blocks = nn.ModuleList(_Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width)
        self.head = nn.Linear(size.width, size.vocabulary, bias=False)
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                is_added = name.endswith(("mix.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / (2 * size.layers if is_added else 1) ** 0.5)
        half = size.width // size.heads // 2
        angles = torch.outer(torch.arange(size.context), 10_000 ** -(torch.arange(half) / half))
        self.register_buffer("angles", angles, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        angles = self.get_buffer("angles")[: tokens.shape[1], None, None]
        x, turns = self.embedding(tokens), torch.polar(torch.ones_like(angles), angles)
        for block in self.blocks:
            x = block(x, turns)
        return self.head(self.norm(x))


class _Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self._heads = size.width, size.heads
        hidden = 64 * -(-8 * width // (3 * 64))
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        projected = self.project(self.norms[0](x)).unflatten(2, (3, self._heads, -1))
        pairs, values = projected.split(2, dim=2)
        turned = torch.view_as_complex(pairs.float().unflatten(-1, (-1, 2))) * turns
        queries, keys = torch.view_as_real(turned).flatten(-2).to(values.dtype).unbind(2)
        q, k, v = (part.transpose(1, 2) for part in (queries, keys, values.squeeze(2)))
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, dim=-1)
        return x + self.down(nn.functional.silu(gate) * value)
