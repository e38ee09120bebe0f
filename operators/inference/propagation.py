"""Forward uncertainty: the distribution of the outputs under the prior."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dinokit.data import Description, DinokitError
from dinokit.data.gaussian import GaussianPrior
from dinokit.data.model import Model
from dinokit.data.store.results import write_arrays
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.inference.control_variates import Estimates, controlled, plain
from dinokit.operators.inference.settings import PropagationSettings
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models, require_outputs, try_to_solve

_log = logging.getLogger(__name__)
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 1024, 2**22
_Sampler = Callable[[np.random.Generator], np.ndarray]


@dataclass(frozen=True, repr=False)
class OutputStatistics:
    """The distribution of each output."""

    mean: np.ndarray
    variance: np.ndarray
    quantiles: np.ndarray
    """(levels, dQ)."""
    standard_error: np.ndarray
    """The sampling error of `mean`. Without true solves it leaves out the operator's own."""
    levels: np.ndarray
    description: Description
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"OutputStatistics({self.summary})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an HDF5 file with each array under its name here, and `summary` as an attribute."""
        arrays = {name: getattr(self, name) for name in (*Estimates._fields, "levels")}
        arrays["output_coordinates"] = self.description.output_coordinates
        write_arrays(Path(path), arrays, summary=json.dumps(self.summary))


def propagate(
    model: Operator | Model,
    *,
    correct: Model | None = None,
    prior: GaussianPrior | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> OutputStatistics:
    """Estimate the outputs' means, variances and quantiles by Monte Carlo.

    With the true model as `correct`, the estimates are the true model's, and the operator is their
    control variate. `settings` are those of `PropagationSettings`.
    """
    s, models = PropagationSettings(**settings), Models(model, correct, prior)
    operator, levels = models.operator, np.array(s.quantiles)
    for_solves, for_operator = np.random.default_rng(s.seed).spawn(2)
    summary: dict[str, Any] = {"model": models.label}
    if models.truth is not None:
        true, paired = _solve(models, s.solves, for_solves, progress)
        summary |= {"true_solves": s.solves, "failed_solves": s.solves - len(true)}
    if operator is None:
        found = plain(true, levels)
    else:
        basis, many = operator.output_basis, _evaluate(models, s.samples, for_operator, progress)
        parts, width = [], max(1, _NUMBERS_AT_ONCE // s.samples)
        for start in range(0, len(basis.mean), width):
            own = slice(start, start + width)
            values = (basis.decoder[own] @ many.T).T + basis.mean[own]
            if models.truth is None:
                parts.append(plain(values, levels))
            else:
                parts.append(controlled(true[:, own], paired[:, own], values, levels))
        found = Estimates(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True)))
        summary["surrogate_samples"] = s.samples
        if models.truth is not None and found.standard_error.any():
            worth = found.variance.sum() / np.square(found.standard_error).sum()
            summary["equivalent_true_solves"] = round(float(worth))
    return OutputStatistics(*found, levels, models.description, summary)


def _sampler(models: Models) -> _Sampler:
    """A true model's prior need not be Gaussian."""
    own = getattr(models.truth, "prior", None)
    return (own if models.prior is None and own is not None else models.require_prior()).sample


def _solve(
    models: Models, count: int, rng: np.random.Generator, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true outputs of draws from the prior, and the operator's of the same draws."""
    assert models.truth is not None
    sample, true, paired = _sampler(models), [], []
    for number in range(count):
        if (at_m := try_to_solve(models.truth, m := sample(rng))) is not None:
            true.append(require_outputs(at_m.value, models.output_size or len(at_m.value)))
            if models.operator is not None:
                with torch.no_grad():
                    paired.append(models.operator(m).double().numpy(force=True))
        progress("Solving", number + 1, count)
    if len(true) < max(4, count / 2):
        raise DinokitError(
            f"Only {len(true)} of {count} solves succeeded. Check the problem with `dinokit check`."
        )
    if len(true) < count:
        _log.warning(
            "Warning: %d of %d solves failed and were left out, which may bias the statistics.",
            *(count - len(true), count),
        )
    return np.array(true), np.array(paired)


@torch.no_grad()
def _evaluate(
    models: Models, count: int, rng: np.random.Generator, progress: Progress
) -> np.ndarray:
    """Return reduced outputs. Of a Gaussian prior, only what the operator sees is drawn."""
    operator, sample, rows = models.operator, _sampler(models), []
    assert operator is not None
    surrogate = None if models.prior is None else Surrogate(operator, models.prior)
    for start in range(0, count, _ROWS_AT_ONCE):
        size = min(_ROWS_AT_ONCE, count - start)
        if surrogate is None:
            y = operator.reduced(operator.encode(np.array([sample(rng) for _ in range(size)])))
        else:
            x = surrogate.tensor(rng.standard_normal((size, surrogate.space.size)))
            y = surrogate.values(x, surrogate.dtype)
        rows.append(y.double().numpy(force=True))
        progress("Evaluating", start + size, count)
    return np.concatenate(rows)
