"""The risk of given controls, with its standard error, on fresh samples."""

from typing import NamedTuple

import numpy as np

from dinokit.data.support.progress import Progress
from dinokit.operators.decisions.minimizing import Goal
from dinokit.operators.decisions.responses import OperatorResponse, Response, TrueResponse
from dinokit.operators.decisions.risks import Risk
from dinokit.operators.decisions.sampling import pieces, usable_rows
from dinokit.operators.inference.control_variates import Estimates, controlled, plain

_SOLVES_AT_ONCE = 8


class Verdict(NamedTuple):
    """For each of a goal's quantities: its risk, that estimate's standard error, and its values."""

    risks: np.ndarray
    errors: np.ndarray
    values: np.ndarray


def judge(
    response: Response, goal: Goal, c: np.ndarray, count: int, rng: np.random.Generator
) -> Verdict:
    """Judge with one model, on so many draws."""
    quantities, blocks = response.expressed(goal.quantities), []
    for some in pieces(count, response.space.size):
        x = rng.standard_normal((some.stop - some.start, response.space.size))
        blocks.append(response.evaluate(response.scenarios(x), c, quantities)[0])
    values = np.vstack(blocks)
    return _verdict(goal, values[usable_rows(values, "at the optimum")])


def judge_on_truth(
    truth: TrueResponse,
    goal: Goal,
    c: np.ndarray,
    count: int,
    rng: np.random.Generator,
    progress: Progress,
    helper: tuple[OperatorResponse, Verdict] | None,
) -> Verdict:
    """Judge with true solves. An operator with its own verdict is their control variate."""
    true, paired = [], []
    reduced = [] if helper is None else helper[0].expressed(goal.quantities)
    for start in range(0, count, _SOLVES_AT_ONCE):
        white = rng.standard_normal((min(_SOLVES_AT_ONCE, count - start), truth.space.size))
        true.append(truth.evaluate(truth.scenarios(white), c, goal.quantities)[0])
        if helper is not None:
            scenarios = helper[0].scenarios(helper[0].space.components(white))
            paired.append(helper[0].evaluate(scenarios, c, reduced)[0])
        progress("Judging on the true model", start + len(white), count)
    groups = [np.vstack(rows) for rows in (true, paired) if rows]
    usable = usable_rows(np.hstack(groups), "at the optimum")
    others = [] if helper is None else [groups[1][usable], helper[1].values]
    return _verdict(goal, groups[0][usable], *others)


def _verdict(goal: Goal, values: np.ndarray, *others: np.ndarray) -> Verdict:
    found = [
        _estimate(risk, [group[:, [n]] for group in (values, *others)])
        for n, risk in enumerate(goal.risks)
    ]
    risks, errors = np.transpose(found)
    return Verdict(risks, errors, values)


def _estimate(risk: Risk, groups: list[np.ndarray]) -> tuple[float, float]:
    def statistics(columns: list[np.ndarray]) -> Estimates:
        if len(columns) == 1:
            return plain(columns[0], np.array([risk.level]))
        true, paired, many = columns
        return controlled(true, paired, many, len(many), np.array([risk.level]))

    first = statistics(groups)
    scores = statistics([risk.scores(own, first.mean[0], first.quantiles[0, 0]) for own in groups])
    return scores.mean[0], scores.standard_error[0]
