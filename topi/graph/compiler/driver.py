"""From a graph to a module: partition it, run each part's passes, and assemble the steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target
from genericfunc.origins import name_of
from genericfunc.target import TargetLike
from targets.builder import or_current
from targets.errors import UnsupportedError
from topi.core.assuming import assumptions
from topi.core.operator import Operator
from topi.dispatch.fallback import apply_policy
from topi.graph.batching.independence import Outline
from topi.graph.compiler.assemble import Assembler, CompilePool, Progress
from topi.graph.compiler.partition import Part, Placement, Selector
from topi.graph.ir.nodes import Graph, checked_graph, tracing_once, variables_of
from topi.graph.module import Module
from topi.graph.runtime.delegates import Delegate, SubgraphDelegate, as_delegates
from topi.graph.runtime.program import Compute, ExecutionProgram, Partition
from topi.graph.runtime.transfers import overlapped
from topi.graph.transforms.binding import remembering_bindings
from topi.graph.transforms.pipeline import Pass, passes
from topi.graph.transforms.quantize import multiply_as_integers
from topi.graph.transforms.simplify import fold_constants, remove_dead_code, share_common_subexpressions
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
    if len({main, *(each.target for each in offered)}) <= len(offered):
        raise InvalidValueError(f"A delegate is named twice, or is the module's own target '{main}'.")
    place = functools.partial(
        Placement, main=main, delegates=offered, pin=pin or {}, exclude=exclude, split=split
    )
    if (module := checked_graph(graph)._module(main, place, progress)) is not None:
        return module
    return module_of(graph, place(graph), progress)


def module_of(
    graph: Graph, placement: Placement, progress: Progress | None, make: Callable[..., Module] = Module
) -> Module:
    """`make` takes the blueprint and the delegates."""
    blueprint, fallbacks = blueprint_of(graph, placement, progress)
    blueprint = attrs.evolve(blueprint, batchings=Outline(remove_dead_code(graph)).batchings)
    module = make(blueprint, placement.delegates)
    module._ports.check_solvable(variables_of(size for each in blueprint.storages for size in each.shape))
    for each in fallbacks:
        each.announce()
    return module


def blueprint_of(
    graph: Graph, placement: Placement, progress: Progress | None = None
) -> tuple[ExecutionProgram, list[Fallback]]:
    main = placement.main.target
    with tracing_once(), remembering_bindings(), assumptions() as assumed, CompilePool() as workshop:
        with main:  # Or a delegate would be weighed on work that is never done.
            graph = _through(_SIMPLIFYING if placement.delegates else [remove_dead_code], graph)
        while True:
            parts, assembler = placement.parts(graph), Assembler(graph, main, workshop)
            _assemble(parts, assembler, progress)
            outputs = {} if assembler.failures else assembler.outputs(graph)
            _await_binaries(assembler, workshop)
            if not assembler.failures:
                break
            if assembler.failures.keys() <= placement.failures.keys():  # A pass made the node that fails.
                raise UnsupportedError(next(iter(assembler.failures.values())))
            placement.failures.update(assembler.failures)
    blueprint = ExecutionProgram(
        name=graph.name,
        target=main,
        inputs=assembler.inputs,
        outputs=outputs,
        is_single=graph.is_single,
        steps=overlapped(assembler.steps),
        requirements={**dict.fromkeys(assumed, graph.name), **graph.requirements},
        partitions=[
            Partition(
                str(each.place.target), tuple(dict.fromkeys(n.name for n in each.graph.nodes)), each.reason
            )
            for each in parts
        ],
        choices=assembler.choices,
        refusals=placement.reasons,
        origin=graph.origin,
    )
    return blueprint, [
        Fallback(node.operator, main, placement.reasons[node.name][str(main)], part.place.target)
        for part in parts
        if part.place in placement.fallbacks
        for node in part.graph.nodes
    ]


def _through(listed: Iterable[Pass], graph: Graph) -> Graph:
    for each in listed:
        if not isinstance(graph := each(graph), Graph):
            raise ArgumentError(f"The pass {name_of(each)} must return a graph, not {graph!r}.")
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


def _await_binaries(assembler: Assembler, workshop: CompilePool) -> None:
    for step in (each for each in assembler.steps if isinstance(each, Compute)):
        try:
            workshop.binaries[step.executable]()
        except UnsupportedError as error:
            if step not in assembler.names:
                raise
            assembler.failures.update(
                ((name, step.executable.target), str(error)) for name in assembler.names[step]
            )
