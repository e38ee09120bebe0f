"""`dinokit generate` as a job: on real MPI ranks, and killed."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

from dinokit.data import open_dataset
from dinokit.pde import generate
from launch import DINOKIT, ROOT, SUPPORT, dinokit, finish, run, start, wait_until
from toy import Toy

TOY = f"{SUPPORT}/troubled.py:model"
NO_THREAD_SETTING = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"])


def arrays(folder):
    data = open_dataset(folder)
    return [
        a.tobytes() for a in (data.indices, data.parameters[:], data.outputs[:], data.jacobians[:])
    ]


def shards(folder):
    return len(list(folder.glob("shard-*.h5")))


def kill(process):
    """SIGKILL a launcher and all below it. Ranks have process groups of their own."""
    family = [process.pid]
    for pid in family:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                family += map(int, children.read_text().split())
    for pid in reversed(family):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    finish(process)


def test_one_and_three_ranks_give_identical_arrays(tmp_path):
    for ranks in (1, 3):
        words = "generate", "wells", "--samples", 40, "--set", "cells=12"
        done = dinokit(*words, "--out", tmp_path / str(ranks), ranks=ranks).succeeded()
        assert done.out.count("holds 40 samples") == 1
    assert shards(tmp_path / "3") == 3
    assert arrays(tmp_path / "1") == arrays(tmp_path / "3")


def test_a_cold_cache_survives_a_kill_and_a_race_and_columns_follow_the_stored_nodes(tmp_path):
    (tmp_path / "plane.py").write_text("""
from types import SimpleNamespace
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx
from dinokit.pde import Problem, Sensors

def problem():
    space = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 5, 3), ("P", 1))
    m = fem.Function(space)
    m.interpolate(lambda x: x[0] ** 2 + 3 * x[1])
    prior = SimpleNamespace(sample=lambda rng: m.x.array.copy())
    return Problem(lambda u, m, v: (u - m) * v * dx, state_space=space, parameter_space=space,
                   prior=prior, observation=Sensors([(0.4, 1.0)]))
""")
    words = "generate", f"{tmp_path}/plane.py:problem", "--samples", 6, "--out", tmp_path / "data"
    cold = {"XDG_CACHE_HOME": tmp_path / "cache"}
    job = start(*DINOKIT, *words, ranks=2, env=cold)
    wait_until(lambda: any((tmp_path / "cache").glob("*/*/compiling-*/*.c")), job)
    kill(job)
    dinokit(*words, ranks=2, env=cold).succeeded()
    with h5py.File(tmp_path / "data" / "dataset.h5") as header:
        x, y = header["description/parameter_coordinates"][:].T
    rows = 0
    for path in (tmp_path / "data").glob("shard-*.h5"):
        with h5py.File(path) as shard:
            assert np.allclose(shard["parameters"][:], x**2 + 3 * y)
            assert np.allclose(shard["outputs"][:], 3.16)
            rows += len(shard["outputs"])
    assert rows == 6


def test_kills_at_random_moments_and_other_rank_counts_change_nothing(tmp_path):
    out, rng = tmp_path / "killed", np.random.default_rng(0)
    words = "generate", TOY, "--samples", 600, "--out", out
    for ranks in (2, 1, 3):
        before = shards(out)
        slow = {"TOY_SECONDS": 0.02, "TOY_SHARD_SECONDS": 0.03}
        job = start(*DINOKIT, *words, ranks=ranks, env=slow)
        wait_until(lambda before=before: shards(out) > before, job)
        time.sleep(rng.uniform(0, 0.3))
        kill(job)
        assert 0 < len(open_dataset(out).parameters[:]) < 600
    dinokit(*words, ranks=2).succeeded()
    assert sum(len(shard.indices) for shard in open_dataset(out).shards) == 600
    generate(Toy(), tmp_path / "unbroken", samples=600)
    assert arrays(out) == arrays(tmp_path / "unbroken")


@pytest.mark.parametrize(("ranks", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_the_finished_samples(tmp_path, ranks, number):
    (log := tmp_path / "log").touch()
    words = "generate", TOY, "--samples", 9999, "--out", tmp_path / "data"
    job = start(*DINOKIT, *words, ranks=ranks, env={"TOY_SECONDS": 0.02, "TOY_LOG": log})
    wait_until(lambda: len(log.read_text().splitlines()) > 20, job)
    job.send_signal(number)
    finish(job).refused("run the same command again")
    begun = len(log.read_text().splitlines()) - 1  # One solve is for the picture.
    assert begun - ranks <= len(open_dataset(tmp_path / "data")) <= begun


def test_a_slow_rank_gets_fewer_samples_and_no_rank_only_dispatches(tmp_path):
    env = {"TOY_SECONDS_0": 0.3, "TOY_SECONDS_1": 0.005, "TOY_LOG": tmp_path / "log"}
    words = "generate", TOY, "--samples", 200, "--out", tmp_path / "data"
    dinokit(*words, ranks=2, env=env | NO_THREAD_SETTING).succeeded()
    ranks, threads = np.loadtxt(tmp_path / "log", dtype=int).T
    assert 2 <= np.sum(ranks == 0) < 30
    assert set(threads) == {1}


def test_a_rank_on_another_node_is_answered_while_rank_0_is_busy(tmp_path):
    code = """
import sys, time
from pathlib import Path
from dinokit.pde.generation.ranks import Counters, world

counters, answered = Counters(world(), 1), Path(sys.argv[1])
if world().rank == 1:
    assert [counters.add(1) for _ in range(3)] == [[0], [1], [2]]
    answered.touch()
while not answered.exists():
    time.sleep(0.01)
counters.free()
"""
    words = sys.executable, "-c", code, tmp_path / "answered"
    no_shared_memory = {"MPIR_CVAR_NOLOCAL": 1}
    finish(start(*words, ranks=2, env=no_shared_memory), timeout=60).succeeded()


def test_a_users_thread_setting_is_kept(tmp_path):
    env = NO_THREAD_SETTING | {"OMP_NUM_THREADS": 2, "TOY_LOG": tmp_path / "log"}
    dinokit("generate", TOY, "--samples", 2, "--out", tmp_path / "data", env=env).succeeded()
    assert set(np.loadtxt(tmp_path / "log", dtype=int)[:, 1]) == {2}


def test_an_error_on_one_rank_ends_the_job(tmp_path):
    words = "generate", TOY, "--samples", 100_000, "--out", tmp_path
    job = start(*DINOKIT, *words, ranks=2, env={"TOY_RAISING_RANK": 1, "TOY_SECONDS": 0.1})
    ended = finish(job, timeout=60)
    assert ended.status != 0
    assert "a bug in the model" in ended.err


def test_bad_input_on_several_ranks_gives_one_message(tmp_path):
    words = "generate", TOY, "--samples", 2, "--set", "sde=3", "--out", tmp_path / "data"
    dinokit(*words, ranks=2).refused("'side'")


def test_the_slurm_script_fills_one_dataset_from_independent_jobs(tmp_path):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nshift\nexec mpiexec -n 2 "$@"\n')
    srun.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    env = {"PATH": path, "PROBLEM": TOY, "SAMPLES": 15, "OUT": tmp_path / "data"}
    script = ROOT / "examples" / "generate.slurm"
    jobs = [start("bash", script, env=env | {"SLURM_ARRAY_TASK_ID": n}) for n in range(2)]
    for job in jobs:
        finish(job).succeeded()
    generate(Toy(), tmp_path / "alone", samples=30)
    assert arrays(tmp_path / "data") == arrays(tmp_path / "alone")


def test_generation_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from dinokit.cli.main import main; main()"
    words = "generate", "line", "--samples", 2, "--set", "cells=4", "--out", tmp_path
    run(sys.executable, "-c", code, *words).succeeded()
    assert len(open_dataset(tmp_path)) == 2
