"""Runs an experiment by its name, and writes its numbers and figures.

A module of `studies` has a class `Options`, and `run(sweep, options, data)` for its `Report`.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import platform
import shutil
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from dinokit.data import DinokitError, InputError
from dinokit.data.support.figures import write_figure
from dinokit.data.support.files import require_own_folder, write_atomically
from dinokit.data.support.progress import Progress, no_progress
from dinokit.data.support.settings import unknown_name
from dinokit.experiments import NAMES
from dinokit.experiments.study import Report, StudySettings
from dinokit.experiments.sweep import Sweep, as_json
from dinokit.operators.training.processes import Processes, joining

_MARKER = "experiment.txt"
_MOST_WORKERS = 8


def run_experiment(
    name: str,
    out: str | os.PathLike[str],
    *,
    data: Path | None = None,
    device: str | None = None,
    workers: int | None = None,
    progress: Progress = no_progress,
    **settings: Any,
) -> Report:
    """Run or resume an experiment, and leave `results.json` and its figures in the folder `out`.

    `workers` processes share the trials: by default one for each core, if the trials are light and
    run on a CPU. Under `torchrun` this is collective, and all processes train each model together.
    """
    study, folder = _study(name), Path(out)
    options = study.Options(**(study.Options.QUICK if settings.get("quick") else {}) | settings)
    if data is not None and not data.exists():
        raise InputError(f"{data} does not exist. Give --data the path of the experiment's data.")
    with joining(device, folder) as processes:
        count = _worker_count(workers, options, processes)
        sweep = Sweep(folder, processes, progress)
        with (
            _claimed(folder, name, processes),
            _helpers(count - 1, name, folder, options, data, processes),
        ):
            report = study.run(sweep, options, data)
        processes.on_first(lambda: _write(report, name, options, sweep))
    return report


def _study(name: str) -> ModuleType:
    if name not in NAMES:
        raise unknown_name("experiment", name, NAMES)
    return importlib.import_module(f"dinokit.experiments.studies.{name.replace('-', '_')}")


@contextlib.contextmanager
def _claimed(folder: Path, name: str, processes: Processes) -> Iterator[None]:
    """Mark the folder as this experiment's. Bad input leaves nothing in one that was new."""
    marker = folder / _MARKER

    def claim() -> bool:
        require_own_folder(folder, _MARKER, "experiment")
        if marker.exists() and marker.read_bytes().strip() != name.encode():
            raise InputError(f"{folder} holds another experiment than {name}. Give another --out.")
        is_new = not folder.exists()
        write_atomically(marker, f"{name}\n".encode())
        return is_new

    is_new = processes.on_first(claim)
    try:
        yield
    except InputError:
        if is_new and processes.rank == 0 and set(folder.glob("[!.]*")) == {marker}:
            shutil.rmtree(folder)
        raise


def _worker_count(workers: int | None, options: StudySettings, processes: Processes) -> int:
    if workers is None:
        shares = processes.size == 1 and processes.device.type == "cpu" and options.is_light
        return min(torch.get_num_threads(), _MOST_WORKERS) if shares and not options.quick else 1
    if workers < 1 or (workers > 1 and processes.size > 1):
        raise InputError(f"--workers is {workers}. Give at least 1, and just 1 under torchrun.")
    return workers


@contextlib.contextmanager
def _helpers(count: int, *arguments: Any) -> Iterator[None]:
    """Have further processes take trials from the same folder, with an equal share of threads."""
    threads = torch.get_num_threads()
    share = max(1, threads // (count + 1))
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=_help, args=(share, *arguments)) for _ in range(count)]
    torch.set_num_threads(share)
    try:
        for process in processes:
            process.start()
        yield
    finally:
        torch.set_num_threads(threads)
        for process in processes:
            if process.pid is not None:
                process.kill()  # Every file is written whole or not at all.
                process.join()


def _help(
    threads: int,
    name: str,
    folder: Path,
    options: StudySettings,
    data: Path | None,
    processes: Processes,
) -> None:
    def end_with_parent() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(threads)
    # The first process meets the same error, and reports it.
    with contextlib.suppress(DinokitError, OSError, ImportError), joining(str(processes.device)):
        _study(name).run(Sweep(folder, processes), options, data)


def _write(report: Report, name: str, options: StudySettings, sweep: Sweep) -> None:
    device = sweep.processes.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    results = {
        "experiment": name,
        "settings": options.model_dump(),
        "hardware": hardware,
        "processes_per_trial": sweep.processes.size,
        "torch": torch.__version__,
        "seconds_of_all_trials": round(sweep.seconds),
        "tables": report.tables | report.details,
    }
    for title, figure in report.figures.items():
        write_figure(figure, sweep.folder / f"{title}.png")
    write_atomically(sweep.folder / "results.json", json.dumps(as_json(results), indent=1).encode())
