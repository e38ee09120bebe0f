"""What the optimizers need to know of other processes: averages over them, and sharded tensors."""

import math
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .engine.scalars import Scalar, as_tensor, on_host

Distributed = Any
"""True for all processes, False for this one alone, or a `torch.distributed.ProcessGroup`."""

# A gloo thread that is the last owner of a message needs the GIL to free it. If Python has begun to
# exit by then, the process aborts. So the latest message has an owner here, until the next is done.
_latest_message: deque[Any] = deque(maxlen=1)


class Ranks:
    """The processes that train one model together. Its averages are collective."""

    def __init__(self, distributed: Distributed = True) -> None:
        self._alone = distributed is False
        self._group = None if isinstance(distributed, bool) else distributed

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def size(self) -> int:
        if self._alone or not (dist.is_available() and dist.is_initialized()):
            return 1
        return dist.get_world_size(self._group)

    @property
    def rank(self) -> int:
        return 0 if self.size == 1 else dist.get_rank(self._group)

    def average_(self, tensor: Tensor) -> Tensor:
        """Average in place, by way of another device if the backend does not serve this one."""
        if self.size == 1:
            return tensor
        served = [
            pair.partition(":")[0] for pair in dist.get_backend_config(self._group).split(",")
        ]
        if tensor.device.type not in served:
            return tensor.copy_(self.average_(tensor.to(served[0])))
        if tensor.is_cpu:
            message = dist.all_reduce(tensor, group=self._group, async_op=True)
            message.wait()
            _latest_message.append(message)
        else:
            dist.all_reduce(tensor, group=self._group)
        return tensor.div_(self.size)

    def average(self, values: Sequence[Scalar], device: torch.device) -> Sequence[Scalar]:
        if self.size == 1:
            return values
        joined = torch.stack([as_tensor(value, torch.float64, device) for value in values])
        self.average_(joined)
        return joined.tolist() if on_host(device) else joined.unbind()

    def average_floats(self, values: Sequence[float]) -> Sequence[float]:
        """Average numbers that are on the host."""
        if self.size == 1:
            return values
        return self.average_(torch.tensor(values, dtype=torch.float64)).tolist()


def is_sharded(tensor: Tensor) -> bool:
    """Return whether this is a DTensor, without paying for that module's import."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any, like: Any) -> Tensor:
    """Return this process's part of a DTensor, split in the way that `like` is."""
    if tensor.placements != like.placements:
        tensor = tensor.redistribute(placements=like.placements)
    return tensor.to_local()


def whole_from_part(part: Tensor, like: Any) -> Tensor:
    """Return the DTensor, split like `like`, that has `part` as its memory on this process."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def whole(tensor: Any) -> Tensor:
    """Return all of a tensor, gathered from the processes if it is a DTensor."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_count(tensor: Any) -> int:
    """Return the number of distinct parts of a DTensor."""
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def refuse_sharded(
    params: Iterable[Tensor],
    optimizer: str,
    cause: str = "FSDP frees the gathered weights during the backward pass and has no second "
    "derivative",
) -> None:
    if any(is_sharded(p) or getattr(p, "_fsdp_flattened", False) for p in params):
        raise ValueError(
            f"{optimizer} cannot train sharded parameters: {cause}. Use DDP, or an optimizer "
            "that treats each weight alone and needs no curvature, such as NGNMD."
        )
