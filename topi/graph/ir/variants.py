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

from genericfunc import ArgumentError, scope
from genericfunc.errors import Error
from schedules.ir.evaluation import evaluator
from schedules.ir.expr import Const, Expr, Var, walk
from schedules.te.tensor import Size
from targets.cache import keep
from targets.runtime.device import Spec
from topi.core.arguments import Arguments, is_chunked
from topi.core.tracer import intercepted_by
from topi.dispatch.variants import Slots, SpecializationCache
from topi.errors import CaptureError, GuardError, ShapeError
from topi.graph.ir.nodes import Value
from topi.graph.ir.signature import InputSignature, Typed, type_of
from topi.state import tracking

if TYPE_CHECKING:
    from topi.graph.ir.graph import Graph

Made = TypeVar("Made")
Result = TypeVar("Result")

_MOST_SIGNATURES = 8
_MOST_PROBES = 8
_MOST_TRACES = 1024  # In one call. Each gets at least one size further.
_HINTS = inspect.Signature([inspect.Parameter("measured", inspect.Parameter.POSITIONAL_ONLY)])
_USUAL_SIZES = (0, 1, 2, 3, 4, 8, 12, 64, 1024)
_INVALID = (AssertionError, ValueError, LookupError, ArithmeticError, CaptureError)


Hints = Mapping[str, tuple[Any, ...]]
"""By their keys, the numbers that a call has found in its data. Those that have varied are symbols in a trace."""
INLINE: Hints = {"": ()}
"""Among the hints, it asks for the branch that is taken in place of both, and for loops to be unrolled."""


@attrs.frozen(eq=False)
class GraphSource:
    """The function or the model behind a graph."""

    signature: InputSignature
    """What every call must fit. An input that has only a name there may be of any type, a list, or None."""
    trace: Callable[[Sequence[Any], Hints], Graph] | None
    """Gives the graph for inputs of other sizes. Its own inputs are all the values among those."""
    optional: frozenset[str] = frozenset()
    """The constants that a caller may replace, by name."""
    with_inputs: Callable[[frozenset[str]], Graph] | None = None
    """Gives the graph in which these constants are inputs."""
    is_deferred: bool = False
    """Whether the graph itself serves no call."""


class HasVariants:
    """A graph or a module."""

    _variants: Variants[Any] | None
    if TYPE_CHECKING:

        @property
        def signature(self) -> InputSignature: ...

    def with_variant(
        self,
        action: Callable[[Self, list[Any]], Result],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> Result:
        """Internal: what `action` gives for this one, or else for its variant that takes this call, and its inputs."""
        variants: Variants[Self] | None = self._variants
        if variants is None:
            return action(self, self.signature.in_order(args, kwargs))
        source, refusal = variants.source, None
        if passed := source.optional.intersection(kwargs):
            variant = variants.with_inputs(passed)
            return variant.with_variant(action, args, kwargs)
        given = source.signature.in_order(args, kwargs)
        hints: Hints = variants.likely_hints(given)
        if not (source.is_deferred or hints):
            try:
                return action(self, given)
            except ShapeError as error:
                # Dask's arrays are run chunk by chunk, so a variant for their whole sizes would not help.
                if source.trace is None or any(map(is_chunked, given)):
                    raise
                refusal, hints = str(error), error.measured if isinstance(error, GuardError) else {}
        for tried in itertools.count(1):
            try:
                variant, arrays = variants.for_call(given, hints)
            except _INVALID as error:
                if refusal is None or refusal == str(error) or hints:
                    raise
                cause = error if isinstance(error, Error) else repr(error)
                raise ShapeError(f"{refusal} Tracing it for these sizes fails too. {cause}") from error
            try:
                result = variant.with_variant(action, arrays, {})
            except GuardError as error:
                found = {**error.measured, **(INLINE if INLINE.keys() <= hints.keys() else {})}
                is_stuck = repr(found) == repr(hints)  # The guard is inside a body, where hints do not reach.
                if tried == _MOST_TRACES or (is_stuck and INLINE.keys() <= hints.keys()):
                    raise
                hints = {**found, **INLINE} if is_stuck else found
            else:
                variants.hints = hints
                return result
        raise AssertionError


class Variants(Generic[Made]):
    """`prepare` turns a graph into what is called. It runs under the overrides that are in scope now."""

    def __init__(self, source: GraphSource, prepare: Callable[[Graph], Made]) -> None:
        self.source, self._prepare, self._overrides = source, prepare, scope.current_overrides()
        self.hints: Hints = {}
        """Those of the last call that needed a variant."""
        self._by_sizes = SpecializationCache()
        self._by_inputs: dict[frozenset[str], Made] = {}

    def likely_hints(self, given: Sequence[object]) -> Hints:
        """The last, if they have a variant for these inputs. It checks them, and trying it first mostly saves a run."""
        hints = self.hints
        return hints if hints and self._by_sizes.has((), self._slots(given, hints)[0]) else {}

    def _slots(self, given: Sequence[object], hints: Hints) -> tuple[Slots, list[Typed]]:
        signature = self.source.signature
        named = dict(zip(signature.names, given, strict=True))
        signature.sizes([type_of(name, named[name]) for name in signature.inputs])
        arguments = Arguments([dict(hints)], named)
        if arguments.objects or len(arguments.numbers) > sum(map(len, hints.values())):
            raise ArgumentError(f"The inputs of {signature.owner} must be arrays, lists of arrays, or None.")
        types = [type_of("input", array) for array in arguments.arrays]
        return Slots(_HINTS, arguments, [Spec(typed.shape, typed.dtype) for typed in types]), types

    def for_call(self, given: Sequence[object], hints: Hints) -> tuple[Made, list[Any]]:
        """The variant, and its inputs."""
        slots, types = self._slots(given, hints)

        def make(values: Sequence[Size]) -> Made:
            shapes, _, numbers = slots.split(values)
            inputs = map(Value, slots.arguments.array_names(_HINTS), shapes, [typed.dtype for typed in types])
            (known,), named = slots.arguments.rebuilt(inputs, numbers)
            assert self.source.trace is not None
            with self._isolated():
                return self._prepare(self.source.trace(list(named.values()), known))

        if any(type(size) not in (int, float) for size in slots.values):
            return make(slots.values), slots.arguments.arrays  # The trace around this call keeps the guards.
        return self._by_sizes.get((), slots, make).made, slots.arguments.arrays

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
                    graph = self.source.trace(usual.types(sizes), {})
                # An empty input matters only if the answer is not empty too, as with a cache of no tokens.
                if all(sizes.values()) or not any(
                    type(size) is int and not size for output in graph.outputs for size in output.shape
                ):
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
