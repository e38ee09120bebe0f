"""Preconditioned Crank-Nicolson."""

import math

from torch import Tensor

from dinokit.operators.inference.mcmc.sampler import Lengths, Sampler
from dinokit.operators.inference.mcmc.state import State


class PCN(Sampler):
    """A random walk that keeps the prior. It needs no derivative, and many steps."""

    needs_gradients, target_acceptance = False, 0.25
    on_operator, on_problem = Lengths(32, 4000, 40_000), Lengths(4, 1000, 5000)
    subchain, subchain_warmup = 300, 1000

    def first_size(self) -> float:
        return 2 / math.sqrt(4 + float(self.gaussians.eigenvalues[0].sum()))

    def propose(self, state: State, sizes: Tensor) -> tuple[State, Tensor]:
        proposal = self.state(self.random.crank_nicolson(state.x, sizes[:, None]))
        return proposal, state.misfit - proposal.misfit
