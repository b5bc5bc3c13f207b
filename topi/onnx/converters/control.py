"""Branches and loops. The branch that is taken is recorded in place, and a loop is unrolled."""

from collections.abc import Callable, Sequence

import numpy as np

from topi.errors import ShapeError
from topi.graph.ir.nodes import Value
from topi.onnx.errors import MissingKernelError
from topi.onnx.limits import MOST_TRIPS
from topi.onnx.operands import ops
from topi.onnx.partial_eval import constant, measured, numbers
from topi.onnx.registry import Outputs, register

Subgraph = Callable[..., list[Value]]


def _holds(condition: Value) -> bool:
    if len(truths := measured(condition)) != 1:
        raise ShapeError(f"A condition has one element, not the shape {condition.shape}.")
    return bool(truths[0])


def _trips(count: int) -> range:
    if count > MOST_TRIPS:
        raise MissingKernelError(f"Loops are unrolled, so they can have at most {MOST_TRIPS} trips.")
    return range(count)


def _stacked(rows: Sequence[Sequence[Value]], place: int, axis: int = 0, is_reversed: int = 0) -> Value:
    if not rows:
        raise MissingKernelError("A loop with no trips gives no shape for its outputs.")
    return ops.stack([row[place] for row in (rows[::-1] if is_reversed else rows)], axis)


@register("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Outputs:
    return then_branch() if _holds(condition) else else_branch()


@register("Loop")
def loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *carried: Value,
    body: Subgraph,
    outputs: int | None,
) -> Outputs:
    most = MOST_TRIPS + 1 if limit is None else min(int(numbers(limit)[0]), MOST_TRIPS + 1)
    state, rows = list(carried), list[list[Value]]()
    going = constant(True) if condition is None else condition
    while len(rows) < most and (condition is None or _holds(going)):
        _trips(len(rows) + 1)
        going, *results = body(constant(len(rows), np.int64), going, *state)
        state, rows = results[: len(state)], [*rows, results[len(state) :]]
    gathered = len(rows[0]) if rows else (outputs or len(state)) - len(state)
    return [*state, *(_stacked(rows, place) for place in range(gathered))]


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
) -> Outputs:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ShapeError(f"'num_scan_inputs' must be from 1 to {len(inputs)}, not {num_scan_inputs}.")
    state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes = scan_input_axes or [0] * len(scanned)
    sequences = [ops.moveaxis(x, axis, 0) if axis else x for x, axis in zip(scanned, axes, strict=True)]
    lengths = {int(sequence.shape[0]) for sequence in sequences}
    if len(lengths) != 1:
        raise ShapeError(f"Its inputs must be of one length, not {sorted(lengths)}.")
    rows: list[list[Value]] = []
    for trip in _trips(lengths.pop()):
        pairs = zip(sequences, scan_input_directions or [0] * len(scanned), strict=True)
        results = body(*state, *(sequence[~trip if is_reversed else trip] for sequence, is_reversed in pairs))
        state, rows = results[: len(state)], [*rows, results[len(state) :]]
    gathered = len(rows[0]) if rows else (outputs or len(state)) - len(state)
    ways = zip(scan_output_axes or [0] * gathered, scan_output_directions or [0] * gathered, strict=True)
    return [*state, *(_stacked(rows, place, *way) for place, way in enumerate(ways))]
