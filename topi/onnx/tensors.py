"""ONNX's element types, and the data of its tensors, wherever that lies."""

import errno
import math
import mmap
import os
import stat
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto

from schedules.ir import dtypes
from targets.errors import OutOfMemoryError
from topi.onnx.errors import MissingKernelError, ModelError

_NAMES = {
    TensorProto.BOOL: "bool",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    **{
        getattr(TensorProto, name.upper()): name
        for bits in (8, 16, 32, 64)
        for name in (f"int{bits}", f"uint{bits}")
    },
}
_NARROW = {TensorProto.INT4: "int4", TensorProto.UINT4: "uint4"}
_CODES = {name: code for code, name in (_NAMES | _NARROW).items()}


def dtype_of(code: int) -> np.dtype[Any]:
    """For one of ``TensorProto``'s numbers."""
    if code not in _NAMES:
        raise MissingKernelError(f"The element type {type_name(code)} is not supported.")
    return dtypes.to_numpy(_NAMES[code])


def stored_dtype_of(code: int) -> np.dtype[Any]:
    """As `dtype_of`, with the 4-bit types too, which only quantising makes and reads."""
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) if code in _NARROW else dtype_of(code)


def code_of(dtype: np.dtype[Any]) -> int:
    return int(_CODES[dtype.name])


def type_name(code: int) -> str:
    """As ONNX's schemas spell it."""
    return (
        str(TensorProto.DataType.Name(code)).lower()
        if code in TensorProto.DataType.values()
        else f"number {code}"
    )


class Tensors:
    """Reads a model's tensors. `model` is its file, beside which any external data lies."""

    def __init__(self, model: Path | None = None) -> None:
        self._model = model
        self._files: dict[str, Any] = {}
        self.nbytes = 0

    def dense(self, tensor: TensorProto, raw: npt.NDArray[np.uint8] | None = None) -> npt.NDArray[Any]:
        """`raw` is its raw data, if that was taken out of it."""
        dtype, shape = stored_dtype_of(tensor.data_type), tuple(tensor.dims)
        if min(shape, default=0) < 0:
            raise ModelError(f"The tensor {tensor.name!r} has the shape {shape}.")
        try:
            count, is_narrow = math.prod(shape), tensor.data_type in _NARROW
            if tensor.data_location == TensorProto.EXTERNAL:
                raw = self._external(tensor, (count + 1) // 2 if is_narrow else count * dtype.itemsize)
            if raw is not None and is_narrow:
                raw = np.stack([raw & 15, raw >> 4], axis=-1).reshape(-1)[:count]
            array = onnx.numpy_helper.to_array(tensor) if raw is None else raw.view(dtype).reshape(shape)
        except ModelError:
            raise
        except (ValueError, TypeError, OverflowError):
            raise ModelError(
                f"The data of the tensor {tensor.name!r} does not fit its shape {shape}."
            ) from None
        self.nbytes += array.nbytes
        # Kernels take a bool to be 0 or 1, and an element to be aligned.
        return (
            array.view(np.uint8) != 0
            if dtype == np.bool_ and array.ndim
            else np.require(array, requirements="A")
        )

    def sparse(self, tensor: onnx.SparseTensorProto, most_bytes: int) -> npt.NDArray[Any]:
        values, shape = self.dense(tensor.values), tuple(tensor.dims)
        indices = self.dense(tensor.indices) if tensor.HasField("indices") else np.zeros(0, np.int64)
        name = f"The sparse tensor {tensor.values.name!r}"
        if math.prod(shape) * values.itemsize > most_bytes:
            raise ModelError(
                f"{name} has the shape {shape}, which is more than {most_bytes:,} bytes when dense."
            )
        # NumPy would broadcast the values, take booleans for a mask, and count a negative index from the end.
        if indices.dtype.kind not in "iu" or values.shape != indices.shape[:1] or (indices < 0).any():
            raise ModelError(f"{name} is malformed: each value needs one index of integers, none negative.")
        try:
            array = np.zeros(shape, values.dtype)
            array.reshape(-1)[
                indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            ] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"{name} is malformed: {error}") from None
        return array

    def _external(self, tensor: TensorProto, nbytes: int) -> npt.NDArray[np.uint8]:
        fields = {each.key: each.value for each in tensor.external_data}
        location, what = fields.get("location", ""), f"The external data of {tensor.name!r}"
        if location not in self._files:
            self._files[location] = mapped(self._resolved(location, what), what)
        content = self._files[location]
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or nbytes)
        except ValueError:
            raise ModelError(f"{what} has an offset or a length that is no number.") from None
        if length != nbytes:
            raise ModelError(f"{what} has the length {length:,}, and its shape needs {nbytes:,} bytes.")
        if offset < 0 or offset + length > len(content):
            raise ModelError(
                f"{what} runs from byte {offset:,} to {offset + length:,}, "
                f"outside {location!r}, which has {len(content):,}."
            )
        return np.frombuffer(content, np.uint8, length, offset)

    def _resolved(self, location: str, what: str) -> Path:
        if self._model is None:
            raise ModelError(f"{what} is in {location!r}, and a proto has no folder. Pass the model's path.")
        # A model spells names in UTF-8, whatever this process's locale is.
        path = PurePosixPath(os.fsdecode(location.replace("\\", "/").encode()))
        if location and "\0" not in location and not path.is_absolute() and ".." not in path.parts:
            file = Path(os.path.realpath(self._model.parent / path))
            # In a cache made of links, as Hugging Face's is, the data lies beside what the model's own link leads to.
            if (
                file.is_relative_to(os.path.realpath(self._model.parent))
                or file.parent == self._model.resolve().parent
            ):
                return file
        raise ModelError(f"{what} is in {location!r}, which is outside the model's folder.")


def mapped(path: Path, what: str) -> Any:
    try:
        # Without O_NONBLOCK, a named pipe would hang the process.
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise ModelError(f"{what} is in {path}, which is not a regular file.")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if status.st_size else b""
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise OutOfMemoryError(f"The host has no room to map {path}.") from error
        raise ModelError(f"{what} cannot be read from {path}: {error.strerror}.") from error
