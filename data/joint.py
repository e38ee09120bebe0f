"""Independent priors for the parts of one parameter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dinokit.data.prior import GaussianPrior, Prior
from dinokit.data.space import Part, Space
from dinokit.data.support.errors import InputError


class JointPrior(Prior):
    """Independent `priors`, one for each part. A problem with several parts builds this itself.

    `entries` says where each one's values lie in the parameter. By default they follow each other.

        >>> from dinokit.data import IndependentPrior, UniformPrior
        >>> JointPrior([IndependentPrior(mean=[1, 2]), UniformPrior(0, 1)]).centre
        array([1. , 2. , 0.5])
    """

    stored = ("priors", "entries")

    def __init__(
        self, priors: Sequence[Prior], entries: Sequence[np.ndarray] | None = None
    ) -> None:
        if not priors or not all(isinstance(prior, Prior) for prior in priors):
            raise InputError("A JointPrior takes a list of dinokit's priors, one for each part.")
        places: Sequence[Any] = [None] * len(priors) if entries is None else entries
        sizes = [
            p.dimension if at is None else len(at) for p, at in zip(priors, places, strict=True)
        ]
        layout = Space([Part(f"{n}", size, entries=places[n]) for n, size in enumerate(sizes)])
        self.priors = tuple(p.broadcast(size) for p, size in zip(priors, sizes, strict=True))
        self.entries = tuple(part.entries for part in layout)
        self.is_gaussian = all(prior.is_gaussian for prior in priors)
        self.is_smooth = all(prior.is_smooth for prior in priors)

    @classmethod
    def over(cls, space: Space, priors: Mapping[str, Prior]) -> Prior:
        """Return the prior of a space, given one for each of its parts by name."""
        if sorted(priors) != sorted(space.names):
            raise InputError(
                f"Give a prior for each of the parts {space.names}, not {list(priors)}."
            )
        joint = cls([priors[name] for name in space.names], [part.entries for part in space])
        is_plain = len(priors) == 1 and (np.diff(joint.entries[0]) == 1).all()
        return joint.priors[0] if is_plain else joint

    @cached_property
    def latent(self) -> GaussianPrior:
        return _Blocks([prior.latent for prior in self.priors], self.entries)

    @cached_property
    def gaussian(self) -> GaussianPrior:
        return _Blocks([prior.gaussian for prior in self.priors], self.entries)

    def transform(self, g: np.ndarray) -> np.ndarray:
        return _placed(self._each(lambda prior, at: prior.transform(g[..., at])), self.entries)

    def slope(self, g: np.ndarray) -> np.ndarray:
        return _placed(self._each(lambda prior, at: prior.slope(g[..., at])), self.entries)

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return _placed([prior.sample(rng) for prior in self.priors], self.entries)

    def moments(self, mean: np.ndarray, variance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pairs = self._each(lambda prior, at: np.array(prior.moments(mean[at], variance[at])))
        return tuple(_placed(pairs, self.entries))

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return tuple(_placed([np.array(prior.bounds()) for prior in self.priors], self.entries))

    @cached_property
    def logarithmic(self) -> np.ndarray | None:
        masks = self._each(lambda prior, at: np.full(len(at), prior.logarithmic, dtype=bool))
        return mask if (mask := _placed(masks, self.entries)).any() else None

    def smoothed(self) -> JointPrior:
        return (
            self
            if self.is_smooth
            else JointPrior([p.smoothed() for p in self.priors], self.entries)
        )

    def _each(self, work: Callable[[Prior, np.ndarray], np.ndarray]) -> list[np.ndarray]:
        return [work(prior, at) for prior, at in zip(self.priors, self.entries, strict=True)]


class _Blocks(GaussianPrior):
    def __init__(self, blocks: Sequence[GaussianPrior], entries: Sequence[np.ndarray]) -> None:
        self._blocks, self._entries = blocks, entries
        self._ends = np.cumsum([block.size for block in blocks])
        self.mean = _placed([block.mean for block in blocks], entries)

    @property
    def size(self) -> int:
        return int(self._ends[-1])

    def apply_root(self, rows: np.ndarray) -> np.ndarray:
        pairs = zip(self._blocks, np.split(rows, self._ends[:-1], axis=-1), strict=True)
        return _placed([block.apply_root(white) for block, white in pairs], self._entries)

    def apply_root_transposed(self, rows: np.ndarray) -> np.ndarray:
        parts = [block.apply_root_transposed(own) for block, own in self._split(rows)]
        return np.concatenate(parts, axis=-1)

    def gram_factors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        left, right = zip(*(b.gram_factors(own) for b, own in self._split(rows)), strict=True)
        return np.hstack(left), np.hstack(right)

    def variance(self) -> np.ndarray:
        return _placed([block.variance() for block in self._blocks], self._entries)

    @cached_property
    def deviations(self) -> np.ndarray:
        return _placed([block.deviations for block in self._blocks], self._entries)

    def _split(self, rows: np.ndarray) -> Iterable[tuple[GaussianPrior, np.ndarray]]:
        return zip(self._blocks, (rows[..., at] for at in self._entries), strict=True)


def _placed(parts: Sequence[np.ndarray], entries: Sequence[np.ndarray]) -> np.ndarray:
    whole = np.empty((*parts[0].shape[:-1], sum(map(len, entries))), np.result_type(*parts))
    for values, at in zip(parts, entries, strict=True):
        whole[..., at] = values
    return whole
