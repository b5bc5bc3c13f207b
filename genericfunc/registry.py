"""The one registry: generic functions by name, their overrides, and which registrations may coexist."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import attrs

from genericfunc import plugins, scope
from genericfunc.errors import ArgumentError, RegistrationError, UnknownNameError, close_names
from genericfunc.keys import checked_keys
from genericfunc.locking import LOCK
from genericfunc.origins import Location, Run, current_run, locate, name_of, path_of

BUILT_IN_PRIORITY = -100


@attrs.frozen(eq=False)
class Registration:
    """One implementation under one key. The default has the key None."""

    key: str | None
    name: str
    function: Callable[..., Any]
    location: Location
    when: Callable[..., object] | None = None
    priority: int = 0
    scoped: bool = False
    by_name: bool = False
    run: Run = attrs.field(factory=Run, repr=False)
    extra: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    """What a subclass of `GenericFunc` attached. Dispatch does not look at it."""

    @property
    def slot(self) -> tuple[str | None, str]:
        """The key and the name, by which another process knows it."""
        return self.key, self.name


def describe_default(function: Callable[..., Any]) -> Registration:
    if not callable(function):
        raise ArgumentError(f"The default of a generic function must be callable, not {function!r}.")
    return Registration(None, name_of(function), function, locate(function))


def describe_overrides(
    keys: str | Iterable[str],
    function: Callable[..., Any],
    *,
    when: Callable[..., object] | None = None,
    priority: int = 0,
    name: str | None = None,
    extra: Mapping[str, Any] | None = None,
    scoped: bool = False,
    by_name: bool = False,
) -> tuple[Registration, ...]:
    """Check the arguments of a registration and return a record for each key."""
    keys = checked_keys(keys)
    if not callable(function):
        raise ArgumentError(f"An override must be callable, not {function!r}. Pass several keys as a list.")
    if when is not None and not callable(when):
        raise ArgumentError(f"when= is a function of the call's arguments, not {when!r}.")
    if not isinstance(priority, int) or isinstance(priority, bool):
        raise ArgumentError(f"priority= is an integer, not {priority!r}.")
    if not isinstance(name, str | None):
        raise ArgumentError(f"name= is a string, not {name!r}.")
    name, location, run = name or name_of(function), locate(function), current_run()
    return tuple(
        Registration(key, name, function, location, when, priority, scoped, by_name, run, dict(extra or {}))
        for key in keys
    )


class Amendment(NamedTuple):
    """How one process's table of overrides differs from what importing gives."""

    added: tuple[Registration, ...] = ()
    withdrawn: frozenset[tuple[str | None, str]] = frozenset()
    """The key and the name of each override that was removed."""
    default: Registration | None = None


STAND_IN = "stands_in"
"""In the `extra` of a registration that stands for one that could not be sent, and yields to the real one."""


class OverrideTable:
    """The registrations of one generic function. They are replaced whole, so readers need no lock."""

    def __init__(self, name: str, registrations: Iterable[Registration] = ()) -> None:
        self.name = name
        self._own = tuple(sorted(registrations, key=_rank))
        self.definition: Registration | None = None
        """The default that its function was made with."""
        self.withdrawn: frozenset[tuple[str | None, str]] = frozenset()
        """The key and the name of each override that an import made, and that was removed since."""

    @property
    def ranked(self) -> tuple[Registration, ...]:
        """The registrations that are in force, best first."""
        if (amendment := scope.current_overrides().amended.get(self.name)) is None:
            return self._own
        here = {own.slot for own in self._own}
        added = [sent for sent in amendment.added if not (STAND_IN in sent.extra and sent.slot in here)]
        hidden = amendment.withdrawn | {sent.slot for sent in added}
        kept = (own for own in self._own if own.slot not in hidden)
        return tuple(sorted((*added, *kept), key=_rank))

    def add(self, added: tuple[Registration, ...], *, override: bool) -> None:
        """Add all of these, or none if one clashes."""
        with LOCK:
            replaced = []
            for new in added:
                # Only a namesake, or another with no condition, can be replaced or clash.
                rivals = [old for old in self._own if old.name == new.name or old.when is new.when is None]
                for old in [old for old in rivals if old.key == new.key]:
                    if _is_rerun(old, new) or (override and _is_displaced(old, new)):
                        replaced.append(old)
                    elif _clash(old, new):
                        raise RegistrationError(
                            f"{self.name} has two overrides for {new.key!r} with priority {new.priority} and no "
                            f"condition:\n  {old.name} at {old.location}\n  {new.name} at {new.location}\nGive one "
                            "of them when= or another priority=, or pass override=True to replace the first."
                            + plugins.name_both(old.location, new.location)
                        )
            self.change(added, replaced)

    def remove(self, keys: str | Iterable[str], name: str | None) -> None:
        with LOCK:
            self.change((), [found for key in checked_keys(keys) for found in self._named(key, name)])

    def change(self, added: Iterable[Registration], removed: Iterable[Registration]) -> None:
        added, removed = tuple(added), tuple(removed)
        self._replace(added, removed)
        self.withdrawn |= {old.slot for old in removed if old.run.importing}

        def undo() -> None:
            self._replace(removed, added)
            # The function may have been defined again since, with a copy of these registrations.
            successor = tables.get(self.name, self)
            if any(new in successor._own for new in added):
                successor._replace(removed, added)

        effects = [("overrides", f"{self.name} for {new.key}") for new in added]
        effects += [("removes", f"{old.name} from {self.name} for {old.key}") for old in removed]
        plugins.on_failure(undo, *effects)

    def _replace(self, added: tuple[Registration, ...], removed: tuple[Registration, ...]) -> None:
        changed = {*added, *removed}
        ranked = list(itertools.filterfalse(changed.__contains__, self._own))
        for new in added:
            bisect.insort(ranked, new, key=_rank)
        self._own = tuple(ranked)
        scope.invalidate()

    def removable(self, key: str, name: str | None) -> list[Registration]:
        """The registrations of this name under `key`. With no name, all but the built-in ones."""
        return [
            own
            for own in self._own
            if own.key == key and (own.priority != BUILT_IN_PRIORITY if name is None else own.name == name)
        ]

    def _named(self, key: str, name: str | None) -> list[Registration]:
        under_key = [own for own in self._own if own.key == key]
        if not under_key:
            hint = close_names(key, [str(own.key) for own in self._own])
            raise UnknownNameError(f"{self.name} has no override for the key {key!r}. {hint}")
        if name is None:
            problem = f"only built-in overrides for {key!r}, which are removed by name"
        else:
            problem = f"no override named {name!r} for {key!r}"
        if not (found := self.removable(key, name)):
            hint = close_names(name or "", [own.name for own in under_key])
            raise UnknownNameError(f"{self.name} has {problem}. {hint}")
        return found


def _rank(override: Registration) -> tuple[object, ...]:
    at = override.location
    return -override.priority, override.name, at.package, at.file, at.line


def _clash(old: Registration, new: Registration) -> bool:
    return old.when is None and new.when is None and old.priority == new.priority


def _is_displaced(old: Registration, new: Registration) -> bool:
    """Say whether `override=True` removes `old`: it is a namesake, or would keep `new` from ever running."""
    if old.name == new.name and new.name not in ("_", "<lambda>"):
        return True
    return old.when is None and new.when is None and old.priority >= new.priority


def _is_rerun(old: Registration, new: Registration) -> bool:
    """Say whether `new` is `old` registered again, by a reload, a cell run once more or a repeated call."""
    if old.function is new.function and old.when is new.when and old.name == new.name:
        return _clash(old, new) or not (old.extra or new.extra)
    if old.run.module != new.run.module:
        return False
    qualified_name = path_of(new.function)[1]
    namesake = old.name == new.name and path_of(old.function) == path_of(new.function)
    if old.run.spec is not new.run.spec:
        return namesake or _clash(old, new)
    # One name can stand for many functions: lambdas, `_`, and those that a factory makes.
    distinctive = "<" not in qualified_name and qualified_name != "_"
    if old.run.code is new.run.code:
        return namesake and distinctive and old.location == new.location and _clash(old, new)
    return namesake and (distinctive or old.location == new.location or _clash(old, new))


functions: dict[str, Any] = {}
"""Every generic function, by name. The C interface holds this very dict, so it is never replaced."""
tables: dict[str, OverrideTable] = {}
"""The overrides of every function that is defined, and those that wait for one, by its name."""


def define(name: str, function: object, default: Registration) -> OverrideTable:
    """Make `function` the one of this name, and return its overrides, with those that were waiting."""
    with LOCK:
        old_function, old_table = functions.get(name), overrides_of(name)
        if (earlier := old_table.definition) is not None:
            if not _is_redefinition(name, earlier, default):
                raise RegistrationError(
                    f"Two generic functions are named {name!r}:\n"
                    f"  {earlier.name} at {earlier.location}\n  {default.name} at {default.location}\n"
                    "Rename one, or change the first with its register or set_default."
                    + plugins.name_both(earlier.location, default.location)
                )
            tables[name] = OverrideTable(name, [own for own in old_table._own if _outlives(own, earlier)])
        functions[name], tables[name].definition = function, default
        if earlier is not None:
            scope.invalidate()

        def undo() -> None:
            if earlier is None:
                functions.pop(name, None)
                tables[name].definition = None
            else:
                functions[name], tables[name] = old_function, old_table

        plugins.on_failure(undo, ("defines", name))
        return tables[name]


def define_copy(name: str, function: object, default: Registration) -> OverrideTable:
    """Do as `define` for an unpickled function, which takes its name from no function but an earlier copy."""
    with LOCK:
        if (earlier := functions.get(name)) is not None:
            by_name = OverrideTable(name, [own for own in tables[name]._own if own.by_name])
            if not vars(earlier).get("_is_copy"):
                return by_name
            tables[name] = by_name
        return define(name, function, default)


def _is_redefinition(name: str, old: Registration, new: Registration) -> bool:
    path = path_of(new.function)
    if old.location.file == new.location.file and old.location.line == new.location.line:
        return path_of(old.function)[1] == path[1]
    return path_of(old.function) == path and (not path[1].endswith("<lambda>") or name == ".".join(path))


def _outlives(registration: Registration, definition: Registration) -> bool:
    """Say whether an override passes to the next definition: it does unless it is about to be run again."""
    if registration.by_name:
        return True
    is_local = "<" in path_of(definition.function)[1]
    return not is_local and registration.location.file != definition.location.file


def overrides_of(name: str) -> OverrideTable:
    """Return the overrides of the function of this name, which need not be defined yet."""
    return tables.setdefault(name, OverrideTable(name))


def find(name: str) -> Any:
    if not isinstance(name, str):
        raise ArgumentError(f"A generic function is found by its name, a string, not by {name!r}.")
    function = functions.get(name)
    if function is None:
        waiting = name in tables and tables[name]._own
        note = " It has overrides, but the module that defines it has not been imported." if waiting else ""
        hint = close_names(name, list(functions))
        raise UnknownNameError(f"There is no generic function named {name!r}.{note} {hint}")
    return function
