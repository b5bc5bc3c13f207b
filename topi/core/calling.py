"""Hands a call's arguments to an override, however the caller spelled them."""

import contextlib
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from genericfunc import signatures

Function = Callable[..., object]

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def options_unknown_to(function: Function, defined: inspect.Signature) -> dict[str, object]:
    """The definition's keyword-only parameters that `function` cannot take, with their defaults.

    An operator gains parameters only of this kind, so these are what an older override has never heard of.
    """
    options = {
        name: option.default
        for name, option in defined.parameters.items()
        if option.kind is option.KEYWORD_ONLY
    }
    try:
        own = signatures.of(function).parameters if options else {}
    except (TypeError, ValueError):
        return {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values()):
        return {}
    return {name: default for name, default in options.items() if name not in own}


def takes_options(defined: inspect.Signature, kwargs: Mapping[str, Any], *functions: Function) -> bool:
    """Whether these functions can take each option that a call changes from its default."""
    return all(
        name not in kwargs or _is_default(kwargs[name], default)
        for function in (functions if kwargs else ())
        for name, default in options_unknown_to(function, defined).items()
    )


def without_unknown_defaults(
    function: Function, defined: inspect.Signature, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """`kwargs`, less the options that `function` cannot take and that have their defaults."""
    unknown = options_unknown_to(function, defined) if kwargs else {}
    return {
        name: value
        for name, value in kwargs.items()
        if not (name in unknown and _is_default(value, unknown[name]))
    }


def _is_default(value: object, default: object) -> bool:
    return isinstance(value, type(default)) and bool(value == default)


def as_taken_by(
    function: Function,
    defined: inspect.Signature,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The arguments of a call with the signature `defined`, for a function with one of its own.

    A keyword that `function` does not name is passed by position. A parameter that it names, and that the caller
    left out, gets the definition's default, so that no override has to repeat that or can change it.
    """
    kwargs = without_unknown_defaults(function, defined, kwargs)
    try:
        own, bound = signatures.of(function), defined.bind(*args, **kwargs)
    except (TypeError, ValueError):
        return args, kwargs
    by_name = {name for name, parameter in own.parameters.items() if parameter.kind in _BY_NAME}
    omitted = {
        name: parameter.default
        for name, parameter in defined.parameters.items()
        if name in by_name and name not in bound.arguments and parameter.default is not parameter.empty
    }
    for positional, keywords in ((args, kwargs), (bound.args, bound.kwargs)):
        with contextlib.suppress(TypeError):
            taken = own.bind_partial(*positional, **keywords).arguments
            defaults = {name: value for name, value in omitted.items() if name not in taken}
            own.bind(*positional, **keywords, **defaults, **dict.fromkeys(by_name & {"out"}))
            return positional, {**keywords, **defaults}
    return args, kwargs


def name_of(signature: inspect.Signature, place: int | str) -> str:
    """The name of the parameter that takes the argument at this position, or with this keyword."""
    if isinstance(place, str):
        return place
    positional = [name for name, own in signature.parameters.items() if own.kind <= own.VAR_POSITIONAL]
    return positional[min(place, len(positional) - 1)] if positional else "argument"


def names_of(signature: inspect.Signature, places: Sequence[int | str]) -> list[str]:
    """Names the arrays in the arguments at these places. Those that share a parameter are numbered."""
    names = [name_of(signature, place) for place in places]
    counts, serials = Counter(names), defaultdict(itertools.count)  # type: ignore[var-annotated]
    return [name if counts[name] == 1 else f"{name}[{next(serials[name])}]" for name in names]
