"""The norms of networks. The result has the input's type, whatever the types of the weights."""

from collections.abc import Callable, Sequence

import numpy as np

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.core.shapes import same_shape, same_size
from topi.errors import ShapeError
from topi.ops.declaring import Index, builtin, tensor
from topi.ops.parameters import count, fixed_count, listed, real_as
from topi.ops.rows import Rows, Term, centre_of
from topi.ops.stages import floats, made, widened

HUGE, SHRINKING, LEAST_NORMAL = 2.0**40, 2.0**-80, 2.0**-126
"""A row of bfloat16 with an element above the first is multiplied by the second, and its `eps` is the third."""

_InRow = Callable[[te.Expr, Sequence[Index]], te.Expr]
"""A function from an element and its row to a value."""


@builtin
def layer_norm(
    input: te.Tensor,
    normalized_shape: Size | Sequence[Size],
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    eps: float = 1e-5,
) -> te.Tensor:
    """Gives the last axes, of `normalized_shape`, a mean of 0 and a variance of 1; then scales and shifts."""
    x = floats(input, "input")
    rows = _last_axes(x, normalized_shape)
    standard = _standardiser(rows, x, x.dtype, eps)
    return _affine("layer_norm", x, lambda *at: standard(x(*at), rows.of(at)), rows.axes, weight, bias)


@builtin
def rms_norm(
    input: te.Tensor,
    normalized_shape: Size | Sequence[Size],
    weight: te.Tensor | None = None,
    eps: float | None = None,
) -> te.Tensor:
    """Divides the last axes, of `normalized_shape`, by their root mean square; then scales.

    `eps` defaults to the machine epsilon of the type that this is computed in: float32 for half types.
    """
    x = floats(input, "input")
    rows, wide = _last_axes(x, normalized_shape), dtypes.widened(x.dtype)
    scaled, least = _in_range(rows, x, x.dtype, float(np.finfo(wide).eps) if eps is None else eps)

    def element(*at: te.Expr) -> te.Expr:
        return scaled(x(*at), rows.of(at))

    squares = rows.reduced(te.sum, lambda *at: element(*at) * element(*at), "squares")
    scale = _inverse_rms(rows, squares, least)
    return _affine("rms_norm", x, lambda *at: element(*at) * scale(*rows.of(at)), rows.axes, weight, None)


@builtin
def group_norm(
    input: te.Tensor,
    num_groups: int,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    eps: float = 1e-5,
) -> te.Tensor:
    """Normalises each of `num_groups` groups of channels in each sample; then scales and shifts each channel."""
    x, groups = _with_channels(input), fixed_count(num_groups, "num_groups", 1)
    samples, channels, *space = x.shape
    if channels % groups:
        raise ShapeError(f"The {channels} channels of {x.shape} do not divide into {groups} groups.")
    members = channels // groups
    rows = Rows((samples, groups, members, *space), tuple(range(2, x.ndim + 1)))
    standard = _standardiser(rows, lambda n, group, c, *at: x(n, group * members + c, *at), x.dtype, eps)
    return _affine(
        "group_norm", x, lambda *at: standard(x(*at), (at[0], at[1] // members)), [1], weight, bias
    )


@builtin
def batch_norm(
    input: te.Tensor,
    running_mean: te.Tensor | None,
    running_var: te.Tensor | None,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> te.Tensor:
    """Normalises each channel by the running statistics, or if `training` by the batch's; then scales and shifts.

    An operator never changes its inputs, so `training` takes None for the statistics, and `momentum` is unused.
    """
    x = _with_channels(input)
    wide = dtypes.widened(x.dtype)
    if training:
        if running_mean is not None or running_var is not None:
            raise ArgumentError(
                "batch_norm cannot update running statistics: an operator never changes its inputs. "
                "With training=True, pass None for 'running_mean' and 'running_var'."
            )
        rows = Rows(x.shape, (0, *range(2, x.ndim)))
        if same_size(rows.length, 1):
            raise ShapeError(
                f"Training needs more than one value in each channel, and the shape is {x.shape}."
            )
        of_batch = _standardiser(rows, x, x.dtype, eps)
        return _affine("batch_norm", x, lambda *at: of_batch(x(*at), rows.of(at)), [1], weight, bias)
    if running_mean is None or running_var is None:
        raise ArgumentError("batch_norm needs 'running_mean' and 'running_var', unless training=True.")
    mean = _parameter(running_mean, "running_mean", x, [1])
    variance = _parameter(running_var, "running_var", x, [1])
    least = real_as(eps, "eps", wide)
    scale = made("scale", variance.shape, lambda c: te.rsqrt(variance(c).astype(wide) + least))

    def standard(n: te.Expr, c: te.Expr, *at: te.Expr) -> te.Expr:
        return (widened(x(n, c, *at)) - mean(c).astype(wide)) * scale(c)

    return _affine("batch_norm", x, standard, [1], weight, bias)


def _in_range(rows: Rows, x: Term, dtype: str, eps: float) -> tuple[_InRow, Term]:
    """An element as it is computed, and each row's `eps`, in a unit in which a half type's squares fit."""
    least = real_as(eps, "eps", dtypes.widened(dtype))
    if dtype != "bfloat16":  # It alone has no more range in the type that it is computed in.
        return lambda value, row: widened(value), lambda *row: least
    largest = rows.reduced(te.max, lambda *at: abs(widened(x(*at))), "largest")

    def scaled(value: te.Expr, row: Sequence[Index]) -> te.Expr:
        return te.if_then_else(largest(*row) > HUGE, widened(value) * SHRINKING, widened(value))

    return scaled, lambda *row: te.if_then_else(largest(*row) > HUGE, te.minimum(least, LEAST_NORMAL), least)


def _standardiser(rows: Rows, x: Term, dtype: str, eps: float) -> _InRow:
    """Gives how many standard deviations an element lies above its row's mean."""
    scaled, least = _in_range(rows, x, dtype, eps)
    centre = centre_of(rows, lambda *at: scaled(x(*at), rows.of(at)))
    scale = _inverse_rms(rows, centre.squares(), least)
    return lambda value, row: (
        (scaled(value, row) - centre.nearest(*row) - centre.remainder(*row)) * scale(*row)
    )


def _inverse_rms(rows: Rows, squares: Term, eps: Term) -> te.Tensor:
    return rows.per_row(lambda *row: te.rsqrt(squares(*row) / rows.length + eps(*row)), "scale")


def _affine(
    name: str,
    x: te.Tensor,
    standard: Term,
    axes: Sequence[int],
    weight: te.Tensor | None,
    bias: te.Tensor | None,
) -> te.Tensor:
    """``standard * weight + bias``, where the last two, if they are given, run along `axes`."""
    factors = None if weight is None else _parameter(weight, "weight", x, axes)
    shifts = None if bias is None else _parameter(bias, "bias", x, axes)

    def at_point(*at: te.Expr) -> te.Expr:
        value, place = standard(*at), [at[axis] for axis in axes]
        if factors is not None:
            value = value * factors(*place).astype(value.dtype)
        if shifts is not None:
            value = value + shifts(*place).astype(value.dtype)
        return value.astype(x.dtype)

    return made(name, x.shape, at_point)


def _parameter(value: object, name: str, x: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    found, shape = tensor(value, name), tuple(x.shape[axis] for axis in axes)
    if not same_shape(found.shape, shape):
        raise ShapeError(
            f"For an input of shape {x.shape}, {name!r} must have the shape {shape}, not {found.shape}."
        )
    return found


def _last_axes(x: te.Tensor, normalized_shape: Size | Sequence[Size]) -> Rows:
    shape = tuple(count(size, "normalized_shape", 0) for size in listed(normalized_shape))
    if not shape or not same_shape(x.shape[-len(shape) :], shape):
        raise ShapeError(f"'normalized_shape' must be the last sizes of the input's {x.shape}, not {shape}.")
    return Rows(x.shape, tuple(range(x.ndim - len(shape), x.ndim)))


def _with_channels(input: te.Tensor) -> te.Tensor:
    x = floats(input, "input")
    if x.ndim < 2:
        raise ShapeError(f"'input' must have the shape (batch, channels, ...), not {x.shape}.")
    return x
