"""Keeps what tuning found, as lines of JSON, and finds the record that serves a call."""

import errno
import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import attrs

from genericfunc import InvalidValueError, plugins, scope
from targets import settings

VERSION = 1
NEARBY = 2
"""A record serves sizes that are each within this factor of its own."""

Shapes = Sequence[Sequence[int]]


class TuningWarning(RuntimeWarning):
    """A tuning record was skipped or could not be kept, or tuning at first dispatch dropped a candidate."""


@attrs.frozen(kw_only=True)
class Record:
    operator: str
    structure: str
    hardware: str
    shapes: Shapes
    """The shapes of the inputs, and then those of the outputs."""
    implementation: str
    knobs: dict[str, object]
    seconds: float
    measured: Sequence[str]
    """The implementations that it was held against, itself among them."""
    origin: str = ""
    """The file, and the line if that is known."""


def _is_list_of(value: object, *kinds: type) -> bool:
    return type(value) is list and all(type(member) in kinds for member in value)


_FIELDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("operator", "structure", "hardware", "implementation"), lambda x: type(x) is str),
    "shapes": lambda x: _is_list_of(x, list) and all(_is_list_of(s, int) and min([0, *s]) == 0 for s in x),
    "knobs": lambda x: (
        type(x) is dict
        and all(_is_list_of(v if type(v) is list else [v], int, float, str, bool) for v in x.values())
    ),
    "seconds": lambda x: type(x) in (int, float) and 0 <= x < 1e9,
    "measured": lambda x: _is_list_of(x, str),
}

_shipped: dict[Path, dict[str, list[Record]]] = {}
_own: dict[Path, dict[str, list[Record]]] = {}


def of(operator: str) -> list[Record]:
    """The operator's records: the shipped ones and then the user's, each group oldest first."""
    return [record for table in (*_shipped.values(), _users()) for record in table.get(operator, ())]


def nearest(records: Iterable[Record], shapes: Shapes) -> Record | None:
    """The record whose shapes are closest to these, if any is near enough. The last wins a tie."""
    best, least = None, math.inf
    for record in records:
        if list(map(len, record.shapes)) == list(map(len, shapes)):
            pairs = [sorted(pair) for pair in zip(chain(*record.shapes), chain(*shapes), strict=True)]
            if all(high <= NEARBY * low for low, high in pairs):
                distance = sum(math.log(high / low) for low, high in pairs if low)
                if distance <= least:
                    best, least = record, distance
    return best


def add_records(path: str | os.PathLike[str]) -> None:
    """Uses the tuning records in a file, such as one that a plugin ships. The user's own win a tie."""
    file = Path(path).absolute()
    try:
        _shipped[file] = _by_operator(_read(file))
    except OSError as error:
        raise InvalidValueError(f"The tuning records {file} cannot be read: {error.strerror}.") from error
    scope.invalidate()
    plugins.on_failure(lambda: _shipped.pop(file, None), ("tuning records", file.name))


def keep(record: Record) -> Record:
    """Adds it to the user's, with effect on the next call."""
    table, file = _users(), settings.tuning_dir() / "records.jsonl"
    fields = attrs.asdict(record, filter=lambda field, _: field.name != "origin")
    line = json.dumps({"version": VERSION, **fields}).encode() + b"\n"
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # One unbuffered write at the end, so that the lines of several writers never mix.
        with open(file, "a+b", buffering=0) as stream:
            stream.seek(max(stream.seek(0, os.SEEK_END) - 1, 0))
            line = line if stream.read(1) in (b"", b"\n") else b"\n" + line
            if (written := stream.write(line)) < len(line):
                # The disk is full. Blanked and not cut off, since another writer's line may follow by now.
                with open(file, "r+b", buffering=0) as again:
                    again.seek(stream.tell() - written)
                    again.write(b"\n" * written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        record = attrs.evolve(record, origin=str(file))
    except OSError as error:
        _warn(f"{file} cannot be written ({error.strerror}), so this tuning lasts for this process only.")
        record = attrs.evolve(record, origin="this process")
    table.setdefault(record.operator, []).append(record)
    scope.invalidate()
    return record


def _users() -> dict[str, list[Record]]:
    folder = settings.tuning_dir()
    if folder not in _own:
        found: list[Record] = []
        for file in sorted(folder.glob("*.jsonl")) if os.path.isdir(folder) else ():
            try:
                found += _read(file)
            except OSError as error:
                _warn(f"The tuning records {file} are skipped: {error.strerror}.")
        _own.setdefault(folder, _by_operator(found))
    return _own[folder]


def _by_operator(records: Iterable[Record]) -> dict[str, list[Record]]:
    table: dict[str, list[Record]] = {}
    for record in records:
        table.setdefault(record.operator, []).append(record)
    return table


def _read(file: Path) -> Iterator[Record]:
    for number, line in enumerate(file.read_bytes().splitlines(), 1):
        if line.decode("utf-8-sig", "replace").strip():
            try:
                yield _parsed(line, f"{file}, line {number}")
            except (ValueError, RecursionError) as error:
                _warn(f"The tuning record at {file}, line {number} is skipped: {error}.")


def _parsed(line: bytes, origin: str) -> Record:
    try:
        fields = json.loads(line.decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"it is not JSON in UTF-8 ({getattr(error, 'msg', error)})") from None
    if type(fields) is not dict or type(version := fields.get("version")) is not int:
        raise ValueError("it has no format version")
    if version != VERSION:
        raise ValueError(f"its format is version {version}, and this release reads version {VERSION}")
    for name, is_valid in _FIELDS.items():
        if not is_valid(fields.get(name)):
            raise ValueError(f"its {name!r} is {'not valid' if name in fields else 'missing'}")
    return Record(**{name: fields[name] for name in _FIELDS}, origin=origin)


def _warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=2)
