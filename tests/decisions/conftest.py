import pytest

from dinokit.operators import train
from dinokit.pde import generate
from parted import Parted


@pytest.fixture(scope="session")
def parted_operator(tmp_path_factory):
    """An operator of `Parted`, with a Jacobian error of about 5%."""
    data = generate(Parted(), tmp_path_factory.mktemp("parted"), samples=120)
    quick = {"recipe": "fast", "width": 16, "depth": 1, "epochs": 12, "precision": "float32"}
    return train(data, device="cpu", cutoff=1e-4, batch_size=16, lr=0.02, **quick).operator
