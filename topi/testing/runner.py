"""Runs one input on a target, and says what ran and what, if anything, was wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import topi
from genericfunc import Target, resolution, trace
from genericfunc.explanation import Candidate
from genericfunc.origins import locate, name_of
from genericfunc.tracing import GenericCall
from schedules import te
from targets.reference.formula import Array
from targets.runtime.arrays import view_of
from targets.runtime.device import Device
from targets.runtime.host import HOST
from targets.runtime.transfers import to_numpy
from topi.dispatch.explain import judged
from topi.dispatch.explanation import OperatorCall
from topi.dispatch.implementations import implemented
from topi.dispatch.kinds import is_interpreted
from topi.oracle.compare import poison_for
from topi.testing.cases import Case
from topi.testing.layouts import PLAIN, GuardedArray


class Outcome(NamedTuple):
    chosen: Candidate
    involved: tuple[str, ...]
    """The other overrides that had a part: of schedules, and of operators that it calls."""
    fallback: str | None
    problem: str | None
    cause: Exception | None


def run(case: Case, target: Target, device: Device) -> Outcome:
    expected = case.oracle.expected if case.has_out else []
    inputs = case.laid_out(device if case.has_out else HOST)
    # An output is misaligned when the inputs are.
    layout = next((layout for layout in case.layouts if layout.offset), PLAIN)
    outs = [GuardedArray(poison_for(array), layout, device, is_input=False) for array in expected]
    args, kwargs = case.call([guarded.array for guarded in inputs])
    if outs:
        kwargs["out"] = case.definition.results.packed([guarded.array for guarded in outs])
    problem = cause = None
    with target, topi.fallback("allow"), np.errstate(all="ignore"):
        with trace() as calls:
            try:
                if is_interpreted(target):
                    problem = _fault_of_kernel(case, target)
                returned = None if problem else case.operator(*args, **kwargs)
                with device.ordered([]):
                    device.synchronize()
            except Exception as error:
                problem, cause = f"it raised {type(error).__name__}: {error}", error
        chosen, involved, fallback = _path(case, target, calls)
        problem = problem or _harm(case, inputs) or _fault(case, outs, returned)
    return Outcome(chosen, involved, fallback, problem, cause)


def _without_data(case: Case) -> tuple[list[object], dict[str, object]]:
    """The arguments as a condition sees them."""
    tensors = []
    for tensor, layout, array in zip(case.definition.inputs, case.layouts, case.arrays, strict=True):
        strides = layout.strides(array.shape)
        declared = None if strides == PLAIN.strides(array.shape) else strides
        tensors.append(te.placeholder(array.shape, array.dtype, tensor.name, strides=declared))
    return case.call(tensors)


def _fault_of_kernel(case: Case, target: Target) -> str | None:
    """Runs a hand-written kernel between guards. In a call, the evaluator gives it outputs that have none."""
    args, kwargs = _without_data(case)
    chosen = resolution.first_accepting(case.operator.candidates(target)[0], args, kwargs)
    if not chosen.extra.get("takes_arrays"):
        return None
    extern = implemented(case.operator, chosen, case.definition.results, args, kwargs).tensors[0].op
    assert isinstance(extern, te.ExternOp)
    inputs = [GuardedArray(array, PLAIN, HOST, is_input=True) for array in case.arrays]
    outs = [GuardedArray(poison_for(array), PLAIN, HOST, is_input=False) for array in case.oracle.expected]
    extern.function([guarded.array for guarded in inputs], [guarded.array for guarded in outs])
    return _harm(case, inputs) or _fault(case, outs, None)


def _path(
    case: Case, target: Target, calls: Sequence[GenericCall]
) -> tuple[Candidate, tuple[str, ...], str | None]:
    own = [call for call in calls if isinstance(call, OperatorCall) and call.name == case.operator.name]
    steps = [*calls, *(step for call in own for step in call.explanation.schedule)]
    if own:
        chosen, fallback = own[0].chosen, own[0].explanation.fallback
    else:  # It failed before it was ready to run.
        chosen, fallback = judged(case.operator, target, *_without_data(case))[0], None
    involved = (
        f"{name_of(call.implementation)}, for {call.name}, at {locate(call.implementation)}"
        for call in steps
        if call.key is not None and call.implementation is not chosen.function
    )
    return chosen, tuple(dict.fromkeys(involved)), fallback


def _harm(case: Case, inputs: Sequence[GuardedArray]) -> str | None:
    for name, guarded in zip(case.definition.names, inputs, strict=True):
        _, unchanged, strays = guarded.read()
        if not unchanged.all():
            return f"it changed its input {name!r}, at {list(_first(~unchanged))}"
        if strays.size:
            return f"it wrote outside its input {name!r}, at the offset {strays[0]}"
    return None


def _fault(case: Case, outs: Sequence[GuardedArray], returned: object) -> str | None:
    expected = case.oracle.expected
    results = returned if isinstance(returned, tuple | list) else [returned]
    for place, wanted in enumerate(expected):
        name = "its output" if len(expected) == 1 else f"its output {place}"
        if outs:
            found, unwritten, strays = outs[place].read()
            if strays.size:
                return f"it wrote outside {name} of {wanted.size} elements, at the offset {strays[0]}"
        else:
            view = view_of(results[place])
            assert view is not None
            found, unwritten = to_numpy(view), np.zeros((), bool)
        if case.operator in (topi.empty, topi.empty_like):
            continue
        if unwritten.any():
            return f"it left {_count(unwritten)} of {name} unwritten, the first at {list(_first(unwritten))}"
        wrong, allowed = case.oracle.wrong(place, found)
        if wrong.any():
            at = _first(wrong)
            tolerance = f" ± {allowed[at]:.2g}" if allowed[at] and np.isfinite(wanted[at]) else ""
            return (
                f"{name} is wrong in {_count(wrong)}: at {list(at)} it is {found[at]!s}, "
                f"and the definition gives {wanted[at]!s}{tolerance}"
            )
    return None


def _first(mask: Array) -> tuple[int, ...]:
    return tuple(np.argwhere(mask)[0].tolist())


def _count(mask: Array) -> str:
    return f"{np.count_nonzero(mask)} of the {mask.size} elements" if mask.size > 1 else "the one element"
