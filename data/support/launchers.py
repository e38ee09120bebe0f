"""What a launcher of parallel jobs, such as `mpiexec` or `srun`, has told this process."""

import contextlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple


class Launch(NamedTuple):
    """This process's place among all that were started together, and among those of its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launcher: str | None = None
    """None for a process that was started alone."""


# Each has a variable that marks it, and one for each number of `Launch`. A launcher comes before
# those that may have started it.
_LAUNCHERS = {
    "torchrun": "TORCHELASTIC_RUN_ID RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
    "Open MPI": "OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE "
    "OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    "MVAPICH": "MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE "
    "MV2_COMM_WORLD_LOCAL_RANK MV2_COMM_WORLD_LOCAL_SIZE",
    "mpiexec": "MPI_LOCALNRANKS PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "srun": "SLURM_STEP_NUM_TASKS SLURM_PROCID SLURM_STEP_NUM_TASKS SLURM_LOCALID "
    "SLURM_STEP_TASKS_PER_NODE",
    "a PMI launcher": "PMI_SIZE PMI_RANK PMI_SIZE PMI_LOCAL_RANK PMI_LOCAL_SIZE",
}
_IS_ALONE = ContextVar("is_alone", default=False)


@contextlib.contextmanager
def working_alone() -> Iterator[None]:
    """Let this block run as if no launcher had started it, while the other ranks wait."""
    with _IS_ALONE.set(True):
        yield


def launch() -> Launch:
    """Read this process's place from the environment, without starting MPI.

    A command that is typed into an interactive `srun` shell runs alone, however many tasks the
    shell was given.
    """
    if _IS_ALONE.get():
        return Launch()
    for launcher, names in _LAUNCHERS.items():
        mark, *numbers = names.split()
        if mark in os.environ:
            if launcher == "srun" and _is_typed_into_srun_shell():
                break
            rank, size, local_rank, local_size = (_first_number(name) for name in numbers)
            return Launch(rank, max(size, 1), local_rank, max(local_size, 1), launcher)
    return Launch()


def _first_number(name: str) -> int:
    """Slurm lists the tasks of all nodes, as in "64(x3),32"."""
    found = re.match(r"\d+", os.environ.get(name, ""))
    return int(found[0]) if found else 0


def _is_typed_into_srun_shell() -> bool:
    """Whether srun's task is another process with a terminal. A nested srun's task has none."""
    if (task := os.environ.get("SLURM_TASK_PID", "none")) == str(os.getpid()):
        return False
    try:
        return Path("/proc", task, "fd/0").readlink().is_relative_to("/dev/pts")
    except OSError:
        return "SLURM_PTY_PORT" in os.environ
