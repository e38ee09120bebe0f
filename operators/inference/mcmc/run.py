"""Setting up the chains that the models and the settings call for."""

from functools import cache
from typing import Any

import numpy as np

from dinokit.data.support.progress import Progress
from dinokit.operators.devices import choose_device, device_for
from dinokit.operators.inference.mcmc.adaptation import Adaptation
from dinokit.operators.inference.mcmc.catalogue import SAMPLERS, sampler_for
from dinokit.operators.inference.mcmc.chains import Chains, DirectChains, warm_up
from dinokit.operators.inference.mcmc.delayed import DelayedChains
from dinokit.operators.inference.mcmc.sampler import Lengths
from dinokit.operators.inference.mcmc.sampling import draw
from dinokit.operators.inference.misfit import SurrogateMisfit, TrueMisfit
from dinokit.operators.inference.modes import Mode
from dinokit.operators.inference.settings import InferenceSettings
from dinokit.operators.operator import Operator

_MOST_SOLVES, _FAR_FROM_GAUSSIAN = 1000, 20.0


def run_mcmc(
    operator: Operator | None,
    misfit: SurrogateMisfit | TrueMisfit,
    modes: list[Mode],
    s: InferenceSettings,
    rng: np.random.Generator,
    progress: Progress,
    summary: dict[str, Any],
) -> dict[str, Any]:
    """Sample the posterior of `misfit`. Return fields of a `Posterior`, and add to `summary`.

    `operator` makes the proposals for a true model.
    """
    import arviz_stats  # noqa: F401  If it is missing, say so before the chains run.

    summary["sampler"] = sampler_for(misfit.space.prior, s.sampler)
    kind, improved = SAMPLERS[summary["sampler"]], None
    alone = _lengths(
        kind.on_operator if isinstance(misfit, SurrogateMisfit) else kind.on_problem, s
    )
    chains: Chains | None = None

    def place(model: Operator, count: int) -> Any:
        return choose_device(s.device) if s.device else device_for(model, count)

    @cache
    def direct() -> tuple[DirectChains, list[Any]]:
        """Return warm chains on the misfit itself, and states that they passed."""
        own = DirectChains(misfit, modes, kind, alone.chains, rng)
        return own, warm_up(own, alone.warmup, progress)

    def visited() -> np.ndarray:
        return np.array([row for x in direct()[1] for row in x.numpy()])

    if isinstance(misfit, SurrogateMisfit):
        device = place(misfit.surrogate.operator, alone.chains)
        misfit = SurrogateMisfit(misfit.surrogate.on(device), misfit.likelihood)
    elif operator is not None:
        lengths = _lengths(DelayedChains.lengths, s)
        budget = min(_MOST_SOLVES, lengths.chains * lengths.draws // 3)
        device = place(operator, lengths.chains)
        adaptation = Adaptation(
            operator, misfit, modes, kind, lengths.chains, device, rng, progress
        )
        is_bent = (summary["laplace_error"] or 0) > _FAR_FROM_GAUSSIAN
        budget = budget if s.solves is None else s.solves
        inner = adaptation.run(budget, visited if is_bent else None, insist=bool(s.subchain))
        summary |= adaptation.summary() | {"operator_helped": inner is not None}
        improved = adaptation.improved
        if inner is not None:
            # The wider the gap, the shorter the moves that pass.
            draws = s.draws or round(lengths.draws * np.clip(adaptation.gap, 1, 2) ** 2)
            lengths = lengths._replace(draws=draws)
            summary["subchain"] = subchain = s.subchain or kind.subchain
            chains = DelayedChains(inner, misfit, modes[0].x, subchain, rng)
            warm_up(chains, lengths.warmup, progress)
    if chains is None:
        chains, lengths = direct()[0], alone
    directions = modes[0].spectrum.directions
    found = draw(
        chains,
        directions,
        len(modes),
        draws=lengths.draws,
        samples=s.samples,
        rng=rng,
        progress=progress,
    )
    summary |= lengths._asdict() | found.diagnostics.summary()
    return found._asdict() | {"operator": improved}


def _lengths(usual: Lengths, s: InferenceSettings) -> Lengths:
    """Chains are long enough for the samples that are wanted, unless their length is given."""
    given = s.model_dump(include=set(Lengths._fields), exclude_none=True)
    draws = max(usual.draws, -(-s.samples // (s.chains or usual.chains)))
    return usual._replace(**{"draws": draws} | given)
