"""Say whether each target works here, and else why not and what to do; list the plugins."""

import argparse
import warnings

from rich.console import Console
from rich.text import Text

import targets
from genericfunc import PluginWarning, Target, inventory, plugins, switches
from targets.machine import why_unavailable

_COLOURS = {"loaded": "green", "failed": "red", "off": "yellow"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 if the default target works, else 1."


def run(options: argparse.Namespace, console: Console) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PluginWarning)  # The list of plugins says the same.
        installed = inventory.survey()
        default, problems = str(Target.current() or "cpu"), targets.diagnose()
        if default not in problems:
            problems[default] = why_unavailable(default)
    width = max(map(len, problems))
    for name, problem in problems.items():
        state = Text("works      ", "green") if problem is None else Text("unavailable", "red")
        detail = _hardware(name) if problem is None else str(problem)
        console.print(Text.assemble(f"{name:{width}}  ", state, f"  {detail}".rstrip()), soft_wrap=True)
    console.out("\nPlugins")
    for plugin in installed:
        _show(plugin, console)
    for name in switches.unmatched(plugins.entries()):
        console.out(f"{switches.VARIABLE} names {name!r}, which is no installed plugin's entry or package.")
    works = problems[default] is None
    console.out(f"\nThe default target, {default}, {'works' if works else 'does not work'}.")
    return 0 if works else 1


def _show(plugin: inventory.Plugin, console: Console) -> None:
    title = f"{plugin.distribution} {plugin.version}, {plugin.module} (for {', '.join(plugin.entries)}): "
    console.print(Text.assemble(title, (plugin.state, _COLOURS[plugin.state])), soft_wrap=True)
    details: dict[str, list[str]] = {}
    for heading, item in plugin.effects:
        details.setdefault(heading, []).append(item)
    if plugin.state == "off":
        details["by"] = [switches.setting()]
    if plugin.error is not None:
        details["error"] = f"{type(plugin.error).__name__}: {plugin.error}".splitlines()
    for heading, items in details.items():
        for position, item in enumerate(items):
            console.out(f"  {'' if position else heading:11}{item}")


def _hardware(name: str) -> str:
    facts = targets.facts(name)
    if not facts.model:
        return ""
    vectors = f", {8 * facts.vector_bytes}-bit vectors" if facts.vector_bytes else ""
    return f"{facts.model}, {facts.cores} {'core' if facts.cores == 1 else 'cores'}{vectors}"
