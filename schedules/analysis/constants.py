"""Finds what a schedule computes from constants alone, so that it can be done once, ahead of time."""

import functools
import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np
import numpy.typing as npt

from schedules.analysis.access import expanded, trip_count
from schedules.ir import dtypes
from schedules.ir.cost import estimate
from schedules.ir.expr import Axis, Expr, Reduce, reads_in, variables_in
from schedules.schedule.schedule import Schedule
from schedules.te.declaration import extern
from schedules.te.tensor import ComputeOp, PlaceholderOp, Tensor, redirected, tensors_read

Floats = npt.NDArray[np.floating]

CONSTANT = "constant"
"""The tag of a placeholder whose data is known when it is compiled."""
_FREE = 1 << 24


@attrs.frozen(eq=False, repr=False, kw_only=True)
class ConstantOp(PlaceholderOp):
    """An input with its data, which is only for choosing an implementation. Kernels serve any data."""

    data: Floats


@attrs.frozen(eq=False, repr=False, kw_only=True)
class _PrecomputedOp(PlaceholderOp):
    definition: Tensor


def precomputed(
    name: str, shape: Sequence[int], function: Callable[..., Floats | None], constant: Tensor
) -> Tensor:
    """``function(constant)``, which NumPy computes once, when the constants are taken out of the schedule."""
    definition = extern(shape, [constant], functools.partial(_fill, function), name)
    op = _PrecomputedOp(name=name, tag=CONSTANT, definition=definition)
    return op.declare([definition.shape], [definition.dtype])[0]


def _fill(
    function: Callable[..., Floats | None], inputs: Sequence[Floats], outputs: Sequence[Floats]
) -> None:
    outputs[0][...] = np.asarray(function(*inputs))


def constant_tensors(schedule: Schedule) -> set[Tensor]:
    """The tagged placeholders, and what stages compute from nothing else."""
    found = {
        tensor
        for stage in schedule.stages
        for tensor in stage.op.input_tensors
        if tensor in schedule.constants
        or (isinstance(tensor.op, PlaceholderOp) and tensor.op.tag == CONSTANT)
    }
    given = sum(math.prod(map(estimate, tensor.shape)) for tensor in found)
    for stage in schedule.stages if found else ():
        if type(op := stage.op) is not ComputeOp or stage.is_output or not op.input_tensors:
            continue
        # A few numbers must not be able to make compiling take minutes or gigabytes.
        size, work = trip_count(op.axis), trip_count([*op.axis, *op.reduce_axis])
        is_in_proportion = size <= _FREE + 64 * given and work <= _FREE + 4096 * given
        is_in_proportion = is_in_proportion and not widens_bytes(expanded(schedule, op.body))
        if is_in_proportion and is_constant([*op.expressions, *(axis.extent for axis in op.axis)], found):
            found.update(stage.destinations)
    return found


def is_constant(values: Sequence[Expr], constants: set[Tensor]) -> bool:
    """Whether they depend on nothing but `constants`, and axes of fixed lengths."""
    is_fixed = all(
        isinstance(axis, Axis) and axis.kind in ("spatial", "reduce") and not axis.extent.variables
        for axis in variables_in(*values)
    )
    return is_fixed and constants.issuperset(tensors_read(values))


def widens_bytes(values: Sequence[Expr]) -> bool:
    """Whether they are a matrix of floats with a byte behind each. Weights that were quantised stay that small."""
    axes = variables_in(*values)
    is_real = all(dtypes.is_float(value.dtype) and not isinstance(value, Reduce) for value in values)
    covers = (read.dtype in ("int8", "uint8") and axes <= read.variables for read in reads_in(*values))
    return is_real and len(axes) > 1 and any(covers)


def take_out_constants(schedule: Schedule) -> dict[Tensor, Tensor]:
    """Makes an input of each constant tensor that has a kernel of its own. Gives a plain definition for each."""
    constants = constant_tensors(schedule)
    read = (tensor for stage in schedule.stages for tensor in stage.op.input_tensors)
    sources = {tensor: tensor.op.definition for tensor in read if isinstance(tensor.op, _PrecomputedOp)}
    taken = dict(sources)

    for stage in schedule.stages:
        if stage.is_inlined or not constants.issuperset(stage.destinations):
            continue
        body = redirected(expanded(schedule, stage.op.body), sources)
        op = ComputeOp(name=stage.op.name, axis=stage.op.axis, reduce_axis=stage.op.reduce_axis, body=body)
        shapes, types = zip(*((tensor.shape, tensor.dtype) for tensor in stage.destinations), strict=True)
        made = op.declare(shapes, types)
        sources.update(zip(stage.destinations, made, strict=True))
        if stage.attachment is None and all(tensor.op.strides is None for tensor in stage.destinations):
            taken.update(zip(stage.destinations, made, strict=True))
    if taken:
        schedule.give(taken)
    return taken
