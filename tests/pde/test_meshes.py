"""Mesh files, and meshes that are not flat triangles."""

import dolfinx
import gmsh
import numpy as np
import pytest
from dolfinx import fem, mesh
from mpi4py import MPI

from dinokit.data import InputError
from dinokit.pde import Sensors, read_mesh


@pytest.fixture
def ring():
    """A Gmsh session with a mesh between the radii 0.5 and 1."""
    gmsh.initialize(interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    gmsh.option.setNumber("Mesh.MeshSizeMax", 0.4)
    outer, inner = ([(2, gmsh.model.occ.addDisk(0, 0, 0, r, r))] for r in (1, 0.5))
    ((_, surface),), _ = gmsh.model.occ.cut(outer, inner)
    gmsh.model.occ.synchronize()
    gmsh.model.addPhysicalGroup(2, [surface], 1)
    gmsh.model.mesh.generate(2)
    yield gmsh.model.mesh
    gmsh.finalize()


def written(tmp_path):
    gmsh.write(str(tmp_path / "ring.msh"))
    return tmp_path / "ring.msh"


def test_reading_leaves_the_users_gmsh_session_as_it_was(ring, tmp_path):
    cells = len(ring.getElementsByType(2)[0])
    assert read_mesh(written(tmp_path)).mesh.topology.index_map(2).size_local == cells
    assert len(ring.getElementsByType(2)[0]) == cells


def test_cells_of_two_shapes_are_refused(ring, tmp_path):
    surface = gmsh.model.getEntities(2)[0][1]
    ring.addElementsByType(surface, 3, [], [1, 2, 3, 4])
    with pytest.raises(InputError, match="mixes cells"):
        read_mesh(written(tmp_path))


def test_sensors_follow_curved_boundaries(ring, tmp_path):
    ring.setOrder(2)
    u = fem.Function(space := fem.functionspace(read_mesh(written(tmp_path)).mesh, ("P", 2)))
    u.interpolate(lambda x: x[0] + 2 * x[1])
    circle = np.array([(np.cos(angle), np.sin(angle)) for angle in np.linspace(0, 6, 20)])
    points = np.concatenate([radius * circle for radius in (0.5, 0.503, 0.999, 1.0)])
    assert Sensors(points).discretize(space).matrix @ u.x.array == pytest.approx(points @ [1, 2])
    for point in (*0.49 * circle, *1.01 * circle):
        with pytest.raises(InputError, match="outside the mesh"):
            Sensors([point]).discretize(space)


def test_sensors_in_warped_hexahedra_interpolate_and_never_extrapolate():
    cube = mesh.create_unit_cube(MPI.COMM_SELF, 3, 3, 3, mesh.CellType.hexahedron)
    x, rng = cube.geometry.x, np.random.default_rng(0)
    inside = (np.abs(x - 0.5) < 0.4).all(axis=1)
    x[inside] += rng.uniform(-0.1, 0.1, (inside.sum(), 3))
    space, points = fem.functionspace(cube, ("P", 1)), rng.random((200, 3))
    weights = Sensors(points).discretize(space).matrix
    assert weights.min() > -1e-9
    assert weights @ space.tabulate_dof_coordinates() == pytest.approx(points)


def test_a_single_precision_mesh_is_refused():
    square = mesh.create_unit_square(MPI.COMM_SELF, 2, 2, dtype=np.float32)
    with pytest.raises(InputError, match="must be float64"):
        Sensors([(0.5, 0.5)]).discretize(fem.functionspace(square, ("P", 1)))


def test_an_xdmf_mesh_keeps_its_tags(tmp_path):
    square = mesh.create_unit_square(MPI.COMM_SELF, 4, 4)
    top = mesh.locate_entities_boundary(square, 1, lambda x: np.isclose(x[1], 1))
    with dolfinx.io.XDMFFile(MPI.COMM_SELF, tmp_path / "square.xdmf", "w") as file:
        file.write_mesh(square)
        file.write_meshtags(mesh.meshtags(square, 1, np.sort(top), 7), square.geometry)
    read = read_mesh(tmp_path / "square.xdmf")
    heights = mesh.compute_midpoints(read.mesh, 1, read.facet_tags.find(7))[:, 1]
    assert heights == pytest.approx([1, 1, 1, 1])
