"""Model files as plain arrays: nested values in one checksummed safetensors file, with no code.

This needs no torch, so that a model can be inspected at once and anywhere.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dinokit.data.errors import DinokitError, ModelFileError
from dinokit.data.files import write_atomically
from dinokit.data.flattening import digest

FORMAT_VERSION = 1
MODEL_NAME, CHECKPOINT_NAME = "operator.safetensors", "checkpoint.safetensors"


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
        raise ModelFileError(
            f"{path} is damaged, or is not a dinokit model ({error}). Restore it from a copy, or "
            "train again in a new folder."
        ) from error
