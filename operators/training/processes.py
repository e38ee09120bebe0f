"""The processes that train one operator together, and the device of each."""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from dinokit.data import DinokitError
from dinokit.data.support.launchers import Launch, launch
from dinokit.operators.devices import choose_device
from dinokit.operators.training.meeting import meeting
from dinokit.optim.ranks import Ranks

logger = logging.getLogger(__name__)

_PATIENCE = timedelta(hours=2)  # The others wait while the first process fits the bases.


_last_rank = 0


def is_follower() -> bool:
    """Return whether this process was another than the first in its latest run."""
    return _last_rank > 0


@dataclass(frozen=True)
class Processes:
    """One process's place in a data-parallel run. Every method is collective."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def can_capture(self) -> bool:
        """Whether a CUDA graph can hold a step, with its messages."""
        is_cuda = self.device.type == "cuda"
        return is_cuda and (self.size == 1 or "cuda:nccl" in dist.get_backend_config())

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one message."""
        if self.size == 1:
            return
        parts = [torch.view_as_real(t) if t.is_complex() else t for t in tensors]
        flat = torch.cat([part.reshape(-1) for part in parts])
        means = Ranks().average_(flat).split([part.numel() for part in parts])
        for part, mean in zip(parts, means, strict=True):
            part.copy_(mean.view_as(part))

    def anyone(self, flag: bool) -> bool:
        """Return whether the flag is set in some process."""
        if self.size == 1:
            return flag
        self.average([share := torch.tensor(float(flag), device=self.device)])
        return bool(share > 0)

    def on_first[T](self, work: Callable[[], T]) -> T:
        """Call `work` in the first process, and give all its result or its known error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except DinokitError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome)
        self.anyone(False)  # A program may exit next, which is safe only after an average of Ranks.
        if isinstance(outcome[0], DinokitError):
            raise outcome[0]
        return outcome[0]


@contextlib.contextmanager
def joining(device_name: str | None, folder: Path | None = None) -> Iterator[Processes]:
    """Join the caller's process group, or the launcher's other processes, or work alone.

    The ranks of `mpiexec` or `srun` work together if they all write to the same `folder`.
    """
    global _last_rank
    device, place = choose_device(device_name), launch()
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if place.size > 1 and not dist.is_initialized():
            _start_group(stack, place, folder, device)
        together = dist.is_available() and dist.is_initialized()
        _last_rank = dist.get_rank() if together else 0
        yield Processes(device, _last_rank, dist.get_world_size() if together else 1)


def _start_group(
    stack: contextlib.ExitStack, place: Launch, folder: Path | None, device: torch.device
) -> None:
    store: dist.Store
    if place.launcher == "torchrun":
        # The store still has the addresses of earlier groups, even from before a restart.
        number = _launcher_store().add(f"dinokit/{place.size}/joins/{place.rank}", 1)
        store = dist.PrefixStore(f"dinokit/{place.size}/{number}", _launcher_store())
    elif folder is None:
        return
    elif file := stack.enter_context(meeting(folder, place.rank, place.size)):
        store = dist.FileStore(str(file), place.size)
        if "OMP_NUM_THREADS" not in os.environ:
            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            torch.set_num_threads(max(1, min(threads, (os.cpu_count() or 1) // place.local_size)))
    else:
        logger.warning(
            "Not all %d ranks of %s came to %s within a minute, so rank %d works alone.",
            *(place.size, place.launcher, folder, place.rank),
        )
        return
    # Torch loads this on demand, and its default arguments would then hold the group for good.
    # The group's threads would run on into Python's exit, where they can abort the process.
    importlib.import_module("torch.distributed.nn.functional")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, timeout=_PATIENCE, world_size=place.size, rank=place.rank, store=store
    )
    stack.callback(dist.destroy_process_group)


@functools.cache
def _launcher_store() -> dist.Store:
    return next(dist.rendezvous("env://", timeout=_PATIENCE))[0]
