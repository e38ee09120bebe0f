"""Training an operator on near a posterior, until its proposals pass the true model's test."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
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
from dinokit.operators.operator import HeldOut, Operator
from dinokit.operators.training.refining import Refinement

_GOOD_GAP, _FAIR_GAP, _USELESS_GAP, _LEAST_GAIN = 0.6, 1.0, 1.5, 0.85
_PROBES, _ROUNDS, _STEPS = 24, 5, 400


class Adaptation:
    """Rounds of: solve where the chains are, measure the gap to the operator there, and train on.

    Each gap is measured at points that the operator has not been trained on. See `Corrected.gap`.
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
        weights, seed = _weights(truth, modes[0]), int(rng.integers(2**62))
        self._refinement = Refinement(operator, truth.truth.model, weights=weights, seed=seed)
        self._gaps: list[float] = []
        self._local: HeldOut | None = None
        self.improved: Operator | None = None
        self.gap, self._steps = math.inf, 0

    def summary(self) -> dict[str, Any]:
        """Return the solves for training, and the gap before the first round and after each."""
        gaps = [round(gap, 3) if math.isfinite(gap) else None for gap in self._gaps]
        return {"refinement_solves": self._refinement.solves, "operator_gaps": gaps}

    def run(
        self, budget: int, visited: Callable[[], np.ndarray] | None, *, insist: bool
    ) -> DirectChains | None:
        """Return tuned chains on the best operator, or None if even that would not help.

        With `insist`, it returns chains in any case. The first round solves at draws from the
        Laplace approximation. If these miss the posterior, `visited` returns the states of chains
        on the true model, in order, and is called unless the operator helps as it is.
        """
        white, self._budget = self._laplace_draws(_PROBES), budget
        first, truth = self._misfit(self._refinement.operator), self._truth.truth
        self._best = self._measured(first, white, truth.outputs(white))
        self._size = max(2 * _PROBES, budget // _ROUNDS)
        if self._best.gap > _GOOD_GAP and self._rounds_left():
            is_far = self._best.gap > _USELESS_GAP
            self._train_on(first, visited() if visited and is_far else np.empty(0))
        if self.improved is not None:
            self.improved.held_out = joined(self.improved.held_out, self._local)
        self.gap = self._best.gap
        if self.gap > _USELESS_GAP and not insist:
            return None
        return self._chains(self._best.misfit, "Tuning on the operator")

    def _train_on(self, first: SurrogateMisfit, states: np.ndarray) -> None:
        """Run the rounds. One on the `states` of true chains is a short trial."""
        has_states = len(states) >= 3 * _PROBES
        white = states[:-_PROBES][-self._size :] if has_states else self._laplace_draws(self._size)
        if (misfit := self._trained(white, _STEPS // 2 if has_states else _STEPS)) is None:
            return
        if has_states:
            self._gaps.clear()
            white = states[-_PROBES:]
            q = self._truth.truth.outputs(white)
            self._best = self._measured(first, white, q)
            if not self._is_hopeful(self._judge(misfit, white, q)):
                return
            self._best = self._best._replace(gap=math.inf)  # Its own chains may go elsewhere.
        last = math.inf
        while misfit is not None:
            white = self._draws(chains := self._chains(misfit, "Exploring"), _PROBES)
            gap = self._judge(misfit, white, self._solve(white))
            if not _GOOD_GAP < gap < _LEAST_GAIN * last or not self._rounds_left():
                return
            # Draws of the Laplace approximation say too little of what training can reach.
            if (has_states or last < math.inf) and not self._is_hopeful(gap):
                return
            last, misfit = gap, self._trained(self._draws(chains, self._size), _STEPS)

    def _rounds_left(self) -> int:
        return (self._budget - self._refinement.solves) // (self._size + _PROBES)

    def _is_hopeful(self, gap: float) -> bool:
        """Whether the budget would make a gap useful, if it falls as the root of the work."""
        hope = math.sqrt(self._steps / (self._steps + self._rounds_left() * _STEPS))
        return gap < _USELESS_GAP or gap * hope < _FAIR_GAP

    def _trained(self, white: np.ndarray, steps: int) -> SurrogateMisfit | None:
        if not np.isfinite(self._solve(white)).any():
            return None
        self._steps += steps
        return self._misfit(self._refinement.train(steps, self._progress))

    def _judge(self, misfit: SurrogateMisfit, white: np.ndarray, q: np.ndarray) -> float:
        """Return the gap at points with the true outputs q, and keep the operator if it is best."""
        if (found := self._measured(misfit, white, q)).gap < self._best.gap:
            self._best, self.improved = found, misfit.surrogate.operator
            solved = np.isfinite(q).all(axis=1)
            m = self._truth.space.parameters(white[solved])
            self._local = hold_out(self.improved, m, q[solved])
        return found.gap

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


def _weights(truth: TrueMisfit, mode: Mode) -> scipy.sparse.linalg.LinearOperator:
    """Return dr/dq, with errors along the residual r of a mode counted sqrt(1 + |r|^2) times.

    An error e changes the misfit by r e, so that matters where the data are far from the prior.
    """
    r, linear = mode.at.residual[:, None], scipy.sparse.linalg.aslinearoperator
    along = linear(r / (1 + math.hypot(1, np.linalg.norm(r)))) @ linear(r.T)
    return (linear(scipy.sparse.eye_array(len(r))) + along) @ truth.likelihood.weights()
