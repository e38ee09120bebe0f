"""Muon's direction: the gradient's average with all its singular values brought near 1."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..arguments import Group, check_count
from ..engine.kernel import Coefficients, KernelOptions, commit
from ..engine.passes import Update
from ..engine.scalars import Scalar
from ..engine.stacks import Stack
from .matrices import MatrixDirection

_POLYNOMIAL = (3.4445, -4.7750, 2.0315)
_SIZE_OF_ADAMS = 0.2


@dataclass(frozen=True)
class Orthogonal(MatrixDirection):
    """Muon's: d is about 0.2 sqrt(n) U V^T, for m = U S V^T and its longer side n.

    That is about as large as Adam's. The arguments are `Muon`'s.

    >>> Orthogonal(ns_steps=8).nesterov
    True
    """

    nesterov: bool = field(default=True, kw_only=True)
    ns_steps: int = field(default=5, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("ns_steps", self.ns_steps)

    def orthogonalized(self, tiles: Tensor, precision: torch.dtype) -> Tensor:
        """Run the Newton-Schulz iteration on each of a stack of matrices."""
        tall = tiles.shape[1] > tiles.shape[2]
        x = tiles.mT if tall else tiles
        x = (x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-30)).to(precision)
        a, b, c = _POLYNOMIAL
        for _ in range(self.ns_steps):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return (x.mT if tall else x).to(tiles.dtype) * (_SIZE_OF_ADAMS * x.shape[2] ** 0.5)

    def _first_state(self, group: Group, stack: Stack) -> dict[str, Tensor]:
        return {k: v for k, v in super()._first_state(group, stack).items() if k != "scale"}

    def _stack_update(
        self,
        options: KernelOptions,
        c: Coefficients,
        group: Group,
        stacks: list[Stack],
        compiled: bool,
    ) -> Update:
        if options.step_size == "coordinate":
            raise ValueError("`Orthogonal` has no step size for each weight. Use the rule `NGN`.")
        return _Orthogonalized(self, options, c, stacks, compiled)


class _Orthogonalized:
    def __init__(
        self,
        direction: Orthogonal,
        options: KernelOptions,
        coefficients: Coefficients,
        stacks: list[Stack],
        compiled: bool,
    ) -> None:
        self.coefficients, self._options = coefficients, options
        self._direction, self._stacks, self._compiled = direction, stacks, compiled
        self._found: list[tuple[Tensor, Tensor]] = []

    def measure(self) -> Iterator[list[Scalar]]:
        c, options = self.coefficients, self._options
        for stack in self._stacks:
            ahead = mean = gradient = stack.gradients().to(stack.dtype)
            if "mean" in stack.held:
                ahead = mean = c["keep"] * stack.held["mean"] + c["take"] * gradient
                if self._direction.nesterov:
                    ahead = c["keep"] * mean + c["take"] * gradient
            direction = self._direction.orthogonalized(ahead, self._direction.precision(stack))
            self._found.append((mean, direction))
            sums = [((gradient if options.batch_slope else mean) * direction).sum()]
            if options.inner == "origin":
                sums.append(stack.pull(gradient))
            elif options.inner is not None:
                other = stack.weights() if options.inner == "weights" else stack.held[options.inner]
                sums.append((mean * other).sum())
            yield sums

    def move(self) -> None:
        for stack, (mean, direction) in zip(self._stacks, self._found, strict=True):
            stack.move(direction, self.coefficients, self._compiled)
            if "mean" in stack.held:
                commit(stack.held["mean"], mean, self.coefficients)
