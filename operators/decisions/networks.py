"""Evaluating an operator's network in pieces that fit its size."""

import numpy as np
import torch

from dinokit.operators.devices import evaluated, precise_copy
from dinokit.operators.operator import Operator


def is_quick(operator: Operator | None) -> bool:
    """Whether thousands of samples cost little. On all nodes, a network costs about a solve."""
    return operator is not None and not operator.input_basis.is_sparse


class ReducedMap:
    """An operator's map y(z) between its bases, on arrays."""

    def __init__(self, operator: Operator) -> None:
        self._network = precise_copy(operator, operator.input_mean.device)
        self.at_once = 512 if is_quick(operator) else 16
        """How many samples, or directions of one, go through the network together."""

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return evaluated(self._network, z)

    @torch.no_grad()
    def rows(self, z: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return `directions @ dy/dz` at one row z, for directions in any unit."""
        sizes = np.abs(directions).max(axis=1, keepdims=True).clip(min=1e-300)
        like = self._network.get_buffer("input_scale")
        point, mixes = torch.tensor(z).to(like), torch.tensor(directions / sizes).to(like)
        rows = [self._network(point, some[None])[1][0] for some in mixes.split(self.at_once)]
        return sizes * torch.cat(rows).double().numpy(force=True)
