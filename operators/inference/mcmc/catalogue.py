"""Every sampler, by its name. The first that suits a prior is its default."""

from dinokit.data import InputError
from dinokit.data.prior import Prior
from dinokit.operators.inference.mcmc.hmc import HMC
from dinokit.operators.inference.mcmc.pcn import PCN
from dinokit.operators.inference.mcmc.sampler import Sampler

SAMPLERS: dict[str, type[Sampler]] = {
    "hmc": HMC,
    "pcn": PCN,
}


def sampler_for(prior: Prior, name: str | None = None) -> str:
    """Return the name of the sampler to use, or raise if the one named does not suit the prior."""
    suited = [key for key, kind in SAMPLERS.items() if prior.is_smooth or not kind.needs_gradients]
    if name is not None and name not in suited:
        raise InputError(
            f"The sampler {name} follows derivatives, and the prior has sharp steps. Use "
            f"{suited[0]}, or give the level-set prior a width."
        )
    return name or suited[0]
