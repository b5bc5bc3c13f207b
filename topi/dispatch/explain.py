"""Tells what a ready call runs, and why."""

import functools
import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

import attrs

from genericfunc import Target, plugins, resolution, scope
from genericfunc.explanation import Candidate
from genericfunc.target import plugin_names
from genericfunc.tracing import GenericCall
from schedules.ir import dtypes
from targets.runtime.device import Spec
from topi.core import csr
from topi.core.arguments import Arguments
from topi.core.calling import name_of
from topi.core.keys import DispatchKey, inputs_of, passed_over
from topi.core.operator import Operator, in_progress
from topi.dispatch.choices import Choice, choice_of, overridden_hooks
from topi.dispatch.explanation import Copy, OperatorExplanation
from topi.dispatch.implementations import candidates_for
from topi.dispatch.prepared import PreparedCall
from topi.dispatch.select import Selection
from topi.dispatch.specialize import request_for


def explanation(prepared: PreparedCall, operator: Operator, arguments: Arguments) -> OperatorExplanation:
    request, compiled = request_for(operator, arguments, prepared.target), prepared.work.compiled
    _, args, kwargs = request.stand_ins()
    with prepared.target:
        chosen, rejected, rejected_schedules = judged(operator, prepared.target, args, kwargs)
    selection, is_tuned = prepared.selection, prepared.selection.record is not None
    chosen, rejected = _as_decided(selection, chosen, rejected)
    choice = choice_of(
        operator, prepared.target, selection.implementation, selection.scheduler, is_tuned, compiled.inner
    )
    chosen = _with_other_overrides(chosen, choice, compiled.schedule)
    inputs = inputs_of(Arguments(args, kwargs))
    types = tuple(dtypes.named(tensor.dtype) for tensor, _ in inputs)
    layouts = tuple(layout for _, layout in inputs)
    executable = compiled.executable
    copies = conversions(arguments, operator.signature)
    if executable is not None and prepared.device is not prepared.home:
        here = prepared.home.name
        there = prepared.target.kind.name if prepared.device is None else prepared.device.name
        outputs = [tensor.name for tensor in compiled.results.tensors]
        copies += _copies(arguments.array_names(operator.signature), prepared.inputs, here, there)
        copies += _copies(outputs, prepared.work.outputs, there, here)
    return OperatorExplanation(
        operator.name,
        prepared.asked,
        chosen,
        rejected,
        plugins.failures(plugin_names(prepared.asked)) + prepared.warnings,
        dispatch_key=DispatchKey(operator.name, prepared.home.name, types, layouts),
        choice=choice,
        schedule=compiled.schedule,
        rejected_schedules=rejected_schedules,
        refused_schedules=compiled.refused,
        copies=tuple(copies),
        fallback=prepared.fallback,
        loops=executable.program if executable else None,
        source=executable.source if executable else "",
        cached=executable is None or executable.is_cached(),
        record=prepared.selection.record,
        estimate=functools.partial(_estimates, prepared, chosen),
        plan=prepared.work.plan,
    )


def judged(
    operator: Operator, target: Target, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[Candidate, tuple[Candidate, ...], tuple[Candidate, ...]]:
    """The implementation that ranks first, those that lose, and the registered schedules that lose."""
    implementations, schedules = candidates_for(operator, target, args, kwargs)
    every = [*scope.scoped_overrides(operator), *operator._overrides.ranked]
    others = [override for override in every if override not in in_progress.get()]
    unused = resolution.judge(target, schedules, operator._schedules.ranked, args, kwargs)[1]
    chosen, rejected = resolution.judge(target, implementations, others, args, kwargs)
    reason = f"it has no parameter for one of this call's options ({', '.join(kwargs)})"
    if csr.holds_sparse((args, kwargs)):
        reason = f"it does not ask for the layout {csr.LAYOUT}"
    rejected, unused = passed_over(rejected, target, reason), passed_over(unused, target, reason)
    return chosen, rejected, tuple(schedule for schedule in unused if schedule.key is not None)


def conversions(arguments: Arguments, signature: inspect.Signature) -> list[Copy]:
    """The copies that convert the sparse matrices which came in another format."""
    owners, views = arguments.owners_of_arrays(), arguments.views
    sizes = [view.size * view.dtype.itemsize for view in views]
    return [
        Copy(name_of(signature, owners[first]), given, csr.LAYOUT, sum(sizes[first : first + 3]))
        for first, given in arguments.sparse
        if given != csr.LAYOUT
    ]


def _as_decided(
    decision: Selection, first: Candidate, others: Sequence[Candidate]
) -> tuple[Candidate, tuple[Candidate, ...]]:
    """The candidates, with the reasons of a contest in place of those of their ranks."""
    candidates, winner = decision.candidates, decision.implementation
    if candidates is None:
        return first, tuple(others)
    reasons = {}
    if decision.record is not None:
        reasons = dict.fromkeys(candidates.entrants, f"a tuning record chose {winner.name}")
        reasons[winner] = "a tuning record chose it"
    elif decision.ratios:
        for entrant, ratio in decision.ratios.items():
            reasons[entrant] = f"it is estimated at {ratio:.3g} times the definition's time"
        plain = candidates.entrants[len(decision.ratios)]
        reasons[plain] = "nothing above it is estimated to beat the definition"
        if plain is not winner:
            reasons[plain] = f"{winner.name} is estimated to beat the definition"

    identity = attrgetter("key", "name", "location")
    told = {identity(entrant): reason for entrant, reason in reasons.items()}
    listed = [attrs.evolve(old, reason=told.get(identity(old), old.reason)) for old in (first, *others)]
    chosen = next((candidate for candidate in listed if identity(candidate) == identity(winner)), first)
    return chosen, tuple(candidate for candidate in listed if candidate is not chosen)


def _with_other_overrides(chosen: Candidate, choice: Choice, calls: Iterable[GenericCall]) -> Candidate:
    """Where the definition runs, an override may still apply: of its schedule, an operator inside or a hook."""
    notes = [f"{choice.schedule} overrides its schedule"] if choice.schedule_key else []
    if names := dict.fromkeys(inner.operator for inner in choice.inner if inner.is_overridden):
        notes.append(f"an override runs in its call of {' and '.join(names)}")
    if not notes and (hooks := overridden_hooks(calls)):
        notes.append(f"an override of {' and '.join(hooks)} runs in its schedule")
    is_misleading = notes and chosen.reason == "no override applies"
    return attrs.evolve(chosen, reason="; ".join(notes)) if is_misleading else chosen


def _estimates(prepared: PreparedCall, chosen: Candidate) -> dict[str, float]:
    from targets.cost import estimate  # Importing topi does without the model.

    decision, plan = prepared.selection, prepared.work.plan
    if decision.candidates and decision.ratios:
        ratios = {"definition": 1, **{entrant.name: ratio for entrant, ratio in decision.ratios.items()}}
        return {name: decision.candidates.baseline * ratio for name, ratio in ratios.items()}
    if plan is None or prepared.work.compiled.has_externs:
        return {}
    return {"definition" if chosen.key is None else chosen.name: estimate(plan)}


def _copies(names: Sequence[str], arrays: Sequence[Spec], source: str, destination: str) -> Iterable[Copy]:
    for name, spec in zip(names, arrays, strict=True):
        yield Copy(name, source, destination, math.prod(spec.shape) * spec.dtype.itemsize)
