"""Makes a chain of writes happen in one memory: an argument that the function changes, or an output that is state."""

from collections.abc import Iterator, Mapping, Sequence, Set

import attrs

from schedules.ir.expr import Var
from topi.graph.runtime.program import (
    ArrayStorage,
    Branch,
    Carry,
    Compute,
    Operand,
    Port,
    ProgramStep,
    all_steps,
)


class _Uses:
    """By their places among the steps, where each storage is first written and last used."""

    def __init__(self, steps: Sequence[ProgramStep], ports: Set[ArrayStorage]) -> None:
        self._steps, self._ports = steps, ports
        self.first: dict[ArrayStorage, int] = {}
        self.last: dict[ArrayStorage, int] = {}
        for at, step in enumerate(steps):
            for inner in all_steps([step]):
                self.last.update((operand.storage, at) for operand in inner.operands)
                for operand in inner.outputs:
                    self.first.setdefault(operand.storage, at)

    def chain(self, storage: ArrayStorage) -> Iterator[tuple[ArrayStorage, int, Compute]]:
        """`storage` and the step that begins it; then the same for the array that this step could write over."""
        while (at := self.first.get(storage)) is not None and isinstance(step := self._steps[at], Compute):
            yield storage, at, step
            dying = (old for old in step.overwritable if self.last[old] == at and old not in self._ports)
            if (old := next((old for old in dying if old.has_size_of(storage)), None)) is None:
                return
            storage = old


def _renamed(step: ProgramStep, old: Set[ArrayStorage], new: ArrayStorage) -> ProgramStep:
    def operands(listed: Sequence[Operand]) -> list[Operand]:
        return [operand._replace(storage=new) if operand.storage in old else operand for operand in listed]

    if all(operand.storage not in old for inner in all_steps([step]) for operand in inner.operands):
        return step
    step = step.with_blocks([[_renamed(inner, old, new) for inner in block] for block in step.blocks])
    return attrs.evolve(step, inputs=operands(step.inputs), outputs=operands(step.outputs))


def _resumed(step: ProgramStep) -> list[ProgramStep]:
    """What is left of a step that starts as a copy, if that is there already."""
    assert isinstance(step, Compute)
    return [] if step.is_copy else [attrs.evolve(step, is_resumed=True)]


def _merged(steps: Sequence[ProgramStep], old: Set[ArrayStorage], new: ArrayStorage) -> list[ProgramStep]:
    merged = []
    for step in (_renamed(step, old, new) for step in steps):
        is_onto_itself = (
            isinstance(step, Compute) and step.outputs[0].storage is new and new in step.overwritable
        )
        merged += _resumed(step) if is_onto_itself and step.starts_as_copy else [step]  # type: ignore[attr-defined]
    return merged


def written_in_place(
    steps: list[ProgramStep], written: Sequence[ArrayStorage], ports: Set[ArrayStorage]
) -> list[ProgramStep]:
    """The last steps copy their new contents to the `written` inputs. This makes those contents there to begin with."""
    for given in written:
        back = next(at for at, step in enumerate(steps) if step.outputs and step.outputs[0].storage is given)
        if (
            not isinstance(copy := steps[back], Compute)
            or not copy.is_copy
            or copy.inputs[0].storage in ports
        ):
            continue
        others = [*steps[:back], *steps[back + 1 :]]
        last_read, merged = _Uses(others, ports).last.get(given, -1), set[ArrayStorage]()
        for storage, at, step in _Uses(steps, ports).chain(copy.inputs[0].storage):
            is_free = last_read < at or (last_read == at and given in step.overwritable)
            # NumPy finds a bad index before it writes.
            if not is_free or (step.executable.program.faults and not step.starts_as_copy):
                break
            merged.add(storage)
        steps = _merged(steps, merged, given) if merged else steps
    return steps


def carried_in_place(
    steps: list[ProgramStep], inputs: Mapping[str, Port], outputs: Mapping[str, Port]
) -> tuple[list[ProgramStep], list[Carry]]:
    """Finds each output that is an input with some elements written, and lets a caller who keeps both skip the copy.

    The same writes then go to the input once all else is done, so it is whole after an error.
    """
    names = {port.storage: name for name, port in inputs.items() if port.strides is None}
    ports, carries, commits = {port.storage for port in (*inputs.values(), *outputs.values())}, [], []
    uses = _Uses(steps, ports)
    for output, port in outputs.items():
        chain = [] if port.storage in names else list(uses.chain(port.storage))
        if not chain or not all(step.starts_as_copy for _, _, step in chain):
            continue
        merged, first = {storage for storage, _, _ in chain}, chain[-1][2]
        given = next(
            (old for old in first.overwritable if old in names and old.has_size_of(port.storage)), None
        )
        writers = [step for step in all_steps(steps) if any(at.storage in merged for at in step.outputs)]
        is_alone = all(
            step is first or all(at.storage is not given for at in step.inputs) for step in writers
        )
        is_plain = all(
            isinstance(step, Compute) and len(step.outputs) == 1 and step in steps for step in writers
        )
        if given is None or given in uses.first or not (is_alone and is_plain):
            continue
        carries.append(carry := Carry(output, names.pop(given), Var(f"carries {output}")))
        commits.append(_if_carried(carry, first, _merged(writers, merged, given), []))
        place = steps.index(first)
        (start,) = _merged([first], merged, port.storage)
        steps = [
            *steps[:place],
            _if_carried(carry, first, _resumed(start), [start]),
            *_merged(steps[place + 1 :], merged, port.storage),
        ]
        uses = _Uses(steps, ports)
    # A write may take its values from another carried array or a changed input, which is no longer as it was.
    kept = {inputs[carry.input].storage for carry in carries} | {
        outputs[carry.output].storage for carry in carries
    }
    kept |= {port.storage for port in inputs.values() if port.storage in uses.first}
    if any(
        at.storage in kept and at.storage is not step.outputs[0].storage
        for step in all_steps(commits)
        for at in step.inputs
    ):
        return [plain for step in steps for plain in _without(step, carries)], []
    return [*steps, *commits], carries


def _without(step: ProgramStep, carries: Sequence[Carry]) -> Sequence[ProgramStep]:
    is_theirs = isinstance(step, Branch) and step.condition in {carry.flag > 0 for carry in carries}
    return step.otherwise if is_theirs else [step]  # type: ignore[attr-defined]


def _if_carried(
    carry: Carry, step: ProgramStep, then: Sequence[ProgramStep], otherwise: Sequence[ProgramStep]
) -> Branch:
    return Branch(step.name, (), (), step.partition, carry.flag > 0, then, otherwise)


def unless_carried(carry: Carry, step: ProgramStep) -> Branch:
    return _if_carried(carry, step, [], [step])
