"""Finding a problem by its name, and building it with checked settings."""

import contextlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import pydantic
from pydantic_core import to_jsonable_python

from dinokit.data import InputError
from dinokit.data.support.functions import load_function, names_function
from dinokit.data.support.settings import Settings, require_known, unknown_name
from dinokit.pde.adapters.isolation import IsolatedModel
from dinokit.pde.fem.solver_settings import SolverSettings
from dinokit.pde.generation.ranks import prepare_mpi, world
from dinokit.pde.presets import PRESETS


def load_problem(name: str, /, **settings: Any) -> Any:
    """Build a preset, or the model that `path/to/file.py:function` returns.

    A URL stands for the `UMBridgeModel` there, with the settings `prior`, `name` and `config`.
    `settings` are the function's keyword arguments and the fields of `SolverSettings`. A
    `hippylib.Model` comes back wrapped as a model. The result's `origin` has all resolved settings.

    With `ranks_per_sample`, a function that takes `comm` gets a group of so many MPI ranks. All
    ranks of the job then load the problem, and pass it to `generate` or `check_model`.

        >>> load_problem("line", cells=4).parameters
        Space([<Part m: a field of 25 values>])
    """
    return build_problem(name, settings)


def build_problem(
    name: str,
    settings: Mapping[str, Any],
    *,
    reserved: Collection[str] = (),
    like: Mapping[str, Any] | None = None,
) -> Any:
    """Do the work of `load_problem`, for a caller that has the settings `reserved` of its own.

    If `like` is the record of a dataset of this problem, its settings replace the defaults.
    """
    prepare_mpi()
    if importlib.util.find_spec("dolfin") is not None and world().size > 1:
        build = partial(build_problem, name, dict(settings), reserved=set(reserved), like=like)
        return IsolatedModel(build)
    function, label = _find(name)
    kind = _settings_of(function)
    if like is not None and like.get("problem") == label:
        usual = {key: _recorded(field.default) for key, field in kind.model_fields.items()}
        changed = {key: like[key] for key in usual.keys() & like.keys() if like[key] != usual[key]}
        # A model file may come from anywhere, so it never names code to run.
        settings = {k: v for k, v in changed.items() if ".py" not in str(v)} | dict(settings)
    if clash := sorted(set(kind.model_fields) & {*reserved, "problem"}):
        raise InputError(f"{label} has an argument {clash[0]!r}, as dinokit has. Rename it.")
    known = {*kind.model_fields, *SolverSettings.model_fields, *_Ranks.model_fields}
    require_known(settings, {*known, *reserved})
    own, rest = kind.split({key: _plain(value) for key, value in settings.items()})
    ranks, solver = _Ranks.split(rest)
    arguments = dict(kind(**own))
    takes_comm = "comm" in inspect.signature(function).parameters
    if (size := _Ranks(**ranks).ranks_per_sample) == 1:
        alone = {"comm": _own_rank()} if takes_comm else {}
        model = _with_solver(_as_model(function(**arguments, **alone), label), solver, label)
    elif takes_comm:
        from dinokit.pde.groups.problem import GroupProblem

        SolverSettings(**solver)
        model = GroupProblem(partial(_call, name, arguments), solver, size)
    else:
        raise InputError(
            f"`ranks_per_sample` needs {label} to take an argument `comm`, and to make its mesh on "
            "that communicator."
        )
    with contextlib.suppress(AttributeError):
        object.__setattr__(model, "origin", {"problem": label, **_recorded(arguments)})
        object.__setattr__(model, "with_settings", partial(_rebuilt, name, own | rest))
    return model


class _Ranks(Settings):
    ranks_per_sample: int = pydantic.Field(default=1, ge=1)


def _own_rank() -> Any:
    from mpi4py import MPI

    return MPI.COMM_SELF


def _call(name: str, arguments: Mapping[str, Any], comm: Any) -> Any:
    return _find(name)[0](**arguments, comm=comm)


def _with_solver(model: Any, solver: Mapping[str, Any], label: str) -> Any:
    if isinstance(getattr(model, "solver", None), SolverSettings):
        model.solver = model.solver.replace(**solver)
    elif solver:
        raise InputError(f"{label} brings its own solver, so {next(iter(solver))!r} cannot be set.")
    return model


def _rebuilt(name: str, settings: Mapping[str, Any], changes: Mapping[str, Any]) -> Any:
    return build_problem(name, {**settings, **changes})


def _find(name: str) -> tuple[Callable[..., Any], str]:
    """Return the function, and a label for it that does not depend on the working folder."""
    if name in PRESETS:
        return getattr(importlib.import_module(f"dinokit.pde.presets.{PRESETS[name]}"), name), name
    if name.startswith(("http://", "https://")):
        from dinokit.pde.adapters.umbridge_model import at_address

        return at_address(name), "umbridge"
    if not names_function(name):
        error = unknown_name("preset", name, PRESETS)
        raise InputError(f"{error} Give a problem of your own as FILE.py:FUNCTION.")
    return load_function(name)


def _settings_of(function: Callable[..., Any]) -> type[Settings]:
    """Turn a function's arguments into settings, typed by their annotations where they have any."""
    fields: dict[str, Any] = {}
    for name, argument in inspect.signature(function, eval_str=True).parameters.items():
        if name != "comm" and argument.kind not in (argument.VAR_KEYWORD, argument.VAR_POSITIONAL):
            default = ... if argument.default is argument.empty else argument.default
            guess: Any = type(default) if type(default) in (bool, float, str) else Any
            guess = int | float if type(default) is int else guess
            typed = argument.annotation is not argument.empty
            fields[name] = (argument.annotation if typed else guess, default)
    return pydantic.create_model("ProblemSettings", __base__=Settings, **fields)


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _recorded(value: Any) -> Any:
    return to_jsonable_python(value, fallback=_describe_value)


def _describe_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__


def _as_model(built: Any, label: str) -> Any:
    if "hippylib" in sys.modules and hasattr(built, "solveFwdIncremental"):
        from dinokit.pde.adapters.hippylib_model import HippylibModel

        return HippylibModel(built)
    if not (hasattr(built, "linearize") and hasattr(built, "prior")):
        raise InputError(
            f"{label} returned {type(built).__name__}. It must return a Problem, a hippylib.Model "
            "or another object with `linearize(m)` and `prior`."
        )
    return built
