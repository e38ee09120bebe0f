"""Whether the user has chosen a number of threads."""

import contextlib
import os
from collections.abc import Iterator

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@contextlib.contextmanager
def one_thread_by_default() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread, unless the environment sets a number."""
    from threadpoolctl import threadpool_limits

    chosen = any(name in os.environ for name in THREAD_VARIABLES)
    with contextlib.nullcontext() if chosen else threadpool_limits(1):
        yield
