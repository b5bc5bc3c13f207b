"""The chunks of Dask's arrays: where they lie, and whether they are what their array declares."""

import itertools
import math
from typing import Any

import attrs
import dask.array as da
import numpy as np
import numpy.typing as npt

from genericfunc import ArgumentError, Error
from schedules.ir import dtypes
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from topi.core.arguments import is_chunked
from topi.errors import ShapeError

Span = tuple[int, int]
"""A start and a stop."""
Box = tuple[Span, ...]
Cuts = tuple[int, ...]
"""Where along an axis each chunk but the first starts."""


class ChunkError(ShapeError):
    """A call cannot be made chunk by chunk, or a chunk is not what its array declares. The message has the cure."""


def spans_of(cuts: Cuts, start: int, stop: int) -> list[Span]:
    return list(itertools.pairwise((start, *cuts, stop)))


def chunked(owner: str, name: str, array: da.Array) -> da.Array:
    """`array` as a Dask array whose sizes are known. Any other array becomes one chunk."""
    if not is_chunked(array):
        view = view_of(array)
        if view is None or not view.device.is_host:
            raise ArgumentError(
                f"Beside Dask's arrays, {owner} takes only arrays on the host, which {name!r} is not."
            )
        return da.from_array(transfers.to_numpy(view), chunks=-1)
    if any(math.isnan(size) for size in array.shape):
        raise ChunkError(f"{owner} needs the sizes of the chunks. Pass {name}.compute_chunk_sizes().")
    dtypes.named(array.dtype)
    return array


def cuts_of(array: da.Array) -> tuple[Cuts, ...]:
    return tuple(tuple(sorted(set(itertools.accumulate(sizes)) - {0, sum(sizes)})) for sizes in array.chunks)


@attrs.frozen
class ChunkSpec:
    """What a Dask array says of a chunk. Dask takes ``dtype=`` and ``chunks=`` on trust, and a kernel cannot."""

    array: str
    block: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    """Its dtype, in the machine's byte order."""

    def checked(self, chunk: object) -> Any:
        """`chunk` as an array of this shape and dtype, which on the host is NumPy's."""
        try:
            view = view_of(self._from_scalar(chunk))
        except (Error, OverflowError) as error:
            raise self._refusal(f"cannot be used. {error}") from error
        if view is None:
            raise self._refusal(f"is a {type(chunk).__name__}, where a dense array is needed.")
        if view.shape != self.shape:
            raise self._refusal(
                f"has the shape {view.shape}, and its Dask array declares {self.shape}. Declare the true "
                "shape where that is made, or call compute_chunk_sizes() on it."
            )
        converted = _converted(transfers.to_numpy(view), self.dtype) if view.device.is_host else None
        if converted is not None:
            return converted
        if view.dtype != self.dtype:
            raise self._refusal(
                f"is {view.dtype}, and its Dask array declares {self.dtype}. Declare the true dtype where that "
                f"is made, or convert with .map_blocks(lambda chunk: chunk.astype('{self.dtype}'))."
            )
        return chunk

    def _from_scalar(self, chunk: object) -> object:
        """Chunks with no axes are often scalars, which an operator would take for attributes. Python's are weak."""
        if type(chunk) is bool or type(chunk) is int or type(chunk) is float:
            return np.asarray(chunk, np.result_type(self.dtype, chunk))
        return np.asarray(chunk) if isinstance(chunk, np.generic) else chunk

    def _refusal(self, problem: str) -> ChunkError:
        return ChunkError(f"The chunk {list(self.block)} of {self.array} {problem}")


def _converted(chunk: npt.NDArray[np.generic], dtype: np.dtype[np.generic]) -> object:
    """Converts, unless more than a float's last bits would be lost. Dask declares float32 for some float64 results."""
    if np.can_cast(chunk.dtype, dtype, "safe"):
        return chunk.astype(dtype, copy=False)
    with np.errstate(all="ignore"):
        result = chunk.astype(dtype)
        if chunk.dtype.kind == dtype.kind == "f":
            is_kept = np.isinf(result) == np.isinf(chunk)
        else:
            is_kept = (result == chunk) & (result.astype(chunk.dtype) == chunk)
    return result if is_kept.all() else None
