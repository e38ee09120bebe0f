import pytest

import toy
from dinokit.operators import train


@pytest.fixture(scope="session")
def trained(toy_data, tmp_path_factory):
    """A short run on the toy data, and its folder."""
    out = tmp_path_factory.mktemp("trained")
    return train(toy_data, out, **toy.TRAINING), out
