"""The tree of choices that were made for a call: its implementation and schedule, and those of the operators inside."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from genericfunc import Target, scope
from genericfunc.registry import Registration
from genericfunc.tracing import GenericCall
from schedules import te
from topi.core.code import is_ours
from topi.core.operator import Operator, in_progress, within

_serials = itertools.count()


@attrs.frozen(kw_only=True)
class Choice:
    """What runs one call of an operator. A key is None where nothing overrides the default."""

    operator: str
    target: str
    key: str | None
    implementation: str
    schedule_key: str | None = None
    schedule: str = ""
    """The name of its schedule. It is empty in a module that the first release saved."""
    hooks: tuple[str, ...] = ()
    """In a module, the schedule hooks for which an override from another package ran."""
    is_tuned: bool = False
    inner: tuple[Choice, ...] = ()
    """The choices for the operators that its implementation calls, in the order of the calls."""
    node: str = ""
    """The name of the graph's node, if the call is one."""
    call: GenericCall | None = attrs.field(default=None, eq=False, repr=False)
    """As a trace records it; None in a module that was loaded."""

    @property
    def is_overridden(self) -> bool:
        """Whether an override of an implementation or of a schedule runs anywhere in the tree."""
        return bool(self.key or self.schedule_key or self.hooks) or any(
            choice.is_overridden for choice in self.inner
        )

    def lines(self) -> Iterator[str]:
        """One for each call in the tree, indented by its depth."""
        text = "its definition" if self.key is None else f"{self.implementation} [{self.key}]"
        if self.schedule_key is not None:
            text += f", scheduled by {self.schedule or 'an override'} [{self.schedule_key}]"
        if self.hooks:
            text += f", scheduled by an override of {' and '.join(self.hooks)}"
        yield f"{self.operator}: {text}{', as tuned' * self.is_tuned}"
        yield from (f"  {line}" for choice in self.inner for line in choice.lines())


def overridden_hooks(calls: Iterable[GenericCall]) -> tuple[str, ...]:
    """The names of the schedule hooks for which another package's override ran."""
    foreign = (
        call for call in calls if call.key and not is_ours(getattr(call.implementation, "__module__", None))
    )
    return tuple(dict.fromkeys(call.name for call in foreign if call.name.startswith("schedule")))


def choice_of(
    operator: Operator,
    target: Target,
    chosen: Registration,
    scheduler: Registration,
    is_tuned: bool = False,
    inner: tuple[Choice, ...] = (),
    node: str = "",
) -> Choice:
    return Choice(
        operator=operator.name,
        target=str(target),
        key=chosen.key,
        implementation=chosen.name,
        schedule_key=scheduler.key,
        schedule=scheduler.name,
        is_tuned=is_tuned,
        inner=inner,
        node=node,
        call=GenericCall(operator.name, target, chosen.key, chosen.function),
    )


class Resolved(NamedTuple):
    """What an inner call comes to on one target."""

    tensors: Sequence[te.Tensor] | None
    """What replaces the tensors that the call gave; None if they stay."""
    choice: Choice
    sources: Sequence[te.Tensor]
    """The caller's tensors that it depends on."""


class InnerCall(abc.ABC):
    """A call of an operator on tensors. It is resolved once for each target and each set of registrations."""

    def __init__(self, operator: Operator) -> None:
        self.serial, self._operator, self._around = next(_serials), operator, in_progress.get()
        self._resolved: dict[Hashable, Resolved] = {}

    def implementation(self) -> Sequence[te.Tensor] | None:
        target = scope.current_target()
        return None if target is None else self.on(target).tensors

    def on(self, target: Target) -> Resolved:
        if (key := (target, scope.choices())) not in self._resolved:
            with within(self._around):
                self._resolved[key] = self._resolve(target)
        return self._resolved[key]

    @abc.abstractmethod
    def _resolve(self, target: Target) -> Resolved: ...


def inner_choices(
    target: Target, outputs: Iterable[te.Tensor], inputs: Iterable[te.Tensor] = ()
) -> tuple[Choice, ...]:
    """The choices for the calls that compute `outputs` from `inputs`. Call it inside `target`."""
    found: dict[int, Choice] = {}
    seen, pending = set(inputs), list(outputs)
    while pending:
        if (tensor := pending.pop()) in seen:
            continue
        seen.add(tensor)
        if tensor.op.calls and isinstance(call := tensor.op.calls[0][0], InnerCall):
            _, found[call.serial], sources = call.on(target)
            pending += sources
        else:
            pending += tensor.op.input_tensors
    return tuple(found[serial] for serial in sorted(found))
