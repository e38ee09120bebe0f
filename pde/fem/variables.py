"""What an output may depend on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ufl
from dolfinx import fem

from dinokit.data import InputError
from dinokit.pde.arguments import required_arguments
from dinokit.pde.fem.complex_forms import Pair, Splitter
from dinokit.pde.fem.complex_numbers import real_space
from dinokit.pde.fem.parameter_parts import Numbers
from dinokit.pde.fem.parameters import Parameters
from dinokit.pde.fem.pieces import State


@dataclass(frozen=True, eq=False)
class Variables:
    """A problem's `state` with its symbol `u` in forms, and its `parameters`."""

    state: State
    u: fem.Function
    parameters: Parameters
    finer: int = 0
    """By how many degrees the quadrature of integrals is raised."""

    @classmethod
    def of(cls, given: Variables | fem.FunctionSpace) -> Variables:
        """Return variables, for which the state's space may stand."""
        if isinstance(given, Variables):
            return given
        unused = Parameters({"m": Numbers()}, given.mesh, is_named=False)
        return cls(State(given), fem.Function(given), unused)

    @cached_property
    def real_u(self) -> fem.Function:
        """The function that holds the state as real numbers."""
        return fem.Function(real_space(self.state.space)) if self.state.is_complex else self.u

    def splitter(self, known: dict[Any, Pair] | None = None) -> Splitter:
        """Return what turns expressions of u into real ones of `real_u`."""
        state = {self.u: Pair(*ufl.split(self.real_u))} if self.state.is_complex else {}
        return Splitter(state | (known or {}))

    def require_in(self, forms: list[ufl.Form], subject: str) -> None:
        """Raise unless the forms hold u or a part of m."""
        held = {function for form in forms for function in form.coefficients()}
        if not held & {self.u, *self.parameters.functions}:
            raise InputError(f"{subject} depends on neither u nor m, so it never changes.")

    def evaluate(self, function: Callable[..., Any]) -> Any:
        """Call a user's function of (u) or of (u, m)."""
        if not callable(function) or (count := required_arguments(function)) not in (1, 2):
            raise InputError("An output must be a function of (u) or (u, m), as lambda u, m: ...")
        return function(*(self.u, self.parameters.symbol)[:count])
