"""The model file: an operator with its bases, mesh and prior."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dinokit.data import Basis, Description
from dinokit.data.store.flattening import flatten, unflatten
from dinokit.data.store.model_file import model_path, read_model, write_tree
from dinokit.data.support.errors import ModelFileError
from dinokit.operators.devices import choose_device
from dinokit.operators.networks.choice import Architecture, NetworkFactory
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.operator import BASIS_PARTS, Operator


def save_operator(operator: Operator, path: str | os.PathLike[str]) -> None:
    """Write one file, from which `load_operator` needs nothing else."""
    write_tree(Path(path), operator_tree(operator))


def load_operator(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    network: NetworkFactory | nn.Module | None = None,
) -> Operator:
    """Load a model file, a checkpoint or a training folder's model, in float32 and eval mode.

    A file holds no code. For a network of your own, pass it, or the function that built it, again.
    """
    file = model_path(Path(path))
    with torch.inference_mode(False):
        operator = operator_from_tree(read_model(file, torch.tensor), file, network)
        return operator.to(choose_device(device)).eval()


def operator_tree(operator: Operator) -> dict[str, Any]:
    """Return everything that makes up an operator."""
    architecture = operator.architecture
    return {
        "architecture": None if architecture is None else dict(architecture),
        "network_class": type(operator.reduced.network).__name__,
        "training": operator.training_record,
        "seen": operator.seen,
        "spaces": flatten("description", operator.description),
        "weights": dict(operator.state_dict()),
    }


def operator_from_tree(
    tree: dict[str, Any], path: Path, network: Architecture | NetworkFactory | nn.Module | None
) -> Operator:
    """Undo `operator_tree`, for a tree that came from `path`."""
    if tree["architecture"] is not None:
        network = Architecture(**tree["architecture"])
    if network is None:
        raise ModelFileError(
            f"{path} holds the weights of your own {tree['network_class']}, and no code. Pass the "
            "network or the function that builds it: load_operator(path, network=...), or "
            "--network FILE.py:FUNCTION."
        )
    weights = tree["weights"]
    inputs, outputs = (
        Basis(*(weights[f"{side}_{part}"].double().numpy() for part in BASIS_PARTS))
        for side in ("input", "output")
    )
    spaces = Spaces(unflatten("description", Description, tree["spaces"]), inputs, outputs)
    with torch.random.fork_rng(devices=[]):
        operator = Operator(network, spaces).float()
        try:
            operator.load_state_dict(weights)
        except RuntimeError as error:
            raise ModelFileError(
                f"The weights in {path} do not fit this network. {error}"
            ) from None
    operator.training_record, operator.seen = tree["training"], tree["seen"]
    return operator
