"""Keeps torch on its own BLAS. Import this before torch.

The torch that pip installs finds its built-in MKL by names that OpenBLAS has too. Once
`dolfinx.fem.petsc` or legacy FEniCS has made OpenBLAS visible to the whole process, a torch that
is loaded afterwards calls that, and crashes in its first batched product.
"""

import ctypes
import importlib.util
import os
import sys
import warnings
from pathlib import Path

_EXPOSING = ("dolfinx.fem.petsc", "dolfin")


def _protect() -> None:
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "openblas_get_config"):
        return
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return
    library = Path(spec.origin).parent / "lib" / "libtorch_cpu.so"
    if library.is_symlink() or not library.exists():  # Conda's torch shares conda's BLAS.
        return
    if "torch" not in sys.modules:
        ctypes.CDLL(library, os.RTLD_NOW | os.RTLD_DEEPBIND)
        return
    first = next((name for name in list(sys.modules) if name in (*_EXPOSING, "torch._C")), None)
    if first in _EXPOSING:
        warnings.warn(
            f"torch was imported after {first}, and may crash in a matrix product. Move `import "
            "torch` or `import dinokit.operators` to the top of your program.",
            stacklevel=1,
        )


_protect()
