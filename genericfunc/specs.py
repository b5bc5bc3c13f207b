"""Turns the text of a target into a dict of unchecked values, and back."""

import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from genericfunc.errors import ArgumentError, TargetError

_OPTION = re.compile(r"--?([^\W\d][\w.+-]*)(?:=(.*))?", re.DOTALL)
_MOST_QUOTED = 500
_MOST_BITS = 2048
_LONGEST = 1 << 16
"""The limit on a target's characters. The time that shlex takes grows with the square of a word's length."""


def read_spec(spec: object) -> dict[str, Any]:
    """Return a string, JSON or mapping as a dict. Its "kind" is the first word, which may be a tag."""
    if isinstance(spec, Mapping):
        _check_integers(spec)
        return _without_repeats(spec.items())
    if not isinstance(spec, str):
        raise ArgumentError(f"A target is a string such as 'cuda -arch=sm_90' or a dict, not {spec!r}.")
    text = spec.removeprefix("\ufeff")  # It may come from a file.
    return _read_json(text) if text.lstrip().startswith("{") else _read_words(_short(text))


def write_spec(kind: str, values: Mapping[str, object]) -> str:
    """Return the string that `read_spec` reads as this kind and these values."""
    options = (f"-{name}={shlex.quote(_text(value))}" for name, value in values.items())
    return _short(" ".join([kind, *options]))


def spelling(option: str) -> str:
    """Return the form in which option names are compared: `num-cores` is `num_cores`."""
    return option.replace("-", "_")


def _check_integers(spec: object) -> None:
    """Python refuses to print a long one, even in a message."""
    pending, seen = [spec], set()
    while pending:
        value = pending.pop()
        if isinstance(value, int) and value.bit_length() > _MOST_BITS:
            raise TargetError(f"A target cannot hold an integer of {value.bit_length():,} bits.")
        if isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            pending += [*value, *value.values()] if isinstance(value, Mapping) else value


def _short(text: str) -> str:
    if len(text) > _LONGEST:
        raise TargetError(
            f"The target {text[:40]!r}... has {len(text):,} characters; the most is {_LONGEST:,}."
        )
    return text


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _read_json(text: str) -> dict[str, Any]:
    import json  # Few targets are JSON, and making one must be fast.

    try:
        config: dict[str, Any] = json.loads(text, object_pairs_hook=_without_repeats)
    except TargetError:
        raise
    except (ValueError, RecursionError) as error:
        raise TargetError(f"The target {text[:_MOST_QUOTED]!r} is not valid JSON: {error}.") from None
    return config


def _read_words(text: str) -> dict[str, Any]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise TargetError(f"The target {text!r} cannot be read: {str(error).lower()}.") from None
    if not words or words[0].startswith("-"):
        raise TargetError(f"A target begins with its kind, as in 'cuda -arch=sm_90'; {text!r} has none.")
    pairs: list[tuple[str, object]] = [("kind", words.pop(0))]
    while words:
        word = words.pop(0)
        option = _OPTION.fullmatch(word)
        if option is None:
            raise TargetError(f"In the target {text!r}, {word!r} is not an option. Write -name=value.")
        name, value = option.groups()
        if value is None:
            value = words.pop(0) if words and not _OPTION.fullmatch(words[0]) else True
        pairs.append((name, value))
    return _without_repeats(pairs)


def _without_repeats(pairs: Iterable[tuple[object, object]]) -> dict[str, Any]:
    config = {}
    for name, value in pairs:
        if not isinstance(name, str):
            raise TargetError(f"The name of a target's option is a string, not {name!r}.")
        if spelling(name) in config:
            raise TargetError(f"The option -{name} is given twice.")
        config[spelling(name)] = value
    return config
