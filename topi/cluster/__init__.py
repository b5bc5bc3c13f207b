"""Work beyond one machine, on Dask. Operators and modules come here when they are given Dask's arrays."""

import importlib.util

from genericfunc import UnavailableError

if importlib.util.find_spec("dask") is None:
    raise UnavailableError("topi.cluster needs Dask: pip install 'genericfunc[dask]'.")

from topi.cluster.errors import ChunkError
from topi.cluster.tuning import tune

__all__ = ["ChunkError", "tune"]
