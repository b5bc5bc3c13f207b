"""What a program has changed in generic functions that another process would import, and so get unchanged."""

from __future__ import annotations

from collections.abc import Collection

from genericfunc import pickling, registry
from genericfunc.function import GenericFunc
from genericfunc.locking import LOCK
from genericfunc.registry import BUILT_IN_PRIORITY, Amendment, OverrideTable, Registration


def amendments(packages: Collection[str]) -> dict[str, Amendment]:
    """Return the changes to each table of overrides, by its name. The other process imports `packages` itself."""
    found = {}
    with LOCK:
        for name in registry.names():
            function = registry.functions.get(name)
            if function is not None and pickling.is_importable(function):
                tables = [value for value in vars(function).values() if isinstance(value, OverrideTable)]
                found.update({table.name: _of_imported(function, table, packages) for table in tables})
            else:  # It takes all its other overrides along.
                ranked = registry.overrides_of(name).ranked
                named = (own for own in ranked if own.by_name and not _is_loaded(own, "", packages))
                found[name] = Amendment(tuple(named))
    return {name: amendment for name, amendment in found.items() if any(amendment)}


def _of_imported(
    function: GenericFunc[..., object], table: OverrideTable, packages: Collection[str]
) -> Amendment:
    home, ranked, default = function.__module__, table.ranked, function._default
    added = tuple(override for override in ranked if not _is_loaded(override, home, packages))
    withdrawn = table.withdrawn and table.withdrawn - {override.slot for override in ranked}
    is_replaced = table is function._overrides and default is not registry.definition_of(function.name)
    return Amendment(
        added, withdrawn, default if is_replaced and not _is_loaded(default, home, packages) else None
    )


def _is_loaded(override: Registration, home: str, packages: Collection[str]) -> bool:
    """Say whether importing `home` and `packages` makes this registration."""
    if override.priority == BUILT_IN_PRIORITY and override.location.package in packages:
        return True
    run = override.run
    return run.importing and (run.module == home or run.module.partition(".")[0] in packages)
