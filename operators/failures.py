"""Where the true model has no solution, learnt from the samples that failed."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from dinokit.data import Basis, Dataset

_COORDINATES, _CROSSED, _MOST_ROWS, _FOLDS = 64, 4, 2000, 4
_PENALTIES, _DECAYS = (1e-2, 1e-1, 1.0, 10.0), (0.0, 1.0)
_DOUBTFUL = -7.0  # Log-odds: one in a thousand.


class Failures(NamedTuple):
    """A solve fails with the log-odds bias + z linear + z square z, for the first coordinates z."""

    bias: Any
    linear: Any
    square: Any

    def log_odds(self, z: Any) -> Any:
        """Evaluate rows of coordinates. They are arrays or tensors, as the fields here are."""
        first = z[..., : len(self.linear)]
        return self.bias + ((self.linear + first @ self.square) * first).sum(-1)

    def gradient(self, z: np.ndarray) -> np.ndarray:
        """Return the derivative of `log_odds` at one point."""
        own = self.linear + 2 * self.square @ z[: len(self.linear)]
        return np.pad(own, (0, len(z) - len(own)))

    def chances(self, z: np.ndarray) -> np.ndarray:
        """Return the probability of failure of each row."""
        return scipy.special.expit(self.log_odds(z))

    def foresee(self, z: Any, y: Any, reach: float) -> Any:
        """Return which rows fail, given also an operator's reduced outputs y there.

        Solutions often grow without bound towards the edge of where they exist, and beyond it a
        network goes on. So a doubtful row also fails if y is longer than the `reach` of solves.
        """
        odds = self.log_odds(z)
        return (odds > 0) | ((odds > _DOUBTFUL) & ((y * y).sum(-1) > reach**2))


def learn_failures(data: Dataset, inputs: Basis) -> Failures | None:
    """Fit to the solved and the failed samples of a dataset, if it keeps any of the latter."""
    if not (failed := [inputs.encode(rows) for rows in data.failed_parameters()]):
        return None
    solved = [inputs.encode(rows) for rows in data.subset(slice(_MOST_ROWS)).parameters.blocks()]
    return fit_failures(np.vstack(solved), np.vstack(failed), len(data) / len(data.failures))


def fit_failures(solved: np.ndarray, failed: np.ndarray, odds: float) -> Failures:
    """Fit a logistic regression to the coordinates of samples, whose first matter most.

    `odds` is the number of solved samples for each failed one, among all that were tried. The terms
    are the coordinates, their squares, and the products of the first few. Cross-validation chooses
    the penalty, and whether later coordinates get a higher one.
    """
    both = solved[:_MOST_ROWS, :_COORDINATES], failed[:_MOST_ROWS, :_COORDINATES]
    z, labels = np.vstack(both), np.repeat([0.0, 1.0], [len(rows) for rows in both])
    weights = np.where(labels, 1 / len(both[1]), odds / len(both[0]))
    weights, std = weights / weights.mean(), np.where(z.std(axis=0) > 0, z.std(axis=0), 1.0)
    left, right = np.triu_indices(z.shape[1])
    left, right = (side[(left == right) | (right < _CROSSED)] for side in (left, right))
    fold_of = np.arange(len(z)) % _FOLDS

    def terms(decay: float) -> tuple[np.ndarray, np.ndarray]:
        scale = 1 / (std * np.arange(1.0, len(std) + 1) ** decay)
        x = z * scale
        return np.column_stack([np.ones(len(x)), x, x[:, left] * x[:, right] / 4]), scale

    def held_out_loss(choice: tuple[float, float]) -> float:
        x, total = terms(choice[0])[0], 0.0
        for held in (fold_of == fold for fold in range(_FOLDS)):
            logits = x[held] @ _regress(x[~held], labels[~held], weights[~held], choice[1])
            total += weights[held] @ (np.logaddexp(0, logits) - labels[held] * logits)
        return total

    decay, penalty = min(((d, p) for d in _DECAYS for p in _PENALTIES), key=held_out_loss)
    x, scale = terms(decay)
    bias, linear, products = np.split(_regress(x, labels, weights, penalty), [1, 1 + len(std)])
    square = np.zeros((len(std), len(std)))
    square[left, right] = products * scale[left] * scale[right] / 4
    return Failures(bias, linear * scale, (square + square.T) / 2)


def _regress(x: np.ndarray, labels: np.ndarray, weights: np.ndarray, penalty: float) -> np.ndarray:
    ridge = np.append(1e-4, np.full(x.shape[1] - 1, penalty))  # The bias is nearly free.

    def loss(c: np.ndarray) -> tuple[float, np.ndarray]:
        odds = x @ c
        value = weights @ (np.logaddexp(0, odds) - labels * odds) + ridge @ c**2 / 2
        return value, (weights * (scipy.special.expit(odds) - labels)) @ x + ridge * c

    options = {"maxiter": 200}
    return scipy.optimize.minimize(
        loss, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B", options=options
    ).x
