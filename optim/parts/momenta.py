"""Momentum: what a step keeps of the earlier ones. b is its coefficient, g the gradient."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from ..arguments import Group, check_choice
from ..engine.scalars import Scalar, newest_weight, select

Start = Literal["corrected", "zero", "first"]


def first_beta(group: Group) -> float:
    """Return a group's momentum, which is the first of `betas` if there are two."""
    return group["betas"][0] if "betas" in group else group.get("momentum", 0.0)


@dataclass(frozen=True)
class Momentum:
    """No momentum, and the base of the others.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, momentum=Momentum())
    """

    def defaults(self) -> dict[str, Any]:
        """Return the entries that it adds to each parameter group."""
        return {}

    def carried(self, group: Group) -> float | None:
        """Return the weight of the last displacement in the next, or None to keep none."""
        return None

    def weights(self, group: Group, step: Scalar) -> tuple[Scalar, Scalar] | None:
        """Return the weights of the old gradient average and the gradient, or None to keep none."""
        return None

    def total(self, group: Group, step: Scalar) -> Scalar:
        """Return the sum of the weights of all gradients in the average."""
        return 1.0


@dataclass(frozen=True)
class _WithCoefficient(Momentum):
    momentum: float = 0.9

    def defaults(self) -> dict[str, Any]:
        return {"momentum": self.momentum}


@dataclass(frozen=True)
class HeavyBall(_WithCoefficient):
    """Average the steps: u <- b u - (1 - b) t d, for the step size t and the direction d.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, momentum=HeavyBall(0.9))
    """

    def carried(self, group: Group) -> float | None:
        return first_beta(group) or None


@dataclass(frozen=True)
class Average(_WithCoefficient):
    """Average the gradients, before the direction is taken: m <- b m + (1 - b) g.

    `start` is "corrected" to divide by 1 - b^t as Adam does, "zero" not to, or "first" to begin
    at the first gradient.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, momentum=Average(0.9, start="zero"))
    """

    start: Start = "corrected"

    def __post_init__(self) -> None:
        check_choice("start", self.start, get_args(Start))

    def weights(self, group: Group, step: Scalar) -> tuple[Scalar, Scalar] | None:
        beta = first_beta(group)
        take = newest_weight(beta, step) if self.start == "corrected" else 1 - beta
        if self.start == "first":
            take = select(step == 1, 1.0, take)
        return 1 - take, take

    def total(self, group: Group, step: Scalar) -> Scalar:
        return 1 - first_beta(group) ** step if self.start == "zero" else 1.0


@dataclass(frozen=True)
class Sum(_WithCoefficient):
    """Add up the gradients, as `torch.optim.SGD` does: m <- b m + g.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, momentum=Sum(0.9))
    """

    def weights(self, group: Group, step: Scalar) -> tuple[Scalar, Scalar] | None:
        return first_beta(group), 1.0

    def total(self, group: Group, step: Scalar) -> Scalar:
        return 1 / newest_weight(first_beta(group), step)


@dataclass(frozen=True)
class Inertia(Momentum):
    """Follow plain steps z at a distance: x <- (l x + z) / (1 + l), with l = `inertia`.

    z - x is l times the last displacement, so this is a heavy ball with b = l / (1 + l).

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, momentum=Inertia(9.0))
    """

    inertia: float = 9.0

    def defaults(self) -> dict[str, Any]:
        return {"inertia": self.inertia}

    def carried(self, group: Group) -> float | None:
        return group["inertia"] / (1 + group["inertia"])
