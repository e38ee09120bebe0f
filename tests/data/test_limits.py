"""Absurd sizes are refused with their limit, and a failed write loses nothing."""

import errno
import resource

import numpy as np
import pytest

from dinokit.cli.output.prediction_files import write_predictions
from dinokit.data import DinokitError, InputError
from dinokit.data.support.files import all_or_none, discard, publishing, write_atomically
from dinokit.data.support.limits import LARGEST, require_at_most, require_memory
from dinokit.data.support.progress import no_progress
from dinokit.operators import InferenceSettings, PropagationSettings, TrainingSettings
from parted import Parted


@pytest.mark.parametrize(
    ("kind", "name", "limit"),
    [
        (InferenceSettings, "chains", LARGEST.chains),
        (InferenceSettings, "draws", LARGEST.steps),
        (InferenceSettings, "samples", LARGEST.samples),
        (PropagationSettings, "samples", LARGEST.samples),
        (TrainingSettings, "epochs", LARGEST.steps),
    ],
)
def test_a_setting_past_its_limit_states_it(kind, name, limit):
    assert getattr(kind(**{name: limit}), name) == limit
    with pytest.raises(InputError, match=f"{name} .* the limit is {limit:,}"):
        kind(**{name: limit + 1})


def test_counts_and_memory():
    require_at_most(5, 5, "cells")
    with pytest.raises(InputError, match=r"6 cells are too many\. The limit is 5"):
        require_at_most(6, 5, "cells")
    require_memory(1e6, "Few samples", "")
    with pytest.raises(InputError, match=r"need 1,000,000\.0 GB .* limit here is .* Lower it"):
        require_memory(1e15, "Many samples", "Lower it.")


def test_results_are_replaced_all_together_or_not_at_all(tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    @all_or_none()
    def write(fails):
        discard(tmp_path / "a")
        write_atomically(tmp_path / "a", b"new")
        discard(tmp_path / "b")
        with publishing(tmp_path / "c") as partial:
            partial.write_bytes(b"new")
            if fails:
                raise OSError(errno.ENOSPC, "full")

    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    with pytest.raises(DinokitError, match="No space left"):
        write(fails=True)
    assert contents() == {"a": b"old", "b": b"old"}
    write(fails=False)
    assert contents() == {"a": b"new", "c": b"new"}


@pytest.mark.parametrize("largest", [100, 5_000, 200_000])
def test_predictions_that_do_not_fit_leave_the_earlier_ones(tmp_path, largest):
    (out := tmp_path / "q.h5").write_bytes(b"old")
    model, usual = Parted(), resource.getrlimit(resource.RLIMIT_FSIZE)
    rows = np.tile(model.prior.mean, (200, 1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest, usual[1]))
    try:
        with pytest.raises(DinokitError, match=r"Cannot write .*too large"):
            write_predictions(out, model, rows, jacobians=True, fields=None, progress=no_progress)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
