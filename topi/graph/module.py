"""`Module`: a compiled graph."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any

from genericfunc import ArgumentError, InvalidValueError
from genericfunc.errors import close_names
from genericfunc.target import TargetLike
from schedules.ir.expr import Var
from targets.errors import UnsupportedError
from targets.runtime.arrays import view_of
from targets.runtime.native import call_table
from topi.core.collector import collecting_rarely
from topi.dispatch.fallback import callers_frame
from topi.errors import ShapeError
from topi.graph.export import save
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import type_text
from topi.graph.ir.signature import InputSignature
from topi.graph.ir.variants import HasVariants, Variants, trial_sizes
from topi.graph.runtime.batches import Started, finished, in_turn
from topi.graph.runtime.delegates import Delegate, as_delegates
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.plan import sample_plan
from topi.graph.runtime.profiling import Profile, profile
from topi.graph.runtime.program import ExecutionProgram
from topi.graph.runtime.report import ModuleReport, report_of
from topi.graph.runtime.session import Session

_POWERS_TRIED = 17


class Module(HasVariants):
    """Made by `topi.compile` and `topi.load`. Call it with its inputs, by position or by name."""

    def __init__(self, body: Engine | Graph, variants: Variants[Module] | None = None) -> None:
        """`body` is a graph if that has no nodes, so that all is compiled when a call needs it."""
        self._body, self._variants = body, variants
        # A weak reference, so that the weights go with the module and wait for no collection.
        own: Any = weakref.proxy(self)
        self._call = call_table(functools.partial(Module._run, own), functools.partial(Module._describe, own))

    @property
    def signature(self) -> InputSignature:
        """Internal: checks a call against its inputs and its guards."""
        return self._body.signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def _run(self, /, *args: object, **kwargs: object) -> object:
        return self.with_variant(lambda variant, arrays: variant._body.run(arrays), args, kwargs)

    def start(self, /, carry: Mapping[str, str], **first_values: Any) -> Session:
        """A callable with state of its own: each output in `carry` is the next call's input of the name it maps to.

        It takes the other inputs, and gives the other outputs. The state stays on the module's device, where it grows
        or is written in place. A carried input that has no first value starts empty, or as zeros if its size is fixed.
        """
        return Session(self._body, self._run, carry, first_values)

    def map(self, batches: Iterable[Any]) -> Generator[Any, None, None]:
        """Lazily gives what a call would for each batch, in order. One batch is copied while another runs.

        A batch is an array, a tuple or a list of inputs by position, or a mapping of them by name. On a device it
        reads one batch ahead, and the iterable may refill the same arrays each time. An error is raised after the
        results of all earlier batches, and ends the stream.
        """
        if isinstance(batches, str | Mapping) or not (
            isinstance(batches, Iterable) or hasattr(type(batches), "__getitem__")
        ):
            raise ArgumentError(
                f"map takes an iterable of batches, such as a list of dicts, not {type(batches).__name__}."
            )
        return in_turn(self._start(batch) for batch in batches)

    def _start(self, batch: object) -> Started:
        kwargs = batch if isinstance(batch, Mapping) else {}
        args = batch if isinstance(batch, tuple | list) else () if batch is kwargs else (batch,)
        if isinstance(self._body, Engine) and self._body.is_on_host:
            return finished(self._call(*args, **kwargs))

        def start(variant: Module, arrays: Sequence[object]) -> Started:
            body = variant._body
            return body.start(arrays) if isinstance(body, Engine) else finished(body.run(arrays))

        return self.with_variant(start, args, kwargs)

    def _describe(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        def launch(variant: Module, arrays: Sequence[object]) -> object:
            names = variant.input_names
            order = list(map([*names[: len(args)], *kwargs].index, names))
            return variant._body.launch(arrays, order) if isinstance(variant._body, Engine) else None

        if "out" in kwargs or not all(map(view_of, (*args, *kwargs.values()))):  # To C, out= is no input.
            return None
        return self.with_variant(launch, args, kwargs)

    def _engine(self, action: str) -> Engine:
        if isinstance(body := self._body, Graph):
            raise UnsupportedError(
                f"{body.name} is compiled only when it is called, and cannot be {action}: {body.deferral}."
            )
        return body

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of its inputs, in the order in which a call takes them."""
        return self.signature.names

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of its outputs, in the order in which a call gives them."""
        return self._body.result_names

    def report(self, sizes: Mapping[str, int] | None = None) -> ModuleReport:
        """What runs where, and why. Bytes are for these symbolic `sizes`, by name.

        Any other size counts as 1, or else as a small size that the graph takes.
        """
        return report_of(sample_plan(*self._sample(sizes or {}, "reported")))

    def _sample(self, sizes: Mapping[str, int], action: str) -> tuple[ExecutionProgram, Mapping[Var, int]]:
        """The program that serves these sizes, and values that it takes for all of its own."""
        if isinstance(self._body, Graph):
            return self._program_for(self._values(sizes, default=1), action)
        if sizes.keys() >= {variable.name for variable in self.signature.variables}:
            with contextlib.suppress(ShapeError):
                return self._program_for(self._values(sizes, default=1), action)
        given = {size: value for size, value in self._values(sizes, default=1).items() if size.name in sizes}
        powers = [self._values(sizes, default=1 << power) for power in range(_POWERS_TRIED)]
        for values in (*powers, *(trial | given for trial in trial_sizes(self.signature))):
            with contextlib.suppress(ShapeError):
                self.signature.sizes(self.signature.types(values))
                sample_plan(self._body.program, values)
                return self._body.program, values
        return self._body.program, self._values(sizes, default=1)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Runs it several times on these inputs, waiting for each step, and gives the time of each."""

        def timed(variant: Module, arrays: Sequence[object]) -> Profile:
            return profile(variant._engine("profiled"), arrays)

        return self.with_variant(timed, args, kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which replaces any other only when it is complete.

        The file holds no variants, so a warning names each guard that would turn valid sizes away.
        """
        save.save(self._engine("saved").program, path)
        self._warn_of_limits("saved")

    def export_c(
        self,
        folder: str | os.PathLike[str],
        sizes: Mapping[str, int] | None = None,
        *,
        name: str | None = None,
    ) -> None:
        """Writes C, a header, an example and a Makefile. A symbolic size is an argument, unless `sizes` fixes it.

        The files and the functions bear `name`, by default the module's own. Other modules in `folder` stay.
        """
        from topi.graph.export import c_project  # It is slow to import, and few programs need it.

        sizes = sizes or {}
        if arguments := [size for size in self.signature.variables if size.name not in sizes]:
            self._engine("exported with symbolic sizes")
            c_project.export(*self._sample(sizes, "exported"), arguments, folder, name)
            self._warn_of_limits("exported")
        else:
            c_project.export(*self._program_for(self._values(sizes, default=1), "exported"), [], folder, name)

    def _program_for(
        self, values: Mapping[Var, int], action: str
    ) -> tuple[ExecutionProgram, Mapping[Var, int]]:
        """That of the variant that serves these sizes, and the values of its own."""

        def program(variant: Module, inputs: Sequence[Any]) -> tuple[ExecutionProgram, Mapping[Var, int]]:
            if not (found := variant._engine(action).program).unfinished:
                return found, variant.signature.sizes(inputs)
            raise UnsupportedError(f"{found.name} cannot be {action}, since {found.unfinished}.")

        if len(self.signature.inputs) < len(self.input_names):
            self._engine(action)
        return self.with_variant(program, self.signature.types(values), {})

    @functools.cached_property
    def _limits(self) -> str:
        guards = self._variants.limits(self.signature) if self._variants else ()
        return " and ".join(f"{guard} (for {self.signature.guards[guard]!r})" for guard in guards)

    def _warn_of_limits(self, action: str) -> None:
        if limits := self._limits:
            warnings.warn(
                f"Once it is {action}, {self.signature.owner} takes only sizes with {limits}. Other valid sizes "
                "need a variant, which only this module can compile. For those, compile it with fixed sizes.",
                stacklevel=callers_frame()[1],
            )

    def _values(self, sizes: Mapping[str, int], default: int) -> dict[Var, int]:
        owner, names = self.signature.owner, [variable.name for variable in self.signature.variables]
        for name, size in sizes.items():
            if name not in names:
                raise InvalidValueError(f"{owner} has no symbolic size {name!r}. {close_names(name, names)}")
            if not hasattr(size, "__index__") or size < 0:
                raise InvalidValueError(f"The size {name!r} must be a whole number from 0 up, not {size!r}.")
        return {variable: int(sizes.get(variable.name, default)) for variable in self.signature.variables}

    def __reduce__(self) -> tuple[object, ...]:
        content = save.to_bytes((engine := self._engine("pickled")).program)
        self._warn_of_limits("pickled")
        return _unpickled, (content, engine.program.name, engine.delegates)

    def __repr__(self) -> str:
        if isinstance(self._body, Graph):
            return f"<module {self._body.name}({', '.join(self.input_names)}), compiled when it is called>"
        program = self._body.program
        inputs, outputs = (
            ", ".join(f"{name}: {type_text(port.dtype, port.shape)}" for name, port in ports.items())
            for ports in (program.inputs, program.outputs)
        )
        return f"<module {program.name}({inputs}) -> ({outputs}) for '{program.target}'>"


@collecting_rarely()
def load(
    path: str | os.PathLike[str], *, delegates: Iterable[Delegate | TargetLike] = (), mmap: bool = False
) -> Module:
    """The module that `Module.save` wrote. It needs no compiler, and nothing done to the file later affects it.

    The file holds machine code, so trust it as you would a program. `delegates` are for subgraphs whose delegate
    no plugin supplies. With `mmap` the weights are mapped, so that processes share them; you then promise that
    nothing writes into the file while the module lives.
    """
    offered = as_delegates(delegates)
    return Module(Engine(save.read(path, mmap=mmap), offered, []))


def _unpickled(content: bytes, name: str, delegates: Sequence[Delegate]) -> Module:
    return Module(Engine(save.from_bytes(content, name), delegates, []))
