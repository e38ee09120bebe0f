"""Model files as plain arrays: nested values in one checksummed safetensors file, with no code.

This needs no torch, so that a model can be inspected at once and anywhere.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from dinokit.data.store import format_1
from dinokit.data.store.records import digest, pack, unpack
from dinokit.data.support.errors import ModelFileError
from dinokit.data.support.files import system_fault, write_atomically

FORMAT_VERSION = 2
MODEL_NAME, CHECKPOINT_NAME = "operator.safetensors", "checkpoint.safetensors"
_SECTIONS = (
    *("architecture", "network_class", "training", "seen", "description"),
    *("input_basis", "output_basis", "scalings", "network"),
)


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
    """Write what `pack` takes, atomically."""
    text, arrays = pack(tree)
    version = str(FORMAT_VERSION)
    metadata = {"dinokit_format_version": version, "tree": text, "sha256": digest(text, arrays)}
    write_atomically(path, safetensors.numpy.save(arrays, metadata))


def read_tree(
    path: Path, as_tensor: Callable[[np.ndarray], Any] = np.asarray, *, matrices: bool = True
) -> dict[str, Any]:
    """Read and verify what `write_tree` wrote. For `matrices`, see `unpack`."""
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
        tree = unpack(metadata["tree"], arrays, as_tensor=as_tensor, matrices=matrices)
        is_old_model = version == 1 and "spaces" in tree
        return format_1.model_tree(tree, matrices=matrices) if is_old_model else tree
    except ModelFileError:
        raise
    except (safetensors.SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        if fault := system_fault(path, error):
            raise ModelFileError(fault) from error
        raise _damaged(path, error) from error


def read_model(
    path: Path, as_tensor: Callable[[np.ndarray], Any] = np.asarray, *, matrices: bool = True
) -> dict[str, Any]:
    """Read an operator's tree, and refuse one whose parts are missing, do not fit or hold NaN."""
    tree = read_tree(path, as_tensor, matrices=matrices)
    try:
        _check_operator(tree)
    except KeyError as error:
        raise _damaged(path, f"it has no {error}") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise _damaged(path, error) from None
    return tree


def network_weights(tree: dict[str, Any]) -> int:
    """Return how many numbers an operator's network stores."""
    return sum(math.prod(array.shape) for array in tree["network"].values())


def _check_operator(tree: dict[str, Any]) -> None:
    if missing := [section for section in _SECTIONS if section not in tree]:
        raise KeyError(missing[0])
    # A network of the user's may hold infinity or NaN on purpose, as in a mask.
    arrays = tree["scalings"] | ({} if tree["architecture"] is None else tree["network"])
    for side in ("input", "output"):
        parts = vars(basis := tree[f"{side}_basis"])
        size, rank = basis.encoder.shape
        shapes = [tuple(parts[name].shape) for name in ("decoder", "mean", "eigenvalues")]
        if shapes != [(size, rank), (size,), (rank,)]:
            raise ValueError(f"the parts of its {side} basis do not fit each other")
        arrays |= {f"{side}_{name}": array for name, array in parts.items() if array is not None}
    for section in ("held_out", "failures"):
        arrays |= {f"{section} {name}": a for name, a in (tree.get(section) or {}).items()}
    if held := tree.get("held_out"):
        count, inputs, outputs = len(held["unseen"]), tree["input_basis"], tree["output_basis"]
        wanted = [(count, inputs.rank), (count, len(outputs.mean)), (count,)]
        if count < 2 or [array.shape for array in held.values()] != wanted:
            raise ValueError("its held-out samples do not fit its bases")
    for name, array in arrays.items():
        if not np.isfinite(array.data if hasattr(array, "tocsr") else np.asarray(array)).all():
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
