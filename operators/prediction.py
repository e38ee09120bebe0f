"""Outputs and Jacobians of many parameters, with error bars and a flag on the far ones."""

import logging
from collections.abc import Iterator
from operator import is_not
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch

from dinokit.data import InputError
from dinokit.data.model import Model
from dinokit.operators.error_bars import ErrorBars
from dinokit.operators.held_out import HOW_TO_MEASURE
from dinokit.operators.novelty import FAR, Novelty
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models
from dinokit.operators.torch_model import TorchModel

_log = logging.getLogger(__name__)
_NUMBERS_AT_ONCE, _ROWS_AT_ONCE, _SOLVES_AT_ONCE = 2**24, 1024, 8
_JUDGES: WeakKeyDictionary[Operator, Any] = WeakKeyDictionary()


class Prediction(NamedTuple):
    """One row for each parameter.

    >>> from dinokit.operators import train
    >>> m = np.random.default_rng(0).standard_normal((60, 3))
    >>> operator = train({"parameters": m, "outputs": np.sin(m)}, epochs=1, depth=1).operator
    >>> predict(operator, [m[0], 100 * m[0]]).flagged
    array([False,  True])
    """

    outputs: np.ndarray
    jacobians: np.ndarray | None
    distances: np.ndarray
    """From the training distribution, in standard deviations. NaN where it is not known."""
    flagged: np.ndarray
    """Whether the distance is above 6, so that the outputs may be wrong."""
    error_bars: np.ndarray | None = None
    """The true output lies within so much of each one 95 times in 100. None for a true model, and
    for an operator that does not know its errors."""


def predict(model: Operator | Model, parameters: Any, *, jacobians: bool = False) -> Prediction:
    """Evaluate an operator or a true model at rows (samples, dM), or at one row (dM,).

    With `jacobians`, the result also has dq/dm of each row.

        >>> from dinokit.operators import train
        >>> m = np.random.default_rng(0).standard_normal((60, 3))
        >>> operator = train({"parameters": m, "outputs": np.sin(m)}, epochs=1, depth=1).operator
        >>> found = predict(operator, m[:5], jacobians=True)
        >>> found.outputs.shape, found.error_bars.shape, found.jacobians.shape
        ((5, 3), (5, 3), (5, 3, 3))
    """
    if isinstance(parameters, torch.Tensor):
        parameters = parameters.detach().cpu().double().numpy()
    rows = parameters if np.ndim(parameters) > 1 else np.atleast_2d(parameters)
    parts = zip(*predict_in_batches(model, rows, jacobians=jacobians), strict=True)
    joined: list[Any] = [None if part[0] is None else np.concatenate(part) for part in parts]
    return Prediction(*joined)


def _judges(operator: Operator) -> tuple[Novelty, ErrorBars | None]:
    """Return what is built for an operator once, and again whenever that changes."""
    tensors = [*operator.parameters(), *operator.buffers()]
    stamp = [(t.data_ptr(), t.is_inference() or t._version) for t in tensors]
    sources, known = (operator.description, operator.held_out), _JUDGES.get(operator)
    if known is None or known[0] != stamp or any(map(is_not, known[1], sources, strict=True)):
        bars = None if operator.held_out is None else ErrorBars(operator)
        _JUDGES[operator] = known = stamp, sources, (Novelty(operator), bars)
    return known[2]


def predict_in_batches(
    model: Operator | Model, parameters: Any, *, jacobians: bool = False
) -> Iterator[Prediction]:
    """Do the work of `predict` a few rows at a time, for rows that may not fit in memory."""
    if len(shape := np.shape(parameters)) != 2 or 0 in shape:
        raise InputError(f"The parameters have the shape {shape}. Give (samples, dM), not empty.")
    models = Models(model)
    operator = models.operator
    novelty, bars = (None, None) if operator is None else _judges(operator)
    function = model if isinstance(model, Operator | TorchModel) else TorchModel(model)
    size = shape[1] * (models.output_size or 1) if jacobians else shape[1]
    most = _SOLVES_AT_ONCE if novelty is None else _ROWS_AT_ONCE
    count, far = max(1, min(most, _NUMBERS_AT_ONCE // size)), []
    for start in range(0, shape[0], count):
        m = np.array(parameters[start : start + count], dtype=np.float64)
        if not (finite := np.isfinite(m).all(axis=1)).all():
            row = start + int(np.argmin(finite))
            raise InputError(f"Row {row} of the parameters holds NaN or infinity. Correct it.")
        with torch.no_grad():
            q, rows = function.value_and_jacobian(m) if jacobians else (function(m), None)
        distances = np.full(len(m), np.nan) if novelty is None else novelty.distances(m)
        far += (start + np.flatnonzero(flagged := distances > FAR)).tolist()
        derivatives = None if rows is None else rows.numpy(force=True)
        outputs = q.numpy(force=True)
        widths = None if bars is None else bars(m, outputs).astype(outputs.dtype)
        yield Prediction(outputs, derivatives, distances, flagged, widths)
    if operator is not None and bars is None:
        _log.warning(
            "Warning: This operator gives no error bars, for it does not know its errors. %s",
            HOW_TO_MEASURE,
        )
    if far:
        _log.warning(
            "Warning: %d of %d parameters are far outside the training distribution (rows %s%s, "
            "counted from 0), so their outputs may be wrong. Check their units and node order.",
            *(len(far), shape[0], ", ".join(map(str, far[:8])), ", ..." * (len(far) > 8)),
        )
    elif novelty is not None and not novelty.is_known:
        _log.warning(
            "Warning: This operator holds neither a prior nor the spread of its training data, so "
            "parameters far from that data cannot be flagged."
        )
