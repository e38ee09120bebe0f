"""The runner: it resumes, never mixes settings, and shares trials among jobs."""

import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import launch
from dinokit.data import InputError
from dinokit.experiments.rates import exponent
from dinokit.experiments.sensitivity import by_rate, good_rates, sensitivity
from dinokit.experiments.sweep import Sweep, grid
from dinokit.operators.training.processes import Processes

CPU = Processes(torch.device("cpu"))


class Squares:
    def __init__(self, failing=None):
        self.seen, self._failing = [], failing

    def __call__(self, trial, checkpoint):
        if trial["x"] == self._failing:
            raise KeyboardInterrupt
        self.seen.append(trial["x"])
        return {"y": trial["x"] ** 2, "never": math.nan}


def test_an_interrupted_sweep_goes_on_where_it_stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        Sweep(tmp_path, CPU).run("a", Squares(failing=2), grid(x=range(4)))
    results = Sweep(tmp_path, CPU).run("a", work := Squares(), grid(x=range(4)))
    assert work.seen == [2, 3]
    assert results == [{"x": x, "y": x * x, "never": None} for x in range(4)]


def test_other_settings_reuse_nothing_and_lose_nothing(tmp_path):
    sweep, work = Sweep(tmp_path, CPU), Squares()
    for steps in (1, 2, 1):
        sweep.run("a", work, grid(x=[3]), steps=steps)
    assert work.seen == [3, 3]


def test_jobs_in_one_folder_run_each_trial_once(tmp_path):
    work = Squares()
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(Sweep(tmp_path, CPU).run, "a", work, grid(x=range(30))) for _ in "abc"]
    assert sorted(work.seen) == list(range(30))
    assert all([row["y"] for row in job.result()] == [x * x for x in range(30)] for job in jobs)


def test_a_damaged_trial_is_named(tmp_path):
    Sweep(tmp_path, CPU).run("a", Squares(), grid(x=[1]))
    (file,) = tmp_path.glob("trials/*.json")
    file.write_text("{")
    with pytest.raises(InputError, match=f"{file.name} is damaged"):
        Sweep(tmp_path, CPU).run("a", Squares(), grid(x=[1]))


def test_a_killed_job_with_workers_resumes_to_the_same_numbers(tmp_path, command):
    words = "experiment", "ngn-toys", "--quick", "--set", "rosenbrock_steps=3000", "--out"
    process = launch.start(*launch.DINOKIT, *words, tmp_path / "a", "--workers", 2)
    launch.wait_until(lambda: any(tmp_path.glob("a/trials/rosenbrock*.json")), process)
    os.kill(process.pid, signal.SIGKILL)
    assert launch.finish(process, timeout=60).status  # The pipes close once the worker has ended.
    assert not (tmp_path / "a" / "results.json").exists()
    first, second = (command(*words, tmp_path / name, "--json").succeeded() for name in "ab")
    assert json.loads(first.out)["tables"] == json.loads(second.out)["tables"]


def test_sensitivity_counts_a_diverged_or_worse_run_as_its_start():
    finals = {0.1: [1.0, 2.0], 1.0: [0.5, 1.5], 10.0: [None, 9.0]}
    trials = [{"lr": lr, "first_f": 4.0, "f": f} for lr, seeds in finals.items() for f in seeds]
    assert (curve := by_rate(trials, "f")) == {0.1: 1.5, 1.0: 1.0, 10.0: 4.0}
    assert sensitivity(curve) == pytest.approx((0.5 + 0 + 3) / 3)
    assert good_rates(curve, 0.6) == "0.1 to 1"


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.floats(-3, 3), st.floats(0.1, 10))
def test_the_exponent_of_a_power_law_is_found(power, factor):
    x = [1, 3, 10, 30]
    assert exponent(x, [factor * k**power for k in x]) == pytest.approx(power, abs=1e-9)
