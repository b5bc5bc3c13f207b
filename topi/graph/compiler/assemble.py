"""Turns a graph's partitions into a program: a step for each node that is no view, and the copies between them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError, Target
from schedules import schedule_injective, te
from schedules.ir.expr import ZERO, Expr
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.te.declaration import copy_of
from schedules.te.tensor import dense_strides
from targets.codegen.processes import Batch
from targets.cpu import hardware
from targets.errors import NoCompilerError, UnsupportedError
from targets.runtime.executable import Executable, executable_of
from targets.runtime.host import has_room
from topi.dispatch import layouts
from topi.dispatch.choices import Choice, choice_of
from topi.dispatch.implementations import defined
from topi.dispatch.kernels import CompiledKernel
from topi.dispatch.kinds import is_on_host
from topi.graph.compiler.kernels import FusedGroup, prepared_arrays
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value, key_of, variables_of
from topi.graph.runtime.delegates import SubgraphDelegate
from topi.graph.runtime.program import Compute, Delegated, Operand, Port, Step, Storage
from topi.graph.runtime.transfers import copy_steps, twin
from topi.graph.transforms.binding import Binding, binding_of
from topi.graph.transforms.compounds import is_claimed

Progress = Callable[[int, int], object]

_THREAD_BYTES = 32 << 20


class Slot(NamedTuple):
    """Where a value lies."""

    storage: Storage
    strides: Sequence[Any] | None = None
    offset: Expr = ZERO


class CompilePool:
    """Builds each distinct kernel once. The compiler's own work goes on in other threads."""

    def __init__(self) -> None:
        self._pool: concurrent.futures.Executor | None = None
        self._compilers = Batch()
        self._kernels: dict[Hashable, tuple[FusedGroup, CompiledKernel | Exception]] = {}
        self.binaries: dict[Executable, Callable[[], bytes]] = {}
        """For each, what waits for its binary."""
        self._futures: list[concurrent.futures.Future[Any]] = []

    def __enter__(self) -> CompilePool:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self._compilers.stop()
        if self._pool:
            # Once the stopped threads are back, their temporary files are gone. An idle one that lingered
            # would make the next trace take it for one of the program's.
            is_idle = all(future.done() for future in self._futures)
            self._pool.shutdown(wait=bool(failure) or is_idle, cancel_futures=True)

    def kernel(self, group: FusedGroup) -> CompiledKernel:
        places = {value: place for place, value in enumerate(group.inputs)}
        key: list[Hashable] = [
            (key_of(steps), value.constant is None) for value, steps in group.inputs.items()
        ]
        for node, binding in group.calls:
            key += (
                binding,
                *[places[operand] for operand in node.inputs],
                *map(group.orders.get, node.outputs),
            )
            places.update((value, len(places)) for value in node.outputs)
        if (found := self._kernels.get(tuple(key))) is None:
            try:
                found = group, group.kernel()
                self.start(found[1].executable)
            except (UnsupportedError, NoCompilerError) as error:
                found = group, error
            self._kernels[tuple(key)] = found
        if isinstance(found[1], Exception):
            raise UnsupportedError(str(found[1]))
        return found[1]

    def start(self, executable: Executable) -> None:
        self.binaries[executable] = executable.binary
        if not has_room(_THREAD_BYTES):  # Python waits for ever for a thread that has no memory to begin.
            return
        with contextlib.suppress(
            RuntimeError
        ):  # The system allows no more threads, or the main one has ended.
            self._pool = self._pool or concurrent.futures.ThreadPoolExecutor(
                hardware.usable_cores(), initializer=self._compilers.join
            )
            self._futures.append(future := self._pool.submit(executable.binary))
            self.binaries[executable] = future.result


class Assembler:
    def __init__(self, graph: Graph, target: Target, pool: CompilePool) -> None:
        self._pool, self._target, self._partition = pool, target, 0
        self.steps: list[Step] = []
        self.choices: list[Choice] = []
        self.failures: dict[tuple[str, Target], str] = {}
        self.names: dict[Step, tuple[str, ...]] = {}
        self._whole = {value: Slot(_storage(value, _home(target)), value.strides) for value in graph.inputs}
        """The inputs of the graph, and the outputs of its partitions."""
        self._twins: dict[tuple[Storage, Target | None], Storage] = {}
        self._constants: dict[Hashable, tuple[object, list[Storage]]] = {}
        self._windows: dict[Hashable, tuple[object, list[layouts.StridedView] | None]] = {}
        self.inputs = {
            value.name: Port(
                slot.storage, slot.storage.shape, tuple(map(convert, slot.strides or ())) or None
            )
            for value, slot in self._whole.items()
        }

    def add(self, number: int, given: Graph, passed: Graph, tick: Callable[[], object]) -> None:
        """A partition for the current target, before and after its passes."""
        target, self._partition = Target.current(allow_none=False), number
        slots = {
            value: self._brought(self._whole[value], _home(target))
            for value in passed.inputs
            if passed.readers[value] or value in passed.output_set
        }
        for node in passed.nodes:
            self._add_node(node, passed, slots, target)
            tick()
        for value, result in zip(given.outputs, passed.outputs, strict=True):
            slot = self._slot(result, slots, target)
            self._whole[value] = slot if _is_whole(slot, result) else self._copied(result, slot, target)

    def add_delegated(self, number: int, given: Graph, passed: Graph, delegate: SubgraphDelegate) -> None:
        self._partition = number
        compiled = delegate.compile(passed)
        if not isinstance(compiled, bytes):
            raise ArgumentError(
                f"{type(delegate).__name__}.compile must give bytes, not {type(compiled).__name__}."
            )
        inputs = [self._brought(self._whole[value], None) for value in passed.inputs]
        inputs = [
            slot if slot.strides is None else self._copied(value, slot, Target("cpu"))
            for value, slot in zip(passed.inputs, inputs, strict=True)
        ]
        outputs = [Slot(_storage(value, None)) for value in given.outputs]
        self._whole.update(zip(given.outputs, outputs, strict=True))
        self.steps.append(
            Delegated(
                name=" + ".join(dict.fromkeys(name for node in given.nodes for name in node.names)),
                inputs=_operands(inputs),
                outputs=_operands(outputs),
                partition=number,
                target=delegate.target,
                compiled=compiled,
                shapes=tuple(tuple(map(convert, value.shape)) for value in (*passed.inputs, *given.outputs)),
            )
        )

    def outputs(self, graph: Graph) -> dict[str, Port]:
        """Each has memory of its own, on the module's device."""
        ports, taken = {}, {port.storage for port in self.inputs.values()}
        for name, value in zip(graph.output_names, graph.outputs, strict=True):
            slot = self._brought(self._slot(value, self._whole, self._target), _home(self._target))
            if slot.storage in taken or slot.storage.data is not None or slot.strides is not None:
                slot = self._copied(value, slot, self._target)
            taken.add(slot.storage)
            ports[name] = Port(slot.storage, tuple(map(convert, value.shape)))
        return ports

    def _brought(self, slot: Slot, home: Target | None) -> Slot:
        storage = slot.storage
        if storage.home == home:
            return slot
        if storage.data is not None:
            return slot._replace(storage=self._constant(storage.name, storage.data, home))
        if home is not None and storage.home is not None:
            return self._brought(self._brought(slot, None), home)
        if (storage, home) not in self._twins:
            self._twins[storage, home] = twin(storage, home)
            self.steps += copy_steps(storage, self._twins[storage, home], self._partition)
        return slot._replace(storage=self._twins[storage, home])

    def _slot(self, value: Value, slots: Mapping[Value, Slot], target: Target) -> Slot:
        return (
            slots[value]
            if value.constant is None
            else Slot(self._constant(value.name, value.constant, _home(target)))
        )

    def _constant(self, name: str, data: npt.NDArray[Any], home: Target | None) -> Storage:
        if (id(data), home) not in self._constants:
            self._constants[id(data), home] = data, [_constant(name, data, home)]
        return self._constants[id(data), home][1][0]

    def _add_node(self, node: Node, graph: Graph, slots: dict[Value, Slot], target: Target) -> None:
        members = node.members if node.members and not is_claimed(node) else (node,)
        calls = [(member, binding_of(member)) for member in members]
        self.choices += [_choice(member, binding, target) for member, binding in calls]
        if len(calls) == 1 and calls[0][1].is_view and self._add_view(node, slots, target):
            return
        inside = {value for member in members for value in member.outputs}
        inputs = list(
            dict.fromkeys(value for member in members for value in member.inputs if value not in inside)
        )
        strides = {value: slots[value].strides if value.constant is None else None for value in inputs}
        orders = {value: graph.orders[value] for value in inside if value in graph.orders}
        for value in node.outputs:
            order = orders.get(value)
            slots[value] = Slot(_storage(value, _home(target)), order and dense_strides(value.shape, order))
        group = FusedGroup(calls, strides, orders, target)
        try:
            kernel = self._pool.kernel(group)
        except UnsupportedError as error:
            self._blame(calls, target, str(error))
            return
        read = [self._slot(inputs[place], slots, target) for place in kernel.used]
        is_symbolic = node.call.has_symbols or any(
            variables_of(value.shape) for value in (*inputs, *node.outputs)
        )
        step = Compute(
            name=node.name,
            inputs=_operands([*read, *map(Slot, self._prepared(kernel, inputs, target))]),
            outputs=_operands([slots[value] for value in node.outputs]),
            partition=self._partition,
            operator=node.operator.name,
            executable=kernel.executable,
            home=_home(target),
            in_place=kernel.in_place,
            for_sizes=functools.partial(group.plan, kernel.executable)
            if kernel.executable.has_externs and is_symbolic
            else None,
        )
        self.steps.append(step)
        self.names[step] = node.names

    def _add_view(self, node: Node, slots: dict[Value, Slot], target: Target) -> bool:
        sources = [self._slot(value, slots, target) for value in node.inputs]
        key = node.signature, *[key_of(source.strides) for source in sources]
        if key not in self._windows:
            pairs = zip(node.inputs, sources, strict=True)
            tensors = [
                te.placeholder(value.shape, value.dtype, strides=slot.strides) for value, slot in pairs
            ]
            results = defined(node.operator, *node.call.rebuilt(tensors))
            self._windows[key] = (node, sources), layouts.as_views(results.tensors, tensors)
        for value, window in zip(node.outputs, windows := self._windows[key][1] or (), strict=False):
            storage, _, offset = sources[window.source]
            strides = None if layouts.is_row_major(value.shape, window.strides) else window.strides
            slots[value] = Slot(storage, strides, offset + window.offset)
        return bool(windows)

    def _prepared(self, kernel: CompiledKernel, inputs: Sequence[Value], target: Target) -> list[Storage]:
        if not kernel.prepared:
            return []
        key = kernel, *[id(value.constant) for value in inputs]
        if key not in self._constants:
            pairs = zip(kernel.prepared, prepared_arrays(kernel, inputs), strict=True)
            self._constants[key] = (
                inputs,
                [_constant(tensor.name, data, _home(target)) for tensor, data in pairs],
            )
        return self._constants[key][1]

    def _blame(self, calls: Sequence[tuple[Node, Binding]], target: Target, reason: str) -> None:
        """Notes the calls that fail alone too; if none does, all."""
        guilty = []
        for node, binding in calls if len(calls) > 1 else ():
            try:
                self._pool.kernel(FusedGroup([(node, binding)], dict.fromkeys(node.inputs), {}, target))
            except UnsupportedError:
                guilty.append(node)
        for node in guilty or [node for node, _ in calls]:
            self.failures.update(((name, target), reason) for name in node.names)

    def _copied(self, value: Value, slot: Slot, target: Target) -> Slot:
        source = te.placeholder(value.shape, value.dtype, "source", strides=slot.strides)
        copy = copy_of(source, "copy")
        try:
            with target:
                executable = executable_of(schedule_injective(copy), [source, copy], target, "copy")
        except NoCompilerError:
            return self._copied(value, slot, Target("reference"))
        self._pool.start(executable)
        made = Slot(_storage(value, _home(target)))
        self.steps.append(
            Compute(
                name=f"a copy of {value.name}",
                inputs=_operands([slot]),
                outputs=_operands([made]),
                partition=self._partition,
                operator="copy",
                executable=executable,
                home=_home(target),
            )
        )
        return made


def _home(target: Target) -> Target | None:
    return None if is_on_host(target) else target


def _storage(value: Value, home: Target | None) -> Storage:
    return Storage(value.name, home, tuple(map(convert, value.shape)), value.dtype)


def _constant(name: str, data: npt.NDArray[Any], home: Target | None) -> Storage:
    data = np.require(data, requirements=["C", "A"])
    return Storage(name, home, tuple(map(convert, data.shape)), data.dtype, data)


def _operands(slots: Sequence[Slot]) -> tuple[Operand, ...]:
    return tuple(Operand(slot.storage, slot.offset) for slot in slots)


def _is_whole(slot: Slot, value: Value) -> bool:
    return (
        slot.strides is None
        and slot.offset is ZERO
        and Polynomial.of(slot.storage.size) == Polynomial.of(convert(value.size))
    )


def _choice(node: Node, binding: Binding, target: Target) -> Choice:
    is_tuned = binding.record is not None
    return choice_of(
        node.operator, target, binding.chosen, binding.scheduler, is_tuned, binding.inner, node.name
    )
