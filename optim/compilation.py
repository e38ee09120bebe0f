"""When and how kernels are compiled."""

import functools
import logging
import types
from collections.abc import Hashable
from typing import Any

import torch

logger = logging.getLogger(__name__)

_LARGE_MODEL = 1 << 24
_EAGER_STEPS_OF_LARGE_MODEL = 8
_EAGER_WEIGHT_UPDATES = 4_000_000_000

_broken: set[str] = set()


def worth_compiling(weights: int, steps_taken: int) -> bool:
    """Return whether a job has shown itself long enough to repay some seconds of compilation.

    A smaller model compiles once its eager updates have cost about as much as the compiler will.
    No clock is read, so a resumed run switches at the same step, and rounds in the same way.
    """
    if weights >= _LARGE_MODEL:
        return steps_taken >= _EAGER_STEPS_OF_LARGE_MODEL
    return weights >= 1 << 16 and weights * steps_taken >= _EAGER_WEIGHT_UPDATES


def can_compile(device: torch.device) -> bool:
    if device.type in _broken or device.type not in ("cpu", "cuda", "xpu"):
        return False
    return device.type != "cpu" or _has_vectorising_compiler()


class CompiledKernel:
    """One variant of a function, compiled for all sizes at its first call."""

    def __init__(self, function: Any, device: torch.device) -> None:
        # torch allows only a few variants of one code object, so each gets a copy of its own.
        copy = types.FunctionType(function.__code__.replace(), function.__globals__)
        self._function = torch.compile(copy, dynamic=True, fullgraph=True, options=_OPTIONS)
        self._device = device

    @staticmethod
    @functools.cache
    def of(function: Any, variant: Hashable, device: torch.device) -> "CompiledKernel":
        return CompiledKernel(function, device)

    def __call__(self, *arguments: Any) -> Any:
        """Return the result, or None if compilation fails, which is before anything is written."""
        try:
            return self._function(*arguments)
        except _compiler_errors() as error:
            _broken.add(self._device.type)
            logger.warning("The update runs uncompiled, and slower: compilation failed: %s", error)
            return None


_OPTIONS: dict[str, Any] = {
    # An intermediate that is stored, and not recomputed, costs a further pass over memory.
    "realize_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    "size_asserts": False,
}


def _compiler_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


@functools.cache
def _has_vectorising_compiler() -> bool:
    """Ask up front, because torch would otherwise emit scalar code that is slower than eager."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    try:
        found = bool(pick_vec_isa())
    except (RuntimeError, OSError):
        found = False
    if not found:
        logger.warning(
            "The update runs uncompiled, and slower: no C++ compiler that can vectorise was "
            "found. Install one, such as conda-forge's cxx-compiler."
        )
    return found
