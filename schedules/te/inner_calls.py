"""Ties the results of an operator that was called on tensors to the call, so that a target can override it later."""

from collections.abc import Sequence

from schedules.ir.promotion import convert
from schedules.te.declaration import compute, copy_of
from schedules.te.tensor import ComputeOp, Operation, OverridableCall, Tensor, redeclared


def results_of_call(call: OverridableCall, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Tensors equal to `tensors`, which a schedule computes by `call.implementation()` if there is one."""

    def marked(op: Operation, outputs: slice) -> list[Tensor]:
        return redeclared(op, calls=((call, outputs), *op.calls))

    # Whatever computes the outputs of one operation instead has to fit in one stage.
    shapes = [[convert(size) for size in tensor.shape] for tensor in tensors]
    if _is_one_stage(tensors) and len({tuple(map(id, shape)) for shape in shapes}) == 1:
        return tuple(marked(tensors[0].op, slice(None)))
    singles = (tensor if _is_one_stage([tensor]) else copy_of(tensor, tensor.name) for tensor in tensors)
    return tuple(marked(tensor.op, slice(place, place + 1))[0] for place, tensor in enumerate(singles))


def implementation_of(op: Operation) -> Operation:
    """The operation that computes the outputs of `op` on the current target."""
    for call, outputs in op.calls:
        if (results := call.implementation()) is not None:
            tensors = results[outputs]
            chosen = implementation_of(tensors[0].op) if _is_one_stage(tensors) else None
            # A library call cannot write at strides that it was not declared with.
            if chosen is not None and (op.strides is None or type(chosen) is ComputeOp):
                return chosen
            return _copying(tensors)
    return op


def _is_one_stage(tensors: Sequence[Tensor]) -> bool:
    op = tensors[0].op
    return op.outputs == list(tensors) and op.parts == [op]


def _copying(tensors: Sequence[Tensor]) -> Operation:
    copies = compute(tensors[0].shape, lambda *at: tuple(tensor(*at) for tensor in tensors), tensors[0].name)
    op: Operation = (copies[0] if isinstance(copies, tuple) else copies).op
    return op
