"""The errors of an operator on samples that it has never seen."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dinokit.data import Dataset, DatasetError
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.operator import Operator
from dinokit.operators.training.projection import stored_frame
from dinokit.operators.training.split import unseen

_WORST = 5
_ERRORS = (
    "output_error",
    "jacobian_error",
    "output_error_of_bases",
    "jacobian_error_of_bases",
    "gradient_error",
    "hessian_error",
)


@dataclass(frozen=True)
class Evaluation:
    """Relative errors in the full space. Each is None where the data has no Jacobians for it."""

    indices: np.ndarray
    """The sample index of each held-out sample."""
    errors: dict[str, np.ndarray]
    """Each sample's relative errors, by the names in `summary`."""
    training_samples_left_out: int
    jacobian_norm: str

    @property
    def output_error(self) -> float:
        """The root mean square of |q - q_w| / |q|."""
        return _root_mean_square(self.errors["output_error"])

    @property
    def jacobian_error(self) -> float | None:
        """The root mean square of |(J - J_w) C^(1/2)| / |J C^(1/2)|."""
        return self.summary()["jacobian_error"]

    def summary(self) -> dict[str, Any]:
        """Return the root mean square of every error, and the worst samples, as JSON values."""
        known = {name: _root_mean_square(errors) for name, errors in self.errors.items()}
        worst = np.argsort(-self.errors["output_error"], kind="stable")[:_WORST]
        shown = [name for name in _ERRORS[:2] if name in known]
        return {name: known.get(name) for name in _ERRORS} | {
            "samples": len(self.indices),
            "training_samples_left_out": self.training_samples_left_out,
            "jacobian_norm": self.jacobian_norm,
            "worst_samples": [
                {"index": int(self.indices[row])} | {k: float(self.errors[k][row]) for k in shown}
                for row in worst
            ],
        }


def evaluate(operator: Operator, data: Dataset, *, progress: Progress = no_progress) -> Evaluation:
    """Measure an operator on those samples of `data` whose parameters it was not trained on."""
    require_same_spaces(operator, data)
    held_out = unseen(data, operator.seen)
    if len(held_out) == 0:
        raise DatasetError(
            f"The operator was trained on all {len(data)} samples of {data.path}, so none can test "
            "it. Generate more, or a dataset with another --seed."
        )
    meter, errors, done = _Meter(operator, held_out), defaultdict(list), 0
    for batch in held_out.batches():
        for name, values in meter.measure(batch).items():
            errors[name].append(values)
        progress("Evaluating", done := done + len(batch), len(held_out))
    joined = {name: np.concatenate(parts) for name, parts in errors.items()}
    left_out = len(data) - len(held_out)
    return Evaluation(held_out.indices, joined, left_out, data.description.jacobian_norm)


def require_same_spaces(operator: Operator, data: Dataset) -> None:
    """Refuse a dataset from another mesh or with other sensors."""
    if len(data) == 0:
        raise DatasetError(f"{data.path} has no samples. Finish `dinokit generate` first.")
    sides = {
        "parameter": (len(operator.input_mean), data.parameters.shape[1], "mesh"),
        "output": (len(operator.output_mean), data.outputs.shape[1], "set of sensors or mesh"),
    }
    for side, (size, given, what) in sides.items():
        cause = operator.description.difference(data.description, side)
        if size != given:
            cause = f"its {side}s have {given} entries, and the operator's have {size}"
        if cause:
            raise DatasetError(
                f"{data.path} comes from another {what}: {cause}. Use data made with the "
                "settings that `dinokit info` shows for the model."
            )


class _Meter:
    """Measures in float64 through small Gram matrices, and so never forms J_w.

    With J_w = D R E^T for the bases D and E, everything follows from R, J C E and J C J^T.
    """

    def __init__(self, operator: Operator, data: Dataset) -> None:
        self._network = copy.deepcopy(operator.reduced).double().eval()
        self._inputs, self._outputs = operator.input_basis, operator.output_basis
        self._mass, self._prior = data.description.apply_output_mass, data.description
        decoder = self._outputs.decoder
        self._mass_decoder = self._mass(decoder)
        self._output_gram = decoder.T @ self._mass_decoder
        self._frame = stored_frame(data, decoder, dual=False)
        if data.has_jacobians:
            self._covariance_encoder = self._prior.apply_covariance(self._inputs.encoder)
            self._input_gram = self._inputs.encoder.T @ self._covariance_encoder

    @torch.no_grad()
    def measure(self, batch: Dataset) -> dict[str, np.ndarray]:
        m, q = batch.parameters[:], batch.outputs[:]
        z, device = self._inputs.encode(m), self._network.linear.device
        x = torch.tensor(z, device=device)
        if batch.has_jacobians:
            identity = torch.eye(self._outputs.rank, dtype=x.dtype, device=device)
            y, reduced = (part.cpu().numpy() for part in self._network(x, identity[None]))
        else:
            y = self._network(x).cpu().numpy()
        predicted, size = self._outputs.decode(y), self._squares(q)
        squares = {"output_error": (self._squares(q - predicted), size)}
        cut_off = self._squares(q - self._outputs.decode(self._outputs.encode(q)))
        if batch.has_jacobians:
            rows = batch.jacobian_rows[:].astype(np.float64)
            ignored = np.einsum("bqm,bm->bq", rows, m - self._inputs.decode(z)) @ self._frame
            cut_off += np.square(ignored).sum(axis=1)
            squares |= self._derivative_squares(batch, rows, reduced, q, predicted)
        squares["output_error_of_bases"] = cut_off, size
        return {
            name: np.sqrt(error.clip(min=0) / whole.clip(min=np.finfo(float).tiny))
            for name, (error, whole) in squares.items()
        }

    def _derivative_squares(
        self,
        batch: Dataset,
        rows: np.ndarray,
        reduced: np.ndarray,
        q: np.ndarray,
        predicted: np.ndarray,
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return the squared error and the squared size of each quantity that needs J."""
        true = np.stack([self._prior.prior_gram(jacobian) for jacobian in rows])
        projected = rows.reshape(-1, rows.shape[2]) @ self._covariance_encoder
        projected = projected.reshape(*rows.shape[:2], -1)
        mixed = projected @ _transposed(reduced)
        own, gram = reduced @ self._input_gram @ _transposed(reduced), self._output_gram
        norms = batch.jacobian_norms
        size = np.trace(true, axis1=1, axis2=2) if norms is None else np.square(norms[:])
        best = np.linalg.inv(gram) @ self._frame.T @ projected @ np.linalg.inv(self._input_gram)
        kept = _inner(self._frame @ best, projected)

        # The misfit is |q - d|^2 / 2, with the mean training output as d.
        data = self._outputs.decode(self._network.offset.cpu().numpy())
        w = stored_frame(batch, (q - data).T, dual=False).T
        own_w = (predicted - data) @ self._mass_decoder
        gradient = _form(w, true, w)
        hessian = _inner(true, true)
        return {
            "jacobian_error": (size - 2 * _inner(mixed, self._frame) + _inner(own, gram), size),
            "jacobian_error_of_bases": (size - kept, size),
            "gradient_error": (
                gradient - 2 * _form(w, mixed, own_w) + _form(own_w, own, own_w),
                gradient,
            ),
            "hessian_error": (
                hessian - 2 * _inner(mixed @ gram, mixed) + _inner(own @ gram, gram @ own),
                hessian,
            ),
        }

    def _squares(self, outputs: np.ndarray) -> np.ndarray:
        return np.einsum("bq,qb->b", outputs, self._mass(outputs.T))


def _transposed(stack: np.ndarray) -> np.ndarray:
    return stack.swapaxes(1, 2)


def _inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a * b).sum(axis=(1, 2))


def _form(left: np.ndarray, matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("bi,bij,bj->b", left, matrices, right)


def _root_mean_square(errors: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(errors))))
