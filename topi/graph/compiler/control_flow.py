"""`cond`, `while_loop` and `scan`, on trees of arrays. Outside a trace, each runs under `jit`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from genericfunc import ArgumentError, InvalidValueError
from schedules.ir.expr import Expr
from targets.runtime.arrays import view_of
from topi.core.pytree import leaves_like, tree_map
from topi.core.shapes import same_shape, same_size
from topi.core.tracer import Tracer, intercepted_by, interceptors
from topi.errors import ShapeError
from topi.graph.compiler.jit import Jitted
from topi.graph.ir import control
from topi.graph.ir.control import Block, Trip, recorder_in_charge
from topi.graph.ir.nodes import Value, type_text
from topi.graph.ir.trace import Recorder
from topi.methods import kind_of
from topi.ops import creation, elementwise, indexing, views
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


@Jitted
def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: tuple[Any, ...]) -> Any:
    test = _as_test(pred, "The condition of cond")
    if (recorder := recorder_in_charge()) is None:
        given = tree_map(lambda leaf: _copy(leaf) if _is_array(leaf) else leaf, operands)
        result = (true_fn if control.is_true(test) else false_fn)(*given)
        return _filled(result, [_as_array(leaf, None) for leaf in _leaves(result, "The result of cond")])
    arrays = [recorder.value_of(leaf) for leaf in leaves_like(operands, operands) if _is_array(leaf)]
    blocks, results = [Block(name, arrays, has_own_sizes=False) for name in ("then", "else")], []
    for block, function in zip(blocks, (true_fn, false_fn), strict=True):
        with block.active():
            results.append(function(*_with_arrays(operands, block.inputs)))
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


@Jitted
def _while_loop(cond_fn: Function, body_fn: Function, init: Any) -> Any:
    def test(state: Any) -> Any:
        return _as_test(cond_fn(state), "The result of cond_fn")

    return _loop(lambda state, _: (body_fn(state), None), "body_fn", init, None, None, test)[0]


@Jitted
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

    state, ys = _loop(step, "fn", init, turned(xs), lengths[-1], None)
    return state, turned(ys)


def _loop(
    step: Function, name: str, init: Any, xs: Any, length: Any, test: Function | None
) -> tuple[Any, Any]:
    first, scanned, ys = _leaves(init, "init"), _leaves(xs, "xs"), [None]
    is_recorded = recorder_in_charge() is not None

    def advance(state: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], Any]:
        new, y = step(_filled(init, state), _filled(xs, rows))
        return _leaves(new, f"The state that {name} gives", init, "init"), y

    def body(counter: object, state: Sequence[Any], rows: Sequence[Any]) -> Trip:
        new, ys[0] = advance(
            *((state, rows) if recorder_in_charge() else (list(map(_copy, state)), list(map(_copy, rows))))
        )
        new = list(map(_as_array, new, state))
        _check_types(state, new, f"The state of a loop must keep its type, and {name} turns {{}} into {{}}.")
        made = [_as_array(leaf, None) for leaf in _leaves(ys[0], f"The result of {name}")]
        return Trip(test and test(_filled(init, new)), new, made)

    def trial(state: Sequence[Any], action: Function) -> Any:
        """Traces a trip, and keeps none of it."""
        with contextlib.ExitStack() as stack:
            if not is_recorded:
                stack.enter_context(intercepted_by(()))
                stack.enter_context(Recorder([]).active())
            types = [Value("state", leaf.shape, leaf.dtype) for leaf in state if _is_array(leaf)]
            block = Block(
                "trial", [*types, *(Value("row", x.shape[1:], x.dtype) for x in scanned)], has_own_sizes=False
            )
            stack.enter_context(block.active())
            return action(_with_arrays(list(state), block.inputs), block.inputs[len(types) :])

    like: Sequence[Any] = [None] * len(first)
    if not all(_is_array(leaf) or isinstance(leaf, bool | np.generic) for leaf in first):
        # A Python number takes the dtype that a trip makes of it. A real mistake shows again in the real trace.
        with contextlib.suppress(Exception):
            like = trial(first, advance)[0] if is_recorded or not interceptors.get()[1:] else like
    state = [
        _as_array(leaf, other if _is_array(other) else None) for leaf, other in zip(first, like, strict=True)
    ]
    go = test and test(_filled(init, state))
    if is_recorded:
        results = control.record_loop(body, go, length, state, scanned, has_own_sizes=False)
    else:

        def row_types() -> list[Any]:
            return [] if test else [(y.shape, y.dtype) for y in trial(state, functools.partial(body, 0)).rows]

        results = control.run_loop(body, go, length, list(map(_copy, state)), scanned, row_types)
    return _filled(init, results[: len(state)]), _filled(ys[0], results[len(state) :])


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


def _copy(array: Any) -> Any:
    """A body may write to its arguments, and the caller does not see that."""
    return elementwise.astype(array, array.dtype.name)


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
        if a.dtype != b.dtype or not same_shape(a.shape, b.shape):
            where = f" It is array {at} of {len(first)}, counted from 0." * (len(first) > 1)
            error = ShapeError if a.dtype == b.dtype else ArgumentError
            raise error(message.format(type_text(a.dtype, a.shape), type_text(b.dtype, b.shape)) + where)
