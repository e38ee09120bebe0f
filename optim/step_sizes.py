"""Step-size rules.

A rule turns the loss and a few sums over the weights into one step size for each parameter group.
Every rule scales all groups' learning rates by one common factor, which reduces to the published
formula when there is one group.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .scalars import Scalar, at_most, positive_part, ratio


class GroupSums(NamedTuple):
    """What a rule knows of one parameter group."""

    lr: float
    weight_decay: float
    slope: Scalar
    """<m, m / D> for the gradient, or gradient average, m and the preconditioner D."""
    inner: Scalar
    """The further inner product that the rule asked for, else 0."""

    @property
    def shrink(self) -> float:
        return 1 + self.lr * self.weight_decay


class Move(NamedTuple):
    """One group's move, -size m / D - decay x, before momentum."""

    size: Scalar
    decay: Scalar


def ngn_factor(loss: Scalar, descent: Scalar) -> Scalar:
    """Return 2 f / (2 f + c q), for the decrease c q that a full step promises to first order.

    An exact fit (f = q = 0) gives 0 and not NaN.
    """
    return ratio(2 * loss, 2 * loss + descent)


def polyak_factor(excess: Scalar, descent: Scalar, limit: float = 1.0) -> Scalar:
    """Return the share of a full step at which the linear model has lost `excess`, up to limit."""
    return at_most(ratio(positive_part(excess), descent), limit)


def full_descent(groups: Sequence[GroupSums]) -> Scalar:
    return sum(group.lr * group.slope for group in groups)


def proximal_descent(groups: Sequence[GroupSums]) -> Scalar:
    return sum(group.lr / group.shrink * group.slope for group in groups)


def decay_descent(groups: Sequence[GroupSums]) -> Scalar:
    """Return the first-order decrease from dividing x by 1 + c wd, where `inner` is <m, x>."""
    return sum((1 - 1 / group.shrink) * group.inner for group in groups)


def decoupled_moves(factor: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
    """Scale the learning rates by `factor`, and decay the weights by c wd regardless."""
    return [Move(factor * group.lr, group.lr * group.weight_decay) for group in groups]


def proximal_moves(factor: Scalar, groups: Sequence[GroupSums]) -> list[Move]:
    """Return the moves of x <- (x - factor c m / D) / (1 + c wd)."""
    return [Move(factor * group.lr / group.shrink, 1 - 1 / group.shrink) for group in groups]


def ngn_moves(loss: Scalar, groups: Sequence[GroupSums], *, coupled: bool = False) -> list[Move]:
    """Return the NGN step; `coupled` makes it allow for what the weight decay does to the loss."""
    if not coupled:
        return decoupled_moves(ngn_factor(loss, full_descent(groups)), groups)
    remaining = positive_part(2 * loss - decay_descent(groups))
    return proximal_moves(ratio(remaining, 2 * loss + proximal_descent(groups)), groups)
