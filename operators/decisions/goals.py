"""From a user's target, functions and cost to what an optimizer minimizes."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dinokit.data import InputError, Part, Space, read_observations
from dinokit.operators.decisions.controls import Controls
from dinokit.operators.decisions.minimizing import Cost
from dinokit.operators.decisions.quantities import Distance, UserFunction
from dinokit.operators.pairing import Models, try_to_solve

_DRAWS_FOR_SCALES = 64


def distance_to(
    target: Any, models: Models, outputs: Space, given: Mapping[str, float] | None
) -> tuple[Distance, dict[str, float]]:
    """Return the squared distance to values, a file of them or parts by name, and its weights.

    Several parts are measured in the first one's unit, each by how much it varies under the prior.
    """
    if isinstance(target, Mapping):
        target = outputs.join(dict.fromkeys(outputs.names, np.nan) | dict(target))
    if isinstance(target, str | os.PathLike):
        target = read_observations(target, outputs)
    matrix = getattr(target, "matrix", None)
    space = outputs if matrix is None else target.space
    weights = {space[name].name: weight for name, weight in (given or {}).items()}
    if len(weights) < len(space.parts):
        weights = _by_variation(models, space, matrix) | weights
    distance = Distance.to(_checked(target, space.size), space, weights)
    return distance if matrix is None else replace(
        distance, matrix=distance.matrix @ matrix
    ), weights


def _checked(target: Any, size: int) -> np.ndarray:
    try:
        values = np.asarray(target, dtype=np.float64)
    except TypeError, ValueError:
        raise InputError(f"The target must be numbers, not {target!r:.60}.") from None
    if (
        values.squeeze().shape not in ((), (size,))
        or np.isinf(values).any()
        or np.isnan(values).all()
    ):
        raise InputError(
            f"The target has the shape {values.shape}, or no finite values. Give one for each of "
            f"the {size} outputs, in the order of `output_coordinates`."
        )
    return np.resize(values, size)


def _by_variation(models: Models, space: Space, matrix: Any) -> dict[str, float]:
    if len(space.parts) == 1:
        return {space.names[0]: 1.0}
    q = _some_outputs(models, _DRAWS_FOR_SCALES)
    q = q if matrix is None else q @ matrix.T
    sizes = [_spread(part, q[:, part.entries]) for part in space]
    return {name: (sizes[0] / size) ** 2 for name, size in zip(space.names, sizes, strict=True)}


def _spread(part: Part, rows: np.ndarray) -> float:
    """Return how much rows vary, or their size if they are constant."""
    spread, size = (np.linalg.norm(part.norms(own)) for own in (rows - rows.mean(axis=0), rows))
    return float(spread if spread > 1e-12 * size else size or 1.0)


@torch.no_grad()
def _some_outputs(models: Models, count: int) -> np.ndarray:
    prior = models.require_prior()
    m = prior.from_white(np.random.default_rng(0).standard_normal((count, prior.size)))
    if models.operator is not None:
        return models.operator(m).double().numpy(force=True)
    assert models.truth is not None
    values = [at_m.value for row in m if (at_m := try_to_solve(models.truth, row)) is not None]
    if len(values) < 2:
        raise InputError("Nearly all solves fail. Check the problem with `dinokit check`.")
    return np.array(values)


def cost_of(given: float | Callable[..., Any], controls: Controls) -> Cost:
    """Return a user's function of the controls, or so many times their squared norm."""
    if callable(given):
        function, none = UserFunction(given, "cost", None, controls.space), np.zeros((1, 0))
        return lambda c: (function.values(none, c)[0], function.gradients(none, c, np.ones(1))[1])
    if not (isinstance(given, int | float | np.number) and 0 <= given < np.inf):
        raise InputError(f"The cost is {given!r:.60}. Give a function, or a weight of 0 or more.")
    matrix = float(given) * controls.inner_product()
    return lambda c: (float(c @ (matrix @ c)), 2 * (matrix @ c))
