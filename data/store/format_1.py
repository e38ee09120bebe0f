"""Reading the headers and models of format 1, which had one anonymous vector for each space."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dinokit.data.basis import Basis
from dinokit.data.description import Description
from dinokit.data.store.records import matrix

_BASIS = ("encoder", "decoder", "mean", "eigenvalues")
_MATRIX = ("data", "indices", "indptr", "shape")


def header_fields(arrays: Mapping[str, np.ndarray], *, matrices: bool) -> dict[str, Any]:
    """Return the fields of a `Header`, other than its settings."""
    fields: dict[str, Any] = {"description": _description(arrays, matrices)}
    for group in ("input_basis", "output_basis"):
        if own := _within(f"{group}/", arrays):
            fields[group] = Basis(**own)
    return fields | {"example": _within("example/", arrays) or None}


def model_tree(tree: Mapping[str, Any], *, matrices: bool) -> dict[str, Any]:
    """Return a model's tree as format 2 has it."""
    weights, reduced = tree["weights"], _within("reduced.", tree["weights"])
    new = {key: value for key, value in tree.items() if key not in ("spaces", "weights")}
    for side in ("input", "output"):
        new[f"{side}_basis"] = Basis(*(np.asarray(weights[f"{side}_{part}"]) for part in _BASIS))
    new["scalings"] = {name: a for name, a in reduced.items() if not name.startswith("network.")}
    new["network"] = _within("network.", reduced)
    return new | {"description": _description(tree["spaces"], matrices)}


def _description(arrays: Mapping[str, np.ndarray], matrices: bool) -> Description:
    own = _within("description/", arrays)
    values = {name: array for name, array in own.items() if "/" not in name}
    for name in {name.partition("/")[0] for name in own} - values.keys():
        values[name] = matrix(*(own[f"{name}/{part}"] for part in _MATRIX), build=matrices)
    return Description(**values)


def _within(prefix: str, items: Mapping[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: item for name, item in items.items() if name.startswith(prefix)}
