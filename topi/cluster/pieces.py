"""What a worker runs for one block: the operator itself, or its definition restricted to a box."""

import functools
from collections.abc import Mapping, Sequence

import attrs

from genericfunc import InvalidValueError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Axis, Expr, Read, Reduce, rewrite
from schedules.ir.operations import cast
from schedules.ir.promotion import convert
from schedules.ir.simplifier import Simplifier
from schedules.te.tensor import Operation, Size, operations_behind
from targets.cache import keep
from topi.cluster.serialization import Pickled
from topi.cluster.structural_hash import structural_hash
from topi.core.arguments import Arguments
from topi.core.code import is_followed
from topi.core.operator import Operator
from topi.core.tracer import Tracer
from topi.dispatch.implementations import Results, defined
from topi.dispatch.select import unseen
from topi.ops.declaring import internal
from topi.state.tracking import check_for

Type = tuple[tuple[int, ...], str]
_MOST_KEPT = 256
# The keys of the jobs that this worker has confirmed. It gets a new copy of a job with each task.
_confirmed: dict[object, bool] = {}


class Job:
    """A call of an operator, without the elements of its arrays."""

    def __init__(self, operator: Operator, arguments: Arguments, types: Sequence[Type], target: str | None):
        self._operator, self._types = Pickled(operator, operator.name), tuple(types)
        blank = arguments.rebuilt(Tracer() for _ in types)
        self._attributes = Pickled(blank, f"the attributes of {operator.name}")
        self.inputs, self.results = self.defined(types)
        """The definition's, on the whole arrays. They are not sent to a worker."""
        # A built-in definition reads nothing outside its arguments.
        self._digest = _digest(self.inputs, self.results) if is_followed(operator.fdefault) else None
        self._check, self._is_here = check_for([operator.fdefault], ()), True
        self.key = self._operator.token, self._attributes.token, self._types, target, self._digest

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "inputs": None, "results": None, "_check": None, "_is_here": False}

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return self.key

    def confirm(self) -> None:
        """Raises unless the definition gives what it did at the call. It is traced again only if it might not."""
        is_sure = (
            (self._check is None or self._check() is not None) if self._is_here else self.key in _confirmed
        )
        if is_sure or self._digest is None:
            return
        if _digest(*self.defined(self._types)) != self._digest:
            raise InvalidValueError(
                f"{self._operator.name} reads something outside its arguments that has changed since its call on "
                "Dask's arrays, or that is different on this worker. Pass that as an argument."
            )
        keep(_confirmed, self.key, True, _MOST_KEPT)

    def __call__(self, arrays: Sequence[object]) -> object:
        self.confirm()
        args, kwargs = Arguments(*self._attributes.open()).rebuilt(arrays)
        return self._operator.open()(*args, **kwargs)

    def defined(self, types: Sequence[Type]) -> tuple[list[te.Tensor], Results]:
        """The inputs and the results of the definition, for arrays of these types."""
        operator, arguments = self._operator.open(), Arguments(*self._attributes.open())
        names = arguments.array_names(operator.signature)
        inputs = [te.placeholder(*typed, name) for typed, name in zip(types, names, strict=True)]
        with unseen():
            return inputs, defined(operator, *arguments.rebuilt(inputs))

    def operations(self) -> list[Operation]:
        """Returns the definition's stages, in an order that every process agrees on."""
        return operations_behind(output.op for output in self.defined(self._types)[1].tensors)


def _digest(inputs: Sequence[te.Tensor], results: Results) -> tuple[object, ...]:
    return structural_hash(inputs, results.tensors), *(output.shape for output in results.tensors)


@attrs.frozen
class Piece:
    """Some stages of a job, for any block. Stages go by their places in `Job.operations`."""

    job: Job = attrs.field(eq=lambda job: job.key)
    results: tuple[tuple[int, int], ...]
    """Each is a stage, and one of its outputs."""
    given: tuple[int, ...]
    """The stages whose outputs come as arrays."""
    stages: tuple[int, ...]
    """Every stage that has a box, including the given ones."""
    numbers: tuple[tuple[int | None, int], ...]
    """The start and the length of each axis of each box, then of each of `parted`: a parameter, plus a constant."""
    parted: tuple[int, ...]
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
        values = functools.reduce(combiner.join, ([tensor(*at) for tensor in part] for part in partial))
        return [a.astype(b.dtype) for a, b in zip(values, op.outputs, strict=True)] if is_last else values

    return te.compute(partial[0][0].shape, at_point, op.name)
