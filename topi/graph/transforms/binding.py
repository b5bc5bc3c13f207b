"""Binds a node to the implementation that an eager call would run, and reads its structure."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import numpy as np

from genericfunc import Target
from genericfunc.registry import BUILT_IN_PRIORITY, Registration
from schedules import schedule_auto, te
from schedules.analysis.constants import ConstantOp
from schedules.analysis.dataflow import StagePattern, patterns_of
from schedules.generic.normal_form import normalize
from schedules.knobs import setting
from schedules.schedule.nested import flattened
from schedules.te.tensor import calls_python
from targets.backend import or_current
from targets.errors import UnsupportedError
from targets.tuning import records
from topi.core.code import is_ours
from topi.core.operator import Operator
from topi.dispatch import layouts
from topi.dispatch.choices import Choice, inner_choices
from topi.dispatch.implementations import Results, defined, implemented
from topi.dispatch.select import Selection, select, unseen
from topi.graph.ir.nodes import Node, Value
from topi.graph.transforms.module_knobs import graph_scope, scope_of


@attrs.frozen(eq=False)
class Binding:
    operator: Operator
    chosen: Registration
    scheduler: Registration
    record: records.Record | None
    knobs: Mapping[str, object]
    """Those that were declared while the implementation was chosen, such as an algorithm's size of tile."""
    inputs: Sequence[te.Tensor] = ()
    meaning: Sequence[te.Tensor] = ()
    outputs: Sequence[te.Tensor] = ()
    """What the implementation computes from the placeholders `inputs`. `meaning` is what the definition does."""
    stages: Sequence[StagePattern] = ()
    """Empty if the fuser cannot look into it: it has an extern, a scan, a scatter or a schedule of its own."""
    is_view: bool = False
    is_ordered: bool = False
    """Whether only a scan or a scatter keeps it from having `stages`. What is elementwise may still join it."""
    externs: tuple[te.ExternOp, ...] = ()
    inner: tuple[Choice, ...] = ()
    """What runs each operator that its implementation calls."""
    refusal: str | None = None
    """Why the target cannot run it."""

    @property
    def is_overridden(self) -> bool:
        """Whether a pass that replaced the call would hide an override, of this operator or of one inside it."""
        # Our own other algorithms give way to passes. A library that the target names does not.
        is_optional = self.chosen.priority == BUILT_IN_PRIORITY and not self.externs
        is_optional = is_optional and is_ours(getattr(self.chosen.function, "__module__", None))
        keys = None if is_optional else self.chosen.key, self.scheduler.key
        return any(keys) or any(choice.is_overridden for choice in self.inner)

    def setting(self) -> AbstractContextManager[object]:
        """Inside, the implementation finds its knobs as they were when it was chosen."""
        return setting({**(self.record.knobs if self.record else {}), **self.knobs}, shares_names=True)

    def results(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Results:
        with self.setting():
            return implemented(self.operator, self.chosen, defined(self.operator, args, kwargs), args, kwargs)


def binding_of(node: Node) -> Binding:
    """The node's binding on the current target."""
    if node.control is not None:  # No target overrides it, and its bodies are bound when they are compiled.
        implementations, schedulers = node.operator.candidates(None)
        return Binding(node.operator, implementations[-1], schedulers[-1], None, {})
    candidates = node.inputs if node.operator.chooses_by_constants else ()
    shown = dict.fromkeys(value for value in candidates if value.constant is not None)

    def bind() -> Binding:
        target, pairs = or_current(None), zip(node.placeholders(), node.inputs, strict=True)
        inputs = [_with_data(tensor, value) if value in shown else tensor for tensor, value in pairs]
        with graph_scope(lambda: scope_of(node)) as settings:
            selection = select(node.operator, target, *node.call.rebuilt(inputs), by_knob=True)
        return node.memoized(
            (selection.implementation, *settings.chosen.items()),
            lambda: _bind(node, target, selection, settings.chosen),
        )

    return node.memoized((Binding, *shown), bind)


def is_overridden(node: Node) -> bool:
    """Whether an override runs for `node` on the current target, also one of an operator inside it.

    A pass should leave such a node alone, or the override would never run.
    """
    return binding_of(node).is_overridden


def _with_data(tensor: te.Tensor, value: Value) -> te.Tensor:
    op = ConstantOp(name=tensor.name, strides=tensor.op.strides, data=np.asarray(value.constant))
    return op.declare([tensor.shape], [tensor.dtype])[0]


def _bind(node: Node, target: Target, selection: Selection, knobs: Mapping[str, object]) -> Binding:
    binding = Binding(node.operator, selection.implementation, selection.scheduler, selection.record, knobs)
    try:
        with target, unseen(keeps_guards=True), binding.setting():
            inputs, args, kwargs, meaning = node.definition
            outputs = implemented(node.operator, binding.chosen, meaning, args, kwargs).tensors
            binding = attrs.evolve(binding, inner=inner_choices(target, outputs))
            stages = patterns_of(schedule := normalize(te.create_schedule(outputs)))
            may_view = node.operator.gives_views and not binding.is_overridden
            is_view = may_view and layouts.only_picks(outputs, inputs)
    except UnsupportedError as error:
        return attrs.evolve(binding, refusal=str(error))
    externs = tuple(stage.op for stage in flattened(schedule)[0] if calls_python(stage.op))
    binding = attrs.evolve(binding, inputs=inputs, meaning=meaning.tensors, outputs=outputs, externs=externs)
    opaque = [stage.op for stage in stages if stage.is_opaque]
    if binding.scheduler.function is not schedule_auto:
        return binding
    if opaque:
        return attrs.evolve(binding, is_ordered=all(isinstance(op, te.WriteOp) for op in opaque))
    return attrs.evolve(binding, stages=stages, is_view=is_view)
