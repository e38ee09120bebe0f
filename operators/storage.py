"""The model file: an operator with its bases, mesh and prior."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dinokit.data import Basis, Description
from dinokit.data.store.model_file import model_path, read_model, write_tree
from dinokit.data.store.records import as_stored
from dinokit.data.support.errors import ModelFileError
from dinokit.operators.devices import choose_device
from dinokit.operators.failures import Failures
from dinokit.operators.networks.choice import Architecture, NetworkFactory
from dinokit.operators.networks.geometry import Spaces
from dinokit.operators.networks.probing import probe, responds_as
from dinokit.operators.operator import HeldOut, Operator


def save_operator(operator: Operator, path: str | os.PathLike[str]) -> None:
    """Write one file, from which `load_operator` needs nothing else.

    >>> from dinokit.operators import train
    >>> m = np.random.default_rng(0).standard_normal((20, 3))
    >>> operator = train({"parameters": m, "outputs": m[:, :2]}, epochs=1).operator
    >>> save_operator(operator, "small.safetensors")
    >>> torch.equal(load_operator("small.safetensors")(m), operator(m))
    True
    """
    write_tree(Path(path), operator_tree(operator))


def load_operator(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    network: NetworkFactory | nn.Module | None = None,
) -> Operator:
    """Load a model file, a checkpoint or a training folder's model, in float32 and eval mode.

    A file holds no code. For a network of your own, pass it, or the function that built it, again.
    The result lies on `device`.

        >>> from dinokit.operators import train
        >>> m = np.random.default_rng(0).standard_normal((20, 3))
        >>> _ = train({"parameters": m, "outputs": m[:, :2]}, "small-model", epochs=1)
        >>> load_operator("small-model")(m).shape
        torch.Size([20, 2])
    """
    file = model_path(Path(path))
    with torch.inference_mode(False):
        operator = operator_from_tree(read_model(file, torch.tensor), file, network)
        return operator.to(choose_device(device)).eval()


def operator_tree(operator: Operator) -> dict[str, Any]:
    """Return everything that makes up an operator."""
    architecture, reduced = operator.architecture, operator.reduced
    tree: dict[str, Any] = {
        "architecture": None if architecture is None else dict(architecture),
        "network_class": type(reduced.network).__name__,
        "training": operator.training_record,
        "seen": operator.seen,
        "tested": operator.tested,
        "held_out": operator.held_out and operator.held_out._asdict(),
        "failures": operator.failures and operator.failures._asdict(),
        "description": as_stored(operator.description),
        "scalings": dict(reduced.named_buffers(recurse=False)),
        "network": dict(reduced.network.state_dict()),
    }
    for side, basis in (("input", operator.input_basis), ("output", operator.output_basis)):
        tree[f"{side}_basis"] = basis.astype(np.float32)
    if (spaces := operator.built_for) is not None:
        bases = (basis.astype(np.float32) for basis in (spaces.input_basis, spaces.output_basis))
        tree["built_for"] = as_stored(spaces.description), *bases
    if architecture is None:
        tree["probe"] = probe(reduced.network, len(reduced.input_scale))
    return tree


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
    spaces = _spaces(tree["description"], tree["input_basis"], tree["output_basis"])
    built_for = _spaces(*tree["built_for"]) if "built_for" in tree else None
    weights = tree["scalings"] | {f"network.{name}": a for name, a in tree["network"].items()}
    with torch.random.fork_rng(devices=[]):
        operator = Operator(network, spaces, built_for).float()
        try:
            operator.reduced.load_state_dict(weights)
        except RuntimeError as error:
            raise ModelFileError(
                f"The weights in {path} do not fit this network. {error}"
            ) from None
    if "probe" in tree and not responds_as(operator.reduced.network, tree["probe"], "loop" in tree):
        raise ModelFileError(
            f"With the weights in {path}, your {tree['network_class']} gives other values than it "
            "did in training, so its code has changed. Restore that code, or train again in a new "
            "folder."
        )
    operator.training_record, operator.seen = tree["training"], tree["seen"]
    operator.tested = tree.get("tested", operator.tested)
    operator.held_out = HeldOut(**held) if (held := tree.get("held_out")) else None
    operator.failures = Failures(**fit) if (fit := tree.get("failures")) else None
    return operator


def _spaces(about: Description, inputs: Basis, outputs: Basis) -> Spaces:
    sized = about.sized(len(inputs.mean), len(outputs.mean))
    return Spaces(sized, inputs.astype(np.float64), outputs.astype(np.float64))
