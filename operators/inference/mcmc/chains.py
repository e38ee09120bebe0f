"""Chains that tune their steps during a warm-up, on one model or with delayed acceptance."""

import math
from typing import Protocol

import numpy as np
import torch

from dinokit.operators.inference.coordinates import Coordinates, Subspace
from dinokit.operators.inference.curvature import Spectrum, spectrum
from dinokit.operators.inference.gauss_newton import Minimum
from dinokit.operators.inference.mcmc.kernels import HMC, PCN, Kernel, acceptance, crank_nicolson
from dinokit.operators.inference.misfit import Misfit, TrueMisfit

_HESSIANS_AVERAGED = 16


class Chains(Protocol):
    """Markov chains that move together."""

    @property
    def space(self) -> Coordinates:
        """The meaning of x."""

    def position(self) -> tuple[np.ndarray, np.ndarray]:
        """Return x and its misfit, with a row for each chain."""

    def tune(self, number: int, total: int) -> None:
        """Take step `number` of a warm-up of `total` steps."""

    def step(self) -> np.ndarray:
        """Move, and return each chain's probability of acceptance."""


class DirectChains:
    """Chains on the posterior of one misfit, started from draws of its Laplace approximation."""

    def __init__(
        self, misfit: Misfit, at: Minimum, sampler: str, count: int, rng: np.random.Generator
    ) -> None:
        self.space, self._rng = misfit.space, rng
        values, directions = found = spectrum(at.sensitivity, None, rng)
        self.kernel: Kernel = (
            HMC(misfit, rng, found, at.x) if sampler == "hmc" else PCN(misfit, rng, found)
        )
        white = rng.standard_normal((count, len(at.x)))
        offsets = white - (white @ directions.T * (1 - (1 + values) ** -0.5)) @ directions
        self.state = self.kernel.state(self.kernel.tensor(at.x + offsets))
        # Where the posterior bends away from its Laplace approximation, start nearer the middle.
        highest = at.residual @ at.residual + 2 * len(values) + 10
        for share in (0.7, 0.5, 0.3, 0.1, 0.0):
            if (far := ~(self.state.misfit < highest)).any():
                nearer = self.kernel.state(self.kernel.tensor(at.x + share * offsets))
                self.state = self.state.unless(far, nearer)
        self._set_sizes(np.full(count, self.kernel.first_size))

    def position(self) -> tuple[np.ndarray, np.ndarray]:
        return self.state.x.numpy(force=True), self.state.misfit.numpy(force=True)

    def tune(self, number: int, total: int) -> None:
        """Tune a size for each chain in the first half, and one for all in the second."""
        if number == total // 2 and number > 0:
            self._average_hessians()
            self._set_sizes(np.full_like(self.sizes, np.median(self.sizes)))
        errors = self.step() - self.kernel.target_acceptance
        is_late = number >= total // 2
        age = number - total // 2 if is_late else number
        self._set_sizes(tuned(self.sizes, errors.mean() if is_late else errors, age))

    def step(self, reach: float = 1.0) -> np.ndarray:
        self.state, chances = self.kernel.step(self.state, reach * self.sizes)
        return chances

    def _set_sizes(self, sizes: np.ndarray) -> None:
        self.sizes = sizes
        if isinstance(self.kernel, HMC):
            self.kernel.fit_leaps(float(np.median(sizes)))

    def _average_hessians(self) -> None:
        """Let HMC turn around the mean Hessian, which also knows where other points are narrow."""
        misfit, x = self.kernel.misfit, self.position()[0]
        if not isinstance(self.kernel, HMC) or len(x) < 4:
            return
        factors, steps = [], []
        for point in x[:_HESSIANS_AVERAGED]:
            if (local := misfit.at(point)) is not None:
                values, directions = spectrum(a := local.sensitivity(), None, self._rng)
                factors.append(np.sqrt(values)[:, None] * directions)
                steps.append(a.T @ (a @ point - local.residual))
        mean = spectrum(np.vstack(factors) / math.sqrt(len(factors)), None, self._rng)
        self.kernel = HMC(misfit, self._rng, mean, _solve(mean, np.mean(steps, axis=0)))


def _solve(hessian: Spectrum, vector: np.ndarray) -> np.ndarray:
    values, directions = hessian
    return vector - (directions @ vector * values / (1 + values)) @ directions


def tuned(size: np.ndarray, error: np.ndarray | float, age: int) -> np.ndarray:
    """Return a step size after a Robbins-Monro update by the error in its acceptance."""
    return (size * np.exp(error * (1 + age) ** -0.6)).clip(1e-8, 1.0)


class DelayedChains:
    """Chains on the true posterior that propose by a run of steps on a surrogate's.

    That run, with a Crank-Nicolson move outside the surrogate's subspace, is reversible for the
    surrogate's posterior. Accepting it with probability min(1, exp(e(x) - e(proposal))), where e
    is the true misfit minus the surrogate's, makes it reversible for the true one, whatever e is.
    Where e varies much, the warm-up shortens the moves.
    """

    _TARGET_ACCEPTANCE = 0.35

    def __init__(
        self,
        inner: DirectChains,
        truth: TrueMisfit,
        at: Minimum,
        subchain: int,
        rng: np.random.Generator,
    ) -> None:
        assert isinstance(inner.space, Subspace)
        self.space, self._subspace = truth.space, inner.space
        self._inner, self._truth, self._subchain, self._rng = inner, truth, subchain, rng
        self._reach, x = np.array(1.0), inner.position()[0]
        self._white = self._subspace.replace(rng.standard_normal((len(x), len(at.x))), x)
        self._misfit = self._true_misfit(self._white)
        if (failed := ~np.isfinite(self._misfit)).any():
            self._white[failed], self._misfit[failed] = at.x, at.residual @ at.residual / 2
            inner.state = inner.kernel.state(
                inner.kernel.tensor(self._subspace.components(self._white))
            )

    def position(self) -> tuple[np.ndarray, np.ndarray]:
        return self._white, self._misfit

    def tune(self, number: int, total: int) -> None:
        self._reach = tuned(self._reach, self.step().mean() - self._TARGET_ACCEPTANCE, number // 4)

    def step(self) -> np.ndarray:
        inner, reach = self._inner, float(self._reach)
        start, error = inner.state, self._misfit - inner.position()[1]
        for _ in range(self._subchain):
            inner.step(reach)
        x, rough = inner.position()
        white = self._subspace.replace(crank_nicolson(self._white, reach, self._rng), x)
        misfit = self._true_misfit(white)
        chances = acceptance(error - (misfit - rough))
        accepted = self._rng.random(len(x)) < chances
        inner.state = start.unless(inner.kernel.tensor(accepted), inner.state)
        self._white = np.where(accepted[:, None], white, self._white)
        self._misfit = np.where(accepted, misfit, self._misfit)
        return chances

    def _true_misfit(self, white: np.ndarray) -> np.ndarray:
        return self._truth.evaluate(torch.from_numpy(white), gradients=False)[0].numpy()
