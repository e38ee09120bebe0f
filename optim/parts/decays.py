"""Weight decay. c is `lr`, wd is `weight_decay`, and t the step size that the rule has chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..engine.scalars import Scalar


class GroupSums(NamedTuple):
    """What a step knows of one parameter group."""

    lr: Scalar
    weight_decay: float
    slope: Scalar
    """The decrease of the loss for each unit of step size, to first order."""
    inner: Scalar
    """The further inner product that the rule or the decay asked for, else 0."""


class Move(NamedTuple):
    """One group's move, -size d - decay x for the direction d, before momentum."""

    size: Scalar
    decay: Scalar


@dataclass(frozen=True)
class Decay:
    """AdamW's decay: each step takes c wd x from the weights, whatever the momentum.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, decay=Decay(weight_decay=0.01))
    """

    weight_decay: float = 0.0

    proximal: ClassVar[bool] = False
    """Whether the step size allows for the decay, and so needs <m, x>."""

    def share(self, momentum: float) -> float:
        """Return how much of the decay enters a heavy ball, which then multiplies it."""
        return 1 - momentum

    def move(self, factor: Scalar, group: GroupSums) -> Move:
        """Return the move at `factor` times the group's rate."""
        return Move(factor * group.lr, group.lr * group.weight_decay)

    def descent(self, groups: Sequence[GroupSums]) -> Scalar:
        """Return the decrease of the loss that a move with factor 1 promises."""
        return sum(self.move(1.0, group).size * group.slope for group in groups)

    def gain(self, groups: Sequence[GroupSums]) -> Scalar:
        """Return the decrease of the loss from the decay, if the step size allows for it."""
        if not self.proximal:
            return 0.0
        return sum(self.move(1.0, group).decay * group.inner for group in groups)


@dataclass(frozen=True)
class WithStepSize(Decay):
    """Each step takes t wd x, so the decay shrinks with the step size.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, decay=WithStepSize(weight_decay=0.01))
    """

    def move(self, factor: Scalar, group: GroupSums) -> Move:
        return Move(factor * group.lr, factor * group.lr * group.weight_decay)


@dataclass(frozen=True)
class InsideMomentum(Decay):
    """The NGN paper's: all of c wd x enters the heavy ball, so it acts 1 / (1 - b) times.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, decay=InsideMomentum(weight_decay=0.01))
    """

    def share(self, momentum: float) -> float:
        return 1.0


@dataclass(frozen=True)
class Proximal(InsideMomentum):
    """x <- (x - t d) / (1 + c wd), with a step size that allows for it, as in Momo.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, decay=Proximal(weight_decay=0.01))
    """

    proximal: ClassVar[bool] = True

    def move(self, factor: Scalar, group: GroupSums) -> Move:
        shrink = 1 + group.lr * group.weight_decay
        return Move(factor * group.lr / shrink, 1 - 1 / shrink)
