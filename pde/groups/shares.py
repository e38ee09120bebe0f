"""Each rank's share of a problem, cut to fit the same problem on the whole mesh.

A share takes the whole parameter. Its outputs and derivatives are terms that add up, over the
ranks, to the whole problem's. So they come in the order that a single rank would give them.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from dolfinx import fem
from scipy import sparse

from dinokit.data import InputError, Part
from dinokit.pde.fem.base import WeakFormProblem
from dinokit.pde.fem.discretized import Discretized
from dinokit.pde.fem.distributed import Postponed, sharing_of
from dinokit.pde.fem.parameter_parts import Field, ParameterPart, Placed, as_part
from dinokit.pde.fem.priors import BiLaplacianPrior
from dinokit.pde.groups.numbering import Cells, Numbering, find_pieces


class Outline:
    """What the shares need of the whole problem. It holds none of FEniCSx's objects."""

    def __init__(self, whole: WeakFormProblem) -> None:
        is_linear = all(one.matrix is not None for one in whole._observed.values())
        if (
            whole._state.is_complex
            or not is_linear
            or not all(isinstance(one, fem.DirichletBC) for one in whole.dirichlet)
        ):
            raise InputError(
                "`ranks_per_sample` does not take complex forms, nonlinear outputs, periodic "
                "boundaries, zero means or pinned values. Give each sample one rank."
            )
        cells: dict[int, Cells] = {}
        self.state = Numbering(whole.state_space, cells)
        self.parts = {
            name: (Numbering(slot.placed.space, cells), slot.placed.expansion)
            for name, slot in whole._parameters.slots.items()
        }
        if any(numbering.has_signs for numbering, _ in self.parts.values()):
            raise InputError("With `ranks_per_sample`, a field needs a Lagrange element.")
        self.observations = {name: one.matrix for name, one in whole._observed.items()}
        self.fields = [
            (Numbering(prior.draws.noise_space, cells), Numbering(prior.space, cells))
            for prior in fields_in(whole.prior)
        ]
        self.centre = getattr(whole.prior, "centre", getattr(whole.prior, "mean", None))


def fields_in(*priors: Any) -> Iterator[BiLaplacianPrior]:
    """Yield the priors within these whose draws take a solve."""
    for prior in priors:
        if isinstance(prior, BiLaplacianPrior):
            yield prior
        elif prior is not None:
            yield from fields_in(*getattr(prior, "priors", ()), getattr(prior, "base", None))


@dataclass(frozen=True, eq=False)
class Places:
    """Where each rank's entries lie in a whole vector. Only the first rank knows them."""

    of_ranks: list[np.ndarray]
    size: int

    def scatter(self, comm: Any, whole: np.ndarray | None) -> np.ndarray:
        """Return this rank's entries of the first rank's vector. Collective."""
        return comm.scatter(None if whole is None else [whole[at] for at in self.of_ranks])

    def gather(self, comm: Any, own: np.ndarray) -> np.ndarray:
        """Return the whole vector on the first rank. Collective."""
        whole = np.empty(self.size)
        for at, values in zip(self.of_ranks, comm.gather(own) or (), strict=True):
            whole[at] = values
        return whole


class Share:
    """The `problem` on this rank's cells, and the `fields` of its prior. Creating is collective."""

    def __init__(
        self,
        comm: Any,
        outline: Outline | None,
        build: Callable[[Any], Any],
        solver: dict[str, Any],
    ) -> None:
        self._comm, self._outline, given = comm, outline, build(comm)
        if not isinstance(given, Postponed):
            raise InputError("With `ranks_per_sample`, the problem must make its mesh on `comm`.")
        arguments = dict(given.keywords)
        space, prior = arguments["state_space"], arguments.pop("prior", None)
        self.state = self._places(lambda whole: whole.state, space)
        if is_named := arguments.get("parameters") is not None:
            parts = {name: as_part(part) for name, part in arguments["parameters"].items()}
        else:
            parts = {"m": Field(arguments["parameter_space"])}
        cut = {name: self._part(name, part.space_on(space.mesh)) for name, part in parts.items()}
        arguments |= {"parameters": cut} if is_named else {"parameter_space": cut["m"]}
        observed = self._observations(sharing_of(space).owned)
        is_several = isinstance(arguments["observation"], Mapping)
        arguments["observation"] = observed if is_several else observed[None]
        self.problem = given.make(**arguments)
        self.problem.solver = self.problem.solver.replace(**solver)
        self.problem.prior = SimpleNamespace(centre=comm.bcast(outline and outline.centre))
        self.fields = [
            (
                own.draws,
                self._places(lambda whole, k=k: whole.fields[k][0], own.draws.noise_space),  # type: ignore[misc]
                self._places(lambda whole, k=k: whole.fields[k][1], own.space),  # type: ignore[misc]
            )
            for k, own in enumerate(fields_in(*(part.prior for part in parts.values()), prior))
        ]
        self._outline = None

    def _places(self, pick: Callable[[Outline], Numbering], space: Any) -> Places:
        whole = None if self._outline is None else pick(self._outline)
        return Places(find_pieces(self._comm, whole, space), 0 if whole is None else whole.size)

    def _part(self, name: str, space: Any) -> ParameterPart:
        places, rows = self._places(lambda whole: whole.parts[name][0], space), None
        if self._outline is not None:
            expansion = self._outline.parts[name][1]
            whole = sparse.eye_array(places.size, format="csr") if expansion is None else expansion
            rows = [whole[at] for at in places.of_ranks]
        return _CutPart(Placed(space, self._comm.scatter(rows)))

    def _observations(self, owned: int) -> dict[str | None, Any]:
        """Each degree of freedom adds to the outputs on the rank that owns it."""
        counts, cuts = self._comm.gather(owned), None
        if self._outline is not None:
            cuts = []
            for at, count in zip(self.state.of_ranks, counts, strict=True):
                pick = sparse.csr_array(
                    (np.ones(count), (at[:count], np.arange(count))), (self.state.size, len(at))
                )
                cuts.append({name: b @ pick for name, b in self._outline.observations.items()})
        return {name: _CutObservation(b) for name, b in self._comm.scatter(cuts).items()}


@dataclass(frozen=True, eq=False)
class _CutPart(ParameterPart):
    placed: Placed
    prior = None

    def space_on(self, mesh: Any) -> Any:
        return self.placed.space

    def place(self, mesh: Any) -> Placed:
        return self.placed

    def describe(self, name: str, placed: Placed, *, by_component: bool) -> list[Part]:
        return [Part(name, placed.size, entries=np.arange(placed.size))]


@dataclass(frozen=True, eq=False)
class _CutObservation:
    matrix: sparse.csr_array

    def discretize(self, state: Any, name: str | None = None) -> Discretized:
        size = self.matrix.shape[0]
        return Discretized(self.matrix, [Part(name or "q", size, entries=np.arange(size))])
