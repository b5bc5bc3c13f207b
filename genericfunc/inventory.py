"""Every installed plugin, with its version, its state and what it registered."""

from importlib import metadata
from typing import Literal

import attrs

from genericfunc import plugins, switches
from genericfunc.keys import canonical


@attrs.frozen
class Plugin:
    """One module, with the names of all the entry points that lead to it."""

    distribution: str
    version: str
    module: str
    entries: tuple[str, ...]
    state: Literal["loaded", "failed", "off"]
    error: BaseException | None
    effects: tuple[plugins.Effect, ...]


def survey() -> list[Plugin]:
    """Load every plugin that is not switched off, since only running one shows what it registers."""
    entries = plugins.entries(search_again=True)
    plugins.load([canonical(entry.name) for entry in entries])
    off = switches.switched_off(entries)
    names: dict[tuple[str, str], list[str]] = {}
    for entry in entries:
        names.setdefault((entry.distribution, entry.module), []).append(entry.name)
    found = []
    for (distribution, module), served in sorted(names.items()):
        error = plugins.error_of(module)
        found.append(
            Plugin(
                distribution,
                _version(distribution),
                module,
                tuple(served),
                "off" if module in off else "loaded" if error is None else "failed",
                error,
                plugins.effects_of(module),
            )
        )
    return found


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution) or "?"
    except (metadata.PackageNotFoundError, OSError, KeyError, TypeError, ValueError):  # It is damaged.
        return "?"
