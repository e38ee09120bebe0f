"""What a model keeps beside its weights, and training on from them."""

import json

import numpy as np
import pytest

from dinokit.data import DatasetError, SolveError
from dinokit.operators import evaluate, load_operator, predict, refine, save_operator, train
from dinokit.operators.held_out import Errors
from dinokit.pde import generate
from toy import TRAINING, Toy, write_dataset

SHORT = TRAINING | {"epochs": 8}


@pytest.fixture(scope="module")
def first(toy_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    train(toy_data.subset(slice(100)), out, test_samples=15, **SHORT)
    return out


def test_a_model_file_keeps_its_errors_on_held_out_samples(first, toy_data):
    operator, test = load_operator(first), toy_data.subset(slice(15))
    errors = test.outputs[:] - operator(test.parameters[:]).numpy(force=True)
    assert Errors(operator).rows[:15] == pytest.approx(errors, abs=1e-5)


def test_errors_can_be_measured_later(command, first, toy_data, tmp_path):
    operator = load_operator(first)
    operator.held_out = None
    save_operator(operator, file := tmp_path / "bare.safetensors")
    command("evaluate", file, toy_data.path, "--keep").succeeded()
    assert len(load_operator(file).held_out.inputs) == 115


def test_training_goes_on_from_the_weights(command, first, toy_data, tmp_path):
    words = "train", toy_data.path, "--from", first, "--out", tmp_path, "--epochs", 20
    command(*words, "--set", "width=64").refused("width = 32")
    command(*words, "--lr", 8e-3).succeeded()
    before = evaluate(load_operator(first), toy_data.subset(slice(15))).output_error
    assert json.loads((tmp_path / "errors.json").read_text())["output_error"] < 0.7 * before
    command("train", toy_data.path, "--from", tmp_path, *words[4:]).refused("start_checksum")


def test_no_test_sample_is_trained_on_under_another_split(first, toy_data):
    arrays = {name: getattr(toy_data, name)[::-1] for name in ("parameters", "outputs")}
    result = train(arrays, start=first, test_samples=120, epochs=1)
    assert result.operator.training_record["training_samples"] == 80 - 15
    assert len(result.test.indices) == 100 + 15
    assert len(evaluate(result.operator, toy_data).indices) == 115


def test_a_model_takes_the_prior_of_its_new_data(first, tmp_path):
    wider = Toy()
    wider.root, wider.stiffness = 3 * wider.root, wider.stiffness / 3
    data = write_dataset(tmp_path, 40, model=wider, seed=1)
    assert predict(load_operator(first), data.parameters).flagged.any()
    operator = train(data, start=first, epochs=1).operator
    assert not predict(operator, data.parameters).flagged.any()


def test_data_of_another_mesh_is_refused(first, tmp_path):
    with pytest.raises(DatasetError, match="another mesh"):
        train(write_dataset(tmp_path, 5, model=Toy(side=5)), start=first, test_samples=0)


def test_an_operator_learns_where_solves_fail(tmp_path):
    class Limited(Toy):
        def linearize(self, m):
            if (self.weights @ m).mean() > 0.7:
                raise SolveError("There is no solution.")
            return super().linearize(m)

    toy, rng = Limited(), np.random.default_rng(0)
    data = generate(toy, tmp_path / "data", samples=300, max_failures=0.5)
    assert sum(map(len, data.failed_parameters())) == len(data.failures) > 10
    train(data, tmp_path / "model", **SHORT | {"epochs": 1})
    operator = load_operator(tmp_path / "model")
    m = np.array([toy.prior.sample(rng) for _ in range(1000)])
    fails = (m @ toy.weights.T).mean(axis=1) > 0.7
    foreseen = operator.failures.chances(operator.input_basis.encode(m)) > 0.5
    assert np.mean(foreseen != fails) < 0.2 * fails.mean()


def test_refining_helps_far_from_the_training_data_and_forgets_little(toy_data):
    operator, toy = train(toy_data, input_rank=4, **TRAINING | {"epochs": 25}).operator, Toy()
    m = toy_data.parameters[:]
    far = 0.3 * m + 2.5 * np.sin(3 * toy.nodes[:, 0])

    def error(model, rows):
        return np.std(model(rows).numpy(force=True) - [toy.linearize(row).value for row in rows])

    better = refine(operator, toy, far[:100], steps=150)
    assert better.input_basis.rank == 6
    assert error(better, far[100:]) < 0.2 * error(operator, far[100:])
    assert error(better, m) < 1.5 * error(operator, m)
