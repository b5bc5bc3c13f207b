"""The steps that copy between devices, and the order in which they overlap most with work."""

import collections
import heapq
from collections.abc import Sequence

import attrs

from genericfunc import Target
from topi.graph.runtime.program import (
    ArrayStorage,
    Arrive,
    Compute,
    Control,
    ExecutionProgram,
    Fetch,
    Operand,
    ProgramStep,
    Send,
)


def copy_steps(source: ArrayStorage, destination: ArrayStorage, partition: int) -> list[ProgramStep]:
    """One of the two is on the host."""
    if source.home is None:
        return [Send(source.name, [Operand(source)], [Operand(destination)], partition)]
    fetch = Fetch(source.name, [Operand(source)], [], partition)
    return [fetch, Arrive(source.name, [], [Operand(destination)], partition, fetch)]


def start_of(copy: ProgramStep) -> ProgramStep:
    return copy.fetch if isinstance(copy, Arrive) else copy


def twin(storage: ArrayStorage, home: Target | None) -> ArrayStorage:
    return attrs.evolve(storage, home=home, data=None)


def for_host_arrays(program: ExecutionProgram) -> ExecutionProgram:
    """A module for a device, as it runs when it is called with arrays on the host."""
    twins, ports = {port.storage: twin(port.storage, None) for port in program.ports}, program.ports
    inputs, outputs = (
        {name: attrs.evolve(port, storage=twins[port.storage]) for name, port in named.items()}
        for named in (program.inputs, program.outputs)
    )
    steps: list[ProgramStep] = []
    for port in program.inputs.values():
        steps += copy_steps(twins[port.storage], port.storage, 0)
    steps += program.stateless.steps
    changed = (*(ports[at] for at in program.written_inputs), *program.outputs.values())
    for storage in dict.fromkeys(port.storage for port in changed):
        steps += copy_steps(storage, twins[storage], 0)
    return attrs.evolve(program, inputs=inputs, outputs=outputs, steps=overlapped(steps))


def overlapped(steps: Sequence[ProgramStep]) -> list[ProgramStep]:
    """Devices get their work as early as can be, and the host waits for one only when it has nothing else to do."""
    kinds = set(map(type, steps))
    if kinds.isdisjoint([Send, Fetch]) or any(issubclass(kind, Control) for kind in kinds):
        return list(steps)
    writers, users = (collections.defaultdict[ArrayStorage, list[int]](list) for _ in range(2))
    needs = []
    for place, step in enumerate(steps):
        earlier = {writer for operand in step.inputs for writer in writers[operand.storage]}
        earlier.update(user for operand in step.outputs for user in users[operand.storage])
        needs.append(earlier | {steps.index(step.fetch)} if isinstance(step, Arrive) else earlier)
        for operand in step.operands:
            users[operand.storage].append(place)
        for operand in step.outputs:
            writers[operand.storage].append(place)
    followers: list[list[int]] = [[] for _ in steps]
    feeds_a_device = [isinstance(step, Send) for step in steps]
    for place in reversed(range(len(steps))):
        for needed in needs[place]:
            followers[needed].append(place)
            feeds_a_device[needed] |= feeds_a_device[place]

    def urgency(place: int) -> tuple[int, int]:
        step = steps[place]
        if isinstance(step, Send | Fetch) or (isinstance(step, Compute) and step.home is not None):
            return 0, place
        return 3 if isinstance(step, Arrive) else 1 if feeds_a_device[place] else 2, place

    ready, ordered = sorted(urgency(place) for place, pending in enumerate(needs) if not pending), []
    while ready:
        _, place = heapq.heappop(ready)
        ordered.append(steps[place])
        for later in followers[place]:
            needs[later].remove(place)
            if not needs[later]:
                heapq.heappush(ready, urgency(later))
    return ordered
