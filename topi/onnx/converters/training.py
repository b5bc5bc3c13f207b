"""Losses, and the steps of optimisers."""

from collections.abc import Callable, Sequence
from typing import Any

from topi.core.shapes import same_shape
from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.errors import InferenceError
from topi.onnx.operands import as_dtype, check_shapes, ops, scalar, wide, without_wrapping
from topi.onnx.registry import Outputs, register
from topi.ops.parameters import one_of

_TRAINING = "ai.onnx.preview.training"


@register("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> Value:
    one_of(reduction, ("none", "sum", "mean"), "reduction")
    check_shapes("n _ *rest, n *rest", input=x, target=labels)
    if weights is not None and not same_shape(weights.shape, x.shape[1:2]):
        raise ShapeError(
            f"It takes a weight for each of {x.shape[1]} classes, not the shape {weights.shape}."
        )
    is_counted = ops.ones_like(labels, "bool")
    if ignore_index is not None:  # An ignored label reads nothing, so it may be any number.
        is_counted = ops.not_equal(as_dtype(labels, "int64"), ignore_index)
    labels = without_wrapping(ops.where(is_counted, labels, 0), x.shape[1])
    picked = wide(ops.take_along_axis(x, ops.expand_dims(labels, 1), 1))[:, 0]
    shares = ops.ones_like(picked) if weights is None else wide(ops.take(weights, labels))
    losses, shares = ops.where(is_counted, -picked * shares, 0), ops.where(is_counted, shares, 0)
    if reduction != "none":
        losses = ops.sum(losses) / ops.sum(shares) if reduction == "mean" else ops.sum(losses)
    return as_dtype(losses, x.dtype)


@register("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(x: Value, labels: Value, weights: Value | None = None, **options: Any) -> Outputs:
    logarithms = ops.log_softmax(wide(x), 1)
    loss = negative_log_likelihood(logarithms, labels, weights, **options)
    return as_dtype(loss, x.dtype), as_dtype(logarithms, x.dtype)


def _each_parameter(step: Callable[..., Sequence[Value]], tensors: Sequence[Value], kinds: int) -> Outputs:
    """The inputs are all the parameters, then all their gradients, then each kind of state. So are the outputs."""
    count, extra = divmod(len(tensors), kinds)
    if extra or any(tensor is None for tensor in tensors):
        raise InferenceError(
            f"After R and T it takes {kinds} tensors for each parameter, with none left out."
        )
    results = []
    for x, gradient, *states in (tensors[at::count] for at in range(count)):
        updated = step(x, gradient, *states)
        results.append([as_dtype(new, old.dtype) for new, old in zip(updated, (x, *states), strict=True)])
    return [updated_tensor for kind in zip(*results, strict=True) for updated_tensor in kind]


@register("Adagrad", domain=_TRAINING)
def adagrad(
    rate: Value,
    count: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> Outputs:
    rate = scalar(rate, "R") / (as_dtype(scalar(count, "T"), rate.dtype) * decay_factor + 1)

    def step(x: Value, gradient: Value, squares: Value) -> Sequence[Value]:
        gradient = x * norm_coefficient + gradient
        squares = squares + gradient * gradient
        return x - rate * gradient / (ops.sqrt(squares) + epsilon), squares

    return _each_parameter(step, tensors, 3)


@register("Adam", domain=_TRAINING)
def adam(
    rate: Value,
    count: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> Outputs:
    rate, count = scalar(rate, "R"), as_dtype(scalar(count, "T"), rate.dtype)
    correction = ops.sqrt(1 - ops.pow(beta, count)) / (1 - ops.pow(alpha, count))
    rate = ops.where(ops.greater(count, 0), rate * correction, rate)

    def step(x: Value, gradient: Value, mean: Value, squares: Value) -> Sequence[Value]:
        gradient = x * norm_coefficient + gradient
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        moved = x - rate * mean / (ops.sqrt(squares) + epsilon)
        return moved * (1 - norm_coefficient_post), mean, squares

    return _each_parameter(step, tensors, 4)


@register("Momentum", domain=_TRAINING)
def momentum(
    rate: Value, count: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> Outputs:
    is_nesterov = one_of(mode, ("standard", "nesterov"), "mode") == "nesterov"
    rate, has_begun = scalar(rate, "R"), ops.greater(scalar(count, "T"), 0)

    def step(x: Value, gradient: Value, velocity: Value) -> Sequence[Value]:
        gradient = x * norm_coefficient + gradient
        velocity = velocity * alpha + ops.where(has_begun, gradient * beta, gradient)
        return x - rate * (gradient + velocity * alpha if is_nesterov else velocity), velocity

    return _each_parameter(step, tensors, 3)
