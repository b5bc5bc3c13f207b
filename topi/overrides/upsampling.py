"""`interpolate` by whole scales, with positions in integers, from which the compiler sees the samples' pattern."""

from genericfunc.registry import BUILT_IN_PRIORITY
from genericfunc.resolution import Refusal
from schedules import te
from topi.core.shapes import written_alike
from topi.ops.declaring import reason_to_give_way, tensor, with_defaults
from topi.ops.resizing import Resize, checked_resize, interpolate

_SCALES = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32)
"""With these, the definition's positions in float32 pick the same nearest elements."""


def _in_integers(*args: object, **kwargs: object) -> Resize | Refusal:
    if (refusal := reason_to_give_way(interpolate)) is not None:
        return refusal
    x, size, scale_factor, mode, *options, _ = with_defaults(interpolate, args, kwargs)
    if kwargs.get("coordinates") is not None or mode == "area":
        return Refusal("the definition needs no positions in floats")
    resize, stretches = checked_resize(tensor(x, "input"), size, scale_factor, mode, *options), []
    for stretch in resize.stretches:
        scale = next((k for k in _SCALES if written_alike(stretch.top, stretch.bottom * k)), None)
        stretches += [] if scale == 1 else [stretch._replace(top=scale, bottom=1)]
    if not stretches or not all(stretch.top for stretch in stretches):
        return Refusal("it takes only whole scales")
    coordinates = resize.coordinates if resize.roundings is None else "asymmetric"
    return Resize(stretches, coordinates, resize.roundings, resize.cubic_coefficient)


def upsample(input: te.Tensor, *args: object, **kwargs: object) -> te.Tensor:
    resize = _in_integers(input, *args, **kwargs)
    assert isinstance(resize, Resize)
    return resize.applied(input)


interpolate.register("cpu", upsample, when=_in_integers, priority=BUILT_IN_PRIORITY)
