import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from dinokit.data import InputError
from dinokit.pde import FullState, Functionals, Sensors


@pytest.fixture(scope="module")
def plane():
    u = fem.Function(fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 2)))
    u.interpolate(lambda x: x[0] + 2 * x[1])
    return u


def observe(observation, u):
    return observation.discretize(u.function_space).matrix @ u.x.array


def test_sensors_on_vertices_edges_and_the_boundary(plane):
    points = np.array([(0, 0), (1, 1), (0.25, 0.5), (0.3, 0.3), (0.5, 0.1), (1, 0.37), (0.6, 0.9)])
    assert observe(Sensors(points), plane) == pytest.approx(points @ [1, 2], abs=1e-13)


@pytest.mark.parametrize("point", [(1.0001, 0.5), (0.5, -1e-6), (7, 7)])
def test_a_sensor_outside_the_mesh_is_named(plane, point):
    with pytest.raises(InputError, match=rf"Sensor 1 .*\({point[0]:g}, .* outside the mesh"):
        observe(Sensors([(0.5, 0.5), point]), plane)


def test_sensors_from_a_file_go_by_column_name(plane, tmp_path):
    (file := tmp_path / "sensors.csv").write_text("name,Y,X\nwell a,0.5,0.1\nwell b,0.25,1\n")
    assert observe(Sensors(file), plane) == pytest.approx([1.1, 1.5])
    assert Sensors(file).discretize(plane.function_space).parts[0].labels == ("well a", "well b")
    file.write_text("x (mm),y (mm)\n500,100\n")
    with pytest.raises(InputError, match="in mm, and the mesh seems to be in metres"):
        observe(Sensors(file), plane)


def test_functionals(plane):
    integrals = Functionals(lambda u: [u * ufl.dx, u.dx(1) * ufl.ds])
    assert observe(integrals, plane) == pytest.approx([1.5, 8.0])


def test_the_full_state_has_the_l2_norm(plane):
    (part,) = FullState().discretize(plane.function_space).parts
    nodes, mass = part.coordinates, part.mass
    q = observe(FullState(), plane)
    assert q == pytest.approx(nodes @ [1, 2])
    assert q @ mass @ q == pytest.approx(8 / 3)


@pytest.mark.parametrize("observation", [Sensors([(0, 0)], subspace=1), FullState(subspace=1)])
def test_a_subspace_that_the_state_lacks_is_named(plane, observation):
    with pytest.raises(InputError, match="no subspace 1"):
        observe(observation, plane)
