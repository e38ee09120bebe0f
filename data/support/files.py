"""Writing files so that nobody sees half of one, and naming the cause when a file fails."""

import contextlib
import errno
import os
import re
import secrets
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from dinokit.data.support.errors import DinokitError, InputError

PARTIAL = ".partial"
_HELD_BACK: ContextVar[dict[Path, Path | None] | None] = ContextVar("held_back", default=None)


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
    with writing(path), contextlib.ExitStack() as cleanup:
        cleanup.callback(_remove_quietly, partial)
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if not overwrite:
            # A link never replaces a file. A file system without links gets the rename below.
            with contextlib.suppress(OSError):
                path.hardlink_to(partial)
        if overwrite and (held := _HELD_BACK.get()) is not None:
            _remove_quietly(held.get(path))
            held[path] = partial
            cleanup.pop_all()
        elif overwrite or not path.exists():
            partial.replace(path)


@contextlib.contextmanager
def all_or_none() -> Iterator[None]:
    """Hold back what `publishing` and `discard` do in this block until all of it has succeeded.

    So a write that fails never leaves some files of this run beside some of an earlier one.
    """
    if _HELD_BACK.get() is not None:
        yield
        return
    held: dict[Path, Path | None] = {}
    try:
        with _HELD_BACK.set(held):
            yield
        for path, partial in held.items():
            with writing(path):
                partial.replace(path) if partial else path.unlink(missing_ok=True)
    finally:
        for partial in held.values():
            _remove_quietly(partial)


def discard(path: Path) -> None:
    """Remove a file of an earlier run, if there is one."""
    if (held := _HELD_BACK.get()) is None:
        path.unlink(missing_ok=True)
    else:
        held.setdefault(path, None)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's refusal to write into an error with a remedy."""
    try:
        yield
    except OSError as error:
        raise DinokitError(
            f"Cannot write {path}: {os.strerror(error.errno) if error.errno else error}. Files "
            "that were finished are intact: put that right and run the same command again."
        ) from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises about a user's file into an `InputError`."""
    try:
        yield
    except DinokitError, ImportError:
        raise
    except Exception as error:  # zipfile, zlib, numpy and h5py have a dozen types for a bad file.
        code = error.errno if isinstance(error, OSError) else None
        if isinstance(error, MemoryError) or code == errno.ENOMEM:
            raise InputError(
                f"Reading {path} takes more memory than this job has ({error}). Check the shapes "
                "of its arrays, or give the job more."
            ) from error
        if code in (errno.EACCES, errno.EPERM, errno.EISDIR) or (code and not path.exists()):
            raise InputError(f"Cannot read {path}: {os.strerror(code or 0).lower()}.") from error
        cause = str(error).rstrip(".") or "its content is not of this format"
        raise InputError(f"Cannot read {path}: {cause}. Is the file complete?") from error


def _remove_quietly(path: Path | None) -> None:
    if path is not None:
        with contextlib.suppress(OSError):
            path.unlink()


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


def system_fault(path: Path, error: Exception) -> str | None:
    """Return a message if the system kept a file from being read, which is no sign of damage."""
    in_text = re.search(r"(?:errno =|os error) (\d+)", str(error))  # From HDF5 and from Rust.
    number = int(in_text[1]) if in_text else getattr(error, "errno", None)
    if not number or number in (errno.EINVAL, errno.EOVERFLOW, errno.EISDIR, errno.ENOENT):
        return None
    return f"Cannot read {path}: {os.strerror(number).lower()}. Put that right and try again."


def require_writable(out: Path) -> None:
    """Fail now if the folder cannot be made or written, and not after a long run."""
    nearest = next(folder for folder in (out, *out.absolute().parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        code = errno.EACCES if nearest.is_dir() else errno.ENOTDIR
        raise OSError(code, os.strerror(code), str(out))
