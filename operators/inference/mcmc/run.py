"""Setting up the chains that the models and the settings call for."""

from typing import Any, NamedTuple

import numpy as np

from dinokit.data.support.progress import Progress
from dinokit.operators.inference.curvature import Spectrum
from dinokit.operators.inference.gauss_newton import Minimum
from dinokit.operators.inference.mcmc.chains import Chains, DelayedChains, DirectChains
from dinokit.operators.inference.mcmc.correction import Correction
from dinokit.operators.inference.mcmc.sampling import Draws, draw, warm_up
from dinokit.operators.inference.misfit import Misfit, SurrogateMisfit, TrueMisfit
from dinokit.operators.inference.settings import InferenceSettings
from dinokit.operators.inference.surrogate import Surrogate
from dinokit.operators.operator import Operator


class _Lengths(NamedTuple):
    chains: int
    warmup: int
    draws: int


_DEFAULTS = {
    ("surrogate", "hmc"): _Lengths(16, 100, 1000),
    ("surrogate", "pcn"): _Lengths(32, 4000, 40_000),
    ("true", "hmc"): _Lengths(4, 60, 400),
    ("true", "pcn"): _Lengths(4, 1000, 5000),
    ("delayed", "hmc"): _Lengths(8, 20, 200),
    ("delayed", "pcn"): _Lengths(8, 20, 200),
}
_SUBCHAINS = {"hmc": 12, "pcn": 300}
_PROPOSAL_WARMUP = {"hmc": 60, "pcn": 1000}
_PILOT_SOLVES = 16


def run_mcmc(
    operator: Operator | None,
    misfit: Misfit,
    at: Minimum,
    found: Spectrum,
    s: InferenceSettings,
    rng: np.random.Generator,
    progress: Progress,
) -> tuple[Draws, dict[str, Any]]:
    """Sample the posterior of `misfit`, and return the draws with a record of the run."""
    import arviz_stats  # noqa: F401  If it is missing, say so before the chains run.

    kind = "surrogate" if isinstance(misfit, SurrogateMisfit) else "true"
    kind = "delayed" if kind == "true" and operator is not None else kind
    given = s.model_dump(include=set(_Lengths._fields), exclude_none=True)
    lengths = _DEFAULTS[kind, s.sampler]._replace(**given)
    record = {"sampler": s.sampler, **lengths._asdict()}
    chains: Chains
    if operator is not None and isinstance(misfit, TrueMisfit):
        record["subchain"] = subchain = s.subchain or _SUBCHAINS[s.sampler]
        inner = _proposing_chains(operator, misfit, at, s.sampler, lengths.chains, rng, progress)
        chains = DelayedChains(inner, misfit, at, subchain, rng)
    else:
        chains = DirectChains(misfit, at, s.sampler, lengths.chains, rng)
    warm_up(chains, lengths.warmup, progress)
    draws = draw(
        chains, found.directions, draws=lengths.draws, samples=s.samples, rng=rng, progress=progress
    )
    return draws, record | draws.diagnostics.summary()


def _proposing_chains(
    operator: Operator,
    truth: TrueMisfit,
    at: Minimum,
    sampler: str,
    count: int,
    rng: np.random.Generator,
    progress: Progress,
) -> DirectChains:
    """Return tuned chains on the corrected surrogate, with the true gradients in its subspace."""
    rows = at.sensitivity if isinstance(at.sensitivity, np.ndarray) else None
    surrogate = Surrogate(operator, truth.space.prior, also=rows)
    rough, space = SurrogateMisfit(surrogate, truth.observations, truth.noise), surrogate.space
    correction, centre = Correction(rough, truth, at), space.components(at.x)

    def tuned(misfit: SurrogateMisfit, sampler: str, count: int, stage: str) -> DirectChains:
        local = misfit.at(centre)
        assert local is not None
        start = Minimum(centre, local.residual, local.sensitivity(), 0)
        chains = DirectChains(misfit, start, sampler, count, rng)
        warm_up(chains, _PROPOSAL_WARMUP[sampler], progress, stage)
        return chains

    x = tuned(correction.at_centre(), "hmc", _PILOT_SOLVES, "Exploring").position()[0]
    white = space.replace(rng.standard_normal((len(x), len(at.x))), x)
    return tuned(correction.fitted(white), sampler, count, "Tuning on the surrogate")
