"""Operators on other meshes than that of training, and training on coarse samples."""

import numpy as np
import pytest
import torch

from blurred import Blurred
from dinokit.data import DatasetError, InputError, Part, Space, open_dataset
from dinokit.data.transfer import transfer
from dinokit.operators import evaluate, load_operator, save_operator, train
from dinokit.pde import generate

QUICK = {"recipe": "fast", "width": 16, "depth": 1, "epochs": 15, "precision": "float32"}
QUICK |= {"device": "cpu"}
NETWORKS = {"residual": {}, "spectral": {"width": 8, "modes": 4, "epochs": 4, "lr": 0.02}}
NETWORKS["spectral"]["batch_size"] = 4


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return generate(Blurred(9), tmp_path_factory.mktemp("nine"), samples=50, random_rows=4)


@pytest.fixture(scope="module", params=NETWORKS)
def result(request, data):
    return train(data, architecture=request.param, **QUICK | NETWORKS[request.param])


@pytest.mark.parametrize("side", [7, 17])
def test_another_mesh_costs_only_the_difference_of_the_meshes(result, tmp_path, side):
    other = generate(Blurred(side), tmp_path, samples=50, random_rows=4).subset(slice(9, None, 10))
    found = evaluate(result.operator, other)
    assert found.output_error == pytest.approx(result.test.output_error, abs=0.02)
    assert found.jacobian_error == pytest.approx(result.test.jacobian_error, abs=0.15)


def test_training_samples_are_known_on_a_finer_mesh(result, tmp_path):
    finer = generate(Blurred(17), tmp_path, samples=10, jacobians="none")
    assert evaluate(result.operator, finer).indices.tolist() == [9]


def test_outputs_at_any_points_and_their_file(result, data, tmp_path):
    points, m = np.random.default_rng(0).uniform(size=(5, 2)), torch.tensor(data.parameters[:2])
    operator = result.operator.on(outputs=points)
    whole = result.operator(m).detach().numpy()
    expected = data.description.outputs["blurred"].interpolate(whole[:, :-1], points)
    assert operator(m).detach().numpy() == pytest.approx(np.c_[expected, whole[:, -1]], rel=1e-5)
    by_autograd = torch.autograd.functional.jacobian(operator, m[0])
    torch.testing.assert_close(operator.jacobian(m[0]), by_autograd.float(), atol=1e-6, rtol=1e-4)
    save_operator(operator, tmp_path / "model")
    assert torch.equal(load_operator(tmp_path / "model")(m), operator(m))


def test_nodes_in_another_order_give_the_same(result, data):
    order, m = np.random.default_rng(0).permutation(81), data.parameters[:2]
    operator = result.operator.on({"field": data.description.parameters["field"].points[order]})
    torch.testing.assert_close(operator(m[:, [*order, 81]]), result.operator(m))


def test_another_domain_is_refused(result, tmp_path):
    wider = generate(Blurred(5, length=2.0), tmp_path, samples=2, jacobians="none")
    with pytest.raises(DatasetError, match="outside the mesh"):
        evaluate(result.operator, wider)


@pytest.mark.parametrize("seed", range(3))
def test_projection_keeps_planes_and_averages_noise(seed):
    rng = np.random.default_rng(seed)
    square = np.indices((2, 2)).reshape(2, -1).T
    points = np.vstack([square, rng.uniform(size=(3000, 2))])
    fine, coarse = Space([Part("m", 3004, points)]), Space([Part.grid("m", [[0, 0.4, 1]] * 2)])
    matrix, slope = transfer(fine, coarse, project=True), rng.standard_normal(2)
    assert matrix @ (1 + points @ slope) == pytest.approx(1 + coarse.coordinates @ slope)
    noise = rng.standard_normal((3004, 20))
    assert (matrix @ noise).std() < 0.6 * (transfer(fine, coarse) @ noise).std()


def test_coarse_samples_lower_the_error_against_fine_ones(tmp_path):
    fine, coarse = Blurred(9), Blurred(4)
    data = generate(fine, tmp_path, samples=16, coarse=coarse, coarse_samples=80, output_rank=12)
    twins = data.coarse.subset(slice(16))
    assert np.array_equal(twins.parameters[:], data.parameters[:])
    gap = np.linalg.norm(twins.outputs[:] - data.outputs[:]) / np.linalg.norm(data.outputs[:])
    settings = QUICK | {"test_samples": 8, "epochs": 20, "lr": 0.04, "weight_decay": 0.0}
    alone, both = (train(data, coarse_samples=count, **settings) for count in (0, None))
    assert both.test.indices.tolist() == list(range(8))
    assert both.test.output_error < min(0.5 * gap, alone.test.output_error)
    assert "and 80 coarse" in both.summary


@pytest.mark.parametrize("storage", [{"random_rows": 2}, {"jacobians": "basis", "input_rank": 10}])
def test_coarse_jacobians_are_those_of_the_stored_outputs(tmp_path, storage):
    fine, coarse = Blurred(7), Blurred(4)
    options = {"coarse": coarse, "coarse_samples": 2, "pilot_samples": 12} | storage
    generate(fine, tmp_path, samples=2, **options)
    data = generate(fine, tmp_path, samples=2, start=2, **options).coarse
    assert len(data) == len(set(data.parameters[:, 0])) == 8
    down, up = transfer(fine.inputs, coarse.inputs), transfer(coarse.outputs, fine.outputs)
    at_m = coarse.linearize(down @ data.parameters[-1])
    assert data.outputs[-1] == pytest.approx(up @ at_m.value)
    left = data.directions[-1] if data.directions else data.header.output_basis.encoder.T
    root = fine.prior.gaussian.apply_root(np.eye(10)).T
    expected = left @ (up @ at_m.jacobian() @ down) @ root
    assert data.jacobian_rows[-1] @ root == pytest.approx(expected, abs=1e-5)
    with pytest.raises(DatasetError, match="other"):
        generate(fine, tmp_path, samples=2, **options | {"coarse": Blurred(5)})


def test_coarse_samples_by_the_command(command, tmp_path):
    words = "generate", "darcy", "--samples", 3, "--set", "cells=6", "--set", "random_rows=1"
    assert "both" in command(*words, "--coarse", "cells=4", "--out", tmp_path).err
    words += "--coarse-samples", 4, "--out", tmp_path
    assert "change nothing" in command(*words, "--coarse", "cells=6").err
    assert "7 coarse samples" in command(*words, "--coarse", "cells=4").out
    assert '"coarse_samples": 7' in command("info", tmp_path, "--json", "--verify").out
    assert open_dataset(tmp_path).coarse.jacobian_rows.shape == (7, 1, 49)


def test_a_dataset_as_images(data):
    m, q = data.subset([3]).on_grid()
    assert (m.shape, q.shape, m.dtype) == ((1, 2, 9, 9), (1, 2, 9, 9), np.float32)
    assert m[0, 0].ravel() == pytest.approx(data.parameters[3, :81])
    assert q[0, 1] == pytest.approx(data.outputs[3, -1])
    assert data.subset([3]).on_grid((5, 3))[1] == pytest.approx(q[:, :, ::2, ::4])
    with pytest.raises(InputError, match="2 numbers"):
        data.on_grid((5,))


def test_the_command_predicts_at_points(command, result, data, tmp_path):
    save_operator(result.operator, model := tmp_path / "model.safetensors")
    np.save(tmp_path / "m.npy", m := data.parameters[:2])
    (tmp_path / "at.csv").write_text("x,y\n0.125,0\n1,1\n")
    words = "--at", tmp_path / "at.csv", "--out", tmp_path / "q.npy"
    command("predict", model, tmp_path / "m.npy", *words).succeeded()
    expected = result.operator(m).detach().numpy()[:, [9, 80, 81]]
    assert np.load(tmp_path / "q.npy") == pytest.approx(expected, rel=1e-5)
