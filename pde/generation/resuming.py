"""Taking up a dataset that an earlier job began, if it is the same dataset."""

import contextlib
import json
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from dinokit.data import Dataset, DatasetError, Model, Prior, Space
from dinokit.data.store.dataset import join_shards
from dinokit.data.store.hdf5 import DamagedFileError
from dinokit.data.store.header import Header
from dinokit.data.store.records import pack
from dinokit.data.store.shards import Shard, open_shard, shard_paths
from dinokit.data.support.files import PARTIAL
from dinokit.data.support.settings import describe_changes
from dinokit.pde.generation.ranks import on_first_rank, together
from dinokit.pde.generation.sampling import Sampler

logger = logging.getLogger(__name__)

_REMEDY = "Repeat the earlier command, or give another --out."
_SAME_SOLUTION = 1e-6  # Other processors and other solvers agree more closely than this.
_SECONDS_TO_RECOVER = 0.2
_LOOKED_AT = 64
_ABANDONED_SECONDS = 3600  # Another job may still be writing a younger file.


def require_same_setup(folder: Path, stored: Header, wanted: Header) -> None:
    """Refuse a dataset with other settings, spaces, prior or physics, and name the difference."""
    if "imported_from" in stored.settings:
        raise DatasetError(f"{folder} holds imported samples. Give another --out.")
    if changes := describe_changes(stored.settings, wanted.settings):
        raise DatasetError(f"{folder} holds a dataset with other settings: {changes}. {_REMEDY}")
    if cause := stored.description.difference(wanted.description):
        raise DatasetError(f"{folder} holds a dataset with {cause}. {_REMEDY}")
    if not _is_same_prior(stored.description.prior, wanted.description.prior):
        raise DatasetError(f"{folder} holds a dataset with another prior. {_REMEDY}")
    if stored.physics is not None and (edited := _edited(stored.physics, wanted.physics)):
        raise DatasetError(
            f"{folder} holds a dataset of another problem, which differs in its {edited}. {_REMEDY}"
        )


def _edited(stored: Any, wanted: Any) -> str:
    """Name what differs between two fingerprints, of which one has been through JSON."""
    wanted = json.loads(json.dumps(wanted))
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        return "" if stored == wanted else "fingerprint"
    return " and ".join(key for key in stored | wanted if stored.get(key) != wanted.get(key))


def _is_same_prior(stored: Prior | None, wanted: Prior | None) -> bool:
    """Compare what they store. A dataset of format 1 kept only some priors."""
    if stored is None or wanted is None:
        return stored is None
    ours, theirs = (pack({"prior": prior})[1] for prior in (stored, wanted))
    return (
        type(stored) is type(wanted)
        and ours.keys() == theirs.keys()
        and all(_close(ours[name], theirs[name], 1e-10) for name in ours)
    )


def intact_samples(folder: Path, header: Header, wanted: range, comm: Any) -> Dataset:
    """Verify the shards that hold `wanted` samples, and set damaged ones aside. Collective."""

    def read(path: Path) -> Shard:
        shard = open_shard(path, header.fingerprint)
        if ((shard.indices >= wanted.start) & (shard.indices < wanted.stop)).any():
            shard.verify()
        return shard

    def verify(path: Path) -> Shard | None:
        with contextlib.suppress(DatasetError):  # A network file system can fail in passing.
            return read(path)
        time.sleep(_SECONDS_TO_RECOVER)
        try:
            return read(path)
        except DamagedFileError:
            with contextlib.suppress(FileNotFoundError):  # Another job was first.
                path.replace(path.with_suffix(".damaged"))
                logger.warning("%s is damaged. Its samples will be made again.", path)
            return None

    def tidy_and_list() -> list[Path]:
        for path in folder.glob(f".*{PARTIAL}"):
            with contextlib.suppress(FileNotFoundError):
                if path.is_file() and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()
        return shard_paths(folder)

    paths = on_first_rank(comm, tidy_and_list)[comm.rank :: comm.size]
    own = together(comm, lambda: [shard for path in paths if (shard := verify(path))])
    return join_shards(folder, header, [shard for part in comm.allgather(own) for shard in part])


def require_same_samples(data: Dataset, sampler: Sampler) -> None:
    """Solve stored samples again, which finds an edited problem file whatever its settings say."""
    if len(data) == 0:
        return
    supplied = sampler.supplied
    for batch in [data.subset([0])] if supplied is None else data.batches():
        for index, m in zip(batch.indices.tolist(), batch.parameters[:], strict=True):
            if (supplied is not None and index >= len(supplied)) or not _same_parts(
                data.description.parameters, m, sampler.parameter(index)
            ):
                raise DatasetError(
                    f"Sample {index} in {data.path} has another parameter than it would get now: "
                    f"the prior or the parameter file has changed. {_REMEDY}"
                )
    some = data.subset(np.arange(min(len(data), _LOOKED_AT)))
    parameters, outputs = some.parameters[:], some.outputs[:]
    rows = {0}
    if data.header.physics is None:  # An edited cap or threshold shows only in extreme samples.
        rows |= {int(parameters.max(axis=1).argmax()), int(parameters.min(axis=1).argmin())}
    for row in sorted(rows):
        if not _solves_to(sampler.model, parameters[row], outputs, row, data.description.outputs):
            raise DatasetError(
                f"Sample {some.indices[row]} in {data.path} has other outputs than the problem "
                f"gives now: its code, its data or its solver's accuracy has changed. {_REMEDY}"
            )


def _solves_to(model: Model, m: np.ndarray, outputs: np.ndarray, row: int, space: Space) -> bool:
    """Compare each part in its own unit, or each entry if nobody has said what the parts are."""
    value = np.asarray(model.linearize(m.copy()).value)
    if value.shape != outputs[row].shape:
        return False
    sizes, gaps = np.abs(outputs).max(axis=0), np.abs(value - outputs[row])
    if not space.is_anonymous:
        sizes = space.join({name: own.max() for name, own in space.split(sizes).items()})
    if (gaps <= _SAME_SOLUTION * sizes).all():
        return True
    # An output that is zero holds only rounding, which changes with the last digits of m.
    rounding = np.abs(model.linearize(m * (1 + 1e-12)).value - value) > _SAME_SOLUTION * sizes
    return bool(((gaps <= _SAME_SOLUTION * sizes) | rounding).all())


def _same_parts(space: Space, stored: np.ndarray, new: np.ndarray) -> bool:
    return stored.shape == new.shape and all(
        _close(stored[part.entries], new[part.entries], _SAME_SOLUTION) for part in space
    )


def _close(a: np.ndarray, b: np.ndarray, tolerance: float) -> bool:
    return a.shape == b.shape and bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(a))
