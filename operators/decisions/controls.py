"""The parts of a parameter that the user chooses, and their range."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from dinokit.data import InputError, Prior, Space
from dinokit.data.basis import logarithms, slopes
from dinokit.data.model import describe
from dinokit.operators.novelty import FAR
from dinokit.operators.pairing import Models

Bounds = Sequence[Any] | Mapping[str, Sequence[Any]]
"""(lower, upper) for all controls, or such a pair for each of some parts by name."""


def range_of(models: Models) -> Prior:
    """Return the prior that gives controls their range: the model's own, if it has one."""
    own = None if models.truth is None else describe(models.truth).prior
    return own or models.description.prior or models.require_prior()


class Controls:
    """The parts `names` of a parameter, as one vector c of the space `space`.

    An optimizer sees coordinates t that are free of units: standard deviations of the prior.
    """

    def __init__(self, parameters: Space, prior: Prior, names: Sequence[str]) -> None:
        wanted = {parameters[name].name for name in names}
        parts = [part for part in parameters if part.name in wanted]
        self.entries = at = np.concatenate([part.entries for part in parts])
        self.space = Space([replace(part, entries=None) for part in parts])  # type: ignore[arg-type]
        self.centre = prior.centre[at]
        self.lower, self.upper = (end[at] for end in prior.bounds())
        self._logarithmic = None if prior.logarithmic is None else prior.logarithmic[at]
        self._origin = logarithms(self.centre, self._logarithmic)
        deviations = prior.gaussian.deviations[at]
        self._unit = np.where(deviations > 0, deviations, np.abs(self.centre) + (self.centre == 0))

    def values(self, t: np.ndarray) -> np.ndarray:
        """Return c."""
        return self._unbounded(t).clip(self.lower, self.upper)

    def coordinates(self, c: np.ndarray) -> np.ndarray:
        """Return t, which is infinite where c has no bound."""
        with np.errstate(divide="ignore", invalid="ignore"):
            mask = False if self._logarithmic is None else self._logarithmic
            return (np.where(mask, np.log(c.clip(min=0)), c) - self._origin) / self._unit

    def slopes(self, c: np.ndarray) -> np.ndarray:
        """Return the derivative of each entry of c by that of t."""
        return self._unit * slopes(c, self._logarithmic)

    def are_at_bounds(self, c: np.ndarray) -> np.ndarray:
        """Return a mask of the entries that have reached a bound."""
        return np.minimum(c - self.lower, self.upper - c) <= 1e-9 * self.slopes(c)

    def keep_to_training(self) -> None:
        """Give controls without bounds the range beyond which an operator has seen nothing."""
        for end, sign in ((self.lower, -1), (self.upper, 1)):
            is_open = np.isinf(self.coordinates(end))
            end[is_open] = self._unbounded(np.full(len(end), sign * FAR))[is_open]

    def set_bounds(self, bounds: Bounds, *, only_within: bool) -> None:
        """Replace the bounds. With `only_within`, the new ones may not be wider."""
        pairs = bounds if isinstance(bounds, Mapping) else {None: bounds}
        lower, upper = self.lower.copy(), self.upper.copy()
        for name, pair in pairs.items():
            own = np.arange(len(lower)) if name is None else self.space[name].entries
            for end, given in zip((lower, upper), _pair(pair, len(own)), strict=True):
                end[own] = np.where(np.isinf(given) & only_within, end[own], given)
        if (lower > upper).any() or (lower == upper).all():
            at = np.argmax(lower - upper)
            raise InputError(
                f"The range of the control {self._label(at)}, from {lower[at]:g} to {upper[at]:g}, "
                "is empty. Give a lower bound that is below the upper bound."
            )
        slack = 1e-9 * self._unit
        if (
            only_within
            and (wide := (lower < self.lower - slack) | (upper > self.upper + slack)).any()
        ):
            at = np.argmax(wide)
            raise InputError(
                f"The operator knows the control {self._label(at)} from {self.lower[at]:g} to "
                f"{self.upper[at]:g}, and the bounds are {lower[at]:g} to {upper[at]:g}. Narrow "
                "them, or train on a wider range."
            )
        self.lower, self.upper = lower, upper

    def inner_product(self) -> scipy.sparse.csr_array:
        """Return the parts' inner products, each scaled to the first by how much it varies."""
        spreads = self.space.split(self.slopes(self.centre)[None])
        sizes = np.array([part.norms(spreads[part.name])[0] for part in self.space])
        return self.space.with_scales(sizes / sizes[0]).inner_product

    def _unbounded(self, t: np.ndarray) -> np.ndarray:
        c = self._origin + self._unit * t
        return c if self._logarithmic is None else np.exp(c, out=c, where=self._logarithmic)

    def _label(self, entry: Any) -> str:
        part = next(part for part in self.space if entry in part.entries)
        return part.name + f"[{entry - part.entries[0]}]" * (part.size > 1)


def _pair(given: Any, size: int) -> list[np.ndarray]:
    try:
        ends = [np.broadcast_to(np.asarray(end, dtype=np.float64), size) for end in given]
    except TypeError, ValueError:
        ends = []
    if len(ends) != 2 or np.isnan(ends).any():
        raise InputError(
            f"The bounds {given!r:.60} must be a pair (lower, upper), each of one number or {size}."
        )
    return ends
