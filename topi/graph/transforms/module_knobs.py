"""The knobs of a whole module: those of its passes, of each distinct call's algorithm, and of each distinct kernel.

One tuning record holds them all, since they were measured together. Its knobs are named ``<scope>: <knob>``.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import attrs

from genericfunc import Target, scope
from schedules.ir.symbols import Symbol
from schedules.knobs import Settings, setting
from targets.runtime.executable import Executable
from targets.tuning import records
from topi.core.pytree import tree_map
from topi.dispatch.select import digest, hardware_of
from topi.graph.ir.graph import Graph
from topi.graph.ir.nodes import Node, Value, type_text

OPERATOR = "topi.compile"
"""What a module's record has in place of an operator's name."""
PASSES = "passes"

Wanted = Mapping[str, Mapping[str, Hashable]]
"""For each scope, the values of some of its knobs."""


@attrs.define
class ModuleKnobs:
    """What one compile is to choose, and what it found that it could."""

    wanted: Wanted
    record: records.Record | None = None
    """The graph's record, with no result in it."""
    of_graph: dict[str, Settings] = attrs.field(factory=dict)
    """By scope, the knobs that decide which kernels there are."""
    of_kernels: dict[str, Settings] = attrs.field(factory=dict)
    scopes: dict[Executable, str] = attrs.field(factory=dict)


trial: ContextVar[ModuleKnobs | None] = ContextVar("topi.trial_knobs", default=None)
"""Set by the tuner, in place of any record."""
current: ContextVar[ModuleKnobs | None] = ContextVar("topi.module_knobs", default=None)
"""Those of the compile in progress; None if it is untuned."""


@contextlib.contextmanager
def tuned(graph: Graph, target: Target, *, has_delegates: bool) -> Iterator[None]:
    """Compiles inside take the knobs of the tuner's trial, or else of the graph's record."""
    if (knobs := trial.get()) is not None:
        knobs.record, knobs.of_graph, knobs.of_kernels = _blank_record(graph, target), {}, {}
    elif records.of(OPERATOR) and not has_delegates:
        knobs = ModuleKnobs(wanted) if (wanted := recorded(_blank_record(graph, target))) else None
    with scope.assigned(current, knobs), scope.assigned(trial, None):
        yield


@contextlib.contextmanager
def graph_scope(name: Callable[[], str]) -> Iterator[Settings]:
    """Inside, `knob` declares a knob of the graph. Declaring one twice gives the same value."""
    label, knobs = None, current.get()
    with setting(
        {} if knobs is None else knobs.wanted.get(label := name(), {}), shares_names=True
    ) as settings:
        yield settings
    if knobs is not None and label is not None and settings.choices:
        knobs.of_graph[label] = settings


def recorded(blank: records.Record) -> Wanted:
    """The knobs of the latest record for the same graph and hardware."""
    key, flat = (blank.structure, blank.hardware), dict[str, object]()
    for record in records.of(OPERATOR):
        flat = record.knobs if (record.structure, record.hardware) == key else flat
    wanted: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        label, _, knob = name.partition(": ")
        wanted.setdefault(label, {})[knob] = tuple(value) if type(value) is list else value
    return wanted


def flattened(wanted: Wanted) -> dict[str, Hashable]:
    return {f"{label}: {name}": value for label, knobs in wanted.items() for name, value in knobs.items()}


def scope_of(node: Node) -> str:
    """The same in every process, for calls that differ only in their inputs' names and data."""
    return scope_named(node.operator.__name__, (node.operator.name, node.call.args, node.call.kwargs))


def scope_named(name: str, traits: object) -> str:
    def spelled(leaf: object) -> object:
        if type(leaf) is Symbol:  # Its own text would pin its value.
            return str(leaf.as_expr())
        return (type_text(leaf.dtype, leaf.shape), leaf.constant is None) if isinstance(leaf, Value) else leaf

    return f"{name} {digest(tree_map(spelled, traits))[:8]}"


def _blank_record(graph: Graph, target: Target) -> records.Record:
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    places = {value: place for place, value in enumerate(values)}
    nodes = [(scope_of(node), [places.get(value) for value in node.inputs]) for node in graph.nodes]
    return records.Record(
        operator=OPERATOR,
        structure=digest((nodes, [places.get(value) for value in graph.outputs], target.libs)),
        hardware=hardware_of(target),
        shapes=[],
        implementation="definition",
        knobs={},
        seconds=0,
        measured=["definition"],
    )
