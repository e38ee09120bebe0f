"""A Gaussian for each mode of a posterior, as tensors that steer the chains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinokit.operators.inference.curvature import Spectrum

_SHARPNESS = 3.0


class Gaussians(NamedTuple):
    """N(centre, H^-1) for H = I + directions.T diag(eigenvalues) directions, along a first axis."""

    centres: Tensor
    eigenvalues: Tensor
    directions: Tensor

    @classmethod
    def of(
        cls, centres: Sequence[np.ndarray], hessians: Sequence[Spectrum], device: torch.device
    ) -> Gaussians:
        """Stack some, filled up with zeros to one rank."""
        rank = max(len(values) for values, _ in hessians)
        values = [np.pad(own, (0, rank - len(own))) for own, _ in hessians]
        rows = [np.pad(own, [(0, rank - len(own)), (0, 0)]) for _, own in hessians]
        return cls(*(torch.tensor(np.array(a), device=device) for a in (centres, values, rows)))

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many there are."""
        return len(self.centres)

    def take(self, labels: Tensor) -> Gaussians:
        """Return one for each chain. A single one serves all."""
        return self if self.count == 1 else Gaussians(*(part[labels] for part in self))

    def power(self, rows: Tensor, exponent: float) -> Tensor:
        """Apply H^exponent to each row, with the row's own H or the only one."""
        change = (1 + self.eigenvalues) ** exponent - 1
        if self.count == 1:
            return torch.addmm(rows, (rows @ self.directions[0].T) * change, self.directions[0])
        along = (self.directions @ rows[:, :, None])[:, :, 0] * change
        return rows + (along[:, None] @ self.directions)[:, 0]

    def log_shares(self, x: Tensor) -> Tensor:
        """Return log p(mode | x), (chains, modes), by which a chain picks the Gaussian to follow.

        Any such rule keeps the chains exact. This one falls slowly with the distance, so that it
        builds no wall across a ridge that joins two modes.
        """
        if self.count == 1:
            return torch.zeros_like(x[:, :1])
        offsets = x - self.centres[:, None]
        along = (offsets @ self.directions.mT).square() @ self.eigenvalues[:, :, None]
        squares = offsets.square().sum(dim=2) + along[:, :, 0]
        return (-_SHARPNESS * (x.shape[1] + squares.T).log()).log_softmax(dim=1)


def picked(table: Tensor, labels: Tensor) -> Tensor:
    """Return one column's entry from each row."""
    return table.gather(1, labels[:, None])[:, 0]
