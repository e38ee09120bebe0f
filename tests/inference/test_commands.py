import json
import sys

import arviz_stats
import h5py
import numpy as np
import pytest
import xarray

from dinokit.operators import infer, load_operator
from launch import ROOT, SUPPORT, python, run
from reference import relative
from toy import Toy

TOY = f"{SUPPORT}/toy.py:Toy"


@pytest.fixture
def observed(tmp_path):
    toy = Toy()
    values = toy.linearize(toy.prior.sample(np.random.default_rng(9))).value
    np.savetxt(tmp_path / "observed.csv", values)
    return values, ("--observations", tmp_path / "observed.csv", "--out", tmp_path / "out")


def read(path):
    with h5py.File(path) as file:
        arrays = {name: item[()] for name, item in file.items() if name != "traces"}
        return arrays | json.loads(file.attrs["summary"])


def test_inference_needs_only_the_model_file(model, observed, tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["dolfinx", "ufl", "mpi4py", "petsc4py", "numba"]))
from dinokit.cli.main import main
main()
"""
    (values, words), out = observed, tmp_path / "out"
    options = "--noise", 0.05, "--method", "mcmc", "--draws", 40
    python(code, "infer", model / "operator.safetensors", *words, *options).succeeded()
    found, expected = read(out / "posterior.h5"), infer(load_operator(model), values, 0.05)
    assert found["map"] == pytest.approx(expected.map)
    assert relative(found["variance"], expected.variance) < 0.2
    assert found["samples"].shape == (100, 49)
    assert np.array_equal(found["parameter_coordinates"], Toy().nodes)
    assert len(list(out.glob("plots/*.png"))) == 4
    assert (found["total_noise"] > found["noise"]).all()
    with xarray.open_datatree(out / "posterior.nc") as tree:
        assert dict(tree.posterior.m.sizes) == {"chain": 16, "draw": 40, "m_entry": 49}
        assert arviz_stats.rhat(tree).m.max() < 1.2


def test_a_posterior_of_other_inputs_is_replaced_only_on_request(
    command, model, observed, tmp_path
):
    (values, words), file = observed, tmp_path / "out" / "posterior.h5"
    np.savetxt(tmp_path / "other.csv", values + 1e-3)
    words = "infer", model, *words, "--noise", 0.05
    for _ in range(2):
        command(*words).succeeded()
    before = file.read_bytes()
    for change in (
        ("--noise", 0.06),
        ("--observations", tmp_path / "other.csv"),
        ("--method", "map"),
        ("--correct", TOY),
    ):
        command(*words, *change).refused("--overwrite")
    assert file.read_bytes() == before
    command(*words, "--method", "map", "--overwrite").succeeded()
    assert not file.with_suffix(".nc").exists()
    assert "variance" not in read(tmp_path / "out" / "posterior.h5")
    assert {path.stem for path in tmp_path.glob("out/plots/*")} == {"posterior", "fit"}


def test_the_true_problem_corrects_or_stands_alone(command, model, observed, tmp_path):
    (values, words), noise = observed, [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]
    np.savetxt(tmp_path / "noise.csv", noise)
    expected = infer(Toy(bend=0.4), values, noise)
    for first in (
        (model, "--correct", TOY, "--noise", tmp_path / "noise.csv"),
        (TOY, "--noise", ",".join(map(str, noise))),
    ):
        printed = (
            command("infer", *first, *words, "--set", "bend=0.4", "--json", "--overwrite")
            .succeeded()
            .out
        )
        assert json.loads(printed)["true_solves"] > 1
        found = read(tmp_path / "out" / "posterior.h5")
        assert found["map"] == pytest.approx(expected.map, abs=1e-3)
        assert found["variance"] == pytest.approx(expected.variance, rel=1e-3)


def test_a_prior_from_samples(command, model, toy_data, observed, tmp_path):
    command("infer", model, *observed[1], "--noise", 0.05, "--prior", toy_data.path).succeeded()
    variance = read(tmp_path / "out" / "posterior.h5")["prior_variance"]
    assert variance == pytest.approx(toy_data.parameters[:].var(axis=0, ddof=1))


@pytest.mark.parametrize(
    ("text", "options", "phrase"),
    [
        ("2\n" * 5, [], "5 observations"),
        ("2\n" * 6, ["--noise", "0"], "must be positive"),
        ("2\n" * 6, ["--noise", "-0.1"], "must be positive"),
        ("2\n" * 6, ["--noise", "nan"], "is NaN"),
        ("2\n" * 6, ["--noise", "0,01"], "decimal point"),
        ("2\n" * 6, ["--noise", "low"], "neither a number nor a file"),
        ("2\n" * 6, ["--known", "rates=1"], "no part 'rates'"),
        ("2\n" * 6, ["--known", "m=1"], "Every part"),
        ("2\n" * 6, ["--method", "mcmc", "--sampler", "nuts"], "hmc, pcn"),
        ("2\n" * 6, ["--method", "mcm"], "'mcmc'"),
        ("2\n" * 6, ["--set", "chain=4"], "'chains'"),
        ("2\n" * 6, ["--correct", TOY, "--set", "sensors=5"], "another set of sensors"),
    ],
)
def test_mistakes_get_one_message_and_no_files(command, model, observed, text, options, phrase):
    words = observed[1]
    words[1].write_text(text)
    command("infer", model, *words, "--noise", 0.1, *options).refused(phrase)
    assert not words[3].exists()


def test_propagate(command, model, tmp_path):
    words = "propagate", model, "--out", tmp_path, "--solves", 40, "--quantile", 0.25
    command(*words).refused("--correct")
    command(*words, "--correct", TOY, "--set", "bend=0.0").succeeded()
    table, toy = np.genfromtxt(tmp_path / "statistics.csv", delimiter=",", names=True), Toy()
    assert np.abs((table["mean"] - 2 - toy.weights @ toy.mean) / table["standard_error"]).max() < 4
    assert np.array_equal(read(tmp_path / "statistics.h5")["quantiles"][0], table["quantile_025"])


def test_the_tutorial(command, tmp_path):
    script = ROOT / "examples" / "tutorial.py"
    small = "--cells", 6, "--samples", 80, "--draws", 30
    printed = run(sys.executable, script, tmp_path, *small).succeeded().out
    figures = {name: float(value) for name, value in (x.split(": ") for x in printed.splitlines())}
    assert figures["output error"] < 0.05
    assert figures["surrogate's MAP point against the PDE's"] < 0.3
    assert figures["share of nodes within two standard deviations"] > 0.8

    words = "--observations", tmp_path / "observations.csv", "--noise", 0.005, "--set", "cells=6"
    problem, out = f"{script}:aquifer", tmp_path / "inferred"
    command("infer", tmp_path / "model", *words, "--correct", problem, "--out", out).succeeded()
    assert read(out / "posterior.h5")["map"] == pytest.approx(
        read(tmp_path / "posterior.h5")["map"]
    )


def test_the_manual_shows_the_tutorials_own_code():
    script = (ROOT / "examples" / "tutorial.py").read_text()
    blocks = (ROOT / "docs" / "tutorial.md").read_text().split("```python\n")[1:]
    lines = {line.strip() for block in blocks for line in block.split("```")[0].splitlines()}
    assert len(lines) > 20
    assert lines <= {line.strip() for line in script.splitlines()}
