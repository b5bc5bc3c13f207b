"""Sizes and scalars that vary between an operator's calls, as its definition sees them.

A `Symbol` passes for the Python number that it is in the call being traced, and carries the expression that
gives it in every other call. Whatever Python learns about it is recorded in `Assumptions`: the answer to a
comparison is a guard, and any use of the number itself pins the variables behind it, which ends the trace. The sizes
of a captured graph have no call to take answers from, so `speculation` supplies them.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from schedules.errors import ExpressionTypeError, UnknownSizeError
from schedules.ir import dtypes, speculation
from schedules.ir.expr import Call, Const, Expr, Var, evaluate, rules, varies


@attrs.define
class Assumptions:
    """What must hold of a call for a traced definition to serve it."""

    guards: dict[Expr, None] = attrs.field(factory=dict)
    settled: dict[Var, Var | None] = attrs.field(factory=dict)
    """Variables that the next attempt must do without: each is a constant (None), or another variable."""
    variables: frozenset[Var] = frozenset()


class _Settled(BaseException):
    """Ends a trace at once, so that no symbol reaches a cache of the definition's own under its number."""


_NEVER_EQUAL = (type(None), type(...), str, bytes, tuple, list, slice)
_recording: ContextVar[Assumptions | None] = ContextVar("schedules.assumptions", default=None)


@contextlib.contextmanager
def recording(variables: Iterable[Var]) -> Iterator[Assumptions]:
    """Notes what the block learns of `variables`. It leaves the block as soon as one of them is settled."""
    token = _recording.set(assumptions := Assumptions(variables=frozenset(variables)))
    try:
        with contextlib.suppress(_Settled):
            yield assumptions
    finally:
        _recording.reset(token)


def pin_all() -> None:
    """Pins every variable, for code that can tell a symbol from its number."""
    if (assumptions := _recording.get()) is not None:
        pin(assumptions.variables)


def pin(variables: frozenset[Var], value: Var | None = None) -> None:
    """Ends the trace. In the next one these variables are constants, or else are the variable `value`."""
    if (assumptions := _recording.get()) is not None and (own := variables & assumptions.variables):
        assumptions.settled.update(dict.fromkeys(own, value))
        raise _Settled


def _guard(condition: Expr) -> None:
    assumptions = _recording.get()
    if assumptions is None or isinstance(condition, Const):
        return
    if isinstance(condition, Call) and condition.op == "equal":
        # Loops fuse and indices fold only over sizes that are written alike, which a guard cannot give.
        a, b = sorted(condition.operands, key=lambda operand: -getattr(operand, "serial", -1))
        if isinstance(a, Var) and a.dtype == dtypes.INDEX and isinstance(b, Var | Const):
            pin(a.variables, b if isinstance(b, Var) else None)
    assumptions.guards[condition] = None


def guards() -> list[Expr]:
    """The conditions that the trace in progress has relied on so far."""
    assumptions = _recording.get()
    return [] if assumptions is None else list(assumptions.guards)


def is_known(value: Expr) -> bool:
    """Whether `value` is a number in the call being traced."""
    return not value.reads and all(variable.value is not None for variable in value.variables)


def number(value: Expr) -> Any:
    """For a known expression, the number if it is constant, else a `Symbol`."""
    now = evaluate(value, {variable: variable.value for variable in value.variables})
    return Symbol(value, now) if value.variables else now


def truth(value: Expr) -> bool:
    """Answers Python's ``if``. Where the answer depends on sizes, it is recorded as a guard."""
    answer = number(value) if is_known(value) else speculation.decide(value)
    if answer is None:
        raise _no_value(value, "as a truth value")
    return bool(answer)


def value_of(value: Expr) -> Any:
    """Answers Python's ``int`` and ``float``, which only the sizes and scalars of a call can."""
    if not is_known(value):
        raise _no_value(value, "as a number")
    return number(value)


def _no_value(value: Expr, purpose: str) -> ExpressionTypeError:
    message = (
        f"Python cannot use `{value}` {purpose}: it has no value until the kernel runs.\n"
        "For if, use te.if_then_else(condition, a, b); for and, or and not, use te.all, te.any "
        "and ~; for min, max and the math module, use te.minimum, te.maximum, te.exp and so on."
    )
    if varies(value):
        return ExpressionTypeError(message)
    error = UnknownSizeError(message)
    error.variables = value.variables
    return error


def _pinned(value: Any) -> Any:
    if type(value) is not Symbol:
        return value
    pin(value._expr.variables)
    return value._now


def _now(value: Any) -> Any:
    return value._now if type(value) is Symbol else value


def takes_symbols(value: object) -> bool:
    """Whether its own operators take a symbol as it is, as those of an array that is being recorded do."""
    return getattr(type(value), "_takes_symbols", False)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def _dtype_of(now: object) -> str:
    if isinstance(now, np.generic):
        return dtypes.named(now.dtype)
    return dtypes.INDEX if isinstance(now, int) else dtypes.REAL


def _arithmetic(name: str, op: str, *, swapped: bool = False) -> Callable[[Symbol, Any], Any]:
    python = getattr(operator, name)

    def method(self: Symbol, other: object) -> Any:
        if isinstance(other, Expr) or (type(other) is not Symbol and hasattr(other, "as_expr")):
            return NotImplemented
        if takes_symbols(other) or (op in ("equal", "not_equal") and isinstance(other, _NEVER_EQUAL)):
            return NotImplemented
        other = int(other) if type(other) is bool else other  # To the IR, a bool is not weak.
        a, b = (other, self) if swapped else (self, other)
        if not op or not _is_number(other) or not _is_total(op, a, b):
            return python(_pinned(a), _pinned(b))
        now, value = python(_now(a), _now(b)), rules.apply(op, a, b)
        if value.dtype == "bool":
            _guard(value if now else ~value)
        elif value.dtype != _dtype_of(now):
            return python(_pinned(a), _pinned(b))
        elif value.variables:
            return Symbol(value, now)
        return now

    return method


def _is_total(op: str, a: Any, b: Any) -> bool:
    """Whether the IR's operation is Python's for these operands. The answer is itself guarded."""
    if op == "pow":
        return bool(a > 0) if isinstance(a, float) or isinstance(b, float) else type(b) is int and 0 <= b <= 4
    return op not in ("divide", "floor_divide", "remainder") or bool(b != 0)


def _pinning(function: Any) -> Callable[..., Any]:
    return lambda self, *others, **named: function(_pinned(self), *others, **named)


class Symbol:
    __slots__ = ("_expr", "_now")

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

    def __neg__(self) -> Symbol:
        return Symbol(-self._expr, -self._now)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return Symbol(abs(self._expr), abs(self._now))

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: Any) -> Any:
        """NumPy's scalars come this way with their operators, too."""
        if any(map(takes_symbols, inputs)):
            return NotImplemented
        name = _REFLECTED.get(ufunc.__name__) if method == "__call__" and not options else None
        if name is not None and inputs[1] is self and issubclass(type(inputs[0]), np.generic):
            return getattr(self, name)(inputs[0])
        return getattr(ufunc, method)(*map(_pinned, inputs), **options)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self._now), (_pinned(self),)

    __hash__, __index__, __invert__ = map(_pinning, (hash, operator.index, operator.invert))
    __int__, __float__, __round__, __array__ = map(_pinning, (int, float, round, np.array))
    __floor__, __ceil__, __trunc__ = map(_pinning, (math.floor, math.ceil, math.trunc))
    __str__, __repr__, __format__ = map(_pinning, (str, repr, format))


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
_REFLECTED = {op: f"__r{name}__" for name, op in _ARITHMETIC.items()}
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
    return Symbol(Var(name, _dtype_of(now), now.item() if isinstance(now, np.generic) else now), now)
