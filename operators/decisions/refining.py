"""True solves near an optimum, on which an operator is trained further."""

import numpy as np

from dinokit.data.support.limits import require_memory
from dinokit.data.support.progress import Progress
from dinokit.operators.decisions.controls import Controls
from dinokit.operators.decisions.minimizing import Goal
from dinokit.operators.decisions.responses import OperatorResponse, TrueResponse
from dinokit.operators.decisions.settings import OptimizationSettings
from dinokit.operators.operator import Operator
from dinokit.operators.training.refining import Refinement

_REACH, _POOL = 0.1, 16


def refined(
    response: OperatorResponse,
    truth: TrueResponse,
    controls: Controls,
    c: np.ndarray,
    goal: Goal,
    s: OptimizationSettings,
    rng: np.random.Generator,
    progress: Progress,
) -> Operator:
    """Return the operator after training near the controls c.

    Half of the scenarios are the prior's, and half are drawn by their weight in the goal's risks.
    """
    count, space = s.refine_samples, response.space
    size = 8 * count * (_POOL * space.size + 3 * space.prior.dimension)
    require_memory(size, f"{count:,} `refine_samples`", "Ask for fewer.")
    x = rng.standard_normal((_POOL * count, space.size))
    values = response.evaluate(response.scenarios(x), c, response.expressed(goal.quantities))[0]
    chances = np.full(len(x), len(goal.risks) / len(x))
    for risk, own in zip(goal.risks, np.nan_to_num(values.T), strict=True):
        chances += (weights := np.abs(risk.smoothed(own)[1])) / weights.sum()
    m = space.complete(x[rng.choice(len(x), count, False, chances / chances.sum())], rng)
    t = controls.coordinates(c) + _REACH * rng.standard_normal((count, len(c)))
    m[:, controls.entries] = controls.values(t)
    seed = int(rng.integers(2**62))
    refinement = Refinement(response.surrogate.operator, truth.model, seed=seed)
    refinement.solve(m, progress)
    truth.solves += refinement.solves
    truth.failures += refinement.failures
    return refinement.train(s.refine_steps, progress)
