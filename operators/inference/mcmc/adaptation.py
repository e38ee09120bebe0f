"""Training an operator on near a posterior, until its proposals pass the true model's test."""

import math
from typing import Any

import numpy as np
import torch

from dinokit.data.support.progress import Progress
from dinokit.operators.held_out import hold_out, joined
from dinokit.operators.inference.curvature import Spectrum
from dinokit.operators.inference.mcmc.chains import DirectChains, warm_up
from dinokit.operators.inference.mcmc.correction import Corrected, correct
from dinokit.operators.inference.mcmc.sampler import Sampler
from dinokit.operators.inference.misfit import SurrogateMisfit, TrueMisfit
from dinokit.operators.inference.modes import Mode, allot
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.operator import Operator
from dinokit.operators.training.refining import Refinement

_GOOD_GAP, _USELESS_GAP, _LEAST_GAIN = 0.6, 1.5, 0.85
_PROBES, _ROUNDS, _STEPS = 24, 5, 400


class Adaptation:
    """Rounds of: solve where the chains are, measure the gap to the operator there, and train on.

    The first round solves at draws from the Laplace approximation. Each gap is measured at points
    that the operator has not been trained on. See `Corrected.gap`.
    """

    def __init__(
        self,
        operator: Operator,
        truth: TrueMisfit,
        modes: list[Mode],
        kind: type[Sampler],
        count: int,
        device: torch.device,
        rng: np.random.Generator,
        progress: Progress,
    ) -> None:
        self._truth, self._modes, self._kind, self._count = truth, modes, kind, count
        self._device, self._rng, self._progress = device, rng, progress
        weights, seed = truth.likelihood.weights(), int(rng.integers(2**62))
        self._refinement = Refinement(operator, truth.truth.model, weights=weights, seed=seed)
        self._gaps: list[float] = []
        self.improved: Operator | None = None
        self.gap = math.inf

    def summary(self) -> dict[str, Any]:
        """Return the solves for training, and the gap before the first round and after each."""
        gaps = [round(gap, 3) if math.isfinite(gap) else None for gap in self._gaps]
        return {"refinement_solves": self._refinement.solves, "operator_gaps": gaps}

    def run(self, budget: int, *, insist: bool) -> DirectChains | None:
        """Return tuned chains on the best operator, or None if even that would not help.

        With `insist`, it returns chains in any case.
        """
        refinement, truth, chains = self._refinement, self._truth.truth, None
        white = self._laplace_draws(_PROBES)
        best = self._measured(self._misfit(refinement.operator), white, truth.outputs(white))
        size = max(2 * _PROBES, budget // _ROUNDS)
        while self._pays(best, (budget - refinement.solves) // (size + _PROBES)):
            white = self._laplace_draws(size) if chains is None else self._draws(chains, size)
            if not np.isfinite(self._solve(white)).any():
                break
            operator = refinement.train(_STEPS, self._progress)
            chains = self._chains(misfit := self._misfit(operator), "Exploring")
            white = self._draws(chains, _PROBES)
            found = self._measured(misfit, white, q := self._solve(white))
            if found.gap < best.gap:
                best, self.improved, solved = found, operator, np.isfinite(q).all(axis=1)
                local = hold_out(operator, truth.space.parameters(white[solved]), q[solved])
        if self.improved is not None:
            self.improved.held_out = joined(self.improved.held_out, local)
        self.gap = best.gap
        if best.gap > _USELESS_GAP and not insist:
            return None
        return self._chains(best.misfit, "Tuning on the operator")

    def _pays(self, best: Corrected, rounds_left: int) -> bool:
        """Whether the gap is falling, and fast enough to become useful in the rounds left."""
        if rounds_left < 1 or best.gap <= _GOOD_GAP:
            return False
        if len(self._gaps) < 3:  # The first gap was measured elsewhere than the others.
            return True
        gain = self._gaps[-1] / self._gaps[-2]
        return gain < _LEAST_GAIN and best.gap * gain**rounds_left < _USELESS_GAP

    def _solve(self, white: np.ndarray) -> np.ndarray:
        truth = self._truth.truth
        q = self._refinement.solve(truth.space.parameters(white), self._progress)
        truth.solves += len(q)
        truth.failures += int(np.isnan(q[:, 0]).sum())
        return q

    def _measured(self, misfit: SurrogateMisfit, white: np.ndarray, q: np.ndarray) -> Corrected:
        self._gaps.append((found := correct(misfit, self._modes[0].at, white, q)).gap)
        return found

    def _misfit(self, operator: Operator) -> SurrogateMisfit:
        """The operator's subspace gets the directions that the data informs on the true model."""
        prior, also = self._truth.space.prior, self._modes[0].spectrum.directions
        surrogate = Surrogate(operator, prior, also=also, device=self._device)
        return SurrogateMisfit(surrogate, self._truth.likelihood)

    def _chains(self, misfit: SurrogateMisfit, stage: str) -> DirectChains:
        inside = []
        for mode in self._modes:
            (values, directions), space = mode.spectrum, misfit.space
            rows = np.sqrt(values)[:, None] * space.components(directions)
            _, singular, directions = np.linalg.svd(rows, full_matrices=False)
            at = mode.at._replace(x=space.components(mode.x))
            inside.append(Mode(at, Spectrum(singular**2, directions)))
        chains = DirectChains(misfit, inside, self._kind, self._count, self._rng)
        warm_up(chains, self._kind.subchain_warmup, self._progress, stage)
        return chains

    def _laplace_draws(self, count: int) -> np.ndarray:
        modes = [self._modes[label] for label in allot(self._modes, count)]
        white = self._rng.standard_normal((count, len(modes[0].x)))
        return np.array([m.x + m.scatter(row) for m, row in zip(modes, white, strict=True)])

    def _draws(self, chains: DirectChains, count: int) -> np.ndarray:
        states = []
        for _ in range(-(-count // self._count)):
            for _ in range(max(1, self._kind.subchain // 2)):
                chains.step()
            states.append(chains.state.x)
        return chains.space.whole(torch.cat(states)[:count].numpy(force=True), self._rng)
