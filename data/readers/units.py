"""The units that a table's header names. A model's own units are never known."""

import functools
import re
from typing import Any

TIME = r"(?:ms|s|secs?|seconds?|mins?|minutes?|h|hrs?|hours?|d|days?|weeks?|yrs?|years?)"
_OTHERS = r"[nuµmck]?m|ft|(?:kilo|centi|milli)?met(?:re|er)s?|[hkMG]?Pa|m?bar|psi|m?V|k?N|mg|kg"
COMMON = rf"(?:{TIME}|{_OTHERS}|K|°C|degC|%|pct|percent)"
"""Those that are known as units without brackets, as in `x_mm`."""
_SHOUTED = re.compile(r"[MCK]?M|[MCKmck]?m|F[Tt]|S|H|M(IN|in)|D(AYS?|ays?)")  # Not megamolar.


def factor(unit: str, target: str = "") -> float | None:
    """Return what a difference in `unit` is multiplied by to be in `target`, or else in SI units.

    It is None for units that are unknown or measure different things.
    """
    if all(_SHOUTED.fullmatch(own) for own in (unit, target) if own):
        unit, target = unit.lower(), target.lower()
    if unit == target or (not target and unit in ("m", "s")):
        return 1.0
    try:
        step = _step(unit)
        return float((step / _step(target)).m_as("") if target else step.to_base_units().m)
    except ImportError:
        raise
    except Exception:  # Pint has many types for text that it cannot parse.
        return None


def _step(unit: str) -> Any:
    if len(unit) > 40 or re.search(r"\d{3}|(\^|\*\*)[^a-zA-Z]*(\^|\*\*)", unit):
        raise ValueError(unit)  # Pint would work out any power.
    spelt = re.sub(r"(?<=[a-zA-Z])(-?\d)\b", r"^\1", unit.replace("pct", "%"))  # As in m3 s-1.
    return _registry().Quantity(1.0, spelt) - _registry().Quantity(0.0, spelt)


@functools.cache
def _registry() -> Any:
    import pint

    (registry := pint.UnitRegistry()).define("ppb = 1e-9")
    return registry
