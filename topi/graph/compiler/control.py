"""Turns the nodes that hold graphs or produce sizes into steps, and puts each guard where it can first be checked."""

import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from genericfunc import Target
from schedules.ir import speculation
from schedules.ir.expr import ONE, TRUE, ZERO, Expr, Var
from schedules.ir.operations import conjunction
from schedules.ir.promotion import convert
from topi.graph.compiler.assemble import Assembler
from topi.graph.ir import control
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Control, Node, Value
from topi.graph.runtime import program as steps
from topi.graph.runtime.program import Operand, ProgramStep, all_steps


@attrs.frozen
class ControlAssembler:
    assembler: Assembler
    add_graph: Callable[[Graph], object]
    """Adds the steps of a graph whose inputs the assembler has, as is done for the whole module."""

    def add(self, node: Node, inputs: Sequence[Operand], target: Target) -> Sequence[Operand]:
        """Adds the steps of a node, and returns its outputs."""
        match node.control:
            case control.Branch() as branch:
                return self._branch(node, branch, inputs, target)
            case control.Loop() as loop:
                return self._loop(node, loop, inputs, target)
            case control.Measure(sizes=sizes, key=key):
                self._measure(node, node.inputs[0], inputs[0], sizes, target, key)
            case control.Count(sizes=[size]):
                self._append(steps.Count, node, size)
        return ()

    def _append(
        self, kind: Callable[..., ProgramStep], node: Node, *fields: object, outputs: Sequence[Operand] = ()
    ) -> None:
        self.assembler.steps.append(kind(node.name, (), outputs, self.assembler.partition, *fields))

    def _measure(
        self, node: Node, value: Value, operand: Operand, sizes: Sequence[Var], target: Target, key: str = ""
    ) -> None:
        assembler = self.assembler
        source = assembler.brought(assembler.dense(value, operand, target), None)
        assembler.steps.append(steps.Measure(node.name, [source], (), assembler.partition, sizes, key))

    def _body(
        self, owner: Control, graph: Graph, given: Sequence[Value], operands: Sequence[Operand]
    ) -> list[Operand]:
        """Adds a body's steps to the open block. `given` are the values that its last inputs stand for."""
        assembler, scope = (
            self.assembler,
            speculation.nested(graph.variables, graph.guards) if owner.has_own_sizes else None,
        )
        assembler.bind(dict(zip(graph.inputs, operands, strict=True)))
        # Constants go inside, where they can be folded and packed.
        pairs = zip(graph.inputs[::-1], given[::-1], strict=False)
        constants = {own: value for own, value in pairs if value.constant is not None}
        nodes = tuple(node.reading(constants) for node in graph.nodes)
        with speculation.within(scope):
            self.add_graph(attrs.evolve(graph, nodes=nodes))
        assembler.steps[:] = with_guards(assembler.steps, scope.own_guards if scope else {})
        return [assembler.operand(value, Target.current(allow_none=False)) for value in graph.outputs]

    def _branch(
        self, node: Node, branch: control.Branch, inputs: Sequence[Operand], target: Target
    ) -> list[Operand]:
        assembler, blocks, start = self.assembler, [], 1
        self._measure(node, node.inputs[0], inputs[0], [test := Var("condition")], target)
        results = [assembler.fresh(value, target) for value in node.outputs]
        for graph in branch.bodies:
            part, start = slice(start, start + len(graph.inputs)), start + len(graph.inputs)
            with assembler.block() as block:
                made = self._body(branch, graph, node.inputs[part], inputs[part])
                self._hand_over(node, branch, graph.outputs, made, node.outputs, results, target)
            blocks.append(block)
        self._append(steps.Branch, node, test > 0, *blocks)
        return results

    def _hand_over(
        self,
        node: Node,
        owner: Control,
        values: Sequence[Value],
        sources: Sequence[Operand],
        types: Sequence[Value],
        places: Sequence[Operand],
        target: Target,
    ) -> None:
        """Makes all of `sources` the contents of `places` at once, and sets the sizes in which `types` are written."""
        assembler, overwritten = self.assembler, {place.storage for place in places}
        moves = []
        for value, source, typed, place in zip(values, sources, types, places, strict=True):
            if source.storage is not place.storage or source.offset is not ZERO or source.strides is not None:
                source = assembler.brought(source, place.storage.home)
                is_apart = (
                    source.storage not in overwritten and source.offset is ZERO and source.strides is None
                )
                moves.append((typed, source if is_apart else assembler.copied(value, source, target), place))
        sizes = {
            size: convert(new)
            for typed, value in zip(types, values, strict=True)
            for size, new in zip(typed.shape, value.shape, strict=True)
            if isinstance(size, Var) and size in set(owner.sizes)
        }
        if sizes:
            self._append(steps.Assign, node, sizes)
        for typed, source, place in moves:
            assembler.moved(typed.name, source.storage, place.storage, target)

    def _loop(
        self, node: Node, loop: control.Loop, inputs: Sequence[Operand], target: Target
    ) -> list[Operand]:
        assembler, (graph,), counter, test = self.assembler, loop.bodies, loop.counter, Var("goes_on")
        start, carried = loop.has_test + loop.carried, loop.carried
        end, is_growing = start + loop.scanned, isinstance(loop.trips, Var) and loop.trips in set(loop.sizes)
        results = [assembler.fresh(value, target) for value in node.outputs]
        state, stacks, first = results[:carried], results[carried:], slice(loop.has_test, start)
        self._hand_over(node, loop, node.inputs[first], inputs[first], node.outputs[:carried], state, target)
        if loop.has_test:
            self._measure(node, node.inputs[0], inputs[0], [test], target)
        self._append(steps.Assign, node, dict.fromkeys([counter, *[loop.trips] * is_growing], ZERO))
        for stack in stacks:
            self._append(steps.Reserve, node, outputs=[stack])
        rows = [_row(x, at, counter) for x, at in zip(node.inputs[start:end], inputs[start:end], strict=True)]
        with assembler.block() as body:
            made = self._body(loop, graph, node.inputs[end:], [*state, *rows, *inputs[end:]])
            if loop.has_test:
                self._measure(node, graph.outputs[0], made[0], [test], target)
            if is_growing:
                self._append(steps.Assign, node, {loop.trips: counter + ONE})
            for value, row, whole, stack in zip(
                graph.outputs[start:], made[start:], node.outputs[carried:], stacks, strict=True
            ):
                if is_growing:
                    self._append(steps.Reserve, node, outputs=[stack])
                assembler.copied(
                    value, assembler.brought(row, stack.storage.home), target, _row(whole, stack, counter)
                )
            self._hand_over(
                node, loop, graph.outputs[first], made[first], node.outputs[:carried], state, target
            )
            self._append(steps.Assign, node, {counter: counter + ONE})
        limit = TRUE if loop.limit is None else counter < convert(loop.limit)
        self._append(steps.While, node, conjunction([limit, test > 0 if loop.has_test else TRUE]), body)
        assembler.transient.update(operand.storage for operand in state)
        return results


def _row(value: Value, operand: Operand, counter: Var) -> Operand:
    storage, offset, strides = operand
    step = convert(math.prod(value.shape[1:]) if strides is None else strides[0])
    return Operand(storage, offset + counter * step, strides[1:] or None if strides else None)


def with_guards(listed: Sequence[ProgramStep], guards: Mapping[Expr, str]) -> list[ProgramStep]:
    """Checks each guard after the last of these steps that sets one of its variables; else before them all."""
    setters = {
        size: at
        for at, step in enumerate(listed, 1)
        for inner in all_steps([step])
        for size in inner.variables
    }
    checks: list[list[ProgramStep]] = [[] for _ in range(len(listed) + 1)]
    for guard, name in guards.items():
        at = max((setters.get(size, 0) for size in guard.variables), default=0)
        checks[at].append(steps.Require(name, (), (), 0, guard))
    return [
        *checks[0],
        *(each for step, after in zip(listed, checks[1:], strict=True) for each in (step, *after)),
    ]
