"""Respells an output that appends to an input as one concatenation, which a session can then grow in place."""

from collections.abc import Callable
from typing import NamedTuple

from topi.core.shapes import written_alike
from topi.dispatch.select import building_module
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.concats import joined_axis
from topi.graph.transforms.peephole import Matcher, calls_any
from topi.ops import elementwise, manipulation, views
from topi.ops.declaring import axes_of

Writer = Callable[[Value], Node | None]
_MOVERS = (manipulation.concat, elementwise.astype, views.reshape, views.permute_dims, views.matrix_transpose)


class _Permuted(NamedTuple):
    """``permute_dims(source, axes)``."""

    source: Value
    axes: tuple[int, ...]

    def then(self, axes: tuple[int, ...]) -> "_Permuted":
        return _Permuted(self.source, tuple(self.axes[axis] for axis in axes))

    def recorded(self) -> Value:
        return self.source if self.axes == tuple(sorted(self.axes)) else views.permute_dims(*self)


def respell_appends(graph: Graph) -> Graph:
    """Looks through transpositions, calls that change nothing, empty parts, and concatenations of concatenations."""
    if not building_module.get() or not calls_any(graph, manipulation.concat):
        return graph

    def writer(value: Value) -> Node | None:
        node = graph.writers.get(value)
        return node if node and node.operator in _MOVERS and not binding_of(node).is_overridden else None

    wanted: dict[Value, tuple[int, ...]] = {}
    ends: dict[Value, Value] = {}
    inputs = set(graph.inputs)
    for output in graph.outputs:
        whole, axes = _origin(output, writer)
        if whole not in wanted and (found := _parts(whole, writer)):
            first, node = found[0][0].then(axes), graph.writers[whole]
            is_append = first.source in inputs and first.axes == tuple(range(output.ndim))
            is_plain = list(map(id, node.inputs)) == [id(part.source) for part in found[0]]
            if is_append and not (is_plain and output is whole):
                wanted[whole], ends[output] = axes, whole
    return _respelled(graph, wanted, ends) if wanted else graph


def _respelled(graph: Graph, wanted: dict[Value, tuple[int, ...]], ends: dict[Value, Value]) -> Graph:
    """`wanted` has the axes in which each concatenation is returned, and `ends` the one behind each output."""
    matcher, made = Matcher(graph), dict[Value, Value]()

    def rule(node: Node) -> object:
        value = node.outputs[0] if node.outputs else None
        if value in wanted and (found := _parts(value, lambda each: matcher.writer(each, *_MOVERS))):
            (parts, axis), axes = found, wanted[value]
            made[value] = manipulation.concat(
                [part.then(axes).recorded() for part in parts], axes.index(axis)
            )
            return _Permuted(made[value], tuple(map(axes.index, range(len(axes))))).recorded()
        return made.get(ends[value]) if value in ends else None

    return matcher.rewritten(rule)


def _origin(value: Value, writer: Writer) -> _Permuted:
    axes = tuple(range(value.ndim))
    while (node := writer(value)) and (inner := _source(node)):
        value, axes = inner.then(axes)
    return _Permuted(value, axes)


def _source(node: Node) -> _Permuted | None:
    """The input that holds all the elements of the output, unchanged."""
    (result,) = node.outputs
    same = tuple(range(result.ndim))
    if node.operator is views.permute_dims:
        axes = node.arguments["axes"]
        return _Permuted(node.inputs[0], same[::-1] if axes is None else tuple(axes_of(axes, result.ndim)))
    if node.operator is views.matrix_transpose:
        return _Permuted(node.inputs[0], (*same[:-2], same[-1], same[-2]))
    full = [value for value in node.inputs if not _is_empty(value)]
    is_same = len(full) == 1 and (full[0].dtype, full[0].ndim) == (result.dtype, result.ndim)
    return (
        _Permuted(full[0], same) if is_same and all(map(written_alike, full[0].shape, result.shape)) else None
    )


def _parts(whole: Value, writer: Writer) -> tuple[list[_Permuted], int] | None:
    """What a concatenation joins, from as far back as its first part can be followed; and its axis."""
    parts, axis = [_Permuted(whole, tuple(range(whole.ndim)))], None
    while (node := writer(parts[0].source)) and (own := joined_axis(node, binding_of(node))) is not None:
        axes = parts[0].axes
        full = [value for value in node.inputs if not _is_empty(value)]
        if axis not in (None, axes.index(own)) or not full:
            break
        axis = axes.index(own)
        parts[:1] = [_origin(full[0], writer).then(axes), *(_Permuted(value, axes) for value in full[1:])]
    return None if axis is None else (parts, axis)


def _is_empty(value: Value) -> bool:
    return any(type(size) is int and not size for size in value._shape)
