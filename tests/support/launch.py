"""Running programs as a user would."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
DINOKIT = (sys.executable, "-m", "dinokit.cli")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
TORCHRUN += ("--local-addr=127.0.0.1",)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.err
        return self

    def refused(self, *phrases):
        """Assert one clear message, and a status that says so."""
        assert self.status != 0
        assert "Traceback" not in self.err, self.err
        assert self.err.count("Error: ") == 1, self.err
        for phrase in phrases:
            assert phrase in self.err, self.err


def start(*words, ranks=1, env=None, **options):
    """Start a program in a process group of its own. A None in `env` removes that variable."""
    launcher = ["mpiexec", "-n", str(ranks)] if ranks > 1 else []
    variables = {**os.environ, "PYTHONPATH": str(SUPPORT), **(env or {})}
    return subprocess.Popen(
        [*launcher, *map(str, words)],
        env={key: str(value) for key, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    return Outcome(process.returncode, out, err)


def run(*words, **options):
    return finish(start(*words, **options))


def dinokit(*words, **options):
    return run(*DINOKIT, *words, **options)


def python(code, *words, **options):
    return run(sys.executable, "-c", code, *words, **options)


def wait_until(condition, process, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)
