"""`GenericFunc`: a function whose implementation is chosen by the current target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType, SimpleNamespace
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    ParamSpec,
    Self,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

import attrs

from genericfunc import pickling, plugins, registry, resolution, scope, signatures
from genericfunc.errors import ArgumentError, InvalidValueError, RegistrationError, UnknownNameError
from genericfunc.explanation import Explanation
from genericfunc.hitpath import Dispatcher, keep_vectorcall
from genericfunc.keys import checked_keys
from genericfunc.locking import LOCK
from genericfunc.origins import current_run, name_of, path_of
from genericfunc.registry import Registration
from genericfunc.target import Target, TargetLike, plugin_names
from genericfunc.tracing import is_tracing

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Keys = str | Iterable[str]
When = Callable[..., object]


class RegisterOptions(TypedDict, total=False):
    """The keywords of `register`."""

    when: When | None
    priority: int
    name: str | None
    override: bool


class GenericFunc(Dispatcher, Generic[P, R]):
    """A function with a default implementation and overrides for the keys of targets.

    A call tries the scoped overrides, innermost first; then the target's keys from left to right, and within
    a key the overrides by falling priority and then by name; then the default. The first whose `when`
    holds runs.

    A subclass changes what a call does by overriding `_bind`, and builds on `_add` and `_chain`.
    It must not define `__call__`, `__eq__` or `__hash__`, which would slow or confuse the cache.
    """

    name: str
    """What `GenericFunc.get` finds it by."""
    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R]

    def __init__(self, default: Callable[P, R], name: str | None = None) -> None:
        described = registry.describe_default(default)
        self.__module__, self.__qualname__ = path_of(default)
        self.__name__ = name_of(default)
        # A generic function's own attributes are its state, which must not pass to one that wraps it.
        signatures.stand_for(self, default)
        self.name = f"{self.__module__}.{self.__qualname__}" if name is None else _checked_name(name)
        self._own_default = described
        self._overrides = registry.define(self.name, self, described)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        keep_vectorcall(cls)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

        @overload
        def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
        @overload
        def __get__(
            self: GenericFunc[Concatenate[Any, Q], R], instance: object, owner: type | None = None, /
        ) -> Callable[Q, R]: ...
        def __get__(self, instance: object, owner: type | None = None, /) -> Any: ...

    @staticmethod
    def get(name: str) -> GenericFunc[..., Any]:
        """Return the generic function of this name."""
        function: GenericFunc[..., Any] = registry.find(name)
        return function

    @overload
    def register(
        self, key_or_keys: Keys, func: None = None, **options: Unpack[RegisterOptions]
    ) -> Callable[[F], F]: ...
    @overload
    def register(self, key_or_keys: Keys, func: F, **options: Unpack[RegisterOptions]) -> F: ...
    def register(
        self,
        key_or_keys: Keys,
        func: Callable[..., Any] | None = None,
        *,
        when: When | None = None,
        priority: int = 0,
        name: str | None = None,
        override: bool = False,
    ) -> Any:
        """Add an override for one key or several, and give back `func`. Without `func`, it is a decorator.

        `when` is given each call's arguments and says whether the override applies. Two overrides with one
        key, one priority and no `when` are an error, unless `override=True` asks to replace the first.
        """
        keys = checked_keys(key_or_keys)

        def add(function: F) -> F:
            self._add(keys, function, when=when, priority=priority, name=name, override=override)
            return function

        return add if func is None else add(func)

    def unregister(self, key: Keys, name: str | None = None) -> None:
        """Remove the override of this name under `key` or, with no name, all but the built-in ones."""
        self._overrides.remove(key, name)

    @contextmanager
    def scoped(self, key: Keys, func: F) -> Iterator[F]:
        """Override `key` for this thread or task alone, above every registration, until the block ends."""
        override = self, registry.describe_overrides(key, func, scoped=True)
        scope.enter_override(override)
        try:
            yield func
        finally:
            scope.leave_override(override)

    @property
    def fdefault(self) -> Callable[P, R]:
        """The implementation that runs when no override applies."""
        return self._default.function

    def set_default(self, func: F, allow_override: bool = True) -> F:
        """Replace the default, and give back `func`."""
        new = attrs.evolve(registry.describe_default(func), run=current_run())
        with LOCK:
            old = self._own_default
            if not allow_override:
                raise RegistrationError(f"{self.name} already has the default {old.name} at {old.location}.")
            self._own_default = new
            scope.invalidate()
            effect = "overrides", f"the default of {self.name}"
            plugins.on_failure(lambda: setattr(self, "_own_default", old), effect)
        return func

    @property
    def dispatch_dict(self) -> Mapping[str, Callable[..., Any]]:
        """A read-only snapshot of the best-ranked override under each key."""
        ranked = self._overrides.ranked
        return MappingProxyType({str(override.key): override.function for override in reversed(ranked)})

    def resolve(
        self, target: TargetLike | None = None, *, after: Callable[..., Any] | None = None
    ) -> Callable[P, R]:
        """Return what a call under `target`, or else the current one, would run; it still tests `when`.

        With `after`, return what that override shadows, so that an override can hand a call on.
        """
        target = scope.current_target() if target is None else Target(target)
        chain = self._chain(target)
        return resolution.as_callable(chain if after is None else self._shadowed(chain, after, target))

    def explain(self, /, *args: object, **kwargs: object) -> Explanation:
        """Say what this call would run and why not the others. It runs conditions, but no implementation."""
        target, overrides = scope.current_target(), [*scope.scoped_overrides(self), *self._overrides.ranked]
        chosen, rejected = resolution.judge(target, self._chain(target), overrides, args, kwargs)
        warnings = plugins.failures(plugin_names(target)) if target else ()
        return Explanation(self.name, target, chosen, rejected, warnings)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        return pickling.reduce(self)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes that a pickle by value carries. A subclass leaves its caches out."""
        private = ("_carriers", "_is_copy", "_overrides", "_own_default", "_serial")
        return {name: value for name, value in vars(self).items() if name not in private}

    @property
    def _default(self) -> Registration:
        amendment = scope.current_overrides().amended.get(self.name)
        return (amendment and amendment.default) or self._own_default

    @functools.cached_property
    def _carriers(self) -> SimpleNamespace:
        return pickling.carriers(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _bind(self) -> Callable[..., Any]:
        """Return what calls are to run, with their own arguments, for as long as the current choices hold.

        It is called on a cache miss, in the caller's context. The result may depend on the current target,
        on the overrides of any function, and on `is_tracing()`; on nothing else.
        """
        target = scope.current_target()
        chain = self._chain(target)
        if is_tracing():
            return resolution.as_traced_callable(chain, self.name, target)
        return resolution.as_callable(chain)

    def _miss(self) -> Callable[..., Any]:
        return scope.fill(self, self._bind)

    def _add(
        self, keys: Keys, function: Callable[..., Any], *, override: bool = False, **options: Any
    ) -> None:
        """Register `function`. The option `extra` comes back on the `Registration` that `_chain` returns."""
        self._overrides.add(registry.describe_overrides(keys, function, **options), override=override)

    def _chain(self, target: Target | None) -> list[Registration]:
        """Return what applies to `target`, best first and ending with the default."""
        overrides = resolution.in_order(target, scope.scoped_overrides(self), self._overrides.ranked)
        return [*overrides, self._default]

    def _shadowed(
        self, chain: list[Registration], after: Callable[..., Any], target: Target | None
    ) -> list[Registration]:
        functions = [link.function for link in chain[:-1]]
        if after not in functions:
            where = f"the target '{target}'" if target else "a call with no target"
            raise UnknownNameError(f"{name_of(after)} is no override of {self.name} for {where}.")
        position = functions.index(after)
        # One function under two of the target's keys has had its turn; a second would never end.
        passed = [after, *(link.function for link in chain[:position] if link.when is None)]
        return [*(link for link in chain[position + 1 : -1] if link.function not in passed), chain[-1]]


keep_vectorcall(GenericFunc)


@overload
def generic_func(default_or_name: Callable[P, R], /, *, name: str | None = None) -> GenericFunc[P, R]: ...
@overload
def generic_func(
    default_or_name: str | None = None, /, *, name: str | None = None
) -> Callable[[Callable[P, R]], GenericFunc[P, R]]: ...
def generic_func(default_or_name: Any = None, /, *, name: str | None = None) -> Any:
    """Make a `GenericFunc` whose default is the decorated function.

    `@generic_func` names it `module.qualname`, and `@generic_func("name")` gives it a name of your choice.
    """
    if default_or_name is not None and not isinstance(default_or_name, str):
        return GenericFunc(default_or_name, name)
    return functools.partial(GenericFunc, name=name if default_or_name is None else default_or_name)


@overload
def register(
    function_name: str, key_or_keys: Keys, func: None = None, **options: Unpack[RegisterOptions]
) -> Callable[[F], F]: ...
@overload
def register(function_name: str, key_or_keys: Keys, func: F, **options: Unpack[RegisterOptions]) -> F: ...
def register(
    function_name: str,
    key_or_keys: Keys,
    func: Callable[..., Any] | None = None,
    *,
    when: When | None = None,
    priority: int = 0,
    name: str | None = None,
    override: bool = False,
) -> Any:
    """Do `GenericFunc.register` for the function of this name, which need not be defined yet."""
    _checked_name(function_name)
    keys = checked_keys(key_or_keys)

    def add(function: F) -> F:
        added = registry.describe_overrides(
            keys, function, when=when, priority=priority, name=name, by_name=True
        )
        with LOCK:
            registry.overrides_of(function_name).add(added, override=override)
        return function

    return add if func is None else add(func)


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise ArgumentError(f"The name of a generic function is a string, not {name!r}.")
    if not name:
        raise InvalidValueError("The name of a generic function cannot be empty.")
    return name
