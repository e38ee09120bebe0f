import csv
import runpy
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import own_network
import toy
from dinokit.data import InputError, import_dataset
from dinokit.operators import (
    DivergedError,
    TrainingSettings,
    build_operator,
    evaluate,
    load_operator,
    split_dataset,
    train,
)
from dinokit.operators.training import projection
from dinokit.operators.training.optimizers import optimizer_names, rate_factor
from launch import ROOT

SMALL = {"width": 16, "depth": 2, "epochs": 6, "device": "cpu"}
BRISK = SMALL | {"lr": 8e-3}
"""The default rate suits runs of thousands of steps, and these have a few hundred."""


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def linear_error(toy_data):
    """The error before training: that of the mean Jacobian."""
    training, test = split_dataset(toy_data)
    return evaluate(build_operator(training), test).output_error


def test_training_learns_and_jacobians_help(trained, toy_data, linear_error):
    without = train(toy_data, jacobian_loss="none", **toy.TRAINING).test
    assert trained[0].test.output_error < min(0.1 * linear_error, 0.5 * without.output_error)
    assert trained[0].test.jacobian_error < 0.5 * without.jacobian_error


@pytest.mark.parametrize(
    "choice",
    [
        {"architecture": "mlp"},
        {"architecture": "deeponet"},
        {"architecture": "reduced-fno", "width": 8},
        {"network": own_network.build},
        {"jacobian_loss": "whole"},
        {"precision": "bfloat16"},
        {"precision": "float32"},
        {"input_basis": "kle"},
        {"output_rank": 5},
    ],
    ids=lambda choice: "-".join(getattr(v, "__name__", str(v)) for v in choice.values()),
)
def test_each_choice_beats_the_linear_model(toy_data, linear_error, choice):
    result = train(toy_data, **BRISK | {"epochs": 50} | choice)
    assert result.test.output_error < 0.7 * linear_error


@pytest.mark.parametrize("name", optimizer_names())
def test_each_optimizer_lowers_the_loss(toy_data, name):
    settings = SMALL | {
        "epochs": 25,
        "width": 8,
        "depth": 1,
        "input_rank": 4,
        "jacobian_loss": "whole",
    }
    history = train(toy_data, optimizer=name, **settings).history
    assert history[-1]["loss"] < 0.99 * history[0]["loss"]


@pytest.mark.parametrize("growth", ["geometric", "norm-test"])
def test_batches_grow(toy_data, growth):
    history = train(toy_data, batch_growth=growth, batch_size=4, **BRISK | {"epochs": 12}).history
    sizes = [row["batch_size"] for row in history]
    assert sizes == sorted(sizes)
    assert sizes[-1] > 4
    assert history[-1]["loss"] < history[0]["loss"]


def test_the_paper_recipe_is_the_published_one(tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"parameters": (40, 210), "outputs": (40, 50), "jacobians": (40, 50, 210)}
    arrays = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    s = TrainingSettings(recipe="paper").resolved(4500, has_jacobians=True)
    assert (s.epochs, s.batch_size, s.basis_samples, s.jacobian_loss) == (100, 32, 800, "whole")
    result = train(arrays, recipe="paper", epochs=4, device="cpu")
    assert sum(param.numel() for param in result.operator.parameters()) == 742_050
    assert [row["step_size"] for row in result.history] == pytest.approx([1e-3] * 3 + [1e-4])


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["fast", "default"]), st.integers(2, 10**6), st.booleans())
def test_a_recipe_serves_any_number_of_samples(recipe, samples, has_jacobians):
    s = TrainingSettings(recipe=recipe).resolved(samples, has_jacobians=has_jacobians)
    assert 1 <= s.batch_size <= samples - s.validation_samples >= 2
    assert s.resolved(samples, has_jacobians=has_jacobians) == s


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 10**4), st.data())
def test_no_step_has_a_rate_of_zero(steps, draw):
    step = draw.draw(st.integers(0, steps - 1))
    assert 0 < rate_factor("warmup-decay", step / steps, (step + 1) / steps) <= 1


def test_test_samples_have_no_effect_on_the_model(toy_data, tmp_path):
    arrays = toy_data[:]
    first = train(arrays, test_samples=50, **SMALL)
    for array in arrays.values():
        array[:50] *= 2
    assert_same_weights(first.operator, train(arrays, test_samples=50, **SMALL).operator)
    assert first.test.indices.tolist() == list(range(50))


def test_the_seed_decides_everything_and_the_callers_stream_is_kept(toy_data):
    before = torch.get_rng_state()
    runs = [train(toy_data, seed=s, network=own_network.build, **SMALL) for s in (1, 1, 2)]
    assert torch.equal(torch.get_rng_state(), before)
    assert_same_weights(runs[0].operator, runs[1].operator)
    assert runs[0].test.output_error != runs[2].test.output_error


def test_samples_on_disk_train_as_those_in_memory(toy_data, monkeypatch):
    expected = train(toy_data, **SMALL).operator
    monkeypatch.setattr(projection, "_BYTES_IN_MEMORY", 0)
    assert_same_weights(train(toy_data, **SMALL).operator, expected)


@pytest.mark.parametrize(("scale", "offset"), [(1.0, 0.0), (1e-6, 0.0), (1e9, 1e10)])
def test_plain_tensors_in_any_units(toy_data, linear_error, scale, offset):
    m, q, jacobians = map(torch.tensor, toy_data[:].values())
    arrays = {"parameters": m * scale + offset, "outputs": q * scale, "jacobians": jacobians}
    found = train(arrays, **BRISK | {"epochs": 30}).test
    assert found.output_error < 0.7 * linear_error
    assert "no prior" in found.jacobian_norm


def test_data_without_jacobians(tmp_path, linear_error):
    data = toy.write_dataset(tmp_path, 300, jacobians=False)
    found = train(data, **BRISK | {"epochs": 20}).test
    assert found.output_error < 2 * linear_error
    assert found.jacobian_error is None
    with pytest.raises(InputError, match="has no Jacobians"):
        train(data, jacobian_loss="whole")


def test_a_folder_of_hippyflow_trains(tmp_path):
    data = import_dataset(ROOT / "tests" / "reference" / "hippyflow_full", tmp_path)
    history = train(data, **BRISK | {"epochs": 100}).history
    assert history[-1]["loss"] < 0.5 * history[0]["loss"]


def test_the_history_goes_to_csv_and_tensorboard(toy_data, tmp_path):
    losses = [row["loss"] for row in train(toy_data, tmp_path, tensorboard=True, **SMALL).history]
    with (tmp_path / "history.csv").open() as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == losses
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(losses)


@pytest.mark.parametrize("optimizer", ["sgd", "soap"])
def test_divergence_is_reported_and_a_good_checkpoint_kept(toy_data, tmp_path, optimizer):
    with pytest.raises(DivergedError, match=r"diverged.*lower --lr.*checkpoint"):
        train(toy_data, tmp_path, optimizer=optimizer, lr=100.0, checkpoint_seconds=0, **SMALL)
    assert not (tmp_path / "operator.safetensors").exists()
    operator = load_operator(tmp_path / "checkpoint.safetensors")
    assert operator(toy_data.parameters[:5]).isfinite().all()


def test_a_finished_run_is_returned_and_other_settings_are_refused(trained, toy_data):
    result, out = trained
    assert train(toy_data, out, **toy.TRAINING).history == result.history
    with pytest.raises(InputError, match="width is 32 there and 8 here"):
        train(toy_data, out, **toy.TRAINING | {"width": 8})


def test_a_run_does_not_outlive_its_data(tmp_path):
    train(toy.write_dataset(tmp_path / "data", 20), tmp_path / "run", **SMALL)
    shutil.rmtree(tmp_path / "data")
    other = toy.write_dataset(tmp_path / "data", 20, model=toy.Toy(bend=0.4))
    with pytest.raises(InputError, match="samples_checksum"):
        train(other, tmp_path / "run", **SMALL)


def test_the_example_of_an_own_loop(toy_data, tmp_path, linear_error):
    example = runpy.run_path(str(ROOT / "examples" / "own_loop.py"))
    torch.manual_seed(0)
    example["main"](toy_data.path, tmp_path / "model")
    operator = load_operator(tmp_path / "model", network=example["network"])
    assert evaluate(operator, split_dataset(toy_data).test).output_error < 0.5 * linear_error
