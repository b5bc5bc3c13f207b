"""Serves the calls that a graph was not traced for, by tracing its function or its model again.

Sizes that break a guard get a variant as they do under `jit`: exact at first, and symbolic in those that then vary.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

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
from topi.dispatch.variants import Slots, SpecializationCache
from topi.errors import CaptureError, ShapeError
from topi.graph.ir.nodes import Value
from topi.graph.ir.signature import InputSignature, Typed, type_of
from topi.state import tracking

if TYPE_CHECKING:
    from topi.graph.ir.graph import Graph

Made = TypeVar("Made")
Result = TypeVar("Result")

_MOST_SIGNATURES = 8
_MOST_PROBES = 8
_USUAL_SIZES = (0, 1, 2, 3, 4, 8, 12, 64, 1024)
_INVALID = (AssertionError, ValueError, LookupError, ArithmeticError, CaptureError)


@attrs.frozen(eq=False)
class GraphSource:
    """The function or the model behind a graph."""

    signature: InputSignature
    """What every call must fit."""
    trace: Callable[[Sequence[Value]], Graph] | None
    """Gives the graph for inputs of other sizes."""
    optional: frozenset[str] = frozenset()
    """The constants that a caller may replace, by name."""
    with_inputs: Callable[[frozenset[str]], Graph] | None = None
    """Gives the graph in which these constants are inputs."""
    is_deferred: bool = False
    """Whether the graph itself serves no call."""


class HasVariants:
    """A graph or a module."""

    _variants: Variants[Any] | None

    def with_variant(
        self, action: Callable[[Self], Result], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Result:
        """Internal: what `action` gives for this one, or else for its variant that takes this call."""
        variants: Variants[Self] | None = self._variants
        if variants is None:
            return action(self)
        source, refusal = variants.source, None
        if passed := source.optional.intersection(kwargs):
            variant = variants.with_inputs(passed)
            return variant.with_variant(action, args, kwargs)
        if not source.is_deferred:
            try:
                return action(self)
            except ShapeError as error:
                # Dask's arrays are run chunk by chunk, so a variant for their whole sizes would not help.
                if source.trace is None or any(map(is_chunked, (*args, *kwargs.values()))):
                    raise
                refusal = str(error)
        arrays = list(map(type_of, source.signature.inputs, source.signature.in_order(args, kwargs)))
        try:
            variant = variants.for_arrays(arrays)
        except _INVALID as error:
            if refusal is None or refusal == str(error):
                raise
            cause = error if isinstance(error, Error) else repr(error)
            raise ShapeError(f"{refusal} Tracing it for these sizes fails too. {cause}") from error
        return variant.with_variant(action, args, kwargs)


class Variants(Generic[Made]):
    """`prepare` turns a graph into what is called. It runs under the overrides that are in scope now."""

    def __init__(self, source: GraphSource, prepare: Callable[[Graph], Made]) -> None:
        self.source, self._prepare, self._overrides = source, prepare, scope.current_overrides()
        self._by_sizes = SpecializationCache()
        self._by_inputs: dict[frozenset[str], Made] = {}

    def for_arrays(self, arrays: Sequence[Typed]) -> Made:
        self.source.signature.sizes(arrays)
        named = dict(zip(self.source.signature.inputs, arrays, strict=True))
        specs = [Spec(array.shape, array.dtype) for array in arrays]
        slots = Slots(inspect.Signature(), Arguments((), named), specs)

        def make(sizes: Sequence[Size]) -> Made:
            inputs = list(map(Value, named, slots.split(sizes)[0], [array.dtype for array in arrays]))
            assert self.source.trace is not None
            with self._isolated():
                return self._prepare(self.source.trace(inputs))

        if any(type(size) is not int for size in slots.values):
            return make(slots.values)  # The trace around this call keeps the guards.
        return self._by_sizes.get((), slots, make).made

    def with_inputs(self, names: frozenset[str]) -> Made:
        assert self.source.with_inputs is not None
        if (made := self._by_inputs.get(names)) is None:
            with self._isolated():
                made = self._prepare(self.source.with_inputs(names))
            keep(self._by_inputs, names, made, _MOST_SIGNATURES)
        return made

    def limits(self, usual: InputSignature) -> Iterator[Expr]:
        """The guards of the usual graph that turn valid sizes away, as far as a few trial traces can tell."""
        if self.source.trace is None:
            return
        for guard, sizes in itertools.islice(_counterexamples(usual), _MOST_PROBES):
            with contextlib.suppress(*_INVALID):
                with self._isolated():
                    graph = self.source.trace(usual.types(sizes))
                # An empty input matters only if the answer is not empty too, as with a cache of no tokens.
                if all(sizes.values()) or all(all(output.shape) for output in graph.outputs):
                    yield guard

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """The caller may be recording a graph of its own, and a variant follows none of the program's state."""
        with scope.assigned(tracking.current, None), intercepted_by(()), scope.under(self._overrides):
            yield


def trial_sizes(signature: InputSignature) -> list[dict[Var, int]]:
    """Usual sizes, and those near the numbers in the guards, with the smallest first."""
    numbers = {
        abs(node.value)
        for node in walk(*signature.guards)
        if isinstance(node, Const) and type(node.value) is int
    }
    near = [number + step for number in numbers if 1 < number < 2**31 for step in (-1, 0, 1)]
    return [
        {**dict.fromkeys(signature.variables, common), variable: size}
        for common, size in itertools.product(sorted({*_USUAL_SIZES, *near}), repeat=2)
        for variable in signature.variables
    ]


def _counterexamples(signature: InputSignature) -> Iterator[tuple[Expr, dict[Var, int]]]:
    """For each guard, sizes that break it, above 0 if they can be, and as few of the others as possible."""
    guards, trials = list(signature.guards), trial_sizes(signature)
    verdicts = list(map(evaluator(guards), trials))
    for place, guard in enumerate(guards):
        if breaking := [at for at, verdict in enumerate(verdicts) if not verdict[place]]:
            best = max(breaking, key=lambda at: (sum(map(bool, trials[at].values())), sum(verdicts[at])))
            yield guard, trials[best]
