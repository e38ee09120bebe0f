"""What the ranks of a generation job need from each other."""

import functools
import inspect
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from dinokit.data import DinokitError, InputError
from dinokit.data.support.launchers import launch

logger = logging.getLogger(__name__)

_KEEP_SIGNALS = "-no_signal_handler"  # PETSc would take a closed pipe for a crash.
_REMEDY = (
    "Start the job with this environment's own mpiexec, or with `srun --mpi=pmi2`. To use the "
    "site's MPI instead, see the manual's page on clusters."
)


def world() -> Any:
    """Start MPI and return its world, unless the job was launched by another MPI."""
    prepare_mpi()
    from mpi4py import MPI

    comm, started = MPI.COMM_WORLD, launch()
    if comm.size == 1 < started.size and started.launcher != "torchrun":
        raise InputError(
            f"{started.size} processes were started by {started.launcher}, but each sees itself as "
            f"rank 0 of 1: that launcher does not belong to {MPI.get_vendor()[0]}. {_REMEDY}"
        )
    return comm


def prepare_mpi() -> None:
    """Before MPI starts, deal with all that would end in `MPI_Abort` without a message of ours."""
    if _KEEP_SIGNALS not in (options := os.environ.get("PETSC_OPTIONS", "")):
        os.environ["PETSC_OPTIONS"] = f"{options} {_KEEP_SIGNALS}"
    if "mpi4py.MPI" in sys.modules:
        return
    started = launch()
    is_pmix = any(name in os.environ for name in ("PMIX_RANK", "PMIX_NAMESPACE"))
    is_known = started.launcher is not None or "SLURM_STEP_NUM_TASKS" in os.environ
    if started.launcher == "mpiexec":  # What is left is from an srun around it.
        _forget_variables("PMIX_")
    elif (is_known and started.size == 1) or started.launcher == "torchrun":
        _forget_variables("PMIX_", "PMI_")
    elif is_pmix:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=True)
        from mpi4py import MPI

        build = MPI.Get_library_version()
        if build.startswith("MPICH Version") and "pmix" not in build.lower():
            raise InputError(
                "This job's launcher speaks PMIx, as Open MPI's and `srun --mpi=pmix` do, and this "
                f"environment's MPICH does not. {_REMEDY}"
            )
        MPI.Init_thread()


def _forget_variables(*prefixes: str) -> None:
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        del os.environ[name]


def on_leaders[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Let a function of a `model` with `ranks_per_sample` run on the first rank of each group.

    Its `comm` is then that of these ranks. The others help with the solves, and get the result.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def led(*arguments: P.args, **keywords: P.kwargs) -> T:
        given = signature.bind(*arguments, **keywords)
        group = getattr(given.arguments["model"], "rank_group", None)
        if group is None or group.is_led:
            return function(*arguments, **keywords)
        if given.arguments.get("comm") not in (None, world()):
            raise InputError("A problem with `ranks_per_sample` takes all ranks. Give no `comm`.")
        if "comm" in signature.parameters:
            given.arguments["comm"] = group.leaders
        return group.lead(lambda: function(*given.args, **given.kwargs))

    return led


def wait_for_all(comm: Any, meanwhile: Callable[[], None] = lambda: None) -> None:
    """Wait for all ranks without keeping a core busy. Collective."""
    request, pause = comm.Ibarrier(), 1e-4
    while not request.Test():
        meanwhile()
        time.sleep(pause := min(2 * pause, 0.02))


def together[T](
    comm: Any,
    work: Callable[[], T],
    *,
    meanwhile: Callable[[], None] = lambda: None,
    patience: float = 30.0,
) -> T:
    """Call `work` on every rank. If it raises on one, raise on all. Collective.

    A rank that has raised waits `patience` seconds for the others, and then aborts the job.
    """
    if comm.size == 1:
        return work()
    error: Exception | None = None
    try:
        result = work()
    except Exception as caught:
        error = caught
    deadline = time.monotonic() + patience

    def wait() -> None:
        meanwhile()
        if error is not None and time.monotonic() > deadline:
            trace = None if isinstance(error, DinokitError) else error
            logger.error("Rank %d failed: %s", comm.rank, error, exc_info=trace)
            comm.Abort(1)

    wait_for_all(comm, wait)
    shared = error
    if error is not None and not isinstance(error, DinokitError):
        shared = DinokitError(f"Rank {comm.rank} failed with {type(error).__name__}: {error}")
    errors = [found for found in comm.allgather(shared) if found is not None]
    if errors:
        raise error or errors[0]
    return result


def on_first_rank[T](comm: Any, work: Callable[[], T]) -> T:
    """Call `work` on rank 0, and give every rank its result or its error. Collective."""
    result = together(comm, lambda: work() if comm.rank == 0 else None)
    shared = comm.bcast(result) if comm.size > 1 else result  # Even alone, it would be copied.
    return cast("T", shared)


class Counters:
    """Integers on rank 0 that any rank adds to atomically, also while rank 0 is solving.

    Creating and freeing them is collective.
    """

    def __init__(self, comm: Any, count: int) -> None:
        from mpi4py import MPI

        self._count = count
        self._window = MPI.Win.Allocate(8 * count * (comm.rank == 0), 8, comm=comm)
        self._window.Lock_all()
        if comm.rank == 0:
            self._window.Put(np.zeros(count, dtype=np.int64), 0)
            self._window.Flush(0)
        node = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self._freed, self._server = threading.Event(), None
        if comm.rank == 0 and node.size < comm.size and MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._server = threading.Thread(target=self._serve, args=[comm], daemon=True)
            self._server.start()
        node.Free()
        comm.Barrier()

    def _serve(self, comm: Any) -> None:
        """Without shared memory, MPI may answer other ranks only while rank 0 is in an MPI call."""
        while not self._freed.wait(0.002):
            comm.Iprobe()

    def add(self, *amounts: int) -> list[int]:
        """Add one amount to each counter, and return the values from before."""
        given, before = np.array(amounts, dtype=np.int64), np.empty(self._count, dtype=np.int64)
        self._window.Get_accumulate(given, before, 0)
        self._window.Flush(0)
        return before.tolist()

    def free(self) -> None:
        """Release the counters. Collective."""
        self._freed.set()
        if self._server is not None:
            self._server.join()
        self._window.Unlock_all()
        self._window.Free()
