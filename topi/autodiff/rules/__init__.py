"""The gradient rules of the built-in operators, which load when a tape first needs one.

In a rule, `g` is the gradient of the result `y`. Its arrays have topi's own Python operators. The tape sums what
was broadcast and converts dtypes, so no rule does.
"""

from topi.autodiff.rules import (
    arranging,
    elementwise,
    networks,
    products,
    quantised,
    random,
    reductions,
    windows,
)
from topi.autodiff.rules.table import RULES

__all__ = [
    "RULES", "arranging", "elementwise", "networks", "products", "quantised", "random", "reductions",
    "windows",
]  # fmt: skip
