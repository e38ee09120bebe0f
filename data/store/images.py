"""A dataset's fields as the arrays (samples, channels, *grid) that other libraries train on."""

from collections.abc import Sequence

import numpy as np

from dinokit.data.grids import grid_of, points_of
from dinokit.data.space import Space
from dinokit.data.store.dataset import Dataset
from dinokit.data.store.lazy import LazyArray
from dinokit.data.support.errors import InputError
from dinokit.data.support.limits import require_memory
from dinokit.data.transfer import at_points


def on_grid(data: Dataset, shape: Sequence[int] | None) -> tuple[np.ndarray, np.ndarray]:
    """Do the work of `Dataset.on_grid`."""
    about = data.description
    nodes = [
        at for p in (*about.parameters, *about.outputs) if (at := (p.nodal or p).points) is not None
    ]
    if not nodes:
        raise InputError(
            "This dataset has no coordinates. Read `parameters` and `outputs` as they are."
        )
    if shape is not None:
        lower, upper = (points := max(nodes, key=len)).min(axis=0), points.max(axis=0)
        if len(shape) != len(lower) or min(shape) < 2:
            raise InputError(f"The shape {shape} must be {len(lower)} numbers, each 2 or more.")
        axes = tuple(map(np.linspace, lower, upper, shape, strict=True))
    elif (grid := next(filter(None, map(grid_of, nodes)), None)) is not None:
        axes = grid.axes
    else:
        raise InputError("No field's nodes form a grid. Give one, as in `on_grid((64, 64))`.")
    return _side(about.parameters, data.parameters, axes), _side(about.outputs, data.outputs, axes)


def _side(space: Space, rows: LazyArray, axes: Sequence[np.ndarray]) -> np.ndarray:
    shape = tuple(map(len, axes))
    counts = [
        p.size if (p.nodal or p).points is None else p.frames * (p.nodal or p).components
        for p in space
    ]
    size = 4 * len(rows) * sum(counts) * np.prod(shape, dtype=float)
    require_memory(size, f"{len(rows)} samples on this grid", "Take a `subset`, or a smaller grid.")
    images, points = np.empty((len(rows), sum(counts), *shape), np.float32), points_of(axes)
    for part, channels in zip(space, np.split(images, np.cumsum(counts)[:-1], axis=1), strict=True):
        matrix, start = None if (part.nodal or part).points is None else at_points(part, points), 0
        for block in rows.blocks():
            values, own = block[:, part.entries], channels[start : (start := start + len(block))]
            if matrix is None:
                own[:] = values.reshape(*values.shape, *[1] * len(shape))
            else:
                values = (values @ matrix.T).reshape(len(block), part.frames, len(points), -1)
                own[:] = values.transpose(0, 1, 3, 2).reshape(own.shape)
    return images
