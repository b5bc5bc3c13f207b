"""Binds a node to the implementation that an eager call would run, and reads its structure."""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs

from genericfunc import Target
from genericfunc.registry import Registration
from schedules import schedule_auto, te
from schedules.analysis.access import expanded, trip_count
from schedules.analysis.contraction import match_contraction
from schedules.analysis.reduction import stored_reads
from schedules.generic.arranging import inlined
from schedules.ir.cost import cost, estimate
from schedules.ir.expr import ONE, ZERO, Axis, Read, walk
from schedules.ir.promotion import convert
from schedules.te.tensor import Operation, operations_behind
from targets.builder import or_current
from targets.errors import UnsupportedError
from targets.tuning import records
from topi.dispatch import layouts
from topi.dispatch.implementations import Results, defined, implemented
from topi.dispatch.kinds import is_on_host
from topi.dispatch.select import select, unseen
from topi.graph.ir.nodes import Node

_EXTERN_WORK = 100  # For each element, as in a sort.


class OpPattern(enum.Enum):
    """What fusion makes of a node."""

    VIEW = "view"
    INJECTIVE = "injective"
    REDUCTION = "reduction"
    CONTRACTION = "contraction"
    """Also any other reduction over windows."""
    OPAQUE = "opaque"
    """An extern, a scan, a scatter, or an operator with a schedule of its own."""


@attrs.frozen(eq=False)
class Binding:
    node: Node
    """The first with this signature, which keeps alive what the signature names."""
    chosen: Registration
    scheduler: Registration
    record: records.Record | None
    role: OpPattern = OpPattern.OPAQUE
    pointwise: frozenset[int] = frozenset()
    """The inputs of which each element is read just for the output's element at the same place."""
    window_axes: int = 0
    """For a convolution, how many spatial axes it has."""
    work: float = 0
    """About how many additions it takes."""
    externs: tuple[te.ExternOp, ...] = ()
    refusal: str | None = None
    """Why the target cannot run it."""

    @property
    def is_overridden(self) -> bool:
        return self.chosen.key is not None or self.scheduler.function is not schedule_auto

    @property
    def knobs(self) -> Mapping[str, Any]:
        return self.record.knobs if self.record else {}

    def results(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Results:
        operator = self.node.operator
        return implemented(operator, self.chosen, defined(operator, args, kwargs), args, kwargs)


_known: ContextVar[dict[Hashable, Binding] | None] = ContextVar("topi.bindings", default=None)


@contextlib.contextmanager
def remembering_bindings() -> Iterator[None]:
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


def binding_of(node: Node) -> Binding:
    """On the current target."""
    target, known = or_current(None), _known.get()
    if known is None:
        return _bind(node, target)
    key = target, node.signature
    return known.get(key) or known.setdefault(key, _bind(node, target))


def _bind(node: Node, target: Target) -> Binding:
    selection = select(node.operator, target, *node.call.rebuilt(node.placeholders()))
    binding = Binding(node, selection.implementation, selection.scheduler, selection.record)
    with target:
        try:
            with unseen(keeps_guards=True):
                inputs, args, kwargs, meaning = node.definition
                outputs = implemented(node.operator, binding.chosen, meaning, args, kwargs).tensors
                work = _work(
                    part for op in operations_behind(each.op for each in meaning.tensors) for part in op.parts
                )
                return _with_structure(attrs.evolve(binding, work=work), inputs, outputs, target)
        except UnsupportedError as error:
            return attrs.evolve(binding, refusal=str(error))


def _with_structure(
    binding: Binding, inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor], target: Target
) -> Binding:
    schedule = inlined(outputs)
    ops = [stage.op for stage in schedule.stages]
    externs = tuple(op for op in ops if isinstance(op, te.ExternOp))
    binding = attrs.evolve(binding, externs=externs)
    for op in (op for op in externs if op.needs_host and not is_on_host(target)):
        return attrs.evolve(binding, refusal=f"Its step {op.name!r} is a call of NumPy.")
    if binding.scheduler.function is not schedule_auto or any(type(op) is not te.ComputeOp for op in ops):
        return binding
    if reductions := [stage for stage in schedule.stages if stage.op.reduction is not None]:
        windows = [(_window_axes(stage), stage) for stage in reductions]
        is_anchor = any(count or match_contraction(schedule, stage) for count, stage in windows)
        weighted = [
            count for count, stage in windows if len({r.tensor for r in stored_reads(schedule, stage)}) > 1
        ]
        role = OpPattern.CONTRACTION if is_anchor else OpPattern.REDUCTION
        return attrs.evolve(binding, role=role, window_axes=max(weighted, default=0))
    if (
        binding.node.operator.gives_views
        and not binding.is_overridden
        and layouts.only_picks(outputs, inputs)
    ):
        return attrs.evolve(binding, role=OpPattern.VIEW)
    return attrs.evolve(binding, role=OpPattern.INJECTIVE, pointwise=_pointwise(schedule, inputs, outputs))


def _work(ops: Iterable[Operation]) -> float:
    return sum(
        trip_count([*op.axis, *op.reduce_axis]) * cost(op.body)
        if isinstance(op, te.ComputeOp)
        else _EXTERN_WORK * math.prod(map(estimate, op.output(0).shape))
        for op in ops
    )


def _window_axes(stage: te.Stage) -> int:
    """How many of a reduction's last axes move a window."""
    indices = [index for node in walk(*stage.op.body) if isinstance(node, Read) for index in node.operands]
    reduced, count = set(stage.op.reduce_axis), 0
    for axis in reversed(stage.op.axis):
        if not any(axis in each.variables and not reduced.isdisjoint(each.variables) for each in indices):
            break
        count += 1
    return count


def _pointwise(
    schedule: te.Schedule, inputs: Sequence[te.Tensor], outputs: Sequence[te.Tensor]
) -> frozenset[int]:
    if len(outputs) > 1:
        return frozenset()
    last = schedule[outputs[0]]
    axes: Sequence[Axis] = last.op.axis
    stored = {
        each
        for stage in schedule.stages
        if not stage.is_inlined and stage is not last
        for each in stage.op.input_tensors
    }
    reads = [node for node in walk(*expanded(schedule, last.op.body)) if isinstance(node, Read)]

    def is_in_place(read: Read) -> bool:
        return read.tensor.ndim == len(axes) and all(
            convert(size) is axis.extent and (index is axis or (index is ZERO and axis.extent is ONE))
            for index, size, axis in zip(read.operands, read.tensor.shape, axes, strict=True)
        )

    scattered = stored | {read.tensor for read in reads if not is_in_place(read)}
    read = {each.tensor for each in reads}
    return frozenset(place for place, each in enumerate(inputs) if each in read - scattered)
