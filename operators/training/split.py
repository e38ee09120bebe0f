"""Which samples train an operator, and which it has never seen."""

from typing import Any, NamedTuple

import numpy as np
import scipy

from dinokit.data import Dataset, InputError, Space
from dinokit.operators.training.settings import TrainingSettings

_SIGNATURE_SIZE = 4


class Split(NamedTuple):
    """The parts of a dataset."""

    training: Dataset
    test: Dataset


def split_dataset(data: Dataset, settings: TrainingSettings | None = None) -> Split:
    """Split by sample index, so that failures and later growth move no sample to the other side.

    Of the `settings`, `test_samples` and `train_samples` count.

        >>> from dinokit.data import import_dataset
        >>> data = import_dataset({"parameters": np.eye(12), "outputs": np.eye(12)}, "twelve")
        >>> split_dataset(data).test.indices
        array([9])
    """
    s = settings or TrainingSettings()
    is_test = data.indices % 10 == 9 if s.test_samples is None else data.indices < s.test_samples
    if s.test_samples and not is_test.any():
        raise InputError(
            f"test_samples = {s.test_samples} holds out the indices below that, and {data.path} "
            "has none. Leave it out to hold out every tenth sample."
        )
    rest, needed = data.subset(~is_test), s.train_samples or 2
    if len(rest) < needed:
        raise InputError(
            f"{data.path} has {len(data)} samples, of which {is_test.sum()} are held out. Training "
            f"needs {needed} besides: make more samples, or lower test_samples or train_samples."
        )
    return Split(rest.subset(slice(s.train_samples)), data.subset(is_test))


def signatures(data: Dataset, space: Space, matrix: Any = None) -> np.ndarray:
    """Return `signatures_of` the parameters of a dataset."""
    blocks = (rows if matrix is None else rows @ matrix.T for rows in data.parameters.blocks())
    return np.concatenate([signatures_of(block, space) for block in blocks])


def signatures_of(parameters: np.ndarray, space: Space) -> np.ndarray:
    """Return a few fixed sums over each row. Unlike a hash, they outlast rounding.

    `space` is the operator's, whose scales keep one part from hiding another.
    """
    nodes = np.arange(1.0, parameters.shape[1] + 1)
    weights = np.cos(np.outer(nodes**1.5, np.sqrt(np.arange(2, 2 + _SIGNATURE_SIZE))))
    return parameters @ (weights / space.scales[:, None])


def with_signatures(known: np.ndarray, data: Dataset, space: Space) -> np.ndarray:
    """Return the signatures `known`, and those of the samples that are not among them."""
    if len(new := unseen(data, known, space)) == 0:
        return known
    return np.concatenate([known.reshape(-1, _SIGNATURE_SIZE), signatures(new, space)])


def unseen(data: Dataset, seen: np.ndarray, space: Space, matrix: Any = None) -> Dataset:
    """Return the samples whose parameter is not among those with the signatures `seen`.

    `matrix` takes the parameters to `space`, if they lie in another.
    """
    if len(seen) == 0 or len(data) == 0:
        return data
    distances = scipy.spatial.KDTree(seen).query(signatures(data, space, matrix))[0]
    return data.subset(distances > 1e-6 * np.abs(seen).max(axis=0).sum())
