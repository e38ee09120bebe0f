"""What the full-resolution networks share: features at all nodes, and layers that mix them."""

import math
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from dinokit.data.description import SizedDescription
from dinokit.operators.networks.network import Network
from dinokit.operators.networks.sites import Sites
from dinokit.operators.networks.smoothing import Smoothing
from dinokit.operators.networks.sparse import SparseMatrix

PullBack = Callable[[Tensor], Tensor]
"""Takes gradients (batch, k, width, cells) by a layer's result to those by its argument."""
_FREQUENCIES = np.pi * np.arange(1, 5)[:, None, None]
_NUMBERS_AT_ONCE = 2**21  # Of one layer's features: about what a processor's cache holds.
_BIAS_RATE = 0.1


class FieldNetwork(Network):
    """A map from all nodal values of the parameter to all outputs.

    Its features h are (batch, width, cells). Each layer adds B mix(A h) to them, and then
    W (tanh(U h) * V h). The matrices act in each cell alone, and only the layer's mixer joins
    cells. A mixer is a module that returns its result and a `PullBack`.
    """

    is_spatial = is_full_resolution = True
    soap = MappingProxyType({"lr": 7e-3, "weight_decay": 0.05, "betas": [0.9, 0.98]})

    @classmethod
    def defaults_for(cls, samples: int, recipe: str) -> Mapping[str, Any]:
        passes = (2_000 if recipe == "fast" else 8_000) * (samples / 125) ** 0.85
        return {
            **cls.defaults,
            "epochs": max(1, round(passes / samples)),
            "batch_size": 2,
            "directions": 1,
            "jacobian_weight": 1.0,
            "validation_samples": min(16, samples // 40),
        }

    def __init__(
        self, about: SizedDescription, sites: Sites, width: int, mixers: Iterable[nn.Module]
    ) -> None:
        super().__init__()
        self._cells = len(sites.positions)
        reading, numbers = sites.reading(about.parameters)
        writing, totals = sites.writing(about.outputs)
        self.fields_in = _Lift(reading, width, self._cells) if reading.shape[0] else None
        self.fields_out = _Lift(writing, width, self._cells, 0.0) if writing.shape[0] else None
        self.numbers_in = _Numbers(numbers, about.parameters.size, width) if len(numbers) else None
        self.numbers_out = _Numbers(totals, about.outputs.size, width, 0.0) if len(totals) else None
        self.shares = constant(sites.weights)
        self.positions = constant(np.vstack([position_features(sites.positions), *sites.outline]))
        self.of_position = matrix(width, len(self.positions), 0.7)
        self.layers = nn.ModuleList(_Layer(mixer, width) for mixer in mixers)
        self.bias = nn.Parameter(torch.zeros(about.outputs.size))
        self.weigh_rows = Smoothing(about.parameters)
        self._at_once = max(1, _NUMBERS_AT_ONCE // (width * self._cells))

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_exporting():
            return self._run(x)[0]
        return torch.cat([self._run(some)[0] for some in x.split(self._at_once)])

    def value_and_rows(self, x: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """See `rows.value_and_rows`."""
        directions = directions.expand(x.shape[0], -1, -1)
        if torch.compiler.is_exporting():
            y, pull_back = self._run(x)
            return y, pull_back(directions)
        count, values, rows = max(1, self._at_once // directions.shape[1]), [], []
        for some, own in zip(x.split(count), directions.split(count), strict=True):
            y, pull_back = self._run(some)
            values.append(y)
            rows.append(torch.cat([pull_back(few) for few in own.split(self._at_once, 1)], 1))
        return torch.cat(values), torch.cat(rows)

    def shared(self) -> Any:
        """Return what all mixers get beside the features, and is worked out once for a batch."""

    def _run(self, x: Tensor) -> tuple[Tensor, PullBack]:
        h = self.of_position @ self.positions
        if self.fields_in is not None:
            h = h + self.fields_in(x)
        if self.numbers_in is not None:
            h = h + self.numbers_in(x)[..., None]
        pull_backs, shared = [], self.shared()
        for layer in self.layers:
            h, own = layer(h, shared)
            pull_backs.append(own)
        shares = self.shares.to(h.dtype)
        y = _BIAS_RATE * self.bias
        if self.fields_out is not None:
            y = y + self.fields_out.transposed(h)
        if self.numbers_out is not None:
            y = y + self.numbers_out.transposed((h * shares).sum(dim=-1))

        def pull_back(directions: Tensor) -> Tensor:
            g: Any = None if self.fields_out is None else self.fields_out(directions)
            if self.numbers_out is not None:
                spread = self.numbers_out(directions)[..., None] * shares
                g = spread if g is None else g + spread
            for own in reversed(pull_backs):
                g = own(g)
            rows: Any = 0 if self.fields_in is None else self.fields_in.transposed(g)
            if self.numbers_in is not None:
                rows = rows + self.numbers_in.transposed(g.sum(dim=-1))
            return rows

        return y, pull_back


class _Layer(nn.Module):
    def __init__(self, mixer: nn.Module, width: int) -> None:
        super().__init__()
        self.mixer = mixer
        self.before, self.after, self.gate, self.value, self.down = (
            matrix(width, width, gain) for gain in (1.0, 0.5, 0.7, 0.7, 0.4)
        )

    def forward(self, h: Tensor, shared: Any) -> tuple[Tensor, PullBack]:
        mixed, through_mixer = self.mixer(apply(self.before, h), shared)
        h = h + apply(self.after, mixed)
        gate, value = torch.tanh(apply(self.gate, h)), apply(self.value, h)
        product = gate * value

        def pull_back(g: Tensor) -> Tensor:
            inner, slope = apply(self.down.T, g), torch.addcmul(value, product, gate, value=-1)
            g = g + apply(self.gate.T, inner * slope[:, None])
            g = g + apply(self.value.T, inner * gate[:, None])
            return g + apply(self.before.T, through_mixer(apply(self.after.T, g)))

        return h + apply(self.down, product), pull_back


class _Lift(nn.Module):
    """A linear map from flat vectors to features, by way of the values in each cell."""

    def __init__(self, placing: Any, width: int, cells: int, gain: float = 0.7) -> None:
        super().__init__()
        self.placing, self._cells = SparseMatrix(placing), cells
        self.weight = matrix(width, placing.shape[0] // cells, gain)

    def forward(self, x: Tensor) -> Tensor:
        return apply(self.weight, self.placing.times_transposed(x).unflatten(-1, (-1, self._cells)))

    def transposed(self, h: Tensor) -> Tensor:
        return self.placing.times(apply(self.weight.T, h).flatten(-2))


class _Numbers(nn.Module):
    """The same for some entries that have no place, and so act in all cells alike."""

    def __init__(self, entries: np.ndarray, size: int, width: int, gain: float = 0.7) -> None:
        super().__init__()
        self.picking = SparseMatrix(scipy.sparse.eye_array(size, format="csr")[entries])
        self.weight = matrix(width, len(entries), gain)

    def forward(self, x: Tensor) -> Tensor:
        return self.picking.times_transposed(x) @ self.weight.T

    def transposed(self, h: Tensor) -> Tensor:
        return self.picking.times(h @ self.weight)


def apply(weight: Tensor, h: Tensor) -> Tensor:
    """Return `weight @ h`. Left to itself, torch would transpose all of h for one large product."""
    return weight.expand(*h.shape[:-2], -1, -1) @ h


def matrix(rows: int, columns: int, gain: float) -> nn.Parameter:
    """Return weights that multiply the size of a vector's entries by about `gain`."""
    return nn.Parameter(torch.randn(rows, columns) * gain / math.sqrt(columns))


def constant(array: np.ndarray) -> Tensor:
    """Return a buffer that follows from the problem, so that no file needs to hold it."""
    return nn.Buffer(torch.tensor(array, dtype=torch.float32).contiguous(), persistent=False)


def position_features(positions: np.ndarray) -> np.ndarray:
    """Return 1, slow waves, and whether it is on a face of the unit box, for each position."""
    x = positions.T
    angles, on_face = (
        np.vstack(_FREQUENCIES * x),
        (x == x.min(1)[:, None]) | (x == x.max(1)[:, None]),
    )
    return np.vstack([np.ones_like(x[:1]), np.sin(angles), np.cos(angles), on_face])
