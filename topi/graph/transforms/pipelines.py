"""Picks the large values that are better not stored, because their readers need only a block of them at a time."""

import math
from collections.abc import Mapping, Sequence

from schedules.analysis.dataflow import StagePattern
from schedules.ir.expr import ONE
from targets.backend import facts
from topi.core.shapes import written_alike
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms.binding import Binding

_MOST_LAYERS = 3  # Each more needs room in the cache, and makes those before it overlap more.
_MOST_SHRINKING = 512
_CACHES = 8  # A smaller value than so many second-level caches is cheap enough to store.


def is_large(value: Value) -> bool:
    """Never on a target with no caches to block for. A batch of any size counts as one sample."""
    return (
        bool(facts().vector_bytes and facts().cache_bytes)
        and bytes_of(value) >= _CACHES * facts().cache_bytes[:2][-1]
    )


def bytes_of(value: Value) -> int:
    return math.prod(size for size in value.shape if type(size) is int) * value.dtype.itemsize


def can_stream(
    producers: Sequence[Node], consumers: Sequence[Node], bindings: Mapping[Node, Binding]
) -> bool:
    """Whether two groups of nodes are worth one kernel.

    Either the first slides windows and the second overlaps little, or the second reduces rows.
    """
    before, after = (
        [anchors for node in group if (anchors := _anchors(bindings[node]))]
        for group in (producers, consumers)
    )
    if len(before) == 1 and not after and _reduces_rows(producers[0], consumers, bindings):
        return True
    if (
        not any(stage.window_axes for anchors in before for stage in anchors)
        or len(before) + len(after) > _MOST_LAYERS
    ):
        return False
    if any(bindings[node].is_ordered or not _keeps_space(node) for node in consumers):
        return False
    has_own_layout = any(tensor.op.strides for node in producers for tensor in bindings[node].outputs)
    if has_own_layout and any(_sums_rows(stage) for node in consumers for stage in bindings[node].stages):
        return False
    return not any(stage.contraction and _overlaps(stage) for anchors in after for stage in anchors)


def _reduces_rows(producer: Node, consumers: Sequence[Node], bindings: Mapping[Node, Binding]) -> bool:
    """Whether one number is left of each row, as of the distances to a point's neighbours."""
    (*rows, _), left = producer.outputs[0].shape, consumers[0].outputs[0].shape
    is_reduced = any(
        len(shape) == len(left) and all(map(written_alike, shape, left)) for shape in (rows, (*rows, 1))
    )
    return is_reduced and not any(bindings[node].is_ordered for node in consumers)


def _anchors(binding: Binding) -> list[StagePattern]:
    return [stage for stage in binding.stages if stage.is_anchor]


def _keeps_space(node: Node) -> bool:
    """Whether it leaves enough outputs to make blocks of, which a sum over whole images does not."""
    return bytes_of(node.outputs[0]) * _MOST_SHRINKING >= max(map(bytes_of, node.inputs), default=0)


def _sums_rows(stage: StagePattern) -> bool:
    """Whether it reduces whole rows, which must then lie along memory."""
    last = (read.operands[-1] for reads in stage.reads.values() for read in reads if read.operands)
    return not stage.is_anchor and any(not index.variables.isdisjoint(stage.op.reduce_axis) for index in last)


def _overlaps(stage: StagePattern) -> bool:
    """Whether it sums over more than channels."""
    return stage.window_axes == 0 or sum(axis.extent is not ONE for axis in stage.op.reduce_axis) > 1
