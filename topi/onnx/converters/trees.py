"""`TreeEnsemble`: each row walks down all the trees at once, a level at each step."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import InvalidValueError
from schedules import te
from topi.graph.ir.nodes import Value
from topi.onnx.errors import MissingKernelError
from topi.onnx.limits import MOST_FILLED_BYTES
from topi.onnx.operands import as_dtype, check_shapes, ops, wide
from topi.onnx.partial_eval import constant
from topi.onnx.registry import register
from topi.ops.declaring import internal
from topi.ops.parameters import count
from topi.ops.stages import made

Array = npt.NDArray[Any]

_LESS, _EQUAL, _GREATER, _MISSING = 1, 2, 4, 8
_OUTCOMES = np.array(
    [_LESS | _EQUAL, _LESS, _GREATER | _EQUAL, _GREATER, _EQUAL, _LESS | _GREATER | _MISSING, 0]
)
"""For each mode, the outcomes of comparing a feature with the split for which the true branch is taken."""
_MEMBER, _DEEPEST = 6, 4096
_AVERAGE, _SUM, _MIN, _MAX = range(4)
_NONE, _SOFTMAX, _LOGISTIC, _SOFTMAX_ZERO, _PROBIT = range(5)


@internal
def _walked(
    x: te.Tensor, roots: te.Tensor, nodes: te.Tensor, splits: te.Tensor, members: te.Tensor | None, depth: int
) -> te.Tensor:
    """The node that each row reaches in each tree.

    A row of `nodes` is a feature, the outcomes that count as true, the next node if false and if true, and a row
    of `members`.
    """
    shape = x.shape[0], roots.shape[0]
    state = te.placeholder((depth + 1, *shape), "int32", "node")

    def feature(t: te.Expr, row: te.Expr, tree: te.Expr) -> te.Expr:
        return x(row, nodes(state(t - 1, row, tree), 0))

    def is_member(*at: te.Expr) -> te.Expr:
        assert members is not None
        k, node = te.reduce_axis((0, members.shape[1]), "member"), state(at[0] - 1, *at[1:])
        return te.max((feature(*at) == members(nodes(node, 4), k)).astype("int32"), k)

    found = None if members is None else made("is_member", state.shape, is_member)

    def step(*at: te.Expr) -> te.Expr:
        node, value = state(at[0] - 1, *at[1:]), feature(*at)
        ordered = te.if_then_else(
            value < splits(node), _LESS, te.if_then_else(value > splits(node), _GREATER, _EQUAL)
        )
        is_true = nodes(node, 1) & te.if_then_else(te.isnan(value), _MISSING, ordered).astype("int32") != 0
        is_true = is_true if found is None else is_true | (found(*at) != 0)
        return te.if_then_else(is_true, nodes(node, 3), nodes(node, 2))

    path = te.scan(
        made("root", (1, *shape), lambda _, row, tree: roots(tree)), made("step", state.shape, step), state
    )
    return made("walked", shape, lambda *at: path(depth, *at))


def _checked(values: Sequence[int] | Array, length: int, end: int | Array, name: str) -> Array:
    array = np.asarray(values, np.int64)
    if array.shape != (length,):
        raise InvalidValueError(f"{name!r} must have {length} elements, not the shape {array.shape}.")
    for value in array[(array < 0) | (array >= end)][:1]:
        raise InvalidValueError(f"{name!r} has {value}, which is out of range.")
    return array


def _depth(roots: Array, branches: Array) -> int:
    """The most steps to a leaf. Leaves are numbered after the rows of `branches`."""
    level = np.unique(roots)
    for depth in range(min(len(branches), _DEEPEST) + 1):
        if not level.size:
            return depth
        below = branches[level]
        level = np.unique(below[below < len(branches)])
    raise InvalidValueError(f"The nodes of a tree form a cycle, or are more than {_DEEPEST:,} deep.")


def _member_table(values: Array | None, sets: int) -> Array:
    """A row for each set, filled up with NaN, after one that is empty."""
    ends = np.flatnonzero(np.isnan(values := np.zeros(0) if values is None else values.ravel()))
    if len(ends) != sets:
        raise InvalidValueError(
            f"'membership_values' must have {sets} sets that end in NaN, not {len(ends)}."
        )
    parts = np.split(values, ends + 1)[:sets]
    shape = sets + 1, max(map(len, parts))
    if 8 * math.prod(shape) > MOST_FILLED_BYTES:
        raise MissingKernelError(f"{sets:,} sets of up to {shape[1] - 1:,} members are too many.")
    table = np.full(shape, np.nan)
    for row, part in zip(table[1:], parts, strict=True):
        row[: len(part)] = part
    return table


def _aggregated(weights: Value, targets: Value, width: int, function: int) -> Value:
    """As in ONNX Runtime, a target that no leaf gives to is 0."""
    zeros = ops.zeros((weights.shape[0], width), weights.dtype)
    if function in (_AVERAGE, _SUM):
        is_single = width == 1
        total = (
            ops.sum(weights, 1, keepdims=True)
            if is_single
            else ops.scatter(zeros, targets, weights, 1, reduce="sum")
        )
        return total if function == _SUM else total / weights.shape[1]
    if function not in (_MIN, _MAX):
        raise InvalidValueError(f"'aggregate_function' is from 0 to 3, not {function}.")
    some = ops.scatter(zeros, targets, weights, 1)
    return ops.scatter(some, targets, weights, 1, reduce="min" if function == _MIN else "max")


def _transformed(scores: Value, transform: int) -> Value:
    if transform == _SOFTMAX_ZERO:
        is_zero = ops.equal(scores, 0)
        return ops.where(is_zero, 0, ops.softmax(ops.where(is_zero, -np.inf, scores), 1))
    if transform == _PROBIT:
        raise MissingKernelError("The post_transform PROBIT is not supported.")
    if transform not in (_NONE, _SOFTMAX, _LOGISTIC):
        raise InvalidValueError(f"'post_transform' is from 0 to 4, not {transform}.")
    return (
        scores
        if transform == _NONE
        else ops.softmax(scores, 1)
        if transform == _SOFTMAX
        else ops.sigmoid(scores)
    )


@register("TreeEnsemble", domain="ai.onnx.ml")
def tree_ensemble(
    x: Value,
    *,
    tree_roots: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    n_targets: int | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    aggregate_function: int = _SUM,
    post_transform: int = _NONE,
) -> Value:
    """A leaf becomes a node that leads to itself. `nodes_hitrates` is a hint, which changes no result."""
    check_shapes("rows features", X=x)
    inner, leaves = nodes_splits.size, leaf_weights.size
    width = max(leaf_targetids, default=0) + 1 if n_targets is None else int(count(n_targets, "n_targets", 1))
    targets = _checked(leaf_targetids, leaves, width, "leaf_targetids")
    roots = _checked(tree_roots, len(tree_roots), inner, "tree_roots")
    modes = _checked(nodes_modes, inner, len(_OUTCOMES), "nodes_modes")
    tracks = _checked(
        nodes_missing_value_tracks_true or [0] * inner, inner, 2, "nodes_missing_value_tracks_true"
    )

    nodes = np.zeros((inner + leaves, 5), np.int32)
    features = x.shape[1] if isinstance(x.shape[1], int) else 2**31
    nodes[:inner, 0] = _checked(nodes_featureids, inner, features, "nodes_featureids")
    nodes[:inner, 1] = _OUTCOMES[modes] | tracks * _MISSING
    sides = {"false": (nodes_falsenodeids, nodes_falseleafs), "true": (nodes_truenodeids, nodes_trueleafs)}
    for column, (side, (ids, flags)) in enumerate(sides.items(), 2):
        is_leaf = _checked(flags, inner, 2, f"nodes_{side}leafs")
        ends = np.where(is_leaf, leaves, inner)
        nodes[:inner, column] = _checked(ids, inner, ends, f"nodes_{side}nodeids") + inner * is_leaf
        nodes[inner:, column] = range(inner, inner + leaves)
    sets = np.flatnonzero(modes == _MEMBER)
    nodes[sets, 4] = range(1, len(sets) + 1)

    rows = wide(x)
    members = constant(_member_table(membership_values, len(sets)), rows.dtype) if len(sets) else None
    splits = constant(np.pad(nodes_splits.ravel(), (0, leaves)), rows.dtype)
    depth = _depth(roots, nodes[:inner, 2:4])
    leaf = _walked(rows, constant(roots, np.int32), constant(nodes), splits, members, depth) - inner
    weights = ops.take(constant(leaf_weights.ravel(), rows.dtype), leaf)
    scores = _aggregated(weights, ops.take(constant(targets), leaf), width, aggregate_function)
    return as_dtype(_transformed(scores, post_transform), x.dtype)
