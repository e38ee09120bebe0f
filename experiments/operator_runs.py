"""Many training runs on one dataset, which share its bases and its reduced samples."""

import copy
from pathlib import Path

import torch

from dinokit.data import Dataset
from dinokit.data.store.model_file import read_tree, write_tree
from dinokit.data.support.progress import no_progress
from dinokit.operators import (
    DivergedError,
    Operator,
    TrainingSettings,
    build_operator,
    reduce_samples,
)
from dinokit.operators.training.loop import Loop, Row
from dinokit.operators.training.processes import Processes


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
        if checkpoint is not None and checkpoint.exists():
            saved = read_tree(checkpoint, torch.tensor)
            operator.reduced.load_state_dict(saved["weights"])
            loop.restore(saved["loop"])

        def save() -> None:
            if checkpoint is not None and self._processes.rank == 0:
                weights = dict(operator.reduced.state_dict())
                write_tree(checkpoint, {"weights": weights, "loop": loop.state()})

        try:
            loop.run(save=save, log=lambda row: None, progress=no_progress)
        except DivergedError:
            return None, loop.history
        return operator, loop.history
