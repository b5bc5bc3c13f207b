"""Tensor expressions: say what each element of a result is, and leave the loops to a schedule."""

from schedules.ir.expr import Axis, Expr, Var
from schedules.schedule.schedule import Schedule, create_schedule
from schedules.schedule.stage import Stage, thread_axis
from schedules.te.declaration import compute, const, extern, placeholder, reduce_axis, var
from schedules.te.maths import (
    abs,
    acos,
    acosh,
    all,
    any,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    floordiv,
    floormod,
    hypot,
    if_then_else,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    maximum,
    minimum,
    nextafter,
    power,
    reinterpret,
    round,
    rsqrt,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)  # fmt: skip
from schedules.te.recurrence import scan, scatter
from schedules.te.reduction import comm_reducer, max, max_value, min, min_value, prod, sum
from schedules.te.tensor import ComputeOp, ExternOp, PlaceholderOp, Tensor

__all__ = [
    "Axis", "ComputeOp", "Expr", "ExternOp", "PlaceholderOp", "Schedule", "Stage", "Tensor", "Var", "abs",
    "acos", "acosh", "all", "any", "asin", "asinh", "atan", "atan2", "atanh", "ceil", "comm_reducer",
    "compute", "const", "copysign", "cos", "cosh", "create_schedule", "erf", "exp", "exp2", "expm1", "extern",
    "floor", "floordiv", "floormod", "hypot", "if_then_else", "isfinite", "isinf", "isnan", "log", "log1p",
    "log2", "log10", "max", "max_value", "maximum", "min", "min_value", "minimum", "nextafter", "placeholder",
    "power", "prod", "reduce_axis", "reinterpret", "round", "rsqrt", "scan", "scatter", "sigmoid", "sin",
    "sinh", "sqrt", "sum", "tan", "tanh", "thread_axis", "trunc", "truncdiv", "truncmod", "var",
]  # fmt: skip
