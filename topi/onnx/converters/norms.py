"""Normalisations, and dropout where it drops nothing."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from topi.core.shapes import written_alike
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.operands import as_dtype, check_shape, check_shapes, flat, ops, wide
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


def _moments(x: Value, axes: tuple[int, ...], *, keepdims: bool) -> tuple[Value, Value]:
    x = wide(x)
    return ops.mean(x, axis=axes, keepdims=keepdims), ops.var(x, axis=axes, keepdims=keepdims)


def _scaled(
    norm: Callable[..., Value], x: Value, axis: int, parameters: Sequence[Value], epsilon: float
) -> Value:
    """`norm` of the axes from `axis` on, times the first of `parameters`, plus the second if there is one."""
    row = x.shape[axis:]
    if all(given.ndim == len(row) and all(map(written_alike, given.shape, row)) for given in parameters):
        return norm(x, row, *parameters, eps=epsilon)
    for parameter in parameters:
        if not fits_within(parameter.shape, x.shape):
            raise ShapeError(f"A scale or a bias of shape {parameter.shape} does not broadcast to {x.shape}.")
    y = ops.multiply(norm(wide(x), row, eps=epsilon), wide(parameters[0]))
    return ops.add(y, wide(parameters[1])) if parameters[1:] else y


@register("LayerNormalization")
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
    y = as_dtype(_scaled(ops.layer_norm, _stashed(x, stash_type), axis, parameters, epsilon), x.dtype)
    if (outputs or 1) == 1:
        return y
    mean, variance = _moments(x, tuple(range(axis, x.ndim)), keepdims=True)
    stash = dtype_of(stash_type)
    return y, as_dtype(mean, stash), as_dtype(1 / ops.sqrt(variance + epsilon), stash)


@register("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    source = _stashed(x if x.dtype == scale.dtype else wide(x), stash_type)
    return as_dtype(_scaled(ops.rms_norm, source, axis_of(axis, x.ndim), [scale], epsilon), scale.dtype)


@register("BatchNormalization")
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
        x = ops.reshape(x, (shape[0], math.prod(shape[1:])))
        scale, bias, mean, variance = map(flat, parameters)
    if not training_mode:
        y = ops.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
        return ops.reshape(y, shape) if is_flattened else y
    axes = (0, *range(2, x.ndim))
    check_shapes("_ channels ..., channels, channels", X=x, input_mean=mean, input_var=variance)
    new_mean, new_variance = _moments(x, axes, keepdims=False)
    centred = deviations(wide(x), axes)
    y = ops.batch_norm(centred, ops.zeros_like(new_mean), new_variance, scale, bias, eps=epsilon)
    pairs = (mean, new_mean), (variance, new_variance)
    statistics = [as_dtype(wide(old) * momentum + new * (1 - momentum), old.dtype) for old, new in pairs]
    if opset < 14:  # The text does not define the saved variance. ONNX Runtime gives the factor that it used.
        saved = new_mean, 1 / ops.sqrt(new_variance + epsilon)
        statistics += [as_dtype(statistic, mean.dtype) for statistic in saved]
    if not spatial:
        statistics = [ops.reshape(statistic, parameters[2].shape) for statistic in statistics]
    return as_dtype(ops.reshape(y, shape) if is_flattened else y, x.dtype), *statistics


@register("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    check_shapes("_ channels _ ..., channels, channels", input=x, scale=scale, B=bias)
    if not isinstance(channels := scale.shape[0], te.Expr):
        return ops.group_norm(x, max(int(channels), 1), scale, bias, epsilon)
    y, space = ops.layer_norm(wide(x), x.shape[2:], eps=epsilon), tuple(range(1, x.ndim - 1))
    return as_dtype(y * wide(ops.expand_dims(scale, space)) + wide(ops.expand_dims(bias, space)), x.dtype)


@register("GroupNormalization")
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
        check_shape(scale, (num_groups,), "scale")
        check_shape(bias, (num_groups,), "bias")
        scale, bias = (ops.repeat(parameter, x.shape[1] // num_groups) for parameter in (scale, bias))
    return as_dtype(ops.group_norm(_stashed(x, stash_type), num_groups, scale, bias, epsilon), x.dtype)


@register("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    if p not in (1, 2):
        raise InvalidValueError(f"'p' is 1 or 2, not {p}.")
    norms = ops.sum(ops.abs(wide(x)) ** p, axis, keepdims=True) ** (1 / p)
    return as_dtype(ops.where(ops.equal(norms, 0), 0, wide(x) / norms), x.dtype)


@register("MeanVarianceNormalization")
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    over = tuple(sorted(axes_of(axes or None, x.ndim)))
    spread = ops.std(wide(x), axis=over, keepdims=True)
    return as_dtype(deviations(wide(x), over) / (spread + epsilon), x.dtype)


@register("LRN")
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    check_shapes("batch channels ...", X=x)
    if written_alike(x.size, 0):
        return x
    before, after = (fixed_count(size, "size", 1) - 1) // 2, size // 2
    if isinstance(channels := x.shape[1], int):  # However vast the window, only the channels are in it.
        before, after = min(before, channels), min(after, channels)
    squares = ops.reshape(ops.square(wide(x)), (x.shape[0], channels, math.prod(x.shape[2:])))
    squares = ops.pad(squares, ((0, 0), (before, after), (0, 0)))
    sums = ops.reshape(ops.avg_pool2d(squares, (before + after + 1, 1), 1, divisor_override=1), x.shape)
    return as_dtype(wide(x) / (bias + alpha / size * sums) ** beta, x.dtype)
