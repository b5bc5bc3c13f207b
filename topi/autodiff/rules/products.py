"""The rules of products. Each gradient is a product of views, and so gets the schedule of a contraction."""

import functools
import string
from collections.abc import Hashable, Sequence
from typing import Any

import topi
from topi.autodiff.rules.arranging import numbered
from topi.autodiff.rules.sparse import as_rows, of_linear, of_matmul
from topi.autodiff.rules.table import Gradients, rule
from topi.autodiff.vjp import unbroadcast
from topi.core.csr import holds_sparse
from topi.methods import Methods
from topi.ops.declaring import axes_of, axis_of
from topi.ops.linalg import operand_labels, term_labels
from topi.ops.views import replaced

Labels = Sequence[Hashable]


@rule(topi.matmul)
def _matmul(g: Methods, y: Methods, x1: Methods, x2: Methods, **_: object) -> Gradients:
    if holds_sparse((x1, x2)):
        return of_matmul(g, x1, x2)
    b, g = (x2, g) if x2.ndim > 1 else (topi.expand_dims(x2, -1), topi.expand_dims(g, -1))
    a, g = (x1, g) if x1.ndim > 1 else (topi.expand_dims(x1, 0), topi.expand_dims(g, -2))

    def second() -> Methods:
        # A matrix that the whole batch shares gets one long product, and not one for each member.
        found = topi.matmul(as_rows(a).mT, as_rows(g)) if b.ndim == 2 < a.ndim else topi.matmul(a.mT, g)
        return found if x2.ndim > 1 else topi.squeeze(found, -1)

    return {"x1": lambda: topi.matmul(g, b.mT), "x2": second}


@rule(topi.linear)
def _linear(g: Methods, y: Methods, x: Methods, weight: Any, bias: Any) -> Gradients:
    if holds_sparse((x, weight)):
        return of_linear(g, x, weight)
    w, columns = (weight, g) if weight.ndim > 1 else (topi.expand_dims(weight, 0), topi.expand_dims(g, -1))
    return {
        "input": lambda: topi.matmul(columns, w),
        "weight": lambda: topi.matmul(as_rows(columns).mT, as_rows(x)),
        "bias": g,
    }


def _einsum_of(arrays: Sequence[Any], labels: Sequence[Labels], kept: Labels) -> Methods:
    every = dict.fromkeys(label for term in labels for label in term)
    letters = dict(zip(every, string.ascii_letters, strict=False))
    *terms, result = ("".join(letters[label] for label in term) for term in (*labels, kept))
    return topi.einsum(f"{','.join(terms)}->{result}", *arrays)


def _of_factor(
    g: Methods, arrays: Sequence[Any], labels: Sequence[Labels], kept: Labels, place: int
) -> Methods:
    others, theirs = [g, *arrays[:place], *arrays[place + 1 :]], [kept, *labels[:place], *labels[place + 1 :]]
    sizes = dict(zip(labels[place], arrays[place].shape, strict=True))
    lone = [label for label in sizes if not any(label in term for term in theirs)]
    found = _einsum_of(others, theirs, [label for label in sizes if label not in lone])
    found, shape = topi.expand_dims(found, [list(sizes).index(label) for label in lone]), list(sizes.values())
    found = topi.broadcast_to(unbroadcast(found, shape), shape)
    if len(sizes) == len(labels[place]):
        return found
    # A label that is repeated picks a diagonal, on which the gradient is put back.
    own, whole = list(labels[place]), arrays[place].shape
    firsts = [own.index(label) for label in own]
    found = topi.expand_dims(found, [axis for axis, first in enumerate(firsts) if first != axis])

    def index(axis: int) -> Methods:
        return numbered(g, replaced((1,) * len(own), axis, whole[axis]))

    for axis, first in enumerate(firsts):
        found = found if first == axis else topi.where(topi.equal(index(axis), index(first)), found, 0)
    return found


def _of_factors(g: Methods, arrays: Sequence[Any], labels: Sequence[Labels], kept: Labels) -> Any:
    return [functools.partial(_of_factor, g, arrays, labels, kept, place) for place in range(len(arrays))]


@rule(topi.einsum)
def _einsum(g: Methods, y: Methods, subscripts: str, *operands: Any, **_: object) -> Gradients:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    labels = list(map(operand_labels, inputs.split(","), operands))
    if not arrow:
        output = "..." + "".join(
            sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
        )
    return _of_factors(g, operands, labels, term_labels(output, g.ndim - len(output.replace("...", ""))))


@rule(topi.tensordot)
def _tensordot(g: Methods, y: Methods, a: Any, b: Any, axes: Any, **_: object) -> Gradients:
    if not isinstance(axes, tuple | list):
        axes = list(range(-axes, 0)), list(range(axes))
    first, second = axes_of(axes[0], a.ndim), axes_of(axes[1], b.ndim)
    right = [first[second.index(axis)] if axis in second else a.ndim + axis for axis in range(b.ndim)]
    left = list(range(a.ndim))
    return _of_factors(g, [a, b], [left, right], [label for label in left + right if label not in first])


@rule(topi.vecdot)
def _vecdot(g: Methods, y: Methods, a: Any, b: Any, *, axis: Any, **_: object) -> Gradients:
    def labels_of(x: Methods) -> Labels:
        batch, at = range(1 - x.ndim, 0), axis_of(axis, x.ndim)
        return [*batch[:at], "k", *batch[at:]]

    return _of_factors(g, [a, b], [labels_of(a), labels_of(b)], range(-g.ndim, 0))
