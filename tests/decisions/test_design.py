"""Sensor placement, against dense formulas, exhaustive search and other units."""

import itertools

import numpy as np
import pytest

from dinokit.data import Description, IndependentPrior, InputError, Part, Space
from dinokit.operators import design
from dinokit.pde import load_problem
from linear import Linear, exact_operator, linearization
from parted import PARTS, Parted

FEW = {"samples": 2, "solves": 2}
POINTS = np.linspace(0.02, 0.97, 12)[:, None]


def exact(rows, root):
    """Return the information gain and the share of the variance removed, for whitened rows."""
    precision = np.eye(rows.shape[1]) + rows.T @ rows
    left = np.trace(root @ np.linalg.solve(precision, root.T)) / np.square(root).sum()
    return np.linalg.slogdet(precision)[1] / 2, 1 - left


@pytest.mark.parametrize("make", [lambda model: model, exact_operator])
@pytest.mark.parametrize("criterion", ["information", "variance"])
@pytest.mark.parametrize("existing", [None, [[0.5], POINTS[0]]])
def test_a_linear_design_is_the_best_and_gains_what_it_says(make, criterion, existing):
    linear = Linear()

    def gains(points):
        rows = linear.outputs["q"].interpolation(points) @ linear.by_noise / 0.1
        return exact(rows, linear.loads.root)

    task = {"candidates": POINTS, "existing": existing, "criterion": criterion}
    found = design(make(linear), sensors=3, noise=0.1, **task, **FEW)
    old, which = np.reshape(existing or [], (-1, 1)), int(criterion == "variance")
    assert np.array_equal(found.sensors[: len(old)], old)
    for count in (1, 2, 3):
        reported = found.information[count], found.variance_removed[count]
        assert reported == pytest.approx(gains(found.sensors[: len(old) + count]), rel=1e-5)
    free = POINTS[bool(existing) :]
    best = max(gains(np.vstack([old, some]))[which] for some in itertools.combinations(free, 3))
    assert gains(found.sensors)[which] == pytest.approx(best, rel=0.01)


class Readings:
    """Five sensors, each of a vector at two times and of a number in another unit."""

    points = np.random.default_rng(0).random((5, 2))
    outputs = Space([Part("drift", 20, points, 2, times=np.arange(2.0)), Part("heat", 5, points)])
    prior = IndependentPrior(std=np.linspace(0.5, 2, 30))
    unit = outputs.join({"drift": 1e-9, "heat": 1e6})
    matrix = unit[:, None] * np.random.default_rng(1).standard_normal((25, 30))

    def linearize(self, m):
        return linearization(self.matrix @ m, self.matrix)

    def describe(self):
        return Description(outputs=self.outputs, prior=self.prior)


@pytest.mark.parametrize("criterion", ["information", "variance"])
def test_a_sensor_reads_every_part_time_and_component(criterion):
    model, which = Readings(), int(criterion == "variance")

    def gain(points):
        own = (model.outputs.coordinates[:, None] == np.array(points)).all(axis=2).any(axis=1)
        rows = (model.matrix / model.unit[:, None] * model.prior.std)[own] / 3
        return exact(rows, np.diag(model.prior.std))[which]

    found = design(model, sensors=2, noise={"drift": 3e-9, "heat": 3e6}, criterion=criterion, **FEW)
    best = max(map(gain, itertools.combinations(model.points, 2)))
    assert gain(found.sensors) == pytest.approx(best)
    assert (found.information, found.variance_removed)[which][-1] == pytest.approx(best)


def in_units(model, **units):
    unit = dict.fromkeys(PARTS, 1.0) | units
    noise = {"pressure": 0.02 * unit["pressure"]}
    task = {"sensors": 3, "criterion": "variance", "samples": 8, "solves": 8}
    found = design(model, noise=noise, candidates=POINTS * unit["length"], **task)
    return np.r_[found.sensors[:, 0] / unit["length"], found.information, found.variance_removed]


def test_no_design_depends_on_the_units(parted_operator):
    units = dict(zip(PARTS, [1e-12, 1e12, 1e-7, 1e9, 1e-12], strict=True))
    plain = in_units(Parted())
    assert in_units(Parted(**units), **units) == pytest.approx(plain, rel=1e-6)
    assert in_units(parted_operator)[3:] == pytest.approx(plain[3:], rel=0.15)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sensors": 4}, "4 sensors cannot be chosen among 3 candidates"),
        ({"sensors": 3, "existing": [0.5]}, "among 2 candidates besides"),
        ({"sensors": 0}, "1 or more"),
        ({"noise": 0.0}, "must be positive"),
        ({"noise": {"pressure": 1.0}}, "part flux is not given"),
        ({"candidates": [[2.0]]}, "outside the mesh"),
        ({"candidates": [[0.3]], "parts": ["flux"]}, "no output at"),
        ({"candidates": [[0.3, 0.3]]}, "rows of 1 coordinates"),
        ({"known": {"conductivity": 1.0}}, "nothing to tell"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        design(Parted(), **{"sensors": 1, "noise": 0.1} | changes)


def test_the_command_writes_sensors_that_a_problem_reads(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = "design", "wells", "--set", "cells=4", "--noise", 0.01, "--samples", 2, "--solves", 2
    command(*words, "--sensors", 51, "--out", "first").refused("among 50 candidates")
    command(*words, "--sensors", 2, "--out", "first").succeeded()
    more = "--existing", "first/sensors.csv", "--set", "observe=state"
    command(*words, "--sensors", 3, *more, "--out", "more").succeeded()
    first, all_five = (
        load_problem("wells", cells=4, sensors=f"{name}/sensors.csv").describe().output_coordinates
        for name in ("first", "more")
    )
    assert all_five.shape == (5, 2)
    assert np.array_equal(all_five[:2], first)
    gains = np.loadtxt("more/gains.csv", delimiter=",", skiprows=1)
    assert (np.diff(gains[:, 1]) > 0).all()
    assert gains[0, 1] > 0
