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
    is_gaussian = prior is not None and not prior.bounded.any()
    if is_gaussian and (rank := about.spread.size) <= _LOW_RANK and rows * columns > _SMALL:
        chosen = {"jacobians": "basis", "input_basis": "kle", "input_rank": rank}
        return chosen | {"output_rank": _FIELD_RANK_BY_TANGENTS if has_fields else None}
    # No small basis holds a large field with bounds or levels, so its network needs all nodes.
    is_bent = prior is not None and prior.bounded.sum() > 2 * _LOW_RANK
    if rows * columns > _LARGE or (has_fields and is_bent):
        return {"random_rows": int(np.clip(_LARGE // columns, _FEWEST_ROWS, _ROWS))}
    return {}
