"""Running whole commands as a user would, with their time and memory."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dinokit.data import DinokitError

_CHECKOUT = Path(__file__).parents[2]
# A process inherits its parent's peak memory, so a bare Python starts and measures each command.
_MEASURE = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
if status:
    sys.exit(1)
cpu = usage.ru_utime + usage.ru_stime
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss} {cpu}", end="")
"""


class Finished(NamedTuple):
    """A command that has ended well."""

    seconds: float
    megabytes: float
    """The peak resident memory of its largest process."""
    output: str
    cpu_seconds: float
    """Of all its processes together."""


def run_command(*words: object) -> Finished:
    """Run a command, and raise with the end of its messages if it fails."""
    command = list(map(str, words))
    done = subprocess.run(
        [sys.executable, "-S", "-c", _MEASURE, *command], capture_output=True, text=True
    )
    if done.returncode:
        raise DinokitError(f"{' '.join(command)} failed: {done.stderr[-2000:]}")
    output, _, measured = done.stdout.rpartition("\n")
    seconds, kilobytes, cpu_seconds = map(float, measured.split())
    return Finished(seconds, kilobytes / 1000, output, cpu_seconds)


def run_dinokit(*words: object, ranks: int = 1) -> Finished:
    """Run the `dinokit` command of this environment."""
    launcher = ("mpiexec", "-n", ranks) if ranks > 1 else ()
    return run_command(*launcher, sys.executable, "-m", "dinokit.cli", *words)


def hippylib_python() -> tuple[str, ...] | None:
    """Return the words that start Python in hIPPYlib's environment, or None if there is none."""
    prefix = Path(os.environ.get("DINOKIT_HIPPYLIB_ENV", _CHECKOUT / ".envs" / "hippylib"))
    tools = [*map(shutil.which, ("micromamba", "mamba", "conda")), os.environ.get("CONDA_EXE")]
    tool = next(filter(None, tools), None)
    return (tool, "run", "-p", str(prefix), "python") if tool and prefix.is_dir() else None


@contextlib.contextmanager
def working_folder(out: Path | None) -> Iterator[Path]:
    """Yield `out`, or a folder that is removed afterwards."""
    if out is None:
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)
    else:
        out.mkdir(parents=True, exist_ok=True)
        yield out
