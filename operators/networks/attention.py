"""A neural operator for any mesh, by attention among a few learnt slices of the domain."""

from types import MappingProxyType
from typing import Any, Self

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from dinokit.data.description import SizedDescription
from dinokit.operators.networks.field import FieldNetwork, PullBack, apply, constant, matrix
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.sites import Sites, require_fields, unit_box

_CHANNELS_PER_HEAD = 4


class AttentionNetwork(FieldNetwork):
    """Mixes nodes through `modes` squared slices, after Transolver (arXiv 2402.02366).

    A slice is a soft region around a learnt centre, and its token the mean of the features there.
    Tokens attend to each other, and go back to the nodes with the same soft weights. Unlike in the
    paper, all samples and layers have the same slices, and each head prefers a learnt offset.
    """

    defaults = MappingProxyType({"width": 32, "depth": 4, "modes": 10})

    @classmethod
    def between(cls, spaces: Spaces, **sizes: Any) -> Self:
        return cls(spaces.description, **sizes)

    def __init__(self, about: SizedDescription, *, width: int, depth: int, modes: int) -> None:
        field = require_fields(about)[0]
        assert field.points is not None
        same = scipy.sparse.eye_array(field.size, format="csr")
        sites = Sites(field, unit_box(field.points), 1, same, same)
        points = field.points - field.points.mean(axis=0)
        slices = _Slices(points / np.ptp(points, axis=0).max(), sites.weights, modes**2)
        super().__init__(about, sites, width, [_Attention(slices, width) for _ in range(depth)])
        self.slices = slices

    def shared(self) -> Any:
        return self.slices()


class _Slices(nn.Module):
    def __init__(self, points: np.ndarray, shares: np.ndarray, count: int) -> None:
        super().__init__()
        chosen, gaps = [], np.linalg.norm(points - points[0], axis=1)
        for _ in range(min(count, len(points))):  # Each is the farthest from all before.
            chosen.append(int(np.argmax(gaps.round(7))))
            own = np.linalg.norm(points - points[chosen[-1]], axis=1)
            gaps = own if len(chosen) == 1 else np.minimum(gaps, own)
        spacing = max(gaps.max(), len(points) ** (-1 / points.shape[1]) / 2)
        self.points, self.shares = constant(points.T / spacing), constant(shares)
        self.start = nn.Buffer(torch.tensor(points[chosen] / spacing).float())
        self.moves = nn.Parameter(torch.zeros(self.start.numel()))
        self.sharpness = nn.Parameter(torch.zeros(len(chosen)))

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the centres, and the weights (slices, nodes) to the slices and back from them."""
        centres = self.start + self.moves.view_as(self.start)
        with torch.autocast(centres.device.type, enabled=False):
            squares = torch.addmm(
                centres.square().sum(1, keepdim=True), centres, self.points, alpha=-2
            )
            squares = squares + self.points.square().sum(dim=0)
            back = torch.softmax((-self.sharpness.exp()[:, None] * squares).clamp(min=-40), dim=0)
            masses = back * self.shares
        return centres, masses / masses.sum(dim=1, keepdim=True), back


class _Attention(nn.Module):
    def __init__(self, slices: _Slices, width: int) -> None:
        super().__init__()
        count, dimension = slices.start.shape
        self._heads = width // np.gcd(width, _CHANNELS_PER_HEAD).item()
        self.query, self.key = matrix(width, width, 0.3), matrix(width, width, 0.3)
        reaches = torch.logspace(0, np.log10(count ** (1 / dimension) / 2), self._heads)
        self.reaches = nn.Parameter(reaches.log())
        self.offsets = nn.Parameter(0.5 * torch.randn(self._heads * dimension))

    def forward(self, h: Tensor, slices: tuple[Tensor, ...]) -> tuple[Tensor, PullBack]:
        centres, into, back = slices
        gaps = (centres[:, None] - centres) / self.reaches.exp()[:, None, None, None]
        nearness = -(gaps - self.offsets.view(self._heads, 1, 1, -1)).square().sum(dim=-1)
        tokens = h @ into.T
        q, k, v = map(self._by_head, (apply(self.query, tokens), apply(self.key, tokens), tokens))
        weights = torch.softmax(q.mT @ k + nearness.clamp(min=-40), dim=-1)

        def pull_back(g: Tensor) -> Tensor:
            g, own = self._by_head(g @ back.T), weights[:, None]
            by_weights = g.mT @ v[:, None]
            by_scores = own * (by_weights - (own * by_weights).sum(dim=-1, keepdim=True))
            by_query = apply(self.query.T, (k[:, None] @ by_scores.mT).flatten(-3, -2))
            by_key = apply(self.key.T, (q[:, None] @ by_scores).flatten(-3, -2))
            return ((g @ own).flatten(-3, -2) + by_query + by_key) @ into

        return (v @ weights.mT).flatten(-3, -2) @ back, pull_back

    def _by_head(self, tokens: Tensor) -> Tensor:
        return tokens.unflatten(-2, (self._heads, -1))
