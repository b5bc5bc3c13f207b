"""The rules of sparse products. The gradient of a matrix is that of its values, so no dense copy is made."""

import math
from collections.abc import Callable
from typing import Any

import topi
from topi.autodiff.rules.table import Gradients, rule
from topi.methods import Methods
from topi.sparse import CSR, sampled_matmul, to_dense
from topi.sparse.operators import at_non_zeros


def as_rows(x: Methods) -> Methods:
    """A matrix, whose rows run along the last axis of `x`."""
    return topi.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _of_values(values: Callable[[], Any]) -> Any:
    """The entries of a sparse matrix's three arrays."""
    return values, None, None


def _of_outer(matrix: CSR, by_row: Methods, by_column: Methods) -> Methods:
    """The gradient of `matrix`, which if dense would be the sum of the outer products of the other two's rows."""
    return _of_values(lambda: sampled_matmul(matrix, as_rows(by_row).mT, as_rows(by_column)))


def _flipped(x: Methods) -> Methods:
    return x.mT if x.ndim > 1 else x


def of_matmul(g: Methods, x1: Any, x2: Any) -> Gradients:
    if type(x2) is CSR:
        return {"x1": lambda: topi.linear(g, x2), "x2": _of_outer(x2, x1, g)}
    return {
        "x1": _of_outer(x1, _flipped(g), _flipped(x2)),
        "x2": lambda: _flipped(topi.matmul(_flipped(g), x1)),
    }


def of_linear(g: Methods, x: Any, weight: Any) -> Gradients:
    if type(weight) is CSR:
        return {"input": lambda: topi.matmul(g, weight), "weight": _of_outer(weight, g, x), "bias": g}
    return {
        "input": _of_outer(x, _flipped(g), weight),
        "weight": lambda: topi.matmul(_flipped(g), x),
        "bias": g,
    }


@rule(sampled_matmul)
def _sampled_matmul(g: Methods, y: Methods, pattern: CSR, x1: Methods, x2: Methods) -> Gradients:
    spread = pattern._replace(values=g)
    return {"pattern": None, "x1": lambda: topi.linear(spread, x2), "x2": lambda: topi.matmul(x1.mT, spread)}


@rule(to_dense)
def _to_dense(g: Methods, y: Methods, matrix: CSR) -> Gradients:
    return _of_values(lambda: at_non_zeros(matrix, g))


@rule(at_non_zeros)
def _at_non_zeros(g: Methods, y: Methods, pattern: CSR, x: Methods) -> Gradients:
    return {"pattern": None, "x": lambda: to_dense(pattern._replace(values=g))}
