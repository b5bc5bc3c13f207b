"""`Module`: a compiled graph."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from genericfunc import InvalidValueError
from genericfunc.errors import close_names
from genericfunc.target import TargetLike
from schedules.ir.expr import Expr, Var
from targets.errors import UnsupportedError
from targets.runtime.arrays import view_of
from targets.runtime.native import call_table
from topi.core.arguments import is_chunked
from topi.dispatch import hooks
from topi.dispatch.fallback import callers_frame
from topi.errors import ShapeError
from topi.graph.export import save
from topi.graph.ir.graph import Graph
from topi.graph.ir.interpreter import checked_view
from topi.graph.ir.nodes import type_text
from topi.graph.ir.signature import Typed
from topi.graph.ir.variants import Variants
from topi.graph.runtime.delegates import Delegate, as_delegates
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.profiling import Profile, profile
from topi.graph.runtime.program import ExecutionProgram
from topi.graph.runtime.report import ModuleReport, report_of

_POWERS_TRIED = 17


class Module:
    """Made by `topi.compile` and `topi.load`. Call it with its inputs, by position or by name."""

    def __init__(
        self,
        program: ExecutionProgram,
        delegates: Sequence[Delegate] = (),
        variants: Variants[Graph, Module] | None = None,
    ) -> None:
        self._engine = engine = Engine(program, delegates)
        self._program, self._signature, self._delegates = program, engine.ports, delegates
        self._variants = variants
        # Not methods, so that the weights go with the last reference, and wait for no collection.
        self._describe: Callable[..., object] = functools.partial(_describe, engine, variants)
        self._call = call_table(functools.partial(_call, engine, variants), self._describe)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property
    def input_names(self) -> tuple[str, ...]:
        """In the order in which a call takes them."""
        return tuple(self._program.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """In the order in which a call gives them."""
        return tuple(self._program.outputs)

    def report(self, sizes: Mapping[str, int] | None = None) -> ModuleReport:
        """What runs where, and why. Bytes are for these symbolic `sizes`, by name.

        Any other counts as 1; or, where that is too small for the graph, as the first power of two that is not.
        """
        if sizes and sizes.keys() >= {variable.name for variable in self._signature.variables}:
            with contextlib.suppress(ShapeError):
                return report_of(self._plan(self._signature.types(self._values(sizes, default=None))))
        for power in range(_POWERS_TRIED):
            with contextlib.suppress(ShapeError):
                return report_of(ExecutionPlan(self._program, self._values(sizes or {}, default=1 << power)))
        return report_of(ExecutionPlan(self._program, self._values(sizes or {}, default=1)))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Runs it several times on these inputs, waiting for each step, and gives the time of each."""

        def usual() -> Profile:
            return profile(self._engine, self._signature.in_order(args, kwargs))

        if self._variants is None:
            return usual()
        return self._variants.serve(usual, lambda variant: variant.profile(*args, **kwargs), args, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces any other only when it is complete.

        The file holds no variants, so a warning names each guard that would turn valid sizes away.
        """
        save.save(self._program, path)
        self._warn_of_limits("saved")

    def export_c(
        self,
        folder: str | os.PathLike[str],
        sizes: Mapping[str, int] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        """Writes C, a header, an example and a Makefile. Each symbolic size needs a value in `sizes`.

        The files and the functions bear `name`, by default the module's own. Other modules in `folder` stay.
        """
        from topi.graph.export import c_project  # It is slow to import, and few programs need it.

        c_project.export(
            self._plan(self._signature.types(self._values(sizes or {}, default=None))), folder, name
        )

    def _plan(self, inputs: Sequence[Typed]) -> ExecutionPlan:
        """That of the variant which serves these inputs."""

        def usual() -> ExecutionPlan:
            return ExecutionPlan(self._program, self._signature.sizes(inputs))

        if self._variants is None:
            return usual()
        return self._variants.serve(usual, lambda variant: variant._plan(inputs), inputs, {})

    @functools.cached_property
    def _limits(self) -> list[Expr]:
        return self._variants.limits(self._signature) if self._variants else []

    def _warn_of_limits(self, action: str) -> None:
        if self._limits:
            limits = " and ".join(
                f"{guard} (for {self._signature.guards[guard]!r})" for guard in self._limits
            )
            warnings.warn(
                f"Once it is {action}, {self._signature.owner} takes only sizes with {limits}. Other valid sizes "
                "need a variant, which only this module can compile. For those, compile it with fixed sizes.",
                stacklevel=callers_frame()[1],
            )

    def _values(self, sizes: Mapping[str, int], default: int | None) -> dict[Var, int]:
        names = [variable.name for variable in self._signature.variables]
        for name, size in sizes.items():
            if name not in names:
                raise InvalidValueError(
                    f"{self._signature.owner} has no symbolic size {name!r}. {close_names(name, names)}"
                )
            if not hasattr(size, "__index__") or size < 0:
                raise InvalidValueError(
                    f"The size {name!r} is a whole number that is not negative, not {size!r}."
                )
        if default is None and (missing := [name for name in names if name not in sizes]):
            raise InvalidValueError(f"Give a value in sizes= for each of {', '.join(missing)}.")
        return {
            variable: int(sizes.get(variable.name, default or 0)) for variable in self._signature.variables
        }

    def __reduce__(self) -> tuple[object, ...]:
        content = save.to_bytes(self._program)
        self._warn_of_limits("pickled")
        return _unpickled, (content, self._program.name, self._delegates)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {type_text(port.dtype, port.shape)}" for name, port in ports.items())
            for ports in (self._program.inputs, self._program.outputs)
        )
        return f"<module {self._program.name}({inputs}) -> ({outputs}) for '{self._program.target}'>"


class DeferredModule(Module):
    """Of a graph that has no nodes. All that it runs is compiled when a call needs it."""

    def __init__(self, graph: Graph, variants: Variants[Graph, Module] | None) -> None:
        self._graph, self._signature, self._variants = graph, graph.signature, variants
        self._describe = lambda args, kwargs: None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        assert self._variants is not None
        return self._variants.serve(None, lambda variant: variant(*args, **kwargs), args, kwargs)

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(self._signature.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return self._graph.output_names

    def report(self, sizes: Mapping[str, int] | None = None) -> ModuleReport:
        return report_of(self._plan(self._signature.types(self._values(sizes or {}, default=1))))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        inputs = self._signature.in_order(args, kwargs)
        return self._variant(list(map(checked_view, self.input_names, inputs))).profile(*inputs)

    def _plan(self, inputs: Sequence[Typed]) -> ExecutionPlan:
        return self._variant(inputs)._plan(inputs)

    def _variant(self, inputs: Sequence[Typed]) -> Module:
        assert self._variants is not None
        return self._variants.for_arrays(inputs)

    def _refuse(self, action: str) -> NoReturn:
        raise UnsupportedError(
            f"{self._graph.name} is compiled only when it is called, and cannot be {action}: {self._graph.deferral}."
        )

    def save(self, path: str | os.PathLike[str]) -> NoReturn:
        self._refuse("saved")

    def __reduce__(self) -> NoReturn:
        self._refuse("pickled")

    def __repr__(self) -> str:
        return f"<module {self._graph.name}({', '.join(self.input_names)}), compiled when it is called>"


def load(
    path: str | os.PathLike[str], *, delegates: Iterable[Delegate | TargetLike] = (), mmap: bool = False
) -> Module:
    """The module that `Module.save` wrote. It needs no compiler, and nothing done to the file later affects it.

    The file holds machine code, so trust it as you would a program. `delegates` are for subgraphs whose delegate
    no plugin supplies. With `mmap` the weights are mapped, so that processes share them; you then promise that
    nothing writes into the file while the module lives.
    """
    offered = as_delegates(delegates)
    return Module(save.read(path, mmap=mmap), offered)


def _unpickled(content: bytes, name: str, delegates: Sequence[Delegate]) -> Module:
    return Module(save.from_bytes(content, name), delegates)


def _call(
    engine: Engine, variants: Variants[Graph, Module] | None, /, *args: object, **kwargs: object
) -> object:
    if variants is not None:
        usual = functools.partial(_call, engine, None, *args, **kwargs)
        return variants.serve(usual, lambda variant: variant(*args, **kwargs), args, kwargs)
    arrays = engine.ports.in_order(args, kwargs)
    if any(map(is_chunked, arrays)):
        return hooks.map_batches(engine, arrays)
    outputs = engine.run(arrays)
    return outputs[0] if engine.program.is_single else tuple(outputs)


def _describe(
    engine: Engine,
    variants: Variants[Graph, Module] | None,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    if variants is not None:
        usual = functools.partial(_describe, engine, None, args, kwargs)
        return variants.serve(usual, lambda variant: variant._describe(args, kwargs), args, kwargs)
    arrays = engine.ports.in_order(args, kwargs)
    if "out" in kwargs or not all(map(view_of, arrays)):  # To C, out= is no input.
        return None
    names = [*list(engine.program.inputs)[: len(args)], *kwargs]
    return engine.launch(arrays, [names.index(name) for name in engine.program.inputs])
