"""The first cache: under one set of choices, an exact signature leads to a call that is ready to run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from genericfunc import ArgumentError, InvalidValueError, Target, scope
from genericfunc.tracing import is_tracing, record
from targets.arrays import device_for, hand_back, is_writable, like, view_of
from targets.device import Device, View
from targets.host import HOST
from topi.eager import native
from topi.eager.falling_back import apply_policy
from topi.eager.ready import Ready, prepare
from topi.eager.records import OperatorCall, OperatorExplanation
from topi.eager.variants import keep
from topi.operators.arguments import Arguments, bits_of
from topi.operators.implementations import is_defining

if TYPE_CHECKING:
    from topi.operators.definition import Operator

MOST_SIGNATURES = 512

_warned: weakref.WeakKeyDictionary[Operator, set[Target]] = weakref.WeakKeyDictionary()


def bind_site(operator: Operator) -> Callable[..., Any]:
    site = Site(operator)
    return site if is_tracing() else native.in_front_of(site, site.native)


class Site:
    """An operator under one target in scope, one set of overrides and one state of tracing."""

    def __init__(self, operator: Operator) -> None:
        self._operator, self._is_tracing = operator, is_tracing()
        self._entered, self._default = scope.entered_target(), scope.current_target()
        self._takes_device = "device" in operator.signature.parameters
        self._ready: dict[Hashable, Ready] = {}

    def __call__(self, /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        operator = self._operator
        device = None if self._takes_device else kwargs.pop("device", None)
        arguments = Arguments(args, kwargs)
        if arguments.has_tensors or (not arguments.arrays and out is None and is_defining.get()):
            if arguments.views or out is not None:
                raise ArgumentError(
                    f"{operator.name} was given both te tensors and arrays. Pass arrays as its inputs."
                )
            return operator.on_tensors(arguments)
        given, outs = self._outs(out)
        ready = self._find(arguments, outs, device)
        if self._is_tracing:
            told = ready.explanation(operator, arguments)
            record(OperatorCall(operator.name, ready.asked, told.chosen.key, told.chosen.function, told))
        if ready.fallback is not None:
            warned = _warned.setdefault(operator, set())
            apply_policy(operator.name, ready.asked, ready.fallback, warned, instead=f"'{ready.target}'")
        results = ready.run(arguments.views, outs)
        if out is not None:
            for array, view in zip(given, outs, strict=True):
                hand_back(array, view)
            return out
        if arguments.arrays:
            return ready.work.compiled.results.packed([like(arguments.arrays[0], view) for view in results])
        from topi.array import Array  # Its methods are operators.

        return ready.work.compiled.results.packed(
            [HOST.wrap(view) if device is None else Array(view) for view in results]
        )

    def explain(self, args: Sequence[Any], kwargs: dict[str, Any]) -> OperatorExplanation:
        outs = self._outs(kwargs.pop("out", None))[1]
        device = None if self._takes_device else kwargs.pop("device", None)
        arguments = Arguments(args, kwargs)
        if arguments.has_tensors:
            raise ArgumentError(f"{self._operator.name}.explain takes arrays, not te tensors.")
        return self._prepare(arguments, outs, device, must_start=False).explanation(self._operator, arguments)

    def native(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The launch that C is to make for calls like this one, on NumPy's arrays; None if they need Python."""
        arguments = Arguments(args, {name: value for name, value in kwargs.items() if name != "out"})
        given, outs = self._outs(kwargs.get("out"))
        pairs = zip([*arguments.arrays, *given], [*arguments.views, *outs], strict=True)
        if (
            "device" in kwargs
            or not arguments.arrays
            or any(view.owner is not array for array, view in pairs)
        ):
            return None
        return native.launch_for(self._find(arguments, outs, None), outs)

    def _outs(self, out: Any) -> tuple[Sequence[Any], list[View]]:
        given = () if out is None else out if isinstance(out, tuple | list) else (out,)
        views = []
        for array in given or ([] if out is None else [out]):
            if (view := None if isinstance(array, np.generic) else view_of(array)) is None:
                raise ArgumentError(
                    f"out= is an array, or a tuple with one for each output; not {type(array).__name__}."
                )
            if not is_writable(array, view):
                raise InvalidValueError(f"The out= of {self._operator.name} is read-only.")
            views.append(view)
        return given, views

    def _find(self, arguments: Arguments, outs: list[View], device: Any) -> Ready:
        arrays = [(view.device, view.shape, view.strides, view.dtype) for view in (*arguments.views, *outs)]
        signature = (arguments.form, device, *arrays, *map(bits_of, arguments.numbers))
        ready: Ready | None = self._ready.get(signature)
        return ready or keep(self._ready, signature, self._prepare(arguments, outs, device), MOST_SIGNATURES)

    def _prepare(
        self, arguments: Arguments, outs: list[View], device: Any, *, must_start: bool = True
    ) -> Ready:
        entered, home = self._entered, None
        if device is not None:
            if arguments.views or outs:
                raise ArgumentError(
                    f"{self._operator.name} runs where its arrays are, so it takes no device=."
                )
            home = device if isinstance(device, Device) else device_for(Target(device), [])
            entered = home.target if isinstance(device, Device) else Target(device)
        return prepare(
            self._operator,
            arguments,
            outs,
            entered=entered,
            default=self._default,
            home=home,
            must_start=must_start,
        )
