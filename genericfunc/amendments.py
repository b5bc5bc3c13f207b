"""What a program has changed in generic functions that another process would import, and so get unchanged."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from genericfunc import pickling, registry
from genericfunc.locking import LOCK
from genericfunc.registry import BUILT_IN_PRIORITY, Amendment, OverrideTable, Registration


def amendments(packages: Collection[str]) -> dict[str, Amendment]:
    """Return them by the name of each table of overrides. The other process loads `packages` for itself."""
    found = {}
    with LOCK:
        for name in registry.names():
            function = registry.functions.get(name)
            if function is not None and pickling.is_importable(function):
                tables = [each for each in vars(function).values() if isinstance(each, OverrideTable)]
                found.update({each.name: _of_imported(function, each, packages) for each in tables})
            else:  # It takes all its other overrides along.
                named = (each for each in registry.overrides_of(name).ranked if each.by_name)
                found[name] = Amendment(tuple(each for each in named if not _is_loaded(each, "", packages)))
    return {name: each for name, each in found.items() if any(each)}


def _of_imported(function: Any, table: OverrideTable, packages: Collection[str]) -> Amendment:
    home, ranked, default = function.__module__, table.ranked, function._default
    added = tuple(each for each in ranked if not _is_loaded(each, home, packages))
    withdrawn = table.withdrawn and table.withdrawn - {(each.key, each.name) for each in ranked}
    is_replaced = table is function._overrides and default is not registry.definition_of(function.name)
    return Amendment(
        added, withdrawn, default if is_replaced and not _is_loaded(default, home, packages) else None
    )


def _is_loaded(each: Registration, home: str, packages: Collection[str]) -> bool:
    """Say whether importing `home` and `packages` makes this registration."""
    if each.priority == BUILT_IN_PRIORITY and each.location.package in packages:
        return True
    return each.run.importing and (each.run.module == home or each.run.module.partition(".")[0] in packages)
