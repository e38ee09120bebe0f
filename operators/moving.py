"""The bases with which an operator takes and gives its fields on another mesh."""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy

from dinokit.data import Basis, Description, InputError, Part, Space
from dinokit.data.model import describe
from dinokit.data.transfer import transfer
from dinokit.operators.networks.geometry import Spaces


def wanted_description(own: Description, parameters: Any, outputs: Any) -> Description:
    """Return the description that the arguments of `Operator.on` stand for."""
    if isinstance(parameters, Description):
        about = parameters
    elif hasattr(parameters, "description"):
        about = parameters.description
    elif hasattr(parameters, "linearize") or hasattr(parameters, "describe"):
        about = describe(parameters)
    else:
        about = Description(parameters=_space(own.parameters, parameters))
    return about if outputs is None else about.replace(outputs=_space(own.outputs, outputs))


def moved_spaces(spaces: Spaces, wanted: Description) -> Spaces:
    """Return the same coordinates as functions of other vectors, or raise if there are none."""
    about, inputs, outputs = spaces.description, spaces.input_basis, spaces.output_basis
    if wanted.parameters is not None and about.parameters.difference(wanted.parameters):
        space = _scaled_like(about.parameters, wanted.parameters)
        is_gaussian = about.prior is not None and not about.prior.bounded.any()
        there = transfer(space, about.parameters, project=is_gaussian)
        back, mask = transfer(about.parameters, space), inputs.logarithmic
        inputs = Basis(
            *(there.T @ inputs.encoder, back @ inputs.decoder, back @ inputs.mean),
            inputs.eigenvalues,
            None if mask is None else abs(back) @ mask > 0,
        )
        about = about.replace(parameters=space, prior=wanted.prior, state=wanted.state)
    if wanted.outputs is not None and about.outputs.difference(wanted.outputs):
        space = _scaled_like(about.outputs, wanted.outputs)
        there = transfer(about.outputs, space, only_fields=True)
        decoder = there @ outputs.decoder
        encoder = _least_squares(decoder, space.inner_product)
        outputs = Basis(encoder, decoder, there @ outputs.mean, outputs.eigenvalues)
        about = about.replace(outputs=space)
    return Spaces(about, inputs, outputs)


def _space(own: Space | None, given: Any) -> Space | None:
    """Return a space from itself, its one part, or the points of all or of some named parts."""
    if given is None or own is None or isinstance(given, Space):
        return given
    if isinstance(given, Part):
        return Space([given])
    if not isinstance(given, dict):
        given = {part.name: given for part in own if part.is_field or len(own.parts) == 1}
    changed = {own[name].name: _at(own[name], points) for name, points in given.items()}
    return Space([changed.get(part.name) or replace(part, entries=None) for part in own])  # type: ignore[arg-type]


def _at(part: Part, given: Any) -> Part:
    if isinstance(given, Part):
        return replace(given, name=part.name, entries=None)  # type: ignore[arg-type]
    field, points = part.nodal or part, np.asarray(given, dtype=np.float64)
    if field.points is None:
        raise InputError(f"The part {part.name} ({part.summary}) lies at no points.")
    if points.shape[1:] != field.points.shape[1:] or not (
        points.size and np.isfinite(points).all()
    ):
        raise InputError(
            f"The points have the shape {points.shape}. They must be finite rows of "
            f"{field.points.shape[1]} coordinates."
        )
    kept: dict[str, Any] = {key: getattr(part, key) for key in ("times", "experiments", "control")}
    size = part.frames * len(points) * field.components
    return Part(part.name, size, points, field.components, **kept)


def _scaled_like(own: Space, other: Space) -> Space:
    if len(own.parts) != len(other.parts):
        return other
    parts = [own[name] for name in other.names] if set(own.names) == set(other.names) else own
    return other.with_scales(part.scale for part in parts)


def _least_squares(decoder: Any, metric: Any) -> Any:
    """Return the encoder of the closest coordinates. For a sparse decoder, they are local means."""
    weighted = metric @ decoder
    if isinstance(decoder, np.ndarray):
        return weighted @ np.linalg.pinv(decoder.T @ weighted, hermitian=True)
    sizes = abs(decoder).max(axis=0).toarray()
    level = np.divide(1, sizes, out=np.zeros_like(sizes), where=sizes > 0)
    sums = abs(weighted).T @ (abs(decoder) @ level)
    return weighted @ scipy.sparse.diags_array(np.divide(level, sums, out=level, where=sums > 0))
