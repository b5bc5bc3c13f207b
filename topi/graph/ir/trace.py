"""Records the operators that a function calls, and infers the type of each result."""

from __future__ import annotations

import contextlib
import enum
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import is_
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError, Target, signatures
from genericfunc.origins import name_of, path_of
from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Expr
from schedules.te.tensor import dense_strides, plain
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from targets.runtime.device import View
from topi.core.aliasing import WriteError
from topi.core.arguments import Arguments
from topi.core.assuming import assumptions
from topi.core.calling import names_of
from topi.core.operator import Operator
from topi.core.shapes import same_shape
from topi.core.tracer import Interceptor, intercepted_by, interceptors
from topi.dispatch import layouts
from topi.dispatch.implementations import pack
from topi.errors import CaptureError
from topi.graph.ir.nodes import Graph, Node, Order, Value
from topi.state.proxy import Proxy, exposed
from topi.state.side_effects import holds_tracer
from topi.state.tracking import StateTracker

_Type = tuple[Sequence[Any], np.dtype[Any], Sequence[Any] | None]


class Recorder(Interceptor):
    def __init__(self, inputs: Sequence[Value], watch: StateTracker | None = None) -> None:
        """With `watch`, the arrays that it has found outside become further inputs."""
        self.nodes: list[Node] = []
        self.requirements: dict[Expr, str] = {}
        self.standing_for: tuple[str, ...] = ()
        """The names that calls are to be recorded under; else each is named after its operator."""
        self._inputs, self._known = tuple(inputs), set(inputs)
        self._taken, self._counts = {each.name for each in inputs}, Counter[str]()
        self._constants: dict[int, tuple[object, Value]] = {}
        self._types: dict[Hashable, tuple[Node, list[_Type], type | None, bool]] = {}
        self._watch, self._outside = watch, dict[Proxy, Value]()
        self.aliases.frozen.update(inputs)
        if watch is not None:
            watch.recorder = self

    @contextlib.contextmanager
    def active(self) -> Iterator[Recorder]:
        with intercepted_by((*interceptors.get(), self)):
            yield self

    def intercept(self, operator: Operator, arguments: Arguments) -> Any:
        values = [self.value_of(each) for each in arguments.arrays]
        if any(a is not b for a, b in zip(values, arguments.arrays, strict=True)):
            arguments = Arguments(*arguments.rebuilt(values))
        name = self.unused(self.standing_for[-1] if self.standing_for else operator.__name__)
        node = Node(self.standing_for or (name,), operator, arguments, ())
        if node.signature not in self._types:
            with self.assuming(node.name):
                self._types[node.signature] = (node, *_infer(node))
        _, types, container, are_views = self._types[node.signature]
        names = [name] if len(types) == 1 else [self.unused(f"{name}.{at}") for at in range(len(types))]
        outputs = tuple(Value(name, *each) for name, each in zip(names, types, strict=True))
        self.keep(attrs.evolve(node, outputs=outputs))
        if are_views:
            self.aliases.note_views(outputs, values)
        return pack(container, outputs)

    @contextlib.contextmanager
    def assuming(self, name: str) -> Iterator[None]:
        """What is assumed inside is needed by the call of this name."""
        with assumptions() as assumed:
            yield
        for condition in assumed:
            self.requirements.setdefault(condition, name)

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        self._known.update(node.outputs)
        self._taken.update(each.name for each in node.outputs)

    def unused(self, name: str) -> str:
        found = name
        while found in self._taken:
            self._counts[name] += 1
            found = f"{name}_{self._counts[name]}"
        self._taken.add(found)
        return found

    def value_of(self, array: Any) -> Value:
        """A real array becomes a constant: a copy, so that the graph does not change with it."""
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

    def _value_of_proxy(self, proxy: Proxy) -> Value:
        if self._watch is None or not self._watch.can_be_input(proxy):
            return self.value_of(exposed(proxy))
        if proxy not in self._outside:
            label, view = self._watch.take_as_input(proxy)
            value = input_value(self.unused(label), view.shape, view.dtype, order_of(view))
            self._outside[proxy], self._inputs = value, (*self._inputs, value)
            self._known.add(value)
            self.aliases.frozen[value] += 1
        return self._outside[proxy]

    def graph(self, name: str, outputs: Mapping[str, Any], *, is_single: bool) -> Graph:
        values = tuple(map(self.value_of, outputs.values()))
        return Graph(
            name, self._inputs, tuple(self.nodes), values, tuple(outputs), is_single, self.requirements
        )


def current_recorder() -> Recorder:
    return next(each for each in reversed(interceptors.get()) if isinstance(each, Recorder))


def constant(name: str, data: npt.NDArray[Any], strides: Sequence[Any] | None = None) -> Value:
    """Nothing may change `data` later."""
    return Value(name, data.shape, data.dtype, strides, data)


def _has_bits(value: Value, data: npt.NDArray[Any]) -> bool:
    bits, held = f"u{data.itemsize}", np.asarray(value.constant)
    return held.dtype == data.dtype and np.array_equal(held.view(bits), data.view(bits))


def _infer(node: Node) -> tuple[list[_Type], type | None, bool]:
    inputs, _, _, results = node.definition
    if node.operator.gives_views and (windows := layouts.as_views(results.tensors, inputs)):
        strides: list[Any] = [tuple(map(plain, each.strides)) for each in windows]
    else:
        strides = [each.op.strides for each in layouts.in_order_of(results.tensors, inputs)]
    types: list[_Type] = [
        (each.shape, dtypes.to_numpy(each.dtype), None if layouts.is_row_major(each.shape, steps) else steps)
        for each, steps in zip(results.tensors, strides, strict=True)
    ]
    return types, results.container, node.operator.gives_views and layouts.only_picks(results.tensors, inputs)


def rewrite(graph: Graph, rule: Callable[[Node], Any]) -> Graph:
    others: dict[Value, Value] = {}
    with Recorder(graph.inputs).active() as recorder:
        recorder.has_memory = False
        for node in graph.nodes:
            node, recorder.standing_for = node.reading(others), node.names
            result = rule(node)
            if result is None or isinstance(result, Node):
                recorder.keep(result or node)
                continue
            made = [
                recorder.value_of(each) for each in (result if isinstance(result, tuple | list) else [result])
            ]
            with recorder.assuming(node.name):
                is_alike = len(made) == len(node.outputs) and all(
                    new.dtype == old.dtype and same_shape(new.shape, old.shape)
                    for new, old in zip(made, node.outputs, strict=True)
                )
            if not is_alike:
                raise ArgumentError(
                    f"A pass replaced {list(node.outputs)} with {made}. The types must be the same."
                )
            others.update(zip(node.outputs, made, strict=True))
    return attrs.evolve(
        graph,
        nodes=tuple(recorder.nodes),
        outputs=tuple(others.get(each, each) for each in graph.outputs),
        requirements={**recorder.requirements, **graph.requirements},
    )


def order_of(view: View) -> Order | None:
    """None if it is row-major, or has gaps, and so is best copied to that."""
    if view.is_contiguous or not view.is_dense:
        return None
    return tuple(sorted(range(len(view.shape)), key=lambda axis: -view.strides[axis]))


def input_value(name: str, shape: Sequence[Any], dtype: Any, order: Order | None = None) -> Value:
    return Value(name, shape, dtype, None if order is None else dense_strides(shape, order))


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if not callable(function):
        raise ArgumentError(f"Expected a function of arrays, not {function!r}.")
    try:
        return signatures.of(function)
    except (TypeError, ValueError):
        return inspect.Signature()


def record(
    function: Callable[..., Any],
    arguments: Arguments,
    inputs: Sequence[Value],
    numbers: Sequence[Any],
    target: Target | None = None,
    watch: StateTracker | None = None,
) -> tuple[Graph, Arguments]:
    """The graph, and what the function returned."""
    args, kwargs = arguments.rebuilt(inputs, numbers)
    given = Arguments(args, kwargs)
    with Recorder(inputs, watch).active() as recorder:
        recorder.target = target
        returned = function(*args, **kwargs)
        results = Arguments([returned], {})
        if watch is not None:
            _check_effects(watch, given, results)
        if holds_tracer(results.objects):
            raise ArgumentError(
                f"{name_of(function)} must return arrays in tuples, lists and dicts, not in objects."
            )
        # With no proxy, which would keep its array alive.
        results = Arguments(*results.rebuilt(list(map(recorder.value_of, results.arrays))))
    if not results.arrays:
        raise ArgumentError(f"{name_of(function)} must return arrays, not {returned!r}.")
    returned = results.args[0]
    is_single = results.arrays[0] is returned
    names = ["output"] if is_single else [f"output{at}" for at in range(len(results.arrays))]
    if type(returned) is dict and list(map(id, returned.values())) == list(map(id, results.arrays)):
        keys = list(map(str, returned))
        names = keys if len(set(keys)) == len(keys) else names
    outputs = dict(zip(names, results.arrays, strict=True))
    return recorder.graph(name_of(function), outputs, is_single=is_single), results


def _check_effects(watch: StateTracker, given: Arguments, results: Arguments) -> None:
    """Raises if a graph could not do in each call all that the function has just done."""
    if (label := watch.written()) is not None:
        raise WriteError(f"It changes {label}.")
    if any(not isinstance(each, type | enum.Enum) for each in results.objects):
        raise WriteError("It returns an object, which may be a new one in each call.")
    now = Arguments(given.args, given.kwargs)
    if now.form != given.form or not all(
        map(is_, [*now.arrays, *now.numbers], [*given.arrays, *given.numbers])
    ):
        raise WriteError("It changes a list or a dict among its arguments.")


def capture(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
    """The graph of the operators that `function` calls on these arguments.

    Each array among them, in lists and dicts too, becomes an input of that shape and dtype. For symbolic sizes,
    give ``te.placeholder((te.var("n"), 64))`` in place of an array. All else is fixed, as are the arrays that
    `function` finds elsewhere.
    """
    signature, arguments = signature_of(function), Arguments(exposed(examples), exposed(named))
    inputs = []
    for name, each in zip(names_of(signature, arguments.owners_of_arrays()), arguments.arrays, strict=True):
        if isinstance(each, te.Tensor):
            inputs.append(Value(name, each.shape, dtypes.to_numpy(each.dtype)))
        else:
            view = view_of(each)
            inputs.append(
                input_value(name, each.shape, (view or each).dtype, order_of(view) if view else None)
            )
    graph = record(function, arguments, inputs, arguments.numbers)[0]
    return attrs.evolve(graph, origin=":".join(path_of(function)))
