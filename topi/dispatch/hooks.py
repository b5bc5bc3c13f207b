"""What a call may need of the layers above this one. `topi.wiring` sets each of these."""

from collections.abc import Callable, Sequence
from typing import Any

from targets.runtime.device import Device, View
from topi.core.arguments import Arguments
from topi.core.operator import Operator
from topi.dispatch.select import Candidates

make_array: Callable[[View], object]
"""Wraps a view as a `topi.Array`."""
tune: Callable[[Candidates, Device, Sequence[View], float], None]
"""Tunes a call on these views, for about so many seconds."""
map_chunks: Callable[[Operator, Arguments], object]
"""Calls an operator on Dask's arrays."""
map_batches: Callable[[Any, Sequence[object]], object]
"""Calls the engine of a module on Dask's arrays."""
