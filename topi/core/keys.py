"""The dispatch key of a call, and the conditions with which registrations filter on it."""

import inspect
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target
from genericfunc.errors import close_names
from genericfunc.explanation import Candidate
from genericfunc.function import When
from genericfunc.registry import Registration
from genericfunc.resolution import Refusal
from schedules.ir import dtypes
from schedules.ir.symbols import as_number
from schedules.te import tensor as dense
from topi.core import csr
from topi.core.arguments import Arguments
from topi.core.calling import as_taken_by
from topi.core.code import is_followed
from topi.core.pytree import tree_map

LAYOUTS = (*dense.LAYOUTS, csr.LAYOUT)


@attrs.frozen
class DispatchKey:
    """What a call is dispatched on, beside its target. `dtypes` and `layouts` have an entry for each input."""

    operator: str
    device: str
    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    recorded: bool = False
    """Whether the call is recorded for a gradient."""

    @property
    def layout(self) -> str:
        """The least regular of the inputs' layouts."""
        return _least_regular(self.layouts)

    def __str__(self) -> str:
        text = f"{self.operator} on {self.device}, {' '.join(self.dtypes) or 'no inputs'}, {self.layout}"
        return f"{text}, recorded" if self.recorded else text


def inputs_of(arguments: Arguments) -> list[tuple[dense.Tensor, str]]:
    """The tensor and the layout of each input. A sparse matrix is one input, for which its values stand."""
    firsts = {first for first, _ in arguments.sparse}
    return [
        (tensor, csr.LAYOUT if place in firsts else tensor.layout)
        for place, tensor in enumerate(arguments.arrays)
        if firsts.isdisjoint((place - 1, place - 2))
    ]


def _least_regular(layouts: Iterable[str]) -> str:
    return max(layouts, key=LAYOUTS.index, default=LAYOUTS[0])


@attrs.frozen
class Filter:
    """A `when` that first tests the key. It is called with tensors, which have no data, in place of arrays."""

    dtypes: tuple[str, ...]
    layouts: tuple[str, ...]
    when: When | None
    signature: inspect.Signature

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        inputs = inputs_of(Arguments(args, kwargs))
        for tensor, _ in inputs if self.dtypes else ():
            if tensor.dtype not in self.dtypes:
                return Refusal(f"it takes {' or '.join(self.dtypes)}, and {tensor.name!r} is {tensor.dtype}")
        if self.layouts and (layout := _least_regular(own for _, own in inputs)) not in self.layouts:
            return Refusal(f"it takes the layout {' or '.join(self.layouts)}, not {layout}")
        if self.when is None:
            return True
        if is_followed(self.when):
            args, kwargs = tree_map(as_number, (args, kwargs))
        positional, keywords = as_taken_by(self.when, self.signature, args, kwargs)
        return self.when(*positional, **keywords)


def condition(
    dtype: object, layout: object, when: When | None, signature: inspect.Signature, cost: object = None
) -> Filter | None:
    """One `when` for a registration's `dtype=`, `layout=` and `when=`."""
    if when is not None and not callable(when):
        raise ArgumentError(f"when= is a function of the call's arguments, not {when!r}.")
    if cost is not None and cost is not True and not callable(cost):
        checked_ratio(cost, "cost= is True, a function of the call's arguments, or")
    # One with a cost may not run either, so it clashes with no other of its key and priority.
    if dtype is None and layout is None and when is None and cost is None:
        return None
    layouts = tuple(str(spelling).replace("-", "_") for spelling in _listed(layout))
    for unknown in (name for name in layouts if name not in LAYOUTS):
        raise InvalidValueError(f"There is no layout {unknown!r}. {close_names(unknown, LAYOUTS)}")
    return Filter(tuple(map(dtypes.named, _listed(dtype))), layouts, when, signature)


def passed_over(rejected: Iterable[Candidate], target: Target, reason: str) -> tuple[Candidate, ...]:
    """With the true `reason` for those that a call left out, although the target has their key."""
    return tuple(
        attrs.evolve(candidate, reason=reason)
        if candidate.key in target.keys and candidate.reason.startswith("the target has no key")
        else candidate
        for candidate in rejected
    )


def _listed(value: object) -> list[object]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return [] if value is None else list(value) if isinstance(value, tuple | list) else [value]


def cost_of(registration: Registration) -> Any:
    return registration.extra.get("cost")


def deciders_of(*registrations: Registration) -> list[Callable[..., object]]:
    """The functions that they were given as ``when=`` and ``cost=``."""
    found: list[Callable[..., object]] = []
    for registration in registrations:
        when = registration.when
        found += filter(callable, (when.when if isinstance(when, Filter) else when, cost_of(registration)))
    return found


def checked_ratio(value: Any, what: str) -> Any:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not value > 0:
        raise (InvalidValueError if is_number else ArgumentError)(
            f"{what} a positive number, the time relative to the definition's; not {value!r}."
        )
    return value
