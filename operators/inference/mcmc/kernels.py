"""Markov steps for many chains at once. Each is reversible for exp(-misfit(x) - |x|^2 / 2)."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinokit.operators.inference.curvature import Spectrum
from dinokit.operators.inference.misfit import Misfit

_MOST_LEAPS = 48


class State(NamedTuple):
    """One row for each chain."""

    x: Tensor
    misfit: Tensor
    gradient: Tensor

    def unless(self, keep: Tensor, other: State) -> State:
        """Return `other` for the chains that `keep` marks, and this state for the rest."""
        pairs = zip(other, self, strict=True)
        return State(*(torch.where(keep.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in pairs))


class Kernel(ABC):
    """A proposal with a step size in (0, 1], and the Metropolis test."""

    target_acceptance: float
    first_size: float
    needs_gradients: bool

    def __init__(self, misfit: Misfit, rng: np.random.Generator) -> None:
        self.misfit, self._rng = misfit, rng

    def state(self, x: Tensor) -> State:
        """Evaluate the misfit at the rows of x."""
        return State(x, *self.misfit.evaluate(x, gradients=self.needs_gradients))

    def step(self, state: State, sizes: np.ndarray) -> tuple[State, np.ndarray]:
        """Return the next state and each chain's probability of acceptance."""
        proposal, gain = self._propose(state, sizes)
        chances = acceptance(gain.numpy(force=True))
        accepted = torch.from_numpy(self._rng.random(len(chances)) < chances)
        return state.unless(accepted.to(self.misfit.device), proposal), chances

    def tensor(self, array: np.ndarray) -> Tensor:
        """Return an array on the misfit's device."""
        return torch.from_numpy(array).to(self.misfit.device)

    @abstractmethod
    def _propose(self, state: State, sizes: np.ndarray) -> tuple[State, Tensor]:
        """Return the proposal and the logarithm of its Metropolis ratio."""


def acceptance(gain: np.ndarray) -> np.ndarray:
    """Return min(1, exp(gain)), and 0 where a proposal had no finite misfit."""
    return np.nan_to_num(np.exp(gain.clip(max=0)))


def crank_nicolson(x: np.ndarray, size: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
    """Return sqrt(1 - size^2) x + size * noise, a move that is reversible for N(0, I)."""
    return np.sqrt(1 - size**2) * x + size * rng.standard_normal(x.shape)


class PCN(Kernel):
    """Preconditioned Crank-Nicolson. It knows only the prior, and needs no derivative."""

    target_acceptance, needs_gradients = 0.25, False

    def __init__(self, misfit: Misfit, rng: np.random.Generator, spectrum: Spectrum) -> None:
        super().__init__(misfit, rng)
        self.first_size = 2 / math.sqrt(4 + spectrum.eigenvalues.sum())

    def _propose(self, state: State, sizes: np.ndarray) -> tuple[State, Tensor]:
        x = crank_nicolson(state.x.numpy(force=True), sizes[:, None], self._rng)
        proposal = self.state(self.tensor(x))
        return proposal, state.misfit - proposal.misfit


class HMC(Kernel):
    """Hamiltonian Monte Carlo around the Gaussian N(centre, H^-1), with H as its mass matrix.

    Motion under that Gaussian is an exact rotation, and only the rest of the posterior acts by
    kicks. So the step does not shrink as the mesh is refined, and for a linear model every
    proposal is an accepted, nearly independent draw. A step of size 1 is a quarter turn.
    """

    target_acceptance, first_size, needs_gradients = 0.75, 0.25, True

    def __init__(
        self, misfit: Misfit, rng: np.random.Generator, spectrum: Spectrum, centre: np.ndarray
    ) -> None:
        super().__init__(misfit, rng)
        self.leaps = 1
        self._centre = self.tensor(centre)
        self._eigenvalues, self._directions = map(self.tensor, spectrum)

    def fit_leaps(self, size: float) -> None:
        """Set the most leaps of a step: one quarter turn for a Gaussian, and up to four of them.

        Where leaps must be small the posterior is bent, and longer than its Hessian says.
        """
        self.leaps = min(_MOST_LEAPS, round(4 / size - 3))

    def _propose(self, state: State, sizes: np.ndarray) -> tuple[State, Tensor]:
        # Sizes vary, so that a chain gets out of a place that is narrower than most.
        shares = 1.25 - self._rng.random(len(sizes)) ** 3
        angle = self.tensor(math.pi / 2 * sizes * shares)[:, None]
        cosine, sine = angle.cos(), angle.sin()
        velocity = self._power(self.tensor(self._rng.standard_normal(state.x.shape)), -0.5)
        before, failed = self._energy(state, velocity), torch.zeros_like(state.misfit)
        force = self._force(state)
        for _ in range(1 + self._rng.integers(self.leaps)):
            offset, velocity = state.x - self._centre, velocity + angle / 2 * force
            state = self.state(self._centre + cosine * offset + sine * velocity)
            force = self._force(state)
            velocity = cosine * velocity - sine * offset + angle / 2 * force
            failed = torch.where(state.misfit.isfinite(), failed, torch.inf)
        return state, before - self._energy(state, velocity) - failed

    def _force(self, state: State) -> Tensor:
        return state.x - self._centre - self._power(state.gradient + state.x, -1.0)

    def _energy(self, state: State, velocity: Tensor) -> Tensor:
        kinetic = (velocity * self._power(velocity, 1.0)).sum(dim=1)
        return state.misfit + (state.x.square().sum(dim=1) + kinetic) / 2

    def _power(self, rows: Tensor, exponent: float) -> Tensor:
        """Apply H^exponent."""
        change = (1 + self._eigenvalues) ** exponent - 1
        return torch.addmm(rows, (rows @ self._directions.T) * change, self._directions)
