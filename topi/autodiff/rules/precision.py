"""Has a rule work in float32 on half types, as the operators do: its steps would each round, and may overflow."""

from typing import Any

import topi
from schedules.ir import dtypes
from topi.autodiff.rules.table import RULES, Rule
from topi.methods import Methods


def _is_half(value: Any) -> bool:
    return isinstance(value, Methods) and value.dtype.name in dtypes.HALVES


def wide(x: Any) -> Any:
    """`x` in the type that it is computed in. What is no array of a half type stays as it is."""
    return topi.astype(x, "float32") if _is_half(x) else x


def _widened(operator: topi.Operator, rule: Rule) -> Rule:
    def in_float32(g: Any, y: Any, *args: Any, **options: Any) -> Any:
        if not _is_half(y):
            return rule(g, y, *args, **options)
        arguments = [wide(argument) for argument in args]
        # The result is worked out again, because its rounding may be all that there is of a slope.
        return rule(wide(g), wide(operator(*arguments, **options)), *arguments, **options)

    return in_float32


def work_wide(*operators: topi.Operator) -> None:
    """Applies that to the rules that these have."""
    RULES.update({operator: _widened(operator, RULES[operator]) for operator in operators})
