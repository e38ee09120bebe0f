"""Spaces, priors, datasets with Jacobians, and reduced bases. Needs no FEniCSx or torch."""

from typing import TYPE_CHECKING

from dinokit.data.basis import Basis
from dinokit.data.cosine import CosinePrior
from dinokit.data.description import Description
from dinokit.data.gaussian import DensePrior, ExpansionPrior, IndependentPrior, SparsePrior
from dinokit.data.joint import JointPrior
from dinokit.data.mesh import Mesh
from dinokit.data.model import Linearization, Model, SolveError
from dinokit.data.noise import Noise
from dinokit.data.prior import GaussianPrior, Prior
from dinokit.data.space import Part, Space
from dinokit.data.store.dataset import Dataset, open_dataset
from dinokit.data.support.errors import DatasetError, DinokitError, InputError
from dinokit.data.support.exports import lazy_names
from dinokit.data.transforms import BoundedPrior, LevelSetPrior, LogNormalPrior, UniformPrior

if TYPE_CHECKING:
    from dinokit.data.readers.importing import ImportSettings, import_dataset
    from dinokit.data.readers.observations import Observations, read_observations
    from dinokit.data.reduction import active_subspace, kle, pod

__all__ = [
    "Basis",
    "BoundedPrior",
    "CosinePrior",
    "Dataset",
    "DatasetError",
    "DensePrior",
    "Description",
    "DinokitError",
    "ExpansionPrior",
    "GaussianPrior",
    "ImportSettings",
    "IndependentPrior",
    "InputError",
    "JointPrior",
    "LevelSetPrior",
    "Linearization",
    "LogNormalPrior",
    "Mesh",
    "Model",
    "Noise",
    "Observations",
    "Part",
    "Prior",
    "SolveError",
    "Space",
    "SparsePrior",
    "UniformPrior",
    "active_subspace",
    "import_dataset",
    "kle",
    "open_dataset",
    "pod",
    "read_observations",
]

# Reading a dataset needs none of these, and their libraries take a quarter of `dinokit info`.
__getattr__ = lazy_names(
    __name__,
    dict.fromkeys(["ImportSettings", "import_dataset"], ".readers.importing")
    | dict.fromkeys(["Observations", "read_observations"], ".readers.observations")
    | dict.fromkeys(["active_subspace", "kle", "pod"], ".reduction"),
)


def __dir__() -> list[str]:
    return __all__
