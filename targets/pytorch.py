"""Reads PyTorch's tensors in place, and makes them. Only a caller that has imported PyTorch leads here."""

import functools
import sys
from typing import Any

import attrs
import numpy as np

from genericfunc import ArgumentError
from schedules.ir import dtypes
from targets import dlpack, transfers
from targets.device import View
from targets.host import HOST

_BITS = np.dtype(np.int16)


def is_tensor_type(kind: type) -> bool:
    # Another thread may be in the middle of importing it.
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def view_of(tensor: Any) -> View:
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        raise ArgumentError(
            "This PyTorch tensor requires gradients, which would be lost. Pass tensor.detach()."
        )
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        raise ArgumentError(
            "This PyTorch tensor has no dense data. Pass tensor.to_dense() or tensor.dequantize()."
        )
    dtype = _numpy_dtype(tensor.dtype)
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    if tensor.is_cpu and type(tensor) is torch.Tensor:
        # DLPack takes ten times as long, and `numpy()` would forbid the tensor's owner to resize it.
        try:
            address, storage = tensor.data_ptr(), tensor.untyped_storage()
        except RuntimeError as error:
            raise dlpack.ExchangeError(f"This PyTorch tensor cannot be read in place: {error}") from error
        if address and not address % dtype.itemsize:
            return View(HOST, address, tuple(tensor.shape), dtype, tensor.stride(), 0, storage)
    # No tensor is read-only, though an old PyTorch's capsules cannot say so.
    return attrs.evolve(dlpack.take(tensor), readonly=False)


def tensor_of(view: View) -> Any:
    torch = sys.modules["torch"]
    if view.readonly and 0 in view.strides:  # A broadcast, which PyTorch too leaves writable.
        view = attrs.evolve(view, readonly=False)
    if view.readonly or min(view.strides or (0,)) < 0:  # PyTorch can express neither.
        view = transfers.moved(view, view.device)
    if not view.device.is_host:
        return torch.from_dlpack(dlpack.Exported(view))
    array = HOST.wrap(view)
    if view.dtype.kind == "V":
        return torch.from_numpy(array.view(_BITS)).view(torch.bfloat16)
    return torch.from_numpy(array)


def mark_written(tensor: Any, view: View) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensor)
    if not view.device.is_host:
        tensor_of(view)  # Its stream then waits for ours.
    elif view.size and isinstance(view.owner, np.ndarray) and tensor.data_ptr() % view.dtype.itemsize:
        tensor.copy_(tensor_of(view))  # The view was of an aligned copy.


@functools.cache
def _numpy_dtype(dtype: object) -> np.dtype[Any]:
    return dtypes.to_numpy(dtypes.named(str(dtype).removeprefix("torch.")))
