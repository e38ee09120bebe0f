"""Sparse matrices that take fields from one mesh to another of the same domain."""

from dataclasses import replace

import numpy as np
import scipy

from dinokit.data.grids import grid_of
from dinokit.data.mesh import Mesh
from dinokit.data.space import Part, Space
from dinokit.data.support.errors import InputError

_MARGIN = 0.5  # Two meshes of a curved domain overlap only up to a part of a cell.
_CORRECTIONS = 2


def transfer(
    source: Space, target: Space, *, project: bool = False, only_fields: bool = False
) -> scipy.sparse.csr_array:
    """Return the matrix from vectors of `source` to the same quantities in `target`.

    Fields are interpolated. With `project`, one that goes to a coarser mesh is taken most of the
    way from there to its L2 projection, so that rough detail is averaged and not aliased. Values at
    points without a mesh count as a field too, unless `only_fields`. Any other part must be the
    same on both sides.
    """
    if len(source.parts) != len(target.parts):
        raise InputError(f"The parts {source.names} are not the parts {target.names}.")
    is_named = sorted(source.names) == sorted(target.names)
    pairs = [
        (source[new.name] if is_named else old, new)
        for old, new in zip(source, target, strict=True)
    ]
    whole = scipy.sparse.block_diag(
        [_between(*pair, project, only_fields) for pair in pairs], format="coo"
    )
    columns, rows = (
        np.concatenate([part.entries for part in side]) for side in zip(*pairs, strict=True)
    )
    entries = whole.data, (rows[whole.row], columns[whole.col])
    return scipy.sparse.csr_array(entries, shape=(target.size, source.size))


def at_points(part: Part, points: np.ndarray) -> scipy.sparse.csr_array:
    """Do what `Part.interpolation` does, also for nodes without a mesh and near a curved edge."""
    if part.points is not None and np.array_equal(part.points, points):
        return scipy.sparse.eye_array(part.size, format="csr")
    matrix = _with_mesh(part).interpolation(points, margin=_MARGIN)
    matrix.data[np.abs(matrix.data) < 1e-12 * np.abs(matrix.data).max()] = 0.0
    matrix.eliminate_zeros()
    return matrix


def lumped(part: Part) -> np.ndarray:
    """Return a positive weight for each value: a diagonal that is close to the inner product."""
    diagonal = part.inner_product.diagonal()
    return diagonal * (abs(part.inner_product).sum() / diagonal.sum())


def _between(old: Part, new: Part, project: bool, only_fields: bool) -> scipy.sparse.csr_array:
    if _alone(old).difference(_alone(new)) is None:
        return scipy.sparse.eye_array(old.size, format="csr")
    ours, theirs = (np.empty(0) if part.times is None else part.times for part in (old, new))
    same_times = ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-6, 0)
    if not same_times or (old.experiments, (old.nodal or old).components) != (
        new.experiments,
        new.components,
    ):
        raise InputError(f"The part {old.name} is {old.summary}, and cannot become {new.summary}.")
    is_field = (old.nodal or old).points is not None and (old.is_field or not only_fields)
    if not is_field or new.points is None or new.nodal is not None:
        raise InputError(
            f"The part {old.name} ({old.summary}) is no field, so it has no values at other points."
        )
    matrix = at_points(old, new.points)
    if not project or old.size <= new.size or old.points is None:
        return matrix
    back = at_points(new, old.points)
    moments = back.T @ old.inner_product
    mass = moments @ back
    sums = abs(mass).sum(axis=1)
    step = scipy.sparse.diags_array(np.divide(1, sums, out=np.zeros_like(sums), where=sums > 0))
    for _ in range(_CORRECTIONS):
        matrix = matrix + step @ (moments - mass @ matrix)
    return matrix


def _alone(part: Part) -> Space:
    return Space([replace(part, name="own", entries=np.arange(part.size))])


def _with_mesh(part: Part) -> Part:
    """Return the part, with a mesh between its points if it has none that fits them."""
    if part.nodal is not None or part.points is None or part.nodes_of_cells is not None:
        return part
    if (grid := grid_of(part.points)) is not None:
        cells = np.argsort(grid.places)[Mesh.grid(grid.axes).cells]
        shape = ("line", "quad", "hexahedron")[len(grid.axes) - 1]
    else:
        try:
            unit = (part.points - part.points.mean(axis=0)) / np.ptp(part.points, axis=0).max()
            cells = scipy.spatial.Delaunay(unit).simplices
        except scipy.spatial.QhullError, ValueError:
            raise InputError(
                f"The points of the part {part.name} fill no domain, so it has no values between "
                "them. Describe it with its mesh."
            ) from None
        shape = "triangle" if unit.shape[1] == 2 else "tetra"
        cells = cells[np.abs(np.linalg.det(unit[cells[:, 1:]] - unit[cells[:, :1]])) > 1e-14]
    return replace(part, mesh=Mesh(part.points, cells, shape), cell_nodes=cells)
