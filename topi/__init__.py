"""What is computed: operators, each written once as a tensor expression."""

from topi.eager.falling_back import fallback
from topi.errors import AxisError, FallbackWarning, ShapeError
from topi.operators.definition import Operator, operator

__all__ = ["AxisError", "FallbackWarning", "Operator", "ShapeError", "fallback", "operator"]
