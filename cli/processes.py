"""Which process of a parallel job speaks."""

import os
import sys


def is_first_process() -> bool:
    """Whether this is the one process of an `mpiexec` or `torchrun` job that prints."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return os.environ.get("RANK", "0") == "0"
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is None or not mpi.Is_initialized() or mpi.COMM_WORLD.rank == 0
