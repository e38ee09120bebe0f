"""A mesh as plain arrays, and the values of a nodal field anywhere on it, without FEniCSx."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from dinokit.data.support.errors import InputError

_DIMENSIONS = {"line": 1, "triangle": 2, "quad": 2, "tetra": 3, "hexahedron": 3}
_MARGIN = 0.01  # How far outside its cell a point may lie, in units of that cell.
_PAIRS_AT_ONCE = 2**17


@dataclass(frozen=True, eq=False)
class Mesh:
    """The `points` (n, dimension) of a mesh, and its `cells` as rows of point numbers.

    The vertices of a cell are in the order of FEniCSx, in which a square is (0, 0), (1, 0), (0, 1),
    (1, 1). `shape` is "line", "triangle", "quad", "tetra" or "hexahedron". Left out, it is found
    from the cells.

        >>> Mesh.grid([[0, 1, 2], [0, 1]]).shape
        'quad'
    """

    points: np.ndarray
    cells: np.ndarray
    shape: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", self.shape or _shape_of(self.points, self.cells))

    @classmethod
    def grid(cls, axes: Sequence[Sequence[float] | np.ndarray]) -> Mesh:
        """Return the mesh of boxes between the values of 1 to 3 axes. The last runs fastest."""
        points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).astype(np.float64)
        numbers = np.arange(points[..., 0].size).reshape(points.shape[:-1])
        corners = [
            numbers[tuple(slice(1, None) if far else slice(-1) for far in corner)].ravel()
            for corner in _corners(len(axes))
        ]
        shape = ("line", "quad", "hexahedron")[len(axes) - 1]
        return cls(points.reshape(-1, len(axes)), np.stack(corners, axis=1), shape)

    @property
    def dimension(self) -> int:
        """That of the cells, which is 2 for a surface in space. It is 0 for an unknown shape."""
        return _DIMENSIONS.get(self.shape, 0)

    @property
    def _is_simplex(self) -> bool:
        return self.cells.shape[1] == self.dimension + 1

    def interpolation(
        self, nodes: np.ndarray, cell_nodes: np.ndarray, points: np.ndarray, margin: float = 0.0
    ) -> scipy.sparse.csr_array:
        """Return the matrix from a field's values at `nodes` to its values at `points`.

        In each cell the field is the polynomial through the rows `cell_nodes` of `nodes`. Points
        may lie outside the mesh by about `margin` cells.
        """
        cells, places = self._locate(points, self._bulge(nodes, cell_nodes) + margin)
        weights = self.weights(nodes, cell_nodes, cells, places[:, None])[:, 0]
        starts = np.arange(len(points) + 1) * cell_nodes.shape[1]
        entries = weights.ravel(), cell_nodes[cells].ravel(), starts
        return scipy.sparse.csr_array(entries, shape=(len(points), len(nodes)))

    def weights(
        self, nodes: np.ndarray, cell_nodes: np.ndarray, cells: np.ndarray, places: np.ndarray
    ) -> np.ndarray:
        """Return the weights (cells, k, nodes) of each cell's nodes at k reference places."""
        exponents = self._exponents(cell_nodes.shape[1])

        def monomials(at: np.ndarray) -> np.ndarray:
            return ((2 * at[..., None, :] - 1) ** exponents).prod(axis=-1)

        at_nodes = self._reference_places(cells[:, None], nodes[cell_nodes[cells]])[0]
        return monomials(places) @ np.linalg.pinv(monomials(at_nodes))

    def corner_places(self) -> np.ndarray:
        """Return the reference places of a cell's vertices."""
        n = self.dimension
        return np.eye(n + 1, n, -1) if self._is_simplex else _corners(n).astype(np.float64)

    def _exponents(self, count: int) -> np.ndarray:
        """Return the monomials of the highest complete degree that `count` nodes determine."""
        found = np.zeros((1, self.dimension), dtype=np.int64)
        for degree in range(1, count):
            powers = np.array(list(itertools.product(range(degree + 1), repeat=self.dimension)))
            powers = powers[powers.sum(axis=1) <= degree] if self._is_simplex else powers
            if len(powers) > count:
                break
            found = powers
        return found

    def _bulge(self, nodes: np.ndarray, cell_nodes: np.ndarray) -> float:
        """Return how far the nodes of curved cells lie outside the straight ones."""
        if cell_nodes.shape[1] <= self.cells.shape[1]:
            return 0.0
        cells = np.arange(len(self.cells))[:, None]
        return float(self._reference_places(cells, nodes[cell_nodes])[1].max())

    def _locate(self, points: np.ndarray, bulge: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each point's cell and reference place, trying ever more of the nearest cells."""
        corners = self.points[self.cells]
        centres = corners.mean(axis=1)
        reach = (1.1 + 2 * bulge) * np.linalg.norm(corners - centres[:, None], axis=2).max()
        tree, cells = scipy.spatial.KDTree(centres), np.zeros(len(points), dtype=np.int64)
        gaps, waiting, count = np.full(len(points), np.inf), np.arange(len(points)), 4
        while len(waiting):
            count, unsure = min(count, len(centres)), []
            for some in np.array_split(waiting, 1 + len(waiting) * count // _PAIRS_AT_ONCE):
                distances, near = tree.query(points[some], list(range(1, count + 1)))
                outside = self._reference_places(near, points[some, None])[1]
                cells[some] = near[np.arange(len(some)), outside.argmin(axis=1)]
                gaps[some] = outside.min(axis=1)
                unsure.append(some[(gaps[some] > 1e-9) & (distances[:, -1] < reach)])
            waiting = np.concatenate(unsure) if count < len(centres) else waiting[:0]
            count *= 8
        if len(missed := np.flatnonzero(gaps > _MARGIN + 1.5 * bulge)):
            place = ", ".join(f"{x:.10g}" for x in points[missed[0]])
            raise InputError(
                f"Point {missed[0]} (counting from 0) at ({place}) lies outside the mesh. Move it "
                "inside or remove it."
            )
        return cells, self._reference_places(cells, points)[0]

    def _reference_places(self, cells: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Invert the cells' maps by Gauss-Newton, and return how far outside its cell each x is."""
        corners = self.points[self.cells[cells]]
        origin = corners[..., :1, :]
        size = np.abs(corners - origin).max(axis=(-2, -1), keepdims=True)
        corners, x = (corners - origin) / size, (x[..., None, :] - origin) / size
        places = np.full((*x.shape[:-2], self.dimension), 0.5)
        for _ in range(1 if self._is_simplex else 8):
            values, slopes = self._vertex_functions(places)
            tangents = slopes @ corners
            gram = tangents @ tangents.swapaxes(-1, -2) + 1e-30 * np.eye(self.dimension)
            misses = (x - values @ corners).swapaxes(-1, -2)
            places = (places + np.linalg.solve(gram, tangents @ misses)[..., 0]).clip(-2, 3)
        off = np.abs(x - self._vertex_functions(places)[0] @ corners).max(axis=(-2, -1))
        largest = places.sum(axis=-1) if self._is_simplex else places.max(axis=-1)
        return places, np.maximum(off, np.maximum(-places.min(axis=-1), largest - 1))

    def _vertex_functions(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the vertices' weights (..., 1, vertices) and slopes (..., axes, vertices)."""
        n, at = self.dimension, places[..., None, :]
        if self._is_simplex:
            values = np.concatenate([1 - at.sum(axis=-1, keepdims=True), at], axis=-1)
            return values, np.hstack([-np.ones((n, 1)), np.eye(n)])
        far = _corners(n)
        factors = np.where(far, at, 1 - at)
        slopes = [np.where(np.eye(n)[k], 2 * far - 1, factors).prod(axis=-1) for k in range(n)]
        return factors.prod(axis=-1)[..., None, :], np.stack(slopes, axis=-2)


def _corners(dimension: int) -> np.ndarray:
    return np.array(list(itertools.product((0, 1), repeat=dimension)))[:, ::-1]


def _shape_of(points: np.ndarray, cells: np.ndarray) -> str:
    if cells.shape[1] != 4:
        return {2: "line", 3: "triangle", 8: "hexahedron"}.get(cells.shape[1], "other")
    if points.shape[1] < 3:
        return "quad"
    # No two quadrilaterals share three vertices, as tetrahedra do.
    faces = np.sort(cells[:, list(itertools.combinations(range(4), 3))]).reshape(-1, 3)
    return "quad" if len(cells) > 1 and len(np.unique(faces, axis=0)) == len(faces) else "tetra"
