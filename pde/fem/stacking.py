"""The linearizations of several experiments as one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dinokit.pde.arguments import directions


class Stacked:
    """The outputs of some `members` at one parameter with `columns` entries, in one vector.

    Members that are themselves stacked come with the `places` of their experiments among all.
    """

    def __init__(
        self, members: Sequence[Any], columns: int, places: Sequence[Sequence[int]] | None = None
    ) -> None:
        self._members, self._columns = members, columns
        self._places = places or [[number] for number in range(len(members))]
        each = members if places is None else [one for own in members for one in own.experiments]
        self.experiments: list[Any] = [each[k] for k in np.argsort(np.concatenate(self._places))]
        """The linearization of each experiment."""
        self.value = np.concatenate([one.value for one in self.experiments])
        """The output q, (dQ,)."""

    @property
    def state(self) -> np.ndarray:
        """The degrees of freedom of each experiment's solution in turn."""
        return np.concatenate([one.state for one in self.experiments])

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        """Return J @ dm, for a vector (dM,) or a block (dM, k)."""
        dm = directions(dm, self._columns)
        return self._joined((one.jvp(dm) for one in self._members), dm.shape[1:])

    def vjp(self, w: np.ndarray) -> np.ndarray:
        """Return J.T @ w, for a vector (dQ,) or a block (dQ, k)."""
        w = directions(w, len(self.value))
        rows = w.reshape(len(self.experiments), -1, *w.shape[1:])
        pairs = zip(self._members, self._places, strict=True)
        return np.asarray(sum(one.vjp(np.concatenate(rows[at])) for one, at in pairs))

    def jacobian(self) -> np.ndarray:
        """Return J, (dQ, dM)."""
        return self._joined((one.jacobian() for one in self._members), (self._columns,))

    def _joined(self, blocks: Iterable[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        whole = np.empty((len(self.value), *shape))
        rows = whole.reshape(len(self.experiments), -1, *shape)
        for block, at in zip(blocks, self._places, strict=True):
            rows[at] = block.reshape(len(at), -1, *shape)
        return whole
