"""What a definition's structure says about where its outputs can lie."""

from collections.abc import Sequence
from typing import NamedTuple

from schedules import te
from schedules.analysis.access import expanded, step
from schedules.ir.cost import estimate
from schedules.ir.expr import ONE, TRUE, ZERO, Expr, Read, substitute, walk
from schedules.ir.loops import Kernel, Load, Store, find, statements
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import guards
from schedules.lowering.bounds import within_axes
from schedules.lowering.program import buffer_for
from schedules.te.tensor import Size, dense_strides, redeclared
from targets.runtime.executable import Executable

NEVER_A_VIEW = "copy"
"""The tag of an output for which the caller asked for memory of its own."""
NEVER_A_COPY = "view"
"""And of one for which the caller asked for the memory of the input."""


class StridedView(NamedTuple):
    """An output that is some of the elements of the input number `source`."""

    source: int
    strides: tuple[Expr, ...]
    offset: Expr


def as_views(outputs: Sequence[te.Tensor], inputs: Sequence[te.Tensor]) -> list[StridedView] | None:
    """None unless each output takes one input's elements, unchanged and at fixed steps."""
    windows = []
    for output in outputs:
        if (body := picked(output, inputs)) is None:
            return None
        axes = output.op.axis  # type: ignore[attr-defined]
        simplify = Simplifier(within_axes(Ranges().assuming(*guards()), axes))
        position = simplify(buffer_for(body.tensor).flat_index(body.operands))
        steps = [step(Polynomial.of(position), axis) for axis in axes]
        if position.reads or any(stride is None or not stride.variables.isdisjoint(axes) for stride in steps):
            return None
        strides = tuple(stride.expr() for stride in steps if stride is not None)
        source = next(place for place, tensor in enumerate(inputs) if tensor is body.tensor)
        windows.append(StridedView(source, strides, substitute(position, dict.fromkeys(axes, ZERO))))
    return windows


def only_picks(outputs: Sequence[te.Tensor], inputs: Sequence[te.Tensor]) -> bool:
    """Whether they are views of inputs that lie suitably."""
    return all(picked(output, inputs) is not None for output in outputs)


def picked(output: te.Tensor, inputs: Sequence[te.Tensor]) -> Read | None:
    body = None if output.op.tag == NEVER_A_VIEW else _written_out(output)
    return body if isinstance(body, Read) and body.tensor in set(inputs) else None


def is_row_major(shape: Sequence[Size], strides: Sequence[Size] | None) -> bool:
    """Whether that is sure, for sizes that may be symbolic. It leaves no guard on them."""
    triples = zip(shape, strides or (), dense_strides(shape, range(len(shape))), strict=False)
    return all(
        convert(size) is ONE or Polynomial.of(convert(a)) == Polynomial.of(convert(b))
        for size, a, b in triples
    )


def in_order_of(outputs: tuple[te.Tensor, ...], inputs: Sequence[te.Tensor]) -> tuple[te.Tensor, ...]:
    """An elementwise output with its axes in the memory order that its inputs share, as NumPy gives it."""
    is_candidate = len(outputs) == 1 and any(tensor.op.strides is not None for tensor in inputs)
    if not is_candidate or (body := _written_out(outputs[0])) is None:
        return outputs
    (output,) = outputs
    axes = tuple(map(id, output.op.axis))  # type: ignore[attr-defined]
    whole = [
        node.tensor for node in walk(body) if isinstance(node, Read) and tuple(map(id, node.operands)) == axes
    ]
    orders = {_order(tensor) for tensor in whole}
    if len(orders) != 1 or (order := orders.pop()) is None or order == tuple(reversed(range(len(axes)))):
        return outputs
    return tuple(redeclared(output.op, strides=dense_strides(output.shape, order[::-1])))


def _order(tensor: te.Tensor) -> tuple[int, ...] | None:
    """Its axes, the fastest first."""
    backward = tuple(reversed(range(tensor.ndim)))
    if tensor.op.strides is None:
        return backward
    if tensor.layout == "broadcast":
        return None
    strides = [estimate(stride) if isinstance(stride, Expr) else stride for stride in tensor.op.strides]
    return tuple(sorted(backward, key=lambda axis: (strides[axis] == 0, abs(strides[axis]))))


def _written_out(output: te.Tensor) -> Expr | None:
    """The output's element in terms of the inputs, if nothing on the way has to be stored."""
    schedule = te.create_schedule(output)
    *inner, last = schedule.stages
    op = last.op
    if type(op) is not te.ComputeOp or op is not output.op or op.reduction is not None or op.num_outputs > 1:
        return None
    for stage in inner:
        if stage.inlining_obstacle() is not None:
            return None
        stage.compute_inline()
    return expanded(schedule, op.body)[0]


def safe_in_place(executable: Executable, inputs: int) -> frozenset[int]:
    """The inputs of which each element is read only to write the output's element at the same position.

    Where there are several steps, that must be by a plain copy, as of a scatter's base, which `Plan.in_place` skips.
    """
    program, uses = executable.program, executable.uses
    if len(program.parameters) != inputs + 1 or inputs not in uses:
        return frozenset()
    first, output, unsafe = uses[inputs][0], program.parameters[-1], set()
    if not isinstance(kernel := program.steps[first], Kernel):
        return frozenset()
    for statement in statements(kernel.body):
        written = statement.index if isinstance(statement, Store) and statement.buffer is output else None
        for node in walk(*statement.expressions):
            if isinstance(node, Load) and node.buffer is output:
                return frozenset()  # It accumulates there, so an element is written before its last read.
            if isinstance(node, Load) and node.index is not written:
                unsafe.add(node.buffer)
    safe = [place for place in range(inputs) if program.parameters[place] not in unsafe]
    if len(program.steps) == 1:
        return frozenset(safe)
    return frozenset(
        place
        for place in safe
        if _only_copies(kernel, program.parameters[place], output) and uses[place][1] == first
    )


def _only_copies(kernel: Kernel, source: object, copy: object) -> bool:
    stores = find(Store, kernel.body)
    return kernel.written == {copy} and all(
        isinstance(store.value, Load) and store.value.buffer is source and store.value.mask is TRUE
        for store in stores
    )
