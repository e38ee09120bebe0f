"""Moves from one mode to another, by which chains find each mode's true weight."""

import torch
from torch import Tensor

from dinokit.operators.inference.mcmc.gaussians import picked
from dinokit.operators.inference.mcmc.sampler import Sampler
from dinokit.operators.inference.mcmc.state import State


def propose_jump(sampler: Sampler, state: State, log_offers: Tensor) -> tuple[State, Tensor]:
    """Carry each chain to the like place in another mode, and return the Metropolis ratio too.

    The map is x' = c_k + H_k^(-1/2) H_j^(1/2) (x - c_j), from the chain's own mode j to a mode k
    that is drawn by `log_offers`. The ratio has the true density, so it corrects these weights.
    """
    gaussians, random = sampler.gaussians, sampler.random
    source = random.choose(shares := gaussians.log_shares(state.x))
    target = random.choose(log_offers.expand_as(shares).contiguous())
    here, there = gaussians.take(source), gaussians.take(target)
    standard = here.power(state.x - here.centres, 0.5)
    proposal = sampler.state(there.centres + there.power(standard, -0.5))
    volumes = -torch.log1p(gaussians.eigenvalues).sum(dim=1) / 2 - log_offers
    before = picked(shares, source) - state.cost + volumes[source]
    after = picked(gaussians.log_shares(proposal.x), target) - proposal.cost + volumes[target]
    return proposal, after - before
