"""`Operator`: a generic function whose implementations are tensor expressions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, overload

from genericfunc import ArgumentError, GenericFunc, Target, registry, resolution, scope
from genericfunc.function import Keys, When
from genericfunc.keys import checked_keys
from genericfunc.registry import Registration
from genericfunc.tracing import Call, record
from schedules import schedule_auto
from topi.eager.records import OperatorExplanation
from topi.eager.site import Site, bind_site
from topi.eager.variants import Histories
from topi.operators import keys
from topi.operators.arguments import Arguments
from topi.operators.implementations import Results, as_extern, implemented, remembering, results_of
from topi.operators.shapes import Shapes

Function = Callable[..., Any]

_AUTOMATIC = registry.describe_default(schedule_auto)
# An override that calls its own operator gets what it shadows.
_implementing: ContextVar[tuple[Registration, ...]] = ContextVar("topi.implementing", default=())


class Operator(GenericFunc[..., Any]):
    """Made by `operator`. On arrays it runs; on `te` tensors it gives tensors."""

    gives_views = False
    """Whether a result that only picks elements of an input at regular steps shares that input's memory."""

    def __init__(self, definition: Function, name: str | None = None, shapes: str | None = None) -> None:
        self._shapes = None if shapes is None else Shapes(shapes)
        super().__init__(definition, name)
        self._schedules = registry.Overrides(f"The schedule of {self.name}")

    def register(
        self,
        key_or_keys: Keys,
        func: Function | None = None,
        *,
        dtype: Any = None,
        layout: Any = None,
        when: When | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
    ) -> Any:
        """Adds another tensor expression for the operator, with the same shapes and dtypes.

        `dtype` is one or several, and every input must have one of them; `layout` is tested against the least
        regular input. `when` gets the call's arguments, with tensors that have no data in place of arrays.
        """
        when = keys.condition(dtype, layout, when)
        return super().register(key_or_keys, func, when=when, priority=priority, name=name, override=override)

    def register_kernel(
        self,
        key_or_keys: Keys,
        func: Function | None = None,
        *,
        dtype: Any = None,
        layout: Any = None,
        when: When | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
    ) -> Any:
        """As `register`, for a function that takes the target's own arrays, row-major.

        It returns the result; or, if it has a parameter ``out``, it fills that.
        """
        when, extra = keys.condition(dtype, layout, when), {"takes_arrays": True}

        def add(function: Function) -> Function:
            self._add(
                key_or_keys, function, when=when, priority=priority, name=name, override=override, extra=extra
            )
            return function

        return add if func is None else add(func)

    def register_schedule(
        self,
        key_or_keys: Keys,
        func: Function | None = None,
        *,
        dtype: Any = None,
        layout: Any = None,
        when: When | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
    ) -> Any:
        """As `register`, for a function from the list of the operator's outputs to their schedule.

        The operator is then compiled alone, never fused with what surrounds it.
        """
        when = keys.condition(dtype, layout, when)

        def add(function: Function) -> Function:
            added = registry.describe_overrides(
                key_or_keys, function, when=when, priority=priority, name=name
            )
            self._schedules.add(added, override=override)
            return function

        return add if func is None else add(func)

    def unregister(self, key: Keys, name: str | None = None) -> None:
        """Removes the implementation or the schedule of this name under `key` or, with no name, all of them."""
        for each in checked_keys(key):
            tables = [
                table
                for table in (self._overrides, self._schedules)
                if any(found.key == each and name in (None, found.name) for found in table.ranked)
            ]
            for table in tables or [self._overrides]:
                table.remove(each, name)

    def explain(self, /, *args: Any, **kwargs: Any) -> OperatorExplanation:
        """Says what this call would run, where and why. It compiles nothing, and runs nothing."""
        return Site(self).explain(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "histories"}

    @functools.cached_property
    def histories(self) -> Histories:
        return Histories()

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.fdefault)

    def name_of(self, place: int | str) -> str:
        """Of the parameter that takes the argument at this position, or with this keyword."""
        if isinstance(place, str):
            return place
        positional = [
            each.name for each in self.signature.parameters.values() if each.kind <= each.VAR_POSITIONAL
        ]
        return positional[min(place, len(positional) - 1)] if positional else "argument"

    def bound(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError as error:
            parameters = ", ".join(
                str(each).split(":")[0].split("=")[0] for each in self.signature.parameters.values()
            )
            raise ArgumentError(f"{self.name}({parameters}): {error}.") from None

    def defined(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Results:
        """What the operator means, for these tensors and attributes."""
        bound = self.bound(args, kwargs)
        if self._shapes is not None:
            bound.apply_defaults()
            self._shapes.check(self.name, bound.arguments)
        return results_of(self.name, self.fdefault, args, kwargs)

    def implemented(
        self, chosen: Registration, defined: Results, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Results:
        token = _implementing.set((*_implementing.get(), chosen))
        try:
            return implemented(self, chosen, defined, args, kwargs)
        finally:
            _implementing.reset(token)

    def schedules_for(self, target: Target) -> list[Registration]:
        return [*resolution.in_order(target, (), self._schedules.ranked), _AUTOMATIC]

    def on_tensors(self, arguments: Arguments) -> Any:
        """The definition's tensors. Scheduling them puts the implementation of its target in their place."""
        args, kwargs, around = arguments.args, arguments.kwargs, _implementing.get()
        defined = self.defined(args, kwargs)

        @functools.cache
        def results_on(target: Target, choices: object) -> Results | None:
            chain = [each for each in self._chain(target) if each.key is None or each not in around]
            chosen = resolution.first_accepting(chain, args, kwargs)
            record(Call(self.name, target, chosen.key, chosen.function))
            if resolution.first_accepting(self.schedules_for(target), args, kwargs).key is not None:
                return as_extern(self.__name__, self, defined, args, kwargs)
            token = _implementing.set(around)
            try:
                return None if chosen.key is None else self.implemented(chosen, defined, args, kwargs)
            finally:
                _implementing.reset(token)

        def choose() -> Results | None:
            target = scope.current_target()
            return None if target is None else results_on(target, scope.choices())

        return defined.packed(remembering(defined, choose).tensors)

    def _bind(self) -> Function:
        return bind_site(self)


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
