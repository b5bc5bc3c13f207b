"""The CPU's algorithms for convolutions whose weights are constants of a module. Results have their channels last."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from genericfunc.registry import BUILT_IN_PRIORITY
from genericfunc.resolution import Refusal
from schedules import te
from schedules.analysis.constants import ConstantOp, Floats
from schedules.generic.inlining import STORED
from topi.core.operator import Operator
from topi.ops import convolution, transposed
from topi.ops.declaring import Index, reason_to_give_way, with_defaults
from topi.ops.stages import flat_index, made
from topi.ops.transposed import PhaseSum, Transposition
from topi.ops.windows import channels_last, positions, with_channels_last
from topi.overrides.winograd import Correlation

_FEWEST_FILTERS = 8  # With fewer, vectors are better filled along the rows.


def _for_constants(
    operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
) -> Refusal | None:
    x, weight, bias, *_ = with_defaults(operator, args, kwargs)
    if not isinstance(getattr(weight, "op", None), ConstantOp):
        return Refusal("it takes only weights that are constants of a module")
    if x.ndim != weight.ndim or weight.dtype != x.dtype or (bias is not None and bias.dtype != x.dtype):
        return Refusal("it takes only a batch, with weights of its own dtype")
    return reason_to_give_way(operator)


def _register(
    operator: Operator, name: str, algorithm: Callable[..., te.Tensor], refusal: Callable[..., Refusal | None]
) -> None:
    """`algorithm` and `refusal` take an argument for each of the operator's parameters."""

    def implementation(*args: object, **kwargs: object) -> te.Tensor:
        return with_channels_last(algorithm(*with_defaults(operator, args, kwargs)))

    def applies(*args: object, **kwargs: object) -> bool | Refusal:
        if (reason := _for_constants(operator, args, kwargs)) is None:
            reason = refusal(*with_defaults(operator, args, kwargs))
        return True if reason is None else reason

    implementation.__name__ = implementation.__qualname__ = name
    operator.register("cpu", implementation, when=applies, priority=BUILT_IN_PRIORITY)
    operator.chooses_by_constants = True


def _correlation(x: te.Tensor, weight: te.Tensor, *options: Any) -> Correlation:
    windows = convolution.geometry_of(weight.shape[2:], *options).windows(weight.shape[2:])
    return Correlation(x, weight, windows, int(weight.shape[0]))


def _winograd(x: te.Tensor, weight: te.Tensor, bias: te.Tensor | None, *options: Any) -> te.Tensor:
    call = _correlation(x, weight, *options)
    shape = (x.shape[0], call.filters, *positions(x, call.windows))
    return convolution.finished_sums(call.sums(), bias, shape, 1, 1, x.dtype)


def _winograd_refusal(
    x: te.Tensor, weight: te.Tensor, bias: te.Tensor | None, *options: Any
) -> Refusal | None:
    if options[-1] != 1:
        return Refusal("it takes only one group")
    return _correlation(x, weight, *options).refusal()


def _transposition(x: te.Tensor, weight: te.Tensor, bias: te.Tensor | None, *options: Any) -> Transposition:
    return Transposition.of(x, weight, bias, *transposed.transposed_geometry(weight, *options))


def _interleaved(call: Transposition, sums: PhaseSum) -> te.Tensor:
    """Phases are put in order while their channels are last, where that moves whole vectors."""
    element = call.interleaved(sums)
    if all(own.forward.stride == 1 for own in call.axes):
        return call.finished(element)
    count = len(call.lead) - 1
    shape = (call.lead[0], *call.space, *call.lead[1:])
    whole = made("interleaved", shape, lambda n, *at: element(n, *at[-count:], *at[:-count]), STORED)
    return call.finished(lambda n, *at: whole(n, *at[count:], *at[:count]))


def _by_phases(*arguments: Any) -> te.Tensor:
    call = _transposition(*arguments)
    return _interleaved(call, call.phases(channels_last(call.x, call.windows), filters_last=True))


def _phases_refusal(x: te.Tensor, weight: te.Tensor, *options: Any) -> Refusal | None:
    together = math.prod(own.runs[-1].phases for own in _transposition(x, weight, *options).axes)
    if weight.shape[1] * together < _FEWEST_FILTERS:
        return Refusal("it is not estimated to be faster")
    assert isinstance(weight.op, ConstantOp)
    is_finite = np.isfinite(weight.op.data).all()
    return None if is_finite else Refusal("its padding would make NaN of a weight that is not finite")


def _of_phases(call: Transposition) -> Correlation:
    """The one convolution that has a filter for each phase of each of the call's filters."""
    filters = math.prod(own.count for own in call.axes) * int(call.weight.shape[1])
    return Correlation(
        call.x,
        call.weight,
        call.windows,
        filters,
        functools.partial(_phase_filters, [own.count for own in call.axes]),
    )


def _phase_filters(counts: Sequence[int], weight: Floats) -> Floats:
    """From (channels, filters, *window) to (phases and filters, channels, *taps), with the taps reversed."""
    channels, filters, *window = weight.shape
    taps = [size // count for size, count in zip(window, counts, strict=True)]
    split = weight.reshape(channels, filters, *itertools.chain(*zip(taps, counts, strict=True)))
    moved = split.transpose(*range(3, split.ndim, 2), 1, 0, *range(2, split.ndim, 2)).reshape(
        -1, channels, *taps
    )
    return np.flip(moved, tuple(range(2, moved.ndim)))


def _winograd_by_phases(*arguments: Any) -> te.Tensor:
    call = _transposition(*arguments)
    sums, shape = _of_phases(call).sums(), (*(own.count for own in call.axes), call.weight.shape[1])

    def of_phase(lead: Sequence[Index], phase: Sequence[Index], position: Sequence[Index]) -> te.Expr:
        return sums(lead[0], flat_index(shape, (*phase, lead[1])), *position)

    return _interleaved(call, of_phase)


def _winograd_phases_refusal(*arguments: Any) -> Refusal | None:
    call = _transposition(*arguments)
    if call.groups > 1 or any(len(own.runs) > 1 for own in call.axes):
        return Refusal("it takes only one group, and phases that have as many taps")
    return _of_phases(call).refusal()


for _operator in (convolution.conv1d, convolution.conv2d, convolution.conv3d):
    _register(_operator, "winograd", _winograd, _winograd_refusal)
for _operator in (transposed.conv_transpose1d, transposed.conv_transpose2d, transposed.conv_transpose3d):
    # Where both apply, they tie, and the name that sorts first wins.
    _register(_operator, "phases_by_winograd", _winograd_by_phases, _winograd_phases_refusal)
    _register(_operator, "phases_directly", _by_phases, _phases_refusal)
