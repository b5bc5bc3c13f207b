"""Takes the gradient of one call's result back to its arrays: finds the rule, runs it and fits what it gives."""

import functools
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from genericfunc import Target, scope
from genericfunc.tracing import GenericCall, record
from schedules.ir import dtypes
from targets.runtime.arrays import view_of
from topi.array import Array
from topi.core.arguments import Arguments
from topi.core.calling import takes_options, without_unknown_defaults
from topi.core.operator import Operator
from topi.core.shapes import same_shape, written_alike
from topi.core.tracer import Tracer, interceptors
from topi.errors import GradientError
from topi.ops import elementwise, reductions, views
from topi.state.tracking import to_trace


def own(array: Any) -> Any:
    """Wraps `array`, if need be, so that Python's operators on it call topi's."""
    return array if isinstance(array, Array | Tracer) or (view := view_of(array)) is None else Array(view)


def is_float(array: Any) -> bool:
    return dtypes.is_float(array.dtype.name)


def pulled_back(
    operator: Operator, gradient: Any, result: Any, call: Arguments, wanted: Sequence[bool]
) -> list[Any]:
    """Returns the gradient of each array of the call, or None if it has none or that is not wanted."""
    key, rule = _rule_of(operator, target := _target_of(call), call.kwargs)
    record(GenericCall(f"{operator.name}.gradient", target, key, rule))
    options = without_unknown_defaults(rule, operator.signature, call.kwargs)
    parts = _for_each_array(operator, to_trace(rule)(gradient, result, *call.args, **options), call)
    return [
        _fitted(operator, part() if callable(part) else part, array) if is_wanted else None
        for part, array, is_wanted in zip(parts, call.arrays, wanted, strict=True)
    ]


def _rule_of(operator: Operator, target: Target, kwargs: Mapping[str, Any]) -> tuple[str | None, Any]:
    """Returns the key and the function of the best rule for this target that takes the call's options."""
    for key, registered in operator.gradients_for(target):
        if takes_options(operator.signature, kwargs, registered):
            return key, registered
    # The rules import every family of operators, which is slow, so they load when one is first needed.
    if (rule := importlib.import_module("topi.autodiff.rules").RULES.get(operator)) is None:
        raise GradientError(
            f"{operator.name} has no gradient rule for the target '{target}'. "
            f"Give it one with {operator.__name__}.register_gradient."
        )
    return None, rule


def _refuse(operator: Operator, fault: str) -> NoReturn:
    raise GradientError(f"The gradient rule of {operator.name} {fault}.")


def _target_of(call: Arguments) -> Target:
    captures = [outer.target for outer in interceptors.get() if outer.target is not None]
    arrays = list(call.arrays)
    while any(hasattr(array, "primal") for array in arrays):
        arrays = [own(getattr(array, "primal", array)) for array in arrays]
    homes = [array.device.target for array in arrays if isinstance(array, Array) and not array.device.is_host]
    placed = next(iter([*captures, *homes]), None)
    return scope.entered_target() or placed or scope.current_target() or Target("cpu")


def _for_each_array(operator: Operator, given: Any, call: Arguments) -> list[Any]:
    if given is None:
        return [None] * len(call.arrays)
    if not isinstance(given, Mapping):
        return _counted(operator, given, len(call.arrays), "its call")
    parameters = operator.bound(call.args, call.kwargs).arguments
    for name in given.keys() - operator.signature.parameters.keys():
        _refuse(operator, f"names {name!r}, which is no parameter")
    parts: list[Any] = []
    for name, value in parameters.items():
        if count := len(Arguments([value], {}).arrays):
            # A missing gradient is an error only if it is wanted.
            part = given.get(name, functools.partial(_refuse, operator, f"gives nothing for {name!r}"))
            is_shared = part is None or name not in given
            parts += [part] * count if is_shared else _counted(operator, part, count, repr(name))
    return parts


def _counted(operator: Operator, given: Any, count: int, holder: str) -> list[Any]:
    parts = list(given) if isinstance(given, tuple | list) else [given]
    if len(parts) != count:
        _refuse(operator, f"gave {len(parts)} gradients, and {holder} has {count} arrays")
    return parts


def _fitted(operator: Operator, gradient: Any, array: Any) -> Any:
    if gradient is None:
        return None
    given = own(gradient)
    if not issubclass(type(given), Array | Tracer):
        _refuse(operator, f"gave a {type(given).__name__}, which is no array")
    summed = unbroadcast(given, array.shape) if given.ndim >= array.ndim else given
    if not same_shape(summed.shape, array.shape):
        _refuse(operator, f"gave the shape {given.shape} for an array of {array.shape}")
    return summed if summed.dtype == array.dtype else elementwise.astype(summed, array.dtype.name)


def unbroadcast(gradient: Any, shape: Sequence[Any]) -> Any:
    """Sums over the axes along which an array of `shape` was repeated. A sum of a half type stays in float32."""
    wide = dtypes.widened(gradient.dtype.name)
    if lead := gradient.ndim - len(shape):
        gradient = reductions.sum(gradient, tuple(range(lead)), wide)
    pairs = enumerate(zip(gradient.shape, shape, strict=True))
    axes = [at for at, (has, size) in pairs if not written_alike(has, size) and written_alike(size, 1)]
    return views.expand_dims(reductions.sum(gradient, tuple(axes), wide), tuple(axes)) if axes else gradient
