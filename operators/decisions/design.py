"""Experimental design: the sensors that are expected to tell most about the parameter."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data import InputError, Prior, Space
from dinokit.data.model import Model
from dinokit.data.store.results import write_arrays, write_columns
from dinokit.data.support.limits import require_memory
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.decisions.candidates import Sites, find_sites
from dinokit.operators.decisions.conditioning import Posteriors, choose
from dinokit.operators.decisions.controls import Controls, range_of
from dinokit.operators.decisions.networks import is_quick
from dinokit.operators.decisions.responses import (
    OperatorResponse,
    Response,
    TrueResponse,
    held_prior,
    sized_spaces,
)
from dinokit.operators.decisions.sampling import usable_rows
from dinokit.operators.decisions.settings import DesignSettings
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models

_OPERATOR_SAMPLES, _TRUE_SAMPLES, _LARGEST_DENSE = 128, 32, 1024


@dataclass(frozen=True, repr=False)
class Design:
    """What `design` returns. Entry k of a curve is for the first k new sensors, from k = 0.

    The curves include the sensors that exist. They are measured on draws that had no part in the
    choice, and on the true model if there is one.

        >>> from dinokit.pde import load_problem
        >>> problem = load_problem("wells", cells=4)
        >>> found = design(problem, sensors=2, noise=0.01, samples=2, solves=2)
        >>> found.information.shape
        (3,)
        >>> found.save_sensors("sensors.csv")
    """

    sensors: np.ndarray
    """Those that exist, then the new ones, the most useful first: points, or numbers of outputs."""
    existing: int
    candidates: np.ndarray
    information: np.ndarray
    """The expected information gain, in nats."""
    variance_removed: np.ndarray
    """The expected share of the prior's variance that the data remove."""
    standard_error: np.ndarray
    """That of the criterion's curve."""
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"Design({self.summary})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an HDF5 file with each array under its name here, and `summary` as an attribute."""
        names = "sensors", "candidates", "information", "variance_removed", "standard_error"
        arrays = {name: getattr(self, name) for name in names}
        write_arrays(Path(path), arrays, summary=json.dumps(self.summary))

    def save_sensors(self, path: str | os.PathLike[str]) -> None:
        """Write all sensors as a CSV file that `Sensors` reads."""
        if self.sensors.ndim == 1:
            write_columns(Path(path), None, {"output": self.sensors})
        else:
            write_columns(Path(path), self.sensors, {})


def design(
    model: Operator | Model,
    *,
    sensors: int,
    noise: ArrayLike | Mapping[str, ArrayLike],
    candidates: Any = None,
    existing: Any = None,
    known: Mapping[str, ArrayLike] | None = None,
    correct: Model | None = None,
    prior: Prior | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Design:
    """Choose `sensors` places at which to measure the outputs of an operator or a true `model`.

    The criterion is that of the model's linearization, averaged over draws from the prior. `noise`
    is the readings' standard deviation: one number, one for each output, or one for each part by
    name. `candidates` and `existing` are points, or CSV files of them. The candidates are by
    default the model's own sensors or nodes. `known` fixes parts by name. Other controls vary over
    their range, but count as known. The true model `correct` judges an operator's choice. `prior`
    replaces the model's. `settings` are those of `DesignSettings`.

        >>> from dinokit.pde import load_problem
        >>> design(load_problem("wells", cells=4), sensors=3, noise=0.01, solves=4).sensors.shape
        (3, 2)
    """
    s, models = DesignSettings(**settings), Models(model, correct, prior)
    if not isinstance(sensors, int | np.integer) or sensors < 1:
        raise InputError(f"`sensors` is {sensors!r:.60}. Give how many to choose, 1 or more.")
    parameters, outputs = sized_spaces(models)
    sites, taken = find_sites(outputs, s.parts, noise, candidates, existing)
    if sensors > len(sites) - taken:
        raise InputError(
            f"{sensors} sensors cannot be chosen among {len(sites) - taken} candidates"
            f"{' besides those that exist' * bool(taken)}. Ask for fewer, or give more candidates."
        )
    draws = _Draws(models, parameters, dict(known or {}), progress)
    for_choosing, for_judging = np.random.default_rng(s.seed).spawn(2)
    samples = s.samples or (_OPERATOR_SAMPLES if is_quick(models.operator) else _TRUE_SAMPLES)
    by_variance, first = s.criterion == "variance", draws.responses[0]
    start = draws.posteriors(first, sites, samples, for_choosing, "Linearizing", by_variance)
    allowed = np.arange(len(sites)) >= taken
    start = start.given_all(range(taken))
    new = choose(start, allowed, sensors, lambda done: progress("Choosing", done, sensors))
    progress("Choosing", sensors, sensors)
    chosen, fresh = sites.take([*range(taken), *new]), s.solves if models.truth else samples
    judged = draws.posteriors(draws.responses[-1], chosen, fresh, for_judging, "Judging", True)
    gains = [(judged.information, judged.removed)]
    for sensor in range(len(chosen)):
        judged = judged.given(sensor)
        gains.append((judged.information, judged.removed))
    curves = np.array(gains[taken:]).transpose(1, 0, 2)
    information, removed = curves.mean(axis=2)
    errors = scipy.stats.sem(curves[int(by_variance)], axis=1)
    summary = {"model": models.label, "criterion": s.criterion, "new_sensors": len(new)}
    summary |= {"existing_sensors": taken, "candidates": len(sites) - taken}
    summary |= {"information_gain": float(information[-1]), "variance_removed": float(removed[-1])}
    summary |= {"standard_error": float(errors[-1]), "samples": samples, "fresh_samples": fresh}
    return Design(chosen.places, taken, sites.places[taken:], information, removed, errors, summary)


class _Draws:
    """Linearizes the models at draws from the prior. `responses` has any operator first."""

    def __init__(
        self, models: Models, parameters: Space, known: dict[str, Any], progress: Progress
    ) -> None:
        prior, self._progress, self._controls = models.require_prior(), progress, None
        if not prior.is_smooth:
            raise InputError("Sensors are chosen by derivatives. Give the level set a `width`.")
        if names := [part.name for part in parameters if part.control and part.name not in known]:
            self._controls = Controls(parameters, range_of(models), names)
            known |= self._controls.space.split(self._controls.centre)
        if set(known) == set(parameters.names):
            raise InputError("Every part is known or a control, so sensors have nothing to tell.")
        self._whole, held = range_of(models), held_prior(prior, parameters, known)
        self._metric = _variance_metric(held, parameters)
        self.responses: list[Response] = []
        if models.operator is not None:
            self.responses.append(OperatorResponse(models.operator, held, self._controls))
        if models.truth is not None:
            self.responses.append(
                TrueResponse(models.truth, held, self._controls, models.outputs().size)
            )

    def posteriors(
        self,
        response: Response,
        sites: Sites,
        count: int,
        rng: np.random.Generator,
        stage: str,
        with_variance: bool,
    ) -> Posteriors:
        """Return the posteriors without data, in the directions that the sites can see."""
        matrix, directions = _factored(sites.readings @ response.decoder)
        (rows, depth), block = matrix.shape, matrix.shape[0] // len(sites)
        rank = min(depth, response.space.size)
        require_memory(
            8 * (count * (2 * depth * rank + 6 * rows * block) + 4 * depth * response.space.size),
            f"{count} samples of {len(sites):,} candidates",
            "Give fewer candidates or `samples`.",
        )
        jacobians, weights = np.full((count, depth, rank), np.nan), []
        weigh = _weigher(response.space, self._metric) if with_variance else None
        for n in range(count):
            x, c = rng.standard_normal(response.space.size), np.empty(0)
            if self._controls is not None:
                c = self._whole.sample(rng)[self._controls.entries]
            if (white := response.white_rows(x, c, directions)) is not None:
                vectors, triangle = scipy.linalg.qr(white.T, mode="economic", check_finite=False)
                jacobians[n] = triangle.T
                if weigh is not None and np.isfinite(triangle).all():
                    weights.append(weigh(vectors.T))
            self._progress(stage, n + 1, count)
        usable = usable_rows(jacobians.reshape(count, -1), "among the draws from the prior")
        return Posteriors(
            jacobians[usable], matrix, len(sites), np.array(weights) if weigh else None
        )


def _factored(matrix: Any) -> tuple[Any, np.ndarray]:
    """Split a matrix into another one times as few dense rows as can be, which are derived."""
    rows, columns = matrix.shape
    require_memory(16 * min(rows, columns) * columns, "So many candidates", "Give fewer.")
    if rows > columns:
        return matrix, np.eye(columns)
    return scipy.sparse.eye_array(rows, format="csr"), scipy.sparse.coo_array(matrix).toarray()


def _variance_metric(prior: Prior, parameters: Space) -> scipy.sparse.csr_array:
    """Return the inner product in which the random parts have equal variances that sum to 1."""
    latent, matrices = prior.latent, []
    for part in parameters:
        if latent.deviations[part.entries].any():
            matrix = parameters.inner_product_of(part)
            matrices.append(matrix / _total_variance(latent, matrix))
    return sum(matrices) / len(matrices)


def _total_variance(latent: Any, matrix: Any) -> float:
    """Return the trace of S^T M S, exactly for a short white noise, and else from 256 probes."""
    probes = np.eye(latent.size) if latent.size <= _LARGEST_DENSE else None
    if probes is None:
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (256, latent.size)) / 16
    fields = latent.apply_root(probes).T
    return float(np.vdot(fields, matrix @ fields))


def _weigher(space: Coordinates, metric: Any) -> Callable[[np.ndarray], np.ndarray]:
    """Return the map from rows of white noise to the inner products of their departures."""

    def products(rows: np.ndarray) -> np.ndarray:
        return (fields := space.departures(rows)) @ (metric @ fields.T)

    if space.size > _LARGEST_DENSE:
        return products
    whole = products(np.eye(space.size))
    return lambda rows: rows @ whole @ rows.T
