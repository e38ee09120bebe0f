"""Delayed acceptance: an operator proposes, and the true model decides."""

import numpy as np
import torch
from torch import Tensor

from dinokit.operators.inference.mcmc.chains import DirectChains, tuned
from dinokit.operators.inference.mcmc.sampler import Lengths
from dinokit.operators.inference.mcmc.state import Randomness, State
from dinokit.operators.inference.misfit import TrueMisfit

_TARGET_ACCEPTANCE = 0.35


class DelayedChains:
    """Chains on the true posterior that propose by a run of steps on a surrogate's.

    That run, with a Crank-Nicolson move outside the surrogate's subspace, is reversible for the
    surrogate's posterior. Accepting it with probability min(1, exp(e(x) - e(proposal))), where e
    is the true misfit minus the surrogate's, makes it reversible for the true one, whatever e is.
    Where e varies much, the warm-up shortens the moves. `safe` is a point that has a solution.
    """

    lengths = Lengths(16, 8, 150)

    def __init__(
        self,
        inner: DirectChains,
        truth: TrueMisfit,
        safe: np.ndarray,
        subchain: int,
        rng: np.random.Generator,
    ) -> None:
        self.space, self._inner, self._truth, self._subchain = truth.space, inner, truth, subchain
        self._random, self._reach = (
            Randomness(rng, truth.device),
            torch.ones((), dtype=torch.float64),
        )
        self._device = inner.state.x.device
        self.state = self._solve(inner.space.whole(inner.state.x.numpy(force=True), rng))
        if (failed := ~self.state.misfit.isfinite()).any():
            self.state = self._solve(np.where(failed.numpy()[:, None], safe, self.state.x.numpy()))
            x = inner.space.components(self.state.x.numpy())
            inner.state = inner.sampler.state(torch.tensor(x, device=self._device))

    def nearest_modes(self) -> Tensor:
        """See `Chains`."""
        return self._inner.nearest_modes()

    def tune(self, number: int, total: int) -> None:
        """See `Chains`."""
        self._reach = tuned(self._reach, self.step().mean() - _TARGET_ACCEPTANCE, number // 4)

    def step(self) -> Tensor:
        """See `Chains`."""
        inner, start = self._inner, self._inner.state
        for _ in range(self._subchain):
            inner.step(float(self._reach))
        outside = self._random.crank_nicolson(self.state.x, self._reach).numpy()
        proposal = self._solve(inner.space.replace(outside, inner.state.x.numpy(force=True)))
        foreseen = (start.misfit - inner.state.misfit).cpu()
        accepted, chances = self._random.accept(self.state.misfit - proposal.misfit - foreseen)
        inner.state = start.unless(accepted.to(self._device), inner.state)
        self.state = self.state.unless(accepted, proposal)
        return chances

    def _solve(self, white: np.ndarray) -> State:
        x = torch.tensor(white)
        return State(x, *self._truth.evaluate(x, gradients=False))
