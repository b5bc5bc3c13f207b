"""Tells whether two traces of a definition compute the same: on a block and on the whole, or on two machines."""

import hashlib
from collections.abc import Sequence

from schedules import te
from schedules.ir.expr import Call, Const, Read, walk
from schedules.te.tensor import operations_behind


def structural_hash(inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]) -> str:
    """Covers all of a definition but its names and its tensors' shapes. Every process gets the same digest."""
    stages = [part for op in operations_behind(output.op for output in outputs) for part in op.parts]
    tensors = {tensor: at for at, tensor in enumerate(inputs)}

    def numbered(*some: te.Tensor) -> list[int]:
        return [tensors.setdefault(tensor, len(tensors)) for tensor in some]

    words: list[object] = []
    for op in stages:
        words += type(op).__name__, numbered(*op.input_tensors, *op.outputs)
        if isinstance(op, te.ComputeOp):
            roots = [*op.axis, *op.reduce_axis, *op.expressions]
            if op.reduction is not None:  # Each trace may make a combiner of its own.
                combiner = op.reduction.combiner
                roots += *combiner.left, *combiner.right, *combiner.results
            places = {node: at for at, node in enumerate(walk(*roots))}
            for node in places:
                match node:
                    case Call(label) | Const(label):
                        words.append(label)
                    case Read(tensor):
                        words.append(numbered(tensor))
                words += str(node.dtype), [places[operand] for operand in node.operands]
            words += len(op.axis), [places[root] for root in roots]
    return hashlib.sha256(ascii((words, numbered(*outputs))).encode()).hexdigest()
