"""A warm call: read the scope, look in its table, call. `_hitpath.c` is the same thing in C.

Neither holds any policy. On a miss they call the function's `_miss` method, which is written in Python.
"""

import contextlib
import os
from collections.abc import Callable
from contextvars import ContextVar
from types import MethodType
from typing import TYPE_CHECKING, Any

__all__ = ["COMPILED", "Dispatcher", "Table", "attach", "keep_vectorcall"]

_read_scope: Callable[[], Any]


class Table:
    """What each generic function calls under one target, one set of scoped overrides and one tracing state.

    `stamp` changes when the table is cleared. A filler reads it before resolving and hands it to `put`,
    so that an answer which a registration has overtaken is dropped.
    """

    __slots__ = ("__weakref__", "stamp")

    def __init__(self) -> None:
        self.stamp: Any = {}

    def __len__(self) -> int:
        return len(self.stamp)

    def put(self, stamp: Any, function: object, bound: Callable[..., Any], /) -> None:
        stamp.setdefault(function, bound)

    def clear(self) -> None:
        self.stamp = {}


class Dispatcher:
    """The callable base of `GenericFunc`."""

    __slots__ = ()
    _miss: Callable[[], Callable[..., Any]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound = _read_scope()[0].stamp.get(self)
        if bound is None:
            bound = self._miss()
        return bound(*args, **kwargs) if kwargs else bound(*args)

    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self if instance is None else MethodType(self, instance)


def attach(variable: ContextVar[Any], /) -> None:
    """Name the variable that holds the scope: a tuple that begins with a `Table`."""
    global _read_scope
    _read_scope = variable.get


def keep_vectorcall(subclass: type, /) -> None:
    """Let a subclass of `Dispatcher` be called without packing its arguments. Only C can."""


COMPILED = False

if not TYPE_CHECKING and os.environ.get("GENERICFUNC_PURE_PYTHON", "0") in ("", "0"):
    with contextlib.suppress(ImportError):
        from genericfunc._hitpath import Dispatcher, Table, attach, keep_vectorcall

        COMPILED = True
