"""The table of built-in rules. It stands apart from `register_gradient`, so loading it displaces nobody's rule."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from topi.core.operator import Operator
from topi.methods import Methods

Gradient = Methods | Callable[[], Methods | None] | None
Gradients = Gradient | Sequence[Gradient] | Mapping[str, Gradient | Sequence[Gradient]]
"""What a rule gives: a gradient or a function that computes one, for each array in order or by parameter."""
Rule = Callable[..., Any]
RULES: dict[Operator, Rule] = {}


def rule(*operators: Operator) -> Callable[[Rule], Rule]:
    def add(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return add


def passes_nothing(*_: Any, **__: Any) -> None:
    """The rule of an operator that is piecewise constant."""
