"""Choosing from a problem's sizes how its Jacobians are stored."""

import numpy as np

from dinokit.data import Description, InputError
from dinokit.pde.generation.sampling import GenerationSettings

_FIELD_RANK, _FIELD_RANK_BY_TANGENTS, _ROWS, _FEWEST_ROWS = 64, 224, 16, 4
_LOW_RANK = 320  # What training keeps of a parameter at most.
_SMALL, _LARGE = 2**17, 2**23  # Numbers in one sample's Jacobian.


def with_storage(settings: GenerationSettings, about: Description) -> GenerationSettings:
    """Return settings that say all about the form of the Jacobians."""
    if settings.random_rows and settings.output_rank:
        raise InputError(
            "Jacobians are kept in `output_rank` or `random_rows` rows. Give only one."
        )
    has_rows = bool(settings.output_rank or settings.random_rows)
    if settings.jacobians == "auto":
        settings = settings.replace(jacobians="whole")
        if not has_rows and (chosen := _chosen(about)):
            return settings.replace(**chosen)
    if about.outputs is not None and about.outputs.has_fields and not has_rows:
        return settings.replace(output_rank=_FIELD_RANK)
    return settings


def _chosen(about: Description) -> dict[str, object]:
    if about.parameters is None or about.outputs is None:
        return {}
    columns, has_fields, prior = about.parameters.size, about.outputs.has_fields, about.prior
    rows = min(about.outputs.size, _FIELD_RANK) if has_fields else about.outputs.size
    # Under a Gaussian or log-normal prior, all samples lie in the span of its root.
    is_gaussian = prior is not None and bool(np.isinf(prior.bounds()[1]).all())
    if is_gaussian and (rank := about.spread.size) <= _LOW_RANK and rows * columns > _SMALL:
        chosen = {"jacobians": "basis", "input_basis": "kle", "input_rank": rank}
        return chosen | {"output_rank": _FIELD_RANK_BY_TANGENTS if has_fields else None}
    needs_all_nodes = has_fields and prior is not None and not is_gaussian
    if rows * columns > _LARGE or (needs_all_nodes and _is_bent_field(about)):
        return {"random_rows": int(np.clip(_LARGE // columns, _FEWEST_ROWS, _ROWS))}
    return {}


def _is_bent_field(about: Description) -> bool:
    """Whether many entries are bounded or in levels, so that no small basis holds the samples."""
    assert about.prior is not None
    return int(np.isfinite(about.prior.bounds()[1]).sum()) > 2 * _LOW_RANK
