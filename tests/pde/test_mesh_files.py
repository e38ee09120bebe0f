"""`read_mesh` gives the same mesh and groups from each format, and survives bad files."""

import gzip

import basix
import dolfinx
import gmsh
import meshio
import netCDF4
import numpy as np
import pytest
import ufl
from dolfinx import fem
from mpi4py import MPI

from dinokit.data import InputError
from dinokit.data.readers import meshes
from dinokit.pde import read_mesh

SQUARE = np.array([[0.0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0.5, 0.5, 0]])
FAN = ("triangle", np.array([[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]]))
CUBE = np.array([(x, y, z) for z in (0.0, 1) for x, y, _ in SQUARE[:4]])


@pytest.fixture(autouse=True)
def few_processes(monkeypatch):
    """Only Gmsh's files, which need it, take the time to start a process of their own."""
    monkeypatch.setattr(meshes, "_HARMLESS", (*meshes._HARMLESS, ".xdmf", ".exo", ".txt"))


@pytest.fixture
def model():
    gmsh.initialize(interruptible=False)
    gmsh.option.setNumber("General.Terminal", 0)
    gmsh.option.setNumber("Mesh.MeshSizeMax", 0.5)
    yield gmsh.model
    gmsh.finalize()


def saved(path, **options):
    for name, value in options.items():
        gmsh.option.setNumber(f"Mesh.{name}", value)
    gmsh.write(str(path))
    return path


def middles(mesh, tags, number):
    """Return the sorted midpoints of the entities with this tag."""
    found = dolfinx.mesh.compute_midpoints(mesh, tags.dim, tags.find(number))
    return sorted(found[:, : mesh.geometry.dim].round(9).tolist())


def volume(mesh):
    """Integrate the determinant of the cells' maps, without compiling a form."""
    element = mesh.ufl_domain().ufl_coordinate_element().basix_element
    places, weights = basix.make_quadrature(element.cell_type, 6)
    x = mesh.geometry.x[mesh.geometry.dofmaps[0], : mesh.geometry.dim]
    jacobians = np.einsum("aqn,cnd->cqad", element.tabulate(1, places)[1:, :, :, 0], x)
    return (np.abs(np.linalg.det(jacobians)) @ weights).sum()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plate.msh", {"SaveAll": 1, "SaveParametric": 1}),
        ("plate.msh", {"MshFileVersion": 2.2, "Binary": 1}),
        ("plate.inp", {}),
    ],
)
def test_overlapping_groups_stay_whole_and_node_numbers_may_have_gaps(
    model, tmp_path, name, options
):
    model.occ.addRectangle(0, 0, 0, 2, 1)
    model.occ.rotate([(2, 1)], 0, 0.5, 0, 1, 0, 0, np.pi)  # z becomes rounding noise.
    model.occ.synchronize()
    for dimension, entities, group in [
        *((2, [1], "plate"), (2, [1], "steel")),
        *((1, [4], "inlet"), (1, [1, 2, 3, 4], "outside")),
    ]:
        model.addPhysicalGroup(dimension, entities, name=group)
    model.mesh.generate(2)
    numbers = model.mesh.getNodes()[0]
    model.mesh.renumberNodes(numbers, 1000 - 7 * numbers)
    mesh, cells, facets, tags = read_mesh(saved(tmp_path / name, **options))
    assert mesh.geometry.dim == 2
    dx, ds = (ufl.Measure(n, mesh, subdomain_data=t) for n, t in (("dx", cells), ("ds", facets)))
    whole = 1 * dx(tags["plate"]) + 10 * dx(tags["steel"])
    whole += 100 * ds(tags["inlet"]) + 1000 * ds(tags["outside"])
    assert fem.assemble_scalar(fem.form(whole)) == pytest.approx(2 + 20 + 100 + 6000)
    with pytest.raises(InputError, match=r"no group 'outlet'\. It has: .*inlet"):
        tags["outlet"]


@pytest.mark.parametrize(
    ("dimension", "boxes", "incomplete", "suffixes"),
    [
        (2, 0, 0, ".inp .vtk"),
        (2, 1, 1, ".inp .vtk"),
        (3, 0, 0, ".msh .inp"),
        (3, 1, 0, ".vtk"),
        (3, 1, 1, ".inp"),
    ],
)
def test_curved_cells_have_gmshs_volume(model, tmp_path, dimension, boxes, incomplete, suffixes):
    disk = model.occ.addDisk(0, 0, 0, 0.5, 0.5)
    if dimension == 3:
        model.occ.extrude([(2, disk)], 0, 0.1, 0.3)
    model.occ.synchronize()
    gmsh.option.setNumber("Mesh.SubdivisionAlgorithm", boxes * (dimension - 1))
    gmsh.option.setNumber("Mesh.SecondOrderIncomplete", incomplete)
    gmsh.option.setNumber("Mesh.MeshSizeMax", 2)
    gmsh.option.setNumber("Mesh.MinimumCirclePoints", 5)
    model.mesh.generate(dimension)
    model.mesh.setOrder(2)
    (kind,) = model.mesh.getElementTypes(dimension)
    places, weights = model.mesh.getIntegrationPoints(kind, "Gauss6")
    determinants = model.mesh.getJacobians(kind, places)[1].reshape(-1, len(weights))
    for suffix in suffixes.split():
        mesh = read_mesh(saved(tmp_path / f"round{suffix}"), tags=()).mesh
        assert volume(mesh) == pytest.approx((np.abs(determinants) @ weights).sum(), rel=1e-5)


@pytest.mark.parametrize(
    ("suffix", "binary", "order"), [(".vtk", 1, 1), (".mesh", 0, 2), (".bdf", 0, 1), (".unv", 0, 2)]
)
def test_gmshs_exports_keep_their_groups(model, tmp_path, suffix, binary, order):
    model.occ.addRectangle(0, 0, 0, 2, 1, tag=7)
    model.occ.synchronize()
    model.addPhysicalGroup(2, [7], 7)
    model.addPhysicalGroup(1, [4], 4)
    model.mesh.setTransfiniteCurve(4, 3)
    model.mesh.generate(2)
    model.mesh.setOrder(order)
    mesh, cells, facets, _ = read_mesh(saved(tmp_path / f"a{suffix}", Binary=binary))
    assert (volume(mesh), mesh.geometry.cmaps[0].degree) == (pytest.approx(2), order)
    assert len(cells.find(7)) == len(model.mesh.getElements(2)[1][0])
    assert middles(mesh, facets, 4) == [[0, 0.25], [0, 0.75]]


@pytest.mark.parametrize(
    "cells",
    [
        "LINES 1 3\n2 3 0\nPOLYGONS 2 8\n3 0 1 2\n3 0 2 3",
        "POLYGONS 3 6\nOFFSETS int\n0 3 6\nCONNECTIVITY int\n0 1 2 0 2 3\n"
        "LINES 2 2\nOFFSETS int\n0 2\nCONNECTIVITY int\n3 0",
    ],
)
def test_a_surface_as_vtk_itself_writes_it(tmp_path, cells):
    text = (
        "# vtk DataFile Version 5.1\n\nASCII\nDATASET POLYDATA\nFIELD FieldData 1\nTIME 1 1 double"
        "\n2\nPOINTS 4 float\n0 0 0 1 0 0\n1 1 0 0 1 0\nMETADATA\nINFORMATION 1\nDATA 2 0 1.4\n\n"
        f"{cells}\nPOINT_DATA 4\nVECTORS u double\n{'0 0.5 nan ' * 4}\nCELL_DATA 3\n"
        "SCALARS a float 1\nLOOKUP_TABLE default\n1 2 3\nFIELD f 1\nthe%20rock 1 3 long\n7 10 20\n"
    )
    (path := tmp_path / "a.vtk").write_text(text)
    mesh, tagged, facets, _ = read_mesh(path, tags="the rock")
    assert middles(mesh, tagged, 20) == pytest.approx(np.array([[1, 2]]) / 3)
    assert middles(mesh, facets, 7) == [[0, 0.5]]
    path.write_text(text[:-4])
    with pytest.raises(InputError, match="ends before"):
        read_mesh(path)


def test_elements_that_share_a_number_are_not_lost(tmp_path):
    (path := tmp_path / "a.msh").write_text(
        "$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$Nodes\n4\n1 0 0 0\n2 1 0 0\n3 1 1 0\n4 0 1 0\n"
        "$EndNodes\n$Elements\n2\n1 2 0 1 2 3\n1 2 0 1 3 4\n$EndElements\n"
    )
    with pytest.raises(InputError, match="for its 2 elements"):
        read_mesh(path)


def test_a_beam_may_name_a_node_that_orients_it(tmp_path):
    deck = "*Node\n1, 0\n2, 1\n3, 3\n4, 6\n9, 0, 1\n*Element, type=B31\n"
    (path := tmp_path / "a.inp").write_text(deck + "1, 1, 2, 9\n2, 2, 3, 9\n3, 3, 4, 9\n")
    assert sorted(read_mesh(path).mesh.geometry.x[:, 0]) == [0, 1, 3, 6]
    path.write_text(deck + "1, 1\n2, 2, 3\n3, 3, 4\n")
    with pytest.raises(InputError, match="element 1 does not have 2 nodes"):
        read_mesh(path)


def test_a_line_that_was_never_embedded_is_named(model, tmp_path):
    model.occ.addRectangle(0, 0, 0, 2, 1)
    drain = model.occ.addLine(model.occ.addPoint(0.5, 0.5, 0), model.occ.addPoint(1.5, 0.5, 0))
    model.occ.synchronize()
    model.mesh.generate(2)
    assert read_mesh(saved(tmp_path / "a.msh"))[1:] == (None, None, {})
    model.addPhysicalGroup(1, [drain], name="drain")
    with pytest.raises(InputError, match=r"'drain' .* Embed it"):
        read_mesh(path := saved(tmp_path / "a.msh", SaveAll=1))
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="Cannot read"):
        read_mesh(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("a.vtu", {"compression": kind}) for kind in (None, "zlib", "lzma")),
        ("a.vtu", {"binary": False}),
        *(("a.xdmf", {"data_format": kind}) for kind in ("XML", "Binary")),
        ("a.vtk", {}),
        ("a.mesh", {}),
    ],
)
def test_whole_numbers_on_cells_are_tags(tmp_path, name, options):
    data = {"rock": [[10, 10, 20, 20], [7]]}
    data |= {} if name == "a.mesh" else {"porosity": [[0.2, 0.3, 1.4, 2.5], [0.0]]}
    source = meshio.Mesh(
        np.add(SQUARE, (0, 0, 5)), [FAN, ("line", [[3, 0]])], {"n": range(5)}, data
    )
    source.write(tmp_path / name, **options)
    mesh, cells, facets, _ = read_mesh(tmp_path / name)
    assert middles(mesh, cells, 10) == pytest.approx(np.array([[3, 1], [5, 3]]) / 6)
    assert middles(mesh, facets, 7) == [[0, 0.5]]


def test_an_ambiguous_choice_of_tags_is_refused(tmp_path):
    data = {"rock": [[1, 1, 2, 2]], "owner": [[5, 6, 6, 6]], "gmsh:geometrical": [[1, 2, 3, 4]]}
    meshio.Mesh(SQUARE, [FAN], cell_data=data).write(path := tmp_path / "a.vtu")
    with pytest.raises(InputError, match=r"'rock', 'owner'\. Choose one"):
        read_mesh(path)
    assert sorted(read_mesh(path, tags="owner").cell_tags.values) == [5, 6, 6, 6]
    assert read_mesh(path, tags=()).cell_tags is None


def test_a_file_of_facets_may_number_its_nodes_otherwise(tmp_path):
    meshio.Mesh(SQUARE, [FAN]).write(cells := tmp_path / "cells.vtu")
    lines = meshio.Mesh(SQUARE[[2, 1], :2], [("line", [[0, 1]])], cell_data={"tag": [[3]]})
    lines.write(facets := tmp_path / "facets.xdmf")
    mesh, _, tags, _ = read_mesh(cells, facets)
    assert middles(mesh, tags, 3) == [[1, 0.5]]
    lines.points[0] = 9
    lines.write(facets)
    with pytest.raises(InputError, match="does not hold facets"):
        read_mesh(cells, facets)


def test_what_fenicsx_writes_for_paraview(tmp_path):
    cube = dolfinx.mesh.create_unit_cube(MPI.COMM_SELF, 2, 1, 1, dolfinx.mesh.CellType.hexahedron)
    for element in (("P", 2), ("DG", 1)):
        with dolfinx.io.VTKFile(MPI.COMM_SELF, tmp_path / "u.pvd", "w") as file:
            file.write_function(fem.Function(fem.functionspace(cube, element)))
        mesh = read_mesh(tmp_path / "u.pvd").mesh
        assert (volume(mesh), mesh.topology.index_map(0).size_local) == (pytest.approx(1), 12)


def test_an_abaqus_part_with_sets_and_surfaces(tmp_path):
    nodes = "".join(f"{10 * n + 10}, {x}, {y}, {z}\n" for n, (x, y, z) in enumerate(CUBE))
    (tmp_path / "nodes.txt").write_text(nodes)
    (path := tmp_path / "a.inp").write_text(
        "*Part, name=P\n*Node\n*Include, input=nodes.txt\n** A comment\n"
        "*Element, type=DC3D8, elset=Steel\n5, 10, 20, 30, 40,\n50, 60, 70, 80\n*End Part\n"
        "*Assembly\n*Instance, name=I, part=P\n0, 0, 2\n*End Instance\n*Node\n10, 9, 9, 9\n"
        "*Nset, nset=Base, instance=I, generate\n10, 40, 10\n*Nset, nset=Tip, instance=I\n70,\n"
        + "".join(f"*Surface, type=ELEMENT, name=S{n}\nI.steel, S{n}\n" for n in range(1, 7))
    )
    mesh, _, facets, tags = read_mesh(path)
    found = [middles(mesh, facets, tags[name])[0] for name in ("Base", "S2", "S3", "S4", "S6")]
    assert found == [[0.5, 0.5, 2], [0.5, 0.5, 3], [0.5, 0, 2.5], [1, 0.5, 2.5], [0, 0.5, 2.5]]
    assert dolfinx.mesh.compute_midpoints(mesh, *tags.entities("Tip")).tolist() == [[1, 1, 3]]


def test_exodus_blocks_and_side_sets(tmp_path):
    meshio.Mesh(CUBE, [("hexahedron", [range(8)])]).write(path := tmp_path / "a.exo")
    with netCDF4.Dataset(path, "a") as file:
        file.createDimension("one", 1)
        for name, value in {"elem_ss1": 1, "side_ss1": 4, "ss_prop1": 30}.items():
            file.createVariable(name, "i4", "one")[:] = value
        file.createVariable("ss_names", "S1", ("one", "len_string"))[0, :4] = list("left")
    mesh, cells, facets, tags = read_mesh(path)
    assert (tags, len(cells.values)) == ({"left": 30}, 1)
    assert middles(mesh, facets, 30) == [[0, 0.5, 0.5]]


@pytest.mark.parametrize(("kind", "side"), [("QUAD4", 4), ("SHELL4", 6)])
@pytest.mark.parametrize("axes", [2, 3])
def test_exodus_counts_the_faces_of_shells_among_their_sides(tmp_path, kind, side, axes):
    meshio.Mesh(SQUARE[:4, :axes], [("quad", [range(4)])]).write(path := tmp_path / "a.exo")
    with netCDF4.Dataset(path, "a") as file:
        file["connect1"].elem_type = kind
        file.createDimension("one", 1)
        for name, value in {"elem_ss1": 1, "side_ss1": side, "ss_prop1": 30}.items():
            file.createVariable(name, "i4", "one")[:] = value
    mesh, _, facets, _ = read_mesh(path)
    assert middles(mesh, facets, 30) == [[0, 0.5]]


def test_legacy_xml_with_both_kinds_of_markers(tmp_path):
    meshio.Mesh(SQUARE[:, :2], [FAN]).write(plain := tmp_path / "a.xml")
    (path := tmp_path / "a.xml.gz").write_bytes(gzip.compress(plain.read_bytes()))
    entities = "".join(f'<entity index="{n}" value="{9 * (n == 1)}"/>' for n in range(8))
    function = f'<dolfin><mesh_function type="uint" dim="1">{entities}</mesh_function></dolfin>'
    (tmp_path / "a_facet_region.xml").write_text(function)
    (tmp_path / "sides.xml").write_text(
        '<dolfin><mesh_function><mesh_value_collection type="uint" dim="1"><value cell_index="3" '
        'local_entity="2" value="9"/></mesh_value_collection></mesh_function></dolfin>'
    )
    for mesh, _, facets, _ in (read_mesh(plain), read_mesh(path, tmp_path / "sides.xml")):
        assert middles(mesh, facets, 9) == [[0, 0.5]]


@pytest.mark.parametrize(
    ("points", "cells", "message"),
    [
        (SQUARE, [("triangle", [[0, 1, 9]])], "does not list"),
        (SQUARE, [("triangle", [[0, 1, 1]])], "collapsed"),
        (SQUARE, [("triangle", [[0, 1, 2], [0, 1, 3], [0, 1, 4]])], "overlap"),
        (SQUARE, [("tetra", [[0, 1, 2, 3]])], "no volume"),
        (SQUARE, [("vertex", [[0]])], "no cells"),
        (SQUARE * np.nan, [FAN], "NaN"),
    ],
)
def test_bad_cells_are_refused(tmp_path, points, cells, message):
    meshio.Mesh(points, cells).write(tmp_path / "a.vtu")
    with pytest.raises(InputError, match=message):
        read_mesh(tmp_path / "a.vtu")


@pytest.mark.parametrize("end", ["msh", "txt", "vtu", "vtk", "inp", "mesh", "xml"])
def test_a_file_that_is_no_mesh_is_refused(tmp_path, end):
    (path := tmp_path / f"mesh.{end}").write_text("not a mesh")
    with pytest.raises(InputError, match=path.name):
        read_mesh(path)
