"""The elementwise arithmetic that all diagonal optimizers share.

    m <- keep m + take g                      or m = g, without a gradient average
    A <- old A + new sample                   the sample is g^2, or comes from a curvature probe
    D  = eps + (A, sqrt A or |A|)             or D = 1, without a preconditioner
    u <- momentum u + size m / D + decay x    the first term only with momentum
    x <- x + u

A is kept with its bias already corrected.

A step makes two passes. `summands` changes nothing and gives the sums that the step size needs.
`move` then writes weights and state. The same functions run eagerly and are compiled.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .scalars import Scalar
from .step_sizes import ngn_factor

Average = Literal["absolute", "squared", "signed"]
Coefficients = dict[str, Scalar]


class Form(NamedTuple):
    """The choices that fix a kernel's code, as opposed to its coefficients."""

    average: Average | None = None
    """What the preconditioner averages of its samples."""
    curvature: bool = False
    """Whether the samples are Hessian diagonals, and not gradients."""
    step_size: Literal["constant", "global", "coordinate"] = "global"
    inner: Literal["weights", "displacement"] | None = None
    """What else the step size needs the inner product of m with."""


class Arrays(NamedTuple):
    """Real tensors of one shape: some weights and all that belongs to them."""

    weights: Tensor
    gradient: Tensor
    diagonal: Tensor | None = None
    mean: Tensor | None = None
    scale: Tensor | None = None
    displacement: Tensor | None = None

    @property
    def dtypes(self) -> tuple[torch.dtype | None, ...]:
        return tuple(None if array is None else array.dtype for array in self)


Pass = Callable[[Form, Coefficients, Arrays], list[Tensor]]
"""Elementwise work that may write to the arrays, and returns terms to be summed."""


class Direction(NamedTuple):
    """The new m and A, and m / D."""

    mean: Tensor
    scale: Tensor | None
    preconditioned: Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the real type of the state and arithmetic for weights of this type."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def new_scale(form: Form, c: Coefficients, arrays: Arrays, gradient: Tensor) -> Tensor:
    assert arrays.scale is not None
    sample = arrays.diagonal if form.curvature else gradient
    if sample is None:
        return arrays.scale
    kept = arrays.scale * c["old"]
    if form.average == "squared":
        return _add_multiple(kept, c["new"], sample * sample)
    return _add_multiple(kept, c["new"], sample.abs() if form.average == "absolute" else sample)


def direction(form: Form, c: Coefficients, arrays: Arrays) -> Direction:
    mean = gradient = _widen(arrays.gradient)
    if arrays.mean is not None:
        mean = _add_multiple(arrays.mean * c["keep"], c["take"], gradient)
    if form.average is None:
        return Direction(mean, None, mean)
    scale = new_scale(form, c, arrays, gradient)
    if form.average == "absolute":
        divisor = scale + c["eps"]
    else:
        divisor = (scale.sqrt() if form.average == "squared" else scale.abs()).add_(c["eps"])
    return Direction(mean, scale, mean / divisor)


def direction_to_measure(form: Form, c: Coefficients, arrays: Arrays) -> Direction | None:
    return None if form.step_size == "constant" else direction(form, c, arrays)


def first_pass(form: Form, c: Coefficients, arrays: Arrays) -> list[Tensor]:
    return summands(form, c, arrays, direction_to_measure(form, c, arrays))


def second_pass(form: Form, c: Coefficients, arrays: Arrays) -> list[Tensor]:
    move(form, c, arrays, direction(form, c, arrays))
    return []


def summands(form: Form, c: Coefficients, arrays: Arrays, along: Direction | None) -> list[Tensor]:
    """Return the terms of the slope and, if the rule has one, of its further inner product.

    The first sum is not finite if a gradient or a curvature sample is not. A constant step size
    needs no more than that, and so needs no direction.
    """
    if along is None:
        terms = [_widen(arrays.gradient)]
    else:
        terms = [along.mean * along.preconditioned]
        if form.step_size == "coordinate":
            terms.append(terms[0] * ngn_factor(c["loss"], c["lr"] * terms[0]))
        elif form.inner is not None:
            other = arrays.weights if form.inner == "weights" else arrays.displacement
            assert other is not None
            terms.append(along.mean * other)
    if arrays.diagonal is not None:
        terms[0] = terms[0] + 0 * (arrays.diagonal * arrays.diagonal)
    return terms


def move(form: Form, c: Coefficients, arrays: Arrays, along: Direction) -> None:
    """Write the new weights and state; where `c` has a flag "healthy", only if that is set."""
    if "healthy" not in c:
        _move(form, c, arrays, along)
        return
    written = [name for name in _WRITTEN if getattr(arrays, name) is not None]
    copies = {name: getattr(arrays, name).clone() for name in written}
    _move(form, c, Arrays(**(arrays._asdict() | copies)), along)
    for name in written:
        old = getattr(arrays, name)
        old.copy_(torch.where(c["healthy"] != 0, copies[name], old))


_WRITTEN = ("weights", "mean", "scale", "displacement")


def _move(form: Form, c: Coefficients, arrays: Arrays, along: Direction) -> None:
    step = along.preconditioned
    if form.step_size == "coordinate":
        step = step * ngn_factor(c["loss"], c["lr"] * along.mean * step)
    weights = _widen(arrays.weights)
    target = weights if arrays.displacement is None else arrays.displacement.mul_(c["momentum"])
    if "decay" in c:
        _add_multiple(target, c["decay"], weights)
    _add_multiple(target, c["size"], step)
    if target is not weights:
        weights.add_(target)
    if weights is not arrays.weights:
        arrays.weights.copy_(weights)
    if arrays.mean is not None:
        arrays.mean.copy_(along.mean)
    if arrays.scale is not None and along.scale is not None and along.scale is not arrays.scale:
        arrays.scale.copy_(along.scale)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _add_multiple(target: Tensor, factor: Scalar, source: Tensor) -> Tensor:
    if isinstance(factor, Tensor):
        return target.add_(source * factor)
    return target.add_(source, alpha=factor)
