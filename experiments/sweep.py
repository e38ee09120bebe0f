"""The runner of all experiments: it keeps each trial's result, and so resumes and shares work."""

import hashlib
import itertools
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from dinokit.data import InputError
from dinokit.data.support.files import write_atomically
from dinokit.data.support.progress import Progress, no_progress
from dinokit.operators.training.processes import Processes

Trial = dict[str, Any]
"""The settings of one run, and later its results too, as JSON values."""
Work = Callable[[Trial, Path], Mapping[str, Any]]
"""Runs a trial. A long one may keep a checkpoint in the file that it is given."""

_SECONDS_BETWEEN_COUNTS = 2.0


def grid(**axes: Iterable[Any]) -> list[Trial]:
    """Return every combination, with the first axis changing slowest."""
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def matching(trials: Iterable[Trial], **wanted: Any) -> list[Trial]:
    """Return the trials that have these values."""
    return [trial for trial in trials if wanted.items() <= trial.items()]


def grouped(trials: Iterable[Trial], *names: str) -> dict[Any, list[Trial]]:
    """Sort trials by their value of one name, or their tuple of several, in the order met."""
    groups: dict[Any, list[Trial]] = {}
    for trial in trials:
        key = tuple(trial[name] for name in names)
        groups.setdefault(key if len(names) > 1 else key[0], []).append(trial)
    return groups


def as_json(value: Any) -> Any:
    """Return plain values, with None for each number that is not finite."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Sweep:
    """Files each trial under a digest of all that decides it: settings, data and dinokit's version.

    Jobs that share the folder share the trials. The processes of one job run each trial together.
    """

    def __init__(
        self, folder: Path, processes: Processes, progress: Progress = no_progress
    ) -> None:
        self.folder, self.processes, self._progress = folder, processes, progress
        self._trials = folder / "trials"
        self.seconds = 0.0
        """The time that all trials asked for so far have taken, whichever job ran them."""

    def run(self, stage: str, work: Work, trials: Sequence[Trial], **common: Any) -> list[Trial]:
        """Return each trial with its results. `common` is whatever else they depend on."""
        common["dinokit"] = version("dinokit")
        records = [as_json(common | trial) for trial in trials]
        files = [self._trials / f"{stage}-{_digest(record)}.json" for record in records]
        done = {file for file in files if file.exists()}
        self._progress(stage, len(done), len(files))
        counted_at = time.monotonic()
        for wait in (False, True):  # First those that no other job has taken.
            for trial, record, file in zip(trials, records, files, strict=True):
                self._attempt(work, trial, record, file, wait=wait)
                if file not in done and file.exists():
                    done.add(file)
                    if time.monotonic() - counted_at > _SECONDS_BETWEEN_COUNTS:
                        done = {file for file in files if file.exists()}  # Other jobs' too.
                        counted_at = time.monotonic()
                    self._progress(stage, len(done), len(files))
        stored = self.processes.on_first(lambda: [_read(file) for file in files])
        self.seconds += sum(entry["seconds"] for entry in stored)
        return [trial | entry["result"] for trial, entry in zip(trials, stored, strict=True)]

    def lock(self, name: str) -> BaseFileLock:
        """Return a lock among the jobs that share the folder. A killed job's lock is free."""
        return FileLock(self.folder / ".locks" / name)

    def _attempt(self, work: Work, trial: Trial, record: Trial, file: Path, *, wait: bool) -> None:
        lock = self.lock(file.stem)

        def claim() -> bool:
            try:
                return not file.exists() and bool(lock.acquire(blocking=wait)) and not file.exists()
            except Timeout:
                return False

        try:
            if not self.processes.on_first(claim):
                return
            checkpoint, start = file.with_suffix(".safetensors"), time.monotonic()
            result = as_json(work(trial, checkpoint))
            if self.processes.rank == 0:
                entry = {"settings": record, "result": result, "device": self.processes.device.type}
                entry["seconds"] = time.monotonic() - start
                write_atomically(file, json.dumps(entry).encode())
                checkpoint.unlink(missing_ok=True)
        finally:
            lock.release()


def _digest(record: Trial) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()[:16]


def _read(file: Path) -> dict[str, Any]:
    try:
        entry = json.loads(file.read_bytes())
        return {"result": dict(entry["result"]), "seconds": float(entry["seconds"])}
    except ValueError, KeyError, TypeError:
        raise InputError(f"{file} is damaged. Delete it, and run the command again.") from None
