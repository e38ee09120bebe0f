"""What all moves of chains share: their state, their randomness and the Metropolis test."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class State(NamedTuple):
    """One row for each chain."""

    x: Tensor
    misfit: Tensor
    gradient: Tensor

    @property
    def cost(self) -> Tensor:
        """The negative logarithm of the posterior's density."""
        return self.misfit + self.x.square().sum(dim=1) / 2

    def unless(self, keep: Tensor, other: State) -> State:
        """Return `other` for the chains that `keep` marks, and this state for the rest."""
        pairs = zip(other, self, strict=True)
        return State(*(torch.where(keep.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


class Randomness:
    """Random float64 tensors on one device. `host` makes the choices that steer the program."""

    def __init__(self, host: np.random.Generator, device: torch.device) -> None:
        self.host, self.device = host, device
        self._generator = torch.Generator(device).manual_seed(int(host.integers(2**62)))

    def normal(self, like: Tensor) -> Tensor:
        """Return standard normal numbers."""
        return torch.empty_like(like).normal_(generator=self._generator)

    def uniform(self, like: Tensor) -> Tensor:
        """Return numbers between 0 and 1."""
        return torch.empty_like(like).uniform_(generator=self._generator)

    def choose(self, log_chances: Tensor) -> Tensor:
        """Return a column for each row, by the logarithms of their probabilities."""
        return (log_chances - (-self.uniform(log_chances).log()).log()).argmax(dim=1)

    def accept(self, gain: Tensor) -> tuple[Tensor, Tensor]:
        """Return who accepts, and with which probability: min(1, exp(gain)), or 0 for NaN."""
        chances = gain.clamp(max=0).exp().nan_to_num(0.0)
        return self.uniform(chances) < chances, chances

    def crank_nicolson(self, x: Tensor, size: Tensor) -> Tensor:
        """Return sqrt(1 - size^2) x + size * noise, a move that is reversible for N(0, I)."""
        return (1 - size**2).sqrt() * x + size * self.normal(x)
