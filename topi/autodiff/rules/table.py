"""The table of built-in rules. It stands apart from `register_gradient`, so loading it displaces nobody's rule."""

from collections.abc import Callable
from typing import Any

from topi.core.operator import Operator

Rule = Callable[..., Any]
RULES: dict[Operator, Rule] = {}


def rule(*operators: Operator) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return add


def passes_nothing(*_: Any, **__: Any) -> None:
    """The rule of an operator that is piecewise constant."""
