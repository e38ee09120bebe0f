"""Where machine code is kept between runs: in FEniCSx's cache, apart for each processor type."""

import contextlib
import functools
import hashlib
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import dolfinx
from llvmlite import binding


def cache_entry(*identity: object) -> Path:
    """Return the folder for the code that `identity` describes, on this processor and Python.

    Unlike nodes and several environments can thus share a home directory.
    """
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    tools = platform.libc_ver(), sys.prefix, sys.version, dolfinx.__version__
    key = hashlib.sha256(repr((identity, host, tools)).encode()).hexdigest()
    return Path(dolfinx.jit.get_options()["cache_dir"]) / "dinokit" / key


def use_entry[T](entry: Path, load_or_build: Callable[[Path], T]) -> T:
    """Call `load_or_build` with the entry or, if it is missing, with a folder that becomes it.

    FFCx marks a form as being compiled with a file that a killed job leaves behind, after which
    every run times out. Here there are no locks: a process builds in a folder of its own and
    renames it when done.
    """
    if entry.is_dir():
        return load_or_build(entry)
    entry.parent.mkdir(parents=True, exist_ok=True)
    private = Path(tempfile.mkdtemp(prefix="compiling-", dir=entry.parent))
    try:
        built = load_or_build(private)
        with contextlib.suppress(OSError):  # Another process was first.
            private.rename(entry)
    finally:
        shutil.rmtree(private, ignore_errors=True)
    return built


@functools.cache
def sources_digest(*files: Path) -> str:
    """Return a hash of source files, so that no code from another version of them is used."""
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
