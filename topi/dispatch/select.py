"""Chooses among implementations that compete: by a tuning record, else by their costs."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs

from genericfunc import Target, resolution, scope
from genericfunc.registry import BUILT_IN_PRIORITY, Registration
from schedules import knobs, te
from schedules.ir import cost as sizes
from schedules.ir import dtypes, symbols
from schedules.ir.expr import Call, Expr, Read, Reduce, Var, evaluate, walk
from schedules.ir.promotion import convert
from schedules.te.tensor import operations_behind
from targets.backend import ask, get_facts
from targets.errors import UnsupportedError
from targets.runtime.device import Spec
from targets.tuning import records
from topi.core.arguments import Arguments
from topi.core.calling import as_taken_by, options_unknown_to
from topi.core.code import writes_message
from topi.core.keys import checked_ratio, cost_of, deciders_of
from topi.core.operator import Operator
from topi.core.pytree import tree_map
from topi.dispatch.implementations import candidates_for, defined
from topi.dispatch.specialize import Request
from topi.state.tracking import follow

# Stored records hold the digests made here, so a change to what goes into one orphans them.
_FACTS = (
    "model", "cores", "vector_bytes", "cache_bytes", "features", "max_num_threads", "thread_warp_size",
    "max_shared_memory_per_block",
)  # fmt: skip

building_module: ContextVar[bool] = ContextVar("topi.building_module", default=False)
"""Whether the choice is for a module, which cannot be saved if it has a step in Python."""


@attrs.frozen(eq=False)
class Selection:
    """What runs a call."""

    implementation: Registration
    scheduler: Registration
    candidates: "Candidates | None" = None
    """None if their ranks alone decided."""
    record: records.Record | None = None
    ratios: Mapping[Registration, Any] = attrs.field(factory=dict)
    """Of each competing implementation's time to the definition's."""

    @property
    def knobs(self) -> Mapping[str, Any]:
        return self.record.knobs if self.record else {}


class Candidates:
    """The implementations whose conditions hold for one call, best ranked first and ending with the definition.

    `args` and `kwargs` have tensors in place of arrays, and their sizes may be symbols. Make it inside `target`.
    """

    def __init__(
        self, operator: Operator, target: Target, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> None:
        chain, schedules = candidates_for(operator, target, args, kwargs)
        for function in deciders_of(*schedules):
            follow(function)
        self.operator, self.target = operator, target
        self.scheduler = resolution.first_accepting(schedules, args, kwargs)
        self._args, self._kwargs = args, kwargs
        self.entrants: list[Registration] = []
        """Those that a record may choose. A user's override with no cost hides all that is ranked below it."""
        for registration in chain:
            for function in deciders_of(registration):
                follow(function)
            if registration.when is None or registration.when(*args, **kwargs):
                self.entrants.append(registration)
                if cost_of(registration) is None and registration.priority != BUILT_IN_PRIORITY:
                    # Between equals, the order of names must not decide whether it wins outright.
                    rank = registration.key, registration.priority
                    above = [entrant for entrant in self.entrants if (entrant.key, entrant.priority) != rank]
                    self.entrants = [*above, registration]
                    break
        self.definition = chain[-1]
        self.labels: dict[Registration, str] = {}
        """What records call each."""
        for entrant in (*self.entrants, self.definition):
            label = "definition" if entrant.key is None else f"{entrant.key}:{entrant.name}"
            while label in self.labels.values():
                label += "'"
            self.labels.setdefault(entrant, label)

    @property
    def rivals(self) -> list[Registration]:
        """The entrants but for our own algorithms. Those outrank only the definition, and a record may lack them."""
        libraries = self.target.libs or ()
        return [
            entry for entry in self.entrants if entry.priority != BUILT_IN_PRIORITY or entry.name in libraries
        ]

    def decide(self) -> Selection:
        if (record := self.record()) is None:
            return self.by_cost()
        winner = next(entrant for entrant in self.entrants if self.labels[entrant] == record.implementation)
        untried = [entrant for entrant in self.entrants if self.labels[entrant] not in record.measured]
        if untried and winner is self.definition:
            return Selection(untried[0], self.scheduler, self)
        return Selection(winner, self.scheduler, self, record)

    def by_cost(self) -> Selection:
        place = next(at for at, entrant in enumerate(self.entrants) if cost_of(entrant) is None)
        ratios = {entrant: self.relative_cost(entrant) for entrant in self.entrants[:place]}
        # The first with no cost runs in the definition's place, unless one above it beats the definition.
        best = min(ratios, key=ratios.__getitem__, default=None)
        winner = best if best is not None and ratios[best] < 1 else self.entrants[place]
        return Selection(winner, self.scheduler, self if ratios else None, None, ratios)

    def record(self) -> records.Record | None:
        if not (known := records.of(self.operator.name)):
            return None
        wanted, hardware = {self.labels[entrant] for entrant in self.entrants}, self.hardware()
        required = {self.labels[entrant] for entrant in self.rivals}
        fitting = [
            record
            for record in known
            if record.hardware == hardware
            and record.implementation in wanted
            and required <= set(record.measured)
        ]
        if not fitting:
            return None
        structure, shapes = self.problem
        return records.nearest((record for record in fitting if record.structure == structure), shapes)

    def hardware(self) -> str:
        return hardware_of(self.target)

    @functools.cached_property
    def problem(self) -> tuple[str, list[list[int]]]:
        """A digest of the definition without its names and numbers, and the shapes of its inputs and outputs."""
        request = self.request
        with self.target, unseen():
            inputs, args, kwargs = request.stand_ins()
            outputs = defined(self.operator, args, kwargs).tensors
        types = [(str(tensor.dtype), tensor.ndim, tensor.layout) for tensor in inputs]
        shapes = [[int(size) for size in tensor.shape] for tensor in (*inputs, *outputs)]
        return digest((self.scheduler.name, (types, _outline(inputs, outputs)))), shapes

    @functools.cached_property
    def request(self) -> Request:
        """The call with real numbers. A symbolic variant around it holds while each size keeps its power of two."""
        arguments = Arguments(self._args, self._kwargs)
        specs = [
            Spec(
                tuple(map(_typical, tensor.shape)),
                dtypes.to_numpy(tensor.dtype),
                None if tensor.op.strides is None else tuple(map(_now, tensor.op.strides)),
            )
            for tensor in arguments.arrays
        ]
        plain = Arguments(*tree_map(_now, (self._args, self._kwargs)))
        return Request(self.operator, plain, specs, self.target)

    def seconds(self, entrant: Registration) -> float:
        """By the model."""
        from targets.cost import estimate  # Few programs need it.

        opaque = 0.0 if entrant is self.definition else self.baseline
        request = self.request
        try:
            with unseen():
                plan = request.specialize(entrant, self.scheduler, {})[0].plan
        except UnsupportedError:
            return math.inf
        assert plan is not None
        return max(estimate(plan, extern_seconds=opaque), 1e-9)

    @functools.cached_property
    def baseline(self) -> float:
        return self.seconds(self.definition)

    def relative_cost(self, entrant: Registration) -> Any:
        cost = cost_of(entrant)
        if cost is True:
            return self.seconds(entrant) / self.baseline if self.baseline < math.inf else 0.0
        if not callable(cost):
            return cost
        args, kwargs = as_taken_by(cost, self.operator.signature, self._args, self._kwargs)
        return checked_ratio(
            cost(*args, **kwargs), f"The cost= of {entrant.name} at {entrant.location} must give"
        )


def select(
    operator: Operator,
    target: Target,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    by_knob: bool = False,
) -> Selection:
    """For a call with tensors in place of arrays. Eager calls, inner calls and graphs all choose here.

    With `by_knob`, a tuner may put any other entrant in the place of the usual one.
    """
    with target, symbols.sizes_as_numbers(writes_message):
        usual = (candidates := Candidates(operator, target, args, kwargs)).decide()
    if not by_knob or len(candidates.entrants) == 1:
        return usual
    entrants = {
        candidates.labels[entrant]: entrant for entrant in (usual.implementation, *candidates.entrants)
    }
    chosen = entrants[knobs.knob("implementation", entrants)]
    return usual if chosen is usual.implementation else Selection(chosen, usual.scheduler, candidates)


def hardware_of(target: Target) -> str:
    """What a tuning record must name to serve `target`."""
    facts = ask(get_facts, target)
    listed = tuple(sorted(facts.features) if name == "features" else getattr(facts, name) for name in _FACTS)
    return f"{target.kind.name}, {facts.model}, {facts.cores} cores, {digest(listed)}"


def uncontested(operator: Operator, target: Target) -> Selection | None:
    """What `select` gives for any dense arguments; None if that depends on them."""
    (first, *_), (scheduler, *_) = operator.candidates(target)
    is_certain = first.when is None and scheduler.when is None and not records.of(operator.name)
    if first.key is not None and options_unknown_to(first.function, operator.signature):
        return None
    return Selection(first, scheduler) if is_certain else None


@contextlib.contextmanager
def unseen(*, keeps_guards: bool = False) -> Iterator[None]:
    """What is only being weighed is no part of the trace, the knobs or the variant around it."""
    traces = scope.active_traces()
    scope.set_traces(())
    try:
        with knobs.setting({}), contextlib.nullcontext() if keeps_guards else symbols.recording(()):
            yield
    finally:
        scope.set_traces(traces)


def _now(value: Any) -> Any:
    """For a symbol, its number in the call being traced; for a size that has none, a nominal one."""
    if type(value := symbols.as_expression(value)) is symbols.Symbol:
        expr = value.as_expr()
        return value.__class__(evaluate(expr, {variable: variable.value for variable in expr.variables}))
    return sizes.estimate(value) if isinstance(value, Expr) and value.dtype == dtypes.INDEX else value


def _typical(size: Any) -> int:
    now: int = _now(size)
    if issubclass(type(size), symbols.Symbol):
        high = 1 << now.bit_length()
        bool(high // 2 <= size < high)  # Comparing is what leaves the guards.
    return now


def _outline(inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]) -> list[object]:
    places: dict[object, int] = {tensor: at for at, tensor in enumerate(inputs)}

    def place(thing: object) -> int:
        return places.setdefault(thing, len(places))

    parts: list[object] = []
    for op in (part for whole in operations_behind(output.op for output in outputs) for part in whole.parts):
        parts.append((type(op).__name__, [place(tensor) for tensor in (*op.input_tensors, *op.outputs)]))
        if isinstance(op, te.ComputeOp):
            parts.append([place(axis) for axis in (*op.axis, *op.reduce_axis)])
            texts: dict[Expr, str] = {}
            for node in walk(*map(convert, op.body)):
                own: object = node.op if isinstance(node, Call) else None
                if isinstance(node, Read | Var):
                    own = place(node.tensor if isinstance(node, Read) else node)
                elif isinstance(node, Reduce):
                    own = node.combiner.name
                texts[node] = digest((own, str(node.dtype), [texts[operand] for operand in node.operands]))
            parts.append([texts[element] for element in op.body])
    return parts


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
