"""`Operator`: a generic function whose implementations are tensor expressions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, overload

import attrs

from genericfunc import ArgumentError, GenericFunc, Target, registry, resolution, scope, signatures
from genericfunc.function import Keys, When
from genericfunc.keys import checked_keys
from genericfunc.origins import Run
from genericfunc.registry import Registration
from schedules import schedule_auto
from topi.core import keys
from topi.core.shapes import Shapes

if TYPE_CHECKING:
    from topi.dispatch.explanation import OperatorExplanation

Function = Callable[..., Any]
Cost = float | Callable[..., float] | None
F = TypeVar("F", bound=Function)

_AUTOMATIC = registry.describe_default(schedule_auto)

in_progress: ContextVar[tuple[Registration, ...]] = ContextVar("topi.in_progress", default=())
"""The overrides around this call. Calling the operator in one runs the next-best implementation."""
within = functools.partial(scope.assigned, in_progress)


class Operator(GenericFunc[..., Any]):
    """Made by `operator`. On arrays it runs; on `te` tensors it gives tensors."""

    gives_views = False
    """Internal: set where a result that only picks an input's elements at regular steps shares its memory."""
    chooses_by_constants = False
    """Internal: set where a module is to show the data of constant inputs to the `when` of each override."""
    # `topi.wiring` sets this, and `_bind`.
    _explain_call: ClassVar[Callable[[Operator, Sequence[object], dict[str, object]], OperatorExplanation]]

    def __init__(self, definition: Function, name: str | None = None, shapes: str | None = None) -> None:
        self.shapes = None if shapes is None else Shapes(shapes)
        """Internal: what checks its inputs."""
        super().__init__(definition, name)
        self._schedules = registry.OverrideTable(f"The schedule of {self.name}")
        self._gradients = registry.OverrideTable(f"The gradient of {self.name}")
        self._gradient: Function | None = None
        self._declared = definition

    if TYPE_CHECKING:  # So that a field which holds an operator is not taken for a method.

        def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...

    def register(
        self,
        key_or_keys: Keys,
        func: Function | None = None,
        *,
        dtype: object = None,
        layout: object = None,
        when: When | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
        cost: Cost = None,
    ) -> Any:
        """Adds another tensor expression for the operator, with the same shapes and dtypes.

        `dtype` is one or several, and every input must have one of them; `layout` is tested against the least
        regular input. `when` gets the call's arguments, with tensors that have no data in place of arrays.

        Without `cost` it wins outright. With it, it competes: `cost` is its time relative to the definition's, a
        function of the call's arguments that gives that, or True to have the cost model estimate it.
        """
        when, extra = keys.condition(dtype, layout, when, self.signature, cost), {"cost": cost}
        return _added(
            self._overrides, key_or_keys, func, override, when=when, priority=priority, name=name, extra=extra
        )

    def register_kernel(
        self,
        key_or_keys: Keys,
        func: Function | None = None,
        *,
        dtype: object = None,
        layout: object = None,
        when: When | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
        cost: Cost = None,
    ) -> Function:
        """As `register`, for a function that takes the target's own arrays, row-major.

        It returns the result; or, if it has a parameter ``out``, it fills that.
        """
        when = keys.condition(dtype, layout, when, self.signature, cost)
        extra = {"cost": cost, "takes_arrays": True}
        return _added(
            self._overrides, key_or_keys, func, override, when=when, priority=priority, name=name, extra=extra
        )

    def register_schedule(
        self,
        key_or_keys: Keys,
        func: Function | None = None,
        *,
        dtype: object = None,
        layout: object = None,
        when: When | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
    ) -> Any:
        """As `register`, for a function from the list of the operator's outputs to their schedule.

        The operator is then compiled alone, never fused with what surrounds it.
        """
        when = keys.condition(dtype, layout, when, self.signature)
        return _added(self._schedules, key_or_keys, func, override, when=when, priority=priority, name=name)

    def register_gradient(
        self,
        rule: Function | None = None,
        *,
        key: Keys | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
    ) -> Any:
        """Sets the gradient rule, or with `key` overrides it on those targets. Without `rule`, it is a decorator.

        The rule gets the result's gradient, the result, and the call's arguments with their defaults. For each
        array, in order or in a dict by parameter, it gives a gradient, None, or a function that computes one.
        """

        def add(function: Function) -> Function:
            if not callable(function):
                raise ArgumentError(f"A gradient rule is a function, not {function!r}. A key goes in key=.")
            if key is not None:
                return _added(self._gradients, key, function, override, priority=priority, name=name)
            self._gradient = function
            scope.invalidate()  # What `jit` has compiled holds the old rule.
            return function

        return add if rule is None else add(rule)

    def gradients_for(self, target: Target) -> Iterator[tuple[str | None, Function]]:
        """Internal: the keys and the rules from `register_gradient` that apply on `target`, best first."""
        for entry in resolution.in_order(target, (), self._gradients.ranked):
            yield entry.key, entry.function
        if self._gradient is not None:
            yield None, self._gradient

    def unregister(self, key: Keys, name: str | None = None) -> None:
        """Removes the implementation, schedule or gradient rule of this name under `key`; with no name, all."""
        for checked in checked_keys(key):
            tables = self._overrides, self._schedules, self._gradients
            for table in [table for table in tables if table.removable(checked, name)] or tables[:1]:
                table.remove(checked, name)

    def explain(self, /, *args: object, **kwargs: object) -> OperatorExplanation:
        """Says what this call would run, where and why. It compiles nothing, and runs nothing."""
        return self._explain_call(args, kwargs)

    def set_default(self, func: F, allow_override: bool = True) -> F:
        """Replaces the definition."""
        super().set_default(func, allow_override)
        vars(self).pop("signature", None)
        return func

    @property
    def is_redefined(self) -> bool:
        """Internal: whether `set_default` has replaced the definition that it was declared with."""
        return self.fdefault is not self._declared

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        for cached in ("_variants", "signature"):
            state.pop(cached, None)
        for name, table in (("_schedules", self._schedules), ("_gradients", self._gradients)):
            portable = [attrs.evolve(entry, run=Run(entry.run.module)) for entry in table.ranked]
            state[name] = registry.OverrideTable(table.name, portable)
        return state

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """Internal: the definition's."""
        return signatures.of(self.fdefault)

    def bound(self, args: Sequence[object], kwargs: Mapping[str, object]) -> inspect.BoundArguments:
        """Internal: the arguments by parameter. Raises `ArgumentError` if they do not fit."""
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError as error:
            parameters = ", ".join(
                str(parameter).split(":")[0].split("=")[0] for parameter in self.signature.parameters.values()
            )
            raise ArgumentError(f"{self.name}({parameters}): {error}.") from None

    def candidates(self, target: Target | None) -> tuple[list[Registration], list[Registration]]:
        """Internal: the implementations and the schedules that apply, each best first with the default last."""
        around = in_progress.get()
        implementations = [entry for entry in self._chain(target) if entry.key is None or entry not in around]
        return implementations, [*resolution.in_order(target, (), self._schedules.ranked), _AUTOMATIC]


def _added(
    table: registry.OverrideTable, key_or_keys: Keys, func: Function | None, override: bool, **options: Any
) -> Function:
    """Registers `func` and returns it. Without `func`, it returns a decorator that does."""
    checked = checked_keys(key_or_keys)

    def add(function: Function) -> Function:
        table.add(registry.describe_overrides(checked, function, **options), override=override)
        return function

    return add if func is None else add(func)


@overload
def operator(definition: Function, /, *, name: str | None = None, shapes: str | None = None) -> Operator: ...
@overload
def operator(*, name: str | None = None, shapes: str | None = None) -> Callable[[Function], Operator]: ...
def operator(
    definition: Function | None = None, /, *, name: str | None = None, shapes: str | None = None
) -> Any:
    """Makes an operator of a function from `te` tensors and attributes to tensors.

    Arrays, and lists of them, reach it as tensors, and all else unchanged. `shapes`, such as ``"n d, d"``,
    checks the inputs. The operator also takes ``out=``.
    """
    if definition is None:
        return functools.partial(Operator, name=name, shapes=shapes)
    return Operator(definition, name, shapes)
