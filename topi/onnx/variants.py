"""Serves the calls that a model allows and its graph was not made for, by converting the model again.

A graph takes each initializer as a constant, and the axes that share a name as one size, which is what makes it fast.
A caller may still pass an initializer that is listed as an input, or give those axes different sizes.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from genericfunc import Target, scope
from targets.cache import keep
from topi.core.tracer import intercepted_by
from topi.errors import ShapeError
from topi.graph.compiler.assemble import Progress
from topi.graph.compiler.driver import module_of
from topi.graph.compiler.partition import Placement
from topi.graph.ir.nodes import Graph
from topi.graph.module import Module
from topi.graph.runtime.delegates import Delegate
from topi.graph.runtime.program import ExecutionProgram
from topi.onnx.errors import InferenceError
from topi.onnx.signature import Place

if TYPE_CHECKING:
    from topi.graph.runtime.profiling import Profile

_MOST_VARIANTS = 8


@attrs.frozen(eq=False)
class Source:
    """The model behind a graph."""

    inputs: Sequence[str]
    optional: frozenset[str]
    """The initializers that a caller may pass."""
    shared: Collection[Sequence[Place]]
    """The groups of axes that share a name."""
    taking: Callable[[frozenset[str]], Graph]
    """The graph in which these initializers are inputs."""
    untied: Callable[[], Graph]
    """The graph in which each axis has a size of its own."""


class Variants:
    """`prepare` makes of a graph what is to be called."""

    def __init__(self, source: Source, prepare: Callable[[Graph], Any]) -> None:
        self._source, self._prepare, self.optional = source, prepare, source.optional
        self._made: dict[Hashable, Any] = {}

    def taking(self, names: Collection[str]) -> Any:
        passed = self.optional.intersection(names)
        return self._variant(passed, functools.partial(self._source.taking, passed))

    def after(self, refusal: ShapeError, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of a call whose sizes the usual graph has refused."""
        given = {**dict(zip(self._source.inputs, args, strict=False)), **kwargs}
        shapes = {name: tuple(getattr(each, "shape", ())) for name, each in given.items()}
        if any(len({shapes[name][at : at + 1] for name, at in axes}) > 1 for axes in self._source.shared):
            # If the operators cannot take these sizes either, the refusal says so in the model's own names.
            with contextlib.suppress(InferenceError, ShapeError):
                return self._variant(None, self._source.untied)(*args, **kwargs)
        raise refusal

    def _variant(self, key: Hashable, graph: Callable[[], Graph]) -> Any:
        if (found := self._made.get(key)) is not None:
            return found
        with intercepted_by(()):  # The caller may be recording a graph of its own.
            return keep(self._made, key, self._prepare(graph()), _MOST_VARIANTS)


@attrs.frozen(eq=False, repr=False)
class ModelGraph(Graph):
    """A graph as it was loaded."""

    # Not an argument, so a graph that a pass makes of this one has none: its variants would lack that pass's work.
    source: Source | None = attrs.field(init=False, default=None)

    def with_source(self, source: Source) -> ModelGraph:
        """The source holds the weights as they came, so it is kept only if a call could need it."""
        if source.optional or source.shared:
            object.__setattr__(self, "source", source)
        return self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.source is None:
            return self._run(*args, **kwargs)
        if not self.source.optional.isdisjoint(kwargs):
            return self._variants.taking(kwargs)(*args, **kwargs)
        try:
            return self._run(*args, **kwargs)
        except ShapeError as refusal:
            return self._variants.after(refusal, args, kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        return Graph.__call__(self, *args, **kwargs)

    @functools.cached_property
    def _variants(self) -> Variants:
        assert self.source is not None
        return Variants(self.source, lambda graph: graph)

    def _module(
        self, target: Target, place: Callable[[Graph], Placement], progress: Progress | None
    ) -> Module | None:
        if (variants := self._compiled_variants(target, place)) is None:
            return None
        return module_of(self, place(self), progress, functools.partial(_ModelModule, variants))

    def _compiled_variants(self, target: Target, place: Callable[[Graph], Placement]) -> Variants | None:
        overrides = scope.current_overrides()  # A module keeps those that it was compiled under.

        def compiled(graph: Graph) -> Module:
            with scope.under(overrides):
                return graph._module(target, place, None) or module_of(graph, place(graph), None)

        return None if self.source is None else Variants(self.source, compiled)


class _ModelModule(Module):
    """What it saves and exports is its own blueprint, which refuses the calls that need a variant."""

    def __init__(
        self, variants: Variants, blueprint: ExecutionProgram, delegates: Sequence[Delegate]
    ) -> None:
        super().__init__(blueprint, delegates)
        self._variants, self._optional = variants, variants.optional

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs and not self._optional.isdisjoint(kwargs):
            return self._variants.taking(kwargs)(*args, **kwargs)
        try:
            return self._call(*args, **kwargs)
        except ShapeError as refusal:
            return self._variants.after(refusal, args, kwargs)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        if self._optional.isdisjoint(kwargs):
            return super().profile(*args, **kwargs)
        variant: Module = self._variants.taking(kwargs)
        return variant.profile(*args, **kwargs)
