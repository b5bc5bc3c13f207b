"""Reads an operator or a function, and its arguments, from the words of a command line."""

import ast
import contextlib
import importlib
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import numpy.typing as npt

import topi
from genericfunc import ArgumentError, Error, InvalidValueError, UnknownNameError
from genericfunc.errors import close_names
from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Var
from topi.core.operator import Operator

_ARRAY = re.compile(r"(\w+)\[([^\]]*)\]")


def operator_named(word: str) -> Operator:
    """Finds the operator that is spelled ``matmul``, ``topi.matmul`` or ``module:name``."""
    home, _, name = word.rpartition(":")
    module = _imported(home) if home else topi
    if isinstance(found := getattr(module, name.removeprefix("topi."), None), Operator):
        return found
    names = {*vars(module), *getattr(module, "__all__", ())}
    known = [key for key in names if isinstance(getattr(module, key, None), Operator)]
    raise UnknownNameError(f"{module.__name__} has no operator {name!r}. {close_names(name, known)}")


@contextlib.contextmanager
def users_code(name: str) -> Iterator[None]:
    """A definition or a model may refuse in its own way, which is then a mistake like any other."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise InvalidValueError(f"{name} raised {type(error).__name__}: {error}") from error


def attribute_named(word: str) -> Any:
    """Finds what is spelled ``module:name``, where the name may have dots."""
    home, _, path = word.partition(":")
    found: object = _imported(home)
    for name in path.split("."):
        if not hasattr(found, name):
            known = [member for member in dir(found) if not member.startswith("_")]
            raise UnknownNameError(f"{home} has no {path!r}. {close_names(name, known)}")
        found = getattr(found, name)
    return found


def call_of(
    words: Sequence[str], symbols: dict[str, Var] | None = None, *, needs_data: bool = True
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the keyword arguments. An .npz file gives a keyword for each of its arrays.

    Arrays from files are read-only. With `symbols`, a type is a placeholder, and that gathers the symbolic sizes
    that the shapes name.
    """
    args, kwargs = [], {}
    for word in words:
        name, is_named, text = word.partition("=")
        # A module's input can have any name, and a file's name can have an equals sign.
        is_file = word.endswith((".npy", ".npz")) and os.path.exists(word)
        if is_named and not is_file and (name.isidentifier() or text.endswith(".npy")):
            named = {name: _value(text, symbols, needs_data)}
        elif word.endswith(".npz"):
            named = _archived(word)
        else:
            args.append(_value(word, symbols, needs_data))
            continue
        for name, value in named.items():
            if name in kwargs:
                raise ArgumentError(f"{name}= is given twice.")
            kwargs[name] = value
    return args, kwargs


def is_size(text: str) -> bool:
    return text.isdecimal() and len(text) < 20


def _imported(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # ``python -m`` looks there, and an installed script does not.
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise InvalidValueError(
            f"The module {name!r} cannot be imported: {type(error).__name__}: {error}"
        ) from error


def _archived(path: str) -> dict[str, object]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name: _retyped(array) for name, array in archive.items()}
    except Exception as error:
        raise InvalidValueError(f"{path} cannot be read as arrays: {error}") from error


def _retyped(array: npt.NDArray[np.generic]) -> object:
    """NumPy's files have no name for bfloat16, which they keep as two plain bytes."""
    array.flags.writeable = False
    return array.view(dtypes.to_numpy("bfloat16")) if array.dtype == np.dtype("V2") else array


def _value(text: str, symbols: dict[str, Var] | None, needs_data: bool) -> object:
    if text.endswith(".npy"):
        try:
            # This checks the file's length, but reads no data and never unpickles.
            array: Any = np.lib.format.open_memmap(text, mode="r")
            if needs_data:  # A mapping would change with the file.
                with open(text, "rb") as stream:
                    array = np.lib.format.read_array(stream, allow_pickle=False)
            return _retyped(array)
        except Exception as error:
            raise InvalidValueError(f"{text} cannot be read as an array: {error}") from error
    if match := _ARRAY.fullmatch(text):
        return _array(match, symbols)
    arrays = list(_ARRAY.finditer(text))
    if arrays and text.startswith("[") and not _ARRAY.sub("", text).strip("[], "):
        return [_array(array, symbols) for array in arrays]
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's parser remarks on words such as 1if.
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if text.isidentifier():  # The shell has taken its quotes.
            return float(text) if text in ("inf", "nan") else text
        raise InvalidValueError(
            f"{text!r} is not an array such as float32[128,64], a .npy file or a Python literal."
        ) from None


def _array(spelling: re.Match[str], symbols: dict[str, Var] | None) -> object:
    """Returns zeros of this type or, with `symbols`, a placeholder."""
    dtype, sizes = (
        dtypes.named(spelling[1]),
        [size for size in map(str.strip, spelling[2].split(",")) if size],
    )
    for size in sizes:
        if not is_size(size) and (symbols is None or not size.isidentifier()):
            wanted = "a size" if symbols is None else "a size or a name"
            raise InvalidValueError(f"There can be no array {spelling[0]}: {size!r} is not {wanted}.")
    if symbols is not None:
        shape = [int(size) if is_size(size) else symbols.setdefault(size, te.var(size)) for size in sizes]
        return te.placeholder(shape, dtype)
    try:
        return np.zeros(list(map(int, sizes)), dtypes.to_numpy(dtype))
    except (ValueError, MemoryError, OverflowError) as error:
        raise InvalidValueError(f"There can be no array {spelling[0]}: {error}") from None
