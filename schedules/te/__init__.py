"""Tensor expressions: say what each element of a result is, and leave the loops to a schedule."""

from schedules.ir.expr import Axis, Combiner, Expr, Read, Reduce, Var
from schedules.schedule.nested import ScheduledOp
from schedules.schedule.schedule import Schedule, create_schedule
from schedules.schedule.stage import Refusal, Stage, thread_axis
from schedules.te import maths
from schedules.te.declaration import compute, const, extern, placeholder, reduce_axis, size_var, var
from schedules.te.intrinsics import Intrinsic, intrinsic
from schedules.te.maths import *  # noqa: F403
from schedules.te.recurrence import OrderedOp, scan, scatter
from schedules.te.reduction import comm_reducer, max, max_value, min, min_value, prod, sum
from schedules.te.tensor import (
    ComputeOp,
    ExternOp,
    Operation,
    PlaceholderOp,
    Tensor,
    WriteOp,
    operations_behind,
)

__all__ = [
    "Axis",
    "Combiner",
    "ComputeOp",
    "Expr",
    "ExternOp",
    "Intrinsic",
    "Operation",
    "OrderedOp",
    "PlaceholderOp",
    "Read",
    "Reduce",
    "Refusal",
    "Schedule",
    "ScheduledOp",
    "Stage",
    "Tensor",
    "Var",
    "WriteOp",
    "comm_reducer",
    "compute",
    "const",
    "create_schedule",
    "extern",
    "intrinsic",
    "max",
    "max_value",
    "min",
    "min_value",
    "operations_behind",
    "placeholder",
    "prod",
    "reduce_axis",
    "scan",
    "scatter",
    "size_var",
    "sum",
    "thread_axis",
    "var",
]
__all__ += maths.__all__
