"""Keeps what a routine lowers to in the kernel cache. Once the binary is there, lowering is most of the wait."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import schedules
import targets
from genericfunc import Target
from schedules import te
from schedules.schedule.fingerprint import fingerprint
from targets import cache
from targets.backend import ask, get_compiler, get_facts
from targets.runtime import serialization
from targets.runtime.executable import Executable
from topi.dispatch import layouts
from topi.dispatch.kinds import is_interpreted


def lowered(
    schedule: te.Schedule,
    inputs: Sequence[te.Tensor],
    outputs: Sequence[te.Tensor],
    target: Target,
    name: str,
) -> tuple[Executable, frozenset[int]]:
    """The executable, and the inputs that its output may lie over."""
    compiler, args = ask(get_compiler, target), [*inputs, *outputs]
    # What a plugin's compiler generates can change with nothing here to show it.
    is_ours = type(compiler).__module__.startswith("targets.") and not is_interpreted(target)
    context = _code(), compiler.identity, str(target), ask(get_facts, target), name
    found = fingerprint(context, schedule, args) if is_ours else None
    if found is not None and (kept := cache.recalled(found[0])) is not None:
        record = json.loads(kept)
        expressions = serialization.read_expressions(record["expressions"], found[1])
        executable = serialization.restore(
            record["program"],
            expressions,
            target,
            binary=compiler if record["program"]["steps"] else b"",
            source=record["source"],
        )
        return executable, frozenset(record["in_place"])
    executable = Executable(schedule, args, target, name)
    in_place = layouts.safe_in_place(executable.program, len(inputs))
    if found is not None:
        writer = serialization.ExpressionWriter()
        writer.add_all(found[1])
        record = {"program": serialization.describe(executable, writer), "expressions": writer.rows}
        record |= {"source": executable.source, "in_place": sorted(in_place)}
        cache.remember(found[0], json.dumps(record).encode())
    return executable, in_place


@functools.cache
def _code() -> list[tuple[str, int, int]]:
    """Changes with any file that has a say in what is kept."""
    folders = (Path(package.__file__ or "").parent for package in (schedules, targets))
    files = [each for folder in folders for kind in ("*.py", "*.h") for each in sorted(folder.rglob(kind))]
    statuses = ((each.name, each.stat()) for each in (*files, Path(layouts.__file__), Path(__file__)))
    return [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]
