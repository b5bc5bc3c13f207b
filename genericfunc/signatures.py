"""Reads and copies signatures. From Python 3.14 annotations are lazy, and may name what is not there."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations


def of(function: Callable[..., Any]) -> inspect.Signature:
    """Do as `inspect.signature`, but tolerate a name that is imported only for type checkers."""
    if sys.version_info >= (3, 14):
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def stand_for(wrapper: Callable[..., Any], function: Callable[..., Any]) -> None:
    """Give an object the function's name, docstring and annotations, but none of its own attributes."""
    functools.update_wrapper(wrapper, function, updated=())
    if sys.version_info >= (3, 14):
        # That copied only their recipe, which an object that is no function never follows.
        with contextlib.suppress(TypeError):
            try:
                wrapper.__annotations__ = get_annotations(function)
            except Exception:
                wrapper.__annotations__ = get_annotations(function, format=Format.STRING)
