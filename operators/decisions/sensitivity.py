"""Global sensitivity: the inputs, and the places in a field, that make the outputs vary."""

import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dinokit.data import InputError, Part, Prior, Space
from dinokit.data.model import Model
from dinokit.data.store.results import write_arrays
from dinokit.data.support.limits import require_memory
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.decisions.features import Features, OperatorFeatures, TrueFeatures
from dinokit.operators.decisions.groups import MOST_NUMBERS, Group, independent_groups
from dinokit.operators.decisions.networks import is_quick
from dinokit.operators.decisions.responses import held_prior, sized_spaces
from dinokit.operators.decisions.sampling import require_most
from dinokit.operators.decisions.settings import SensitivitySettings
from dinokit.operators.decisions.sobol import REPLICATES, exchange_sums
from dinokit.operators.operator import Operator
from dinokit.operators.pairing import Models

_OPERATOR_PAIRS, _TRUE_SOLVES, _FEWEST_PAIRS = 8192, 10_240, 64
_OPERATOR_MAPS, _TRUE_MAPS, _MIXES = 128, 32, 16
_INDICES = "first_order", "first_order_margin", "total", "total_margin"


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """What `sensitivity` returns. Indices have a row for each input, and a column for each output.

    An index is a share of the output's variance, which for a part is summed in its own norm.

        >>> from dinokit.pde import load_problem
        >>> found = sensitivity(load_problem("wells", cells=4), map_samples=0)
        >>> found.inputs, found.outputs[:2], float(found.total[0, 0])
        (['m'], ['q', 'q[0]'], 1.0)
    """

    inputs: list[str]
    """Each part of the parameter that varies, followed by its independent numbers."""
    outputs: list[str]
    """Each part of the output, and then each entry of those that are not fields."""
    first_order: np.ndarray
    """The share that the input explains alone."""
    total: np.ndarray
    """The share in which it has any part."""
    first_order_margin: np.ndarray
    """The half-width of the confidence interval."""
    total_margin: np.ndarray
    maps: dict[str, np.ndarray]
    """For each part of the output, its sensitivity to each entry of a parameter with fields."""
    parameters: Space
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"Sensitivity({self.summary})"

    @property
    def output_parts(self) -> list[str]:
        """The first of `outputs`, which are whole parts."""
        return [name for name in self.outputs if "[" not in name]

    def rows(self, *, parts_only: bool = False, largest: int | None = None) -> list[dict[str, Any]]:
        """Return the indices as the rows of a table, or only each output's `largest` so many."""
        order = np.argsort(-self.total, axis=0, kind="stable")[:largest]
        return [
            {"output": output, "input": self.inputs[i]}
            | {name: float(getattr(self, name)[i, j]) for name in _INDICES}
            for j, output in enumerate(self.output_parts if parts_only else self.outputs)
            for i in (order[:, j] if largest else range(len(self.inputs)))
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an HDF5 file with each array under its name here, and `summary` as an attribute."""
        arrays = {name: getattr(self, name) for name in _INDICES}
        arrays |= {name: np.char.encode(getattr(self, name)) for name in ("inputs", "outputs")}
        arrays |= {f"maps/{name}": values for name, values in self.maps.items()}
        write_arrays(Path(path), arrays, summary=json.dumps(self.summary))


def sensitivity(
    model: Operator | Model,
    *,
    known: Mapping[str, ArrayLike] | None = None,
    prior: Prior | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Sensitivity:
    """Estimate the Sobol indices of an operator or a true `model`, and maps for its fields.

    A map is the root mean square of the output's derivative by the field at each point, in
    standard deviations of both. `known` fixes parts by name, and other controls vary over their
    range. `prior` replaces the model's. `settings` are those of `SensitivitySettings`.

        >>> from dinokit.pde import load_problem
        >>> sensitivity(load_problem("wells", cells=4), map_samples=4).maps["q"].shape
        (25,)
    """
    s, models = SensitivitySettings(**settings), Models(model, None, prior)
    parameters, outputs = sized_spaces(models)
    held = held_prior(models.require_prior(), parameters, known or {})
    if not held.latent.deviations.any():
        raise InputError("No part of the parameter varies, so the outputs are sensitive to none.")
    features: Features
    if isinstance(model, Operator):
        features, draws = OperatorFeatures(model, outputs), _OPERATOR_MAPS
    else:
        features, draws = TrueFeatures(model, outputs), _TRUE_MAPS
    groups = independent_groups(held, parameters)
    names, pool = _pools(outputs, features.sizes)
    for_indices, for_maps = np.random.default_rng(s.seed).spawn(2)
    # A group of all that varies has all of the variance.
    varying = np.count_nonzero(held.latent.deviations)
    is_partial = np.array(
        [np.count_nonzero(held.latent.deviations[g.entries]) < varying for g in groups]
    )
    indices, margins = np.ones((2, len(groups), len(names))), np.zeros((2, len(groups), len(names)))
    pairs = 0
    if partial := [group for group, wanted in zip(groups, is_partial, strict=True) if wanted]:
        pairs = _pairs(s, partial, is_slow=not is_quick(models.operator))
        size = 64 * REPLICATES * len(partial) * sum(features.sizes)
        require_memory(size, f"{len(partial)} indices of each output", "Fix some parts as known.")
        sums = exchange_sums(
            features,
            held,
            partial,
            pairs // REPLICATES,
            for_indices,
            lambda done: progress("Exchanging inputs", done, pairs),
        )
        indices[:, is_partial], margins[:, is_partial] = (
            sums.indices(pool),
            sums.margins(pool, s.confidence),
        )
    draws = draws if s.map_samples is None else s.map_samples
    maps = {}
    if draws and any(has_map(p) and held.latent.deviations[p.entries].any() for p in parameters):
        count = max(2, draws)
        found = _maps(
            features,
            held,
            parameters,
            count,
            for_maps,
            lambda done: progress("Mapping", done, count),
        )
        maps = dict(zip(outputs.names, found, strict=True))
    summary: dict[str, Any] = {"model": models.label, "samples": pairs, "confidence": s.confidence}
    summary |= {"true_solves": features.solves} if isinstance(features, TrueFeatures) else {}
    inputs = [group.name for group in groups]
    return Sensitivity(inputs, names, *indices, *margins, maps, parameters, summary)  # type: ignore[call-arg]


def has_map(part: Part) -> bool:
    """Whether a part is a field, or too long for an index of each entry."""
    return part.is_field or part.size > MOST_NUMBERS


def _pairs(s: SensitivitySettings, groups: list[Group], *, is_slow: bool) -> int:
    affordable = max(_FEWEST_PAIRS, 2 ** int(math.log2(_TRUE_SOLVES / (len(groups) + 2))))
    wanted = s.samples or (affordable if is_slow else _OPERATOR_PAIRS)
    return REPLICATES * math.ceil(wanted / REPLICATES)


def _pools(outputs: Space, sizes: list[int]) -> tuple[list[str], scipy.sparse.csr_array]:
    """Return the outputs that get indices, and the matrix that sums each one's features."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    names, identity = list(outputs.names), scipy.sparse.eye_array(len(owners), format="csr")
    rows = [scipy.sparse.csr_array(owners == np.arange(len(sizes))[:, None], dtype=np.float64)]
    for number, part in enumerate(outputs):
        if not part.is_field and part.size > 1:
            names += [f"{part.name}[{entry}]" for entry in range(part.size)]
            rows.append(identity[np.flatnonzero(owners == number)])
    return names, scipy.sparse.vstack(rows, format="csr")


def _maps(
    features: Features,
    prior: Prior,
    parameters: Space,
    count: int,
    rng: np.random.Generator,
    report: Callable[[int], object],
) -> np.ndarray:
    """Return (output parts, dM). A field's derivative is a density, so no mesh changes it.

    It is scaled to the change of the output if the whole field acted as that point does.
    """
    mass = scipy.sparse.csc_array(sum(parameters.inner_product_of(part) for part in parameters))
    volumes = parameters.join({part.name: _volume(part) for part in parameters})
    to_density, latent = scipy.sparse.linalg.splu(mass).solve, prior.latent
    owners = np.repeat(np.arange(len(features.sizes)), np.minimum(features.sizes, _MIXES))
    squares, values, usable = np.zeros((len(features.sizes), prior.dimension)), [], []
    for done in range(count):
        g = latent.sample(rng)
        mixes = scipy.linalg.block_diag(*(_mixes(size, rng) for size in features.sizes))
        usable.append((found := features.derivatives(prior.transform(g), mixes)) is not None)
        if found is not None:
            density = to_density((found[1] * (prior.slope(g) if prior.is_smooth else 1.0)).T).T
            squares += (owners == np.arange(len(squares))[:, None]) @ np.square(density)
            values.append(found[0])
        report(done + 1)
    require_most(np.array(usable), "among the prior's draws")
    starts = np.cumsum([0, *features.sizes[:-1]], dtype=np.int64)
    variances = np.add.reduceat(np.var(values, axis=0, ddof=1), starts)[:, None]
    spread = (latent if prior.is_smooth else prior.gaussian).deviations * volumes
    return spread * np.sqrt(squares / len(values) / np.where(variances > 0, variances, np.inf))


def _mixes(size: int, rng: np.random.Generator) -> np.ndarray:
    """Return rows whose squared products with a vector add up to its squared length, on average."""
    return np.eye(size) if size <= _MIXES else rng.choice([-1, 1], (_MIXES, size)) / _MIXES**0.5


def _volume(part: Part) -> float:
    return 1.0 if part.mass is None else float(part.mass.sum()) / part.components
