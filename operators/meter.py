"""An operator's squared errors against stored samples, part by part, in float64."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dinokit.data import Dataset
from dinokit.data.basis import logarithms, product, slopes
from dinokit.data.scales import with_scales
from dinokit.data.store.rows import row_metric
from dinokit.operators.operator import Operator

Squares = dict[str, tuple[np.ndarray, np.ndarray]]
"""By name, the squared error and the squared size, with a row for each sample and a column for each
part. A quantity that joins all parts has one column."""
_ROWS_AT_ONCE = 4096


def meter_for(operator: Operator, data: Dataset) -> Meter:
    """Return the meter that suits an operator's bases."""
    return (_NodalMeter if operator.input_basis.is_sparse else _ReducedMeter)(operator, data)


class Meter(ABC):
    """Measures an operator against batches of one dataset."""

    def __init__(self, operator: Operator, data: Dataset) -> None:
        self._inputs, self._outputs = operator.input_basis, operator.output_basis
        about, self._header = with_scales(data).description, data.header
        self._space, self.names = about.outputs, about.outputs.names
        self._has_norms = np.array_equal(about.logarithmic, self._inputs.logarithmic)  # type: ignore[arg-type]
        about = about if self._has_norms else operator.description
        self.jacobian_norm, self._spread = about.jacobian_norm, about.spread
        if data.has_jacobians:
            self._row_metrics = [row_metric(data.header, self._space, part) for part in self._space]

    @abstractmethod
    def measure(self, batch: Dataset) -> Squares:
        """Return the squares of some samples."""

    def _squares(self, q: np.ndarray) -> np.ndarray:
        return np.transpose([part.norms(q[:, part.entries]) ** 2 for part in self._space])


class _NodalMeter(Meter):
    """Compares the stored rows with the same rows of a full-resolution operator's Jacobian.

    Its network stays in float32, since each row costs a pass through it.
    """

    def __init__(self, operator: Operator, data: Dataset) -> None:
        super().__init__(operator, data)
        self._network = copy.deepcopy(operator.reduced).float().eval()

    @torch.no_grad()
    def measure(self, batch: Dataset) -> Squares:
        m, q, like = batch.parameters[:], batch.outputs[:], self._network.offset
        z = torch.tensor(self._inputs.encode(m)).to(like)
        predicted = self._outputs.decode(self._network(z).double().numpy(force=True))
        squares = {"output_error": (self._squares(q - predicted), self._squares(q))}
        if not batch.has_jacobians:
            return squares
        if batch.directions is not None:
            directions = batch.directions[:]
        else:
            frame = self._header.output_basis
            directions = (np.eye(q.shape[1]) if frame is None else frame.encoder.T)[None]
        directions = product(directions, self._outputs.decoder)
        units = np.abs(directions).max(axis=-1, keepdims=True).clip(min=np.finfo(float).tiny)
        own = self._network(z, torch.tensor(directions / units).to(like))[1].numpy(force=True)
        true = batch.jacobian_rows[:] * slopes(m, self._inputs.logarithmic)[:, None]
        wrong = true - product(own * units, self._inputs.encoder.T)
        error, size = (np.array(list(map(self._row_squares, rows))) for rows in (wrong, true))
        if batch.jacobian_norms and self._has_norms:  # What lies beyond the rows counts as wrong.
            whole = np.square(batch.jacobian_norms[:]).reshape(size.shape)
            error, size = error + (whole - size).clip(min=0), whole
        return squares | {"jacobian_error": (error, size)}

    def _row_squares(self, rows: np.ndarray) -> list[float]:
        a, b = self._spread.gram_factors(rows)
        return [np.vdot(metric @ a, b) for metric in self._row_metrics]


class _ReducedMeter(Meter):
    """Measures without forming the operator's Jacobian J_w, in memory linear in the outputs.

    With J_w = D R E^T for the bases D and E, and the stored rows T of the true Jacobian,
    everything follows from R, T C E and T C T^T. A name ending in `metric` is the matrix of an
    inner product, and `cross` that between the stored rows and the operator's directions.
    """

    def __init__(self, operator: Operator, data: Dataset) -> None:
        super().__init__(operator, data)
        self._network = copy.deepcopy(operator.reduced).double().eval()
        if not data.has_jacobians:
            return
        decoder, frame = self._outputs.decoder, data.header.output_basis
        self._weights = np.array([(part.scale or 1.0) ** -2 for part in self._space])
        self._row_metric = self._total(self._row_metrics)
        weighted = [self._space.inner_product_of(part) @ decoder for part in self._space]
        self._metrics = np.array([decoder.T @ own for own in weighted])
        self._crosses = np.array(
            [own if frame is None else frame.decoder.T @ own for own in weighted]
        )
        self._frame, self._weighted_decoder = frame, self._total(weighted)
        self._metric, self._cross = self._total(self._metrics), self._total(self._crosses)
        self._covariance_encoder = self._spread.apply_covariance(self._inputs.encoder)
        self._input_gram = self._inputs.encoder.T @ self._covariance_encoder
        self._best_rows = np.linalg.pinv(self._metric, hermitian=True) @ self._cross.T
        self._best_columns = np.linalg.pinv(self._input_gram, hermitian=True)

    @torch.no_grad()
    def measure(self, batch: Dataset) -> Squares:
        m, q = batch.parameters[:], batch.outputs[:]
        z = self._inputs.encode(m)
        x = torch.tensor(z, device=self._network.offset.device)
        predicted, size = self._outputs.decode(self._network(x).cpu().numpy()), self._squares(q)
        cut_off = self._squares(q - self._outputs.decode(self._outputs.encode(q)))
        squares = {"output_error": (self._squares(q - predicted), size)}
        if batch.has_jacobians:
            mask = self._inputs.logarithmic
            rows = batch.jacobian_rows[:] * slopes(m, mask)[:, None]
            left_out = logarithms(m, mask) - self._inputs.mean - z @ self._inputs.decoder.T
            ignored = np.einsum("brm,bm->rb", rows, left_out)
            metrics: Any = self._row_metrics
            if batch.directions is None:
                ignored, metrics = self._best_rows @ ignored, self._metrics
            cut_off += np.transpose([(ignored * (own @ ignored)).sum(axis=0) for own in metrics])
            squares |= self._derivatives(batch, x, rows, q, predicted)
        return squares | {"output_error_of_bases": (cut_off, size)}

    def _derivatives(
        self, batch: Dataset, x: torch.Tensor, rows: np.ndarray, q: np.ndarray, q_w: np.ndarray
    ) -> Squares:
        identity = torch.eye(self._outputs.rank, dtype=x.dtype, device=x.device)[None]
        pieces = x.split(max(1, _ROWS_AT_ONCE // self._outputs.rank))
        reduced = (
            own for piece in pieces for own in self._network(piece, identity)[1].cpu().numpy()
        )
        unknown: list[Any] = [None] * len(batch)
        norms = batch.jacobian_norms[:] if batch.jacobian_norms and self._has_norms else unknown
        directions = unknown if batch.directions is None else batch.directions[:]
        found = list(map(self._sample, rows, reduced, norms, directions, q, q_w, strict=True))
        stacked = {name: np.array([own[name] for own in found]) for name in found[0]}
        return {name: (pairs[:, 0], pairs[:, 1]) for name, pairs in stacked.items()}

    def _sample(
        self,
        rows: np.ndarray,
        reduced: np.ndarray,
        norms: np.ndarray | None,
        directions: np.ndarray | None,
        q: np.ndarray,
        q_w: np.ndarray,
    ) -> dict[str, Any]:
        a, b = self._spread.gram_factors(rows)
        if len(a) <= a.shape[1]:
            a, b = a @ b.T, np.eye(len(a))
        size = np.array([np.vdot(metric @ a, b) for metric in self._row_metrics])
        size = size if norms is None else np.square(norms).reshape(-1)
        projected = rows @ self._covariance_encoder
        mixed, own = projected @ reduced.T, reduced @ self._input_gram @ reduced.T
        if directions is not None:
            return {"jacobian_error": self._from_random_rows(directions, size, mixed, own)}
        best = self._best_rows @ projected @ self._best_columns
        best_pair = projected @ best.T, best @ self._input_gram @ best.T

        def error(mixed: np.ndarray, own: np.ndarray) -> np.ndarray:
            return size - 2 * np.tensordot(self._crosses, mixed) + np.tensordot(self._metrics, own)

        # The misfit is |q - d|^2 / 2, with the mean training output as d.
        data = self._outputs.decode(self._network.offset.cpu().numpy())
        w, own_w = self._space.inner_product @ (q - data), (q_w - data) @ self._weighted_decoder
        w = w if self._frame is None else w @ self._frame.decoder
        gradient, product = (w @ a) @ (w @ b), b.T @ (self._row_metric @ a)
        hessian, own_product = np.vdot(product, product.T), own @ self._metric
        shared = np.vdot(self._row_metric @ mixed, mixed @ self._metric)
        return {
            "jacobian_error": (error(mixed, own), size),
            "jacobian_error_of_bases": (error(*best_pair), size),
            "gradient_error": (
                [gradient - 2 * w @ mixed @ own_w + own_w @ own @ own_w],
                [gradient],
            ),
            "hessian_error": (
                [hessian - 2 * shared + np.vdot(own_product, own_product.T)],
                [hessian],
            ),
        }

    def _from_random_rows(
        self, directions: np.ndarray, size: np.ndarray, mixed: np.ndarray, own: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an unbiased squared error, and a size without the luck of these directions.

        The operator's own Jacobian is known whole, and so shows how lucky they were.
        """
        seen = directions @ self._outputs.decoder
        shared, alone = (
            np.array([np.vdot(metric @ seen, other) for metric in self._row_metrics])
            for other in (mixed, seen @ own)
        )
        whole = np.tensordot(self._metrics, own)
        luck = np.divide(alone, whole, out=np.ones_like(alone), where=(alone > 0) & (whole > 0))
        return size - 2 * shared + alone, size / luck

    def _total(self, matrices: Sequence[Any] | np.ndarray) -> Any:
        return sum(weight * own for weight, own in zip(self._weights, matrices, strict=True))
