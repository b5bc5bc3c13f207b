"""The steps of an assignment: a copy of the array, which mostly costs nothing, and a write of the elements."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from genericfunc import Target
from schedules.ir.expr import ZERO
from schedules.ir.promotion import convert
from topi.graph.compiler.operands import is_whole, spelled_out
from topi.graph.compiler.placement import box_of, is_same_place
from topi.graph.compiler.pool import CompilePool
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value
from topi.graph.runtime.program import Operand

if TYPE_CHECKING:
    from topi.graph.compiler.assemble import Assembler


@attrs.frozen
class Assignments:
    """Those of one partition."""

    assembler: Assembler
    pool: CompilePool
    graph: Graph
    operands: dict[Value, Operand]
    target: Target
    _boxes: dict[Node, Operand] = attrs.field(init=False, factory=dict)
    """For each assignment that has begun, where its value goes."""

    def add(self, node: Node) -> bool:
        """False, with nothing added, unless the elements lie at fixed steps."""
        if (box := self._begin(node)) is None:
            return False
        found = self._operand(value := node.inputs[1])
        if found.storage is not box.storage:
            self.assembler.copied(value, found, self.target, box)
        return True

    def add_into(self, node: Node, assignment: Node) -> None:
        """Computes a value straight into the array that it is assigned to, if it reads no other elements of that."""
        operands, old = self.operands, self._operand(assignment.inputs[0])
        read = [each for each in node.inputs if each in operands and operands[each].storage is old.storage]
        if self._may_overwrite(node, assignment, read) and (new := self._begin(assignment)):
            moved = operands | {value: operands[value]._replace(storage=new.storage) for value in read}
            self.assembler.add_node(node, self.graph, moved, new, self.target, may_overwrite=False)
            operands[node.outputs[0]] = new
        else:
            self.assembler.add_node(node, self.graph, operands, None, self.target)

    def _may_overwrite(self, node: Node, assignment: Node, read: list[Value]) -> bool:
        """`read` has the node's inputs that lie in the assignment's array."""
        old = self._operand(assignment.inputs[0])
        if not is_whole(old, assignment.outputs[0]) or (box := box_of(assignment, old.strides)) is None:
            return False
        place = Operand(old.storage, box.offset, box.strides)
        if not all(is_same_place(spelled_out(value, self.operands[value]), place) for value in read):
            return False
        group, inputs = self.assembler.group(node, self.graph, self.operands, place, self.target)
        if isinstance(kernel := self.pool.kernel(group), str) or kernel.executable.program.faults:
            return False
        return {inputs[kernel.used[at]] for at in kernel.in_place if at < len(kernel.used)}.issuperset(read)

    def _begin(self, node: Node) -> Operand | None:
        """Copies the array, and gives the place of the elements."""
        if node not in self._boxes:
            base, (whole,) = self._operand(node.inputs[0]), node.outputs
            is_reusable = is_whole(base, whole) and ZERO not in set(map(convert, base.strides or ()))
            if (box := box_of(node, base.strides if is_reusable else None)) is None:
                return None
            if is_reusable:
                made = base._replace(storage=attrs.evolve(base.storage, name=whole.name, data=None))
                self.assembler.moved(whole.name, base.storage, made.storage, self.target)
            else:
                made = self.assembler.copied(whole, base, self.target)
            self.operands[whole], self._boxes[node] = made, Operand(made.storage, box.offset, box.strides)
        return self._boxes[node]

    def _operand(self, value: Value) -> Operand:
        return self.assembler.operand(value, self.target, self.operands)
