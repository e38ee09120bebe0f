"""The independent inputs of a parameter, each of which gets Sobol indices."""

import logging
from typing import NamedTuple

import numpy as np
import scipy

from dinokit.data import Prior, Space

_log = logging.getLogger(__name__)
MOST_NUMBERS = 100


class Group(NamedTuple):
    """Some `entries` of the parameter, which are independent of all the others."""

    name: str
    entries: np.ndarray


def independent_groups(prior: Prior, parameters: Space) -> list[Group]:
    """Return each part that varies, and then each of its numbers if they are few.

    Sobol indices need independence, so correlated parts are one group, and correlated numbers get
    none of their own.
    """
    latent = prior.latent
    deviations = latent.deviations
    units = np.where(deviations > 0, deviations, np.inf)

    def correlated_with(entries: np.ndarray) -> np.ndarray:
        probe = np.zeros(len(units))
        probe[entries] = np.random.default_rng(0).uniform(1, 2, len(entries)) / units[entries]
        image = np.abs(latent.apply_covariance(probe[:, None])[:, 0]) / units
        return image > 1e-9 * image.max()

    parts = [part for part in parameters if deviations[part.entries].any()]
    reached = [correlated_with(part.entries) for part in parts]
    links = np.array([[mask[other.entries].any() for other in parts] for mask in reached])
    count, labels = scipy.sparse.csgraph.connected_components(links, directed=False)
    groups = []
    for label in range(count):
        members = [part for part, own in zip(parts, labels, strict=True) if own == label]
        name = "+".join(part.name for part in members)
        groups.append(Group(name, np.concatenate([part.entries for part in members])))
        if len(members) > 1:
            _log.warning("Warning: The prior correlates %s, so they share their indices.", name)
        for part in members:
            if 1 < part.size <= MOST_NUMBERS and part.mesh is None:
                alone = (
                    Group(f"{part.name}[{n}]", at) for n, at in enumerate(part.entries[:, None])
                )
                groups += [one for one in alone if correlated_with(one.entries).sum() == 1]
    return groups
