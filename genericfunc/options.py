"""The types of a target's options, and the checking of their values."""

import math
import numbers
import re
import reprlib
from typing import Any

import attrs

from genericfunc.errors import ArgumentError, TargetError

# These values become compiler arguments, so none may look like a flag of its own or hold a separator.
TOKEN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]*")
FEATURE = re.compile(r"[+-]?[A-Za-z0-9][A-Za-z0-9_.-]*")

_TYPE_NAMES: dict[type, str] = {
    bool: "true or false",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    tuple: "a list",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


@attrs.frozen
class Option:
    """An option of a kind. A `tuple` option is a list whose members have the type `item`."""

    name: str
    type: type
    default: Any = None
    item: Any = str
    least: int | None = None
    pattern: re.Pattern[str] | None = None

    @classmethod
    def declare(cls, name: str, declaration: object) -> "Option":
        """Make an option from its default value or, if it is to have none, from its type."""
        is_type = isinstance(declaration, type)
        declared = declaration if isinstance(declaration, type) else type(declaration)
        declared = tuple if declared is list else declared
        item = type(declaration[0]) if isinstance(declaration, list | tuple) and declaration else str
        if declared not in _TYPE_NAMES or item not in (bool, int, float, str):
            raise ArgumentError(
                f"The attribute {name!r} cannot be declared as {declaration!r}. Give a default that is a "
                "bool, int, float, str or list of those, or give one of these types for no default."
            )
        option = cls(name, declared, item=item)
        return option if is_type else attrs.evolve(option, default=option.convert(declaration))

    def convert(self, value: object) -> Any:
        """Return `value`, which may be text from a target string, as this option's type."""
        if self.type is not tuple:
            return self._convert_one(value, self.type)
        if isinstance(value, str):
            value = [item.strip() for item in value.split(",")] if value else []
        if not isinstance(value, list | tuple):
            raise self._refuse(value, "a list")
        if any(isinstance(item, str) and (not item or "," in item or item != item.strip()) for item in value):
            raise self._refuse(value, "a list with no empty member, and no comma or outer space in one")
        return tuple(self._convert_one(item, self.item) for item in value)

    def _convert_one(self, value: object, wanted: Any) -> Any:
        converted = _as_type(value, wanted)
        if converted is None:
            raise self._refuse(value, _TYPE_NAMES[wanted])
        if self.least is not None and converted < self.least:
            raise self._refuse(value, f"an integer of at least {self.least}")
        if self.pattern is not None and not self.pattern.fullmatch(converted):
            raise self._refuse(value, "a plain name of letters, digits and the signs _ . + -")
        return converted

    def _refuse(self, value: object, wanted: str) -> TargetError:
        given = "but it was given no value" if value is True else f"not {_BRIEF.repr(value)}"
        return TargetError(f"The option -{self.name} takes {wanted}, {given}.")


def _as_type(value: Any, wanted: type) -> Any:
    if wanted is bool:
        return _BOOLEANS.get(str(value).lower())
    if wanted is str:
        return str(value) if isinstance(value, str) else None
    numeric = numbers.Integral if wanted is int else numbers.Real
    if isinstance(value, bool) or not isinstance(value, str | numeric):
        return None
    try:
        number = wanted(value)
        return number if math.isfinite(number) else None
    except (ValueError, OverflowError):
        return None
