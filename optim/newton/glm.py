"""Generalised linear models, whose derivatives are a few products with the data matrix."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..arguments import check_choice, check_not_negative
from .objectives import Objective, Point

Elementwise = Callable[[Tensor, Tensor], Tensor]

_GRAM_BLOCK = 128
_CACHED_BYTES_PER_THREAD = 1 << 21


class Family(NamedTuple):
    """A sample's loss as a function of its prediction z and target y, and its derivatives in z."""

    loss: Elementwise
    first: Elementwise
    second: Elementwise

    @classmethod
    def of(cls, loss: Elementwise) -> Family:
        def derivative(function: Elementwise) -> Elementwise:
            return torch.func.grad(lambda z, y: function(z, y).sum())

        return cls(loss, derivative(loss), derivative(derivative(loss)))


# The logistic family's targets are signs, which keeps well-classified samples accurate.
_FAMILIES = {
    "logistic": Family(
        lambda z, y: -torch.nn.functional.logsigmoid(y * z),
        lambda z, y: -y * torch.sigmoid(-y * z),
        lambda z, y: torch.sigmoid(z) * torch.sigmoid(-z),
    ),
    "gaussian": Family(
        lambda z, y: (z - y).square() / 2, lambda z, y: z - y, lambda z, y: torch.ones_like(z)
    ),
    "poisson": Family(lambda z, y: z.exp() - y * z, lambda z, y: z.exp() - y, lambda z, y: z.exp()),
}


class GeneralizedLinearModel(Objective):
    """mean_i loss(<a_i, x> + x_0, y_i) + l2 |x|^2 / 2, for the rows a_i of `features`.

    `family` is "logistic" (targets 0 and 1, or -1 and 1), "gaussian" (half the squared error),
    "poisson" (log link), or a function `loss(z, y)` that acts elementwise. With `intercept`, x_0 is
    a last, unpenalised entry of x.

    >>> from dinokit.optim import minimize
    >>> features, targets = torch.tensor([[1.0], [2.0]]), torch.tensor([3.0, 6.0])
    >>> minimize(GeneralizedLinearModel(features, targets, family="gaussian")).x.round()
    tensor([3.])
    """

    def __init__(
        self,
        features: Any,
        targets: Any,
        *,
        family: Literal["logistic", "gaussian", "poisson"] | Elementwise = "logistic",
        l2: float = 0.0,
        intercept: bool = False,
    ) -> None:
        if hasattr(features, "toarray") or getattr(features, "layout", None) in _SPARSE:
            raise ValueError("`features` must be dense: use `.toarray()` or `.to_dense()`.")
        super().__init__((features, targets))
        features, targets = (tensor.detach() for tensor in self.data)
        if features.ndim != 2 or targets.ndim != 1:
            raise ValueError(
                "`features` must be (samples, d) and `targets` (samples,), but they are "
                f"{tuple(features.shape)} and {tuple(targets.shape)}."
            )
        check_not_negative("l2", l2)
        if features.dtype not in (torch.float32, torch.float64):
            features = features.double()
        targets = targets.to(features)
        if callable(family):
            self.family = Family.of(family)
        else:
            check_choice("family", family, tuple(_FAMILIES))
            self.family = _FAMILIES[family]
        if family == "logistic":
            targets = _signs(targets)
        elif family == "poisson" and (targets < 0).any():
            raise ValueError(f"Poisson targets cannot be negative, but one is {targets.min():g}.")
        self.data, self.intercept = [features, targets], intercept
        self.penalty = features.new_full((features.shape[1] + intercept,), l2)
        self.penalty[features.shape[1] :] = 0

    def predict(self, x: Tensor) -> Tensor:
        """Return z for every sample."""
        return self._times(self.data[0], x)

    def at(self, x: Tensor) -> Point:
        return _PointWithPredictions(self, x, *self._sweep(x, x.new_zeros(self.samples)))

    def _times(self, rows: Tensor, x: Tensor) -> Tensor:
        return rows @ x[:-1] + x[-1] if self.intercept else rows @ x

    def _sweep(self, move: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the move adds to z, and the sum of a_i loss'(z_i) after it.

        Each run of rows serves both while it is in the cache, so memory is read only once.
        """
        features, targets = self.data
        cached = _CACHED_BYTES_PER_THREAD * torch.get_num_threads() // max(features[0].nbytes, 1)
        count = max(cached, 1) if features.is_cpu else self.samples
        changes, total = [], features.new_zeros(features.shape[1])
        for rows, z, y in zip(
            *(t.split(count) for t in (features, predictions, targets)), strict=True
        ):
            changes.append(self._times(rows, move))
            total.addmv_(rows.T, self.family.first(z + changes[-1], y))
        return torch.cat(changes), total

    def mean_hessian(self, x: Tensor) -> Tensor:
        rows, targets = self.data
        weights = self.family.second(self.predict(x), targets) / self.samples
        if self.intercept:
            rows = torch.nn.functional.pad(rows, (0, 1), value=1.0)
        # Torch has no symmetric product, so multiply out the blocks of one triangle.
        hessian = x.new_empty(len(x), len(x))
        for start in range(0, len(x), _GRAM_BLOCK):
            stop = start + _GRAM_BLOCK
            strip = (rows[:, start:stop] * weights[:, None]).T @ rows[:, start:]
            hessian[start:stop, start:], hessian[start:, start:stop] = strip, strip.T
        hessian.diagonal().add_(self.penalty)
        return hessian

    def starting_point(self, x0: Tensor | None) -> Tensor:
        if x0 is None:
            return torch.zeros_like(self.penalty)
        if x0.shape != self.penalty.shape:
            raise ValueError(
                f"`x0` must have the shape {tuple(self.penalty.shape)}, but has {tuple(x0.shape)}."
            )
        return x0.to(self.penalty)


class _PointWithPredictions(Point):
    """Keeps z, so that a line search reads the data matrix once, however long it backtracks.

    `total` is the sum of a_i loss'(z_i), where that is already known.
    """

    def __init__(
        self,
        model: GeneralizedLinearModel,
        x: Tensor,
        predictions: Tensor,
        total: Tensor | None = None,
    ) -> None:
        super().__init__(model, x)
        self._predictions, self._total = predictions, total

    @cached_property
    def value(self) -> float:
        model = self.objective
        losses = model.family.loss(self._predictions, model.data[1])
        return float(losses.mean() + model.penalty @ self.x.square() / 2)

    @cached_property
    def _residuals(self) -> Tensor:
        return self.objective.family.first(self._predictions, self.objective.data[1])

    @cached_property
    def gradient(self) -> Tensor:
        model = self.objective
        total = self._residuals @ model.data[0] if self._total is None else self._total
        if model.intercept:
            total = torch.cat([total, self._residuals.sum()[None]])
        return total / model.samples + model.penalty * self.x

    def variance(self) -> float:
        model = self.objective
        lengths = torch.linalg.vector_norm(model.data[0], dim=1).square() + model.intercept
        mean = self.gradient - model.penalty * self.x
        spread = self._residuals.square() @ lengths - model.samples * mean @ mean
        return max(float(spread), 0.0) / max(model.samples - 1, 1)

    def along(self, direction: Tensor) -> Callable[[float], Point]:
        change, total = self.objective._sweep(direction, self._predictions)
        return lambda length: _PointWithPredictions(
            self.objective,
            self.x + length * direction,
            self._predictions + length * change,
            total if length == 1 else None,
        )


_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def _signs(labels: Tensor) -> Tensor:
    found = set(labels.unique().tolist())
    if not (found <= {0, 1} or found <= {-1, 1}):
        raise ValueError(
            f"Logistic targets must be 0 and 1, or -1 and 1, but include {sorted(found)[:5]}. "
            "Pass `targets == label` for the label of the positive class."
        )
    return torch.where(labels > 0, 1.0, -1.0).to(labels)
