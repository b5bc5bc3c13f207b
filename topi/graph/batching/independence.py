"""Decides whether a graph may be run on parts of a batch, and the parts' results be put together.

Few modules are ever asked, so compiling keeps only an outline of the graph, which holds none of its weights.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import attrs
import numpy as np
import numpy.typing as npt

from schedules.ir.expr import ONE, Const, Expr, Var
from schedules.ir.promotion import convert
from schedules.te.tensor import Size
from topi.dispatch.select import unseen
from topi.graph.batching.row_analysis import Batched, Fact, Mixed, RowAnalysis, Unbatched, formula_of_constant
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value, variables_of
from topi.graph.runtime.program import Batching

_MOST_COMBINED = 4
_MOST_INDICES = 1 << 16


class _OutlineNode(NamedTuple):
    """A node, which refers to its values and its definition by number."""

    name: str
    definition: int
    inputs: Sequence[int]
    outputs: Sequence[int]


class Outline:
    def __init__(self, graph: Graph) -> None:
        self._inputs = {value.name: value.shape for value in graph.inputs}
        self._groups: dict[Expr, list[str]] = {}
        for name, shape in self._inputs.items():
            if shape and isinstance(size := convert(shape[0]), Var | Const):
                self._groups.setdefault(size, []).append(name)
        places: dict[Value, int] = {value: at for at, value in enumerate(graph.inputs)}

        def placed(values: Sequence[Value]) -> list[int]:
            return [places.setdefault(value, len(places)) for value in values]

        firsts: dict[Hashable, tuple[int, Node]] = {}
        self._calls = [
            _OutlineNode(
                node.name,
                firsts.setdefault(node.signature, (len(firsts), node))[0],
                placed(node.inputs),
                placed(node.outputs),
            )
            for node in graph.nodes
        ]
        # Now, since a definition may read what changes later.
        with unseen():
            self._definitions = [(node.definition, node.call.has_symbols) for _, node in firsts.values()]
        shapes = [value.shape for value in graph.outputs]
        self._outputs = list(zip(graph.output_names, placed(graph.outputs), shapes, strict=True))
        fixed = [size.value for size in self._groups if isinstance(size, Const) and size.value > 1]
        constants = {at: value.constant for value, at in places.items() if value.constant is not None}
        self._repeated = {at: _repeated(data, fixed) for at, data in constants.items()}
        self._indices = {
            at: data.copy()
            for at, data in constants.items()
            if data.dtype == np.int64 and 0 < data.size <= _MOST_INDICES
        }

    def batchings(self) -> list[Batching]:
        """Returns a verdict for each set of inputs that could be a batch."""
        return self._batchings

    @functools.cached_property
    def _batchings(self) -> list[Batching]:
        found, sizes = [], variables_of(size for shape in self._inputs.values() for size in shape)
        for size, names in self._groups.items():
            if size is ONE:  # A row that is alone in its batch meets no other.
                axes = [0 if shape and convert(shape[0]) is ONE else None for _, _, shape in self._outputs]
                found.append(self._verdict(names, axes, [Unbatched()] * len(axes)))
            elif not isinstance(size, Const) or size.value:
                batch, known = RowAnalysis(size, sizes), dict[Hashable, list[Fact]]()
                for some in _parts_of(names) if isinstance(size, Const) else [names]:
                    facts = self._facts(batch, some, known)
                    pairs = zip(facts, self._outputs, strict=True)
                    axes = [_axis_of(batch, fact, shape) for fact, (_, _, shape) in pairs]
                    found.append(self._verdict(some, axes, facts))
        return found

    @functools.cached_property
    def _constants(self) -> dict[int, Unbatched]:
        known = {at: formula_of_constant(data) for at, data in self._indices.items()}
        return {at: Unbatched(repeated, known.get(at)) for at, repeated in self._repeated.items()}

    def _facts(
        self, batch: RowAnalysis, batched: Sequence[str], known: dict[Hashable, list[Fact]]
    ) -> list[Fact]:
        """Propagates facts from the inputs through the nodes, and returns those of the outputs."""
        facts: dict[int, Fact] = dict(self._constants)
        for at, (name, shape) in enumerate(self._inputs.items()):
            if batch.growing(shape) - ({0} if name in batched else set()):
                reason = "has the batch's size elsewhere than as its first axis"
                facts[at] = Mixed(reason, f"the input {name!r}")
            else:
                facts[at] = Batched(0) if name in batched else Unbatched()
        for call in self._calls:
            given = [facts[at] for at in call.inputs]
            if spoiled := [fact for fact in given if isinstance(fact, Mixed) and fact.formula is None]:
                facts.update(dict.fromkeys(call.outputs, spoiled[0]))
                continue
            if (key := (call.definition, *given)) not in known:
                definition, has_symbols = self._definitions[call.definition]
                inputs, outputs = definition.inputs, definition.results.tensors
                known[key] = batch.through(dict(zip(inputs, given, strict=True)), outputs, has_symbols)
            for at, fact in zip(call.outputs, known[key], strict=True):
                facts[at] = fact
                if isinstance(fact, Mixed) and fact.culprit is None:
                    facts[at] = attrs.evolve(fact, culprit=f"the node {call.name!r}")
        return [facts[at] for _, at, _ in self._outputs]

    def _verdict(self, names: Sequence[str], axes: Sequence[int | None], facts: Sequence[Fact]) -> Batching:
        for (output, place, _), axis, fact in zip(self._outputs, axes, facts, strict=True):
            if axis is None:
                writers = (f"the node {call.name!r}" for call in self._calls if place in call.outputs)
                cause = f"{next(writers, 'the graph')} does not give one row after another"
                cause = f"{fact.culprit} {fact.reason}" if isinstance(fact, Mixed) else cause
                problem = f"{cause}, so the output {output!r} has no one axis for the batch"
                return Batching(tuple(names), (), problem)
        return Batching(tuple(names), tuple(axis or 0 for axis in axes), None)


def _parts_of(names: Sequence[str]) -> Iterator[Sequence[str]]:
    """A weight may have a fixed batch's size by chance, so not all inputs of that size need be the batch."""
    yield names
    for count in range(1, min(len(names), _MOST_COMBINED + 1)):
        yield from itertools.combinations(names[:_MOST_COMBINED], count)
    yield from ([name] for name in names[_MOST_COMBINED:])


def _axis_of(batch: RowAnalysis, fact: Fact, shape: Sequence[Size]) -> int | None:
    """Returns the axis along which the results for parts of a batch make up the result for the whole."""
    if isinstance(fact, Batched):
        return fact.axis if fact.outer.constant == 1 else None
    axis, *others = batch.growing(shape) or {0}
    is_repeated = isinstance(fact, Unbatched) and axis in fact.repeated and not others
    return axis if is_repeated and batch.share(shape[axis]) is not None else None


def _repeated(data: npt.NDArray[np.generic], sizes: Sequence[int]) -> frozenset[int]:
    """Returns the axes along which nothing changes, of those that could hold a batch of one of these sizes."""
    found = set()
    for axis, length in enumerate(data.shape if data.size else ()):
        if any(length % size == 0 for size in sizes):
            bits = np.moveaxis(data.view(f"u{data.itemsize}"), axis, -1)
            line = bits[(0,) * (data.ndim - 1)]
            if (line == line[0]).all() and (bits == bits[..., :1]).all():
                found.add(axis)
    return frozenset(found)
