"""Neural operators that learn from values and Jacobians. Needs torch, and no FEniCSx."""

from typing import TYPE_CHECKING

import dinokit.optim.own_blas  # noqa: F401
from dinokit.data.support.exports import lazy_names
from dinokit.operators.decisions.design import Design, design
from dinokit.operators.decisions.optimization import Optimum, optimize
from dinokit.operators.decisions.sensitivity import Sensitivity, sensitivity
from dinokit.operators.decisions.settings import (
    DesignSettings,
    OptimizationSettings,
    SensitivitySettings,
)
from dinokit.operators.evaluation import Evaluation, evaluate
from dinokit.operators.export import export_operator
from dinokit.operators.held_out import measure_errors
from dinokit.operators.inference.gauss_newton import ConvergenceError
from dinokit.operators.inference.inversion import Inversion, infer
from dinokit.operators.inference.posterior import Posterior
from dinokit.operators.inference.propagation import OutputStatistics, propagate
from dinokit.operators.inference.settings import InferenceSettings, PropagationSettings
from dinokit.operators.operator import Operator
from dinokit.operators.prediction import Prediction, predict
from dinokit.operators.storage import load_operator, save_operator
from dinokit.operators.torch_model import TorchModel
from dinokit.operators.training.building import build_operator, reduce_samples
from dinokit.operators.training.loop import DivergedError
from dinokit.operators.training.losses import Samples, derivative_informed_loss, random_directions
from dinokit.operators.training.refining import refine
from dinokit.operators.training.run import TrainingResult, train
from dinokit.operators.training.settings import TrainingSettings
from dinokit.operators.training.split import split_dataset

if TYPE_CHECKING:
    from dinokit.operators.decisions.serving import Server, ServerSettings, serve

__all__ = [
    "ConvergenceError",
    "Design",
    "DesignSettings",
    "DivergedError",
    "Evaluation",
    "InferenceSettings",
    "Inversion",
    "Operator",
    "OptimizationSettings",
    "Optimum",
    "OutputStatistics",
    "Posterior",
    "Prediction",
    "PropagationSettings",
    "Samples",
    "Sensitivity",
    "SensitivitySettings",
    "Server",
    "ServerSettings",
    "TorchModel",
    "TrainingResult",
    "TrainingSettings",
    "build_operator",
    "derivative_informed_loss",
    "design",
    "evaluate",
    "export_operator",
    "infer",
    "load_operator",
    "measure_errors",
    "optimize",
    "predict",
    "propagate",
    "random_directions",
    "reduce_samples",
    "refine",
    "save_operator",
    "sensitivity",
    "serve",
    "split_dataset",
    "train",
]

# Nothing else needs the web libraries, which are slow to load.
__getattr__ = lazy_names(
    __name__, dict.fromkeys(["Server", "ServerSettings", "serve"], ".decisions.serving")
)


def __dir__() -> list[str]:
    return __all__
