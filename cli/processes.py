"""This process's part in a parallel job: whether it speaks, and how many threads it starts."""

import os
import sys


def is_first_process() -> bool:
    """Whether this is the one process of an `mpiexec` or `torchrun` job that prints."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.environ.get("RANK", "0") == "0"
    training = sys.modules.get("dinokit.operators.training.processes")
    if training is not None and training.is_follower():
        return False
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is None or not mpi.Is_initialized() or mpi.COMM_WORLD.rank == 0


def default_to_one_thread() -> None:
    """Keep libraries that are not loaded yet from starting thread pools, unless the user chose."""
    if not any(name.endswith("_NUM_THREADS") for name in os.environ):
        os.environ["OMP_NUM_THREADS"] = "1"
