"""What a call may need of the layers above this one. `topi.wiring` sets each of these."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from genericfunc.registry import Registration
from targets.runtime.device import Device, View
from topi.core.arguments import Arguments
from topi.core.operator import Operator

if TYPE_CHECKING:
    from topi.dispatch.select import Candidates

make_array: Callable[[View], object]
"""Wraps a view as a `topi.Array`."""
tune: Callable[["Candidates", Device, Sequence[View], float], None]
"""Tunes a call on these views, for about so many seconds."""
map_chunks: Callable[[Operator, Arguments], object]
"""Calls an operator on Dask's arrays."""
map_batches: Callable[[Any, Sequence[object]], object]
"""Calls the engine of a module on Dask's arrays."""
sparse_definition: Callable[..., Registration | None]
"""Takes an operator and a call's arguments, of which one is sparse, and gives what stands for its definition."""
check_sparse: Callable[[object], Any]
"""Gives the arguments back, with sparse matrices whose kernels raise an error if they are malformed."""
