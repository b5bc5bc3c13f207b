"""Scales and zero points: checks them, and finds the one that belongs to an element."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
from numpy.typing import DTypeLike

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.generic.inlining import STORED
from schedules.ir import dtypes
from schedules.te.tensor import COMPLAINT, Size
from topi.core.shapes import same_shape, same_size
from topi.errors import ShapeError
from topi.ops import parameters
from topi.ops.declaring import Index, axis_of, element, tensor
from topi.ops.parameters import fits_within, fixed_count
from topi.ops.stages import converted, floats, made, replaced

Scale = te.Tensor | float
ZeroPoint = te.Tensor | int | None
Lookup = Callable[[Sequence[Index]], Any]
"""A function from a place in an array to the scale or the zero point there."""

QUANTISED = ("int8", "uint8", "int16", "uint16", "int32")
_RULE = "must be positive and finite"


def integers(value: object, name: str, choices: Sequence[str] = QUANTISED) -> te.Tensor:
    found = tensor(value, name)
    if found.dtype not in choices:
        raise ArgumentError(f"{name!r} must hold one of {', '.join(choices)}, not {found.dtype}.")
    return found


def check_known(data: npt.NDArray[np.generic], name: str) -> None:
    """Raises an error unless these scales, which are constants of a graph, are positive and finite."""
    wide = np.asarray(data, np.float64)
    for scale in wide[~(np.isfinite(wide) & (wide > 0))][:1]:
        raise InvalidValueError(f"{name!r} {_RULE}, and has {scale}.")


def scale_of(value: object, name: str, dtype: str, *, strict: bool) -> te.Tensor | te.Expr:
    """A number or a tensor of `dtype`. If `strict`, a number is checked at once, and an array by the kernel."""
    if not strict:
        if isinstance(value, te.Tensor):
            return converted(floats(value, name), dtype, f"{name}.{dtype}")
        return te.const(parameters.real(value, name), dtype)
    if not isinstance(value, te.Tensor):
        number, limits = parameters.real(value, name), np.finfo(dtype)
        if not (float(limits.smallest_subnormal) <= number and number <= float(limits.max)):
            raise InvalidValueError(f"{name!r} {_RULE} as a {dtype}, not {number}.")
        return te.const(number, dtype)
    scales, complaint = floats(value, name), f"{COMPLAINT}{name!r} {_RULE}."
    gate = made(f"{name}.gate", (1, *scales.shape), lambda _, *at: scales(*at).astype(dtype), complaint)

    def checked(*at: te.Expr) -> te.Expr:
        scale = scales(*at).astype(dtype)
        return gate(te.if_then_else((scale > 0) & (scale < math.inf), 0, 1), *at)

    # Inlined, the check would be made for every element that the scale serves.
    return made(f"{name}.checked", scales.shape, checked, STORED)


def zero_point_of(
    value: object, name: str, dtype: str, limits: tuple[int, int] | None = None
) -> te.Tensor | te.Expr | None:
    """The checked zero point for integers of `dtype`, or None if there is nothing to correct."""
    if isinstance(value, te.Tensor):
        if value.dtype != dtype:
            raise ArgumentError(f"{name!r} must hold {dtype}, like the quantised array, not {value.dtype}.")
        return value
    if value is None:
        return None
    number, (least, most) = parameters.integer(value, name), limits or dtypes.limits(dtype)
    if number < least or number > most:
        raise InvalidValueError(f"{name!r} must be from {least} to {most}, not {number}.")
    return None if number == 0 else te.const(number).astype(dtype)


def float_dtype(dtype: DTypeLike | None, *scales: Scale) -> str:
    """The type of a dequantised result: the one asked for, else that of the first scale that is an array."""
    own = next((floats(scale, "scale").dtype for scale in scales if isinstance(scale, te.Tensor)), "float32")
    if not dtypes.is_float(found := parameters.dtype_of(dtype, own)):
        raise ArgumentError(f"A dequantised result holds floats, so 'dtype' cannot be {found}.")
    return found


def integer_dtype(dtype: DTypeLike | None, zero_point: ZeroPoint) -> str:
    """The type of a quantised result: the one asked for, else its zero point's, else int8."""
    own = zero_point.dtype if isinstance(zero_point, te.Tensor) else "int8"
    if isinstance(zero_point, np.integer) and (name := np.dtype(zero_point.__class__).name) in QUANTISED:
        own = name
    if (found := parameters.dtype_of(dtype, own)) not in QUANTISED:
        raise ArgumentError(f"A quantised result holds one of {', '.join(QUANTISED)}, not {found}.")
    return found


def lookup(
    value: object, name: str, shape: Sequence[Size], axis: int | None = None, block_size: int | None = None
) -> Lookup:
    """Lays `value` over `shape`. It is one for all, one for each place or block along `axis`, or broadcast."""
    if block_size is not None:
        block_size = fixed_count(block_size, "block_size", 1)
        if axis is None:
            raise ArgumentError("'block_size' needs the 'axis' along which the blocks lie.")
    if not isinstance(value, te.Tensor):
        return lambda at: value
    is_single = all(same_size(size, 1) for size in value.shape)
    if block_size is not None and not (value.ndim <= 1 and is_single):
        along = axis_of(axis, len(shape))
        wanted = replaced(shape, along, (shape[along] + block_size - 1) // block_size)
        if not same_shape(value.shape, wanted):
            raise ShapeError(
                f"For blocks of {block_size} along the axis {along} of {tuple(shape)}, {name!r} must have the "
                f"shape {wanted}, not {value.shape}."
            )
        return lambda at: value(*replaced(at, along, at[along] // block_size))
    if is_single:
        return lambda at: value(*[0] * value.ndim)
    if axis is None:
        if not fits_within(value.shape, shape):
            raise ShapeError(f"{name!r}, of shape {value.shape}, does not broadcast to {tuple(shape)}.")
        return lambda at: element(value, shape, at)
    along = axis_of(axis, len(shape))
    if not same_shape(value.shape, [shape[along]]):
        raise ShapeError(
            f"{name!r} must have the shape ({shape[along]},), one for each place along the axis {along} of "
            f"{tuple(shape)}, not {value.shape}."
        )
    return lambda at: value(at[along])


def saturated(steps: te.Expr, zero_point: te.Expr | None, dtype: str, *, strict: bool) -> te.Expr:
    """A real number of steps from the zero point, rounded half to even.

    NaN gives the zero point if `strict`, and otherwise the least integer, as in ONNX Runtime.
    """
    least, most = dtypes.limits(dtype)
    whole = te.round(te.if_then_else(te.isnan(steps), 0 if strict else -math.inf, steps))
    if dtype == "int32":  # Its limits are not float32 numbers.
        whole = whole.astype("float64")
    if zero_point is not None:
        whole = whole + zero_point.astype(whole.dtype)
    return te.minimum(te.maximum(whole, least), most).astype(dtype)


def spanning(least: te.Expr, most: te.Expr) -> tuple[te.Expr, te.Expr]:
    """The scale and the zero point that spread a range, which holds 0, over uint8."""
    step = (most - least) / 255
    step = te.if_then_else(step == 0, 1, step)
    return step, saturated(-least / step, None, "uint8", strict=False)
