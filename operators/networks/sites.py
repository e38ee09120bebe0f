"""Where a full-resolution network holds its features, and how the parts get there and back."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from dinokit.data import InputError, Part, Space
from dinokit.data.description import SizedDescription
from dinokit.data.transfer import at_points, lumped


def fields_of(about: SizedDescription) -> list[Part]:
    """Return a scalar field on the nodes of each field of a problem, the finest first."""
    parts = [part for part in about.parameters if is_spread_out(part)]
    parts += [part for part in about.outputs if part.is_field and part.points is not None]
    return sorted(map(_scalar, parts), key=lambda part: -part.size)


def is_spread_out(part: Part) -> bool:
    """Whether a part of the parameter enters at its points, or else as numbers for all points."""
    return part.points is not None and len(part.points) > 2 ** part.points.shape[1]


def require_fields(about: SizedDescription) -> list[Part]:
    """Return `fields_of`, or raise if there are none."""
    if not (fields := fields_of(about)):
        raise InputError(
            "A full-resolution network needs a field with known nodes (parameter_coordinates), "
            "and this dataset has none. Use the residual architecture."
        )
    return fields


def _scalar(part: Part) -> Part:
    assert part.points is not None
    count, step = len(part.points), part.components
    mass = None if part.mass is None else part.mass[::step][:, ::step]
    single = {"components": 1, "experiments": 1, "times": None, "entries": np.arange(count)}
    return replace(part, size=count, mass=mass, **single)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Sites:
    """The nodes of a scalar `field`, gathered into cells of `slots` values each.

    Each component of each part, at each time and in each experiment, is one channel. Features are
    flat, and go channel by channel, then slot by slot, then cell by cell.
    """

    field: Part
    positions: np.ndarray
    """The centre of each cell in the unit box, (cells, dimension)."""
    slots: int
    means: scipy.sparse.csr_array
    """The matrix from nodal values to those in the slots."""
    samples: scipy.sparse.csr_array
    """The transposed matrix from the values in the slots to nodal ones."""

    @cached_property
    def weights(self) -> np.ndarray:
        """Each cell's share of the domain."""
        sums = (self.samples @ lumped(self.field)).reshape(self.slots, -1).sum(axis=0)
        return sums / sums.sum()

    @property
    def outline(self) -> np.ndarray:
        """How far each slot lies outside the domain, (slots, cells). A grid's own needs no rows."""
        outside = 1 - self.means.sum(axis=1).reshape(self.slots, -1)
        return outside if self.means.nnz > self.field.size else outside[:0]

    def reading(self, space: Space) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """Return the matrix from a parameter to features, and the entries that are mere numbers."""
        assert self.field.points is not None
        parts = [part for part in space if is_spread_out(part)]
        blocks = [self.means @ at_points(_scalar(part), self.field.points) for part in parts]
        return _by_channel(space, parts, blocks)

    def writing(self, space: Space) -> tuple[scipy.sparse.csr_array, np.ndarray]:
        """Return the transposed matrix from features to outputs, and the outputs with no point."""
        parts = [part for part in space if part.points is not None]
        blocks = [self.samples @ at_points(self.field, part.points).T for part in parts]  # type: ignore[arg-type]
        return _by_channel(space, parts, blocks)


def channels_of(part: Part) -> np.ndarray:
    """Return the entries (channels, points) of each channel of a part with points."""
    entries = part.entries.reshape(part.frames, -1, part.components)
    return entries.transpose(0, 2, 1).reshape(part.frames * part.components, -1)


def _by_channel(
    space: Space, parts: list[Part], blocks: list[scipy.sparse.csr_array]
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    identity = scipy.sparse.eye_array(space.size, format="csr")
    rows = [
        block @ identity[entries]
        for part, block in zip(parts, blocks, strict=True)
        for entries in channels_of(part)
    ]
    placed = np.concatenate([np.empty(0, np.int64), *(part.entries for part in parts)])
    matrix = scipy.sparse.vstack([identity[:0], *rows], format="csr")
    return matrix, np.setdiff1d(np.arange(space.size), placed)


def unit_box(points: np.ndarray) -> np.ndarray:
    """Return points, moved and stretched to fill the unit box."""
    span = np.ptp(points, axis=0)
    return (points - points.min(axis=0)) / np.where(span > 1e-9 * span.max(), span, np.inf)
