import multiprocessing
import os

# Before numpy and torch load. Small problems are quicker so, and results repeat bit for bit.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

# Each worker of a DataLoader would otherwise import torch anew.
multiprocessing.set_forkserver_preload(["dinokit.experiments.images"])


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """200 samples of `toy.Toy` with whole Jacobians."""
    import toy

    return toy.write_dataset(tmp_path_factory.mktemp("toy"), 200)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run the `dinokit` command in this process, which saves loading its libraries again."""
    from dinokit.cli.main import main
    from launch import Outcome

    def run(*words):
        monkeypatch.setattr("sys.argv", ["dinokit", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code or 0, *capsys.readouterr())

    return run
