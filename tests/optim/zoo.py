"""Every optimizer, and a small problem on which to compare ways of running them."""

import copy
from functools import partial

import torch
from torch import nn

from dinokit import optim

_DAN = {"lr": 0.05, "eps": 0.05}

LOSS_ONLY = {
    "NGN": partial(optim.NGN, lr=0.5),
    "NGNM": partial(optim.NGNM, lr=0.5),
    "NGNM-2": partial(optim.NGNM, lr=0.5, version=2),
    "NGND": partial(optim.NGND, lr=0.3),
    "NGND-preconditioned": partial(optim.NGND, lr=0.02, precondition=True),
    "NGNMD": partial(optim.NGNMD, lr=0.1),
    "NGNMD-coupled": partial(optim.NGNMD, lr=0.1, decay="coupled", weight_decay=0.1),
    "NGNMD-2": partial(optim.NGNMD, lr=0.1, version=2),
    "SPSMax": partial(optim.SPSMax, lr=5.0, damping=4.0),
    "ALRSMAG": partial(optim.ALRSMAG, lr=5.0, damping=2.0),
    "MomSPSMax": optim.MomSPSMax,
    "IAM": partial(optim.IAM, lr=5.0),
    "Momo": partial(optim.Momo, lr=5.0),
    "MomoAdam": partial(optim.MomoAdam, lr=1.0),
}
HUTCHINSON = {
    "DAN": partial(optim.DAN, **_DAN),
    "DAN-signed": partial(optim.DAN, average="signed", **_DAN),
    "DAN-periodic": partial(optim.DAN, hessian_every=3, probes=2, betas=(0.5, 0.9), **_DAN),
    "DAN2": partial(optim.DAN2, **_DAN),
    "DiagonalNewton": partial(optim.DiagonalNewton, **_DAN),
    "NGNDAN": partial(optim.NGNDAN, eps=0.05),
    "AdaHessian": partial(optim.AdaHessian, **_DAN),
}
DIAGONAL = LOSS_ONLY | HUTCHINSON
GRADIENT_ONLY = {
    "SOAP": partial(optim.SOAP, lr=0.03, refresh=4, spike=1.1, weight_decay=0.1),
    "Muon": partial(optim.Muon, lr=0.05),
}
MATRIX = GRADIENT_ONLY | {
    "NGNSOAP": partial(optim.NGNSOAP, lr=0.05, largest_side=3),
    "AutoNGN": partial(optim.AutoNGN, total_steps=60),
    "Composed": partial(
        optim.Composed,
        lr=0.05,
        direction=optim.parts.Eigenbasis(),
        step_size=optim.parts.Polyak(),
        momentum=optim.parts.HeavyBall(0.5),
        decay=optim.parts.Proximal(0.1),
    ),
}
COMPOSED = DIAGONAL | MATRIX
CURVATURE = HUTCHINSON | {
    "AveragedNewton": partial(optim.AveragedNewton, lr=0.3, min_eigenvalue=1.0, line_search=None)
}
ALL = LOSS_ONLY | MATRIX | CURVATURE


WIDE = 1500
"""A width at which each rank's shard is large enough to be compiled."""


def network(dtype=torch.float64, middle=nn.Tanh, width=5):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), middle(), nn.Linear(width, 3)).to(dtype)


def mixed_network():
    """Return a network with a convolution, a tall matrix, and two matrices of one shape."""
    torch.manual_seed(0)
    layers = [nn.Unflatten(1, (2, 2)), nn.Conv1d(2, 4, 2), nn.Flatten()]
    for inputs, outputs in ((4, 4), (4, 8), (8, 3)):
        layers += [nn.Tanh(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers).double()


def batches(count, dtype=torch.float64, size=8):
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(4, 3, generator=generator)
    inputs = torch.randn(count, size, 4, generator=generator)
    return [(x.to(dtype), (x @ mixing).sin().to(dtype)) for x in inputs]


def lopsided_batches():
    """Return batches whose two halves have very different losses."""
    factors = torch.tensor([0.1] * 4 + [5.0] * 4, dtype=torch.float64)[:, None]
    return [(inputs, factors * targets) for inputs, targets in batches(4)]


def loss_of(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def plain_step(model, optimizer, batch):
    optimizer.zero_grad()
    optimizer.backward(loss_of(model, batch))
    optimizer.step()


def closure_step(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        return optimizer.backward(loss_of(model, batch))

    optimizer.step(closure)


def trained(build, step=plain_step, *, steps=4, dtype=torch.float64, device="cpu"):
    """Return the weights after so many calls of `step(model, optimizer, batch)`."""
    model = network(dtype).to(device)
    optimizer = build(model.parameters())
    for batch in batches(steps, dtype):
        step(model, optimizer, [tensor.to(device) for tensor in batch])
    return weights(model).cpu()


def weights(model):
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def snapshot(model, optimizer):
    """Return a copy of all that a step may change, for `assert_same`."""
    saved = copy.deepcopy(optimizer.state_dict())
    del saved["param_groups"][0]["rule"]
    return [weights(model), saved["state"], saved["param_groups"]]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_close(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
