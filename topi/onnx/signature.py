"""The types that a model declares for its inputs, and the symbolic sizes in them."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from genericfunc import InvalidValueError
from genericfunc.errors import close_names
from schedules import te
from schedules.ir.expr import Call, Expr, Var
from topi.graph.ir.nodes import Value
from topi.onnx.tensors import dtype_of

_PLACEHOLDERS = {"none", "null", "unk", "unknown", "dynamic", "dyn", "any", "-1", "*", "_"}
"""What exporters call an axis of which they know nothing. Two axes with such a name are not related."""


class Declared(NamedTuple):
    dtype: np.dtype[np.generic]
    shape: tuple[int | str, ...]
    """A number or a name for each axis."""


Signature = Mapping[str, Declared | None]
"""The type of each input by its name; None for one whose rank or dtype the model does not say."""
InputAxis = tuple[str, int]
"""An input, and one of its axes."""


def signature_of(inputs: Sequence[onnx.ValueInfoProto], sizes: Mapping[str, int]) -> Signature:
    """The declared types, with the numbers of `sizes` in place of their names."""
    for label, given in sizes.items():
        if type(given) is not int or given < 0:
            raise InvalidValueError(
                f"The size {label!r} is a whole number that is not negative, not {given!r}."
            )
    labels: dict[str, None] = {}

    def size(name: str, axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        own = _own_name(name, axis)
        label: str = own if dim.dim_param.strip() in ("", "?") else dim.dim_param
        names = (own, label) if _is_placeholder(label) else (label,)
        labels.update(dict.fromkeys(names))
        return next((sizes[candidate] for candidate in names if candidate in sizes), label)

    signature: dict[str, Declared | None] = dict.fromkeys(value.name for value in inputs)
    for value in inputs:
        if (kind := value.type.tensor_type).elem_type and kind.HasField("shape"):
            shape = tuple(size(value.name, *numbered) for numbered in enumerate(kind.shape.dim))
            signature[value.name] = Declared(dtype_of(kind.elem_type), shape)
    for label in sizes.keys() - labels.keys():
        raise InvalidValueError(f"The model has no symbolic size {label!r}. {close_names(label, labels)}")
    return signature


def shared_axes(signature: Signature) -> dict[str, list[InputAxis]]:
    """The axes that bear each name which several axes share."""
    places = collections.defaultdict(list)
    for name, declared in signature.items():
        for axis, size in enumerate(declared.shape if declared else ()):
            if isinstance(size, str):
                places[size].append((name, axis))
    return {label: axes for label, axes in places.items() if len(axes) > 1}


def tied(signature: Signature, guards: Iterable[Expr] = ()) -> dict[InputAxis, str]:
    """The name of the size of each axis that is one with another.

    A real name ties its axes. Those of a placeholder are tied only where the operators require them to be equal.
    """
    equalities = [guard.operands for guard in guards if isinstance(guard, Call) and guard.op == "equal"]
    equal = [{a.name, b.name} for a, b in equalities if isinstance(a, Var) and isinstance(b, Var)]
    names: dict[InputAxis, str] = {}
    for label, places in shared_axes(signature).items():
        own = {_own_name(*place): place for place in places}
        groups = [set(own)] if not _is_placeholder(label) else []
        for pair in (names for names in equal if names <= own.keys()):
            joined = pair.union(*(other for other in groups if other & pair))
            groups = [*(other for other in groups if not other & pair), joined]
        for group in groups:
            name = label if len(group) == len(own) else next(member for member in own if member in group)
            names.update({own[member]: name for member in group})
    return names


def values_of(signature: Signature, ties: Mapping[InputAxis, str]) -> dict[str, Value]:
    """The inputs that have a type. Axes that share a name have sizes of their own, but for those in `ties`."""
    variables: dict[str, Var] = {}
    shared = shared_axes(signature)

    def size(name: str, axis: int, declared: int | str) -> int | Var:
        if isinstance(declared, int):
            return declared
        label = ties.get((name, axis), _own_name(name, axis)) if declared in shared else declared
        return variables.setdefault(label, te.var(label))

    return {
        name: Value(name, [size(name, *numbered) for numbered in enumerate(declared.shape)], declared.dtype)
        for name, declared in signature.items()
        if declared
    }


def _own_name(name: str, axis: int) -> str:
    return f"{name}.size{axis}"


def _is_placeholder(label: str) -> bool:
    return label.strip().lower() in _PLACEHOLDERS
