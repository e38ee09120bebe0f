"""Bayesian inversion: observations = q(m) + noise, for any prior and Gaussian noise."""

import itertools
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dinokit.data import Model, Prior
from dinokit.data.covariance import Scatter
from dinokit.data.support.limits import require_memory
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.held_out import HOW_TO_MEASURE, Errors
from dinokit.operators.inference.doubts import doubts_about, require_within_reach
from dinokit.operators.inference.gauss_newton import ConvergenceError
from dinokit.operators.inference.laplace import Laplace, laplace_error, mixture
from dinokit.operators.inference.likelihood import Likelihood, likelihood_of
from dinokit.operators.inference.mcmc.run import run_mcmc
from dinokit.operators.inference.misfit import Misfit, SurrogateMisfit, TrueMisfit
from dinokit.operators.inference.modes import Effort, Mode, Search, spread_starts, weights_of
from dinokit.operators.inference.nodal import NodalModel, is_nodal
from dinokit.operators.inference.posterior import Posterior
from dinokit.operators.inference.settings import InferenceSettings
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.inference.truth import Truth
from dinokit.operators.novelty import FAR, Novelty
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models

_log = logging.getLogger(__name__)
_STEPS_FOR_HINTS = 200  # An operator that is poor at the data has any number of false modes.
_CPU = torch.device("cpu")
_ON_OPERATOR = Effort(tolerance=5e-3, starts=4, starts_for_chains=24, scouts=32, checks=32)
_ON_PROBLEM = Effort(tolerance=1e-4, starts=3, starts_for_chains=5, scouts=4, checks=8)


def infer(
    model: Operator | Model,
    observations: Any,
    noise: Any = None,
    *,
    correct: Model | None = None,
    prior: Prior | None = None,
    known: Mapping[str, ArrayLike] | None = None,
    points: ArrayLike | Mapping[str, ArrayLike] | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Posterior:
    """Solve one inverse problem. `Inversion` explains the arguments, and is quicker for several.

    >>> from dinokit.pde import load_problem
    >>> problem = load_problem("wells", cells=4)
    >>> observations = problem.linearize(problem.prior.mean + 0.3).value
    >>> posterior = infer(problem, observations, 0.01)
    >>> posterior.map.shape, posterior.samples.shape
    ((25,), (100, 25))
    """
    inversion = Inversion(model, correct=correct, prior=prior, known=known)
    return inversion.solve(observations, noise, points=points, progress=progress, **settings)


class Inversion:
    """Inverse problems for an operator or a true `model`, with what they share computed once.

    With the true model as `correct`, the operator only speeds things up: the modes, the Laplace
    approximation and the chains are the true model's. `prior` replaces the model's own. `known`
    gives the values of some parts of the parameter by name, such as the controls. The operator's
    weights are copied when they are first used.

        >>> from dinokit.pde import load_problem
        >>> problem = load_problem("wells", cells=4)
        >>> observations = problem.linearize(problem.prior.mean + 0.3).value
        >>> observations[7] = np.nan  # This sensor is broken.
        >>> Inversion(problem).solve(observations, "2%", method="map").summary["modes"]
        1
    """

    def __init__(
        self,
        model: Operator | Model | Models,
        *,
        correct: Model | None = None,
        prior: Prior | None = None,
        known: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._models = model if isinstance(model, Models) else Models(model, correct, prior, known)
        self._prior = self._models.require_prior()
        self._smooth = self._prior.smoothed()

    def solve(
        self,
        observations: Any,
        noise: Any = None,
        *,
        points: ArrayLike | Mapping[str, ArrayLike] | None = None,
        progress: Progress = no_progress,
        **settings: Any,
    ) -> Posterior:
        """Return the posterior, for `settings` that are those of `InferenceSettings`.

        `observations` has one value for each output, with NaN where one is missing, or comes from
        `read_observations`. If the outputs are a field, they may instead be its values at `points`
        (count, dimension), or at the points given for each of several parts by name. `noise` is a
        standard deviation, one for each observation, a covariance matrix, or a share of each
        observation such as "2%".
        """
        s, start, models = InferenceSettings(**settings), time.perf_counter(), self._models
        s.require_used()
        rows = 3 * s.samples + 8 * (s.chains or 0)
        require_memory(
            8 * rows * self._prior.dimension, "These samples and chains", "Ask for fewer."
        )
        given = likelihood_of(observations, noise, models.description.outputs, points)
        rng, operator = np.random.default_rng(s.seed), models.operator
        summary: dict[str, Any] = {"method": s.method, "model": models.label}
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            misfit, modes = self._find_modes(given, s, rng, summary)
            require_within_reach(misfit.space, modes[0].x)
            parts = self._approximate(misfit, modes, s, rng, summary)
            at, exact = modes[0].at, misfit
            if not self._prior.is_smooth:
                exact = self._misfit(misfit.likelihood, self._prior)
                at = at._replace(outputs=there.outputs()) if (there := exact.at(at.x)) else at
            if s.method == "mcmc":
                helper = None if self._nodal or models.truth is None else operator
                parts |= run_mcmc(helper, exact, modes, s, rng, progress, summary)
        summary["mode_weights"] = parts["mode_weights"].tolist()
        if models.truth is not None:
            truths = {one.truth for one in (misfit, exact) if isinstance(one, TrueMisfit)}
            summary["true_solves"] = sum(truth.solves for truth in truths)
            summary["failed_solves"] = sum(truth.failures for truth in truths)
        warnings = (*doubts_about(at, given.count, summary), *self._doubts(parts["map"], s))
        for warning in warnings:
            _log.warning("Warning: %s", warning)
        summary["seconds"] = time.perf_counter() - start
        return Posterior(
            outputs_at_map=at.outputs,
            fitted=given.observe(at.outputs),
            observations=given.observations,
            observed=given.space,
            noise=given.noise.deviations,
            total_noise=misfit.likelihood.noise.deviations,
            description=models.description,
            summary=summary,
            warnings=warnings,
            **parts,
        )

    @cached_property
    def _surrogates(self) -> dict[Prior, Surrogate]:
        operator = self._models.operator
        assert operator is not None
        return {p: Surrogate(operator, p, device=_CPU) for p in {self._prior, self._smooth}}

    @cached_property
    def _nodal(self) -> NodalModel | None:
        operator = self._models.operator
        return NodalModel(operator) if operator is not None and is_nodal(operator) else None

    @cached_property
    def _errors(self) -> Errors | None:
        operator = self._models.operator
        return None if operator is None or operator.held_out is None else Errors(operator)

    @cached_property
    def _novelty(self) -> Novelty:
        assert self._models.operator is not None
        return Novelty(self._models.operator)

    def _misfit(self, likelihood: Likelihood, prior: Prior) -> SurrogateMisfit | TrueMisfit:
        """Return the misfit of the model that gives the answer."""
        if (truth := self._models.truth) is None:
            return self._operator_misfit(likelihood, prior)
        return TrueMisfit(Truth(truth, prior, likelihood.output_size), likelihood)

    def _operator_misfit(
        self, likelihood: Likelihood, prior: Prior
    ) -> SurrogateMisfit | TrueMisfit:
        if self._nodal is None:
            return SurrogateMisfit(self._surrogates[prior], likelihood)
        return TrueMisfit(Truth(self._nodal, prior, likelihood.output_size), likelihood)

    def _operator_error(self, given: Likelihood) -> Scatter | None:
        return self._errors.scatter(given.matrix, given.is_plausible) if self._errors else None

    def _find_modes(
        self, given: Likelihood, s: InferenceSettings, rng: np.random.Generator, summary: Any
    ) -> tuple[SurrogateMisfit | TrueMisfit, list[Mode]]:
        """Search on the operator, and then on the true model, first from the operator's modes."""
        models, misfit = self._models, None
        hints: list[np.ndarray] = []
        if models.operator is not None and not (self._nodal and models.truth):
            total = given.plus(self._operator_error(given) if s.operator_error else None)
            misfit = self._operator_misfit(total, self._smooth)
            try:
                steps = math.inf if models.truth is None else _STEPS_FOR_HINTS
                modes, search = _search(misfit, [], s, rng, steps)
                summary["surrogate_steps"] = search.steps
                white = np.zeros(self._prior.size)
                hints = [misfit.space.replace(white, mode.x) for mode in modes]
            except ConvergenceError:
                if models.truth is None:
                    raise
        if models.truth is not None:
            misfit = self._misfit(given, self._smooth)
            assert misfit is not None
            modes, search = _search(misfit, hints, s, rng)
            summary["true_steps"] = search.steps
        assert misfit is not None
        residual = modes[0].at.residual
        summary |= {"starts": search.starts, "modes": len(modes)}
        summary["found_all_modes"] = len(modes) == 1 or min(m.arrivals for m in modes) > 1
        summary["rms_residual_over_noise"] = float(np.sqrt(residual @ residual / given.count))
        return misfit, modes

    def _approximate(
        self,
        misfit: Misfit,
        modes: list[Mode],
        s: InferenceSettings,
        rng: np.random.Generator,
        summary: dict[str, Any],
    ) -> dict[str, Any]:
        """Return the fields of a `Posterior` that follow from the modes and their Gaussians."""
        gaussians = [Laplace(misfit.space, mode, self._prior) for mode in modes]
        peaks = np.array([gaussian.peak for gaussian in gaussians])
        parts = {"map": peaks[0], "modes": peaks, "mode_weights": weights_of(modes)}
        summary["informed_directions"] = int(np.sum(gaussians[0].eigenvalues > 1))
        summary["laplace_error"] = laplace_error(misfit, modes[0], rng, _effort(misfit).checks)
        if s.method != "map":
            parts |= {"laplace": gaussians[0], "prior_variance": self._prior_variance.copy()}
        return parts | (mixture(gaussians, modes, rng, s.samples) if s.method == "laplace" else {})

    @cached_property
    def _prior_variance(self) -> np.ndarray:
        return self._prior.variance()

    def _doubts(self, m: np.ndarray, s: InferenceSettings) -> Iterator[str]:
        yield from self._models.doubts()
        if self._models.truth is not None:
            if self._nodal:
                yield (
                    "A full-resolution operator takes about as long as a solve, so the true "
                    "problem was used alone. One between reduced bases would speed this up."
                )
            return
        if self._errors is None and s.operator_error:
            yield (
                "This operator does not know its errors, so the posterior leaves them out and may "
                f"be too narrow. {HOW_TO_MEASURE}"
            )
        if self._novelty.distances(m[None])[0] > FAR:
            yield (
                "The MAP point is far outside the operator's training distribution, where the "
                "operator may be wrong. Correct it with the true model."
            )


def _effort(misfit: Misfit) -> Effort:
    return _ON_OPERATOR if isinstance(misfit, SurrogateMisfit) else _ON_PROBLEM


def _search(
    misfit: Misfit,
    hints: Sequence[np.ndarray],
    s: InferenceSettings,
    rng: np.random.Generator,
    steps: float = math.inf,
) -> tuple[list[Mode], Search]:
    """Return the modes. Chains need only be near one, so for them no search fails by its steps."""
    effort = _effort(misfit)
    tolerance, for_chains = s.map_tolerance or effort.tolerance, s.method == "mcmc"
    search = Search(misfit, rng, tolerance=tolerance, max_steps=s.map_steps, rank=s.hessian_rank)
    fewest = s.starts or (effort.starts_for_chains if for_chains else effort.starts)
    starts = itertools.chain(hints, spread_starts(misfit, effort.scouts * fewest, rng))
    search.run(starts, fewest, s.starts or 16 * fewest, steps)
    return search.modes(strict=not for_chains), search
