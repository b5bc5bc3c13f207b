"""The first cache: under one set of choices, an exact signature leads to a call that is ready to run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import is_
from typing import Any

from genericfunc import ArgumentError, scope
from genericfunc.tracing import is_tracing, record
from targets.cache import keep
from targets.errors import UnsupportedError
from targets.runtime import native
from targets.runtime.arrays import check_writable, hand_back, like, view_of
from targets.runtime.device import View
from targets.runtime.host import HOST
from targets.runtime.pytorch import is_tensor_type
from topi.core.arguments import Arguments, adapt_sparse, bits_of
from topi.core.operator import Operator, in_progress
from topi.core.tracer import interceptor_of, latest
from topi.dispatch import hooks
from topi.dispatch.explain import explanation
from topi.dispatch.explanation import OperatorCall, OperatorExplanation
from topi.dispatch.fallback import apply_policy
from topi.dispatch.implementations import is_defining, pack
from topi.dispatch.inner_calls import call_on_tensors
from topi.dispatch.prepared import PreparedCall
from topi.dispatch.routing import Router

MOST_SIGNATURES = 512


def bind_calls(operator: Operator) -> Callable[..., Any]:
    cache = CallCache(operator)
    return cache if is_tracing() else native.call_table(cache, cache.native)


class CallCache:
    """An operator under one target in scope, one set of overrides and one state of tracing."""

    def __init__(self, operator: Operator) -> None:
        self._operator, self._is_tracing = operator, is_tracing()
        self._takes_device = "device" in operator.signature.parameters
        self._out_label = f"The out= of {operator.name}"
        self._router = Router(operator)
        self._prepared: dict[Hashable, PreparedCall] = {}

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        device = kwargs.pop("device", None) if kwargs and not self._takes_device else None
        arguments = Arguments(args, kwargs)
        if (arguments.has_tensors or arguments.has_symbols or not arguments.arrays) and not is_defining.get():
            if arguments.is_lazy:
                return self._lazily(arguments, out, device)
            interceptor = interceptor_of(arguments)
            if out is not None and not (arguments.arrays or arguments.has_symbols):
                interceptor = None  # It fills a real array with a number.
            if interceptor is not None and out is not None:
                raise ArgumentError(f"{self._operator.name} is being recorded, so it takes no out=.")
            if interceptor is not None:
                return interceptor.intercept(self._operator, _as_written(arguments))
        if arguments.has_tensors or (not arguments.arrays and out is None and is_defining.get()):
            if arguments.views or out is not None:
                raise ArgumentError(
                    f"{self._operator.name} was given both te tensors and arrays. Pass arrays as its inputs."
                )
            return call_on_tensors(self._operator, arguments)
        if arguments.sparse:
            adapt_sparse(arguments)
        given, outs = ((), ()) if out is None else self._outs(out)
        prepared = self._find(arguments, outs, device)
        told = (
            self._announce(prepared, arguments) if self._is_tracing or prepared.fallback is not None else None
        )
        try:
            return self._run(prepared, arguments, given, outs, device)
        except UnsupportedError as error:
            prepared = self._router.instead_of(prepared, error, arguments, outs)
        for calls in scope.active_traces():
            calls[:] = [call for call in calls if call is not told]
        self._announce(prepared, arguments)
        return self._run(prepared, arguments, given, outs, device)

    def explain(self, args: Sequence[Any], kwargs: dict[str, Any]) -> OperatorExplanation:
        outs = self._outs(kwargs.pop("out", None))[1]
        device = None if self._takes_device else kwargs.pop("device", None)
        arguments = Arguments(args, kwargs)
        if arguments.is_lazy:
            raise ArgumentError(
                f"{self._operator.name}.explain takes one chunk, such as x.blocks[0].compute()."
            )
        if arguments.has_tensors:
            if (taker := interceptor_of(arguments)) and (told := taker.explain(self._operator, arguments)):
                return told
            raise ArgumentError(f"{self._operator.name}.explain takes arrays, not te tensors.")
        prepared = Router(self._operator, must_start=False).prepare(arguments, outs, device)
        return explanation(prepared, self._operator, arguments)

    def native(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Answers the table in C; see `call_table`."""
        if in_progress.get():
            return NotImplemented
        if "device" in kwargs and not self._takes_device:
            return None
        out = kwargs.pop("out", None)
        arguments, (given, outs) = Arguments(args, kwargs), self._outs(out)
        if not arguments.arrays or any(
            is_tensor_type(type(array)) for array in given
        ):  # Autograd counts writes.
            return None
        if arguments.objects and not all(
            check.guard.only_identifies for check in self._find(arguments, outs, None).checks
        ):
            return NotImplemented  # C would keep them alive.
        prepared = self._router.prepare(arguments, outs)
        # C gives `out` back as it came.
        container = prepared.work.compiled.results.container
        is_packed = out is None or (type(out) is container if container else given[0] is out)
        launch = prepared.table_entry(arguments, outs) if is_packed else None
        if launch is None:
            self._keep(_signature(arguments, outs, None), prepared, arguments)
        return launch if arguments.objects else native.guarded(launch, prepared.checks)

    def _lazily(self, arguments: Arguments, out: Any, device: Any) -> Any:
        if out is not None or device is not None:
            raise ArgumentError(
                f"On Dask's arrays {self._operator.name} is lazy, so it takes no out= or device=."
            )
        return hooks.map_chunks(self._operator, arguments)

    def _find(self, arguments: Arguments, outs: Sequence[View], device: Any) -> PreparedCall:
        signature = _signature(arguments, outs, device)
        prepared = self._prepared.get(signature)
        if prepared is None or (prepared.checks and not prepared.holds(arguments.objects)):
            self._keep(signature, prepared := self._router.prepare(arguments, outs, device), arguments)
        return prepared

    def _keep(self, signature: Hashable, prepared: PreparedCall, arguments: Arguments) -> None:
        self._prepared.pop(signature, None)
        if not (arguments.objects and prepared.selection.candidates):  # That holds the call's arguments.
            keep(self._prepared, signature, prepared, MOST_SIGNATURES)

    def _announce(self, prepared: PreparedCall, arguments: Arguments) -> OperatorCall | None:
        operator, call = self._operator, None
        if self._is_tracing:
            told = explanation(prepared, operator, arguments)
            record(
                call := OperatorCall(
                    operator.name, prepared.asked, told.chosen.key, told.chosen.function, told
                )
            )
        if prepared.fallback is not None:
            apply_policy(operator, prepared.asked, prepared.fallback, instead=f"'{prepared.target}'")
        return call

    def _run(
        self,
        prepared: PreparedCall,
        arguments: Arguments,
        given: Sequence[Any],
        outs: Sequence[View],
        device: Any,
    ) -> Any:
        if prepared.home is HOST:
            return _results(prepared, arguments, given, outs, device)
        # The results are made inside too, so that they belong to the caller's queue.
        with prepared.home.ordered([*arguments.views, *outs]):
            results = _results(prepared, arguments, given, outs, device)
        if (shortcut := prepared.home.shortcut) is not None and shortcut.array_type not in native.adapters:
            native.adapters[shortcut.array_type] = native.Adapter(shortcut.signature, is_on_device=True)
        return results

    def _outs(self, out: Any) -> tuple[Sequence[Any], Sequence[View]]:
        given = () if out is None else out if isinstance(out, tuple | list) and out else (out,)
        views = []
        for array in given:
            if (view := view_of(array)) is None:
                raise ArgumentError(
                    f"out= is an array, or a tuple with one for each output; not {type(array).__name__}."
                )
            check_writable(view, self._out_label)
            views.append(view)
        return given, views


def _as_written(arguments: Arguments) -> Arguments:
    arrays = list(map(latest, arguments.arrays))
    return arguments if all(map(is_, arrays, arguments.arrays)) else Arguments(*arguments.rebuilt(arrays))


def _signature(arguments: Arguments, outs: Sequence[View], device: Any) -> Hashable:
    parts = [arguments.form, device, in_progress.get(), *map(bits_of, arguments.numbers)]
    for view in (*arguments.views, *outs):
        parts += view.device, view.shape, view.strides, view.dtype
    return tuple(parts)


def _results(
    prepared: PreparedCall, arguments: Arguments, given: Sequence[Any], outs: Sequence[View], device: Any
) -> Any:
    views, container = prepared.run(arguments.views, outs), prepared.work.compiled.results.container
    if given:
        for array, view in zip(given, outs, strict=True):
            hand_back(array, view)
        return pack(container, given)
    if arguments.arrays:
        example = arguments.arrays[0]
        if container is None:
            return like(example, views[0])
        return pack(container, [like(example, view) for view in views])
    return pack(container, [HOST.wrap(view) if device is None else hooks.make_array(view) for view in views])
