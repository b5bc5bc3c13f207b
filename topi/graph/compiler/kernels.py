"""Compiles one node, fused or not, for the way in which its arrays lie."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import attrs

from genericfunc import Target
from genericfunc.tracing import is_tracing
from schedules import schedule_auto, te
from schedules.analysis.constants import CONSTANT
from schedules.ir import dtypes
from schedules.ir.expr import Var
from schedules.knobs import setting
from schedules.te.declaration import copy_of
from schedules.te.inner_calls import implementation_of
from schedules.te.tensor import Size, dense_strides, operations_behind, redeclared, redirected
from targets.runtime.executable import Executable, Plan
from topi.dispatch.kernels import CompiledKernel, with_own_functions
from topi.dispatch.kinds import is_interpreted
from topi.graph.compiler.lowering_cache import lowered
from topi.graph.ir.nodes import Node, Order, Value, bind_sizes, key_of
from topi.graph.transforms.binding import Binding
from topi.graph.transforms.module_knobs import scope_named, scope_of

_LONGEST_NAME = 4  # Of operators in a kernel's name.


@attrs.frozen(eq=False)
class FusedGroup:
    """Calls in turn, of which the last gives the outputs."""

    calls: Sequence[tuple[Node, Binding]]
    inputs: Mapping[Value, Sequence[Size] | None]
    """Maps each input to the strides at which it really lies."""
    orders: Mapping[Value, Order]
    target: Target
    tuned: Mapping[str, object] = attrs.field(factory=dict)
    """The values of its knobs, if the module is tuned."""
    written: Sequence[Size] | None = attrs.field(default=None, kw_only=True)
    """The strides of its one output, if that is a part of a larger array."""

    @property
    def key(self) -> Hashable:
        """Equal for groups that compile to the same kernel, as long as they live."""
        values = [*self.inputs, *(value for node, _ in self.calls for value in node.outputs)]
        places = {value: place for place, value in enumerate(values)}
        return (
            *[(key_of(strides), value.constant is None) for value, strides in self.inputs.items()],
            *[(binding, *map(places.get, node.inputs)) for node, binding in self.calls],
            *map(self.orders.get, values[len(self.inputs) :]),
            key_of(self.written),
        )

    def kernel(self, sizes: Mapping[Var, Any] | None = None) -> CompiledKernel:
        """With `sizes`, the kernel serves those alone."""
        with self.target, setting(self._knobs) as settings:
            return lowered(
                self.calls[-1][1].scheduler, settings, *self._tensors(sizes), self.target, self._name
            )

    def plan(self, general: Executable, sizes: Mapping[Var, Any]) -> Plan:
        """A plan with the kernels that serve all sizes, and the functions of Python that were made for these."""
        with self.target, setting(self._knobs):
            plan = with_own_functions(general.plan(sizes), self._tensors(sizes)[1])
        # An interpreter's one step is the whole group, though it may be named like an extern in it.
        if plan is None or is_interpreted(self.target):
            return self.kernel(sizes).executable.plan({})
        return plan

    @property
    def scope(self) -> str:
        """Names its knobs in a module's tuning record."""
        calls = [(scope_of(node), binding.chosen.name, binding.knobs) for node, binding in self.calls]
        orders = [self.orders.get(value) for node, _ in self.calls for value in node.outputs]
        return scope_named(self._name, (calls, list(self.inputs.values()), orders))

    @property
    def _name(self) -> str:
        return "_".join(node.operator.__name__ for node, _ in self.calls[:_LONGEST_NAME])

    @property
    def _knobs(self) -> Mapping[str, object]:
        """An operator's own record serves only the kernel that it measured: unfused, and with nothing packed ahead."""
        binding, *others = (binding for _, binding in self.calls)
        is_plain = not (others or self.orders) and all(value.constant is None for value in self.inputs)
        is_measured = is_plain or binding.scheduler.function is not schedule_auto
        return {**(binding.record.knobs if binding.record and is_measured else {}), **self.tuned}

    def _tensors(self, sizes: Mapping[Var, Any] | None) -> tuple[list[te.Tensor], list[te.Tensor]]:
        def now(value: Any) -> Any:
            return value if sizes is None else bind_sizes(value, sizes)

        names, tensors = dict[Value, str](), {}
        for node, _ in reversed(self.calls):
            names.update(zip(node.inputs, node.input_names(), strict=True))
        for value, strides in self.inputs.items():
            tensor = te.placeholder(now(value.shape), value.dtype, names[value], strides=now(strides))
            tensors[value] = tensor if value.constant is None else redeclared(tensor.op, tag=CONSTANT)[0]
        inputs = list(tensors.values())
        used: set[Binding] = set()
        for node, binding in self.calls:
            operands = [tensors[value] for value in node.inputs]
            # Two stages must not share their axes, so a group uses each trace once.
            results = _reused(binding, operands) if sizes is None and binding not in used else None
            used.add(binding)
            results = results or binding.results(*now(node.call.rebuilt(operands))).tensors
            for value, tensor in zip(node.outputs, results, strict=True):
                tensor = tensor if node is self.calls[-1][0] else _rounded(tensor)
                order = self.orders.get(value)
                strides = None if order is None else dense_strides(tensor.shape, order)
                is_part = self.written is not None and node is self.calls[-1][0]
                tensors[value] = _laid_out(tensor, now(self.written) if is_part else strides)
        return inputs, [tensors[value] for value in self.calls[-1][0].outputs]


def _reused(binding: Binding, operands: Sequence[te.Tensor]) -> Sequence[te.Tensor] | None:
    """The tensors that the node was traced to, reading `operands`. None if a new trace could give others."""
    if binding.chosen.key is not None or binding.record is not None or is_tracing() or not binding.outputs:
        return None
    copies = dict(zip(binding.inputs, operands, strict=True))
    if any(key_of(old.op.strides) != key_of(new.op.strides) for old, new in copies.items()):
        return None
    for op in (op for op in operations_behind(tensor.op for tensor in binding.outputs) if op.parts):
        if type(op) is not te.ComputeOp or implementation_of(op) is not op:
            return None
        if any(axis.start.reads or axis.extent.reads for axis in op.reduce_axis):
            return None
        copies.update(zip(op.outputs, redeclared(op, body=redirected(op.body, copies)), strict=True))
    return [copies[tensor] for tensor in binding.outputs]


def _rounded(tensor: te.Tensor) -> te.Tensor:
    """A half type is rounded between fused nodes, as it is where eager mode stores it."""
    op = tensor.op
    is_half = tensor.dtype in dtypes.HALVES
    if is_half and type(op) is te.ComputeOp and op.reduction is None and op.num_outputs == 1:
        return redeclared(op, body=(op.body[0].astype(tensor.dtype),))[0]
    return tensor


def _laid_out(tensor: te.Tensor, strides: Sequence[Size] | None) -> te.Tensor:
    if strides is None and tensor.op.strides is None:
        return tensor
    if type(tensor.op) is not te.ComputeOp or tensor.op.num_outputs > 1:
        tensor = copy_of(tensor, tensor.name)
    return redeclared(tensor.op, strides=None if strides is None else tuple(strides))[0]
