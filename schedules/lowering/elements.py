"""Turns a stage's reads of tensors into loads from buffers: checked, inlined, masked and flattened."""

from collections.abc import Mapping, Sequence

import attrs

from schedules.ir.expr import TRUE, ZERO, Call, Const, Expr, Read, Var, rebuilt, rewrite, walk
from schedules.ir.loops import Block, Buffer, If, Load, Store
from schedules.ir.operations import conjunction
from schedules.ir.promotion import convert
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import any_of, from_data, is_confined, paths_to
from schedules.lowering.faults import describe_fault
from schedules.schedule.expansion import Definition, written_out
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
    faults: list[str] = attrs.field(factory=list)
    inlined: dict[Tensor, Definition] = attrs.field(factory=dict)
    """Each with its suspect reads marked, and with those of other inlined tensors still in it."""

    def fault(self, stage: str, read: Read) -> Const:
        """The code that reports a bad index in `read`."""
        self.faults.append(describe_fault(stage, read, self.parameters))
        return Const(len(self.faults), "int32")

    def mark(self, stage: str, roots: Sequence[Expr], checked_reads: set[Expr]) -> list[Expr]:
        """`roots`, with the reads among `checked_reads` marked to be checked."""
        done: dict[Expr, Expr] = {}
        for node in walk(*roots, skip=lambda node: not node.reads) if checked_reads else ():
            value = done[node] = rebuilt(node, done)
            if node in checked_reads and isinstance(node, Read) and isinstance(value, Read):
                done[node] = Call("checked", node.dtype, (value, inside(value), self.fault(stage, node)))
        return [done.get(root, root) for root in roots]

    def expand(self, stage: str, roots: Sequence[Expr], checked_reads: set[Expr]) -> list[Expr]:
        """As `mark`, and then replaces the reads of inlined tensors."""
        return written_out(self.mark(stage, roots, checked_reads), self.inlined.get)

    def load(self, roots: Sequence[Expr], simplify: Simplifier) -> tuple[Block, list[Expr]]:
        """The statements that report bad indices in expanded `roots`, and the values in terms of loads.

        A read that a condition protects is masked by its own bounds rather than by that condition. Where
        its value matters the two agree, and its bounds are the same wherever the read is shared.
        """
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
                buffer = self.buffers[value.tensor]
                value = Load(buffer, buffer.flat_index(value.operands), TRUE if is_certain else inside(value))
            done[node] = value

        def finish(value: Expr) -> Expr:
            return simplify(rewrite(value, lambda node: node, done))

        checks = tuple(If(finish(failed), self.report(code)) for failed, code in failures)
        return checks, [finish(root) for root in roots]

    def report(self, code: Expr) -> Block:
        return (Store(self.status, ZERO, code),)
