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
from dinokit.pde.fem.constraints import ZeroMean
from dinokit.pde.fem.discretized import Discretized, Nonlinear
from dinokit.pde.fem.distributed import Postponed, sharing_of
from dinokit.pde.fem.experiments import Experiments
from dinokit.pde.fem.known_values import arrays_of, is_among
from dinokit.pde.fem.parameter_parts import Field, ParameterPart, Placed, as_part
from dinokit.pde.fem.priors import BiLaplacianPrior
from dinokit.pde.generation.ranks import together
from dinokit.pde.groups.numbering import Cells, Numbering, find_pieces


class Outline:
    """What the shares need of the whole problem.

    It holds none of FEniCSx's objects, unless an output is not linear.
    """

    def __init__(self, model: Any) -> None:
        whole = model.problem if isinstance(model, Experiments) else model
        _require_support(model, whole)
        cells: dict[int, Cells] = {}
        self.state = Numbering(whole.state_space, cells)
        self.is_complex = whole._state.is_complex
        self.parts = {
            name: (Numbering(slot.placed.space, cells), slot.placed.expansion)
            for name, slot in whole._parameters.slots.items()
        }
        if any(numbering.has_signs for numbering, _ in self.parts.values()):
            raise InputError("With `ranks_per_sample`, a field needs a Lagrange element.")
        self.observations = {
            name: one if one.matrix is None else Discretized(one.matrix, one.parts)
            for name, one in whole._observed.items()
        }
        self.fields = [
            (Numbering(prior.draws.noise_space, cells), Numbering(prior.space, cells))
            for prior in fields_in(whole.prior)
        ]
        self.centre = getattr(whole.prior, "centre", getattr(whole.prior, "mean", None))


def _require_support(model: Any, whole: Any) -> None:
    if not isinstance(whole, WeakFormProblem):
        raise InputError("`ranks_per_sample` needs a Problem, a TransientProblem or Experiments.")
    if not all(isinstance(one, fem.DirichletBC | ZeroMean) for one in whole.dirichlet):
        raise InputError(
            "`ranks_per_sample` does not take periodic boundaries or pinned values. Give each "
            "sample one rank."
        )
    varied = arrays_of(*getattr(model, "_targets", ()))
    if any(is_among(array, whole._observed_arrays) for array in varied):
        raise InputError("With `ranks_per_sample`, no output may hold what an experiment sets.")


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
        """Return the whole vector, or several in turn, on the first rank. Collective."""
        pieces = comm.gather(own)
        if pieces is None:
            return own[:0]
        whole = np.empty((len(own) // len(self.of_ranks[0]), self.size), dtype=own.dtype)
        for at, values in zip(self.of_ranks, pieces, strict=True):
            whole[:, at] = values.reshape(len(whole), -1)
        return whole.ravel()

    def in_pairs(self) -> Places:
        """Return the places of the real and imaginary parts of these entries."""
        return Places([(2 * at[:, None] + (0, 1)).ravel() for at in self.of_ranks], 2 * self.size)


class Share:
    """The `model` on this rank's cells, and the `fields` of its prior. Creating is collective."""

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
        self.state, owned = self._places(lambda whole: whole.state, space), sharing_of(space).owned
        if comm.bcast(outline and outline.is_complex):
            self.state, owned = self.state.in_pairs(), 2 * owned
        if is_named := arguments.get("parameters") is not None:
            parts = {name: as_part(part) for name, part in arguments["parameters"].items()}
        else:
            parts = {"m": Field(arguments["parameter_space"])}
        cut = {name: self._part(name, part.space_on(space.mesh)) for name, part in parts.items()}
        arguments |= {"parameters": cut} if is_named else {"parameter_space": cut["m"]}
        observed = self._observations(owned)
        is_several = isinstance(arguments["observation"], Mapping)
        arguments["observation"] = observed if is_several else observed[None]
        problem = given.make(**arguments)
        problem.solver = problem.solver.replace(**solver)
        problem.prior = SimpleNamespace(centre=comm.bcast(outline and outline.centre))
        self.model = given.then(problem)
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
        comm, size, counts = self._comm, self.state.size, self._comm.gather(owned)
        picks = [
            sparse.csr_array((np.ones(count), (at[:count], np.arange(count))), (size, len(at)))
            for at, count in zip(self.state.of_ranks, counts or (), strict=True)
        ]
        wholes = {} if self._outline is None else self._outline.observations
        kinds = comm.bcast({name: (one.size, one.matrix is None) for name, one in wholes.items()})
        cuts: dict[str | None, Any] = {}
        for name, (rows, is_nonlinear) in kinds.items():
            whole, parts = wholes.get(name), [Part(name or "q", rows, entries=np.arange(rows))]
            if is_nonlinear:
                on_first = _OnFirstRank(comm, whole, rows, self.state, picks)
                cuts[name] = _CutObservation(Nonlinear(None, parts, (), [on_first]))
            else:
                matrix = comm.scatter(whole and [whole.matrix @ pick for pick in picks])
                cuts[name] = _CutObservation(Discretized(matrix, parts))
        return cuts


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
    cut: Discretized

    def discretize(self, *_: Any) -> Discretized:
        return self.cut


@dataclass(frozen=True, eq=False)
class _OnFirstRank:
    """Outputs that are not linear, which the first rank finds from the whole state."""

    comm: Any
    whole: Discretized | None
    rows: int
    state: Places
    picks: list[sparse.csr_array]

    def value(self, u: np.ndarray, m: np.ndarray) -> np.ndarray:
        whole, u = self.whole, self.state.gather(self.comm, u)
        return together(self.comm, lambda: whole.value(u, m) if whole else np.zeros(self.rows))

    def derivatives(self, u: np.ndarray, m: np.ndarray) -> tuple[Any, sparse.csr_array | None]:
        u, cuts = self.state.gather(self.comm, u), None
        by_m: sparse.csr_array | None = sparse.csr_array((self.rows, len(m)))
        if self.whole is not None:
            by_state, by_m = self.whole.derivatives(u, m)
            cuts = [by_state @ pick for pick in self.picks]
        return self.comm.scatter(cuts), by_m
