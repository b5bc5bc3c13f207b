"""An operator on Dask's arrays: a lazy array for each of its results."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import attrs
import dask.array as da
import numpy as np
from dask.base import tokenize

from genericfunc import ArgumentError, Target
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Operation, operations_behind
from topi.cluster.chunk_analysis import ChunkAnalysis, range_of
from topi.cluster.chunks import Box, Span, chunked, cuts_of, spans_of
from topi.cluster.pieces import Job, Piece, join
from topi.cluster.structural_hash import structural_hash
from topi.cluster.task_context import TaskContext
from topi.cluster.task_graph import TaskLayer
from topi.core.arguments import Arguments
from topi.core.operator import Operator

_JOINED_AT_ONCE = 4


def lazily(operator: Operator, arguments: Arguments) -> object:
    if arguments.sparse:
        raise ArgumentError(f"{operator.name} takes no sparse matrix beside Dask's arrays. Use map_blocks.")
    named = zip(arguments.array_names(operator.signature), arguments.arrays, strict=True)
    return _BlockwiseCall(operator, arguments, [chunked(operator.name, *pair) for pair in named]).results()


class _BlockwiseCall:
    def __init__(self, operator: Operator, arguments: Arguments, arrays: Sequence[da.Array]) -> None:
        self._operator, self._arrays, self._context = operator, arrays, TaskContext(Target.current())
        types = [(tuple(map(int, array.shape)), dtypes.named(array.dtype)) for array in arrays]
        self._job = Job(operator, arguments, types, self._context.target)
        self._inputs, self._defined = self._job.inputs, self._job.results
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
                self._known.update(zip(op.outputs, self._mapped(op.outputs), strict=True))
        groups: dict[object, list[te.Tensor]] = {}
        for tensor in outputs:
            if tensor not in self._known:
                groups.setdefault((tensor.shape, axes.cuts[tensor]), []).append(tensor)
        found = dict(self._known)
        for group in groups.values():
            found.update(zip(group, self._mapped(group), strict=True))
        return self._defined.packed([found[output] for output in outputs])

    def _layer(self, what: object, sources: Sequence[te.Tensor]) -> TaskLayer:
        token = tokenize(self._job, self._context, what, [array.name for array in self._arrays])
        named = [(f"{source.name!r} in {self._operator.name}", self._known[source]) for source in sources]
        return TaskLayer(f"{self._operator.__name__}-{token}", self._context, named)

    def _whole(self) -> list[da.Array]:
        outputs, layer = self._defined.tensors, self._layer("whole", self._inputs)
        boxes = list(map(_all_of, self._inputs))
        layer.call((layer.name, *[0] * outputs[0].ndim), self._job, layer.gathered(boxes))
        chunks = [tuple((int(size),) for size in output.shape) for output in outputs]
        return layer.arrays(chunks, [output.dtype for output in outputs])

    def _mapped(self, tensors: Sequence[te.Tensor]) -> list[da.Array]:
        """Computes tensors that have the same chunks, with a task for each block and each part of their reduction."""
        axes, given = self._axes, {tensor.op for tensor in self._known}
        spans = [
            spans_of(cuts, 0, int(n)) for cuts, n in zip(axes.cuts[tensors[0]], tensors[0].shape, strict=True)
        ]
        blocks, reduced = list(np.ndindex(*map(len, spans))), axes.parts.get(tensors[0].op, {})
        parts = list(itertools.product(*(spans_of(reduced[k], *range_of(k) or (0, 0)) for k in reduced)))
        regions = [
            axes.regions({tensor.op: box for tensor in tensors}, given, dict(zip(reduced, part, strict=True)))
            for box in itertools.product(*spans)
            for part in parts
        ]
        if len(tensors) == len(self._defined.tensors) and self._is_independent(regions):
            layer = self._layer("blocks", self._inputs)
            for block, boxes in zip(blocks, regions, strict=True):
                needed = [boxes.get(tensor.op, _all_of(tensor)) for tensor in self._inputs]
                layer.call((layer.name, *block), self._job, layer.gathered(needed))
        else:
            piece, parameters = self._piece(tensors, regions, parts * len(blocks))
            sources = [tensor for at in piece.given for tensor in axes.operations[at].outputs]
            layer = self._layer(piece.results, sources)
            arguments = (
                (layer.gathered([boxes[source.op] for source in sources]), own)
                for boxes, own in zip(regions, parameters, strict=True)
            )
            for block in blocks:
                if reduced:
                    _reduce(layer, block, tensors[0].op, piece, itertools.islice(arguments, len(parts)))
                else:
                    layer.call((layer.name, *block), piece, *next(arguments))
        return layer.arrays(
            [tuple(map(_lengths, spans))] * len(tensors), [tensor.dtype for tensor in tensors]
        )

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
        shared: dict[
            tuple[int, ...], tuple[int, int]
        ] = {}  # By how it changes: its place, and its first value.
        numbers: list[tuple[int | None, int]] = []
        for column in zip(*rows, strict=True):
            changes = tuple(number - column[0] for number in column)
            place, first = shared.setdefault(changes, (len(shared), column[0])) if any(changes) else (None, 0)
            numbers.append((place, column[0] - first))
        op, reduced = tensors[0].op, self._axes.parts.get(tensors[0].op, {})
        assert isinstance(op, te.ComputeOp)
        piece = Piece(
            self._job,
            results=tuple((operations.index(tensor.op), tensor.value_index) for tensor in tensors),
            given=tuple(at for at in stages if operations[at].output(0) in self._known),
            stages=stages,
            numbers=tuple(numbers),
            parted=tuple(at for at, axis in enumerate(op.reduce_axis) if axis in reduced),
        )
        columns = [[first + change for change in changes] for changes, (_, first) in shared.items()]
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
            types = [(_lengths(boxes.get(x.op, _all_of(x))), str(x.dtype)) for x in self._inputs]
            try:
                inputs, results = self._job.defined(types)
            except Exception:  # It holds the whole's sizes, in an attribute or a check of its own.
                return False
            if structural_hash(inputs, results.tensors) != structural_hash(
                self._inputs, self._defined.tensors
            ):
                return False
            twins = zip(self._axes.operations, operations_behind(y.op for y in results.tensors), strict=True)
            if any(op in boxes and twin.output(0).shape != _lengths(boxes[op]) for op, twin in twins):
                return False
        return True


def _reduce(
    layer: TaskLayer, block: Sequence[int], op: Operation, piece: Piece, parts: Iterable[Sequence[object]]
) -> None:
    """Computes a block with a task on the arguments of each part, and a tree of tasks that joins their results."""
    assert isinstance(op, te.ComputeOp) and op.reduction is not None
    pairs = zip(op.reduction.initial, op.reduction.combiner.identities, strict=True)
    first = attrs.evolve(piece, is_first=any(a.astype(b.dtype) is not b for a, b in pairs))
    level = [
        layer.call((f"part-{layer.name}", *block, at), piece if at else first, *arguments)
        for at, arguments in enumerate(parts)
    ]
    keys = ((f"join-{layer.name}", *block, serial) for serial in itertools.count())
    while len(level) > _JOINED_AT_ONCE:
        groups = [level[at : at + _JOINED_AT_ONCE] for at in range(0, len(level), _JOINED_AT_ONCE)]
        level = [layer.call(next(keys), join, piece, False, *few) if few[1:] else few[0] for few in groups]
    layer.call((layer.name, *block), join, piece, True, *level)


def _all_of(tensor: te.Tensor) -> Box:
    return tuple((0, int(size)) for size in tensor.shape)


def _lengths(box: Sequence[Span]) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)
