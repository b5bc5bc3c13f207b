"""Turns a graph's partitions into a program: a step for each node that is no view, and the copies between them."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent import futures
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError, Target
from schedules import schedule_injective, te
from schedules.ir.expr import ZERO
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.te.declaration import copy_of
from schedules.te.tensor import dense_strides, redeclared
from targets.codegen.processes import Batch
from targets.cpu import hardware
from targets.errors import NoCompilerError, UnsupportedError
from targets.reference.evaluator import evaluate
from targets.runtime.executable import Executable, executable_of
from targets.runtime.host import has_room
from topi.dispatch import layouts
from topi.dispatch.choices import Choice, choice_of
from topi.dispatch.implementations import defined
from topi.dispatch.kernels import CompiledKernel
from topi.graph.compiler.kernels import FusedGroup
from topi.graph.compiler.placement import Placement
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value, key_of, variables_of
from topi.graph.runtime.delegates import SubgraphDelegate
from topi.graph.runtime.program import ArrayStorage, Compute, Delegated, Operand, Port, ProgramStep, home_of
from topi.graph.runtime.transfers import copy_steps, twin
from topi.graph.transforms import module_knobs
from topi.graph.transforms.binding import binding_of
from topi.graph.transforms.compounds import calls_of

_THREAD_BYTES = 32 << 20


class CompilePool(contextlib.AbstractContextManager["CompilePool"]):
    """Builds each distinct kernel once. The compiler's own work goes on in other threads."""

    def __init__(self) -> None:
        self._compilers = Batch()
        self._threads: futures.Executor | None = None
        self._kernels: dict[Hashable, tuple[CompiledKernel | str, FusedGroup]] = {}
        self._binaries: dict[Executable, futures.Future[bytes]] = {}

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self._compilers.stop()
        # Once the stopped threads are back, their temporary files are gone. An idle one that lingered
        # would make the next trace take it for one of the program's.
        is_idle = all(future.done() for future in self._binaries.values())
        if self._threads is not None:
            self._threads.shutdown(wait=bool(failure) or is_idle, cancel_futures=True)

    def kernel(self, group: FusedGroup) -> CompiledKernel | str:
        """The kernel, or why the target cannot have it."""
        if (key := group.key) not in self._kernels:
            try:
                self.start((kernel := group.kernel()).executable)
                self._kernels[key] = kernel, group
            except (UnsupportedError, NoCompilerError) as error:
                self._kernels[key] = str(error), group
        return self._kernels[key][0]

    def start(self, executable: Executable) -> None:
        if has_room(_THREAD_BYTES):  # Python waits for ever for a thread that has no memory to begin.
            with contextlib.suppress(RuntimeError):  # No more threads are allowed, or the main one has ended.
                cores, join = hardware.usable_cores(), self._compilers.join
                self._threads = self._threads or futures.ThreadPoolExecutor(cores, initializer=join)
                self._binaries[executable] = self._threads.submit(executable.binary)

    def binary(self, executable: Executable) -> bytes:
        return self._binaries[executable].result() if executable in self._binaries else executable.binary()


class Assembler:
    def __init__(self, graph: Graph, target: Target, pool: CompilePool) -> None:
        self._pool, self._graph, self._target = pool, graph, target
        self.partition = 0
        """The number that new steps get."""
        self.steps: list[ProgramStep] = []
        self.choices: list[Choice] = []
        self.failures: dict[tuple[str, Target], str] = {}
        self._names: dict[ProgramStep, tuple[str, ...]] = {}
        self._whole = {
            value: Operand(_storage(value, home_of(target)), ZERO, value.strides) for value in graph.inputs
        }
        """The inputs of the graph, and the outputs of its partitions."""
        self._twins: dict[tuple[ArrayStorage, Target | None], ArrayStorage] = {}
        self._constants: dict[Hashable, tuple[list[ArrayStorage], object]] = {}
        self.inputs = {
            value.name: Port(storage, storage.shape, tuple(map(convert, strides or ())) or None)
            for value, (storage, _, strides) in self._whole.items()
        }

    def add(self, given: Graph, passed: Graph, tick: Callable[[], object]) -> None:
        """Adds a partition for the current target, which is `given` before its passes and `passed` after them."""
        target = Target.current(allow_none=False)
        used = (value for value in passed.inputs if passed.readers[value] or value in passed.output_set)
        operands = {value: self._brought(self._whole[value], home_of(target)) for value in used}
        placement = Placement(passed, functools.partial(_fresh, passed, target))
        for node in passed.nodes:
            if node in placement.parts:
                self._join(node, placement, operands, target)
            else:
                self._add_node(node, passed, operands, placement.written(node), target)
            tick()
        for value, result in zip(given.outputs, passed.outputs, strict=True):
            found = self._operand(result, operands, target)
            self._whole[value] = found if _is_whole(found, result) else self._copied(result, found, target)

    def add_delegated(self, given: Graph, passed: Graph, delegate: SubgraphDelegate) -> None:
        if not isinstance(compiled := delegate.compile(passed), bytes):
            kind = type(compiled).__name__
            raise ArgumentError(f"{type(delegate).__name__}.compile must give bytes, not {kind}.")
        inputs = []
        for value in passed.inputs:
            found = self._brought(self._whole[value], None)
            inputs.append(found if found.strides is None else self._copied(value, found, Target("cpu")))
        outputs = [Operand(_storage(value, None)) for value in given.outputs]
        self._whole.update(zip(given.outputs, outputs, strict=True))
        name = " + ".join(dict.fromkeys(name for node in given.nodes for name in node.names))
        shapes = [tuple(map(convert, value.shape)) for value in (*passed.inputs, *given.outputs)]
        self.steps.append(Delegated(name, inputs, outputs, self.partition, delegate.target, compiled, shapes))

    def finish(self) -> dict[str, Port]:
        """Waits for the binaries. Returns the outputs, each with memory of its own on the module's device."""
        ports, taken, target = {}, {port.storage for port in self.inputs.values()}, self._target
        for name, value in zip(self._graph.output_names, self._graph.outputs, strict=True):
            found = self._brought(self._operand(value, self._whole, target), home_of(target))
            if found.storage in taken or found.storage.data is not None or found.strides is not None:
                found = self._copied(value, found, target)
            taken.add(found.storage)
            ports[name] = Port(found.storage, tuple(map(convert, value.shape)))
        for step in (step for step in self.steps if isinstance(step, Compute)):
            try:
                self._pool.binary(step.executable)
            except UnsupportedError as error:
                if step not in self._names:
                    raise
                self.failures |= {(name, step.executable.target): str(error) for name in self._names[step]}
        return ports

    def _brought(self, operand: Operand, home: Target | None) -> Operand:
        storage = operand.storage
        if storage.home == home:
            return operand
        if storage.data is not None:
            return operand._replace(storage=self._constant(storage.name, storage.data, home))
        if home is not None and storage.home is not None:
            return self._brought(self._brought(operand, None), home)
        if (storage, home) not in self._twins:
            self._twins[storage, home] = twin(storage, home)
            self.steps += copy_steps(storage, self._twins[storage, home], self.partition)
        return operand._replace(storage=self._twins[storage, home])

    def _operand(self, value: Value, operands: Mapping[Value, Operand], target: Target) -> Operand:
        if value.constant is None:
            return operands[value]
        return Operand(self._constant(value.name, value.constant, home_of(target)))

    def _constant(self, name: str, data: npt.NDArray[Any], home: Target | None) -> ArrayStorage:
        if (id(data), home) not in self._constants:
            self._constants[id(data), home] = [_constant(name, data, home)], data
        return self._constants[id(data), home][0][0]

    def _join(self, node: Node, placement: Placement, operands: dict[Value, Operand], target: Target) -> None:
        """A concatenation, which copies just the parts that were not computed in their places."""
        binding, (whole,) = binding_of(node), node.outputs
        self.choices.append(
            choice_of(node.operator, target, binding.chosen, binding.scheduler, False, (), node.name)
        )
        for part, place in placement.missing(node):
            self._copied(part, self._operand(part, operands, target), target, place)
        operands[whole] = _plainly(whole, placement.places[whole])

    def _add_node(
        self, node: Node, graph: Graph, operands: dict[Value, Operand], place: Operand | None, target: Target
    ) -> None:
        calls = [(member, binding_of(member)) for member in calls_of(node)]
        for member, binding in calls:
            chosen = binding.chosen, binding.scheduler, binding.record is not None, binding.inner
            self.choices.append(choice_of(member.operator, target, *chosen, member.name))
        if len(calls) == 1 and calls[0][1].is_view and self._add_view(node, operands, target):
            return
        inside = {value for member, _ in calls for value in member.outputs}
        arguments = dict.fromkeys(value for member, _ in calls for value in member.inputs)
        inputs = [value for value in arguments if value not in inside]
        strides = {value: operands[value].strides if value.constant is None else None for value in inputs}
        orders = {value: graph.orders[value] for value in inside if value in graph.orders}
        for value in node.outputs:
            operands[value] = _plainly(value, place or _fresh(graph, target, value))
        group = FusedGroup(calls, strides, orders, target, written=place and place.strides)
        knobs = module_knobs.current.get()
        group = group if knobs is None else attrs.evolve(group, tuned=knobs.wanted.get(group.scope, {}))
        if isinstance(kernel := self._pool.kernel(group), str):
            return self._blame(group, kernel)
        if knobs is not None:
            knobs.of_kernels[group.scope], knobs.scopes[kernel.executable] = kernel.knobs, group.scope
        if kernel.hooks:
            own = self.choices[-len(calls) :]
            self.choices[-len(calls) :] = [attrs.evolve(choice, hooks=kernel.hooks) for choice in own]
        read = [self._operand(inputs[place], operands, target) for place in kernel.used]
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
            Compute(*common, node.operator.name, kernel.executable, kernel.in_place, plan, refused)
        )
        self._names[self.steps[-1]] = node.names

    def _add_view(self, node: Node, operands: dict[Value, Operand], target: Target) -> bool:
        sources = [self._operand(value, operands, target) for value in node.inputs]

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
            made = zip(kernel.prepared, evaluate(kernel.prepared, given, {}), strict=True)
            storages = [_constant(tensor.name, data, home_of(target)) for tensor, data in made]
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

    def _copied(
        self, value: Value, operand: Operand, target: Target, place: Operand | None = None
    ) -> Operand:
        source = te.placeholder(value.shape, value.dtype, "source", strides=operand.strides)
        made = place or Operand(_storage(value, home_of(target)))
        (copy,) = redeclared(copy_of(source, "copy").op, strides=made.strides)
        try:
            with target:
                executable = executable_of(schedule_injective(copy), [source, copy], target, "copy")
        except NoCompilerError:
            return self._copied(value, operand, Target("reference"), place)
        self._pool.start(executable)
        name = f"a copy of {value.name}"
        self.steps.append(Compute(name, [operand], [made], self.partition, "copy", executable))
        return made


def _storage(value: Value, home: Target | None) -> ArrayStorage:
    return ArrayStorage(value.name, home, tuple(map(convert, value.shape)), value.dtype)


def _fresh(graph: Graph, target: Target, value: Value) -> Operand:
    order = graph.orders.get(value, range(value.ndim))
    return Operand(_storage(value, home_of(target)), ZERO, dense_strides(value.shape, order))


def _plainly(value: Value, operand: Operand) -> Operand:
    """With no strides if they are row-major."""
    return operand._replace(strides=None) if layouts.is_row_major(value.shape, operand.strides) else operand


def _constant(name: str, data: npt.NDArray[Any], home: Target | None) -> ArrayStorage:
    data = np.require(data, requirements=["C", "A"])
    return ArrayStorage(name, home, tuple(map(convert, data.shape)), data.dtype, data)


def _is_whole(operand: Operand, value: Value) -> bool:
    sizes = [Polynomial.of(convert(math.prod(array.shape))) for array in (operand.storage, value)]
    return operand.strides is None and operand.offset is ZERO and sizes[0] == sizes[1]
