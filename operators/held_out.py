"""An operator's errors on the samples that it keeps, and was never trained on."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dinokit.data import Basis, Dataset, DatasetError
from dinokit.data.basis import logarithms
from dinokit.data.covariance import Scatter, fit_scatter
from dinokit.operators.devices import device_for, evaluated, precise_copy
from dinokit.operators.evaluation import require_same_spaces
from dinokit.operators.operator import HeldOut, Operator
from dinokit.operators.training.split import unseen, with_signatures

FEWEST = 4
HOW_TO_MEASURE = (
    "Measure them on samples that it has not seen: `dinokit evaluate MODEL DATA --keep`, or "
    "`measure_errors(operator, data)`."
)
_MOST_ROWS, _ROWS_OF_ANY_SIZE, _MOST_NUMBERS, _FEWEST_NEAR = 1000, 100, 2**22, 20


def measure_errors(operator: Operator, data: Dataset) -> None:
    """Let an operator keep its errors on the samples of `data` that it was not trained on.

    Inference adds them to the noise, and `predict` gives error bars by them. `train` does this
    itself with the samples that it holds out, and `save_operator` stores them.

        >>> from dinokit.data import import_dataset
        >>> from dinokit.operators import train
        >>> m = np.random.default_rng(0).standard_normal((60, 3))
        >>> operator = train({"parameters": m, "outputs": np.sin(m)}, epochs=1, depth=1).operator
        >>> new = import_dataset({"parameters": -m, "outputs": np.sin(-m)}, "new-data")
        >>> measure_errors(operator, new)
        >>> len(operator.held_out.inputs)
        60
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
    return joined(*parts)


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


def joined(*parts: HeldOut | None) -> HeldOut | None:
    """Return the rows of all, if they are enough to show an operator's errors."""
    known = [part for part in parts if part is not None]
    if sum(len(part.inputs) for part in known) < FEWEST:
        return None
    return HeldOut(*map(np.concatenate, zip(*known, strict=True)))


def reach_of_solves(operator: Operator) -> float:
    """Return a length of reduced outputs that is far beyond those of the held-out samples."""
    if (held := operator.held_out) is None:
        return np.inf
    lengths = np.linalg.norm(held.outputs @ operator.output_basis.encoder, axis=1)
    return float(max(1.5 * lengths.max(), 5 * np.sqrt(np.mean(lengths**2))))


def reduced_outputs(operator: Operator, z: np.ndarray) -> np.ndarray:
    """Return `operator.reduced` of rows, in float64."""
    return evaluated(precise_copy(operator, device_for(operator, len(z))), z)


class Errors:
    """The errors of an operator that has `held_out` samples."""

    def __init__(self, operator: Operator) -> None:
        held = operator.held_out
        assert held is not None
        basis, self.reduced = operator.output_basis, reduced_outputs(operator, held.inputs)
        self.rows = held.outputs - (basis.decoder @ self.reduced.T).T
        """The true outputs minus the operator's, (samples, dQ)."""
        self._true = held.outputs + basis.mean
        self._whole: Scatter | None = None

    def scatter(
        self, matrix: Any = None, is_near: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> Scatter:
        """Return the distribution of the errors, or of `matrix` times them.

        If `is_near` marks enough rows of the true outputs, these alone count.
        """
        near = None if is_near is None else is_near(self._true)
        is_local = near is not None and _FEWEST_NEAR <= near.sum() < len(near)
        rows = self.rows[near] if is_local else self.rows
        if matrix is not None or is_local:
            return fit_scatter(rows if matrix is None else (matrix @ rows.T).T)
        self._whole = self._whole or fit_scatter(rows)
        return self._whole
