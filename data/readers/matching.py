"""Putting a user's values into the order of a model's nodes or sensors."""

import logging

import numpy as np
import scipy

from dinokit.data.readers.headings import split_number
from dinokit.data.support.errors import InputError

logger = logging.getLogger(__name__)


def nearest(given: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct `points`, and return the number of each of `given` and of `points`.

    Coordinates may be rounded, by up to a tenth of the way to the next point. A row of `given`
    that is none of the points gets -1.
    """
    distinct, wanted = np.unique(points, axis=0, return_inverse=True)
    tree = scipy.spatial.KDTree(distinct)
    spacing = tree.query(distinct, k=2)[0][:, 1]
    # The nodes of a broken field repeat each other up to rounding.
    if (twins := spacing < 1e-12 * (size := np.abs(points).max() or 1.0)).any():
        first = np.arange(len(distinct))
        first[twins] = list(map(min, tree.query_ball_point(distinct[twins], 1e-12 * size)))
        return nearest(given, distinct[first][wanted])
    distances, found = tree.query(given)
    return np.where(distances > np.minimum(spacing, size)[found] / 10, -1, found), wanted


def match_points(given: np.ndarray, points: np.ndarray) -> np.ndarray | None:
    """Return the row of `given` for each row of `points`, or None if they are other points.

    They are compared as by `nearest`. Rows at one point keep their order.
    """
    if given.ndim != 2 or len(given) != len(points) or given.shape[1] < points.shape[1]:
        return None
    if not np.isfinite(given).all():
        return None
    found, wanted = nearest(given[:, : points.shape[1]], points)
    to_wanted, to_found = (np.argsort(at, kind="stable") for at in (wanted, found))
    if (wanted[to_wanted] != found[to_found]).any():
        return None
    return to_found[np.argsort(to_wanted)]


def label_numbers(labels: np.ndarray) -> np.ndarray | None:
    """Return the numbers in labels such as 3, 1, 2 or W3, W1, W2, and None for other names."""
    distinct, places = np.unique(labels, return_inverse=True)
    halves = [found for label in distinct if (found := split_number(label))]
    if len(halves) < len(distinct) or len({prefix for prefix, _ in halves}) > 1:
        return None
    return np.array([number for _, number in halves])[places]


def positions(labels: np.ndarray, count: int, what: str, source: str) -> np.ndarray:
    """Return the place of each label among the model's `count` of `what`, such as "sensors".

    Numbers count from 0 or 1. Other labels must be all there, and keep the order of the file.
    """
    numbers = label_numbers(labels)
    distinct, first, places = np.unique(
        labels if numbers is None else numbers, return_index=True, return_inverse=True
    )
    start = f"{source} has {len(distinct)} {what}"
    if numbers is None and len(distinct) == count:
        logger.warning(
            "The model has no names for its %s, so those of %s keep their order.", what, source
        )
        return np.argsort(np.argsort(first))[places]
    if numbers is None or len(distinct) > count:
        raise InputError(
            f"{start}, and the model has {count}. List each of them once, in the model's order, "
            "with an empty cell for a missing value."
        )
    low, high = distinct[[0, -1]]
    if len(distinct) == count and (high - low < count or (np.diff(first) > 0).all()):
        return places
    if (low == 0 and high < count) or (low > 0 and high == count):
        return numbers - (low > 0)
    doubt = "whether they count from 0 or 1" if high < count else "which they are"
    raise InputError(
        f"{start} of the model's {count}, numbered from {low} to {high}, and it is not clear "
        f"{doubt}. Number all from 1, with an empty cell for a missing value."
    )
