"""Sizes and scalars that vary between calls, as a user's code sees them.

A `Symbol` passes for a Python number, and carries the expression that gives it in every call. The answer to a
comparison becomes a guard, and any use of the number itself ends the trace. Under `jit` the answers come from the
call being traced. A captured graph has no call yet, so `speculation` supplies them.
"""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, TypeVar

import attrs
import numpy as np

from schedules.errors import ExpressionTypeError, UnknownSizeError
from schedules.ir import dtypes, speculation
from schedules.ir.expr import Call, Const, Expr, Var, evaluate, rules, varies

Leaf = TypeVar("Leaf")


@attrs.define
class Assumptions:
    """What must hold of a call for a traced definition to serve it."""

    guards: dict[Expr, None] = attrs.field(factory=dict)
    settled: dict[Var, Var | None] = attrs.field(factory=dict)
    """Variables that the next attempt must do without: each is a constant (None), or another variable."""
    variables: frozenset[Var] = frozenset()


@attrs.define
class _UsersCode:
    writes_message: Callable[[FrameType], bool]
    needs_values: bool = False
    refusal: ExpressionTypeError | None = None
    """What it was told when it asked for the value of a size."""


class _Settled(BaseException):
    """Ends a trace at once, so that no symbol reaches a cache of the definition's own under its number."""


_NUMBERS = (int, float, np.integer, np.floating)
_NEVER_EQUAL = (type(None), type(...), str, bytes, tuple, list, slice)
_OURS = ("schedules", "targets", "topi")
_users_code: ContextVar[_UsersCode | None] = ContextVar("schedules.users_code", default=None)
_NO_TRACE = Assumptions()
_recording = ContextVar("schedules.assumptions", default=_NO_TRACE)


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
    pin(_recording.get().variables)


def need_values(if_so: Callable[[], bool]) -> None:
    """Gives no more symbols to code that could tell them from numbers. `if_so` is asked only if there are any."""
    code = _users_code.get() if speculation.is_active() else None
    if (code or _recording.get().variables) and if_so():
        pin_all()
        if code:
            code.needs_values = True


def pin(variables: frozenset[Var], value: Var | None = None) -> None:
    """Ends the trace. In the next one these variables are constants, or else are the variable `value`."""
    if own := variables & _recording.get().variables:
        _recording.get().settled.update(dict.fromkeys(own, value))
        raise _Settled


def _guard(condition: Expr) -> None:
    if _recording.get() is _NO_TRACE or isinstance(condition, Const):
        return
    if isinstance(condition, Call) and condition.op == "equal":
        # Loops fuse and indices fold only over sizes that are written alike, which a guard cannot give.
        a, b = sorted(condition.operands, key=lambda operand: -getattr(operand, "serial", -1))
        if isinstance(a, Var) and a.dtype == dtypes.INDEX and isinstance(b, Var | Const):
            pin(a.variables, b if isinstance(b, Var) else None)
    _recording.get().guards[condition] = None


def guards() -> list[Expr]:
    """The conditions that the trace in progress has relied on so far."""
    return list(_recording.get().guards)


def is_known(value: Expr) -> bool:
    """Whether `value` is a number in the call being traced."""
    return not value.reads and all(variable.value is not None for variable in value.variables)


def number(value: Expr) -> Any:
    """The number of a known expression if that is constant, and otherwise a `Symbol`."""
    now = evaluate(value, {variable: variable.value for variable in value.variables})
    return Symbol(value, now) if value.variables else now


def truth(value: Expr) -> bool:
    """Answers Python's ``if``. Where the answer depends on sizes, it is recorded as a guard."""
    if is_known(value):
        return bool(number(value))
    if not speculation.is_speculated(value):
        raise _no_value(value, "as a truth value")
    return speculation.decide(value if value.dtype == "bool" else value != 0)


def value_of(value: Expr) -> Any:
    """Answers Python's ``int`` and ``float``, which only the sizes and scalars of a call can."""
    if not is_known(value):
        error = _no_value(value, "as a number")
        if (code := _users_code.get()) and speculation.is_speculated(value):
            code.refusal = error
        raise error
    return number(value)


@contextlib.contextmanager
def sizes_as_numbers(writes_message: Callable[[FrameType], bool]) -> Iterator[None]:
    """Inside, the shapes that a user's code reads hold symbols, also for sizes that have no value yet.

    Only a frame that `writes_message` gets the name of such a size from ``repr``. Any other needs its value.
    """
    token = _users_code.set(code := _UsersCode(writes_message))
    try:
        yield
    finally:
        _users_code.reset(token)
    if code.refusal is not None:  # It caught the error, and so went a way that no real call would.
        raise code.refusal


def for_caller(sizes: tuple[Leaf, ...]) -> tuple[Leaf, ...]:
    """What a property that gives sizes returns. Our own code gets expressions, and writes a general form for them."""
    if not _users_code.get() or sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in _OURS:
        return sizes
    return tuple(map(as_number, sizes))


def as_number(value: Any) -> Any:
    """Inside `sizes_as_numbers`, gives a symbol in place of a size that has no value yet."""
    is_size = isinstance(value, Expr) and value.dtype == dtypes.INDEX and speculation.is_speculated(value)
    if not is_size or (code := _users_code.get()) is None:
        return value
    return value_of(value) if code.needs_values else _valueless(value, int)


def as_expression(value: Any) -> Any:
    """Undoes `as_number`."""
    return value.as_expr() if type(value) is Symbol and not is_known(value.as_expr()) else value


def _valueless(value: Expr, kind: type) -> object:
    """The symbol's own number says only what type it has."""
    return Symbol(value, kind(1)) if value.variables else kind(number(value))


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
    value_of(value._expr)  # It raises for a size that has no value yet.
    pin(value._expr.variables)
    return value._now


def _now(value: Any) -> Any:
    return value._now if type(value) is Symbol else value


def takes_symbols(value: object) -> bool:
    """Whether its own operators take a symbol as it is, as those of an array that is being recorded do."""
    return getattr(type(value), "_takes_symbols", False)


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
        is_valueless = as_expression(a) is not a or as_expression(b) is not b
        if not op and is_valueless and isinstance(a, int) and isinstance(b, int):
            return _valueless(python(as_expression(a), as_expression(b)), int)
        if not op or not isinstance(other, _NUMBERS) or not _is_total(op, a, b):
            return python(_pinned(a), _pinned(b))
        now, value = python(_now(a), _now(b)), rules.apply(op, a, b)
        if value.dtype not in ("bool", _dtype_of(now)):
            return python(_pinned(a), _pinned(b))
        if is_valueless:
            return truth(value) if value.dtype == "bool" else _valueless(value, type(now))
        if value.dtype == "bool":
            _guard(value if now else ~value)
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

    def __repr__(self) -> str:
        needs_value = (code := _users_code.get()) and not code.writes_message(sys._getframe(1))
        return repr(_pinned(self) if needs_value or is_known(self._expr) else self._expr)

    __hash__, __index__, __invert__ = map(_pinning, (hash, operator.index, operator.invert))
    __int__, __float__, __round__, __array__ = map(_pinning, (int, float, round, np.array))
    __floor__, __ceil__, __trunc__ = map(_pinning, (math.floor, math.ceil, math.trunc))
    __str__, __format__ = map(_pinning, (str, format))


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
