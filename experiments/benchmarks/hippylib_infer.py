"""hIPPYlib's MAP points and Laplace variances on `wells`. As a script: from one file to another."""

import sys
import time
from typing import Any

import hippylib
import numpy as np

from dinokit.experiments.benchmarks.hippylib_presets import wells


def invert(model: Any, observations: np.ndarray, noise: float) -> dict[str, np.ndarray]:
    """Solve for each row of `observations`, with hIPPYlib's Newton-CG at its default tolerances.

    The times leave out the prior's variance, which all problems share.
    """
    prior, found = model.prior, []
    prior_variance = prior.pointwise_variance(method="Exact").get_local()
    model.problem.solveFwd(model.generate_vector(hippylib.STATE), _start(model))  # Compiles.
    for values in observations:
        observe(model, values, noise)
        start = time.perf_counter()
        m, removed = _map_and_variance_reduction(model, len(values))
        found.append((m, prior_variance - removed, time.perf_counter() - start))
    maps, variances, seconds = map(np.array, zip(*found, strict=True))
    nodes = model.problem.Vh[hippylib.PARAMETER].tabulate_dof_coordinates()
    return {"maps": maps, "variances": variances, "seconds": seconds, "nodes": nodes}


def observe(model: Any, values: np.ndarray, noise: float) -> None:
    """Give the model's misfit its data."""
    model.misfit.d.set_local(values)
    model.misfit.d.apply("")
    model.misfit.noise_variance = noise**2


def _start(model: Any) -> list[Any]:
    state, adjoint = (model.generate_vector(kind) for kind in (hippylib.STATE, hippylib.ADJOINT))
    return [state, model.prior.mean.copy(), adjoint]


def _map_and_variance_reduction(model: Any, rank: int) -> tuple[np.ndarray, np.ndarray]:
    gaussian, removed = laplace(model, rank), model.generate_vector(hippylib.PARAMETER)
    gaussian.Hlr.LowRankHinv.get_diagonal(removed)
    return gaussian.mean.get_local(), removed.get_local()


def laplace(model: Any, rank: int, steps: int = 50) -> Any:
    """Return the Gaussian at the MAP point, which may take so many Newton steps."""
    options = hippylib.ReducedSpaceNewtonCG_ParameterList()
    options["print_level"], options["max_iter"] = -1, steps
    solver = hippylib.ReducedSpaceNewtonCG(model, options)
    point = solver.solve(_start(model))
    # Its line search may also end the run, once the cost changes less than its solver's error.
    if not solver.converged and solver.it >= options["max_iter"]:
        raise RuntimeError(f"hIPPYlib did not converge in {solver.it} iterations.")
    m, prior = point[hippylib.PARAMETER], model.prior
    model.setPointForHessianEvaluations(point, gauss_newton_approx=True)
    # The Hessian has one direction for each sensor, so more probes would only cost time.
    probes = hippylib.MultiVector(m, rank)
    hippylib.parRandom.normal(1.0, probes)
    hessian = hippylib.ReducedHessian(model, misfit_only=True)
    values, vectors = hippylib.doublePassG(hessian, prior.R, prior.Rsolver, probes, rank)
    gaussian = hippylib.GaussianLRPosterior(prior, values, vectors)
    gaussian.mean = m
    return gaussian


if __name__ == "__main__":
    given = np.load(sys.argv[1])
    results = invert(wells(int(given["cells"])), given["observations"], float(given["noise"]))
    np.savez(sys.argv[2], **results)  # type: ignore[arg-type]
