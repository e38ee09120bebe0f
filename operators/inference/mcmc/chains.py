"""Chains on one misfit, which tune their steps during a warm-up."""

from collections import defaultdict
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from dinokit.data.support.progress import Progress
from dinokit.operators.inference.coordinates import Coordinates
from dinokit.operators.inference.mcmc.averaging import MeanHessian
from dinokit.operators.inference.mcmc.gaussians import Gaussians
from dinokit.operators.inference.mcmc.jumps import propose_jump
from dinokit.operators.inference.mcmc.sampler import Sampler
from dinokit.operators.inference.mcmc.state import Randomness, State
from dinokit.operators.inference.misfit import Misfit
from dinokit.operators.inference.modes import Mode, allot, weights_of

_WINDOWS = 0.02, 0.06, 0.14, 0.3, 0.7
"""The shares of the warm-up after which the Gaussians are renewed."""
_HESSIANS, _FEWEST_HESSIANS, _LONG_STEP, _STATES = 160, 4, 0.9, 200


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


def warm_up(
    chains: Chains, steps: int, progress: Progress, stage: str = "Warming up"
) -> list[Tensor]:
    """Tune the chains, and return some of their states after the first fifth.

    Nothing is tuned afterwards, so the draws are those of a fixed kernel.
    """
    states, noted = (
        [],
        range(steps - 1, steps // 5, -max(1, steps * len(chains.state.x) // _STATES)),
    )
    for number in range(steps):
        chains.tune(number, steps)
        if number in noted:
            states.append(chains.state.x)
        progress(stage, number + 1, steps)
    return states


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
        self._means: dict[int, MeanHessian] = defaultdict(lambda: MeanHessian(rng))
        self._is_dense, self._age = isinstance(modes[0].at.sensitivity, np.ndarray), 0

    def nearest_modes(self) -> Tensor:
        """See `Chains`."""
        return self.sampler.gaussians.log_shares(self.state.x).argmax(dim=1)

    def tune(self, number: int, total: int) -> None:
        """Tune a size for each chain and renew the Gaussians, and at last tune one size for all."""
        ends = [int(share * total) for share in _WINDOWS]
        errors = self.sampler.merit(self.step()) - self.sampler.target_acceptance
        self._set_sizes(
            tuned(self._sizes, errors.mean() if number > ends[-1] else errors, self._age)
        )
        self._age += 1
        if self.sampler.needs_gradients and number <= ends[-1]:
            self._add_hessians(number, ends[-1] + 1)
            if number in ends:
                self._renew_gaussians()
        if number == ends[-1]:
            self._set_sizes(self._sizes.median().repeat(len(self._sizes)))
            self._age = 2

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

    def _add_hessians(self, number: int, steps: int) -> None:
        """Take this step's share of the Hessians, from the chains in turn.

        Those that can only be applied cost many solves, and long steps need no better ones.
        """
        if self._sizes.median() > _LONG_STEP:
            return
        x, labels = self.state.x.numpy(force=True), self.nearest_modes().tolist()
        wanted = min(_HESSIANS if self._is_dense else 2 * _FEWEST_HESSIANS, steps * len(x))
        for turn in range(number * wanted // steps, (number + 1) * wanted // steps):
            if (local := self.sampler.misfit.at(point := x[turn % len(x)])) is not None:
                self._means[labels[turn % len(x)]].add(point, local)

    def _renew_gaussians(self) -> None:
        """Give each mode the mean of its latest Hessians, if they are enough."""
        for label in [k for k, mean in self._means.items() if mean.count >= _FEWEST_HESSIANS]:
            self._centres[label], self._hessians[label] = self._means.pop(label).gaussian()
            self._age = 0
        device = self.sampler.misfit.device
        self.sampler.gaussians = Gaussians.of(self._centres, self._hessians, device)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.sampler.misfit.device)
