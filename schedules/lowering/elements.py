"""Turns a stage's reads of tensors into loads from buffers: checked, inlined, masked and flattened."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from schedules.ir.expr import TRUE, ZERO, Axis, Call, Const, Expr, Read, Var, rebuilt, substituter, walk
from schedules.ir.loops import Block, Buffer, If, Load, Store
from schedules.ir.operations import conjunction
from schedules.ir.promotion import convert
from schedules.lowering.bounds import any_of, from_data, is_confined, paths_to
from schedules.lowering.faults import describe_fault
from schedules.lowering.folding import Ring
from schedules.schedule.expansion import Definition, written_out
from schedules.schedule.stage import Stage
from schedules.te.tensor import Tensor


def inside(read: Read) -> Expr:
    """The condition that `read` is within its tensor."""
    pairs = zip(read.operands, read.tensor.shape, strict=True)
    return conjunction((index >= 0) & (index < convert(size)) for index, size in pairs)


@attrs.define
class ReadLowering:
    """What the stages of one program share while their expressions are lowered."""

    buffers: Mapping[Tensor, Buffer]
    parameters: Sequence[Buffer | Var]
    status: Buffer
    rings: Mapping[Tensor, Ring]
    groups: Mapping[Tensor, Axis]
    """The tensors whose buffers have a first axis more, with a copy for each of a scan's groups of rows."""
    faults: list[str] = attrs.field(factory=list)
    checked_reads: dict[Stage, set[Expr]] = attrs.field(factory=dict)
    """The reads that the kernel must check."""
    inlined: dict[Tensor, Definition] = attrs.field(factory=dict)
    """Each with its checked reads marked, and with the reads of other inlined tensors still in it."""

    def element(self, tensor: Tensor, indices: Sequence[Expr], mask: Expr = TRUE) -> Load:
        """Where an element of a stored tensor lies."""
        if (ring := self.rings.get(tensor)) is not None:
            indices = [index % ring.length if at == ring.axis else index for at, index in enumerate(indices)]
        if tensor in self.groups:
            indices = [self.groups[tensor], *indices]
        return Load(buffer := self.buffers[tensor], buffer.flat_index(indices), mask)

    def fault(self, stage: str, read: Read) -> Const:
        """The code that reports a bad index in `read`."""
        self.faults.append(describe_fault(stage, read, self.parameters))
        return Const(len(self.faults), "int32")

    def mark(self, stage: Stage, roots: Sequence[Expr]) -> list[Expr]:
        """`roots`, with a ``checked`` around each of the stage's `checked_reads`."""
        done: dict[Expr, Expr] = {}
        name, suspects = stage.op.name, self.checked_reads[stage]
        for node in walk(*roots, skip=lambda node: not node.reads) if suspects else ():
            value = done[node] = rebuilt(node, done)
            if node in suspects and isinstance(node, Read) and isinstance(value, Read):
                done[node] = Call("checked", node.dtype, (value, inside(value), self.fault(name, node)))
        return [done.get(root, root) for root in roots]

    def load(self, roots: Sequence[Expr], finish: Callable[[Expr], Expr]) -> tuple[Block, list[Expr]]:
        """The statements that report bad indices in marked `roots`, and the values in terms of loads, after `finish`.

        A read that a condition protects is masked by its own bounds rather than by that condition. Where
        its value matters the two agree, and its bounds are the same wherever the read is shared.
        """
        roots = written_out(roots, self.inlined)
        paths = paths_to(roots)
        done: dict[Expr, Expr] = {}
        failures: list[tuple[Expr, Expr]] = []
        for node in walk(*roots, skip=lambda node: not node.reads):
            value = rebuilt(node, done)
            if isinstance(node, Call) and node.op == "checked":
                failures.append((any_of(paths[node]) & ~node.operands[1], node.operands[2]))
                value = value.operands[0]
            elif isinstance(value, Read) and value.tensor in self.buffers:  # The others wait for a region.
                is_certain = not any(paths[node]) and all(
                    not from_data(index) or is_confined(index, convert(size))
                    for index, size in zip(node.operands, value.tensor.shape, strict=True)
                )
                value = self.element(value.tensor, value.operands, TRUE if is_certain else inside(value))
            done[node] = value
        loaded = substituter(done)
        checks = tuple(If(finish(loaded(failed)), self.report(code)) for failed, code in failures)
        return checks, [finish(loaded(root)) for root in roots]

    def report(self, code: Expr) -> Block:
        return (Store(self.status, ZERO, code),)
