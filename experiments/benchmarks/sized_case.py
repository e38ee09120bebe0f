"""The sizes that `sizes` runs at, and the files that a user would bring at each."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import meshio
import numpy as np
import openpyxl

from dinokit.data import open_dataset
from dinokit.data.store.results import write_arrays

NOISE = 0.01


class Size(NamedTuple):
    samples: int = 100
    cells: int = 32
    sensors: int = 50
    width: int = 96


SIZES = {
    "small": Size(40, 12, 12, 32),
    "usual": Size(),
    "10x samples": Size(samples=1000),
    "10x nodes": Size(cells=103),
    "10x sensors": Size(sensors=500),
    "10x weights": Size(width=330),
}


@dataclass(frozen=True)
class Case:
    """One size, whose files lie in a folder of its name under `root`."""

    root: Path
    name: str

    @property
    def size(self) -> Size:
        return SIZES[self.name]

    def __truediv__(self, file: str) -> Path:
        return self.root / self.name / file

    def changes(self, sizes: str) -> bool:
        """Whether to run a job here that depends on these sizes, as in "samples nodes"."""
        return not self.name.startswith("10x") or self.name.split()[1] in sizes.split()

    def write_inputs(self) -> None:
        """Write the files that need no dataset."""
        rng, (samples, cells, sensors, _) = np.random.default_rng(0), self.size
        np.savetxt(self / "x.csv", rng.uniform(0.1, 0.9, (sensors, 2)), delimiter=",")
        grids = rng.random((samples, 2, cells + 1, cells + 1), np.float32)
        write_arrays(self / "grids.h5", {"parameters": grids[:, 0], "outputs": grids[:, 1]})
        points, triangles = _square(cells + 1)
        field = {"m": np.sin(3 * points[:, 0]) * points[:, 1]}
        meshio.write_points_cells(self / "field.vtu", points, [("triangle", triangles)], field)
        points, triangles = _square(7 * cells)
        tags = [np.arange(len(triangles)) % 2 + 1]
        data = {"gmsh:physical": tags, "gmsh:geometrical": tags}
        mesh = meshio.Mesh(points, [("triangle", triangles)], cell_data=data)
        mesh.write(self / "mesh.msh", "gmsh22")
        mesh.write(self / "mesh.vtu")

    def write_observations(self) -> None:
        """Write a sample's outputs as a spreadsheet, and a tenth of the samples as arrays."""
        data, book = open_dataset(self / "data"), openpyxl.Workbook()
        rows = np.column_stack([np.loadtxt(self / "x.csv", delimiter=","), data.outputs[9]])
        for row in [["x", "y", "value"], *rows[::-1].tolist()]:
            book.worksheets[0].append(row)
        book.save(self / "q.xlsx")
        names, tenth = ("parameters", "outputs", "jacobians"), self.size.samples // 10
        write_arrays(self / "arrays.h5", {name: getattr(data, name)[:tenth] for name in names})

    def write_target(self) -> None:
        """Write a state for the preset `control` to come close to."""
        points = open_dataset(self / "control").description.output_coordinates
        assert points is not None
        np.savetxt(self / "target.csv", np.sin(2 * np.pi * points).prod(axis=1))


def _square(cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and triangles of a unit square."""
    i, j = np.indices((cells + 1, cells + 1)).reshape(2, -1)
    corner = np.flatnonzero((i < cells) & (j < cells))[:, None]
    triangles = corner + np.array([0, cells + 1, cells + 2, 0, cells + 2, 1])
    return np.column_stack([i, j, 0 * i]) / cells, triangles.reshape(-1, 3)
