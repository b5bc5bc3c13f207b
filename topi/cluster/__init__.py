"""Work beyond one machine, on Dask. Operators and modules come here when they are given Dask's arrays."""

import importlib.util

from genericfunc import UnavailableError

if importlib.util.find_spec("dask") is None:
    raise UnavailableError("topi.cluster needs Dask. Run `pip install 'dask[array,distributed]>=2025.4'`.")

from topi.cluster.chunks import ChunkError
from topi.cluster.tuning import tune

__all__ = ["ChunkError", "tune"]
