"""Decides comparisons of the sizes in a graph that is traced before any call has given them values.

A comparison that the guards so far do not prove is answered as for typical sizes, and the answer becomes a guard,
just as it does under `jit`. A call that breaks a guard is traced again, with symbols for its own sizes.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TypeVar

from schedules.errors import UnknownSizeError
from schedules.ir.dtypes import INDEX
from schedules.ir.expr import FALSE, TRUE, Call, Const, Expr, Var, evaluate, rewrite, walk
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier

Result = TypeVar("Result")

_TYPICAL_SIZE = 1024
_MOST_ATTEMPTS = 64
_MOST_CLAMPS = 4  # In one comparison, whose every combination of sides is tried.


class _Restart(BaseException):
    """Ends a trace that has learned how to write its earlier sizes more simply."""


class Speculation:
    def __init__(
        self,
        variables: frozenset[Var],
        guards: Mapping[Expr, str],
        *,
        is_checked: bool,
        is_open: bool = False,
    ) -> None:
        self.variables, self.is_checked, self.is_open = variables, is_checked, is_open
        self.guards = dict(guards)
        """Maps each guard to the name of the call that relies on it."""
        self.owner, self.may_restart = "", False
        self.inherited = frozenset[Expr]()
        """The guards that a graph around this one checks."""
        self._given = variables
        self.learn()

    def learn(self) -> None:
        """Call it after adding a variable or a guard."""
        self.unguarded = Simplifier(Ranges().assuming(*(size >= 0 for size in self.variables)))
        self._guarded = Simplifier(self.unguarded.ranges.assuming(*self.guards))

    @property
    def own_guards(self) -> dict[Expr, str]:
        return {guard: name for guard, name in self.guards.items() if guard not in self.inherited}

    @property
    def lasting_guards(self) -> dict[Expr, str]:
        """Those that mean the same in another attempt, which would produce sizes of its own."""
        return {
            guard: name for guard, name in self.guards.items() if _unknown(guard.variables) <= self._given
        }

    def decide(self, condition: Expr, *, is_expected: bool = False) -> bool:
        if isinstance(proved := self._guarded(condition), Const):
            return bool(proved.value)
        condition = self.unguarded(condition)
        if condition in self.guards or ~condition in self.guards:
            return condition in self.guards
        holds = not self.is_degenerate(condition) if is_expected else _is_typical(condition)
        may_restart = self.may_restart and _unknown(condition.variables) <= self._given
        if is_expected and may_restart and (sides := self._sides_that_prove(condition)):
            self.guards |= dict.fromkeys(sides, self.owner)
            raise _Restart
        self.guards[condition if holds else ~condition] = self.owner
        self._guarded = Simplifier(self.unguarded.ranges.assuming(*self.guards))
        return holds

    def is_degenerate(self, condition: Expr) -> bool:
        """Whether it holds only for empty arrays."""
        ranges = self.unguarded.ranges.assuming(condition)
        return any(ranges.is_nonnegative(-size) for size in condition.variables)

    def without_clamps(self, size: Expr, sides: Iterable[Expr]) -> Expr:
        """`size`, with each clamp for which one of these conditions picks a side replaced by that side."""
        known = set(sides)

        def resolve(node: Expr) -> Expr:
            node = self.unguarded(node)
            picked = (value for side, value in _sides_of(node) if side in known or self._is_sure(side))
            return next(picked, node)

        return rewrite(size, resolve)

    def _is_sure(self, side: Expr) -> bool:
        """Guards count only where a call will test them."""
        return (self.is_checked and self._guarded(side) is TRUE) or self._holds_by_cases(side)

    def _holds_by_cases(self, condition: Expr) -> bool:
        """Whether it holds on both sides of each clamp in it, as ``max(n - 5, 0) - max(5 - n, 0) == n - 5`` does."""
        clamps = [options for node in walk(condition) if (options := _sides_of(node))]
        if not 1 < len(clamps) <= _MOST_CLAMPS:  # One alone needs no more than `Ranges` does.
            return False
        cases = (
            self.unguarded.ranges.assuming(*(side for side, _ in choice))
            for choice in itertools.product(*clamps)
        )
        return all(Simplifier(ranges)(condition) is TRUE for ranges in cases)

    def _pins_a_size(self, sides: Sequence[Expr]) -> bool:
        """Whether these conditions, with the guards, leave some size only one value."""
        ranges = self._guarded.ranges.assuming(*sides)
        spans = (ranges.interval(size) for side in sides for size in side.variables)
        return any(low >= high for low, high in spans)

    def _sides_that_prove(self, condition: Expr) -> list[Expr]:
        """``min(n, 512) == n`` is ``n <= 512``. Knowing that from the start, the trace would have no clamp."""
        clamps = [options for node in walk(condition) if (options := _sides_of(node))]
        if not 0 < len(clamps) <= _MOST_CLAMPS:
            return []
        for choice in itertools.product(*clamps):
            sides = list[Expr]()
            for side, _ in choice:
                sides.append(side := self.without_clamps(side, sides))
                if self._guarded(side) is FALSE or self.is_degenerate(side) or self._pins_a_size(sides):
                    break
                if self.without_clamps(condition, sides) is TRUE:
                    return [side for side in sides if side.variables and side not in self.guards]
        return []


def _unknown(variables: Iterable[Var]) -> frozenset[Var]:
    return frozenset(variable for variable in variables if variable.value is None)


def _sides_of(node: Expr) -> list[tuple[Expr, Expr]]:
    """The two values of a clamp, each with the condition that picks it."""
    match node:
        case Call("minimum", (a, b)) if node.dtype == INDEX:
            return [(a <= b, a), (b <= a, b)]
        case Call("maximum", (a, b)) if node.dtype == INDEX:
            return [(b <= a, a), (a <= b, b)]
        case Call("select", (condition, a, b)) if node.dtype == INDEX:
            return [(condition, a), (~condition, b)]
    return []


def _is_typical(condition: Expr) -> bool:
    """Typical sizes are large, differ from one another, and can be divided evenly."""
    match condition:
        case Call("equal" | "not_equal" as op, (Call("remainder"), Const(0))):
            return op == "equal"
        case Call("equal" | "not_equal" as op, (a, b)):
            return (a is b) == (op == "equal")
    return bool(
        evaluate(
            condition,
            {size: _TYPICAL_SIZE if size.value is None else size.value for size in condition.variables},
        )
    )


_NO_SIZES = Speculation(frozenset(), {}, is_checked=False)
_current = ContextVar("schedules.speculation", default=_NO_SIZES)


@contextlib.contextmanager
def speculating(
    variables: Iterable[Var], guards: Mapping[Expr, str], *, is_checked: bool = True, is_open: bool = False
) -> Iterator[Speculation]:
    """Inside, Python can compare those of these sizes that have no value. The result gathers the `guards`.

    It `is_checked` if the guards will be tested in each call, and `is_open` if the trace may `admit` more sizes.
    """
    unknown, outer = _unknown(variables), _current.get()
    is_nested = unknown <= outer.variables
    inherited = {guard: name for guard, name in outer.guards.items() if _unknown(guard.variables) <= unknown}
    inner = Speculation(
        unknown, {**inherited, **guards} if is_nested else guards, is_checked=is_checked, is_open=is_open
    )
    token = _current.set(inner if unknown or is_open else outer)
    try:
        yield inner
    finally:
        _current.reset(token)
    for guard in inner.guards if is_nested else ():
        expect(guard)


def nested(sizes: Iterable[Var] = (), guards: Mapping[Expr, str] | None = None) -> Speculation:
    """For a body that may not run, or may run with other sizes each time. What it assumes must stay inside it."""
    outer = _current.get()
    inner = Speculation(
        outer.variables | _unknown(sizes), outer.guards | dict(guards or {}), is_checked=True, is_open=True
    )
    inner.inherited, inner.owner = frozenset(outer.guards), outer.owner
    return inner


@contextlib.contextmanager
def within(speculation: Speculation | None) -> Iterator[None]:
    """Enters what `nested` gave. None changes nothing."""
    token = _current.set(speculation or _current.get())
    try:
        yield
    finally:
        _current.reset(token)


def admit(size: Var) -> bool:
    """Speculates on one more size, which gets its value as the graph runs. False if this trace cannot have such."""
    if (speculation := _current.get()).is_open:
        speculation.variables |= {size}
        speculation.learn()
    return speculation.is_open


def require(condition: Expr) -> None:
    """Adds a guard, even if it seems to be proved."""
    if condition is not TRUE:
        (speculation := _current.get()).guards.setdefault(condition, speculation.owner)
        speculation.learn()


def variables() -> frozenset[Var]:
    return _current.get().variables


def simplified(size: Expr) -> Expr:
    """With what is known of sizes, and no guard."""
    return _current.get().unguarded(size)


def speculate(
    trace: Callable[[Speculation], Result],
    variables: Iterable[Var],
    *,
    is_checked: bool = True,
    is_open: bool = False,
) -> Result:
    """Runs `trace` inside `speculating`. If it fails, as ``assert n <= 512`` does, the last answer is reversed."""
    variables, failure, guards = list(variables), None, dict[Expr, str]()
    for attempt in itertools.count(1):
        try:
            with speculating(variables, guards, is_checked=is_checked, is_open=is_open) as speculation:
                given, speculation.may_restart = len(speculation.guards), attempt < _MOST_ATTEMPTS
                return trace(speculation)
        except _Restart:
            guards = speculation.lasting_guards
        except Exception as error:
            # A message that spells out a size needs its value, so that is no mistake of types.
            if isinstance(error, TypeError) and not (is_checked and isinstance(error, UnknownSizeError)):
                raise
            lasting = speculation.lasting_guards
            if len(lasting) == given or len(lasting) < len(speculation.guards) or attempt >= _MOST_ATTEMPTS:
                failure = failure or error
                break
            failure, (last, owner) = error, speculation.guards.popitem()
            if speculation.is_degenerate(~last):
                break
            guards = {**speculation.guards, ~last: owner}
    assert failure is not None
    raise failure


def without_guards(trace: Callable[[], Result]) -> Result:
    """Runs a built-in definition, which only checks that sizes are valid, even on those of a plain `te` program."""
    variables = frozenset[Var]()
    while True:
        try:
            return speculate(lambda _: trace(), variables, is_checked=False) if variables else trace()
        except UnknownSizeError as error:
            if error.variables <= variables | _current.get().variables:
                raise
            variables |= error.variables


@contextlib.contextmanager
def on_behalf_of(name: str) -> Iterator[None]:
    """The guards that are recorded inside bear this name."""
    speculation = _current.get()
    outer, speculation.owner = speculation.owner, name
    try:
        yield
    finally:
        speculation.owner = outer


def is_active() -> bool:
    return bool(_current.get().variables)


def is_speculated(value: Expr) -> bool:
    """Whether it is made of sizes that are being speculated on, and perhaps of some that the call has given."""
    return (
        bool(unknown := _unknown(value.variables)) and unknown <= _current.get().variables and not value.reads
    )


def decide(condition: Expr) -> bool:
    """Answers a condition that `is_speculated`."""
    return _current.get().decide(condition)


def expect(condition: Expr) -> bool:
    """Guards on a condition that a valid call meets. Returns False if it cannot hold, or if no call would test it."""
    if _current.get().is_checked and is_speculated(condition):
        return _current.get().decide(condition, is_expected=True)
    return condition is TRUE


def without_clamps(size: Expr) -> Expr:
    """`size`, without the clamps that are known to do nothing."""
    return _current.get().without_clamps(size, _current.get().guards) if is_speculated(size) else size
