"""Lowers a schedule to kernels. An eager call and a fused group of a graph's nodes both come through here."""

from collections.abc import Sequence

import attrs

from genericfunc import Target
from schedules import te
from schedules.analysis.constants import take_out_constants
from schedules.ir.program import Extern
from schedules.knobs import Settings
from schedules.schedule.nested import flattened
from schedules.schedule.stage import Refusal
from schedules.te.tensor import calls_python
from targets.runtime.executable import Executable, Plan, executable_of
from topi.dispatch import layouts


@attrs.frozen(eq=False)
class CompiledKernel:
    """Its executable takes the inputs that are `used`, then the `prepared` tensors, and then the outputs."""

    executable: Executable
    inputs: Sequence[te.Tensor]
    used: Sequence[int]
    prepared: Sequence[te.Tensor]
    """What its schedule computes from constants alone, such as packed weights."""
    in_place: frozenset[int]
    """The executable's inputs that its output may be written over."""
    refused: tuple[Refusal, ...]
    knobs: Settings = attrs.field(factory=lambda: Settings({}))
    """The knobs that its schedule declared, if it is a module's."""
    hooks: tuple[str, ...] = ()
    """The schedule hooks for which an override from another package ran."""


def lower_kernel(
    schedule: te.Schedule,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[te.Tensor],
    target: Target,
    name: str,
    *,
    prepares_constants: bool = False,
) -> CompiledKernel:
    """Call it inside `target`."""
    constants = {}
    if prepares_constants and not any(isinstance(stage.op, te.ExternOp) for stage in schedule.stages):
        constants = take_out_constants(schedule)
    read = {tensor for stage in schedule.stages for tensor in stage.op.input_tensors}
    used = [place for place, tensor in enumerate(inputs) if tensor in read or not constants]
    prepared = {tensor: source for tensor, source in constants.items() if tensor in read}
    given = [*(inputs[place] for place in used), *prepared]
    executable = executable_of(schedule, [*given, *outputs], target, name)
    in_place = layouts.safe_in_place(executable, len(given))
    # A stage that a hook has derived from another, and put before it, tells the same.
    told = {
        refusal.reason: refusal for stage in flattened(schedule)[0] for refusal in stage.refusals.values()
    }
    return CompiledKernel(executable, inputs, used, list(prepared.values()), in_place, tuple(told.values()))


def with_own_functions(plan: Plan, outputs: Sequence[te.Tensor]) -> Plan | None:
    """`plan`, calling the functions of the externs behind `outputs`. None if those are other steps than its own."""
    own = [stage.op for stage in te.create_schedule(outputs).stages if calls_python(stage.op)]
    if [op.name for op in own] != [step.label for step in plan.steps if isinstance(step, Extern)]:
        return None
    functions = (op.function for op in own)
    steps = [
        attrs.evolve(step, function=next(functions)) if isinstance(step, Extern) else step
        for step in plan.steps
    ]
    return attrs.evolve(plan, steps=tuple(steps))
