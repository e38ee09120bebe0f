"""The average of sampled Hessians, and the safeguarded solve with it."""

import math
from typing import Literal, get_args

import torch
from torch import Tensor

from ..arguments import check_choice, require

Weighting = Literal["weighted", "uniform", "power", "none"]


def check_averaging(weighting: str, power: float, min_eigenvalue: float | None) -> None:
    check_choice("weighting", weighting, get_args(Weighting))
    require("power", power, 1 <= power < math.inf, "finite and at least 1")
    if min_eigenvalue is not None:
        require("min_eigenvalue", min_eigenvalue, 0 < min_eigenvalue < math.inf, "positive")


def averaged(
    average: Tensor | None, hessian: Tensor, k: int, weighting: Weighting, power: float
) -> Tensor:
    """Return r M + (1 - r) H_k, with r = w_(k-1) / w_k and r = 0 for k = 0.

    w_k is k + 1 ("uniform"), (k + 1)^power ("power") or (k + 1)^ln(k + 3) ("weighted").
    """
    if average is None or k == 0 or weighting == "none":
        return hessian

    def log_weight(j: int) -> float:
        exponent = {"uniform": 1.0, "power": power, "weighted": math.log(j + 3)}[weighting]
        return exponent * math.log(j + 1)

    return torch.lerp(hessian, average, math.exp(log_weight(k - 1) - log_weight(k)))


def safeguarded_solve(matrix: Tensor, gradient: Tensor, min_eigenvalue: float | None) -> Tensor:
    """Return M^-1 g, with M's eigenvalues e replaced by |e| + pos(mu - min |e|).

    A Cholesky test skips the eigendecomposition when no eigenvalue is below mu. Without a given
    mu = `min_eigenvalue`, a matrix that is positive definite beyond rounding is used as it is, and
    any other gets mu = |g|, which bounds the step by 1 and vanishes at a solution.
    """
    diagonal, rounding = matrix.diagonal(), torch.finfo(matrix.dtype).eps ** 0.85
    shifted = matrix.clone()
    # Relative to each diagonal entry, so that the units of the unknowns do not matter.
    shifted.diagonal().sub_(rounding * diagonal if min_eigenvalue is None else min_eigenvalue)
    if torch.linalg.cholesky_ex(shifted).info == 0:
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            half = torch.linalg.solve_triangular(factor, gradient[:, None], upper=False)
            return torch.linalg.solve_triangular(factor.mT, half, upper=True)[:, 0]
    values, vectors = torch.linalg.eigh(matrix)
    values = values.abs()
    floor = min_eigenvalue or max(
        float(gradient.norm()), rounding * float(values.max()), torch.finfo(matrix.dtype).tiny
    )
    values += (floor - values.min()).clamp(min=0)
    return vectors @ (gradient @ vectors / values)
