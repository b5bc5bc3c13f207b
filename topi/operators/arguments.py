"""Takes a call's arguments apart into arrays, numbers and the rest, and puts stand-ins back in their places."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from genericfunc import ArgumentError
from schedules.te import Expr, Tensor
from targets.arrays import view_of
from targets.device import View

_ARRAY, _NUMBER = object(), object()
_PLAIN = frozenset({str, bool, type(None), type(...), type, bytes})


class Arguments:
    """`form` is hashable, and equal for calls that differ only in `arrays` and `numbers`."""

    __slots__ = ("args", "arrays", "form", "kwargs", "numbers", "owners", "views")

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.arrays: list[Any] = []
        """As they were given; tensors count too."""
        self.views: list[View] = []
        self.numbers: list[Any] = []
        self.owners: tuple[list[int | str], list[int | str]] = [], []
        """For each array and each number, the position or the keyword of the argument that holds it."""
        places: Iterable[tuple[int | str, Any]] = (*enumerate(args), *kwargs.items())
        self.form = tuple([(place, self._form(value, place)) for place, value in places])

    @property
    def has_tensors(self) -> bool:
        return len(self.views) < len(self.arrays)

    def rebuilt(
        self, arrays: Iterable[Any], numbers: Iterable[Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments, with these in place of the arrays and the numbers."""
        supply = {_ARRAY: iter(arrays), _NUMBER: iter(self.numbers if numbers is None else numbers)}
        given = (*self.args, *self.kwargs.values())
        values = [_rebuilt(value, form, supply) for value, (_, form) in zip(given, self.form, strict=True)]
        return values[: len(self.args)], dict(zip(self.kwargs, values[len(self.args) :], strict=True))

    def _form(self, value: Any, place: int | str) -> tuple[Any, ...]:
        kind = type(value)
        if kind in _PLAIN:
            return kind, value
        if (
            kind is float
            or (kind is int and abs(value) < 2**62)
            or issubclass(kind, np.integer | np.floating)
        ):
            self.numbers.append(value)
            self.owners[1].append(place)
            return _NUMBER, kind
        if isinstance(value, tuple | list):
            return kind, tuple([self._form(each, place) for each in value])
        if kind is slice:
            return kind, tuple([self._form(each, place) for each in (value.start, value.stop, value.step)])
        if kind is dict:
            return kind, tuple([self._form(each, place) for each in value.values()]), tuple(value)
        if isinstance(value, Expr) or (hasattr(kind, "as_expr") and kind is not Tensor):
            return kind, id(value)  # A size or a scalar of the definition that is making this call.
        if kind is Tensor or (view := view_of(value)) is not None:
            self.views += [] if kind is Tensor else [view]  # type: ignore[list-item]
            self.arrays.append(value)
            self.owners[0].append(place)
            return (_ARRAY,)
        try:
            hash(value)
        except TypeError:
            raise ArgumentError(
                f"An operator takes arrays, and attributes that can be hashed; a {kind.__name__} is neither."
            ) from None
        return kind, value


def _rebuilt(value: Any, form: Any, supply: Mapping[object, Iterator[Any]]) -> Any:
    kind = form[0]
    if kind in supply:
        return next(supply[kind])
    if issubclass(kind, tuple | list):
        parts = [_rebuilt(each, inner, supply) for each, inner in zip(value, form[1], strict=True)]
        return (
            kind(*parts) if hasattr(kind, "_fields") else (list if issubclass(kind, list) else tuple)(parts)
        )
    if kind is slice:
        return slice(*_rebuilt((value.start, value.stop, value.step), (tuple, form[1]), supply))
    if kind is dict:
        return dict(zip(value, _rebuilt(tuple(value.values()), (tuple, form[1]), supply), strict=True))
    return value


def bits_of(number: Any) -> Hashable:
    """Equal for two numbers of one type exactly if they are the same: it tells -0.0 from 0.0, and NaN is NaN."""
    return float(number).hex() if isinstance(number, float | np.floating) else number
