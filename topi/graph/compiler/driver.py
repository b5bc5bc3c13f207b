"""From a graph to a module: partition it, run each part's passes, and assemble the steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target, scope
from genericfunc.origins import name_of
from genericfunc.target import TargetLike
from schedules.errors import UnknownSizeError
from schedules.ir.speculation import speculating
from targets.backend import or_current
from targets.errors import UnsupportedError
from topi.core.operator import Operator
from topi.dispatch.fallback import apply_policy
from topi.dispatch.select import building_module
from topi.graph.batching.independence import Outline
from topi.graph.compiler.assemble import Assembler, CompilePool
from topi.graph.compiler.partition import CompileOptions, PlacedGraph, Placement, Selector
from topi.graph.ir.graph import Graph, checked_graph
from topi.graph.ir.nodes import tracing_once
from topi.graph.ir.variants import GraphSource, Variants
from topi.graph.module import Module
from topi.graph.runtime.delegates import Delegate, SubgraphDelegate, as_delegates
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.program import ExecutionProgram, Partition
from topi.graph.runtime.transfers import overlapped
from topi.graph.transforms import Pass, module_knobs, passes
from topi.graph.transforms.cse import share_common_subexpressions
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.fold import fold_constants
from topi.graph.transforms.quantize import multiply_as_integers
from topi.state.reachability import functions_of
from topi.state.tracking import follow

Progress = Callable[[int, int], object]

_SIMPLIFYING = (remove_dead_code, multiply_as_integers, fold_constants, share_common_subexpressions)


class Fallback(NamedTuple):
    operator: Operator
    target: Target
    reason: str
    instead: Target

    def announce(self) -> None:
        apply_policy(self.operator, self.target, self.reason, instead=f"'{self.instead}'")


def compile(
    graph: Graph,
    target: TargetLike | None = None,
    *,
    delegates: Iterable[Delegate | TargetLike] = (),
    pin: Mapping[Selector, TargetLike] | None = None,
    exclude: Iterable[Selector] = (),
    split: bool = True,
    progress: Progress | None = None,
) -> Module:
    """A module for `target`, else for the current one, else for the CPU. It needs no device until it is called.

    Each node is offered to the `delegates` in turn. `pin` maps nodes, by name or by operator, to the targets that
    must run them, and `exclude` keeps nodes from all delegates. With ``split=False`` a delegate gets the whole
    graph or none of it. ``progress(done, total)`` is called as nodes are compiled.
    """
    main, offered = or_current(target), as_delegates(delegates)
    if len({main, *(delegate.target for delegate in offered)}) <= len(offered):
        raise InvalidValueError(f"A delegate is named twice, or is the module's own target '{main}'.")
    if isinstance(exclude, str) or not isinstance(exclude, Iterable) or not isinstance(pin or {}, Mapping):
        raise ArgumentError("pin= is a dict from nodes to targets, and exclude= a list of nodes.")
    pinned = [*(pin or {}).items(), *((selector, main) for selector in exclude)]
    return module_of(checked_graph(graph), CompileOptions(main, offered, pinned, split), progress)


@functools.singledispatch
def module_of(graph: Graph, options: CompileOptions, progress: Progress | None = None) -> Module:
    """A front end may register another way to compile its own kind of graph."""
    if graph.deferral:
        return Module(graph, variants_of(graph.source, options))
    # Where only compiling adds guards, as an override's condition does, the graph's own calls make the variants.
    source = graph.source or GraphSource(graph.signature, None)
    source = attrs.evolve(source, trace=source.trace or graph.replayed)
    try:
        with tracing_once(), speculating(graph.variables, graph.guards) as speculation:
            speculation.owner = graph.name
            with scope.assigned(building_module, True):
                program, fallbacks = program_of(graph, options, progress)
            with options.target:
                batchings = Outline(remove_dead_code(graph)).batchings
    except UnknownSizeError as error:
        if not error.variables <= speculation.variables:
            raise
        reason = "an override needs the values of its sizes"
        deferred = attrs.evolve(graph, nodes=(), outputs=(), deferral=reason)
        return Module(deferred, variants_of(attrs.evolve(source, is_deferred=True), options))
    program = attrs.evolve(program, requirements=speculation.guards, batchings=batchings)
    graph.signature.check_solvable(size for storage in program.storages for size in storage.shape)
    for fallback in fallbacks:
        fallback.announce()
    variants = variants_of(source if len(speculation.guards) > len(graph.guards) else graph.source, options)
    return Module(Engine(program, options.delegates, options.spares), variants)


def variants_of(source: GraphSource | None, options: CompileOptions) -> Variants[Module] | None:
    return None if source is None else Variants(source, lambda graph: module_of(graph, options))


def program_of(
    graph: Graph, options: CompileOptions, progress: Progress | None = None
) -> tuple[ExecutionProgram, list[Fallback]]:
    """Call it inside `tracing_once`."""
    with module_knobs.tuned(graph, options.target, has_delegates=bool(options.delegates)):
        return _program_of(graph, options, progress)


def _program_of(
    graph: Graph, options: CompileOptions, progress: Progress | None
) -> tuple[ExecutionProgram, list[Fallback]]:
    main, placement = options.target, Placement(graph, options)
    with main:  # Or a delegate would be weighed on work that is never done.
        graph = _through(_SIMPLIFYING if options.delegates else [remove_dead_code], graph)
    with CompilePool() as pool:
        while True:
            parts, assembler = placement.subgraphs(graph), Assembler(graph, main, pool)
            _assemble(parts, assembler, progress)
            outputs = {} if assembler.failures else assembler.finish()
            if not assembler.failures:
                break
            if assembler.failures.keys() <= placement.failures.keys():  # A pass made the node that fails.
                raise UnsupportedError(next(iter(assembler.failures.values())))
            placement.failures.update(assembler.failures)
    program = ExecutionProgram(
        name=graph.name,
        target=main,
        inputs=assembler.inputs,
        outputs=outputs,
        is_single=graph.is_single,
        steps=overlapped(assembler.steps),
        requirements=graph.guards,
        partitions=[
            Partition(str(place.target), tuple(dict.fromkeys(node.name for node in part.nodes)), reason)
            for place, part, reason in parts
        ],
        choices=assembler.choices,
        refusals=placement.reasons,
        origin=graph.origin,
    )
    return program, [
        Fallback(node.operator, main, placement.reasons[node.name][str(main)], place.target)
        for place, part, _ in parts
        if place in placement.fallbacks
        for node in part.nodes
    ]


def _through(listed: Iterable[Pass], graph: Graph) -> Graph:
    for transform in listed:
        if not isinstance(graph := transform(graph), Graph):
            raise ArgumentError(f"The pass {name_of(transform)} must return a graph, not {graph!r}.")
    return graph


def _assemble(parts: Sequence[PlacedGraph], assembler: Assembler, progress: Progress | None) -> None:
    for function in functions_of(passes):  # `jit` keeps what they make.
        follow(function, is_traced=False)
    passed, total = [], 0
    for place, given, _ in parts:
        with place.target, module_knobs.graph_scope(lambda: module_knobs.PASSES):
            passed.append(_through(_SIMPLIFYING if isinstance(place, SubgraphDelegate) else passes(), given))
        total += 0 if isinstance(place, SubgraphDelegate) else len(passed[-1].nodes)
    counts = itertools.count(1)
    for number, (place, given, _) in enumerate(parts):
        assembler.partition = number
        with place.target:
            if isinstance(place, SubgraphDelegate):
                assembler.add_delegated(given, passed[number], place)
            else:
                assembler.add(given, passed[number], lambda: progress and progress(next(counts), total))
