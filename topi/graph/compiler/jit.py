"""`jit`: a function of operators that is captured and compiled when it is called."""

import functools
import logging
import sys
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from genericfunc import scope, signatures, tracing
from schedules.ir.expr import Var
from targets.backend import or_current
from targets.cache import keep
from targets.errors import UnsupportedError
from targets.runtime import transfers
from targets.runtime.arrays import common_device, device_for, view_of
from targets.runtime.device import Spec
from targets.runtime.host import HOST
from targets.runtime.native import call_table, guarded
from topi.core import csr
from topi.core.aliasing import WriteError
from topi.core.arguments import Arguments
from topi.core.tracer import interceptors
from topi.dispatch.explain import conversions
from topi.dispatch.explanation import SparseConversion
from topi.dispatch.implementations import is_defining
from topi.dispatch.variants import Served, Slots, SpecializationCache
from topi.graph.compiler.driver import Fallback, program_of
from topi.graph.compiler.partition import CompileOptions
from topi.graph.ir.capture import record, signature_of
from topi.graph.ir.nodes import bind_sizes, tracing_once
from topi.graph.ir.trace import input_value, order_of
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.plan import sample_plan
from topi.graph.runtime.report import ModuleReport, report_of
from topi.graph.runtime.scratch import ScratchMemory
from topi.state import tracking
from topi.state.tracking import GuardCheck

_MOST_TABLES = 16


class _Variant(NamedTuple):
    engine: Engine
    returned: Arguments
    fallbacks: Sequence[Fallback]


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, fused. It takes and returns arrays, also in tuples, lists and dicts, and runs where they are.

    It is captured for each new kind of call, with symbols for the sizes and numbers that have varied. What it
    finds in closures, globals and attributes is followed: an array there is read at each call. A function that
    changes any of that runs unfused. It may assign to the elements of its arguments, as in NumPy.
    """
    return Jitted(function)


class Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._first_calls = weakref.WeakKeyDictionary[Engine, dict[Var, Any]]()
        self._function, self._signature = function, signature_of(function)
        self._tables: dict[Hashable, Callable[..., Any]] = {}
        self._spares: list[ScratchMemory] = []
        self._variants = SpecializationCache()
        signatures.stand_for(self, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if interceptors.get() or is_defining.get():
            return self._function(*args, **kwargs)
        if tracing.is_tracing():
            return self._run(*args, **kwargs)
        key = scope.choices(), scope.entered_target()
        if (table := self._tables.get(key)) is None:
            table = keep(self._tables, key, call_table(self._run, self.describe), _MOST_TABLES)
        return table(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def reports(self) -> list[ModuleReport]:
        """A report of each variant, for the call that it was compiled in."""
        engines = filter(None, [reference() for reference in self._first_calls.keyrefs()])
        return [report_of(sample_plan(engine.program, self._first_calls[engine])) for engine in engines]

    def __reduce__(self) -> Any:
        return reduced(self, jit, self._function)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(args, kwargs)
        if arguments.has_tensors:
            return self._function(*args, **kwargs)
        variant, values, _, (_, outside), _ = self._variant(arguments)[0]
        if variant is None:
            return self._function(*args, **kwargs)
        engine, returned, fallbacks = variant
        for fallback in fallbacks:
            fallback.announce()
        if tracing.is_tracing():
            if copies := tuple(conversions(arguments, self._signature)):
                tracing.record(SparseConversion("topi.sparse.as_csr", None, None, csr.taken, copies))
            for choice in engine.program.choices:
                tracing.record(choice.call)  # type: ignore[arg-type]
        try:
            outputs = engine.outputs([*arguments.arrays, *_beside(arguments, outside)], values)
        except (
            UnsupportedError
        ):  # A hand-written kernel refused its arrays, or a changed one overlaps another.
            return self._function(*args, **kwargs)
        result = returned.rebuilt(outputs)[0][0]
        return bind_sizes(result, values) if returned.has_symbols else result

    def describe(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if "out" in kwargs:  # To C, that is no input.
            return None
        arguments = Arguments(args, kwargs)
        (variant, values, guard, (numbers, outside), specialised), slots = self._variant(arguments)
        if variant is None or (arguments.objects and not (guard and guard.only_identifies)):
            return NotImplemented  # The first may pass, and C would keep the objects alive.
        engine, returned, fallbacks = variant
        result = returned.args[0]
        is_flat = type(result) is tuple and list(map(id, result)) == list(map(id, returned.arrays))
        if fallbacks or not (engine.program.is_single or is_flat):
            return None
        if any(type(array) is not np.ndarray or not array.flags.aligned for array in outside):
            return None
        arrays = [*arguments.arrays, *outside]
        if (launch := engine.launch(arrays, list(range(len(arrays))), values)) in (None, NotImplemented):
            return launch
        checks = [] if guard is None or arguments.objects else [GuardCheck(guard, numbers)]
        varying = specialised and specialised.varying(slots, values)
        general = varying and engine.varying_launch(arrays, values, varying)
        return [guarded(launch, checks), guarded(general, checks)] if general else guarded(launch, checks)

    def _variant(self, arguments: Arguments) -> tuple[Served[_Variant | None], Slots]:
        views, target = arguments.views, scope.entered_target()
        slots = Slots(self._signature, arguments, [Spec(view.shape, view.dtype) for view in views])
        if not all(view.device.is_host for view in views):
            named = list(zip(arguments.array_names(self._signature), views, strict=True))
            device_for(target := target or common_device(named).target, named)
        target, orders = target or or_current(None), tuple(map(order_of, views))

        @tracing_once()
        def make(values: Sequence[object]) -> _Variant | None:
            shapes, _, scalars = slots.split(values)
            dtypes = [view.dtype for view in views]
            inputs = list(map(input_value, arguments.array_names(self._signature), shapes, dtypes, orders))
            watch = tracking.current.get()
            assert watch is not None
            function = watch.to_trace(self._function, [*arguments.args, *arguments.kwargs.values()])
            try:
                watch.check_traceable()
                graph, returned = record(function, arguments, inputs, scalars, target, watch)
            except WriteError as error:
                if watch.has_recorded_arithmetic:  # It may not happen when NumPy does that.
                    raise
                logging.getLogger(__name__).info("%r runs unfused. %s", self._function, error)
                watch.undo()
                return None
            program, fallbacks = program_of(graph, CompileOptions(target))
            return _Variant(Engine(program, (), self._spares), returned, fallbacks)

        served = self._variants.get((scope.choices(), target, orders), slots, make)
        if served.made is not None:
            self._first_calls.setdefault(served.made.engine, served.values)
        return served, slots


def _beside(arguments: Arguments, outside: Sequence[Any]) -> list[Any]:
    """The arrays from outside, on the device of the call."""
    home = arguments.views[0].device if arguments.views else HOST
    views = [view for view in map(view_of, outside) if view is not None]
    return [view if view.device is home else transfers.moved(view, home) for view in views]


def reduced(wrapper: Any, make: Callable[..., Any], *arguments: Any) -> Any:
    """A decorated function pickles by its name where that finds it, and else as what it wraps."""
    name = getattr(wrapper, "__qualname__", "")
    is_found = getattr(sys.modules.get(wrapper.__module__), name, None) is wrapper
    return name if is_found and wrapper.__module__ != "__main__" else (make, arguments)
