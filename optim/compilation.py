"""Passes fused by torch's compiler, and when that pays."""

import functools
import logging
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import scalars
from .kernel import Arrays, Coefficients, Form, Pass, first_pass, working_dtype
from .scalars import as_tensor

logger = logging.getLogger(__name__)

_LARGE_MODEL = 1 << 24
_EAGER_STEPS_OF_LARGE_MODEL = 8
_EAGER_STEPS_ON_ACCELERATOR = 10_000
# The eager updates of one weight on a CPU that cost about as much as compiling.
_COMPILATION_COST = 1 << 33
# On a CPU, sums go row by row, because a loop of fixed length is much the tightest.
_ROW = 1 << 10
_SMALLEST = 4 * _ROW
_OPTIONS: dict[str, Any] = {
    # An intermediate that is stored, and not recomputed, costs a further pass over memory.
    "realize_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    "size_asserts": False,
}

_broken: set[str] = set()


def worth_compiling(device: torch.device, weights: int, steps_taken: int) -> bool:
    """Return whether a job has shown itself long enough to repay some seconds of compilation.

    No clock is read, so a resumed run switches at the same step, and rounds in the same way.
    """
    if weights >= _LARGE_MODEL:
        return steps_taken >= _EAGER_STEPS_OF_LARGE_MODEL
    if device.type == "cpu":
        return weights * steps_taken >= _COMPILATION_COST
    return steps_taken >= _EAGER_STEPS_ON_ACCELERATOR


def can_compile(device: torch.device) -> bool:
    if device.type in _broken or device.type not in ("cpu", "cuda", "xpu"):
        return False
    return device.type != "cpu" or _has_vectorising_compiler()


def run(function: Pass, form: Form, c: Coefficients, blocks: list[Arrays]) -> list[Tensor]:
    """Return the pass's sums over all blocks. If compilation fails, it runs uncompiled."""
    first, sums = blocks[0].weights, []
    device, dtype = first.device, working_dtype(first.dtype)
    values = torch.stack([as_tensor(value, dtype, device) for value in c.values()])
    variant = _Variant(function, form, tuple(c), blocks[0].dtypes, device, torch.get_num_threads())
    on_host, compiled = scalars.on_host(device), None
    for arrays in blocks:
        if device.type not in _broken and arrays.weights.numel() >= (_SMALLEST if on_host else 2):
            try:
                compiled = compiled or (_for_host if on_host else _for_accelerator)(variant)
                sums.append(compiled(values, *[array for array in arrays if array is not None]))
                continue
            except _compiler_errors() as error:
                _broken.add(device.type)
                logger.warning("The update runs uncompiled, and slower: %s", error)
        sums.append([terms.sum() for terms in function(form, c, arrays)])
    return [torch.stack(parts).sum() for parts in zip(*sums, strict=True)]


class _Variant(NamedTuple):
    """All that a compiled pass takes as fixed."""

    function: Pass
    form: Form
    names: tuple[str, ...]
    dtypes: tuple[torch.dtype | None, ...]
    device: torch.device
    threads: int

    def terms(self, values: Tensor, given: Sequence[Tensor]) -> list[Tensor]:
        c = {name: values[index] for index, name in enumerate(self.names)}
        rest = list(given)
        arrays: Any = [None if dtype is None else rest.pop(0) for dtype in self.dtypes]
        return self.function(self.form, c, Arrays(*arrays))


@functools.cache
def _for_host(variant: _Variant) -> Callable[..., Sequence[Tensor]]:
    """Hand the traced pass straight to Inductor, since Dynamo's checks add a third to a step."""
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    def summed(values: Tensor, *given: Tensor) -> list[Tensor]:
        if variant.function is not first_pass:
            return variant.terms(values, given)
        # One row too few, so that the rest is never empty and one compilation serves all sizes.
        rows = given[0].shape[0] // _ROW - 1
        head = variant.terms(values, [array[: rows * _ROW].view(rows, _ROW) for array in given])
        rest = variant.terms(values, [array[rows * _ROW :] for array in given])
        return [many.sum(1).sum() + few.sum() for many, few in zip(head, rest, strict=True)]

    dtypes = [dtype for dtype in variant.dtypes if dtype is not None]
    values = torch.empty(len(variant.names), dtype=working_dtype(dtypes[0]), device=variant.device)
    examples = [values.new_empty(_LARGE_MODEL >> 4, dtype=dtype) for dtype in dtypes]
    graph = make_fx(summed, tracing_mode="symbolic")(values, *examples)
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    return _inductor.compile(graph, inputs, options=_OPTIONS)


@functools.cache
def _for_accelerator(variant: _Variant) -> Callable[..., Sequence[Tensor]]:
    # Torch allows only a few variants of one code object, so each gets a copy of its own.
    copy = types.FunctionType(_summed.__code__.replace(), _summed.__globals__)
    compiled = torch.compile(copy, dynamic=True, fullgraph=True, options=_OPTIONS)
    return functools.partial(compiled, variant)


def _summed(variant: _Variant, values: Tensor, *given: Tensor) -> list[Tensor]:
    return [terms.sum() for terms in variant.terms(values, given)]


def _compiler_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo import exc

    return exc.TorchDynamoException, exc.FailOnRecompileLimitHit


@functools.cache
def _has_vectorising_compiler() -> bool:
    """Ask up front, because torch would otherwise emit scalar code that is slower than eager."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    try:
        found = bool(pick_vec_isa())
    except RuntimeError, OSError:
        found = False
    if not found:
        logger.warning(
            "The update runs uncompiled, and slower: no C++ compiler that can vectorise was "
            "found. Install one, such as conda-forge's cxx-compiler."
        )
    return found
