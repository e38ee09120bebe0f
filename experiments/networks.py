"""Small standard networks on which optimizers are compared."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


def mlp(widths: Sequence[int], activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    """Return a perceptron with these layer widths, input and output included."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers[:-1])


def _normalized_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        widens = inputs != outputs
        self.branch = nn.Sequential(
            _normalized_convolution(inputs, outputs, 3, stride=2 if widens else 1),
            nn.ReLU(),
            _normalized_convolution(outputs, outputs, 3, stride=1),
        )
        self.skip = _normalized_convolution(inputs, outputs, 1, 2) if widens else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        return (self.branch(images) + self.skip(images)).relu()


def resnet(*, blocks: int = 3, width: int = 16, channels: int = 3, classes: int = 10) -> nn.Module:
    """Return a ResNet for small images with 6 `blocks` + 2 layers; the default is ResNet20."""
    widths = [width] + [width * 2**stage for stage in range(3) for _ in range(blocks)]
    return nn.Sequential(
        _normalized_convolution(channels, width, 3, stride=1),
        nn.ReLU(),
        *(_ResidualBlock(inputs, outputs) for inputs, outputs in pairwise(widths)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], classes),
    )
