"""The spelling of dispatch keys."""

import re
from collections.abc import Iterable

from genericfunc.errors import ArgumentError, InvalidValueError

ALIASES = {"llvm": "cpu", "c": "cpu"}
NAME = re.compile(r"\w[\w.+-]*")


def canonical(name: str) -> str:
    """Return the one spelling of a key or a kind."""
    return ALIASES.get(name, name)


def checked_keys(keys: str | Iterable[str]) -> tuple[str, ...]:
    """Return one key or several as a tuple in canonical spelling, without repeats."""
    listed = list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]
    if not listed:
        raise InvalidValueError("At least one key is needed, such as 'cpu' or 'gpu'.")
    for key in listed:
        if not isinstance(key, str):
            hint = ' A decorator needs its key: @f.register("cuda").' if callable(key) else ""
            raise ArgumentError(f"A key is a string such as 'cpu' or 'gpu', not {key!r}.{hint}")
        if not NAME.fullmatch(key):
            raise InvalidValueError(
                f"{key!r} is not a key. A key is one word, such as 'cuda'; pass several as a list, "
                "and test a target's options with when=."
            )
    return tuple(dict.fromkeys(map(canonical, listed)))
