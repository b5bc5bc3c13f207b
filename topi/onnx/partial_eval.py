"""What a converter can know of a value's data while the graph is being recorded.

Constants are folded, and small arrays that come from sizes are worked out as expressions, through the
definitions of whichever operators made them. Anything else ends the graph there: `staging` runs what there is,
and converts the node again with the answer.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from schedules.ir.expr import Call, Const, Expr, Read, Reduce, Var, walk
from schedules.ir.operations import call, cast
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import for_caller
from schedules.te.tensor import Size, operations_behind, plain
from topi.errors import ShapeError
from topi.graph.ir import trace
from topi.graph.ir.nodes import Node, Value, variables_of
from topi.graph.ir.trace import Recorder
from topi.graph.transforms.fold import FoldingBudget, folded
from topi.onnx.limits import MOST_NUMBERS, is_too_long
from topi.ops.declaring import internal
from topi.ops.stages import made

Number = Size | float
Contents = npt.NDArray[np.generic]
"""The elements of a value: numbers, or else objects among which are symbolic sizes."""

MOST_ELEMENTS = 64
"""The largest array that is evaluated as expressions, or passed between stages as numbers."""

_SIZE_TYPES = ("int64", "int32")
_AS_FOR_SIZES = {"trunc_divide": "floor_divide", "fmod": "remainder"}
_OUTSIDE = "outside"


class NeedsDataError(Exception):
    """A converter has to know `value`. It would, if it knew the graph's inputs `sources`, unless that is None."""

    def __init__(self, value: Value, sources: Sequence[Value] | None) -> None:
        self.value, self.sources = value, sources


@internal
def _listed(numbers: Sequence[Number], shape: Sequence[int], dtype: str) -> te.Tensor:
    def element(*at: te.Expr) -> te.Expr:
        place = sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(at))
        chosen = te.const(numbers[-1]).astype(dtype)
        for position, number in enumerate(numbers[:-1]):
            chosen = te.if_then_else(place == position, te.const(number).astype(dtype), chosen)
        return chosen

    return made("listed", shape, element)


class PartialEvaluator:
    def __init__(self, recorder: Recorder, inputs: Sequence[Value], weight_bytes: int) -> None:
        self._recorder, self._seen, self._allowance = recorder, 0, FoldingBudget(weight_bytes)
        self._writers: dict[Value, Node] = {}
        self._contents: dict[Value, Contents] = {}
        self._sizes = variables_of(size for value in inputs for size in value.shape)
        self.answers: Iterator[Any] = iter(())
        """The answers to what the node being converted has asked before. Each is a shape and its numbers."""

    def listed(self, numbers: Sequence[Number], shape: Sequence[int], dtype: npt.DTypeLike) -> Value:
        if not _is_symbolic(numbers):
            return constant(_array(numbers, shape, dtype))
        value: Value = _listed(tuple(numbers), tuple(shape), np.dtype(dtype).name)
        self._contents[value] = _array(numbers, shape, dtype)
        return value

    def known(self, value: Value, *, is_data: bool) -> Contents:
        if not isinstance(value.size, Expr) and value.size > MOST_NUMBERS:
            raise ShapeError(
                f"{value!r} decides a shape or a branch, so it can have at most {MOST_NUMBERS:,} elements."
            )
        for node in self._recorder.nodes[self._seen :]:
            self._writers.update(dict.fromkeys(node.outputs, node))
        self._seen = len(self._recorder.nodes)
        order, sources = self._dependencies(value)
        if not sources and all(map(self._evaluate, order)):
            return self._held(value)
        if (answer := next(self.answers, None)) is not None:
            self._contents[value] = _array(answer[1], list(map(int, answer[0])), value.dtype)
            return self._contents[value]
        is_small = all(
            not isinstance(source.size, Expr)
            and source.size <= MOST_ELEMENTS
            and (source is value or not dtypes.is_float(source.dtype.name))
            for source in sources
        )
        raise NeedsDataError(value, sources if sources and is_small and not is_data else None)

    def _held(self, value: Value) -> Contents:
        return self._contents[value] if value.constant is None else value.constant

    def _dependencies(self, value: Value) -> tuple[list[Node], list[Value]]:
        """The nodes that are still to be worked out, in order, and the inputs that they need."""
        order: dict[Node, None] = {}
        sources, seen, stack = [], set(), [(value, False)]
        while stack:
            needed, entered = stack.pop()
            if entered:
                order[self._writers[needed]] = None
            elif needed not in seen and needed.constant is None and needed not in self._contents:
                seen.add(needed)
                if needed in self._writers:
                    stack += [(needed, True), *((earlier, False) for earlier in self._writers[needed].inputs)]
                else:
                    sources.append(needed)
        return list(order), sources

    def _evaluate(self, node: Node) -> bool:
        arrays = [self._held(value) for value in node.inputs]
        found: Sequence[Any] | None = None
        if node.call.has_symbols or any(array.dtype == object for array in arrays):
            found = self._as_expressions(node, arrays)
        elif self._allowance.covers(node):
            fixed = dict(zip(node.inputs, map(constant, arrays), strict=True))
            found = [output.constant for output in folded(node.reading(fixed))]
        self._contents.update(zip(node.outputs, found or (), strict=False))
        return found is not None

    def _as_expressions(self, node: Node, arrays: Sequence[Contents]) -> list[Contents] | None:
        inputs, _, _, results = node.definition
        held, outputs = dict(zip(inputs, arrays, strict=True)), results.tensors
        simplify = Simplifier(Ranges().assuming(*(size >= 0 for size in self._sizes)))
        for op in (op for op in operations_behind(tensor.op for tensor in outputs) if op.parts):
            if type(op) is not te.ComputeOp:
                return None
            extents = [axis.extent for axis in (*op.axis, *op.reduce_axis)]
            is_fixed = all(isinstance(extent, Const) for extent in extents)
            if not is_fixed or math.prod(map(int, extents)) > MOST_ELEMENTS:
                return None
            for tensor, body in zip(op.outputs, op.body, strict=True):
                places = np.ndindex(*map(int, tensor.shape))
                points = (dict(zip(op.axis, map(convert, at), strict=True)) for at in places)
                written = [_element(body, point, held) for point in points]
                if any(map(is_too_long, written)):
                    return None
                elements = list(map(simplify, written))
                if any(variable.name is _OUTSIDE for element in elements for variable in element.variables):
                    return None
                held[tensor] = _array(list(map(plain, elements)), tensor.shape, dtypes.to_numpy(tensor.dtype))
        return [held[tensor] for tensor in outputs]


def _is_symbolic(numbers: Sequence[Number]) -> bool:
    return any(isinstance(number, Expr) or hasattr(number, "as_expr") for number in numbers)


def _array(numbers: Sequence[Number], shape: Sequence[Size], dtype: npt.DTypeLike) -> Contents:
    if _is_symbolic(numbers):
        return np.fromiter(numbers, object).reshape(shape)  # np.array would ask each size for its value.
    return np.array(numbers, dtype).reshape(shape)


def _element(body: Expr, point: Mapping[Any, Expr], held: Mapping[te.Tensor, Contents]) -> Expr:
    """`body` at one point, with wide integers as sizes, so that their arithmetic has the normal form of shapes."""
    if isinstance(body, Reduce):
        combiner, totals = body.combiner, [_element(initial, point, held) for initial in body.initial]
        for at in itertools.product(*(range(int(axis.extent)) for axis in body.axes)):
            steps = zip(body.axes, at, strict=True)
            inner = {**point, **{axis: _element(axis.start + step, point, held) for axis, step in steps}}
            terms = [_element(source, inner, held) for source in body.sources]
            pairs = dict(zip((*combiner.left, *combiner.right), (*totals, *terms), strict=True))
            where = _element(body.where, inner, held)
            totals = [
                te.if_then_else(where, _element(a, pairs, held), b)
                for a, b in zip(combiner.results, totals, strict=True)
            ]
        return totals[body.position]
    done: dict[Expr, Expr] = dict(point)
    for node in walk(body, skip=point.__contains__):
        dtype = dtypes.INDEX if node.dtype in _SIZE_TYPES else node.dtype
        operands = [done[operand] for operand in node.operands]
        if isinstance(node, Read):
            array = held[node.tensor]
            place = [index.value if isinstance(index, Const) else -1 for index in operands]
            is_inside = all(0 <= index < size for index, size in zip(place, array.shape, strict=True))
            found = array[tuple(place)] if is_inside else Var(_OUTSIDE, dtype)
            done[node] = cast(convert(found), dtype)
        elif not isinstance(node, Call):
            done[node] = cast(node, dtype)
        elif node.op == "cast":
            done[node] = cast(operands[0], dtype)
        else:
            is_plain = dtype == dtypes.INDEX and node.op in _AS_FOR_SIZES
            is_plain = is_plain and all(plain(operand) >= 0 for operand in operands)
            done[node] = _cancelled(call(_AS_FOR_SIZES[node.op] if is_plain else node.op, dtype, *operands))
    return done[body]


def _cancelled(size: Expr) -> Expr:
    """``a * b // a`` as `b`, since sizes agree only where they are written alike."""
    match size:
        case Call("floor_divide", (total, part)) if size.dtype == dtypes.INDEX and part.variables:
            whole, left = Polynomial.of(total).divided(Polynomial.of(part))
            if not left.terms and plain(part) != 0:
                return whole.expr()
    return size


current: ContextVar[PartialEvaluator] = ContextVar("topi.onnx.partial_evaluator")


def _evaluator() -> PartialEvaluator:
    if (found := current.get(None)) is None:
        raise ArgumentError("Only a converter can ask for a value's data.")
    return found


def constant(data: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Value:
    """A value with this data, which nothing may change later."""
    return trace.constant("constant", np.asarray(data, dtype))


def listed(numbers: Sequence[Number], shape: Sequence[int], dtype: npt.DTypeLike = np.int64) -> Value:
    """A value with these elements, among which may be symbolic sizes."""
    return _evaluator().listed(numbers, shape, dtype)


def numbers(value: Value) -> list[Any]:
    """The elements of an input that decides a shape, as Python's numbers or symbolic sizes."""
    return list(for_caller(flat(_evaluator().known(value, is_data=False))))


def measured(value: Value) -> list[Any]:
    """As `numbers`, for what is computed from data, such as a count of nonzero elements or a condition."""
    return list(for_caller(flat(_evaluator().known(value, is_data=True))))


def flat(array: Contents) -> tuple[Any, ...]:
    return tuple((array.astype(float) if dtypes.is_float(array.dtype.name) else array).ravel().tolist())
