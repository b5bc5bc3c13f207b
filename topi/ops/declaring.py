"""Declares built-in operators, and holds what their definitions share: broadcasting and axes."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from genericfunc import ArgumentError, Target
from genericfunc.resolution import Refusal
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Shape, Size
from topi.core.operator import Operator
from topi.core.shapes import same_size
from topi.errors import AxisError, ShapeError

Definition = Callable[..., object]
Index = int | te.Expr
Operand = te.Tensor | te.Expr | float | np.generic
"""An array or a scalar."""
Axes = int | Sequence[int] | None
"""One axis, several, or None for all."""
PerAxis = int | Sequence[int]
"""One number for all spatial axes, or one for each."""


def builtin(definition: Definition) -> Operator:
    """The operator ``topi.<name>``."""
    return Operator(definition, f"topi.{definition.__name__}")


def builtin_named(name: str, definition: Definition, meaning: str) -> Operator:
    """As `builtin`, for one of a family whose definitions a function makes. `meaning` is its docstring."""
    definition.__name__ = definition.__qualname__ = name
    definition.__doc__ = meaning
    return builtin(definition)


def of_rank(family: Callable[[int], Definition], rank: int) -> Definition:
    """A family's definition over `rank` spatial axes, named like ``conv2d``."""
    definition = family(rank)
    definition.__name__ = definition.__qualname__ = f"{definition.__name__}{rank}d"
    return definition


def in_each_rank(family: Callable[[int], Definition]) -> list[Operator]:
    return [builtin(of_rank(family, rank)) for rank in (1, 2, 3)]


def internal(definition: Definition) -> Operator:
    """As `builtin`, for one that only a converter or a gradient rule calls, and that `topi` does not export."""
    definition.__name__ = definition.__name__.lstrip("_")
    return Operator(definition, f"{definition.__module__}.{definition.__name__}")


def builtin_view(definition: Definition) -> Operator:
    """As `builtin`, for an operator whose result shares its input's memory wherever strides can express it."""
    made = builtin(definition)
    made.gives_views = True
    return made


def reason_to_give_way(operator: Operator) -> Refusal | None:
    """Why a built-in algorithm must not stand in for the definition: a user has scheduled or replaced that."""
    is_taken = operator.is_redefined or len(operator.candidates(Target.current())[1]) > 1
    return Refusal("the definition was replaced, or has a registered schedule") if is_taken else None


def with_defaults(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
    """A call's argument for each of the operator's parameters, in order."""
    bound = operator.bound(args, kwargs)
    bound.apply_defaults()
    return list(bound.arguments.values())


def tensor(value: object, name: str) -> te.Tensor:
    """`value`, which the parameter `name` requires to be an array. A NumPy scalar is one with no axes."""
    if isinstance(value, np.generic) and value.dtype.name in dtypes.HELD:
        value = te.compute((), lambda scalar=value: te.const(scalar), name)
    if not isinstance(value, te.Tensor):
        raise ArgumentError(f"{name!r} must be an array, not {value.__class__.__name__}.")
    return value


def shape_of(value: object) -> Shape:
    """The shape of a tensor or a scalar."""
    if isinstance(value, te.Tensor):
        return value.shape
    if not isinstance(value, int | float | np.generic | te.Expr):
        raise ArgumentError(f"Expected an array or a real number, not {value.__class__.__name__}.")
    return ()


def broadcast_shape(*shapes: Sequence[Size]) -> Shape:
    result: dict[int, Size] = {}
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            # Equal sizes come first, so that one kernel serves them whether or not they are 1.
            if axis in result and (same_size(result[axis], size) or same_size(size, 1)):
                if isinstance(result[axis], te.Expr) and not same_size(size, 1):  # A guard makes them equal.
                    result[axis] = min(result[axis], size, key=lambda length: te.const(length).depth)
            elif axis not in result or same_size(result[axis], 1):
                result[axis] = size
            else:
                raise ShapeError(f"The shapes {' and '.join(map(str, map(tuple, shapes)))} do not broadcast.")
    return tuple(result[axis] for axis in sorted(result))


def broadcast_indices(shape: Sequence[Size], whole: Sequence[Size], at: Sequence[Index]) -> list[Index]:
    """The place in an array of `shape` that stands at `at`, when it is broadcast to `whole`."""
    skipped = len(whole) - len(shape)
    return [i if same_size(a, b) else 0 for a, b, i in zip(shape, whole[skipped:], at[skipped:], strict=True)]


def element(value: object, whole: Sequence[Size], at: Sequence[Index]) -> Any:
    """The element at `at` of a tensor that is broadcast to the shape `whole`. A scalar is its own element."""
    return value(*broadcast_indices(value.shape, whole, at)) if isinstance(value, te.Tensor) else value


def elementwise(name: str, formula: Callable[..., te.Expr], *operands: Operand) -> te.Tensor:
    """`formula` of the elements of tensors and scalars that are broadcast together."""
    shape = broadcast_shape(*map(shape_of, operands))

    def at_point(*at: te.Expr) -> te.Expr:
        found = (element(operand, shape, at) for operand in operands)
        return formula(*(value if isinstance(value, te.Expr) else te.const(value) for value in found))

    result: te.Tensor = te.compute(shape, at_point, name)
    return result


def axis_of(axis: Axes, rank: int) -> int:
    """`axis`, counted from the front. This pins its value."""
    try:
        number = operator.index(axis)  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentError(f"An axis is an integer, not {axis!r}.") from None
    if not -rank <= number < rank:
        raise AxisError(f"The axis {number} is out of range for an array of {rank} axes.")
    return number % rank


def axes_of(axis: Axes, rank: int) -> tuple[int, ...]:
    """One axis, several, or with None all."""
    if axis is None:
        return tuple(range(rank))
    listed = tuple(axis) if isinstance(axis, Sequence) and not isinstance(axis, str) else (axis,)
    axes = tuple(axis_of(given, rank) for given in listed)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"An axis is repeated in {listed}.")
    return axes
