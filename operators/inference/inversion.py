"""Bayesian inversion: observations = q(m) + noise, with Gaussian noise and a Gaussian prior."""

import logging
import time
from functools import cached_property
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import ArrayLike

from dinokit.data.gaussian import GaussianPrior
from dinokit.data.model import Model
from dinokit.data.noise import Noise
from dinokit.data.readers.observations import checked_observations
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.curvature import spectrum
from dinokit.operators.inference.gauss_newton import ConvergenceError, Minimum, gauss_newton
from dinokit.operators.inference.laplace import Laplace
from dinokit.operators.inference.mcmc.run import run_mcmc
from dinokit.operators.inference.misfit import Misfit, SurrogateMisfit, TrueMisfit
from dinokit.operators.inference.posterior import Posterior
from dinokit.operators.inference.settings import InferenceSettings
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.novelty import FAR, Novelty
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models

_log = logging.getLogger(__name__)
_SURROGATE_TOLERANCE, _TRUE_TOLERANCE = 5e-3, 1e-4
_IMPLAUSIBLE = 1e-6
_FEWEST_EFFECTIVE_SAMPLES, _LARGEST_R_HAT = 100, 1.05


def infer(
    model: Operator | Model,
    observations: ArrayLike,
    noise: ArrayLike,
    *,
    correct: Model | None = None,
    prior: GaussianPrior | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Posterior:
    """Solve one inverse problem. See `Inversion`, which is quicker for several."""
    inversion = Inversion(model, correct=correct, prior=prior)
    return inversion.solve(observations, noise, progress=progress, **settings)


class Inversion:
    """Inverse problems for an operator or a true model, with what they share computed once.

    With the true model as `correct`, the operator only speeds things up: the MAP point, the
    Laplace approximation and the chains are the true model's. `prior` replaces the model's own.
    The operator's weights are copied when they are first used.
    """

    def __init__(
        self,
        model: Operator | Model,
        *,
        correct: Model | None = None,
        prior: GaussianPrior | None = None,
    ) -> None:
        self._models = Models(model, correct, prior)
        self._prior = self._models.require_prior()

    def solve(
        self,
        observations: ArrayLike,
        noise: ArrayLike,
        *,
        progress: Progress = no_progress,
        **settings: Any,
    ) -> Posterior:
        """Return the posterior for one value per output, and the noise's standard deviation.

        `noise` is one number or one per output. `settings` are those of `InferenceSettings`.
        """
        s, start = InferenceSettings(**settings), time.perf_counter()
        s.require_used()
        data = checked_observations(_as_array(observations), self._models.output_size)
        sigma = Noise(_as_array(noise), len(data)).deviations
        rng = np.random.default_rng(s.seed)
        with torch.inference_mode(False), torch.autocast(self._device_type, enabled=False):
            misfit, at, summary = self._find_map(data, sigma, s)
            parts: dict[str, Any] = {"map": misfit.space.parameters(at.x)}
            if s.method != "map":
                found = spectrum(at.sensitivity, s.hessian_rank, rng)
                laplace = Laplace(misfit.space, at.x, found)
                summary["informed_directions"] = int(np.sum(found.eigenvalues > 1))
                parts |= {"laplace": laplace, "prior_variance": self._prior.variance()}
            if s.method == "laplace":
                parts |= {"mean": laplace.mean, "variance": laplace.variance}
                parts["samples"] = laplace.sample(rng, s.samples)
            if s.method == "mcmc":
                draws, record = run_mcmc(self._models.operator, misfit, at, found, s, rng, progress)
                parts |= draws._asdict()
                summary |= record
            outputs = data + sigma * misfit.whole_residual(at.x, at.residual)
        if isinstance(misfit, TrueMisfit):
            summary |= {"true_solves": misfit.solves, "failed_solves": misfit.failures}
        warnings = tuple(self._doubts(at, parts["map"], len(data), summary))
        for warning in warnings:
            _log.warning("Warning: %s", warning)
        summary["seconds"] = time.perf_counter() - start
        return Posterior(
            outputs_at_map=outputs,
            observations=data,
            noise=sigma,
            description=self._models.description,
            summary=summary,
            warnings=warnings,
            **parts,
        )

    @property
    def _device_type(self) -> str:
        operator = self._models.operator
        return "cpu" if operator is None else operator.input_mean.device.type

    @cached_property
    def _surrogate(self) -> Surrogate:
        assert self._models.operator is not None
        return Surrogate(self._models.operator, self._prior)

    @cached_property
    def _novelty(self) -> Novelty:
        assert self._models.operator is not None
        is_own = self._models.has_operators_prior
        return Novelty(self._models.operator, prior=self._prior if is_own else None)

    def _find_map(
        self, data: np.ndarray, sigma: np.ndarray, s: InferenceSettings
    ) -> tuple[Misfit, Minimum, dict[str, Any]]:
        models, white = self._models, np.zeros(self._prior.size)
        summary: dict[str, Any] = {"method": s.method, "model": models.label}
        misfit: Misfit
        if models.operator is not None:
            misfit, space = SurrogateMisfit(self._surrogate, data, sigma), self._surrogate.space
            tolerance = s.map_tolerance or _SURROGATE_TOLERANCE
            try:
                origin = np.zeros(space.size)
                at = gauss_newton(misfit, origin, tolerance=tolerance, max_steps=s.map_steps)
                summary["surrogate_steps"] = at.steps
                white = white if models.truth is None else at.x @ space.basis
            except ConvergenceError:
                if models.truth is None:
                    raise
        if models.truth is not None:
            misfit = TrueMisfit(models.truth, Coordinates(self._prior), data, sigma)
            starts = np.array([white, np.zeros_like(white)])
            if white.any():  # A poor operator may lead to a worse start than the prior's mean.
                costs = misfit.evaluate(torch.from_numpy(starts), gradients=False)[0].numpy()
                white = starts[np.argmin(costs + np.square(starts).sum(axis=1) / 2)]
            tolerance = s.map_tolerance or _TRUE_TOLERANCE
            at = gauss_newton(misfit, white, tolerance=tolerance, max_steps=s.map_steps)
            summary["true_steps"] = at.steps
        summary["rms_residual_over_noise"] = float(np.sqrt(at.residual @ at.residual / len(data)))
        return misfit, at, summary

    def _doubts(self, at: Minimum, m: np.ndarray, size: int, summary: dict[str, Any]) -> list[str]:
        doubts = []
        # For a linear model, twice the smallest cost is chi-squared with one degree per output.
        if (cost := at.residual @ at.residual + at.x @ at.x) > scipy.special.chdtri(
            size, _IMPLAUSIBLE
        ):
            doubts.append(
                f"The observations do not fit the model and its prior: chi-squared is {cost:.3g} "
                f"for {size} values. Check their order and units, and that the noise is neither "
                "understated nor below the model's own error."
            )
        if self._models.truth is None and self._novelty.distances(m[None])[0] > FAR:
            doubts.append(
                "The MAP point is far outside the operator's training distribution, where the "
                "operator may be wrong. Correct it with the true model."
            )
        if summary.get("failed_solves") and summary["method"] == "mcmc":
            doubts.append(
                f"{summary['failed_solves']} of {summary['true_solves']} solves failed. The chains "
                "sample the posterior only where the solver finds a solution."
            )
        if summary["method"] == "mcmc" and (
            summary["smallest_effective_samples"] < _FEWEST_EFFECTIVE_SAMPLES
            or (summary["largest_r_hat"] or np.inf) > _LARGEST_R_HAT
        ):
            doubts.append(
                f"The chains have not mixed: {summary['smallest_effective_samples']:.0f} effective "
                f"samples and an R-hat of {summary['largest_r_hat'] or np.inf:.2f}, where "
                f"{_FEWEST_EFFECTIVE_SAMPLES} and {_LARGEST_R_HAT} are wanted. Raise `draws`."
            )
        return doubts


def _as_array(values: Any) -> Any:
    return values.detach().cpu().double().numpy() if isinstance(values, torch.Tensor) else values
