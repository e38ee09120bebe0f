import json

import numpy as np
import pytest

from dinokit.data import open_dataset
from dinokit.operators import load_operator
from launch import dinokit

RUN = "run", "line", "--samples", 60, "--epochs", 80, "--set", "cells=6", "--device", "cpu"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The folder and the printed text of a small run on two ranks."""
    out = tmp_path_factory.mktemp("run")
    return out, dinokit(*RUN, "--out", out, ranks=2).succeeded()


def test_a_run_reports_once_and_leaves_plots(run):
    out, printed = run
    assert printed.out.count("without Jacobians") == 1
    assert "Solving: 60/60" in printed.err
    assert "works alone" not in printed.err
    assert "\x1b" not in printed.err
    pictures = {file.stem: file.read_bytes()[:4] for file in (out / "plots").iterdir()}
    assert pictures == dict.fromkeys(["sample", "spectrum", "learning", "predictions"], b"\x89PNG")


def test_jacobians_cut_the_errors(run):
    first, second = (
        json.loads((run[0] / name / "errors.json").read_text())
        for name in ("model", "model-without-jacobians")
    )
    assert first["output_error"] < 0.7 * second["output_error"]
    assert first["jacobian_error"] < 0.7 * second["jacobian_error"]


def test_evaluate_gives_the_error_of_the_loaded_model(run, command):
    out = run[0]
    found = json.loads(command("evaluate", out / "model", out / "data", "--json").succeeded().out)
    test = open_dataset(out / "data").subset(slice(9, None, 10))
    q, predicted = (
        test.outputs[:],
        load_operator(out / "model")(test.parameters[:]).detach().numpy(),
    )
    relative = np.linalg.norm(q - predicted, axis=1) / np.linalg.norm(q, axis=1)
    assert found["samples"] == 6
    assert found["output_error"] == pytest.approx(np.sqrt(np.mean(relative**2)), rel=1e-4)


def test_running_it_again_changes_nothing(run, command):
    out, printed = run
    kept = {file: file.stat().st_mtime_ns for file in out.glob("*/*.[hs]*")}
    assert command(*RUN, "--out", out).succeeded().out == printed.out
    assert kept == {file: file.stat().st_mtime_ns for file in out.glob("*/*.[hs]*")}


def test_info_describes_data_and_model(run, command):
    data = json.loads(command("info", run[0] / "data", "--verify", "--json").succeeded().out)
    assert (data["samples"], data["parameters"], data["verified"]) == (60, 49, True)
    model = json.loads(command("info", run[0], "--json").succeeded().out)
    assert (model["dataset"], model["training"]["epochs"]) == (data["settings"], 80)


def test_a_full_state_trains_and_is_measured_in_the_mass_norm(command, tmp_path):
    fields = "--set", "observe=state", "--set", "pilot_samples=20", "--no-compare"
    command(*RUN, *fields, "--out", tmp_path).succeeded()
    test = open_dataset(tmp_path / "data").subset(slice(9, None, 10))
    m, q, mass = test.parameters[:], test.outputs[:], test.description.output_mass
    errors = q - load_operator(tmp_path)(m).detach().numpy()
    squares = (np.sum(field.T * (mass @ field.T), axis=0) for field in (errors, q))
    found = json.loads((tmp_path / "model" / "errors.json").read_text())
    assert found["output_error"] == pytest.approx(np.sqrt(np.divide(*squares).mean()), rel=1e-3)
    assert found["output_error"] < 0.05


def test_jacobians_in_a_basis_train_as_whole_ones_do(run, command, tmp_path):
    stored = "--set", "jacobians=basis", "--set", "input_rank=45", "--no-compare"
    command(*RUN, *stored, "--out", tmp_path).succeeded()
    ours, whole = (json.loads((x / "model/errors.json").read_text()) for x in (tmp_path, run[0]))
    assert ours["jacobian_error"] == pytest.approx(whole["jacobian_error"], rel=0.3)


def test_import_train_and_a_config_file(toy_data, command, tmp_path):
    np.savez(tmp_path / "a.npz", m=toy_data.parameters[:], outputs=toy_data.outputs[:])
    data, out, config = tmp_path / "data", tmp_path / "model", tmp_path / "settings.toml"
    command("import", tmp_path / "a.npz", "--out", data, "--set", "parameters=m").succeeded()
    config.write_text('width = 8\nepochs = 9\noptimizer = "NGN-MD"\n')
    printed = command("train", data, "--out", out, "--config", config, "--epochs", 2).succeeded()
    assert "no prior" in printed.out
    record = load_operator(out).training_record
    assert (record["width"], record["epochs"], record["optimizer"]) == (8, 2, "ngnmd")
