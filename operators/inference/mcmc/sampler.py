"""What a sampler is: a proposal for many chains at once, and its traits."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from dinokit.operators.inference.mcmc.gaussians import Gaussians
from dinokit.operators.inference.mcmc.state import Randomness, State
from dinokit.operators.inference.misfit import Misfit


class Lengths(NamedTuple):
    """The number of chains, and the steps of each."""

    chains: int
    warmup: int
    draws: int


class Sampler(ABC):
    """A proposal with a step size in (0, 1], for the density exp(-misfit(x) - |x|^2 / 2).

    With the Metropolis test it must be reversible. `gaussians` approximate the modes.
    """

    needs_gradients: ClassVar[bool]
    target_acceptance: ClassVar[float]
    on_operator: ClassVar[Lengths]
    on_problem: ClassVar[Lengths]
    subchain: ClassVar[int]
    """The steps on an operator that make one proposal for the true problem."""
    subchain_warmup: ClassVar[int]

    def __init__(self, misfit: Misfit, gaussians: Gaussians, random: Randomness) -> None:
        self.misfit, self.gaussians, self.random = misfit, gaussians, random

    def state(self, x: Tensor) -> State:
        """Evaluate the misfit at the rows of x."""
        return State(x, *self.misfit.evaluate(x, gradients=self.needs_gradients))

    @abstractmethod
    def first_size(self) -> float:
        """Return the step size from which the warm-up starts."""

    @abstractmethod
    def propose(self, state: State, sizes: Tensor) -> tuple[State, Tensor]:
        """Return the proposal and the logarithm of its Metropolis ratio."""

    def tune(self, sizes: Tensor) -> None:  # noqa: B027
        """Adapt anything else to the step sizes. Only the warm-up calls this."""

    def merit(self, chances: Tensor) -> Tensor:
        """Return what the warm-up takes for the acceptance of the last proposal."""
        return chances
