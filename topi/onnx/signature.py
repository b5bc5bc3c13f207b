"""The types that a model declares for its inputs, and the symbolic sizes in them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from genericfunc import InvalidValueError
from genericfunc.errors import close_names
from schedules import te
from schedules.ir.expr import Call, Expr, Var
from topi.graph.ir.nodes import Value
from topi.onnx.tensors import stored_dtype_of

_PLACEHOLDERS = {"none", "null", "unk", "unknown", "dynamic", "dyn", "any", "-1", "*", "_"}
"""What exporters call an axis of which they know nothing. Two axes with such a name are not related."""


class Declared(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    """A number or a name for each axis."""


Signature = Mapping[str, Declared | None]
"""By the inputs' names; None for one whose rank or dtype the model does not say."""
Place = tuple[str, int]
"""An input, and one of its axes."""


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


def shared_axes(signature: Signature) -> dict[str, list[Place]]:
    """Those of each name that several have."""
    places = collections.defaultdict(list)
    for name, declared in signature.items():
        for axis, size in enumerate(declared.shape if declared else ()):
            if isinstance(size, str):
                places[size].append((name, axis))
    return {label: axes for label, axes in places.items() if len(axes) > 1}


def tied(signature: Signature, guards: Iterable[Expr] = ()) -> dict[Place, str]:
    """The name of the size of each axis that is one with another.

    A real name ties its axes. Those of a placeholder are tied only where the operators require them to be equal.
    """
    equal = [
        {each.name for each in condition.variables}
        for condition in guards
        if isinstance(condition, Call)
        and condition.op == "equal"
        and all(isinstance(each, Var) for each in condition.operands)
    ]
    names: dict[Place, str] = {}
    for label, places in shared_axes(signature).items():
        own = {_own_name(*each): each for each in places}
        groups = [set(own)] if not _is_placeholder(label) else []
        for pair in (each for each in equal if each <= own.keys()):
            joined = pair.union(*(each for each in groups if each & pair))
            groups = [*(each for each in groups if not each & pair), joined]
        for group in groups:
            name = label if len(group) == len(own) else next(each for each in own if each in group)
            names.update({own[each]: name for each in group})
    return names


def values_of(signature: Signature, ties: Mapping[Place, str]) -> dict[str, Value]:
    """Of the inputs that have a type. Axes that share a name have sizes of their own, but for those in `ties`."""
    variables: dict[str, Any] = {}
    shared = shared_axes(signature)

    def size(name: str, axis: int, declared: int | str) -> Any:
        if isinstance(declared, int):
            return declared
        label = ties.get((name, axis), _own_name(name, axis)) if declared in shared else declared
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
