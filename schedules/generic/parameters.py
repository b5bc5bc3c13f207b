"""How much room a kernel has for its parameters, and how much its arrays take."""

from collections.abc import Iterable

from genericfunc import generic_func
from schedules.ir.expr import Var
from schedules.ir.promotion import convert
from schedules.te.tensor import Tensor


@generic_func("schedules.max_parameter_bytes")
def max_parameter_bytes() -> int | None:
    """The most that one kernel's arguments may take up on the current target; None if there is no limit."""
    return None


def variables_of(tensors: Iterable[Tensor]) -> set[Var]:
    """The variables in these tensors' sizes and strides."""
    sizes = (size for tensor in tensors for size in (*tensor.shape, *(tensor.op.strides or ())))
    return {variable for size in sizes for variable in convert(size).variables}


def parameter_bytes(tensors: Iterable[Tensor]) -> int:
    """An upper bound: a pointer and an offset for each tensor, and an integer for each variable."""
    distinct = set(tensors)
    return 16 * len(distinct) + 8 * len(variables_of(distinct))


def stage_budget() -> float:
    """The bytes of parameters that one stage should keep to. The rest is for scalars, and for stages attached to it."""
    # Resolved first, so that a mere question is not listed among the schedules that a call went through.
    limit = max_parameter_bytes.resolve()()
    return float("inf") if limit is None else limit // 2
