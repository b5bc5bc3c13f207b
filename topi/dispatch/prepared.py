"""An eager call, and the form of it that is ready to run: where, on which copies, and into what."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from genericfunc import InvalidValueError, Target
from targets.runtime import memory, native, transfers
from targets.runtime.arrays import hand_back, like
from targets.runtime.device import Device, Spec, View, has_strides, is_broadcast
from targets.runtime.executable import Launch, Plan
from targets.runtime.host import HOST
from targets.runtime.pytorch import is_tensor_type
from targets.runtime.transfers import run_staged
from topi.core.arguments import Arguments
from topi.dispatch import hooks
from topi.dispatch.layouts import NEVER_A_COPY
from topi.dispatch.select import Selection
from topi.dispatch.specialize import Specialized
from topi.state.tracking import GuardCheck


class EagerCall(NamedTuple):
    arguments: Arguments
    device: Device | Target | str | None = None
    """Its ``device=``, which places the result of a call with no arrays."""
    out: object = None
    out_arrays: Sequence[object] = ()
    outs: Sequence[View] = ()
    """The views of the arrays in `out`."""


class PreparedCall(NamedTuple):
    asked: Target
    """The target of the call."""
    target: Target
    """The one that runs it, which is another after a fallback."""
    home: Device
    """Where the arrays are, and the results go."""
    device: Device | None
    """Where it runs; None, in an explanation alone, if that does not start."""
    inputs: Sequence[Spec]
    """As they lie on `device`."""
    work: Specialized
    selection: Selection
    checks: tuple[GuardCheck, ...]
    """These test whether what its functions read from outside is unchanged."""
    warnings: tuple[str, ...]
    fallback: str | None = None

    def run(self, call: EagerCall) -> object:
        arguments, packed = call.arguments, self.work.compiled.results.packed
        # The results are made inside too, so that they belong to the caller's queue.
        with self.home.ordered([*arguments.views, *call.outs]):
            views = self._outputs(arguments.views, call.outs)
            if call.outs:
                for array, view in zip(call.out_arrays, call.outs, strict=True):
                    hand_back(array, view)
                return packed(call.out_arrays)
            if arguments.arrays:
                return packed([like(arguments.arrays[0], view) for view in views])
            return packed(list(map(HOST.wrap if call.device is None else hooks.make_array, views)))

    def _outputs(self, views: Sequence[View], outs: Sequence[View]) -> Sequence[View]:
        device, (compiled, outputs, offsets, plan) = self.device, self.work
        if plan is None:
            tags = (tensor.op.tag for tensor in compiled.results.tensors)
            if any(map(transfers.is_copy, views)) and NEVER_A_COPY in tags:
                raise InvalidValueError(
                    "This array can be read only through a copy, as a byte-swapped or unaligned one is, and "
                    "copy=False forbids that."
                )
            return list(map(_window, map(views.__getitem__, compiled.sources), outputs, offsets))
        assert device is not None
        if device is self.home:
            return run_staged(plan.run, device, views, (), outputs, outs, compiled.in_place)
        outs = outs or [memory.empty(self.home, *spec) for spec in outputs]
        with device.ordered([]):
            return run_staged(plan.run, device, views, self.inputs, outputs, outs)

    def table_entry(self, call: EagerCall) -> object:
        """What a table in C is to run for calls like this one; None if they need Python."""
        compiled, outputs, offsets, plan = self.work
        container, outs = compiled.results.container, call.outs
        is_tuple = container is tuple
        if self.fallback is not None or (plan is not None and self.device is not self.home):
            return None
        if self.home is not HOST:
            return None if plan is None or outs else self._shortcut(plan)
        # C makes no other container, and gives `out` back as it came.
        given = type(call.out) if isinstance(call.out, list | tuple) else None
        if container not in (None, tuple) or (outs and given is not container):
            return None
        # A view of a PyTorch tensor has to follow its storage, and autograd counts the writes to one.
        if any(map(is_tensor_type, map(type, call.out_arrays if plan else call.arguments.arrays))):
            return None
        if plan is None:
            return native.launch_of_views(
                zip(compiled.sources, outputs, offsets, strict=True), is_tuple=is_tuple
            )
        if outs and not all(map(has_strides, outs, (spec.strides for spec in outputs))):
            return None
        order = range(len(plan.executable.arrays))
        return native.launch_of_plan(plan, order, outputs, is_tuple=is_tuple, in_place=compiled.in_place)

    def _shortcut(self, plan: Plan) -> Callable[[list[object]], object] | None:
        device, count, packed = self.home, len(self.work.outputs), self.work.compiled.results.packed
        launches = [step for step in plan.steps if isinstance(step, Launch) and not step.may_fault]
        made = [*self.work.outputs, *(Spec(*temporary) for temporary in plan.temporaries)]
        is_plain = launches and len(launches) == len(plan.steps) and all(0 not in spec.shape for spec in made)
        if device.shortcut is None or not is_plain:
            return None
        with device.ordered([]):
            shortcut = device.shortcut(device, plan.executable.kernels_on(device), launches, made)

        def run(inputs: list[object]) -> object:
            first = len(inputs)
            arrays = shortcut(inputs)
            return NotImplemented if arrays is None else packed(arrays[first : first + count])

        return run


def _window(source: View, spec: Spec, offset: int) -> View:
    shape, strides = spec.shape, spec.steps
    offset = source.offset + (0 if 0 in shape else offset)
    readonly = source.readonly or is_broadcast(shape, strides)
    return View(source.device, source.buffer, shape, source.dtype, strides, offset, source.owner, readonly)
