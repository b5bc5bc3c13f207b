"""Exports names that load on first use, so that making a target or loading a module imports little."""

import importlib
import sys
from collections.abc import Callable


def lazy_exports(package: str, *modules: str) -> Callable[[str], object]:
    """A package's ``__getattr__``, which looks for a name of its ``__all__`` in these modules, in turn.

    They are named from the top-level package down.
    """
    namespace, root = vars(sys.modules[package]), package.partition(".")[0]
    namespace["__dir__"] = lambda: namespace["__all__"]

    def load(name: str) -> object:
        for home in modules if name in namespace["__all__"] else ():
            if hasattr(module := importlib.import_module(f"{root}.{home}"), name):
                return namespace.setdefault(name, getattr(module, name))
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return load
