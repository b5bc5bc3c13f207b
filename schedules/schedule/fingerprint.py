"""A digest of all that a schedule holds, which is the same in every process."""

import hashlib
import re
from collections.abc import Iterable

import attrs

from schedules.ir.expr import Axis, Var
from schedules.schedule.schedule import Schedule
from schedules.schedule.stage import Stage

_PLAIN = (str, int, float, type(None))
_SERIAL = re.compile(r"_\d+$")
_IGNORED = frozenset({"serial", "variables", "calls", "definition"})
"""What counts objects, what follows from the rest, and what is settled or taken out before lowering."""


def fingerprint(*roots: object) -> tuple[str, list[Var]] | None:
    """With the free variables, in an order that it fixes. None if they hold a function, or a size with a value.

    It goes through every field of every object, so that a new directive cannot be left out.
    """
    places: dict[int, int] = {}
    objects: list[object] = []

    def rank(member: object) -> tuple[str, int]:
        return str(getattr(member, "name", member)), places.get(id(member), -1)

    def spelled(value: object) -> object:
        if issubclass(type(value), _PLAIN):  # To isinstance, a size that varies passes for an int.
            return value
        if isinstance(value, tuple | list):
            return [spelled(member) for member in value]
        if isinstance(value, dict):
            return [spelled(pair) for pair in value.items()]
        if isinstance(value, set | frozenset):
            return spelled(sorted(value, key=rank))
        if id(value) not in places:
            places[id(value)] = len(objects)
            objects.append(value)
        return (places[id(value)],)

    digest = hashlib.sha256(ascii(spelled(roots)).encode())
    for reached in objects:  # It grows meanwhile.
        if (fields := _fields(reached)) is None or (type(reached) is Var and reached.value is not None):
            return None
        contents = spelled([_field(reached, name) for name in fields])
        digest.update(ascii((type(reached).__name__, contents)).encode())
    free = [reached for reached in objects if isinstance(reached, Var) and not isinstance(reached, Axis)]
    return digest.hexdigest(), free


def _field(value: object, name: str) -> object:
    """Equal layers may each measure a size of their own, as ``size`` and ``size_2``. They are to share their code."""
    found = getattr(value, name)
    return _SERIAL.sub("", found) if type(value) is Var and name == "name" else found


def _fields(value: object) -> Iterable[str] | None:
    if attrs.has(kind := type(value)):
        return [field.name for field in attrs.fields(kind) if field.name not in _IGNORED]
    return vars(value) if isinstance(value, Schedule | Stage) else None
