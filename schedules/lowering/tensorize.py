"""Replaces loops by the call of an intrinsic, after checking that they mean what it does."""

from collections.abc import Sequence

import attrs

from schedules.errors import ScheduleError
from schedules.ir.expr import ONE, ZERO, Call, Expr, Read, Var, substitute, variables_in
from schedules.ir.loops import Address, Block, Evaluate, For, If, Kernel, Load, Store, find, transform
from schedules.ir.operations import cast, conjunction, conjuncts
from schedules.ir.polynomial import Polynomial
from schedules.ir.ranges import Ranges, slack
from schedules.ir.simplifier import Simplifier
from schedules.lowering.loop_peeling import least_over
from schedules.te.intrinsics import Intrinsic
from schedules.te.tensor import ComputeOp


class _MismatchError(Exception):
    pass


def tensorize(kernel: Kernel) -> Kernel:
    def rule(loop: object, ranges: Ranges) -> Block | None:
        if not isinstance(loop, For) or loop.intrinsic is None:
            return None
        try:
            return (_replaced(loop, loop.intrinsic, ranges),)
        except _MismatchError as reason:
            raise ScheduleError(
                f"In {kernel.label!r}, the loops from {loop.variable.name!r} do not mean what the intrinsic "
                f"{loop.intrinsic.name!r} does: {reason}."
            ) from None

    return transform(kernel, rule) if any(loop.intrinsic for loop in find(For, kernel.body)) else kernel


def _replaced(outermost: For, intrinsic: Intrinsic, ranges: Ranges) -> If:
    loops: list[For] = []
    conditions: list[Expr] = []
    block: Block = (outermost,)
    while True:
        match block:
            case (For(variable, start, stop, block) as loop,):
                loops.append(loop)
                ranges = ranges.within(variable, start, stop)
            case (If(condition, block, ()),):
                conditions += conjuncts(condition)
            case (Store() as store,):
                break
            case _:
                raise _MismatchError("they hold more than one statement")
    op = intrinsic.output.op
    assert isinstance(op, ComputeOp)
    axes = [axis for axis in (*op.axis, *op.reduce_axis) if axis.extent is not ONE]
    long = [loop for loop in loops if loop.stop is not ONE]
    if [id(axis.extent) for axis in axes] != [id(loop.stop) for loop in long]:
        raise _MismatchError(
            f"their lengths are {[loop.stop for loop in long]}, and its are {[axis.extent for axis in axes]}"
        )

    simplify = Simplifier(ranges)
    once = {loop.variable: ZERO for loop in loops if loop.stop is ONE}
    renamed: dict[Expr, Expr] = {axis: axis.start for axis in (*op.axis, *op.reduce_axis)}
    renamed.update((axis, axis.start + loop.variable) for axis, loop in zip(axes, long, strict=True))
    own = Read(intrinsic.output, op.axis)
    meaning = op.body[0]
    if op.reduction is not None:
        wide = op.reduction.combiner.left[0].dtype
        meaning = op.reduction.combiner.join([cast(own, wide)], [cast(op.reduction.sources[0], wide)])[0]
    loads: dict[Read, Load] = {}
    written = Load(store.buffer, simplify(substitute(store.index, once)))
    _unify(substitute(own, renamed), written, loads)
    _unify(substitute(meaning, renamed), simplify(substitute(store.value, once)), loads)

    variables = [loop.variable for loop in long]
    places = {read.tensor: _place(read, load, variables) for read, load in loads.items()}
    operands = tuple(
        operand for tensor in (intrinsic.output, *intrinsic.inputs) for operand in places[tensor]
    )
    call = Call(f"intrinsic.{intrinsic.name}", "void", operands)
    conditions += [condition for load in loads.values() for condition in conjuncts(load.mask)]
    whole = conjunction(_throughout(simplify(condition), loops) for condition in conditions)
    return If(whole, (Evaluate(call, store.buffer, intrinsic),), (attrs.evolve(outermost, intrinsic=None),))


def _unify(pattern: Expr, found: Expr, loads: dict[Read, Load]) -> None:
    match pattern, found:
        case Read(), Load() if pattern.dtype == found.dtype and loads.setdefault(pattern, found) is found:
            pass
        case Call(op), Call(other) if (op, pattern.dtype) == (other, found.dtype):
            for wanted, operand in zip(pattern.operands, found.operands, strict=True):
                _unify(wanted, operand, loads)
        case _ if pattern is not found:
            raise _MismatchError(
                f"they have `{found}` ({found.dtype}) where it has `{pattern}` ({pattern.dtype})"
            )


def _place(read: Read, load: Load, variables: Sequence[Var]) -> list[Expr]:
    """The address and the strides at which `load` finds the elements of `read`."""
    rest, strides = Polynomial.of(load.index), []
    for axis, index in enumerate(read.operands):
        others = variables_in(*read.operands[:axis], *read.operands[axis + 1 :])
        stride = Polynomial()
        for variable in (variable for variable in variables if variable in index.variables - others):
            own, line = (Polynomial.of(position).linear_in(variable) for position in (index, load.index))
            if own is not None and line is not None:
                stride = line[0].divided(own[0])[0]
        rest -= stride * index
        strides.append(stride)
    if any(not part.variables.isdisjoint(variables) for part in (rest, *strides)):
        raise _MismatchError(f"`{load}` does not move through memory as `{read}` does")
    return [Address(load.buffer, rest.expr()), *(stride.expr() for stride in strides)]


def _throughout(condition: Expr, loops: Sequence[For]) -> Expr:
    if condition.variables.isdisjoint(loop.variable for loop in loops):
        return condition
    if (room := slack(condition)) is None or (least := least_over(room, tuple(loops))) is None:
        raise _MismatchError(f"they run only where `{condition}`")
    return least.expr() >= 0
