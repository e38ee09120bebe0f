"""Lets the ranks of `mpiexec` or `srun` find each other through their output folder.

These launchers name no address at which to meet, but their ranks share a file system.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from dinokit.data.support.files import write_atomically

_PATIENCE, _PAUSE = 60.0, 0.05


@contextlib.contextmanager
def meeting(folder: Path, rank: int, size: int) -> Iterator[Path | None]:
    """Yield the name of a new file that all ranks agree on, or None if they do not all come.

    Each rank leaves a random word, and the first answers with them all. So nothing that a killed
    job has left behind is taken for this job's.
    """
    room, word, is_new = folder / ".ranks", uuid.uuid4().hex, not folder.exists()
    own = room / ("answer" if rank == 0 else f"rank-{rank}")
    store = None
    try:
        if first := _gather(room, word, size) if rank == 0 else _report(room, own, word):
            store = room / f"store-{first}"
        yield store
    finally:
        with contextlib.suppress(OSError):
            for file in filter(None, (own, store)):
                file.unlink(missing_ok=True)
            room.rmdir()  # This succeeds for the last to leave.
            if is_new:
                folder.rmdir()


def _polling() -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        yield
        time.sleep(_PAUSE)


def _gather(room: Path, word: str, size: int) -> str | None:
    files = [room / f"rank-{rank}" for rank in range(1, size)]
    room.mkdir(parents=True, exist_ok=True)
    for file in files:
        file.unlink(missing_ok=True)  # A living rank writes its word again.
    for _ in _polling():
        if set(files) <= set(room.iterdir()):
            write_atomically(
                room / "answer", b" ".join([word.encode(), *map(Path.read_bytes, files)])
            )
            return word
    return None


def _report(room: Path, own: Path, word: str) -> str | None:
    for _ in _polling():
        room.mkdir(parents=True, exist_ok=True)
        # Listing the folder makes a network file system look again.
        present = set(room.iterdir())
        if own not in present:
            write_atomically(own, word.encode())
        with contextlib.suppress(FileNotFoundError):
            if word in (words := (room / "answer").read_text(errors="replace").split()):
                return words[0]
    return None
