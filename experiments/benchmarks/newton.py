"""`minimize` against scikit-learn's solvers on ill-conditioned logistic regression."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model._linear_loss import LinearModelLoss

from dinokit.optim import GeneralizedLinearModel, minimize

from .timing import Row

_TARGET = 1e-8
_SOLVERS = ("newton-cholesky", "newton-cg", "lbfgs")


def run(*, quick: bool = False, device: str = "cpu") -> list[Row]:
    """Time each solver from x = 0 until the Euclidean norm of the gradient is 1e-8.

    No tolerance could suit scikit-learn better: it is stopped the moment that it evaluates such a
    gradient. A solver is given up once it has taken half as long again as the best before it.
    """
    features, labels = logistic_problem(*((4000, 50) if quick else (100_000, 1000)))

    def gradient_norm(x: np.ndarray) -> float:
        return float(np.linalg.norm((expit(features @ x) - labels) @ features + x)) / len(labels)

    on_device = torch.as_tensor(features, device=device), torch.as_tensor(labels, device=device)
    start = time.perf_counter()
    model = GeneralizedLinearModel(*on_device, l2=1 / len(labels))
    solution = minimize(model, tolerance=_TARGET).x.cpu().numpy()
    ours = time.perf_counter() - start
    outcomes = {"dinokit minimize": (ours, gradient_norm(solution))}
    best = math.inf
    for solver in _SOLVERS:
        seconds, solution = _scikit_learn(solver, features, labels, patience=1.5 * best)
        norm = gradient_norm(solution)
        outcomes[f"scikit-learn {solver}"] = seconds, norm
        best = min(best, seconds) if norm <= _TARGET else best
    return [
        {
            "solver": name,
            "seconds": seconds,
            "gradient norm": norm,
            "reached 1e-8": "yes" if norm <= _TARGET else "no",
            "times minimize": seconds / ours,
        }
        for name, (seconds, norm) in outcomes.items()
    ]


def logistic_problem(samples: int, unknowns: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return features whose singular values span two decades, and logistic labels.

    The features are rotated, so that rescaling their columns does not undo the conditioning.
    """
    rng = np.random.default_rng(seed)
    rotation, _ = np.linalg.qr(rng.standard_normal((unknowns, unknowns)))
    mixing = np.geomspace(0.1, 10, unknowns)[:, None] * rotation
    features = rng.standard_normal((samples, unknowns)) @ mixing
    truth = rng.standard_normal(unknowns) / math.sqrt(unknowns)
    return features, (rng.random(samples) < expit(features @ truth)).astype(float)


class _Stop(Exception):
    pass


def _scikit_learn(
    solver: str, features: np.ndarray, labels: np.ndarray, patience: float
) -> tuple[float, np.ndarray]:
    """Return the time taken and the last point at which the solver evaluated its gradient."""
    latest = np.zeros(features.shape[1])
    start = time.perf_counter()

    def observe(x: np.ndarray, gradient: np.ndarray) -> None:
        latest[:] = x
        if np.linalg.norm(gradient) <= _TARGET or time.perf_counter() - start > patience:
            raise _Stop

    model = LogisticRegression(solver=solver, C=1, fit_intercept=False, tol=0, max_iter=10**6)
    with _watching_gradients(observe), contextlib.suppress(_Stop), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(features, labels)
    return time.perf_counter() - start, latest


@contextlib.contextmanager
def _watching_gradients(observe: Callable[[np.ndarray, np.ndarray], None]) -> Iterator[None]:
    def watched(name: str, position: int | None) -> Any:
        original = getattr(LinearModelLoss, name)

        def method(self: Any, coef: np.ndarray, *arguments: Any, **options: Any) -> Any:
            result = original(self, coef, *arguments, **options)
            observe(coef, result if position is None else result[position])
            return result

        return mock.patch.object(LinearModelLoss, name, method)

    with (
        watched("gradient", None),
        watched("loss_gradient", 1),
        watched("gradient_hessian", 0),
        watched("gradient_hessian_product", 0),
    ):
        yield
