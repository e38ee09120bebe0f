"""Neural operators that learn from values and Jacobians. Needs torch, and no FEniCSx."""

from dinokit.operators.building import build_operator, reduce_samples
from dinokit.operators.evaluation import Evaluation, evaluate
from dinokit.operators.losses import Samples, derivative_informed_loss, random_directions
from dinokit.operators.operator import Operator
from dinokit.operators.settings import TrainingSettings
from dinokit.operators.split import split_dataset
from dinokit.operators.storage import load_operator, save_operator
from dinokit.operators.training.loop import DivergedError
from dinokit.operators.training.run import TrainingResult, train

__all__ = [
    "DivergedError",
    "Evaluation",
    "Operator",
    "Samples",
    "TrainingResult",
    "TrainingSettings",
    "build_operator",
    "derivative_informed_loss",
    "evaluate",
    "load_operator",
    "random_directions",
    "reduce_samples",
    "save_operator",
    "split_dataset",
    "train",
]
