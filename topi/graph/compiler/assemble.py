"""Turns a graph's partitions into a program: a step for each node that is no view, and the copies between them."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy.typing as npt

from genericfunc import ArgumentError, Target
from schedules import schedule_injective, te
from schedules.ir.expr import ZERO, Expr, Var
from schedules.ir.promotion import convert
from schedules.te.declaration import copy_of
from schedules.te.tensor import Size, dense_strides, plain, redeclared
from targets.errors import NoCompilerError, UnsupportedError
from targets.runtime.executable import Executable, executable_of
from topi.dispatch import layouts
from topi.dispatch.choices import Choice, choice_of
from topi.dispatch.implementations import defined
from topi.dispatch.kernels import CompiledKernel
from topi.graph.compiler.assignments import Assignments
from topi.graph.compiler.donation import unless_carried
from topi.graph.compiler.kernels import FusedGroup
from topi.graph.compiler.operands import constant_storage, fresh_operand, is_whole, plainly, storage_for
from topi.graph.compiler.packing import Packer
from topi.graph.compiler.placement import Placement, direct_writes
from topi.graph.compiler.pool import CompilePool
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value, key_of, variables_of
from topi.graph.runtime.delegates import SubgraphDelegate
from topi.graph.runtime.program import (
    COPY,
    ArrayStorage,
    Carry,
    Compute,
    Delegated,
    Operand,
    Port,
    ProgramStep,
    all_steps,
    home_of,
)
from topi.graph.runtime.transfers import copy_steps, twin
from topi.graph.transforms import module_knobs
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.compounds import calls_of
from topi.graph.transforms.concats import growing_concats
from topi.ops.assignment import assign
from topi.ops.stages import replaced

AddControl = Callable[[Node, Sequence[Operand], Target], Sequence[Operand]]


class Assembler:
    def __init__(self, graph: Graph, target: Target, pool: CompilePool) -> None:
        self._pool, self._graph, self._target = pool, graph, target
        self.partition = 0
        """The number that new steps get."""
        self.steps: list[ProgramStep] = []
        self.choices: list[Choice] = []
        self.carries: list[Carry] = []
        self.transient: set[ArrayStorage] = set()
        """The states of loops. Their memory changes from trip to trip, so it cannot be the caller's."""
        self._depth, self._packer = 0, Packer()
        self._growing: dict[ArrayStorage, Carry] = {}
        self._capacities: dict[Expr, Var] = {}
        self._copiers: dict[Hashable, tuple[Executable, object]] = {}
        self.failures: dict[tuple[str, Target], str] = {}
        self._names: dict[ProgramStep, tuple[str, ...]] = {}
        self._whole = {
            value: Operand(storage_for(value, home_of(target)), ZERO, value.strides) for value in graph.inputs
        }
        """The inputs of the graph, and the outputs of its partitions."""
        self._twins: dict[tuple[ArrayStorage, Target | None], ArrayStorage] = {}
        self._constants: dict[Hashable, tuple[list[ArrayStorage], object]] = {}
        self.inputs = {
            value.name: Port(storage, storage.shape, tuple(map(convert, strides or ())) or None)
            for value, (storage, _, strides) in self._whole.items()
        }

    def add(self, given: Graph, passed: Graph, tick: Callable[[], object], add_control: AddControl) -> None:
        """Adds a partition for the current target, which is `given` before its passes and `passed` after them."""
        target = Target.current(allow_none=False)
        used = (value for value in passed.inputs if passed.readers[value] or value in passed.output_set)
        operands = {value: self.brought(self._whole[value], home_of(target)) for value in used}
        growing = growing_concats(passed) if target == self._target and given.name == self._graph.name else {}
        roomy = {node.outputs[0]: axis for node, axis in growing.items()}

        def fresh(value: Value) -> Operand:
            return (
                self._with_room(value, roomy[value], target)
                if value in roomy
                else fresh_operand(passed, target, value)
            )

        placement, writes = Placement(passed, fresh, growing), direct_writes(passed)
        assignments = Assignments(self, self._pool, passed, operands, target)
        for node in passed.nodes:
            if node.control:
                inputs = [self.operand(value, target, operands) for value in node.inputs]
                operands.update(zip(node.outputs, add_control(node, inputs, target), strict=False))
            elif node in placement.parts:
                self._join(node, placement, operands, target, growing.get(node))
            elif node in writes and placement.written(node) is None:
                assignments.add_into(node, writes[node])
            elif node.operator is not assign or not assignments.add(node):
                self.add_node(node, passed, operands, placement.written(node), target)
            tick()
        for value, result in zip(given.outputs, passed.outputs, strict=True):
            found = self.operand(result, target, operands)
            is_kept = result in roomy or is_whole(found, result) or self._depth
            self._whole[value] = found if is_kept else self.copied(result, found, target)

    def add_delegated(self, given: Graph, passed: Graph, delegate: SubgraphDelegate) -> None:
        if not isinstance(compiled := delegate.compile(passed), bytes):
            kind = type(compiled).__name__
            raise ArgumentError(f"{type(delegate).__name__}.compile must give bytes, not {kind}.")
        inputs = []
        for value in passed.inputs:
            found = self.brought(self._whole[value], None)
            is_plain = found.strides is None and is_whole(found, value)
            inputs.append(found if is_plain else self.copied(value, found, Target("cpu")))
        outputs = [Operand(storage_for(value, None)) for value in given.outputs]
        self._whole.update(zip(given.outputs, outputs, strict=True))
        name = " + ".join(dict.fromkeys(name for node in given.nodes for name in node.names))
        shapes = [tuple(map(convert, value.shape)) for value in (*passed.inputs, *given.outputs)]
        self.steps.append(Delegated(name, inputs, outputs, self.partition, delegate.target, compiled, shapes))

    @contextlib.contextmanager
    def block(self) -> Iterator[list[ProgramStep]]:
        """Steps go to the list that this gives, for a branch or a loop to hold. What they make is unknown outside."""
        outer = self.steps, self._whole, self._twins, self.partition
        self.steps, self._whole, self._twins = [], dict(self._whole), dict(self._twins)
        self._depth += 1
        yield self.steps
        self._depth -= 1
        self.steps, self._whole, self._twins, self.partition = outer

    def bind(self, inputs: Mapping[Value, Operand]) -> None:
        """Says where the inputs of a body lie."""
        self._whole.update(inputs)

    def operand(self, value: Value, target: Target, among: Mapping[Value, Operand] | None = None) -> Operand:
        """Where a constant lies, or a value `among` those of a partition; by default, an input or an output."""
        if value.constant is None:
            return (self._whole if among is None else among)[value]
        return Operand(self._constant(value.name, value.constant, home_of(target)))

    def fresh(self, value: Value, target: Target) -> Operand:
        return Operand(storage_for(value, home_of(target)))

    def finish(self) -> dict[str, Port]:
        """Returns the outputs, each with memory of its own on the module's device unless it is a changed input."""
        graph, target, ports = self._graph, self._target, dict[str, Port]()
        taken = {port.storage for port in self.inputs.values()} | self.transient
        count, changed = len(graph.outputs) - len(graph.updates), [graph.inputs[at] for at in graph.updates]
        for name, value in zip(graph.output_names[:count], graph.outputs, strict=False):
            found = self.brought(self.operand(value, target), home_of(target))
            if any(value is given for given in changed):
                ports[name] = self.inputs[value.name]
                continue
            if found.storage in self._growing and found.storage not in taken:
                self.carries.append(attrs.evolve(self._growing[found.storage], output=name))
            elif found.storage in taken or found.storage.data is not None or found.strides is not None:
                found = self.copied(value, found, target)
            taken.add(found.storage)
            ports[name] = Port(found.storage, tuple(map(convert, value.shape)))
        for given, value in zip(changed, graph.outputs[count:], strict=True):
            found, place = self.brought(self.operand(value, target), home_of(target)), self._whole[given]
            if is_whole(found, value) and key_of(found.strides) == key_of(place.strides):
                self.moved(given.name, found.storage, place.storage, target)
            else:
                self.copied(value, found, target, place)
        return ports

    def wait(self) -> None:
        """For the prepared constants and the binaries."""
        self._packer.finish()
        for step in (step for step in all_steps(self.steps) if isinstance(step, Compute)):
            try:
                self._pool.binary(step.executable)
            except UnsupportedError as error:
                if step not in self._names:
                    raise
                self.failures |= {(name, step.executable.target): str(error) for name in self._names[step]}

    def brought(self, operand: Operand, home: Target | None) -> Operand:
        storage = operand.storage
        if storage.home == home:
            return operand
        if storage.data is not None:
            return operand._replace(storage=self._constant(storage.name, storage.data, home))
        if home is not None and storage.home is not None:
            return self.brought(self.brought(operand, None), home)
        if (storage, home) not in self._twins:
            self._twins[storage, home] = twin(storage, home)
            self.steps += copy_steps(storage, self._twins[storage, home], self.partition)
        return operand._replace(storage=self._twins[storage, home])

    def _constant(self, name: str, data: npt.NDArray[Any], home: Target | None) -> ArrayStorage:
        if (id(data), home) not in self._constants:
            self._constants[id(data), home] = [constant_storage(name, data, home)], data
        return self._constants[id(data), home][0][0]

    def _with_room(self, value: Value, axis: int, target: Target) -> Operand:
        """Memory in which an axis is as long as the caller says, so that the array can grow along it."""
        capacity = self._capacities.setdefault(convert(value.shape[axis]), Var("capacity"))
        roomy = Value(value.name, replaced(value.shape, axis, capacity), value.dtype)
        return Operand(
            storage_for(roomy, home_of(target)), ZERO, dense_strides(roomy.shape, range(value.ndim))
        )

    def _join(
        self,
        node: Node,
        placement: Placement,
        operands: dict[Value, Operand],
        target: Target,
        growing: int | None,
    ) -> None:
        """A concatenation, which copies just the parts that were not computed in their places."""
        binding, (whole,) = binding_of(node), node.outputs
        self.choices.append(
            choice_of(node.operator, target, binding.chosen, binding.scheduler, False, (), node.name)
        )
        for part, place in placement.missing(node):
            self.copied(part, self.operand(part, target, operands), target, place)
            if growing is not None and part is node.inputs[0]:
                capacity = self._capacities[convert(whole.shape[growing])]
                carry = self._growing[place.storage] = Carry(
                    "", part.name, Var(f"carries {part.name}"), growing, capacity
                )
                self.steps[-1] = unless_carried(carry, self.steps[-1])
        operands[whole] = plainly(whole, placement.places[whole])

    def group(
        self,
        node: Node,
        graph: Graph,
        operands: Mapping[Value, Operand],
        place: Operand | None,
        target: Target,
    ) -> tuple[FusedGroup, list[Value]]:
        """What a node's kernel is made from, and the inputs of that."""
        calls = [(member, binding_of(member)) for member in calls_of(node)]
        inside = {value for member, _ in calls for value in member.outputs}
        arguments = dict.fromkeys(value for member, _ in calls for value in member.inputs)
        inputs = [value for value in arguments if value not in inside]
        strides = {value: operands[value].strides if value.constant is None else None for value in inputs}
        orders = {value: graph.orders[value] for value in inside if value in graph.orders}
        group = FusedGroup(calls, strides, orders, target, written=place and place.strides)
        knobs = module_knobs.current.get()
        return group if knobs is None else attrs.evolve(
            group, tuned=knobs.wanted.get(group.scope, {})
        ), inputs

    def add_node(
        self,
        node: Node,
        graph: Graph,
        operands: dict[Value, Operand],
        place: Operand | None,
        target: Target,
        *,
        may_overwrite: bool = True,
    ) -> None:
        group, inputs = self.group(node, graph, operands, place, target)
        calls, knobs = group.calls, module_knobs.current.get()
        for member, binding in calls:
            chosen = binding.chosen, binding.scheduler, binding.record is not None, binding.inner
            self.choices.append(choice_of(member.operator, target, *chosen, member.name))
        if len(calls) == 1 and calls[0][1].is_view and self._add_view(node, operands, target):
            return
        inside = {value for member, _ in calls for value in member.outputs}
        for value in node.outputs:
            operands[value] = plainly(value, place or fresh_operand(graph, target, value))
        if isinstance(kernel := self._pool.kernel(group), str):
            return self._blame(group, kernel)
        if knobs is not None:
            knobs.of_kernels[group.scope], knobs.scopes[kernel.executable] = kernel.knobs, group.scope
        if kernel.hooks:
            own = self.choices[-len(calls) :]
            self.choices[-len(calls) :] = [attrs.evolve(choice, hooks=kernel.hooks) for choice in own]
        read = [self.operand(inputs[place], target, operands) for place in kernel.used]
        read += map(Operand, self._prepared(kernel, inputs, target))
        sizes = (size for value in (*inputs, *node.outputs) for size in value.shape)
        is_symbolic = node.call.has_symbols or variables_of(sizes)
        plan = (
            functools.partial(group.plan, kernel.executable)
            if kernel.executable.has_externs and is_symbolic
            else None
        )
        refused = (*kernel.refused, *(why for value, why in graph.refused.items() if value in inside))
        common = node.name, read, [operands[value] for value in node.outputs], self.partition
        self.steps.append(
            Compute(
                *common,
                node.operator.name,
                kernel.executable,
                kernel.in_place if may_overwrite else frozenset(),
                plan,
                refused,
            )
        )
        self._names[self.steps[-1]] = node.names

    def _add_view(self, node: Node, operands: dict[Value, Operand], target: Target) -> bool:
        sources = [self.operand(value, target, operands) for value in node.inputs]

        def trace() -> list[layouts.StridedView]:
            pairs = zip(node.inputs, sources, strict=True)
            tensors = [te.placeholder(value.shape, value.dtype, strides=at.strides) for value, at in pairs]
            return (
                layouts.as_views(defined(node.operator, *node.call.rebuilt(tensors)).tensors, tensors) or []
            )

        windows = node.memoized((layouts.StridedView, *[key_of(source.strides) for source in sources]), trace)
        for value, window in zip(node.outputs, windows, strict=False):
            storage, offset, _ = sources[window.source]
            strides = None if layouts.is_row_major(value.shape, window.strides) else window.strides
            operands[value] = Operand(storage, offset + window.offset, strides)
        return bool(windows)

    def _prepared(
        self, kernel: CompiledKernel, inputs: Sequence[Value], target: Target
    ) -> list[ArrayStorage]:
        """The kernel's `prepared` tensors, computed from the constants among these inputs."""
        if (key := (kernel, *[id(value.constant) for value in inputs])) not in self._constants:
            pairs = zip(kernel.inputs, inputs, strict=True)
            given = {tensor: value.constant for tensor, value in pairs if value.constant is not None}
            made = zip(kernel.prepared, self._packer.promised(kernel.prepared, given), strict=True)
            storages = [constant_storage(tensor.name, data, home_of(target)) for tensor, data in made]
            self._constants[key] = storages, inputs
        return self._constants[key][0]

    def _blame(self, group: FusedGroup, reason: str) -> None:
        """Notes the calls that fail alone too; if none does, all."""
        guilty = []
        for node, binding in group.calls if len(group.calls) > 1 else ():
            alone = FusedGroup([(node, binding)], dict.fromkeys(node.inputs), {}, group.target)
            guilty += [node] if isinstance(self._pool.kernel(alone), str) else []
        for node in guilty or [node for node, _ in group.calls]:
            self.failures |= {(name, group.target): reason for name in node.names}

    def dense(self, value: Value, operand: Operand, target: Target) -> Operand:
        return operand if operand.strides is None else self.copied(value, operand, target)

    def copied(self, value: Value, operand: Operand, target: Target, place: Operand | None = None) -> Operand:
        made = place or Operand(storage_for(value, home_of(target)))
        executable = self._copier(value, operand.strides, made.strides, target)
        self.steps.append(
            Compute(f"a copy of {value.name}", [operand], [made], self.partition, COPY, executable)
        )
        return made

    def moved(self, name: str, source: ArrayStorage, destination: ArrayStorage, target: Target) -> None:
        """Fills one storage from another. If that is not needed again, it gives up its memory and nothing is copied."""
        flat = Value(name, [plain(convert(math.prod(destination.shape)))], destination.dtype)
        common = f"a copy of {name}", [Operand(source)], [Operand(destination)], self.partition
        self.steps.append(Compute(*common, COPY, self._copier(flat, None, None, target), frozenset([0])))

    def _copier(
        self, value: Value, old: Sequence[Size] | None, new: Sequence[Size] | None, target: Target
    ) -> Executable:
        if (key := (value.dtype, key_of(value.shape), key_of(old), key_of(new), target)) not in self._copiers:
            source = te.placeholder(value.shape, value.dtype, "source", strides=old)
            (copy,) = redeclared(copy_of(source, "copy").op, strides=new)
            try:
                with target:
                    executable = executable_of(schedule_injective(copy), [source, copy], target, "copy")
            except NoCompilerError:
                return self._copier(value, old, new, Target("reference"))
            self._pool.start(executable)
            self._copiers[key] = executable, copy
        return self._copiers[key][0]
