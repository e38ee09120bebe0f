"""The processes that train one operator together, and the device of each."""

import contextlib
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from dinokit.data import DinokitError
from dinokit.operators.devices import choose_device
from dinokit.optim.ranks import Ranks

T = TypeVar("T")
_PATIENCE = timedelta(hours=2)  # The others wait while the first process fits the bases.


@dataclass(frozen=True)
class Processes:
    """One process's place in a data-parallel run. Every method is collective."""

    device: torch.device
    rank: int = 0
    size: int = 1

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

    def on_first(self, work: Callable[[], T]) -> T:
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
def joining(device_name: str | None) -> Iterator[Processes]:
    """Join the caller's process group, or the one that `torchrun` describes, or work alone."""
    device = choose_device(device_name)
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        launched = "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1
        if launched and not dist.is_initialized():
            _start_group("nccl" if device.type == "cuda" else "gloo")
            stack.callback(dist.destroy_process_group)
        together = dist.is_available() and dist.is_initialized()
        yield (
            Processes(device, dist.get_rank(), dist.get_world_size())
            if together
            else Processes(device)
        )


def _start_group(backend: str) -> None:
    # Torch loads this on demand, and its default arguments would then hold the group for good.
    # The group's threads would run on into Python's exit, where they can abort the process.
    importlib.import_module("torch.distributed.nn.functional")
    store, rank, size = _launcher_store()
    # The store still has the addresses of earlier groups, even from before a restart.
    number = store.add(f"dinokit/{size}/joins/{rank}", 1)
    fresh = dist.PrefixStore(f"dinokit/{size}/{number}", store)
    dist.init_process_group(backend, timeout=_PATIENCE, world_size=size, rank=rank, store=fresh)


@functools.cache
def _launcher_store() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://", timeout=_PATIENCE))
