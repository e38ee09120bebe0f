"""Optimizers for any PyTorch model. They need torch alone.

optimizer.zero_grad()
optimizer.backward(loss)  # in place of loss.backward()
optimizer.step()
"""

from .base import LossOptimizer
from .dan import DAN, DAN2, NGNDAN, AdaHessian, DiagonalNewton
from .ngn import NGN, NGND, NGNM, NGNMD
from .polyak import ALRSMAG, IAM, Momo, MomoAdam, MomSPSMax, SPSMax

__all__ = [
    "ALRSMAG",
    "DAN",
    "DAN2",
    "IAM",
    "NGN",
    "NGND",
    "NGNDAN",
    "NGNM",
    "NGNMD",
    "AdaHessian",
    "DiagonalNewton",
    "LossOptimizer",
    "MomSPSMax",
    "Momo",
    "MomoAdam",
    "SPSMax",
]
