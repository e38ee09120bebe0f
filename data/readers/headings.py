"""What the heading of a column says: a name, a unit, and the role that the name stands for."""

import re
from functools import cached_property

from dinokit.data.readers import units

_PLACE = r"(?:coord(?:inate)?s?|pos(?:ition)?|loc(?:ation)?|sensor|node|point|station|well|utm)"
_THING = r"(?:sensor|node|dof|point|station|well|borehole|probe|gauge|site|receiver)"
_TAG = r"(?:id|name|label|number|no|nr|num|code|tag)"
_COUNT = rf"(?: ?(?:{_TAG}|index|idx))?"
NOISE = r"noise|sigma|\N{GREEK SMALL LETTER SIGMA}|std?(?: ?dev)?|sd|standard deviation"
NOISE += r"|uncertainty|err(?:or)?|±"
EXPERIMENT = r"(?:experiment|exp|source|shot|(?:load ?)?case)"
VALUE_NAMES = ["observations", "observation", "observed", "obs", "value", "values", "measurement"]
VALUE_NAMES += ["measured", "reading", "data", "outputs", "output"]
_ROLES = {
    "x": rf"(?:{_PLACE} ?)?x(?: ?{_PLACE})?|(?:utm )?(?:easting|lon|long|longitude)|points 0",
    "y": rf"(?:{_PLACE} ?)?y(?: ?{_PLACE})?|(?:utm )?(?:northing|lat|latitude)|points 1",
    "z": rf"(?:{_PLACE} ?)?z(?: ?{_PLACE})?|points 2",
    "time": r"t|(?:elapsed )?times?|(?:day|hour|minute|second|year)s?",
    "step": r"(?:time ?)?step|time index",
    "experiment": EXPERIMENT + _COUNT,
    "component": rf"(?:component|comp|direction){_COUNT}",
    "part": r"part|quantity|variable|field",
    "unit": r"units?",
    "sensor": rf"{_THING}s?{_COUNT}",
    "name": _TAG,
    "index": rf"(?:sample|row){_COUNT}|index|idx|[in]|unnamed \d+|",
    "remark": r"(?:note|comment|remark|description)s?",
    "value": "|".join(VALUE_NAMES),
    "noise": rf"(?:.* )?(?:{NOISE})(?: .*|[xyz])?",
    "variance": r"(?:noise )?var(?:iance)?s?",
}
_ROLE = re.compile("|".join(f"(?P<{role}>{names})" for role, names in _ROLES.items()))
_UNIT = re.compile(
    r"\s*[(\[](?:in )?(?P<a>[^()\[\]]*)[)\]]$|\s*(?P<b>%)$|(?: in | ?/ ?|[_ ,.]+)"
    rf"(?<![\d=][_ ,.])(?P<c>{units.COMMON}(?:(?:_per_|[_/]){units.COMMON})?)$"
)
LABELS = ("sensor", "name", "index")
"""The roles of columns that name or number the rows, from the most telling to the least."""


class Heading:
    """The `text` above a column, which may end in a unit: `x (mm)`, `x [mm]` or `x_mm`."""

    def __init__(self, text: str) -> None:
        self.text = self.bare = " ".join(text.split())
        self.unit = ""
        if (found := _UNIT.search(self.text)) and not re.search(
            r"=|^[\d.,]+$|^[xyz]$", found["a"] or ""
        ):
            self.bare = self.text[: found.start()]
            self.unit = re.sub("_per_|_", "/", found[found.lastgroup or 0]).strip(" -")

    @cached_property
    def name(self) -> str:
        """The words before the unit, in lower case."""
        return words(self.bare)

    @cached_property
    def role(self) -> str:
        """A key of `_ROLES`, or nothing for a name of the user's own."""
        found = _ROLE.fullmatch(self.name)
        return (found.lastgroup or "") if found else ""


def words(text: str) -> str:
    """Return a name in lower case, with single spaces in place of its punctuation."""
    return " ".join(re.findall(r"[^\W_]+|±", text.lower().replace("+/-", " ± ")))


def split_number(text: str) -> tuple[str, int] | None:
    """Return the two halves of a label such as `W12`, `#12` or `12`."""
    found = re.fullmatch(r"(\D*)(\d{1,15})(?:\.0+)?", text)
    return (found[1].lower(), int(found[2])) if found and found[1] != "-" else None
