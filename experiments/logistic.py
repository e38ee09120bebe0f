"""Data for logistic regression: the synthetic sets of arXiv 2204.09266, and LIBSVM files."""

from pathlib import Path

import numpy as np

from dinokit.data import InputError

_MOST_FEATURES, _MOST_ENTRIES = 10_000, 2**30


def synthetic(
    samples: int, features: int, condition: float, coherent: bool, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return X = U diag(1, ..., condition) and labels. Coherent rows of U differ widely in size."""
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((samples, features))
    if coherent:
        rows /= np.sqrt(rng.gamma(0.5, 2.0, (samples, 1)))
    x = np.linalg.svd(rows, full_matrices=False)[0] * np.linspace(1, condition, features)
    scores = x @ rng.standard_normal(features) / np.sqrt(features)
    return x, scores + rng.logistic(size=samples) > 0


def read_libsvm(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return dense features, and whether each label is the last. The file may be .gz or .bz2."""
    from sklearn.datasets import load_svmlight_file

    try:
        features, labels = load_svmlight_file(path)
    except (ValueError, OverflowError, EOFError, OSError) as error:
        raise InputError(
            f"{path} is not a LIBSVM file ({error}). Each line is a label and then INDEX:VALUE "
            "pairs, with spaces between them and no header, as in: 1 3:0.5 7:1"
        ) from None
    (samples, count), classes = features.shape, np.unique(labels)
    if not (np.isfinite(features.data).all() and np.isfinite(classes).all()):
        raise InputError(f"{path} has values that are not finite. Remove those lines.")
    if len(classes) != 2:
        raise InputError(f"{path} has {len(classes)} different labels. Give a file with two.")
    if count > _MOST_FEATURES or samples * count > _MOST_ENTRIES:
        raise InputError(
            f"{path} has {samples} samples of {count} features. Dense Newton methods take up to "
            f"{_MOST_FEATURES} features and {_MOST_ENTRIES} entries: give a part of it."
        )
    return features.toarray(), labels == classes[1]
