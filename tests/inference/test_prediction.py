from itertools import pairwise

import h5py
import numpy as np
import pytest
import torch
from dolfinx import fem, mesh
from mpi4py import MPI
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkFiltersParallel import vtkIntegrateAttributes
from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridReader

from dinokit.data import Description
from dinokit.data.store.paraview import write_parts
from dinokit.operators import load_operator, predict, train
from dinokit.pde.fem.spaces import plain_mesh
from toy import Toy


def read_with_vtk(path):
    reader = vtkXMLUnstructuredGridReader()
    reader.SetFileName(str(path))
    reader.Update()
    return reader.GetOutput()


@pytest.mark.parametrize("suffix", ["", ".h5", ".npz"])
def test_the_command_writes_outputs_and_jacobians(command, model, toy_data, tmp_path, suffix):
    m, out = toy_data.parameters[:5], tmp_path / "new" / f"out{suffix}"
    np.savetxt(tmp_path / "m.csv", m, delimiter=",")
    command("predict", model, tmp_path / "m.csv", "--out", out, "--jacobians").succeeded()
    path = out if suffix else out / "predictions.h5"
    q, jacobians = load_operator(model).value_and_jacobian(m)
    with np.load(path) if suffix == ".npz" else h5py.File(path) as file:
        torch.testing.assert_close(torch.tensor(file["outputs"][:]), q)
        torch.testing.assert_close(torch.tensor(file["jacobians"][:]), jacobians)
        assert not file["flagged"][:].any()
    assert not list(tmp_path.rglob(".*"))


def test_a_dataset_to_one_table_or_array(command, model, toy_data, tmp_path):
    for name in ("q.csv", "q.npy"):
        command("predict", model, toy_data.path, "--out", tmp_path / name).succeeded()
    table = np.loadtxt(tmp_path / "q.csv", np.float32, delimiter=",", skiprows=1)
    assert np.array_equal(table, np.load(tmp_path / "q.npy"))
    assert table == pytest.approx(toy_data.outputs[:], abs=0.1)


def test_bad_input_changes_nothing(command, model, tmp_path):
    np.save(good := tmp_path / "m.npy", np.zeros((2, 49)))
    np.save(bad := tmp_path / "bad.npy", np.vstack([np.zeros((1500, 49)), np.full(49, np.nan)]))
    np.save(short := tmp_path / "short.npy", np.zeros((2, 48)))
    command("predict", model, good, "--out", out := tmp_path / "out").succeeded()
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    command("predict", model, bad, "--out", out).refused("Row 1500", "NaN")
    command("predict", model, bad, "--out", tmp_path / "other").refused("Row 1500")
    command("predict", model, short, "--out", out).refused("(2, 48)", "(samples, 49)")
    command("predict", model, good, "--out", short).refused("--overwrite")
    command("predict", model, good, "--out", good, "--overwrite").refused("is the input")
    command("predict", model, good, "--out", tmp_path).refused("new or empty folder")
    command("predict", model, good, "--out", tmp_path / "q.csv", "--jacobians").refused(".h5")
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


@pytest.mark.parametrize("largest_exact", [0, 100])
def test_only_far_inputs_are_flagged(model, caplog, monkeypatch, largest_exact):
    monkeypatch.setattr("dinokit.data.prior._LARGEST_EXACT", largest_exact)
    toy, rng, operator = Toy(), np.random.default_rng(5), load_operator(model)
    m = np.array([toy.prior.sample(rng) for _ in range(3000)])
    assert not predict(operator, m).flagged.any()
    assert not caplog.text
    unseen = np.linalg.svd(operator.input_basis.encoder.T)[2][-1]
    far = np.array([m[0], 10 * m[1], m[2] + 6, m[3] + 100 * unseen])
    assert predict(operator, far).flagged.tolist() == [False, True, True, True]
    assert "3 of 4 parameters are far outside" in caplog.text


def test_far_inputs_are_flagged_without_a_prior(toy_data):
    m = 300 + 50 * toy_data.parameters[:]
    arrays = {"parameters": m, "outputs": toy_data.outputs[:]}
    arrays["jacobians"] = toy_data.jacobians[:] / 50
    operator = train(arrays, recipe="fast", width=8, depth=1, epochs=1, device="cpu").operator
    assert not predict(operator, m).flagged.any()
    assert predict(operator, m / 300).flagged.all()


def test_a_true_model_predicts_too():
    toy = Toy()
    found = predict(toy, toy.mean, jacobians=True)
    assert np.array_equal(found.outputs[0], toy.linearize(toy.mean).value)
    assert found.jacobians[0] == pytest.approx(toy.linearize(toy.mean).jacobian())


@pytest.mark.parametrize("degree", [0, 1, 2, 3])
@pytest.mark.parametrize("cell", ["triangle", "quadrilateral", "tetrahedron", "hexahedron"])
def test_vtk_integrates_a_written_field(tmp_path, cell, degree):
    kind, is_flat = getattr(mesh.CellType, cell), cell in ("triangle", "quadrilateral")
    create = mesh.create_unit_square if is_flat else mesh.create_unit_cube
    domain = create(MPI.COMM_SELF, *[2] * (2 if is_flat else 3), kind)
    space, plain = fem.functionspace(domain, ("P" if degree else "DG", degree)), plain_mesh(domain)
    nodes = space.tabulate_dof_coordinates()[:, : domain.geometry.dim].repeat(2, axis=0)
    values = (nodes[:, 0] + 2 * nodes[:, 1]) * np.resize([1, -2], len(nodes))
    about = Description(nodes, mesh_points=plain.points, mesh_cells=plain.cells)
    write_parts(tmp_path / "u.vtu", about.parameters, {"u": values})
    integral = vtkIntegrateAttributes()
    integral.SetInputData(read_with_vtk(tmp_path / "u.vtu"))
    integral.Update()
    found = integral.GetOutput().GetPointData() if degree else integral.GetOutput().GetCellData()
    assert vtk_to_numpy(found.GetArray("u"))[0] == pytest.approx([1.5, -3, 0])


def test_an_operator_of_a_whole_field(command, tmp_path):
    data, model, out = (tmp_path / name for name in ("data", "model", "out"))
    settings = ["--set=cells=4", "--set=observe=state", "--set=pilot_samples=30"]
    command("generate", "line", "--samples", 60, "--out", data, *settings).succeeded()
    operator = train(
        data, model, recipe="fast", width=32, depth=2, epochs=20, device="cpu"
    ).operator
    for count in (3, 2):
        np.save(tmp_path / "m.npy", np.zeros((count, 25)))
        command("predict", model, tmp_path / "m.npy", "--out", out).succeeded()
    assert (out / "outputs.pvd").read_text().count("fields/outputs-") == 2
    assert len(list(out.glob("fields/outputs-*"))) == 2
    grid = read_with_vtk(out / "fields" / "outputs-000001.vtu")
    assert (grid.GetNumberOfCells(), grid.GetNumberOfPoints()) == (32, 81)
    height, u = vtk_to_numpy(grid.GetPoints().GetData())[:, 1], grid.GetPointData().GetArray("q")
    assert vtk_to_numpy(u) == pytest.approx(height, abs=0.08)

    np.save(tmp_path / "u.npy", observed := predict(operator, np.full(25, 0.3)).outputs[0])
    words = "--observations", tmp_path / "u.npy", "--noise", 0.01, "--out", tmp_path / "posterior"
    command("infer", model, *words, "--method", "mcmc", "--draws", 20).succeeded()
    with h5py.File(tmp_path / "posterior" / "posterior.h5") as file:
        fitted = predict(operator, file["map"][:]).outputs[0]
        assert file["outputs_at_map"][:] == pytest.approx(fitted, abs=1e-5)
        assert fitted == pytest.approx(observed, abs=0.01)
    command(
        "propagate", model, "--out", tmp_path / "spread", "--correct", "line", "--solves", 20
    ).succeeded()
    with h5py.File(tmp_path / "spread" / "statistics.h5") as file:
        assert all((low <= high + 1e-12).all() for low, high in pairwise(file["quantiles"]))
        on_top = file["output_coordinates"][:, 1] > 0.999
        assert file["mean"][:][on_top] == pytest.approx(1)


@pytest.mark.cuda
def test_on_a_gpu(model, toy_data):
    m = toy_data.parameters[:9]
    here, there = (
        predict(load_operator(model, device=d), m, jacobians=True) for d in ("cpu", "cuda")
    )
    assert there.jacobians == pytest.approx(here.jacobians, abs=1e-5)
