"""Hamiltonian Monte Carlo."""

import math

import torch
from torch import Tensor

from dinokit.operators.inference.mcmc.gaussians import Gaussians, picked
from dinokit.operators.inference.mcmc.sampler import Lengths, Sampler
from dinokit.operators.inference.mcmc.state import State

_MOST_LEAPS, _DIVERGED, _LARGEST_ERROR, _FINER = 48, 1e4, 10.0, 3


class HMC(Sampler):
    """Hamiltonian Monte Carlo around a mode's Gaussian N(centre, H^-1), with the mass matrix H.

    Motion under that Gaussian is an exact rotation, and only the rest of the posterior acts by
    kicks. So the step does not shrink as the mesh is refined, and for a linear model every
    proposal is an accepted, nearly independent draw. A step of size 1 is a quarter turn.
    """

    needs_gradients, target_acceptance = True, 0.8
    on_operator, on_problem = Lengths(16, 100, 1000), Lengths(4, 60, 400)
    subchain, subchain_warmup = 4, 40
    _leaps = 1

    def first_size(self) -> float:
        return 0.25

    def tune(self, sizes: Tensor) -> None:
        """Set the most leaps of a step: one quarter turn for a Gaussian, and up to four of them.

        Where leaps must be small the posterior is bent, and longer than its Hessian says.
        """
        self._leaps = min(_MOST_LEAPS, round(4 / float(sizes.median()) - 3))

    def propose(self, state: State, sizes: Tensor) -> tuple[State, Tensor]:
        """A path that blows up is taken again in finer leaps, which reach narrow tails.

        That is reversible if the coarse path back from its end blows up too.
        """
        labels = self.random.choose(self.gaussians.log_shares(state.x))
        # Sizes vary, so that a chain gets out of a place that is narrower than most.
        angle = (math.pi / 2 * sizes * (1.25 - self.random.uniform(sizes) ** 3))[:, None]
        velocity = self.gaussians.take(labels).power(self.random.normal(state.x), -0.5)
        leaps = 1 + int(self.random.host.integers(self._leaps))
        end, _, gain = self._path(state, velocity, labels, angle, leaps)
        self._blown = blown = _blows_up(gain)
        if len(rows := blown.nonzero()[:, 0]):
            start, labels, angle = State(*(part[rows] for part in state)), labels[rows], angle[rows]
            fine = self._path(start, velocity[rows], labels, angle / _FINER, leaps * _FINER)
            back = self._path(fine[0], -fine[1], labels, angle, leaps)[2]
            end = State(*(a.index_copy(0, rows, b) for a, b in zip(end, fine[0], strict=True)))
            gain[rows] = torch.where(_blows_up(back), fine[2], -torch.inf)
        return end, gain

    def merit(self, chances: Tensor) -> Tensor:
        """A path that blew up counts against its size, whatever came of the finer one."""
        return torch.where(self._blown, 0.0, chances)

    def _path(
        self, state: State, velocity: Tensor, labels: Tensor, angle: Tensor, leaps: int
    ) -> tuple[State, Tensor, Tensor]:
        """Return the end, its velocity and the logarithm of the Metropolis ratio."""
        own, shares = self.gaussians.take(labels), self.gaussians.log_shares
        cosine, sine, half = angle.cos(), angle.sin(), angle / 2
        before = _energy(own, state, velocity) - picked(shares(state.x), labels)
        force, ceiling = _force(own, state), 10 * state.misfit + _DIVERGED
        for _ in range(leaps):
            offset, velocity = state.x - own.centres, velocity.addcmul(half, force)
            state = self.state(own.centres.addcmul(cosine, offset).addcmul_(sine, velocity))
            # A path that has blown up goes on as NaN, which costs a true model no more solves.
            force = torch.where((state.misfit < ceiling)[:, None], _force(own, state), torch.nan)
            velocity = (cosine * velocity).addcmul_(sine, offset, value=-1).addcmul_(half, force)
        after = _energy(own, state, velocity) - picked(shares(state.x), labels)
        return state, velocity, before - after


def _blows_up(gain: Tensor) -> Tensor:
    return ~(gain.abs() < _LARGEST_ERROR)


def _force(own: Gaussians, state: State) -> Tensor:
    return state.x - own.centres - own.power(state.gradient + state.x, -1.0)


def _energy(own: Gaussians, state: State, velocity: Tensor) -> Tensor:
    return state.cost + (velocity * own.power(velocity, 1.0)).sum(dim=1) / 2
