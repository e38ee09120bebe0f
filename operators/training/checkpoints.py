"""The file from which a long run resumes."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from dinokit.data.store.model_file import read_tree, write_tree
from dinokit.operators.training.processes import Processes


class Checkpoint:
    """Keeps what `state` returns in `file`, if there is one, every so many `seconds`.

    The first process writes it. `load` and `is_due` are collective.
    """

    def __init__(
        self,
        file: Path | None,
        processes: Processes,
        seconds: float,
        state: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self._file, self._processes, self._seconds, self._state = file, processes, seconds, state
        self._saved_at = time.monotonic()

    def load(self) -> dict[str, Any] | None:
        """Return the saved state, or None if the run is new."""
        if (file := self._file) is None or not self._processes.on_first(file.exists):
            return None
        return read_tree(file, torch.tensor)

    def is_due(self) -> bool:
        return self._processes.anyone(time.monotonic() - self._saved_at >= self._seconds)

    def save(self) -> None:
        if self._file is not None and self._processes.rank == 0:
            write_tree(self._file, self._state())
        self._saved_at = time.monotonic()
