"""The activation functions of networks, with PyTorch's names and arguments."""

import math
from collections.abc import Callable

from numpy.typing import DTypeLike

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from topi.ops.declaring import axis_of, builtin, elementwise, tensor
from topi.ops.parameters import one_of, real_as
from topi.ops.rows import Rows, Term
from topi.ops.stages import floats, made, widened


@builtin
def relu(input: te.Tensor) -> te.Tensor:
    """``maximum(input, 0)``, in the input's type."""
    return elementwise("relu", lambda x: te.maximum(x, te.const(0, x.dtype)), tensor(input, "input"))


@builtin
def leaky_relu(input: te.Tensor, negative_slope: float = 0.01) -> te.Tensor:
    """`input` where it is positive, and `negative_slope` times it elsewhere."""

    def formula(x: te.Expr) -> te.Expr:
        return te.if_then_else(x > 0, x, x * real_as(negative_slope, "negative_slope", x.dtype))

    return _of_floats("leaky_relu", formula, input)


@builtin
def gelu(input: te.Tensor, approximate: str = "none") -> te.Tensor:
    """`input` times the normal distribution function of it, or with ``approximate="tanh"`` a cheaper likeness."""
    if one_of(approximate, ("none", "tanh"), "approximate") == "none":
        return _of_floats("gelu", lambda x: 0.5 * x * (1 + te.erf(x * math.sqrt(0.5))), input)
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
    factor = 2 * math.sqrt(2 / math.pi)
    return _of_floats("gelu", lambda x: x * te.sigmoid(x * (factor + factor * 0.044715 * x * x)), input)


@builtin
def silu(input: te.Tensor) -> te.Tensor:
    """``input * sigmoid(input)``."""
    return _of_floats("silu", lambda x: x * te.sigmoid(x), input)


@builtin
def sigmoid(input: te.Tensor) -> te.Tensor:
    """``1 / (1 + exp(-input))``. Integers give the type that `exp` gives."""
    dtype = dtypes.floating(tensor(input, "input").dtype)
    return elementwise("sigmoid", lambda x: te.sigmoid(widened(x, dtype)).astype(dtype), input)


@builtin
def softplus(input: te.Tensor, beta: float = 1.0, threshold: float = 20.0) -> te.Tensor:
    """``log(1 + exp(beta * input)) / beta``, and `input` itself where ``beta * input > threshold``."""

    def formula(x: te.Expr) -> te.Expr:
        steepness = real_as(beta, "beta", x.dtype)
        scaled = x * steepness
        smooth = te.maximum(scaled, 0) + te.log1p(te.exp(-te.abs(scaled)))
        return te.if_then_else(scaled > real_as(threshold, "threshold", x.dtype), x, smooth / steepness)

    return _of_floats("softplus", formula, input)


@builtin
def softmax(input: te.Tensor, axis: int = -1, *, dtype: DTypeLike | None = None) -> te.Tensor:
    """``exp(input)`` over its sum along `axis`, with no overflow. The input is converted to `dtype` first."""
    rows, shifted, dtype = _less_greatest(input, axis, dtype)
    powers = made("powers", rows.shape, lambda *at: te.exp(shifted(*at)))
    total = rows.reduced(te.sum, powers, "total")
    share = rows.per_row(lambda *row: 1 / total(*row), "share")
    return made("softmax", rows.shape, lambda *at: (powers(*at) * share(*rows.of(at))).astype(dtype))


@builtin
def log_softmax(input: te.Tensor, axis: int = -1, *, dtype: DTypeLike | None = None) -> te.Tensor:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    rows, shifted, dtype = _less_greatest(input, axis, dtype)

    # The greatest element's 1 is kept out of the sum, where it would round the smallest terms away.
    def is_tie(*at: te.Expr) -> te.Expr:
        return (shifted(*at) == 0).astype(dtypes.widened(dtype))

    ties = rows.reduced(te.sum, is_tie, "ties")
    rest = rows.reduced(te.sum, lambda *at: te.exp(shifted(*at)) - is_tie(*at), "rest")
    logarithm = rows.per_row(lambda *row: te.log1p(rest(*row) + (ties(*row) - 1)), "logarithm")
    return made("log_softmax", rows.shape, lambda *at: (shifted(*at) - logarithm(*rows.of(at))).astype(dtype))


def _of_floats(name: str, formula: Callable[[te.Expr], te.Expr], input: te.Tensor) -> te.Tensor:
    return elementwise(name, lambda x: formula(widened(x)).astype(x.dtype), floats(input, "input"))


def _less_greatest(input: te.Tensor, axis: int, dtype: DTypeLike | None) -> tuple[Rows, Term, str]:
    """The rows, each element less the greatest of its row, and the result's type."""
    x = floats(input, "input") if dtype is None else tensor(input, "input")
    dtype = dtypes.named(x.dtype if dtype is None else dtype)
    if not dtypes.is_float(dtype):
        raise ArgumentError(f"'dtype' must be a type of floats, not {dtype}.")
    # An array with no axes is a row of one element.
    along = axis_of(axis, max(x.ndim, 1))
    rows = Rows(x.shape, (along,) if x.ndim else ())
    greatest = rows.reduced(te.max, lambda *at: widened(x(*at), dtype), "greatest")
    return rows, lambda *at: widened(x(*at), dtype) - greatest(*rows.of(at)), dtype
