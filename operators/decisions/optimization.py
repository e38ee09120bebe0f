"""Optimization under uncertainty: the controls with the least risk."""

import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dinokit.data import InputError, Prior, Space
from dinokit.data.model import Model
from dinokit.data.store.results import write_arrays
from dinokit.data.support.limits import require_memory
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.decisions.controls import Bounds, Controls, range_of
from dinokit.operators.decisions.goals import cost_of, distance_to
from dinokit.operators.decisions.judging import Verdict, judge, judge_on_truth
from dinokit.operators.decisions.minimizing import Goal, Search, minimize_risk
from dinokit.operators.decisions.networks import is_quick
from dinokit.operators.decisions.quantities import Quantity, UserFunction
from dinokit.operators.decisions.refining import refined
from dinokit.operators.decisions.responses import (
    OperatorResponse,
    Response,
    TrueResponse,
    held_prior,
    sized_spaces,
)
from dinokit.operators.decisions.risks import Chance, named_risk
from dinokit.operators.decisions.sampling import white_draws
from dinokit.operators.decisions.settings import OptimizationSettings
from dinokit.operators.novelty import FAR, Novelty
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models

_log = logging.getLogger(__name__)
_OPERATOR_SAMPLES, _TRUE_SAMPLES, _IN_THE_TAIL = 4096, 256, 20
Function = Callable[..., Any]


@dataclass(frozen=True, repr=False)
class Optimum:
    """What `optimize` returns. The risk is judged on samples that the optimizer never saw.

    >>> from dinokit.pde import load_problem
    >>> problem = load_problem("control", cells=4)
    >>> best = optimize(problem, objective=lambda q, c: c @ c, bounds=(1, 2), samples=2, solves=8)
    >>> round(best.risk, 6), best.space.names
    (49.0, ['rates'])
    >>> best.save("optimum.h5")
    """

    control: np.ndarray
    """The parts of `space`, one after another. `space.split(control)` gives them by name."""
    risk: float
    """Without the cost. It is the true model's, if there is one."""
    standard_error: float
    values: np.ndarray
    """The objective in each fresh sample."""
    history: np.ndarray
    """What the optimizer minimized, after each iteration."""
    bounds: np.ndarray
    """(2, controls)."""
    space: Space
    operator: Operator | None
    """The operator that was trained further, if `refine` asked for it."""
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"Optimum({self.summary})"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an HDF5 file with the arrays, each part by name, and `summary` as an attribute."""
        names = "control", "risk", "standard_error", "values", "history", "bounds"
        arrays = {name: getattr(self, name) for name in names}
        parts = self.space.split(self.control)
        arrays |= {name + "_" * (name in names): own for name, own in parts.items()}
        write_arrays(Path(path), arrays, summary=json.dumps(self.summary))


def optimize(
    model: Operator | Model,
    *,
    target: Any = None,
    objective: Function | None = None,
    cost: float | Function | None = None,
    constraint: Function | None = None,
    bounds: Bounds | None = None,
    known: Mapping[str, ArrayLike] | None = None,
    correct: Model | None = None,
    prior: Prior | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Optimum:
    """Find the controls of an operator or a true `model` that minimize an objective's risk.

    The objective is the squared distance to `target`: one value for each output, a file of them,
    or values for some parts by name. Or it is `objective(outputs, controls)`, a torch function of
    one sample. `constraint` is another, which must be at most 0 with the set `probability`. `cost`
    is added to the risk: a function of the controls, or a weight for their squared norm.

    `bounds` is (lower, upper), or such pairs by name, and by default the controls' own range.
    `known` fixes parts by name. The true model `correct` judges an operator's result, and with
    `refine` improves it. `prior` replaces the model's. `settings` are `OptimizationSettings`.

        >>> from dinokit.pde import load_problem
        >>> problem = load_problem("control", cells=4)
        >>> best = optimize(problem, target=np.full(25, 0.5), samples=4, solves=8, iterations=3)
        >>> best.control.shape
        (49,)
    """
    s, models = OptimizationSettings(**settings), Models(model, correct, prior)
    if (target is None) == (objective is None):
        raise InputError("Give either a target or an objective, to say what is to be minimized.")
    if s.refine and correct is None:
        raise InputError("`refine` trains an operator on true solves. Name these with `correct`.")
    if s.budget is not None and cost is None:
        raise InputError("A budget limits the cost. Give `cost` too.")
    if "probability" in settings and constraint is None:
        raise InputError("`probability` is that of a constraint. Give `constraint` too.")
    risks = [named_risk(s.risk), *([] if constraint is None else [Chance(s.probability)])]
    parameters, outputs = sized_spaces(models)
    controls = _controls(models, parameters, s, known or {}, bounds)
    quantities: list[Quantity] = []
    summary: dict[str, Any] = {"model": models.label, "measure": s.risk}
    if target is not None:
        distance, weights = distance_to(target, models, outputs, s.weights)
        quantities.append(distance)
        summary |= {"weights": weights} if len(weights) > 1 else {}
    for role, function in {"objective": objective, "constraint": constraint}.items():
        if function is not None:
            quantities.append(UserFunction(function, role, outputs, controls.space))
    goal = Goal(quantities, risks, None if cost is None else cost_of(cost, controls), s.budget)
    constant = dict(known or {}) | controls.space.split(controls.centre)
    held = held_prior(models.require_prior(), parameters, constant)
    run = _Run(
        models, held, controls, goal, s, progress, is_random=len(constant) < len(parameters.parts)
    )
    search, verdict = run.complete()
    summary |= {"risk": float(verdict.risks[0]), "standard_error": float(verdict.errors[0])}
    summary |= {} if goal.cost is None else {"cost": float(goal.cost(search.control)[0])}
    return Optimum(
        search.control,
        summary["risk"],
        summary["standard_error"],
        verdict.values[:, 0],
        np.array(search.history),
        np.array([controls.lower, controls.upper]),
        controls.space,
        run.operator if s.refine else None,
        summary | _constraint_summary(verdict, s.probability) | run.summary,
    )


def _controls(
    models: Models,
    parameters: Space,
    s: OptimizationSettings,
    known: Mapping[str, Any],
    bounds: Bounds | None,
) -> Controls:
    marked = [part.name for part in parameters if part.control]
    names = [name for name in s.controls or marked if name not in known]
    if not names:
        raise InputError(
            f"This model has no controls{' left to choose' * bool(marked)}: its parameter has the "
            f"parts {', '.join(parameters.names)}. Declare a part as a `Control` in the problem, "
            "or name one with the setting `controls`."
        )
    controls = Controls(parameters, range_of(models), names)
    if models.operator is not None:
        controls.keep_to_training()
    if bounds is not None:
        controls.set_bounds(bounds, only_within=models.operator is not None)
    return controls


def _constraint_summary(verdict: Verdict, wanted: float) -> dict[str, float]:
    if len(verdict.risks) == 1:
        return {}
    chance, error = float(verdict.risks[1].clip(0, 1)), float(verdict.errors[1])
    if chance < wanted - 3 * error:
        _log.warning(
            "Warning: On fresh samples the constraint holds with the probability %.3g, and not "
            "%g. Use more `samples`, or a more accurate operator.",
            *(chance, wanted),
        )
    return {"probability": chance, "probability_standard_error": error}


def _warn_of_unknown_ground(
    response: OperatorResponse, controls: Controls, c: np.ndarray, rng: np.random.Generator
) -> None:
    operator = response.surrogate.operator
    (m := response.space.prior.centre.copy())[controls.entries] = c
    if Novelty(operator).distances(m[None])[0] > 0.99 * FAR:
        _log.warning(
            "Warning: The optimal controls lie far from those that the operator was trained on. "
            "Check them with --correct, or add a cost or bounds."
        )
    if operator.failures is not None:
        z = response.scenarios(rng.standard_normal((256, response.space.size))) + response.shift(c)
        if (share := operator.failures.chances(z.numpy(force=True)).mean()) > 0.01:
            _log.warning(
                "Warning: At these controls about %.0f%% of the true solves are expected to fail, "
                "and there the operator has learnt nothing.",
                100 * share,
            )


class _Run:
    def __init__(
        self,
        models: Models,
        prior: Prior,
        controls: Controls,
        goal: Goal,
        s: OptimizationSettings,
        progress: Progress,
        *,
        is_random: bool,
    ) -> None:
        self._prior, self._controls, self._goal = prior, controls, goal
        self._settings, self._progress, self.operator = s, progress, models.operator
        self._truth = None
        if models.truth is not None:
            self._truth = TrueResponse(models.truth, prior, controls, models.outputs().size)
        tail = min(1 - risk.level for risk in goal.risks)
        enough = math.ceil(round(_IN_THE_TAIL / tail, 6))
        usual = _OPERATOR_SAMPLES if is_quick(self.operator) else _TRUE_SAMPLES
        self._samples = s.samples or max(usual, math.ceil(enough / 2))
        self._solves = s.solves or max(_TRUE_SAMPLES, enough)
        self._tests = s.test_samples or 4 * max(usual, enough)
        counts = {"samples": self._samples}
        counts |= {"solves": self._solves} if self._truth else {}
        counts |= {"test_samples": self._tests} if self.operator else {}
        if not is_random:
            self._samples, self._solves, self._tests = 1, 4, 4
        elif counts[fewest := min(counts, key=counts.__getitem__)] * tail < 1 - 1e-9:
            raise InputError(
                f"{fewest} = {counts[fewest]} leaves no sample beyond the level {1 - tail:g}. Give "
                f"{enough:,} or more, or a lower level."
            )
        self.summary: dict[str, Any] = {}

    def complete(self) -> tuple[Search, Verdict]:
        s, truth, goal = self._settings, self._truth, self._goal
        for_tests, for_solves, for_training = np.random.default_rng([s.seed, 1]).spawn(3)
        helper, response = None, self._response()
        search = self._search(response, self._controls.centre, "Optimizing")
        for number in range(1, s.refine + 1):
            assert isinstance(response, OperatorResponse)
            assert truth is not None
            near = self._controls, search.control, goal
            self.operator = refined(response, truth, *near, s, for_training, self._progress)
            response = self._response()
            search = self._search(response, search.control, f"Optimizing again ({number})")
        if isinstance(response, OperatorResponse):
            verdict = judge(response, goal, search.control, self._tests, for_tests)
            helper = response, verdict
            _warn_of_unknown_ground(response, self._controls, search.control, for_tests)
            self.summary |= {"surrogate_risk": float(verdict.risks[0])} if truth else {}
        if truth is not None:
            counts = self._solves, for_solves, self._progress
            verdict = judge_on_truth(truth, goal, search.control, *counts, helper)
            self.summary |= {"true_solves": truth.solves, "failed_solves": truth.failures}
        at_bounds = self._controls.are_at_bounds(search.control)
        self.summary |= {"samples": self._samples, "fresh_samples": len(verdict.values)}
        self.summary |= {"iterations": len(search.history) - 1, "at_bounds": int(at_bounds.sum())}
        return search, verdict

    def _response(self) -> Response:
        if self.operator is not None:
            return OperatorResponse(self.operator, self._prior, self._controls)
        assert self._truth is not None
        return self._truth

    def _search(self, response: Response, start: np.ndarray, stage: str) -> Search:
        s, count = self._settings, self._samples
        require_memory(32 * count * response.space.size, f"{count:,} samples", "Ask for fewer.")
        x = white_draws(response.space.size, np.random.default_rng([s.seed, 0]))(count)
        # With an exact mean, the part of the error that is linear in the noise is gone.
        x = (x - x.mean(axis=0)) * math.sqrt(count / max(1, count - 1))
        self._progress(stage, 0, s.iterations)
        found = minimize_risk(
            response,
            x,
            self._controls,
            self._goal,
            start,
            s,
            lambda done: self._progress(stage, done, s.iterations),
        )
        self._progress(stage, done := max(1, len(found.history) - 1), done)
        return found
