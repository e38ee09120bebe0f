import numpy as np
import pytest

from dinokit.data import InputError
from dinokit.pde import SolveError, load_problem
from dinokit.pde.presets import PRESETS
from launch import ROOT
from reference import CASES, check_against_reference, relative


@pytest.mark.parametrize(("preset", "cells"), CASES)
def test_outputs_jacobians_and_variance_match_hippylib(preset, cells):
    problem = load_problem(preset, cells=cells)
    variance = check_against_reference(problem, preset, cells)
    assert relative(problem.prior.variance(), variance) < 1e-9


def test_zones_gives_the_published_outputs():
    problem, known = load_problem("zones"), np.load(ROOT / "tests" / "reference" / "zones.npz")
    assert problem.parameter_coordinates == pytest.approx(known["cell_centres"])
    for theta, outputs in zip(known["theta"], known["outputs"], strict=True):
        assert relative(problem.linearize(np.log(theta)).value, outputs) < 1e-9


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "plume"])
def test_derivatives(preset, check_derivatives):
    check_derivatives(load_problem(preset, cells=8 if preset in ("zones", "helmholtz") else 6))


def test_plume_is_linear_and_keeps_its_pollutant():
    problem = load_problem("plume", cells=6)
    m = problem.prior.sample(np.random.default_rng(0))
    at_m = problem.linearize(m)
    assert at_m.jacobian() @ m == pytest.approx(at_m.value)
    assert at_m.jvp(m) == pytest.approx(at_m.value)
    assert at_m.jacobian().sum(axis=1) == pytest.approx(1.0)


def test_derivatives_of_the_full_state(check_derivatives):
    check_derivatives(load_problem("line", cells=5, observe="state"))


def test_outputs_converge_with_the_mesh():
    def outputs(cells):
        problem = load_problem("line", cells=cells)
        x, y = problem.parameter_coordinates.T
        return problem.linearize(np.sin(3 * x) * np.cos(2 * y)).value

    finest = outputs(96)
    errors = [relative(outputs(cells), finest) for cells in (6, 12, 24)]
    assert -np.diff(np.log2(errors)) == pytest.approx(2.0, abs=0.2)  # The order of the P1 field m.


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("wells", {"cells": 5, "gamma": 0.2, "delta": 2, "mean": 0.5, "sensors": [[0.5, 0.5]]}),
        ("line", {"cells": 5, "gamma": 0.2, "delta": 2, "mean": 0.5, "observe": "state"}),
        ("convection", {"diffusivity": 0.1, "speed": 2, "variance": 2, "correlation_length": 1}),
        ("hyperelasticity", {"poisson_ratio": 0.1, "traction": [0.1, 0], "variance": 0.1}),
    ],
)
def test_each_physical_setting_changes_the_output(preset, changes):
    def outputs(**settings):
        problem = load_problem(preset, **{"cells": 4, **settings})
        return problem.linearize(problem.prior.sample(np.random.default_rng(0))).value

    usual = outputs()
    for name, value in changes.items():
        changed = outputs(**{name: value})
        assert changed.shape != usual.shape or relative(changed, usual) > 1e-4, name


def test_a_linearization_outlives_later_solves(small_wells):
    first, second = (small_wells.prior.sample(np.random.default_rng(seed)) for seed in (0, 1))
    expected = small_wells.linearize(first).jacobian()
    kept = small_wells.linearize(first)
    small_wells.linearize(second).jacobian()
    assert np.array_equal(kept.jacobian(), expected)


def test_an_unfinished_newton_iteration_raises():
    problem = load_problem("wells", cells=8, max_steps=1)
    with pytest.raises(SolveError, match="raise `max_steps`"):
        problem.linearize(problem.prior.sample(np.random.default_rng(0)))


@pytest.mark.parametrize(
    ("m", "message"), [(np.zeros(5), r"must be \(81,\)"), (np.full(81, np.nan), "NaN")]
)
def test_a_bad_parameter_is_refused(small_wells, m, message):
    with pytest.raises(InputError, match=message):
        small_wells.linearize(m)


def test_helmholtz_has_its_known_norm():
    problem = load_problem("helmholtz")
    assert problem.prior.size == 100
    assert np.linalg.norm(problem.linearize(problem.prior.mean).value) == pytest.approx(1.011034)


def test_darcy_has_two_values_and_the_series_solution():
    problem = load_problem("darcy", cells=24)
    m = problem.prior.sample(np.random.default_rng(0))
    assert np.exp(np.unique(m)) == pytest.approx([3, 12])
    assert problem.linearize(0 * m).value.max() == pytest.approx(0.073671, rel=3e-3)
    gaussian = problem.prior.latent
    root = gaussian.apply_root(identity := np.eye(len(m)))
    assert gaussian.apply_root_transposed(identity) == pytest.approx(root.T)
    assert gaussian.variance() == pytest.approx(np.square(root).sum(axis=0))
    wave = np.cos(np.pi * (24 * problem.parameter_coordinates[:, 1] + 0.5) / 25)
    assert root[1] == pytest.approx(wave / np.linalg.norm(wave) / (np.pi**2 + 9))
