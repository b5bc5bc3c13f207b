"""What a worker runs for one block: the operator itself, or its definition restricted to a box."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import attrs

from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Axis, Expr, Read, Reduce, rewrite
from schedules.ir.operations import cast
from schedules.ir.promotion import convert
from schedules.ir.simplifier import Simplifier
from schedules.te.tensor import Operation, Size, operations_behind
from topi.cluster.definition_guard import DefinitionGuard
from topi.cluster.serialization import Pickled
from topi.core.arguments import Arguments
from topi.core.calling import names_of
from topi.core.operator import Operator
from topi.core.tracer import Tracer
from topi.dispatch.implementations import Results, defined
from topi.dispatch.select import unseen
from topi.ops.declaring import internal

Type = tuple[tuple[int, ...], str]


@attrs.frozen(eq=False)
class Job:
    """A call of an operator, without the elements of its arrays."""

    operator: Pickled
    attributes: Pickled
    """The positional and the keyword arguments, with a bare `Tracer` for each array."""
    types: tuple[Type, ...]
    target: str | None
    guard: DefinitionGuard | None = None

    @staticmethod
    def of(operator: Operator, arguments: Arguments, types: Sequence[Type], target: str | None) -> Job:
        blank = arguments.rebuilt(Tracer() for _ in types)
        attributes = Pickled(blank, f"the attributes of {operator.name}")
        return Job(Pickled(operator, operator.name), attributes, tuple(types), target)

    @property
    def key(self) -> tuple[object, ...]:
        digest = self.guard and self.guard.digest
        return self.operator.token, self.attributes.token, self.types, self.target, digest

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return self.key

    def confirm(self) -> None:
        if self.guard is not None:
            self.guard.confirm(lambda: self.defined(self.types)[1].tensors)

    def __call__(self, arrays: Sequence[object]) -> object:
        self.confirm()
        args, kwargs = Arguments(*self.attributes.open()).rebuilt(arrays)
        return self.operator.open()(*args, **kwargs)

    def defined(self, types: Sequence[Type]) -> tuple[list[te.Tensor], Results]:
        """The inputs and the results of the definition, for arrays of these types."""
        operator, arguments = self.operator.open(), Arguments(*self.attributes.open())
        names = names_of(operator.signature, arguments.owners_of_arrays())
        inputs = [te.placeholder(*typed, name) for typed, name in zip(types, names, strict=True)]
        with unseen():
            return inputs, defined(operator, *arguments.rebuilt(inputs))

    def operations(self) -> list[Operation]:
        """Returns the definition's stages, in an order that every process agrees on."""
        return operations_behind(output.op for output in self.defined(self.types)[1].tensors)


@attrs.frozen
class Piece:
    """Some stages of a job, for any block. Stages go by their places in `Job.operations`."""

    job: Job = attrs.field(eq=lambda job: job.key)
    results: tuple[tuple[int, int], ...]
    """Each is a stage, and one of its outputs."""
    given: tuple[int, ...] = ()
    """The stages whose outputs come as arrays."""
    stages: tuple[int, ...] = ()
    """Every stage that has a box, including the given ones."""
    numbers: tuple[tuple[int | None, int], ...] = ()
    """The start and the length of each axis of each box, then of each of `parted`: a parameter, plus a constant."""
    parted: tuple[int, ...] = ()
    """The axes of the result's reduction that it covers a part of."""
    is_first: bool = False
    """Whether this part takes the reduction's initial value."""

    def __call__(self, arrays: Sequence[object], parameters: Sequence[int]) -> object:
        self.job.confirm()
        return _piece(list(arrays), self, tuple(parameters))


@internal
def _piece(arrays: Sequence[te.Tensor], piece: Piece, parameters: Sequence[Size]) -> object:
    """The parameters are numbers like any operator's, so one kernel comes to serve every block."""
    operations, supply = piece.job.operations(), iter(arrays)
    numbers = iter([plus if at is None else parameters[at] + plus for at, plus in piece.numbers])
    boxes = {
        operations[at]: [(next(numbers), next(numbers)) for _ in operations[at].output(0).shape]
        for at in piece.stages
    }
    part = {at: (next(numbers), next(numbers)) for at in piece.parted}
    local = {tensor: next(supply) for at in piece.given for tensor in operations[at].outputs}
    # The bodies keep the types of the whole, so any other array would be stored at the wrong width.
    assert all(whole.dtype == own.dtype for whole, own in local.items())
    for op, box in boxes.items():
        if op.output(0) not in local:
            assert isinstance(op, te.ComputeOp)
            own = part if op is operations[piece.results[0][0]] else {}
            body = functools.partial(_restricted, op, boxes, local, own, piece.is_first)
            made = te.compute([length for _, length in box], lambda *at, body=body: body(at), op.name, op.tag)
            local.update(zip(op.outputs, made if isinstance(made, tuple) else [made], strict=True))
    results = tuple(local[operations[at].output(position)] for at, position in piece.results)
    return results[0] if len(results) == 1 else results


def _restricted(
    op: te.ComputeOp,
    boxes: Mapping[Operation, Sequence[tuple[Size, Size]]],
    local: Mapping[te.Tensor, te.Tensor],
    part: Mapping[int, tuple[Size, Size]],
    is_first: bool,
    at: Sequence[Axis],
) -> list[Expr]:
    """The body of `op`, with indices that count from the corner of each box. Sizes in it stay the whole's."""
    done: dict[Expr, Expr] = {
        old: new + start for old, new, (start, _) in zip(op.axis, at, boxes[op], strict=True)
    }
    simplified = Simplifier()

    def relocated(node: Expr) -> Expr:
        if not isinstance(node, Read):
            return node
        pairs = zip(node.operands, boxes[node.tensor.op], strict=True)
        return local[node.tensor](*(simplified(index - start) for index, (start, _) in pairs))

    def moved(value: Expr) -> Expr:
        return rewrite(value, relocated, done)

    if (reduction := op.reduction) is None:
        return [moved(value) for value in op.body]
    axes = []
    for place, old in enumerate(reduction.axes):
        if place in part:
            axes.append(te.reduce_axis((0, part[place][1]), old.name))
            done[old] = axes[-1] + convert(part[place][0])
        else:
            axes.append(te.reduce_axis((moved(old.start), moved(old.start + old.extent)), old.name))
            done[old] = axes[-1]
    initial = reduction.initial if is_first or not part else reduction.combiner.identities
    values = [moved(value) for value in (*reduction.sources, *initial)]
    if part:  # Half types are rounded once, after the last join.
        values = [cast(value, dtypes.widened(value.dtype)) for value in values]
    operands = (*values, moved(reduction.where))
    return [Reduce(reduction.combiner, tuple(axes), place, operands) for place in range(len(op.body))]


def join(piece: Piece, is_last: bool, *partial: object) -> object:
    """Joins results of `piece` for neighbouring parts of its reduction."""
    piece.job.confirm()
    return _joined([result if isinstance(result, tuple) else (result,) for result in partial], piece, is_last)


@internal
def _joined(partial: Sequence[Sequence[te.Tensor]], piece: Piece, is_last: bool) -> object:
    op = piece.job.operations()[piece.results[0][0]]
    assert isinstance(op, te.ComputeOp) and op.reduction is not None
    combiner = op.reduction.combiner

    def at_point(*at: Axis) -> list[Expr]:
        values = functools.reduce(combiner.join, ([tensor(*at) for tensor in one] for one in partial))
        return [a.astype(b.dtype) for a, b in zip(values, op.outputs, strict=True)] if is_last else values

    return te.compute(partial[0][0].shape, at_point, op.name)
