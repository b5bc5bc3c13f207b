"""From a graph to a module: partition it, run each part's passes, and assemble the steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import attrs

from genericfunc import ArgumentError, InvalidValueError, Target, scope
from genericfunc.origins import name_of
from genericfunc.target import TargetLike
from schedules.errors import UnknownSizeError
from schedules.ir import speculation, symbols
from schedules.ir.expr import FALSE, Expr, variables_in
from targets import cache
from targets.backend import ask, get_compiler, or_current
from targets.errors import NoCompilerError, UnsupportedError
from topi.core.collector import collecting_rarely
from topi.core.operator import Operator
from topi.dispatch.fallback import apply_policy
from topi.dispatch.kinds import is_compiled_to_c
from topi.dispatch.select import building_module
from topi.graph.batching.independence import Outline
from topi.graph.compiler.assemble import Assembler
from topi.graph.compiler.control import ControlAssembler, with_guards
from topi.graph.compiler.donation import carried_in_place, written_in_place
from topi.graph.compiler.partition import CompileOptions, PlacedGraph, Placement, Selector
from topi.graph.compiler.pool import CompilePool
from topi.graph.export.host_code import can_be_host_code, host_source, variables_of_program
from topi.graph.ir.graph import Graph, checked_graph
from topi.graph.ir.nodes import tracing_once
from topi.graph.ir.variants import GraphSource, Variants
from topi.graph.module import Module
from topi.graph.runtime.delegates import Delegate, SubgraphDelegate, as_delegates
from topi.graph.runtime.engine import Engine
from topi.graph.runtime.host_function import ENTRY
from topi.graph.runtime.program import (
    Batching,
    Compute,
    ExecutionProgram,
    HostCode,
    Partition,
    Require,
    While,
    all_steps,
)
from topi.graph.runtime.transfers import overlapped
from topi.graph.transforms import Pass, module_knobs, passes
from topi.graph.transforms.cse import share_common_subexpressions
from topi.graph.transforms.dce import remove_dead_code
from topi.graph.transforms.fold import fold_constants
from topi.graph.transforms.quantize import multiply_as_integers
from topi.state.reachability import functions_of
from topi.state.tracking import follow

Progress = Callable[[int, int], object]

_STEPS_FOR_HOST_CODE = 24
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


@collecting_rarely()
def module_of(graph: Graph, options: CompileOptions, progress: Progress | None = None) -> Module:
    if graph.deferral:
        return Module(graph, variants_of(graph.source, options))
    # Where only compiling adds guards, as an override's condition does, the graph's own calls make the variants.
    source = graph.source or GraphSource(graph.signature, None)
    source = attrs.evolve(source, trace=source.trace or graph.replayed)
    try:
        with tracing_once(), speculation.speculating(graph.variables, graph.guards) as guessed:
            guessed.owner = graph.name
            with scope.assigned(building_module, True):
                program, fallbacks = program_of(graph, options, progress, guessed.guards)
            with options.target:
                is_plain = not (graph.has_control or graph.updates or graph.groups)
                batchings = (
                    Outline(remove_dead_code(graph)).batchings if is_plain else _never_batched(graph).copy
                )
    except UnknownSizeError as error:
        if not error.variables <= graph.variables:
            raise
        reason = "an override needs the values of its sizes"
        deferred = attrs.evolve(graph, nodes=(), outputs=(), deferral=reason)
        return Module(deferred, variants_of(attrs.evolve(source, is_deferred=True), options))
    program = attrs.evolve(program, batchings=batchings)
    shapes = variables_in(*(size for storage in program.storages for size in storage.shape))
    graph.signature.check_solvable(shapes - program.produced - program.defaults.keys())
    for fallback in fallbacks:
        fallback.announce()
    variants = variants_of(source if len(guessed.guards) > len(graph.guards) else graph.source, options)
    return Module(Engine(program, options.delegates, options.spares), variants)


def _never_batched(graph: Graph) -> list[Batching]:
    problem = "it branches, loops, changes an input or has sizes or results that depend on data"
    return [Batching(tuple(value.name for value in graph.inputs), (), problem)]


def variants_of(source: GraphSource | None, options: CompileOptions) -> Variants[Module] | None:
    return None if source is None else Variants(source, lambda graph: module_of(graph, options))


def program_of(
    graph: Graph,
    options: CompileOptions,
    progress: Progress | None = None,
    guards: Mapping[Expr, str] | None = None,
) -> tuple[ExecutionProgram, list[Fallback]]:
    """Call it inside `tracing_once`. `guards` are those of the speculation around it, to which compiling may add."""
    with module_knobs.tuned(graph, options.target, has_delegates=bool(options.delegates)):
        return _program_of(graph, options, progress, graph.guards if guards is None else guards)


def _program_of(
    graph: Graph, options: CompileOptions, progress: Progress | None, guards: Mapping[Expr, str]
) -> tuple[ExecutionProgram, list[Fallback]]:
    main, placement = options.target, Placement(graph, options)
    for function in functions_of(passes):  # `jit` keeps what they make.
        follow(function, is_traced=False)
    with CompilePool() as pool:
        while True:
            builder = _Builder(Assembler(graph, main, pool), placement, progress)
            assembler, placement.reasons = builder.assembler, {}
            builder.add(graph)
            if not assembler.failures:
                program = _linked(graph, builder, guards)
                pending = _host_code(program, pool) if _gains_from_host_code(graph, program) else None
                assembler.wait()
                code = pending() if pending else None
            if not assembler.failures:
                break
            if assembler.failures.keys() <= placement.failures.keys():  # A pass made the node that fails.
                raise UnsupportedError(next(iter(assembler.failures.values())))
            placement.failures.update(assembler.failures)
    return attrs.evolve(program, host_code=code), [
        Fallback(node.operator, main, placement.reasons[node.name][str(main)], place.target)
        for place, part, _ in builder.parts
        if place in placement.fallbacks
        for node in part.nodes
    ]


@attrs.define
class _Builder:
    """Takes a graph, and in turn each body in it, through its passes to the assembler."""

    assembler: Assembler
    placement: Placement
    progress: Progress | None
    parts: list[PlacedGraph] = attrs.Factory(list)
    _done: int = 0
    _total: int = 0

    def add(self, graph: Graph) -> None:
        assembler, placement, passed = self.assembler, self.placement, []
        outputs = graph.outputs
        with placement.main.target:  # Or a delegate would be weighed on work that is never done.
            graph = _through(_SIMPLIFYING if placement.delegates else [remove_dead_code], graph)
        parts, first = placement.subgraphs(graph), len(self.parts)
        self.parts += parts
        for place, given, _ in parts:
            with place.target, module_knobs.graph_scope(lambda: module_knobs.PASSES):
                passed.append(
                    _through(_SIMPLIFYING if isinstance(place, SubgraphDelegate) else passes(), given)
                )
            self._total += 0 if isinstance(place, SubgraphDelegate) else len(passed[-1].nodes)
        for number, ((place, given, _), ready) in enumerate(zip(parts, passed, strict=True), first):
            assembler.partition = number
            with place.target:
                if isinstance(place, SubgraphDelegate):
                    assembler.add_delegated(given, ready, place)
                else:
                    assembler.add(given, ready, self._tick, ControlAssembler(assembler, self.add).add)
        pairs = zip(outputs, graph.outputs, strict=True)
        assembler.bind(
            {old: assembler.operand(new, placement.main.target) for old, new in pairs if old is not new}
        )

    def _tick(self) -> None:
        self._done += 1
        if self.progress:
            self.progress(self._done, self._total)


def _linked(graph: Graph, builder: _Builder, assumed: Mapping[Expr, str]) -> ExecutionProgram:
    assembler = builder.assembler
    outputs, guards = assembler.finish(), dict(assumed)
    steps, ports = (
        overlapped(assembler.steps),
        {port.storage for port in (*assembler.inputs.values(), *outputs.values())},
    )
    # An extern may refuse its arrays after some writes, and `jit` then runs the whole function again.
    if not any(isinstance(step, Compute) and step.executable.has_externs for step in all_steps(steps)):
        steps = written_in_place(
            steps, [assembler.inputs[graph.inputs[at].name].storage for at in graph.updates], ports
        )
    steps, carries = (
        carried_in_place(steps, assembler.inputs, outputs) if building_module.get() else (steps, [])
    )
    # A variant's own guards are tested on what an earlier call measured, so it tests them again on what it does.
    guards |= {
        guard: graph.name for guard in symbols.guards() if not graph.produced.isdisjoint(guard.variables)
    }
    late = {guard: name for guard, name in guards.items() if not graph.produced.isdisjoint(guard.variables)}
    return ExecutionProgram(
        name=graph.name,
        target=builder.placement.main.target,
        inputs=assembler.inputs,
        outputs=outputs,
        is_single=graph.is_single,
        steps=[
            *with_guards(steps, late),
            *([Require(graph.unfinished, (), (), 0, FALSE)] if graph.unfinished else []),
        ],
        requirements={guard: name for guard, name in guards.items() if guard not in late},
        partitions=[
            Partition(str(place.target), tuple(dict.fromkeys(node.name for node in part.nodes)), reason)
            for place, part, reason in builder.parts
        ],
        choices=assembler.choices,
        refusals=builder.placement.reasons,
        origin=graph.origin,
        groups=graph.groups,
        carries=[*assembler.carries, *carries],
    )


def _gains_from_host_code(graph: Graph, program: ExecutionProgram) -> bool:
    """Without it, Python runs each step of a loop, and plans all steps for each new set of sizes."""
    is_long = bool(graph.variables) and len(program.steps) >= _STEPS_FOR_HOST_CODE
    has_loop = any(isinstance(step, While) for step in program.all_steps)
    is_wanted = has_loop or is_long or bool(program.carries) or not (program.is_straight or graph.unfinished)
    return is_wanted and is_compiled_to_c(program.target) and can_be_host_code(program)


def _host_code(program: ExecutionProgram, pool: CompilePool) -> Callable[[], HostCode] | None:
    """Starts to compile it, and gives a function that waits for that."""
    variables = variables_of_program(program)
    try:
        compiler = ask(get_compiler, program.target)
    except NoCompilerError:
        return None
    source = host_source([(program, variables, f"int64_t {ENTRY}")])
    binary = pool.started(lambda: cache.compiled(compiler, source))
    return lambda: HostCode(binary(), variables)


def _through(listed: Iterable[Pass], graph: Graph) -> Graph:
    for transform in listed:
        if not isinstance(graph := transform(graph), Graph):
            raise ArgumentError(f"The pass {name_of(transform)} must return a graph, not {graph!r}.")
    return graph
