"""The table of built-in rules. It stands apart from `register_gradient`, so loading it displaces nobody's rule."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeVar, cast

import topi
from schedules.ir import dtypes
from topi.methods import Methods
from topi.ops import declaring

Gradient = Methods | Callable[[], Methods | None] | None
Gradients = Gradient | Sequence[Gradient] | Mapping[str, Gradient | Sequence[Gradient]]
"""What a rule gives: a gradient or a function that computes one, for each array in order or by parameter."""
Rule = Callable[..., Gradients]
ArrayFunction = Callable[..., Methods]
_Function = TypeVar("_Function", bound=Rule)
_Operand = TypeVar("_Operand")
RULES: dict[ArrayFunction, Rule] = {}


class _Operators(Protocol):
    def __getattr__(self, name: str) -> ArrayFunction: ...


ops = cast(_Operators, topi)
"""The operators of `topi`. Given a rule's arrays, they give arrays of that kind."""
internal: Callable[[declaring.Definition], ArrayFunction] = declaring.internal


def rule(*operators: ArrayFunction) -> Callable[[_Function], _Function]:
    def add(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return add


def passes_nothing(*_: object, **__: object) -> None:
    """The rule of an operator that is piecewise constant."""


def wide(x: _Operand) -> _Operand:
    """`x` in the type that it is computed in. What is no array of a half type stays as it is."""
    is_half = isinstance(x, Methods) and x.dtype.name in dtypes.HALVES
    return cast(_Operand, ops.astype(x, "float32")) if is_half else x


def work_wide(*operators: ArrayFunction) -> None:
    """Has their rules work in float32 on half types, as they do: the steps would each round, and may overflow."""

    def in_float32(
        operator: ArrayFunction, rule: Rule, g: Methods, y: Methods, *args: object, **options: object
    ) -> Gradients:
        if y.dtype.name not in dtypes.HALVES:
            return rule(g, y, *args, **options)
        # The result is worked out again, because its rounding may be all that there is of a slope.
        args = tuple(map(wide, args))
        return rule(wide(g), wide(operator(*args, **options)), *args, **options)

    RULES.update({operator: partial(in_float32, operator, RULES[operator]) for operator in operators})
