"""The elementwise arithmetic that all composed optimizers share.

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

from .scalars import Scalar, ratio

Average = Literal["absolute", "squared", "signed"]
Inner = Literal["weights", "displacement", "origin"] | None
Coefficients = dict[str, Scalar]

_NO_CURVATURE = 1e-4


class KernelOptions(NamedTuple):
    """The choices that fix a kernel's code, as opposed to its coefficients."""

    average: Average | None = None
    """What the preconditioner averages of its samples."""
    curvature: bool = False
    """Whether the samples are Hessian diagonals, and not gradients."""
    safeguard: bool = False
    """Whether the gradient's magnitude stands in for a curvature that is missing."""
    step_size: Literal["constant", "global", "coordinate"] = "global"
    inner: Inner = None
    """What else the step size needs: <m, x>, <m, u>, or <g, x0 - x> for the first weights x0."""
    batch_slope: bool = False
    """Whether the slope is that of this batch's gradient, <g, g / D>, and not <m, m / D>."""
    direction_only: bool = False
    """Whether the second pass writes the direction in place of the weights, for a later move."""


class Arrays(NamedTuple):
    """Real tensors of one shape: some weights and all that belongs to them."""

    weights: Tensor
    gradient: Tensor
    diagonal: Tensor | None = None
    mean: Tensor | None = None
    scale: Tensor | None = None
    displacement: Tensor | None = None
    origin: Tensor | None = None

    @property
    def dtypes(self) -> tuple[torch.dtype | None, ...]:
        return tuple(None if array is None else array.dtype for array in self)


Pass = Callable[[KernelOptions, Coefficients, Arrays], list[Tensor]]
"""Elementwise work that may write to the arrays, and returns terms to be summed."""


class Preconditioned(NamedTuple):
    """The new m and A, D, and m / D."""

    mean: Tensor
    scale: Tensor | None
    divisor: Tensor | None
    preconditioned: Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the real type of the state and arithmetic for weights of this type."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def ngn_factor(loss: Scalar, descent: Scalar, gain: Scalar = None) -> Scalar:
    """Return (2 f - gain) / (2 f + c q), for the decrease c q that a full step promises.

    An exact fit (f = q = 0) gives 0 and not NaN.
    """
    return ratio(2 * loss if gain is None else 2 * loss - gain, 2 * loss + descent)


def new_scale(options: KernelOptions, c: Coefficients, arrays: Arrays, gradient: Tensor) -> Tensor:
    assert arrays.scale is not None
    sample = arrays.diagonal if options.curvature else gradient
    if sample is None:
        return arrays.scale
    kept = arrays.scale * c["old"]
    if options.average == "squared":
        return add_multiple(kept, c["new"], sample * sample)
    return add_multiple(kept, c["new"], sample.abs() if options.average == "absolute" else sample)


def direction(options: KernelOptions, c: Coefficients, arrays: Arrays) -> Preconditioned:
    mean = gradient = _widen(arrays.gradient)
    if arrays.mean is not None:
        mean = add_multiple(arrays.mean * c["keep"], c["take"], gradient)
    if options.average is None:
        return Preconditioned(mean, None, None, mean)
    scale = new_scale(options, c, arrays, gradient)
    size = scale
    if options.average != "absolute":
        size = scale.sqrt() if options.average == "squared" else scale.abs()
    divisor = size + c["eps"]
    if options.safeguard:
        flat = (size < _NO_CURVATURE) | (mean * mean > c["reach"] * divisor)
        steepness = gradient.abs() if mean is gradient else gradient.abs().maximum(mean.abs())
        divisor = torch.where(flat, divisor.maximum(steepness), divisor)
    return Preconditioned(mean, scale, divisor, mean / divisor)


def direction_to_measure(
    options: KernelOptions, c: Coefficients, arrays: Arrays
) -> Preconditioned | None:
    return None if options.step_size == "constant" else direction(options, c, arrays)


def first_pass(options: KernelOptions, c: Coefficients, arrays: Arrays) -> list[Tensor]:
    return summands(options, c, arrays, direction_to_measure(options, c, arrays))


def second_pass(options: KernelOptions, c: Coefficients, arrays: Arrays) -> list[Tensor]:
    move(options, c, arrays, direction(options, c, arrays))
    return []


def summands(
    options: KernelOptions, c: Coefficients, arrays: Arrays, along: Preconditioned | None
) -> list[Tensor]:
    """Return the terms of the slope and, if the rule has one, of its further inner product.

    The first sum is not finite if a gradient or a curvature sample is not. A constant step size
    needs no more than that, and so needs no direction.
    """
    if along is None:
        terms = [_widen(arrays.gradient)]
    else:
        if options.batch_slope and arrays.mean is not None:
            square = _widen(arrays.gradient) * _widen(arrays.gradient)
            terms = [square if along.divisor is None else square / along.divisor]
        else:
            terms = [along.mean * along.preconditioned]
        if options.step_size == "coordinate":
            terms.append(terms[0] * ngn_factor(c["loss"], c["lr"] * terms[0]))
        elif options.inner == "origin":
            assert arrays.origin is not None
            terms.append(pull(arrays.gradient, arrays.origin, arrays.weights))
        elif options.inner is not None:
            other = arrays.weights if options.inner == "weights" else arrays.displacement
            assert other is not None
            terms.append(along.mean * other)
    if arrays.diagonal is not None:
        terms[0] = terms[0] + 0 * (arrays.diagonal * arrays.diagonal)
    return terms


def pull(gradient: Tensor, origin: Tensor, weights: Tensor) -> Tensor:
    """Return the terms of <g, x0 - x>."""
    return _widen(gradient) * (origin - weights)


def move(options: KernelOptions, c: Coefficients, arrays: Arrays, along: Preconditioned) -> None:
    """Write the new weights and state; where `c` has a flag "healthy", only if that is set."""
    if "healthy" not in c:
        _move(options, c, arrays, along)
        return
    written = [name for name in _WRITTEN if getattr(arrays, name) is not None]
    copies = {name: getattr(arrays, name).clone() for name in written}
    _move(options, c, Arrays(**(arrays._asdict() | copies)), along)
    for name in written:
        commit(getattr(arrays, name), copies[name], c)


_WRITTEN = ("weights", "mean", "scale", "displacement")


def _move(options: KernelOptions, c: Coefficients, arrays: Arrays, along: Preconditioned) -> None:
    step = along.preconditioned
    if options.step_size == "coordinate":
        step = step * ngn_factor(c["loss"], c["lr"] * along.mean * step)
    if options.direction_only:
        arrays.weights.copy_(step)
    else:
        _displace(c, arrays, step)
    if arrays.mean is not None:
        arrays.mean.copy_(along.mean)
    if arrays.scale is not None and along.scale is not None and along.scale is not arrays.scale:
        arrays.scale.copy_(along.scale)


def _displace(c: Coefficients, arrays: Arrays, step: Tensor) -> None:
    weights = _widen(arrays.weights)
    target = weights if arrays.displacement is None else arrays.displacement.mul_(c["momentum"])
    if "decay" in c:
        add_multiple(target, c["decay"], weights)
    add_multiple(target, c["size"], step)
    if target is not weights:
        weights.add_(target)
    if weights is not arrays.weights:
        arrays.weights.copy_(weights)


def commit(target: Tensor, value: Tensor, c: Coefficients) -> None:
    """Overwrite some state; where `c` has a flag "healthy", only if that is set."""
    target.copy_(torch.where(c["healthy"] != 0, value, target) if "healthy" in c else value)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def add_multiple(target: Tensor, factor: Scalar, source: Tensor) -> Tensor:
    """Add in place, without reading a factor that is on a device."""
    if isinstance(factor, Tensor):
        return target.add_(source * factor)
    return target.add_(source, alpha=factor)
