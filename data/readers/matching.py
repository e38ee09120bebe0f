"""Putting a user's values into the order of a model's nodes or sensors."""

import numpy as np
import scipy


def match_points(given: np.ndarray, points: np.ndarray) -> np.ndarray | None:
    """Return the row of `given` for each row of `points`, or None if they are other points.

    Coordinates may be rounded, by up to a tenth of the way to the next point. Rows at one point
    keep their order.
    """
    if given.ndim != 2 or len(given) != len(points) or given.shape[1] < points.shape[1]:
        return None
    if not np.isfinite(given).all():
        return None
    distinct, wanted = np.unique(points, axis=0, return_inverse=True)
    tree = scipy.spatial.KDTree(distinct)
    distances, found = tree.query(given[:, : points.shape[1]])
    spacing = np.minimum(tree.query(distinct, k=2)[0][:, 1], np.abs(points).max() or 1.0)
    to_wanted, to_found = (np.argsort(at, kind="stable") for at in (wanted, found))
    if (distances > spacing[found] / 10).any() or (wanted[to_wanted] != found[to_found]).any():
        return None
    return to_found[np.argsort(to_wanted)]
