"""An operator's errors on the samples that it keeps, and was never trained on."""

from typing import Any

import numpy as np
import torch

from dinokit.data import Basis, Dataset, DatasetError
from dinokit.data.basis import logarithms
from dinokit.data.covariance import Scatter, fit_scatter
from dinokit.operators.evaluation import require_same_spaces
from dinokit.operators.operator import HeldOut, Operator
from dinokit.operators.training.split import unseen, with_signatures

FEWEST = 4
HOW_TO_MEASURE = (
    "Measure them on samples that it has not seen: `dinokit evaluate MODEL DATA --keep`, or "
    "`measure_errors(operator, data)`."
)
_MOST_ROWS, _ROWS_OF_ANY_SIZE, _MOST_NUMBERS, _ROWS_AT_ONCE = 1000, 100, 2**22, 128


def measure_errors(operator: Operator, data: Dataset) -> None:
    """Let an operator keep its errors on the samples of `data` that it was not trained on.

    Inference adds them to the noise, and `predict` gives error bars by them. `train` does this
    itself with the samples that it holds out, and `save_operator` stores them.
    """
    require_same_spaces(operator, data)
    new = unseen(data, operator.seen, operator.description.parameters)
    if len(new) < FEWEST:
        raise DatasetError(
            f"{data.path} has {len(new)} samples that the operator was not trained on, and its "
            f"errors need {FEWEST}. Generate more, or a dataset with another --seed."
        )
    keep_test_samples(operator, new)


def keep_test_samples(operator: Operator, test: Dataset, *others: Dataset) -> None:
    """Note the test samples of an operator, and keep some. `others` only add to its errors."""
    operator.tested = with_signatures(operator.tested, test, operator.description.parameters)
    operator.held_out = _first_samples(operator, test, *others) or operator.held_out


def _first_samples(operator: Operator, *datasets: Dataset) -> HeldOut | None:
    """Return the first samples of some datasets, as many as are worth their room in a file."""
    width = len(operator.output_mean) + operator.input_basis.rank
    room, parts = min(_MOST_ROWS, max(_ROWS_OF_ANY_SIZE, _MOST_NUMBERS // width)), []
    for data in datasets:
        room -= len(some := data.subset(slice(room)))
        for batch in some.batches() if len(some) else ():
            parts.append(hold_out(operator, batch.parameters[:], batch.outputs[:]))
    if sum(len(part.inputs) for part in parts) < FEWEST:
        return None
    return HeldOut(*map(np.concatenate, zip(*parts, strict=True)))


def hold_out(operator: Operator, m: np.ndarray, q: np.ndarray) -> HeldOut:
    """Return rows of parameters and true outputs in the form that an operator keeps."""
    basis = operator.input_basis
    z, mean = basis.encode(m), operator.output_mean.numpy(force=True)
    sizes = unseen_sizes(basis, operator.description.parameters.scales, m, z)
    return HeldOut(*(array.astype(np.float32) for array in (z, q - mean, sizes)))


def unseen_sizes(basis: Basis, scales: np.ndarray, m: np.ndarray, z: np.ndarray) -> np.ndarray:
    """Return the root mean square of what the basis leaves out of each row, in parts' scales."""
    rest = logarithms(m, basis.logarithmic) - basis.mean - z @ basis.decoder.T
    return np.sqrt(np.square(rest / scales).mean(axis=1))


@torch.no_grad()
def reduced_outputs(operator: Operator, z: np.ndarray) -> np.ndarray:
    """Return `operator.reduced` of rows, in float64."""
    inputs = torch.tensor(z).to(operator.input_mean)
    parts = [operator.reduced(part) for part in inputs.split(_ROWS_AT_ONCE)]
    return torch.cat(parts).double().numpy(force=True)


def errors_on(operator: Operator, held: HeldOut) -> np.ndarray:
    """Return the true outputs minus the operator's, (samples, dQ)."""
    return held.outputs - reduced_outputs(operator, held.inputs) @ operator.output_basis.decoder.T


def error_scatter(
    operator: Operator, matrix: Any = None, held: HeldOut | None = None
) -> Scatter | None:
    """Return the distribution of the operator's errors, or of `matrix` times them, if known."""
    if (held := held or operator.held_out) is None:
        return None
    errors = errors_on(operator, held)
    return fit_scatter(errors if matrix is None else (matrix @ errors.T).T)
