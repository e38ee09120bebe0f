"""Parameters from tables, arrays and meshes with fields, in the model's order."""

import meshio
import numpy as np
import pytest
import scipy

from dinokit.data import InputError, Mesh, Part, Space
from dinokit.data.readers.parameters import open_parameter_rows
from dinokit.data.store.paraview import write_parts

NODES = np.array([[0.0, 1 / 3], [0.5, 1 / 3], [1.0, 1 / 3]])
ROWS = [[0.25, -1.5, 3], [4, 5, 7]]
GRID = Part.grid("k", [[0, 0.3, 1], [0, 1]])
SQUARE = np.array([[0.0, 0, 7], [1, 0, 7], [1, 1, 7], [0, 1, 7]])
HALVES = [("triangle", [[0, 1, 2], [0, 2, 3]])]


def parameters(path, space=3, **options):
    with open_parameter_rows(path, space, nodes=NODES, **options) as rows:
        return rows[:]


@pytest.mark.parametrize(
    "text",
    [
        "0.25,-1.5,3\n4,5,7\n",
        "m2,m0,m1,note\n3,0.25,-1.5,fine\n7,4,5,fine\n",
        "x1,x2,x3\n0.25,-1.5,3\n4,5,7\n",
        "0,1,2\n0.25,-1.5,3\n4,5,7\n",
        ",0,1,2\n0,0.25,-1.5,3\n1,4,5,7\n",
        "sample,a,b,c\nfirst,0.25,-1.5,3\nsecond,4,5,7\n",
        "x,y,first,second\n1,0.333,3,7\n0,0.333,0.25,4\n0.5,0.333,-1.5,5\n",
        "y_m,x_m,z_m,a,b\n0.333,1,0,3,7\n0.333,0,0,0.25,4\n0.333,0.5,0,-1.5,5\n",
        "node,a,b\n3,3,7\n1,0.25,4\n2,-1.5,5\n",
    ],
)
def test_tables_as_people_write_them(tmp_path, text):
    (path := tmp_path / "m.csv").write_text(text)
    assert parameters(path).tolist() == ROWS


def test_arrays_follow_their_coordinates(tmp_path):
    np.savez(path := tmp_path / "m.npz", m=[ROWS[0][::-1]], parameter_coordinates=NODES[::-1])
    assert parameters(path).tolist() == ROWS[:1]
    np.savez(path, m=ROWS, parameter_coordinates=NODES + 0.2)
    with pytest.raises(InputError, match="not the nodes"):
        parameters(path)
    np.savez(path, m=np.ones((3, 2)))
    with pytest.raises(InputError, match="Transpose them"):
        parameters(path)


def test_parts_by_name(tmp_path):
    (path := tmp_path / "m.csv").write_text("load,size_2,size_1\n3,-1.5,0.25\n7,5,4\n")
    assert parameters(path, Space([Part("size", 2), Part("load", 1)])).tolist() == ROWS
    np.savez(path := tmp_path / "m.npz", k=np.arange(12).reshape(2, 3, 2), rates=[8, 9])
    found = parameters(path, Space([Part("rates", 2), GRID]))
    assert found.tolist() == [[8, 9, *range(6)], [8, 9, *range(6, 12)]]
    np.savez(path, k=np.ones((2, 2, 3)))
    with pytest.raises(InputError, match=r"shape \(2, 2, 3\)"):
        parameters(path, Space([GRID]))


@pytest.mark.parametrize("name", ["m.vtu", "m.xdmf"])
def test_fields_on_another_mesh(tmp_path, name):
    nodal = {"K": SQUARE @ [1, 2, 0], "wind": SQUARE * [1, -1, 0], "rate": np.full(4, 2.5)}
    meshio.Mesh(SQUARE, HALVES, nodal, {"phi": [[0.1, 0.2]]}).write(path := tmp_path / name)
    wind = Part.grid("wind", GRID.axes, components=2)
    probes = Part("porosity", 2, np.array([[0.1, 0.8], [0.8, 0.1]]))
    space = Space([wind, GRID, probes, Part("rate", 1)])
    found = space.split(parameters(path, space, array="porosity=phi")[0])
    assert found["k"] == pytest.approx(GRID.points @ [1, 2])
    assert found["wind"] == pytest.approx((GRID.points * [1, -1]).ravel())
    assert [*found["porosity"], *found["rate"]] == [0.2, 0.1, 2.5]


@pytest.mark.parametrize(
    ("part", "array", "message"),
    [
        (Part.grid("m", GRID.axes), None, "It has: a, b. Choose one with --array"),
        (Part.grid("m", [[0, 2], [0, 1]]), "a", r"node 2 .* \(2, 0\) lies outside"),
        (Part.grid("a", GRID.axes, components=2), None, "1 component"),
        (Part("m", 2, np.array([[0.0], [1.0]])), "a", "2D mesh"),
    ],
)
def test_unfit_fields_are_refused(tmp_path, part, array, message):
    meshio.Mesh(SQUARE, HALVES, dict.fromkeys("ab", np.ones(4))).write(tmp_path / "m.vtu")
    with pytest.raises(InputError, match=message):
        parameters(tmp_path / "m.vtu", Space([part]), array=array)


def test_what_is_written_for_paraview_comes_back(tmp_path):
    mesh = Mesh(SQUARE[:, :2], cells := np.array(HALVES[0][1]))
    own = np.arange(6).reshape(2, 3)
    broken = Part("m", 6, mesh.points[cells.ravel()], mesh=mesh, cell_nodes=own)
    zones = scipy.sparse.csr_array(np.eye(2)[[0, 0, 0, 1, 1, 1]])
    for part, name in [
        (broken, "m.vtu"),
        (Part("m", 2, nodal=broken, to_nodal=zones), "m.vtu"),
        (Part.grid("m", GRID.axes, components=2, times=np.array([1.0, 2.0])), "m.pvd"),
    ]:
        values = np.random.default_rng(0).random(part.size)
        write_parts(tmp_path / "m.vtu", space := Space([part]), {"map": values})
        assert parameters(tmp_path / name, space)[0] == pytest.approx(values, abs=1e-6)
