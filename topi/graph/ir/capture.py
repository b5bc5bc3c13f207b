"""Traces a Python function into a graph."""

import contextlib
import enum
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from genericfunc import ArgumentError, Target, scope, signatures
from genericfunc.origins import name_of, path_of
from schedules import te
from schedules.errors import UnknownSizeError
from schedules.ir import dtypes
from schedules.ir.expr import Var
from schedules.ir.speculation import Speculation, speculate
from schedules.ir.symbols import need_values, sizes_as_numbers
from targets.runtime.arrays import view_of
from topi.core.aliasing import WriteError
from topi.core.arguments import Arguments
from topi.core.code import writes_message
from topi.errors import CaptureError
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Value, tracing_once, variables_of
from topi.graph.ir.signature import InputSignature
from topi.graph.ir.trace import Recorder, input_value, order_of
from topi.graph.ir.variants import GraphSource
from topi.state.proxy import exposed
from topi.state.side_effects import holds_tracer
from topi.state.snapshot import Snapshot
from topi.state.tracking import StateTracker

_EXAMPLE_SIZES = (2, 1, 12, 64)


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
    numbers: Sequence[object],
    target: Target | None = None,
    watch: StateTracker | None = None,
) -> tuple[Graph, Arguments]:
    """The graph, and what the function returned."""
    args, kwargs = arguments.rebuilt(inputs, numbers)
    given = Arguments(args, kwargs)
    with Recorder(inputs, watch).active() as recorder:
        recorder.target = target
        recorder.aliases.frozen.subtract(inputs)
        returned = function(*args, **kwargs)
        results = Arguments([returned], {})
        if watch is not None:
            _check_effects(watch, given, results)
        if holds_tracer(results.objects):
            raise ArgumentError(
                f"{name_of(function)} must return arrays in tuples, lists and dicts, not in objects."
            )
        changed = {value: at for at, value in enumerate(inputs) if recorder.aliases.is_written(value)}
        # With no proxy, which would keep its array alive.
        values = [
            array if isinstance(array, Value) and array in changed else recorder.value_of(array)
            for array in results.arrays
        ]
        results = Arguments(*results.rebuilt(values))
        contents = list(map(recorder.value_of, changed))
    if not results.arrays and not changed:
        raise ArgumentError(f"{name_of(function)} must return arrays, not {returned!r}.")
    returned = results.args[0]
    is_single = returned is None or any(array is returned for array in results.arrays)
    names = (
        ["output"] * len(results.arrays)
        if is_single
        else [f"output{at}" for at in range(len(results.arrays))]
    )
    if type(returned) is dict and list(map(id, returned.values())) == list(map(id, results.arrays)):
        keys = list(map(str, returned))
        names = keys if len(set(keys)) == len(keys) else names
    graph = Graph(
        name_of(function),
        recorder.inputs,
        tuple(recorder.nodes),
        (*results.arrays, *contents),
        (*names, *(value.name for value in changed)),
        is_single,
        updates=tuple(changed.values()),
    )
    return graph, results


def _check_effects(watch: StateTracker, given: Arguments, results: Arguments) -> None:
    """Raises if a graph could not do in each call all that the function has just done."""
    if (label := watch.written()) is not None:
        raise WriteError(f"It changes {label}.")
    if any(not isinstance(returned, type | enum.Enum) for returned in results.objects):
        raise WriteError("It returns an object, which may be a new one in each call.")
    now = Arguments(given.args, given.kwargs)
    pairs = zip([*now.arrays, *now.numbers], [*given.arrays, *given.numbers], strict=False)
    if now.form != given.form or any(new is not old for new, old in pairs):
        raise WriteError("It changes a list or a dict among its arguments.")


def capture(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
    """The graph of the operators that `function` calls on these arguments.

    Each array among them, in lists and dicts too, becomes an input of that shape and dtype. For symbolic sizes,
    give ``te.placeholder((te.var("n"), 64))`` in place of an array. All else is fixed, as are the arrays that
    `function` finds elsewhere. A comparison of symbolic sizes becomes a guard, and a call that breaks one is served
    by tracing a copy of `function` again.
    """
    signature, arguments = signature_of(function), Arguments(exposed(examples), exposed(named))
    names = arguments.array_names(signature)
    inputs = list(map(_input_like, names, arguments.arrays))
    args, kwargs = arguments.rebuilt(inputs)
    call = functools.partial(operator.call, function, *args, **kwargs)
    variables = variables_of(size for value in inputs for size in value.shape)
    sizes = [size for size in variables if size.value is None]
    graph = _with_symbolic_sizes(call, inputs, sizes) if sizes else _traced(call, inputs)
    return attrs.evolve(graph, origin=":".join(path_of(function))).with_source(graph.source)


@tracing_once()
def _traced(call: functools.partial[Any], inputs: Sequence[Value]) -> Graph:
    """The first argument of `call` is the function."""
    given = Arguments(call.args[1:], call.keywords)
    return record(call.args[0], given, inputs, given.numbers)[0]


def _input_like(name: str, example: Any) -> Value:
    if isinstance(example, te.Tensor):
        return Value(name, example.shape, dtypes.to_numpy(example.dtype))
    view = view_of(example)
    return input_value(name, example.shape, (view or example).dtype, order_of(view) if view else None)


def _with_symbolic_sizes(call: functools.partial[Any], inputs: Sequence[Value], sizes: list[Var]) -> Graph:
    """A graph with guards keeps a snapshot of the function, to trace it again for the sizes that break them."""
    name, target, overrides = name_of(call.args[0]), scope.current_target(), scope.current_overrides()
    snapshot, attempts = Snapshot(call), itertools.count()

    def retrace(values: Sequence[Value], hints: object = None) -> Graph:
        need_values(lambda: snapshot.tells_numbers)
        with scope.under(overrides), target or contextlib.nullcontext():
            return attrs.evolve(_traced(snapshot.restored(), values), name=name)

    def attempt(speculation: Speculation) -> Graph:
        speculation.owner = name
        fresh = snapshot.restored() if next(attempts) and snapshot.is_intact else call
        try:
            with sizes_as_numbers(writes_message):
                need_values(lambda: snapshot.tells_numbers)
                return attrs.evolve(_traced(fresh, inputs), name=name, guards=speculation.guards)
        finally:
            snapshot.note_run()

    signature = InputSignature(name, {value.name: value for value in inputs}, {})
    try:
        graph = speculate(attempt, sizes)
    except CaptureError:
        raise
    except Exception as error:
        example = _first_example(lambda size: retrace(signature.types(dict.fromkeys(sizes, size))))
        if example is None and not (isinstance(error, UnknownSizeError) and error.variables <= set(sizes)):
            raise
        cause = (str(error) or repr(error)).splitlines()[0].rstrip(".")
        reason, outputs = (
            f"it needs the values of its sizes ({cause})",
            example.result_names if example else (),
        )
        graph = Graph(name, tuple(inputs), (), (), outputs, deferral=reason)
    source = GraphSource(signature, retrace, is_deferred=bool(graph.deferral))
    return graph.with_source(source if graph.guards or graph.deferral else None)


def _first_example(trace: Callable[[int], Graph]) -> Graph | None:
    """The graph for some fixed size. If there is none, the function is taken to be wrong for all."""
    for size in _EXAMPLE_SIZES:
        with contextlib.suppress(Exception):
            return trace(size)
    return None
