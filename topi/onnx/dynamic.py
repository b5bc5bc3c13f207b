"""A model that is no single graph, because data decides some of its shapes or branches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import attrs
import numpy as np

from genericfunc import Target
from targets.errors import UnsupportedError
from topi.graph.compiler.assemble import Progress
from topi.graph.compiler.jit import Jitted
from topi.graph.compiler.partition import Placement
from topi.graph.ir.interpreter import checked_view
from topi.graph.ir.nodes import Graph, Value
from topi.graph.ir.signature import InputSignature
from topi.graph.module import Module
from topi.graph.runtime.report import Report, joined
from topi.onnx.converting import Model
from topi.onnx.errors import MissingKernelError
from topi.onnx.nibbles import is_narrow
from topi.onnx.signature import Signature, values_of
from topi.onnx.staging import Stages
from topi.onnx.variants import ModelGraph, Variants


@attrs.frozen(eq=False, repr=False)
class DynamicGraph(ModelGraph):
    """It has no nodes. Its module compiles a stage up to each such point when it is called."""

    model: Model = attrs.field(kw_only=True)
    reason: str = attrs.field(kw_only=True)

    @classmethod
    def of(cls, model: Model, signature: Signature, reason: str) -> DynamicGraph:
        typed, names = tuple(values_of(signature, {}).values()), model.body.outputs
        for each in filter(is_narrow, typed):
            raise MissingKernelError(f"The input {each.name!r} cannot be {each.dtype} where {reason}.")
        return cls(model.name, typed, (), (), names, len(names) == 1, model=model, reason=reason)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._anywhere(*args, **kwargs)

    @functools.cached_property
    def _anywhere(self) -> StagedModule:
        return StagedModule(self, None, Jitted)

    def _module(
        self, target: Target, place: Callable[[Graph], Placement], progress: Progress | None
    ) -> Module:
        jit = functools.partial(Jitted, place=place)
        return StagedModule(self, target, jit, self._compiled_variants(target, place))

    def __repr__(self) -> str:
        return f"graph {self.name}({', '.join(map(repr, self.inputs))}): in stages, since {self.reason}"


class StagedModule(Module):
    def __init__(
        self,
        graph: DynamicGraph,
        target: Target | None,
        jit: Callable[[Callable[..., Any]], Jitted],
        variants: Variants | None = None,
    ) -> None:
        self._variants = variants
        self._graph, self._target, self._stages = graph, target, Stages(graph.model, jit)
        self._names = InputSignature(
            graph.name, dict.fromkeys(graph.model.body.inputs, Value("", (), bool)), {}
        )
        self._typed = InputSignature(graph.name, {each.name: each for each in graph.inputs}, {})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._variants and not self._variants.optional.isdisjoint(kwargs):
            return self._variants.taking(kwargs)(*args, **kwargs)
        given = dict(zip(self.input_names, self._names.in_order(args, kwargs), strict=True))
        views = {name: checked_view(name, each) for name, each in given.items()}
        self._typed.sizes([views[each.name] for each in self._graph.inputs])
        with self._target or contextlib.nullcontext():
            outputs = self._stages.run(
                [np.asarray(each) if isinstance(each, np.generic) else each for each in given.values()]
            )
        return outputs[0] if self._graph.is_single else outputs

    @property
    def input_names(self) -> tuple[str, ...]:
        return self._graph.model.body.inputs

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._graph.output_names

    def report(self, sizes: Mapping[str, int] | None = None) -> Report:
        """Of the stages that have been compiled so far."""
        return joined(self._stages.jitted.reports())

    def _refuse(self, action: str) -> NoReturn:
        raise UnsupportedError(
            f"{self._graph.name} is compiled in stages and cannot be {action}: {self._graph.reason}."
        )

    def profile(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("profiled")

    def save(self, path: Any) -> NoReturn:
        self._refuse("saved")

    def export_c(self, folder: Any, sizes: Any = None, *, name: Any = None) -> NoReturn:
        self._refuse("exported")

    def __reduce__(self) -> NoReturn:
        self._refuse("pickled")

    def __repr__(self) -> str:
        return f"<module {self._graph.name}({', '.join(self.input_names)}) in stages, for '{self._target}'>"
