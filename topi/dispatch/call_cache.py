"""The first cache: under one set of choices, an exact signature leads to a call that is ready to run."""

import copy
from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any

from genericfunc import ArgumentError, scope
from genericfunc.tracing import is_tracing, record
from targets.cache import keep
from targets.errors import UnsupportedError
from targets.runtime import native
from targets.runtime.arrays import check_writable, view_of
from topi.core.aliasing import WriteError
from topi.core.arguments import Arguments, bits_of
from topi.core.operator import Operator, in_progress
from topi.core.tracer import Tracer, interceptor_of, latest
from topi.dispatch import hooks
from topi.dispatch.explain import explanation
from topi.dispatch.explanation import OperatorCall, OperatorExplanation
from topi.dispatch.fallback import apply_policy
from topi.dispatch.implementations import is_defining
from topi.dispatch.inner_calls import call_on_tensors
from topi.dispatch.prepared import EagerCall, PreparedCall
from topi.dispatch.routing import Router, check_outs

_MOST_SIGNATURES = 512


def bind_calls(operator: Operator) -> Callable[..., Any]:
    cache = CallCache(operator)
    return cache if is_tracing() else native.call_table(cache, cache.describe)


def explain_call(operator: Operator, args: Sequence[object], kwargs: dict[str, Any]) -> OperatorExplanation:
    call = _call_of(operator, args, kwargs)
    arguments = call.arguments
    if arguments.is_lazy:
        raise ArgumentError(f"{operator.name}.explain takes one chunk, such as x.blocks[0].compute().")
    if arguments.has_tensors:
        if (taker := interceptor_of(arguments)) and (told := taker.explain(operator, arguments)):
            return told
        raise ArgumentError(f"{operator.name}.explain takes arrays, not te tensors.")
    return explanation(Router(operator, must_start=False).prepare(call), operator, arguments)


class CallCache:
    """An operator under one target in scope, one set of overrides and one state of tracing."""

    def __init__(self, operator: Operator) -> None:
        self._operator, self._router, self._is_tracing = operator, Router(operator), is_tracing()
        self._prepared: dict[Hashable, PreparedCall] = {}

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        operator, call = self._operator, _call_of(self._operator, args, kwargs)
        arguments, out = call.arguments, call.out
        has_tensors = arguments.has_tensors
        if out is not None and _is_recorded(out):
            return _recorded_into(operator, arguments, out)
        if (has_tensors or arguments.has_symbols or not arguments.arrays) and not is_defining.get():
            if arguments.is_lazy and (out is not None or call.device is not None):
                raise ArgumentError(
                    f"On Dask's arrays {operator.name} is lazy, so it takes no out= or device=."
                )
            if arguments.is_lazy:
                return hooks.map_chunks(operator, arguments)
            only_fills = out is not None and not (arguments.arrays or arguments.has_symbols)
            if not only_fills and (interceptor := interceptor_of(arguments)) is not None:
                if out is not None:
                    raise WriteError(
                        f"{operator.name} is being recorded, so its out= cannot be a real array."
                    )
                return interceptor.intercept(operator, _as_written(arguments))
        if has_tensors or (not arguments.arrays and out is None and is_defining.get()):
            if arguments.views or out is not None:
                raise ArgumentError(
                    f"{operator.name} was given both te tensors and arrays. Pass arrays as its inputs."
                )
            return call_on_tensors(operator, arguments)
        prepared = self._find(call)
        told = self._announce(prepared, arguments)
        try:
            return prepared.run(call)
        except UnsupportedError as error:
            if prepared.fallback is not None:
                raise
            prepared = self._router.instead(call, error)
        for calls in scope.active_traces():
            calls[:] = [traced for traced in calls if traced is not told]
        self._announce(prepared, arguments)
        return prepared.run(call)

    def describe(self, args: Sequence[object], kwargs: dict[str, Any]) -> object:
        """Answers the table in C; see `call_table`."""
        if in_progress.get():
            return NotImplemented
        call = _call_of(self._operator, args, kwargs)
        if call.device is not None or not call.arguments.arrays:
            return None
        objects = call.arguments.objects
        if objects and not all(check.guard.only_identifies for check in self._find(call).checks):
            return NotImplemented  # C would keep them alive.
        prepared = self._router.prepare(call)
        try:
            launch = prepared.table_entry(call)
        except UnsupportedError:  # Its compiler refused. The call itself then falls back.
            launch = None
        if launch is None:
            self._keep(call, prepared)
        return launch if objects else native.guarded(launch, prepared.checks)

    def _find(self, call: EagerCall) -> PreparedCall:
        prepared, objects = self._prepared.get(_signature(call)), call.arguments.objects
        if prepared is None or (prepared.checks and any(check(objects) is None for check in prepared.checks)):
            self._keep(call, prepared := self._router.prepare(call))
        return prepared

    def _keep(self, call: EagerCall, prepared: PreparedCall) -> None:
        self._prepared.pop(signature := _signature(call), None)
        if not (call.arguments.objects and prepared.selection.candidates):  # That holds the call's arguments.
            keep(self._prepared, signature, prepared, _MOST_SIGNATURES)

    def _announce(self, prepared: PreparedCall, arguments: Arguments) -> OperatorCall | None:
        """Tells the traces of the call, and the user of a fallback."""
        operator, call = self._operator, None
        if self._is_tracing:
            told = explanation(prepared, operator, arguments)
            call = OperatorCall(operator.name, prepared.asked, told.chosen.key, told.chosen.function, told)
            record(call)
        if prepared.fallback is not None:
            apply_policy(operator, prepared.asked, prepared.fallback, instead=f"'{prepared.target}'")
        return call


def _call_of(operator: Operator, args: Sequence[object], kwargs: dict[str, Any]) -> EagerCall:
    """It takes ``out=`` out of `kwargs`, and ``device=`` too unless the definition has that parameter."""
    out = kwargs.pop("out", None)
    is_placed = "device" in kwargs and "device" not in operator.signature.parameters
    device = kwargs.pop("device") if is_placed else None
    arguments = Arguments(args, kwargs)
    if out is None or arguments.has_tensors or _is_recorded(out):
        return EagerCall(arguments, device, out)
    arrays, views = out if isinstance(out, tuple | list) and out else (out,), []
    for array in arrays:
        if (view := view_of(array)) is None:
            raise ArgumentError(
                f"out= is an array, or a tuple with one for each output; not {type(array).__name__}."
            )
        check_writable(view, f"The out= of {operator.name}")
        views.append(view)
    return EagerCall(arguments, device, out, arrays, views)


def _is_recorded(out: object) -> bool:
    return any(issubclass(type(array), Tracer) for array in (out if type(out) in (tuple, list) else [out]))  # type: ignore[attr-defined]


def _recorded_into(operator: Operator, arguments: Arguments, out: Any) -> object:
    made = operator(*arguments.args, **arguments.kwargs)
    results, outs = (given if type(given) in (tuple, list) else [given] for given in (made, out))
    if not all(hasattr(type(array), "_write") and issubclass(type(array), Tracer) for array in outs):
        raise WriteError(f"{operator.name} writes to an array from outside.")
    check_outs(operator.name, results, outs)
    # One result may be a view of what another overwrites.
    results = [copy.copy(result) for result in results] if len(outs) > 1 else results
    for array, result in zip(outs, results, strict=True):
        array[...] = result
    return out


def _as_written(arguments: Arguments) -> Arguments:
    arrays = list(map(latest, arguments.arrays))
    return arguments if all(map(is_, arrays, arguments.arrays)) else Arguments(*arguments.rebuilt(arrays))


def _signature(call: EagerCall) -> Hashable:
    arguments = call.arguments
    parts = [arguments.form, call.device, in_progress.get(), *map(bits_of, arguments.numbers)]
    for view in (*arguments.views, *call.outs):
        parts += view.device, view.shape, view.strides, view.dtype
    return tuple(parts)
