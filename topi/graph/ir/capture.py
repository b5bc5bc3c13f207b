"""Traces a Python function into a graph."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs

from genericfunc import ArgumentError, Target, scope, signatures
from genericfunc.origins import name_of, path_of
from schedules import te
from schedules.errors import UnknownSizeError
from schedules.ir import dtypes
from schedules.ir.expr import Var
from schedules.ir.speculation import Speculation, speculate
from schedules.ir.symbols import pin_all, sizes_as_numbers
from targets.runtime.arrays import view_of
from topi.core.aliasing import WriteError
from topi.core.arguments import Arguments
from topi.core.calling import names_of
from topi.errors import CaptureError
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Value, variables_of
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
    return Graph.recorded(recorder, name_of(function), outputs, is_single=is_single), results


def _check_effects(watch: StateTracker, given: Arguments, results: Arguments) -> None:
    """Raises if a graph could not do in each call all that the function has just done."""
    if (label := watch.written()) is not None:
        raise WriteError(f"It changes {label}.")
    if any(not isinstance(returned, type | enum.Enum) for returned in results.objects):
        raise WriteError("It returns an object, which may be a new one in each call.")
    now = Arguments(given.args, given.kwargs)
    if now.form != given.form or not all(
        map(operator.is_, [*now.arrays, *now.numbers], [*given.arrays, *given.numbers])
    ):
        raise WriteError("It changes a list or a dict among its arguments.")


def capture(function: Callable[..., Any], /, *examples: Any, **named: Any) -> Graph:
    """The graph of the operators that `function` calls on these arguments.

    Each array among them, in lists and dicts too, becomes an input of that shape and dtype. For symbolic sizes,
    give ``te.placeholder((te.var("n"), 64))`` in place of an array. All else is fixed, as are the arrays that
    `function` finds elsewhere. A comparison of symbolic sizes becomes a guard, and a call that breaks one is served
    by tracing a copy of `function` again.
    """
    signature, arguments = signature_of(function), Arguments(exposed(examples), exposed(named))
    names = names_of(signature, arguments.owners_of_arrays())
    inputs = list(map(_input_like, names, arguments.arrays))
    if sizes := [
        size for size in variables_of(size for value in inputs for size in value.shape) if size.value is None
    ]:
        graph = _with_symbolic_sizes(function, arguments, inputs, sizes)
    else:
        graph = record(function, arguments, inputs, arguments.numbers)[0]
    return attrs.evolve(graph, origin=":".join(path_of(function))).with_source(graph.source)


def _input_like(name: str, example: Any) -> Value:
    if isinstance(example, te.Tensor):
        return Value(name, example.shape, dtypes.to_numpy(example.dtype))
    view = view_of(example)
    return input_value(name, example.shape, (view or example).dtype, order_of(view) if view else None)


def _with_symbolic_sizes(
    function: Callable[..., object], arguments: Arguments, inputs: Sequence[Value], sizes: Sequence[Var]
) -> Graph:
    """A graph with guards keeps a snapshot of the function, to trace it again for the sizes that break them."""
    name, target, overrides = name_of(function), scope.current_target(), scope.current_overrides()
    args, kwargs = arguments.rebuilt(inputs)
    original = functools.partial(operator.call, function, *args, **kwargs)
    snapshot, attempts = Snapshot(original), itertools.count()

    def traced(call: functools.partial[object], values: Sequence[Value]) -> Graph:
        given = Arguments(call.args[1:], call.keywords)
        graph = record(cast(Callable[..., object], call.args[0]), given, values, given.numbers)[0]
        return attrs.evolve(graph, name=name)

    def retrace(values: Sequence[Value]) -> Graph:
        if snapshot.tells_numbers:
            pin_all()
        with scope.under(overrides), target or contextlib.nullcontext():
            return traced(snapshot.restored(), values)

    def attempt(speculation: Speculation) -> Graph:
        speculation.owner = name
        call = snapshot.restored() if next(attempts) and snapshot.is_intact else original
        try:
            with sizes_as_numbers(needs_values=snapshot.tells_numbers):
                graph = traced(call, inputs)
        finally:
            snapshot.note_run()
        return attrs.evolve(graph, guards=speculation.guards)

    source = GraphSource(InputSignature(name, {value.name: value for value in inputs}, {}), retrace)
    try:
        graph = speculate(attempt, sizes)
    except CaptureError:
        raise
    except Exception as error:
        example = _first_example(retrace, source.signature, sizes)
        if example is None and not (isinstance(error, UnknownSizeError) and error.variables <= set(sizes)):
            raise
        cause = (str(error) or repr(error)).splitlines()[0].rstrip(".")
        reason = f"it needs the values of its sizes ({cause})"
        outputs = example.output_names if example else ()
        return Graph(name, tuple(inputs), (), (), outputs, deferral=reason).with_source(source)
    return graph.with_source(source if graph.guards else None)


def _first_example(
    retrace: Callable[[Sequence[Value]], Graph], signature: InputSignature, sizes: Sequence[Var]
) -> Graph | None:
    """The graph for some fixed sizes. If there is none, the function is taken to be wrong for all."""
    for size in _EXAMPLE_SIZES:
        with contextlib.suppress(Exception):
            return retrace(signature.types(dict.fromkeys(sizes, size)))
    return None
