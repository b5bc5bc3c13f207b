"""Finds where a user's array lies, whichever library made it, and makes more of its kind."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from genericfunc import ArgumentError, Target, scope
from schedules.ir import dtypes
from targets import dlpack, transfers
from targets.backend import ask, find_device, get_device
from targets.device import Device, View
from targets.errors import DeviceError


def view_of(array: Any) -> View | None:
    """None for what is no array. Raises for an array of which something would be lost."""
    if isinstance(array, np.ndarray):
        if type(array) is not np.ndarray and hasattr(array, "mask"):
            raise ArgumentError(
                "The mask of a masked array would be lost. Pass array.filled(value), or array.data."
            )
        dtypes.named(array.dtype)
        return transfers.host_view(array)
    if isinstance(array, dlpack.Exported):
        return array._view
    if isinstance(array, View):
        return array
    view = _own_view(array)
    if view is None and hasattr(type(array), "__dlpack__"):
        view = dlpack.take(_checked_tensor(array) if _is_torch(array) else array)
    if view is not None:
        dtypes.named(view.dtype)
    return view


def like(example: Any, view: View) -> Any:
    """`view` as an array of the library that made `example`, which lies on the same device."""
    if isinstance(example, dlpack.Exported):
        return type(example)(view)
    if isinstance(example, np.ndarray | View) or _own_view(example) is not None:
        return view.device.wrap(view)
    if min(view.strides, default=0) < 0 or view.readonly or not (_is_torch(example) or view.is_dense):
        view = transfers.moved(view, view.device)  # Few libraries can express these.
    if _is_torch(example):
        return sys.modules["torch"].from_dlpack(dlpack.Exported(view))
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__().from_dlpack(dlpack.Exported(view))
    return view.device.wrap(view)


def hand_back(array: Any, view: View) -> None:
    """Makes what was written to ``view_of(array)`` visible in `array`."""
    if isinstance(array, np.ndarray):
        if view.owner is not array:  # It is byte-swapped, or not aligned.
            np.copyto(array, transfers.to_numpy(view))
    elif _is_torch(array):
        sys.modules["torch"].autograd.graph.increment_version(array)
        like(array, view)  # Its stream then waits for ours.


def is_writable(array: Any, view: View) -> bool:
    if isinstance(array, np.ndarray):
        return bool(array.flags.writeable)
    return not view.readonly and not (_is_torch(array) and array.is_neg())


def _own_view(array: Any) -> View | None:
    for find in _finders(type(array), scope.choices()):  # type: ignore[arg-type]
        if (device := find(array)) is not None:
            return device.unwrap(array)
    return None


@functools.lru_cache(maxsize=256)
def _finders(kind: type, choices: Hashable) -> list[Callable[[Any], Device | None]]:
    libraries = dict.fromkeys(str(each.__module__).partition(".")[0] for each in kind.__mro__)
    keys = (each for each in libraries if each.isascii() and each[:1].isalpha() and each.isidentifier())
    found = (find_device.resolve(Target({"kind": "reference", "keys": [key]})) for key in keys)
    return [find for find in found if find is not find_device.fdefault]


def _is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _checked_tensor(tensor: Any) -> Any:
    if tensor.requires_grad:
        raise ArgumentError(
            "This PyTorch tensor requires gradients, which would be lost. Pass tensor.detach()."
        )
    if tensor.is_meta or tensor.is_quantized or str(tensor.layout) != "torch.strided":
        raise ArgumentError(
            "This PyTorch tensor has no dense data. Pass tensor.to_dense() or tensor.dequantize()."
        )
    return tensor.resolve_neg()


def device_for(target: Target, arrays: Sequence[tuple[str, View]]) -> Device:
    """The one device that the named arrays lie on, which must run `target`; with none, the target's own."""
    if not arrays:
        device: Device = ask(get_device, target)
        return device
    device = common_device(arrays)
    if device.target.kind.name not in target.kind.lineage or not device.serves(target):
        raise DeviceError(
            f"{arrays[0][0]!r} is on {device.name}, where the target '{target}' does not run. "
            f"Use Target('{device.target}'), or move the array with topi.asarray."
        )
    return device


def common_device(arrays: Sequence[tuple[str, View]]) -> Device:
    device = arrays[0][1].device
    if any(view.device is not device for _, view in arrays):
        places = ", ".join(f"{name!r} on {view.device.name}" for name, view in arrays)
        raise DeviceError(
            f"The arrays are on different devices: {places}. Move them to one with topi.asarray."
        )
    return device
