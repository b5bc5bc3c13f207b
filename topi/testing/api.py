"""`check`, and what it gives back or raises."""

import collections
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import ArgumentError, Error, Target, scope
from genericfunc.explanation import Candidate
from targets.runtime.arrays import common_device, device_for
from targets.runtime.host import HOST
from topi.core.operator import Operator
from topi.dispatch.variants import afresh
from topi.testing.cases import Case
from topi.testing.generate import derived
from topi.testing.layouts import PLAIN
from topi.testing.runner import Outcome, run
from topi.testing.shrink import shrunk


class CheckError(Error, AssertionError):
    """A target does not compute what an operator's definition says."""

    arguments: tuple[Any, ...]
    """With `keywords`, the smallest failing call that was found, on NumPy's arrays."""
    keywords: dict[str, Any]
    chosen: Candidate
    """The implementation that ran it."""


@attrs.frozen
class Report:
    """What a check that passed ran. Each mapping counts inputs."""

    operator: str
    target: Target
    native: Mapping[str, int]
    """The inputs that the target ran, by the implementation's name, or ``definition``."""
    fallbacks: Mapping[str, int]
    """The inputs that left the target, by the reason."""

    def __str__(self) -> str:
        parts = [f"{count} by {name}" for name, count in self.native.items()]
        parts += [f"{count} fell back ({reason})" for reason, count in self.fallbacks.items()]
        total = sum(self.native.values()) + sum(self.fallbacks.values())
        return f"{self.operator} is right on '{self.target}' for {total} inputs: {', '.join(parts)}"


def check(
    op: Operator, /, *examples: Any, target: Target | str | None = None, **attributes: object
) -> Report:
    """Holds what `target` runs against the definition of `op`, on the examples and on harder inputs like them.

    ``check(op, x, w)`` gives the arguments of one call. If all of them are tuples, each is the arguments of a
    call: ``check(op, (x, w), (y, v))``. Other keywords go to every call. Without `target`, it is the one that the
    first call would run on. Raises `CheckError`, which is an `AssertionError`.
    """
    __tracebackhide__ = True
    if not isinstance(op, Operator):
        raise ArgumentError(f"check takes an operator, made by topi.operator, not {op!r}.")
    calls = examples if examples and all(type(example) is tuple for example in examples) else [examples]
    cases = [_example(op, call, attributes) for call in calls]
    target = _target_of(cases[0]) if target is None else Target(target)
    device = device_for(target, [])
    native, fallbacks = collections.Counter[str](), collections.Counter[str]()
    with afresh():
        for case in (harder for example in cases for harder in derived(example)):
            outcome = run(case, target, device)
            if outcome.problem is not None:
                raise _error(*shrunk(case, outcome, lambda smaller: run(smaller, target, device)), target)
            if outcome.fallback is not None:
                fallbacks[outcome.fallback] += 1
            else:
                native["definition" if outcome.chosen.key is None else outcome.chosen.name] += 1
    return Report(op.name, target, dict(native), dict(fallbacks))


def _example(op: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> Case:
    try:
        op.bound(args, kwargs)
    except ArgumentError as error:
        raise ArgumentError(
            f"{error} Give check the arguments of one call, or a tuple of arguments for each call."
        ) from None
    case = Case.of(op, args, kwargs)
    if case.arguments.has_tensors:
        raise ArgumentError("check takes arrays, not te tensors.")
    case.oracle  # noqa: B018  An example that the definition refuses is the caller's mistake, and no failure.
    return case


def _target_of(case: Case) -> Target:
    arrays = list(zip(case.definition.names, case.arguments.views, strict=True))
    if arrays and not (device := common_device(arrays)).is_host:
        return scope.entered_target() or device.target
    return Target.current() or HOST.target


def _error(case: Case, outcome: Outcome, target: Target) -> CheckError:
    chosen = outcome.chosen
    what = "the definition" if chosen.key is None else f"{chosen.name}, registered for {chosen.key!r},"
    lines = [
        f"{case.operator.name} is wrong on '{target}': {outcome.problem}",
        f"It ran {what} at {chosen.location}",
    ]
    lines += [f"  with {override}" for override in outcome.involved]
    if outcome.fallback is not None:
        lines.append(f"  after leaving the target: {outcome.fallback}")
    error = CheckError("\n".join([*lines, "The smallest failing input:", *_described(case)]))
    args, error.keywords = case.call([guarded.array for guarded in case.laid_out(HOST)])
    error.arguments, error.chosen, error.__cause__ = tuple(args), chosen, outcome.cause
    return error


class _Unquoted(str):
    __repr__ = str.__str__


def _described(case: Case) -> list[str]:
    names = case.definition.names
    args, kwargs = case.call([_Unquoted(name) for name in names])
    words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    lines = [f"  {case.operator.__name__}({', '.join(words)})"]
    for name, array, layout in zip(names, case.arrays, case.layouts, strict=True):
        strides = layout.strides(array.shape)
        where = f", with the strides {strides}" if strides != PLAIN.strides(array.shape) else ""
        where += f", {layout.offset * array.itemsize} bytes past an aligned address" if layout.offset else ""
        values = np.array2string(array, separator=", ", threshold=80, max_line_width=100)
        lines += [f"  {name}: {array.dtype}{list(array.shape)}{where}", textwrap.indent(values, "    ")]
    return lines
