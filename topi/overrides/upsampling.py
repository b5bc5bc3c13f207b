"""`interpolate` by whole scales, with positions in integers, from which the compiler sees the samples' pattern."""

from genericfunc.registry import BUILT_IN_PRIORITY
from genericfunc.resolution import Refusal
from schedules import te
from topi.core.shapes import written_alike
from topi.ops.declaring import reason_to_give_way
from topi.ops.parameters import listed
from topi.ops.resampling import interpolate
from topi.ops.resizing import SHARPNESS, Resize, Stretch

_SCALES = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32)
"""With these, the definition's positions in float32 pick the same nearest elements."""


def _whole_scales(x: te.Tensor, size: object, scale_factor: object) -> dict[int, int]:
    """The scale of each axis that changes. It is empty unless all are among `_SCALES`."""
    given, scales = listed(scale_factor if size is None else size), {}
    for axis, wanted in zip(range(2, x.ndim), [*given] * x.ndim, strict=False):
        unit = 1 if size is None else x.shape[axis]
        scales[axis] = next((scale for scale in _SCALES if written_alike(wanted, unit * scale)), 0)
    return {axis: scale for axis, scale in scales.items() if scale != 1} if all(scales.values()) else {}


def _applies(
    input: te.Tensor,
    size: object,
    scale_factor: object,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> bool | Refusal:
    is_plain = isinstance(input, te.Tensor) and mode != "area" and not align_corners
    if (refusal := reason_to_give_way(interpolate)) is not None:
        return refusal
    return bool(is_plain and _whole_scales(input, size, scale_factor)) or Refusal("it is for whole scales")


def upsample(
    input: te.Tensor, size: object, scale_factor: object, mode: str, *_: object, **__: object
) -> te.Tensor:
    """`interpolate` for the calls that `_applies` accepts, which have none of its keyword-only options."""
    shape = interpolate.fdefault(input, size, scale_factor, mode).shape
    stretches = [
        Stretch(axis, input.shape[axis], shape[axis], scale, 1)
        for axis, scale in _whole_scales(input, size, scale_factor).items()
    ]
    if mode.startswith("nearest"):
        return Resize(stretches, "asymmetric", ["floor"] * len(stretches)).applied(input)
    return Resize(
        stretches, "half_pixel", cubic_coefficient=SHARPNESS if mode == "bicubic" else None
    ).applied(input)


interpolate.register("cpu", upsample, when=_applies, priority=BUILT_IN_PRIORITY)
