"""Tensors that are written in order: `scan` along an axis, and `scatter` through indices."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from schedules.errors import DefinitionError, ExpressionTypeError
from schedules.ir.expr import ZERO, Axis, Expr, Read, substitute, walk
from schedules.ir.operations import cast
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import apply, coerce, convert
from schedules.ir.simplifier import Simplifier
from schedules.te.declaration import as_shape, axes_over, check_axes, without_reductions
from schedules.te.reduction import Reducer
from schedules.te.tensor import (
    ComputeOp,
    Operation,
    PlaceholderOp,
    Tensor,
    WriteOp,
    operations_behind,
    redirected,
    tensors_read,
)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class OrderedOp(Operation):
    """An operation whose outputs are filled by several writes, one after another."""

    writes: list[WriteOp] = attrs.field(factory=list, init=False)

    @property
    def parts(self) -> Sequence[Operation]:
        return self.writes

    @property
    def input_tensors(self) -> list[Tensor]:
        own = {tensor for write in self.writes for tensor in write.into}
        read = tensors_read(value for write in self.writes for value in write.expressions)
        return [tensor for tensor in read if tensor not in own]

    def _start_from(self, source: Tensor, destination: Tensor) -> None:
        """Adds a write that copies `source` into the corner of `destination`."""
        pairs = zip(source.shape, destination.shape, strict=True)
        extents = [Simplifier()(apply("minimum", a, b)) for a, b in pairs]
        axes = tuple(Axis(f"i{place}", ZERO, extent, "spatial") for place, extent in enumerate(extents))
        name, body = f"{destination.name}.start", (source(*axes),)
        self.writes.append(
            WriteOp(name=name, axis=axes, body=body, into=(destination,), place=axes).declared()
        )


def scan(
    init: Any, update: Any, state_placeholder: Any, inputs: Any = None, name: str = "scan", *, axis: int = 0
) -> Any:
    """A recurrence along `axis`. Each argument is one tensor, or a list with one for each state.

    The result has the shape of the placeholder. It starts with `init`, and goes on with `update`, which at
    step ``t`` may read the placeholder at ``t - 1`` and earlier. `inputs` is TVM's hint, and is not needed.
    """
    inits, updates, states = (
        list(each) if isinstance(each, tuple | list) else [each] for each in (init, update, state_placeholder)
    )
    axis = _check_scan(name, inits, updates, states, axis)
    op = OrderedOp(name=str(name))
    outputs = op.declare([state.shape for state in states], [state.dtype for state in states])
    for source, destination in zip(inits, outputs, strict=True):
        op._start_from(source, destination)

    first = convert(inits[0].shape[axis])
    time = Axis("t", first, Simplifier()(convert(states[0].shape[axis]) - first), "reduce")
    renamed = dict(zip((*states, *updates), outputs * 2, strict=True))
    cell = set(states)
    for each in operations_behind(tensor.op for tensor in updates):
        if cell.isdisjoint(each.input_tensors) and not any(tensor in renamed for tensor in each.outputs):
            continue
        if isinstance(each, PlaceholderOp):
            continue
        if not isinstance(each, ComputeOp) or len(each.axis) <= axis:
            raise DefinitionError(
                f"{each.name!r} is part of a step of {name!r}, so it must be a te.compute with the time axis."
            )
        _check_step(name, each, axis, cell, set(states))
        cell.update(each.outputs)
        op.writes.append(_step(each, axis, time, renamed))
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def scatter(
    base: Tensor,
    shape: Any,
    fscatter: Callable[..., tuple[Any, Any]],
    combine: Reducer | None = None,
    name: str = "scatter",
) -> Tensor:
    """A copy of `base` in which, for each point of `shape`, ``fscatter(*point)`` gives a place and a value.

    Points that meet in one place are taken in row-major order: the last wins, or `combine`, a reducer such
    as `te.sum`, joins each with what is there. Only axes that appear in the place unchanged run in parallel.
    """
    if not isinstance(base, Tensor) or not isinstance(combine, Reducer | None):
        raise ExpressionTypeError(
            f"{name!r} takes a tensor, and a reducer such as te.sum or None to combine."
        )
    axes = axes_over(as_shape(shape, name), fscatter, name)
    result = fscatter(*axes)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise DefinitionError(f"The function of {name!r} must return a pair: the indices, and the value.")
    op = OrderedOp(name=str(name))
    (out,) = op.declare([base.shape], [base.dtype])
    op._start_from(base, out)

    place = base(*(result[0] if isinstance(result[0], tuple | list) else [result[0]])).operands
    value, *indices = without_reductions(name, [coerce(convert(result[1]), base.dtype), *place])
    check_axes(name, axes, [value, *indices])
    if combine is not None:
        combiner = combine.combiner([base.dtype])
        old, new = (cast(each, combiner.left[0].dtype) for each in (Read(out, tuple(indices)), value))
        value = cast(combiner.join([old], [new])[0], base.dtype)
    distinct = set(indices)
    ordered = {each: Axis(each.name, ZERO, each.extent, "reduce") for each in axes if each not in distinct}
    write = WriteOp(
        name=str(name),
        axis=tuple(each for each in axes if each in distinct),
        reduce_axis=tuple(ordered.values()),
        body=(substitute(value, ordered),),
        into=(out,),
        place=tuple(substitute(index, ordered) for index in indices),
        stands_for=op,
    )
    op.writes.append(write.declared())
    return out


def _check_scan(name: str, inits: list[Any], updates: list[Any], states: list[Any], axis: int) -> int:
    if not states or not len(inits) == len(updates) == len(states):
        raise DefinitionError(f"{name!r} needs one init and one update for each state.")
    if not all(isinstance(each, Tensor) for each in (*inits, *updates, *states)):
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
        for tensor, shape in ((init, started), (update, state.shape), (state, whole)):
            same = len(shape) == tensor.ndim and all(map(_same_size, shape, tensor.shape))
            if not same or tensor.dtype != state.dtype:
                raise DefinitionError(
                    f"In {name!r}, {tensor.name!r} must be {state.dtype} of shape {shape}, "
                    f"not {tensor.dtype} of shape {tensor.shape}."
                )
    if not set(operations_behind(init.op for init in inits)).isdisjoint(state.op for state in states):
        raise DefinitionError(f"The init of {name!r} cannot read the state, which it comes before.")
    return axis


def _same_size(a: Any, b: Any) -> bool:
    if Polynomial.of(a) == Polynomial.of(b):
        return True
    # Sizes that vary between an operator's calls may be equal in this one, and comparing them records that.
    return not isinstance(a, Expr) and not isinstance(b, Expr) and bool(a == b)


def _check_step(name: str, op: ComputeOp, axis: int, cell: set[Tensor], states: set[Tensor]) -> None:
    now = op.axis[axis]
    for node in walk(*op.expressions):
        if isinstance(node, Read) and node.tensor in cell:
            lag = (Polynomial.of(now) - node.operands[axis]).constant
            if lag is None or (lag < 1 if node.tensor in states else lag != 0):
                legal = (
                    f"{now.name} - 1 or a fixed number of steps earlier"
                    if node.tensor in states
                    else now.name
                )
                raise DefinitionError(f"In {name!r}, {op.name!r} reads `{node}`; the step must be {legal}.")
    if any(now in (each.start + each.extent).variables for each in op.reduce_axis):
        raise DefinitionError(f"In {name!r}, a range of {op.name!r} depends on the step. Use where= instead.")


def _step(op: ComputeOp, axis: int, time: Axis, renamed: dict[Tensor, Tensor]) -> WriteOp:
    """What `op` does at one step, in terms of the scan's own outputs."""
    body = redirected((substitute(value, {op.axis[axis]: time}) for value in op.body), renamed)
    return WriteOp(
        name=op.name,
        tag=op.tag,
        axis=(*op.axis[:axis], *op.axis[axis + 1 :]),
        reduce_axis=op.reduce_axis,
        body=body,
        into=tuple(renamed.get(tensor, tensor) for tensor in op.outputs),
        place=(*op.axis[:axis], time, *op.axis[axis + 1 :]),
        time=time,
        stands_for=op,
    ).declared()
