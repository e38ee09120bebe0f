"""What the finite-element code needs on a mesh that is spread over several ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from dolfinx import fem

from dinokit.data import InputError
from dinokit.pde.fem.spaces import size_of
from dinokit.pde.linear.sharing import Sharing


def sharing_of(space: fem.FunctionSpace) -> Sharing:
    """Return which of this rank's degrees of freedom belong to others."""
    if space.mesh.comm.size == 1:
        return Sharing(size_of(space))
    block = space.dofmap.index_map_bs
    ghosts = block * space.dofmap.index_map.ghosts[:, None] + np.arange(block)
    return Sharing(size_of(space), space.mesh.comm, ghosts.ravel())


@dataclass(frozen=True, eq=False)
class Postponed:
    """The arguments of a problem on such a mesh, which `dinokit.pde.groups` has yet to cut."""

    kind: type
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    then: Callable[[Any], Any] = lambda problem: problem
    """Makes the model from the problem."""

    def make(self, **keywords: Any) -> Any:
        """Return the problem with these keywords."""
        problem: Any = object.__new__(self.kind)
        problem.__init__(*self.arguments, **keywords)
        return problem

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            "The mesh is spread over several ranks. Create it on MPI.COMM_SELF, or on the argument "
            "`comm` of a function that returns the problem unused, and set `ranks_per_sample`."
        )
