"""Taking up a dataset that an earlier job began, if it is the same dataset."""

import contextlib
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from dinokit.data import Dataset, DatasetError, Description
from dinokit.data.store.dataset import join_shards
from dinokit.data.store.hdf5 import DamagedFileError
from dinokit.data.store.header import Header
from dinokit.data.store.shards import Shard, open_shard, shard_paths
from dinokit.data.support.files import PARTIAL
from dinokit.data.support.settings import describe_changes
from dinokit.pde.generation.ranks import on_first_rank, together
from dinokit.pde.generation.sampling import Sampler

logger = logging.getLogger(__name__)

_REMEDY = "Repeat the earlier command, or give another --out."
_SAME_SOLUTION = 1e-6  # Other processors and other solvers agree more closely than this.
_ABANDONED_SECONDS = 3600  # Another job may still be writing a younger file.


def require_same_setup(
    folder: Path, header: Header, settings: Mapping[str, Any], description: Description
) -> None:
    """Refuse a dataset with other settings, nodes, sensors or prior, and name the difference."""
    if "imported_from" in header.settings:
        raise DatasetError(f"{folder} holds imported samples. Give another --out.")
    if changes := describe_changes(header.settings, settings):
        raise DatasetError(f"{folder} holds a dataset with other settings: {changes}. {_REMEDY}")
    for name in Description.__dataclass_fields__:
        if not _close(getattr(header.description, name), getattr(description, name), 1e-10):
            raise DatasetError(f"{folder} holds a dataset with another {name}. {_REMEDY}")


def intact_samples(folder: Path, header: Header, wanted: range, comm: Any) -> Dataset:
    """Verify the shards that hold `wanted` samples, and set damaged ones aside. Collective."""

    def verify(path: Path) -> Shard | None:
        try:
            shard = open_shard(path, header.fingerprint)
            if ((shard.indices >= wanted.start) & (shard.indices < wanted.stop)).any():
                shard.verify()
        except DamagedFileError:
            with contextlib.suppress(FileNotFoundError):  # Another job was first.
                path.replace(path.with_suffix(".damaged"))
                logger.warning("%s is damaged. Its samples will be made again.", path)
            return None
        return shard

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
    """Solve a stored sample again, which finds an edited problem file whatever its settings say."""
    if len(data) == 0:
        return
    supplied = sampler.supplied
    for batch in [data.subset([0])] if supplied is None else data.batches():
        for index, m in zip(batch.indices.tolist(), batch.parameters[:], strict=True):
            if (supplied is not None and index >= len(supplied)) or not _close(
                m, sampler.parameter(index), _SAME_SOLUTION
            ):
                raise DatasetError(
                    f"Sample {index} in {data.path} has another parameter than it would get now: "
                    f"the prior or the parameter file has changed. {_REMEDY}"
                )
    value = np.asarray(sampler.model.linearize(data.parameters[0]).value)
    if not _close(data.outputs[0], value, _SAME_SOLUTION):
        raise DatasetError(
            f"Sample {data.indices[0]} in {data.path} has other outputs than the problem gives "
            f"now: its code, its data or its solver's accuracy has changed. {_REMEDY}"
        )


def _close(a: Any, b: Any, tolerance: float) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return a is b
    norm = sparse.linalg.norm if sparse.issparse(a) else np.linalg.norm
    return bool(norm(a - b) <= tolerance * norm(a))
