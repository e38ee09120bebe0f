"""Optimization under uncertainty, against closed forms and in other units."""

import h5py
import numpy as np
import pytest
import scipy
import torch

from dinokit.cli.models import read_known
from dinokit.data import InputError, SolveError
from dinokit.operators import load_operator, optimize, save_operator
from dinokit.operators.decisions.risks import Chance, CVaR, MeanVariance
from linear import Linear, exact_operator
from parted import PARTS, Parted

NORMAL = scipy.stats.norm()
TARGET = np.cos(np.arange(7.0))


@pytest.fixture(scope="module")
def models():
    return {"true": Linear(), "operator": exact_operator(Linear())}


@pytest.mark.parametrize("kind", ["true", "operator"])
@pytest.mark.parametrize(("cost", "limit"), [(0.0, 3.0), (0.2, 3.0), (0.0, 0.15)])
def test_the_mean_distance_is_least_squares(models, kind, cost, limit):
    linear = models["true"]
    root = np.linalg.cholesky(linear.mass).T
    matrix = np.vstack([root @ linear.by_control, cost**0.5 * np.eye(3)])
    goal = np.append(root @ (TARGET - linear.mean), np.zeros(3))
    wanted = scipy.optimize.lsq_linear(matrix, goal, (-limit, limit), tol=1e-14).x
    found = optimize(models[kind], target=TARGET, cost=cost, bounds=(-limit, limit), samples=32)
    assert found.control == pytest.approx(wanted, abs=1e-4)
    risk = np.square(matrix @ wanted - goal)[:7].sum() + np.square(root @ linear.by_noise).sum()
    assert abs(found.risk - risk) < 3 * found.standard_error < 0.2 * risk
    assert found.summary["at_bounds"] == np.sum(np.abs(wanted) > limit - 1e-9)


@pytest.mark.parametrize(
    ("risk", "of_spread"),
    [
        ("cvar:0.9", lambda s: s * NORMAL.pdf(NORMAL.ppf(0.9)) / 0.1),
        ("mean-variance:0.7", lambda s: 0.7 * s**2),
    ],
)
def test_risks_of_a_gaussian_objective(models, risk, of_spread):
    linear = models["true"]

    def exact(c):
        mean = c @ (linear.mean + linear.by_control @ c)[:3] + 2 * (c - 1) @ (c - 1)
        return mean + of_spread(np.linalg.norm(c @ linear.by_noise[:3]))

    best = scipy.optimize.minimize(exact, np.ones(3))
    found = optimize(
        models["operator"], objective=lambda q, c: c @ q[:3] + 2 * (c - 1) @ (c - 1), risk=risk
    )
    assert found.control == pytest.approx(best.x, abs=5e-3)
    assert abs(found.risk - best.fun) < 3 * found.standard_error


def test_a_chance_constraint_and_a_budget(models):
    linear = models["true"]
    slope, spread = linear.by_control[0], np.linalg.norm(linear.by_noise[0])
    found = optimize(
        models["operator"],
        objective=lambda rates: rates @ rates,
        constraint=lambda q, c: linear.mean[0] + 0.5 - q[0],
        probability=0.9,
    )
    wanted = slope * (0.5 + spread * NORMAL.ppf(0.9)) / (slope @ slope)
    assert found.control == pytest.approx(wanted, rel=0.01)
    assert found.summary["probability"] == pytest.approx(0.9, abs=0.01)
    for cost in (1.0, lambda c: c @ c):
        found = optimize(linear, objective=lambda q, c: q[0], cost=cost, budget=0.25, samples=2)
        assert found.control == pytest.approx(-0.5 * slope / np.linalg.norm(slope), abs=1e-4)
    few = {"samples": 40}
    with pytest.raises(InputError, match="No controls were found"):
        optimize(models["operator"], target=TARGET, constraint=lambda q, c: 99 - q[0], **few)


@pytest.mark.parametrize("risk", [CVaR(0.9), Chance(0.8), MeanVariance(0.3)])
def test_a_risks_weights_are_its_derivative(risk):
    values, change = np.random.default_rng(0).standard_normal((2, 101))
    before, after = (risk.smoothed(values + step * change)[0] for step in (-1e-7, 1e-7))
    assert (after - before) / 2e-7 == pytest.approx(risk.smoothed(values)[1] @ change, rel=1e-6)


def test_standard_errors_are_the_spread_over_seeds(models):
    fixed = {"bounds": (0, 1e-9), "iterations": 1, "samples": 10, "test_samples": 400}
    runs = [
        optimize(models["operator"], target=TARGET, risk="cvar:0.9", seed=seed, **fixed)
        for seed in range(40)
    ]
    spread = np.std([run.risk for run in runs], ddof=1)
    assert np.mean([run.standard_error for run in runs]) == pytest.approx(spread, rel=0.3)


def test_the_true_model_takes_out_the_operators_error(models):
    wrong, linear = exact_operator(Linear(), shift=0.2), models["true"]
    found = optimize(wrong, objective=lambda q, c: q[0] + c @ c, correct=linear, solves=16)
    exact = linear.mean[0] + linear.by_control[0] @ found.control + found.control @ found.control
    assert abs(found.risk - exact) < 3 * found.standard_error < 0.02
    assert found.summary["surrogate_risk"] - found.risk == pytest.approx(0.2, abs=1e-3)


def in_units(model):
    target = model.q_unit * (2 + 0.2 * np.cos(np.arange(15)))
    found = optimize(model, target=target, risk="cvar:0.8", samples=20, solves=10)
    return found.control / model.m_unit[-1], found.risk


@pytest.mark.parametrize("seed", range(2))
def test_no_result_depends_on_the_units(seed):
    powers = np.random.default_rng(seed).choice([-12, -7, 5, 12], len(PARTS))
    units = dict(zip(PARTS, 10.0**powers, strict=True))
    (control, risk), (plain_control, plain_risk) = in_units(Parted(**units)), in_units(Parted())
    assert control == pytest.approx(plain_control, abs=1e-3)
    assert risk / units["pressure"] ** 2 / units["length"] == pytest.approx(plain_risk, rel=1e-3)


def test_an_operator_of_several_parts_agrees_with_its_model(parted_operator):
    task = {"target": {"flux": [2.1, 2.0, 1.9], "pressure": 2.0}, "known": {}, "samples": 64}
    ours, theirs = (optimize(model, **task) for model in (parted_operator, Parted()))
    assert ours.control == pytest.approx(theirs.control, abs=0.05)
    assert ours.summary["weights"] == pytest.approx(theirs.summary["weights"], rel=0.05)


def test_a_log_normal_part_can_be_the_only_unknown():
    wanted = Parted().prior.sample(np.random.default_rng(0))
    task = {"controls": ["conductivity"], "known": {"rates": wanted[12:]}, "least_gain": 0}
    found = optimize(Parted(), target=Parted().linearize(wanted).value, **task)
    assert found.control == pytest.approx(wanted[:12], rel=1e-2)
    assert found.standard_error == 0


def test_the_search_steps_back_from_controls_without_a_solution():
    class Fussy(Linear):
        def linearize(self, m):
            if np.abs(m[-3:]).max() > 0.4:
                raise SolveError("Too much.")
            return super().linearize(m)

    found = optimize(Fussy(), objective=lambda q, c: (c - 0.3) @ (c - 0.3), samples=2, solves=8)
    assert found.control == pytest.approx(0.3, abs=1e-4)
    assert found.summary["failed_solves"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bounds": (1, -1)}, r"rates\[0\], from 1 to -1, is empty"),
        ({"bounds": {"rates": (1, 1)}}, "is empty"),
        ({"bounds": (-9, 9)}, "train on a wider range"),
        ({"bounds": ([0, 0], 1)}, "must be a pair"),
        ({"risk": "cvar:95"}, "between 0 and 1"),
        ({"risk": "cvar"}, "cvar:LEVEL"),
        ({"risk": "cvar:0.99", "samples": 50}, "no sample beyond"),
        ({"target": np.ones(6)}, "each of the 7 outputs"),
        ({"target": None}, "either a target or an objective"),
        ({"target": None, "objective": lambda q, c: q}, "returned 7 numbers"),
        ({"target": None, "objective": lambda q, c: q[:, 0]}, "function of one sample"),
        ({"target": None, "objective": lambda q, c: torch.sum(q > 0)}, "no derivative"),
        ({"known": {"rates": 0}}, "no controls left"),
        ({"refine": 1}, "true solves"),
        ({"cost": -1}, "0 or more"),
    ],
)
def test_mistakes_are_named(models, changes, message):
    with pytest.raises(InputError, match=message):
        optimize(models["operator"], **{"target": TARGET} | changes)


def test_the_command_refines_and_writes_its_files(parted_operator, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_operator(parted_operator, "model")
    np.savetxt("target.csv", Parted().linearize(np.r_[np.ones(12), 0.4, -0.3]).value)
    (tmp_path / "own.py").write_text(
        "from parted import Parted\ndef make():\n    return Parted()\n"
    )
    words = "optimize", "model", "--target", "target.csv", "--out", "best", "--samples", 256
    command(*words, "--bounds", "rates=1,0").refused("is empty")
    assert not (tmp_path / "best").exists()
    more = "--risk", "cvar:0.9", "--cost", "1e-6", "--correct", "own.py:make", "--refine", 1
    more += "--set", "refine_samples=32", "--set", "refine_steps=30"
    command(*words, *more, "--bounds", "-0.05,1").succeeded()
    true = optimize(Parted(), target="target.csv", risk="cvar:0.9", bounds=(-0.05, 1), samples=256)
    with h5py.File("best/optimum.h5") as file:
        assert file["control"][:] == pytest.approx(true.control, abs=0.1)
        chosen = read_known(["rates=best/optimum.h5"], Parted().describe())
        assert np.array_equal(chosen["rates"], file["control"])
    assert len(load_operator("best/refined.safetensors").seen) == len(parted_operator.seen) + 32
    assert (tmp_path / "best" / "plots" / "risk.png").exists()
    command("optimize", "wells", "--set", "cells=4", *words[2:]).refused("has no controls")
