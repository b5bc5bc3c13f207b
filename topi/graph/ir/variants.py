"""Serves the calls that a graph was not traced for, by tracing its function or its model again.

Sizes that break a guard get a variant as they do under `jit`: exact at first, and symbolic in those that then vary.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import attrs

from genericfunc import scope
from genericfunc.errors import Error
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Const, Expr, Var, walk
from schedules.te.tensor import Size
from targets.cache import keep
from targets.runtime.device import Spec
from topi.core.arguments import Arguments, is_chunked
from topi.core.tracer import intercepted_by
from topi.dispatch.slots import Slots
from topi.dispatch.variants import SpecializationCache
from topi.errors import CaptureError, ShapeError
from topi.graph.ir.interpreter import type_of
from topi.graph.ir.nodes import Value
from topi.graph.ir.signature import InputSignature, Typed
from topi.state import tracking

AnyGraph = TypeVar("AnyGraph")
Made = TypeVar("Made")
Result = TypeVar("Result")

_MOST_SIGNATURES = 8
_MOST_PROBES = 8
_USUAL_SIZES = (1, 2, 3, 4, 8, 12, 64, 1024)
_INVALID = (AssertionError, ValueError, LookupError, ArithmeticError, CaptureError)


@attrs.frozen(eq=False)
class GraphSource(Generic[AnyGraph]):
    """The function or the model behind a graph."""

    signature: InputSignature
    """What every call must fit."""
    trace: Callable[[Sequence[Value]], AnyGraph] | None
    """Gives the graph for inputs of other sizes."""
    optional: frozenset[str] = frozenset()
    """The constants that a caller may replace, by name."""
    with_inputs: Callable[[frozenset[str]], AnyGraph] | None = None
    """Gives the graph in which these constants are inputs."""


class Variants(Generic[AnyGraph, Made]):
    """`prepare` turns a graph into what is called. It runs under the overrides that are in scope now."""

    def __init__(self, source: GraphSource[AnyGraph], prepare: Callable[[AnyGraph], Made]) -> None:
        self.source, self._prepare, self._overrides = source, prepare, scope.current_overrides()
        self._by_sizes = SpecializationCache()
        self._by_inputs: dict[frozenset[str], Made] = {}

    def serve(
        self,
        usual: Callable[[], Result] | None,
        other: Callable[[Made], Result],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Result:
        """What `usual` gives; or, for a call that it does not take, what `other` gives for the call's variant."""
        if passed := self.source.optional.intersection(kwargs):
            return other(self._with_inputs(passed))
        refusal = None
        if usual is not None:
            try:
                return usual()
            except ShapeError as error:
                # Dask's arrays are run chunk by chunk, so a variant for their whole sizes would not help.
                if self.source.trace is None or any(map(is_chunked, (*args, *kwargs.values()))):
                    raise
                refusal = str(error)
        signature = self.source.signature
        arrays = list(map(type_of, signature.inputs, signature.in_order(args, kwargs)))
        try:
            variant = self.for_arrays(arrays)
        except _INVALID as error:
            if refusal is None or refusal == str(error):
                raise
            cause = error if isinstance(error, Error) else repr(error)
            raise ShapeError(f"{refusal} Tracing it for these sizes fails too. {cause}") from error
        return other(variant)

    def for_arrays(self, arrays: Sequence[Typed]) -> Made:
        signature = self.source.signature
        signature.sizes(arrays)
        named = Arguments((), dict(zip(signature.inputs, arrays, strict=True)))
        slots = Slots(inspect.Signature(), named, [Spec(array.shape, array.dtype) for array in arrays])

        def make(sizes: Sequence[Size]) -> Made:
            with self._isolated():
                return self._prepare(self._traced(slots.split(sizes)[0]))

        if any(
            type(size) is not int for size in slots.values
        ):  # The trace around this call keeps the guards.
            return make(slots.values)
        return self._by_sizes.get((), slots, make).made

    def limits(self, usual: InputSignature) -> list[Expr]:
        """The guards of the usual graph that turn valid sizes away, as far as a few trial traces can tell."""
        found = []
        for guard, sizes in itertools.islice(
            _counterexamples(usual), _MOST_PROBES if self.source.trace else 0
        ):
            with contextlib.suppress(*_INVALID), self._isolated():
                self._traced([value.shape for value in usual.types(sizes)])
                found.append(guard)
        return found

    def _traced(self, shapes: Sequence[Sequence[Size]]) -> AnyGraph:
        assert self.source.trace is not None
        pairs = zip(self.source.signature.inputs.items(), shapes, strict=True)
        return self.source.trace([Value(name, shape, typed.dtype) for (name, typed), shape in pairs])

    def _with_inputs(self, names: frozenset[str]) -> Made:
        assert self.source.with_inputs is not None
        if (made := self._by_inputs.get(names)) is None:
            with self._isolated():
                made = self._prepare(self.source.with_inputs(names))
            keep(self._by_inputs, names, made, _MOST_SIGNATURES)
        return made

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """The caller may be recording a graph of its own, and a variant follows none of the program's state."""
        token = tracking.current.set(None)
        try:
            with intercepted_by(()), scope.under(self._overrides):
                yield
        finally:
            tracking.current.reset(token)


def _counterexamples(signature: InputSignature) -> Iterator[tuple[Expr, dict[Var, int]]]:
    """For each guard, sizes above 0 that break it, and as few of the others as possible."""
    guards = list(signature.guards)
    numbers = {
        abs(node.value) for node in walk(*guards) if isinstance(node, Const) and type(node.value) is int
    }
    pool = sorted(
        {*_USUAL_SIZES, *(number + step for number in numbers if 1 < number < 2**31 for step in (-1, 0, 1))}
    )
    trials = [
        {**dict.fromkeys(signature.variables, common), variable: size}
        for common, size in itertools.product(pool, pool)
        for variable in signature.variables
    ]
    verdicts = list(map(evaluator(guards), trials))
    for place, guard in enumerate(guards):
        breaking = [at for at, verdict in enumerate(verdicts) if not verdict[place]]
        if breaking:
            yield guard, trials[max(breaking, key=lambda at: sum(verdicts[at]))]
