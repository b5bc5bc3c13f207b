"""Choices that a schedule leaves open, for a tuner to settle."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TypeVar

import attrs

from schedules.errors import ScheduleError

Choice = TypeVar("Choice")


@attrs.define
class Settings:
    """What a tuner asks for, and the knobs that were declared meanwhile."""

    wanted: Mapping[str, object]
    shares_names: bool = False
    """Whether a name that is declared again is the same knob."""
    choices: dict[str, tuple[Hashable, ...]] = attrs.field(factory=dict)
    chosen: dict[str, Hashable] = attrs.field(factory=dict)


_settings: ContextVar[Settings | None] = ContextVar("schedules.knobs", default=None)


def knob(name: str, choices: Iterable[Choice]) -> Choice:
    """One of `choices`: the tuned one, else the first. Each is a number, a string, a bool, or a tuple of those.

    Every choice must give the same result. List the likelier ones first: they are tried first.
    """
    if not isinstance(name, str) or not isinstance(choices, Iterable):
        raise ScheduleError(f"A knob takes a name and a list of choices, not {name!r} and {choices!r}.")
    listed = tuple(dict.fromkeys(_checked(choice, name) for choice in choices))
    if not listed:
        raise ScheduleError(f"The knob {name!r} has no choices.")
    if (settings := _settings.get()) is None:
        return listed[0]
    key = name
    while key in settings.choices and not settings.shares_names:  # Several stages may declare one name.
        key += "'"
    wanted = settings.wanted.get(key)
    wanted = tuple(wanted) if isinstance(wanted, list) else wanted  # JSON has no tuples.
    chosen = next((choice for choice in listed if choice == wanted), listed[0])
    settings.choices[key], settings.chosen[key] = listed, chosen
    return chosen


@contextlib.contextmanager
def setting(wanted: Mapping[str, object], *, shares_names: bool = False) -> Iterator[Settings]:
    """Inside, each knob takes its value in `wanted`, if that is among its choices."""
    token = _settings.set(settings := Settings(wanted, shares_names))
    try:
        yield settings
    finally:
        _settings.reset(token)


def _checked(choice: Choice, name: str) -> Choice:
    parts = choice if isinstance(choice, tuple) else (choice,)
    if not all(isinstance(part, int | float | str) for part in parts):
        raise ScheduleError(
            f"A choice of the knob {name!r} is a number, a string or a tuple of them, not {choice!r}."
        )
    return choice
