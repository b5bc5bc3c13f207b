"""Nodes that hold graphs, and nodes that give symbolic sizes their values: how each is recorded, and run eagerly."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from schedules import te
from schedules.ir import speculation
from schedules.ir.expr import Var
from schedules.ir.promotion import convert
from schedules.te.tensor import Size, plain
from targets.runtime import transfers
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.core.shapes import written_alike
from topi.core.tracer import Tracer, interceptors
from topi.errors import CaptureError, ShapeError
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Apply, Control, Node, Sizes, Value, bind_sizes, variables_of
from topi.graph.ir.signature import checked_view
from topi.graph.ir.trace import Recorder, current_recorder
from topi.ops import creation, indexing, manipulation

_TOKEN = Value("", (), np.int64)  # Passes take it for granted that a node has an output.


class Trip(NamedTuple):
    """What the body of a loop gives."""

    goes_on: Any
    """An array of one boolean; None in a loop that only counts, whose first test is then ignored too."""
    state: Sequence[Any]
    rows: Sequence[Any] = ()


Body = Callable[[Size, Sequence[Any], Sequence[Any]], Trip]
"""It takes the number of the trip, the state, and one row of each array that the loop runs along."""


class UnstableTypeError(ShapeError):
    """The branches, or the trips of a loop, give arrays that no one type describes."""


def _opaque(name: str) -> Operator:
    def definition(control: Control, *arrays: te.Tensor) -> Any:
        shapes, types = [typed.shape for typed in control.types], [typed.dtype for typed in control.types]
        return te.extern(shapes, arrays, control.apply, name, types)  # type: ignore[arg-type]

    definition.__name__ = name
    return Operator(definition, f"topi.graph.{name}")


_OPERATORS = {name: _opaque(name) for name in ("cond", "loop", "measure", "count")}


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Measure(Control):
    """Sets one of `sizes` to each element of its input."""

    key: str

    def apply(self, arrays: Sequence[Any], sizes: Sizes, apply: Apply) -> Sequence[Any]:
        if recorder_in_charge():
            sizes.update(
                zip(self.sizes, measure(arrays[0], [new_size(size.name) for size in self.sizes]), strict=True)
            )
        else:
            sizes.update(zip(self.sizes, _on_host(arrays[0]).ravel().tolist(), strict=True))
        return arrays


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Count(Control):
    """Sets its one size to a number that is new each time."""

    counts: Iterator[int] = attrs.field(factory=itertools.count)

    def apply(self, arrays: Sequence[Any], sizes: Sizes, apply: Apply) -> Sequence[Any]:
        sizes[self.sizes[0]] = count() if recorder_in_charge() else next(self.counts)
        return [None]


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Branch(Control):
    """Its inputs are the condition, and then those of each body in turn. The first body runs if it is true."""

    def apply(self, arrays: Sequence[Any], sizes: Sizes, apply: Apply) -> Sequence[Any]:
        middle = 1 + len(self.bodies[0].inputs)
        arms = [
            lambda body=body, given=given: body.evaluated(given, dict(sizes), apply)
            for body, given in zip(self.bodies, (arrays[1:middle], arrays[middle:]), strict=True)
        ]
        results = branch(arrays[0], arms, has_own_sizes=self.has_own_sizes)
        _read_sizes(self.types, results, self.sizes, sizes)
        return results


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Loop(Control):
    """Its inputs are the first test if any, the state, the arrays that it runs along, and what else the body reads.

    The body takes the last three, with a row for each of those arrays. It gives the next test if there is one, the
    next state, and the rows that are stacked. The outputs are the last state and those stacks.
    """

    counter: Var
    limit: Size | None
    has_test: bool
    carried: int
    scanned: int
    trips: Size
    """How many there were: one of `sizes`, if it has a test."""

    def apply(self, arrays: Sequence[Any], sizes: Sizes, apply: Apply) -> Sequence[Any]:
        (graph,), start = self.bodies, self.has_test + self.carried
        state, xs = arrays[self.has_test : start], arrays[start : start + self.scanned]

        def body(counter: Size, state: Sequence[Any], rows: Sequence[Any]) -> Trip:
            known = {**sizes, self.counter: counter}
            _read_sizes(self.types[: self.carried], state, self.sizes, known)
            made = graph.evaluated([*state, *rows, *arrays[start + self.scanned :]], known, apply)
            return Trip(made[0] if self.has_test else None, made[self.has_test : start], made[start:])

        test, limit = arrays[0] if self.has_test else None, bind_sizes(self.limit, sizes)
        if recorder_in_charge():
            results = record_loop(body, test, limit, state, xs, has_own_sizes=self.has_own_sizes)
        else:
            stacks = [
                (bind_sizes(typed.shape[1:], sizes), typed.dtype) for typed in self.types[self.carried :]
            ]
            results = run_loop(body, test, limit, state, xs, lambda: stacks)
        _read_sizes(self.types, results, self.sizes, sizes)
        return results


def _read_sizes(types: Sequence[Value], arrays: Sequence[Any], wanted: Sequence[Var], sizes: Sizes) -> None:
    for typed, array in zip(types, arrays, strict=True):
        pairs = zip(typed.shape, array.shape, strict=True)
        sizes.update((size, given) for size, given in pairs if any(size is own for own in wanted))


def _on_host(array: object) -> np.ndarray:
    return (
        np.asarray(array)
        if isinstance(array, np.generic | bool)
        else transfers.to_numpy(checked_view("condition", array))
    )


def is_true(condition: Any) -> bool:
    return bool(condition if isinstance(condition, Tracer) else _on_host(condition).item())


def recorder_in_charge() -> Recorder | None:
    """None if calls run at once, or go to a gradient first. Python then does the branching."""
    innermost = interceptors.get()[-1:]
    return innermost[0] if innermost and isinstance(innermost[0], Recorder) else None


def new_size(name: str) -> Var:
    """A size that a step is to produce."""
    if not speculation.admit(size := Var(current_recorder().unused(name))):
        raise CaptureError(
            "A size that depends on data cannot be recorded here. Compile the graph that has it by itself."
        )
    return size


def _recorded(name: str, control: Control, inputs: Sequence[Value]) -> list[Value]:
    recorder = current_recorder()
    own = recorder.unused(recorder.standing_for[-1] if recorder.standing_for else name)
    names = (
        [own]
        if len(control.types) == 1
        else [recorder.unused(f"{own}.{at}") for at in range(len(control.types))]
    )
    outputs = [
        Value(name, typed.shape, typed.dtype) for name, typed in zip(names, control.types, strict=True)
    ]
    call = Arguments([control, *inputs], {})
    recorder.keep(Node(recorder.standing_for or (own,), _OPERATORS[name], call, tuple(outputs)))
    return outputs


def measure(value: Value, sizes: Sequence[Var], key: str = "") -> Sequence[Var]:
    """Records that `sizes` are the elements of `value`. One that has no value yet must not be negative."""
    _recorded(
        "measure", Measure(types=(_TOKEN,), sizes=tuple(sizes), key=key), [current_recorder().value_of(value)]
    )
    for size in (size for size in sizes if size.value is None):
        speculation.require(size >= 0)
    return sizes


def count() -> Var:
    """A number that differs each time that this point is reached, in one call or in many."""
    _recorded("count", Count(types=(_TOKEN,), sizes=(size := Var(current_recorder().unused("count")),)), [])
    return size


class Block:
    """A body as it is recorded. With `has_own_sizes` it keeps its guards to itself, and may produce sizes."""

    def __init__(self, name: str, types: Sequence[Value], *, has_own_sizes: bool) -> None:
        outer = current_recorder()
        self.name = name
        self.inputs = [Value(outer.unused(typed.name), typed.shape, typed.dtype) for typed in types]
        self._recorder = outer.nested(self.inputs)
        self._scope = speculation.nested() if has_own_sizes else None

    @contextlib.contextmanager
    def active(self) -> Iterator[Recorder]:
        with speculation.within(self._scope), self._recorder.active() as recorder:
            yield recorder

    def graph(self, results: Sequence[object]) -> Graph:
        with self.active() as recorder:
            graph = Graph.recorded(
                recorder, self.name, {f"output{at}": made for at, made in enumerate(results)}, False
            )
            guards = self._scope.own_guards if self._scope else {}
            return attrs.evolve(graph, guards=guards, sizes=speculation.variables())


def _check_alike(first: Value, second: Value, what: str) -> None:
    if first.dtype != second.dtype or first.ndim != second.ndim:
        raise UnstableTypeError(f"{what} {first!r} and {second!r}.")


def branch(
    condition: Any, arms: Sequence[Callable[[], Sequence[Any]]], *, has_own_sizes: bool
) -> Sequence[Any]:
    """What the first of two functions gives if `condition` holds, and else what the second does."""
    if not recorder_in_charge():
        return arms[not is_true(condition)]()
    graphs = []
    for name, arm in zip(("then", "else"), arms, strict=True):
        with (block := Block(name, [], has_own_sizes=has_own_sizes)).active():
            results = arm()
        graphs.append(block.graph(results))
    return record_branch(condition, graphs, [], has_own_sizes=has_own_sizes)


def record_branch(
    condition: Any, graphs: Sequence[Graph], operands: Sequence[Any], *, has_own_sizes: bool
) -> list[Value]:
    """Each graph's first inputs stand for `operands`. Without `has_own_sizes`, the caller compares the shapes."""
    recorder, types, sizes = current_recorder(), [], list[Var]()
    if len(graphs[0].outputs) != len(graphs[1].outputs):
        raise UnstableTypeError(
            f"The branches give {len(graphs[0].outputs)} and {len(graphs[1].outputs)} arrays."
        )
    for first, second in zip(graphs[0].outputs, graphs[1].outputs, strict=True):
        _check_alike(first, second, "The branches give")
        shape = list(first.shape)
        for axis, size in enumerate(shape):
            if has_own_sizes and not written_alike(size, second.shape[axis]):
                shape[axis] = new_size("length")
                sizes.append(shape[axis])
        types.append(Value("", shape, first.dtype))
    if not types:
        return []
    inputs = [
        condition,
        *(array for graph in graphs for array in (*operands, *graph.inputs[len(operands) :])),
    ]
    control = Branch(
        types=tuple(types), bodies=tuple(graphs), sizes=tuple(sizes), has_own_sizes=has_own_sizes
    )
    return _recorded("cond", control, list(map(recorder.value_of, inputs)))


def run_loop(
    body: Body,
    test: Any,
    limit: Size | None,
    state: Sequence[Any],
    xs: Sequence[Any],
    row_types: Callable[[], Sequence[tuple[Sequence[Size], np.dtype[Any]]]],
) -> list[Any]:
    """A loop in Python. `row_types` is asked for the types of the rows if there is no trip to tell them."""
    rows: list[Sequence[Any]] = []
    for counter in itertools.count() if limit is None else range(limit):
        if test is not None and not is_true(test):
            break
        test, state, made = body(counter, state, [indexing.slice(x, (counter, ...)) for x in xs])
        rows.append(made)
    if rows:
        return [*state, *(manipulation.stack(list(column)) for column in zip(*rows, strict=True))]
    return [*state, *(creation.zeros((0, *shape), dtype.name) for shape, dtype in row_types())]


def record_loop(
    body: Body, test: Any, limit: Size | None, state: Sequence[Any], xs: Sequence[Any], *, has_own_sizes: bool
) -> list[Value]:
    """The last state, and a stack of each row that `body` gives.

    With `has_own_sizes`, the body may use its counter, and an axis of the state that changes gets a size of its own.
    Without, the caller has to compare the shapes.
    """
    recorder = current_recorder()
    first, xs = list(map(recorder.value_of, state)), list(map(recorder.value_of, xs))
    types, sizes, counter = (
        [Value("state", x.shape, x.dtype) for x in first],
        list[Var](),
        Var(recorder.unused("trip")),
    )
    while True:
        block = Block(
            "body", [*types, *(Value("row", x.shape[1:], x.dtype) for x in xs)], has_own_sizes=has_own_sizes
        )
        with block.active():
            if has_own_sizes:
                speculation.admit(counter)
                speculation.require(te.const(True) if limit is None else counter < limit)
            trip = body(counter, block.inputs[: len(types)], block.inputs[len(types) :])
        has_test = trip.goes_on is not None
        graph = block.graph([*[trip.goes_on] * has_test, *trip.state, *trip.rows])
        made = graph.outputs[has_test:]
        changing = []
        for at, (typed, new) in enumerate(zip(types, made, strict=False)):
            _check_alike(typed, new, "The state of a loop is in turn")
            pairs = enumerate(zip(typed.shape, new.shape, strict=True))
            changing += [
                (at, axis)
                for axis, (a, b) in pairs
                if not written_alike(a, b) and not any(a is own for own in sizes)
            ]
        if not (changing and has_own_sizes):
            break
        for at, axis in changing:
            sizes.append(new_size("length"))
            types[at] = Value(
                "state", (*types[at].shape[:axis], sizes[-1], *types[at].shape[axis + 1 :]), types[at].dtype
            )
    rows, inside = made[len(types) :], graph.produced.union(sizes, [counter])
    for row in (row for row in rows if not inside.isdisjoint(variables_of(row.shape))):
        raise UnstableTypeError(f"A loop stacks {row!r}, whose shape differs between its trips.")
    trips: Size = 0
    if rows and has_test:
        sizes.append(trips := new_size("trips"))
    elif rows:
        trips = xs[0].shape[0] if xs else plain(speculation.simplified(te.maximum(convert(limit), 0)))
    if not made:
        return []
    control = Loop(
        types=(*types, *(Value("", (trips, *row.shape), row.dtype) for row in rows)),
        bodies=(graph,),
        sizes=tuple(sizes),
        has_own_sizes=has_own_sizes,
        counter=counter,
        limit=limit,
        has_test=has_test,
        carried=len(types),
        scanned=len(xs),
        trips=trips,
    )
    tests = [recorder.value_of(test)] if has_test else []
    return _recorded("loop", control, [*tests, *first, *xs, *graph.inputs[len(types) + len(xs) :]])
