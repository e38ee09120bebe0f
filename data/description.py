"""What a model tells about its spaces, so that nothing after generation needs the model."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy

from dinokit.data.gaussian import IndependentPrior, SparsePrior
from dinokit.data.mesh import Mesh
from dinokit.data.prior import GaussianPrior, Prior
from dinokit.data.space import Part, Space


class Description:
    """A model's spaces `parameters`, `outputs` and `state`, and its `prior`. Any may be None.

        >>> from dinokit.data import UniformPrior
        >>> Description(parameters=Space([Part("loads", 2)]), prior=UniformPrior(0, 1, size=2))
        Description(parameters=Space([<Part loads: 2 numbers>]), prior=UniformPrior)

    Where each space is one quantity, plain arrays will do in their place. The coordinates are
    (entries, dimension), and the components of a vector at one point follow each other. An
    `output_mass` makes the output a field. `mesh_points` and `mesh_cells` are those of a `Mesh`,
    and `prior_mean`, `prior_stiffness` and `prior_weight` those of a `SparsePrior`.
    """

    stored = ("parameters", "outputs", "state", "prior")

    def __init__(
        self,
        parameter_coordinates: np.ndarray | None = None,
        parameter_mass: scipy.sparse.csr_array | None = None,
        output_coordinates: np.ndarray | None = None,
        output_mass: scipy.sparse.csr_array | None = None,
        state_coordinates: np.ndarray | None = None,
        mesh_points: np.ndarray | None = None,
        mesh_cells: np.ndarray | None = None,
        prior_mean: np.ndarray | None = None,
        prior_stiffness: scipy.sparse.csr_array | None = None,
        prior_weight: scipy.sparse.csr_array | None = None,
        *,
        parameters: Space | None = None,
        outputs: Space | None = None,
        state: Space | None = None,
        prior: Prior | None = None,
    ) -> None:
        mesh = None if mesh_points is None or mesh_cells is None else Mesh(mesh_points, mesh_cells)
        if not (prior_mean is None or prior_stiffness is None or prior_weight is None):
            prior = prior or SparsePrior(prior_mean, prior_stiffness, prior_weight)
        output_mesh = None if output_mass is None else mesh
        self.parameters = parameters or _anonymous("m", parameter_coordinates, parameter_mass, mesh)
        self.outputs = outputs or _anonymous("q", output_coordinates, output_mass, output_mesh)
        self.state = state or _anonymous("u", state_coordinates, None, mesh)
        if prior is not None:
            self.parameters = self.parameters or Space([Part("m", prior.dimension)], True)
            prior = prior.broadcast(self.parameters.size)
        self.prior = prior

    def __repr__(self) -> str:
        known = {name: repr(value) for name in self.stored if (value := getattr(self, name))}
        known |= {"prior": type(self.prior).__name__} if self.prior else {}
        return f"Description({', '.join(f'{name}={text}' for name, text in known.items())})"

    def replace(self, **changes: Any) -> Description:
        """Return a copy with other `parameters`, `outputs`, `state` or `prior`."""
        return Description(**({name: getattr(self, name) for name in self.stored} | changes))

    def sized(self, parameters: int, outputs: int) -> SizedDescription:
        """Return a description in which an unknown space is so many anonymous numbers."""
        return SizedDescription(
            parameters=self.parameters or Space([Part("m", parameters)], is_anonymous=True),
            outputs=self.outputs or Space([Part("q", outputs)], is_anonymous=True),
            state=self.state,
            prior=self.prior,
        )

    def difference(self, other: Description) -> str | None:
        """Say how the other's parameters or outputs differ from these, as far as both are known."""
        for side in ("parameters", "outputs"):
            ours, theirs = getattr(self, side), getattr(other, side)
            if ours and theirs and (cause := ours.difference(theirs)):
                what = "mesh or parameter" if side == "parameters" else "set of sensors or mesh"
                return f"another {what}: of its {side}, {cause}"
        return None

    @property
    def jacobian_norm(self) -> str:
        """The name of the norm in which Jacobians are measured."""
        return "Frobenius (no prior)" if self.prior is None else "prior-weighted"

    @property
    def logarithmic(self) -> np.ndarray | None:
        """A mask of the parameter's entries that bases and operators take the logarithm of."""
        return None if self.prior is None else self.prior.logarithmic

    @cached_property
    def spread(self) -> GaussianPrior:
        """The Gaussian whose covariance C weighs Jacobians.

        It stands for the prior. Without one, each entry varies alone by the scale of its part.
        """
        if self.prior is not None:
            return self.prior.gaussian
        assert self.parameters is not None
        return IndependentPrior(0.0, self.parameters.scales)

    @property
    def parameter_coordinates(self) -> np.ndarray | None:
        """The node of each parameter, (dM, dimension), if all have one."""
        return self.parameters.coordinates if self.parameters else None

    @property
    def output_coordinates(self) -> np.ndarray | None:
        """The sensor or the node of each output, (dQ, dimension), if all have one."""
        return self.outputs.coordinates if self.outputs else None

    @property
    def state_coordinates(self) -> np.ndarray | None:
        """The node of each entry of the state, if all have one."""
        return self.state.coordinates if self.state else None

    @property
    def parameter_mass(self) -> scipy.sparse.csr_array | None:
        """The parts' own inner products as one matrix, if any part has a mass matrix."""
        return _mass(self.parameters)

    @property
    def output_mass(self) -> scipy.sparse.csr_array | None:
        """The same for the outputs."""
        return _mass(self.outputs)

    @property
    def mesh_points(self) -> np.ndarray | None:
        """The points of the state's mesh, or else of the first field's."""
        return self._mesh.points if self._mesh else None

    @property
    def mesh_cells(self) -> np.ndarray | None:
        """The cells of that mesh."""
        return self._mesh.cells if self._mesh else None

    @property
    def prior_mean(self) -> np.ndarray | None:
        """The prior's mean."""
        return None if self.prior is None else self.prior.mean

    @property
    def prior_stiffness(self) -> scipy.sparse.csr_array | None:
        """K, if the prior is a `SparsePrior`."""
        return getattr(self.prior, "stiffness", None)

    @property
    def prior_weight(self) -> scipy.sparse.csr_array | None:
        """W, if the prior is a `SparsePrior`."""
        return getattr(self.prior, "weight", None)

    @property
    def _mesh(self) -> Mesh | None:
        parts = [
            part for space in (self.state, self.parameters, self.outputs) for part in space or ()
        ]
        return next((mesh for part in parts if (mesh := (part.nodal or part).mesh)), None)


class SizedDescription(Description):
    """The description of a dataset or an operator, whose parameters and outputs are known."""

    stored_as = Description
    parameters: Space
    outputs: Space

    def replace(self, **changes: Any) -> SizedDescription:
        return super().replace(**changes).sized(0, 0)


def _anonymous(name: str, coordinates: Any, mass: Any, mesh: Mesh | None) -> Space | None:
    if coordinates is None:
        return None if mass is None else Space([Part(name, int(mass.shape[0]), mass=mass)], True)
    nodes = np.asarray(coordinates, dtype=np.float64).reshape(len(coordinates), -1)
    run = int(np.argmax(np.append((nodes != nodes[0]).any(axis=1), True)))
    is_vector = len(nodes) % run == 0 and np.array_equal(nodes, nodes[::run].repeat(run, axis=0))
    components = run if is_vector else 1
    points = np.ascontiguousarray(nodes[::components])
    return Space([Part(name, len(nodes), points, components, mass, mesh)], is_anonymous=True)


def _mass(space: Space | None) -> scipy.sparse.csr_array | None:
    if space is None or all(part.mass is None for part in space):
        return None
    return sum(space.inner_product_of(part) for part in space)
