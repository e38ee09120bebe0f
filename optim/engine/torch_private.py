"""Every use of torch's private parts. Each has a public fallback, or fails before any step."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _private(path: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    found: Any = torch
    for name in path.split("."):
        found = getattr(found, name, None)
    return fallback if found is None else found


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _split(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


join = _private("_utils._flatten_dense_tensors", _join)
split = _private("_utils._unflatten_dense_tensors", _split)
copy_each = _private("_foreach_copy_", _copy_each)
# The public one imports the compiler at once, which takes seconds.
_disable = _private("_disable_dynamo", torch.compiler.disable)


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` out of a function, without loading it for a program that has not.

    A method of torch's `Optimizer` is taken from within its own guard, which would load it.
    """
    plain = getattr(function, "__wrapped__", function)
    guarded = function if plain is not function else _disable(function)

    @functools.wraps(plain)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return (guarded if "torch._dynamo" in sys.modules else plain)(*arguments, **keywords)

    return call


def may_have_hooks(tensor: Tensor) -> bool:
    """Return False only if it is known that no hook watches this tensor's gradient."""
    return bool(getattr(tensor, "_backward_hooks", True))


def version(tensor: Tensor) -> int:
    """Return a count that rises whenever the tensor is changed in place."""
    return tensor._version


def require_versions() -> None:
    """Raise unless `version` works, by which an optimizer tells whose gradients it has."""
    try:
        with torch.inference_mode(False):
            before = version(tensor := torch.zeros((), device="cpu"))
            works = version(tensor.add_(1)) > before
    except AttributeError, TypeError:
        works = False
    if not works:
        raise RuntimeError(
            f"torch {torch.__version__} does not count a tensor's changes in `_version`, which "
            "dinokit's optimizers need. Upgrade dinokit, or install an earlier torch."
        )
