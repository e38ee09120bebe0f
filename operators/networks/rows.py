"""A network's value together with combinations of its Jacobian's rows."""

import torch
from torch import Tensor, nn

from dinokit.data import InputError


def value_and_rows(network: nn.Module, x: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return y (batch, outputs) and `directions @ dy/dx` (batch, k, inputs).

    `directions` is (batch, k, outputs), or (1, k, outputs) for all samples. A network with a method
    of this name multiplies its layers out itself. Any other is differentiated by autograd, also
    under `no_grad` and in inference mode.
    """
    if (explicit := getattr(network, "value_and_rows", None)) is not None:
        return explicit(x, directions)
    for layer in network.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:
            raise InputError(
                "Batch normalisation makes a sample's output depend on the others, so it has no "
                "Jacobian of its own. Use LayerNorm or GroupNorm."
            )
    differentiable = torch.is_grad_enabled()
    # Fused attention has no second derivative.
    attention = nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH)
    with torch.inference_mode(False), torch.enable_grad(), attention:
        x = x if differentiable and x.requires_grad else x.detach().clone().requires_grad_()
        y = network(x)
        seeds = directions.expand(len(x), -1, -1).transpose(0, 1).to(y.dtype, copy=True)
        (rows,) = torch.autograd.grad(
            y, x, seeds, create_graph=differentiable, is_grads_batched=True
        )
    return y if differentiable else y.detach(), rows.transpose(0, 1)
