"""`grad` and `value_and_grad`: functions that record another's calls, and give its gradients."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from genericfunc import ArgumentError
from genericfunc.origins import name_of
from targets.runtime.arrays import like, view_of
from targets.runtime.memory import Footprint
from topi.array import Array
from topi.autodiff.tape import Recorded, Tape, is_weak
from topi.autodiff.vjp import is_float, own
from topi.core.arguments import Arguments
from topi.core.csr import CSR, is_sparse
from topi.core.pytree import tree_map
from topi.core.tracer import Tracer, intercepted_by, interceptors, latest
from topi.errors import GradientError
from topi.ops.creation import full
from topi.ops.elementwise import positive
from topi.sparse import as_csr
from topi.state.proxy import exposed

Function = Callable[..., Any]


def grad(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    """The gradient of `function`, whose result is one float, for its positional argument `argnums`.

    That argument is an array of floats, a float or a sparse matrix, or tuples, lists and dicts of them, and the
    gradient has its form. Several `argnums` give a tuple.
    """
    both = value_and_grad(function, argnums)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[1]

    return gradient


def value_and_grad(function: Function, argnums: int | Sequence[int] = 0) -> Function:
    """Like `grad`, but the function that it returns gives a pair: the result of `function`, and its gradient."""
    if not callable(function):
        raise ArgumentError(f"Expected a function of arrays, not {function!r}.")
    numbers = list(argnums) if isinstance(argnums, tuple | list) else [argnums]
    if not numbers or any(type(number) is not int for number in numbers):
        raise ArgumentError(f"'argnums' is the position of an argument, or several, not {argnums!r}.")

    @functools.wraps(function, updated=())
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, gradients = _differentiated(function, _places(numbers, len(args)), list(args), kwargs)
        return value, tuple(gradients) if isinstance(argnums, tuple | list) else gradients[0]

    return both


def _places(numbers: Sequence[Any], count: int) -> list[int]:
    for number in numbers:
        if not -count <= number < count:
            raise ArgumentError(f"'argnums' has {number}, and the call has {count} positional arguments.")
    places = [number % count for number in numbers]
    if len(set(places)) < len(places):
        raise ArgumentError(f"'argnums' names an argument twice: {tuple(numbers)}.")
    return places


def _differentiated(
    function: Function, places: Sequence[int], args: list[Any], kwargs: dict[str, Any]
) -> tuple[Any, list[Any]]:
    for place in places:
        args[place] = _mapped(lambda leaf: leaf, args[place])  # A sparse matrix is converted only once.
    tape, inputs, given = Tape(), list[Recorded](), [args[place] for place in places]
    everything = [*args, *kwargs.values()]

    def watched(place: int, leaf: Any) -> Recorded:
        inputs.append(tape.watch_input(_checked(leaf, place, everything), is_weak(leaf)))
        return inputs[-1]

    try:
        for place in places:
            args[place] = _mapped(functools.partial(watched, place), args[place])
        with intercepted_by((*interceptors.get(), tape)):
            result = function(*args, **kwargs)
        result = latest(exposed(result))
        _check_result(function, result)
        value = tape.primal_of(result)
        found = tape.gradients(result, inputs)
    finally:
        tape.finish()
    supply = _handed_back(inputs, found)
    return value, [_mapped(lambda _: next(supply), tree) for tree in given]


def _mapped(function: Function, tree: Any) -> Any:
    """The one leaf of a sparse matrix is its values."""

    def on_leaf(leaf: Any) -> object:
        if is_sparse(leaf):
            matrix: CSR = as_csr(leaf)
            return matrix._replace(values=function(matrix.values))
        return None if leaf is None else function(leaf)

    return tree_map(on_leaf, tree, is_leaf=is_sparse)


def _checked(leaf: Any, place: int, everything: list[Any]) -> Any:
    if isinstance(leaf, float | np.floating):
        devices: list[Any] = []
        _mapped(lambda arg: devices.append(getattr(own(arg), "device", None)), everything)
        device = next((found for found in devices if not getattr(found, "is_host", True)), None)
        return full((), leaf, device=device)
    if kind := _unless_floats(leaf):
        raise GradientError(
            f"Only floats have gradients, and the argument {place} holds {kind}. "
            "Convert it, or leave it out of 'argnums'."
        )
    return leaf


def _check_result(function: Function, result: Any) -> None:
    if isinstance(result, float | np.floating):
        return
    start = f"A gradient is that of one float, and {name_of(function)} returned"
    if kind := _unless_floats(result):
        raise GradientError(f"{start} {kind}.")
    if shape := own(result).shape:
        raise GradientError(f"{start} the shape {shape}. Reduce it, as with topi.sum.")


def _unless_floats(value: Any) -> str | None:
    """Returns what it is, unless that is an array of floats."""
    if issubclass(type(array := own(value)), Array | Tracer):
        return None if is_float(array) else f"an array of {array.dtype}"
    return str(value.__class__.__name__)


def _handed_back(inputs: Sequence[Recorded], gradients: Sequence[Any]) -> Iterator[Any]:
    """Yields each gradient as the kind of array that its input is, in writable memory of its own."""
    buffers, footprint = set[int](), Footprint()
    for watched, gradient in zip(inputs, gradients, strict=True):
        if isinstance(gradient, Tracer):
            base = id(gradient._interceptor().aliases.base_of(gradient))
            gradient = positive(gradient) if base in buffers else gradient
            buffers.add(base)
        if isinstance(gradient, Tracer) or (view := view_of(gradient)) is None:
            yield gradient
            continue
        if not view.is_dense or not footprint.add(view):
            (view,) = Arguments([positive(gradient)], {}).views
        yield Array(view) if isinstance(watched.primal, Tracer) else like(watched.primal, view)
