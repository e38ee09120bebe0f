import pytest

from dinokit.operators import train
from dinokit.pde import generate
from parted import Parted


@pytest.fixture(scope="session")
def parted_operator(tmp_path_factory):
    """An operator of `Parted`, with errors of about 1%."""
    data = generate(Parted(), tmp_path_factory.mktemp("parted"), samples=200, output_rank=15)
    quick = {"recipe": "fast", "width": 16, "depth": 1, "epochs": 12, "precision": "float32"}
    return train(data, device="cpu", cutoff=1e-4, **quick).operator
