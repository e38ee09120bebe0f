"""Chains on one misfit, which tune their steps during a warm-up."""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dinokit.data.support.progress import Progress
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.curvature import Spectrum, spectrum
from dinokit.operators.inference.mcmc.gaussians import Gaussians
from dinokit.operators.inference.mcmc.jumps import propose_jump
from dinokit.operators.inference.mcmc.sampler import Sampler
from dinokit.operators.inference.mcmc.state import Randomness, State
from dinokit.operators.inference.misfit import Misfit
from dinokit.operators.inference.modes import Mode, allot, weights_of

_MOST_HESSIANS, _FEWEST_HESSIANS = 16, 4


class Chains(Protocol):
    """Markov chains that move together."""

    @property
    def space(self) -> Coordinates:
        """The meaning of x."""

    @property
    def state(self) -> State:
        """Where the chains are."""

    def nearest_modes(self) -> Tensor:
        """Return the number of each chain's mode."""

    def tune(self, number: int, total: int) -> None:
        """Take step `number` of a warm-up of `total` steps."""

    def step(self) -> Tensor:
        """Move, and return each chain's probability of acceptance."""


def warm_up(chains: Chains, steps: int, progress: Progress, stage: str = "Warming up") -> None:
    """Tune the chains. Nothing is tuned afterwards, so the draws are those of a fixed kernel."""
    for number in range(steps):
        chains.tune(number, steps)
        progress(stage, number + 1, steps)


def tuned(size: Tensor, error: Tensor, age: int) -> Tensor:
    """Return a step size after a Robbins-Monro update by the error in its acceptance."""
    return (size * (error * (1 + age) ** -0.6).exp()).clamp(1e-8, 1.0)


class DirectChains:
    """Chains that start from the Gaussians of the modes, and jump between them."""

    def __init__(
        self,
        misfit: Misfit,
        modes: list[Mode],
        kind: type[Sampler],
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self.space, self._rng = misfit.space, rng
        self._centres, self._hessians = [m.x for m in modes], [m.spectrum for m in modes]
        gaussians = Gaussians.of(self._centres, self._hessians, misfit.device)
        self.sampler = kind(misfit, gaussians, Randomness(rng, misfit.device))
        self._log_offers = self._tensor(np.log(0.8 * weights_of(modes) + 0.2 / len(modes)))
        self.state = self._start([modes[label] for label in allot(modes, count)])
        self._set_sizes(self._tensor(np.full(count, self.sampler.first_size())))

    def nearest_modes(self) -> Tensor:
        """See `Chains`."""
        return self.sampler.gaussians.log_shares(self.state.x).argmax(dim=1)

    def tune(self, number: int, total: int) -> None:
        """Tune a size for each chain in the first half, and one for all in the second."""
        if number == total // 2 and number > 0:
            if self.sampler.needs_gradients:
                self._average_hessians()
            self._set_sizes(self._sizes.median().repeat(len(self._sizes)))
        errors = self.step() - self.sampler.target_acceptance
        is_late = number >= total // 2
        age = number - total // 2 if is_late else number
        self._set_sizes(tuned(self._sizes, errors.mean() if is_late else errors, age))

    def step(self, reach: float = 1.0) -> Tensor:
        """Move with a share of the tuned size. A jump before and after keeps that reversible."""
        self._jump()
        chances = self._test(*self.sampler.propose(self.state, reach * self._sizes))
        self._jump()
        return chances

    def _jump(self) -> None:
        if len(self._centres) > 1:
            self._test(*propose_jump(self.sampler, self.state, self._log_offers))

    def _test(self, proposal: State, gain: Tensor) -> Tensor:
        accepted, chances = self.sampler.random.accept(gain)
        self.state = self.state.unless(accepted, proposal)
        return chances

    def _start(self, modes: list[Mode]) -> State:
        """Where the posterior bends away from a mode's Gaussian, start nearer its middle."""
        centres = np.array([mode.x for mode in modes])
        white = self._rng.standard_normal(centres.shape)
        offsets = np.array([mode.scatter(row) for mode, row in zip(modes, white, strict=True)])
        limits = [2 * (mode.at.cost + len(mode.spectrum.eigenvalues)) + 10 for mode in modes]
        state = self.sampler.state(self._tensor(centres + offsets))
        for share in (0.7, 0.5, 0.3, 0.1, 0.0):
            if (far := ~(state.misfit < self._tensor(np.array(limits)))).any():
                state = state.unless(
                    far, self.sampler.state(self._tensor(centres + share * offsets))
                )
        return state

    def _set_sizes(self, sizes: Tensor) -> None:
        self._sizes = sizes
        self.sampler.tune(sizes)

    def _average_hessians(self) -> None:
        """Give each mode its chains' mean Hessian, which knows where other points are narrow."""
        misfit = self.sampler.misfit
        x, labels = self.state.x.numpy(force=True), self.nearest_modes().numpy(force=True)
        for label in np.flatnonzero(np.bincount(labels) >= _FEWEST_HESSIANS):
            factors, steps = [], []
            for point in x[labels == label][:_MOST_HESSIANS]:
                if (local := misfit.at(point)) is not None:
                    values, directions = spectrum(a := local.sensitivity(), None, self._rng)
                    factors.append(np.sqrt(values)[:, None] * directions)
                    steps.append(a.T @ (a @ point - local.residual))
            if factors:
                mean = spectrum(np.vstack(factors) / math.sqrt(len(factors)), None, self._rng)
                self._hessians[label] = mean
                self._centres[label] = _solve(mean, np.mean(steps, axis=0))
        self.sampler.gaussians = Gaussians.of(self._centres, self._hessians, misfit.device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.sampler.misfit.device)


def _solve(hessian: Spectrum, vector: np.ndarray) -> np.ndarray:
    values, directions = hessian
    return vector - (directions @ vector * values / (1 + values)) @ directions
