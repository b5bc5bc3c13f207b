"""The steps that copy between devices, and the order in which they overlap most with work."""

import heapq
from collections.abc import Sequence

import attrs

from genericfunc import Target
from schedules.ir.expr import ZERO
from topi.graph.runtime.program import Arrive, Compute, ExecutionProgram, Fetch, Operand, Send, Step, Storage


def copy_steps(source: Storage, destination: Storage, partition: int) -> list[Step]:
    """One of the two is on the host."""
    read, written, name = (Operand(source, ZERO),), (Operand(destination, ZERO),), source.name
    if source.home is None:
        return [Send(name=name, inputs=read, outputs=written, partition=partition)]
    fetch = Fetch(name=name, inputs=read, outputs=(), partition=partition)
    return [fetch, Arrive(name=name, inputs=(), outputs=written, partition=partition, fetch=fetch)]


def twin(storage: Storage, home: Target | None) -> Storage:
    return attrs.evolve(storage, home=home, data=None)


def for_host_arrays(program: ExecutionProgram) -> ExecutionProgram:
    """A module for a device, as it runs when it is called with arrays on the host."""
    inputs, outputs = (
        {name: attrs.evolve(port, storage=twin(port.storage, None)) for name, port in ports.items()}
        for ports in (program.inputs, program.outputs)
    )
    steps: list[Step] = []
    for name, port in program.inputs.items():
        steps += copy_steps(inputs[name].storage, port.storage, 0)
    steps += program.steps
    for name, port in program.outputs.items():
        steps += copy_steps(port.storage, outputs[name].storage, 0)
    return attrs.evolve(program, inputs=inputs, outputs=outputs, steps=overlapped(steps))


def overlapped(steps: Sequence[Step]) -> list[Step]:
    """Devices get their work as early as can be, and the host waits for one only when it has nothing else to do."""
    if not any(isinstance(step, Send | Fetch) for step in steps):
        return list(steps)
    places = {step: place for place, step in enumerate(steps)}
    writers = {operand.storage: place for place, step in enumerate(steps) for operand in step.outputs}
    needs = [
        {places[step.fetch]}
        if isinstance(step, Arrive)
        else {writers[x] for x, _ in step.inputs if x in writers}
        for step in steps
    ]
    followers: list[list[int]] = [[] for _ in steps]
    feeds_a_device = [isinstance(step, Send) for step in steps]
    for place in reversed(range(len(steps))):
        for earlier in needs[place]:
            followers[earlier].append(place)
            feeds_a_device[earlier] |= feeds_a_device[place]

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
