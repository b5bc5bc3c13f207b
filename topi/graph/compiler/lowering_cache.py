"""Keeps lowered kernels on disk. Once a binary is cached, scheduling and lowering are most of the wait.

An entry is pickled. It lies among the cache's machine code, under the same checks of its owner and its checksum.
"""

import contextlib
import functools
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

import schedules
import targets
from genericfunc import Target, registry, trace
from genericfunc.registry import Registration
from genericfunc.tracing import is_tracing
from schedules import schedule_auto, te
from schedules.ir.expr import Expr, Var
from schedules.ir.symbols import guards
from schedules.knobs import Settings
from schedules.schedule.fingerprint import fingerprint
from targets import cache
from targets.backend import Compiler, ask, get_compiler, get_facts
from targets.runtime import serialization
from topi.core.code import is_ours
from topi.dispatch import kernels, layouts
from topi.dispatch.choices import overridden_hooks
from topi.dispatch.implementations import scheduled
from topi.dispatch.kernels import CompiledKernel, lower_kernel
from topi.dispatch.kinds import is_interpreted


def lowered(
    scheduler: Registration,
    knobs: Settings,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[te.Tensor],
    target: Target,
    name: str,
) -> CompiledKernel:
    """Schedules and lowers `outputs`, unless that has been done. Call it inside `target`, with `knobs` set."""
    compiler, is_automatic = ask(get_compiler, target), scheduler.function is schedule_auto
    # Where only our own code schedules, the definition is key enough. A trace has to see the hooks run.
    hooks = _hooks(target) if is_automatic and not is_tracing() else None
    with trace() if hooks is None else contextlib.nullcontext(()) as calls:
        schedule = scheduled(scheduler, outputs) if hooks is None else te.create_schedule(outputs)
    found, assumed = None, guards()
    # What a plugin's compiler generates can change with nothing here to show it.
    if is_ours(type(compiler).__module__) and not is_interpreted(target):
        context = _code(), compiler.identity, str(target), ask(get_facts, target), name
        found = fingerprint(
            context, is_automatic, hooks, dict(knobs.wanted), assumed, schedule, inputs, outputs
        )
    if found is not None and (entry := cache.recalled(found[0])) is not None:
        kernel = _restored(entry, found[1], target, compiler)
        declared = knobs if hooks is None else kernel.knobs  # Equal schedules may have come from other knobs.
        return attrs.evolve(kernel, knobs=declared, hooks=overridden_hooks(calls))
    if hooks is not None:
        schedule = scheduled(scheduler, outputs)
    prepares = is_automatic and not is_interpreted(target)
    kernel = lower_kernel(schedule, inputs, outputs, target, name, prepares_constants=prepares)
    kernel = attrs.evolve(kernel, knobs=knobs)
    if found is not None and len(guards()) == len(assumed):  # An entry could not add the new guards.
        with contextlib.suppress(RecursionError):  # Some expression is too deep to pickle.
            cache.remember(found[0], _entry(kernel, found[1]))
    return attrs.evolve(kernel, hooks=overridden_hooks(calls))


def _hooks(target: Target) -> list[tuple[str, str]] | None:
    """The overrides of schedules and back ends that apply to `target`. None if another package has a say in them."""
    prefixes = ("schedule", "targets.")
    hooks = [hook for name, hook in list(registry.functions.items()) if name.startswith(prefixes)]
    # A default names no module if the hook was declared with it, and also if a thread has set it.
    entries = [
        (hook.name, entry)
        for hook in hooks
        for entry in hook._chain(target)
        if entry.key or entry.run.module or not is_ours(getattr(entry.function, "__module__", None))
    ]
    if not all(is_ours(entry.run.module) and not entry.scoped for _, entry in entries):
        return None
    return sorted((name, entry.name) for name, entry in entries)


class _Pickler(pickle.Pickler):
    """Writes expressions as bare copies, which are enough to evaluate."""

    def reducer_override(self, value: object) -> Any:
        return (_blank, (type(value),), value.__getstate__()) if isinstance(value, Expr) else NotImplemented


def _blank(kind: type[Expr]) -> Expr:
    return object.__new__(kind)


def _entry(kernel: CompiledKernel, variables: Sequence[Var]) -> bytes:
    writer, file = serialization.ExpressionWriter(), io.BytesIO()
    writer.add_all(variables)
    program = serialization.describe(kernel.executable, writer)
    rest = kernel.inputs, kernel.used, kernel.prepared, kernel.in_place, kernel.refused, kernel.knobs
    has_kernels = bool(kernel.executable.program.kernels)
    _Pickler(file).dump((program, writer.rows, kernel.executable.source, has_kernels, rest))
    return file.getvalue()


def _restored(entry: bytes, variables: Sequence[Var], target: Target, compiler: Compiler) -> CompiledKernel:
    program, rows, source, has_kernels, rest = pickle.loads(entry)
    expressions, code = serialization.read_expressions(rows, variables), compiler if has_kernels else b""
    return CompiledKernel(
        serialization.restore(program, expressions, target, binary=code, source=source), *rest
    )


@functools.cache
def _code() -> list[tuple[str, int, int]]:
    """Changes with any file that has a say in what is kept."""
    folders = (Path(package.__file__ or "").parent for package in (schedules, targets))
    files = [file for folder in folders for file in sorted([*folder.rglob("*.py"), *folder.rglob("*.h")])]
    files += [Path(file or "") for file in (layouts.__file__, kernels.__file__, __file__)]
    return [(file.name, status.st_size, status.st_mtime_ns) for file in files for status in [file.stat()]]
