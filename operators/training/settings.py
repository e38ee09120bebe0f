"""The settings of a training run, and the recipes that fill them in."""

import math
from typing import Any, Literal

from pydantic import Field, field_validator

from dinokit.data.support.functions import names_function
from dinokit.data.support.limits import LARGEST
from dinokit.data.support.settings import Settings, unknown_name
from dinokit.operators.networks.choice import NETWORKS
from dinokit.operators.networks.network import Network

Recipe = Literal["default", "fast", "paper"]
RUNTIME_SETTINGS = {"device", "tensorboard", "checkpoint_seconds", "cuda_graphs", "compile"}
"""These may change when a run is resumed."""


class TrainingSettings(Settings):
    """Everything that steers a run. A value left at None is chosen by the recipe or the data.

    Each field is also a keyword of `train`, and the manual's page on training explains them all.

        >>> TrainingSettings(recipe="paper").resolved(4500, has_jacobians=True).epochs
        100
    """

    recipe: Recipe = "default"
    seed: int = Field(default=0, ge=0, lt=2**63)

    test_samples: int | None = Field(default=None, ge=0)
    """Hold out the samples with an index below this. None holds out every tenth index."""
    train_samples: int | None = Field(default=None, ge=2)
    """Use only the first so many of the others."""
    coarse_samples: int | None = Field(default=None, ge=0)
    """Use only so many of the dataset's coarse samples."""
    validation_samples: int | None = Field(default=None, ge=0)
    """So many of the training samples give the learning curves, and no gradients."""

    input_basis: Literal["active", "kle"] | None = None
    input_rank: int | None = Field(default=None, ge=1)
    output_rank: int | None = Field(default=None, ge=1)
    cutoff: float | None = Field(default=None, ge=0, lt=1)
    """The relative error that a basis may leave, where no rank is given."""
    largest_rank: int | None = Field(default=None, ge=1)
    basis_samples: int | None = Field(default=None, ge=2)

    architecture: str | None = None
    """residual, mlp, deeponet, spectral (or fno), attention, or FILE.py:FUNCTION for a network
    of the user's. None lets `train` choose."""
    width: int | None = Field(default=None, ge=1, le=LARGEST.size)
    depth: int | None = Field(default=None, ge=1, le=LARGEST.size)
    modes: int | None = Field(default=None, ge=1, le=LARGEST.size)
    standardize: bool | None = None
    """Centre and scale by the spectra, start from the mean Jacobian, and even out the loss among
    the samples and among the Jacobian's columns."""

    jacobian_loss: Literal["sketched", "whole", "none"] | None = None
    directions: int | None = Field(default=None, ge=1, le=LARGEST.size)
    jacobian_weight: float | None = Field(default=None, gt=0)

    optimizer: str | None = None
    lr: float | None = Field(default=None, gt=0)
    weight_decay: float | None = Field(default=None, ge=0)
    optimizer_options: dict[str, Any] = Field(default_factory=dict)
    schedule: Literal["warmup-decay", "step"] | None = None
    epochs: int | None = Field(default=None, ge=1, le=LARGEST.steps)
    batch_size: int | None = Field(default=None, ge=1)
    batch_growth: Literal["fixed", "norm-test", "geometric"] = "fixed"
    precision: Literal["auto", "bfloat16", "float32"] | None = None

    device: str | None = None
    cuda_graphs: bool = True
    compile: bool | None = None
    """Compile the loss within a CUDA graph. None does so if the run is long enough to repay it."""
    tensorboard: bool = False
    checkpoint_seconds: float = Field(default=60.0, ge=0)

    @field_validator("architecture")
    @classmethod
    def _by_its_own_name(cls, kind: str | None) -> str | None:
        return "spectral" if kind == "fno" else kind

    @property
    def network_kind(self) -> type[Network]:
        """The class of the architecture, or their base class for a network of the user's."""
        return NETWORKS.get(self.architecture or "", Network)

    @property
    def takes_roots(self) -> bool:
        """Whether a sample counts by the root of its loss. Other optimizers' rates suit squares."""
        is_tuned = bool(self.standardize) and self.optimizer == _TUNED["optimizer"]
        return is_tuned and not self.network_kind.is_full_resolution

    def resolved(self, samples: int, *, has_jacobians: bool) -> TrainingSettings:
        """Fill in what the recipe chooses for so many training samples."""
        chosen = {"modes": 8} | _RECIPES[self.recipe]
        kind = self.architecture or str(chosen["architecture"])
        if kind not in NETWORKS and not names_function(kind):
            raise unknown_name("architecture", kind, [*NETWORKS, "fno"])
        if not has_jacobians:
            chosen["jacobian_loss"] = "none"
        chosen["input_basis"] = "active" if has_jacobians else "kle"
        if self.recipe != "paper":
            chosen["validation_samples"] = min(64, samples // 20)
            validation = self.validation_samples
            used = max(
                1, samples - (chosen["validation_samples"] if validation is None else validation)
            )
            # Small sets get a narrower network, and more epochs of smaller, nearly equal batches.
            share = samples / _REFERENCE_SAMPLES
            chosen["width"] = 32 * min(12, max(2, round(chosen["width"] * share**0.2 / 32)))
            epochs = chosen["epochs"] / share**0.35
            if self.recipe == "fast":  # It cuts short only what would take long.
                epochs = min(epochs, _FAST_EPOCHS / min(share, share**0.35))
            chosen["epochs"] = max(1, round(epochs))
            batch = min(256.0, chosen["batch_size"] * math.sqrt(share))
            chosen["batch_size"] = math.ceil(used / math.ceil(used / batch))
        network = NETWORKS.get(kind, Network)
        chosen |= network.defaults_for(samples, self.recipe)
        options = dict(network.soap) if (self.optimizer or chosen["optimizer"]) == "soap" else {}
        chosen |= {key: options.pop(key) for key in ("lr", "weight_decay") if key in options}
        missing = {key: value for key, value in chosen.items() if getattr(self, key) is None}
        return self.replace(**missing, optimizer_options=options | self.optimizer_options)


_REFERENCE_SAMPLES, _FAST_EPOCHS = 4500, 7
_TUNED: dict[str, Any] = {
    "architecture": "residual",
    "standardize": True,
    "jacobian_loss": "sketched",
    "directions": 3,
    "jacobian_weight": 4.0,
    "optimizer": "soap",
    "schedule": "warmup-decay",
    "batch_size": 128,
    "precision": "auto",
}
_RECIPES: dict[str, dict[str, Any]] = {
    "default": _TUNED
    | {"cutoff": 0.001, "largest_rank": 320, "basis_samples": 800}
    | {"width": 256, "depth": 5, "epochs": 130},
    "fast": _TUNED
    | {"cutoff": 0.005, "largest_rank": 200, "basis_samples": 300}
    | {"width": 128, "depth": 4, "epochs": 20},
    "paper": {
        "validation_samples": 0,
        "input_rank": 200,
        "cutoff": 0.002,
        "largest_rank": 200,
        "basis_samples": 800,
        "architecture": "mlp",
        "width": 400,
        "depth": 5,
        "standardize": False,
        "jacobian_loss": "whole",
        "directions": 8,
        "jacobian_weight": 1.0,
        "optimizer": "adam",
        "weight_decay": 0.0,
        "schedule": "step",
        "epochs": 100,
        "batch_size": 32,
        "precision": "float32",
    },
}
