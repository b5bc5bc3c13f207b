"""`Module`: a compiled graph."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from genericfunc import InvalidValueError
from genericfunc.errors import close_names
from schedules.ir.expr import Var
from targets.runtime.arrays import view_of
from targets.runtime.native import call_table
from topi.core.arguments import is_chunked
from topi.errors import ShapeError
from topi.graph.ir.nodes import type_text
from topi.graph.runtime.delegates import Delegate
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.plan import ExecutionPlan
from topi.graph.runtime.program import ExecutionProgram

if TYPE_CHECKING:
    from topi.graph.runtime.profiling import Profile
    from topi.graph.runtime.report import Report

_POWERS_TRIED = 17


class Module:
    """Made by `topi.compile` and `topi.load`. Call it with its inputs, by position or by name."""

    def __init__(self, blueprint: ExecutionProgram, delegates: Sequence[Delegate] = ()) -> None:
        self._engine = engine = Engine(blueprint, delegates)
        self._blueprint, self._ports, self._delegates = blueprint, engine.ports, delegates
        # Not methods, so that the weights go with the last reference, and wait for no collection.
        self._call = call_table(functools.partial(_call, engine), functools.partial(_describe, engine))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    @property
    def input_names(self) -> tuple[str, ...]:
        """In the order in which a call takes them."""
        return tuple(self._blueprint.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """In the order in which a call gives them."""
        return tuple(self._blueprint.outputs)

    def report(self, sizes: Mapping[str, int] | None = None) -> Report:
        """What runs where, and why. Bytes are for these symbolic `sizes`, by name.

        Any other counts as 1; or, where that is too small for the graph, as the first power of two that is not.
        """
        from topi.graph.runtime.report import report_of

        for power in range(_POWERS_TRIED):
            with contextlib.suppress(ShapeError):
                return report_of(
                    ExecutionPlan(self._blueprint, self._values(sizes or {}, default=1 << power))
                )
        return report_of(ExecutionPlan(self._blueprint, self._values(sizes or {}, default=1)))

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Runs it several times on these inputs, waiting for each step, and gives the time of each."""
        from topi.graph.runtime.profiling import profile

        return profile(self._engine, self._ports.in_order(args, kwargs))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces any other only when it is complete."""
        from topi.graph.export.save import save

        save(self._blueprint, path)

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
        from topi.graph.export.c_project import export

        values = self._values(sizes or {}, default=None)
        self._ports.check(values)
        export(ExecutionPlan(self._blueprint, values), folder, name)

    def _values(self, sizes: Mapping[str, int], default: int | None) -> dict[Var, int]:
        names = [each.name for each in self._ports.variables]
        for name, size in sizes.items():
            if name not in names:
                raise InvalidValueError(
                    f"{self._blueprint.name} has no symbolic size {name!r}. {close_names(name, names)}"
                )
            if not hasattr(size, "__index__") or size < 0:
                raise InvalidValueError(
                    f"The size {name!r} is a whole number that is not negative, not {size!r}."
                )
        if default is None and (missing := [name for name in names if name not in sizes]):
            raise InvalidValueError(f"Give a value in sizes= for each of {', '.join(missing)}.")
        return {each: int(sizes.get(each.name, default or 0)) for each in self._ports.variables}

    def __reduce__(self) -> tuple[Any, ...]:
        from topi.graph.export.save import from_bytes, to_bytes

        return from_bytes, (to_bytes(self._blueprint), self._blueprint.name, self._delegates)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name}: {type_text(port.dtype, port.shape)}" for name, port in ports.items())
            for ports in (self._blueprint.inputs, self._blueprint.outputs)
        )
        return f"<module {self._blueprint.name}({inputs}) -> ({outputs}) for '{self._blueprint.target}'>"


def _call(engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    arrays = engine.ports.in_order(args, kwargs)
    if any(map(is_chunked, arrays)):
        from topi.cluster.batching import over_batches  # It imports Dask.

        return over_batches(engine, arrays)
    outputs = engine.run(arrays)
    return outputs[0] if engine.blueprint.is_single else tuple(outputs)


def _describe(engine: Engine, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    arrays = engine.ports.in_order(args, kwargs)
    if "out" in kwargs or not all(map(view_of, arrays)):  # To C, out= is no input.
        return None
    names = [*list(engine.blueprint.inputs)[: len(args)], *kwargs]
    return engine.launch(arrays, [names.index(name) for name in engine.blueprint.inputs])
