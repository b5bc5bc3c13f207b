"""An operator on Dask's arrays: a lazy array for each of its results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import attrs
import dask.array as da
from dask.base import tokenize

from genericfunc import ArgumentError, Target
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Operation
from topi.cluster.chunk_analysis import Box, ChunkAnalysis, Span, range_of, spans_of
from topi.cluster.definition_guard import DefinitionGuard
from topi.cluster.pieces import Job, Piece, join
from topi.cluster.structural_equal import twin_stages
from topi.cluster.task_context import TaskContext
from topi.cluster.task_graph import TaskLayer, chunked, cuts_of
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.dispatch.specialize import input_names

_JOINED_AT_ONCE = 4


def lazily(operator: Operator, arguments: Arguments) -> object:
    if arguments.sparse:
        raise ArgumentError(f"{operator.name} takes no sparse matrix beside Dask's arrays. Use map_blocks.")
    named = zip(input_names(operator, arguments), arguments.arrays, strict=True)
    return _BlockwiseCall(operator, arguments, [chunked(operator.name, *pair) for pair in named]).results()


class _BlockwiseCall:
    def __init__(self, operator: Operator, arguments: Arguments, arrays: Sequence[da.Array]) -> None:
        self._operator, self._arrays, self._context = operator, arrays, TaskContext.of(Target.current())
        types = [(tuple(map(int, array.shape)), dtypes.named(array.dtype)) for array in arrays]
        job = Job.of(operator, arguments, types, self._context.target)
        self._inputs, self._defined = job.defined(types)
        self._job = attrs.evolve(job, guard=DefinitionGuard(operator, self._defined.tensors))
        self._known = dict(zip(self._inputs, arrays, strict=True))
        """The tensors that are Dask's arrays: the inputs, picks, and reductions across chunks."""

    def results(self) -> object:
        outputs = self._defined.tensors
        cuts = {tensor: cuts_of(array) for tensor, array in self._known.items()}
        if not any(map(any, cuts.values())):
            return self._defined.packed(self._whole())
        self._axes = axes = ChunkAnalysis(self._operator.name, cuts, outputs)
        for op in axes.operations:
            if op in axes.parts or op in axes.picks:
                arrays = self._reduced(op) if op in axes.parts else self._mapped(op.outputs)
                self._known.update(zip(op.outputs, arrays, strict=True))
        groups: dict[object, list[te.Tensor]] = {}
        for tensor in outputs:
            if tensor not in self._known:
                groups.setdefault((tensor.shape, axes.cuts[tensor]), []).append(tensor)
        found = dict(self._known)
        for group in groups.values():
            found.update(zip(group, self._mapped(group), strict=True))
        return self._defined.packed([found[output] for output in outputs])

    def _layer(self, what: object, sources: Sequence[te.Tensor]) -> TaskLayer:
        token = tokenize(self._job.key, repr(self._context), what, [array.name for array in self._arrays])
        named = [(f"{source.name!r} in {self._operator.name}", self._known[source]) for source in sources]
        return TaskLayer(f"{self._operator.__name__}-{token}", self._context, named)

    def _whole(self) -> list[da.Array]:
        outputs, layer = self._defined.tensors, self._layer("whole", self._inputs)
        layer.call_on((layer.name, *[0] * outputs[0].ndim), self._job, list(map(_all_of, self._inputs)))
        return layer.arrays([[[span] for span in _all_of(output)] for output in outputs], _types(outputs))

    def _mapped(self, tensors: Sequence[te.Tensor]) -> list[da.Array]:
        """Computes each block with one task. The tensors all have the same chunks."""
        spans, given = self._spans(tensors[0]), {tensor.op for tensor in self._known}
        regions = {
            block: self._axes.regions({tensor.op: box for tensor in tensors}, given, {})
            for block, box in _blocks(spans)
        }
        piece, parameters = self._piece(tensors, list(regions.values()), [()] * len(regions))
        if len(tensors) == len(self._defined.tensors) and self._is_independent(list(regions.values())):
            layer = self._layer("blocks", self._inputs)
            for block, boxes in regions.items():
                needed = [boxes.get(tensor.op, _all_of(tensor)) for tensor in self._inputs]
                layer.call_on((layer.name, *block), self._job, needed)
        else:
            sources = self._sources(piece)
            layer = self._layer(piece.results, sources)
            for (block, boxes), own in zip(regions.items(), parameters, strict=True):
                layer.call_on((layer.name, *block), piece, [boxes[source.op] for source in sources], own)
        return layer.arrays([spans] * len(tensors), _types(tensors))

    def _reduced(self, op: Operation) -> list[da.Array]:
        """Computes each block with a task for each part of the reduction, and a tree of tasks that joins them."""
        assert isinstance(op, te.ComputeOp) and op.reduction is not None
        cuts, spans = self._axes.parts[op], self._spans(op.output(0))
        given = {tensor.op for tensor in self._known}
        parts = list(itertools.product(*(spans_of(cuts[axis], *range_of(axis) or (0, 0)) for axis in cuts)))
        blocks = _blocks(spans)
        regions = [
            self._axes.regions({op: box}, given, dict(zip(cuts, part, strict=True)))
            for _, box in blocks
            for part in parts
        ]
        piece, parameters = self._piece(op.outputs, regions, parts * len(blocks))
        piece = attrs.evolve(
            piece, parted=tuple(at for at, axis in enumerate(op.reduce_axis) if axis in cuts)
        )
        pairs = zip(op.reduction.initial, op.reduction.combiner.identities, strict=True)
        first = attrs.evolve(piece, is_first=any(a.astype(b.dtype) is not b for a, b in pairs))
        sources, each_task = self._sources(piece), zip(regions, parameters, strict=True)
        layer = self._layer(piece.results, sources)
        for block, _ in blocks:
            level = [
                layer.call_on(
                    (f"part-{layer.name}", *block, at),
                    piece if at else first,
                    [boxes[source.op] for source in sources],
                    own,
                )
                for at, (boxes, own) in enumerate(itertools.islice(each_task, len(parts)))
            ]
            serials = itertools.count()
            while len(level) > _JOINED_AT_ONCE:
                level = [
                    layer.call((f"join-{layer.name}", *block, next(serials)), join, piece, False, *group)
                    if len(group := level[at : at + _JOINED_AT_ONCE]) > 1
                    else group[0]
                    for at in range(0, len(level), _JOINED_AT_ONCE)
                ]
            layer.call((layer.name, *block), join, piece, True, *level)
        return layer.arrays([spans] * len(op.outputs), _types(op.outputs))

    def _spans(self, tensor: te.Tensor) -> list[list[Span]]:
        return [
            spans_of(cuts, *span) for cuts, span in zip(self._axes.cuts[tensor], _all_of(tensor), strict=True)
        ]

    def _sources(self, piece: Piece) -> list[te.Tensor]:
        return [tensor for at in piece.given for tensor in self._axes.operations[at].outputs]

    def _piece(
        self, tensors: Sequence[te.Tensor], regions: Sequence[Mapping[Operation, Box]], parts: Sequence[Box]
    ) -> tuple[Piece, list[tuple[int, ...]]]:
        """One piece for all these tasks, and the parameters of each.

        Numbers that are always the same distance apart share a parameter, so that the compiler knows it too.
        """
        operations = self._axes.operations
        stages = tuple(at for at, op in enumerate(operations) if op in regions[0])
        rows = []
        for boxes, part in zip(regions, parts, strict=True):
            spans = itertools.chain(*(boxes[operations[at]] for at in stages), part)
            rows.append([number for start, stop in spans for number in (start, stop - start)])
        places: dict[tuple[int, ...], int] = {}
        columns: list[tuple[int, ...]] = []
        numbers: list[tuple[int | None, int]] = []
        for column in zip(*rows, strict=True):
            if not any(changes := tuple(number - column[0] for number in column)):
                numbers.append((None, column[0]))
                continue
            if (at := places.setdefault(changes, len(places))) == len(columns):
                columns.append(column)
            numbers.append((at, column[0] - columns[at][0]))
        piece = Piece(
            self._job,
            results=tuple((operations.index(tensor.op), tensor.value_index) for tensor in tensors),
            given=tuple(at for at in stages if operations[at].output(0) in self._known),
            stages=stages,
            numbers=tuple(numbers),
        )
        return piece, [tuple(column[at] for column in columns) for at in range(len(rows))]

    def _is_independent(self, regions: Sequence[Mapping[Operation, Box]]) -> bool:
        """Whether the operator, called on a block's inputs, gives that block. Its overrides then run."""
        if (links := self._axes.links()) is None:
            return False
        if any(boxes[a][i] != boxes[b][j] for boxes in regions for a, i, b, j in links):
            return False
        for boxes in {tuple(map(_lengths, region.values())): region for region in regions}.values():
            for op, box in boxes.items():
                spans = zip(box, _all_of(op.output(0)), self._axes.cuts[op.output(0)], strict=True)
                if any(span != whole and not cuts for span, whole, cuts in spans):
                    return False
            types = [
                (_lengths(boxes.get(tensor.op, _all_of(tensor))), str(tensor.dtype))
                for tensor in self._inputs
            ]
            try:
                inputs, results = self._job.defined(types)
            except Exception:  # It holds the whole's sizes, in an attribute or a check of its own.
                return False
            twins = twin_stages(
                self._defined.tensors, results.tensors, dict(zip(self._inputs, inputs, strict=True))
            )
            if twins is None or any(twins[op].output(0).shape != _lengths(box) for op, box in boxes.items()):
                return False
        return True


def _blocks(spans: Sequence[Sequence[Span]]) -> list[tuple[tuple[int, ...], Box]]:
    indices = itertools.product(*(range(len(along)) for along in spans))
    return list(zip(indices, itertools.product(*spans), strict=True))


def _all_of(tensor: te.Tensor) -> Box:
    return tuple((0, int(size)) for size in tensor.shape)


def _lengths(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def _types(tensors: Sequence[te.Tensor]) -> list[str]:
    return [tensor.dtype for tensor in tensors]
