"""Products of arrays, with NumPy's rules. Each is a sum of products over labelled axes."""

import functools
import itertools
import math
import operator
from collections.abc import Collection, Hashable, Mapping, Sequence

import attrs
from numpy.typing import DTypeLike

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.te.tensor import Shape, Size
from topi.core.shapes import same_shape, same_size
from topi.dispatch.inner_calls import stands_for
from topi.errors import AxisError, ShapeError
from topi.ops.declaring import Axes, axes_of, axis_of, broadcast_shape, builtin, element, tensor
from topi.ops.parameters import fits_within, fixed_count
from topi.ops.stages import common_dtype, converted, flat_index, made, replaced, widened
from topi.ops.views import reshaped

_MOST_OPERANDS = 64  # Of einsum, which weighs every pair of them at each step.

Labels = tuple[Hashable, ...]
Subscripts = tuple[Sequence[Labels], Labels]
"""The labels of each operand, and those of the result."""


@attrs.frozen(eq=False)
class Factor:
    """A tensor with a label for each axis, and the type that its elements are converted to."""

    values: te.Tensor
    labels: Labels
    dtype: str

    @property
    def sizes(self) -> list[tuple[Hashable, Size]]:
        return list(zip(self.labels, self.values.shape, strict=True))

    def at(self, place: Mapping[Hashable, te.Expr], sizes: Mapping[Hashable, Size]) -> te.Expr:
        """Its element at an index for each label, when it is broadcast to `sizes`."""
        indices = (place[label] if same_size(size, sizes[label]) else 0 for label, size in self.sizes)
        return self.values(*indices)


@builtin
def matmul(x1: te.Tensor, x2: te.Tensor, /, *, dtype: DTypeLike | None = None) -> te.Tensor:
    """The matrix product, over batches that broadcast. An operand with one axis is a vector.

    `dtype` is the result's type, to which the operands are converted first.
    """
    a, b = tensor(x1, "x1"), tensor(x2, "x2")
    if not (a.ndim and b.ndim):
        raise ShapeError(f"matmul needs at least one axis in each array, not {a.shape} and {b.shape}.")
    _check_summed("matmul", a, a.ndim - 1, b, max(b.ndim - 2, 0))
    batch = _check_batches("matmul", a, a.shape[:-2], b, b.shape[:-2])
    rows, columns = ("i",) * (a.ndim > 1), ("j",) * (b.ndim > 1)
    left, right = (*batch_labels(a.ndim - 2), *rows, "k"), (*batch_labels(b.ndim - 2), "k", *columns)
    dtype = common_dtype(a, b) if dtype is None else dtypes.named(dtype)
    factors = Factor(a, left, dtype), Factor(b, right, dtype)
    return converted(sum_of_products(factors, (*batch, *rows, *columns), "matmul"), dtype, f"matmul.{dtype}")


@builtin
def linear(input: te.Tensor, weight: te.Tensor, bias: te.Tensor | None = None) -> te.Tensor:
    """``input @ weight.T + bias``, for a `weight` of shape (outputs, inputs), or (inputs,) for just one."""
    x, w = tensor(input, "input"), tensor(weight, "weight")
    shifts = None if bias is None else tensor(bias, "bias")
    if not x.ndim or w.ndim not in (1, 2) or not same_size(x.shape[-1], w.shape[-1]):
        raise ShapeError(
            f"linear takes an input of shape (..., inputs) and a weight of (outputs, inputs), "
            f"not {x.shape} and {w.shape}."
        )
    dtype, batch, outputs = common_dtype(x, w, shifts), tuple(range(x.ndim - 1)), ("j",) * (w.ndim - 1)
    factors = [Factor(x, (*batch, "k"), dtype), Factor(w, (*outputs, "k"), dtype)]
    product = contraction(factors, (*batch, *outputs), "product", dtype)
    return with_bias(product, shifts, dtype)


def with_bias(product: te.Tensor, shifts: te.Tensor | None, dtype: str) -> te.Tensor:
    """The end of `linear`: adds the bias in the type that `product` was summed in, and rounds once."""
    if shifts is None:
        return converted(product, dtype, "linear")
    if not fits_within(shifts.shape, product.shape):
        raise ShapeError(f"A bias of shape {shifts.shape} does not broadcast to the result, {product.shape}.")

    def at_point(*at: te.Expr) -> te.Expr:
        return (product(*at) + widened(element(shifts, product.shape, at), dtype)).astype(dtype)

    return made("linear", product.shape, at_point)


@builtin
def vecdot(x1: te.Tensor, x2: te.Tensor, /, *, axis: int = -1, dtype: DTypeLike | None = None) -> te.Tensor:
    """The dot products of the vectors along `axis`. The other axes broadcast."""
    a, b = tensor(x1, "x1"), tensor(x2, "x2")
    return _product("vecdot", [a, b], *vecdot_labels(a, b, axis), dtype)


def vecdot_labels(a: te.Tensor, b: te.Tensor, axis: int) -> Subscripts:
    i, j = axis_of(axis, a.ndim), axis_of(axis, b.ndim)
    _check_summed("vecdot", a, i, b, j)
    batch = _check_batches("vecdot", a, replaced(a.shape, i), b, replaced(b.shape, j))
    left, right = batch_labels(a.ndim - 1), batch_labels(b.ndim - 1)
    return [(*left[:i], "k", *left[i:]), (*right[:j], "k", *right[j:])], batch


@builtin
def tensordot(
    x1: te.Tensor, x2: te.Tensor, /, axes: int | Sequence[Axes] = 2, *, dtype: DTypeLike | None = None
) -> te.Tensor:
    """Sums products over the last `axes` axes of `x1` and the first of `x2`, or over a pair of lists of axes."""
    a, b = tensor(x1, "x1"), tensor(x2, "x2")
    return _product("tensordot", [a, b], *tensordot_labels(a, b, axes), dtype)


def tensordot_labels(a: te.Tensor, b: te.Tensor, axes: int | Sequence[Axes]) -> Subscripts:
    if not isinstance(axes, tuple | list):
        number = fixed_count(axes, "axes", 0)
        if number > min(a.ndim, b.ndim):
            raise AxisError(f"axes={number} is out of range for the shapes {a.shape} and {b.shape}.")
        axes = list(range(-number, 0)), list(range(number))
    if len(axes) != 2 or any(side is None for side in axes):
        raise ArgumentError(f"'axes' is a number, or the axes of x1 and those of x2, not {axes!r}.")
    first, second = axes_of(axes[0], a.ndim), axes_of(axes[1], b.ndim)
    if len(first) != len(second):
        raise ShapeError(f"tensordot sums over pairs of axes, and cannot pair {first} with {second}.")
    for i, j in zip(first, second, strict=True):
        _check_summed("tensordot", a, i, b, j)
    left = tuple(f"k{first.index(axis)}" if axis in first else f"i{axis}" for axis in range(a.ndim))
    right = tuple(f"k{second.index(axis)}" if axis in second else f"j{axis}" for axis in range(b.ndim))
    return [left, right], tuple(label for label in left + right if not label.startswith("k"))


@builtin
def einsum(subscripts: str, /, *operands: te.Tensor, dtype: DTypeLike | None = None) -> te.Tensor:
    """Einstein's summation, such as ``einsum("bij,bjk->bik", a, b)``, in NumPy's notation.

    Three or more operands are multiplied two at a time, the pair that shrinks the most going first.
    """
    if not isinstance(subscripts, str):
        raise ArgumentError(f'einsum begins with a string such as "ij,jk->ik", not {subscripts!r}.')
    if len(operands) > _MOST_OPERANDS:
        raise ArgumentError(f"einsum takes {_MOST_OPERANDS} operands at most, not {len(operands)}.")
    tensors = [tensor(operand, "operands") for operand in operands]
    return _product("einsum", tensors, *einsum_labels(subscripts, tensors), dtype)


def einsum_labels(subscripts: str, tensors: Sequence[te.Tensor]) -> Subscripts:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != len(tensors):
        raise ArgumentError(f"{subscripts!r} describes {len(terms)} operands, and there are {len(tensors)}.")
    labels = []
    for term, x in zip(terms, tensors, strict=True):
        labels.append(_term_labels(term, x.ndim - len(term.replace("...", ""))))
        if len(labels[-1]) != x.ndim:
            raise ShapeError(f"The term {term!r} of einsum does not fit its operand, of shape {x.shape}.")
    _check_sizes(subscripts, tensors, labels)
    every = [label for own in labels for label in own]
    unnamed = len({label for label in every if isinstance(label, int)})
    if not arrow:
        output = "..." + "".join(letter for letter in sorted(inputs) if every.count(letter) == 1)
    if unnamed and "..." not in output:
        raise InvalidValueError(f"{subscripts!r} has axes under ..., so its output needs ... too.")
    kept = _term_labels(output, unnamed)
    for label in kept:
        if label not in every or kept.count(label) > 1:
            problem = "is repeated" if label in every else "is in no operand"
            raise InvalidValueError(f"In the output of {subscripts!r}, the index {label!r} {problem}.")
    return labels, kept


def sum_of_products(factors: Sequence[Factor], kept: Labels, name: str) -> te.Tensor:
    """One stage, in the type that it accumulates in, which sums over the labels that are not `kept`."""
    sizes = _sizes(factors)
    summed = {label: te.reduce_axis((0, sizes[label]), str(label)) for label in sizes if label not in kept}

    def at_point(*at: te.Expr) -> te.Expr:
        place = dict(zip(kept, at, strict=True)) | summed
        elements = (widened(factor.at(place, sizes), factor.dtype) for factor in factors)
        term: te.Expr = functools.reduce(operator.mul, elements)
        return te.sum(term, axis=list(summed.values()), dtype=term.dtype) if summed else term

    return made(name, [sizes[label] for label in kept], at_point)


def contraction(factors: Sequence[Factor], kept: Labels, name: str, dtype: str) -> te.Tensor:
    """As `sum_of_products`. If that is a matrix product, an override of `matmul` for `dtype` computes it."""
    stage = sum_of_products(factors, kept, name)
    if len(factors) != 2 or set(factors[0].labels) <= set(kept):
        return stage
    return as_matmul(stage, factors[0], factors[1], kept, dtype)


def as_matmul(stage: te.Tensor, left: Factor, right: Factor, kept: Labels, dtype: str) -> te.Tensor:
    """Declares that `stage`, with the labels `kept`, is the product of two factors, and so a call of `matmul`.

    The operands of that call are matrices of `dtype`. They have batch axes only for labels that both factors keep.
    """
    batch = [label for label in kept if label in left.labels and label in right.labels]
    rows = [label for label in kept if label not in right.labels]
    columns = [label for label in kept if label not in left.labels]
    summed = [label for label in dict.fromkeys(left.labels) if label not in kept]
    sizes = _sizes([left, right])

    def matrices(factor: Factor, down: Sequence[Hashable], across: Sequence[Hashable]) -> te.Tensor:
        labels, x = (*batch, *down, *across), factor.values
        own = sizes | {label: size for label, size in factor.sizes if label in batch}
        shape = [own[label] for label in labels]
        if labels != factor.labels or x.dtype != dtype or not same_shape(shape, x.shape):
            x = made(
                x.name, shape, lambda *at: factor.at(dict(zip(labels, at, strict=True)), own).astype(dtype)
            )
        merged = (math.prod(sizes[label] for label in group) for group in (down, across))
        return x if len(down) == len(across) == 1 else reshaped(x, (*shape[: len(batch)], *merged), x.name)

    def finish(product: te.Tensor) -> te.Tensor:
        if kept == (*batch, *rows, *columns) and len(rows) == len(columns) == 1:
            return converted(product, stage.dtype, stage.name)

        def at_point(*at: te.Expr) -> te.Expr:
            place = dict(zip(kept, at, strict=True))
            i, j = (flat_index([sizes[k] for k in run], [place[k] for k in run]) for run in (rows, columns))
            return product(*(place[label] for label in batch), i, j).astype(stage.dtype)

        return made(stage.name, stage.shape, at_point)

    return stands_for(
        stage, matmul, lambda: (matrices(left, rows, summed), matrices(right, summed, columns)), finish
    )


def _sizes(factors: Sequence[Factor]) -> dict[Hashable, Size]:
    """The size that each label broadcasts to."""
    sizes: dict[Hashable, Size] = {}
    for label, size in (pair for factor in factors for pair in factor.sizes):
        (sizes[label],) = broadcast_shape([sizes.get(label, size)], [size])
    return sizes


def _product(
    name: str, tensors: Sequence[te.Tensor], labels: Sequence[Labels], kept: Labels, wanted: object
) -> te.Tensor:
    dtype = common_dtype(*tensors) if wanted is None else dtypes.named(wanted)
    factors = [Factor(values, own, dtype) for values, own in zip(tensors, labels, strict=True)]
    steps = itertools.count()

    def joined(group: Sequence[Factor]) -> list[Factor]:
        left = _labels_left(group, factors, kept)
        part = contraction(group, left, f"{name}.part{next(steps)}", dtype)
        return [Factor(part, left, dtypes.widened(dtype)), *(rest for rest in factors if rest not in group)]

    # An axis that only one operand has is summed first, or its length would multiply the others' work.
    for factor in list(factors) if len(factors) > 1 else ():
        if set(factor.labels) != set(_labels_left([factor], factors, kept)):
            factors = joined([factor])
    while len(factors) > 2:
        factors = joined(min(itertools.combinations(factors, 2), key=lambda pair: _cost(pair, factors, kept)))
    return converted(contraction(factors, kept, name, dtype), dtype, f"{name}.{dtype}")


def _labels_left(group: Collection[Factor], factors: Sequence[Factor], kept: Labels) -> Labels:
    """The labels of `group` that the result or another factor still needs."""
    needed = {*kept, *(label for factor in factors if factor not in group for label in factor.labels)}
    return tuple(dict.fromkeys(label for factor in group for label in factor.labels if label in needed))


def _cost(pair: Collection[Factor], factors: Sequence[Factor], kept: Labels) -> tuple[bool, float, float]:
    """Outer products go last; then by how much the data grows, and by the work.

    Every order is right, so estimates decide it, and no kernel is tied to the sizes that it was made for.
    """
    sizes: dict[Hashable, float] = {}
    for label, size in (sized for factor in pair for sized in factor.sizes):
        sizes[label] = max(sizes.get(label, 0), estimate(te.const(size)))
    before = sum(math.prod(sizes[label] for label in factor.labels) for factor in pair)
    after = math.prod(sizes[label] for label in _labels_left(pair, factors, kept))
    is_outer = len(sizes) == sum(len(set(factor.labels)) for factor in pair)
    return is_outer, after - before, math.prod(sizes.values())


def batch_labels(rank: int) -> Labels:
    """Labels for axes that broadcast, and so are aligned at the end."""
    return tuple(range(-rank, 0))


def _term_labels(term: str, unnamed: int) -> Labels:
    """The labels of one term of einsum's, in which ``...`` stands for `unnamed` axes."""
    before, dots, after = term.partition("...")
    for letter in before + after:
        if not (letter.isascii() and letter.isalpha()):
            raise InvalidValueError(
                f"A term of einsum is letters and at most one ..., and {term!r} has {letter!r}."
            )
    return (*before, *batch_labels(unnamed if dots else 0), *after)


def _check_sizes(subscripts: str, tensors: Sequence[te.Tensor], labels: Sequence[Labels]) -> None:
    """An index has one size within an operand; between operands, a size of 1 broadcasts."""
    sizes: dict[Hashable, Size] = {}
    for operand, own in zip(tensors, labels, strict=True):
        for label, size in zip(own, operand.shape, strict=True):
            within, known = operand.shape[own.index(label)], sizes.setdefault(label, size)
            broadcasts = same_size(size, known) or same_size(size, 1) or same_size(known, 1)
            if not (same_size(size, within) and broadcasts):
                index = f"the index {label!r}" if isinstance(label, str) else "an axis under ..."
                raise ShapeError(
                    f"In {subscripts!r}, {index} has the sizes {known if same_size(size, within) else within} "
                    f"and {size}. The shapes are {', '.join(str(operand.shape) for operand in tensors)}."
                )
            (sizes[label],) = broadcast_shape([known], [size])


def _check_summed(name: str, a: te.Tensor, i: int, b: te.Tensor, j: int) -> None:
    if not same_size(a.shape[i], b.shape[j]):
        raise ShapeError(
            f"{name} sums over axis {i} of {a.shape} and axis {j} of {b.shape}, "
            f"whose sizes {a.shape[i]} and {b.shape[j]} differ."
        )


def _check_batches(name: str, a: te.Tensor, first: Shape, b: te.Tensor, second: Shape) -> Labels:
    """Gives the labels of the batch that `first` and `second` broadcast to."""
    try:
        return batch_labels(len(broadcast_shape(first, second)))
    except ShapeError:
        raise ShapeError(
            f"{name} of {a.shape} and {b.shape}: the batches {first} and {second} do not broadcast."
        ) from None
