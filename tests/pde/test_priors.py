import tracemalloc

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI

from dinokit.data import InputError
from dinokit.pde import BiLaplacianPrior
from dinokit.pde.fem.spaces import plain_mesh


def space(cells):
    return fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, cells, cells), ("P", 1))


def test_samples_have_the_dense_covariance_and_the_mean_field():
    nodes = space(3)
    options = {"anisotropy": [[2, 0.5], [0.5, 1]], "mean": lambda x: 3 * x[0]}
    prior, rng = BiLaplacianPrior(nodes, gamma=0.2, delta=1.5, **options), np.random.default_rng(0)
    inverse = np.linalg.inv(prior.stiffness.toarray())
    covariance = inverse @ prior.mass @ inverse
    assert prior.variance() == pytest.approx(covariance.diagonal())
    samples = np.array([prior.sample(rng) for _ in range(20000)])
    white = (samples - 3 * nodes.tabulate_dof_coordinates()[:, 0]) @ np.linalg.cholesky(
        np.linalg.inv(covariance)
    )
    assert white.mean(axis=0) == pytest.approx(0, abs=0.03)
    assert np.cov(white.T) == pytest.approx(np.eye(16), abs=0.04)


def test_variance_and_correlation_length_hold_in_the_interior():
    nodes = space(48)
    prior = BiLaplacianPrior(nodes, variance=2.5, correlation_length=0.25)
    x = nodes.tabulate_dof_coordinates()[:, :2]
    centre, other = (np.argmin(np.abs(x - p).sum(axis=1)) for p in ((0.5, 0.5), (0.75, 0.5)))
    inverse = np.linalg.solve(prior.stiffness.toarray(), np.eye(len(x))[:, [centre, other]])
    covariance = inverse.T @ prior.mass @ inverse
    assert covariance[0, 0] == pytest.approx(2.5, rel=0.05)
    assert covariance[0, 1] / 2.5 == pytest.approx(0.14, abs=0.01)  # sqrt(8) K_1(sqrt(8)).


def test_a_surface_in_space_has_the_variance_of_the_plane():
    plain = plain_mesh((flat := space(6)).mesh)
    points, cells = plain.points, plain.cells
    domain = ufl.Mesh(basix.ufl.element("P", "triangle", 1, shape=(3,)))
    tilted = points @ [[0.6, 0, 0.8], [0, 1, 0]]
    surface = mesh.create_mesh(MPI.COMM_SELF, cells.astype(np.int64), domain, tilted)
    found, wanted = (
        np.sort(BiLaplacianPrior(nodes, variance=2, correlation_length=0.5).variance())
        for nodes in (fem.functionspace(surface, ("P", 1)), flat)
    )
    assert found == pytest.approx(wanted)


def test_the_variance_of_a_quadratic_vector_field():
    prior = BiLaplacianPrior(fem.functionspace(space(4).mesh, ("P", 2, (2,))), gamma=0.1, delta=1)
    inverse = np.linalg.inv(prior.stiffness.toarray())
    assert prior.variance() == pytest.approx((inverse @ prior.mass @ inverse).diagonal(), rel=1e-10)


def test_each_component_has_its_own_variance_and_length():
    nodes, options = space(4), {"variance": [4e22, 1e-20], "correlation_length": [0.5, 0.2]}
    both = BiLaplacianPrior(fem.functionspace(nodes.mesh, ("P", 1, (2,))), **options).variance()
    for i in range(2):
        alone = BiLaplacianPrior(nodes, **{name: pair[i] for name, pair in options.items()})
        assert both[i::2] == pytest.approx(alone.variance(), rel=1e-10, abs=0)


def test_memory_is_linear_in_the_nodes():
    def peak(cells):
        nodes = space(cells)
        tracemalloc.start()
        BiLaplacianPrior(nodes, gamma=0.1, delta=1.0).sample(np.random.default_rng(0))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(4)  # Loads the compiled code.
    assert peak(128) < 5.5 * peak(64)


@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 1},
        {"gamma": -1, "delta": 1},
        {"gamma": 1, "delta": 1, "variance": 1},
        {"gamma": 1, "delta": 1, "anisotropy": [[1, 2], [2, 1]]},
        {"gamma": 1, "delta": 1, "mean": [1, 2, 3]},
    ],
)
def test_bad_priors_are_refused(options):
    with pytest.raises(InputError):
        BiLaplacianPrior(space(2), **options)
