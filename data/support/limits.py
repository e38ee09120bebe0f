"""The largest sizes that dinokit takes, so that a slip of the finger is refused at once."""

import contextlib
import os
import resource
from itertools import product
from pathlib import Path
from typing import NamedTuple

from dinokit.data.support.errors import InputError

_CGROUP_LIMITS = {
    Path("/sys/fs/cgroup"): "memory.max",
    Path("/sys/fs/cgroup/memory"): "memory.limit_in_bytes",
}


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


def memory_limit(processes: int = 1) -> float:
    """Return the bytes that each of so many processes can have, of the node or the job's cgroup."""
    shared = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder, (root, name) in product((group, *group.parents), _CGROUP_LIMITS.items()):
                with contextlib.suppress(OSError, ValueError):
                    shared.append(int((root / folder / name).read_text()))
    own = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([min(shared) / processes, *(cap for cap in own if cap != resource.RLIM_INFINITY)])


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse `what`, a plural such as "9000 samples", if its `size` in bytes cannot be held."""
    if size > (limit := memory_limit()):
        raise InputError(
            f"{what} need {size / 1e9:,.1f} GB of memory, and the limit here is "
            f"{limit / 1e9:,.1f} GB. {remedy}"
        )
