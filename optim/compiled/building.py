"""Builds C source with the system's compiler, and loads it."""

import ctypes
import functools
import logging
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

_FLAGS = ("-std=gnu11", "-O3", "-fPIC", "-shared", "-fno-math-errno")
# Best first. Without its own libraries, the code joins the OpenMP threads that torch has loaded.
_FURTHER_FLAGS = (("-march=native", "-fopenmp", "-nostdlib"), ("-march=native",), ())


def build(source: str) -> ctypes.CDLL | None:
    """Return the library, or None after a warning."""
    compiler = _find_compiler()
    if compiler is None:
        _warn_once("no C compiler was found. Install one, or name it in the variable CC.")
        return None
    for flags in _FURTHER_FLAGS:
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                code, library = Path(folder, "pass.c"), Path(folder, "pass.so")
                code.write_text(source)
                command = [*compiler, *_FLAGS, *flags, str(code), "-o", str(library)]
                subprocess.run(command, check=True, capture_output=True, text=True)
                return ctypes.CDLL(str(library))
        except (OSError, subprocess.CalledProcessError) as error:
            logger.debug("%s\n%s", error, getattr(error, "stderr", ""))
    _warn_once(f"{compiler[0]} could not build it. The debug log of {__name__} has the details.")
    return None


def _find_compiler() -> list[str] | None:
    if chosen := os.environ.get("CC"):
        return shlex.split(chosen)
    # A conda environment's compiler is not on the path unless the environment is activated.
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.prefix, "bin"))])
    found = (shutil.which(name, path=path) for name in ("cc", "gcc", "clang"))
    return next(([compiler] for compiler in found if compiler), None)


@functools.cache
def _warn_once(reason: str) -> None:
    logger.warning("The update runs uncompiled, and slower: %s", reason)
