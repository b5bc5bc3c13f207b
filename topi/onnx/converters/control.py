"""Branches and loops, as nodes that hold graphs.

That needs a body with one type for all that it does. Failing that, as where the branches differ in rank, the branch
that is taken is recorded in place and a loop is unrolled, for the data of the call at hand.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from genericfunc import Error
from schedules.ir.symbols import sizes_as_numbers
from schedules.te.tensor import Size
from topi.core.code import writes_message
from topi.core.shapes import same_size
from topi.errors import ShapeError
from topi.graph.ir import control
from topi.graph.ir.control import Trip, UnstableTypeError
from topi.graph.ir.nodes import Value
from topi.onnx import partial_eval
from topi.onnx.containers import Appended, Held, Items, Rows
from topi.onnx.converters.sequences import is_row_of
from topi.onnx.errors import MissingKernelError, ModelError
from topi.onnx.limits import MOST_TRIPS
from topi.onnx.operands import number, ops, scalar
from topi.onnx.partial_eval import NeedsDataError, constant, foreseen, listed
from topi.onnx.registry import register

Subgraph = Callable[..., list[Any]]
"""Records a body on these inputs. It takes and gives values, or any of `containers`."""


@contextlib.contextmanager
def _if_possible() -> Iterator[None]:
    """A mistake in a body shows again when that is recorded in place, if it runs at all."""
    try:
        with sizes_as_numbers(
            writes_message
        ):  # Or the node would fail for a size that only this attempt lacked.
            yield
    except ModelError:
        raise
    except (Error, NeedsDataError):
        pass


def _arrays(results: Sequence[Any]) -> Sequence[Value]:
    if not all(isinstance(result, Value) for result in results):
        raise UnstableTypeError("A body gives what is no array.")
    return results


def _holds(condition: Value) -> bool:
    return bool(partial_eval.decided(scalar(condition, "condition"))[0])


def _is_always(condition: Value) -> bool:
    (truth,) = foreseen(scalar(condition, "condition")) or [False]
    return type(truth) in (bool, int) and bool(truth)


@register("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Held]:
    condition = scalar(condition, "condition")
    if not (partial_eval.inlines() or partial_eval.follows_from_inputs(condition)):
        with _if_possible():
            arms = [lambda: _arrays(then_branch()), lambda: _arrays(else_branch())]
            return control.branch(condition, arms, has_own_sizes=True)
    return then_branch() if _holds(condition) else else_branch()


@register("Loop")
def loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *carried: Held,
    body: Subgraph,
    outputs: int | None,
) -> Sequence[Held]:
    most = None if limit is None else number(limit, "M")
    if not partial_eval.inlines():
        with _if_possible():
            return _rolled(most, condition, carried, body)
    state, rows, going = list(carried), list[list[Value]](), condition
    while (most is None or len(rows) < int(most)) and (going is None or _holds(going)):
        _check_trips(len(rows) + 1)
        goes_on, *results = body(constant(len(rows), "int64"), _true_like(condition), *state)
        state, going = results[: len(state)], None if going is None else goes_on
        rows.append(results[len(state) :])
    return [*state, *_stacked(rows, (outputs or len(state)) - len(state))]


def _true_like(condition: Value | None) -> Value:
    """What a body finds its condition to be."""
    return constant(True) if condition is None else ops.reshape(constant(True), (1,) * condition.ndim)


def _rolled(
    most: Size | None, condition: Value | None, carried: Sequence[Held], body: Subgraph
) -> list[Held]:
    """A sequence that the body only adds to is stacked like any other result of each trip."""
    lists = [at for at, held in enumerate(carried) if isinstance(held, Items | Rows)]
    test = constant(True) if condition is None else scalar(condition, "cond")
    is_begun, added = _is_always(test), dict[int, int]()

    def trip(counter: Size, state: Sequence[Value], _: object) -> Trip:
        supply = iter(state)
        given = [Appended(at) if at in lists else next(supply) for at in range(len(carried))]
        goes_on, *results = body(listed([counter], ()), _true_like(condition), *given)
        if len(results) < len(carried):
            raise ShapeError(f"Its body gives {len(results)} results for a state of {len(carried)}.")
        if not all(isinstance(results[at], Appended) and results[at].origin == at for at in lists):
            raise UnstableTypeError("A body replaces a sequence.")
        added.update((at, len(results[at].added)) for at in lists)
        stacks = [ops.stack(list(results[at].added)) for at in lists if added[at]]
        goes_on = test if condition is None else goes_on
        only_counts = most is not None and is_begun and _is_always(goes_on)
        new = [result for at, result in enumerate(results[: len(carried)]) if at not in lists]
        return Trip(
            None if only_counts else scalar(goes_on, "cond"),
            _arrays(new),
            [*stacks, *_arrays(results[len(carried) :])],
        )

    first = _arrays([held for at, held in enumerate(carried) if at not in lists])
    supply = iter(control.record_loop(trip, test, most, first, [], has_own_sizes=True))
    last = [held if at in lists else next(supply) for at, held in enumerate(carried)]
    for at in (at for at in lists if added[at]):
        last[at] = _extended(last[at], next(supply))
    return [*last, *supply]


def _extended(sequence: Any, stacks: Value) -> Held:
    rows = ops.reshape(stacks, (stacks.shape[0] * stacks.shape[1], *stacks.shape[2:]))
    earlier = [sequence.stack] if isinstance(sequence, Rows) else [value[None] for value in sequence.values]
    if not all(
        part.ndim == rows.ndim and is_row_of(Value("", part.shape[1:], part.dtype), rows) for part in earlier
    ):
        return Items((*sequence.values, *Rows(rows).values))
    return Rows(ops.concat([*earlier, rows]) if earlier else rows)


def _check_trips(count: int) -> None:
    if count > MOST_TRIPS:
        raise MissingKernelError(
            f"Its body has no one type for all trips, or cannot be converted without knowing its data. So the loop is "
            f"unrolled, and can have at most {MOST_TRIPS} trips."
        )


def _stacked(rows: Sequence[Sequence[Value]], count: int) -> list[Value]:
    if count and not rows:
        raise MissingKernelError("An unrolled loop with no trips gives no shape for its outputs.")
    return [ops.stack(list(column)) for column in zip(*rows, strict=True)]


def _scanned(state: Sequence[Value], xs: Sequence[Value], body: Subgraph, outputs: int | None) -> list[Value]:
    """Along the first axes."""
    length, count = xs[0].shape[0], len(state)
    if not all(same_size(x.shape[0], length) for x in xs):
        raise ShapeError(f"Its inputs must be of one length, not {[x.shape[0] for x in xs]}.")

    def trip(_: Size, state: Sequence[Value], rows: Sequence[Value]) -> Trip:
        results = _arrays(body(*state, *rows))
        return Trip(None, results[:count], results[count:])

    if not partial_eval.inlines():
        with _if_possible():
            return control.record_loop(trip, None, length, state, xs, has_own_sizes=True)
    _check_trips(int(length))
    rows = []
    for at in range(int(length)):
        _, state, row = trip(at, state, [x[at] for x in xs])
        rows.append(row)
    return [*state, *_stacked(rows, (outputs or count) - count)]


def _parted(inputs: Sequence[Value], count: int) -> tuple[Sequence[Value], Sequence[Value]]:
    if not 0 < count <= len(inputs):
        raise ShapeError(f"'num_scan_inputs' must be from 1 to {len(inputs)}, not {count}.")
    return inputs[:-count], inputs[-count:]


def _turned(arrays: Sequence[Value], directions: Sequence[int]) -> list[Value]:
    pairs = zip(arrays, directions or [0] * len(arrays), strict=True)
    return [ops.flip(x, 0) if is_reversed else x for x, is_reversed in pairs]


@register("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    outputs: int | None,
) -> Sequence[Held]:
    state, xs = _parted(inputs, num_scan_inputs)
    xs = [
        ops.moveaxis(x, axis, 0) if axis else x
        for x, axis in zip(xs, scan_input_axes or [0] * len(xs), strict=True)
    ]
    results = _scanned(state, _turned(xs, scan_input_directions), body, outputs)
    ys = _turned(results[len(state) :], scan_output_directions)
    pairs = zip(ys, scan_output_axes or [0] * len(ys), strict=True)
    return [*results[: len(state)], *(ops.moveaxis(y, 0, axis) if axis else y for y, axis in pairs)]


@register("Scan", since=8)
def scan_of_batches(
    lengths: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    outputs: int | None,
) -> Sequence[Held]:
    if lengths is not None:
        raise MissingKernelError("Its input 'sequence_lens' is not supported.")

    def one(*row: Value) -> list[Value]:
        state, xs = _parted(row, num_scan_inputs)
        return _scanned(state, _turned(xs, directions), body, outputs)

    return _scanned([], inputs, one, outputs)
