"""Passes on an accelerator, fused by `torch.compile`."""

import functools
import logging
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..kernel import Arrays, Coefficients, Form, Pass, working_dtype
from ..scalars import as_tensor

logger = logging.getLogger(__name__)

_LARGE_MODEL = 1 << 24
_EAGER_STEPS_OF_LARGE_MODEL = 8
_EAGER_STEPS_OF_SMALL_MODEL = 10_000
# An intermediate that is stored, and not recomputed, costs a further pass over memory.
_OPTIONS: dict[str, Any] = {"realize_reads_threshold": 1000, "realize_opcount_threshold": 1000}

_DEVICES = ("cuda", "xpu")
_broken: set[str] = set()


def worth_compiling(weights: int, steps_taken: int) -> bool:
    """Return whether a job has shown itself long enough to repay some seconds of compilation."""
    large = weights >= _LARGE_MODEL
    return steps_taken >= (_EAGER_STEPS_OF_LARGE_MODEL if large else _EAGER_STEPS_OF_SMALL_MODEL)


def can_compile(device: torch.device) -> bool:
    return device.type in _DEVICES and device.type not in _broken


def run(function: Pass, form: Form, c: Coefficients, blocks: list[Arrays]) -> list[Tensor]:
    """Return the pass's sums over all blocks. If compilation fails, it runs uncompiled."""
    device, dtype = blocks[0].weights.device, working_dtype(blocks[0].weights.dtype)
    names, sums = tuple(c), []
    values = torch.stack([as_tensor(value, dtype, device) for value in c.values()])
    for arrays in blocks:
        # Torch would compile again for each of the lengths 0 and 1.
        if can_compile(device) and arrays.weights.numel() > 1:
            compiled = _variant((function, form, names, arrays.dtypes, device))
            try:
                sums.append(compiled(function, form, names, values, arrays))
                continue
            except _compiler_errors() as error:
                _broken.add(device.type)
                logger.warning("The update runs uncompiled, and slower: %s", error)
        sums.append(_summed(function, form, names, values, arrays))
    return [torch.stack(parts).sum() for parts in zip(*sums, strict=True)]


def _summed(
    function: Pass, form: Form, names: tuple[str, ...], values: Tensor, arrays: Arrays
) -> list[Tensor]:
    c = {name: values[index] for index, name in enumerate(names)}
    return [terms.sum() for terms in function(form, c, arrays)]


@functools.cache
def _variant(_: Hashable) -> Callable[..., list[Tensor]]:
    """Torch allows only a few variants of one code object, so each gets a copy of its own."""
    copy = types.FunctionType(_summed.__code__.replace(), _summed.__globals__)
    return torch.compile(copy, dynamic=True, fullgraph=True, options=_OPTIONS)


def _compiler_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit
