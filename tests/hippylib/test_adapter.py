"""The hIPPYlib adapter. These tests run in hIPPYlib's environment: `make test-hippylib`."""

import os
import shlex

import dolfin
import hippylib
import numpy as np
import pytest

from dinokit.data import InputError, open_dataset
from dinokit.experiments.benchmarks import hippylib_presets
from dinokit.pde import GenerationSettings, HippylibModel, check_model, generate, load_problem
from launch import ROOT, dinokit, run
from reference import CASES, check_against_reference, relative

EXAMPLE = f"{ROOT}/examples/hippylib_poisson.py:model"


@pytest.mark.parametrize(("preset", "cells"), CASES)
def test_values_and_prior_match_the_reference(preset, cells):
    model = HippylibModel(getattr(hippylib_presets, preset)(cells))
    variance = check_against_reference(model, preset, cells)
    covariance = model.describe().prior.apply_covariance(np.eye(len(variance)))
    assert relative(covariance.diagonal(), variance) < 1e-9


@pytest.mark.parametrize("preset", ["line", "wells"])
def test_a_dataset_matches_the_fenicsx_preset(tmp_path, preset):
    source = f"{hippylib_presets.__file__}:{preset}"
    options = "--samples", 4, "--set", "cells=10", "--set", "jacobian_dtype=float64"
    dinokit("generate", source, *options, "--out", tmp_path / "ours", ranks=2).succeeded()
    ours = open_dataset(tmp_path / "ours")
    nodes = ours.parameter_coordinates
    np.savez(tmp_path / "m.npz", parameters=ours.parameters[:], parameter_coordinates=nodes)

    words = "generate", preset, *options, "--set", f"parameters={tmp_path}/m.npz"
    run(
        *shlex.split(os.environ["FENICSX_DINOKIT"]), *words, "--out", tmp_path / "theirs"
    ).succeeded()
    theirs = open_dataset(tmp_path / "theirs")
    here, there = (np.lexsort(x.round(9).T) for x in (nodes, theirs.parameter_coordinates))
    assert relative(ours.outputs[:], theirs.outputs[:]) < 1e-6
    assert relative(ours.jacobians[:][..., here], theirs.jacobians[:][..., there]) < 1e-6
    sensors = (data.description.output_coordinates for data in (ours, theirs))
    assert relative(*sensors) < 1e-12


def test_rank_counts_give_identical_arrays(tmp_path):
    for ranks in (1, 2):
        words = "generate", EXAMPLE, "--samples", 12, "--set", "cells=8"
        basis = "--set", "jacobians=basis", "--set", "input_rank=9", "--set", "pilot_samples=4"
        dinokit(*words, *basis, "--out", tmp_path / str(ranks), ranks=ranks).succeeded()
    one, two = open_dataset(tmp_path / "1"), open_dataset(tmp_path / "2")
    for name in ("parameters", "outputs", "jacobians", "jacobian_norms"):
        assert np.array_equal(getattr(one, name)[:], getattr(two, name)[:])


def test_a_bad_setting_on_two_ranks_gives_one_message(tmp_path):
    words = "generate", EXAMPLE, "--samples", 2, "--set", "cels=8", "--out", tmp_path
    dinokit(*words, ranks=2).refused("nearest is 'cells'")


def test_derivatives_and_old_linearizations():
    model = load_problem(EXAMPLE, cells=8)
    assert not check_model(model).faults
    first, second = (model.linearize(model.prior.sample(np.random.default_rng(n))) for n in (0, 1))
    expected = first.jacobian()
    assert relative(second.jacobian(), expected) > 0.1
    assert relative(first.jacobian(), expected) < 1e-12


def test_samples_have_the_described_covariance():
    model, rng = load_problem(EXAMPLE, cells=2), np.random.default_rng(0)
    samples = np.array([model.prior.sample(rng) for _ in range(4000)])
    assert relative(np.cov(samples.T), model.describe().prior.apply_covariance(np.eye(9))) < 0.08


def test_the_whole_state(tmp_path):
    model = hippylib_presets.line(6)
    model.misfit = hippylib.ContinuousStateObservation(model.problem.Vh[0], dolfin.dx, [])
    settings = GenerationSettings(output_rank=5, pilot_samples=8)
    data = generate(HippylibModel(model), tmp_path, samples=2, settings=settings)
    assert data.stored_jacobians.shape == (2, 5, 49)
    assert data.description.output_mass.sum() == pytest.approx(1)


def test_an_unknown_misfit_is_refused():
    model = hippylib_presets.line(2)
    model.misfit = hippylib.Misfit()
    with pytest.raises(InputError, match="Cannot tell what a Misfit observes"):
        HippylibModel(model)
