"""A spectral neural operator, on the fields' own grid or on one that is laid over their mesh."""

import math
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from dinokit.data import Part
from dinokit.data.description import SizedDescription
from dinokit.data.grids import grid_of, points_of
from dinokit.operators.networks.field import FieldNetwork, PullBack, constant, matrix
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.overlay import Overlay, overlay
from dinokit.operators.networks.sites import Sites, fields_of, require_fields

_RADIAL_TERMS = 5


class SpectralNetwork(FieldNetwork):
    """Mixes cells by filters: each channel's waves are multiplied by a learnt function of theirs.

    A cell is a patch of up to `width` nodes. Along each axis a channel goes into `modes` cosines or
    sines and comes back from either, so that some filters are derivatives and each kind of boundary
    has its waves. The transforms are real matrix products, with no FFT and no padding.
    """

    defaults = MappingProxyType({"width": 32, "depth": 4, "modes": 28})

    @classmethod
    def replaces_bases(cls, about: SizedDescription) -> bool:
        return bool(fields_of(about))

    @classmethod
    def between(cls, spaces: Spaces, **sizes: Any) -> Self:
        return cls(spaces.description, **sizes)

    def __init__(self, about: SizedDescription, *, width: int, depth: int, modes: int) -> None:
        fields = require_fields(about)
        field, over = _grid_among(fields) or (fields[0], overlay(fields[0]))
        sites, centres = _patches(field, over, width, modes)
        lengths = np.array([np.ptp(axis) for axis in over.grid.axes])
        waves = _Waves(centres, lengths / lengths.max(), width, modes)
        super().__init__(about, sites, width, [_Filter(waves, width) for _ in range(depth)])
        self.waves = waves

    def shared(self) -> Any:
        return self.waves


def _grid_among(fields: list[Part]) -> tuple[Part, Overlay] | None:
    for part in fields:
        if (grid := grid_of(part.points)) is not None:  # type: ignore[arg-type]
            same = scipy.sparse.eye_array(part.size, format="csr")
            return part, Overlay(grid, same, same)
    return None


def _patches(field: Part, over: Overlay, width: int, modes: int) -> tuple[Sites, list[np.ndarray]]:
    """Return patches, about `modes` squared of them, and their centres along each axis."""
    grid = over.grid
    shape = np.array(grid.shape)
    wanted = modes ** min(1, 2 / len(shape))
    largest = math.floor(width ** (1 / len(shape)) + 1e-9)
    sides = np.clip(np.rint((shape - 1) / wanted), 1, largest).astype(np.int64)
    before = (sides - 1) // 2
    counts = -(-(shape + before) // sides)
    nodes = np.array(np.unravel_index(grid.places, grid.shape)).T + before
    cells = np.ravel_multi_index(tuple((nodes // sides).T), counts)
    slots = np.ravel_multi_index(tuple((nodes % sides).T), sides)
    centres = [
        ((np.arange(count) * side + (side - 1) / 2 - first) / (size - 1)).clip(0, 1)
        for count, side, first, size in zip(counts, sides, before, shape, strict=True)
    ]
    places = scipy.sparse.eye_array(int(sides.prod() * counts.prod()), format="csc")
    spread = scipy.sparse.csr_array(places[:, slots * counts.prod() + cells])
    matrices = spread @ over.reading, spread @ over.writing
    return Sites(field, points_of(centres), int(sides.prod()), *matrices), centres


class _Waves(nn.Module):
    """Each channel's transforms, and the functions of a wave that filters are made of."""

    def __init__(
        self, centres: list[np.ndarray], lengths: np.ndarray, width: int, modes: int
    ) -> None:
        super().__init__()
        channels, numbers = np.arange(width), [np.arange(min(modes, len(x))) for x in centres]
        for axis, (x, k) in enumerate(zip(centres, numbers, strict=True)):
            angles = np.pi * k[:, None] * x
            waves = np.stack([np.cos(angles), np.sin(angles)]) * np.sqrt(np.where(k, 2, 1))[:, None]
            shares = np.diff((x[1:] + x[:-1]) / 2, prepend=0.0, append=1.0)
            changes = (channels >> axis) % 2
            is_sine = ((channels >> (len(centres) + axis % 2)) + changes * (axis == 2)) % 2
            setattr(self, f"into_{axis}", constant(waves[is_sine] * shares * len(x) ** 0.5))
            setattr(self, f"back_{axis}", constant(waves[is_sine ^ changes] / len(x) ** 0.5))
        k = (points_of(numbers) / lengths).T
        length = np.linalg.norm(k, axis=0)
        unit, logarithm = k / length.clip(min=1), np.log1p(length**2) / 2
        orders = np.arange(_RADIAL_TERMS)[:, None]
        radial = np.cos(np.pi * orders * logarithm / (logarithm.max() or 1)) / (1 + orders)
        left, right = np.triu_indices(len(k))
        products = 2 * unit[left] * unit[right] - (left == right)[:, None] * 2 / len(k)
        angular = np.vstack([np.ones_like(length), unit, products[:-1]])
        self.terms = constant((radial[:, None] * angular).reshape(-1, len(length)))
        self.logarithm = constant(logarithm - 0.5)
        self._axes = range(len(centres))[::-1]

    def filtered(self, h: Tensor, factors: Tensor, first: str, second: str) -> Tensor:
        """Transform, multiply and transform back. Each product takes the last axis to the front."""
        for axis in self._axes:
            waves = getattr(self, f"{first}_{axis}")
            h = (waves @ h.unflatten(-1, (-1, waves.shape[2])).mT).flatten(-2)
        h = h * factors.to(h.dtype)
        for axis in self._axes:
            waves = getattr(self, f"{second}_{axis}")
            h = (waves.mT @ h.unflatten(-1, (-1, waves.shape[1])).mT).flatten(-2)
        return h


class _Filter(nn.Module):
    """A smooth function of a wave's length and direction, times a power of its length."""

    def __init__(self, waves: _Waves, width: int) -> None:
        super().__init__()
        self.weight = matrix(width, len(waves.terms), 2.0)
        self.powers = nn.Parameter(torch.linspace(0, 2, width)[torch.randperm(width)])

    def forward(self, h: Tensor, waves: _Waves) -> tuple[Tensor, PullBack]:
        factors = (
            self.weight @ waves.terms * torch.exp(-self.powers.abs()[:, None] * waves.logarithm)
        )
        result = waves.filtered(h, factors, "into", "back")
        return result, lambda g: waves.filtered(g, factors, "back", "into")
