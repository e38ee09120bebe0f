"""Optimizers for any PyTorch model. They need torch alone.

Each needs the loss as well as its gradient, so a step is:

    optimizer.zero_grad()
    optimizer.backward(loss)  # in place of loss.backward()
    optimizer.step()
"""

from . import own_blas  # noqa: F401

# isort: split
from . import parts
from .automatic import AutoNGN
from .base import LossOptimizer
from .composed import Composed
from .dan import DAN, DAN2, NGNDAN, AdaHessian, DiagonalNewton
from .hugging_face import TrainerMixin
from .muon import Muon
from .newton.driver import minimize
from .newton.glm import GeneralizedLinearModel
from .newton.line_search import Armijo
from .newton.objectives import FiniteSum, Stream
from .newton.optimizer import AveragedNewton
from .newton.result import Record, Result
from .ngn import NGN, NGND, NGNM, NGNMD
from .polyak import ALRSMAG, IAM, Momo, MomoAdam, MomSPSMax, SPSMax
from .sampling.growth import GeometricGrowth, GrowthSchedule, NoiseEstimate, NormTest
from .sampling.hessian_batches import HessianBatches
from .sampling.noise import GradientNoise
from .sampling.sampler import GrowingBatchSampler
from .soap import NGNSOAP, SOAP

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
    "NGNSOAP",
    "SOAP",
    "AdaHessian",
    "Armijo",
    "AutoNGN",
    "AveragedNewton",
    "Composed",
    "DiagonalNewton",
    "FiniteSum",
    "GeneralizedLinearModel",
    "GeometricGrowth",
    "GradientNoise",
    "GrowingBatchSampler",
    "GrowthSchedule",
    "HessianBatches",
    "LossOptimizer",
    "MomSPSMax",
    "Momo",
    "MomoAdam",
    "Muon",
    "NoiseEstimate",
    "NormTest",
    "Record",
    "Result",
    "SPSMax",
    "Stream",
    "TrainerMixin",
    "minimize",
    "parts",
]
