"""The norm in which a full-resolution network's Jacobian is compared with the true one."""

import numpy as np
import torch
from torch import Tensor, nn

from dinokit.data import Space
from dinokit.data.transfer import lumped
from dinokit.operators.networks.sites import channels_of, is_spread_out, unit_box

_COARSEST = 8  # Boxes along each axis.


class Smoothing(nn.Module):
    """Takes rows of a Jacobian to their averages over boxes of all sizes, each times its size.

    That is close to the norm of H^-1. On all nodes alike, the loss would be spent on the finest
    detail, which moves the outputs least. With the prior's weights it would see little else than
    the few largest waves.
    """

    def __init__(self, space: Space) -> None:
        super().__init__()
        fields = [part for part in space if is_spread_out(part)]
        nodes = [len(part.points) ** (1 / part.points.shape[1]) for part in fields]  # type: ignore[arg-type, union-attr]
        levels = max(0, round(np.log2(max(nodes, default=1) / _COARSEST)))
        boxes = np.zeros((levels, space.size), np.int64)
        weights, own, self._count = np.zeros(boxes.shape), np.ones(space.size), 1
        masses = np.ones(space.size)
        for part in fields:
            assert part.points is not None
            masses[part.entries], unit = lumped(part), unit_box(part.points)
            own[part.entries] = 0.5**levels
            for level in range(levels):
                corners = np.floor(unit * (_COARSEST * 2**level - 1e-6) + 3e-7)
                box = np.unique(corners, axis=0, return_inverse=True)[1]
                for entries in channels_of(part):
                    shares = masses[entries] / np.bincount(box, masses[entries])[box]
                    boxes[level, entries] = self._count + box
                    weights[level, entries] = 0.5**level * np.sqrt(shares)
                    self._count += int(box.max()) + 1
        self.boxes = nn.Buffer(torch.tensor(boxes).flatten(), persistent=False)
        self.weights = nn.Buffer(torch.tensor(weights).float(), persistent=False)
        self.own = nn.Buffer(torch.tensor(own).float(), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        terms = (rows[..., None, :] * self.weights).flatten(-2)
        sums = terms.new_zeros(*rows.shape[:-1], self._count)
        return torch.cat(
            [sums.scatter_add(-1, self.boxes.expand_as(terms), terms), rows * self.own], -1
        )
