import meshio
import numpy as np
import pytest

from dinokit.data import Description
from dinokit.data.store.paraview import write_parts


@pytest.mark.parametrize(
    ("shape", "cells"),
    [("quad", [[0, 1, 2, 3], [2, 3, 4, 5]]), ("tetra", [[0, 1, 2, 4], [1, 2, 4, 5]])],
)
def test_four_vertices_in_space_are_a_surface_or_a_volume(tmp_path, shape, cells):
    points = np.array([[0.0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 1, 1], [1, 1, 1]])
    about = Description(points, mesh_points=points, mesh_cells=np.array(cells))
    write_parts(tmp_path / "m.vtu", about.parameters, {"m": points[:, 0]})
    assert [block.type for block in meshio.read(tmp_path / "m.vtu").cells] == [shape]
