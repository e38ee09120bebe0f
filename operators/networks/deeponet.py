"""DeepONet."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dinokit.operators.networks.dense import MLP, ResidualNetwork
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.network import Network

_FREQUENCIES = np.pi * np.arange(1, 9)
_LATENT = 64


class DeepONet(Network):
    """q(x) = sum_k branch_k(m) trunk_k(x), at the sensors or nodes x, in the output basis.

    The trunk sees sines and cosines of x, and which component of a vector it is to give.
    """

    features: Tensor
    encoder: Tensor
    is_spatial = True

    @classmethod
    def between(cls, spaces: Spaces, *, width: int, depth: int, **_: Any) -> Self:
        return cls(spaces, width=width, depth=depth)

    def __init__(self, spaces: Spaces, *, width: int, depth: int) -> None:
        super().__init__()
        points, components = spaces.nodes("output", "deeponet")
        angles = (points[:, :, None] * _FREQUENCIES).reshape(len(points), -1)
        kind = np.eye(components.max() + 1)[components]
        features = np.hstack([2 * points - 1, np.sin(angles), np.cos(angles), kind])
        self.register_buffer("features", torch.tensor(features, dtype=torch.float32))
        self.register_buffer("encoder", torch.tensor(spaces.unit_encoder, dtype=torch.float32))
        self.branch = ResidualNetwork(spaces.input_basis.rank, _LATENT, width=width, depth=depth)
        self.trunk = MLP(features.shape[1], _LATENT, width=2 * _LATENT, depth=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) @ self._modes().T

    def value_and_rows(self, x: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """See `rows.value_and_rows`."""
        modes = self._modes()
        weights, rows = self.branch.value_and_rows(x, directions @ modes)
        return weights @ modes.T, rows

    def _modes(self) -> Tensor:
        return self.encoder.T @ self.trunk(self.features) / math.sqrt(_LATENT)
