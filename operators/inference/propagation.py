"""Forward uncertainty: the distribution of the outputs under the prior."""

import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from dinokit.data import Description, DinokitError, Model, Prior
from dinokit.data.store.results import write_arrays
from dinokit.data.support.limits import require_memory
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.devices import device_for, evaluated, precise_copy
from dinokit.operators.failures import Failures, fit_failures
from dinokit.operators.held_out import reach_of_solves
from dinokit.operators.inference.control_variates import Estimates, controlled, plain
from dinokit.operators.inference.nodal import is_nodal
from dinokit.operators.inference.settings import PropagationSettings
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models, require_outputs, try_to_solve

_log = logging.getLogger(__name__)
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE, _NODAL_SAMPLES = 1024, 2**22, 2000


@dataclass(frozen=True, repr=False)
class OutputStatistics:
    """The distribution of each output.

    >>> from dinokit.pde import load_problem
    >>> problem = load_problem("wells", cells=4)
    >>> found = propagate(problem, solves=20)
    >>> bool((found.quantiles[0] < found.mean).all())
    True
    """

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
    model: Operator | Model | Models,
    *,
    correct: Model | None = None,
    prior: Prior | None = None,
    known: Mapping[str, ArrayLike] | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> OutputStatistics:
    """Estimate the outputs' means, variances and quantiles under the prior, by Monte Carlo.

    With the true model as `correct`, the estimates are the true model's, and the operator is their
    control variate. `prior` and `known` are as for `Inversion`, and `settings` are those of
    `PropagationSettings`. Where solves can fail, the statistics are those of the ones that succeed.

        >>> from dinokit.pde import load_problem
        >>> problem = load_problem("wells", cells=4)
        >>> propagate(problem, solves=20, quantiles=[0.1, 0.9]).quantiles.shape
        (2, 50)
    """
    s = PropagationSettings(**settings)
    models = model if isinstance(model, Models) else Models(model, correct, prior, known)
    operator, levels = models.operator, np.array(s.quantiles)
    if operator is not None:
        rank = len(operator.reduced.offset)
        if "samples" not in settings and is_nodal(operator):
            s = s.replace(samples=_NODAL_SAMPLES)
        require_memory(16 * s.samples * rank, f"{s.samples:,} samples", "Ask for fewer.")
    for_solves, for_operator = np.random.default_rng(s.seed).spawn(2)
    summary: dict[str, Any] = {"model": models.label}
    if models.truth is not None:
        true, z = _solve(models, s.solves, for_solves, progress)
        solved = np.isfinite(true[:, 0])
        summary |= {"true_solves": s.solves, "failed_solves": int(np.sum(~solved))}
    if operator is None:
        found = plain(true[solved], levels)
    else:
        failures = operator.failures
        if failures is None and summary.get("failed_solves"):
            failures = fit_failures(z[solved], z[~solved], solved.sum() / np.sum(~solved))
        network = precise_copy(operator, device_for(operator, _ROWS_AT_ONCE))
        reach = np.inf if failures is None else reach_of_solves(operator)
        draws = _draw(models, s.samples, for_operator, progress)
        many = np.vstack([_values(network, rows, failures, reach) for rows in draws])
        many, basis = many[np.isfinite(many).all(axis=1)], operator.output_basis
        _require_enough(len(many), s.samples, "draws have a solution, as far as the operator knows")
        paired = None if models.truth is None else _values(network, z, failures, reach)
        parts, width = [], max(1, _NUMBERS_AT_ONCE // s.samples)
        for own in (slice(start, start + width) for start in range(0, len(basis.mean), width)):
            values = (basis.decoder[own] @ many.T).T + basis.mean[own]
            if paired is None:
                parts.append(plain(values, levels))
            else:
                pairs = true[:, own], (basis.decoder[own] @ paired.T).T + basis.mean[own]
                parts.append(controlled(*pairs, values, s.samples, levels))
        found = Estimates(*(np.concatenate(part, axis=-1) for part in zip(*parts, strict=True)))
        summary |= {"surrogate_samples": s.samples, "foreseen_failures": s.samples - len(many)}
        if paired is not None and (varies := found.standard_error > 0).any():
            worth = found.variance[varies] / np.square(found.standard_error[varies])
            summary["equivalent_true_solves"] = round(float(np.median(worth)))
    for doubt in (*models.doubts(), *_failure_note(summary)):
        _log.warning("Warning: %s", doubt)
    return OutputStatistics(*found, levels, models.description, summary)


def _sampler(models: Models) -> Callable[[np.random.Generator], np.ndarray]:
    """A true model's prior may be any object that has `sample`."""
    own = getattr(models.truth, "prior", None)
    return (own if models.prior is None and own is not None else models.require_prior()).sample


def _solve(
    models: Models, count: int, rng: np.random.Generator, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Return the true outputs of draws from the prior, NaN if failed, and the operator's inputs."""
    assert models.truth is not None
    sample, size, true, z = _sampler(models), models.output_size, [], []
    basis = models.operator and models.operator.input_basis
    for number in range(count):
        at_m = try_to_solve(models.truth, m := sample(rng))
        true.append(None if at_m is None else require_outputs(at_m.value, size))
        size = size if at_m is None else len(at_m.value)
        z += [basis.encode(m)] if basis else []
        progress("Solving", number + 1, count)
    _require_enough(sum(q is not None for q in true), count, "solves succeeded")
    return np.array([np.full(size or 0, np.nan) if q is None else q for q in true]), np.array(z)


def _draw(
    models: Models, count: int, rng: np.random.Generator, progress: Progress
) -> Iterator[np.ndarray]:
    """Yield the operator's inputs. Of a `Prior`, only what the operator sees is drawn."""
    operator = models.operator
    assert operator is not None
    sample, basis = _sampler(models), operator.input_basis
    prior, cpu = models.prior, torch.device("cpu")
    surrogate = None if prior is None else Surrogate(operator, prior, device=cpu)
    for start in range(0, count, _ROWS_AT_ONCE):
        size = min(_ROWS_AT_ONCE, count - start)
        if surrogate is None:
            yield basis.encode(np.array([sample(rng) for _ in range(size)]))
        else:
            x = surrogate.tensor(rng.standard_normal((size, surrogate.space.size)))
            yield surrogate.inputs(x).numpy()
        progress("Evaluating", start + size, count)


def _values(
    network: nn.Module, z: np.ndarray, failures: Failures | None, reach: float
) -> np.ndarray:
    """Return reduced outputs, which are NaN where a solve is foreseen to fail."""
    y = evaluated(network, z)
    if failures is None:
        return y
    return np.where(failures.foresee(z, y, reach)[:, None], np.nan, y)


def _require_enough(count: int, total: int, what: str) -> None:
    if count < max(min(4, total), total / 2):
        raise DinokitError(
            f"Only {count} of {total} {what}. Check the prior, and run `dinokit check`."
        )


def _failure_note(summary: dict[str, Any]) -> Iterator[str]:
    ending = "The statistics are those of the parameters that have a solution."
    if failed := summary.get("failed_solves"):
        yield f"{failed} of {summary['true_solves']} solves failed. {ending}"
    elif failed := summary.get("foreseen_failures"):
        share = failed / summary["surrogate_samples"]
        yield f"The operator expects {share:.1%} of solves to fail. {ending}"
