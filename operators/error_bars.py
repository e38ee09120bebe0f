"""Error bars for an operator's outputs, from its errors on held-out samples."""

import numpy as np
import scipy

from dinokit.operators.held_out import Errors, unseen_sizes
from dinokit.operators.operator import Operator

COVERAGE = 0.95
_FOLDS, _RIDGE = 8, 0.3
_ROUNDING = 2 * float(np.finfo(np.float32).eps)


class ErrorBars:
    """The bar of output j at an input is size_j * difficulty(input) * factor.

    size_j is the output's root mean square error. The difficulty is a product of powers of a few
    signs, such as how nonlinear the operator is at the input, fitted to the held-out samples. The
    factor makes the bars cover `COVERAGE` of the errors of samples that had no part in the fit.
    """

    def __init__(self, operator: Operator) -> None:
        held = operator.held_out
        assert held is not None
        errors, reduced = Errors(operator), operator.reduced
        self._bases = operator.input_basis, operator.output_basis
        self._part_scales = operator.description.parameters.scales
        self._scale = reduced.input_scale.double().numpy(force=True)
        self._linear = None if reduced.linear is None else reduced.linear.double().numpy(force=True)
        self._offset = reduced.offset.double().numpy(force=True)
        signs = self._signs(held.inputs, errors.reduced, held.unseen)
        self._least, self._most = signs.min(axis=0), signs.max(axis=0)
        self._centre = (logs := self._logarithms(signs)).mean(axis=0)
        logs, squares = logs - self._centre, np.square(errors.rows)
        fold_of, scores = np.arange(len(logs)) % _FOLDS, []
        for left_out in (fold_of == fold for fold in np.unique(fold_of)):
            powers, sizes = _fit(logs[~left_out], squares[~left_out])
            bars = np.exp(logs[left_out] @ powers)[:, None] * sizes[sizes > 0]
            scores.append((np.sqrt(squares[left_out][:, sizes > 0]) / bars).ravel())
        self._powers, sizes = _fit(logs, squares)
        every = np.concatenate(scores)
        self._sizes = sizes * (np.quantile(every, COVERAGE) if len(every) else 0.0)

    def __call__(self, m: np.ndarray, q: np.ndarray) -> np.ndarray:
        """Return the bars for rows of parameters and of the operator's outputs there."""
        inputs, outputs = self._bases
        z = inputs.encode(m)
        signs = self._signs(z, outputs.encode(q), unseen_sizes(inputs, self._part_scales, m, z))
        difficulty = np.exp((self._logarithms(signs) - self._centre) @ self._powers)
        # Past the held-out inputs nothing is measured, and errors grow faster than within them.
        beyond = np.square(signs[:, 0] / (self._most[0] or 1.0))
        difficulty *= beyond.clip(min=1)
        return np.hypot(difficulty[:, None] * self._sizes, _ROUNDING * q)

    def _signs(self, z: np.ndarray, y: np.ndarray, unseen: np.ndarray) -> np.ndarray:
        change = y - self._offset
        bend = change if self._linear is None else change - z @ self._linear.T
        lengths = [np.linalg.norm(rows, axis=1) for rows in (z * self._scale, change, bend)]
        return np.column_stack([*lengths, unseen])

    def _logarithms(self, signs: np.ndarray) -> np.ndarray:
        """An input that is easier than all held-out ones counts as the easiest of them."""
        return np.log(np.maximum(signs, self._least) + 1e-6 * self._most + 1e-300)


def _fit(logs: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the powers, none negative, and each output's error at the difficulty 1."""
    typical = squares.mean(axis=0)
    if not (varies := typical > 0).any():
        return np.zeros(logs.shape[1]), typical
    targets = np.log((squares[:, varies] / typical[varies]).mean(axis=1) + 1e-12) / 2
    rows = np.vstack([logs - logs.mean(axis=0), _RIDGE * np.eye(logs.shape[1])])
    powers = scipy.optimize.nnls(rows, np.pad(targets - targets.mean(), (0, logs.shape[1])))[0]
    return powers, np.sqrt(np.exp(-2 * logs @ powers) @ squares / len(squares))
