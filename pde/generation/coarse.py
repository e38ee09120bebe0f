"""A cheaper model of the same problem, seen as a model between the fine problem's spaces."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dinokit.data import InputError
from dinokit.data.model import Linearization, Model, describe
from dinokit.data.store.dataset import FIRST_COARSE_ONLY
from dinokit.data.support.settings import describe_changes
from dinokit.data.transfer import transfer
from dinokit.pde.generation.sampling import Sampler


def coarse_model(model: Model, coarse: Model | Mapping[str, Any]) -> Model:
    """Return a model as it is, or build the problem again with some other settings."""
    if not isinstance(coarse, Mapping):
        return coarse
    if not hasattr(model, "with_settings"):
        raise InputError(
            "Only a problem from `load_problem` can be built again with the settings in `coarse`. "
            "Give the coarse model itself."
        )
    other = model.with_settings(coarse)
    if not describe_changes(model.origin, other.origin) and coarse.keys() <= other.origin.keys():  # type: ignore[attr-defined]
        raise InputError(
            f"The coarse settings {dict(coarse)} change nothing. Give some that make the problem "
            "cheaper, as in --coarse cells=20."
        )
    return other


def coarse_sampler(fine: Sampler, coarse: Model) -> Sampler:
    """Return what solves the coarse model at the fine sampler's parameters, and stores the same."""
    header, own = fine.header, describe(coarse)
    if fine.supplied is not None:
        raise InputError("Coarse samples are drawn from a prior, so `parameters` cannot be a file.")
    about = header.description.sized(0, 0)
    # An average could leave the range of a bounded or positive parameter.
    is_free = about.prior is not None and about.prior.is_gaussian
    try:
        down = transfer(about.parameters, own.parameters or about.parameters, project=is_free)
        up = transfer(own.outputs or about.outputs, about.outputs, only_fields=True)
    except InputError as error:
        raise InputError(f"The coarse problem does not fit the fine one. {error}") from None
    keeps_columns = header.input_basis is None and fine.settings.jacobians != "none"
    origin = getattr(coarse, "origin", {"problem": type(coarse).__name__})
    recorded = {f"coarse {key}": value for key, value in origin.items()}
    header = replace(
        header,
        settings={**header.settings, **recorded, "fine fingerprint": header.fingerprint},
        example=None,
        physics=coarse.fingerprint() if hasattr(coarse, "fingerprint") else None,
        column_map=down if keeps_columns else None,
    )
    model = _Coarse(coarse, fine.model.prior, down, up, keeps_columns)
    return replace(fine, model=model, header=header, measures_norms=False)


def coarse_only(wanted: range, count: int) -> range:
    """Return the indices of `count` more samples. Array jobs of one size get their own each."""
    first = FIRST_COARSE_ONLY + wanted.start * -(-count // len(wanted))
    return range(first, first + count)


@dataclass(frozen=True)
class _Coarse:
    """q = up coarse(down m). With `keeps_columns`, derivatives are by the shorter `down m`."""

    model: Model
    prior: Any
    down: Any
    up: Any
    keeps_columns: bool

    def linearize(self, m: np.ndarray) -> Linearization:
        return _CoarseLinearization(self, self.model.linearize(self.down @ m))


@dataclass(frozen=True)
class _CoarseLinearization:
    maps: _Coarse
    own: Linearization

    @property
    def value(self) -> np.ndarray:
        return self.maps.up @ np.asarray(self.own.value)

    def jvp(self, dm: np.ndarray) -> np.ndarray:
        return self.maps.up @ self.own.jvp(dm if self.maps.keeps_columns else self.maps.down @ dm)

    def vjp(self, w: np.ndarray) -> np.ndarray:
        columns = self.own.vjp(self.maps.up.T @ w)
        return columns if self.maps.keeps_columns else self.maps.down.T @ columns

    def jacobian(self) -> np.ndarray:
        rows = self.maps.up @ np.asarray(self.own.jacobian())
        return rows if self.maps.keeps_columns else rows @ self.maps.down
