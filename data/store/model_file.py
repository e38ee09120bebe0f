"""Model files as plain arrays: nested values in one checksummed safetensors file, with no code.

This needs no torch, so that a model can be inspected at once and anywhere.
"""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dinokit.data.store.flattening import digest
from dinokit.data.support.errors import DinokitError, ModelFileError
from dinokit.data.support.files import write_atomically

FORMAT_VERSION = 1
MODEL_NAME, CHECKPOINT_NAME = "operator.safetensors", "checkpoint.safetensors"
_PARTS = ("architecture", "network_class", "training", "seen", "spaces", "weights")


def model_path(path: Path) -> Path:
    """Return a model file, given it or the folder of `dinokit train` or `dinokit run`."""
    for file in (path, path / MODEL_NAME, path / "model" / MODEL_NAME):
        if file.is_file():
            return file
    if (path / CHECKPOINT_NAME).is_file():
        raise ModelFileError(
            f"The training in {path} has not finished. Run the same `dinokit train` again, or "
            f"give {path / CHECKPOINT_NAME} to use it as it is."
        )
    cause = f"it has no {MODEL_NAME}" if path.is_dir() else "there is no such file or folder"
    raise ModelFileError(f"{path} is not a model: {cause}. Give the --out of `dinokit train`.")


def write_tree(path: Path, tree: dict[str, Any]) -> None:
    """Write dictionaries, lists, tuples, JSON values, arrays and torch tensors, atomically."""
    arrays: dict[str, np.ndarray] = {}

    def pack(value: Any, name: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[name] = np.array(value, order="C")
            return {"array": name}
        if hasattr(value, "numpy"):
            arrays[name] = np.array(value.numpy(force=True), order="C")
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[key, pack(item, f"{name}/{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [pack(item, f"{name}/{place}") for place, item in enumerate(value)]
            return {"tuple": items} if isinstance(value, tuple) else items
        return value

    text = json.dumps({key: pack(value, key) for key, value in tree.items()})
    version = str(FORMAT_VERSION)
    metadata = {"dinokit_format_version": version, "tree": text, "sha256": digest(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_tree(path: Path, as_tensor: Callable[[np.ndarray], Any] = np.asarray) -> dict[str, Any]:
    """Read and verify what `write_tree` wrote."""

    def unpack(value: Any) -> Any:
        match value:
            case {"array": name}:
                return arrays[name]
            case {"tensor": name}:
                return as_tensor(arrays[name])
            case {"dict": pairs}:
                return {key: unpack(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(unpack, items))
            case list():
                return list(map(unpack, value))
        return value

    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if (version := int(metadata["dinokit_format_version"])) > FORMAT_VERSION:
                raise ModelFileError(
                    f"{path} has format version {version}, and this dinokit reads up to "
                    f"{FORMAT_VERSION}. Upgrade dinokit."
                )
            arrays = {name: file.get_tensor(name) for name in list(file.keys())}
        if digest(metadata["tree"], arrays) != metadata["sha256"]:
            raise ValueError("its checksum does not match")
        return {key: unpack(value) for key, value in json.loads(metadata["tree"]).items()}
    except DinokitError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        raise _damaged(path, error) from error


def read_model(path: Path, as_tensor: Callable[[np.ndarray], Any] = np.asarray) -> dict[str, Any]:
    """Read an operator's tree, and refuse one whose parts are missing, do not fit or hold NaN."""
    tree = read_tree(path, as_tensor)
    try:
        _check_operator(tree)
    except KeyError as error:
        raise _damaged(path, f"it has no {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise _damaged(path, error) from None
    return tree


def network_weights(tree: dict[str, Any]) -> int:
    """Return how many numbers an operator's network stores."""
    weights = tree["weights"].items()
    return sum(math.prod(a.shape) for name, a in weights if name.startswith("reduced.network."))


def _check_operator(tree: dict[str, Any]) -> None:
    if missing := [part for part in _PARTS if part not in tree]:
        raise KeyError(missing[0])
    weights = {name: np.asarray(array) for name, array in tree["weights"].items()}
    for side in ("input", "output"):
        size, rank = weights[f"{side}_encoder"].shape
        shapes = [weights[f"{side}_{part}"].shape for part in ("decoder", "mean", "eigenvalues")]
        if shapes != [(size, rank), (size,), (rank,)]:
            raise ValueError(f"the parts of its {side} basis do not fit each other")
    for name, array in weights.items():
        # A network of the user's may hold infinity or NaN on purpose, as in a mask.
        is_own = tree["architecture"] is None and name.startswith("reduced.network.")
        if not (is_own or np.isfinite(array).all()):
            raise ValueError(f"{name} is not finite")
    if (sizes := tree["architecture"]) is not None:
        # Every network has at least so many, which bounds what building it can allocate.
        fewest = sizes["width"] * (1 + sizes["width"] * (sizes["depth"] - 1))
        if fewest > network_weights(tree):
            raise ValueError(f"it has too few weights for the network {sizes}")


def _damaged(path: Path, cause: object) -> ModelFileError:
    return ModelFileError(
        f"{path} is damaged, or is not a dinokit model ({cause}). Restore it from a copy, or "
        "train again in a new folder."
    )
