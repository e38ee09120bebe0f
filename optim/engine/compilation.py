"""Passes fused into one loop, and when that pays.

On a CPU the C++ compiler builds `c_code`'s loop. On an accelerator `torch.compile` does the work.
If either fails, the pass runs uncompiled.
"""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import c_code, scalars
from .kernel import Arrays, Coefficients, KernelOptions, Pass, second_pass, working_dtype
from .scalars import Scalar, as_tensor

logger = logging.getLogger(__name__)

_LARGE_MODEL = 1 << 24
_EAGER_STEPS_OF_LARGE_MODEL = 8
_EAGER_STEPS_ON_ACCELERATOR = 10_000
# The eager updates of one weight on a CPU that cost about as much as compiling.
_COMPILATION_COST = 1 << 25
_FLAGS = (
    *("-O2", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC"),
    "-fopenmp" if sys.platform == "linux" else "-fopenmp-simd",
)
_TORCH_OPTIONS: dict[str, Any] = {
    # An intermediate that is stored, and not recomputed, costs a further pass over memory.
    "realize_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    "size_asserts": False,
}

_broken: set[str] = set()


def worth_compiling(device: torch.device, weights: int, steps_taken: int) -> bool:
    """Return whether a job has shown itself long enough to repay the compilation.

    No clock is read, so a resumed run switches at the same step, and rounds in the same way.
    """
    if device.type == "cpu":
        return weights * steps_taken >= _COMPILATION_COST
    large = weights >= _LARGE_MODEL
    return steps_taken >= (_EAGER_STEPS_OF_LARGE_MODEL if large else _EAGER_STEPS_ON_ACCELERATOR)


def can_compile(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda", "xpu") and device.type not in _broken


def run(
    function: Pass, options: KernelOptions, c: Coefficients, blocks: list[Arrays]
) -> list[Scalar] | None:
    """Return the pass's sums over all blocks, or None, with nothing done, if it cannot compile."""
    device = blocks[0].weights.device
    variant = _Variant(function, options, tuple(c), blocks[0].dtypes)
    if not scalars.on_host(device):
        return _run_on_accelerator(variant, c, blocks)
    try:
        compiled, count = _for_host(variant)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or error
        _give_up(device, f"{cause}\nInstall a C++ compiler, such as conda-forge's cxx-compiler.")
        return None
    table = []
    for arrays in blocks:
        table.append(arrays.weights.numel())
        table += [array.data_ptr() for array in arrays if array is not None]
    totals = (ctypes.c_double * c_code.MOST_SUMS)()
    compiled(
        len(blocks),
        (ctypes.c_longlong * len(table))(*table),
        (ctypes.c_double * len(c))(*c.values()),
        totals,
        torch.get_num_threads(),
    )
    if function is second_pass:
        torch.autograd.graph.increment_version([arrays.weights for arrays in blocks])
    return totals[:count]


class _Variant(NamedTuple):
    """All that a compiled pass takes as fixed."""

    function: Pass
    options: KernelOptions
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype | None, ...]


def _give_up(device: torch.device, cause: object) -> None:
    _broken.add(device.type)
    logger.warning("The update runs uncompiled, and slower: %s", cause)


@functools.cache
def _for_host(variant: _Variant) -> tuple[Callable[..., None], int]:
    # The second pass goes backwards, since what the first read last may still be in the cache.
    code, count = c_code.source(*variant, backwards=variant.function is second_pass)
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = str(Path(folder, "pass.so"))
        command = [*compiler, *_FLAGS, "-o", library, "-x", "c++", "-"]
        subprocess.run(command, input=code, text=True, capture_output=True, check=True)
        return ctypes.CDLL(library).run, count


def _run_on_accelerator(variant: _Variant, c: Coefficients, blocks: list[Arrays]) -> list[Scalar]:
    first, sums = blocks[0].weights, []
    device, dtype = first.device, working_dtype(first.dtype)
    values = torch.stack([as_tensor(value, dtype, device) for value in c.values()])
    for arrays in blocks:
        given = [array for array in arrays if array is not None]
        if device.type not in _broken and arrays.weights.numel() >= 2:
            try:
                sums.append(_for_accelerator(variant, device)(values, *given))
                continue
            except Exception as error:  # The compiler's errors have no public base class.
                _give_up(device, error)
        sums.append(_summed(variant, values, *given))
    return [torch.stack(parts).sum() for parts in zip(*sums, strict=True)]


@functools.cache
def _for_accelerator(variant: _Variant, device: torch.device) -> Callable[..., Sequence[Tensor]]:
    # Torch allows only a few variants of one code object, so each gets a copy of its own.
    copy = types.FunctionType(_summed.__code__.replace(), _summed.__globals__)
    compiled = torch.compile(copy, dynamic=True, fullgraph=True, options=_TORCH_OPTIONS)
    return functools.partial(compiled, variant)


def _summed(variant: _Variant, values: Tensor, *given: Tensor) -> list[Tensor]:
    c = {name: values[index] for index, name in enumerate(variant.names)}
    rest = list(given)
    arrays: Any = [None if dtype is None else rest.pop(0) for dtype in variant.dtypes]
    return [terms.sum() for terms in variant.function(variant.options, c, Arrays(*arrays))]
