"""Exports names that load on first use, because making a target imports its back end and must stay quick."""

import importlib
import sys
from collections.abc import Callable


def lazy_exports(package: str, *modules: str) -> Callable[[str], object]:
    """A package's ``__getattr__``, which looks for a name of its ``__all__`` in these modules of `targets`, in turn."""
    namespace = vars(sys.modules[package])
    namespace["__dir__"] = lambda: namespace["__all__"]

    def load(name: str) -> object:
        for home in modules if name in namespace["__all__"] else ():
            if hasattr(module := importlib.import_module(f"targets.{home}"), name):
                return namespace.setdefault(name, getattr(module, name))
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
