from xml.etree import ElementTree

import meshio
import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI

from dinokit.data import InputError, Mesh, Part, Space
from dinokit.data.store.paraview import write_parts


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("cell", ["triangle", "quadrilateral", "tetrahedron", "hexahedron"])
def test_interpolation_reproduces_polynomials_in_any_unit(cell, degree):
    size, rng = 2 if cell in ("triangle", "quadrilateral") else 3, np.random.default_rng(degree)
    create = mesh.create_unit_square if size == 2 else mesh.create_unit_cube
    domain = create(MPI.COMM_SELF, *[2] * size, getattr(mesh.CellType, cell))
    space, unit = fem.functionspace(domain, ("P", degree)), 10.0 ** rng.choice([-12, 12])
    nodes, slope = space.tabulate_dof_coordinates()[:, :size], rng.standard_normal(size)
    cells = Mesh(unit * domain.geometry.x[:, :size], domain.geometry.dofmaps[0])
    part = Part("u", len(nodes), unit * nodes, mesh=cells, cell_nodes=space.dofmap.list)
    points = np.vstack([rng.uniform(size=(20, size)), np.ones(size)])
    found = part.interpolate((1 + nodes @ slope) ** degree, unit * points)
    assert found == pytest.approx((1 + points @ slope) ** degree, abs=1e-9)
    with pytest.raises(InputError, match="outside"):
        part.interpolation(unit * np.full((1, size), 1.1))


def test_entries_may_interleave():
    space = Space([Part("a", 2, entries=np.array([0, 2])), Part("b", 1, entries=np.array([1]))])
    assert space.join({"a": [1, 3], "b": 2}).tolist() == [1, 2, 3]
    assert space.split(np.array([[1, 2, 3]]))["a"].tolist() == [[1, 3]]
    with pytest.raises(InputError, match="each entry of the vector once"):
        Space([Part("a", 2), Part("b", 1, entries=np.array([1]))])
    with pytest.raises(InputError, match="The parts are: a, b"):
        space["c"]


def test_each_part_goes_to_paraview_by_name_and_in_time(tmp_path):
    wave = Part.grid("wave", [[0, 1], [0, 2]], times=np.array([0.5, 2.0]))
    write_parts(tmp_path / "u.vtu", Space([wave, Part("rates", 3)]), {"mean": np.arange(11.0)})
    steps = list(ElementTree.parse(tmp_path / "u-wave.pvd").iter("DataSet"))
    assert [float(step.get("timestep")) for step in steps] == [0.5, 2.0]
    assert meshio.read(tmp_path / steps[1].get("file")).point_data["mean"].tolist() == [4, 5, 6, 7]
    assert meshio.read(tmp_path / "u-rates.vtu").point_data["mean"].tolist() == [8, 9, 10]
