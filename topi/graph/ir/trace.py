"""Records calls of operators as nodes, and infers the type of each result."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from operator import is_
from typing import Any, Self

import attrs
import numpy as np
import numpy.typing as npt

from schedules.ir import dtypes
from schedules.ir.speculation import on_behalf_of
from schedules.ir.symbols import as_expression
from schedules.te.tensor import Size, dense_strides, plain
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.core.pytree import tree_map
from topi.core.tracer import Interceptor, intercepted_by, interceptors
from topi.dispatch import layouts
from topi.dispatch.implementations import pack
from topi.errors import CaptureError
from topi.graph.ir.memory import Memory
from topi.graph.ir.nodes import Node, Order, Value, variables_of
from topi.state.proxy import Proxy, exposed
from topi.state.tracking import StateTracker


class Recorder(Interceptor):
    aliases: Memory

    def __init__(self, inputs: Sequence[Value], watch: StateTracker | None = None) -> None:
        """With `watch`, the arrays that it has found outside become further inputs."""
        self.nodes: list[Node] = []
        self.standing_for: tuple[str, ...] = ()
        """The names that calls are to be recorded under; else each is named after its operator."""
        self.inputs, self._known = tuple(inputs), set(inputs)
        self._taken, self._counts = {value.name for value in inputs}, Counter[str]()
        self._constants: dict[int, tuple[object, Value]] = {}
        self._watch, self._outside = watch, dict[Proxy, Value]()
        self._outer: Recorder | None = None
        self.aliases = Memory(functools.partial(_resumed, weakref.ref(self)))
        self.aliases.frozen.update(inputs)
        if watch is not None:
            watch.recorder = self

    def nested(self, inputs: Sequence[Value]) -> "Recorder":
        """For the body of a node. It may change its inputs, and a value from here that it reads becomes another."""
        inner = Recorder(inputs)
        inner._outer, inner._taken, inner._counts, inner.target = self, self._taken, self._counts, self.target
        inner.standing_for = self.standing_for
        inner.aliases.frozen.clear()
        return inner

    @property
    def outermost(self) -> Interceptor:
        return self if self._outer is None else self._outer.outermost

    @contextlib.contextmanager
    def active(self) -> Iterator[Self]:
        with intercepted_by((*interceptors.get(), self)):
            yield self

    def intercept(self, operator: Operator, arguments: Arguments) -> Any:
        values = [self.value_of(array) for array in arguments.arrays]
        if arguments.has_symbols:
            arguments = Arguments(*tree_map(as_expression, arguments.rebuilt(values)))
        elif arguments.has_containers or not all(map(is_, values, arguments.arrays)):
            arguments = Arguments(*arguments.rebuilt(values))
        name = self.unused(self.standing_for[-1] if self.standing_for else operator.__name__)
        node = Node(self.standing_for or (name,), operator, arguments, ())

        def infer() -> tuple[list[Value], type | None, bool | None]:
            with on_behalf_of(node.name):
                return _infer(node)

        with self.target or contextlib.nullcontext():
            types, container, are_views = node.memoized(_infer, infer)
        names = [name] if len(types) == 1 else [self.unused(f"{name}.{at}") for at in range(len(types))]
        pairs = zip(names, types, strict=True)
        outputs = tuple([Value(name, typed._shape, typed.dtype, typed.strides) for name, typed in pairs])
        self.keep(attrs.evolve(node, outputs=outputs))
        if are_views is not False:
            self.aliases.note_views(outputs, values)
        if are_views is True and len(values) == 1:
            self.aliases.note_call(outputs, operator, arguments)
        return pack(container, outputs)

    def write_at(self, tracer: Any, value: Any, *selection: Any) -> None:
        self.aliases.write_at(tracer, value, *selection)

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        self._known.update(node.outputs)
        self._taken.update(value.name for value in node.outputs)

    def unused(self, name: str) -> str:
        found = name
        while found in self._taken:
            self._counts[name] += 1
            found = f"{name}_{self._counts[name]}"
        self._taken.add(found)
        return found

    def value_of(self, array: Any) -> Value:
        """A real array becomes a constant: a copy, so that the graph does not change with it."""
        if self._outer is not None and not (isinstance(array, Value) and array in self._known):
            return self._from_outer(array)
        if type(array) is Proxy:
            return self._value_of_proxy(array)
        if isinstance(array, Value):
            if array.constant is None and array not in self._known:
                raise CaptureError(f"{array!r} belongs to another graph. Pass it to this one as an argument.")
            return self.aliases.latest(array)  # type: ignore[no-any-return]
        if (view := view_of(array)) is None:
            raise CaptureError(
                f"A graph is made of arrays, and cannot hold {array!r}. Pass it as an argument."
            )
        data = transfers.to_numpy(view)
        # The function may have written to it since its last use.
        if id(array) not in self._constants or not _has_bits(self._constants[id(array)][1], data):
            strides = None if view.is_contiguous else view.strides
            made = constant(self.unused("constant"), np.array(data, order="K"), strides)
            self._constants[id(array)] = array, made
            if self._watch is not None:
                self._watch.note_constant(array)
            self.aliases.frozen[made] += 1
        return self._constants[id(array)][1]

    def _from_outer(self, array: Any) -> Value:
        assert self._outer is not None
        value = self._outer.value_of(array)
        if value.constant is None and value not in self._known:
            self.inputs = (*self.inputs, value)
            self._known.add(value)
        self.aliases.frozen.update([value, array] if isinstance(array, Value) else [value])
        return value

    def _value_of_proxy(self, proxy: Proxy) -> Value:
        if self._watch is None or not self._watch.can_be_input(proxy):
            return self.value_of(exposed(proxy))
        if proxy not in self._outside:
            label, view = self._watch.take_as_input(proxy)
            value = input_value(self.unused(label), view.shape, view.dtype, order_of(view))
            self._outside[proxy], self.inputs = value, (*self.inputs, value)
            self._known.add(value)
            self.aliases.frozen[value] += 1
        return self._outside[proxy]


def _resumed(reference: weakref.ref[Recorder]) -> contextlib.AbstractContextManager[object]:
    """Calls inside go to `recorder`, even while one of its bodies is being recorded."""
    stack, recorder = interceptors.get(), reference()
    assert recorder is not None
    return intercepted_by(stack[: stack.index(recorder) + 1] if recorder in stack else (recorder,))


def current_recorder() -> Recorder:
    return next(found for found in reversed(interceptors.get()) if isinstance(found, Recorder))


def constant(name: str, data: npt.NDArray[Any], strides: Sequence[Size] | None = None) -> Value:
    """Nothing may change `data` later."""
    return Value(name, data.shape, data.dtype, strides, data)


def _has_bits(value: Value, data: npt.NDArray[Any]) -> bool:
    bits, held = f"u{data.itemsize}", np.asarray(value.constant)
    return held.dtype == data.dtype and np.array_equal(held.view(bits), data.view(bits))


def _infer(node: Node) -> tuple[list[Value], type | None, bool | None]:
    """The types of its outputs, the container that they come in, and whether they are views; None if sizes decide."""
    inputs, _, _, results = node.definition
    windows = node.operator.gives_views and layouts.as_views(results.tensors, inputs)
    if windows:
        strides: list[Any] = [tuple(map(plain, window.strides)) for window in windows]
    else:
        strides = [tensor.op.strides for tensor in layouts.in_order_of(results.tensors, inputs)]
    types = []
    for tensor, steps in zip(results.tensors, strides, strict=True):
        is_row_major = layouts.is_row_major(tensor.shape, steps)
        types.append(Value("", tensor.shape, dtypes.to_numpy(tensor.dtype), None if is_row_major else steps))
    may_be_views = node.operator.gives_views and layouts.only_picks(results.tensors, inputs)
    is_open = may_be_views and variables_of(size for value in (*node.inputs, *types) for size in value._shape)
    return types, results.container, True if windows else None if is_open else False


def order_of(view: View) -> Order | None:
    """None if it is row-major, or has gaps, and so is best copied to that."""
    if view.is_contiguous or not view.is_dense:
        return None
    return tuple(sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis]))


def input_value(name: str, shape: Sequence[Size], dtype: npt.DTypeLike, order: Order | None = None) -> Value:
    return Value(name, shape, dtype, None if order is None else dense_strides(shape, order))
