"""Accuracy against the learning rate in image classification, by family of optimizers."""

from pathlib import Path
from typing import Annotated, Any, ClassVar

import torch
from pydantic import AfterValidator, Field
from torch import nn
from torchvision import models

from dinokit.data import InputError
from dinokit.data.support.figures import panels
from dinokit.experiments.comparison import Comparison, ComparisonSettings, Metric
from dinokit.experiments.contenders import CONTENDERS
from dinokit.experiments.images import (
    DEBIAN_FASHION_MNIST,
    Choice,
    Images,
    Shape,
    digits,
    read_images,
)
from dinokit.experiments.networks import mlp, resnet
from dinokit.experiments.pretrained import ImageClassifier, is_pretrained, weights_checksum
from dinokit.experiments.sensitivity import draw_curves
from dinokit.experiments.study import Count, Rates, Report, half_decades
from dinokit.experiments.sweep import Sweep

_ACCURACY = Metric("error", "accuracy %", lambda error: 100 * (1 - error), allowance=0.02)
_ADAPTIVE = ("ngnm", "momo", "ngnmd", "momoadam", "ngndan", "ngn")
_MODELS = ("mlp", "resnet20", "resnet110", "resnet18", "vit")


def _known(model: str) -> str:
    if model not in _MODELS and not is_pretrained(model):
        raise ValueError(
            f"{model!r} is none of {', '.join(_MODELS)}, and no name such as timm/resnet18.a1_in1k"
        )
    return model


class Options(ComparisonSettings):
    QUICK: ClassVar[dict[str, Any]] = {"epochs": 1, "seeds": 1, "rates": (0.003, 0.1, 3.0)}

    model: Annotated[str, AfterValidator(_known)] = "mlp"
    """One of `_MODELS`, or the Hugging Face name or the folder of a model to fine-tune."""
    rates: Rates = half_decades(1e-4, 100)
    epochs: Count = 2
    augment: bool | None = None
    """None is yes for every model but the MLP."""
    train_samples: Count | None = None
    held_out_samples: Count | None = None
    image_size: int = Field(default=224, ge=8)
    loaders: int = Field(default=0, ge=0)

    @property
    def is_light(self) -> bool:
        return self.model in ("mlp", "resnet20")


def network(model: str, shape: Shape) -> nn.Module:
    """Return an untrained classifier."""
    channels, size, classes = shape
    if model == "mlp":
        return nn.Sequential(nn.Flatten(), mlp([channels * size**2, 128, 128, classes]))
    if model in ("resnet20", "resnet110"):
        return resnet(blocks=(int(model[6:]) - 2) // 6, channels=channels, classes=classes)
    if model == "resnet18":
        found = models.resnet18(num_classes=classes)
        if size <= 64:  # The usual stem for small images.
            found.conv1, found.maxpool = nn.Conv2d(channels, 64, 3, 1, 1, bias=False), nn.Identity()
        return found
    if size % (patch := 4 if size <= 64 else 16):
        raise InputError(f"The ViT needs an image_size that is a multiple of {patch}, not {size}.")
    sizes = {"num_layers": 6, "num_heads": 8, "hidden_dim": 256, "mlp_dim": 512}
    found = models.VisionTransformer(size, patch, num_classes=classes, **sizes)
    found.conv_proj = nn.Conv2d(channels, found.hidden_dim, patch, patch)
    return found


def task(options: Options, data: Path | None, device: torch.device) -> Images:
    """`data` is a folder of images: by default Debian's Fashion-MNIST, or digits for `quick`."""

    def build(shape: Shape) -> nn.Module:
        if options.model in _MODELS:
            return network(options.model, shape)
        return ImageClassifier(options.model, shape.classes, options.image_size)

    choice = Choice(
        build,
        options.model != "mlp" if options.augment is None else options.augment,
        **options.model_dump(include=set(Choice._fields[2:])),
    )
    if data is None and options.quick:
        images = digits(choice, device)
    elif data is None and not DEBIAN_FASHION_MNIST.is_dir():
        raise InputError("Give --data a folder of images, or install dataset-fashion-mnist by apt.")
    else:
        images = read_images(data or DEBIAN_FASHION_MNIST, choice, device)
    if options.model not in _MODELS:
        images.checksum += weights_checksum(images.network)
    return images


def run(sweep: Sweep, options: Options, data: Path | None) -> Report:
    images = task(options, data, sweep.processes.device)
    steps = options.epochs * (images.examples // options.batch_size)
    found = Comparison(sweep, images, steps, options, _ACCURACY)
    families: dict[str, list[str]] = {}
    for name in options.optimizers:
        families.setdefault(CONTENDERS[name].family, []).append(name)
    accuracy, row = panels(len(families))
    for axes, (family, names) in zip(row, families.items(), strict=True):
        title = f"{options.model}: {family} family"
        draw_curves(axes, found.curves(names), title=title, ylabel="validation accuracy, %")
    adaptive = [name for name in _ADAPTIVE if name in options.optimizers] or options.optimizers[:3]
    step_sizes, row = panels(min(3, len(adaptive)), -(-len(adaptive) // 3))
    for axes, name in zip(row, adaptive, strict=False):
        found.draw_records(axes, name, "step_size", "effective step size")
    for axes in row[len(adaptive) :]:
        axes.remove()
    return Report(
        {f"{options.model} on {images.name}, {steps} steps": found.summary()},
        {"accuracy": accuracy, "step-sizes": step_sizes},
        {"By rate": found.details()},
    )
