"""Reads an operator and its arguments from the words of a command line."""

import ast
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import topi
from genericfunc import ArgumentError, InvalidValueError, UnknownNameError
from genericfunc.errors import close_names
from schedules.ir import dtypes
from topi.operators.definition import Operator

_ARRAY = re.compile(r"(\w+)\[([^\]]*)\]")


def operator_named(word: str) -> Operator:
    """``matmul``, ``topi.matmul`` or ``module:name``."""
    home, _, name = word.rpartition(":")
    module = _imported(home) if home else topi
    operators = {key: each for key, each in vars(module).items() if isinstance(each, Operator)}
    if (found := operators.get(name.removeprefix("topi."))) is None:
        raise UnknownNameError(
            f"{module.__name__} has no operator {name!r}. {close_names(name, list(operators))}"
        )
    return found


def call_of(words: Sequence[str]) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments."""
    args, kwargs = [], {}
    for word in words:
        name, is_named, text = word.partition("=")
        if not (is_named and name.isidentifier()):
            args.append(_value(word))
        elif name in kwargs:
            raise ArgumentError(f"{name}= is given twice.")
        else:
            kwargs[name] = _value(text)
    return args, kwargs


def _imported(name: str) -> Any:
    if os.getcwd() not in sys.path:  # ``python -m`` looks there, and an installed script does not.
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InvalidValueError(
            f"The module {name!r} cannot be imported: {type(error).__name__}: {error}"
        ) from error


def _value(text: str) -> Any:
    if text.endswith(".npy"):
        try:
            return np.lib.format.open_memmap(text, mode="r")  # It reads no data, and never unpickles.
        except Exception as error:
            raise InvalidValueError(f"{text} cannot be read as an array: {error}") from error
    if match := _ARRAY.fullmatch(text):
        return _zeros(text, *match.groups())
    if (
        text.startswith("[")
        and (arrays := [*_ARRAY.finditer(text)])
        and not _ARRAY.sub("", text).strip("[], ")
    ):
        return [_value(each.group()) for each in arrays]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if text.isidentifier():  # The shell has taken its quotes.
            return float(text) if text in ("inf", "nan") else text
        raise InvalidValueError(
            f"{text!r} is not an array such as float32[128,64], a .npy file or a Python literal."
        ) from None


def _zeros(text: str, dtype: str, sizes: str) -> Any:
    known = dtypes.to_numpy(dtypes.named(dtype))
    try:
        return np.zeros([int(each) for each in sizes.split(",") if each.strip()], known)
    except (ValueError, MemoryError, OverflowError) as error:
        raise InvalidValueError(f"There can be no array {text}: {error}") from None
