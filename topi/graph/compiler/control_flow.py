"""`cond`, `while_loop` and `scan`, on trees of arrays. Outside a trace, each runs under `jit`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from genericfunc import ArgumentError, InvalidValueError
from schedules.ir.expr import Expr
from targets.runtime.arrays import view_of
from topi.core.pytree import leaves_like, tree_map
from topi.core.shapes import same_shape, same_size
from topi.core.tracer import Tracer, intercepted_by
from topi.errors import ShapeError
from topi.graph.compiler.jit import Jitted
from topi.graph.ir import control
from topi.graph.ir.control import Block, Trip, recorder_in_charge
from topi.graph.ir.nodes import Value, type_text
from topi.graph.ir.trace import Recorder
from topi.methods import Traced, kind_of, unboxed
from topi.ops import creation, elementwise, indexing, manipulation, views
from topi.ops.parameters import integer

Function = Callable[..., Any]


def cond(pred: Any, true_fn: Function, false_fn: Function, *operands: Any) -> Any:
    """``true_fn(*operands)`` if the one element of `pred` is true, and else ``false_fn(*operands)``.

    Both must give the same tree of shapes and dtypes, and only one of them runs.
    """
    _check_callable(true_fn=true_fn, false_fn=false_fn)
    return _cond(np.asarray(pred) if isinstance(pred, bool | np.bool_) else pred, true_fn, false_fn, operands)


def while_loop(cond_fn: Function, body_fn: Function, init: Any) -> Any:
    """Replaces a state by ``body_fn(state)`` for as long as ``cond_fn(state)`` is true, and gives the last.

    The state is arrays and numbers in tuples, lists and dicts. It starts as `init`, and keeps its shapes and dtypes.
    """
    _check_callable(cond_fn=cond_fn, body_fn=body_fn)
    return _while_loop(cond_fn, body_fn, init)


def scan(fn: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False) -> Any:
    """Calls ``state, y = fn(state, x)`` for each `x` along the first axis of `xs`. It gives the last state and all `y`.

    Each of those is a tree of arrays, or None. With no `xs`, it takes `length` steps. `reverse` starts from the end.
    """
    _check_callable(fn=fn)
    return _scan(fn, init, xs, length, bool(reverse))


def _jitted(function: Function) -> Jitted:
    """Messages then name the public function."""
    function.__name__ = function.__name__.lstrip("_")
    return Jitted(function)


@_jitted
def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: tuple[Any, ...]) -> Any:
    test = _as_test(pred, "The condition of cond")
    if (recorder := recorder_in_charge()) is None:
        given = tree_map(lambda leaf: _arguments(_copies([leaf]))[0], operands)
        result = (true_fn if control.is_true(test) else false_fn)(*given)
        return _filled(result, [_as_array(leaf, None) for leaf in _leaves(result, "The result of cond")])
    arrays = [recorder.value_of(leaf) for leaf in leaves_like(operands, operands) if _is_array(leaf)]
    blocks, results = [Block(name, arrays, has_own_sizes=False) for name in ("then", "else")], []
    for block, function in zip(blocks, (true_fn, false_fn), strict=True):
        with block.active():
            results.append(function(*_with_arrays(operands, _arguments(block.inputs))))
    leaves = [_leaves(result, "The result of false_fn", results[0], "that of true_fn") for result in results]
    graphs = []
    for block, own, others in zip(blocks, leaves, leaves[::-1], strict=True):
        with block.active():
            made = [
                _as_array(leaf, other if _is_array(other) else None)
                for leaf, other in zip(own, others, strict=True)
            ]
        graphs.append(block.graph(made))
    _check_types(graphs[0].outputs, graphs[1].outputs, "true_fn gives {} where false_fn gives {}.")
    return _filled(results[0], control.record_branch(test, graphs, arrays, has_own_sizes=False))


@_jitted
def _while_loop(cond_fn: Function, body_fn: Function, init: Any) -> Any:
    return _Loop(lambda state, _: (body_fn(state), None), "body_fn", init, None, None, cond_fn).run()[0]


@_jitted
def _scan(fn: Function, init: Any, xs: Any, length: Any, reverse: bool) -> Any:
    arrays = _leaves(xs, "xs")
    if not all(_is_array(x) and x.ndim for x in arrays):
        raise ArgumentError("scan runs along the first axis of each array in xs, so each must have one.")
    lengths = [*([] if length is None else [integer(length, "length")]), *(x.shape[0] for x in arrays)]
    if not lengths:
        raise ArgumentError("scan needs xs, or length=.")
    if not all(same_size(other, lengths[0]) for other in lengths[1:]):
        raise ShapeError(f"In scan, length= and the first axes of xs must agree, and they are {lengths}.")
    if not arrays and lengths[0] < 0:
        raise InvalidValueError(f"scan cannot take {length} steps.")

    def step(state: Any, x: Any) -> Any:
        if not isinstance(result := fn(state, x), tuple | list) or len(result) != 2:
            raise ArgumentError(
                "The function of scan must return a pair: the next state, and a result or None."
            )
        return result

    def turned(tree: Any) -> Any:
        return _filled(tree, [views.flip(x, 0) for x in _leaves(tree, "xs")]) if reverse else tree

    state, ys = _Loop(step, "fn", init, turned(xs), lengths[-1]).run()
    return state, turned(ys)


@attrs.frozen
class _Loop:
    """A user's functions, on the leaves of the trees. `run` gives the last state and the stacked results."""

    step: Function
    name: str
    init: Any
    xs: Any
    length: Any
    test: Function | None = None
    _results: list[Any] = attrs.field(init=False, factory=lambda: [None])
    """Has the tree that the latest trip gave beside its state."""

    def run(self) -> tuple[Any, Any]:
        first, scanned = _leaves(self.init, "init"), _leaves(self.xs, "xs")
        leaves = self._recorded(first, scanned) if recorder_in_charge() else self._in_python(first, scanned)
        return _filled(self.init, leaves[: len(first)]), _filled(self._results[0], leaves[len(first) :])

    def _advance(self, state: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        given = _filled(self.init, _arguments(state)), _filled(self.xs, _arguments(rows))
        new, self._results[0] = self.step(*given)
        new = _leaves(new, f"The state that {self.name} gives", self.init, "init")
        return new, _leaves(self._results[0], f"The result of {self.name}")

    def _goes_on(self, state: Sequence[Any]) -> Any:
        if self.test is None:
            return None
        return _as_test(self.test(_filled(self.init, _arguments(_copies(state)))), "The result of cond_fn")

    def _kept(self, state: Sequence[Any], new: Sequence[Any]) -> list[Any]:
        """`new`, which must have the types of the arrays in `state`."""
        new = [_as_array(leaf, old) if _is_array(old) else leaf for leaf, old in zip(new, state, strict=True)]
        _check_types(
            state, new, f"The state of a loop must keep its type, and {self.name} turns {{}} into {{}}."
        )
        return new

    def _trial(self, state: Sequence[Any], scanned: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Traces a trip, and keeps none of it."""
        types = [Value("state", leaf.shape, leaf.dtype) for leaf in state if _is_array(leaf)]
        rows = [Value("row", x.shape[1:], x.dtype) for x in scanned]
        with (block := Block("trial", [*types, *rows], has_own_sizes=False)).active():
            return self._advance(_with_arrays(list(state), block.inputs), block.inputs[len(types) :])

    def _settled(self, state: list[Any], scanned: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Gives each Python number the dtype that trips make of it.

        If some stay numbers, as a counter does, the second result has the types of what a trip gives with those.
        """
        while any(map(_is_weak, state)):
            try:
                new, rows = self._trial(state, scanned)
            except Exception:  # A real mistake shows again in the real trace.
                break
            if not any(_is_weak(old) and _is_array(leaf) for old, leaf in zip(state, new, strict=True)):
                return state, [*new, *rows]
            state = [
                _as_array(old, leaf) if _is_array(leaf) else old for old, leaf in zip(state, new, strict=True)
            ]
        return state, []

    def _recorded(self, first: list[Any], scanned: Sequence[Any]) -> list[Any]:
        first, types = self._settled(first, scanned)
        # A number that a trip turns into a float must be one from the start.
        first = [
            _as_array(float(old) if _is_weak(old) and isinstance(new, float) else old, None)
            for old, new in zip(first, types or first, strict=False)
        ]

        def body(counter: object, state: Sequence[Any], rows: Sequence[Any]) -> Trip:
            made = list(itertools.chain(*self._advance(state, rows)))
            for at, typed in enumerate(types):  # The array that holds a counter must widen nothing.
                if _is_array(typed) and _is_array(made[at]) and typed.dtype != made[at].dtype:
                    made[at] = elementwise.astype(made[at], typed.dtype.name)
            new = self._kept(state, made[: len(state)])
            return Trip(self._goes_on(new), new, [_as_array(leaf, None) for leaf in made[len(state) :]])

        return control.record_loop(
            body, self._goes_on(first), self.length, first, scanned, has_own_sizes=False
        )

    def _in_python(self, first: list[Any], scanned: Sequence[Any]) -> list[Any]:
        """A Python number stays one until a trip makes an array of it, so no trip is run just to find types."""
        stacked: list[list[Any]] = []

        def body(counter: object, state: Sequence[Any], rows: Sequence[Any]) -> Trip:
            new, made = self._advance(_copies(state), _copies(rows))
            stacked.append(_copies(made))
            return Trip(self._goes_on(new := self._kept(state, _typed(new))), new)

        state = control.run_loop(
            body, self._goes_on(first), self.length, _copies(_typed(first)), scanned, list
        )
        stacks = [
            manipulation.stack(
                [_as_array(leaf, column[-1] if _is_array(column[-1]) else None) for leaf in column]
            )
            for column in map(_typed, zip(*stacked, strict=True))
        ]
        if not stacked and self.test is None:
            with intercepted_by(()), Recorder([]).active():
                rows = [_as_array(y, None) for y in self._trial(self._settled(state, scanned)[0], scanned)[1]]
            stacks = [creation.zeros((0, *y.shape), y.dtype.name) for y in rows]
        return [*(_as_array(leaf, None) for leaf in state), *stacks]


def _check_callable(**functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise ArgumentError(f"{name!r} must be a function, not {type(function).__name__}.")


def _is_array(leaf: object) -> bool:
    return issubclass(type(leaf), Tracer) or view_of(leaf) is not None


def _leaves(tree: Any, what: str, model: Any = ..., other: str = "") -> list[Any]:
    """The arrays and numbers in `tree`, in the order of those in `model`. None is no leaf."""
    try:
        found = leaves_like(tree if model is ... else model, tree)
    except ValueError:
        shown = [tree_map(lambda leaf: None if leaf is None else ..., each) for each in (tree, model)]
        raise ArgumentError(
            f"{what} is {shown[0]}, and {other} is {shown[1]}.".replace("Ellipsis", "_")
        ) from None
    for leaf in found:
        if not (_is_array(leaf) or isinstance(leaf, int | float | np.generic | Expr)):
            raise ArgumentError(
                f"{what} must be arrays and numbers in tuples, lists and dicts, not {type(leaf).__name__}."
            )
    return found


def _filled(tree: Any, leaves: Sequence[Any]) -> Any:
    supply = iter(leaves)
    return tree_map(lambda leaf: None if leaf is None else next(supply), tree)


def _with_arrays(tree: Any, arrays: Sequence[Any]) -> Any:
    supply = iter(arrays)
    return tree_map(lambda leaf: next(supply) if _is_array(leaf) else leaf, tree)


def _as_array(leaf: Any, like: Any) -> Any:
    """A Python number is weak, so it takes the dtype of `like` if that is of its kind or a later one."""
    if _is_array(leaf):
        return leaf
    own = np.dtype(bool if isinstance(leaf, bool) else float if isinstance(leaf, float) else int)
    is_weak = like is not None and not isinstance(leaf, np.generic) and kind_of(own) <= kind_of(like.dtype)
    return creation.full((), leaf, like.dtype.name if is_weak else None)


def _is_weak(leaf: object) -> bool:
    return not (_is_array(leaf) or isinstance(leaf, bool | np.generic))


def _typed(leaves: Sequence[Any]) -> list[Any]:
    """With an array in place of each that has a dtype of its own."""
    return [leaf if _is_weak(leaf) else _as_array(leaf, None) for leaf in leaves]


def _copies(leaves: Sequence[Any]) -> list[Any]:
    """A body may write to its arguments, and the caller does not see that."""
    return [elementwise.astype(leaf, leaf.dtype.name) if _is_array(leaf) else leaf for leaf in leaves]


def _arguments(leaves: Sequence[Any]) -> list[Any]:
    """An array with no axes acts as a scalar, which ``+=`` replaces and does not change."""
    return [leaf._own(leaf) if isinstance(leaf, Traced) else unboxed(leaf) for leaf in leaves]


def _as_test(value: Any, what: str) -> Any:
    if not (_is_array(value) or isinstance(value, int | float | np.generic | Expr)):
        raise ArgumentError(f"{what} must be an array of one element, not {type(value).__name__}.")
    value = _as_array(value, None)
    if not all(same_size(size, 1) for size in value.shape):
        raise ShapeError(
            f"{what} must have one element, not the shape {value.shape}. Reduce it with topi.any or topi.all."
        )
    value = indexing.slice(value, (0,) * value.ndim) if value.ndim else value
    return value if value.dtype == bool else elementwise.not_equal(value, 0)


def _check_types(first: Sequence[Any], second: Sequence[Any], message: str) -> None:
    for at, (a, b) in enumerate(zip(first, second, strict=True)):
        if _is_array(a) and (a.dtype != b.dtype or not same_shape(a.shape, b.shape)):
            where = f" It is array {at} of {len(first)}, counted from 0." * (len(first) > 1)
            error = ShapeError if a.dtype == b.dtype else ArgumentError
            raise error(message.format(type_text(a.dtype, a.shape), type_text(b.dtype, b.shape)) + where)
