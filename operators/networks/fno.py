"""The Fourier neural operator between two bases that dinokit 0.2 stored as `fno`."""

import itertools
import math
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from dinokit.data import InputError
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.network import Network
from dinokit.operators.networks.real_fourier import RealFNO


class FNO(Network):
    """Decodes its input to a field on the parameter's grid, and applies Fourier layers.

    The result is interpolated at the sensors or nodes, and returned in the output basis. The grid
    is padded by an eighth, since fields are not periodic.
    """

    decoder: Tensor
    positions: Tensor
    readout: Tensor
    is_spatial, is_real = True, False
    defaults = MappingProxyType({"width": 16, "depth": 3})

    @classmethod
    def between(cls, spaces: Spaces, **sizes: Any) -> Self:
        return cls(spaces, **sizes)

    def __init__(self, spaces: Spaces, *, width: int, depth: int, modes: int) -> None:
        super().__init__()
        nodes, components = spaces.nodes("parameter", "fno")
        self.grid, place = _grid(nodes, components)
        vectors = spaces.unit_decoder
        decoder = np.zeros((math.prod(self.grid), components.max() + 1, vectors.shape[1]))
        decoder[place, components] = vectors
        axes = [np.linspace(0, 1, size) for size in self.grid]
        positions = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        readout = _readout(spaces, axes)
        for name, array in (("decoder", decoder), ("positions", positions), ("readout", readout)):
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32))
        self.padded = tuple(scipy.fft.next_fast_len(n + n // 8, real=True) for n in self.grid)
        self.lift = nn.Linear(decoder.shape[1] + len(axes), width)
        self.layers = nn.ModuleList(_FourierLayer(width, self.padded, modes) for _ in range(depth))
        self.project = nn.Linear(width, readout.shape[1])
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, x: Tensor) -> Tensor:
        field = torch.einsum("br,ncr->bnc", x, self.decoder).unflatten(1, self.grid)
        h = self.lift(torch.cat([field, self.positions.expand(len(x), *self.positions.shape)], -1))
        margins = [(0, wide - n) for n, wide in zip(self.grid, self.padded, strict=True)]
        h = nn.functional.pad(h, [0, 0, *itertools.chain(*reversed(margins))])
        for layer in self.layers:
            h = layer(h)
        h = h[(slice(None), *map(slice, self.grid))]
        return self.project(h).flatten(1) @ self.readout.flatten(0, 1)

    def for_export(self) -> nn.Module:
        return RealFNO(self)


class _FourierLayer(nn.Module):
    """h <- h + gelu(W h + K h), where K multiplies each low Fourier mode by a matrix."""

    kept: Tensor

    def __init__(self, width: int, grid: tuple[int, ...], modes: int) -> None:
        super().__init__()
        frequencies = [np.fft.fftfreq(n, 1 / n) for n in grid[:-1]]
        mesh = np.meshgrid(*frequencies, np.arange(grid[-1] // 2 + 1), indexing="ij")
        kept = np.flatnonzero(np.abs(mesh).max(axis=0) < modes - 0.5)
        self.register_buffer("kept", torch.tensor(kept))
        self.spectral = nn.Parameter(torch.randn(len(kept), width, width, 2) / width)
        self.local = nn.Linear(width, width)

    def forward(self, h: Tensor) -> Tensor:
        axes = tuple(range(1, h.ndim - 1))
        spectrum = torch.fft.rfftn(h.to(self.spectral.dtype), dim=axes)
        flat = spectrum.flatten(1, -2)
        low = flat.index_select(1, self.kept).transpose(0, 1)
        mixed = (low @ torch.view_as_complex(self.spectral)).transpose(0, 1)
        full = torch.zeros_like(flat).index_add(1, self.kept, mixed).reshape(spectrum.shape)
        # A real transform is defined only for real values at its first and its middle frequency.
        lines = torch.fft.ifftn(full, dim=axes[:-1]) if len(axes) > 1 else full
        count = h.shape[-2]
        is_free = 2 * torch.arange(lines.shape[-2], device=h.device)[:, None] % count > 0
        smooth = torch.fft.irfft(torch.complex(lines.real, lines.imag * is_free), count, dim=-2)
        return h + nn.functional.gelu(self.local(h) + smooth)


def _grid(nodes: np.ndarray, components: np.ndarray) -> tuple[tuple[int, ...], np.ndarray]:
    """Return the shape of the grid that nodes in the unit box form, and each one's place in it."""
    shape = np.array([len(np.unique(axis.round(6))) for axis in nodes.T])
    steps = nodes * (shape - 1)
    complete = math.prod(shape.tolist()) * (components.max() + 1) == len(nodes)
    if not complete or shape.min() < 2 or np.abs(steps - steps.round()).max() > 1e-3:
        raise InputError(
            "The fno architecture needs parameter nodes on a regular grid, and these are not. "
            "Use the residual or deeponet architecture."
        )
    grid = tuple(shape.tolist())
    return grid, np.ravel_multi_index(tuple(steps.round().astype(int).T), grid)


def _readout(spaces: Spaces, axes: list[np.ndarray]) -> np.ndarray:
    """Return the map (grid, components, rank) that interpolates a field and encodes the values."""
    points, components = spaces.nodes("output", "fno")
    knots = tuple(np.concatenate([[0.0], axis, [1.0]]) for axis in axes)
    weights = scipy.interpolate.NdBSpline.design_matrix(points.clip(0, 1), knots, 1)
    weights.resize(len(points), math.prod(map(len, axes)))
    encoder = spaces.unit_encoder
    parts = [weights.T @ (encoder * (components == c)[:, None]) for c in np.unique(components)]
    return np.stack(parts, axis=1)
