"""Writing files so that a reader, or a job that is killed, never sees half of one."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from dinokit.data.support.errors import DinokitError, InputError

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes | memoryview, *, overwrite: bool = True) -> None:
    """Write a whole file through `publishing`."""
    with publishing(path, overwrite=overwrite) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def publishing(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary name to write to. If all goes well, flush that file and rename it.

    Without `overwrite`, the first of several writers wins and the others change nothing.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if not overwrite:
            # A link never replaces a file. A file system without links gets the rename below.
            with contextlib.suppress(OSError):
                path.hardlink_to(partial)
        if overwrite or not path.exists():
            partial.replace(path)
    except OSError as error:
        raise DinokitError(
            f"Cannot write {path}: {error.strerror or error}. Files that were finished are "
            "intact: put that right and run the same command again."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def require_own_folder(folder: Path, marker: str, kind: str) -> None:
    """Refuse an output folder unless it is new, is empty or holds the file `marker`.

    Hidden files do not count: they are left by a file manager or by a run that was killed.
    """
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a new or empty folder for the {kind}.")
    if folder.is_dir() and not (folder / marker).exists():
        others = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
        if others and others != [Path(marker).parts[0]] and marker not in others:
            raise InputError(
                f"{folder} holds something other than a dinokit {kind} ({others[0]}). "
                "Give a new or empty folder."
            )
