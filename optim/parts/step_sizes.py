"""Step-size rules.

A rule turns the loss and a few sums over the weights into one factor for all groups' learning
rates, which reduces to the published formula when there is one group. c is `lr`, f is the loss
less `lower_bound`, a number that no batch's loss falls below, and q is the slope of the direction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

from ..arguments import Group, require
from ..engine.kernel import Inner, ngn_factor
from ..engine.scalars import Scalar, at_most, positive_part, ratio
from .decays import Decay, GroupSums
from .momenta import Momentum, first_beta


class Step(NamedTuple):
    """What a rule knows of the step at hand."""

    number: Scalar
    """From 1."""
    loss: Scalar
    sums: Sequence[GroupSums]
    groups: Sequence[Group]
    weights: int
    """How many numbers it moves."""
    momentum: Momentum
    decay: Decay
    memory: dict[str, Scalar]
    """What the rule keeps between steps. Changes count only if the step is taken."""


@dataclass(frozen=True)
class StepSize:
    """The base of the rules."""

    kind: ClassVar[Literal["constant", "global", "coordinate"]] = "global"
    inner: ClassVar[Inner] = None
    batch_slope: ClassVar[bool] = False
    """Whether q belongs to this batch's gradient even where the direction follows an average."""
    schedules_itself: ClassVar[bool] = False
    memory: ClassVar[tuple[str, ...]] = ()
    """The names of the numbers that it keeps. They start at 0."""

    @property
    def bound(self) -> float:
        """A number that no loss may fall below."""
        return -math.inf

    def check(self, momentum: Momentum, decay: Decay) -> None:
        """Raise if the rule cannot work with these parts."""

    def factor(self, step: Step) -> Scalar:
        """Return the share of each group's rate that this step takes."""
        return 1.0


@dataclass(frozen=True)
class Fixed(StepSize):
    """The step size is c.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, step_size=Fixed())
    """

    kind = "constant"


@dataclass(frozen=True)
class Adaptive(StepSize):
    """The base of the rules that read the loss."""

    lower_bound: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        require("lower_bound", self.lower_bound, math.isfinite(self.lower_bound), "finite")

    @property
    def bound(self) -> float:
        return self.lower_bound


@dataclass(frozen=True)
class NGN(Adaptive):
    """The non-negative Gauss-Newton step size, 2 c f / (2 f + c q).

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, step_size=NGN(lower_bound=-1.0))
    """

    def factor(self, step: Step) -> Scalar:
        descent = positive_part(step.decay.descent(step.sums))
        gain = step.decay.gain(step.sums) if step.decay.proximal else None
        return positive_part(ngn_factor(step.loss, descent, gain))


@dataclass(frozen=True)
class BatchNGN(NGN):
    """NGN with the q of this batch's gradient, also where momentum averages the gradients.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, step_size=BatchNGN())
    """

    batch_slope = True


@dataclass(frozen=True)
class CoordinateNGN(Adaptive):
    """An NGN step size for each weight, from that weight's own term of q.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, step_size=CoordinateNGN())
    """

    kind = "coordinate"


@dataclass(frozen=True)
class Polyak(Adaptive):
    """Polyak's step size with a cap, min(c, f / (k q)), where k is `damping`.

    >>> import torch
    >>> from dinokit.optim import Composed
    >>> optimizer = Composed([torch.ones(2)], 0.1, step_size=Polyak(damping=0.5))
    """

    damping: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require("damping", self.damping, self.damping > 0, "positive")

    def factor(self, step: Step) -> Scalar:
        excess = step.loss - step.decay.gain(step.sums)
        return _polyak_factor(excess, self.damping * step.decay.descent(step.sums))


@dataclass(frozen=True)
class PolyakAhead(Adaptive):
    """Polyak's step size at the point z that `momenta.Inertia` follows: f + <g, z - x> for f.

    >>> import torch
    >>> from dinokit.optim import Composed, parts
    >>> chosen = {"step_size": PolyakAhead(), "momentum": parts.Inertia()}
    >>> optimizer = Composed([torch.ones(2)], 0.1, **chosen)
    """

    inner = "displacement"

    def check(self, momentum: Momentum, decay: Decay) -> None:
        require("momentum", momentum, "inertia" in momentum.defaults(), "an `Inertia`")
        require("decay", decay, not decay.proximal, "another than `Proximal`")

    def factor(self, step: Step) -> Scalar:
        pairs = zip(step.groups, step.sums, strict=True)
        ahead = sum(group["inertia"] * sums.inner for group, sums in pairs)
        return _polyak_factor(step.loss + ahead, step.decay.descent(step.sums))


@dataclass(frozen=True)
class PolyakOnAverage(Adaptive):
    """Momo's rule: Polyak's step size on the losses' linear models, averaged as the gradients are.

    The paper averages f and <g, x> and adds <d, x>. Here their sum, the averaged model's value at
    the current weights, is carried along itself, which avoids the cancellation among the three.

    >>> import torch
    >>> from dinokit.optim import Composed, parts
    >>> chosen = {"step_size": PolyakOnAverage(), "momentum": parts.Average()}
    >>> optimizer = Composed([torch.ones(2)], 0.1, **chosen)
    """

    memory = ("model_value",)

    def factor(self, step: Step) -> Scalar:
        if len(set(betas := list(map(first_beta, step.groups)))) > 1:
            raise ValueError(
                "Momo's rule averages one model of the loss, so all groups need the same "
                f"momentum, but they have {betas}."
            )
        keep, take = step.momentum.weights(step.groups[0], step.number) or (0.0, 1.0)
        model = keep * step.memory["model_value"] + take * step.loss - step.decay.gain(step.sums)
        descent = step.decay.descent(step.sums)
        factor = _polyak_factor(
            model, descent, 1 / step.momentum.total(step.groups[0], step.number)
        )
        step.memory["model_value"] = model - factor * descent
        return factor


def _polyak_factor(excess: Scalar, descent: Scalar, limit: Scalar = 1.0) -> Scalar:
    """Return the share of a full step at which the linear model has lost `excess`, up to limit."""
    return at_most(ratio(positive_part(excess), positive_part(descent)), limit)
