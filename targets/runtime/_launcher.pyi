from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

adapters: dict[type, tuple[object, object, bool]]

def Table(slow: Callable[..., object], describe: Callable[..., object], /) -> Callable[..., object]: ...
def Launch(
    outputs: tuple[tuple[object, ...], ...],
    is_tuple: bool,
    scratch_bytes: int,
    allocate: Callable[[int], npt.NDArray[np.uint8]],
    most_kept_bytes: int,
    steps: tuple[tuple[int, tuple[object, ...]], ...],
    parallel_for: int,
    keeps_gil: bool,
    in_place: int,
    report: Callable[[int, int], None],
    written: int = 0,
    vary: Callable[[tuple[float, ...]], list[tuple[int, float]] | None] | None = None,
    /,
) -> Callable[..., None] | None: ...
def HostFunction(
    function: int, parallel_for: int, kernels: bytes, weights: bytes, owner: object, most_kept_bytes: int, /
) -> Callable[..., Any]: ...
def borrow(
    owner: object,
    address: int,
    nbytes: int,
    offset: int,
    dtype: np.dtype[np.generic],
    shape: Sequence[int],
    strides: Sequence[int],
    /,
) -> npt.NDArray[np.generic] | None: ...
