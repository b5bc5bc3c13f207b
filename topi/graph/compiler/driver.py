"""From a graph to a module: partition it, run each part's passes, and assemble the steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target
from genericfunc.origins import name_of
from genericfunc.target import TargetLike
from schedules.errors import UnknownSizeError
from schedules.ir.speculation import speculating
from targets.backend import or_current
from targets.errors import UnsupportedError
from topi.core.operator import Operator
from topi.dispatch.fallback import apply_policy
from topi.graph.batching.independence import Outline
from topi.graph.compiler.assemble import Assembler, CompilePool, Progress
from topi.graph.compiler.partition import Part, Placement, Selector
from topi.graph.ir.graph import Graph, checked_graph
from topi.graph.ir.nodes import tracing_once, variables_of
from topi.graph.ir.variants import GraphSource, Variants
from topi.graph.module import DeferredModule, Module
from topi.graph.runtime.delegates import Delegate, SubgraphDelegate, as_delegates
from topi.graph.runtime.program import Compute, ExecutionProgram, Partition
from topi.graph.runtime.transfers import overlapped
from topi.graph.transforms.binding import remembering_bindings
from topi.graph.transforms.cse import share_common_subexpressions
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.fold import fold_constants
from topi.graph.transforms.pipeline import Pass, passes
from topi.graph.transforms.quantize import multiply_as_integers
from topi.state.reachability import functions_of
from topi.state.tracking import follow

_SIMPLIFYING = (remove_dead_code, multiply_as_integers, fold_constants, share_common_subexpressions)


@attrs.frozen
class Fallback:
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
    exclude = list(exclude) if isinstance(exclude, Iterator) else exclude  # Each variant needs it again.
    place = functools.partial(
        Placement, main=main, delegates=offered, pin=pin or {}, exclude=exclude, split=split
    )
    return module_of(checked_graph(graph), main, place, progress)


@functools.singledispatch
def module_of(
    graph: Graph, target: Target, place: Callable[[Graph], Placement], progress: Progress | None = None
) -> Module:
    """A front end may register another way to compile its own kind of graph."""
    if graph.deferral:
        return DeferredModule(graph, variants_of(graph.source, target, place))
    try:
        with speculating(graph.variables, graph.guards) as speculation:
            speculation.owner, placement = graph.name, place(graph)
            program, fallbacks = program_of(graph, placement, progress)
            batchings = Outline(remove_dead_code(graph)).batchings
    except UnknownSizeError as error:
        if not error.variables <= speculation.variables:
            raise
        deferred = attrs.evolve(
            graph, nodes=(), outputs=(), deferral="an override needs the values of its sizes"
        )
        return DeferredModule(deferred, variants_of(_source_or_replay(graph), target, place))
    source = _source_or_replay(graph) if len(speculation.guards) > len(graph.guards) else graph.source
    program = attrs.evolve(program, requirements=speculation.guards, batchings=batchings)
    module = Module(program, placement.delegates, variants_of(source, target, place))
    graph.signature.check_solvable(
        variables_of(size for storage in program.storages for size in storage.shape)
    )
    for fallback in fallbacks:
        fallback.announce()
    return module


def _source_or_replay(graph: Graph) -> GraphSource[Graph]:
    """Where only compiling adds guards, as an override's condition does, the graph's own calls make the variants."""
    source = graph.source or GraphSource(graph.signature, None)
    return attrs.evolve(source, trace=source.trace or graph.replayed)


def variants_of(
    source: GraphSource[Graph] | None, target: Target, place: Callable[[Graph], Placement]
) -> Variants[Graph, Module] | None:
    return None if source is None else Variants(source, lambda graph: module_of(graph, target, place))


def program_of(
    graph: Graph, placement: Placement, progress: Progress | None = None
) -> tuple[ExecutionProgram, list[Fallback]]:
    main = placement.main.target
    with tracing_once(), remembering_bindings(), CompilePool() as pool:
        with main:  # Or a delegate would be weighed on work that is never done.
            graph = _through(_SIMPLIFYING if placement.delegates else [remove_dead_code], graph)
        while True:
            parts, assembler = placement.parts(graph), Assembler(graph, main, pool)
            _assemble(parts, assembler, progress)
            outputs = {} if assembler.failures else assembler.outputs(graph)
            _await_binaries(assembler, pool)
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
            Partition(
                str(part.place.target), tuple(dict.fromkeys(n.name for n in part.graph.nodes)), part.reason
            )
            for part in parts
        ],
        choices=assembler.choices,
        refusals=placement.reasons,
        origin=graph.origin,
    )
    return program, [
        Fallback(node.operator, main, placement.reasons[node.name][str(main)], part.place.target)
        for part in parts
        if part.place in placement.fallbacks
        for node in part.graph.nodes
    ]


def _through(listed: Iterable[Pass], graph: Graph) -> Graph:
    for transform in listed:
        if not isinstance(graph := transform(graph), Graph):
            raise ArgumentError(f"The pass {name_of(transform)} must return a graph, not {graph!r}.")
    return graph


def _assemble(parts: Sequence[Part], assembler: Assembler, progress: Progress | None) -> None:
    for function in functions_of(passes):  # `jit` keeps what they make.
        follow(function, is_traced=False)
    passed = []
    for part in parts:
        with part.place.target:
            passed.append(
                _through(_SIMPLIFYING if isinstance(part.place, SubgraphDelegate) else passes(), part.graph)
            )
    total = sum(
        len(graph.nodes)
        for part, graph in zip(parts, passed, strict=True)
        if not isinstance(part.place, SubgraphDelegate)
    )
    counts = iter(range(1, total + 1))
    for number, (part, graph) in enumerate(zip(parts, passed, strict=True)):
        with part.place.target:
            if isinstance(part.place, SubgraphDelegate):
                assembler.add_delegated(number, part.graph, graph, part.place)
            else:
                assembler.add(number, part.graph, graph, lambda: progress and progress(next(counts), total))


def _await_binaries(assembler: Assembler, pool: CompilePool) -> None:
    for step in (step for step in assembler.steps if isinstance(step, Compute)):
        try:
            pool.binaries[step.executable]()
        except UnsupportedError as error:
            if step not in assembler.names:
                raise
            assembler.failures.update(
                ((name, step.executable.target), str(error)) for name in assembler.names[step]
            )
