"""Reads PyTorch's tensors in place, and makes them. Only a caller that has imported PyTorch leads here."""

import functools
import operator
import sys
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError
from schedules.ir import dtypes
from targets.runtime import dlpack, native, transfers
from targets.runtime.device import View
from targets.runtime.host import HOST, first_element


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
        return transfers.stand_in(view_of(tensor.resolve_neg()), readonly=True, is_copy=True)
    try:
        address, storage = tensor.data_ptr(), tensor.untyped_storage()
    except RuntimeError as error:
        raise dlpack.ExchangeError(f"This PyTorch tensor cannot be read in place: {error}") from error
    shape, strides = tuple(tensor.shape), tensor.stride()
    # A storage can be shrunk under its tensors, which is how PyTorch's sharding frees weights.
    reach = 0 if 0 in shape else 1 + sum(map(operator.mul, shape, strides)) - sum(strides)
    if reach and (tensor.storage_offset() + reach) * dtype.itemsize > storage.nbytes():
        raise ArgumentError(
            f"This PyTorch tensor of the shape {shape} reaches outside its storage of {storage.nbytes()} bytes."
        )
    if reach and not address and tensor.is_cpu:  # Such as the zeros of its forward differentiation.
        raise dlpack.ExchangeError("This PyTorch tensor has no memory behind it. Pass tensor.clone().")
    # DLPack takes ten times as long, and `numpy()` would forbid the tensor's owner to resize it.
    if tensor.is_cpu and type(tensor) is torch.Tensor and address and not address % dtype.itemsize:
        return View(HOST, address, shape, dtype, strides, 0, storage)
    # No tensor is read-only, though an old PyTorch's capsules cannot say so.
    return dlpack.take(tensor, is_writable=True)


def tensor_of(view: View) -> Any:
    torch = sys.modules["torch"]
    if view.readonly and 0 in view.strides:  # A broadcast, which PyTorch too leaves writable.
        view = attrs.evolve(view, readonly=False)
    if view.readonly or min(view.strides or (0,)) < 0:  # PyTorch can express neither.
        view = transfers.moved(view, view.device)
    if not view.device.is_host:
        return torch.from_dlpack(dlpack.Exported(view))
    if isinstance(storage := view.owner, torch.UntypedStorage):
        # A view of PyTorch's own follows the storage when that is resized, and one through NumPy would dangle.
        offset, odd = divmod(first_element(view) - storage.data_ptr(), view.dtype.itemsize)
        if not odd:
            empty = torch.empty(0, dtype=_torch_dtype(view.dtype), device="cpu")
            return empty.set_(storage, offset, view.shape, view.strides)
    return _from_numpy(HOST.wrap(view))


@functools.cache
def install_adapter() -> None:
    """Lets C take the plain tensors of the CPU. For any other, it leaves the call to `view_of`."""
    torch, borrow = sys.modules["torch"], native.borrow
    types = {getattr(torch, name): dtypes.to_numpy(name) for name in dtypes.HELD if hasattr(torch, name)}

    def read(tensor: Any) -> object:
        if borrow is None or tensor.requires_grad or not tensor.is_cpu or tensor.is_neg():
            return None
        try:
            storage, dtype = tensor.untyped_storage(), types[tensor.dtype]
            address, nbytes, offset = storage.data_ptr(), storage.nbytes(), tensor.storage_offset()
            return borrow(storage, address, nbytes, offset, dtype, tensor.shape, tensor.stride())
        except (KeyError, RuntimeError):
            return None

    native.adapters[torch.Tensor] = native.Adapter(read, _from_numpy)


def _from_numpy(array: npt.NDArray[np.generic]) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin == 2:  # One of ml_dtypes.
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_dtype(array.dtype))
    return torch.from_numpy(array)


def _torch_dtype(dtype: np.dtype[np.generic]) -> Any:
    if (found := getattr(sys.modules["torch"], dtypes.named(dtype), None)) is None:
        raise dlpack.ExchangeError(f"PyTorch has no {dtype}. Pass NumPy's arrays, or those of topi.asarray.")
    return found


def keep_in_place(tensor: Any) -> None:
    """For memory that is shared beyond one call. Resizing would free it, so from now on PyTorch refuses to."""
    if tensor.is_cpu:
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()


def mark_written(tensor: Any, view: View) -> None:
    sys.modules["torch"].autograd.graph.increment_version(tensor)
    if not view.device.is_host:
        tensor_of(view)  # Its stream then waits for ours.


@functools.cache
def _numpy_dtype(dtype: object) -> np.dtype[np.generic]:
    return dtypes.to_numpy(dtypes.named(str(dtype).removeprefix("torch.")))
