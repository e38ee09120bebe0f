"""Loading a user's function by its name, `path/to/file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dinokit.data.support.errors import InputError
from dinokit.data.support.settings import unknown_name


def load_function(name: str) -> tuple[Callable[..., Any], str]:
    """Run the file, and return the function with a label that has no folder in it."""
    file, colon, function = name.rpartition(":")
    if not colon:
        raise InputError(f"Name the function to call: {name}:FUNCTION.")
    path = Path(file)
    spec = importlib.util.spec_from_file_location(f"dinokit_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"There is no Python file {path}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # As a script can, it may import the files beside it.
    spec.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        defined = vars(module).items()
        known = [key for key, value in defined if getattr(value, "__module__", "") == spec.name]
        raise unknown_name(f"function in {path}", function, known)
    return getattr(module, function), f"{path.name}:{function}"


def names_function(name: str) -> bool:
    """Whether a name is meant as a Python file, and not as something built in."""
    return ":" in name or name.endswith(".py")
