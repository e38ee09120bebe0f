"""Many training runs on one dataset, which share its bases and its reduced samples."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dinokit.data import Dataset, InputError, open_dataset
from dinokit.data.store.header import HEADER_NAME
from dinokit.data.support.progress import no_progress
from dinokit.experiments.benchmarks.commands import run_dinokit
from dinokit.experiments.fitting import Batch, Part, Task
from dinokit.experiments.sweep import Sweep
from dinokit.operators import (
    DivergedError,
    Operator,
    TrainingSettings,
    build_operator,
    derivative_informed_loss,
    random_directions,
    reduce_samples,
)
from dinokit.operators.training.checkpoints import Checkpoint
from dinokit.operators.training.loop import Loop, Row
from dinokit.operators.training.processes import Processes
from dinokit.optim.seeding import generator_at


def preset_dataset(sweep: Sweep, folder: Path, samples: int, cells: int | None) -> Dataset:
    """Return the dataset of the preset that the folder is named after. Generate what it lacks."""
    mesh = ("--set", f"cells={cells}") if cells else ()

    def generate() -> None:
        with sweep.lock(folder.name):
            if not (folder / HEADER_NAME).exists() or len(open_dataset(folder)) < samples:
                run_dinokit("generate", folder.name, "--samples", samples, "--out", folder, *mesh)

    sweep.processes.on_first(generate)
    found = open_dataset(folder)
    if cells not in (None, has := found.header.settings.get("cells")):
        raise InputError(f"{folder} has {has} cells, not {cells}. Give another folder.")
    return found


class OperatorTask(Task):
    """An operator's Jacobian loss as a task for `fit`. An error is an output's, relative."""

    def __init__(
        self, data: Dataset, held_out: int, settings: TrainingSettings, device: torch.device
    ) -> None:
        """The first `held_out` samples validate, and as many after them test."""
        fitting = data.subset(slice(2 * held_out, None))
        self.examples, self.checksum = len(fitting), data.checksum
        self._settings = settings.resolved(self.examples, has_jacobians=True)
        self._operator, self._held_out = build_operator(fitting, self._settings), held_out
        self._samples = reduce_samples(self._operator, data, self._settings).to(device)

    def network(self) -> nn.Module:
        return copy.deepcopy(self._operator.reduced)

    def training(self, batches: Iterator[tuple[Tensor, int]]) -> Iterator[Batch]:
        return (self._batch(rows + 2 * self._held_out, seed) for rows, seed in batches)

    def held_out(self, part: Part, size: int, share: slice) -> Iterator[Batch]:
        rows = torch.arange(self._held_out) + self._held_out * (part == "test")
        return (self._batch(some, -1 - int(some[0])) for some in rows.split(size)[share])

    def judge(self, model: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        batch = self._samples.take(inputs)
        loss = derivative_informed_loss(model, batch, labels)
        if torch.is_grad_enabled():
            return loss, loss
        return loss, (model(batch.inputs) - batch.outputs).norm(dim=1) / batch.outputs.norm(dim=1)

    def _batch(self, rows: Tensor, seed: int) -> Batch:
        """Return the samples' places and their random directions."""
        sizes = len(rows), self._settings.directions or 1, self._samples.outputs.shape[1]
        return rows, random_directions(*sizes, generator=generator_at(seed, "directions"))


class OperatorRuns:
    """Every run starts from the same weights. `judging` gives the validation errors."""

    def __init__(
        self,
        fitting: Dataset,
        judging: Dataset | None,
        settings: TrainingSettings,
        processes: Processes,
    ) -> None:
        self.settings = settings.resolved(len(fitting), has_jacobians=True)
        self.untrained, self._processes = build_operator(fitting, settings), processes
        self._samples = reduce_samples(self.untrained, fitting, settings)
        self._validation = reduce_samples(self.untrained, judging, settings) if judging else None

    def train(
        self, checkpoint: Path | None = None, **changes: object
    ) -> tuple[Operator | None, list[Row]]:
        """Return the trained operator, or None if it diverged, and the history."""
        operator = copy.deepcopy(self.untrained).to(self._processes.device)
        settings = self.settings.replace(**changes)
        loop = Loop(operator, self._samples, self._validation, settings, self._processes)

        def state() -> dict[str, Any]:
            return {"weights": dict(operator.reduced.state_dict()), "loop": loop.state()}

        saving = Checkpoint(checkpoint, self._processes, settings.checkpoint_seconds, state)
        if saved := saving.load():
            operator.reduced.load_state_dict(saved["weights"])
            loop.restore(saved["loop"])
        try:
            loop.run(checkpoint=saving, log=lambda row: None, progress=no_progress)
        except DivergedError:
            return None, loop.history
        return operator, loop.history
