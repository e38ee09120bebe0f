"""What `minimize` minimises: the mean of a loss over data, or over an endless stream."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..curvature.dense import dense_hessian
from ..curvature.graph import GradientGraph, twice_differentiable

Function = Callable[..., Any]

_MICRO_BATCHES = 16
_HESSIAN_CHUNK = 4096


class Point:
    """An objective at one flat vector x. Each quantity is computed when it is first asked for."""

    def __init__(self, objective: Any, x: Tensor) -> None:
        self.objective, self.x = objective, x

    @cached_property
    def value(self) -> float:
        return self.objective.value(self.x)

    @cached_property
    def gradient(self) -> Tensor:
        return self.objective.gradient(self.x)

    def variance(self) -> float:
        """Estimate the sample variance of the samples' gradients. Ask before `gradient`."""
        samples = self.objective.samples
        parts = list(self.objective.split(-(-samples // _MICRO_BATCHES)))
        counts = self.x.new_tensor([part.samples for part in parts])
        means = torch.stack([part.gradient(self.x) for part in parts])
        self.gradient = counts @ means / samples
        return float(counts @ (means - self.gradient).square().sum(1)) / max(len(parts) - 1, 1)

    def along(self, direction: Tensor) -> Callable[[float], Point]:
        return lambda length: Point(self.objective, self.x + length * direction)


class Objective(ABC):
    """A mean of losses over the rows of some tensors."""

    shape: torch.Size | None = None
    """The shape in which the loss wants x, if that is not a vector."""

    def __init__(self, data: Any) -> None:
        several = isinstance(data, tuple | list)
        self.data: Sequence[Tensor] = [torch.as_tensor(a) for a in (data if several else [data])]
        lengths = [tensor.shape[0] if tensor.ndim else 0 for tensor in self.data]
        if len(set(lengths)) > 1 or 0 in lengths:
            raise ValueError(
                "Every array of the data needs one row for each sample, and there must be "
                f"samples, but the shapes are {[tuple(tensor.shape) for tensor in self.data]}."
            )

    @property
    def samples(self) -> int:
        return len(self.data[0]) if self.data else 1

    def at(self, x: Tensor) -> Point:
        return Point(self, x)

    @abstractmethod
    def mean_hessian(self, x: Tensor) -> Tensor:
        """Return the Hessian from all samples at once."""

    def hessian(self, x: Tensor) -> Tensor:
        """Return the Hessian, a chunk of samples at a time to bound the memory."""
        if self.samples <= _HESSIAN_CHUNK:
            return self.mean_hessian(x)
        total = x.new_zeros(len(x), len(x))
        for part in self.split(_HESSIAN_CHUNK):
            total.add_(part.mean_hessian(x), alpha=part.samples / self.samples)
        return total

    def subset(self, rows: Tensor | slice) -> Self:
        part = copy.copy(self)
        part.data = [
            tensor[rows]
            if isinstance(rows, slice)
            else tensor.index_select(0, rows.to(tensor.device))
            for tensor in self.data
        ]
        return part

    def split(self, size: int) -> Iterator[Self]:
        return (self.subset(slice(start, start + size)) for start in range(0, self.samples, size))

    def starting_point(self, x0: Tensor | None) -> Tensor:
        if x0 is None:
            raise ValueError("Give `x0`: only a generalised linear model knows its own size.")
        return x0


class FiniteSum(Objective):
    """The mean of `loss(x, *batch)` over `data`: one array, or several with a row for each sample.

    `loss` returns the batch's mean loss, or one loss for each row. Derivatives are automatic,
    unless `gradient(x, *batch)` or `hessian(x, *batch)` gives that of the batch's mean. With both,
    the functions may leave torch and return arrays. Without data, `loss(x)` is a plain function.

    >>> from dinokit.optim import minimize
    >>> spread = FiniteSum(lambda x, y: (x - y).square().mean(), torch.tensor([1.0, 3.0]))
    >>> minimize(spread, torch.zeros(1)).x.round()
    tensor([2.])
    """

    def __init__(
        self,
        loss: Function,
        data: Any = (),
        *,
        gradient: Function | None = None,
        hessian: Function | None = None,
    ) -> None:
        super().__init__(data)
        self._loss, self._gradient, self._hessian = loss, gradient, hessian

    def value(self, x: Tensor) -> float:
        with torch.no_grad():
            return float(self._mean_loss(x))

    def gradient(self, x: Tensor) -> Tensor:
        if self._gradient is not None:
            return self._own(self._gradient, "gradient", x, x.shape)
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(self._traced_loss(leaf), leaf)[0]

    def mean_hessian(self, x: Tensor) -> Tensor:
        if self._hessian is not None:
            return self._own(self._hessian, "hessian", x, (len(x), len(x)))
        with torch.enable_grad(), twice_differentiable():
            leaf = x.detach().requires_grad_()
            return dense_hessian(GradientGraph(self._traced_loss(leaf)), [leaf])

    def _call(self, function: Function, x: Tensor) -> Tensor:
        result = function(x if self.shape is None else x.view(self.shape), *self.data)
        return torch.as_tensor(result, dtype=x.dtype, device=x.device)

    def _mean_loss(self, x: Tensor) -> Tensor:
        losses = self._call(self._loss, x)
        if losses.numel() not in (1, self.samples):
            raise ValueError(
                f"For {self.samples} samples the loss returned the shape {tuple(losses.shape)}. "
                "Return their mean, or one loss for each."
            )
        return losses.mean()

    def _traced_loss(self, leaf: Tensor) -> Tensor:
        loss = self._mean_loss(leaf)
        if not loss.requires_grad:
            raise ValueError(
                "Torch cannot differentiate the loss in x. Write it in torch operations, or pass "
                "`FiniteSum(loss, data, gradient=..., hessian=...)`."
            )
        return loss

    def _own(self, function: Function, name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
        result = self._call(function, x).detach()
        if result.numel() != torch.Size(shape).numel():
            raise ValueError(
                f"`{name}` must return the batch's mean, of shape {tuple(shape)}, but returned "
                f"{tuple(result.shape)}."
            )
        # A copy, since the function may reuse its array.
        return result.reshape(shape).clone()


class Stream:
    """An expectation over endless samples. `draw(count, generator)` returns the objective, such as
    a `FiniteSum`, of `count` fresh ones.

    >>> from dinokit.optim import minimize
    >>> def draw(count, generator):
    ...     values = 5 + torch.randn(count, generator=generator)
    ...     return FiniteSum(lambda x, y: (x - y).square().mean(), values)
    >>> minimize(Stream(draw), torch.zeros(1), tolerance=0.2).x.round()
    tensor([5.])
    """

    def __init__(self, draw: Callable[[int, torch.Generator], Objective]) -> None:
        self.draw = draw
