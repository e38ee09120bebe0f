"""The largest sizes that dinokit takes, so that a slip of the finger is refused at once."""

import os
import resource
from typing import NamedTuple

from dinokit.data.support.errors import InputError


class _Largest(NamedTuple):
    samples: int = 10**7
    chains: int = 2**14
    steps: int = 10**7
    """Of anything that repeats: draws of a chain, epochs, iterations and time steps."""
    cells: int = 10**8
    size: int = 2**16
    """Of a rank, a layer's width and the like."""


LARGEST = _Largest()
"""For settings, as in `Field(ge=1, le=LARGEST.chains)`."""


def require_at_most(count: int, limit: int, what: str) -> None:
    """Refuse more than `limit` of `what`, a plural such as "time steps"."""
    if count > limit:
        raise InputError(f"{count:,} {what} are too many. The limit is {limit:,}.")


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse `what`, a plural such as "9000 samples", if its `size` in bytes cannot be held."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limit = min(limit, cap)
    if size > limit:
        raise InputError(
            f"{what} need {size / 1e9:,.1f} GB of memory, and the limit here is "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )
