"""Gaussian random fields."""

import math
from functools import cached_property
from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy import sparse

from dinokit.data import InputError, SparsePrior
from dinokit.data.prior import entrywise
from dinokit.pde.fem.assembly import VectorAssembler, assemble_matrix, assemble_vector
from dinokit.pde.fem.distributed import sharing_of
from dinokit.pde.fem.spaces import as_function, size_of
from dinokit.pde.linear.choice import choose_solver
from dinokit.pde.linear.interface import Factor


class BiLaplacianPrior(SparsePrior):
    """N(mean, K^-1 M K^-1), with M the mass matrix and K the matrix of

        gamma (Theta grad a, grad b) + delta (a, b) + sqrt(gamma delta) / 1.42 (a, b)_boundary.

    Give `gamma` and `delta`, or the `variance` and `correlation_length` that the field has away
    from the boundary. The last term, the Robin term, keeps the variance from doubling there.
    `anisotropy` is Theta. `mean` is a number, nodal values or a function of points. The components
    of a vector field are independent, and each of the four coefficients may be a list with a value
    for each. `petsc` chooses a solver for K, as in `SolverSettings`.

        >>> from dolfinx import mesh
        >>> from mpi4py import MPI
        >>> nodes = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, 4, 4), ("P", 1))
        >>> prior = BiLaplacianPrior(nodes, variance=0.25, correlation_length=0.5, mean=-1.0)
        >>> prior.sample(np.random.default_rng(0)).shape
        (25,)
    """

    stored_as = SparsePrior

    def __init__(
        self,
        space: fem.FunctionSpace,
        *,
        gamma: ArrayLike | None = None,
        delta: ArrayLike | None = None,
        variance: ArrayLike | None = None,
        correlation_length: ArrayLike | None = None,
        anisotropy: ArrayLike | None = None,
        mean: Any = 0.0,
        robin: bool = True,
        petsc: str = "",
    ) -> None:
        self.space: Any = space
        mesh = space.mesh
        if space.ufl_element().is_mixed or space.ufl_element().sobolev_space.name != "H1":
            raise InputError("The bi-Laplacian prior needs a continuous space, such as ('P', 1).")
        theta = _anisotropy(anisotropy, mesh.geometry.dim)
        shape = space.ufl_element().reference_value_shape
        given = {"gamma": gamma, "delta": delta, "variance": variance}
        known = _for_each_component(shape, **given, correlation_length=correlation_length)
        self.gamma, self.delta = _coefficients(known, theta, mesh.topology.dim)

        def times(factors: np.ndarray, field: Any) -> Any:
            return ufl.elem_mult(fem.Constant(mesh, factors), field)

        a, b = ufl.TrialFunction(space), ufl.TestFunction(space)
        dx = ufl.dx(degree=2 * space.ufl_element().embedded_superdegree)
        flux = ufl.dot(ufl.grad(times(self.gamma, a)), fem.Constant(mesh, theta))
        leakage = robin * np.sqrt(self.gamma * self.delta) / 1.42
        self.mass = assemble_matrix(ufl.inner(a, b) * dx)
        stiffness = assemble_matrix(
            (ufl.inner(flux, ufl.grad(b)) + ufl.inner(times(self.delta, a), b)) * dx
            + ufl.inner(times(leakage, a), b) * ufl.ds
        )
        self.draws: Any = FieldDraws(space, stiffness, dx, petsc)
        if mesh.comm.size > 1:  # A rank's share only draws, and the whole prior does all else.
            self.mass = stiffness = sparse.eye_array(size_of(space), format="csr")
        super().__init__(as_function(space, mean).x.array.copy(), stiffness, self.mass)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one field, as nodal values (dM,)."""
        return self.mean + self.draws.field(rng.standard_normal(self.draws.size))

    def _solve(self, block: np.ndarray) -> np.ndarray:
        if not isinstance(self.draws, FieldDraws):
            return super()._solve(block)
        identity = sparse.eye_array(self.size, format="csc")
        return self.draws.factor.solve_and_apply(identity, np.asarray(block, dtype=np.float64))


class FieldDraws:
    """Solves K a = R w for white noise w, which has a number at each quadrature point.

    R weighs each basis function at these points so that R R^T is the mass matrix.
    """

    def __init__(
        self, space: fem.FunctionSpace, stiffness: sparse.csr_array, dx: ufl.Measure, petsc: str
    ) -> None:
        self._space, self._stiffness, self._dx, self._petsc = space, stiffness, dx, petsc

    @cached_property
    def noise_space(self) -> fem.FunctionSpace:
        """The space of w."""
        mesh, shape = self._space.mesh, self._space.ufl_element().reference_value_shape
        degree = self._dx.metadata()["quadrature_degree"]
        element = basix.ufl.quadrature_element(mesh.basix_cell(), value_shape=shape, degree=degree)
        return fem.functionspace(mesh, element)

    @cached_property
    def size(self) -> int:
        """The length of w."""
        return size_of(self.noise_space)

    def field(self, noise: np.ndarray) -> np.ndarray:
        """Return a."""
        values, scales, load = self._load
        np.multiply(noise, scales, out=values)
        return self.factor.solve(load.assemble())

    @cached_property
    def factor(self) -> Factor:
        """That of K."""
        stiffness, sharing = self._stiffness, sharing_of(self._space)
        # A group is short of memory, and a draw adds just one solve to those of its sample.
        solves, unknowns = 1 if sharing.comm else math.inf, np.arange(sharing.size)
        solver = choose_solver(stiffness, unknowns, self._petsc, sharing=sharing, solves=solves)
        return solver.factor(stiffness.data)

    @cached_property
    def _load(self) -> tuple[np.ndarray, np.ndarray, VectorAssembler]:
        """The values of a function, their factors on w, and the assembler that then gives R w."""
        noise, sharing = as_function(self.noise_space, 1.0), sharing_of(self.noise_space)
        weights = assemble_vector(ufl.inner(noise, ufl.TestFunction(self.noise_space)) * self._dx)
        weights[sharing.owned :] = 1.0
        if sharing.total((weights <= 0).any()):
            raise InputError(
                "The prior's quadrature on this mesh has weights that are not positive. Check the "
                "mesh for flat cells, or use a space of another degree."
            )
        load = VectorAssembler(ufl.inner(noise, ufl.TestFunction(self._space)) * self._dx)
        return noise.x.array, weights**-0.5, load


def _anisotropy(anisotropy: ArrayLike | None, dimension: int) -> np.ndarray:
    theta = np.eye(dimension) if anisotropy is None else np.array(anisotropy, dtype=np.float64)
    if (
        theta.shape != (dimension, dimension)
        or not np.allclose(theta, theta.T, rtol=1e-12, atol=0)
        or np.linalg.eigvalsh(theta)[0] <= 0
    ):
        raise InputError(
            f"The anisotropy {theta.tolist()} must be a symmetric positive definite "
            f"{dimension} x {dimension} matrix."
        )
    return theta


def _for_each_component(shape: tuple[int, ...], **given: Any) -> dict[str, np.ndarray]:
    known = {name: value for name, value in given.items() if value is not None}
    if set(known) not in ({"gamma", "delta"}, {"variance", "correlation_length"}):
        raise InputError("Give the prior gamma and delta, or variance and correlation_length.")
    arrays = entrywise(math.prod(shape), **{name: np.ravel(value) for name, value in known.items()})
    for name, array in zip(known, arrays, strict=True):
        if not (array > 0).all():
            raise InputError(f"The prior's {name} is {known[name]}. It must be positive.")
    return {name: array.reshape(shape)[()] for name, array in zip(known, arrays, strict=True)}


def _coefficients(
    known: dict[str, np.ndarray], theta: np.ndarray, dimension: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return gamma and delta. The field is a Matern field of smoothness 2 - dimension / 2."""
    if "gamma" in known:
        return known["gamma"], known["delta"]
    variance, length = known["variance"], known["correlation_length"]
    smoothness = 2 - dimension / 2
    kappa = math.sqrt(8 * smoothness) / length
    # On a surface in space, Theta's mean stretch stands for that within the surface.
    stretch = math.sqrt(np.linalg.det(theta)) ** (dimension / len(theta))
    volume = (4 * math.pi) ** (dimension / 2) * stretch
    gamma = np.sqrt(math.gamma(smoothness) / (volume * variance)) / kappa**smoothness
    return gamma, gamma * kappa**2
