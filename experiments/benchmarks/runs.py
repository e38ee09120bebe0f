"""Datasets and training commands that the benchmarks of training share, kept for a later call."""

import json
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dinokit.data.support.files import write_atomically
from dinokit.experiments.benchmarks.commands import run_dinokit


def dataset(root: Path, problem: str, samples: int, **settings: Any) -> Path:
    """Make a dataset, or find it made."""
    folder = root / _name(problem, settings)
    run_dinokit("generate", problem, "--samples", samples, "--out", folder, *_options(settings))
    return folder


def trained(data: Path, seeds: Sequence[int], **settings: Any) -> dict[str, float]:
    """Return the medians of the whole command's seconds and of its test errors.

    On the CPU these are the seconds that it computed, which other jobs change least.
    """

    def work(folder: Path, seed: int) -> dict[str, Any]:
        shutil.rmtree(folder, ignore_errors=True)  # A resumed run would look quicker.
        done = run_dinokit("train", data, "--out", folder, "--seed", seed, *_options(settings))
        seconds = done.cpu_seconds if settings.get("device") == "cpu" else done.seconds
        return json.loads((folder / "errors.json").read_text()) | {"seconds": seconds}

    folders = {seed: model_folder(data, seed, **settings) for seed in seeds}
    results = [kept(at / "benchmark.json", partial(work, at, seed)) for seed, at in folders.items()]
    keys = "seconds", "output_error", "jacobian_error"
    return {key: statistics.median(result[key] for result in results) for key in keys}


def kept(file: Path, work: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the results of some work, from `file` if it was done before.

    Their `seconds` are those that this process computed, unless the work gives its own.
    """
    if not file.exists():
        start = time.process_time()
        found = work()
        write_atomically(
            file, json.dumps({"seconds": time.process_time() - start} | found).encode()
        )
    return dict(json.loads(file.read_text()))


def model_folder(data: Path, seed: int, **settings: Any) -> Path:
    """Return where `trained` keeps one model."""
    return data.with_name(_name(data.name, settings | {"seed": seed}))


def _name(stem: str, settings: dict[str, Any]) -> str:
    return "-".join([stem, *(f"{key}={value}" for key, value in settings.items())])


def _options(settings: dict[str, Any]) -> list[str]:
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]
