"""What every experiment takes and gives."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from matplotlib.figure import Figure
from pydantic import BeforeValidator, Field

from dinokit.data.support.settings import Settings

T = TypeVar("T")


def _listed(value: Any) -> Any:
    """Let `--set optimizers=adam,dan` and `--set rates=0.1` stand for lists."""
    if isinstance(value, str):
        value = [word.strip() for word in value.strip("[]").split(",") if word.strip()]
    return value if isinstance(value, list | tuple) else [value]


Several = Annotated[tuple[T, ...], BeforeValidator(_listed)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Rates = Annotated[Several[Positive], Field(min_length=1)]


class StudySettings(Settings):
    """The settings of one experiment."""

    QUICK: ClassVar[dict[str, Any]] = {}
    """What `--quick` changes."""

    quick: bool = False

    @property
    def is_light(self) -> bool:
        """Whether a trial needs so little memory that every core can run its own."""
        return True


@dataclass(frozen=True)
class Report:
    """An experiment's outcome."""

    tables: dict[str, list[dict[str, Any]]]
    """The summary, by title."""
    figures: dict[str, Figure]
    details: dict[str, list[dict[str, Any]]]
    """Longer tables, which go into the file but not onto the screen."""


def half_decades(lowest: float, highest: float) -> tuple[float, ...]:
    """Return the numbers 1 and 3 times a power of ten that lie between the two."""
    rates = (float(f"{digit}e{power}") for power in range(-8, 8) for digit in (1, 3))
    return tuple(rate for rate in rates if lowest <= rate <= highest)
