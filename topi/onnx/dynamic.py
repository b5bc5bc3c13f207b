"""A model that is no single graph, because data decides some of its shapes or branches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import numpy as np

from genericfunc import Target
from topi.graph.compiler.assemble import Progress
from topi.graph.compiler.driver import module_of, variants_of
from topi.graph.compiler.jit import Jitted
from topi.graph.compiler.partition import Placement
from topi.graph.ir.graph import Graph
from topi.graph.ir.interpreter import checked_view
from topi.graph.ir.nodes import Value
from topi.graph.ir.signature import InputSignature
from topi.graph.module import DeferredModule
from topi.graph.runtime.report import ModuleReport, joined
from topi.onnx.errors import MissingKernelError
from topi.onnx.importer import Model
from topi.onnx.int4 import is_narrow
from topi.onnx.staging import Stages


@attrs.frozen(eq=False, repr=False)
class DynamicGraph(Graph):
    """It has no nodes. Its module compiles a stage up to each such point when it is called."""

    model: Model = attrs.field(kw_only=True)

    @classmethod
    def of(cls, model: Model, inputs: Sequence[Value], reason: str) -> DynamicGraph:
        """`inputs` are those whose types the model gives."""
        for value in filter(is_narrow, inputs):
            raise MissingKernelError(f"The input {value.name!r} cannot be {value.dtype} where {reason}.")
        names = model.body.outputs
        return cls(model.name, tuple(inputs), (), (), names, len(names) == 1, deferral=reason, model=model)

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self._anywhere(*args, **kwargs)

    @functools.cached_property
    def _anywhere(self) -> StagedModule:
        return StagedModule(attrs.evolve(self), None, None)

    def __repr__(self) -> str:
        return f"graph {self.name}({', '.join(map(repr, self.inputs))}): in stages, since {self.deferral}"


class StagedModule(DeferredModule):
    def __init__(
        self, graph: DynamicGraph, target: Target | None, place: Callable[[Graph], Placement] | None
    ) -> None:
        super().__init__(graph, variants_of(graph.source, target, place) if target and place else None)
        self._target, self._stages = target, Stages(graph.model, functools.partial(Jitted, place=place))
        self._names = InputSignature(
            graph.name, dict.fromkeys(graph.model.body.inputs, Value("", (), bool)), {}
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        usual = functools.partial(self._run, args, kwargs)
        if self._variants is None:
            return usual()
        return self._variants.serve(usual, lambda variant: variant(*args, **kwargs), args, kwargs)

    def _run(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        given = dict(zip(self.input_names, self._names.in_order(args, kwargs), strict=True))
        views = {name: checked_view(name, array) for name, array in given.items()}
        self._signature.sizes([views[name] for name in self._signature.inputs])
        with self._target or contextlib.nullcontext():
            outputs = self._stages.run(
                [np.asarray(array) if isinstance(array, np.generic) else array for array in given.values()]
            )
        return outputs[0] if self._graph.is_single else outputs

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self._names.inputs)

    def report(self, sizes: Mapping[str, int] | None = None) -> ModuleReport:
        """Of the stages that have been compiled so far."""
        return joined(self._stages.jitted.reports())

    def profile(self, /, *args: object, **kwargs: object) -> NoReturn:
        self._refuse("profiled")

    def export_c(self, folder: object, sizes: object = None, *, name: object = None) -> NoReturn:
        self._refuse("exported")

    def __repr__(self) -> str:
        return f"<module {self._graph.name}({', '.join(self.input_names)}) in stages, for '{self._target}'>"


@module_of.register(DynamicGraph)
def _staged(
    graph: DynamicGraph, target: Target, place: Callable[[Graph], Placement], progress: Progress | None = None
) -> StagedModule:
    return StagedModule(graph, target, place)
