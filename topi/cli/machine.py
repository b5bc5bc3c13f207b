"""The commands ``doctor`` and ``cache``, which describe this installation."""

import argparse
import warnings
from importlib import metadata

from rich.console import Console
from rich.filesize import decimal
from rich.text import Text

import targets
from genericfunc import PluginWarning, Target, discovery, plugins
from genericfunc.keys import canonical
from targets import cache as kernels
from targets.machine import why_unavailable
from topi.cli import counted

_COLOURS = {"loaded": "green", "failed": "red", "off": "yellow"}


def doctor(options: argparse.Namespace, console: Console) -> int:
    with warnings.catch_warnings(action="ignore", category=PluginWarning):  # The list of plugins says it.
        entries = plugins.entries(search_again=True)
        plugins.load([canonical(entry.name) for entry in entries])  # Only running one shows what it adds.
        default, problems = str(Target.current() or "cpu"), targets.diagnose()
        if default not in problems:
            problems[default] = why_unavailable(default)
    width = max(map(len, problems))
    for name, problem in problems.items():
        state = Text("works      ", "green") if problem is None else Text("unavailable", "red")
        detail = _hardware(name) if problem is None else str(problem)
        console.print(Text.assemble(f"{name:{width}}  ", state, f"  {detail}".rstrip()), soft_wrap=True)
    console.out("\nPlugins")
    off = discovery.switched_off(entries)
    for distribution, module in sorted({(entry.distribution, entry.module) for entry in entries}):
        served = [entry.name for entry in entries if entry[1:] == (module, distribution)]
        title = f"{distribution} {_version(distribution)}, {module} (for {', '.join(served)}): "
        _show(title, module, console, is_off=module in off)
    for name in discovery.unmatched(entries):
        console.out(f"{discovery.VARIABLE} names {name!r}, which is no installed plugin's entry or package.")
    works = problems[default] is None
    console.out(f"\nThe default target, {default}, {'works' if works else 'does not work'}.")
    return 0 if works else 1


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution) or "?"
    except (metadata.PackageNotFoundError, OSError, KeyError, TypeError, ValueError):  # It is damaged.
        return "?"


def _show(title: str, module: str, console: Console, *, is_off: bool) -> None:
    error = plugins.error_of(module)
    state = "off" if is_off else "loaded" if error is None else "failed"
    console.print(Text.assemble(title, (state, _COLOURS[state])), soft_wrap=True)
    details: dict[str, list[str]] = {}
    for heading, item in plugins.effects_of(module):
        details.setdefault(heading, []).append(item)
    if is_off:
        details["by"] = [discovery.setting()]
    if error is not None:
        details["error"] = f"{type(error).__name__}: {error}".splitlines()
    for heading, items in details.items():
        for position, item in enumerate(items):
            console.out(f"  {'' if position else heading:11}{item}")


def _hardware(name: str) -> str:
    facts = targets.facts(name)
    if not facts.model:
        return ""
    vectors = f", {8 * facts.vector_bytes}-bit vectors" if facts.vector_bytes else ""
    return f"{facts.model}, {counted(facts.cores, 'core')}{vectors}"


def cache(options: argparse.Namespace, console: Console) -> int:
    usage = kernels.usage()
    held = f"{counted(usage.entries, 'kernel')}, {decimal(usage.bytes)}"
    if options.action == "clear":
        kernels.clear()
        console.out(f"Removed {held} from {kernels.location()}")
    else:
        console.out(f"{kernels.location()}\n{held}, of at most {kernels.DISK_BYTES >> 20} MB")
    return 0
