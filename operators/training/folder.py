"""The output folder of a training run."""

import contextlib
import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from dinokit.data import InputError
from dinokit.data.store.model_file import CHECKPOINT_NAME, MODEL_NAME
from dinokit.data.support.files import require_own_folder, write_atomically
from dinokit.data.support.settings import describe_changes

RECORD_NAME = "training.json"


class RunFolder:
    """Holds the run's settings, its history, and its checkpoint or, at the end, its model."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.checkpoint = path / MODEL_NAME, path / CHECKPOINT_NAME
        self._history, self._record = path / "history.csv", path / RECORD_NAME
        self._board: Any = None

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep other jobs out of the folder, until the block or the process ends."""
        require_own_folder(self.path, RECORD_NAME, "training run")
        is_new, lock = not self.path.exists(), filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"{self.path} is in use by another `dinokit train`. Wait for that to end, or give "
                "another --out."
            ) from None
        try:
            yield
        finally:
            Path(lock.lock_file).unlink(missing_ok=True)
            lock.release()
            if is_new and not any(self.path.iterdir()):
                self.path.rmdir()

    def require_same_run(self, record: Mapping[str, Any]) -> None:
        """Refuse a folder that holds another run."""
        if not (self.model.exists() or self.checkpoint.exists()):
            return
        try:
            changes = describe_changes(json.loads(self._record.read_bytes()), record)
        except ValueError:
            raise InputError(f"{self._record} is damaged. Give another --out.") from None
        if changes:
            raise InputError(
                f"{self.path} holds a run with other settings or samples: {changes}. Repeat the "
                "earlier command, or give another --out."
            )

    def claim(self, record: Mapping[str, Any]) -> None:
        """Create the folder and note which run it belongs to."""
        write_atomically(self._record, json.dumps(record, indent=2).encode())

    def write_history(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Write one line for each finished epoch."""
        if history:
            writer = csv.DictWriter(text := io.StringIO(), list(history[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(history)
            write_atomically(self._history, text.getvalue().encode())

    def open_board(self, epochs_done: int) -> None:
        """Start a TensorBoard log, which hides what an earlier job logged after its checkpoint."""
        from torch.utils.tensorboard import SummaryWriter

        self._board = SummaryWriter(str(self.path / "tensorboard"), purge_step=epochs_done + 1)

    def log(self, row: Mapping[str, Any]) -> None:
        """Pass an epoch to TensorBoard, if its log is open."""
        for name, value in row.items():
            if self._board is not None and value is not None and name != "epoch":
                self._board.add_scalar(name, value, row["epoch"])

    def close(self) -> None:
        """Close the TensorBoard log."""
        if self._board is not None:
            self._board.close()
