"""Datasets of samples with Jacobians, importers and reduced bases. Needs no FEniCSx or torch."""

from typing import TYPE_CHECKING

from dinokit.data.basis import Basis
from dinokit.data.description import Description
from dinokit.data.noise import Noise
from dinokit.data.store.dataset import Dataset, open_dataset
from dinokit.data.support.errors import DatasetError, DinokitError, InputError
from dinokit.data.support.exports import lazy_names

if TYPE_CHECKING:
    from dinokit.data.readers.importing import ImportSettings, import_dataset
    from dinokit.data.reduction import active_subspace, kle, pod

__all__ = [
    "Basis",
    "Dataset",
    "DatasetError",
    "Description",
    "DinokitError",
    "ImportSettings",
    "InputError",
    "Noise",
    "active_subspace",
    "import_dataset",
    "kle",
    "open_dataset",
    "pod",
]

# Reading a dataset needs none of these, and their libraries take a quarter of `dinokit info`.
__getattr__ = lazy_names(
    __name__,
    dict.fromkeys(["ImportSettings", "import_dataset"], ".readers.importing")
    | dict.fromkeys(["active_subspace", "kle", "pod"], ".reduction"),
)


def __dir__() -> list[str]:
    return __all__
