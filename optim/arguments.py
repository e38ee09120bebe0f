"""Checks of arguments, with messages that give the value and what is wanted."""

import math
from typing import Any

from torch import Tensor

Group = dict[str, Any]
"""One of an optimizer's `param_groups`."""


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    require(name, value, value in choices, f"one of {list(choices)}")


def check_count(name: str, value: Any, smallest: int = 1) -> None:
    whole = hasattr(value, "__index__") and value >= smallest
    require(name, value, whole, f"a whole number from {smallest} up")


def check_not_negative(name: str, value: Any) -> None:
    require(name, value, 0 <= value < math.inf, "finite and not negative")


def check_hyperparameter(name: str, value: Any) -> None:
    """Check an entry of a parameter group, if it is one of ours."""
    if name in ("lr", "eps", "weight_decay", "inertia"):
        check_not_negative(name, value)
    elif name in ("momentum", "beta2"):
        require(name, value, 0 <= value < 1, "in [0, 1)")
    elif name in ("refresh", "largest_side"):
        check_count(name, value)
    elif name == "betas":
        pair = isinstance(value, tuple | list) and len(value) == 2
        require(name, value, pair and all(0 <= b < 1 for b in value), "two numbers in [0, 1)")


def each_once(group: dict[str, Any]) -> dict[str, Any]:
    """Drop the repeats from a group's parameters, named or not, such as those of tied weights."""
    if not isinstance(group["params"], Tensor | set):
        first: dict[int, Any] = {}
        for entry in group["params"]:
            first.setdefault(id(entry[1] if isinstance(entry, tuple) else entry), entry)
        group["params"] = list(first.values())
    return group


def require(name: str, value: Any, valid: Any, wanted: str) -> None:
    if not valid:
        raise ValueError(f"`{name}` must be {wanted}, but is {value!r}.")
