"""Sizes and scalars that vary between an operator's calls, as its definition sees them.

A `Symbol` passes for the Python number that it is in the call being traced, and carries the expression that
gives it in every other call. Whatever Python learns about it is recorded in `Assumptions`: the answer to a
comparison is a guard, and any use of the number itself pins the variables behind it.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from schedules.ir import dtypes
from schedules.ir.expr import Const, Expr, Var, evaluate, typed


@attrs.define
class Assumptions:
    """What must hold of a call for a traced definition to serve it."""

    guards: dict[Expr, None] = attrs.field(factory=dict)
    pinned: set[Var] = attrs.field(factory=set)


_recording: ContextVar[Assumptions | None] = ContextVar("schedules.assumptions", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Assumptions]:
    token = _recording.set(assumptions := Assumptions())
    try:
        yield assumptions
    finally:
        _recording.reset(token)


def guards() -> list[Expr]:
    """The conditions that the trace in progress has relied on so far."""
    assumptions = _recording.get()
    return [] if assumptions is None else list(assumptions.guards)


def is_known(value: Expr) -> bool:
    """Whether `value` is a number in the call being traced."""
    return not value.reads and all(each.value is not None for each in value.variables)


def number(value: Expr) -> Any:
    """For a known expression, the number if it is constant, else a `Symbol`."""
    now = evaluate(value, {each: each.value for each in value.variables})
    return Symbol(value, now) if value.variables else now


def _pinned(value: Any) -> Any:
    if type(value) is not Symbol:
        return value
    if (assumptions := _recording.get()) is not None:
        assumptions.pinned |= value._expr.variables
    return value._now


def _now(value: Any) -> Any:
    return value._now if type(value) is Symbol else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _arithmetic(name: str, op: str, *, swapped: bool = False) -> Callable[[Symbol, Any], Any]:
    python = getattr(operator, name)

    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, Expr) or (type(other) is not Symbol and hasattr(other, "as_expr")):
            return NotImplemented
        a, b = (other, self) if swapped else (self, other)
        if not op or not _is_number(other) or not _is_total(op, a, b):
            return python(_pinned(a), _pinned(b))
        now, value = python(_now(a), _now(b)), typed().apply(op, a, b)
        if value.dtype != "bool":
            return Symbol(value, now) if value.variables else now
        if not isinstance(value, Const) and (assumptions := _recording.get()) is not None:
            assumptions.guards[value if now else ~value] = None
        return now

    return method


def _is_total(op: str, a: Any, b: Any) -> bool:
    """Whether the IR's operation is Python's for these operands. The answer is itself guarded."""
    if op == "pow":
        return bool(a > 0) if isinstance(a, float) or isinstance(b, float) else type(b) is int and 0 <= b <= 4
    return op not in ("divide", "floor_divide", "remainder") or bool(b != 0)


def _pinning(function: Any) -> Callable[..., Any]:
    return lambda self, *others: function(_pinned(self), *others)


class Symbol:
    __slots__ = ("_expr", "_now")
    __array_ufunc__ = None

    def __init__(self, value: Expr, now: Any) -> None:
        self._expr, self._now = value, now

    def as_expr(self) -> Expr:
        return self._expr

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that ``isinstance(n, int)`` has one answer, whether or not `n` has been seen to vary."""
        return type(self._now)

    def __getattr__(self, name: str) -> Any:
        getattr(self._now, name)
        return getattr(self._now if name in ("dtype", "ndim", "shape") else _pinned(self), name)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __neg__(self) -> Any:
        return Symbol(-self._expr, -self._now)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return Symbol(abs(self._expr), abs(self._now))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __repr__(self) -> str:
        return repr(self._expr)

    __hash__, __index__, __invert__ = map(_pinning, (hash, operator.index, operator.invert))
    __int__, __float__, __round__, __str__, __format__ = map(_pinning, (int, float, round, str, format))


_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "pow": "pow",
    "floordiv": "floor_divide",
    "mod": "remainder",
    **dict.fromkeys(("and", "or", "xor", "lshift", "rshift"), ""),
}
for _name, _op in _ARITHMETIC.items():
    setattr(Symbol, f"__{_name}__", _arithmetic(f"__{_name}__", _op))
    setattr(Symbol, f"__r{_name}__", _arithmetic(f"__{_name}__", _op, swapped=True))
for _name, _mirror, _op in (("lt", "gt", "less"), ("le", "ge", "less_equal")):
    setattr(Symbol, f"__{_name}__", _arithmetic(_name, _op))
    setattr(Symbol, f"__{_mirror}__", _arithmetic(_name, _op, swapped=True))
for _name, _op in (("eq", "equal"), ("ne", "not_equal")):
    setattr(Symbol, f"__{_name}__", _arithmetic(_name, _op))


def symbol(name: str, now: Any) -> Symbol:
    """A new variable for an int, a float or a NumPy scalar that is `now` in the call being traced."""
    if isinstance(now, np.generic):
        return Symbol(Var(name, dtypes.named(now.dtype), now.item()), now)
    return Symbol(Var(name, dtypes.INDEX if isinstance(now, int) else dtypes.REAL, now), now)
