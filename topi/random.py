"""Random numbers by counter, with the arguments of ``jax.random``.

A draw is a function of its key, and has the same bits on every target. For other numbers, `split` the key.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Shape, Size
from topi.core.operator import Operator
from topi.errors import ShapeError
from topi.ops import philox, variates
from topi.ops.declaring import Definition, Operand, axis_of, broadcast_shape, element, shape_of
from topi.ops.parameters import dtype_of, is_integer, kind_of, real, sizes
from topi.ops.philox import Purpose, Words
from topi.ops.reductions import argmax
from topi.ops.stages import converted, flat_index, floats, made, replaced, switch
from topi.ops.views import check_broadcast

__all__ = [
    "bernoulli", "bits", "categorical", "exponential", "fold_in", "gumbel", "key", "normal", "randint",
    "split", "uniform",
]  # fmt: skip

Sizes = Size | Sequence[Size]
_KINDS = {"a float": dtypes.is_float, "an integer": dtypes.is_integer, "unsigned": dtypes.is_unsigned}


def _operator(definition: Definition) -> Operator:
    return Operator(definition, f"topi.random.{definition.__name__}")


def _dtype(dtype: DTypeLike | None, default: str, kind: str) -> str:
    if not _KINDS[kind](name := dtype_of(dtype, default)):
        raise ArgumentError(f"'dtype' must be {kind}, such as {default}, not {name}.")
    dtypes.check_arithmetic(name)
    return name


def _shape(shape: Sizes | None, *operands: object) -> Shape:
    """`shape`, to which the operands must broadcast. Without one, it is theirs."""
    if shape is None:
        return broadcast_shape(*map(shape_of, operands))
    whole = sizes(shape, "shape")
    for operand in operands:
        check_broadcast(shape_of(operand), whole)
    return whole


def _check_integers(value: Any, name: str) -> None:
    is_array = isinstance(value, te.Tensor)
    if not (dtypes.is_integer(value.dtype) if is_array else is_integer(value)):
        given = f"an array of {value.dtype}" if is_array else kind_of(value)
        raise ArgumentError(f"{name!r} must be an integer, not {given}.")


def _one_integer(value: Any, name: str) -> te.Expr:
    _check_integers(value, name)
    if shape_of(value):
        raise ShapeError(f"{name!r} must be one integer, not an array of the shape {value.shape}.")
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            raise InvalidValueError(f"{name!r} must fit in 64 bits, and {value} does not.")
        return te.const(value, "int64" if value < 0 else "uint64")
    return te.const(element(value, (), ()))


@_operator
def key(seed: Operand) -> te.Tensor:
    """The key for an integer of up to 64 bits, or for an array of one with no axes. A key is an array of two uint32."""
    words = philox.halves(_one_integer(seed, "seed"))
    return made("key", (2,), lambda place: switch(place, words))


@_operator
def split(key: te.Tensor, num: Sizes = 2) -> te.Tensor:
    """`num` new keys, one in each row, which are independent of each other and of `key`. `num` may be a shape."""
    shape = sizes(num, "num")

    def word(*at: te.Expr) -> te.Expr:
        return switch(at[-1], philox.block_of(key, flat_index(shape, at[:-1]), Purpose.SPLIT)[:2])

    return made("split", (*shape, 2), word)


@_operator
def fold_in(key: te.Tensor, data: Operand) -> te.Tensor:
    """A new key for each integer `data`, such as the number of a step. `data` may be an array with no axes."""
    words = philox.block_of(key, _one_integer(data, "data"), Purpose.FOLD)[:2]
    return made("fold_in", (2,), lambda place: switch(place, words))


@_operator
def bits(key: te.Tensor, shape: Sizes = (), dtype: DTypeLike | None = None) -> te.Tensor:
    """Unsigned integers whose bits are all random, by default uint32."""
    whole, name = _shape(shape), _dtype(dtype, "uint32", "unsigned")
    words = philox.drawn(key, whole, max(dtypes.bits(name), 32))
    return made("bits", whole, lambda *at: words(*at).astype(name))


@_operator
def uniform(
    key: te.Tensor,
    shape: Sizes = (),
    dtype: DTypeLike | None = None,
    minval: Operand = 0.0,
    maxval: Operand = 1.0,
) -> te.Tensor:
    """Floats, by default float32, from `minval` up to but not including `maxval`. Those may be arrays.

    Where `maxval` is not above `minval`, the result is `minval`.
    """
    whole, name = _shape(shape, minval, maxval), _dtype(dtype, "float32", "a float")
    fraction, wide = philox.fractions(key, whole, name), dtypes.widened(name)

    def number(*at: te.Expr) -> te.Expr:
        low, high = (te.const(element(bound, whole, at), name).astype(wide) for bound in (minval, maxval))
        value = (low + fraction(*at) * (high - low)).astype(name).astype(wide)
        return te.if_then_else(value >= high, low, value).astype(name)  # Rounding may reach the end.

    return made("uniform", whole, number)


def _shaped(
    name: str, key: te.Tensor, shape: Sizes, dtype: DTypeLike | None, shaping: Callable[[Words], Words]
) -> te.Tensor:
    whole, result = _shape(shape), _dtype(dtype, "float32", "a float")
    numbers = philox.drawn(key, whole, dtypes.bits(dtypes.widened(result)), shaping)
    return made(name, whole, lambda *at: numbers(*at).astype(result))


@_operator
def normal(key: te.Tensor, shape: Sizes = (), dtype: DTypeLike | None = None) -> te.Tensor:
    """Floats, by default float32, from the normal distribution with a mean of 0 and a deviation of 1."""
    return _shaped("normal", key, shape, dtype, variates.normals)


@_operator
def exponential(key: te.Tensor, shape: Sizes = (), dtype: DTypeLike | None = None) -> te.Tensor:
    """Floats, by default float32, from the exponential distribution with a mean of 1."""
    return _shaped("exponential", key, shape, dtype, lambda words: list(map(variates.exponential, words)))


@_operator
def gumbel(key: te.Tensor, shape: Sizes = (), dtype: DTypeLike | None = None) -> te.Tensor:
    """Floats, by default float32, from the standard Gumbel distribution."""
    return _shaped("gumbel", key, shape, dtype, lambda words: list(map(variates.gumbel, words)))


@_operator
def bernoulli(key: te.Tensor, p: Operand = 0.5, shape: Sizes | None = None) -> te.Tensor:
    """Bools, each true with the probability `p`. By default they have the shape of `p`."""
    if isinstance(p, te.Tensor):
        dtype = dtypes.widened(floats(p, "p").dtype)
    else:
        p, dtype = philox.probability(real(p, "p")), "float32"
    whole = _shape(shape, p)
    fraction = philox.fractions(key, whole, dtype)
    return made("bernoulli", whole, lambda *at: fraction(*at) < te.const(element(p, whole, at), dtype))


def _high_product(a: te.Expr, b: te.Expr) -> te.Expr:
    """The upper half of the 128-bit product of two uint64."""
    (a_low, a_high), (b_low, b_high) = ((x & 0xFFFFFFFF, x >> 32) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    return a_high * b_high + (first >> 32) + (second >> 32)


@_operator
def randint(
    key: te.Tensor, shape: Sizes, minval: Operand, maxval: Operand, dtype: DTypeLike | None = None
) -> te.Tensor:
    """Integers, by default int32, from `minval` up to but not including `maxval`.

    Those may be arrays, which are clipped to what `dtype` holds. Where they leave no choice, the result is `minval`.
    """
    whole, name = _shape(shape, minval, maxval), _dtype(dtype, "int32", "an integer")
    least, greatest = map(int, dtypes.limits(name))
    is_wide = dtypes.bits(name) == 64
    end, working = (greatest, name) if is_wide else (greatest + 1, "int64")
    for bound, what in (minval, "minval"), (maxval, "maxval"):
        _check_integers(bound, what)
        if isinstance(bound, int) and not least <= bound <= end:
            raise InvalidValueError(f"For {name}, {what!r} must be from {least} to {end}, not {bound}.")
    if isinstance(minval, int) and isinstance(maxval, int) and minval >= maxval:
        raise InvalidValueError(f"There is no integer from {minval} up to but not including {maxval}.")
    # The range is scaled by a fraction of twice its width or more, so that no number is measurably likelier.
    words = philox.drawn(key, (*whole, 1 + is_wide), 64)

    def clipped(bound: Operand, at: Sequence[te.Expr], most: int) -> te.Expr:
        if not isinstance(bound, te.Tensor):
            return te.const(bound, working)
        low, high = map(int, dtypes.limits(bound.dtype))
        inside = te.minimum(te.maximum(element(bound, whole, at), max(low, least)), min(high, most))
        return inside.astype(working)

    def number(*at: te.Expr) -> te.Expr:
        low, high = clipped(minval, at, greatest), clipped(maxval, at, end)
        span = te.maximum(high, low).astype("uint64") - low.astype("uint64")
        offset = _high_product(words(*at, 0), span)
        if is_wide:
            lower = words(*at, 0) * span
            offset += (lower + _high_product(words(*at, 1), span) < lower).astype("uint64")
        return (low.astype("uint64") + offset).astype(name)

    return made("randint", whole, number)


@_operator
def categorical(key: te.Tensor, logits: te.Tensor, axis: int = -1, shape: Sizes | None = None) -> te.Tensor:
    """Indices along `axis`, as int32, with the probabilities ``softmax(logits, axis)``.

    By default they have the shape of the other axes. With `shape`, those are broadcast to it.
    """
    axis, dtype = axis_of(axis, floats(logits, "logits").ndim), dtypes.widened(logits.dtype)
    batch, classes = replaced(logits.shape, axis), logits.shape[axis]
    if classes == 0:
        raise ShapeError(f"Logits of the shape {logits.shape} have nothing to choose from.")
    whole = batch if shape is None else sizes(shape, "shape")
    check_broadcast(batch, whole)
    noise, place = gumbel(key, (*whole, classes), dtype), len(whole) - len(batch) + axis

    def score(*at: te.Expr) -> Any:
        logit = element(
            logits, (*whole[:place], classes, *whole[place:]), (*at[:place], at[-1], *at[place:-1])
        )
        return logit.astype(dtype) + noise(*at)

    return converted(argmax(made("scores", noise.shape, score), -1), "int32", "categorical")
