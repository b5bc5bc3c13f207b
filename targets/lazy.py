"""Exports names that load on first use, because making a target imports its back end and must stay quick."""

import importlib
from collections.abc import Callable, Mapping


def lazy_exports(namespace: dict[str, object], homes: Mapping[str, str]) -> Callable[[str], object]:
    """The ``__getattr__`` of the package with these globals. `homes` has each module with its names, as words."""
    modules = {name: module for module, names in homes.items() for name in names.split()}
    namespace["__dir__"] = lambda: namespace["__all__"]

    def load(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return namespace.setdefault(name, getattr(importlib.import_module(f"targets.{modules[name]}"), name))

    return load
