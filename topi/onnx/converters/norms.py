"""Normalisations, and dropout where it drops nothing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import topi
from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from topi.core.shapes import same_shape, written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.errors import MissingKernelError
from topi.onnx.operands import as_dtype, flat, wide
from topi.onnx.partial_eval import numbers
from topi.onnx.registry import Outputs, register
from topi.onnx.tensors import dtype_of
from topi.ops.declaring import axes_of, axis_of
from topi.ops.parameters import fits_within, fixed_count
from topi.ops.rows import deviations


def _stashed(x: Value, stash_type: int) -> Value:
    """The norms work in float32 or in the input's type, whichever is wider, so only float64 asks for more."""
    if not dtypes.is_float((stash := dtype_of(stash_type)).name):
        raise InvalidValueError(f"'stash_type' must name a type of floats, not {stash}.")
    return as_dtype(x, stash) if stash == np.float64 else x


def _moments(x: Value, axes: tuple[int, ...], *, keepdims: bool) -> tuple[Any, Any]:
    x = wide(x)
    return topi.mean(x, axis=axes, keepdims=keepdims), topi.var(x, axis=axes, keepdims=keepdims)


def _scaled(norm: Any, x: Value, axis: int, parameters: Sequence[Any], epsilon: float) -> Value:
    """`norm` of the axes from `axis` on, times the first of `parameters`, plus the second if there is one."""
    row = x.shape[axis:]
    if all(
        parameter.ndim == len(row) and all(map(written_alike, parameter.shape, row))
        for parameter in parameters
    ):
        return norm(x, row, *parameters, eps=epsilon)
    for parameter in parameters:
        if not fits_within(parameter.shape, x.shape):
            raise ShapeError(f"A scale or a bias of shape {parameter.shape} does not broadcast to {x.shape}.")
    y = norm(wide(x), row, eps=epsilon) * wide(parameters[0])
    return y + wide(parameters[1]) if parameters[1:] else y


@register("LayerNormalization", since=17)
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int | None,
) -> Outputs:
    axis, parameters = axis_of(axis, x.ndim), [scale] if bias is None else [scale, bias]
    y = as_dtype(_scaled(topi.layer_norm, _stashed(x, stash_type), axis, parameters, epsilon), x.dtype)
    if (outputs or 1) == 1:
        return y
    mean, variance = _moments(x, tuple(range(axis, x.ndim)), keepdims=True)
    return y, *(
        as_dtype(statistic, dtype_of(stash_type)) for statistic in (mean, 1 / topi.sqrt(variance + epsilon))
    )


@register("RMSNormalization", since=23)
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    source = _stashed(x if x.dtype == scale.dtype else wide(x), stash_type)
    return as_dtype(_scaled(topi.rms_norm, source, axis_of(axis, x.ndim), [scale], epsilon), scale.dtype)


@register("BatchNormalization", since=7)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    opset: int,
    outputs: int | None,
) -> Outputs:
    if not training_mode and (outputs or 1) > 1:
        if opset >= 14:
            raise InvalidValueError("It has one output, unless training_mode=1.")
        training_mode = 1  # Before that, asking for the statistics is what says so.
    shape, parameters = x.shape, (scale, bias, mean, variance)
    if is_flattened := x.ndim == 1 or not spatial:  # Each element of a sample is then a channel.
        x = topi.reshape(x, (shape[0], math.prod(shape[1:])))
        scale, bias, mean, variance = map(flat, parameters)
    if not training_mode:
        y = topi.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
        return topi.reshape(y, shape) if is_flattened else y
    current = _moments(x, axes := (0, *range(2, x.ndim)), keepdims=False)
    if not all(same_shape(running.shape, current[0].shape) for running in (mean, variance)):
        raise ShapeError(
            f"The running statistics must have the shape {current[0].shape}, one for each channel."
        )
    y = topi.batch_norm(
        deviations(wide(x), axes), topi.zeros_like(current[0]), current[1], scale, bias, eps=epsilon
    )
    running = (
        as_dtype(wide(old) * momentum + new * (1 - momentum), old.dtype)
        for old, new in zip((mean, variance), current, strict=True)
    )
    # The text does not define the saved variance. ONNX Runtime gives the factor that it normalised by.
    saved = [] if opset >= 14 else [current[0], 1 / topi.sqrt(current[1] + epsilon)]
    y = as_dtype(topi.reshape(y, shape) if is_flattened else y, x.dtype)
    statistics = [*running, *(as_dtype(statistic, mean.dtype) for statistic in saved)]
    return y, *(
        statistic if spatial else topi.reshape(statistic, parameters[2].shape) for statistic in statistics
    )


@register("InstanceNormalization", since=6)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    if x.ndim < 3 or not all(same_shape(parameter.shape, x.shape[1:2]) for parameter in (scale, bias)):
        raise ShapeError(
            "It takes (batch, channels, space...), with a scale and a bias for each channel, not "
            f"{x.shape}, {scale.shape} and {bias.shape}."
        )
    if not isinstance(channels := scale.shape[0], te.Expr):
        return topi.group_norm(x, max(int(channels), 1), scale, bias, epsilon)
    scale, bias = (
        wide(topi.expand_dims(parameter, tuple(range(1, x.ndim - 1)))) for parameter in (scale, bias)
    )
    return as_dtype(topi.layer_norm(wide(x), x.shape[2:], eps=epsilon) * scale + bias, x.dtype)


@register("GroupNormalization", since=18)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Value:
    if opset < 21:  # There is a scale and a bias for each group, and later for each channel.
        if not all(same_shape(parameter.shape, (num_groups,)) for parameter in (scale, bias)):
            raise ShapeError(f"Before opset 21, the scale and the bias have the shape ({num_groups},).")
        members = x.shape[1] // num_groups
        scale, bias = (
            topi.reshape(topi.broadcast_to(parameter[:, None], (num_groups, members)), (x.shape[1],))
            for parameter in (scale, bias)
        )
    return as_dtype(topi.group_norm(_stashed(x, stash_type), num_groups, scale, bias, epsilon), x.dtype)


@register("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise InvalidValueError(f"'p' is 1 or 2, not {p}.")
    norms = topi.sum(topi.abs(wide(x)) ** p, axis, keepdims=True) ** (1 / p)
    return as_dtype(topi.where(topi.equal(norms, 0), 0, wide(x) / norms), x.dtype)


@register("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    over = tuple(sorted(axes_of(axes or None, x.ndim)))
    return as_dtype(
        deviations(wide(x), over) / (topi.std(wide(x), axis=over, keepdims=True) + epsilon), x.dtype
    )


@register("LRN")
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    if x.ndim < 2:
        raise ShapeError(f"The input must have the shape (batch, channels, ...), not {x.shape}.")
    if written_alike(x.size, 0):
        return x
    before, after = (fixed_count(size, "size", 1) - 1) // 2, size // 2
    if isinstance(channels := x.shape[1], int):  # However vast the window, only the channels are in it.
        before, after = min(before, channels), min(after, channels)
    squares = topi.reshape(topi.square(wide(x)), (x.shape[0], channels, math.prod(x.shape[2:])))
    squares = topi.pad(squares, ((0, 0), (before, after), (0, 0)))
    sums = topi.reshape(topi.avg_pool2d(squares, (before + after + 1, 1), 1, divisor_override=1), x.shape)
    return as_dtype(wide(x) / (bias + alpha / size * sums) ** beta, x.dtype)


@register("Dropout", since=7)
def dropout_7(x: Value, *, ratio: float = 0.5, opset: int, outputs: int | None) -> Outputs:
    """The text does not say what the mask holds outside training, and ONNX Runtime gives zeros."""
    return (x, topi.zeros(x.shape, x.dtype if opset < 10 else np.bool_)) if outputs == 2 else x


@register("Dropout", since=12)
def dropout(
    x: Value, ratio: Value | None = None, training: Value | None = None, *, seed: int = 0, outputs: int | None
) -> Outputs:
    if training is not None and numbers(training) != [False] and (ratio is None or numbers(ratio) != [0]):
        raise MissingKernelError(
            "Training with a ratio other than 0 needs random numbers, and none are drawn."
        )
    return (x, topi.ones(x.shape, np.bool_)) if outputs == 2 else x
