"""The process in which `read_mesh_file` reads. It answers with the content or with an error."""

import contextlib
import pickle
import resource
import sys
from pathlib import Path

from dinokit.data.readers.meshes import read_here
from dinokit.data.support.errors import DinokitError


def answer(source: Path, target: Path) -> None:
    """Read within a time that no sound file needs. An XDMF file's size says nothing of its data."""
    seconds = 3600 if source.suffix.lower() == ".xdmf" else 20 + source.stat().st_size // 10**5
    with contextlib.suppress(ValueError):  # The job's own limit may be lower.
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    try:
        target.write_bytes(pickle.dumps(read_here(source)))
    except (DinokitError, ImportError) as error:
        target.write_bytes(pickle.dumps(error))


if __name__ == "__main__":
    answer(*map(Path, sys.argv[1:]))
