"""The reasons not to trust a posterior, in words for its user."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from dinokit.data import InputError
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.gauss_newton import Minimum

_IMPLAUSIBLE = 1e-6
_FEWEST_EFFECTIVE_SAMPLES, _LARGEST_R_HAT = 100, 1.05
_LEAST_LAPLACE_ERROR = 3.0


def doubts_about(at: Minimum, count: int, summary: dict[str, Any]) -> Iterator[str]:
    """Judge the MAP point `at` for so many observations, and the figures of a summary."""
    # For a linear model, twice the smallest cost is chi-squared with one degree per observation.
    if 2 * at.cost > scipy.special.chdtri(count, _IMPLAUSIBLE):
        yield (
            f"The observations do not fit the model and its prior: chi-squared is "
            f"{2 * at.cost:.3g} for {count} values. Check their order and units, and that the "
            "noise is not understated."
        )
    if at.doubt and summary["method"] != "mcmc":
        yield at.doubt
    if not summary["found_all_modes"]:
        yield (
            f"{summary['starts']} starts found {summary['modes']} modes, some only once, so there "
            "may be more. Raise `starts`."
        )
    yield from (_of_chains if summary["method"] == "mcmc" else _of_gaussians)(summary)


def _of_gaussians(summary: dict[str, Any]) -> Iterator[str]:
    if summary["modes"] > 1:
        weights = ", ".join(f"{weight:.2g}" for weight in summary["mode_weights"][:6])
        yield (
            f"The posterior has {summary['modes']} modes, with weights of about {weights}. `map` "
            "is the highest, and `modes` has them all. The method mcmc weighs them exactly."
        )
    error = summary["laplace_error"]
    limit = max(_LEAST_LAPLACE_ERROR, summary["informed_directions"])
    if summary["method"] == "laplace" and (error is None or error > limit):
        cause = "have no solution" if error is None else f"are {error:.3g} off in log density"
        yield (
            f"The posterior is far from Gaussian: half of the Gaussian's samples {cause}. Use the "
            "method mcmc."
        )


def _of_chains(summary: dict[str, Any]) -> Iterator[str]:
    if summary.get("operator_helped") is False:
        yield (
            f"After {summary['refinement_solves']} solves to train it on, the operator is still "
            "too far from the true problem to help, so the chains ran on the true problem alone."
        )
    if summary.get("failed_solves"):
        yield (
            f"{summary['failed_solves']} of {summary['true_solves']} solves failed. The chains "
            "sample the posterior only where the solver finds a solution."
        )
    size, r_hat = summary["smallest_effective_samples"], summary["largest_r_hat"] or float("inf")
    if size < _FEWEST_EFFECTIVE_SAMPLES or r_hat > _LARGEST_R_HAT:
        yield (
            f"The chains have not mixed: {size:.0f} effective samples and an R-hat of "
            f"{r_hat:.2f}, where {_FEWEST_EFFECTIVE_SAMPLES} and {_LARGEST_R_HAT} are wanted. "
            "Raise `draws`."
        )


def require_within_reach(space: Coordinates, x: np.ndarray) -> None:
    """Refuse a best fit at which a log-normal part leaves the range of floating-point numbers."""
    mask = space.prior.logarithmic
    if mask is not None and np.abs(space.latent(x)[mask]).max() > 300:
        raise InputError(
            "The observations are far from anything that the model gives: fitting them takes a "
            f"parameter {np.linalg.norm(x):.2g} standard deviations from the prior's centre. Check "
            "their order and units."
        )
