"""The types that a model declares for its inputs, and the symbolic sizes in them."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from genericfunc import InvalidValueError
from genericfunc.errors import close_names
from schedules import te
from topi.graph.ir import Value
from topi.onnx.tensors import stored_dtype_of

_PLACEHOLDERS = {"none", "null", "unk", "unknown", "dynamic", "dyn", "any", "-1", "*", "_"}
"""What exporters call an axis of which they know nothing. Two axes with such a name are not related."""


class Declared(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """A number or a name for each axis."""


Signature = Mapping[str, Declared | None]
"""By the inputs' names; None for one whose rank or dtype the model does not say."""


def signature_of(inputs: Sequence[onnx.ValueInfoProto], sizes: Mapping[str, int]) -> Signature:
    """With the numbers of `sizes` in place of their names."""
    for label, given in sizes.items():
        if type(given) is not int or given < 0:
            raise InvalidValueError(
                f"The size {label!r} is a whole number that is not negative, not {given!r}."
            )
    labels: dict[str, None] = {}

    def size(name: str, axis: int, dim: Any) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        own = _own_name(name, axis)
        label: str = own if dim.dim_param.strip() in ("", "?") else dim.dim_param
        names = (own, label) if _is_placeholder(label) else (label,)
        labels.update(dict.fromkeys(names))
        return next((sizes[each] for each in names if each in sizes), label)

    signature = {
        value.name: Declared(
            stored_dtype_of(kind.elem_type),
            tuple(size(value.name, *each) for each in enumerate(kind.shape.dim)),
        )
        if (kind := value.type.tensor_type).elem_type and kind.HasField("shape")
        else None
        for value in inputs
    }
    for label in sizes.keys() - labels.keys():
        raise InvalidValueError(f"The model has no symbolic size {label!r}. {close_names(label, labels)}")
    return signature


def shared_axes(signature: Signature) -> dict[str, list[tuple[str, int]]]:
    """For each name that several axes have, their inputs and their places."""
    places = collections.defaultdict(list)
    for name, declared in signature.items():
        for axis, size in enumerate(declared.shape if declared else ()):
            if isinstance(size, str):
                places[size].append((name, axis))
    return {label: axes for label, axes in places.items() if len(axes) > 1}


def values_of(signature: Signature, *, ties_axes: bool) -> dict[str, Value]:
    """Of the inputs that have a type. With `ties_axes`, the axes that share a real name have one size."""
    variables: dict[str, Any] = {}
    untied = {label for label in shared_axes(signature) if not ties_axes or _is_placeholder(label)}

    def size(name: str, axis: int, declared: int | str) -> Any:
        if isinstance(declared, int):
            return declared
        label = _own_name(name, axis) if declared in untied else declared
        return variables.setdefault(label, te.var(label))

    return {
        name: Value(name, [size(name, *each) for each in enumerate(declared.shape)], declared.dtype)
        for name, declared in signature.items()
        if declared
    }


def _own_name(name: str, axis: int) -> str:
    return f"{name}.size{axis}"


def _is_placeholder(label: str) -> bool:
    return label.strip().lower() in _PLACEHOLDERS
