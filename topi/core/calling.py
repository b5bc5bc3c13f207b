"""Hands a call's arguments to an override, however the caller spelled them."""

import contextlib
import inspect
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from genericfunc import signatures

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def as_taken_by(
    function: Callable[..., Any], defined: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """The arguments of a call with the signature `defined`, for a function with one of its own.

    A keyword that `function` does not name is passed by position. A parameter that it names, and that the caller
    left out, gets the definition's default, so that no override has to repeat that or can change it.
    """
    try:
        own, bound = signatures.of(function), defined.bind(*args, **kwargs)
    except (TypeError, ValueError):
        return args, kwargs
    by_name = {name for name, each in own.parameters.items() if each.kind in _BY_NAME}
    omitted = {
        name: each.default
        for name, each in defined.parameters.items()
        if name in by_name and name not in bound.arguments and each.default is not each.empty
    }
    for positional, keywords in ((args, kwargs), (bound.args, bound.kwargs)):
        with contextlib.suppress(TypeError):
            taken = own.bind_partial(*positional, **keywords).arguments
            defaults = {name: value for name, value in omitted.items() if name not in taken}
            own.bind(*positional, **keywords, **defaults, **dict.fromkeys(by_name & {"out"}))
            return positional, {**keywords, **defaults}
    return args, kwargs


def name_of(signature: inspect.Signature, place: int | str) -> str:
    """Of the parameter that takes the argument at this position, or with this keyword."""
    if isinstance(place, str):
        return place
    positional = [each.name for each in signature.parameters.values() if each.kind <= each.VAR_POSITIONAL]
    return positional[min(place, len(positional) - 1)] if positional else "argument"


def names_of(signature: inspect.Signature, places: Sequence[int | str]) -> list[str]:
    """For arrays in the arguments at these places. Those that share a parameter are numbered."""
    names = [name_of(signature, place) for place in places]
    counts, serials = Counter(names), defaultdict(itertools.count)  # type: ignore[var-annotated]
    return [name if counts[name] == 1 else f"{name}[{next(serials[name])}]" for name in names]
