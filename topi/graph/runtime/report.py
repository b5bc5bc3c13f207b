"""What a module runs, where and why."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from schedules.ir.program import Extern
from schedules.schedule.stage import Refusal
from targets.runtime.executable import Plan
from topi.dispatch.choices import Choice
from topi.dispatch.explanation import Copy
from topi.dispatch.launches import LaunchReport, launches_of
from topi.graph.ir.nodes import type_text
from topi.graph.ir.printing import digraph, table
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.program import (
    ArrayStorage,
    Arrive,
    Compute,
    Delegated,
    ExecutionProgram,
    Partition,
    ProgramStep,
    Send,
)
from topi.graph.runtime.transfers import start_of

_MOST_NAMED = 6


@attrs.frozen
class KernelReport:
    """A generated kernel; or, with no source, a call of Python or a delegate's subgraph."""

    name: str
    """The names of the nodes that it computes, joined by ``+``."""
    operator: str
    target: str
    symbol: str
    source: str = attrs.field(repr=False)


@attrs.frozen(repr=False)
class ModuleReport:
    kernels: list[KernelReport]
    partitions: list[Partition]
    transfers: list[Copy]
    """The copies between partitions in each call. Weights are copied only once."""
    arena_bytes: int
    """The scratch memory of a call, on all devices."""
    live_bytes: int
    """The most that is in use at once, which is the least that the arena could be."""
    weight_bytes: int
    choices: list[Choice]
    refusals: Mapping[str, Mapping[str, str]]
    """By a node's name, why each target that it was offered to does not run it."""
    refused_schedules: Mapping[str, tuple[Refusal, ...]]
    """By a kernel's name, the faster generic schedules that it did not get. A saved module does not keep them."""
    _program: ExecutionProgram
    _plans: Sequence[Plan] = attrs.field(eq=False)

    @property
    def launches(self) -> list[LaunchReport]:
        """What a call with the report's sizes launches on a GPU, in order."""
        return [launch for plan in self._plans for launch in launches_of(plan, may_compile=True)]

    def dot(self) -> str:
        """The fused steps in Graphviz's language, coloured by partition."""
        return _drawing(self._program)

    def __repr__(self) -> str:
        reasons: dict[tuple[str, str], list[str]] = {}
        for node, refusals in self.refusals.items():
            for refusal in refusals.items():
                reasons.setdefault(refusal, []).append(node)
        sections: dict[str, list[tuple[str, ...]]] = {
            "kernels": [(kernel.name, kernel.target, kernel.symbol) for kernel in self.kernels],
            "launches": [
                (str(launch),) for plan in self._plans for launch in launches_of(plan, may_compile=False)
            ],
            "overrides": _trees(choice for choice in self.choices if choice.is_overridden),
            "inner operators": _trees(
                choice for choice in self.choices if choice.inner and not choice.is_overridden
            ),
            "partitions": [
                (partition.target, _some(partition.nodes), partition.reason) for partition in self.partitions
            ],
            "refusals": [(target, _some(nodes), reason) for (target, reason), nodes in reasons.items()],
            "refused schedules": [
                (name, str(refusal))
                for name, refused in self.refused_schedules.items()
                for refusal in refused
            ],
            "transfers": [(str(copy),) for copy in self.transfers],
        }
        lines = [f"{title} ({len(rows)}):\n{table(rows)}" for title, rows in sections.items() if rows]
        lines.append(f"arena: {self.arena_bytes:,} bytes, for a peak of {self.live_bytes:,} in use")
        return "\n".join([*lines, f"weights: {self.weight_bytes:,} bytes"])


def report_of(plan: ExecutionPlan) -> ModuleReport:
    program = plan.program
    return ModuleReport(
        [kernel for step in program.steps for kernel in _kernels(step)],
        list(program.partitions),
        list(_copies(plan)),
        sum(plan.regions.values()),
        plan.live_bytes,
        sum(storage.data.nbytes for storage in program.storages if storage.data is not None),
        list(program.choices),
        dict(program.refusals),
        {step.name: step.refused for step in program.steps if isinstance(step, Compute) and step.refused},
        program,
        list(plan.plans.values()),
    )


def _drawing(program: ExecutionProgram) -> str:
    steps = [step for step in program.steps if isinstance(step, Compute | Delegated)]
    sources: dict[object, int | str] = {port.storage: name for name, port in program.inputs.items()}
    sources |= {operand.storage: place for place, step in enumerate(steps) for operand in step.outputs}
    for step in (step for step in program.steps if isinstance(step, Send | Arrive)):
        sources[step.outputs[0].storage] = sources[start_of(step).inputs[0].storage]
    ends: list[tuple[ArrayStorage, int | str]] = [
        (operand.storage, place) for place, step in enumerate(steps) for operand in step.inputs
    ]
    ends += [(port.storage, name) for name, port in program.outputs.items()]
    arrows = [
        (sources[storage], end, type_text(storage.dtype, storage.shape))
        for storage, end in ends
        if storage in sources
    ]
    boxes = [(step.name, getattr(step, "operator", "subgraph"), step.partition) for step in steps]
    return digraph(program.name, boxes, arrows, [partition.target for partition in program.partitions])


def _copies(plan: ExecutionPlan) -> Iterator[Copy]:
    for step in (step for step in plan.program.steps if isinstance(step, Send | Arrive)):
        source, destination = start_of(step).inputs[0].storage, step.outputs[0].storage
        yield Copy(step.name, str(source.home or "cpu"), str(destination.home or "cpu"), plan.nbytes(source))


def _kernels(step: ProgramStep) -> Iterator[KernelReport]:
    if isinstance(step, Delegated):
        symbol = f"{len(step.compiled):,} bytes from its delegate"
        yield KernelReport(step.name, "subgraph", str(step.target), symbol, "")
    if isinstance(step, Compute) and not step.is_copy:  # Such a copy is mostly a change of hands.
        executable, target = step.executable, str(step.executable.target)
        skipped = executable.first_copy if step.is_resumed else None
        for kernel in (kernel for kernel in executable.program.kernels if kernel is not skipped):
            yield KernelReport(step.name, step.operator, target, kernel.name, executable.source)
        for extern in (step for step in executable.program.steps if isinstance(step, Extern)):
            yield KernelReport(step.name, step.operator, target, f"{extern.label} (Python)", "")


def _trees(choices: Iterable[Choice]) -> list[tuple[str, ...]]:
    """A row for each distinct tree of choices, with the nodes that have it."""
    nodes: dict[tuple[str, ...], list[str]] = {}
    for choice in choices:
        nodes.setdefault(tuple(choice.lines()), []).append(choice.node)
    return [("\n    ".join([_some(names), *lines]),) for lines, names in nodes.items()]


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
