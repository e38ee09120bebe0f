"""Measuring how much each part of a dataset varies, so that none hides another."""

from dataclasses import replace

import numpy as np

from dinokit.data.description import Description
from dinokit.data.space import Part, Space
from dinokit.data.store.dataset import Dataset
from dinokit.data.store.lazy import LazyArray

_GAP = 100.0  # Anonymous entries whose sizes lie this far apart are taken to be in other units.
_ROUNDING = 4 * np.finfo(np.float64).eps
_CONSTANT = 1e-12


def with_scales(data: Dataset) -> Dataset:
    """Return the dataset with a scale for each part of its parameters and outputs that has none."""
    about, header = with_prior_scales(data.description), data.header
    is_bound = bool(header.input_basis or header.output_basis or header.random_rows)
    spaces = {}
    for side in ("parameters", "outputs"):
        space, rows = getattr(about, side), getattr(data, side)
        if space.parts[0].scale is None:
            if space.is_anonymous and not (space.has_fields or is_bound):
                space = _by_magnitude(space, rows, centred=side == "parameters")
            spaces[side] = _relative(space, _variations(space, rows))
    return replace(data, description=about.replace(**spaces).sized(0, 0))


def with_prior_scales(about: Description) -> Description:
    """Give the parts of a parameter the scales that they have under the prior, if there is one."""
    space = about.parameters
    if about.prior is None or space is None or space.parts[0].scale is not None:
        return about
    if len(space.parts) == 1:
        return about.replace(parameters=space.with_scales([1.0]))
    parts = space.split(about.spread.deviations[None])
    return about.replace(parameters=_relative(space, [p.norms(parts[p.name])[0] for p in space]))


def _relative(space: Space, sizes: list[float]) -> Space:
    first = sizes[0] or 1.0
    return space.with_scales(float(size / first) or 1.0 for size in sizes)


def _variations(space: Space, rows: LazyArray) -> list[float]:
    """Return each part's root mean square distance from its mean, or its size if it is constant."""
    if len(space.parts) == 1:
        return [1.0]
    mean, squares = rows.mean_row(), np.zeros(len(space.parts))
    for block in rows.blocks():
        squares += [np.square(p.norms((block - mean)[:, p.entries])).sum() for p in space]
    sizes = np.array([part.norms(mean[None, part.entries])[0] for part in space])
    spreads = np.sqrt(squares / len(rows))
    return list(np.where(spreads > _CONSTANT * sizes, spreads, sizes))


def _by_magnitude(space: Space, rows: LazyArray, *, centred: bool) -> Space:
    """Split one anonymous part at wide gaps between the sizes of its entries."""
    origin, (whole,) = rows[0] * centred, space.parts
    sizes = np.sqrt(sum(np.square(block - origin).sum(axis=0) for block in rows.blocks()))
    # What is zero up to rounding, as a sensor on a fixed boundary, goes with the largest.
    sizes = np.where(sizes > _ROUNDING * sizes.max(), sizes, sizes.max())
    rising = np.sort(sizes)
    groups = np.searchsorted(rising[1:][rising[1:] > _GAP * rising[:-1]], sizes, side="right")
    if not groups.any() or whole.frames > 1:
        return space
    members = sorted((np.flatnonzero(groups == n) for n in np.unique(groups)), key=lambda e: e[0])
    points = space.coordinates
    parts = [
        Part(f"{whole.name}_{n}", len(at), None if points is None else points[at], entries=at)
        for n, at in enumerate(members, 1)
    ]
    return Space(parts, is_anonymous=True)
