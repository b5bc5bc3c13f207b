"""Holds a chunk to what its array declares. Dask takes ``dtype=`` and ``chunks=`` on trust, and a kernel cannot."""

from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import Error
from targets.runtime import transfers
from targets.runtime.arrays import view_of
from topi.cluster.errors import ChunkError


@attrs.frozen
class ChunkSpec:
    """What a Dask array says of one of its chunks."""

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
        if (
            view.device.is_host
            and (converted := _converted(transfers.to_numpy(view), self.dtype)) is not None
        ):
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
