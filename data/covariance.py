"""The mean and the covariance of new samples, estimated from few."""

from typing import NamedTuple

import numpy as np
import scipy

_FOLDS, _ENOUGH = 8, 256
_PRODUCTS, _ALONE, _CAUTION = 256, 0.2, 5


class Scatter(NamedTuple):
    """N(mean, factor factor^T + diag(unexplained))."""

    mean: np.ndarray
    factor: np.ndarray
    """(entries, directions)."""
    unexplained: np.ndarray
    """The variance of each entry that lies outside the span of the samples."""


def fit_scatter(rows: np.ndarray) -> Scatter:
    """Estimate the distribution of two or more rows (samples, entries), in any units.

    The sample covariance is too wide in its first directions, too narrow in its last, and zero
    outside their span. Here the variance along the k-th principal direction is instead measured on
    rows that had no part in finding it, by cross-validation, and so is the variance that no
    direction explains. Each entry keeps its sample variance.
    """
    mean, std = rows.mean(axis=0), rows.std(axis=0, ddof=1)
    standard = (rows - mean) / np.where(std > 0, std, 1.0)
    fold_of = np.arange(len(rows)) % _FOLDS
    varying = int(np.sum(std > 0))
    rank = min(int(np.sum(fold_of > 0)) - 1, varying)
    along, outside = np.zeros(rank), np.zeros(len(mean))
    for fold in np.unique(fold_of)[: -(-_ENOUGH * _FOLDS // len(rows))]:
        centre = (others := standard[fold_of != fold]).mean(axis=0)
        directions = _principal(others - centre, rank)
        coordinates = (held := standard[fold_of == fold] - centre) @ directions.T
        along += np.square(coordinates).sum(axis=0)
        outside += np.square(held - coordinates @ directions).sum(axis=0)
    falling = scipy.optimize.isotonic_regression(along, increasing=False).x if rank else along
    # Independent entries put only a share of their variance outside, and the rest in the span.
    outside *= varying / max(1, varying - rank)
    directions = _principal(standard, rank)
    factor = directions.T * np.sqrt((falling - np.square(directions) @ outside).clip(min=0))
    total = np.square(factor).sum(axis=1) + outside
    scale = std / np.sqrt(np.where(total > 0, total, 1.0))
    return Scatter(mean, scale[:, None] * factor, scale**2 * outside)


def with_finer_directions(scatter: Scatter, rows: np.ndarray) -> Scatter:
    """Give most of the unexplained variance the correlations of products of the rows.

    What few samples of a field leave out is not white noise, which sensors would average away, but
    a finer field. Products of two and of four mixtures of the samples are such fields. They also
    take over some explained variance, whose chance correlations would let data act at a distance.
    """
    rng = np.random.default_rng(0)
    mixtures = rng.standard_normal((2, _PRODUCTS, len(rows))) @ (rows - scatter.mean)
    products = _unit_columns(_unit_columns(mixtures[0]) * _unit_columns(mixtures[1]))
    products[::2] = _unit_columns(products[::2] * np.roll(products[1::2], 1, axis=0)) / 2**0.5
    alone = max(_ALONE, 2 / len(rows)) * scatter.unexplained  # Very few rows have few products.
    explained = np.square(scatter.factor).sum(axis=1)
    total = explained + scatter.unexplained
    kept = np.mean(explained[total > 0] / total[total > 0]) ** _CAUTION if total.any() else 1.0
    finer = _unit_columns(products) * np.sqrt(total - kept * explained - alone)
    return Scatter(scatter.mean, np.hstack([np.sqrt(kept) * scatter.factor, finer.T]), alone)


def _unit_columns(block: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(block, axis=0)
    return block / np.where(lengths > 0, lengths, 1.0)


def _principal(rows: np.ndarray, count: int) -> np.ndarray:
    """Return the first principal directions as rows. Those that the rows lack may be zero."""
    if len(rows) >= rows.shape[1]:
        return np.linalg.eigh(rows.T @ rows).eigenvectors.T[::-1][:count]
    values, vectors = np.linalg.eigh(rows @ rows.T)
    lengths = np.sqrt(np.where(values > 1e-13 * values[-1], values, np.inf))
    return (vectors / lengths).T[::-1][:count] @ rows
