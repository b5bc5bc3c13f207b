"""When each storage needs memory, for an executor that allocates as it goes because it cannot plan ahead."""

from collections.abc import Sequence

from topi.graph.runtime.program import ArrayStorage, Branch, Compute, ExecutionProgram, ProgramStep, While

Live = frozenset[ArrayStorage]


class Lifetimes:
    """Of all storages but the constants and those that the caller gives. Giving memory back twice is harmless."""

    def __init__(self, program: ExecutionProgram) -> None:
        ports = program.ports
        late = Live(ports[at].storage for at in program.late_outputs)
        given = {port.storage for port in ports} - late
        self.owned = Live(storage for storage in program.storages if storage.data is None) - given
        self.fresh: dict[ProgramStep, list[ArrayStorage]] = {}
        """The outputs of which nothing is needed from before the step. They get new memory."""
        self.taken: dict[ProgramStep, ArrayStorage] = {}
        """The input whose memory the step's one output gets instead."""
        self.dead: dict[ProgramStep, Live] = {}
        """What can be given back after the step."""
        seen: set[ArrayStorage] = set()
        for step in program.all_steps:
            written = dict.fromkeys(
                operand.storage for operand in step.outputs if operand.storage in self.owned
            )
            is_replaced = isinstance(step, Compute) and step.is_copy
            self.fresh[step] = [storage for storage in written if is_replaced or storage not in seen]
            seen.update(written)
        self._through(program.steps, late)

    def _needed(self, steps: Sequence[ProgramStep], live: Live) -> Live:
        """What is live before these steps, if `live` is after them."""
        for step in reversed(steps):
            live = self._before(step, live)
        return live

    def _before(self, step: ProgramStep, after: Live) -> Live:
        match step:
            case Branch(then=then, otherwise=otherwise):
                return self._needed(then, after) | self._needed(otherwise, after)
            case While(body=body):
                return after | self._needed(body, Live())
        used = after.union(operand.storage for operand in step.operands if operand.storage in self.owned)
        return used.difference(self.fresh[step])

    def _through(self, steps: Sequence[ProgramStep], after: Live) -> None:
        for step in reversed(steps):
            before = self._before(step, after)
            for block in step.blocks:
                self._through(block, before if isinstance(step, While) else after)
            self.dead[step] = before.union(self.fresh[step]) - after
            if isinstance(step, Compute) and self.fresh[step]:
                (new, *_), dying = self.fresh[step], self.dead[step]
                for old in step.overwritable:
                    if old in dying and (step.is_copy or old.has_size_of(new)):
                        self.taken[step], self.dead[step] = old, dying - {old}
            after = before
