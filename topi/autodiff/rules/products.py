"""The rules of products. Each gradient is a product of views, and so gets the schedule of a contraction.

The gradient of a sparse matrix is that of its values, so no dense copy is made.
"""

import functools
import math
import string
from collections.abc import Hashable, Sequence
from typing import Any

from topi.autodiff.rules.arranging import numbered
from topi.autodiff.rules.table import RULES, Gradient, Gradients, ops, rule
from topi.autodiff.vjp import unbroadcast
from topi.core.csr import holds_sparse
from topi.methods import Methods
from topi.ops.linalg import einsum_labels, tensordot_labels, vecdot_labels
from topi.ops.stages import replaced
from topi.sparse import CSR, sampled_matmul, to_dense
from topi.sparse.operators import at_non_zeros

Labels = Sequence[Hashable]


@rule(ops.matmul)
def _matmul(g: Methods, y: Methods, x1: Methods, x2: Methods, **_: object) -> Gradients:
    if holds_sparse((x1, x2)):
        return _of_sparse_matmul(g, x1, x2)
    b, g = (x2, g) if x2.ndim > 1 else (ops.expand_dims(x2, -1), ops.expand_dims(g, -1))
    a, g = (x1, g) if x1.ndim > 1 else (ops.expand_dims(x1, 0), ops.expand_dims(g, -2))

    def second() -> Methods:
        # A matrix that the whole batch shares gets one long product, and not one for each member.
        found = ops.matmul(as_rows(a).mT, as_rows(g)) if b.ndim == 2 < a.ndim else ops.matmul(a.mT, g)
        return found if x2.ndim > 1 else ops.squeeze(found, -1)

    return {"x1": lambda: ops.matmul(g, b.mT), "x2": second}


@rule(ops.linear)
def _linear(g: Methods, y: Methods, x: Methods, weight: Methods, bias: Methods) -> Gradients:
    if holds_sparse((x, weight)):
        return _of_sparse_linear(g, x, weight)
    w, columns = (weight, g) if weight.ndim > 1 else (ops.expand_dims(weight, 0), ops.expand_dims(g, -1))
    return {
        "input": lambda: ops.matmul(columns, w),
        "weight": lambda: ops.matmul(as_rows(columns).mT, as_rows(x)),
        "bias": g,
    }


def _einsum_of(arrays: Sequence[Any], labels: Sequence[Labels], kept: Labels) -> Methods:
    every = dict.fromkeys(label for term in labels for label in term)
    letters = dict(zip(every, string.ascii_letters, strict=False))
    *terms, result = ("".join(letters[label] for label in term) for term in (*labels, kept))
    return ops.einsum(f"{','.join(terms)}->{result}", *arrays)


def _of_factor(
    g: Methods, arrays: Sequence[Any], labels: Sequence[Labels], kept: Labels, place: int
) -> Methods:
    others, theirs = [g, *arrays[:place], *arrays[place + 1 :]], [kept, *labels[:place], *labels[place + 1 :]]
    sizes = dict(zip(labels[place], arrays[place].shape, strict=True))
    lone = [label for label in sizes if not any(label in term for term in theirs)]
    found = _einsum_of(others, theirs, [label for label in sizes if label not in lone])
    found, shape = ops.expand_dims(found, [list(sizes).index(label) for label in lone]), list(sizes.values())
    found = ops.broadcast_to(unbroadcast(found, shape), shape)
    if len(sizes) == len(labels[place]):
        return found
    # A label that is repeated picks a diagonal, on which the gradient is put back.
    own, whole = list(labels[place]), arrays[place].shape
    firsts = [own.index(label) for label in own]
    found = ops.expand_dims(found, [axis for axis, first in enumerate(firsts) if first != axis])

    def index(axis: int) -> Methods:
        return numbered(g, replaced((1,) * len(own), axis, whole[axis]))

    for axis, first in enumerate(firsts):
        found = found if first == axis else ops.where(ops.equal(index(axis), index(first)), found, 0)
    return found


def _of_factors(g: Methods, arrays: Sequence[Methods], labels: Sequence[Labels], kept: Labels) -> Gradients:
    return [functools.partial(_of_factor, g, arrays, labels, kept, place) for place in range(len(arrays))]


RULES |= {
    ops.einsum: lambda g, y, text, *xs, **_: _of_factors(g, xs, *einsum_labels(text, xs)),
    ops.tensordot: lambda g, y, a, b, axes, **_: _of_factors(g, [a, b], *tensordot_labels(a, b, axes)),
    ops.vecdot: lambda g, y, a, b, axis, **_: _of_factors(g, [a, b], *vecdot_labels(a, b, axis)),
}


def as_rows(x: Methods) -> Methods:
    """A matrix, whose rows run along the last axis of `x`."""
    return ops.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _of_outer(matrix: CSR, by_row: Methods, by_column: Methods) -> Sequence[Gradient]:
    """For the three arrays of `matrix`. Its values get their part of the sum of the other two's outer products."""
    return lambda: sampled_matmul(matrix, as_rows(by_row).mT, as_rows(by_column)), None, None


def _flipped(x: Methods) -> Methods:
    return x.mT if x.ndim > 1 else x


def _of_sparse_matmul(g: Methods, x1: Any, x2: Any) -> Gradients:
    if type(x2) is CSR:
        return {"x1": lambda: ops.linear(g, x2), "x2": _of_outer(x2, x1, g)}
    flipped = _flipped(g)
    return {"x1": _of_outer(x1, flipped, _flipped(x2)), "x2": lambda: _flipped(ops.matmul(flipped, x1))}


def _of_sparse_linear(g: Methods, x: Any, weight: Any) -> Gradients:
    if type(weight) is CSR:
        return {"input": lambda: ops.matmul(g, weight), "weight": _of_outer(weight, g, x), "bias": g}
    flipped = _flipped(g)
    return {"input": _of_outer(x, flipped, weight), "weight": lambda: ops.matmul(flipped, x), "bias": g}


@rule(sampled_matmul)
def _sampled_matmul(g: Methods, y: Methods, pattern: CSR, x1: Methods, x2: Methods) -> Gradients:
    spread = pattern._replace(values=g)
    return {"pattern": None, "x1": lambda: ops.linear(spread, x2), "x2": lambda: ops.matmul(x1.mT, spread)}


RULES[to_dense] = lambda g, y, matrix: (at_non_zeros(matrix, g), None, None)
RULES[at_non_zeros] = lambda g, y, pattern, x: {"pattern": None, "x": to_dense(pattern._replace(values=g))}
