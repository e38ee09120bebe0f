"""Samples that several ranks share, and jobs on several hosts."""

import sys

import numpy as np
import pytest

from dinokit.data import InputError, open_dataset
from dinokit.pde import generate, load_problem
from launch import DINOKIT, SUPPORT, finish, run, start, wait_until
from toy import Toy

TOY = f"{SUPPORT}/troubled.py:model"
TWO_HOSTS = SUPPORT / "two_hosts.sh"
SLEEP_WHILE_WAITING = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": 1}


def test_two_ranks_give_what_one_gives(tmp_path):
    words = sys.executable, "-m", "mpi4py", SUPPORT / "shared_problems.py", tmp_path
    done = run(*words, ranks=2, env=SLEEP_WHILE_WAITING)
    done.succeeded()
    assert done.out.count("same") == 6
    assert done.out.count("singular") == 2


def test_a_group_on_two_hosts_extends_the_dataset_of_one_rank(tmp_path):
    problem = load_problem("line", cells=6)
    whole = generate(problem, tmp_path / "whole", samples=3, jacobian_dtype="float64")
    generate(problem, tmp_path / "data", samples=1, jacobian_dtype="float64")
    settings = "--set", "cells=6", "--set", "jacobian_dtype=float64", "--set", "ranks_per_sample=2"
    words = "generate", "line", "--samples", 3, *settings, "--out", tmp_path / "data"
    done = run(TWO_HOSTS, *DINOKIT, *words, env=SLEEP_WHILE_WAITING).succeeded()
    data = open_dataset(tmp_path / "data")
    assert int(done.out.split()[-1]) > 100_000
    for name in ("parameters", "outputs", "jacobians"):
        assert getattr(data, name)[:] == pytest.approx(getattr(whole, name)[:], abs=1e-9)


def test_a_job_goes_on_after_a_host_is_lost(tmp_path):
    out, log = tmp_path / "data", tmp_path / "log"
    words = TWO_HOSTS, *DINOKIT, "generate", TOY, "--samples", 2000, "--out", out
    slow = {"TOY_SECONDS": 0.05, "TOY_SHARD_SECONDS": 0.1, "TOY_LOG": log}
    job = start(*words, env=slow | {"LOSE_HOST": tmp_path / "lose"})
    wait_until(lambda: len(list(out.glob("shard-*.h5"))) > 5, job)
    (tmp_path / "lose").touch()
    assert finish(job, timeout=60).status != 0
    assert {line.split()[0] for line in log.read_text().splitlines()} == {"0", "1"}
    assert 0 < len(open_dataset(out)) < 2000
    run(*words).succeeded()
    unbroken = generate(Toy(), tmp_path / "unbroken", samples=2000)
    assert np.array_equal(open_dataset(out).jacobians[:], unbroken.jacobians[:])


def test_groups_that_cannot_be_formed_are_refused():
    with pytest.raises(InputError, match="mpiexec -n 2"):
        load_problem("line", ranks_per_sample=2)
    with pytest.raises(InputError, match="argument `comm`"):
        load_problem(TOY, ranks_per_sample=2)
