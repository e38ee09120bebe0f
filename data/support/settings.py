"""Checking of settings given by name, as with `--set` and `--config`."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self

import pydantic

from dinokit.data.support.errors import InputError


def unknown_name(kind: str, name: str, known: Collection[str]) -> InputError:
    """Return the error for a misspelt name, with the nearest known one and the whole list."""
    nearest = difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.0)
    if not nearest:
        return InputError(f"Unknown {kind} {name!r}: there are none to choose from.")
    choices = ", ".join(sorted(known))
    return InputError(f"Unknown {kind} {name!r}. The nearest is {nearest[0]!r}. All: {choices}.")


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    """Raise for the first of `names` that is not a known setting."""
    for name in names:
        if name not in known:
            raise unknown_name("setting", name, known)


def describe_changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> str:
    """Name each setting that differs, or return an empty string."""
    return "; ".join(
        f"{key} is {stored.get(key)!r} there and {wanted.get(key)!r} here"
        for key in sorted({*stored, *wanted})
        if stored.get(key) != wanted.get(key)
    )


class Settings(pydantic.BaseModel):
    """An immutable group of settings that raises `InputError` for a bad name or value."""

    model_config = pydantic.ConfigDict(
        frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True, protected_namespaces=()
    )

    def __init__(self, /, **values: Any) -> None:
        require_known(values, type(self).model_fields)
        try:
            super().__init__(**values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name, reason = first["loc"][0], first["msg"][0].lower() + first["msg"][1:]
            if first["type"] == "less_than_equal":
                reason = f"the limit is {first['ctx']['le']:,}"
            if name not in values:
                raise InputError(f"The setting {name!r} is required. Give it a value.") from None
            raise InputError(f"Bad setting {name} = {values[str(name)]!r}: {reason}.") from None

    def replace(self, **changes: Any) -> Self:
        """Return a checked copy with some values changed."""
        return type(self)(**{**dict(self), **changes})

    @classmethod
    def split(cls, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Separate this group's values from the others."""
        own = {key: value for key, value in values.items() if key in cls.model_fields}
        return own, {key: value for key, value in values.items() if key not in own}
