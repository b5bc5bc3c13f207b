"""Tensors that are written in order: `scan` along an axis, and `scatter` through indices."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from schedules.errors import DefinitionError, ExpressionTypeError
from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.ir.expr import ZERO, Axis, Call, Expr, Read, reads_in, substitute, substituter
from schedules.ir.operations import cast
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply, coerce, convert
from schedules.ir.simplifier import Simplifier
from schedules.ir.wrapping import with_wrapping
from schedules.te.declaration import ShapeLike, as_shape, axes_over, check_axes, without_reductions
from schedules.te.reduction import Reducer
from schedules.te.tensor import (
    ComputeOp,
    Operation,
    PlaceholderOp,
    Size,
    Tensor,
    WriteOp,
    operations_behind,
    redirected,
    tensors_read,
)
from schedules.te.totals import RunningTotal, carried

_SPARSE = 4  # With so many elements for each point, a scatter clears only the remainders that it uses.

Tensors = Tensor | list[Tensor] | tuple[Tensor, ...]
Values = Callable[[Expr], tuple[Expr, ...]]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class OrderedOp(Operation):
    """An operation whose outputs are filled by several writes, one after another."""

    writes: list[WriteOp] = attrs.field(factory=list, init=False)
    """The writes, in order."""

    @property
    def parts(self) -> Sequence[Operation]:
        """Internal: each write is a stage."""
        return self.writes

    @property
    def input_tensors(self) -> list[Tensor]:
        """The tensors that its writes read, without those that they fill."""
        own = {tensor for write in self.writes for tensor in write.destinations}
        read = tensors_read(value for write in self.writes for value in write.expressions)
        return [tensor for tensor in read if tensor not in own]

    def _write(self, **fields: Any) -> None:
        self.writes.append(WriteOp(**fields).declared())

    def _copy(self, name: str, source: Tensor, into: tuple[Tensor, ...], values: Values) -> None:
        """Adds a write that puts the `values` of each element of `source` into the corner of the tensors `into`."""
        pairs = zip(source.shape, into[0].shape, strict=True)
        extents = [Simplifier()(apply("minimum", a, b)) for a, b in pairs]
        axes = tuple(Axis(f"i{place}", ZERO, extent, "spatial") for place, extent in enumerate(extents))
        self._write(name=name, axis=axes, body=values(source(*axes)), destinations=into, indices=axes)

    def _start(self, source: Tensor, held: RunningTotal) -> None:
        self._copy(f"{held.result.name}.start", source, held.tensors, held.start)

    def _finish(self, held: RunningTotal) -> None:
        if held.total is not (out := held.result):
            self._copy(f"{out.name}.rounded", held.total, (out,), lambda total: (cast(total, out.dtype),))


def scan(
    init: Tensors,
    update: Tensors,
    state_placeholder: Tensors,
    inputs: object = None,
    name: str = "scan",
    *,
    axis: int = 0,
) -> Any:
    """A recurrence along `axis`. Each argument is one tensor, or a list with one for each state.

    The result has the shape of the placeholder. It starts with `init`, and goes on with `update`, which at
    step ``t`` may read the placeholder at ``t - 1`` and earlier. `inputs` is TVM's hint, and is not needed.

    An update that is just the last step plus, minus or times a term is a running total. Its error does not grow
    with its length, and half types are carried in float32.
    """
    inits, updates, states = (
        list(given) if isinstance(given, tuple | list) else [given]
        for given in (init, update, state_placeholder)
    )
    axis = _check_scan(name, inits, updates, states, axis)
    op = OrderedOp(name=str(name))
    outputs = op.declare([state.shape for state in states], [state.dtype for state in states])
    first = convert(inits[0].shape[axis])
    time = Axis("t", first, Simplifier()(convert(states[0].shape[axis]) - first), "time")
    renamed = dict(zip((*states, *updates), outputs * 2, strict=True))
    behind = operations_behind(tensor.op for tensor in updates)
    running: dict[Operation, tuple[RunningTotal, str, Expr]] = {}
    for source, update_, state, result in zip(inits, updates, states, outputs, strict=True):
        held = RunningTotal(result, result)
        if (found := _running_total(update_, state, states, behind, axis)) is not None:
            held = carried(result, found[0], [time])
            running[update_.op] = (held, *found)
        op._start(source, held)

    cell = set(states)
    for part in behind:
        if cell.isdisjoint(part.input_tensors) and set(updates).isdisjoint(part.outputs):
            continue
        if not isinstance(part, ComputeOp) or len(part.axis) <= axis:
            raise DefinitionError(
                f"{part.name!r} is part of a step of {name!r}, so it must be a te.compute with the time axis."
            )
        _check_step(name, part, axis, cell, set(states))
        cell.update(part.outputs)
        body, into = part.body, tuple(renamed.get(tensor, tensor) for tensor in part.outputs)
        if part in running:
            held, operation, term = running[part]
            body, into = held.step(operation, _step_before(part, axis), term), held.tensors
        before, now, after = part.axis[:axis], part.axis[axis], part.axis[axis + 1 :]
        op._write(
            name=part.name,
            tag=part.tag,
            axis=(*before, *after),
            reduce_axis=part.reduce_axis,
            body=tuple(map(substituter({now: time}), redirected(body, renamed))),
            destinations=into,
            indices=(*before, time, *after),
            stands_for=part,
        )
    for held, _, _ in running.values():
        op._finish(held)
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def scatter(
    base: Tensor,
    shape: ShapeLike,
    fscatter: Callable[..., tuple[object, object]],
    combine: Reducer | None = None,
    name: str = "scatter",
) -> Tensor:
    """A copy of `base` in which, for each point of `shape`, ``fscatter(*point)`` gives a place and a value.

    Points that meet in one place are taken in row-major order: the last wins, or `combine`, a reducer such
    as `te.sum`, joins each with what is there. A CPU runs only the axes in parallel that the place has unchanged.
    A sum is as exact as that of `te.sum`, and half types are rounded once, at the end.
    """
    if not isinstance(base, Tensor):
        raise ExpressionTypeError(f"{name!r} takes a tensor as its base, not {type(base).__name__}.")
    if not isinstance(combine, Reducer | None):
        raise ExpressionTypeError(
            f"In {name!r}, combine must be None or a reducer, such as te.sum, te.prod, te.min, te.max "
            f"or one from te.comm_reducer. It is {getattr(combine, '__name__', combine)!r}."
        )
    axes = axes_over(as_shape(shape, name), fscatter, name)
    result = fscatter(*axes)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DefinitionError(f"The function of {name!r} must return a pair: the indices, and the value.")
    op = OrderedOp(name=str(name))
    (out,) = op.declare([base.shape], [base.dtype])

    place = base(*(result[0] if isinstance(result[0], tuple | list) else [result[0]])).operands
    given = with_wrapping([coerce(convert(result[1]), base.dtype), *place], axes)
    value, *indices = without_reductions(name, given)
    check_axes(name, axes, [value, *indices])
    distinct = set(indices)
    ordered = {axis: Axis(axis.name, ZERO, axis.extent, "reduce") for axis in axes if axis not in distinct}
    held = RunningTotal(out, out)
    body: tuple[Expr, ...] = (value,)
    if combine is not None:
        held, body = _combined(combine, out, tuple(indices), value, list(ordered.values()))

    def write(values: Sequence[Expr], into: tuple[Tensor, ...], stands_for: Operation | None) -> None:
        op._write(
            name=str(name),
            axis=tuple(axis for axis in axes if axis in distinct),
            reduce_axis=tuple(ordered.values()),
            body=tuple(substitute(element, ordered) for element in values),
            destinations=into,
            indices=tuple(substitute(index, ordered) for index in indices),
            stands_for=stands_for,
        )

    points = math.prod(estimate(axis.extent) for axis in axes)
    if held.remainder is not None and _SPARSE * points < math.prod(map(estimate, base.shape)):
        op._start(base, RunningTotal(out, held.total))
        write(held.start(value)[1:], (held.remainder,), None)
    else:
        op._start(base, held)
    write(body, held.tensors, op)
    op._finish(held)
    return out


def _combined(
    combine: Reducer, out: Tensor, place: tuple[Expr, ...], value: Expr, ordered: Sequence[Axis]
) -> tuple[RunningTotal, tuple[Expr, ...]]:
    """What carries the totals of a scatter, and what it holds once `value` has joined the one at `place`."""
    combiner = combine.combiner([out.dtype])
    (left,), (right,), (result,) = combiner.left, combiner.right, combiner.results
    is_bare = isinstance(result, Call) and len(result.operands) == 2 and set(result.operands) == {left, right}
    operation = result.op if is_bare and isinstance(result, Call) else None
    held = carried(out, operation, ordered)
    if operation is not None and held.remainder is not None:
        return held, held.step(operation, place, value)
    old, new = (cast(operand, left.dtype) for operand in (Read(held.total, place), value))
    return held, (cast(combiner.join([old], [new])[0], held.total.dtype),)


def _running_total(
    update: Tensor, state: Tensor, states: Sequence[Tensor], behind: Sequence[Operation], axis: int
) -> tuple[str, Expr] | None:
    """The operation and the term, if `update` only joins a term of floats to the step before.

    Where the total meets any other part of the recurrence, as in a user's own compensated sum, how each step
    rounds may matter, and it is left as it is written.
    """
    op = update.op
    assert isinstance(op, ComputeOp)
    value = op.body[0]
    if len(op.body) > 1 or not isinstance(value, Call) or not dtypes.is_float(value.dtype):
        return None
    if value.op not in ("add", "subtract", "multiply"):
        return None
    if any(other is not op and not {state, update}.isdisjoint(other.input_tensors) for other in behind):
        return None
    last, term = value.operands
    if value.op != "subtract" and state not in set(tensors_read([last])):
        last, term = term, last
    if not isinstance(last, Read) or last.tensor is not state:
        return None
    pairs = zip(last.operands, _step_before(op, axis), strict=True)
    sources = operations_behind(tensor.op for tensor in tensors_read([term]))
    is_recurrent = not {state.op for state in states}.isdisjoint(sources)
    if is_recurrent or any(Polynomial.of(a) != Polynomial.of(b) for a, b in pairs):
        return None
    return ("add", -term) if value.op == "subtract" else (value.op, term)


def _step_before(op: ComputeOp, axis: int) -> tuple[Expr, ...]:
    return (*op.axis[:axis], op.axis[axis] - 1, *op.axis[axis + 1 :])


def _check_scan(
    name: str, inits: list[Tensor], updates: list[Tensor], states: list[Tensor], axis: int
) -> int:
    if not states or not len(inits) == len(updates) == len(states):
        raise DefinitionError(f"{name!r} needs one init and one update for each state.")
    if not all(isinstance(tensor, Tensor) for tensor in (*inits, *updates, *states)):
        raise ExpressionTypeError(f"The init, the update and the state of {name!r} must be tensors.")
    if not isinstance(axis, int | np.integer):
        raise ExpressionTypeError(f"The axis of {name!r} must be an integer, not {axis!r}.")
    if not all(-state.ndim <= axis < state.ndim for state in states):
        raise DefinitionError(f"The states of {name!r} have no axis {axis}.")
    axis = int(axis % states[0].ndim)
    if any(state.ndim <= axis for state in states):
        raise DefinitionError(f"The states of {name!r} do not all have an axis {axis}.")
    if len(set(updates)) != len(updates) or len(set(states)) != len(states):
        raise DefinitionError(f"Each state of {name!r} needs a placeholder and an update of its own.")
    for init, update, state in zip(inits, updates, states, strict=True):
        if not isinstance(state.op, PlaceholderOp) or not isinstance(update.op, ComputeOp):
            raise DefinitionError(f"In {name!r}, a state is a te.placeholder and an update a te.compute.")
        started = (*state.shape[:axis], *inits[0].shape[axis : axis + 1], *state.shape[axis + 1 :])
        whole = (*state.shape[:axis], states[0].shape[axis], *state.shape[axis + 1 :])
        parts = ("init", init, started), ("update", update, state.shape), ("state", state, whole)
        for role, tensor, shape in parts:
            same = len(shape) == tensor.ndim and all(map(_same_size, shape, tensor.shape))
            if not same or tensor.dtype != state.dtype:
                raise DefinitionError(
                    f"In {name!r}, the {role} {tensor.name!r} must be {state.dtype} of shape {shape}, "
                    f"not {tensor.dtype} of shape {tensor.shape}."
                )
    if not set(operations_behind(init.op for init in inits)).isdisjoint(state.op for state in states):
        raise DefinitionError(f"The init of {name!r} cannot read the state, which it comes before.")
    return axis


def _same_size(a: Size, b: Size) -> bool:
    if Polynomial.of(a) == Polynomial.of(b):
        return True
    # Sizes that vary between an operator's calls may be equal in this one, and comparing them records that.
    return not isinstance(a, Expr) and not isinstance(b, Expr) and bool(a == b)


def _check_step(name: str, op: ComputeOp, axis: int, cell: set[Tensor], states: set[Tensor]) -> None:
    now = op.axis[axis]
    for read in (read for read in reads_in(*op.expressions) if read.tensor in cell):
        lag, is_state = (Polynomial.of(now) - read.operands[axis]).constant, read.tensor in states
        if lag is None or (lag < 1 if is_state else lag != 0):
            legal = f"{now.name} - 1 or a fixed number of steps earlier" if is_state else now.name
            raise DefinitionError(f"In {name!r}, {op.name!r} reads `{read}`; the step must be {legal}.")
    if any(now in (reduced.start + reduced.extent).variables for reduced in op.reduce_axis):
        raise DefinitionError(f"In {name!r}, a range of {op.name!r} depends on the step. Use where= instead.")
