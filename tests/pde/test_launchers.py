"""Starting under other people's launchers, and on file systems that fail in passing."""

import errno
import os
import pty
import subprocess

import h5py
import pytest

from dinokit.data import DatasetError
from dinokit.data.support.launchers import Launch, launch
from dinokit.pde import generate
from launch import DINOKIT, SUPPORT, dinokit, start
from toy import Toy

TOY = f"{SUPPORT}/troubled.py:model"
PMIX = {"PMIX_NAMESPACE": "job", "PMIX_RANK": 0}
SRUN = {"SLURM_STEP_NUM_TASKS": 6, "SLURM_PROCID": 5, "SLURM_LOCALID": 1}
SRUN["SLURM_STEP_TASKS_PER_NODE"] = "2(x3)"
HYDRA = {"PMI_RANK": 1, "PMI_SIZE": 4, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 2}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"SLURM_NTASKS": 64, "SLURM_PROCID": 0}, Launch()),
        (SRUN | {"PMI_RANK": 5, "PMI_SIZE": 6}, Launch(5, 6, 1, 2, "srun")),
        (SRUN | HYDRA, Launch(1, 4, 1, 2, "mpiexec")),
        (SRUN | {"SLURM_PTY_PORT": 1, "PMI_SIZE": 6}, Launch()),
        (SRUN | HYDRA | {"SLURM_PTY_PORT": 1}, Launch(1, 4, 1, 2, "mpiexec")),
    ],
)
def test_a_process_knows_its_place(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert launch() == expected


def test_an_srun_shell_is_told_from_a_script_that_it_starts_with_srun(monkeypatch):
    ends = pty.openpty()
    for stdin, size in ((ends[1], 1), (subprocess.DEVNULL, 6)):
        with subprocess.Popen(["sleep", "60"], stdin=stdin) as task:
            for name, value in (SRUN | {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": task.pid}).items():
                monkeypatch.setenv(name, str(value))
            found = launch().size
            task.kill()
        assert found == size
    for end in ends:
        os.close(end)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"OMPI_COMM_WORLD_SIZE": 4}, "rank 0 of 1"), (SRUN | PMIX, "speaks PMIx")],
)
def test_another_mpis_launcher_is_refused_before_any_file_appears(tmp_path, variables, cause):
    words = "generate", TOY, "--samples", 2, "--out", tmp_path / "data"
    dinokit(*words, env=variables).refused(cause, "mpiexec", "--mpi=pmi2")
    assert not list(tmp_path.iterdir())


def test_a_command_runs_in_an_srun_shell_and_ends_quietly_on_a_closed_pipe():
    shell = SRUN | PMIX | {"SLURM_PTY_PORT": 1, "PMI_FD": 99}
    with start(*DINOKIT, "check", "line", "--set", "cells=4", env=shell) as job:
        job.stdout.close()
        assert job.stderr.read() == ""


@pytest.mark.parametrize("failures", [1, 99])
def test_a_passing_error_of_the_file_system_is_no_damage(tmp_path, monkeypatch, failures):
    generate(Toy(), tmp_path, samples=3)
    before, read, left = set(tmp_path.iterdir()), h5py.Dataset.read_direct, [None] * failures

    def read_direct(array, *arguments):
        if left and "shard" in array.file.filename:
            left.pop()
            raise OSError(errno.EIO, "Can't synchronously read data")
        read(array, *arguments)

    monkeypatch.setattr(h5py.Dataset, "read_direct", read_direct)
    if failures > 1:
        with pytest.raises(DatasetError, match=r"input/output error.*try again"):
            generate(Toy(), tmp_path, samples=3)
    else:
        assert len(generate(Toy(), tmp_path, samples=3)) == 3
    assert set(tmp_path.iterdir()) == before
