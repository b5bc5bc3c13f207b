"""Binds a node to the implementation that an eager call would run, and reads its structure."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import attrs

from genericfunc import Target
from genericfunc.registry import Registration
from schedules import schedule_auto, te
from schedules.analysis.dataflow import StagePattern, patterns_of
from targets.builder import or_current
from targets.errors import UnsupportedError
from targets.tuning import records
from topi.dispatch import layouts
from topi.dispatch.choices import Choice, inner_choices
from topi.dispatch.implementations import Results, defined, implemented
from topi.dispatch.kinds import is_on_host
from topi.dispatch.select import select, unseen
from topi.graph.ir.nodes import Node


@attrs.frozen(eq=False)
class Binding:
    node: Node
    """The first node with this signature. It keeps alive what the signature names."""
    chosen: Registration
    scheduler: Registration
    record: records.Record | None
    inputs: Sequence[te.Tensor] = ()
    meaning: Sequence[te.Tensor] = ()
    outputs: Sequence[te.Tensor] = ()
    """What the implementation computes from the placeholders `inputs`. `meaning` is what the definition does."""
    stages: Sequence[StagePattern] = ()
    """Empty if it fuses with nothing: it has an extern, a scan, a scatter or a schedule of its own."""
    is_view: bool = False
    externs: tuple[te.ExternOp, ...] = ()
    inner: tuple[Choice, ...] = ()
    """What runs each operator that its implementation calls."""
    refusal: str | None = None
    """Why the target cannot run it."""

    @property
    def is_overridden(self) -> bool:
        """Whether a pass that replaced the call would hide an override, of this operator or of one inside it."""
        keys = self.chosen.key, self.scheduler.key
        return any(keys) or any(choice.is_overridden for choice in self.inner)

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
    """The node's binding on the current target."""
    target, known = or_current(None), _known.get()
    if known is None:
        return _bind(node, target)
    key = target, node.signature
    return known.get(key) or known.setdefault(key, _bind(node, target))


def _bind(node: Node, target: Target) -> Binding:
    selection = select(node.operator, target, *node.call.rebuilt(node.placeholders()))
    binding = Binding(node, selection.implementation, selection.scheduler, selection.record)
    try:
        with target, unseen(keeps_guards=True):
            inputs, args, kwargs, meaning = node.definition
            outputs = implemented(node.operator, binding.chosen, meaning, args, kwargs).tensors
            binding = attrs.evolve(binding, inner=inner_choices(target, outputs))
            stages = patterns_of(te.create_schedule(outputs))
            may_view = node.operator.gives_views and not binding.is_overridden
            is_view = may_view and layouts.only_picks(outputs, inputs)
    except UnsupportedError as error:
        return attrs.evolve(binding, refusal=str(error))
    externs = tuple(stage.op for stage in stages if isinstance(stage.op, te.ExternOp))
    binding = attrs.evolve(binding, inputs=inputs, meaning=meaning.tensors, outputs=outputs, externs=externs)
    for op in (op for op in externs if op.needs_host and not is_on_host(target)):
        return attrs.evolve(binding, refusal=f"Its step {op.name!r} is a call of NumPy.")
    is_alone = binding.scheduler.function is not schedule_auto or any(stage.is_opaque for stage in stages)
    return binding if is_alone else attrs.evolve(binding, stages=stages, is_view=is_view)
