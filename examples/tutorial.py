"""From a PDE of your own to a posterior: python examples/tutorial.py runs/tutorial"""

import argparse
from pathlib import Path

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI
from ufl import dx, exp, grad, inner

from dinokit.pde import BiLaplacianPrior, Problem, Sensors, boundary_values, generate

NOISE = 0.005


def aquifer(cells=24):
    """Rain falls on an aquifer between two rivers: -div(exp(m) grad u) = 1. Wells measure u."""
    square = mesh.create_unit_square(MPI.COMM_SELF, cells, cells)
    states, parameters = fem.functionspace(square, ("P", 2)), fem.functionspace(square, ("P", 1))

    def residual(u, m, v):
        return (exp(m) * inner(grad(u), grad(v)) - v) * dx

    rivers = boundary_values(states, 0.0, lambda x: np.isclose(x[0], 0) | np.isclose(x[0], 1))
    places = np.linspace(0.1, 0.9, 5)
    return Problem(
        residual,
        state_space=states,
        parameter_space=parameters,
        dirichlet=[rivers],
        prior=BiLaplacianPrior(parameters, variance=0.25, correlation_length=0.6),
        observation=Sensors([(x, y) for x in places for y in places]),
    )


def main(out, cells, samples, draws):
    # Generation needs no torch, so `dinokit generate tutorial.py:aquifer` should not load it.
    from dinokit.operators import Inversion, train

    problem = aquifer(cells)
    data = generate(problem, out / "data", samples=samples)
    result = train(data, out / "model", recipe="fast")
    print(f"output error: {result.test.output_error:.4f}")
    print(f"Jacobian error: {result.test.jacobian_error:.4f}")

    rng = np.random.default_rng(12345)
    truth = problem.prior.sample(rng)
    heads = problem.linearize(truth).value
    observations = heads + NOISE * rng.standard_normal(len(heads))
    np.savetxt(out / "observations.csv", observations)

    quick = Inversion(result.operator).solve(observations, NOISE)
    exact = Inversion(result.operator, correct=problem).solve(
        observations, NOISE, method="mcmc", draws=draws
    )
    exact.save(out / "posterior.h5")

    def relative(m, reference):
        return np.linalg.norm(m - reference) / np.linalg.norm(reference)

    covered = np.abs(truth - exact.mean) < 2 * np.sqrt(exact.variance)
    print(f"surrogate's MAP point against the PDE's: {relative(quick.map, exact.map):.4f}")
    print(f"posterior mean against the true field: {relative(exact.mean, truth):.4f}")
    print(f"share of nodes within two standard deviations: {covered.mean():.4f}")
    print(f"share of proposals accepted: {exact.summary['acceptance']:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--cells", type=int, default=24)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--draws", type=int, default=200)
    main(**vars(parser.parse_args()))
