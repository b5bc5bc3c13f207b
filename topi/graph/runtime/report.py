"""What a module runs, where and why."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from schedules.ir.program import Extern
from topi.dispatch.choices import Choice
from topi.dispatch.explanation import Copy
from topi.graph.ir.nodes import type_text
from topi.graph.ir.printing import digraph, table
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.program import (
    Arrive,
    Compute,
    Delegated,
    ExecutionProgram,
    Partition,
    Send,
    Step,
    Storage,
)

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
    _programs: Sequence[ExecutionProgram]

    def dot(self) -> str:
        """The fused steps in Graphviz's language, coloured by partition."""
        return "".join(map(self._drawing, self._programs))

    @staticmethod
    def _drawing(program: ExecutionProgram) -> str:
        steps = [step for step in program.steps if isinstance(step, Compute | Delegated)]
        sources: dict[object, int | str] = {port.storage: name for name, port in program.inputs.items()}
        sources |= {operand.storage: place for place, step in enumerate(steps) for operand in step.outputs}
        for _, source, destination in _copies(program):
            sources[destination] = sources[source]
        ends: list[tuple[Storage, int | str]] = [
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

    def __repr__(self) -> str:
        reasons: dict[tuple[str, str], list[str]] = {}
        for node, refusals in self.refusals.items():
            for refusal in refusals.items():
                reasons.setdefault(refusal, []).append(node)
        sections: dict[str, list[tuple[str, ...]]] = {
            "kernels": [(kernel.name, kernel.target, kernel.symbol) for kernel in self.kernels],
            "overrides": _trees(choice for choice in self.choices if choice.is_overridden),
            "inner operators": _trees(
                choice for choice in self.choices if choice.inner and not choice.is_overridden
            ),
            "partitions": [
                (partition.target, _some(partition.nodes), partition.reason) for partition in self.partitions
            ],
            "refusals": [(target, _some(nodes), reason) for (target, reason), nodes in reasons.items()],
            "transfers": [(str(copy),) for copy in self.transfers],
        }
        lines = [f"{title} ({len(rows)}):\n{table(rows)}" for title, rows in sections.items() if rows]
        lines.append(f"arena: {self.arena_bytes:,} bytes, for a peak of {self.live_bytes:,} in use")
        return "\n".join([*lines, f"weights: {self.weight_bytes:,} bytes"])


def report_of(execution: ExecutionPlan) -> ModuleReport:
    program, transfers = execution.program, []
    for name, source, destination in _copies(program):
        transfers.append(
            Copy(name, str(source.home or "cpu"), str(destination.home or "cpu"), execution.nbytes(source))
        )
    return ModuleReport(
        [kernel for step in program.steps for kernel in _kernels(step)],
        list(program.partitions),
        transfers,
        sum(execution.regions.values()),
        execution.live_bytes,
        sum(storage.data.nbytes for storage in program.storages if storage.data is not None),
        list(program.choices),
        program.refusals,
        [program],
    )


def joined(reports: Sequence[ModuleReport]) -> ModuleReport:
    """One report for modules that run in turn."""
    fields: dict[str, Any] = {}
    for field in attrs.fields(ModuleReport):
        parts = [getattr(report, field.name) for report in reports]
        if field.name == "refusals":
            fields[field.name.lstrip("_")] = {
                name: reasons for part in parts for name, reasons in part.items()
            }
        else:
            fields[field.name.lstrip("_")] = (
                sum(parts) if field.type is int else [member for part in parts for member in part]
            )
    return ModuleReport(**fields)


def _copies(program: ExecutionProgram) -> Iterator[tuple[str, Storage, Storage]]:
    """The name, the source and the destination of each."""
    for step in (step for step in program.steps if isinstance(step, Send | Arrive)):
        first = step.fetch if isinstance(step, Arrive) else step
        yield step.name, first.inputs[0].storage, step.outputs[0].storage


def _kernels(step: Step) -> Iterator[KernelReport]:
    if isinstance(step, Delegated):
        yield KernelReport(
            step.name, "subgraph", str(step.target), f"{len(step.compiled):,} bytes from its delegate", ""
        )
    if isinstance(step, Compute):
        executable = step.executable
        for kernel in executable.program.kernels:
            yield KernelReport(
                step.name, step.operator, str(executable.target), kernel.name, executable.source
            )
        for extern in (step for step in executable.program.steps if isinstance(step, Extern)):
            yield KernelReport(
                step.name, step.operator, str(executable.target), f"{extern.label} (Python)", ""
            )


def _trees(choices: Iterable[Choice]) -> list[tuple[str, ...]]:
    """A row for each distinct tree of choices, with the nodes that have it."""
    nodes: dict[tuple[str, ...], list[str]] = {}
    for choice in choices:
        nodes.setdefault(tuple(choice.lines()), []).append(choice.node)
    return [("\n    ".join([_some(names), *lines]),) for lines, names in nodes.items()]


def _some(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
