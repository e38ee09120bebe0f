"""A problem as the leader of its group sees it: one model on the whole mesh."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI

from dinokit.data import Description
from dinokit.pde.groups.group import Group, Handle, group_of
from dinokit.pde.groups.shares import Outline, Share, fields_in


class _Built(NamedTuple):
    description: Description
    fingerprint: Any
    prior: Any
    share: Handle


class GroupProblem:
    """The problem that `build(comm)` returns, solved by groups of so many `ranks`.

    Each leader first builds it alone and solves nothing. That gives the description, the prior and
    the order of the nodes, none of which may depend on the number of ranks. `solver` has changes
    to the problem's `SolverSettings`.
    """

    def __init__(self, build: Callable[[Any], Any], solver: dict[str, Any], ranks: int) -> None:
        self._build, self._solver, self.rank_group = build, solver, group_of(ranks)

    @property
    def prior(self) -> Any:
        """The whole problem's prior, whose solves the group shares."""
        return self._built.prior

    def describe(self) -> Description:
        """Return what a dataset keeps of the problem."""
        return self._built.description

    def fingerprint(self) -> Any:
        """Return that of the problem on one rank."""
        return self._built.fingerprint

    def linearize(self, m: np.ndarray) -> GroupLinearization:
        """Solve at `m`, or raise `SolveError`."""
        share = self._built.share
        return GroupLinearization(self.rank_group, share, self.rank_group.make(_solve, share, m))

    @cached_property
    def _built(self) -> _Built:
        self.rank_group.require_leader()
        whole = self._build(MPI.COMM_SELF)
        outline = Outline(whole)
        known = whole.describe(), whole.fingerprint(), whole.prior
        fields = list(fields_in(whole.prior))
        for prior in fields:
            prior.space, prior.draws = None, _GroupDraws(prior.draws.size)
        del whole
        gc.collect()  # The whole mesh goes before the shares come.
        share = self.rank_group.make(Share, self._build, self._solver, first=outline)
        for number, prior in enumerate(fields):
            prior.draws.field = lambda noise, k=number: self.rank_group.call(
                _draw, share, k, first=noise
            )
        return _Built(*known, share)


@dataclass(frozen=True, eq=False)
class GroupLinearization:
    """The solution at one parameter, which stays on the group's ranks."""

    _group: Group
    _share: Handle
    _solution: Handle

    @cached_property
    def value(self) -> np.ndarray:
        """The output q, (dQ,)."""
        return self._group.call(_total, self._solution, "value")

    @property
    def state(self) -> np.ndarray:
        """The degrees of freedom of the solution u, in the order of a single rank."""
        return self._group.call(_state, self._share, self._solution)

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a vector (dM,) or a block (dM, k)."""
        return self._group.call(_total, self._solution, "jvp", dm)

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a vector (dQ,) or a block (dQ, k)."""
        return self._group.call(_total, self._solution, "vjp", w)

    def jacobian(self) -> np.ndarray:
        """Return J, (dQ, dM)."""
        return self._group.call(_total, self._solution, "jacobian")


@dataclass
class _GroupDraws:
    """Takes the place of a prior's `FieldDraws`. It stays behind when the prior is sent away."""

    size: int
    field: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {"size": self.size}


def _solve(comm: Any, _: None, share: Share, m: np.ndarray) -> Any:
    return share.model.linearize(m)


def _total(comm: Any, _: None, solution: Any, name: str, *arguments: Any) -> np.ndarray:
    member = getattr(solution, name)
    term = np.array(member(*arguments) if callable(member) else member, np.float64, order="C")
    comm.Reduce(term if comm.rank else MPI.IN_PLACE, None if comm.rank else term)
    return term


def _state(comm: Any, _: None, share: Share, solution: Any) -> np.ndarray:
    return share.state.gather(comm, solution.state)


def _draw(comm: Any, noise: np.ndarray | None, share: Share, number: int) -> np.ndarray:
    draws, of_noise, of_field = share.fields[number]
    return of_field.gather(comm, draws.field(of_noise.scatter(comm, noise)))
