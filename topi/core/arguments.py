"""Takes a call's arguments apart into arrays, numbers and the rest, and puts stand-ins back in their places."""

import inspect
import operator
import struct
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

import numpy as np

from genericfunc import ArgumentError
from schedules.ir import dtypes
from schedules.ir.symbols import Symbol
from schedules.te import Expr, Tensor
from targets.runtime import native
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from topi.core import csr
from topi.core.calling import names_of
from topi.core.code import is_compared_by_value, is_followed
from topi.core.pytree import tree_map
from topi.core.tracer import Tracer

_ARRAY, _NUMBER = object(), object()
_AN_ARRAY = (_ARRAY,)
_SEQUENCES = tuple, list, slice
_PLAIN = frozenset({str, bool, type(None), type(...), bytes})
LARGEST_SLOT = 2**62  # Leaves a kernel room to add two.
_LIBRARY_CSR = native.Adapter(operator.attrgetter("data", "indices", "indptr", "shape"))
_bytes_of = struct.Struct("d").pack

native.adapters[csr.CSR] = native.Adapter(tuple)


class Arguments:
    """`form` is hashable, and equal for calls that differ only in `arrays` and `numbers`."""

    objects: tuple[Any, ...] = ()
    """The attributes that may hold state. `form` keeps none alive, so a cache must also guard them."""
    sparse: tuple[tuple[int, str], ...] = ()
    """For each sparse matrix, where its three parts start among `arrays`, and the format that it came in."""
    has_symbols = is_lazy = False

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.arrays: list[Any] = []
        """As they were given; tensors, tracers and Dask's arrays count too."""
        self.views: list[View] = []
        self.numbers: list[Any] = []
        try:
            self.form: tuple[Any, ...] = tuple(map(self._form, args))
            if kwargs:
                self.form += (*map(self._form, kwargs.values()), *kwargs)
        except RecursionError:
            raise ArgumentError(
                "An argument holds itself, or is nested past Python's recursion limit."
            ) from None

    @property
    def has_tensors(self) -> bool:
        return len(self.views) < len(self.arrays)

    @property
    def has_containers(self) -> bool:
        """If so, whoever keeps it must rebuild it, since the caller may go on to change a list."""
        return any(isinstance(value, list | tuple | dict) for value in (*self.args, *self.kwargs.values()))

    def leaves(self) -> list[Any]:
        found: list[Any] = []
        tree_map(found.append, (self.args, dict(self.kwargs)))
        return found

    def owners_of_arrays(self) -> list[int | str]:
        """For each, the position or the keyword of the argument that holds it."""
        return self._owners(_ARRAY)

    def owners_of_numbers(self) -> list[int | str]:
        return self._owners(_NUMBER)

    def array_names(self, signature: inspect.Signature) -> list[str]:
        return names_of(signature, self._owners(_ARRAY))

    def rebuilt(
        self, arrays: Iterable[Any], numbers: Iterable[Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with these in place of the arrays and the numbers."""
        supply = {_ARRAY: iter(arrays), _NUMBER: iter(self.numbers if numbers is None else numbers)}
        given = (*self.args, *self.kwargs.values())
        values = [_rebuilt(value, form, supply) for value, form in zip(given, self.form, strict=False)]
        return values[: len(self.args)], dict(zip(self.kwargs, values[len(self.args) :], strict=True))

    def _owners(self, tag: object) -> list[int | str]:
        places: list[int | str] = [*range(len(self.args)), *self.kwargs]
        return [
            place for place, form in zip(places, self.form, strict=False) for _ in range(_count(form, tag))
        ]

    def _form(self, value: Any) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if kind is type:
            return self._object_form(value) if is_followed(value) else (kind, value)
        if kind is float or (kind is int and -LARGEST_SLOT < value < LARGEST_SLOT):
            self.numbers.append(value)
            return _NUMBER, kind
        if kind is tuple or kind is list:
            return kind, tuple(map(self._form, value))
        try:
            view = None if issubclass(kind, Tracer) else view_of(value)
        except ArgumentError:  # PyTorch's sparse tensors are of the same type as its arrays.
            if (found := csr.taken(value)) is None:
                raise
            return self._sparse_form(*found)
        if view is not None:
            self.views.append(view)
        elif kind is not Tensor and not issubclass(kind, Tracer):
            return self._rarer_form(value, kind)
        self.arrays.append(value)
        return _AN_ARRAY

    def _sparse_form(self, matrix: csr.CSR, given: str) -> tuple[Any, ...]:
        self.sparse += ((len(self.arrays), given),)
        parts = tuple(map(self._form, matrix))
        if parts[:3] != (_AN_ARRAY,) * 3 or parts[3][0] not in (tuple, list):
            raise ArgumentError(
                "A CSR is three arrays, its values, columns and pointers, and a tuple of sizes."
            )
        return csr.CSR, parts

    def _rarer_form(self, value: Any, kind: type) -> tuple[Any, ...]:
        if kind is csr.CSR:
            return self._sparse_form(value, csr.LAYOUT)
        if issubclass(kind, np.generic):
            if value.dtype.name == "bool" or value.dtype.name not in dtypes.STORED:
                return kind, (value.dtype, value.tobytes())
            self.numbers.append(value)
            return _NUMBER, kind
        if issubclass(kind, tuple | list):
            self.objects += (kind,) if is_followed(kind) else ()
            return kind, tuple(map(self._form, value))
        if kind is slice:
            return kind, tuple(map(self._form, (value.start, value.stop, value.step)))
        if kind is dict:
            return kind, tuple(map(self._form, value.values())), tuple(value)
        if issubclass(kind, Expr) or hasattr(kind, "as_expr"):
            self.has_symbols = True  # A size or a scalar of the definition or the graph that makes this call.
            return kind, id(value.as_expr() if kind is Symbol else value)
        if issubclass(kind, float | complex):
            return kind, _bytes_of(value.real) + _bytes_of(value.imag)
        if (found := csr.taken(value)) is not None:
            if found[1] == csr.LAYOUT:
                native.adapters[kind] = _LIBRARY_CSR
            return self._sparse_form(*found)
        if is_chunked(value):
            self.is_lazy = True
            self.arrays.append(value)
            return _AN_ARRAY
        if is_followed(value):
            return self._object_form(value)
        try:
            hash(value)
        except TypeError:
            raise ArgumentError(
                f"An operator takes arrays, and attributes that can be hashed; a {kind.__name__} is neither."
            ) from None
        return kind, value

    def _object_form(self, value: Any) -> tuple[Any, ...]:
        self.objects += (value,)
        if (kind := type(value)) is MethodType:
            return kind, id(value.__self__), id(value.__func__)
        if not is_compared_by_value(value):
            return kind, id(value)
        return kind, _Weakly(value) if hasattr(value, "__weakref__") else value


class _Weakly:
    """Compares as its object does. Once that is gone the hash decides, and a guard tests all of its fields."""

    def __init__(self, value: object) -> None:
        self._hash, self._object = hash(value), weakref.ref(value)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Weakly or other._hash != self._hash:
            return False
        a, b = self._object(), other._object()
        return a is None or b is None or bool(a == b)


def is_chunked(value: object) -> bool:
    """Whether it is one of Dask's arrays. Whoever has one has imported Dask, so this never does."""
    if (module := sys.modules.get("dask.array")) is None:
        return False
    # Under query planning these are two classes, and Dask makes arrays of both.
    planned, plain = getattr(module, "Array", ()), getattr(sys.modules.get("dask.array.core"), "Array", ())
    return isinstance(value, (planned, plain))


def _count(form: Any, tag: object) -> int:
    kind = form[0]
    if isinstance(kind, type) and (kind is dict or issubclass(kind, _SEQUENCES)):
        return sum(_count(inner, tag) for inner in form[1])
    return kind is tag


def _rebuilt(value: Any, form: Any, supply: Mapping[object, Iterator[object]]) -> Any:
    kind = form[0]
    if kind in supply:
        return next(supply[kind])
    if kind is not dict and not issubclass(kind, _SEQUENCES):
        return value
    whole = csr.CSR(None, None, None, value.shape) if kind is csr.CSR else value  # It may be a library's own.
    forms = iter(form[1])
    return tree_map(lambda child: _rebuilt(child, next(forms), supply), whole, lambda part: part is not whole)


def bits_of(number: Any) -> Hashable:
    """Equal for two numbers of one type exactly if they are the same: it tells -0.0 from 0.0, and NaN is NaN."""
    if type(number) is int:
        return number
    return _bytes_of(number) if type(number) is float else number.tobytes()
