"""Directions that treat each weight alone: d = m / D, for the gradient or its average m."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, get_args

import torch
from torch import Tensor

from ..arguments import Group, check_choice, check_count
from ..engine import scalars
from ..engine.blocks import Block, block_members
from ..engine.bundles import Bundle, State
from ..engine.kernel import Average, Coefficients, KernelOptions, new_scale
from ..engine.passes import BlockUpdate, Update
from ..engine.scalars import Scalar, newest_weight

# Where a loss f >= 0 is quadratic, g^2 <= 2 f h. This leaves a factor 10 for the noise in h.
_REACH = 20.0


def second_beta(group: Group) -> float:
    """Return the weight of the past in a group's average of squares or of curvature."""
    return group["betas"][1] if "betas" in group else group["beta2"]


@dataclass(frozen=True)
class Direction:
    """The base of the directions.

    `Composed` asks it to bundle the weights, and in each step for the update of some bundles.
    """

    takes_curvature: ClassVar[bool] = False
    memory: ClassVar[tuple[str, ...]] = ()
    """The names of the numbers that it keeps between steps. They start at 0."""

    def defaults(self) -> dict[str, Any]:
        """Return the entries that it adds to each parameter group."""
        return {}

    def options(self) -> KernelOptions:
        return KernelOptions()

    def check(self, params: list[Tensor]) -> None:
        """Raise if it cannot train these."""

    def members(
        self, group: Group, params: list[Tensor], state: Mapping[Tensor, State]
    ) -> Iterator[list[Tensor]]:
        """Split a group's parameters into those that are updated together."""
        return block_members(params, state)

    def bundle(
        self,
        index: int,
        group: Group,
        params: list[Tensor],
        states: list[State],
        kinds: Sequence[str],
    ) -> Bundle:
        return Block(index, params, states, kinds)

    def coefficients(self, group: Group, samples: Scalar | None, loss: Scalar) -> Coefficients:
        """Return the kernel's numbers for D. `samples` counts this step's, if it has one."""
        return {}

    def update(
        self,
        options: KernelOptions,
        c: Coefficients,
        group: Group,
        bundles: list[Any],
        diagonals: Mapping[Tensor, Tensor] | None,
        compiled: bool,
    ) -> Update:
        return BlockUpdate(options, c, bundles, diagonals, compiled)

    def adjust(self, updates: Sequence[Any], number: Scalar, memory: dict[str, Scalar]) -> None:
        """Change the updates of step `number` in the light of them all, before they start."""

    def plan(self, group: Group, step: int) -> Hashable:
        """Return what, beside numbers, sets this step's operations apart from other steps'."""
        return None

    def upkeep(self, group: Group, bundles: list[Any], c: Coefficients) -> None:
        """Do the occasional work after a step, which stays outside a CUDA graph."""


@dataclass(frozen=True)
class Plain(Direction):
    """The gradient itself: D = 1.

    >>> Plain()
    Plain()
    """


@dataclass(frozen=True)
class Adam(Direction):
    """Adam's: v <- b2 v + (1 - b2) g^2 and D = sqrt(v / (1 - b2^t)) + eps, with b2 = `beta2`.

    >>> Adam(beta2=0.95).defaults()
    {'beta2': 0.95, 'eps': 1e-08}
    """

    beta2: float = 0.999
    eps: float = 1e-8

    def defaults(self) -> dict[str, Any]:
        return {"beta2": self.beta2, "eps": self.eps}

    def options(self) -> KernelOptions:
        return KernelOptions("squared")

    def coefficients(self, group: Group, samples: Scalar | None, loss: Scalar) -> Coefficients:
        c: Coefficients = {"eps": max(group["eps"], 1e-37)}
        if samples is not None:
            c["new"] = self._sample_weight(group, samples)
            c["old"] = 1 - c["new"]
        return c

    def _sample_weight(self, group: Group, samples: Scalar) -> Scalar:
        return newest_weight(second_beta(group), samples)


@dataclass(frozen=True)
class Curvature(Adam):
    """DAN's: D averages estimates h of the Hessian's diagonal. The arguments are those of `DAN`.

    With `by_kernel`, |h| is first averaged over each convolution kernel, as in AdaHessian.

    >>> Curvature(hessian_every=10).takes_curvature
    True
    """

    eps: float = 1e-4
    average: Average = field(default="absolute", kw_only=True)
    safeguard: bool = field(default=True, kw_only=True)
    by_kernel: bool = field(default=False, kw_only=True)
    hessian_every: int = field(default=1, kw_only=True)
    probes: int = field(default=1, kw_only=True)
    seed: int = field(default=0, kw_only=True)

    takes_curvature = True

    def __post_init__(self) -> None:
        check_choice("average", self.average, get_args(Average))
        check_count("probes", self.probes)

    def options(self) -> KernelOptions:
        return KernelOptions(self.average, curvature=True, safeguard=self.safeguard)

    def coefficients(self, group: Group, samples: Scalar | None, loss: Scalar) -> Coefficients:
        c = super().coefficients(group, samples, loss)
        return c | {"reach": _REACH * abs(loss)} if self.safeguard else c

    def update(
        self,
        options: KernelOptions,
        c: Coefficients,
        group: Group,
        bundles: list[Any],
        diagonals: Mapping[Tensor, Tensor] | None,
        compiled: bool,
    ) -> Update:
        if self.by_kernel and diagonals is not None:
            diagonals = {p: _kernel_mean(diagonals[p]) for each in bundles for p in each.params}
        return super().update(options, c, group, bundles, diagonals, compiled)

    def adjust(self, updates: Sequence[Any], number: Scalar, memory: dict[str, Scalar]) -> None:
        """Shift a signed average only as far as lifts its smallest magnitude to eps."""
        if self.average != "signed":
            return
        home = updates[0].gathered[0].weights.device
        minima = [
            new_scale(self.options(), each.coefficients, arrays, arrays.gradient).abs().min()
            for each in updates
            for arrays in each.gathered
            if arrays.weights.numel()
        ]
        smallest = torch.stack([minimum.to(home) for minimum in minima]).min()
        for each in updates:
            device = each.gathered[0].weights.device
            low = smallest.item() if scalars.on_host(home) else smallest.to(device)
            each.coefficients["eps"] = scalars.positive_part(each.coefficients["eps"] - low)

    def _sample_weight(self, group: Group, samples: Scalar) -> Scalar:
        return 1 / samples if self.average == "signed" else super()._sample_weight(group, samples)


def _kernel_mean(diagonal: Tensor) -> Tensor:
    if diagonal.is_complex():
        return torch.complex(_kernel_mean(diagonal.real), _kernel_mean(diagonal.imag))
    if diagonal.ndim < 3:
        return diagonal
    return diagonal.abs().mean(tuple(range(2, diagonal.ndim)), keepdim=True).expand_as(diagonal)
