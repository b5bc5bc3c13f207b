"""What a converter can know of a value's data while the graph is being recorded.

Constants are folded, and small arrays that come from sizes are worked out as expressions, through the
definitions of whichever operators made them. Anything else is measured as the graph runs, which gives new
symbolic sizes. A converter that needs their very values ends the trace, and a later one has them as hints.
"""

import collections
import copy
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes, speculation
from schedules.ir.expr import Call, Const, Expr, Read, Reduce, Var, walk
from schedules.ir.operations import call, cast
from schedules.ir.polynomial import Polynomial
from schedules.ir.promotion import convert
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import for_caller
from schedules.te.tensor import Size, operations_behind, plain
from topi.errors import ShapeError
from topi.graph.ir import control, trace
from topi.graph.ir.nodes import Node, Value, variables_of
from topi.graph.ir.trace import Recorder
from topi.graph.ir.variants import INLINE, Hints
from topi.graph.transforms.fold import FoldingBudget, folded
from topi.onnx.limits import MOST_NUMBERS, is_too_long
from topi.ops import creation, elementwise, manipulation
from topi.ops.declaring import internal
from topi.ops.stages import made

Number = Size | float
Contents = npt.NDArray[np.generic]
"""The elements of a value: numbers, or else objects among which are symbolic sizes."""

MOST_ELEMENTS = 64
"""The largest array that is evaluated as expressions."""

_SIZE_TYPES = ("int64", "int32")
_AS_FOR_SIZES = {"trunc_divide": "floor_divide", "fmod": "remainder"}
_OUTSIDE = "outside"
_MOVERS = (manipulation.concat, manipulation.stack)


class NeedsDataError(Exception):
    """A converter has to know the elements of `value`. A hint with this key would give them."""

    def __init__(self, value: Value, key: str) -> None:
        self.value, self.key = value, key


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
    """`hints` are what a call has found, by key. With `trusts_hints` the graph is for that call, and measures none."""

    def __init__(
        self,
        recorder: Recorder,
        inputs: Sequence[Value],
        weight_bytes: int,
        hints: Hints,
        *,
        trusts_hints: bool = False,
    ) -> None:
        self._recorder, self._seen, self._allowance = recorder, 0, FoldingBudget(weight_bytes)
        self._hints, self._trusts_hints = hints, trusts_hints
        self._writers: MutableMapping[Value, Node] = {}
        self._contents: MutableMapping[Value, Contents] = {}
        self._measured: MutableMapping[int, Contents] = {}
        self._identities: dict[Hashable, int] = {}
        """Equal for values that are computed alike. Exporters repeat such work, and it is to give one size."""
        self._inputs, self._sizes = (
            set(inputs),
            variables_of(size for value in inputs for size in value.shape),
        )
        self._bound, self._is_nested, self._has_guessed = set(self._sizes), False, False
        self._keys: Iterator[str] = iter(())
        self._count: Var | None = None

    def start_node(self, place: int) -> None:
        self._keys = (f"{place}.{at}" for at in itertools.count())

    def nested(self, recorder: Recorder) -> "PartialEvaluator":
        """For a body. What it measures holds only inside that, and no hint reaches it."""
        self._catch_up()
        inner = copy.copy(self)
        inner._recorder, inner._seen, inner._is_nested, inner._trusts_hints, inner._count = (
            recorder,
            0,
            True,
            False,
            None,
        )
        inner._writers, inner._contents, inner._measured = (
            collections.ChainMap({}, known) for known in (self._writers, self._contents, self._measured)
        )
        return inner

    @property
    def inlines(self) -> bool:
        return INLINE.keys() <= self._hints.keys()

    @property
    def is_guessing(self) -> bool:
        """Whether there are sizes from data of which a later trace could know more."""
        controls = (node.control for node in self._recorder.nodes if node.control)
        return self._has_guessed or any(control.bodies and control.sizes for control in controls)

    def count(self) -> Var:
        self._count = control.count() if self._count is None else self._count
        return self._count

    def listed(self, numbers: Sequence[Number], shape: Sequence[int], dtype: npt.DTypeLike) -> Value:
        if not _is_symbolic(numbers):
            return constant(_array(numbers, shape, dtype))
        value: Value = _listed(tuple(numbers), tuple(shape), np.dtype(dtype).name)
        self._contents[value] = _array(numbers, shape, dtype)
        return value

    def foreseen(self, value: Value) -> Contents | None:
        """None if it takes data to know it."""
        if not isinstance(value.size, Expr) and value.size > MOST_NUMBERS:
            raise ShapeError(
                f"{value!r} decides a shape or a branch, so it can have at most {MOST_NUMBERS:,} elements."
            )
        self._catch_up()
        order = self._dependencies(value)
        return self._held(value) if order is not None and all(map(self._evaluate, order)) else None

    def follows_from_inputs(self, value: Value) -> bool:
        """Whether the sizes of the model's inputs, and the hints, are enough to know it."""
        contents = self.foreseen(value)
        sizes = variables_of(
            size for size in (() if contents is None else flat(contents)) if isinstance(size, Expr)
        )
        return contents is not None and all(size in self._sizes and not self._is_nested for size in sizes)

    def known(self, value: Value, *, is_data: bool, needs_hint: bool = False) -> Contents:
        if (contents := self.foreseen(value)) is not None:
            return contents
        # A shape is often put together from one size in the data and others, which are then still known.
        node = self._writers.get(value)
        if node and not is_data and _only_moves(node) and all(_is_small(source) for source in node.inputs):
            for source in node.inputs:
                self.known(source, is_data=False)
            if self._evaluate(node):
                return self._held(value)
        if (identity := self._identity(value)) not in self._measured:
            self._measured[identity] = self._measure(value, needs_hint=needs_hint)
        return self._contents.setdefault(value, self._measured[identity])

    def _measure(self, value: Value, *, needs_hint: bool) -> Contents:
        shape, is_float = list(map(int, value.shape)), dtypes.is_float(value.dtype.name)
        key = "" if self._is_nested else value.name if value in self._inputs else next(self._keys)
        hint = self._hints.get(key, ()) if key and all(shape) else ()
        is_hinted = len(hint) == math.prod(shape)
        if is_hinted and (self._trusts_hints or not hint):
            return _array(hint, shape, value.dtype)
        if self._trusts_hints:
            raise NeedsDataError(value, key)
        kind, self._has_guessed = (
            dtypes.REAL if is_float else dtypes.INDEX,
            self._has_guessed or not is_hinted,
        )
        if (value.dtype.itemsize < 4 and value.dtype != bool) or value.dtype == np.uint64:
            value = elementwise.astype(value, "float32" if is_float else "int64")
        if is_hinted:
            control.measure(value, [self._variable_for(number, kind) for number in hint], key)
            return _array(hint, shape, value.dtype)
        if is_float or needs_hint:
            control.measure(value, [Var(value.name, kind, 0) for _ in range(math.prod(shape))], key)
            raise NeedsDataError(value, key)
        sizes = [control.new_size("size") for _ in range(math.prod(shape))]
        return _array(control.measure(value, sizes, key), shape, value.dtype)

    def _variable_for(self, number: Any, kind: str) -> Var:
        """The symbol's own if that has no value in the program yet; else a new one, which must be the same."""
        given = convert(number)
        if isinstance(given, Var) and given not in self._bound:
            self._bound.add(given)
            return given
        made = Var("size", kind, given.value)  # type: ignore[attr-defined]
        speculation.require(Call("equal", "bool", (made, given)))
        return made

    def _catch_up(self) -> None:
        for node in self._recorder.nodes[self._seen :]:
            self._writers.update(dict.fromkeys(node.outputs, node))
        self._seen = len(self._recorder.nodes)

    def _identity(self, value: Value) -> int:
        found, stack = self._identities, [value]
        while stack:
            node = self._writers.get(top := stack[-1])
            if (
                top not in found
                and node
                and (missing := [source for source in node.inputs if source not in found])
            ):
                stack += missing
                continue
            data = stack.pop().constant
            key: Hashable = top
            if top not in found and node:
                key = (
                    node.attributes,
                    *map(found.get, node.inputs),
                    list(map(id, node.outputs)).index(id(top)),
                )
            elif data is not None and data.size <= MOST_ELEMENTS:
                key = data.dtype, data.shape, data.tobytes()
            found.setdefault(top, found.setdefault(key, len(found)))
        return found[value]

    def _held(self, value: Value) -> Contents:
        return self._contents[value] if value.constant is None else value.constant

    def _dependencies(self, value: Value) -> list[Node] | None:
        """The nodes that are still to be worked out, in order. None if they need an input, or hold graphs."""
        order: dict[Node, None] = {}
        seen, stack = set(), [(value, False)]
        while stack:
            needed, entered = stack.pop()
            if entered:
                order[self._writers[needed]] = None
            elif needed not in seen and needed.constant is None and needed not in self._contents:
                seen.add(needed)
                if needed not in self._writers or self._writers[needed].control:
                    return None
                stack += [(needed, True), *((earlier, False) for earlier in self._writers[needed].inputs)]
        return list(order)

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
        simplify = Simplifier(
            Ranges().assuming(*(size >= 0 for size in self._sizes | speculation.variables()))
        )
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


def _only_moves(node: Node) -> bool:
    is_plain = all(not dtypes.is_float(value.dtype.name) for value in (*node.inputs, *node.outputs))
    return (
        node.operator.gives_views
        or node.operator in _MOVERS
        or (is_plain and node.operator is elementwise.astype)
    )


def _is_small(value: Value) -> bool:
    return not isinstance(value.size, Expr) and value.size <= MOST_ELEMENTS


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


def decided(value: Value) -> list[Any]:
    """As `measured`, for what must not be guessed at, such as the condition of a loop that is being unrolled."""
    return list(flat(_evaluator().known(value, is_data=True, needs_hint=True)))


def foreseen(value: Value) -> list[Any] | None:
    """As `numbers`, or None if that would take data."""
    contents = _evaluator().foreseen(value)
    return None if contents is None else list(flat(contents))


def follows_from_inputs(value: Value) -> bool:
    return _evaluator().follows_from_inputs(value)


def inlines() -> bool:
    """Whether branches and loops are to be recorded in place."""
    return _evaluator().inlines


def fresh_number() -> Value:
    """An integer that differs in each call, and in each trip of a loop."""
    return creation.full((), _evaluator().count(), "int64")  # type: ignore[no-any-return]


def flat(array: Contents) -> tuple[Any, ...]:
    return tuple((array.astype(float) if dtypes.is_float(array.dtype.name) else array).ravel().tolist())
