"""ONNX's element types, and the data of its tensors, wherever that lies."""

import collections
import math
import os
from collections.abc import Hashable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import TensorProto

from genericfunc import Error
from schedules.ir import dtypes
from topi.onnx import limits
from topi.onnx.errors import MissingKernelError, ModelError
from topi.onnx.files import File

code_of = onnx.helper.np_dtype_to_tensor_dtype
_ALL = {code: onnx.helper.tensor_dtype_to_np_dtype(code) for code in onnx.helper.get_all_tensor_dtypes()}
_HELD: dict[int, np.dtype[Any]] = {code: dtype for code, dtype in _ALL.items() if dtype.name in dtypes.HELD}


def dtype_of(code: int) -> np.dtype[Any]:
    """The dtype that one of ``TensorProto``'s type codes stands for."""
    if code not in _HELD:
        raise MissingKernelError(f"The element type {type_name(code)} is not supported.")
    return _HELD[code]


def _bits_of(code: int) -> int:
    """What an element takes in a file."""
    return dtypes.NARROW.get(dtype_of(code).name) or 8 * dtype_of(code).itemsize


def _unpacked(raw: npt.NDArray[np.uint8], bits: int, count: int) -> npt.NDArray[np.uint8]:
    """A byte for each of `count` fields, which follow each other from the low bits of the first byte."""
    if 8 * raw.size < bits * count:
        raise ValueError
    period, fields = math.lcm(bits, 8), np.empty(count, np.uint8)
    for place in range(period // bits):
        (first, shift), own = divmod(place * bits, 8), fields[place :: period // bits]
        own[:] = raw[first :: period // 8][: own.size] >> shift
        if shift + bits > 8:
            own |= raw[first + 1 :: period // 8][: own.size] << 8 - shift
    fields &= (1 << bits) - 1
    return fields


def type_name(code: int) -> str:
    """The name of an element type, as ONNX's schemas spell it."""
    is_known = code in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(code)).lower() if is_known else f"number {code}"


def _shape(name: str, dims: Sequence[int]) -> tuple[int, ...]:
    if len(dims) > limits.MOST_AXES:
        raise ModelError(f"The tensor {name!r} has {len(dims):,} axes, and the limit is {limits.MOST_AXES}.")
    if min(dims, default=0) < 0:
        raise ModelError(f"The tensor {name!r} has the shape {tuple(dims)}.")
    return tuple(dims)


class Tensors:
    """Reads a model's tensors. `model` is its file, beside which any external data lies."""

    def __init__(self, model: Path | None = None, *, is_mapped: bool = False) -> None:
        self._model, self._is_mapped = model, is_mapped
        self._files: dict[Path, File] = {}
        self._spans: dict[Hashable, npt.NDArray[Any]] = {}
        """What has been read from them, since tensors may share their data."""
        self._taken = collections.Counter[File]()
        self._filled = 0
        self.nbytes = 0

    def dense(self, tensor: TensorProto, raw: npt.NDArray[np.uint8] | None = None) -> npt.NDArray[Any]:
        """`raw` is its raw data, if that was taken out of it."""
        shape = _shape(tensor.name, tensor.dims)
        dtype_of(tensor.data_type)  # It refuses the types that are not supported.
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, math.prod(shape)).reshape(shape)
            if raw is None:
                return self._counted(onnx.numpy_helper.to_array(tensor))
            return self._elements(raw, tensor.data_type, math.prod(shape)).reshape(shape)
        except Error:
            raise
        except (ValueError, TypeError, OverflowError):
            raise ModelError(
                f"The data of the tensor {tensor.name!r} does not fit its shape {shape}."
            ) from None

    def _elements(self, raw: npt.NDArray[np.uint8], code: int, count: int) -> npt.NDArray[Any]:
        if (bits := _bits_of(code)) < 8:
            raw = _unpacked(raw, bits, count)
        return self._counted(raw.view(dtype_of(code)))

    def _counted(self, array: npt.NDArray[Any]) -> npt.NDArray[Any]:
        self.nbytes += array.nbytes
        # Kernels take a bool to be 0 or 1, and an element to be aligned.
        return np.require(array.view(np.uint8) != 0 if array.dtype == np.bool_ else array, requirements="A")

    def sparse(self, tensor: onnx.SparseTensorProto) -> npt.NDArray[Any]:
        values, shape = self.dense(tensor.values), _shape(tensor.values.name, tensor.dims)
        indices = self.dense(tensor.indices) if tensor.HasField("indices") else np.zeros(0, np.int64)
        name = f"The sparse tensor {tensor.values.name!r}"
        self._filled += math.prod(shape) * values.itemsize
        if self._filled > (limit := limits.MOST_FILLED_BYTES + limits.SPARSEST * self.nbytes):
            raise ModelError(
                f"{name} has the shape {shape}, so the sparse tensors are over {limit:,} bytes when dense."
            )
        # NumPy would broadcast the values, take booleans for a mask, and count a negative index from the end.
        if indices.dtype.kind not in "iu" or values.shape != indices.shape[:1] or (indices < 0).any():
            raise ModelError(f"{name} is malformed: each value needs one index of integers, none negative.")
        try:
            array = np.zeros(shape, values.dtype)
            places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            array.reshape(-1)[places] = values
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(f"{name} is malformed: {error}") from None
        return array

    def _external(self, tensor: TensorProto, count: int) -> npt.NDArray[Any]:
        """Its `count` elements, as a vector."""
        code, fields = tensor.data_type, {field.key: field.value for field in tensor.external_data}
        nbytes = (count * _bits_of(code) + 7) // 8
        location, what = fields.get("location", ""), f"The external data of {tensor.name!r}"
        path = self._resolved(location, what)
        file = self._files.setdefault(path, File(path, is_mapped=self._is_mapped))
        try:
            offset, length = int(fields.get("offset") or 0), int(fields.get("length") or nbytes)
        except ValueError:
            raise ModelError(f"{what} has an offset or a length that is no number.") from None
        if length != nbytes:
            raise ModelError(f"{what} has the length {length:,}, and its shape needs {nbytes:,} bytes.")
        if (found := self._spans.get(key := (file, offset, count, code))) is not None:
            return found
        with file.opened(what):
            if offset < 0 or offset + length > file.size:
                raise ModelError(
                    f"{what} runs from byte {offset:,} to {offset + length:,}, "
                    f"outside {location!r}, which has {file.size:,}."
                )
            self._taken[file] += length
            if self._taken[file] > limits.MOST_FILLED_BYTES + 2 * file.size:
                raise ModelError(
                    f"{what} overlaps that of other tensors, which makes {self._taken[file]:,} bytes of the "
                    f"{file.size:,} in {location!r}."
                )
            raw = file.array(offset, offset + length, dtype_of(code).itemsize)
        return self._spans.setdefault(key, self._elements(raw, code, count))

    def _resolved(self, location: str, what: str) -> Path:
        if self._model is None:
            raise ModelError(f"{what} is in {location!r}, and a proto has no folder. Pass the model's path.")
        # A model spells names in UTF-8, whatever this process's locale is.
        path = PurePosixPath(os.fsdecode(location.replace("\\", "/").encode()))
        if location and "\0" not in location and not path.is_absolute() and ".." not in path.parts:
            file = Path(os.path.realpath(self._model.parent / path))
            # In a cache made of links, as Hugging Face's is, the data lies beside what the model's own link leads to.
            folder = os.path.realpath(self._model.parent)
            if file.is_relative_to(folder) or file.parent == self._model.resolve().parent:
                return file
        raise ModelError(f"{what} is in {location!r}, which is outside the model's folder.")
