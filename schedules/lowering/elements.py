"""Turns a stage's reads of tensors into loads from buffers: checked, inlined, masked and flattened."""

from collections.abc import Mapping, Sequence

import attrs

from schedules.ir.expr import TRUE, ZERO, Call, Const, Expr, Read, rebuilt, rewrite, substitute, walk
from schedules.ir.operations import conjunction
from schedules.ir.promotion import convert
from schedules.ir.simplifier import Simplifier
from schedules.lowering.bounds import any_of, from_data, is_confined, paths_to
from schedules.lowering.loops import Block, Buffer, If, Load, Store
from schedules.te.tensor import COMPLAINT, Tensor


def inside(read: Read) -> Expr:
    """The condition that `read` is within its tensor."""
    pairs = zip(read.operands, read.tensor.shape, strict=True)
    return conjunction((index >= 0) & (index < convert(size)) for index, size in pairs)


@attrs.define
class Elements:
    """What the stages of one program share while their expressions are lowered."""

    buffers: Mapping[Tensor, Buffer]
    status: Buffer
    faults: list[str] = attrs.field(factory=list)
    inlined: dict[Tensor, tuple[Sequence[Expr], Expr]] = attrs.field(factory=dict)
    """The indices and the value of each tensor that is not stored."""

    def fault(self, stage: str, read: Read) -> Const:
        """The code that reports a bad index in `read`."""
        tag = read.tensor.op.tag
        self.faults.append(
            tag.removeprefix(COMPLAINT)
            if tag.startswith(COMPLAINT)
            else f"In {stage!r}, an index that comes from data is outside {read.tensor.name!r} "
            f"of shape {tuple(map(convert, read.tensor.shape))}: `{read}`."
        )
        return Const(len(self.faults), "int32")

    def expand(self, stage: str, roots: Sequence[Expr], suspects: set[Expr]) -> list[Expr]:
        """Marks the reads among `suspects` to be checked, then replaces those of inlined tensors."""
        done: dict[Expr, Expr] = {}
        for node in walk(*roots, skip=lambda node: not node.reads):
            value = done[node] = rebuilt(node, done)
            if isinstance(node, Read) and isinstance(value, Read):
                if node.tensor in self.inlined:
                    indices, body = self.inlined[node.tensor]
                    done[node] = substitute(body, dict(zip(indices, value.operands, strict=True)))
                if node in suspects:
                    done[node] = Call(
                        "checked", node.dtype, (done[node], inside(value), self.fault(stage, node))
                    )
        return [done.get(root, root) for root in roots]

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
